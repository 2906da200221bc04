"""Logistic regression and the perceptron."""

import warnings
from dataclasses import KW_ONLY
from typing import Any

import numpy as np
from sklearn.utils import check_random_state

from jaxpr_rec import classify
from jaxpr_rec._core.checks import whole_number
from jaxpr_rec._core.report import ConvergenceWarning
from jaxpr_rec.interop.sklearn._base import Deciding, Probabilistic, Weighted, estimator, hyperplanes, key_from, only


@estimator
class LogisticRegression(Weighted, Deciding, Probabilistic):
    """`classify.fit_logistic`. The solvers that it accepts share one optimum, which Newton's method finds."""

    penalty: str | None = only("l2", None)
    _: KW_ONLY
    C: float = 1.0
    alpha: float = 1.0  # 1/C, which takes its place from scikit-learn 1.10
    l1_ratio: float | None = only(0.0, None)
    dual: bool = only(False)
    tol: float = 1e-4
    fit_intercept: bool = only(True)
    intercept_scaling: float = only(1)
    class_weight: Any = None
    random_state: Any = None
    solver: str = only("lbfgs", "auto", "newton-cg", "newton-cholesky", "sag", "saga")
    max_iter: int = 100
    verbose: int = only(0)
    warm_start: bool = only(False)
    n_jobs: int | None = None

    def _fit(self, X: np.ndarray, index: np.ndarray, weights: Any) -> None:
        if self.C != 1 and self.alpha != 1:
            raise ValueError("Give C or alpha, not both.")
        self.model_ = model = classify.fit_logistic(
            X,
            index,
            weights=self._by_class(self.class_weight, index, weights),
            n_classes=len(self.classes_),
            C=np.inf if self.penalty is None or self.alpha == 0 else self.C / self.alpha,
            steps=self.max_iter,
            tolerance=max(self.tol**2, 1e-14),  # `tol` is of the gradient, and what a step gains goes with its square
        )
        self.coef_, self.intercept_ = hyperplanes(model)
        self.n_iter_ = np.array([model.report.steps])


@estimator
class Perceptron(Weighted, Deciding):
    """`classify.fit_perceptron` on the raw rows, for each class against the rest."""

    _: KW_ONLY
    penalty: str | None = only(None)
    alpha: float = only(1e-4)
    l1_ratio: float = only(0.15)
    fit_intercept: bool = only(True)
    max_iter: int = 1000
    tol: float | None = 1e-3
    shuffle: bool = True
    verbose: int = only(0)
    eta0: float = 1.0
    n_jobs: int | None = None
    random_state: Any = 0
    early_stopping: bool = only(False)
    validation_fraction: float = only(0.1)
    n_iter_no_change: int = 5
    class_weight: Any = None
    warm_start: bool = only(False)

    def _fit(self, X: np.ndarray, index: np.ndarray, weights: Any) -> None:
        weights, c = self._by_class(self.class_weight, index, weights), len(self.classes_)
        if self.shuffle:
            X, index, weights = _merged(X, index, weights)
        if np.count_nonzero(np.bincount(index, weights)) < 2:
            raise ValueError("y must hold at least two classes with positive weight.")
        state = check_random_state(self.random_state)
        vectors, epochs = zip(*(self._separate(X, index != k, weights, state) for k in range(c == 2, c)))
        a = np.array(vectors[0] if c == 2 else vectors)
        self.model_, self.n_iter_ = classify.linear(a[..., 1:], a[..., 0]), max(epochs)
        self.coef_, self.intercept_ = hyperplanes(self.model_)

    def _separate(self, X: np.ndarray, is_rest: np.ndarray, weights: Any, state: Any) -> tuple[np.ndarray, int]:
        """Train in rounds of `n_iter_no_change` epochs, until one lowers the mean of J_p by less than `tol`."""
        a, least, epochs = np.zeros(1 + X.shape[1]), np.inf, 0
        if not (~is_rest).any() or (weights is not None and not weights[~is_rest].any()):
            return np.r_[np.finfo(np.float32).min, a[1:]], 0
        limit = whole_number("max_iter", self.max_iter)
        length = limit if self.tol is None else whole_number("n_iter_no_change", self.n_iter_no_change)
        options: dict[str, Any] = {"weights": weights, "n_classes": 2, "rate": self.eta0, "standardize": False}
        options |= {"pocket": self.tol is not None, "history": self.tol is not None}
        while epochs < limit:
            with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
                key, count = key_from(state) if self.shuffle else None, min(length, limit - epochs)
                model: Any = classify.fit_perceptron(X, is_rest, initial=a, key=key, epochs=count, **options)
            a, epochs = model.augmented, epochs + int(model.report.steps)
            if model.report.converged or self.tol is None:
                return a, max(epochs, 1)
            value = np.min(model.history.criterion[1:]) / (len(X) if weights is None else weights.sum())
            if value > least - self.tol:
                return a, epochs
            least = value
        warnings.warn("The perceptron was still improving at max_iter. Raise it.", ConvergenceWarning, 2)
        return a, epochs


def _merged(X: np.ndarray, index: np.ndarray, weights: Any) -> tuple[np.ndarray, np.ndarray, Any]:
    """Equal rows as one, in an order of their own, so that a weight and a repetition take the same updates."""
    rows = np.arange(len(X)) if weights is None else np.flatnonzero(weights)
    marks = np.einsum("nd,d->n", X, np.random.default_rng(0).uniform(1, 2, X.shape[1]))
    rows = rows[np.argsort(marks[rows])]
    rows = rows[np.argsort(index[rows].astype(np.min_scalar_type(index.max())), kind="stable")]  # by radix
    X, index, is_new = X.take(rows, axis=0), index[rows], np.diff(marks[rows], prepend=np.nan) != 0
    maybe = np.flatnonzero(~is_new)
    is_new[maybe] = (X[maybe] != X[maybe - 1]).any(axis=1) | (index[maybe] != index[maybe - 1])
    totals = np.bincount(is_new.cumsum() - 1, np.ones(len(X)) if weights is None else weights[rows])
    if not is_new.all():
        return X[is_new], index[is_new], totals
    return X, index, None if weights is None else totals
