import jax
import numpy as np
import pytest
from classifier_contracts import Contracts
from numpy.random import default_rng
from scipy.special import softmax
from sklearn.covariance import ledoit_wolf_shrinkage
from sklearn.datasets import load_digits, load_iris
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

import jaxpr_rec as pr

pytestmark = pytest.mark.usefixtures("quick_compilation")
fit_fisher = pr.classify.fit_fisher
IRIS = load_iris(return_X_y=True)


class TestContracts(Contracts):
    @staticmethod
    def fit(x, y, *, setting, **arguments):
        return fit_fisher(x, y, shrinkage=setting, **arguments)


def residuals(x, y):
    return x - np.array([x[y == k].mean(axis=0) for k in range(y.max() + 1)])[y]


def test_iris_has_the_published_directions():
    model = fit_fisher(*IRIS)
    np.testing.assert_allclose(model.directions[:, 0], [0.8293776, 1.5344731, -2.2012117, -2.8104603], atol=1e-7)
    np.testing.assert_allclose(model.shares, [0.9912, 0.0088], atol=5e-5)
    projected = np.float64(model.transform(IRIS[0]))
    spread = residuals(projected, IRIS[1])
    np.testing.assert_allclose(spread.T @ spread / 147, np.eye(2), atol=1e-6)
    np.testing.assert_allclose(projected, (IRIS[0] - IRIS[0].mean(axis=0)) @ model.directions, atol=1e-5)
    peer = LinearDiscriminantAnalysis(solver="lsqr").fit(*IRIS).decision_function(IRIS[0])  # its divisor is n
    np.testing.assert_allclose(model.predict_proba(IRIS[0]), softmax(peer * 147 / 150, axis=1), atol=1e-5)


@pytest.mark.slow
def test_each_threshold_cuts_where_it_says():
    x, y = IRIS[0][50:130], IRIS[1][50:130] - 1
    first, second, spread = x[y == 0].mean(axis=0), x[y == 1].mean(axis=0), residuals(x, y)
    w = np.linalg.solve(spread.T @ spread / 78, first - second)
    middle = w @ (first + second) / 2
    for options, cut in [
        ({"threshold": "midpoint"}, middle),
        ({"threshold": "mean"}, w @ x.mean(axis=0)),
        ({}, middle - np.log(50 / 30)),
        ({"priors": [1, 9]}, middle + np.log(9)),
    ]:
        model = fit_fisher(x, y, **options)
        np.testing.assert_allclose(model.augmented, np.r_[-cut, w], rtol=1e-9)
        assert not model.coef[0].any() and model.intercept[0] == 0
    np.testing.assert_allclose(model.directions[:, 0] / np.linalg.norm(model.directions), w / np.linalg.norm(w))


def test_shrinkage_is_ledoit_and_wolfs_on_standardised_residuals():
    x, y = IRIS
    spread = residuals(x, y)
    amount, within = ledoit_wolf_shrinkage(spread / spread.std(axis=0)), spread.T @ spread / 147
    within = (1 - amount) * within + amount * np.diag(within.diagonal())
    coef = fit_fisher(x, y, shrinkage="auto").coef
    np.testing.assert_allclose(coef[1] - coef[0], np.linalg.solve(within, x[50:100].mean(0) - x[:50].mean(0)), 1e-5)


@pytest.mark.slow
def test_singular_scatter_gives_a_working_model_and_says_how():
    x, y = load_digits(return_X_y=True)
    model = fit_fisher(x, y)
    np.testing.assert_array_equal(model.predict(x), LinearDiscriminantAnalysis().fit(x, y).predict(x))
    assert model.report.converged and model.report.dropped == 3 and "3 direction" in model.report.message

    few = fit_fisher(x, y, weights=1.0 * (np.arange(len(x)) < 30))  # d > n
    assert (few.predict(x[:30]) == y[:30]).all() and few.report.floored == 9

    tied = fit_fisher([2, 2, 5, 5], [0, 0, 1, 1])
    np.testing.assert_allclose(-tied.intercept[1] / tied.coef[1], 3.5)
    assert tied.report.floored == 1


def test_collinear_and_constant_columns_change_nothing():
    x, y = IRIS
    wider = np.c_[x, x[:, 0] - 2 * x[:, 3], np.full(150, 0.1)]
    model = fit_fisher(wider, y)
    np.testing.assert_allclose(model.scores(wider), fit_fisher(x, y).scores(x), atol=1e-4)
    assert model.report.dropped == 2


def test_a_class_of_one_member():
    x, y = IRIS
    model = fit_fisher(x, y, weights=1.0 * (np.arange(150) >= 49))
    assert (model.predict(x[:50]) == 0).all()


def test_one_direction_classifies_along_it_alone():
    model = fit_fisher(*IRIS, n_directions=1, threshold="midpoint")
    along = np.asarray(model.transform(IRIS[0]))
    np.testing.assert_array_equal(model.predict(IRIS[0]), abs(along - along.reshape(3, 50).mean(axis=1)).argmin(axis=1))


def test_the_criterion_is_largest_along_the_direction():
    x, y = IRIS[0][50:], IRIS[1][50:]
    w = fit_fisher(x, y).directions[:, 0]
    best, slope = jax.value_and_grad(pr.criteria.fisher)(np.float32(w), x, y)
    assert abs(slope).max() < 1e-6
    assert all(pr.criteria.fisher(w + change, x, y) < best for change in default_rng(0).normal(size=(5, 4)))


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"threshold": "mean"}, "needs two classes"),
        ({"n_directions": 3}, "at most"),
        ({"priors": [1, 1]}, "priors must have shape"),
        ({"priors": [1, 1, 1], "threshold": "midpoint"}, "would ignore"),
        ({"shrinkage": "lots"}, "shrinkage"),
    ],
)
def test_bad_options(options, complaint):
    with pytest.raises(ValueError, match=complaint):
        fit_fisher(*IRIS, **options)
