"""Cross-entropy and its derivatives. For use inside `in_float64`.

Scores are (k, n), with a row for each class. Two classes have one row: the log odds of the second.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxpr_rec._core.data import Data
from jaxpr_rec._core.opaque import is_differentiated, platform
from jaxpr_rec._solve.scatter import Frame
from jaxpr_rec.classify._linear import with_ones

_MOST_UNROLLED = 16


def n_outputs(n_classes: int) -> int:
    return n_classes if n_classes > 2 else 1


def cross_entropy(scores: Array, labels: Array, is_present: Array) -> Array:
    """-log P(true class), for each row."""
    if len(scores) == 1:
        return -jax.nn.log_sigmoid(jnp.where(labels == 1, scores[0], -scores[0]))
    gaps = _gaps(scores, is_present)
    return jnp.log(over_classes(jnp.exp(gaps))) - over_classes(jnp.where(_is_true(scores, labels), gaps, 0))


def squared_error(scores: Array, labels: Array, is_present: Array) -> Array:
    """½|P - indicators|², for each row."""
    return over_classes(chances_and_residuals(scores, labels, is_present)[1] ** 2) / 2


def chances_and_residuals(scores: Array, labels: Array, is_present: Array) -> tuple[Array, Array]:
    """P and P - indicators, which is the gradient in the scores. Of two classes, P is the wrong one's.

    Neither subtracts from 1, so the smallest residuals keep their digits.
    """
    if len(scores) == 1:
        wrong = lax.logistic(jnp.where(labels == 1, -scores, scores))
        return wrong, jnp.where(labels == 1, -wrong, wrong)
    odds, is_true = jnp.exp(_gaps(scores, is_present)), _is_true(scores, labels)
    chances = odds / over_classes(odds)
    return chances, jnp.where(is_true, -over_classes(jnp.where(is_true, 0, chances)), chances)


def bent(chances: Array, change: Array) -> Array:
    """(diag P - PPᵀ) change, for each row: the Hessian in the scores, times a change of them."""
    return chances * (change - over_classes(chances * change))


def over_classes(values: Array, combine: Callable[[Array, Array], Array] = jnp.add) -> Array:
    """On a CPU a few unrolled terms fuse with what makes them, and a reduction does not."""
    if platform() == "cpu" and len(values) <= _MOST_UNROLLED:
        return functools.reduce(combine, [values[k] for k in range(len(values))])
    return values.sum(axis=0) if combine is jnp.add else values.max(axis=0)


def _gaps(scores: Array, is_present: Array) -> Array:
    scores = jnp.where(is_present[:, None], scores, -jnp.inf)
    return scores - over_classes(lax.stop_gradient(scores), jnp.maximum)


def _is_true(scores: Array, labels: Array) -> Array:
    return labels == jnp.arange(len(scores), dtype=labels.dtype)[:, None]


def usable_labels(data: Data) -> Array:
    """A row whose class has no weight, and so a score of -inf, borrows a class that has some."""
    totals = data.class_weights()
    return jnp.where(totals[data.index] > 0, data.index, totals.argmax()).astype(jnp.int32)


class Regression(NamedTuple):
    """Σ w · cross-entropy + Σ penalty · a²/2, for weights a on (1, z) as (k, 1 + d). It is J over the total weight."""

    Y: Array  # (n, 1 + d), in the precision that the passes over it use
    labels: Array
    weights: Array  # they sum to 1
    is_present: Array  # (c,)
    penalty: Array  # (1 + d,)
    factor: Array | None = None  # L, if Y is whitened: (1, z) = Y Lᵀ

    @classmethod
    def of(cls, data: Data, frame: Frame, C: Array) -> Self:
        totals, z = data.class_weights(), frame.of_data(data)
        if is_differentiated():  # a weight of zero has a derivative too, if its row holds numbers
            z = frame.of(data.x)
            z = jnp.where((abs(z) < 1e100).all(axis=1, keepdims=True), z, 0)
        is_present = totals > 0
        # Two rows ±w/2 would have half the penalty that the binary model puts on w.
        strength = jnp.where((is_present.sum() == 2) & (len(totals) > 2), 2, 1) / totals.sum() / C
        penalty = jnp.pad(frame.scale.wide() ** 2, (1, 0)) * strength
        return cls(with_ones(z), usable_labels(data), data.row_weights() / totals.sum(), is_present, penalty)

    @property
    def shape(self) -> tuple[int, int]:
        """Of the weights."""
        return n_outputs(len(self.is_present)), len(self.penalty)

    def scores(self, a: Array) -> Array:
        return (a if self.factor is None else a @ self.factor).astype(self.Y.dtype) @ self.Y.T

    def pulled_back(self, slopes: Array, a: Array) -> Array:
        """The gradient at a, from each row's in its scores."""
        gradient = ((slopes * self.weights) @ self.Y).astype(a.dtype)
        return (gradient if self.factor is None else gradient @ self.factor.T) + self.penalty * a

    def value(self, a: Array) -> Array:
        losses = cross_entropy(self.scores(a), self.labels, self.is_present)
        return self.weights @ losses + self.weights.sum() * (self.penalty * a**2).sum() / 2

    def at(self, scores: Array) -> tuple[Array, Array]:
        return chances_and_residuals(scores, self.labels, self.is_present)
