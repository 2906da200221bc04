"""Sequential minimal optimisation of a `Dual`, on working sets that fit in the cache. For use inside `in_float64`.

Fan, Chen and Lin (2005), Working set selection using second order information for training support vector machines.
"""

from typing import Any, NamedTuple, Protocol

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxpr_rec._core.kernel import as_one_kernel
from jaxpr_rec._core.opaque import platform
from jaxpr_rec._core.report import Status
from jaxpr_rec._solve.driver import RUNNING, iterate, verdict
from jaxpr_rec._solve.dual import Dual, Solution

_WHOLE = 1024  # rows up to which all of them are one working set
_WORKING_SET = 512  # and twice that from 16 times as many rows, where a pass over them costs more than its steps
_PLACES = 4096
_STEPS_BETWEEN_TESTS = 16
_SHARE = 0.05  # of the whole gap, at which a working set is solved well enough
_STEPS_FOR_EACH_ROW = 2  # of a working set, at most
_PHASE = 16  # the factor by which the gap falls before the rows that were set aside come back


class Gram(Protocol):
    """The kernel matrix, as `_pairs.kernels.Gram` gives it."""

    def block(self, rows: Any) -> Array: ...
    def times(self, beta: Array, rows: Any = ..., *, allowed: Any = None, is_rough: bool = False) -> Array: ...
    def among(self, is_chosen: Array) -> tuple["Gram", Array]: ...


class _State(NamedTuple):
    beta: Array
    residuals: Array
    steps: Array
    largest: Array  # of the kernel's values so far


def solve_by_pairs(dual: Dual, gram: Gram, tolerance: Array, limit: int) -> Solution:
    """Move two multipliers at a time, about `limit` times at most, until the gap is within the tolerance."""
    n = len(dual.y)

    def judged(state: _State) -> Array:
        beta, residuals, steps, largest = state
        is_done, square = dual.gap(beta, residuals) <= tolerance, beta @ (dual.y - residuals)
        status = dual.judged(beta, residuals, is_done, square, largest)
        return jnp.where((status == RUNNING) & (steps >= limit), Status.NOT_CONVERGED, status)

    def on_all_rows(state: _State, _: Array) -> tuple[_State, Array]:
        state = _pair_steps(dual, matrix, state, tolerance, min(limit, 8 * n))
        state = state._replace(residuals=dual.y - matrix @ state.beta)
        return state, judged(state)

    def on_fewer_and_fewer(state: _State, _: Array) -> tuple[_State, Array]:
        goal = jnp.maximum(0.8 * tolerance, dual.gap(state.beta, state.residuals) / _PHASE)
        state = _shrinking(dual, state, gram, goal, limit)
        # From the start, for the rows that were set aside, and so that the roundings of the steps do not add up.
        state = state._replace(residuals=dual.y - gram.times(state.beta, allowed=0.6 * goal))
        return state, judged(state)

    matrix: Any = gram.block(slice(None)) if n <= _WHOLE else None
    first = _State(jnp.zeros(n), dual.y, jnp.int64(0), jnp.zeros(()))
    run = iterate(on_all_rows if n <= _WHOLE else on_fewer_and_fewer, first, limit, is_heavy=True)
    return Solution(run.state.beta, run.state.residuals, run.state.steps, run.status)


def _shrinking(dual: Dual, state: _State, gram: Gram, goal: Array, limit: int) -> _State:
    """Set aside, time and again, the rows that break the conditions with no other. Few of them ever will."""

    def step(carried: tuple[_State, Array], _: Array) -> tuple[tuple[_State, Array], Array]:
        state, is_active = carried
        pulls = jnp.where(is_active, dual.pulls(state.beta, state.residuals), -np.inf)
        is_active = (pulls + pulls.max(axis=1, keepdims=True)[::-1] >= 0).any(axis=0)
        part, rows = gram.among(is_active)
        reached, status = _by_working_sets(*_restricted(dual, state, rows), part, goal, limit)
        beta, residuals = (old.at[rows].set(new, mode="drop") for old, new in zip(state[:2], reached))
        return (reached._replace(beta=beta, residuals=residuals), is_active), status

    return iterate(step, (state, dual.y != 0), 64, is_heavy=True).state[0]


def _by_working_sets(dual: Dual, state: _State, gram: Gram, goal: Array, limit: int) -> tuple[_State, Array]:
    """Each set is the newer half of the last one, and as many of the worst rows besides."""
    n = len(dual.y)

    def step(carried: tuple[_State, Array], _: Array) -> tuple[tuple[_State, Array], Array]:
        state, recent = carried
        pulls = dual.pulls(state.beta, state.residuals)
        newer = _worst(pulls, recent)
        rows = jnp.concatenate([recent, newer])
        (part, before), within = _restricted(dual, state, rows), rows.clip(max=n - 1)
        own_goal = jnp.maximum(goal / 2, _SHARE * pulls.max(axis=1).sum())
        after = _pair_steps(part, gram.block(within), before, own_goal, min(limit, _STEPS_FOR_EACH_ROW * len(rows)))
        beta = state.beta.at[rows].set(after.beta, mode="drop")
        residuals = state.residuals - gram.times(after.beta - before.beta, within, allowed=goal / 10, is_rough=True)
        is_done = ~(dual.gap(beta, residuals) > goal) | (after.steps >= limit)
        return (after._replace(beta=beta, residuals=residuals), newer), verdict(is_done)

    nobody = jnp.full(_WORKING_SET // (2 if n < 16 * _WORKING_SET else 1), n, jnp.int32)
    run = iterate(step, (state, nobody), 16, is_heavy=True)
    return run.state[0], verdict(run.status == Status.OK)


def _restricted(dual: Dual, state: _State, rows: Array) -> tuple[Dual, _State]:
    """To these rows, of which n is one that is absent."""
    y, costs, beta, residuals = (a.at[rows].get(mode="fill", fill_value=0) for a in (*dual, *state[:2]))
    return Dual(y, costs), state._replace(beta=beta, residuals=residuals)


def _worst(pulls: Array, taken: Array) -> Array:
    """As many rows as are taken, and none of those: half that most want to rise, and half to fall. n is no row."""
    n = pulls.shape[1]
    pulls = pulls - pulls.max(axis=1, keepdims=True)  # so that float32 can rank them however small the gap is
    values, rows = lax.top_k(pulls.astype(jnp.float32).at[:, taken].set(-np.inf, mode="drop"), len(taken) // 2)
    rising, falling = jnp.where(values > -np.inf, rows, n)
    return jnp.concatenate([rising, jnp.where((falling[:, None] == rising).any(axis=1), n, falling)])


def _pair_steps(dual: Dual, matrix: Array, start: _State, goal: Array, limit: int) -> _State:
    """Raise the β with the largest residual, and lower the one with which that gains most, until the gap is `goal`."""
    diagonal = matrix.diagonal()
    largest = jnp.maximum(start.largest, abs(diagonal).max())
    flat = 1e-14 * abs(diagonal).max() + 1e-300  # the least curvature, for equal samples and indefinite kernels

    def run(dual: Dual, matrix: Array, diagonal: Array, flat: Array, goal: Array, *state: Array) -> Any:
        lower, upper = dual.lower, dual.upper

        def step(_: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
            beta, residuals = state
            i = _place_of_largest(jnp.where(beta < upper, residuals, -np.inf))
            leads = jnp.where((beta > lower) & (_at(beta, i) < _at(upper, i)), _at(residuals, i) - residuals, 0)
            curvatures = jnp.maximum(_at(diagonal, i) + diagonal - 2 * _at(matrix, i), flat)
            j = _place_of_largest(jnp.where(leads > 0, leads**2 / curvatures, -1))
            above, below = _at(upper, i) - _at(beta, i), _at(beta, j) - _at(lower, j)
            size = jnp.minimum(_at(leads, j) / _at(curvatures, j), jnp.minimum(above, below)).clip(0)
            places = jnp.arange(len(beta))
            beta = jnp.where(places == i, jnp.where(size == above, upper, beta + size), beta)
            beta = jnp.where(places == j, jnp.where(size == below, lower, beta - size), beta)
            return beta, residuals - size * (_at(matrix, i) - _at(matrix, j))

        def several(state: tuple[Array, Array], _: Array) -> tuple[tuple[Array, Array], Array]:
            state = lax.fori_loop(0, _STEPS_BETWEEN_TESTS, step, state)
            return state, verdict(~(dual.gap(*state) > goal))

        run = iterate(several, state, -(-limit // _STEPS_BETWEEN_TESTS), is_heavy=True)
        return run.state[0], run.steps * _STEPS_BETWEEN_TESTS

    beta, steps = as_one_kernel(run, dual, matrix, diagonal, flat, goal, start.beta, start.residuals)
    return start._replace(beta=beta, steps=start.steps + steps, largest=largest)


def _at(array: Array, place: Array) -> Array:
    return lax.dynamic_index_in_dim(array, place, keepdims=False, allow_negative_indices=False)


def _place_of_largest(values: Array) -> Array:
    """On a CPU, as the largest of integers that hold the place in their last bits, which vectorises."""
    if platform() != "cpu":
        return values.argmax()
    bits = lax.bitcast_convert_type(values, jnp.int64)
    keys = jnp.where(bits < 0, bits ^ (2**63 - 1), bits) & -_PLACES | jnp.arange(len(values))
    return keys.max() & (_PLACES - 1)
