"""Support vector machines."""

from dataclasses import KW_ONLY
from typing import Any

import numpy as np
from sklearn.utils.metaestimators import available_if

from jaxpr_rec import classify
from jaxpr_rec.classify._svm import KERNEL_OPTIONS
from jaxpr_rec.interop.sklearn._base import Deciding, Weighted, estimator, only


@estimator
class SVC(Weighted, Deciding):
    """`classify.fit_svm`. Probabilities are a softmax of the scores, and a kernel of your own is a JAX function."""

    _: KW_ONLY
    C: float = 1.0
    kernel: Any = "rbf"
    degree: int = 3
    gamma: Any = "scale"
    coef0: float = 0.0
    shrinking: bool = True
    probability: bool = False
    tol: float = 1e-3
    cache_size: float = 200
    class_weight: Any = None
    verbose: bool = only(False)
    max_iter: int = -1
    decision_function_shape: str = only("ovr", "ovo")
    break_ties: bool = False
    random_state: Any = None

    def _fit(self, X: np.ndarray, index: np.ndarray, weights: Any) -> None:
        c, options = len(self.classes_), {name: getattr(self, name) for name in KERNEL_OPTIONS.get(self.kernel, ())}
        if options.get("gamma") == "scale" and self.class_weight is not None:  # which must not change the variance
            variance = np.average((X - np.average(X, 0, weights).mean()) ** 2, 0, weights).mean()
            options["gamma"] = 1 / (X.shape[1] * variance or 1)
        self.model_ = model = classify.fit_svm(
            X,
            index,
            weights=self._by_class(self.class_weight, index, weights),
            n_classes=c,
            C=self.C,
            kernel=self.kernel,
            tolerance=self.tol,
            steps=None if self.max_iter == -1 else self.max_iter,
            **options,
        )
        self.support_ = support = model.support[np.argsort(index[model.support], stable=True)]
        self.support_vectors_, self.n_support_ = X[support].astype(float), np.bincount(index[support], minlength=c)
        sign = 1 if c == 2 else -1  # with more classes, libsvm's decisions are positive for the first of a pair
        sides = np.where(np.arange(c - 1)[:, None] < index[support], sign, -sign)
        self.dual_coef_, self.intercept_ = sides * model.multipliers[:, support], sign * np.array(model.bias, float)
        self.n_iter_ = np.array([max(int(model.report.steps), 1)])
        if self.kernel == "linear":
            self.coef_ = sign * np.array([model.hyperplane(pair).coef[1] for pair in model.pairs])

    def decision_function(self, X: Any) -> np.ndarray:
        """The votes of each class, or with "ovo" the decision of each pair. With two classes, their one decision."""
        if self.decision_function_shape == "ovr" or len(self.classes_) == 2:
            return super().decision_function(X)
        return -np.array(self.model_.decisions(self._queries(X)), float)

    def predict(self, X: Any) -> np.ndarray:
        scores = self._scores(X)
        return self.classes_[(scores if self.break_ties or len(self.classes_) == 2 else scores.round()).argmax(axis=1)]

    @available_if(lambda self: self.probability)
    def predict_proba(self, X: Any) -> np.ndarray:
        X = self._queries(X)
        chances = np.array(self.model_.predict_proba(X), float)
        return chances / chances.sum(axis=1, keepdims=True)
