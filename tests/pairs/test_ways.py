"""Each way of the engine, on problems large enough to take it, against the oracle."""

import jax
import numpy as np
import oracle
import pytest
from numpy.random import default_rng

import jaxpr_rec as pr

N = 40_000
OTHER_WINDOWS = [name for name in oracle.LOG_WINDOWS if name != "gaussian"]


def normal(n, d, seed=0):
    return default_rng(seed).normal(size=(n, d))


def check(q, x, bandwidth="auto", *, method="auto", tolerance=None, jit=False, **options):
    """Compare the first queries and the least likely with the oracle, and return the routes. No q: leave one out."""

    def evaluate(kde, q):
        if q is None:
            return kde.loo_logpdf(method, tolerance=tolerance, return_routes=True)
        return kde.logpdf(q, method, tolerance=tolerance, return_routes=True)

    kde = pr.density.fit_parzen(x, bandwidth, **options)
    values, routes = jax.jit(evaluate)(kde, None if q is None else pr.precise(q)) if jit else evaluate(kde, q)
    values = np.asarray(values)
    assert not np.isnan(values).any()
    assert routes.gridded + routes.running + routes.pruned + routes.exact == len(values)
    # A fast way is most at risk where the density is low, just short of where it gives up.
    ranks = np.geomspace(1, len(values), 60).astype(int) - 1
    rows = np.union1d(np.arange(min(len(values), 40)), np.argsort(values)[ranks])
    bandwidth = 1.0 if "bandwidth_matrix" in options else bandwidth
    expected = (
        oracle.loo_logpdf(x, bandwidth, rows, **options)
        if q is None
        else oracle.logpdf(q[rows], x, bandwidth, **options)
    )
    absolute, relative = (1e-10, 1e-12) if values.dtype == np.float64 else (tolerance or 1e-4, (tolerance or 1e-4) / 10)
    oracle.assert_within_bound(values[rows], expected, absolute, relative)
    return routes


class TestExact:
    @pytest.mark.parametrize("d", [3, 12, 100])
    def test_gaussian_forms(self, d, settled):
        check(normal(600, d, 1), normal(2001, d), 0.3 * d**0.5, method="exact")
        assert settled["gaussian"] > 500

    @pytest.mark.parametrize("d", [3, 12])
    def test_shifted_form_where_every_term_underflows(self, d, settled):
        check(normal(600, d, 1), normal(2001, d), 0.003 * d, method="exact")
        assert settled["shifted_gaussian"] > 100

    @pytest.mark.parametrize("d", [3, 12])
    def test_clusters_far_from_the_middle(self, d):
        q, x = (normal(n, d, n) + 1000 * (-1) ** np.arange(n)[:, None] for n in (600, 2001))
        assert check(q, x, 0.2, method="exact").exact == 600

    @pytest.mark.parametrize("d", [2, 12])
    def test_leave_one_out_with_factors_and_a_dominant_weight(self, d, settled):
        rng = default_rng(1)
        weights = rng.uniform(size=1000) * (np.arange(1000) % 7 != 1)
        weights[0] = 1e20
        for w in (weights, np.minimum(weights, 1)):
            check(None, normal(1000, d), 0.3 * d, weights=w, factors=rng.uniform(0.5, 2, 1000), method="exact")
        assert settled["gaussian"] > 500

    @pytest.mark.parametrize("window", ["gaussian", "epanechnikov"])
    def test_log_weights_that_span_thousands(self, window):
        log_weights = default_rng(2).uniform(-4000, 4000, 2001)
        check(normal(600, 2, 1), normal(2001, 2), 0.1, log_weights=log_weights, window=window, method="exact")

    @pytest.mark.parametrize(
        ("window", "radial", "d"),
        [("box", False, 2), ("exponential", True, 5), ("cosine", False, 20), ("triweight", False, 100)],
    )
    def test_direct_tiles(self, window, radial, d, settled):
        check(normal(600, d, 1), normal(2001, d), 1 + d**0.5, window=window, radial=radial, method="exact")
        assert settled["direct"] == 600

    @pytest.mark.parametrize(("window", "m"), [("gaussian", 1), ("biweight", 6)])
    def test_few_queries(self, window, m, settled):
        x, weights = normal(300_001, 2), default_rng(1).integers(0, 3, 300_001)
        x[weights == 0] = np.nan
        check(3 * normal(m, 2, 2), x, 0.3, weights=weights, window=window)
        assert settled["reading_once"] == m

    @pytest.mark.slow
    def test_float64(self, settled, x64):
        for h in (1.0, 0.012):
            check(normal(600, 12, 1), normal(2001, 12), h, method="exact")
        assert settled["gaussian"] > 500 and settled["shifted_gaussian"] > 100


class TestPatches:
    @pytest.fixture(autouse=True)
    def _alone(self, keep_only):
        keep_only("patches")

    @pytest.mark.parametrize("d", [1, 2, 3])
    @pytest.mark.slow
    def test_light_tails(self, d):
        assert check(normal(N, d, 1), normal(N, d), 0.1 * d).gridded > 0.9 * N

    @pytest.mark.parametrize("d", [1, 2, 3])
    @pytest.mark.slow
    def test_float64(self, d, x64):
        n = 100_000 if d == 3 else N
        assert check(normal(n, d, 1), normal(n, d), 0.15 * d).gridded > 0.5 * n

    @pytest.mark.parametrize("d", [1, 2, 3])
    def test_a_patch_for_each_cluster(self, d):
        q, x = (normal(N, d, seed) + 1e6 * (np.arange(N) % 2)[:, None] for seed in (0, 1))
        assert check(q, x, 0.5).gridded > 0.9 * N

    @pytest.mark.parametrize("d", [1, 2])
    def test_far_outliers_do_not_spoil_the_rest(self, d):
        q, x = normal(N, d, 1), normal(N, d)
        x[:3], q[:5] = np.array([[1e6], [-1e12], [1e30]]), np.array([[1e6], [-1e12], [1e30], [1e9], [50]])
        assert check(q, x, 0.2).gridded > 0.9 * N

    def test_thin_manifold(self):
        angles = default_rng(0).uniform(0, 2 * np.pi, (2, N))
        q, x = np.stack([np.cos(angles), np.sin(angles)], axis=-1)
        routes = check(q * (1 + 0.1 * normal(N, 1)), x, 0.05)
        assert routes.gridded > 0.5 * N and routes.redone > 0

    @pytest.mark.parametrize("scale", [1e-50, 1e50])
    def test_units_and_offset(self, scale):
        q, x = (scale * (1.7e9 + normal(N, 2, seed)) for seed in (0, 1))
        assert check(q, x, 0.2 * scale).gridded > 0.9 * N

    @pytest.mark.parametrize("tolerance", [1e-5, 1e-2])
    def test_tolerance(self, tolerance):
        q, x = 2 * normal(N, 1, 1), normal(N, 1)
        routes = check(q, x, 0.2, tolerance=tolerance)
        assert routes.gridded > 0.9 * N if tolerance > 1e-4 else routes.exact + routes.pruned > 0

    @pytest.mark.slow
    def test_leave_one_out_with_weights_across_twelve_orders(self):
        x = normal(N, 2)
        for exponents in (default_rng(1).uniform(-12, 0, N), -12.0 * (x[:, 0] > 0), -12.0 * (np.arange(N) > 0)):
            routes = check(None, x, [0.2, 0.3], weights=10**exponents)
            assert routes.gridded > 0.3 * N and routes.redone > 0

    @pytest.mark.slow
    def test_sparse_queries_beside_a_spike_of_a_million_ties(self):
        x = np.concatenate([np.full(10**6, 0.123), default_rng(0).uniform(-20, 20, 50)])
        q = np.concatenate([np.linspace(3, 11, 40), default_rng(1).uniform(-12, 12, 4000)])
        routes = check(q, x, 1.0)
        assert routes.gridded > 1000

    @pytest.mark.slow
    def test_nanoseconds(self):
        q, x = 1_700_000_000_000_000_001 + (3000 * normal(2 * N, 1)).astype(np.int64).reshape(2, N)
        assert check(q, x, 200.0).gridded > 0.9 * N


class TestRunningSums:
    @pytest.fixture(autouse=True)
    def _alone(self, keep_only):
        keep_only("running_sums")

    @pytest.mark.parametrize("window", OTHER_WINDOWS)
    def test_each_window(self, window):
        q, x = 1.7e9 + default_rng(0).standard_t(3, (2, N))
        assert check(q, x, 0.3, window=window).running > 0.9 * N
        # On whole numbers, samples lie exactly on the queries and on the edges of their windows.
        assert check(np.round(3 * q), np.round(3 * x), 6.0, window=window).running > 0.9 * N

    @pytest.mark.parametrize("window", ["exponential", "epanechnikov"])
    @pytest.mark.slow
    def test_leave_one_out_with_weights_across_twelve_orders(self, window):
        x = normal(N, 1)
        x[:2] = [[1e15], [-1e30]]
        for exponents in (default_rng(1).uniform(-12, 0, N), -12.0 * (x[:, 0] > 0)):
            assert check(None, x, 0.05, window=window, weights=10**exponents).running > 0.3 * N

    @pytest.mark.parametrize("window", ["exponential", "triangular"])
    @pytest.mark.slow
    def test_float64(self, window, x64):
        assert check(normal(N, 1, 1), normal(N, 1), 1.0, window=window).running > 0.5 * N


class TestPruning:
    @pytest.fixture(autouse=True)
    def _alone(self, keep_only):
        keep_only("pruning")

    @pytest.mark.parametrize(("d", "h"), [(2, 0.003), (4, 0.004)])
    @pytest.mark.slow
    def test_gaussian(self, d, h):
        q, x = default_rng(0).standard_t(3, (2, 100_000 if d > 3 else N, d))
        q[:2] *= 1e9
        assert check(q, x, h).pruned > 0.9 * len(q)

    @pytest.mark.parametrize(("window", "radial"), [("box", False), ("epanechnikov", True), ("exponential", False)])
    @pytest.mark.slow
    def test_other_windows(self, window, radial):
        h = 0.003 if window == "exponential" else 0.1
        assert check(1e9 + normal(N, 2, 1), 1e9 + normal(N, 2), [h, 2 * h], window=window, radial=radial).pruned == N

    @pytest.mark.parametrize(("window", "h"), [("gaussian", 0.005), ("biweight", 0.05)])
    @pytest.mark.slow
    def test_leave_one_out_with_log_weights_and_factors(self, window, h):
        rng = default_rng(1)
        factors = rng.lognormal(0, 0.5, N)
        for span in (5, 2000):
            log_weights = np.where(np.arange(N) % 7 == 1, -np.inf, rng.uniform(0, span, N))
            assert (
                check(None, normal(N, 2), h, window=window, log_weights=log_weights, factors=factors).pruned > 0.9 * N
            )

    @pytest.mark.slow
    def test_a_one_sided_window_with_a_matrix(self):
        matrix = 1e-3 * np.array([[2, 1], [1, 1]])
        assert check(normal(N, 2, 1), normal(N, 2), window=oracle.ramp, bandwidth_matrix=matrix).pruned == N

    @pytest.mark.slow
    def test_float64(self, x64):
        assert check(normal(N, 2, 1), normal(N, 2), 0.003).pruned > 0.9 * N


@pytest.mark.parametrize("jit", [False, True])
@pytest.mark.slow
def test_heavy_tails_pass_from_patches_to_the_other_ways(jit):
    q, x = default_rng(0).standard_t(3, (2, N, 2))
    routes = check(q, x, 0.2, jit=jit)
    assert 0.8 * N < routes.gridded < N and routes.redone > 0
