"""Moments and Gaussian fits of sharded rows. JAX fixes its devices at start-up, so this is a process of its own."""

import re

import jax
import numpy as np
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import jaxpr_rec as pr

N = 4 * 1001
RNG = np.random.default_rng(0)
X, Y = np.float32(RNG.normal(100, 1, (N, 2))), np.int32(RNG.integers(0, 3, N))
W = np.float32(np.where(np.arange(N) < N // 4, 0, RNG.integers(1, 4, N)))  # one shard has no weight


def fits(x, y, w):
    density = pr.parametric.fit_gaussian(x, weights=w, shrinkage="auto")
    return pr.parametric.moments(x).update(x, w), density, pr.classify.fit_qda(x, y, weights=w, n_classes=3)


def check(kind):
    sharding = NamedSharding(jax.make_mesh((4,), ("x",), axis_types=(kind,)), PartitionSpec("x"))
    x, y, w = jax.device_put((X, Y, W), sharding)
    program = jax.jit(fits).lower(x, y, w).compile()
    whole = re.findall(rf".* = \w+\[(?:\d+,)*{N}[,\]].*", program.as_text())
    assert not whole and f"[{N // 4},2]" in program.as_text(), "\n".join(line[:300] for line in whole)
    m, density, rule = program(x, y, w)
    np.testing.assert_allclose(m.covariance(), np.cov(X.T, fweights=1 + np.int64(W)), rtol=1e-9)
    np.testing.assert_allclose(density.mean, np.average(np.float64(X), 0, W), rtol=1e-12)
    np.testing.assert_allclose(rule.covariances[1], np.cov(X[Y == 1].T, fweights=np.int64(W[Y == 1])), rtol=1e-9)
    if kind == AxisType.Explicit:
        eager = pr.parametric.fit_gaussian(x)
        np.testing.assert_allclose(eager.covariance, np.cov(X.T, ddof=0), rtol=1e-9)
        assert eager.logpdf(x).sharding.spec == sharding.spec
    print(kind.name)


if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_disable_most_optimizations", True)
    jax.config.update("jax_num_cpu_devices", 4)
    check(AxisType.Explicit)
    check(AxisType.Auto)
