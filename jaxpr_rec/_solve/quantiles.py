"""Quantiles of the distributions that confidence intervals need. For use inside `in_float64`."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.special import betainc, gammainc, ndtri


def bisect(is_past: Callable[[Array], Array], low: Any, high: Any, steps: int = 56) -> Array:
    """Where a condition that holds at `high` and not at `low` turns, elementwise."""

    def halve(_: Array, ends: tuple[Array, Array]) -> tuple[Array, Array]:
        middle = (ends[0] + ends[1]) / 2
        past = is_past(middle)
        return jnp.where(past, ends[0], middle), jnp.where(past, middle, ends[1])

    return lax.stop_gradient(lax.fori_loop(0, steps, halve, (low, high))[1])


def beta_quantile(a: Any, b: Any, chance: Any) -> Array:
    a, b, chance = map(lax.stop_gradient, jnp.broadcast_arrays(*(jnp.asarray(v, float) for v in (a, b, chance))))
    # On the log odds, so that a quantile near 0 keeps its relative accuracy.
    ends = jnp.full(a.shape, 100.0)
    return lax.logistic(bisect(lambda odds: betainc(a, b, lax.logistic(odds)) >= chance, -ends, ends))


def student_tails(t: Array, freedom: Any) -> Array:
    """P(|T| > |t|)."""
    return betainc(freedom / 2, 0.5, freedom / (freedom + t**2))


def _differenced(quantile: Callable[[Array, Array], Array]) -> Callable[[Any, Any], Array]:
    """A quantile of a chance and a number of degrees of freedom, with central differences as its derivatives."""
    smooth = jax.custom_jvp(quantile)

    @smooth.defjvp
    def _(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
        chance, freedom = primals
        steps = 1e-3 * chance * (1 - chance), 1e-3 * freedom
        ways = jnp.array([[0, 1, -1, 0, 0], [0, 0, 0, 1, -1]]).reshape(2, 5, *[1] * chance.ndim)
        at = smooth(chance + ways[0] * steps[0], freedom + ways[1] * steps[1])
        return at[0], (at[1] - at[2]) / (2 * steps[0]) * tangents[0] + (at[3] - at[4]) / (2 * steps[1]) * tangents[1]

    return lambda *both: smooth(*jnp.broadcast_arrays(*(jnp.asarray(value, float) for value in both)))


@_differenced
def chi_square_quantile(chance: Array, freedom: Array) -> Array:
    """Beyond 1e5 degrees of freedom, where the exact series is long, it is Wilson and Hilferty's: good to 1e-8."""
    half, ends = jnp.minimum(freedom, 1e5) / 2, jnp.ones(chance.shape)
    exact = 2 * jnp.exp(bisect(lambda log: gammainc(half, jnp.exp(log)) >= chance, -200 * ends, 12 * ends))
    variance = 2 / (9 * freedom)
    return jnp.where(freedom <= 1e5, exact, freedom * (1 - variance + ndtri(chance) * jnp.sqrt(variance)) ** 3)


@_differenced
def student_width(confidence: Any, freedom: Any) -> Array:
    """The t for which P(|T| < t) is the confidence."""
    share = beta_quantile(0.5, freedom / 2, confidence)
    return jnp.sqrt(freedom * share / (1 - share))
