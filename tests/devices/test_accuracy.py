"""Every way of the engine against float64 brute force, on the default device. The device check runs these."""

import jax
import numpy as np
import oracle
import pytest

import jaxpr_rec as pr

pytestmark = pytest.mark.device

IS_HOPPER = getattr(jax.devices()[0], "compute_capability", "") == "9.0"
RNG = np.random.default_rng(0)
ROWS = np.arange(0, 3001, 125)


@pytest.fixture(params=["xla", "hopper"] if IS_HOPPER else ["xla"])
def kernel(request):
    with pr.tuning(request.param):
        yield


@pytest.mark.parametrize("d", [3, 20])
def test_exact_gaussian_sums(kernel, d):
    x, weights = 1e6 + RNG.standard_t(5, (3001, d)), RNG.lognormal(0, 3, 3001)
    for h in (0.7, 0.03):  # at the second most terms underflow
        values, routes = pr.density.fit_parzen(x, h, weights=weights).loo_logpdf("exact", return_routes=True)
        oracle.assert_within_bound(values[ROWS], oracle.loo_logpdf(x, h, ROWS, weights=weights))
        assert h < 0.1 or routes.redone < 300  # or else the fast way would not be what is tested


def test_sweep_and_gradient(kernel):
    x, bandwidths = RNG.normal(size=(801, 3)), np.geomspace(0.05, 2, 8)
    expected = np.array([oracle.loo_logpdf(x, h).mean() for h in bandwidths])
    oracle.assert_within_bound(pr.density.sweep(x, bandwidths, method="exact").scores, expected)
    slope = jax.grad(lambda h: pr.density.fit_parzen(x, h).loo_logpdf("exact").mean())(0.2)
    difference = (oracle.loo_logpdf(x, 0.2 + 1e-6) - oracle.loo_logpdf(x, 0.2 - 1e-6)).mean() / 2e-6
    np.testing.assert_allclose(slope, difference, rtol=1e-3)


@pytest.mark.parametrize(
    ("d", "h", "window", "way"),
    [(2, 0.1, "gaussian", "gridded"), (2, 0.03, "biweight", "pruned"), (1, 0.1, "triangular", "running")],
)
def test_fast_ways(d, h, window, way):
    x = RNG.normal(size=(300_000, d))
    x[:100_000] = 2.5  # a spike of ties
    rows = np.argsort(abs(x - 2.5).max(axis=1))[np.r_[0, np.geomspace(100_000, 299_999, 12).astype(int)]]
    values, routes = pr.density.fit_parzen(x, h, window=window).loo_logpdf(return_routes=True)
    oracle.assert_within_bound(values[rows], oracle.loo_logpdf(x, h, rows, window=window))
    assert getattr(routes, way) > 290_000


def test_grid_and_nearest():
    x, q = 1.7e9 + RNG.normal(size=(50_000, 2)), 1.7e9 + RNG.normal(size=(5000, 2))
    grid = pr.density.fit_parzen(x, 0.2).grid(33)
    expected = np.exp(oracle.logpdf(np.stack(grid.axes, axis=1), x, 0.2))
    np.testing.assert_allclose(np.diagonal(grid.pdf), expected, atol=1e-4 * expected.max())
    expected = [np.sort(np.linalg.norm(x - point, axis=1))[:5] for point in q[:50]]
    np.testing.assert_allclose(pr.nearest(q, x, 5)[0][:50], expected, rtol=1e-6)
