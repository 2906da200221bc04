from functools import partial

import jax
import numpy as np
import pytest
from classifier_contracts import Contracts
from numpy.random import default_rng
from sklearn.linear_model import RidgeClassifier
from sklearn.multiclass import OneVsOneClassifier, OneVsRestClassifier

import jaxpr_rec as pr

pytestmark = pytest.mark.usefixtures("quick_compilation")
one_vs_one, one_vs_rest = pr.classify.fit_one_vs_one, pr.classify.fit_one_vs_rest
fit_mse, fit_fisher = pr.classify.fit_mse, pr.classify.fit_fisher


class TestOneVsOne(Contracts):
    @staticmethod
    def fit(x, y, *, setting, **arguments):
        return one_vs_one(x, y, base=partial(fit_fisher, shrinkage=setting), **arguments)


class TestOneVsRest(Contracts):
    @staticmethod
    def fit(x, y, *, setting, **arguments):
        return one_vs_rest(x, y, base=fit_fisher, shrinkage=setting, **arguments)


def overlapping():
    """Five classes, with enough rows that each pair gets only its own."""
    rng = default_rng(0)
    y = rng.integers(0, 5, 300)
    return 1.7e9 + rng.normal(size=(5, 3))[y] + rng.normal(size=(300, 3)) * (1 + y[:, None] / 2), y


@pytest.mark.slow
def test_scores_are_those_of_scikit_learn_and_break_ties():
    x, y = overlapping()
    least_squares, plain = RidgeClassifier(alpha=1e-12), x - 1.7e9
    for ours, theirs in [(one_vs_rest, OneVsRestClassifier), (one_vs_one, OneVsOneClassifier)]:
        model, peer = ours(x, y, base=fit_mse), theirs(least_squares).fit(plain, y)
        np.testing.assert_allclose(model.scores(x), peer.decision_function(plain), atol=1e-5)
        np.testing.assert_allclose(model.decisions(x)[:, 2], peer.estimators_[2].decision_function(plain), atol=1e-5)
        np.testing.assert_allclose(model.member(2).coef[1], np.ravel(peer.estimators_[2].coef_), atol=1e-7)
    votes = np.round(model.scores(x))
    assert (votes.argmax(axis=1) != model.predict(x)).any() and model.pairs[2].tolist() == [0, 3]
    with pytest.raises(IndexError):
        model.member(10)


def test_traced_weights_on_the_rows_of_each_pair():
    x, y = overlapping()
    weights = default_rng(1).integers(0, 3, 300) * (y != 1)
    kept = np.repeat(np.arange(300), weights)
    peer = OneVsOneClassifier(RidgeClassifier(alpha=1e-12)).fit(x[kept] - 1.7e9, y[kept])
    spoilt = np.where(weights[:, None] > 0, x, np.nan)
    scores = jax.jit(lambda weights: one_vs_one(spoilt, y, base=fit_mse, weights=weights).scores(x))(weights)
    np.testing.assert_allclose(np.delete(scores, 1, axis=1), peer.decision_function(x - 1.7e9), atol=1e-5)
    assert (scores[:, 1] == -np.inf).all()


def test_a_member_that_fails_is_reported():
    x, y = overlapping()
    with pytest.warns(pr.ConvergenceWarning):
        model = one_vs_rest(x, y, base=fit_mse, solver="gradient", steps=1, rate=1e-3)
    assert model.report.status == pr.Status.NOT_CONVERGED
    with pytest.raises(ValueError, match="base must be a function"):
        one_vs_one(x, y, base="svm")


@pytest.mark.slow
def test_two_classes_are_the_learner_itself():
    x, y = overlapping()
    np.testing.assert_allclose(one_vs_rest(x, y > 1, base=fit_mse).scores(x), fit_mse(x, y > 1).scores(x), atol=1e-6)
