from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from classifier_contracts import Contracts
from numpy.random import default_rng
from scipy.spatial.distance import cdist
from sklearn.datasets import load_breast_cancer, load_iris
from sklearn.svm import SVC

import jaxpr_rec as pr

pytestmark = pytest.mark.usefixtures("quick_compilation")
fit_svm = pr.classify.fit_svm


class TestKernelContracts(Contracts):
    step = 0.01  # a longer one changes which vectors are free

    @staticmethod
    def fit(x, y, *, setting, **arguments):
        return fit_svm(x, y, C=setting, tolerance=1e-7, **arguments)


class TestLinearContracts(Contracts):
    n_classes, setting, follows_units = 2, 1e-4, False

    @staticmethod
    def fit(x, y, *, setting, **arguments):
        return fit_svm(x, y, C=setting, kernel="linear", **arguments)


def noisy(n=48, d=2, c=2):
    """By default of the shapes that the contracts compile."""
    rng = default_rng(0)
    x = rng.normal(size=(n, d))
    height = x[:, 0] + np.sin(2 * x[:, 1]) + 0.7 * rng.normal(size=n)
    return x, np.digitize(height, np.quantile(height, np.arange(1, c) / c)), rng.uniform(0.5, 2, n)


def libsvm(x, y, weights=None, **options):
    return SVC(**{"tol": 1e-8, **options}, decision_function_shape="ovo").fit(x, y, weights)


def duality_gap(model, x, y, weights, C, kernel):
    """Of a machine for two classes, relative and from its multipliers alone. It is 0 only at the optimum."""
    signs, alpha = 2.0 * y - 1, model.multipliers[0]
    assert (alpha >= 0).all() and (alpha <= C * weights).all() and abs(signs @ alpha) < 1e-9 * alpha.sum()
    values = kernel @ (signs * alpha)
    square = (signs * alpha) @ values
    np.testing.assert_allclose([model.objective[0], model.margin[0]], [alpha.sum() - square / 2, square**-0.5], 1e-3)
    return (square + C * weights @ np.maximum(0, 1 - signs * (values + model.bias))) / alpha.sum() - 1


def test_iris_agrees_with_libsvm():
    # Without the one repeated row, whose twin could take any part of its multiplier.
    x, y = (np.delete(array, 142, axis=0) for array in load_iris(return_X_y=True))
    model, peer = fit_svm(x, y, C=3, tolerance=1e-7), SVC(C=3, tol=1e-8).fit(x, y)
    np.testing.assert_allclose(model.scores(x), peer.decision_function(x), atol=1e-5)
    np.testing.assert_allclose(model.decisions(x), -libsvm(x, y, C=3).decision_function(x), atol=1e-5)
    np.testing.assert_array_equal(model.support, peer.support_)
    np.testing.assert_array_equal(model.support_vectors, peer.support_vectors_)
    np.testing.assert_allclose(model.multipliers[:, model.support], abs(peer.dual_coef_), atol=2e-3)
    np.testing.assert_allclose([*model.bias, model.gamma], [*-peer.intercept_, 1 / (4 * x.var())], atol=1e-5)
    assert model.report.gap <= 1e-7


@pytest.mark.parametrize(
    "options",
    [{"kernel": "poly", "degree": 2, "coef0": 1.5, "gamma": "auto"}, {"kernel": "sigmoid", "gamma": 0.1, "coef0": -1}],
)
def test_other_kernels_with_weights(options):
    x, y, weights = noisy()
    scores = fit_svm(x + 1, y, weights=weights, tolerance=1e-7, **options).scores(x)
    np.testing.assert_allclose(scores[:, 1], libsvm(x + 1, y, weights, **options).decision_function(x), atol=1e-4)
    assert not scores[:, 0].any()


@pytest.mark.parametrize(
    "kernel",
    [lambda a, b, h: jnp.exp(-abs(a - b).sum() / h), lambda a, b, h: jnp.exp(-abs(a[:, None] - b).sum(axis=2) / h)],
)
def test_your_own_kernel(kernel):
    x, y, _ = noisy()
    peer = libsvm(x, y, kernel=lambda a, b: np.exp(-cdist(a, b, "cityblock") / 2))
    model = fit_svm(x, y, kernel=kernel, parameters=2.0, tolerance=1e-7)
    np.testing.assert_allclose(model.decisions(x)[:, 0], peer.decision_function(x), atol=1e-5)


@pytest.mark.parametrize(("C", "gamma", "apart"), [(10, 0.25, 0), (3000, 0.01, 0), (1, 0.25, 1e8)])
def test_working_sets_reach_the_optimum(C, gamma, apart):
    """Float32 serves the first case. The second has large multipliers, and the third two clusters far apart."""
    x, y, weights = noisy(2200, 4)
    x[::2] += apart
    weights[:50] = 0
    model, kernel = fit_svm(x, y, weights=weights, C=C, gamma=gamma), np.exp(-gamma * cdist(x, x, "sqeuclidean"))
    values = kernel @ (model.multipliers[0] * (2 * y - 1)) + model.bias
    np.testing.assert_allclose(model.scores(x)[:, 1], values, atol=5e-4)
    leads, alpha = (2 * y - 1) * values - 1, model.multipliers[0]
    assert leads[alpha < C * weights].min() > -1e-3 and leads[alpha > 0].max() < 1e-3
    assert duality_gap(model, x, y, weights, C, kernel) < 1e-3


def test_each_pair_of_many_classes_sees_its_own_rows():
    x, y, weights = noisy(700, 3, 4)
    decisions = fit_svm(x, y, weights=weights, gamma=0.5).decisions(x)
    np.testing.assert_allclose(decisions, -libsvm(x, y, weights, gamma=0.5).decision_function(x), atol=3e-3)


@pytest.mark.slow
def test_the_linear_solver_is_exact_on_raw_features():
    x, y = load_breast_cancer(return_X_y=True)
    x, y = np.tile(x, (2, 1)), np.tile(y, 2)  # over one block of rows, and each twice
    for C in (1e-6, 1, 100):
        model = fit_svm(x, y, kernel="linear", C=C)
        signs, w = 2 * y - 1, model.coef[1]
        beta = signs * model.multipliers[0]
        primal = w @ w / 2 + C * np.maximum(0, 1 - signs * (x @ w + model.intercept[1])).sum()
        assert abs(beta.sum()) < 1e-8 * abs(beta).sum() and abs(beta).max() <= C
        np.testing.assert_allclose(primal, abs(beta).sum() - ((beta @ (x - x.mean(0))) ** 2).sum() / 2, rtol=1e-5)
    hard = fit_svm(x, y, kernel="linear", C=np.inf)
    np.testing.assert_allclose((signs * hard.distance(x)).min(), hard.margin[0], rtol=1e-4)


def test_more_features_than_rows():
    x, y, _ = noisy(40, 200, 3)
    model, peer = fit_svm(x + 5, y, kernel="linear"), libsvm(x + 5, y, kernel="linear")
    plane = model.hyperplane((0, 2))
    np.testing.assert_allclose(plane.coef[1], -peer.coef_[1], atol=1e-6)
    np.testing.assert_allclose([plane.intercept[1], model.bias[1]], -peer.intercept_[1], atol=1e-4)
    assert plane.classes.tolist() == [0, 2]


@pytest.mark.parametrize("kernel", ["linear", "rbf"])
def test_the_bias_with_no_free_vector_and_the_hard_margin(kernel):
    x, y, _ = noisy()
    fit = partial(fit_svm, kernel=kernel, weights=np.ones(48), tolerance=1e-7)
    model = fit(x, y, C=1e-3)
    assert (model.multipliers == 1e-3).all()
    np.testing.assert_allclose(model.bias, libsvm(x, y, C=1e-3, kernel=kernel).intercept_, atol=1e-8)
    apart = x + 3 * y[:, None]
    hard, peer = fit(apart, y, C=np.inf), libsvm(apart, y, C=1e6, kernel=kernel)
    np.testing.assert_allclose(hard.decisions(apart)[:, 0], peer.decision_function(apart), atol=1e-4)
    apart[y.argmin()] = apart[y.argmax()]
    with pytest.warns(pr.ConvergenceWarning):
        assert fit(apart, y, C=np.inf).report.status == pr.Status.NOT_SEPARABLE


@pytest.mark.slow
def test_slopes_in_c_and_gamma_with_tiles(x64):
    x, y, _ = noisy(600, 3)

    def loss(settings):
        return (fit_svm(x, y, C=settings[0], gamma=settings[1], tolerance=1e-10).scores(x) ** 2).mean()

    at = np.array([2.0, 0.7])
    differences = [(loss(at + step) - loss(at - step)) / 2e-5 for step in 1e-5 * np.eye(2)]
    np.testing.assert_allclose(jax.grad(loss)(at), differences, rtol=1e-3)


@pytest.mark.slow
def test_memory_is_linear_in_the_rows():
    fit = jax.jit(partial(fit_svm, n_classes=2))
    shapes = jax.ShapeDtypeStruct((10**5, 20), np.float32), jax.ShapeDtypeStruct((10**5,), np.int32)
    assert fit.lower(*shapes).compile().memory_analysis().temp_size_in_bytes < 2**28


def test_running_out_of_steps_is_reported():
    with pytest.warns(pr.ConvergenceWarning):
        report = fit_svm(*noisy()[:2], C=100, steps=16).report
    assert report.status == pr.Status.NOT_CONVERGED and report.steps == 16 and report.gap > 1e-3


def test_bad_options_are_named():
    x, y, _ = noisy()
    for options, complaint in [
        ({"kernel": "gauss"}, "kernel, if it is not a function, must be one of"),
        ({"kernel": "linear", "gamma": 1}, "would ignore gamma"),
        ({"degree": 2}, "would ignore degree"),
        ({"gamma": 0}, "gamma must be positive"),
        ({"C": np.nan}, "C must be positive"),
        ({"kernel": lambda a, b: a * b}, "kernel must map two points"),
    ]:
        with pytest.raises(ValueError, match=complaint):
            fit_svm(x, y, **options)
    with pytest.raises(ValueError, match="Pass that as parameters"):
        jax.jit(lambda h: fit_svm(x, y, kernel=lambda a, b: h * a @ b))(1.0)
