"""Checks that need several devices. test_sharding.py runs them in processes of their own.

Arguments: the kind of mesh axes, the mesh shape, the checks, and for two processes a port and a process number.
"""

import re
import sys

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxpr_rec as pr

N, M = 296, 52
RNG = np.random.default_rng(0)
X, Q = RNG.normal(size=(N, 2)).astype(np.float32), RNG.normal(size=(M, 2)).astype(np.float32)
W = np.where(np.arange(N) < N // 4, 0, RNG.exponential(size=N)).astype(np.float32)  # one shard has no weight
BANDWIDTHS = np.geomspace(0.02, 2, 12)


def mesh_of(kind, shape=(4,)):
    return jax.make_mesh(shape, ("x", "y")[: len(shape)], axis_types=(kind,) * len(shape))


def put(array, mesh, spec=P("x")):  # noqa: B008
    return jax.make_array_from_callback(array.shape, NamedSharding(mesh, spec), lambda index: array[index])


def fetch(array):
    """The whole array, whichever process holds its parts."""
    if not isinstance(array, jax.Array) or array.is_fully_addressable or array.is_fully_replicated:
        return np.asarray(array)
    return np.asarray(jax.device_put(array, NamedSharding(array.sharding.mesh, P())))


def loss(q, x, h, w):
    return pr.density.fit_parzen(x, h, weights=w).logpdf(q).sum()


def check_values(mesh):
    x, q, w = (put(a, mesh) for a in (X, Q, W))
    kde = pr.density.fit_parzen(x, weights=w)
    h = pr.density.select_bandwidth(X, weights=W)
    np.testing.assert_allclose(fetch(kde.bandwidth), h, rtol=1e-12)
    oracle.assert_within_bound(fetch(kde.logpdf(q)), oracle.logpdf(Q, X, h, weights=W))
    oracle.assert_within_bound(fetch(kde.logpdf(Q[:3])), oracle.logpdf(Q[:3], X, h, weights=W))
    oracle.assert_within_bound(fetch(kde.loo_logpdf()), oracle.loo_logpdf(X, h, weights=W))
    only_queries = pr.density.fit_parzen(X[:-1], 0.5, window="epanechnikov").logpdf(q)
    oracle.assert_within_bound(fetch(only_queries), oracle.logpdf(Q, X[:-1], 0.5, window="epanechnikov"))


def check_large_values(mesh):
    """Shards that are large enough for the lattice, with timestamps that float32 cannot hold, and rows to pad."""
    x = 1.7e9 + np.random.default_rng(1).normal(0, 30, 60_002)
    spread = jax.device_put(pr.precise(x), NamedSharding(mesh, P("x")))
    values, routes = pr.density.fit_parzen(spread, 4.0).loo_logpdf(return_routes=True)
    rows = np.argsort(x)[np.linspace(0, len(x) - 1, 20).astype(int)]
    oracle.assert_within_bound(fetch(values)[rows], oracle.loo_logpdf(x, 4.0, rows))
    assert routes.gridded > 59_000


def check_gradients(mesh):
    gradient = jax.jit(jax.grad(loss, (0, 1, 2, 3)))
    for actual, expected in zip(gradient(put(Q, mesh), put(X, mesh), 0.3, put(W, mesh)), gradient(Q, X, 0.3, W)):
        np.testing.assert_allclose(fetch(actual), expected, rtol=1e-4, atol=1e-5)


def check_sweep_and_grid(mesh):
    tied = np.tile(X[: N // 2], (2, 1))  # each row's twin is on another device
    one, many = (pr.density.sweep(x, BANDWIDTHS) for x in (tied, put(tied, mesh)))
    np.testing.assert_allclose(fetch(many.scores), one.scores, rtol=1e-5, atol=1e-5)
    assert many.best == one.best > 0.1 and many.report.ties == 1
    one, many = (pr.density.fit_parzen(x, 0.3).grid(16).pdf for x in (X, put(X, mesh)))
    np.testing.assert_allclose(fetch(many), one, atol=1e-6)


def check_samples_stay_put(mesh):
    """No collective, and so no device, ever holds more than a shard of rows."""
    n = 404

    def job(x, w):
        kde = pr.density.fit_parzen(x, weights=w)
        best = pr.density.sweep(x, BANDWIDTHS[:2], weights=w).best
        return (kde.loo_logpdf() * w).sum(), (best, kde.grid(8).pdf)

    x, w = (jax.ShapeDtypeStruct(s, jnp.float32, sharding=NamedSharding(mesh, P("x"))) for s in ((n, 2), (n,)))
    program = jax.jit(jax.value_and_grad(job, has_aux=True)).lower(x, w).compile().as_text()
    assert "collective-permute" in program and f"[{n // 4},2]" in program
    whole = re.findall(rf".* = \w+\[(?:\d+,)*{n}[,\]].*", program)
    assert not whole, "\n".join(line[:300] for line in whole)


def check_own_shard_map(mesh):
    def shard_loss(q, h):
        return jax.lax.psum(loss(q, X, h, None), "x")

    total = jax.shard_map(shard_loss, mesh=mesh, in_specs=(P("x"), P()), out_specs=P())
    actual = jax.jit(jax.value_and_grad(total, 1))(put(Q, mesh), 0.3)
    np.testing.assert_allclose(actual, jax.value_and_grad(loss, 2)(Q, X, 0.3, None), rtol=1e-5)


def check_bad_input(mesh):
    bad = X.copy()
    bad[200, 1] = np.nan
    with pytest.raises(ValueError, match="row 200"):
        pr.density.fit_parzen(put(bad, mesh), 0.3)
    slopes = jax.jit(jax.grad(loss, (0, 1, 2, 3)))(put(Q, mesh), put(bad, mesh), 0.3, put(W, mesh))
    assert all(np.isnan(fetch(slope)).all() for slope in slopes)


if __name__ == "__main__":
    kind, shape, checks, *cluster = sys.argv[1:]
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_disable_most_optimizations", True)  # compiling is what these checks spend their time on
    jax.config.update("jax_num_cpu_devices", 2 if cluster else 4)
    if cluster:
        address = f"127.0.0.1:{int(cluster[0])}"
        jax.distributed.initialize(
            address, 2, int(cluster[1]), coordinator_bind_address=address, cluster_detection_method="deactivate"
        )
    mesh = mesh_of(AxisType[kind], tuple(map(int, shape.split("x"))))
    for name in checks.split(","):
        globals()[f"check_{name}"](mesh)
        print(name, "ok", flush=True)
