import jax
import numpy as np
import optax
import pytest
from classifier_contracts import Contracts
from numpy.random import default_rng
from scipy.optimize import linprog
from sklearn.datasets import load_breast_cancer, load_iris, load_wine

import jaxpr_rec as pr
from jaxpr_rec.classify import fit_ho_kashyap, fit_mse, normalize_signs

pytestmark = pytest.mark.usefixtures("quick_compilation")
unconverged = pytest.mark.filterwarnings("ignore::jaxpr_rec.ConvergenceWarning")

CANCER = load_breast_cancer(return_X_y=True)
IRIS = load_iris(return_X_y=True)
X, LABELS = IRIS[0][50:130], IRIS[1][50:130]
Y = np.c_[np.ones(80), X] * np.where(LABELS == 1, 1, -1)[:, None]


class TestContracts(Contracts):
    has_setting = False

    @staticmethod
    def fit(x, y, *, setting, **arguments):
        return fit_mse(x, y, **arguments)


class TestHoKashyapContracts(Contracts):
    n_classes, is_smooth = 2, False

    @staticmethod
    def fit(x, y, *, setting, **arguments):
        return fit_ho_kashyap(x, y, rate=setting, **arguments)


@pytest.mark.slow
def test_each_kind_of_margin():
    np.testing.assert_array_equal(normalize_signs(X, LABELS), Y)
    np.testing.assert_allclose(fit_mse(X, LABELS).augmented, np.linalg.lstsq(Y, np.ones(80))[0], rtol=1e-9)
    b = default_rng(0).uniform(0.5, 2, 80)
    np.testing.assert_allclose(fit_mse(X, LABELS, margins=b).augmented, np.linalg.lstsq(Y, b)[0], rtol=1e-9)
    ratios = (
        fit_mse(X, LABELS, margins="fisher").augmented / pr.classify.fit_fisher(X, LABELS, threshold="mean").augmented
    )
    np.testing.assert_allclose(ratios, abs(ratios[0]), rtol=1e-9)


def test_many_classes_regress_on_indicators():
    x, y = IRIS
    expected = np.linalg.lstsq(pr.classify.augment(x), np.eye(3)[y])[0].T
    np.testing.assert_allclose(fit_mse(x, y).augmented, expected, rtol=1e-9)
    np.testing.assert_allclose(fit_mse(x, y, solver="lms").scores(x), np.c_[np.ones(150), x] @ expected.T, atol=0.03)


def test_ones_approach_the_fit_to_the_bayes_discriminant_even_with_near_equal_columns():
    rng = default_rng(0)
    y = (rng.uniform(size=200_000) < 0.3).astype(int)
    hidden = rng.normal(size=200_000) + 2 * y
    common = rng.normal(size=200_000)
    x = np.float32(np.c_[common, common + 1e-4 * hidden, rng.normal(size=200_000)])
    bayes = np.tanh((2 * hidden - 2 + np.log(0.3 / 0.7)) / 2)  # P(second | x) - P(first | x)
    augmented, scores = np.c_[np.ones(len(x)), x], fit_mse(x, y).scores(x)[:, 1]
    np.testing.assert_allclose(scores, augmented @ np.linalg.lstsq(augmented, 2.0 * y - 1)[0], atol=1e-4)
    assert np.std(scores - augmented @ np.linalg.lstsq(augmented, bayes)[0]) < 0.01


@pytest.mark.parametrize(
    ("options", "within"),
    [
        ({}, 1e-4),
        ({"solver": "gradient"}, 1e-4),
        ({"solver": "gradient", "optimizer": optax.adam, "rate": 0.05}, 1e-4),
        ({"solver": "lms"}, 1e-3),
        ({"solver": "lms", "key": jax.random.key(0)}, 1e-3),
    ],
)
def test_defaults_converge_on_raw_data(options, within):
    model = fit_mse(*CANCER, **options)
    assert abs(np.mean((model.scores(CANCER[0])[:, 1] - (2 * CANCER[1] - 1)) ** 2) - 0.2110) < within
    assert abs((model.predict(CANCER[0]) != CANCER[1]).sum() - 20) <= (within > 1e-4)


def test_probabilities_are_those_of_gaussian_classes():
    balanced = np.r_[np.full(50, 3), np.full(30, 5)] * 1e4
    model, expected = fit_mse(X, LABELS, weights=balanced), pr.classify.fit_fisher(X, LABELS, weights=balanced)
    np.testing.assert_allclose(model.predict_proba(X), expected.predict_proba(X), atol=1e-5)


def test_descent_follows_the_textbook_for_each_rate():
    rates, start = np.float32([1e-5, 2e-4, 1e-3]), np.array([1.0, 0, 0, -1, 0.5])
    options = {"solver": "gradient", "steps": 20, "initial": start, "standardize": False, "history": True}
    models = jax.vmap(lambda rate: fit_mse(X, LABELS, rate=rate, **options))(rates)
    for lane, rate in enumerate(rates[:2]):
        path = [start]
        for _ in range(20):
            path.append(path[-1] + rate * Y.T @ (1 - Y @ path[-1]))
        np.testing.assert_allclose(models.history.augmented[lane], path, atol=1e-10)
        np.testing.assert_allclose(models.history.criterion[lane], ((path @ Y.T - 1) ** 2).sum(axis=1), rtol=1e-6)
        np.testing.assert_allclose(pr.classify.mse_step(start, Y, 1, rate), path[1], atol=1e-6)
    assert models.report.status.tolist() == [pr.Status.NOT_CONVERGED] * 2 + [pr.Status.DIVERGED]


def test_descent_has_a_slope_in_its_rate():
    """Whitened, each step leaves 1 - η of the way."""
    final = fit_mse(X, LABELS).coef[1, 0]
    slope = jax.jit(jax.grad(lambda rate: fit_mse(X, LABELS, solver="gradient", rate=rate, steps=4).coef[1, 0]))(0.25)
    np.testing.assert_allclose(slope, 4 * 0.75**3 * final, rtol=1e-5)


def test_lms_follows_widrow_and_hoff():
    a = np.zeros(5)
    for k, y in enumerate(np.tile(Y, (3, 1))):
        a = a + 0.01 / (1 + 0.1 * k) * (1 - a @ y) * y
    with pytest.warns(pr.ConvergenceWarning, match="reached its limit"):
        model = fit_mse(X, LABELS, solver="lms", rate=0.01, decay=0.1, steps=3, standardize=False)
    np.testing.assert_allclose(model.augmented, a, rtol=1e-9)


@pytest.mark.slow
def test_ho_kashyap_has_three_outcomes():
    x, y = load_wine(return_X_y=True)
    for accelerate in (True, False):
        model = fit_ho_kashyap(x, y == 1, accelerate=accelerate)
        assert model.report.outcome == "separable" and (model.predict(x) == (y == 1)).all()
    with pytest.warns(pr.ConvergenceWarning, match="no hyperplane"):
        assert fit_ho_kashyap(x, np.arange(178) % 2).report.outcome == "not separable"
    with pytest.warns(pr.ConvergenceWarning, match="steps ran out"):
        model = fit_ho_kashyap(X, LABELS, steps=4, accelerate=False, history=True)
    assert model.report.outcome == "undecided"
    b, stepped = np.ones(80), np.ones(80)
    for found, value in zip(model.history.augmented, model.history.criterion):
        a = np.linalg.pinv(Y) @ b
        single, stepped = pr.classify.ho_kashyap_step(Y, stepped)
        np.testing.assert_allclose([*found, value], [*a, ((Y @ a - b) ** 2).sum()], rtol=1e-6)
        np.testing.assert_allclose(single, a, rtol=1e-3)
        b = np.maximum(b, Y @ a)


@pytest.mark.slow
def test_ho_kashyap_agrees_with_linear_programming():
    """Random labels on 2(d + 1) points are separable half of the time. Some sets have a far outlier."""
    rng = default_rng(0)
    x, y = np.float32(rng.normal(size=(60, 12, 5))), rng.permuted(np.tile([0, 1], (60, 6)), axis=1)
    x[40:, 0] *= 1e5
    outcomes = jax.vmap(lambda x, y: fit_ho_kashyap(x, y, n_classes=2).report)(x, y).outcome
    rows = np.concatenate([np.ones((60, 12, 1)), x], axis=2) * (1 - 2 * y[..., None])
    rows /= np.linalg.norm(rows, axis=2, keepdims=True)
    truth = np.array([linprog(np.zeros(6), -Y, -np.ones(12), bounds=(None, None)).success for Y in rows])
    is_decided = outcomes != "undecided"
    assert is_decided[:40].all() and 15 < truth.sum() < 45
    np.testing.assert_array_equal((outcomes == "separable")[is_decided], truth[is_decided])


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"rate": 0.1}, "rate is for solver='gradient' or 'lms'"),
        ({"solver": "lms", "optimizer": optax.adam}, "optimizer is for"),
        ({"solver": "gradient", "optimizer": optax.adam(0.1), "rate": 1}, "its own rate"),
        ({"margins": np.r_[np.ones(79), np.nan]}, "margins .* row 79"),
        ({"margins": "twos"}, "margins"),
    ],
)
def test_bad_options(options, complaint):
    with pytest.raises(ValueError, match=complaint):
        fit_mse(X, LABELS, **options)
