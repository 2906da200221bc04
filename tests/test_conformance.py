"""The contracts that every estimator keeps. To put a new one under them, list it in ESTIMATORS."""

import dataclasses
import subprocess
import sys
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.random import default_rng

import jaxpr_rec as pr

pytestmark = pytest.mark.usefixtures("quick_compilation")

X = np.float32(default_rng(0).normal(size=(40, 2)))
Q = np.float32(default_rng(1).normal(size=(15, 2)))
W = np.float32(default_rng(2).integers(1, 4, 40))
H = np.float32(1.5)


@dataclasses.dataclass(frozen=True)
class Estimator:
    fit: Callable[..., Any]  # (x, h, weights) -> model, where h is a length in the units of x
    use: Callable[..., Any]  # (model, q) -> log densities
    has_queries: bool = True
    has_bandwidth: bool = True
    counts_rows: bool = True  # whether integer weights are repeated rows, which leaving one out breaks

    def __call__(self, x=X, h=H, weights=W, q=Q):
        return self.use(self.fit(x, h, weights), q)


def parzen(width=1, **options):
    return lambda x, h, weights: pr.density.fit_parzen(x, width * h, weights=weights, **options)


def without_bandwidth(fit, counts_rows=True, **options):
    def ignoring(x, h, weights):
        return fit(x, weights=weights, **options)

    return Estimator(ignoring, lambda model, q: model.logpdf(q), has_bandwidth=False, counts_rows=counts_rows)


def sweep(x, h, weights):
    return pr.density.sweep(x, [h / 16, h / 3, h * 4], weights=weights)


ESTIMATORS = {
    "parzen": Estimator(parzen(), lambda kde, q: kde.logpdf(q)),
    "parzen-compact": Estimator(parzen(2, window="triweight", radial=True), lambda kde, q: kde.logpdf(q)),
    "leave-one-out": Estimator(parzen(), lambda kde, q: kde.loo_logpdf()[:30], has_queries=False, counts_rows=False),
    "sweep": Estimator(sweep, lambda found, q: found.scores, has_queries=False, counts_rows=False),
    "neighbours": without_bandwidth(pr.density.fit_neighbors, counts_rows=False),
    "series": without_bandwidth(pr.density.fit_series, terms=2),
    "gaussian": without_bandwidth(pr.parametric.fit_gaussian),
}


def each(condition=lambda estimator: True):
    chosen = {name: estimator for name, estimator in ESTIMATORS.items() if condition(estimator)}
    return pytest.mark.parametrize("estimator", chosen.values(), ids=chosen)


def assert_same(actual, expected):
    np.testing.assert_allclose(actual, expected, atol=1e-4, rtol=1e-5, equal_nan=False)


def changed(array, row, value):
    array = array.copy()
    array[row] = value
    return array


@each()
def test_the_model_is_an_immutable_pytree_of_arrays(estimator):
    model = estimator.fit(X, H, W)
    leaves, structure = jax.tree.flatten(model)
    assert all(isinstance(leaf, jax.Array | np.ndarray | np.generic) for leaf in leaves)
    assert_same(jax.jit(estimator.use)(jax.tree.unflatten(structure, leaves), Q), estimator())
    assert model.report.converged
    assert len(repr(model)) < 200
    with pytest.raises(dataclasses.FrozenInstanceError):
        model.report = None


@each()
def test_jit_traces_once_for_all_bandwidths(estimator):
    traces = []

    @jax.jit
    def traced(*arguments):
        traces.append(1)
        return estimator(*arguments)

    for h in (H, 1.25 * H):
        assert_same(traced(X, h, W, Q), estimator(h=h))
    assert len(traces) == 1


@each()
def test_an_eager_call_does_not_compile_for_a_new_bandwidth(estimator, caplog):
    estimator()
    with jax.log_compiles():
        estimator(x=X + 1, h=1.25 * H)
        assert "Compiling" not in caplog.text
        jax.jit(lambda x: x + 1)(X)
        assert "Compiling" in caplog.text


@each()
def test_bad_traced_values_spoil_their_own_lane(estimator):
    lanes = [
        (X, H, W, pr.Status.OK),
        (changed(X, 3, np.nan), H, W, pr.Status.BAD_SAMPLES),
        *[(X, h, W, pr.Status.BAD_BANDWIDTH) for h in (-H, 0 * H) if estimator.has_bandwidth],
        (X, H, changed(W, 3, -1), pr.Status.BAD_WEIGHTS),
        (X, H, 0 * W, pr.Status.BAD_WEIGHTS),
        (changed(X, 35, np.nan), H, changed(W, 35, 0), pr.Status.OK),
    ]
    *arguments, statuses = (np.array(column) for column in zip(*lanes))

    def total(x, h, weights):
        model = estimator.fit(x, h, weights)
        values = estimator.use(model, Q)
        return values.sum(), (values, model.report.status)

    slopes, (values, status) = jax.jit(jax.vmap(jax.grad(total, (0, 1, 2), has_aux=True)))(*arguments)
    good = statuses == pr.Status.OK
    np.testing.assert_array_equal(status, statuses)
    assert np.isnan(values[~good]).all()
    for slope in slopes[:: 1 if estimator.has_bandwidth else 2]:
        assert np.isfinite(slope[good]).all()
        assert np.isnan(slope[~good]).reshape(sum(~good), -1).any(axis=1).all()
    assert_same(values[0], estimator())
    step = np.float32(2**-7)
    difference = (np.float64(estimator(h=H + step)) - estimator(h=H - step)).sum() / (2 * step)
    np.testing.assert_allclose(slopes[1][0], difference, rtol=5e-3)


@each(lambda estimator: estimator.has_queries)
def test_a_bad_query_spoils_its_own_row(estimator):
    q = changed(Q, 2, np.inf)
    with pytest.raises(ValueError, match=r"q .* row 2\b"):
        estimator(q=q)
    values = np.asarray(jax.jit(lambda q: estimator(q=q))(q))
    assert np.isnan(values[2])
    assert_same(np.delete(values, 2), np.delete(np.asarray(estimator()), 2))


@each()
@pytest.mark.parametrize(
    ("bad", "complaint"),
    [
        ({"x": changed(changed(X, 9, np.inf), 7, np.nan)}, r"x .* row 7\b.*zero weight"),
        ({"x": X[:0]}, "x must have shape"),
        ({"x": X[None]}, "x must have shape"),
        ({"x": X.astype(complex)}, "x must hold real numbers"),
        ({"x": [[1, 2], [3]]}, "x must be a rectangular array"),
        ({"weights": changed(W, 5, -1)}, r"weights .* row 5\b"),
        ({"weights": changed(W, 6, np.inf)}, r"weights .* row 6\b"),
        ({"weights": 0 * W}, "weights must leave"),
        ({"weights": W[1:]}, "weights must have one entry"),
    ],
)
def test_bad_concrete_values_are_named(estimator, bad, complaint):
    with pytest.raises(ValueError, match=complaint):
        estimator(**bad)


@each(lambda estimator: estimator.has_bandwidth)
@pytest.mark.parametrize("h", [0.0, np.nan])
def test_a_bad_bandwidth_is_named(estimator, h):
    with pytest.raises(ValueError, match=r"bandwidths? must be positive"):
        estimator(h=h)


@each()
def test_shapes_are_checked_while_tracing(estimator):
    with pytest.raises(ValueError, match="weights must have one entry"):
        jax.eval_shape(estimator, X, H, W[1:])


@each()
@pytest.mark.slow
def test_any_container_and_dtype(estimator):
    x, q = np.round(40 * X + 128).clip(0, 255), np.round(40 * Q + 128).clip(0, 255)
    expected = estimator(x, 40 * H, W, q)
    host = [lambda a, dtype=dtype: a.astype(dtype) for dtype in (np.uint8, np.int64, np.float16, np.float64)]
    device = [lambda a, dtype=dtype: jnp.asarray(a, dtype) for dtype in (jnp.uint8, jnp.bfloat16)]
    for convert in (*host, *device, np.ndarray.tolist, np.asfortranarray, pd.DataFrame):
        assert_same(estimator(convert(x), 40 * H, convert(W), convert(q)), expected)


@each()
@pytest.mark.parametrize(("offset", "unit"), [(1.7e9, 1), (0, 1e-20), (0, 1e20), (1e-45, 1e-50), (0, 1e50)])
def test_offsets_and_units(estimator, offset, unit):
    x, q = (offset + unit * np.float64(points) for points in (X, Q))
    assert_same(estimator(x, unit * float(H), W, q), np.float64(estimator()) - 2 * np.log(unit))


@each()
def test_precise_carries_nanoseconds_through_jit(estimator):
    x, q = (np.round(100 * points).astype(np.int64) for points in (X, Q))
    late = [pr.precise(points + 1_700_000_000_000_000_001) for points in (x, q)]
    assert_same(jax.jit(estimator)(late[0], 100 * H, W, late[1]), estimator(x, 100 * H, W, q))


@each()
def test_a_row_of_zero_weight_is_absent(estimator):
    assert_same(
        estimator(changed(X, slice(30, None), np.nan), H, changed(W, slice(30, None), 0)), estimator(X[:30], H, W[:30])
    )


@each()
def test_the_scale_of_the_weights_does_not_matter(estimator):
    for scale in (1e-300, 1e300):
        assert_same(estimator(weights=scale * np.float64(W)), estimator())


@each(lambda estimator: estimator.counts_rows)
def test_integer_weights_are_repeated_rows(estimator):
    assert_same(estimator(np.repeat(X, W.astype(int), axis=0), H, None), estimator())


@each()
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_model_does_not_share_the_users_arrays(estimator, dtype):
    # JAX adopts an array without a copy when it starts on a 64-byte boundary.
    space = np.zeros(X.size + 16, dtype)
    x = space[-space.ctypes.data % 64 // space.itemsize :][: X.size].reshape(X.shape)
    x[:], weights = X, W.astype(dtype)
    model = estimator.fit(x, H, weights)
    x[:], weights[:5] = 0, 100
    assert_same(estimator.use(model, Q), estimator())


@each()
def test_float64_when_enabled(estimator):
    single = estimator()
    with jax.enable_x64(True):
        double = estimator()
    assert (single.dtype, double.dtype) == (np.float32, np.float64)
    assert_same(np.asarray(single), np.asarray(double))


@pytest.mark.slow
def test_import_sets_no_option_and_starts_no_back_end():
    script = (
        "import jax; from jax._src import xla_bridge; before = dict(jax.config.values); import jaxpr_rec;"
        "assert all(jax.config.values[name] == value for name, value in before.items());"
        "assert not xla_bridge.backends_are_initialized()"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
