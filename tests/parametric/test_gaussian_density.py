import jax
import numpy as np
import pytest
from numpy.random import default_rng
from scipy import integrate, optimize, stats
from sklearn.covariance import LedoitWolf, ledoit_wolf_shrinkage

import jaxpr_rec as pr
from jaxpr_rec._core.density import Density
from jaxpr_rec.evaluate._gaussians import bayes_error, bhattacharyya_bound, chernoff_bound
from jaxpr_rec.parametric import fit_gaussian, fit_gaussian_mean, fit_normal_inverse_wishart, moments, no_moments

pytestmark = pytest.mark.usefixtures("quick_compilation")
RNG = default_rng(0)
X, Q = RNG.normal(size=(48, 2)) @ [[1, 3], [0, 5]] + [10, -3], 30 * RNG.normal(size=(9, 2))
MEAN, S, SIGMA = X.mean(axis=0), np.cov(X.T, ddof=0), np.array([[2, -1], [-1, 3.0]])
KNOWN = np.array([9.0, 0])


def assert_is(model, mean, covariance):
    assert isinstance(model, Density) and model.report.converged
    np.testing.assert_allclose(model.mean, mean, rtol=1e-12)
    np.testing.assert_allclose(model.covariance, covariance, rtol=1e-6)
    np.testing.assert_allclose(model.logpdf(Q), stats.multivariate_normal(mean, covariance).logpdf(Q), rtol=1e-6)


@pytest.mark.parametrize(
    ("options", "mean", "covariance"),
    [
        ({}, MEAN, S),
        ({"ddof": 1, "covariance": "diagonal"}, MEAN, np.diag(X.var(axis=0, ddof=1))),
        ({"mean": KNOWN}, KNOWN, (X - KNOWN).T @ (X - KNOWN) / 48),
        ({"mean": KNOWN, "covariance": "spherical"}, KNOWN, ((X - KNOWN) ** 2).mean() * np.eye(2)),
        ({"covariance": SIGMA}, MEAN, SIGMA),
        ({"shrinkage": "auto", "towards": "spherical"}, MEAN, LedoitWolf().fit(X).covariance_),
        ({"shrinkage": "auto"}, MEAN, S * (1 - ledoit_wolf_shrinkage(X / X.std(axis=0)) * (1 - np.eye(2)))),
    ],
)
def test_each_closed_form(options, mean, covariance):
    assert_is(fit_gaussian(X, **options), mean, covariance)


def test_any_offset_and_units():
    x, q, units = np.round(X * 64), np.round(Q), np.array([1e-30, 1e30])
    plain = fit_gaussian(x).logpdf(q)
    np.testing.assert_allclose(fit_gaussian(moments(x + 1.7e15)).logpdf(q + 1.7e15), plain, rtol=1e-6)
    np.testing.assert_allclose(fit_gaussian(x * units).logpdf(q * units), plain, rtol=1e-6)


def test_distances_entropy_and_draws():
    model = pr.parametric.gaussian(KNOWN + 1.7e9, SIGMA)
    squares = ((Q - KNOWN) @ np.linalg.inv(SIGMA) * (Q - KNOWN)).sum(axis=1)
    np.testing.assert_allclose(model.mahalanobis(Q + 1.7e9), np.sqrt(squares), rtol=1e-6)
    np.testing.assert_allclose(model.entropy(), stats.multivariate_normal(cov=SIGMA).entropy())
    draws = model.sample(jax.random.key(0), 20_000) - 1.7e9
    np.testing.assert_allclose(np.c_[draws.mean(axis=0), np.cov(draws.T)], np.c_[KNOWN, SIGMA], atol=0.1)


def test_a_flat_cloud_still_has_a_density_and_says_so():
    for second in (np.full(48, 0.1), 3 * X[:, 0]):
        x = np.c_[X[:, 0], second]
        model = fit_gaussian(x)
        heights = model.logpdf(x) - stats.norm(MEAN[0], S[0, 0] ** 0.5).logpdf(X[:, 0])
        assert model.report.floored == 1 and np.ptp(heights) < 1e-3


def test_lanes_and_gradients():
    x = np.float32([X, X])
    x[1, 3] = np.nan
    slopes = jax.jit(jax.vmap(jax.grad(lambda x: fit_gaussian(x).logpdf(Q[0]))))(x)
    way = 1e-5 * RNG.normal(size=X.shape)
    up, down = (stats.multivariate_normal(x.mean(0), np.cov(x.T, ddof=0)).logpdf(Q[0]) for x in (X + way, X - way))
    np.testing.assert_allclose((slopes[0] * way).sum(), (up - down) / 2, rtol=1e-4)
    assert np.isnan(slopes[1]).all()


def test_the_posterior_of_a_mean():
    before = np.array([[0.5, 0.2], [0.2, 0.1]])
    covariance = np.linalg.inv(np.linalg.inv(before) + 48 * np.linalg.inv(SIGMA))
    mean = covariance @ (np.linalg.solve(before, KNOWN) + 48 * np.linalg.solve(SIGMA, MEAN))
    posterior = fit_gaussian_mean(no_moments(2), SIGMA, prior_mean=KNOWN, prior_covariance=before)
    assert_is(posterior.of_mean, KNOWN, before)
    for row in X:
        posterior = posterior.update(row)
    assert_is(posterior.of_mean, mean, covariance)
    assert_is(posterior.predictive, mean, covariance + SIGMA)
    np.testing.assert_array_equal(posterior.logpdf(Q), posterior.predictive.logpdf(Q))
    assert_is(fit_gaussian_mean(X, SIGMA).of_mean, MEAN, SIGMA / 48)


def test_a_wide_prior_and_little_noise_keep_learning():
    x = np.float32(RNG.normal(5, 0.01, 1000))
    prior = fit_gaussian_mean(no_moments(1), 1e-4, prior_mean=0, prior_covariance=1e4)
    posterior = jax.lax.scan(lambda posterior, sample: (posterior.update(sample), None), prior, x)[0]
    np.testing.assert_allclose(np.r_[posterior.mean, posterior.covariance[0]], [x.mean(dtype=float), 1e-7], rtol=1e-9)


def test_the_normal_inverse_wishart_posterior():
    prior = {"prior_mean": KNOWN, "prior_count": 2, "prior_scale": SIGMA, "prior_freedom": 5}
    posterior = fit_normal_inverse_wishart(no_moments(2), **prior).update(X)
    mean, scale, count = KNOWN, SIGMA, 2
    for row in X:
        scale = scale + count / (count + 1) * np.outer(row - mean, row - mean)
        mean, count = mean + (row - mean) / (count + 1), count + 1
    assert (posterior.count, posterior.freedom) == (50, 53)
    np.testing.assert_allclose(posterior.covariance, stats.invwishart(53, scale).mean(), rtol=1e-12)
    for density, part in [(posterior, 51), (posterior.of_mean, 1)]:
        expected = stats.multivariate_t(mean, scale * part / (50 * 52), df=52).logpdf(Q)
        np.testing.assert_allclose(density.logpdf(Q), expected, rtol=1e-6)
    np.testing.assert_allclose(fit_normal_inverse_wishart(X).covariance, (48 * S + np.diag(S.diagonal())) / 49)


def test_the_bayes_error_and_its_bounds_are_the_integrals():
    def integral(function, deviations):
        both = lambda x: np.array([0.2, 0.8]) * stats.norm.pdf(x, [0, 2], deviations)  # noqa: E731
        return integrate.trapezoid(function(both(grid[:, None])), grid)

    grid, means, priors = np.linspace(-30, 30, 20_001), [[1.7e9, 5], [1.7e9 + 2, 5]], [1, 4]
    least = integral(lambda p: p.min(axis=1), [2, 2])
    np.testing.assert_allclose(bayes_error(means, [4, 7], priors), least, rtol=1e-5)
    assert bayes_error([[1.0, 1]] * 2, [4, 7], priors) == 0.2
    at = lambda s: integral(lambda p: p[:, 0] ** s * p[:, 1] ** (1 - s), [1, 3])  # noqa: E731
    turn = np.array([[1, 2], [-3, 1]])  # which changes no error
    problem = (np.array(means) - 1.7e9) @ turn.T, [turn @ np.diag([v, 7]) @ turn.T for v in (1, 9)], priors
    np.testing.assert_allclose(bhattacharyya_bound(*problem), at(0.5), rtol=1e-5)
    np.testing.assert_allclose(chernoff_bound(*problem), optimize.minimize_scalar(at, bounds=(0, 1)).fun, rtol=1e-5)


@pytest.mark.parametrize(
    ("call", "complaint"),
    [
        (lambda: fit_gaussian(X, covariance="tied"), "must be one of"),
        (lambda: fit_gaussian(X, covariance=[[1, 2], [2, 1]]), "positive definite"),
        (lambda: fit_gaussian(X, covariance=[[1, 0.5], [0, 1]]), "symmetric"),
        (lambda: fit_gaussian(X, covariance="diagonal", shrinkage=0.5), "ignored"),
        (lambda: fit_gaussian(moments(X), weights=np.ones(48)), "ignored"),
        (lambda: fit_gaussian(no_moments(2)), "too few"),
        (lambda: fit_gaussian(X).logpdf([[0, 0], [np.nan, 0]]), "q .* row 1"),
        (lambda: fit_gaussian_mean(X, 1.0, prior_mean=0), "both"),
        (lambda: fit_normal_inverse_wishart(X, prior_count=3), "ignored"),
        (lambda: bayes_error([0, 1, 2], 1), "two classes"),
        (lambda: chernoff_bound([0, 1], [1, -1]), r"covariances\[1\]"),
    ],
)
def test_bad_input_is_named(call, complaint):
    with pytest.raises(ValueError, match=complaint):
        call()
