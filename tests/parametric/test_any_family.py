import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import statsmodels.api as sm
from numpy.random import default_rng
from scipy import special, stats

import jaxpr_rec as pr
from jaxpr_rec.parametric import fit_likelihood, fit_posterior

pytestmark = pytest.mark.usefixtures("quick_compilation")
RNG = default_rng(0)
X, ONES, START = RNG.normal(3, 2, 60), np.ones(60), {"mean": 0.0, "sd": 1.0}


def normal(params, x):
    return -(((x - params["mean"]) / params["sd"]) ** 2 + np.log(2 * np.pi)) / 2 - jnp.log(params["sd"])


def logistic(params, row):
    """Written for one sample."""
    return jax.nn.log_sigmoid((2 * row[2] - 1) * (params[0] + params[1] @ row[:2]))


@pytest.mark.parametrize(("offset", "unit"), [(0, 1), (1.7e9, 15), (0, 1e-9), (0, 1e12)])
def test_the_default_reaches_the_maximum_in_any_units(offset, unit):
    x, counts = offset + unit * X, RNG.integers(0, 3, 60)
    fit, x = fit_likelihood(normal, START, np.where(counts > 0, x, np.nan), weights=counts), np.repeat(x, counts)
    errors = x.std() / np.sqrt([len(x), 2 * len(x)])
    np.testing.assert_allclose(jax.tree.leaves(fit.params), [x.mean(), x.std()], rtol=0, atol=1e-6 * unit)
    np.testing.assert_allclose(jax.tree.leaves(fit.standard_errors), errors, rtol=1e-5)
    np.testing.assert_allclose(fit.logpdf(x[:5]), stats.norm.logpdf(x[:5], x.mean(), x.std()), rtol=1e-5)
    np.testing.assert_allclose(fit.log_likelihood, stats.norm.logpdf(x, x.mean(), x.std()).sum())
    np.testing.assert_allclose(
        [end["sd"] for end in fit.interval(0.9)], stats.norm.interval(0.9, x.std(), errors[1]), 1e-5
    )


def test_a_shape_stays_positive_although_jaxs_gamma_has_values_beyond_zero():
    x = default_rng(0).gamma(3, 600, 500)
    fit = fit_likelihood(lambda p, x: jax.scipy.stats.gamma.logpdf(x, p[0], scale=p[1]), (1.0, 1.0), x)
    np.testing.assert_allclose(fit.params, stats.gamma.fit(x, floc=0)[::2], rtol=1e-6)


def test_regression_agrees_with_statsmodels_and_has_no_maximum_when_it_has_none():
    x = RNG.normal(size=(200, 2)) * [1, 1e4] + [50, 0]
    y, start = RNG.random(200) < special.expit(x[:, 0] - 50 + x[:, 1] / 1e4), (0.0, np.zeros(2))
    fit, peer = fit_likelihood(logistic, start, np.c_[x, y]), sm.Logit(y, sm.add_constant(x)).fit(disp=0)
    np.testing.assert_allclose(np.hstack(fit.params), peer.params, rtol=1e-6)
    np.testing.assert_allclose(fit.covariance, peer.cov_params(), rtol=1e-5)
    for rows in (np.c_[x, x[:, 0] > 50], np.c_[x[:, 0], 2 * x[:, 0], y]):  # separable, and redundant
        with pytest.warns(pr.ConvergenceWarning, match="no strict finite optimum"):
            assert np.isnan(fit_likelihood(logistic, start, rows).covariance).all()


def test_an_optax_optimizer_takes_the_first_steps():
    def fit(rate, mean):
        return fit_likelihood(normal, {"mean": mean, "sd": 3.0}, X, optimizer=optax.sgd, rate=rate, steps=60)

    quick, slow = fit(2.0, 2.0), fit(0.3, 2.0)
    np.testing.assert_allclose([quick.params["mean"], slow.params["mean"]], X.mean(), rtol=1e-6)
    assert quick.report.steps < 40 < slow.report.steps
    with pytest.warns(pr.ConvergenceWarning, match="reached its limit"):
        fit(1e-30, 1e9)


def test_lanes_and_implicit_gradients():
    def estimates(x):
        fit = fit_likelihood(normal, START, x)
        return fit.params["sd"] + fit.standard_errors["mean"], fit.report.status

    slopes, status = jax.jit(jax.vmap(jax.grad(estimates, has_aux=True)))(np.array([X, X * np.nan]))
    np.testing.assert_allclose(slopes[0], (X - X.mean()) / (60 * X.std()) * (1 + 60**-0.5), atol=1e-6)
    assert np.isnan(slopes[1]).all() and status.tolist() == [pr.Status.OK, pr.Status.BAD_SAMPLES]


@pytest.mark.parametrize(("offset", "count"), [(0, 1), (1.7e9, 1e6)])
def test_quadrature_finds_the_closed_form_however_narrow(offset, count):
    """With flat priors on the mean and sd, the variance is inverse gamma, and the mean and a new sample Student's."""
    bounds = {"mean": -1e10, "sd": 0.0}, {"mean": 1e10, "sd": 1e10}
    posterior, n = fit_posterior(normal, bounds, X + offset, weights=count * ONES), 60 * count
    variance = stats.invgamma(n / 2 - 1, scale=n * X.var() / 2)
    deviation = np.sqrt(variance.mean() / n)
    np.testing.assert_allclose(posterior.mean["mean"], X.mean() + offset, rtol=0, atol=2e-3 * deviation)
    np.testing.assert_allclose(posterior.standard_deviations["mean"], deviation, rtol=1e-3)
    np.testing.assert_allclose(posterior.expectation(squared_sd), variance.mean(), rtol=1e-6)
    predictive = stats.t(n - 2, X.mean(), np.sqrt(X.var() * (n + 1) / (n - 2)))
    np.testing.assert_allclose(posterior.logpdf(X + offset), predictive.logpdf(X), atol=1e-4)


def squared_sd(params):
    return params["sd"] ** 2


def test_a_posterior_with_an_edge_a_prior_and_a_gradient():
    def fit(power):
        uniform = lambda top, x, _: jnp.where(x <= top, -jnp.log(top), -np.inf)  # noqa: E731
        pareto = lambda top, power: jnp.log(power) - (power + 1) * jnp.log(top)  # noqa: E731
        posterior = fit_posterior(uniform, (1, 1e6), [3, 7, 2, 5], log_prior=pareto, args=(power,))
        return posterior.mean, (posterior.log_evidence, posterior.report.status)

    (mean, (log_evidence, status)), slope = jax.jit(jax.value_and_grad(fit, has_aux=True))(6.0)
    np.testing.assert_allclose([mean, log_evidence, slope], [70 / 9, np.log(0.6 / 7**10), -7 / 81], rtol=1e-3)
    assert status == pr.Status.OK


def test_sharp_peaks_far_apart_are_not_passed_over():
    def fit(count):
        return fit_posterior(either_sign, (-4, 9), X, weights=count * ONES)

    assert abs(fit(0.1).mean) < 1e-6
    with pytest.warns(pr.ConvergenceWarning):
        fit(1e4)


def either_sign(root, x):
    return -((x - root**2) ** 2) / 2


@pytest.mark.parametrize(
    ("call", "complaint"),
    [
        (lambda: fit_likelihood(normal, {"mean": 0.0, "sd": -1.0}, X, weights=ONES), "params must give"),
        (lambda: fit_likelihood(normal, {"mean": np.nan, "sd": 1.0}, X), r"params\['mean'\] must be finite"),
        (lambda: fit_likelihood(normal, START, np.c_[X, X]), "one number for a sample"),
        (lambda: fit_likelihood(normal, START, X, rate=0.1), "rate is for"),
        (lambda: fit_posterior(either_sign, (9, -4), X, weights=ONES), "below its high"),
        (lambda: fit_posterior(either_sign, (0, np.inf), X), "must be finite"),
        (lambda: fit_posterior(normal, (START, 1.0), X), "same structure"),
        (lambda: fit_posterior(normal, (np.zeros(5), np.ones(5)), X), "at most 4"),
    ],
)
def test_bad_input_is_named(call, complaint):
    with pytest.raises(ValueError, match=complaint):
        call()


def test_a_large_array_with_a_nan_is_refused():
    x = np.zeros((40_000, 2))
    x[31_000, 1] = np.nan
    with pytest.raises(ValueError, match="row 31000"):
        pr.parametric.gaussian([0.0, 0.0]).logpdf(x)
    assert np.isneginf(pr.parametric.gaussian([0.0, 0.0]).logpdf(np.full((40_000, 2), 1e308))).all()


def up_to(top, x):
    return jnp.where(x <= top, -jnp.log(top), -np.inf)


@pytest.mark.slow
def test_an_edge_is_resolved_wherever_it_lies():
    """The posterior is Pareto's, with the power 11."""
    for largest in np.linspace(6, 20, 15):
        assert fit_posterior(up_to, (1, 1e6), [3] * 11 + [largest]).mean == pytest.approx(1.1 * largest, rel=1e-3)
