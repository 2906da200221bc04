"""Quantiles of the distributions that confidence intervals need. For use inside `in_float64`."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.special import betainc

from jaxpr_rec._solve.driver import iterate, verdict

# Takahasi and Mori's rule for a decaying function on the half line.
_STEPS = np.linspace(-3, 4.5, 49)
_NODES = np.exp(_STEPS - np.exp(-_STEPS))
_WEIGHTS = _NODES * (1 + np.exp(-_STEPS)) * (_STEPS[1] - _STEPS[0])


def bisect(is_past: Callable[[Array], Array], low: Any, high: Any, steps: int = 56) -> Array:
    """Where a condition that holds at `high` and not at `low` turns, elementwise."""

    def halve(_: Array, ends: tuple[Array, Array]) -> tuple[Array, Array]:
        middle = (ends[0] + ends[1]) / 2
        past = is_past(middle)
        return jnp.where(past, ends[0], middle), jnp.where(past, middle, ends[1])

    return lax.stop_gradient(lax.fori_loop(0, steps, halve, (low, high))[1])


def beta_quantile(a: Any, b: Any, chance: Any) -> Array:
    return lax.logistic(_beta_odds(a, b, chance))


def _beta_odds(a: Any, b: Any, chance: Any) -> Array:
    """The quantile's log odds, so that one near 0 or 1 keeps its relative accuracy."""
    given = jnp.broadcast_arrays(*(jnp.asarray(value, float) for value in (a, b, chance)))
    a, b, chance = (lax.stop_gradient(value).ravel() for value in given)  # a short last axis would not be vectorised
    log_norm = jnp.tensordot(np.array([1.0, 1, -1]), lax.lgamma(jnp.stack([a, b, a + b])), 1)

    def log_density(z: Array) -> Array:
        return jnp.minimum(a * z, -b * z) - (a + b) * jnp.log1p(jnp.exp(-abs(z))) - log_norm

    def slopes(z: Array) -> tuple[Array, Array]:
        below, above = lax.logistic(z), lax.logistic(-z)
        return a * above - b * below, (a + b) * below * above

    return _quantile(log_density, slopes, chance, jnp.log(a / b)).reshape(given[0].shape)


def _quantile(
    log_density: Callable[[Array], Array], slopes: Callable[[Array], Any], chance: Array, mode: Array
) -> Array:
    """Of a log-concave density on the whole line, elementwise. `slopes` gives its log's slope and curvature.

    The log of such a density's tail is concave too, so Halley's method on it converges from anywhere.
    """
    side, tail = jnp.where(chance > 0.5, 1.0, -1.0), jnp.log(jnp.minimum(chance, 1 - chance))
    nodes, weights = (a.reshape(-1, *[1] * chance.ndim) for a in (_NODES, _WEIGHTS))

    def step(z: Array, _: Array) -> tuple[Array, Array]:
        height, (slope, bend) = log_density(z), slopes(z)
        length = 1 / (abs(slope) + jnp.sqrt(bend))
        reach = length * (weights * jnp.exp(log_density(z + side * length * nodes) - height)).sum(axis=0)
        excess = height + jnp.log(reach) - tail
        change = excess * reach / jnp.maximum(1 + excess * (1 + side * slope * reach) / 2, 0.5)
        return z + side * change, verdict(~(abs(excess) > 1e-3).any())

    # Start as a normal tail would have it, or else as the exponential one that a very wide density has on one side.
    width = lax.rsqrt(slopes(mode)[1])
    normal = jnp.minimum(width, 1) * jnp.sqrt(jnp.maximum(-2 * tail - jnp.log(-4 * np.pi * tail), 0))
    is_slow = (width > 2) & (log_density(mode - side * tail * width**2) > log_density(mode) + 2 * tail)
    return iterate(step, mode + side * jnp.where(is_slow, -tail * width**2, normal), 50, is_heavy=True).state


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
    half = freedom / 2
    log_norm = lax.lgamma(half)
    slopes = lambda z: (half - jnp.exp(z), jnp.exp(z))  # noqa: E731
    return 2 * jnp.exp(_quantile(lambda z: half * z - jnp.exp(z) - log_norm, slopes, chance, jnp.log(half)))


@_differenced
def student_width(confidence: Any, freedom: Any) -> Array:
    """The t for which P(|T| < t) is the confidence."""
    return jnp.sqrt(freedom) * jnp.exp(_beta_odds(0.5, freedom / 2, confidence) / 2)
