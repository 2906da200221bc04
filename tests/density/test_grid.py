import jax
import numpy as np
import oracle
import pytest
from numpy.random import default_rng
from scipy import stats

from jaxpr_rec.density import fit_parzen

pytestmark = pytest.mark.usefixtures("quick_compilation")

X = default_rng(0).normal(size=(100, 3))


def nodes_of(grid):
    return np.stack(np.meshgrid(*grid.axes, indexing="ij"), axis=-1).reshape(-1, len(grid.axes))


def assert_near_peak(pdf, grid, x, bandwidth=1.0, **options):
    """The contract: never negative, and within 1e-4 of the peak density."""
    expected = np.exp(oracle.logpdf(nodes_of(grid), x, bandwidth, **options))
    peak = max(
        expected.max(),
        np.exp(oracle.logpdf(x[np.isfinite(x).reshape(len(x), -1).all(1)], x, bandwidth, **options)).max(),
    )
    assert pdf.shape == tuple(map(len, grid.axes)) and pdf.min() >= 0
    np.testing.assert_allclose(np.ravel(pdf), expected, atol=1e-4 * peak, rtol=0)


@pytest.mark.parametrize(
    ("size", "bandwidth"),
    [
        ([512], 0.2),
        ([16], 0.05),
        ([2], 30.0),
        ([40, 50], [0.5, 0.3]),
        ([60, 9], [0.4, 0.1]),
        ([12, 13, 14], 0.6),
        ([20, 6, 12], [0.5, 0.15, 2]),
    ],
    ids=["fine", "coarse", "two-nodes", "fine-2d", "mixed-2d", "fine-3d", "mixed-3d"],
)
def test_values_at_the_nodes(size, bandwidth):
    x = X[:, : len(size)]
    grid = fit_parzen(x, bandwidth).grid(size)
    assert_near_peak(grid.pdf, grid, x, bandwidth)


@pytest.mark.parametrize("bandwidths", [[0.2, 0.3, 0.5], [0.01, 0.3, 3], [[0.2, 0.6], [0.7, 0.3]]], ids=str)
def test_many_bandwidths(bandwidths):
    grid = fit_parzen(X[:, :2], 1.0).grid(40, limits=(-3, 3), bandwidths=bandwidths)
    for pdf, h in zip(grid.pdf, bandwidths, strict=True):
        assert_near_peak(pdf, grid, X[:, :2], h)


def test_no_wrap_around():
    grid = fit_parzen([0] * 50 + [0.5] * 20 + [10], 1.0).grid(101, limits=(0, 10))
    assert grid.pdf[-1] == pytest.approx(0.00562, abs=1e-5)


def test_limits_weights_offsets_and_outliers():
    x, weights = 1.7e9 + X[:, :2], np.arange(100) % 4
    x[0], x[1] = np.nan, 1e30
    limits = 1.7e9 + np.array([[-0.7, 0.1], [0.3, 9]])
    grid = fit_parzen(x, 0.3, weights=weights).grid(30, limits=limits)
    np.testing.assert_array_equal([axis[[0, -1]] for axis in grid.axes], limits)
    assert_near_peak(grid.pdf, grid, x, 0.3, weights=weights)


@pytest.mark.parametrize(
    "options",
    [
        {"bandwidth": 0.8, "window": "epanechnikov"},
        {"bandwidth": 0.4, "factors": np.linspace(1, 2, 100)},
        {"bandwidth_matrix": [[0.3, 0.2], [0.2, 0.3]]},
    ],
    ids=["window", "factors", "matrix"],
)
def test_other_estimates_keep_their_mass_within_the_default_limits(options):
    grid = fit_parzen(X[:, :2], **options).grid(50)
    assert_near_peak(grid.pdf, grid, X[:, :2], **options)
    assert grid.pdf.sum() * np.prod([axis[1] - axis[0] for axis in grid.axes]) == pytest.approx(1, abs=2e-3)


def test_traced_bandwidths_fine_coarse_and_bad():
    x, bandwidths = np.float32(X[:, :2]), np.float32([0.03, 0.11, 0.12, 0.5, 40, -1])
    grids = jax.jit(jax.vmap(lambda h: fit_parzen(x, h).grid(30, limits=(-3, 3))))(bandwidths)
    for lane, h in enumerate(bandwidths[:-1]):
        grid = jax.tree.map(lambda a, lane=lane: a[lane], grids)
        assert_near_peak(grid.pdf, grid, x, h)
    assert np.isnan(grids.pdf[-1]).all()


@pytest.mark.parametrize(("d", "h"), [(1, 0.4), (2, 0.4), (2, 0.1)])
def test_gradient_in_samples_and_bandwidth(d, h):
    x, move = np.float32(X[:, :d]), default_rng(1).normal(size=(100, d))
    seed = default_rng(2).normal(size=20**d)
    in_x, in_h = jax.jit(jax.grad(lambda x, h: fit_parzen(x, h).grid(20, limits=(-3, 3)).pdf.ravel() @ seed, (0, 1)))(
        x, h
    )
    nodes = np.stack(np.meshgrid(*[np.linspace(-3, 3, 20)] * d, indexing="ij"), axis=-1).reshape(-1, d)
    for slope, dx, dh in ((np.vdot(in_x, move), 1e-6 * move, 0), (in_h, 0, 1e-6)):
        above, below = (np.exp(oracle.logpdf(nodes, np.float64(x) + s * dx, h + s * dh)) for s in (1, -1))
        expected = (above - below) / 2e-6
        assert slope == pytest.approx(expected @ seed, abs=1e-3 * np.linalg.norm(expected))


def test_counts_past_two_to_the_24():
    grid = fit_parzen(np.zeros(20_000_000, np.float32), 1.0).grid(33, limits=(-4, 4))
    np.testing.assert_allclose(grid.pdf, stats.norm.pdf(grid.axes[0]), atol=4e-5)


def test_levels_of_a_normal():
    mass, bandwidths = np.array([0.5, 0.95]), np.array([1.0, 2.0])
    levels = fit_parzen(np.zeros((1, 2)), 1.0).grid(256, bandwidths=bandwidths).level(mass)
    np.testing.assert_allclose(levels, (1 - mass) / (2 * np.pi * bandwidths[:, None] ** 2), rtol=0.01)


def test_levels_within_given_limits_are_of_the_whole_mass():
    grid = fit_parzen([0.0], 1.0).grid(2001, limits=(-1.5, 1.5))
    assert grid.level(0.5) == pytest.approx(stats.norm.pdf(stats.norm.ppf(0.75)), rel=2e-3)
    with pytest.raises(ValueError, match="wider limits"):
        grid.level(0.95)
    with pytest.raises(ValueError, match="between 0 and 1"):
        grid.level(95)


def test_levels_of_a_coarse_grid_warn():
    with pytest.warns(UserWarning, match="too coarse"):
        fit_parzen([0.0], 0.01).grid(11, limits=(-5, 5)).level(0.5)


@pytest.mark.parametrize(
    ("d", "options", "complaint"),
    [
        (6, {"size": 512}, "512 × 512 × 512 × 512 × 512 × 512 nodes would need .* GiB"),
        (4, {"size": 4}, "up to 3 features"),
        (2, {"size": 1}, "size must"),
        (2, {"size": 2.5}, "size must"),
        (2, {"limits": [[0, 1], [1, 1]]}, "axis 1"),
        (2, {"limits": [0, 1, 2]}, "limits must be"),
    ],
)
def test_bad_requests(d, options, complaint):
    with pytest.raises(ValueError, match=complaint):
        fit_parzen(np.eye(d), 1.0).grid(**options)
