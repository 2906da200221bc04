"""Between the labels that a user has and the numbers 0 to c - 1."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxpr_rec._core.checks import as_column, as_samples, whole_number
from jaxpr_rec._core.data import Data, make_data
from jaxpr_rec._core.pytree import is_concrete

_MOST_FRACTIONAL_LABELS = 20


@dataclasses.dataclass(frozen=True)
class Labels:
    """The classes in order. They are hashable, so that a model can hold strings and still pass through `jit`."""

    values: tuple[Any, ...]
    dtype: str

    @classmethod
    def of(cls, classes: np.ndarray) -> "Labels":
        return cls(tuple(classes.tolist()), classes.dtype.str)

    @classmethod
    def numbered(cls, count: int) -> "Labels":
        return cls(tuple(range(count)), np.dtype(np.int32).str)

    def __len__(self) -> int:
        return len(self.values)

    @property
    def classes(self) -> np.ndarray:
        return np.array(self.values, self.dtype)

    def decode(self, index: Any) -> Any:
        """The label at each index. At -1, a value that is no class."""
        if is_concrete(index):
            index = np.asarray(index)
            return (self.classes if index.min(initial=0) >= 0 else self._with_no_class()).take(index)
        return self._for_tracing()[index]

    def encode(self, y: Any, is_live: np.ndarray) -> Any:
        """The index of each label, and -1 for one that is not a class. Traced labels must be numbers."""
        if is_concrete(y):
            found, index = distinct(np.asarray(y), is_live)
            places = {value: place for place, value in enumerate(self.values)}
            return np.array([places.get(value, -1) for value in found.tolist()], np.int32)[index]
        matches = y[:, None] == self._for_tracing()[:-1]
        return jnp.where(matches.any(axis=1), matches.argmax(axis=1), -1).astype(jnp.int32)

    def arranged(self, given: Any, name: str) -> Any:
        """Numbers for each class, or each pair, in the order of the classes if a dict or pandas has labelled them."""
        if isinstance(given, Mapping):
            if missing := [label for label in self.values if label not in given]:
                raise ValueError(f"{name} must have an entry for each class, but has none for {missing[0]!r}.")
            return [given[label] for label in self.values]
        if hasattr(given, "iloc") and all(map(self._is_labelled_by, given.axes)):
            return given.to_numpy()[
                np.ix_(*([list(axis).index(label) for label in self.values] for axis in given.axes))
            ]
        return given

    def _is_labelled_by(self, axis: Any) -> bool:
        """It may also hold classes that had no weight, unless it is pandas's own numbering."""
        return set(self.values) <= set(axis) and (len(axis) == len(self) or not hasattr(axis, "step"))

    def _for_tracing(self) -> jax.Array:
        table = self._with_no_class()
        narrow = table.astype(jax.dtypes.canonicalize_dtype(table.dtype)) if table.dtype != object else None
        if narrow is None or (narrow != table)[:-1].any() or narrow[-1] in narrow[:-1]:
            raise ValueError(
                f"JAX cannot hold labels like {self.values[-1]!r}. Under jit, vmap or grad call predict_index, "
                "and look its result up in model.classes."
            )
        return jnp.asarray(narrow)

    def _with_no_class(self) -> np.ndarray:
        classes = self.classes
        if classes.dtype.kind == "f":
            return np.append(classes, np.array(np.nan, classes.dtype))
        if classes.dtype.kind in "biu" and max(map(abs, self.values)) < 2**63:
            return np.array([*self.values, min(0, *self.values) - 1], np.int64)
        return np.array([*self.values, None], object)


def labelled(x: Any, y: Any, weights: Any, n_classes: int | None) -> tuple[Data, Labels]:
    """A classifier's arguments, checked. A class whose rows are all known to have zero weight is left out."""
    x = as_samples(x)
    y, weights = as_labels(y, len(x)), as_column(weights, len(x), "weights")
    if n_classes is not None:
        labels = Labels.numbered(whole_number("n_classes", n_classes, 2))
        return make_data(x, weights, _numbers(y), len(labels)), labels
    if not is_concrete(y):
        raise ValueError("y is traced, so its classes cannot be read. Number them from 0 and give n_classes.")
    is_known = weights is not None and is_concrete(weights)
    classes, index = distinct(np.asarray(y), np.asarray(weights.read()) != 0 if is_known else None)
    if classes.dtype.kind == "f" and len(classes) > max(_MOST_FRACTIONAL_LABELS, len(x) // 2) and (classes % 1).any():
        raise ValueError(f"y must hold class labels, but has {len(classes)} different values, like a measurement.")
    return make_data(x, weights, index, max(len(classes), 1)), Labels.of(classes)


def as_labels(y: Any, n: int) -> Any:
    if not isinstance(y, jax.Array):
        y = jnp.asarray(y) if not is_concrete(y) else _as_host_labels(y)
    if y.shape not in ((n,), (n, 1)):
        raise ValueError(f"y must have one label for each of the {n} rows, but has shape {y.shape}.")
    return y.reshape(n)


def _as_host_labels(y: Any) -> np.ndarray:
    if np.ma.is_masked(y):
        return np.where(y.mask, np.array(None), y.data)
    array = np.asarray(y)
    # NumPy would turn a NaN or a number among strings into a string.
    is_mixed = array.dtype.kind == "U" and isinstance(y, list | tuple) and len(set(map(type, y))) > 1
    return np.array(y, object) if is_mixed else array


def _numbers(y: Any) -> Any:
    """Labels that claim to be 0 to c - 1, as int32. One that is no such number becomes -1."""
    if not (y.dtype == bool or jnp.issubdtype(y.dtype, jnp.number)):
        raise ValueError(f"With n_classes, y must be numbers from 0, but its dtype is {y.dtype}. Leave n_classes out.")
    if y.dtype == np.int32:
        return y
    with np.errstate(invalid="ignore"), jax.ensure_compile_time_eval():
        index = y.astype(np.int32)
        return (index + 1) * (index == y) - 1


def distinct(y: np.ndarray, is_live: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
    """The sorted labels of the live rows, and the place of each row's label among them."""
    if is_live is not None and not is_live.all():
        index, live = np.zeros(len(y), np.int32), y[is_live]
        _require_labels(y, is_live)
        classes, index[is_live] = distinct(live, None)
        return classes, index
    if y.dtype.kind in "iu" and y.size and (span := int(y.max()) - int(low := y.min())) < 2**16:
        offsets = np.subtract(y, low, dtype=np.intp, casting="unsafe")  # counting is ten times faster than sorting
        is_seen = np.bincount(offsets, minlength=span + 1) > 0
        return np.flatnonzero(is_seen).astype(y.dtype) + low, (np.cumsum(is_seen, dtype=np.int32) - 1)[offsets]
    _require_labels(y, True)
    try:
        classes = np.array(sorted(set(y.tolist())), object) if y.dtype == object else np.unique(y)
    except TypeError as error:
        raise ValueError(f"y mixes labels that cannot be ordered. Give them all one type: {error}") from None
    index = np.searchsorted(classes, y).astype(np.int32)
    is_numeric = y.dtype == object and np.array(classes.tolist()).dtype.kind in "biuf"
    return np.array(classes.tolist()) if is_numeric else classes, index


def _require_labels(y: np.ndarray, is_live: Any) -> None:
    if y.dtype == object:
        # pandas's NA compares as neither equal nor unequal to itself.
        same = (None if value is None else value == value for value in y)
        is_missing = np.array([answer is not True and answer is not np.True_ for answer in same], bool)
    else:
        is_missing = y != y
    if (is_missing := is_missing & is_live).any():
        raise ValueError(f"y has no label in row {is_missing.argmax()}. Drop that row, or give it zero weight.")
