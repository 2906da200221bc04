"""A `Dual` with the linear kernel, by the method of multipliers. For use inside `in_float64`.

Each round minimises |w|²/2 plus a hinge loss whose corner is rounded, by Newton's method in the d + 1 weights. The
slopes of that loss are the next multipliers. The work is linear in n, and hardly depends on the features' units.

Rockafellar (1976), Augmented Lagrangians and applications of the proximal point algorithm in convex programming.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.linalg import cho_factor, cho_solve

from jaxpr_rec._solve.driver import iterate, verdict
from jaxpr_rec._solve.dual import Dual, Solution

_GROWTH = 5.0  # of the stiffness, from round to round
_INEXACT = 0.1  # a round ends early when its steps are this share of the gap
_ROWS_AT_ONCE = 1024


class _State(NamedTuple):
    a: Array  # (1 + d,): the bias, then w
    shortfalls: Array  # y - a · (1, x)
    anchor: Array  # β after the last round
    stiffness: Array  # how fast β follows the shortfall
    beta: Array


def solve_by_newton(dual: Dual, x: Array, weights: Array, tolerance: Array, limit: int) -> Solution:
    """x is centred, with zeros in the rows that are absent, which have zero weight too."""
    (n, d), lower, upper = x.shape, dual.lower, dual.upper
    penalised = jnp.ones(1 + d).at[0].set(0)
    variances = weights @ x**2 / weights.sum().clip(1e-300)
    spreads = jnp.where(variances > 0, variances, 1)

    def sums(beta: Array) -> Array:
        return jnp.concatenate([beta.sum()[None], beta @ x])

    def step(state: _State, _: Array) -> tuple[_State, Array]:
        a, shortfalls, anchor, stiffness, _ = state
        rates = stiffness * weights
        unclipped = anchor + rates * shortfalls
        beta = unclipped.clip(lower, upper)
        is_curved = dual.is_free(unclipped)
        downhill = sums(beta) - penalised * a
        hessian = _outer_products(x, jnp.where(is_curved, rates, 0))
        # With no row on the corner the bias has no curvature, and with too few rounding hides the penalty's.
        hessian += jnp.diag(penalised.at[0].set(~is_curved.any() * rates.max()) + 1e-13 * hessian.diagonal())
        direction = cho_solve(cho_factor(hessian), downhill)
        moves = direction[0] + x @ direction[1:]

        def slopes(length: Array) -> tuple[Array, Array]:
            there = unclipped - length * rates * moves
            first = length * direction[1:] @ direction[1:] - (moves * (there.clip(lower, upper) - beta)).sum()
            return first, direction[1:] @ direction[1:] + jnp.where(dual.is_free(there), rates * moves**2, 0).sum()

        length = _line_search(slopes, downhill @ direction)
        a, shortfalls = a + length * direction, shortfalls - length * moves
        moved = (unclipped - length * rates * moves).clip(lower, upper)
        # A full step on which no row changed sides has minimised a quadratic.
        is_solved = (abs(length - 1) < 1e-6) & (
            (dual.is_free(moved) == is_curved) & (is_curved | (moved == beta))
        ).all()
        is_solved |= abs(moves).max() <= 1e-6 * tolerance
        gap = dual.gap(moved, shortfalls)
        is_next = is_solved | ((abs(moves).max() <= _INEXACT * gap) & (gap > tolerance))
        anchor, stiffness = jnp.where(is_next, moved, anchor), jnp.where(is_next, _GROWTH, 1) * stiffness
        square = jnp.where(is_solved, (a[1:] ** 2 / spreads).sum(), np.inf)  # as if each feature had variance 1
        status = dual.judged(moved, shortfalls, is_solved & (gap <= tolerance), square, jnp.ones(()))
        return _State(a, shortfalls, anchor, stiffness, moved), status

    # The corner starts as wide as the margin, or wider if the penalty would then count for nothing.
    cost = jnp.where(weights > 0, dual.costs / weights, 0).max()
    stiffness = jnp.minimum(cost, 1e4 / (weights.max() * variances.sum()).clip(1e-290))
    first = _State(jnp.zeros(1 + d), dual.y, jnp.zeros(n), stiffness, jnp.zeros(n))
    has_both = (dual.y > 0).any() & (dual.y < 0).any()
    run = iterate(step, first, limit, status=verdict(~has_both, x.sum()), is_heavy=True)
    a, shortfalls, *_, beta = run.state
    return Solution(beta, shortfalls + a[0], run.steps, run.status, a[1:])


def _outer_products(x: Array, factors: Array) -> Array:
    """Σ factor (1, x)(1, x)ᵀ, at the cost of the rows whose factor is not zero."""

    def of(x: Array, factors: Array) -> Array:
        rows = jnp.pad(x, ((0, 0), (1, 0)), constant_values=1)
        return (rows.T * factors) @ rows

    n, d = x.shape
    if n <= _ROWS_AT_ONCE:
        return of(x, factors)
    counts = jnp.cumsum(factors != 0, dtype=jnp.int32)

    def add(block: Array, total: Array) -> Array:
        rows = jnp.searchsorted(counts, 1 + block * _ROWS_AT_ONCE + jnp.arange(_ROWS_AT_ONCE, dtype=jnp.int32))
        return total + of(x[rows.clip(max=n - 1)], factors.at[rows].get(mode="fill", fill_value=0))

    return lax.fori_loop(0, -(-counts[-1] // _ROWS_AT_ONCE), add, jnp.zeros((1 + d, 1 + d)))


def _line_search(slopes: Callable[[Array], tuple[Array, Array]], descent: Array) -> Array:
    """Where a convex function stops falling. `slopes` gives how much its slope has risen, and its curvature."""

    def step(state: tuple[Array, Array, Array], _: Array) -> tuple[tuple[Array, Array, Array], Array]:
        length, low, high = state
        rise, curvature = slopes(length)
        low, high = jnp.where(rise < descent, length, low), jnp.where(rise < descent, high, length)
        newton = length + (descent - rise) / curvature
        halving = jnp.where(high == np.inf, 8 * low, jnp.where(low == 0, high / 8, jnp.sqrt(low * high)))
        is_done = ~(abs(descent - rise) > 0.01 * descent) | (descent <= 0)
        length = jnp.where(is_done, length, jnp.where((newton > low) & (newton < high), newton, halving))
        return (length, low, high), verdict(is_done)

    return iterate(step, (1.0, 0.0, np.inf), 60, is_heavy=True).state[0]
