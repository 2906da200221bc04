import jax
import jax.numpy as jnp
import numpy as np
import optax
import oracle
import pytest
from numpy.random import default_rng

import jaxpr_rec as pr
from jaxpr_rec.criteria import parzen_log_sum

pytestmark = pytest.mark.usefixtures("quick_compilation")

Q, X = np.float32(default_rng(0).normal(size=(2, 20, 2)))


def test_parzen_log_sum_is_the_log_density():
    options = {"window": "biweight", "radial": True, "weights": np.arange(20), "factors": np.linspace(1, 2, 20)}
    oracle.assert_within_bound(parzen_log_sum(Q, X, [1, 2], **options), oracle.logpdf(Q, X, [1, 2], **options))


@pytest.mark.slow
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


A = np.float32([0.5, -1, 2])
Y = np.random.default_rng(0).integers(-3, 4, (40, 3))
WEIGHTS = np.random.default_rng(1).integers(0, 3, 40)


@pytest.mark.parametrize(
    ("criterion", "term", "slope"),
    [
        (pr.criteria.perceptron, lambda z, s: -z * (z <= 0), lambda z, s: -1.0 * (z <= 0)),
        (pr.criteria.relaxation, lambda z, s: z**2 / (2 * s) * (z <= 0), lambda z, s: z / s * (z <= 0)),
        (pr.criteria.squared_error, lambda z, s: z**2, lambda z, s: 2 * z),
        (pr.criteria.misclassified, lambda z, s: 1.0 * (z <= 0), lambda z, s: 0 * z),
    ],
)
def test_linear_criteria_and_their_gradients(criterion, term, slope):
    z, squares = Y @ A - 0.5, (Y**2).sum(axis=1)
    assert (z == 0).any()
    rows = np.where(WEIGHTS[:, None] > 0, Y, np.nan)
    value, gradient = jax.value_and_grad(criterion)(A, rows, 0.5, weights=WEIGHTS)
    np.testing.assert_allclose(value, WEIGHTS @ term(z, squares), rtol=1e-6)
    np.testing.assert_allclose(gradient, WEIGHTS * slope(z, squares) @ Y, rtol=1e-6)
    with pytest.raises(ValueError, match=r"Y holds NaN"):
        criterion(A, rows)
    with pytest.raises(ValueError, match=r"a must have shape \(3,\)"):
        criterion(A[:2], Y)


def test_optax_descends_the_perceptron_criterion_from_zero():
    rows = pr.classify.normalize_signs([1, 2, 3, 4], [0, 0, 0, 1])
    a, optimizer, slope = jnp.zeros(2), optax.sgd(1.0), jax.jit(jax.grad(pr.criteria.perceptron))
    np.testing.assert_array_equal(slope(a, rows), -rows.sum(axis=0))
    for _ in range(60):
        a = optax.apply_updates(a, optimizer.update(slope(a, rows), optimizer.init(a))[0])
    assert pr.criteria.misclassified(a, rows) == 0


def test_fishers_criterion_for_two_classes_and_for_more():
    x, y = np.random.default_rng(2).normal(size=(60, 3)), np.arange(60) % 3
    first, second = (x[(y == 0) == side] @ A for side in (True, False))
    expected = (first.mean() - second.mean()) ** 2 / (20 * first.var() + 40 * second.var())
    np.testing.assert_allclose(pr.criteria.fisher(A, x + 1e9, y != 0), expected, rtol=1e-5)
    np.testing.assert_allclose(jax.jit(pr.criteria.fisher)(A, x, y != 0), expected, rtol=1e-5)
    W = np.c_[A, [1, 1, 0]]
    within = sum(20 * np.cov(x[y == k].T, ddof=0) for k in range(3))
    between = 60 * np.cov(x.T, ddof=0) - within
    expected = np.linalg.det(W.T @ between @ W) / np.linalg.det(W.T @ within @ W)
    np.testing.assert_allclose(pr.criteria.fisher(W, x, y), expected, rtol=1e-5)


@pytest.mark.parametrize(
    ("name", "values", "slopes"),
    [
        ("zero_one", [1, 1, 0, 0], [0, 0, 0, 0]),
        ("perceptron", [200, 0, 0, 0], [-1, -1, 0, 0]),
        ("hinge", [201, 1, 0, 0], [-1, -1, -1, 0]),
        ("logistic", np.logaddexp(0, [200, 0, -1, -30]), -1 / (1 + np.exp([-200, 0, 1, 30]))),
        ("squared", [201**2, 1, 0, 29**2], [-402, -2, 0, 58]),
    ],
)
def test_losses_of_the_margin(name, values, slopes):
    loss, margins = getattr(pr.criteria, f"{name}_loss"), [-200, 0, 1, 30]
    np.testing.assert_allclose(loss(margins), values, rtol=1e-6)
    np.testing.assert_allclose(jax.vmap(jax.grad(loss))(np.float32(margins)), slopes, rtol=1e-6)
    assert np.isnan(loss(np.nan))
