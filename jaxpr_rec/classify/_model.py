"""What every classifier can do.

A learner is any `fit(x, y, *, weights, n_classes)` that returns a `Classifier`. Many-class schemes and error rates
need nothing else: they are tables of labels and weights.
"""

import dataclasses
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxpr_rec._core.checks import as_queries, require
from jaxpr_rec._core.columns import require_same_columns
from jaxpr_rec._core.data import Data, rows_check
from jaxpr_rec._core.labels import Labels
from jaxpr_rec._core.precise import Precise
from jaxpr_rec._core.pytree import is_concrete, pytree, static
from jaxpr_rec._core.report import Status

_FEW_CLASSES = 16


@pytree
class Classifier:
    """A fitted classifier. Each method takes x as (m, d), or (m,) for one feature, or with any leading axes."""

    report: Any  # a `Report`, of the method's own kind
    _temperature: Any = dataclasses.field(default=None, kw_only=True)  # None if the scores are log probabilities
    _labels: Labels = static(default=None, kw_only=True)  # None inside a core, so that new labels compile nothing

    @property
    def _shown(self) -> tuple[str, ...]:
        return ("report",) if self._labels is None else ("classes", "n_features", "report")

    @property
    def n_features(self) -> int:
        raise NotImplementedError

    def _scores(self, x: Precise) -> Any:
        """(m, c) in NumPy or JAX, from checked rows. It runs in plain Python, on a model with no labels."""
        raise NotImplementedError

    def _left_out_scores(self, data: Data) -> Array | None:
        """Each training row's scores from a fit to all the other rows, or None if that has no closed form.

        `data` is what the model was fitted to. Bandwidths and other settings keep the values that they have.
        """
        return None

    @property
    def classes(self) -> np.ndarray:
        """The labels, in the order of the columns of `scores`."""
        return self._labels.classes

    def scores(self, x: Any) -> Array:
        """The discriminant g_i(x) of each class, (m, c). The largest wins."""
        scores = self._scores_at(x)
        return jax.device_put(scores) if isinstance(scores, np.ndarray) else scores

    def predict(self, x: Any) -> Any:
        """The label of each row. A row or a model that a traced fault has spoiled gives a value that is no class."""
        return self._labels.decode(self.predict_index(x))

    def predict_index(self, x: Any) -> Any:
        """The place of each prediction in `classes`, or -1. Unlike strings, these can leave a jitted function."""
        return decided(self._scores_at(x))

    def predict_proba(self, x: Any) -> Array:
        """The probability of each class, (m, c).

        If the method models no probabilities, this is softmax(τ · scores), which is exact if each class's scores
        are Gaussian with one shared variance. τ comes from the scores of the training rows.
        """
        xp, scores, temperature = with_module(self._scores_at(x), self._temperature)
        is_ruled_out = scores == -np.inf
        gaps = xp.where(is_ruled_out, 0, scores - scores.max(axis=-1, keepdims=True))
        odds = xp.exp(gaps if temperature is None else gaps * temperature) * ~is_ruled_out
        return jax.device_put(odds / odds.sum(axis=-1, keepdims=True))

    def _scores_at(self, x: Any) -> Any:
        rows, shape = self._rows(x)
        return self._unlabelled()._scores(rows).reshape(*shape, len(self._labels))

    def _with_labels(self, labels: Labels) -> Self:
        return dataclasses.replace(self, _labels=labels)

    def _unlabelled(self) -> Self:
        return dataclasses.replace(self, _labels=None)  # type: ignore[arg-type]

    def _rows(self, x: Any) -> tuple[Precise, tuple[int, ...]]:
        if np.ndim(self.report.status):
            raise ValueError("This model holds the lanes of a vmap. Call its methods under jax.vmap too.")
        require_same_columns(self, x, "x")
        rows, shape = as_queries(x, self.n_features, "x")
        require([rows_check(Status.BAD_QUERIES, "x", rows)])
        return rows, shape


def decided(scores: Any) -> Any:
    """The winning class of each row, or -1 if its scores are NaN or rule out every class."""
    xp, scores = with_module(scores)
    best = scores[..., 1] > scores[..., 0] if scores.shape[-1] == 2 else scores.argmax(axis=-1)
    return xp.where(scores.max(axis=-1) > -np.inf, best.astype(np.int32), np.int32(-1))


def with_module(*arrays: Any) -> tuple[Any, ...]:
    """A module, and the arrays as its own. NumPy where it can be, because it compiles nothing for a new shape."""
    if not is_concrete(arrays):
        return jnp, *(None if array is None else jnp.asarray(array) for array in arrays)
    return np, *(None if array is None else by_columns(array) for array in arrays)


def by_columns(scores: Any) -> np.ndarray:
    """NumPy reduces a short last axis twenty times faster when it is not the contiguous one."""
    return np.asarray(scores, order="F" if np.ndim(scores) and np.shape(scores)[-1] <= _FEW_CLASSES else "K")


def temperature(shares: Array, means: Array, variance: Array) -> Array:
    """The τ at which softmax(τ · scores) is the posterior, if scores are a multiple of the indicators plus noise.

    Args:
        shares: (c,), of the weight, for each class.
        means: (c, c), each class's mean scores as a row.
        variance: Of `centred` scores about the class means, summed over the scores.
    """
    is_present = shares > 0
    means, indicators = centred(means, is_present), centred(jnp.eye(len(shares)), is_present)
    means, indicators = means - shares @ means, indicators - shares @ indicators
    slope = shares @ (means * indicators).sum(axis=1) / (shares @ (indicators**2).sum(axis=1))
    noise = (variance + shares @ ((means - slope * indicators) ** 2).sum(axis=1)) / (is_present.sum() - 1)
    noise = noise + 1e-12 * slope**2  # scores that fit exactly still give a finite τ
    return jnp.where(slope <= 0, 0, slope / jnp.where(slope <= 0, 1, noise))


def temperature_of(scores: Array, data: Data) -> Array:
    """`temperature`, from the (n, c) scores of the training rows. For use inside `in_float64`."""
    weights, totals = data.row_weights(), data.class_weights()
    scores = centred(jnp.where(weights[:, None] > 0, scores, 0).astype(float), totals > 0)
    means = jax.ops.segment_sum(weights[:, None] * scores, data.index, data.n_classes)
    means = means / jnp.where(totals > 0, totals, 1)[:, None]
    variance = weights @ ((scores - means[data.index]) ** 2).sum(axis=1) / totals.sum()
    return temperature(totals / totals.sum(), means, variance)


def centred(scores: Array, is_present: Array) -> Array:
    """Scores less their mean over the classes that are present, and 0 for the others."""
    scores = jnp.where(is_present, scores, 0)
    return jnp.where(is_present, scores - scores.sum(axis=-1, keepdims=True) / is_present.sum(), 0)
