"""What the estimators share: options that are refused by name, checked input, and decisions from a model."""

import dataclasses
import warnings
from typing import Any, Self, dataclass_transform

import jax
import numpy as np
from scipy.special import log_softmax
from sklearn import exceptions
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import check_array, check_random_state
from sklearn.utils.class_weight import compute_class_weight
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from jaxpr_rec._core.labels import distinct
from jaxpr_rec._core.report import ConvergenceWarning
from jaxpr_rec.classify._model import by_columns, decided


def only(default: Any, *others: Any) -> Any:
    """An option of which `fit` refuses any other value."""
    return dataclasses.field(default=default, metadata={"allowed": (default, *others)})


@dataclass_transform(eq_default=False)
def estimator(cls: type) -> Any:
    """Make the fields the arguments of `__init__`, where scikit-learn looks for them."""
    return dataclasses.dataclass(eq=False, repr=False)(cls)


@estimator
class Adapter(BaseEstimator):
    def _refuse_unsupported(self) -> None:
        for field in dataclasses.fields(self):
            value, allowed = getattr(self, field.name), field.metadata.get("allowed")
            if allowed and value is not field.default and not any(np.array_equal(value, choice) for choice in allowed):
                choices = " or ".join(map(repr, allowed))
                raise ValueError(f"{type(self).__name__} does not support {field.name}={value!r}. Give it {choices}.")

    def _queries(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        return validate_data(self, X, reset=False)


class Classifier(ClassifierMixin, Adapter):
    """A subclass has `_fit`, which gets classes from 0 to c - 1 and sets `model_`."""

    model_: Any
    classes_: np.ndarray

    def _fit(self, X: np.ndarray, index: np.ndarray, weights: Any) -> None:
        raise NotImplementedError

    def fit(self, X: Any, y: Any) -> Self:
        return self._checked_fit(X, y, None)

    def predict(self, X: Any) -> np.ndarray:
        index = decided(self._scores(X))
        return self.classes_[index]

    def _checked_fit(self, X: Any, y: Any, sample_weight: Any) -> Self:
        self._refuse_unsupported()
        X, y = validate_data(self, X, y)
        if y.dtype.kind in "iu":  # which are always classes, and are counted ten times faster than they are sorted
            self.classes_, index = distinct(y, None)
        else:
            check_classification_targets(y)
            self.classes_, index = np.unique(y, return_inverse=True)
        if len(self.classes_) < 2:
            raise ValueError("y must hold at least two classes, but has one class.")
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", ConvergenceWarning)
            self._fit(X, index, as_weights(sample_weight, len(X)))
        for warning in caught:  # as scikit-learn's own kind, which its users filter
            is_ours = warning.category is ConvergenceWarning
            warnings.warn(str(warning.message), exceptions.ConvergenceWarning if is_ours else warning.category, 3)
        return self

    def _scores(self, X: Any) -> np.ndarray:
        X = self._queries(X)
        return by_columns(self.model_._scores_at(X)).astype(float)


class Weighted(Classifier):
    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        return self._checked_fit(X, y, sample_weight)

    def _by_class(self, class_weight: Any, index: np.ndarray, weights: Any) -> Any:
        """The weights, times those of the classes."""
        if class_weight is None:
            return weights
        y = self.classes_[index]
        factors = compute_class_weight(class_weight, classes=self.classes_, y=y, sample_weight=weights)
        return factors[index] * (1 if weights is None else weights)


class Deciding(Classifier):
    def decision_function(self, X: Any) -> np.ndarray:
        """A score for each class, or with two classes the second's less the first's."""
        scores = self._scores(X)
        return scores[:, 1] - scores[:, 0] if len(self.classes_) == 2 else scores


class Probabilistic(Classifier):
    """Its scores are the logs of the probabilities, up to a term for each row."""

    def predict_log_proba(self, X: Any) -> np.ndarray:
        return log_softmax(self._scores(X), axis=1)

    def predict_proba(self, X: Any) -> np.ndarray:
        return np.exp(self.predict_log_proba(X))


def as_weights(sample_weight: Any, n: int) -> Any:
    if sample_weight is None:
        return None
    sample_weight = np.full(n, sample_weight) if np.isscalar(sample_weight) else sample_weight
    weights = check_array(sample_weight, ensure_2d=False, dtype=float, ensure_non_negative=True, input_name="weight")
    if weights.shape != (n,):
        raise ValueError(f"sample_weight must have shape ({n},), but has shape {weights.shape}.")
    if not weights.any():
        raise ValueError("sample_weight is zero for all rows. At least one weight must be non-zero.")
    return weights


def key_from(random_state: Any) -> jax.Array:
    return jax.random.key(check_random_state(random_state).randint(2**31 - 1))


def hyperplanes(model: Any) -> tuple[np.ndarray, np.ndarray]:
    """`coef_` and `intercept_`, which have one row for two classes."""
    first = int(len(model.classes) == 2)
    return np.array(model.coef[first:], float), np.array(model.intercept[first:], float)
