"""The quantiles behind the confidence intervals, against scipy's."""

import jax
import numpy as np
import pytest
from scipy import special, stats

from jaxpr_rec._solve import quantiles

pytestmark = pytest.mark.usefixtures("x64")

SIZES = np.array([1, 2, 7, 100, 1e4, 1e7])
TAILS = np.array([1e-9, 0.005, 0.025, 0.25])


def test_beta():
    """A first parameter far below 1 is the weight of one light error."""
    a, b, chance = np.meshgrid([1e-6, 1e-3, 0.03, 0.2, 0.5, *SIZES], SIZES, TAILS)
    found, expected = jax.jit(quantiles.beta_quantile)(a, b, chance), special.betaincinv(a, b, chance)
    np.testing.assert_allclose(found, expected, rtol=2e-6, atol=1e-300)


def test_student_and_chi_square():
    chance, freedom = np.meshgrid([*TAILS, *(1 - TAILS)], [0.5, *SIZES])
    found = jax.jit(quantiles.student_width)(chance, freedom)
    np.testing.assert_allclose(found[:, 1:], stats.t.isf((1 - chance) / 2, freedom)[:, 1:], rtol=1e-6)
    found = jax.jit(quantiles.chi_square_quantile)(chance, freedom)
    np.testing.assert_allclose(found[1:], stats.chi2.ppf(chance, freedom)[1:], rtol=1e-6)
    np.testing.assert_allclose(found[0], stats.chi2.ppf(chance, freedom)[0], rtol=1e-5)
