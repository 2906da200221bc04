"""Immutable dataclasses that are pytrees."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, dataclass_transform

import jax
import numpy as np

T = TypeVar("T")


def static(**options: Any) -> Any:
    """A field that sets a shape or picks code, so that changing it recompiles."""
    return dataclasses.field(metadata={"static": True}, **options)


@dataclass_transform(frozen_default=True, eq_default=False, field_specifiers=(static, dataclasses.field))
def pytree(cls: type[T]) -> type[T]:
    """Make a class a frozen dataclass and a pytree, with a repr that names arrays by type and shape."""
    if cls.__repr__ is object.__repr__:
        cls.__repr__ = _short_repr  # type: ignore[method-assign]
    return jax.tree_util.register_dataclass(dataclasses.dataclass(frozen=True, eq=False, repr=False)(cls))


def is_concrete(tree: Any) -> bool:
    """Whether the values can be read now, because no transformation is tracing them."""
    return not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def rebuilder(tree: Any) -> Callable[[Sequence[Any]], Any]:
    """A function from new leaves to a tree like this one, which holds on to none of its leaves."""
    return functools.partial(jax.tree.unflatten, jax.tree.structure(tree))


def describe(value: Any) -> str:
    """A few numbers in full, and anything larger as `float32[1000, 3]`."""
    if type(value) is dict:
        return "{" + ", ".join(f"{key!r}: {describe(item)}" for key, item in value.items()) + "}"
    if type(value) in (list, tuple):
        return f"({', '.join(map(describe, value))})"
    if not isinstance(value, jax.Array | np.ndarray | np.generic):
        return repr(value)
    if is_concrete(value) and value.size <= 4:
        return np.array2string(np.asarray(value), precision=4, separator=", ")
    return f"{value.dtype}{list(value.shape)}"


def _short_repr(self: Any) -> str:
    """What the class lists as `_shown`, or else its public fields."""
    names = getattr(self, "_shown", None) or [field.name for field in dataclasses.fields(self) if field.name[0] != "_"]
    shown = (f"{name}={describe(value)}" for name in names if (value := getattr(self, name)) is not None)
    return f"{type(self).__name__}({', '.join(shown)})"
