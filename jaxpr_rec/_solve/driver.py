"""The one loop that every iterative fit runs in. It owns stopping, status and history."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxpr_rec._core.opaque import is_differentiated, platform
from jaxpr_rec._core.report import Status

RUNNING = -1  # what a step returns in place of a status to go on

_STEPS_BETWEEN_TESTS = 8  # on a GPU, where each test of a loop's condition is a trip to the host


class Run(NamedTuple):
    state: Any
    steps: Array
    status: Array
    history: Any = None  # `record` of the state before each step and after the last. An early stop repeats that.


def iterate(
    step: Callable[[Any, Array], tuple[Any, Any]],
    state: Any,
    limit: int,
    *,
    record: Callable[[Any], Any] | None = None,
    out_of_steps: Status = Status.NOT_CONVERGED,
    status: Any = RUNNING,
    is_heavy: bool = False,
) -> Run:
    """Apply `step` until it returns a status, at most `limit` times. For use inside `in_float64`.

    Under `vmap` each lane stops on its own. The derivative is that of the steps that were taken.

    Args:
        step: Maps the state and the number of steps so far to the next state, and `RUNNING` or a `Status`.
        state: The first state, a pytree.
        limit: The most steps.
        record: Maps a state to what the history keeps of it.
        out_of_steps: The status of a run that the limit stops.
        status: That of the first state, if it may need no step. With an entry for each lane, the state has its lanes
            along the last axis.
        is_heavy: A step is long enough that a GPU can afford to test for the end after each.
    """

    def is_live(run: Run) -> Array:
        return (run.status == RUNNING) & (run.steps < limit)

    def advance(run: Run) -> Run:
        state, status = step(run.state, run.steps.max())
        return Run(state, run.steps + 1, jnp.asarray(status, jnp.int32))

    def advance_live(run: Run) -> Run:
        return jax.tree.map(lambda new, old: jnp.where(is_live(run), new, old), advance(run), run)

    def advance_several(run: Run) -> Run:
        return lax.fori_loop(0, _STEPS_BETWEEN_TESTS, lambda _, run: advance_live(run), run)

    def advance_if_live(run: Run) -> Run:
        return lax.cond(is_live(run).any(), once, lambda run: run, run)

    status = jnp.asarray(status, jnp.int32)
    once = advance_live if status.ndim else advance
    run = Run(jax.tree.map(jnp.asarray, state), jnp.zeros_like(status), status)
    if record is None and not is_differentiated():
        body = advance_several if platform() == "gpu" and not is_heavy else once
        run = lax.while_loop(lambda run: is_live(run).any(), body, run)
    else:
        keep = record or (lambda state: None)
        run, past = lax.scan(jax.checkpoint(lambda run, _: (advance_if_live(run), keep(run.state))), run, length=limit)
        history = jax.tree.map(lambda past, last: jnp.concatenate([past, last[None]]), past, keep(run.state))
        run = run._replace(history=history)
    return run._replace(status=jnp.where(run.status == RUNNING, jnp.int32(out_of_steps), run.status))


def verdict(is_done: Array | bool, *values: Any) -> Array:
    """A step's status: diverged if any of the values is not finite, and otherwise OK once it is done."""
    is_finite = jnp.array([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(values)], bool).all()
    return jnp.where(is_finite, jnp.where(is_done, Status.OK, RUNNING), Status.DIVERGED).astype(jnp.int32)
