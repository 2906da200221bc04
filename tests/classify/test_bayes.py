from functools import partial

import numpy as np
import pytest
from classifier_contracts import Contracts
from numpy.random import default_rng
from scipy.special import log_softmax, logsumexp, softmax
from scipy.stats import multivariate_normal, norm
from sklearn.datasets import load_digits, load_wine

import jaxpr_rec as pr
from jaxpr_rec._core.labels import labelled

pytestmark = pytest.mark.usefixtures("quick_compilation")

Y = np.arange(48) % 3
X = default_rng(0).normal(size=(48, 2)) + Y[:, None]
Q = default_rng(1).normal(size=(15, 2)) + 1
W = np.float64(default_rng(2).integers(1, 4, 48))
PARZEN = partial(pr.density.fit_parzen, bandwidth=0.7)


class TestParzen(Contracts):
    follows_units = False  # the bandwidth is given
    setting = 12.0

    @staticmethod
    def fit(x, y, *, setting, **arguments):
        return pr.classify.fit_bayes(x, y, density=partial(pr.density.fit_parzen, bandwidth=setting), **arguments)


def log_densities(q, weights):
    terms = norm.logpdf(q[:, None], X, 0.7).sum(axis=-1)
    return np.stack([logsumexp(terms, axis=1, b=weights * (c == Y)) - np.log(weights @ (c == Y)) for c in range(3)], 1)


def test_posteriors_and_least_risk():
    priors, loss = np.array([0.2, 0.3, 0.5]), np.array([[0, 1, 9], [1, 0, 1], [1, 4, 0]])
    model = pr.classify.fit_bayes(X, Y, density=PARZEN, weights=W, priors=priors, loss=loss)
    posterior = softmax(log_densities(Q, W) + np.log(priors), axis=1)
    np.testing.assert_allclose(model.predict_proba(Q), posterior, atol=1e-5)
    np.testing.assert_array_equal(model.predict(Q), (posterior @ loss.T).argmin(axis=1))
    assert (model.predict(Q) != posterior.argmax(axis=1)).any()


def test_leaving_out_a_row_is_a_fit_without_it():
    weights = W * ((Y < 2) | (np.arange(48) == 2))  # the last class has one row
    model = pr.classify.fit_bayes(X, Y, density=PARZEN, weights=weights)
    found = model._unlabelled()._left_out_scores(labelled(X, Y, weights, None)[0])
    for row in (0, 1, 2, 46):
        others = weights * (np.arange(48) != row)
        with np.errstate(all="ignore"):
            joint = np.nan_to_num(log_densities(X[[row]], others)[0]) + np.log(np.bincount(Y, others))
        np.testing.assert_allclose(log_softmax(found[row]), log_softmax(joint), atol=1e-4)


def test_a_users_own_estimator_gets_each_class_as_it_is():
    def fit(x):
        return multivariate_normal(x.mean(axis=0), np.cov(x.T))

    model = pr.classify.fit_bayes(X[:40], Y[:40], density=fit)
    joint = [fit(X[:40][Y[:40] == c]).logpdf(Q) + np.log((Y[:40] == c).mean()) for c in range(3)]
    np.testing.assert_allclose(model.scores(Q), log_softmax(joint, axis=0).T, atol=1e-5)
    assert model._left_out_scores(None) is None


def test_the_priors_decide_where_no_class_has_density():
    box = partial(pr.density.fit_parzen, bandwidth=0.7, window="box")
    model = pr.classify.fit_bayes(X, Y, density=box, weights=W, priors=[1, 2, 1])
    np.testing.assert_allclose(model.predict_proba(Q + 100), [[0.25, 0.5, 0.25]] * 15, rtol=1e-6)


@pytest.mark.slow
def test_the_default_follows_each_class_and_each_column():
    x, y = load_wine(return_X_y=True)
    model = pr.classify.fit_bayes(x[::2], y[::2])
    assert (model.predict(x[1::2]) != y[1::2]).mean() < 0.06 and model.report.floored == 0
    assert not np.allclose(model.densities[0].bandwidth, model.densities[1].bandwidth, rtol=0.2)
    units = 10.0 ** np.arange(-6, 7)
    rescaled = pr.classify.fit_bayes(x[::2] * units + 1e3 * units, y[::2]).predict_proba((x[1::2] + 1e3) * units)
    np.testing.assert_allclose(rescaled, model.predict_proba(x[1::2]), atol=1e-3)


@pytest.mark.slow
def test_constant_columns_and_a_class_of_one_row():
    x, y = load_digits(return_X_y=True)
    y[0] = 10
    model = pr.classify.fit_bayes(x[::2], y[::2])
    assert (model.predict(x[1::2]) != y[1::2]).mean() < 0.05
    assert model.report.dropped == (np.ptp(x[::2], axis=0) == 0).sum() == 64 - model.report.floored
    assert model.predict(x[0]) == 10
