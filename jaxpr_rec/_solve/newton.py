"""The parts of a Newton step on a convex criterion. For use inside `in_float64`."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.linalg import cho_solve
from jax.tree_util import Partial

from jaxpr_rec._core.report import Status
from jaxpr_rec._solve.driver import RUNNING, iterate, verdict

Map = Callable[[Array], Array]

_LONGEST = 4.0  # in Newton steps
_FLAT_ENOUGH = 0.2  # of the first slope
_MOST_TRIALS = 60


def inverse(curvature: Array) -> Map:
    """v ↦ H⁻¹v, for H as a diagonal or as a matrix, which may be singular and have any scale in each row.

    The map is a pytree, so `vmap` can return many.
    """
    diagonal = curvature if curvature.ndim == 1 else curvature.diagonal()
    scale = jnp.where(diagonal > 0, lax.rsqrt(jnp.where(diagonal > 0, diagonal, 1)), 0)
    if curvature.ndim == 1:
        return Partial(jnp.multiply, scale**2)
    factor = damped_factor(curvature * scale * scale[:, None])
    return Partial(lambda factor, scale, v: scale * cho_solve((factor, True), scale * v), factor, scale)


def damped_factor(matrix: Array) -> Array:
    """The Cholesky factor of a matrix whose diagonal is at most 1, raised by just more than its rounding."""
    return lax.linalg.cholesky(matrix + 1e-15 * (len(matrix) + 64) * jnp.eye(len(matrix)), symmetrize_input=False)


def conjugate_gradients(product: Map, right: Array, guess: Map, accuracy: Any, limit: int) -> tuple[Array, Array]:
    """Solve product(v) = right, given `guess` near its inverse. Also says whether the relative accuracy was reached."""

    def step(state: tuple[Array, ...], _: Array) -> tuple[tuple[Array, ...], Array]:
        solution, residual, direction, size = state
        image = product(direction)
        bend = (direction * image).sum()
        length = jnp.where(bend > 0, size / bend, 0)
        residual = residual - length * image
        turn = guess(residual)
        left = (residual * turn).sum()
        state = solution + length * direction, residual, turn + left / size * direction, left
        return state, verdict(left <= accuracy**2 * first, left)

    direction = guess(right)
    first = (right * direction).sum()
    state = jnp.zeros_like(right), right, direction, first
    run = iterate(step, state, limit, status=verdict(first <= 0, first))
    return run.state[0], run.status == Status.OK


def step_length(slopes: Callable[[Array], tuple[Array, Array]], first_slope: Array, is_short: Array) -> Array:
    """A length at which the criterion is still falling, but slowly. A step that `is_short` is taken whole.

    `slopes` maps a length to the first two derivatives there. Unlike values, they keep their digits near the optimum.
    """

    def step(state: tuple[Array, ...], _: Array) -> tuple[tuple[Array, ...], Array]:
        low, high, length = state
        slope, bend = slopes(length)
        low, high = jnp.where(slope <= 0, length, low), jnp.where(slope <= 0, high, length)
        aim = jnp.minimum(length - (slope - _FLAT_ENOUGH / 4 * first_slope) / bend, _LONGEST)
        aim = jnp.where((aim > low) & (aim < high), aim, jnp.maximum((low + jnp.minimum(high, _LONGEST)) / 2, low))
        is_done = (slope <= 0) & ((slope >= _FLAT_ENOUGH * first_slope) | (length == _LONGEST))
        return (low, high, aim), verdict(is_done)

    status = jnp.where(is_short | ~(first_slope < 0), Status.OK, RUNNING)
    return jnp.where(is_short, 1, iterate(step, (0.0, jnp.inf, 1.0), _MOST_TRIALS, status=status).state[0])
