"""What a fitted density can do besides giving its values."""

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from numpy.random import default_rng
from scipy import integrate, stats

from jaxpr_rec._core.density import Density
from jaxpr_rec._core.opaque import wide_types
from jaxpr_rec._core.windows import as_window
from jaxpr_rec.density import _tails, fit_parzen

pytestmark = pytest.mark.usefixtures("quick_compilation")

KEY = jax.random.key(0)
X = default_rng(0).beta([1, 3], [3, 2], (40, 2))
W = default_rng(1).integers(0, 4, 40) / 1.0
LINE = np.linspace(0, 1, 201)
H = np.array([[0.04, 0.015], [0.015, 0.01]])


def test_accessors():
    kde = fit_parzen(1.7e9 + X[:, 0], 0.1, weights=W)
    assert isinstance(kde, Density)
    np.testing.assert_array_equal(kde.samples, 1.7e9 + X[:, 0])
    np.testing.assert_allclose(kde.weights, W / W.sum(), rtol=1e-6)


@pytest.mark.parametrize("window", [*oracle.LOG_WINDOWS, oracle.ramp])
def test_each_window_as_a_distribution(window):
    """All that depends on the window in `cdf`, `quantile` and `sample`."""
    chances, shape = np.array([1e-4, 0.2, 0.55, 0.999]), as_window(window, False, 1)
    with wide_types():
        u = np.asarray(_tails.invert(shape, chances))
        found = _tails.between(shape, u[:-1], u[1:])
    with np.errstate(divide="ignore"):
        corners = [-1, -0.5, 0, 0.5, 1, 2]
        below = [integrate.quad(lambda t: np.exp(oracle.log_window(window, t)), -40, b, points=corners)[0] for b in u]
    np.testing.assert_allclose(below, chances, atol=1e-7)
    np.testing.assert_allclose(found, np.diff(below), atol=1e-7)


def test_gaussian_probabilities_keep_their_digits():
    x, q = 1.7e9 + X[:, 0], 1.7e9 + np.array([-1, 0.3, 0.5, 1.9])
    kde, parts = fit_parzen(x, 0.1, weights=W), stats.norm(x[:, None], 0.1)
    np.testing.assert_allclose(kde.cdf(q), W @ parts.cdf(q) / W.sum(), rtol=1e-6)
    np.testing.assert_allclose(kde.probability(q, np.inf), W @ parts.sf(q) / W.sum(), rtol=1e-6)
    p = np.array([0, 1e-20, 0.5, 1])
    found = kde.quantile(p)
    np.testing.assert_allclose(W @ parts.cdf(found) / W.sum(), p, rtol=1e-4)
    assert found[0] == -np.inf and found[-1] == np.inf


def test_many_pairs_go_tile_by_tile():
    x, q = default_rng(2).normal(size=3001), np.linspace(-4, 4, 131)
    np.testing.assert_allclose(fit_parzen(x, 0.2).cdf(q), stats.norm.cdf(q[:, None], x, 0.2).mean(1), rtol=1e-6)


@pytest.mark.parametrize("domain", [{"bounds": (0, 1)}, {"period": 1}])
@pytest.mark.slow
def test_one_feature_on_a_domain(domain):
    kde = fit_parzen(X[:, 0], 0.15, weights=W, **domain)
    pdf, cdf = np.asarray(kde.pdf(LINE), float), kde.cdf(LINE)
    np.testing.assert_allclose(cdf, integrate.cumulative_simpson(pdf, x=LINE, initial=0), atol=1e-6)
    np.testing.assert_allclose(kde.quantile(cdf), LINE, atol=1e-4)
    draws = kde.sample(KEY, 20_000)
    assert draws.shape == (20_000,) and draws.min() >= 0 and draws.max() <= 1
    assert stats.kstest(draws, lambda q: np.interp(q, LINE, cdf)).pvalue > 0.01
    assert kde.entropy(4000) == pytest.approx(-integrate.simpson(pdf * np.log(pdf), x=LINE), abs=1e-3)


@pytest.mark.slow
def test_slices_of_a_bounded_and_periodic_density():
    kde = fit_parzen(X, [0.15, 0.2], weights=W, factors=0.8 + X[:, 1], bounds=[(0, 1), None], period=[None, 1])
    t = LINE[::4]
    joint = np.asarray(kde.pdf(np.stack(np.meshgrid(t, t, indexing="ij"), -1)), float)
    np.testing.assert_allclose(kde.marginal(1).pdf(t), integrate.simpson(joint, x=t, axis=0), rtol=1e-4)
    row = joint[:, 10]
    np.testing.assert_allclose(kde.conditional(1, 3.2).pdf(t), row / integrate.simpson(row, x=t), rtol=1e-4)
    across_the_seam = np.hstack([joint[:21, 40:-1], joint[:21, :11]])
    expected = integrate.simpson(integrate.simpson(across_the_seam, dx=0.02), dx=0.02)
    np.testing.assert_allclose(kde.probability([[-1, 0.8], [-np.inf, -5]], [[0.4, 0.2], [1, 5]]), [expected, 1], 1e-4)


@pytest.mark.parametrize("d", [2, 3])
def test_boxes_under_a_correlated_window(d):
    rng = np.random.default_rng(d)
    x, root, low = rng.normal(size=(5, d)), rng.normal(size=(d, d)), np.r_[-np.inf, np.full(d - 1, -0.5)]
    peer = stats.multivariate_normal(cov=root @ root.T, seed=0, abseps=1e-7, releps=1e-7)

    def ours(unit):
        return fit_parzen(unit * x, bandwidth_matrix=root @ root.T).probability(low, np.ones(d))

    def theirs(unit):
        return peer.cdf(1 - unit * x, lower_limit=low - unit * x).mean()

    value, slope = jax.value_and_grad(ours)(1.0)
    np.testing.assert_allclose(value, theirs(1), atol=1e-5)
    np.testing.assert_allclose(slope, (theirs(1.01) - theirs(0.99)) / 0.02, atol=2e-4)
    chance = fit_parzen(x, bandwidth_matrix=root @ root.T).cdf(np.ones(d))
    np.testing.assert_allclose(chance, peer.cdf(1 - x).mean(), atol=1e-5)


def test_a_bandwidth_matrix():
    kde, t = fit_parzen(X, bandwidth_matrix=H), np.linspace(-1.5, 2.5, 201)
    row = np.exp(oracle.logpdf(np.c_[t, 0 * t + 0.7], X, bandwidth_matrix=H))
    np.testing.assert_allclose(kde.conditional(1, 0.7).pdf(t), row / integrate.simpson(row, x=t), atol=1e-5)
    oracle.assert_within_bound(kde.marginal(0).logpdf(t), oracle.logpdf(t, X[:, 0], 0.2))
    np.testing.assert_allclose(np.cov(kde.sample(KEY, 20_000).T), np.cov(X.T, ddof=0) + H, atol=2e-3)


def test_radial_draws():
    radii = np.linalg.norm(fit_parzen(np.zeros((1, 3)), 2.0, window="box", radial=True).sample(KEY, 5000), axis=1)
    assert stats.kstest(radii**3, "uniform").pvalue > 0.01


def test_derivatives_of_a_quantile_and_the_entropy():
    """One sample at a with bandwidth h is N(a, h²)."""

    def both(a):
        kde = fit_parzen(a[:1], a[1])
        return jnp.stack([kde.quantile(a[2]), kde.entropy(4096)])

    z = stats.norm.ppf(0.9)
    slopes = jax.jit(jax.jacrev(both))(jnp.array([3.0, 2.0, 0.9]))
    np.testing.assert_allclose(slopes[0], [1, z, 2 / stats.norm.pdf(z)], rtol=1e-5)
    np.testing.assert_allclose(slopes[1], [0, 0.5, 0], atol=5e-3)


@pytest.mark.parametrize(
    ("options", "call", "complaint"),
    [
        ({}, lambda kde: kde.quantile(0.5), "quantile needs one feature"),
        ({}, lambda kde: kde.marginal(0).quantile([0.5, 1.5]), "entry 1"),
        ({}, lambda kde: kde.cdf([0, np.nan]), "q holds NaN"),
        ({}, lambda kde: kde.probability([0, 1], [1, 0]), "low must not be above high"),
        ({}, lambda kde: kde.marginal([0, -2]), "different axes"),
        ({}, lambda kde: kde.conditional([0, 1], [0, 0]), "every axis"),
        ({}, lambda kde: kde.conditional(0, [0, 0]), "one entry for each"),
        ({"window": "box"}, lambda kde: kde.conditional(0, 9.0), "density is zero"),
        ({"window": "box", "radial": True}, lambda kde: kde.marginal(0), "radial=True"),
        ({"window": "box", "radial": True}, lambda kde: kde.cdf([0, 0]), "radial=True"),
    ],
)
def test_refusals(options, call, complaint):
    with pytest.raises(ValueError, match=complaint):
        call(fit_parzen(X, 0.1, **options))
