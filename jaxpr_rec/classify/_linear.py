"""The linear machine, g_i(x) = w_i · x + w_i0, and its geometry."""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxpr_rec._core.checks import as_samples
from jaxpr_rec._core.data import Data
from jaxpr_rec._core.labels import Labels, labelled
from jaxpr_rec._core.precise import Precise, as_precise, float_type
from jaxpr_rec._core.pytree import pytree
from jaxpr_rec._core.report import Report, Status
from jaxpr_rec._core.settings import FINITE, Settings, make_settings
from jaxpr_rec._core.sizes import may_pad
from jaxpr_rec._core.wide import block_rows, by_rows, wide
from jaxpr_rec._solve.scatter import Frame
from jaxpr_rec.classify._decision import as_pair
from jaxpr_rec.classify._model import Classifier

_NEAR = 16  # standard deviations from the mean to 0

_Boundary = tuple[Frame, Precise, Any]  # with the places of two classes


@pytree
class History:
    """The path of an iterative fit, from its start. After an early stop the last entry repeats."""

    criterion: Array  # (steps + 1,)
    errors: Any = None  # the weight of the training rows that are wrong, for the methods that count it
    _augmented: Precise | None = None

    @property
    def augmented(self) -> Any:
        """The weights after each step, each like `Linear.augmented`."""
        return None if self._augmented is None else self._augmented.read()


@pytree
class Linear(Classifier):
    """A linear discriminant for each class. With two classes the first is zero, so the second is g(x)."""

    _frame: Frame
    _weights: Precise  # (c, 1 + d), on (1, z). The first is -inf for a class that had no weight.
    history: History | None = dataclasses.field(default=None, kw_only=True)

    @property
    def n_features(self) -> int:
        return self._weights.shape[-1] - 1

    @property
    def coef(self) -> Any:
        """w_i as rows, (c, d), in the units of x."""
        return _in_units(self._frame, self._weights).read()[..., 1:]

    @property
    def intercept(self) -> Any:
        """w_i0, (c,)."""
        return _in_units(self._frame, self._weights).read()[..., 0]

    @property
    def augmented(self) -> Any:
        """(w_i0, w_i) as rows. With two classes, the one vector a with a · (1, x) > 0 for the first class."""
        return as_augmented(_in_units(self._frame, self._weights).read())

    def distance(self, x: Any, pair: tuple[int, int] | None = None) -> Array:
        """The signed distance g(x)/|w| from the boundary, positive on the side of the second class.

        With more than two classes, `pair` gives the places of two in `classes`, and g = g_second - g_first.
        """
        rows, shape = self._rows(x)
        return _distance(self._boundary(pair), rows).reshape(shape)

    def project(self, x: Any, pair: tuple[int, int] | None = None) -> Any:
        """The nearest point on the boundary, x - g(x) w/|w|². See `distance`."""
        rows, _ = self._rows(x)
        return _project(self._boundary(pair), rows).read().reshape(np.shape(x))

    def _scores(self, x: Precise) -> Any:
        return heights(self._frame, self._weights, x)

    def _boundary(self, pair: tuple[int, int] | None) -> _Boundary:
        return self._frame, self._weights, np.array(as_pair(pair, len(self._weights)), np.int32)


def linear(coef: Any, intercept: Any = None, classes: Any = None) -> Linear:
    """The linear classifier with your own weights.

    Args:
        coef: w as (d,) for two classes, where g(x) > 0 means the second. Or w_i as the rows of (c, d).
        intercept: w_0, or (c,). Zero by default.
        classes: The labels in that order, and 0 to c - 1 by default.

    >>> model = pr.classify.linear([3.0, 4.0], -5.0, classes=["in", "out"])
    >>> print(model.predict([3.0, 4.0]), model.distance([3.0, 4.0]), model.project([3.0, 4.0]).round(6))
    out 4.0 [0.6 0.8]
    """
    coef = as_precise(coef, "coef")
    if coef.ndim not in (1, 2) or 0 in coef.shape or coef.shape[:-1] == (1,):
        raise ValueError(f"coef must have shape (d,), or (c, d) with c ≥ 2, but has shape {coef.shape}.")
    settings = make_settings(coef=(coef, FINITE, coef.shape), intercept=(intercept, FINITE, coef.shape[:-1]))
    c = len(coef) if coef.ndim == 2 else 2
    if classes is not None and (np.shape(classes) != (c,) or len(set(classes)) != c):
        raise ValueError(f"classes must be {c} different labels, not {classes!r}.")
    return _given(settings)._with_labels(Labels.numbered(c) if classes is None else Labels.of(np.asarray(classes)))


def augment(x: Any) -> Any:
    """The augmented samples y = (1, x) as rows, so that g(x) = a · y."""
    return _augment(None, as_samples(x)).read()


def normalize_signs(x: Any, y: Any, *, n_classes: int | None = None) -> Any:
    """The augmented samples with those of the second class negated, so that a solution has a · y > 0 for all.

    >>> print(pr.classify.normalize_signs([2.0, 5.0], ["a", "b"]))
    [[ 1.  2.]
     [-1. -5.]]
    """
    data, labels = labelled(x, y, None, n_classes)
    require_two_classes(labels, "Sign normalisation")
    return _normalize_signs(data).read()


def require_two_classes(labels: Labels, what: str) -> None:
    if len(labels) != 2:
        raise ValueError(f"{what} needs two classes, but y has {len(labels)}. See fit_one_vs_rest and fit_one_vs_one.")


def initial_setting(initial: Any, data: Data) -> tuple[Any, ...]:
    size = data.x.shape[1] + 1
    return initial, FINITE, (size,) if data.n_classes == 2 else (data.n_classes, size)


def machine(weights: Array, is_present: Array) -> Precise:
    """`Linear._weights` from a row for each class, or from the one vector a of two classes."""
    weights = as_rows(weights)
    weights = weights - weights[0] if len(weights) == 2 else weights
    return Precise(jnp.where(is_present[:, None], weights, jnp.zeros(weights.shape[1]).at[0].set(-np.inf)))


def as_rows(a: Array) -> Array:
    return jnp.stack([jnp.zeros_like(a), -a]) if a.ndim == 1 else a


def as_augmented(rows: Any) -> Any:
    return rows[..., 0, :] - rows[..., 1, :] if rows.shape[-2] == 2 else rows


def with_ones(z: Array) -> Array:
    return jnp.pad(z, ((0, 0), (1, 0)), constant_values=1)


def signs(index: Array) -> Array:
    """1 for the first class and -1 for the second."""
    return 1.0 - 2 * index


def plain_frame(d: int) -> Frame:
    return Frame(Precise(jnp.zeros(d)), Precise(jnp.ones(d)))


def in_units(frame: Frame, weights: Array) -> Array:
    """Weights on (1, z), along the last axis, as weights on (1, x). The frame may have leading axes."""
    origin, scale = frame.origin.wide(), frame.scale.wide()
    origin, scale = (jnp.expand_dims(a, tuple(range(a.ndim - 1, weights.ndim - 1))) for a in (origin, scale))
    coef = weights[..., 1:] * scale
    return jnp.concatenate([weights[..., :1] - (coef * origin).sum(axis=-1, keepdims=True), coef], axis=-1)


def in_frame(frame: Frame, weights: Array) -> Array:
    """The inverse of `in_units`. The weight of a constant column goes into the first."""
    coef, scale = weights[..., 1:], frame.scale.wide()
    first = weights[..., :1] + (coef * frame.origin.wide()).sum(axis=-1, keepdims=True)
    return jnp.concatenate([first, jnp.where(scale == 0, 0, coef / jnp.where(scale == 0, 1, scale))], axis=-1)


@wide
def _in_units(frame: Frame, weights: Precise) -> Precise:
    return Precise(in_units(frame, weights.wide()))


def heights(frame: Frame, weights: Precise, x: Precise) -> Any:
    """(1, z) times each row of the weights, in NumPy or JAX. Call it from plain Python."""
    if x.rest is None and may_pad((frame, weights), x):
        origin, scale, rows = (np.asarray(part.read()) for part in (frame.origin, frame.scale, weights))
        # Unless centring is needed to keep digits, a product where the rows lie costs less than handing them to JAX.
        if abs(origin * scale).max() < _NEAR:
            coef = rows[:, 1:] * scale
            return _on_host(np.asarray(x.read()), coef, rows[:, 0] - coef @ origin)
    return _heights((frame, weights), x)


def _on_host(x: np.ndarray, coef: np.ndarray, intercept: np.ndarray) -> np.ndarray:
    found, size = np.empty((len(coef), len(x)), float_type()), block_rows(x.shape[1])
    first = int(not coef[0].any())  # as with two classes
    found[:first] = intercept[0]
    with np.errstate(over="ignore", invalid="ignore"):
        for start in range(0, len(x), size):
            found[first:, start : start + size] = coef[first:] @ x[start : start + size].T + intercept[first:, None]
    return found.T


@by_rows
def _heights(model: tuple[Frame, Precise], x: Precise) -> Array:
    frame, weights = model[0], model[1].wide()
    return frame.of(x) @ weights[:, 1:].T + weights[:, 0]


def _height(boundary: _Boundary, x: Precise) -> tuple[Array, Array]:
    """The signed distance of each row, and the unit normal."""
    frame, (first, second) = boundary[0], boundary[1].wide()[boundary[2]]
    a = second - first
    length = jnp.linalg.norm(a[1:] * frame.scale.wide())
    return (frame.of(x) @ a[1:] + a[0]) / length, a[1:] * frame.scale.wide() / length


@by_rows
def _distance(boundary: _Boundary, x: Precise) -> Array:
    return _height(boundary, x)[0]


@by_rows
def _project(boundary: _Boundary, x: Precise) -> Precise:
    return Precise(x.wide() - jnp.outer(*_height(boundary, x)))


@by_rows
def _augment(_: None, x: Precise) -> Precise:
    return Precise(with_ones(x.wide()))


@wide
def _normalize_signs(data: Data) -> Precise:
    return Precise(signs(data.index)[:, None] * with_ones(data.x.wide()))


@wide
def _given(settings: Settings) -> Linear:
    coef = settings["coef"]
    weights = jnp.concatenate([settings.get("intercept", jnp.zeros(coef.shape[:-1]))[..., None], coef], axis=-1)
    weights = as_rows(-weights if coef.ndim == 1 else weights)
    return Linear(Report(Status.OK), plain_frame(coef.shape[-1]), machine(weights, jnp.ones(len(weights), bool)))
