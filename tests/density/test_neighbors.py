import jax
import numpy as np
import pytest
from numpy.random import default_rng
from scipy.spatial import KDTree
from scipy.special import gammaln

import jaxpr_rec as pr

pytestmark = pytest.mark.usefixtures("quick_compilation")

fit = pr.density.fit_neighbors
X, Q = default_rng(0).normal(size=(40, 2)), default_rng(1).normal(size=(15, 2))
W = default_rng(2).random(40)


def log_volume(radius, d):
    return d * np.log(radius * np.sqrt(np.pi)) - gammaln(d / 2 + 1)


@pytest.mark.parametrize(("n", "m", "d"), [(40, 15, 100), (10_000, 10_000, 2), (10_000, 100, 20)])
def test_k_is_the_root_of_n_by_each_way(n, m, d):
    x, q = (default_rng(seed).standard_t(2, size=(size, d)) for seed, size in enumerate((n, m)))
    k = round(n**0.5)
    expected = np.log(k / n) - log_volume(KDTree(x).query(q, [k])[0][:, 0], d)
    for offset, unit in [(1.7e9, 1), (0, 1e-20)]:
        model = fit(offset + unit * x)
        assert model.k == k
        np.testing.assert_allclose(model.logpdf(offset + unit * q), expected - d * np.log(unit), rtol=2e-6, atol=1e-5)


def test_the_unbiased_form_has_the_right_mean():
    x = default_rng(3).random((4000, 40)).astype(np.float32)
    values = jax.vmap(lambda x: fit(x, 5, unbiased=True).pdf(0.5))(x)
    assert values.mean() == pytest.approx(1, abs=0.03)  # 1.25 with k in place of k - 1


def test_weights_are_the_mass_of_the_k_nearest_and_have_gradients():
    radii, nearest = KDTree(X).query(Q, 6)
    expected = np.log(W[nearest].sum(axis=1) / W.sum()) - log_volume(radii[:, -1], 2)
    total, (in_q, in_w) = jax.value_and_grad(lambda q, w: fit(X, weights=w).logpdf(q).sum(), (0, 1))(Q, W)
    assert total == pytest.approx(expected.sum(), rel=1e-6)
    np.testing.assert_allclose(in_q, -2 * (Q - X[nearest[:, -1]]) / radii[:, -1:] ** 2, rtol=1e-4)
    shares = np.bincount(nearest.ravel(), np.repeat(1 / W[nearest].sum(axis=1), 6), 40)
    np.testing.assert_allclose(in_w, shares - 15 / W.sum(), atol=1e-5)


def test_leave_one_out():
    weights = W * (np.arange(40) < 39)
    radii, nearest = KDTree(X[:39]).query(X[:39], range(2, 8))
    expected = np.log(W[nearest].sum(axis=1) / (weights.sum() - W[:39])) - log_volume(radii[:, -1], 2)
    found = fit(np.r_[X[:39], [[np.nan, 0]]], weights=weights).loo_logpdf()
    np.testing.assert_allclose(found, [*expected, 0], atol=1e-5)


def test_ties_give_the_density_of_rounded_data():
    x = np.repeat([0.0, 1, 2, 3, 4], 20)
    np.testing.assert_allclose(fit(x).pdf([1, 2, 3]), 0.2, rtol=1e-6)
    with pytest.raises(ValueError, match="ties"):
        fit(0 * x)


@pytest.mark.parametrize(("k", "unbiased"), [(0, False), (1, True), (2.5, False), (41, False)])
def test_bad_k(k, unbiased):
    with pytest.raises(ValueError, match=r"^k "):
        fit(X, k, unbiased=unbiased)
