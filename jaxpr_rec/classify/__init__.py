"""Classifiers. Each `fit_*` takes samples and labels, and returns a `Classifier`."""

from jaxpr_rec.classify._features import Generalized, fit_generalized
from jaxpr_rec.classify._fisher import Fisher, fit_fisher
from jaxpr_rec.classify._ho_kashyap import SeparationReport, fit_ho_kashyap
from jaxpr_rec.classify._linear import History, Linear, augment, linear, normalize_signs
from jaxpr_rec.classify._model import Classifier
from jaxpr_rec.classify._mse import fit_mse
from jaxpr_rec.classify._steps import ho_kashyap_step, linear_machine_step, mse_step, perceptron_step, relaxation_step

__all__ = [
    "Classifier",
    "Fisher",
    "Generalized",
    "History",
    "Linear",
    "SeparationReport",
    "augment",
    "fit_fisher",
    "fit_generalized",
    "fit_ho_kashyap",
    "fit_mse",
    "ho_kashyap_step",
    "linear",
    "linear_machine_step",
    "mse_step",
    "normalize_signs",
    "perceptron_step",
    "relaxation_step",
]
