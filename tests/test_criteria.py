import jax
import numpy as np
import oracle
import pytest
from numpy.random import default_rng

from jaxpr_rec.criteria import parzen_log_sum

pytestmark = pytest.mark.usefixtures("quick_compilation")

Q, X = np.float32(default_rng(0).normal(size=(2, 20, 2)))


def test_parzen_log_sum_is_the_log_density():
    options = {"window": "biweight", "radial": True, "weights": np.arange(20), "factors": np.linspace(1, 2, 20)}
    oracle.assert_within_bound(parzen_log_sum(Q, X, [1, 2], **options), oracle.logpdf(Q, X, [1, 2], **options))


def test_hessian_and_third_derivative_of_one_window():
    np.testing.assert_allclose(jax.hessian(parzen_log_sum)(Q[0], X[:1], [1, 2]), np.diag([-1, -0.25]), atol=1e-5)
    in_h = jax.grad(jax.grad(jax.grad(lambda h: parzen_log_sum(1.0, [0.0], h))))
    np.testing.assert_allclose(in_h(2.0), 12 / 2**5 - 2 / 2**3, atol=1e-5)


def test_nested_vmap_over_bandwidths_and_single_queries():
    widths = np.float32([0.1, 0.5, 2])
    values = jax.vmap(lambda h: jax.vmap(lambda q: parzen_log_sum(q, X, h))(Q))(widths)
    oracle.assert_within_bound(values, [oracle.logpdf(Q, X, h) for h in widths])


def test_inside_scan():
    def climb(q, _):
        return q + 0.25 * jax.grad(parzen_log_sum)(q, X[:1], 1.0), None

    np.testing.assert_allclose(jax.lax.scan(climb, Q[0], length=60)[0], X[0], atol=1e-5)


def test_export():
    exported = jax.export.export(jax.jit(parzen_log_sum))(Q, X, 0.5)
    oracle.assert_within_bound(exported.call(Q, X, 0.5), oracle.logpdf(Q, X, 0.5))


@pytest.mark.parametrize("bandwidth", [None, "scott"])
def test_the_bandwidth_must_be_numbers(bandwidth):
    with pytest.raises(ValueError, match="as numbers"):
        parzen_log_sum(Q, X, bandwidth)
