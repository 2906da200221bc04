from functools import partial

import jax
import numpy as np
import pytest
from classifier_contracts import Contracts
from numpy.random import default_rng
from scipy.special import softmax
from scipy.stats import multivariate_normal
from sklearn.covariance import ledoit_wolf_shrinkage
from sklearn.datasets import load_breast_cancer, load_digits, load_iris

import jaxpr_rec as pr
from jaxpr_rec._core.labels import labelled

pytestmark = pytest.mark.usefixtures("quick_compilation")
fit_lda, fit_qda = pr.classify.fit_lda, pr.classify.fit_qda
both = pytest.mark.parametrize("fit", [fit_lda, fit_qda])

# The shapes of the contracts, so that their programs serve again.
RNG = default_rng(0)
Y = np.arange(48) % 3
X = RNG.normal(size=(48, 2)) @ [[1, 0.8], [0, 1]] * (1 + Y[:, None]) + 1.5 * Y[:, None] + [10, -3]
WEIGHTS = np.float64(RNG.integers(1, 4, 48))
LOSS = np.array([[0, 1, 9], [2, -1, 1], [1, 5, 0.0]])


class TestLinearContracts(Contracts):
    @staticmethod
    def fit(x, y, *, setting, **arguments):
        return fit_lda(x, y, shrinkage=setting, **arguments)


class TestQuadraticContracts(Contracts):
    @staticmethod
    def fit(x, y, *, setting, **arguments):
        return fit_qda(x, y, shrinkage=setting, **arguments)


def textbook(fit, y=Y, shrinkage=0.0, pooling=0.0):
    """Means, covariances and log densities at X, from repeated rows."""
    groups = [np.repeat(X[y == k], WEIGHTS[y == k].astype(int), axis=0) for k in np.unique(y)]
    means, own = np.array([rows.mean(axis=0) for rows in groups]), np.array([np.cov(rows.T) for rows in groups])
    pooling = 1 if fit is fit_lda else pooling
    covariances = (1 - pooling) * own + pooling * np.average(own, 0, [len(rows) - 1 for rows in groups])
    covariances = covariances * (1 - shrinkage + shrinkage * np.eye(2))
    return means, covariances, np.transpose([multivariate_normal(*pair).logpdf(X) for pair in zip(means, covariances)])


def polynomial(boundary):
    return ((X @ boundary.quadratic) * X).sum(axis=1) + X @ boundary.linear + boundary.constant


@pytest.mark.parametrize(
    ("fit", "options"), [(fit_lda, {"shrinkage": 0.2}), (fit_qda, {}), (fit_qda, {"shrinkage": 0.2, "pooling": 0.4})]
)
def test_everything_that_a_model_tells_is_the_textbooks(fit, options):
    model, (means, covariances, logs) = fit(X, Y, weights=WEIGHTS, **options), textbook(fit, **options)
    priors, gaps = np.bincount(Y, WEIGHTS) / WEIGHTS.sum(), X[:, None] - means
    np.testing.assert_allclose(model.means, means, rtol=1e-12)
    np.testing.assert_allclose(model.covariances, covariances, rtol=1e-12)
    np.testing.assert_allclose(model.priors, priors, rtol=1e-6)
    np.testing.assert_allclose(model.predict_proba(X), softmax(logs + np.log(priors), axis=1), atol=1e-5)
    np.testing.assert_allclose(model.risk(X), 1 - model.predict_proba(X), atol=1e-6)
    squares = np.einsum("nkd,kde,nke->nk", gaps, np.linalg.inv(covariances), gaps)
    np.testing.assert_allclose(model.mahalanobis(X), np.sqrt(squares), rtol=1e-6)
    ratios = logs[:, 0] - logs[:, 2]
    np.testing.assert_allclose(model.log_likelihood_ratio(X, (2, 0)), ratios, atol=1e-4)
    np.testing.assert_allclose(polynomial(model.boundary((2, 0))), ratios + np.log(priors[0] / priors[2]), atol=1e-6)


def test_lda_is_fishers_linear_machine():
    model, fisher = fit_lda(X, Y, weights=WEIGHTS), pr.classify.fit_fisher(X, Y, weights=WEIGHTS)
    assert isinstance(model, pr.classify.Linear) and not model.boundary((0, 1)).quadratic.any()
    np.testing.assert_allclose(model.augmented, fisher.augmented, rtol=1e-9)
    np.testing.assert_allclose(model.directions, fisher.directions, rtol=1e-9)


@both
def test_a_loss_moves_the_decision_and_not_the_posterior(fit):
    model = fit(X, Y, weights=WEIGHTS, priors=[2, 5, 3], loss=LOSS)
    posterior = softmax(textbook(fit)[2] + np.log([2, 5, 3]), axis=1)
    np.testing.assert_allclose(model.predict_proba(X), posterior, atol=1e-5)
    np.testing.assert_allclose(model.risk(X), posterior @ LOSS.T, atol=1e-4)
    for predicted in (model.predict(X), jax.jit(model.predict)(np.float32(X))):
        np.testing.assert_array_equal(predicted, (posterior @ LOSS.T).argmin(axis=1))
    assert (model.predict(X) != posterior.argmax(axis=1)).any()
    with pytest.raises(ValueError, match="depends on the others"):
        (model.distance if fit is fit_lda else lambda _, pair: model.boundary(pair))(X, (0, 1))


def test_with_two_classes_a_loss_moves_the_threshold():
    y = Y.clip(0, 1)
    model = fit_lda(X, y, weights=WEIGHTS, priors=[0.3, 0.7], loss=[[1, 3], [7, 0]])
    logs, threshold = textbook(fit_lda, y)[2], np.log(0.3 * (7 - 1) / (0.7 * 3))
    margins = logs[:, 1] - logs[:, 0] - threshold
    np.testing.assert_allclose(model.log_threshold(), threshold, atol=1e-6)
    np.testing.assert_allclose(model.predict_proba(X), softmax(logs + np.log([0.3, 0.7]), axis=1), atol=1e-5)
    for found in (X @ model.coef[1] + model.intercept[1], polynomial(model.boundary()), model.scores(X)[:, 1]):
        np.testing.assert_allclose(found, margins, atol=1e-5)


@pytest.mark.parametrize(
    ("fit", "from_moments"), [(fit_lda, pr.classify.lda_from_moments), (fit_qda, pr.classify.qda_from_moments)]
)
def test_streamed_moments_give_the_same_model(fit, from_moments):
    x, streams = X + 1.7e9, dict.fromkeys("cab", pr.parametric.no_moments(2))
    for part in (np.arange(48) < 2, np.arange(48) >= 2):  # the first has none of one class
        streams = {name: m.update(x, WEIGHTS * part * ("abc".index(name) == Y)) for name, m in streams.items()}
    model = from_moments(streams)
    np.testing.assert_allclose(model.scores(x), fit(x, Y, weights=WEIGHTS).scores(x), atol=1e-5)
    assert model.classes.tolist() == ["a", "b", "c"]
    with pytest.raises(ValueError, match="needs the samples"):
        from_moments(streams, shrinkage="auto")
    with pytest.raises(ValueError, match="two classes"):
        from_moments([streams["a"], *[pr.parametric.no_moments(2)] * 2])


@both
def test_leaving_one_out_is_refitting(fit):
    lonely, few = np.where(Y == 2, np.arange(48) == 2, WEIGHTS), np.where(Y == 2, np.arange(48) < 9, WEIGHTS)
    flat = np.c_[X[:, 0], np.arange(48) == 4]  # one row holds a direction up
    cases = [(X, WEIGHTS, 0.0), (X, WEIGHTS / 100, 0.0), (X, WEIGHTS, 0.3), (X, lonely, 0.0), (X, few, 0.0)]
    for x, weights, shrinkage in [*cases, (flat, WEIGHTS, 0.0)]:
        learn = partial(fit, x, Y, n_classes=3, shrinkage=shrinkage)
        found = np.asarray(learn(weights=weights)._left_out_scores(labelled(x, Y, weights, 3)[0]))
        for row in np.flatnonzero(weights[:9]):
            expected = np.asarray(learn(weights=weights * (np.arange(48) != row)).scores(x[row]))
            np.testing.assert_allclose(found[row] - found[row, 0], expected - expected[0], rtol=1e-4, atol=1e-4)


@pytest.mark.slow
def test_qda_needs_no_particular_units():
    x, y = load_breast_cancer(return_X_y=True)
    model = fit_qda(x, y)
    assert (model.predict(x) != y).sum() == 15 and model.report.floored == 0
    x, y = load_iris(return_X_y=True)
    assert np.flatnonzero(fit_qda(x / 100, y).predict(x / 100) != y).tolist() == [70, 83, 133]


def test_singular_classes_give_a_good_model_and_say_how():
    x, y = load_digits(return_X_y=True)
    rows = np.arange(len(x))
    for is_known, most_wrong in [(rows % 2 == 0, 0.04), (rows < 30, 0.3)]:  # the second has d > n
        model = fit_qda(x, y, weights=1.0 * is_known)
        assert (model.predict(x) != y)[~is_known].mean() < most_wrong
        assert model.report.converged and model.report.dropped >= 3 and "within a class" in model.report.message


@both
def test_a_class_of_one_member_owns_its_surroundings(fit):
    x = X + 30 * (Y == 2)[:, None]
    model = fit(x, Y, weights=np.where(Y == 2, np.arange(48) == 2, 1.0))
    assert (model.predict(x)[Y == 2] == 2).all()


@both
def test_classes_with_no_spread_are_cut_halfway(fit):
    x = np.c_[np.array([2.0, 5, 8])[Y], np.full(48, 0.1)]
    assert fit(x, Y, weights=np.ones(48)).predict([[3.49, 0.1], [3.51, 0.1]]).tolist() == [0, 1]


def test_each_class_has_its_own_automatic_shrinkage():
    expected = [ledoit_wolf_shrinkage(X[k == Y] / X[k == Y].std(axis=0)) for k in range(3)]
    np.testing.assert_allclose(fit_qda(X, Y, weights=np.ones(48), shrinkage="auto").shrinkage, expected, rtol=1e-5)


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"loss": np.eye(3)}, "loss must be .* least on the diagonal"),
        ({"loss": np.ones((2, 2))}, "loss must have shape"),
        ({"priors": [1, 0, 1]}, "priors must be positive"),
        ({"pooling": 2}, "pooling must be from 0 to 1"),
    ],
)
def test_bad_options(options, complaint):
    with pytest.raises(ValueError, match=complaint):
        fit_qda(X, Y, weights=WEIGHTS, **options)
