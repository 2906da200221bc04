"""The numbers that steer a fit. They are traced, so that sweeping one never recompiles."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from jaxpr_rec._core.checks import Check, finite, positive, require, status_of
from jaxpr_rec._core.precise import Precise, as_precise
from jaxpr_rec._core.pytree import pytree, static
from jaxpr_rec._core.report import Screened, Status


class Range(NamedTuple):
    """The values that a setting may take. Define one at module level: it is part of `jit`'s cache key."""

    words: str
    holds: Callable[[Any], Any]  # of NumPy or JAX arrays, as in a `Check`


FINITE = Range("finite", finite)
POSITIVE = Range("positive and finite", positive)
POSITIVE_OR_INFINITE = Range("positive", lambda value: value > 0)
NOT_NEGATIVE = Range("finite and not negative", lambda value: (value >= 0) & (value < math.inf))
FRACTION = Range("from 0 to 1", lambda value: (value >= 0) & (value <= 1))
OPEN_FRACTION = Range("between 0 and 1", lambda value: (value > 0) & (value < 1))


@pytree
class Settings(Screened):
    """Named numbers. Inside `in_float64`, `settings[name]` is a float64 array, or None if it was not given."""

    values: dict[str, Precise]
    ranges: tuple[tuple[str, Range], ...] = static()

    def __getitem__(self, name: str) -> Any:
        return self.get(name, None)

    def get(self, name: str, default: Any) -> Any:
        return self.values[name].wide() if name in self.values else default

    @property
    def status(self) -> Array:
        return status_of(self.checks())

    def checks(self) -> list[Check]:
        def complaint(name: str, allowed: Range) -> str:
            where = ", but entry {row} is not" if self.values[name].ndim else ""
            return f"{name} must be {allowed.words}{where}."

        return [
            Check(Status.BAD_SETTING, complaint(name, allowed), allowed.holds, (self.values[name],))
            for name, allowed in self.ranges
        ]


def make_settings(**given: tuple[Any, ...]) -> Settings:
    """Each keyword is (value, range) for a scalar, or (value, range, shape, ...) with the shapes that it may have.

    A value of None is left out.
    """
    values, ranges = {}, []
    for name, (value, allowed, *shapes) in given.items():
        if value is None:
            continue
        # A Python number gets the same type whether or not it is whole, so that both share one compiled program.
        values[name] = as_precise(np.float64(value) if isinstance(value, int) else value, name)
        if values[name].shape not in (shapes or [()]):
            wanted = f"have shape {' or '.join(map(str, shapes))}" if shapes else "be a scalar"
            raise ValueError(f"{name} must {wanted}, but has shape {values[name].shape}.")
        ranges.append((name, allowed))
    settings = Settings(values, tuple(ranges))
    require(settings.checks())
    return settings
