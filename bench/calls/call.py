"""One row of the table: a function of ours, its peer, and how their results are compared."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

KEY = jax.random.key(0)


def within(tolerance):
    """The largest difference, as a share of the largest value and then of the tolerance."""

    def error(ours, theirs, _):
        ours, theirs = np.asarray(ours, float), np.asarray(theirs, float)
        return abs(ours[: len(theirs)] - theirs if theirs.ndim else ours - theirs).max() / abs(theirs).max() / tolerance

    return error


def as_accurate(allowed):
    """How many more of the labels we get wrong."""
    return lambda ours, theirs, y: max(0, np.mean(theirs == y[: len(theirs)]) - np.mean(ours == y)) / allowed


def alike_draws(ours, theirs, _):
    """The gap between their variances, in units of five standard errors of normal draws."""
    return abs(np.var(ours, axis=0) / np.var(theirs, axis=0) - 1).max() / (10 / np.sqrt(len(theirs)))


@dataclasses.dataclass
class Call:
    """Each function takes the rows x and labels y, after the model if there is one. Fitting that is not timed."""

    ours: Callable[..., Any]
    peer: str
    theirs: Callable[..., Any]
    error: Callable[..., float] = dataclasses.field(default_factory=lambda: within(1e-4))
    models: tuple[Callable[..., Any], Callable[..., Any]] | None = None  # ours and theirs
    adapter: Callable[..., Any] | None = None
    d: int | None = None  # of the features that it takes, if not all. With 1, x is a vector.
    queries: int | None = None  # the most that the peer scores. Its time is extrapolated to the rest.
    can_jit: bool = True
