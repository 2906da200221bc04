import jax
import numpy as np
import pytest
from classifier_contracts import Contracts
from numpy.random import default_rng
from scipy.spatial.distance import cdist
from scipy.special import softmax
from sklearn.neighbors import KNeighborsClassifier

import jaxpr_rec as pr
from jaxpr_rec._core.labels import labelled

pytestmark = pytest.mark.usefixtures("quick_compilation")

fit = pr.classify.fit_neighbors
Y = np.arange(48) % 3
X = default_rng(0).normal(size=(48, 2)) + Y[:, None]
Q = default_rng(1).normal(size=(15, 2)) + 1
W = np.float64(default_rng(2).integers(1, 4, 48))


class TestNeighbors(Contracts):
    is_smooth = False

    @staticmethod
    def fit(x, y, *, setting, **arguments):
        return fit(x, y, priors=[setting] * 3, **arguments)


def shares_of_vote(distances, y, counts, k=5):
    """Rows are repeated, and those that tie for the last places share them."""
    distances, y = np.repeat(distances, counts, axis=1), np.repeat(y, counts)
    last = np.sort(distances)[:, k - 1, None]
    inside, tied = distances < last, distances == last
    return (inside + tied * (k - inside.sum(1, keepdims=True)) / tied.sum(1, keepdims=True)) @ np.eye(3)[y] / k


def test_votes_and_their_ties_are_scikit_learns():
    peer, model = KNeighborsClassifier().fit(X, Y), fit(X, Y)
    assert (np.sort(peer.predict_proba(Q))[:, -2:] == 0.4).all(axis=1).any()
    np.testing.assert_allclose(model.predict_proba(Q), peer.predict_proba(Q), atol=1e-6)
    np.testing.assert_array_equal(model.predict(Q), peer.predict(Q))


def test_whole_weights_are_rows_and_others_are_votes():
    x, q = np.round(X), np.round(Q)
    found = fit(x, Y, weights=W).predict_proba(q)
    np.testing.assert_allclose(found, shares_of_vote(cdist(q, x), Y, W.astype(int)), atol=1e-6)
    nearest = np.argsort(cdist(Q, X))[:, :5]
    votes = np.einsum("mk,mkc->mc", W[nearest], np.eye(3)[Y[nearest]])
    for unit in (1e-300, 1000.1):
        np.testing.assert_allclose(fit(X, Y, weights=unit * W).predict_proba(Q), (votes.T / votes.sum(1)).T, atol=1e-6)


def test_priors_replace_the_shares_of_the_classes():
    odds = shares_of_vote(cdist(Q, X), Y, W.astype(int)) * [1, 2, 5] / np.bincount(Y, W)
    found = fit(X, Y, weights=W, priors=[1.0, 2.0, 5.0]).predict_proba(Q)
    np.testing.assert_allclose(found, (odds.T / odds.sum(axis=1)).T, atol=1e-6)


def test_leaving_out_a_row_keeps_its_duplicates():
    x, weights = np.round(X), W * (np.arange(48) != 7)
    found = fit(x, Y, weights=weights)._unlabelled()._left_out_scores(labelled(x, Y, weights, None)[0])
    expected = shares_of_vote(cdist(x, x) + np.diag(np.full(48, np.inf)), Y, weights.astype(int))
    np.testing.assert_allclose(softmax(found, axis=1), expected, atol=1e-6)


def test_many_tied_rows_sorted_by_class():
    """Every way of searching must pass on the queries whose ties it may have missed."""
    rng = default_rng(3)
    x = rng.standard_t(2, size=(3000, 2))
    x[::2], y, counts = np.round(x[::2]), np.arange(3000) // 1000, rng.integers(0, 3, 3000)
    x[counts == 0] = np.nan
    found = fit(x, y, weights=counts)._unlabelled()._left_out_scores(labelled(x, y, counts, None)[0])
    rows = np.flatnonzero(counts)[::10]
    distances = np.where(rows[:, None] == np.arange(3000), np.inf, cdist(x[rows], x))
    np.testing.assert_allclose(softmax(found[rows], axis=1), shares_of_vote(distances, y, counts), atol=1e-6)


def test_too_few_rows():
    with pytest.raises(ValueError, match="k is 49"):
        fit(X, Y, k=49)
    model = jax.jit(lambda weights: fit(X, Y, weights=weights))(1.0 * (np.arange(48) < 4))
    assert model.report.status == pr.Status.TOO_FEW_SAMPLES and (model.predict(Q) == -1).all()
