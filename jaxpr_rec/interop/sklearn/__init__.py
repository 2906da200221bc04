"""Estimators to use in place of scikit-learn's, with its names, options and conventions. They need its package."""

from jaxpr_rec.interop.sklearn._gaussian import LinearDiscriminantAnalysis, QuadraticDiscriminantAnalysis
from jaxpr_rec.interop.sklearn._linear import LogisticRegression, Perceptron
from jaxpr_rec.interop.sklearn._neighbors import KernelDensity, KNeighborsClassifier
from jaxpr_rec.interop.sklearn._network import MLPClassifier
from jaxpr_rec.interop.sklearn._svm import SVC

__all__ = [
    "SVC",
    "KNeighborsClassifier",
    "KernelDensity",
    "LinearDiscriminantAnalysis",
    "LogisticRegression",
    "MLPClassifier",
    "Perceptron",
    "QuadraticDiscriminantAnalysis",
]
