"""Derivatives on each way, in every mode, against finite differences of the oracle."""

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from numpy.random import default_rng

import jaxpr_rec as pr
from jaxpr_rec._pairs import ways

pytestmark = pytest.mark.usefixtures("quick_compilation")

N = 40_000
PROBES = 24  # queries that are compared with the oracle


def make_inputs(m, n, d, h, extras=()):
    """Float32 arguments, and for each a direction that moves the value by about 1. Without m, leave one out."""
    rng = default_rng(d)
    h = np.asarray(h, float)
    inputs = {"x": rng.normal(size=(n, d)), "bandwidth": h}
    moves = {"x": h * rng.normal(size=(n, d)), "bandwidth": h * rng.uniform(0.5, 1, h.shape)}
    if m:
        inputs["q"], moves["q"] = 0.8 * rng.normal(size=(m, d)), h * rng.normal(size=(m, d))
    if "weights" in extras:
        inputs["weights"], moves["weights"] = rng.uniform(0.5, 2, n) * (np.arange(n) % 5 != 4), rng.uniform(-1, 2, n)
    if "log_weights" in extras:
        inputs["log_weights"], moves["log_weights"] = 300 + rng.normal(size=n), rng.normal(size=n)
    if "factors" in extras:
        inputs["factors"], moves["factors"] = rng.uniform(0.7, 1.4, n), rng.uniform(-1, 2, n)
    if "matrix" in extras:
        del inputs["bandwidth"], moves["bandwidth"]
        move = rng.normal(size=(d, d))
        inputs["bandwidth_matrix"], moves["bandwidth_matrix"] = h**2 * (np.eye(d) + 0.5), h**2 * (move + move.T)
    return jax.tree.map(np.float32, (inputs, moves))


def moved_oracle(inputs, move, step, rows, options):
    at = {name: np.float64(value) + step * np.float64(move[name]) for name, value in inputs.items()}
    q, skip = (at.pop("q")[rows], None) if "q" in at else (at["x"][rows], rows)
    return oracle.logpdf(q, skip=skip, **at, **options)


def check_derivatives(
    inputs, moves, route, *, second=False, method="auto", step=1e-6, bound=1e-3, rows=None, **options
):
    """Forward and reverse slopes in each argument, and with `second` the curvature in all at once."""
    m = len(inputs.get("q", inputs["x"]))
    rows = np.arange(min(m, PROBES)) if rows is None else rows
    seed = np.zeros(m, np.float32)
    seed[rows] = default_rng(0).uniform(0.5, 1, len(rows))

    def logpdf(inputs):
        kde = pr.density.fit_parzen(**{k: v for k, v in inputs.items() if k != "q"}, **options)
        if "q" in inputs:
            return kde.logpdf(inputs["q"], method, return_routes=True)
        return kde.loo_logpdf(method, return_routes=True)

    def with_gradient(inputs, seed):
        value, pull_back, routes = jax.vjp(logpdf, inputs, has_aux=True)
        return value, pull_back(seed.astype(value.dtype))[0], routes

    @jax.jit
    def derivatives(inputs, move, seed):
        if second:
            (value, gradient, routes), (slope, curvature, _) = jax.jvp(
                lambda a: with_gradient(a, seed), (inputs,), (move,)
            )
            return value, slope, gradient, curvature, routes
        value, forward, routes = jax.linearize(logpdf, inputs, has_aux=True)
        return value, forward(move), jax.linear_transpose(forward, inputs)(seed.astype(value.dtype))[0], None, routes

    def dot(a, b):
        return sum(np.vdot(np.float64(a[name]), np.float64(b[name])) for name in a)

    def at(move, step):
        return moved_oracle(inputs, move, step, rows, options)

    for name in inputs:
        move = {other: moves[other] * (other == name) for other in moves}
        value, slope, gradient, _, routes = derivatives(inputs, move, seed)
        assert getattr(routes, route) > 0.8 * m, routes
        expected = (at(move, step) - at(move, -step)) / (2 * step)
        size = np.abs(expected).max()
        np.testing.assert_allclose(np.asarray(slope)[rows], expected, atol=bound * size + 1e-8, err_msg=name)
        assert abs(dot(gradient, move) - seed[rows] @ expected) <= bound * np.abs(expected).sum() + 1e-8, name
    oracle.assert_within_bound(np.asarray(value)[rows], at(moves, 0))
    if second:
        curvature = derivatives(inputs, moves, seed)[3]
        expected = (at(moves, 1e-4) - 2 * at(moves, 0) + at(moves, -1e-4)) / 1e-8
        assert abs(dot(curvature, moves) - seed[rows] @ expected) <= bound * np.abs(expected).sum()


LARGE = {
    "patches-1d": ((N, N, 1, 0.1, ["weights"]), "gridded", {"second": True}),
    "patches-2d-leave-one-out": ((0, N, 2, [0.2, 0.3], ["log_weights"]), "gridded", {}),
    "patches-3d-matrix": ((N, N, 3, 0.3, ["matrix"]), "gridded", {}),
    "running_sums-triweight": ((N, N, 1, 0.1, ["weights"]), "running", {"window": "triweight", "second": True}),
    "running_sums-exponential": ((0, N, 1, 0.1, ["weights"]), "running", {"window": "exponential", "step": 1e-8}),
    "pruning-gaussian": ((N, N, 2, 0.01, ["weights", "factors"]), "pruned", {}),
    "pruning-compact": ((0, N // 2, 2, 0.08, ["weights"]), "pruned", {"window": "triweight", "second": True}),
    "gaussian-differences": ((600, 2000, 3, 0.4, ["weights", "factors"]), "exact", {"second": True}),
    "gaussian-product": ((0, 1000, 12, np.linspace(1, 2, 12), ["log_weights"]), "exact", {}),
    "direct": ((600, 2000, 2, [0.4, 0.6], ["weights", "factors"]), "exact", {"window": "exponential", "radial": True}),
    "few-queries": ((3, 100_000, 2, 0.2, ["weights"]), "exact", {}),
}


@pytest.mark.parametrize("case", LARGE)
@pytest.mark.slow
def test_each_way(case, keep_only):
    keep_only(case.split("-")[0])
    shape, route, options = LARGE[case]
    check_derivatives(*make_inputs(*shape), route, **options)


@pytest.mark.parametrize(
    ("window", "radial", "extras"),
    [
        ("gaussian", False, ["weights", "factors", "matrix"]),
        ("exponential", False, ["log_weights"]),
        ("triangular", True, ["weights"]),
        ("epanechnikov", False, ["log_weights", "factors"]),
        ("biweight", True, ["matrix"]),
        ("cosine", False, []),
    ],
)
def test_one_tile(window, radial, extras):
    inputs, moves = make_inputs(20, 200, 2, 1.5, extras)
    second = window in ("gaussian", "biweight")  # a second difference is wrong across a corner
    check_derivatives(inputs, moves, "exact", second=second, window=window, radial=radial)


@pytest.mark.slow
def test_gaussian_way_in_pieces_of_queries(monkeypatch):
    monkeypatch.setattr(ways, "_FEATURES_AT_ONCE", 1)
    inputs, moves = make_inputs(0, 2101, 2, 0.3)
    check_derivatives(inputs, moves, "exact", method="exact", rows=np.arange(0, 2101, 100))


@pytest.mark.slow
def test_patches_in_float64(x64, keep_only):
    keep_only("patches")
    inputs, moves = jax.tree.map(np.float64, make_inputs(N, N, 1, 0.1, ["weights"]))
    check_derivatives(inputs, moves, "gridded", step=1e-5, bound=1e-7)


def test_a_zero_weight_far_from_the_other_samples_has_its_slope():
    slope = jax.grad(lambda w: pr.criteria.parzen_log_sum(6.0, [0.0, 6.0], 1.0, weights=w))(jnp.array([1.0, 0.0]))
    np.testing.assert_allclose(slope, [0, np.exp(18) - 1], rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("window", oracle.LOG_WINDOWS)
def test_at_a_sample_at_an_edge_and_out_of_reach(window):
    x = np.array([0.0, 0.25, 1.0])
    q = np.array([0.0, 0.25, 1.0, 50.0])  # 0 and 1 are on each other's edge, except for the box
    slopes = jax.grad(lambda *a: pr.criteria.parzen_log_sum(*a, window=window).sum(), (0, 1, 2))(q, x, 1.0)
    assert all(np.isfinite(slope).all() for slope in slopes)
    above, below = (oracle.logpdf(q[:3] + step, x, window=window) for step in (1e-7, -1e-7))
    np.testing.assert_allclose(slopes[0][:3], (above - below) / 2e-7, atol=1e-4)


def test_running_sums_at_samples_and_edges(keep_only):
    keep_only("running_sums")
    window = "triangular"
    x = default_rng(0).integers(-40, 40, N) / 4

    def total(q):
        values, routes = pr.density.fit_parzen(x, 1.0, window=window).logpdf(q, return_routes=True)
        return values.sum(), routes

    slopes, routes = jax.jit(jax.grad(total, has_aux=True))(x)
    assert routes.running == N
    above, below = (oracle.logpdf(x[:100] + step, x, window=window) for step in (1e-7, -1e-7))
    np.testing.assert_allclose(slopes[:100], (above - below) / 2e-7, atol=1e-4)


@pytest.mark.slow
def test_vmap_of_grad_over_single_queries(keep_only):
    keep_only("patches")
    x, q = np.float32(default_rng(0).normal(size=(2, N, 2)))
    q[0], q[1] = 30, np.nan
    q[2:30] *= np.linspace(1, 6, 28)[:, None] / np.linalg.norm(q[2:30], axis=1, keepdims=True)  # out into the tail
    slopes = jax.jit(lambda kde, q: jax.vmap(jax.grad(kde.logpdf))(q))(pr.density.fit_parzen(x, 0.25), q)
    rows = [0, *range(2, 30)]
    offsets = np.float64(x) - q[rows, None]
    shares = oracle.special.softmax(-8 * (offsets**2).sum(axis=-1), axis=1)
    np.testing.assert_allclose(slopes[np.array(rows)], 16 * np.einsum("ij,ijk->ik", shares, offsets), 1e-3, 1e-3)
    np.testing.assert_array_equal(np.isnan(slopes).any(axis=1), np.arange(N) == 1)


@pytest.mark.slow
def test_vmap_over_bandwidths_and_data_sets_on_patches(keep_only):
    keep_only("patches")
    x = np.float32(default_rng(0).normal(size=(3, N)))
    h = np.float32([0.05, -1, 0.3])

    def score(x, h):
        values, routes = pr.density.fit_parzen(x, h).loo_logpdf(return_routes=True)
        return values[:PROBES].sum(), routes

    (values, routes), slopes = jax.jit(jax.vmap(jax.value_and_grad(score, 1, has_aux=True)))(x, h)
    assert np.isnan(values[1]) and np.isnan(slopes[1])
    for lane in (0, 2):
        below, at, above = (
            oracle.loo_logpdf(x[lane], float(h[lane]) + step, np.arange(PROBES)).sum() for step in (-1e-6, 0, 1e-6)
        )
        assert routes.gridded[lane] > 0.9 * N
        oracle.assert_within_bound(values[lane], at, PROBES * 1e-4)
        np.testing.assert_allclose(slopes[lane], (above - below) / 2e-6, rtol=1e-3, atol=1e-3)


@pytest.mark.slow
def test_memory_of_the_exact_gradient_at_a_million_points():
    points = jax.ShapeDtypeStruct((10**6, 3), jnp.float32)
    total = jax.value_and_grad(lambda *a: pr.criteria.parzen_log_sum(*a, method="exact").sum(), (0, 1, 2))
    compiled = jax.jit(total).lower(points, points, 0.1).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 512 * 2**20
