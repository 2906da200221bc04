import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from numpy.random import default_rng
from scipy import integrate, stats

import jaxpr_rec as pr
from jaxpr_rec._core.windows import WINDOWS, as_window

pytestmark = pytest.mark.usefixtures("quick_compilation")

U = np.linspace(-2.95, 3.05, 31)


@pytest.mark.parametrize("name", oracle.LOG_WINDOWS)
def test_mass_and_deviation(name):
    variance = (
        2 * integrate.quad(lambda u: u**2 * np.exp(oracle.LOG_WINDOWS[name](u)), 0, min(WINDOWS[name].radius, 60))[0]
    )
    assert WINDOWS[name].deviation(1) == pytest.approx(variance**0.5, rel=1e-9)
    with np.errstate(divide="ignore"):
        for d in (2, 3, 10, 100):
            window = as_window(name, True, d)
            height = float(window.along_axis(jnp.zeros(())))
            peak = (height if window.is_log else np.log(height)) - window.log_mass(d)
            assert peak == pytest.approx(oracle.LOG_WINDOWS[name](0.0) - oracle.radial_log_mass(name, d), abs=1e-6)


@pytest.mark.parametrize(
    ("function", "log", "truth"),
    [
        (lambda u: 1 / (1 + u**2), False, stats.cauchy),
        (lambda u: jnp.where(u >= 0, 1e-30 * jnp.exp(-abs(u)), 0), False, stats.expon),
        (lambda u: abs(u - 1) <= 0.37, False, stats.uniform(0.63, 0.74)),
        (lambda u: 5 - 2 * jnp.logaddexp(u / 2, -u / 2), True, stats.logistic),
        (lambda u: jnp.where(u > 0, -u, -jnp.inf), True, stats.expon),
        (lambda u: -((u - 5) ** 2) / 2 - 2000, True, stats.norm(5)),
    ],
    ids=["heavy-tails", "one-sided", "boolean", "log", "one-sided-log", "log-far-from-normalised"],
)
def test_a_custom_window_is_normalised(function, log, truth, x64):
    window = pr.density.custom_window(function, log=log)
    u = np.append(U, 2000 if log else 20)
    oracle.assert_within_bound(
        pr.density.fit_parzen([0.0], 1.0, window=window).logpdf(u), truth.logpdf(u), 1e-10, 1e-12
    )


def test_a_custom_window_in_radial_form_and_with_a_rule():
    def parabola(u):
        return 3 * jnp.maximum(1 - u**2, 0)

    q, x = default_rng(0).normal(size=(2, 50, 3))
    custom, named = (pr.density.fit_parzen(x, window=window, radial=True) for window in (parabola, "epanechnikov"))
    np.testing.assert_allclose(custom.bandwidth, named.bandwidth, rtol=1e-6)
    oracle.assert_within_bound(
        custom.logpdf(q), oracle.logpdf(q, x, custom.bandwidth, window="epanechnikov", radial=True)
    )


@pytest.mark.parametrize("height", [1e-30, 1e30])
def test_the_height_of_a_custom_window_does_not_matter_in_many_dimensions(height):
    q, x = default_rng(0).normal(size=(2, 10, 16))
    kde = pr.density.fit_parzen(x, 5.0, window=lambda u: height * jnp.maximum(1 - abs(u), 0))
    oracle.assert_within_bound(kde.logpdf(q), oracle.logpdf(q, x, 5.0, window="triangular"))


def test_a_custom_window_first_seen_under_jit():
    value = jax.jit(lambda h: pr.density.fit_parzen([0.0], h, window=lambda u: jnp.exp(-(u**2) / 2)).logpdf(1.0))(2.0)
    oracle.assert_within_bound(value, stats.norm(0, 2).logpdf(1))


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"window": "tophat"}, "window must be one of"),
        ({"window": lambda u: 1 - u**2}, "not negative"),
        ({"window": jnp.ones_like}, "finite integral"),
        ({"window": jnp.zeros_like}, "positive somewhere"),
        ({"window": lambda u: jnp.exp(-(u**2).sum())}, "elementwise"),
        ({"window": oracle.ramp, "radial": True}, "radial=True needs"),
        ({"window": lambda u: 1 / (1 + u**2), "radial": True}, "no finite integral in 2"),
        ({"window": lambda u: 1 / (1 + u**2), "bandwidth": "scott"}, "no finite variance"),
    ],
)
def test_an_unusable_window_is_refused(options, complaint):
    with pytest.raises(ValueError, match=complaint):
        pr.density.fit_parzen(np.eye(2), **{"bandwidth": 1.0, **options})
