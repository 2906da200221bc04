from functools import partial

import jax
import numpy as np
import optax
import pytest
from classifier_contracts import Contracts, changed
from numpy.random import default_rng
from scipy.special import logsumexp, softmax
from sklearn.datasets import load_breast_cancer, load_iris
from sklearn.linear_model import LogisticRegression

import jaxpr_rec as pr

pytestmark = pytest.mark.usefixtures("quick_compilation")
fit_logistic = pr.classify.fit_logistic
IRIS, CANCER = load_iris(return_X_y=True), load_breast_cancer(return_X_y=True)
ONES = np.ones(150)


class TestContracts(Contracts):
    follows_units = False  # the penalty is in the units of x

    @staticmethod
    def fit(x, y, *, setting, **arguments):
        return fit_logistic(x, y, C=setting, **arguments)


def objective(model, x, y, C):
    return criterion(model.coef, model.intercept, x, y, C)


def criterion(coef, intercept, x, y, C):
    scores = x @ coef.T + intercept
    scores = np.c_[0 * scores, scores] if len(coef) == 1 else scores
    return (logsumexp(scores, axis=1) - scores[np.arange(len(y)), y]).sum() + (coef**2).sum() / (2 * C)


def peer(x, y, C, weights=None):
    return LogisticRegression(C=C, solver="newton-cholesky", tol=1e-12).fit(x, y, weights)


def optimum(x, y, C):
    best = peer(x, y, C)
    return criterion(best.coef_, best.intercept_, x, y, C)


def noisy(n, d, c):
    """Correlated features in units from 0.001 to 1000, far from the origin."""
    rng = default_rng(0)
    x = rng.standard_t(4, (n, d)) + 3 * rng.normal(size=(n, 1))
    y = (x @ rng.normal(size=(d, c)) / d**0.5 + rng.gumbel(size=(n, c))).argmax(axis=1)
    return (x + 20) * np.geomspace(1e-3, 1e3, d), y


@pytest.mark.parametrize("C", [1e-4, 1.0, 1e4])
def test_raw_features_reach_scikit_learns_optimum(C):
    model, expected = fit_logistic(*CANCER, C=C), peer(*CANCER, C)
    np.testing.assert_allclose(model.coef[1], expected.coef_[0], rtol=1e-5, atol=1e-9)
    np.testing.assert_allclose(model.predict_proba(CANCER[0]), expected.predict_proba(CANCER[0]), atol=1e-6)
    assert not model.coef[0].any()

    weights = default_rng(0).uniform(0, 3, 150)
    model, expected = fit_logistic(*IRIS, weights=weights, C=C), peer(*IRIS, C, weights)
    np.testing.assert_allclose(model.coef, expected.coef_, rtol=1e-5)
    np.testing.assert_allclose(model.intercept, expected.intercept_, rtol=1e-5)


def test_three_classes_of_which_one_has_no_weight_are_the_binary_model():
    model = fit_logistic(*IRIS, weights=1.0 * (IRIS[1] > 0), n_classes=3)
    np.testing.assert_allclose(model.coef[2] - model.coef[1], peer(IRIS[0][50:], IRIS[1][50:], 1).coef_[0], rtol=1e-6)


def test_separable_classes_get_finite_weights_and_a_warning():
    with pytest.warns(pr.ConvergenceWarning, match="no strict finite optimum"):
        model = fit_logistic(*CANCER, C=np.inf)
    assert np.isfinite(model.augmented).all() and (model.predict(CANCER[0]) == CANCER[1]).all()

    with pytest.warns(pr.ConvergenceWarning, match="no strict finite optimum"):
        model = fit_logistic(*IRIS, weights=ONES, C=np.inf)  # only the first class can be cut off
    np.testing.assert_allclose(objective(model, *IRIS, np.inf), optimum(IRIS[0][50:], IRIS[1][50:] - 1, np.inf), 1e-7)


def test_success_does_not_depend_on_the_units():
    x, y = IRIS
    for unit in (1e-30, 1e30):
        assert fit_logistic(unit * x, y, weights=ONES).report.converged
        same = fit_logistic(unit * x, y, weights=ONES, C=unit**-2)
        np.testing.assert_allclose(same.coef * unit, peer(x, y, 1).coef_, rtol=1e-6)


def test_redundant_columns():
    x, y = IRIS[0][:, :2], default_rng(0).permutation(IRIS[1])
    wider = np.c_[x, x[:, 0] - 2 * x[:, 1], np.full(150, 0.1)]
    model = fit_logistic(wider, y, weights=ONES, C=np.inf)
    np.testing.assert_allclose(model.predict_proba(wider), peer(x, y, np.inf).predict_proba(x), atol=1e-6)
    assert model.report.dropped == 2 and abs(model.coef).max() < 1
    # With a penalty they are not redundant: they share the weight.
    np.testing.assert_allclose(fit_logistic(wider, y, weights=ONES).coef, peer(wider, y, 1).coef_, atol=1e-7)


@pytest.mark.slow
def test_a_large_problem_is_solved_in_float32_only_as_far_as_that_is_safe():
    x, y = noisy(9000, 60, 2)
    for C in (1.0, np.inf):
        np.testing.assert_allclose(objective(fit_logistic(x, y, C=C), x, y, C), optimum(x, y, C), rtol=1e-9)

    # A far outlier on its own side costs nothing, and hides its column from float32.
    best = peer(x[1:], y[1:], 1)
    spoilt = changed(x, (0, 40), 1e10 * np.sign(best.coef_[0, 40]) * (2 * y[0] - 1))
    np.testing.assert_allclose(fit_logistic(spoilt, y).coef[1], best.coef_[0], rtol=1e-4)

    rare = changed(x, (slice(None), 5), np.arange(9000) == 7)
    with pytest.warns(pr.ConvergenceWarning, match="no strict finite optimum"):
        fit_logistic(rare, y, C=np.inf)


@pytest.mark.slow
def test_many_more_features_than_rows_with_a_derivative_in_C():
    rng = default_rng(0)
    x, y = rng.normal(size=(30, 400)) * rng.uniform(0.5, 2, 400), np.arange(30) % 3
    coef, slope = jax.jvp(lambda C: fit_logistic(x, y, C=C).coef, (1.0,), (1.0,))
    expected = [LogisticRegression(C=C, solver="newton-cg", tol=1e-11).fit(x, y).coef_ for C in (0.999, 1, 1.001)]
    np.testing.assert_allclose(coef, expected[1], atol=2e-6)
    np.testing.assert_allclose(slope, (expected[2] - expected[0]) / 0.002, atol=2e-6)


@pytest.mark.slow
def test_derivatives_in_C_and_in_a_weight_of_zero():
    x, y = IRIS
    weights = changed(ONES, 70, 0)

    def ours(C, weights):
        return fit_logistic(x, y, weights=weights, C=C).coef[2, 3]

    def theirs(C, weight=0):
        return peer(x, y, C, changed(weights, 70, weight)).coef_[2, 3]

    (by_C, by_weights), (second, _) = jax.jit(lambda *at: jax.jvp(jax.grad(ours, (0, 1)), at, (1.0, 0 * at[1])))(
        2.0, weights
    )
    np.testing.assert_allclose(by_C, (theirs(2.01) - theirs(1.99)) / 0.02, rtol=1e-4)
    np.testing.assert_allclose(second, (theirs(2.01) - 2 * theirs(2) + theirs(1.99)) / 1e-4, rtol=1e-3)
    np.testing.assert_allclose(by_weights[70], (theirs(2, 1e-4) - theirs(2)) / 1e-4, rtol=1e-3)


def test_newtons_history_falls_and_too_few_steps_warn():
    with pytest.warns(pr.ConvergenceWarning, match="limit"):
        model = fit_logistic(*CANCER, steps=3, history=True)
    values = np.asarray(model.history.criterion)
    assert (np.diff(values) < 0).all() and model.report.steps == 3
    np.testing.assert_allclose(values[[0, 3]], [569 * np.log(2), objective(model, *CANCER, 1)], rtol=1e-6)
    np.testing.assert_allclose(model.history.augmented[3], model.augmented)


@pytest.mark.parametrize(
    ("options", "excess"),
    [
        ({"solver": "gradient"}, 1e-6),
        ({"solver": "gradient", "optimizer": optax.lbfgs()}, 1e-6),
        ({"solver": "minibatch", "key": jax.random.key(0)}, 2e-3),
    ],
)
def test_descent_reaches_the_optimum_on_raw_features(options, excess):
    assert objective(fit_logistic(*CANCER, **options), *CANCER, 1) < optimum(*CANCER, 1) * (1 + excess)


@pytest.mark.filterwarnings("ignore::jaxpr_rec.ConvergenceWarning")
@pytest.mark.slow
def test_textbook_descent_repeats_the_public_steps():
    options = {"C": np.inf, "rate": 1e-3, "steps": 3, "standardize": False, "history": True}
    x, y = IRIS
    A = expected = default_rng(0).normal(size=(3, 5)) / 10
    model, Y = fit_logistic(x, y, solver="minibatch", batch_size=150, initial=A, **options), np.c_[ONES, x]
    for found in model.history.augmented[1:]:
        A = pr.classify.softmax_step(A, Y, y, 1e-3)
        expected = expected + 1e-3 * (np.eye(3)[y] - softmax(Y @ expected.T, axis=1)).T @ Y
        np.testing.assert_allclose(found, expected, atol=1e-12)
        np.testing.assert_allclose(A, expected, atol=1e-6)

    model, a = fit_logistic(x, y == 2, solver="gradient", **options), np.zeros(5)
    for found in model.history.augmented[1:]:
        a = pr.classify.logistic_step(a, pr.classify.normalize_signs(x, y == 2), 1e-3)
        np.testing.assert_allclose(found, a, atol=1e-6)
    np.testing.assert_allclose(model.history.criterion[3], objective(model, x, 1 * (y == 2), np.inf), rtol=1e-6)


@pytest.mark.parametrize(
    ("call", "complaint"),
    [
        (partial(fit_logistic, C=0), "C must be positive"),
        (partial(fit_logistic, solver="lbfgs"), "solver must be one of"),
        (partial(fit_logistic, rate=0.1), "rate is for"),
        (partial(fit_logistic, standardize=False), "standardize is for"),
        (partial(fit_logistic, solver="gradient", batch_size=8), "batch_size is for"),
        (partial(fit_logistic, solver="gradient", optimizer=optax.adam(0.1), rate=0.1), "its own rate"),
        (lambda x, y: pr.classify.softmax_step(np.zeros((2, 4)), x, y, 0.1), r"labels .* row 100\b"),
    ],
)
def test_bad_options(call, complaint):
    with pytest.raises(ValueError, match=complaint):
        call(*IRIS)
