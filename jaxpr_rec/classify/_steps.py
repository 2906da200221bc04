"""The single update of each iterative method, as the textbook has it, for loops of your own.

They take plain arrays and work in the precision of those. Y holds augmented, sign-normalised samples as rows, or is
one such sample.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxpr_rec._core.checks import one_of
from jaxpr_rec._core.precise import done_reading
from jaxpr_rec._core.pytree import is_concrete


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """One program for `function(settings, *arrays, **choices)`, whose arrays become floats of one type."""

    def plain(settings: Any, arrays: list[Any], choices: tuple[tuple[str, Any], ...]) -> Any:
        floats = (jnp.asarray(a, jnp.result_type(jnp.float32, *arrays)) for a in arrays)
        return function(settings, *floats, **dict(choices))

    jitted = jax.jit(plain, static_argnums=2)

    def call(settings: tuple[Any, ...], *arrays: Any, **choices: Any) -> Any:
        given = [as_array(value) for value in settings], [as_array(value) for value in arrays]
        run = plain if any(map(callable, choices.values())) else jitted  # a user's function may change between steps
        return done_reading(given, run(*given, tuple(choices.items())))

    return call


def as_array(value: Any) -> Any:
    if isinstance(value, jax.Array | int | float):
        return value
    return np.asarray(value) if is_concrete(value) else jnp.asarray(value)


def perceptron_step(a: Any, Y: Any, rate: Any = 1.0, margin: Any = 0.0, *, increment: str = "fixed") -> Array:
    """a + η Σ y, over the samples with a·y ≤ margin.

    With increment="absolute", η is the least multiple of the rate that puts a single sample right.

    >>> print(pr.classify.perceptron_step([0, 1], [-1, -2]))
    [-1. -1.]
    """
    one_of("increment", increment, ("fixed", "absolute"))
    return _corrected((rate, margin), a, Y, increment=increment)


def relaxation_step(a: Any, Y: Any, rate: Any = 1.5, margin: Any = 1.0) -> Array:
    """a + η Σ (margin - a·y) y/|y|², over the samples with a·y ≤ margin."""
    return _corrected((rate, margin), a, Y, increment="relaxation")


def linear_machine_step(A: Any, y: Any, label: Any, rate: Any = 1.0, margin: Any = 0.0) -> Array:
    """Add η y to the true class's row of A and subtract it from its best rival's, unless it wins by over `margin`.

    Here y is one augmented sample with its sign unchanged, and `label` is the row of its class.
    """
    return _machine_step((label, rate, margin), A, y)


@compiled
def _machine_step(settings: Any, A: Array, y: Array) -> Array:
    label, rate, margin = settings
    lead, rows = contest((A * y).sum(axis=1), label)
    return A + gain("fixed", lead, None, rate, margin) * rows[:, None] * y


def mse_step(a: Any, Y: Any, b: Any, rate: Any) -> Array:
    """a + η Yᵀ(b - Ya), which for one sample is the rule of Widrow and Hoff.

    For k targets at once, a is (k, 1 + d) and b has k along its last axis.
    """
    return _mse_step((rate,), a, Y, b)


@compiled
def _mse_step(settings: Any, a: Array, Y: Array, b: Array) -> Array:
    (rate,) = settings
    if Y.ndim == 1:
        return a + (rate * (b - (a * Y).sum(axis=-1)))[..., None] * Y
    return a + rate * full_product((b - full_product(Y, a.T)).T, Y)


def ho_kashyap_step(Y: Any, b: Any, rate: Any = 0.5) -> tuple[Array, Array]:
    """The weights a = Y⁺b, and the next margins b + η (e + |e|) with e = Ya - b."""
    return _ho_kashyap_step((rate,), Y, b)


@compiled
def _ho_kashyap_step(settings: Any, Y: Array, b: Array) -> tuple[Array, Array]:
    (rate,) = settings
    lengths = jnp.linalg.norm(Y, axis=0).clip(jnp.finfo(Y.dtype).tiny)
    # The default cut-off grows with the number of rows, until it drops directions that matter.
    a = jnp.linalg.lstsq(Y / lengths, b, rcond=Y.shape[1] * jnp.finfo(Y.dtype).eps)[0] / lengths
    return a, raised_margins(b, full_product(Y, a) - b, rate, b)


def gain(increment: str, lead: Array, square: Any, rate: Any, margin: Any) -> Array:
    """The multiple of a sample to add, given its a·y and |y|²."""
    if increment == "absolute":
        rate = rate * (jnp.floor((margin - lead) / (rate * square)) + 1)
    elif increment == "relaxation":
        rate = rate * (margin - lead) / square
    return jnp.where(lead > margin, 0, rate)


def contest(scores: Array, label: Array) -> tuple[Array, Array]:
    """How far the true class leads its best rival, and 1 and -1 at their places. Classes run along the first axis."""
    places = jnp.arange(len(scores)).reshape(-1, *[1] * (scores.ndim - 1))
    is_true = places == label
    others = jnp.where(is_true, -jnp.inf, scores)
    lead = jnp.where(is_true, scores, 0).sum(axis=0) - others.max(axis=0)
    return lead, is_true.astype(scores.dtype) - (places == others.argmax(axis=0))


def raised_margins(b: Array, errors: Array, rate: Any, least: Any) -> Array:
    return jnp.maximum(b + 2 * rate * errors, least)


@compiled
def _corrected(settings: Any, a: Array, Y: Array, *, increment: str) -> Array:
    rate, margin = settings
    if a.ndim != 1 or Y.shape[-1:] != a.shape or Y.ndim > (1 if increment == "absolute" else 2):
        allowed = f"{a.shape}" if increment == "absolute" else f"{a.shape} or (n, {a.size})"
        raise ValueError(f"a must be a vector and Y must have shape {allowed}, not {a.shape} and {Y.shape}.")
    Y = jnp.atleast_2d(Y)
    return a + full_product(gain(increment, full_product(Y, a), (Y**2).sum(axis=1), rate, margin), Y)


def full_product(a: Array, b: Array) -> Array:
    return jnp.matmul(a, b, precision="highest")
