"""Classifiers. Each `fit_*` takes samples and labels, and returns a `Classifier`."""

from jaxpr_rec.classify._bayes import Bayes, fit_bayes
from jaxpr_rec.classify._decision import BayesRule
from jaxpr_rec.classify._features import Generalized, fit_generalized
from jaxpr_rec.classify._fisher import Fisher, fit_fisher
from jaxpr_rec.classify._gaussian import (
    Boundary,
    GaussianRule,
    Quadratic,
    SharedGaussian,
    fit_lda,
    fit_qda,
    lda_from_moments,
    qda_from_moments,
)
from jaxpr_rec.classify._gradient_steps import backpropagation_step, logistic_step, softmax_step
from jaxpr_rec.classify._ho_kashyap import SeparationReport, fit_ho_kashyap
from jaxpr_rec.classify._linear import History, Linear, augment, linear, normalize_signs
from jaxpr_rec.classify._logistic import fit_logistic
from jaxpr_rec.classify._many import Committee, fit_one_vs_one, fit_one_vs_rest
from jaxpr_rec.classify._mlp import fit_mlp
from jaxpr_rec.classify._model import Classifier
from jaxpr_rec.classify._mse import LeastSquares, fit_mse
from jaxpr_rec.classify._neighbors import Neighbors, fit_neighbors
from jaxpr_rec.classify._network import Network, NetworkHistory
from jaxpr_rec.classify._perceptron import PerceptronReport, fit_perceptron, fit_relaxation
from jaxpr_rec.classify._steps import ho_kashyap_step, linear_machine_step, mse_step, perceptron_step, relaxation_step
from jaxpr_rec.classify._svm import fit_svm
from jaxpr_rec.classify._svm_model import SVM, LinearSVM, SVMReport

__all__ = [
    "SVM",
    "Bayes",
    "BayesRule",
    "Boundary",
    "Classifier",
    "Committee",
    "Fisher",
    "GaussianRule",
    "Generalized",
    "History",
    "LeastSquares",
    "Linear",
    "LinearSVM",
    "Neighbors",
    "Network",
    "NetworkHistory",
    "PerceptronReport",
    "Quadratic",
    "SVMReport",
    "SeparationReport",
    "SharedGaussian",
    "augment",
    "backpropagation_step",
    "fit_bayes",
    "fit_fisher",
    "fit_generalized",
    "fit_ho_kashyap",
    "fit_lda",
    "fit_logistic",
    "fit_mlp",
    "fit_mse",
    "fit_neighbors",
    "fit_one_vs_one",
    "fit_one_vs_rest",
    "fit_perceptron",
    "fit_qda",
    "fit_relaxation",
    "fit_svm",
    "ho_kashyap_step",
    "lda_from_moments",
    "linear",
    "linear_machine_step",
    "logistic_step",
    "mse_step",
    "normalize_signs",
    "perceptron_step",
    "qda_from_moments",
    "relaxation_step",
    "softmax_step",
]
