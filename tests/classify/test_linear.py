from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from classifier_contracts import Contracts
from numpy.random import default_rng

import jaxpr_rec as pr
from jaxpr_rec.classify import fit_generalized, linear

pytestmark = pytest.mark.usefixtures("quick_compilation")

X = default_rng(0).normal(size=(50, 2))
RING = (X**2).sum(axis=1) > 1.4


class TestGeneralizedContracts(Contracts):
    has_setting = is_smooth = False

    @staticmethod
    def fit(x, y, *, setting, **arguments):
        return fit_generalized(x, y, **arguments)


def test_distance_and_projection_keep_their_digits():
    x, w, first = X + 1e9, np.array([3.0, -4.0]), 1e9 + 1
    model = linear(w, first)
    np.testing.assert_allclose(model.scores(x), np.c_[np.zeros(50), X @ w + 1], atol=1e-5)
    np.testing.assert_allclose(model.distance(x), (X @ w + 1) / 5, atol=1e-6)
    np.testing.assert_allclose(model.project(x) - 1e9, X - np.outer(X @ w + 1, w) / 25, atol=1e-6)
    np.testing.assert_array_equal(model.augmented, [-first, -3, 4])


def test_a_fitted_boundary_is_measured_in_the_users_units():
    x = X * [1, 1000]
    model = pr.classify.fit_mse(x, X.sum(axis=1) > 0)
    np.testing.assert_allclose(abs(model.distance(x)), np.linalg.norm(model.project(x) - x, axis=1), rtol=1e-5)
    np.testing.assert_allclose(model.distance(x), model.scores(x)[:, 1] / np.linalg.norm(model.coef[1]), rtol=1e-5)


def test_the_largest_of_a_linear_machine_wins():
    coef, intercept = default_rng(1).normal(size=(4, 2)), np.arange(4) / 4
    model = linear(coef, intercept, classes=list("dcba"))
    np.testing.assert_array_equal(model.predict(X), np.array(list("dcba"))[(X @ coef.T + intercept).argmax(axis=1)])
    tied = model.scores(model.project(X, pair=(1, 3)))
    np.testing.assert_allclose(tied[:, 1], tied[:, 3], atol=1e-6)
    with pytest.raises(ValueError, match="pair must give two"):
        model.distance(X)
    with pytest.raises(ValueError, match="predict_index"):
        jax.jit(model.predict)(X)
    np.testing.assert_array_equal(model.classes[jax.jit(model.predict_index)(X)], model.predict(X))


def test_more_queries_compile_nothing_and_many_go_in_blocks(caplog):
    model = linear([1.0, 2.0])
    model.predict_proba(X)
    with jax.log_compiles():
        assert all(len(model.predict(X[:m])) == len(model.predict_proba(X[:m])) == m for m in range(1, 50))
    assert "Compiling" not in caplog.text
    many = default_rng(2).normal(size=(300_001, 2))
    np.testing.assert_allclose(model.scores(many)[:, 1], many @ [1, 2], atol=1e-6)


def test_traced_predictions_keep_number_labels():
    for classes, none in [([-1, 1], -2), ([False, True], -1), (np.uint8([0, 255]), -1), ([0.5, 2.0], np.nan)]:
        predicted = jax.jit(linear([1.0], classes=classes).predict)(jnp.array([-1, 1, np.nan]))
        np.testing.assert_array_equal(predicted, [*map(float, classes), none])


@pytest.mark.parametrize(
    ("y", "complaint"),
    [
        (["a", "b", None, "a"], "no label in row 2"),
        (["a", "b", "a", float("nan")], "no label in row 3"),
        (pd.Series([1, pd.NA, 0, 1], dtype="Int64"), "no label in row 1"),
        (pd.Series(["a", pd.NA, "b", "a"], dtype="string"), "no label in row 1"),
        (["a", 1, "a", 1], "cannot be ordered"),
        (np.eye(4), "one label for each"),
        (X[:, 0], "like a measurement"),
    ],
)
def test_bad_labels_are_named(y, complaint):
    with pytest.raises(ValueError, match=complaint):
        pr.classify.fit_mse(X[: len(y)], y)


def test_traced_labels_need_their_number():
    with pytest.raises(ValueError, match="give n_classes"):
        jax.eval_shape(pr.classify.fit_mse, X, RING)


def test_polynomial_features_in_order():
    model = fit_generalized(X, RING, features=3, standardize=False)
    a, b = X.T
    expected = np.c_[a, b, a * a, a * b, b * b, a**3, a * a * b, a * b * b, b**3]
    np.testing.assert_allclose(model.transform(X), expected)
    np.testing.assert_allclose(model.base.augmented, np.linalg.lstsq(np.c_[np.ones(50), expected], 1.0 - 2 * RING)[0])
    np.testing.assert_allclose(fit_generalized(X + 1e6, RING, features=3).scores(X + 1e6), model.scores(X), atol=1e-5)
    with pytest.raises(ValueError, match="products would need"):
        fit_generalized(np.ones((50, 100)), RING, features=6)


def test_a_users_map_and_learner():
    base = partial(pr.classify.fit_perceptron, epochs=2000)
    model = fit_generalized(X, RING, features=lambda x: (x**2).sum(axis=1), base=base)
    assert model.report.converged and (jax.jit(model.predict)(X) == RING).all()


@pytest.mark.parametrize("offset", [0, 10, 1.7e9])
@pytest.mark.parametrize("c", [2, 3])
def test_scores_keep_their_digits_on_the_host_and_under_jit(offset, c):
    rng = np.random.default_rng(0)
    x, y = rng.integers(-99, 99, (500, 3)) / 64, rng.integers(0, c, 500)
    rows, model = np.c_[np.ones(500), x], pr.classify.fit_mse(x + offset, y)
    expected = rows @ np.linalg.lstsq(rows, np.eye(c)[y])[0]
    for scores in (model.scores(x + offset), jax.jit(model.scores)(pr.precise(x + offset))):
        gaps = np.diff(np.asarray(scores, float))
        np.testing.assert_allclose(gaps / gaps.std(), np.diff(expected) / np.diff(expected).std(), atol=1e-5)
