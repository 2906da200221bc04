"""Linear and quadratic discriminant analysis."""

from dataclasses import KW_ONLY
from typing import Any

import numpy as np
from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin

from jaxpr_rec import classify, parametric
from jaxpr_rec.interop.sklearn._base import Deciding, Probabilistic, estimator, hyperplanes, only

_MANY = 2.0**30  # copies of each row, at which the unbiased covariance is scikit-learn's, whose divisor is N


@estimator
class LinearDiscriminantAnalysis(ClassNamePrefixFeaturesOutMixin, TransformerMixin, Deciding, Probabilistic):
    """`classify.fit_lda`. Every solver has `transform`, centred on the mean, and takes `shrinkage`."""

    solver: str = only("svd", "lsqr", "eigen")
    shrinkage: Any = None
    priors: Any = None
    n_components: int | None = None
    store_covariance: bool = False
    tol: float = only(1e-4)
    covariance_estimator: Any = only(None)

    def _fit(self, X: np.ndarray, index: np.ndarray, weights: None) -> None:
        c, most = len(self.classes_), min(X.shape[1], len(self.classes_) - 1)
        self._n_features_out = most if self.n_components is None else self.n_components
        if not 1 <= self._n_features_out <= most:
            raise ValueError(f"n_components must be from 1 to min(n_features, n_classes - 1) = {most}.")
        counts = np.bincount(index)
        priors = counts if self.priors is None else np.asarray(self.priors)
        # "svd" pools the classes by their sizes, and the other solvers by their priors.
        shares = counts if self.solver == "svd" or np.shape(priors) != (c,) else np.asarray(priors, float)
        if self.shrinkage:
            X, index = _stand_ins(X, index, self.shrinkage, 0.0)
        copies = (_MANY * shares / shares.sum() * counts.sum() / np.bincount(index))[index]
        self.model_ = model = classify.fit_lda(X, index, weights=copies, n_classes=c, priors=priors)
        self.coef_, self.intercept_ = hyperplanes(model)
        self.priors_, self.means_ = np.divide(priors, np.sum(priors)), np.array(model.means)
        self.covariance_, self.scalings_ = np.array(model.covariance), np.array(model.directions)
        self.explained_variance_ratio_ = np.array(model.shares, float)[: self._n_features_out]

    def transform(self, X: Any) -> np.ndarray:
        X = self._queries(X)
        return np.array(self.model_.transform(X), float)[:, : self._n_features_out]


@estimator
class QuadraticDiscriminantAnalysis(Deciding, Probabilistic):
    """`classify.fit_qda`. It also fits classes whose covariance is singular."""

    _: KW_ONLY
    solver: str = only("svd", "eigen")
    shrinkage: Any = None
    priors: Any = None
    reg_param: float = 0.0
    store_covariance: bool = False
    tol: float = only(1e-4)
    covariance_estimator: Any = only(None)

    def _fit(self, X: np.ndarray, index: np.ndarray, weights: None) -> None:
        if not 0 <= self.reg_param <= 1:
            raise ValueError(f"reg_param must be from 0 to 1, not {self.reg_param!r}.")
        priors = np.bincount(index) if self.priors is None else np.asarray(self.priors)
        if self.shrinkage or self.reg_param:
            X, index = _stand_ins(X, index, self.shrinkage, self.reg_param)
        self.model_ = model = classify.fit_qda(
            X, index, weights=np.full(len(X), _MANY), n_classes=len(self.classes_), priors=priors
        )
        self.priors_, self.means_ = np.divide(priors, np.sum(priors)), np.array(model.means)
        self.covariance_ = list(np.array(model.covariances))


def _stand_ins(X: np.ndarray, index: np.ndarray, shrinkage: Any, ridge: float) -> tuple[np.ndarray, np.ndarray]:
    """2d points for each class, with its mean and with the covariance that scikit-learn's regularisers give it."""
    d, c, points = X.shape[1], index.max() + 1, []
    towards = "diagonal" if isinstance(shrinkage, str) else "spherical"
    for k in range(c):
        found = parametric.fit_gaussian(X, weights=index == k, shrinkage=shrinkage or 0.0, towards=towards)
        covariance = (1 - ridge) * found.covariance + ridge * np.eye(d)
        spokes = np.sqrt(d) * np.linalg.cholesky(covariance).T
        points += [found.mean + spokes, found.mean - spokes]
    return np.concatenate(points), np.arange(c).repeat(2 * d)
