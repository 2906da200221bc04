"""The rows that a fit learns from: samples, weights and classes, checked."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxpr_rec._core.checks import Check, as_column, as_samples, finite, require, status_of
from jaxpr_rec._core.opaque import in_float64
from jaxpr_rec._core.precise import Precise
from jaxpr_rec._core.pytree import is_concrete, pytree, static
from jaxpr_rec._core.report import Screened, Status

_MANY = 2**16


@pytree
class Data(Screened):
    """Rows as the user gave them. The methods that return arrays are for use inside `in_float64`."""

    x: Precise  # (n, d)
    weights: Precise | None  # (n,)
    index: Any  # (n,): the class of each row, from 0 to c - 1, or None without classes
    status: Any  # from the checks on all of these
    n_classes: int = static(default=1)

    def row_weights(self) -> Array:
        return jnp.ones(len(self.x)) if self.weights is None else self.weights.wide()

    def heaviest(self) -> Any:
        """The number of a row that is surely present. XLA would take seconds to fold the argmax of a million ones."""
        return 0 if self.weights is None else self.weights.wide().argmax()

    def classes(self) -> Array:
        return jnp.zeros(len(self.x), jnp.int32) if self.index is None else self.index

    def class_weights(self) -> Array:
        """The total weight of each class."""
        return jnp.zeros(self.n_classes).at[self.classes()].add(self.row_weights())

    def offsets(self, origin: Array) -> Array:
        """x - origin with none of its digits lost, and 0 in the rows that are absent."""
        nearest, *rest = self.x.parts()
        offsets = sum(rest, nearest - origin)
        return offsets if self.weights is None else jnp.where(self.weights.wide()[:, None] > 0, offsets, 0)

    def rows(self, pick: Any) -> "Data":
        """The rows that `pick` selects from each array."""
        x, weights, index = jax.tree.map(pick, (self.x, self.weights, self.index))
        return dataclasses.replace(self, x=x, weights=weights, index=index)


def make_data(x: Any, weights: Any = None, index: Any = None, n_classes: int = 1, name: str = "x") -> Data:
    """Check the shapes of a user's arguments, and the values of those that are concrete."""
    x = as_samples(x, name)
    data = Data(x, as_column(weights, len(x), "weights"), index, np.int32(Status.OK), n_classes)
    require(_checks(data, name))
    status = data.status if is_concrete(data) else _status(data)
    # Absent rows and spoiled lanes may hold any label, and must still be safe to index with.
    return dataclasses.replace(data, index=None if index is None else index.clip(0, n_classes - 1), status=status)


def present_rows(data: Data) -> Precise:
    """The samples, with one that is present in place of each that is absent, and may hold NaN."""
    if data.weights is None:
        return data.x
    xp: Any = np if is_concrete(data) else jnp
    is_present = xp.asarray(data.weights.read()) > 0
    places = xp.where(is_present, xp.arange(len(is_present)), is_present.argmax())
    return jax.tree.map(lambda rows: xp.asarray(rows)[places], data.x)


def _checks(data: Data, name: str = "x") -> list[Check]:
    def is_a_class(index: Any, weights: Any) -> Any:
        return ((index >= 0) & (index < data.n_classes)) | is_absent(weights, None)

    def has_two_classes(index: Any, weights: Any) -> Any:
        live = True if weights is None else weights > 0
        return index.max(where=live, initial=-1) > index.min(where=live, initial=data.n_classes)

    labelled = (None if data.index is None else Precise(data.index), data.weights)
    unknown = f"y must be a class from 0 to {data.n_classes - 1}, as n_classes says, but row {{row}} is not."
    return [
        *weight_checks(data.weights, None),
        rows_check(Status.BAD_SAMPLES, name, data.x, data.weights),
        Check(Status.BAD_LABELS, unknown, is_a_class, labelled),
        Check(Status.BAD_LABELS, "y must hold at least two classes with positive weight.", has_two_classes, labelled),
    ]


@jax.jit
def _status(data: Data) -> Array:
    return in_float64(lambda data: status_of(_checks(data)), data, out=jax.ShapeDtypeStruct((), jnp.int32), lanes=2**16)


def weight_checks(weights: Precise | None, log_weights: Precise | None, prefix: str = "") -> list[Check]:
    return [
        Check(
            Status.BAD_WEIGHTS,
            prefix + "weights must be finite and not negative, but row {row} is not. Use 0 to leave a row out.",
            lambda w: (w >= 0) & (w < math.inf),
            (weights,),
        ),
        Check(
            Status.BAD_WEIGHTS,
            "log_weights must not be NaN or +inf, but row {row} is. Use -inf to leave a row out.",
            lambda log_w: log_w < math.inf,
            (log_weights,),
        ),
        *count_checks(weights, log_weights, 1, prefix),
    ]


def count_checks(
    weights: Precise | None, log_weights: Precise | None, least_rows: int, prefix: str = ""
) -> list[Check]:
    too_few = f"must leave at least {least_rows} row(s) with positive weight."
    return [
        Check(Status.BAD_WEIGHTS, f"{prefix}weights {too_few}", lambda w: (w > 0).sum() >= least_rows, (weights,)),
        Check(
            Status.BAD_WEIGHTS,
            f"log_weights {too_few}",
            lambda log_w: (log_w > -math.inf).sum() >= least_rows,
            (log_weights,),
        ),
    ]


def rows_check(
    status: Status, name: str, rows: Precise, weights: Precise | None = None, log_weights: Precise | None = None
) -> Check:
    """Rows must be finite unless their weight is zero."""

    def holds(rows: Any, weights: Any, log_weights: Any) -> Any:
        if isinstance(rows, np.ndarray) and rows.size > _MANY and np.isfinite(np.einsum("nd->", rows)):
            return np.True_  # a sum takes half the time of a test of each, and no memory
        absent = is_absent(weights, log_weights)
        return finite(rows) if absent is False else finite(rows) | absent[:, None]

    remedy = "Drop that row." if status == Status.BAD_QUERIES else "Drop that row, or give it zero weight."
    return Check(status, f"{name} holds NaN or infinity in row {{row}}. {remedy}", holds, (rows, weights, log_weights))


def is_absent(weights: Any, log_weights: Any) -> Any:
    """Which rows have zero weight."""
    if weights is not None:
        return weights == 0
    return False if log_weights is None else log_weights == -math.inf
