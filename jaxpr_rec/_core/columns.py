"""The names of a data frame's columns, kept so that a model can refuse a frame that has them in another order.

They sit beside a model's fields and are no part of its pytree: a frame cannot enter `jit`, so nothing there needs them.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")


def columns_of(source: Any) -> tuple[str, ...] | None:
    """Of a frame, or of the frame that a model was fitted to."""
    names = getattr(source, "columns", None) if hasattr(source, "shape") else getattr(source, "_column_names", None)
    return None if names is None or not all(isinstance(name, str) for name in names) else tuple(names)


def require_same_columns(known: Any, given: Any, name: str) -> None:
    """Other names are let through, since columns go by position. The same names in a new order are a slip."""
    if (expected := columns_of(known)) is None:
        return
    is_row = hasattr(given, "iloc") and given.shape == (len(expected),)
    found = tuple(given.index) if is_row else columns_of(given) or ()
    if found != expected and len(found) == len(expected) and set(found) == set(expected):
        raise ValueError(
            f"{name} has the columns {list(found)}. Put them in the order of the samples: {list(expected)}."
        )


def with_columns(model: T, names: Any) -> T:
    """A model that was just made, which now remembers these names."""
    if names is not None:
        object.__setattr__(model, "_column_names", tuple(names))
    return model


def remembers_columns(fit: Callable[P, T]) -> Callable[P, T]:
    """For a function that makes a model from its argument `x`, or else from its first."""
    parameters = list(inspect.signature(fit).parameters)
    place = parameters.index("x") if "x" in parameters else 0

    @functools.wraps(fit)
    def call(*arguments: P.args, **keywords: P.kwargs) -> T:
        model = fit(*arguments, **keywords)
        return with_columns(
            model, columns_of(arguments[place] if place < len(arguments) else keywords[parameters[place]])
        )

    return call


def keeps_columns(update: Callable[P, T]) -> Callable[P, T]:
    """For a method that makes a new model from its own and more rows."""
    name = list(inspect.signature(update).parameters)[1]

    @functools.wraps(update)
    def call(*arguments: P.args, **keywords: P.kwargs) -> T:
        old, rows = arguments[0], arguments[1] if len(arguments) > 1 else keywords.get(name)
        require_same_columns(old, rows, name)
        new = update(*arguments, **keywords)
        return new if new is old else with_columns(new, columns_of(old) or columns_of(rows))

    return call
