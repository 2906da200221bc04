"""Parameter estimation."""

import jax.numpy as jnp
import numpy as np
from scipy import integrate, optimize, stats
from sklearn.covariance import EmpiricalCovariance, LedoitWolf
from sklearn.preprocessing import StandardScaler

from bench.calls.call import KEY, Call, alike_draws, within
from jaxpr_rec import parametric


def normal(x, _=None):
    return stats.multivariate_normal(x.mean(axis=0), np.cov(x.T, ddof=0))


def of_gaussian(ours, theirs, *error):
    return Call(ours, "scipy", theirs, *error, models=(lambda x, _: parametric.fit_gaussian(x), normal))


def their_intervals(x, _):
    n, variance = len(x), x.var(axis=0, ddof=1)
    means = stats.t.interval(0.95, n - 1, x.mean(axis=0), np.sqrt(variance / n))
    return np.array([means, [(n - 1) * variance / limit for limit in stats.chi2.interval(0.95, n - 1)[::-1]]])


def intervals(x, _):
    found = parametric.moments(x, diagonal=True)
    return found.mean_interval(), found.variance_interval()


def their_mean(x, _):
    d = x.shape[1]
    return stats.multivariate_normal(x.mean(axis=0), np.eye(d) * (1 + 1 / len(x))).logpdf(x)


def wishart(x, _):
    d = x.shape[1]
    prior = {"prior_mean": np.zeros(d), "prior_count": 1.0, "prior_scale": np.eye(d), "prior_freedom": d + 2.0}
    return parametric.fit_normal_inverse_wishart(x, **prior).logpdf(x)


def their_wishart(x, _):
    (n, d), mean = x.shape, x.mean(axis=0)
    scale = np.eye(d) + n * np.cov(x.T, ddof=0) + n / (n + 1) * np.outer(mean, mean)
    return stats.multivariate_t(mean * n / (n + 1), scale * (n + 2) / ((n + 1) * (n + 3)), n + 3).logpdf(x)


def logistic(params, x, xp=jnp):
    z = abs(x - params[0]) / params[1]
    return -z - 2 * xp.log1p(xp.exp(-z)) - xp.log(params[1])


def cauchy(centre, x):
    return -jnp.log1p((x - centre) ** 2)


def their_posterior(x, _):
    """It is told where the mass is."""
    middle, reach = np.median(x), 20 / np.sqrt(len(x))
    top = np.log1p((x - middle) ** 2).sum()
    powers = lambda t: np.exp(top - np.log1p((x - t) ** 2).sum()) * np.array([1, t])  # noqa: E731
    mass, first = integrate.quad_vec(powers, middle - reach, middle + reach)[0]
    return first / mass


CALLS = {
    "moments, covariance": Call(lambda x, _: parametric.moments(x).covariance(), "NumPy", lambda x, _: np.cov(x.T)),
    "no_moments, Moments.update, merge": Call(
        lambda x, _: (
            parametric.no_moments(x.shape[1], diagonal=True)
            .update(x)
            .merge(parametric.moments(x, diagonal=True))
            .variance(0)
        ),
        "scikit-learn",
        lambda x, _: StandardScaler().partial_fit(x).partial_fit(x).var_,
    ),
    "mean_interval, variance_interval": Call(intervals, "scipy", their_intervals),
    "fit_gaussian": Call(
        lambda x, _: parametric.fit_gaussian(x).covariance,
        "scikit-learn",
        lambda x, _: EmpiricalCovariance().fit(x).covariance_,
    ),
    "fit_gaussian with Ledoit-Wolf": Call(
        lambda x, _: parametric.fit_gaussian(x, shrinkage="auto", towards="spherical").covariance,
        "scikit-learn",
        lambda x, _: LedoitWolf().fit(x).covariance_,
    ),
    "gaussian, logpdf": Call(
        lambda x, _: parametric.gaussian(x[0], np.eye(x.shape[1]) + 0.25).logpdf(x),
        "scipy",
        lambda x, _: stats.multivariate_normal(x[0], np.eye(x.shape[1]) + 0.25).logpdf(x),
    ),
    "Gaussian.sample": of_gaussian(
        lambda model, x, _: model.sample(KEY, len(x)), lambda model, x, _: model.rvs(len(x), 0), alike_draws
    ),
    "fit_gaussian_mean": Call(lambda x, _: parametric.fit_gaussian_mean(x, 1.0).logpdf(x), "scipy", their_mean),
    "fit_normal_inverse_wishart": Call(wishart, "scipy", their_wishart),
    "fit_likelihood": Call(
        lambda x, _: parametric.fit_likelihood(logistic, (0.0, 1.0), x).params,
        "scipy, minimize",
        lambda x, _: optimize.minimize(lambda params: -logistic(params, x, np).mean(), (0.0, 1.0), tol=1e-6).x,
        d=1,
    ),
    "fit_posterior": Call(
        lambda x, _: parametric.fit_posterior(cauchy, (-2.0, 2.0), x).mean, "scipy", their_posterior, within(1e-3), d=1
    ),
}
