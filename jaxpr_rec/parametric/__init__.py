"""Parameter estimation: moments, maximum likelihood and Bayes estimates."""

from jaxpr_rec.parametric._conjugate import (
    MeanPosterior,
    NormalInverseWishart,
    fit_gaussian_mean,
    fit_normal_inverse_wishart,
)
from jaxpr_rec.parametric._gaussian import Gaussian, Student, fit_gaussian, gaussian
from jaxpr_rec.parametric._likelihood import Likelihood, fit_likelihood
from jaxpr_rec.parametric._moments import Moments, moments, no_moments
from jaxpr_rec.parametric._posterior import Posterior, fit_posterior

__all__ = [
    "Gaussian",
    "Likelihood",
    "MeanPosterior",
    "Moments",
    "NormalInverseWishart",
    "Posterior",
    "Student",
    "fit_gaussian",
    "fit_gaussian_mean",
    "fit_likelihood",
    "fit_normal_inverse_wishart",
    "fit_posterior",
    "gaussian",
    "moments",
    "no_moments",
]
