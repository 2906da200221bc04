"""Bounds and periods."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from scipy import integrate, stats

import jaxpr_rec as pr
from jaxpr_rec._core.report import Status
from jaxpr_rec.density import _folding

pytestmark = pytest.mark.usefixtures("quick_compilation")

fit, R = pr.density.fit_parzen, np.random.default_rng
N = 200
EVEN = (np.arange(N) + 0.5) / N
LINE = np.linspace(0, 1, 401)


def on_circle(q, x, h, period, turns=40, skip=None, **options):
    """The oracle, summed over the turns."""
    logs = [oracle.logpdf(q + k * period, x, h, skip=skip, **options) for k in range(-turns, turns + 1)]
    return np.logaddexp.reduce(logs)


def test_a_uniform_density_is_flat_up_to_its_bounds():
    values = fit(EVEN, 0.05, bounds=(0, 1)).pdf(LINE * 1.2 - 0.1)
    inside = abs(LINE * 1.2 - 0.6) <= 0.5
    np.testing.assert_allclose(values[inside], 1, atol=2e-3)
    assert (values[~inside] == 0).all()


@pytest.mark.parametrize("window", ["gaussian", "epanechnikov"])
def test_a_slope_at_a_bound_leaves_no_first_order_bias(window):
    """The density is 1/2 + x. Reflection errs by 0.8 standard deviations of the window: 0.04."""
    x, h = np.sqrt(0.25 + 2 * EVEN) - 0.5, 0.05 * (1 if window == "gaussian" else 5**0.5)
    np.testing.assert_allclose(fit(x, h, window=window, bounds=(0, 1)).pdf(LINE), 0.5 + LINE, atol=6e-3)


def test_a_decay_is_followed_up_to_its_bound():
    """At 0 reflection errs by 0.20, and a straight line through the samples near it by 0.07."""
    values = fit(stats.expon.ppf(EVEN), 0.3, bounds=(0, None)).pdf(LINE)
    np.testing.assert_allclose(values, np.exp(-LINE), atol=0.035)


@pytest.mark.slow
@pytest.mark.parametrize("offset", [0, 9], ids=["at the bound", "far from it"])
def test_picking_the_rows_near_a_wall_changes_nothing(offset, monkeypatch):
    x, weights = np.c_[R(0).exponential(size=600) + offset, R(1).normal(size=600)], R(2).integers(0, 3, 600)
    q, estimate = np.c_[LINE[:16] + offset, LINE[::26]], partial(fit, x, 0.2, weights=weights, bounds=[(0, None), None])
    expected = np.asarray(estimate().logpdf(q), float)
    monkeypatch.setattr(_folding, "_FEW_ROWS", 0)
    oracle.assert_within_bound(estimate().logpdf(q), expected)


def test_a_density_that_vanishes_at_a_bound():
    """It is 2x. Reflection gives 0.16 at 0, and Jones and Foster's correction 0.06."""
    np.testing.assert_allclose(fit(EVEN**0.5, 0.1, bounds=(0, 1)).pdf(LINE)[:200], 2 * LINE[:200], atol=0.025)


@pytest.mark.parametrize("h", [0.02, 0.3, 30.0])
@pytest.mark.parametrize("x", [R(0).beta(9, 9, N), R(0).beta(0.3, 2, N), 1.0 * (EVEN > 0.8)])
def test_mass_is_one_and_never_negative(x, h):
    values = np.asarray(fit(x, h, bounds=(0, 1)).pdf(LINE), float)
    assert (values >= 0).all()
    assert integrate.simpson(values, x=LINE) == pytest.approx(1, abs=2e-5)


@pytest.mark.slow
def test_the_slope_may_change_along_a_bound():
    """The density 1 + 0.8 (2x - 1)(2y - 1), as weights at Gauss's nodes. Reflection errs by 0.04 at these points."""
    nodes, shares = np.polynomial.legendre.leggauss(22)
    x = np.stack(np.meshgrid(nodes, nodes), -1).reshape(-1, 2) / 2 + 0.5
    q = np.array([[0, 0.25], [0, 0.75], [1, 0.25], [0.25, 1], [0.5, 0]])

    def truth(p):
        return 1 + 0.8 * (2 * p - 1).prod(axis=1)

    kde = fit(x, 0.06, weights=truth(x) * np.kron(shares, shares), bounds=(0, 1))
    np.testing.assert_allclose(kde.pdf(q), truth(q), atol=0.012)


@pytest.mark.slow
def test_offsets_units_and_weights():
    x, counts = R(1).beta(1, 3, N), R(2).integers(0, 3, N)
    expected = fit(np.repeat(x, counts), 0.1, bounds=(0, 1)).logpdf(LINE)
    x = np.where(counts > 0, 1.7e9 + 8 * x, [np.nan, 0.0] * (N // 2))
    kde = fit(x, 0.8, weights=counts, bounds=(1.7e9, 1.7e9 + 8))
    oracle.assert_within_bound(kde.logpdf(1.7e9 + 8 * LINE) + np.log(8), expected)
    assert np.isfinite(kde.loo_logpdf()).all()


def test_float32_samples_may_lie_on_a_bound_that_float32_rounds():
    x = np.float32([0.0, 0.05, 0.1])
    assert fit(x, 0.05, bounds=(0, 0.1)).pdf(x)[2] > 5


@pytest.mark.parametrize(
    ("window", "h"), [("gaussian", 2.0), ("gaussian", 300.0), ("exponential", 90.0), ("box", 500.0)]
)
def test_periodic_values(window, h):
    x, q = R(3).normal(0, 9, N), 360 * LINE[::10] - 720
    kde = fit(x + 360 * R(4).integers(-9, 9, N), h, window=window, period=360)
    oracle.assert_within_bound(kde.logpdf(q), on_circle(q, x, h, 360, 12, window=window))


def test_periodic_leave_one_out_drops_every_image():
    x = R(3).normal(0, 60, N)
    expected = on_circle(x, x, 150.0, 360, 5, skip=np.arange(N))
    oracle.assert_within_bound(fit(x, 150.0, period=360).loo_logpdf(), expected)


@pytest.fixture(scope="module")
def large():
    """Enough for the lattice, with negative images at 0, and its values by exact sums over a few queries at a time."""
    kde = fit(R(5).beta(2, 1, 30_000), 0.03, bounds=(0, 1))
    return kde, lambda q: np.concatenate([kde.logpdf(part) for part in np.split(q, len(q) // 16)])


@pytest.mark.slow
def test_the_fast_paths_keep_the_bound(large):
    kde, exact = large
    q = np.r_[0, 1, 1e-4, -0.1, 1.1, 0.01, 0.02, 0.05, R(6).uniform(size=29_992)]
    values, routes = kde.logpdf(q, return_routes=True)
    assert routes.gridded > 0.9 * len(q)
    oracle.assert_within_bound(values[:64], exact(q[:64]))


def test_a_grid_ends_at_the_bounds(large):
    kde, exact = large
    grid = kde.grid(64)
    assert (grid.axes[0][0], grid.axes[0][-1]) == (0, 1)
    np.testing.assert_allclose(grid.pdf, np.exp(exact(grid.axes[0])), atol=2e-4)
    assert grid.level(0.75) == pytest.approx(1, abs=0.03)


@pytest.mark.slow
def test_many_periodic_samples_leave_one_out():
    x, rows = R(7).normal(0, 0.5, 1100), np.arange(0, 1100, 50)
    x[0] = 3.0
    for h in (0.2, 1.0):
        oracle.assert_within_bound(fit(x, h, period=7).loo_logpdf()[rows], on_circle(x[rows], x, h, 7, 2, skip=rows))


def test_a_periodic_grid_with_any_limits():
    x = R(3).normal(0, 30, N)
    grid = fit(x, 10.0, period=360).grid(41, limits=(-540, 180), bandwidths=[10.0, 11.0])
    expected = np.exp(on_circle(grid.axes[0], x, 11.0, 360, 3))
    np.testing.assert_allclose(grid.pdf[1], expected, atol=1e-4 * expected.max())


@pytest.mark.slow
def test_sweeps():
    x, bandwidths = R(8).beta(1, 3, N), np.array([0.01, 0.1, 3.0])
    fits = [fit(x, h, bounds=(0, 1)) for h in bandwidths]
    left_out = np.array([kde.loo_logpdf() for kde in fits])
    np.testing.assert_allclose(pr.density.sweep(x, bandwidths, bounds=(0, 1)).scores, left_out.mean(1), atol=1e-5)

    x, bandwidths = R(3).normal(0, 0.1, N), np.array([0.005, 0.04, 0.3])
    squares = [integrate.simpson(np.exp(2 * on_circle(LINE, x, h, 1, 3)), x=LINE) for h in bandwidths]
    means = [np.exp(on_circle(x, x, h, 1, 3, skip=np.arange(N))).mean() for h in bandwidths]
    found = pr.density.sweep(x % 1, bandwidths, period=1, criterion="least_squares")
    np.testing.assert_allclose(found.scores, squares - 2 * np.array(means), atol=1e-3)


@pytest.mark.slow
def test_least_squares_within_bounds():
    x = R(8).beta(1, 3, N)
    kde = fit(x, 0.1, bounds=(0, 1))
    expected = integrate.simpson(kde.pdf(LINE) ** 2, x=LINE) - 2 * np.exp(kde.loo_logpdf()).mean()
    found = pr.density.sweep(x, [0.1], bounds=(0, 1), criterion="least_squares")
    assert found.scores[0] == pytest.approx(expected, abs=2e-4)


def test_rules_see_neither_the_seam_nor_the_jump():
    x = R(9).normal(0, 10, N)
    assert fit(x % 360, "scott", period=360).bandwidth == pytest.approx(fit(x, "scott").bandwidth, rel=1e-6)
    assert fit(x % 360, period=360).bandwidth == pytest.approx(fit(x).bandwidth, rel=1e-3)
    x = stats.expon.ppf(EVEN)
    assert fit(x, bounds=(0, None)).bandwidth > 1.5 * fit(x).bandwidth


@pytest.mark.parametrize("name", ["bounds", "period"])
@pytest.mark.slow
def test_gradients_and_bad_lanes(name):
    x = R(10).beta(1, 2, 30)

    def score(a):
        domain = {"bounds": (a[2] - 1.2, a[2])} if name == "bounds" else {"period": a[2]}
        kde = fit(x * a[0], a[1], **domain)
        return kde.logpdf(jnp.array([0.0, 0.5])).sum(), kde.report.status

    point, steps = np.array([1.0, 0.2, 1.1]), np.eye(3) * 2e-3
    lanes = np.vstack([point, point + steps, point - steps, [1.0, 0.2, -1.0]])
    (values, status), slopes = jax.jit(jax.vmap(jax.value_and_grad(score, has_aux=True)))(lanes)
    np.testing.assert_allclose(slopes[0], (values[1:4] - values[4:7]) / 4e-3, atol=3e-3, rtol=3e-3)
    assert status.tolist() == [Status.OK] * 7 + [Status.OUT_OF_BOUNDS if name == "bounds" else Status.BAD_LIMITS]
    assert np.isnan(values[7]) and np.isnan(slopes[7]).all()


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"bounds": (0.5, None)}, "x is outside the bounds of axis 0 in row 0"),
        ({"bounds": [None, (1, 0)]}, "low < high, but those of axis 1"),
        ({"bounds": (np.nan, None)}, "low < high"),
        ({"bounds": [(0, 1)] * 3}, "for each of the 2 axes"),
        ({"bounds": 0}, "bounds must be"),
        ({"period": 0}, "period must be positive"),
        ({"period": [1, 2, 3]}, "for each of the 2 axes"),
        ({"period": 1e-5}, "around the period of axis 0"),
        ({"period": [None, 1], "bounds": (0, 1)}, "Axis 1 has both bounds and a period"),
        ({"period": 1, "window": "box", "radial": True}, "radial=True"),
        ({"bounds": (0, 1), "bandwidth": "auto", "bandwidth_matrix": np.eye(2)}, "bandwidth_matrix"),
    ],
)
def test_refusals(options, complaint):
    with pytest.raises(ValueError, match=complaint):
        fit(EVEN.reshape(-1, 2), **{"bandwidth": 0.1, **options})
