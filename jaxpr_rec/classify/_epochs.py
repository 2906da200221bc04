"""Error-correcting training, epoch by epoch. Under a `vmap`, every array here has the lanes as a last axis."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxpr_rec._core.kernel import as_one_kernel
from jaxpr_rec._core.opaque import platform
from jaxpr_rec._core.report import Status
from jaxpr_rec._solve.driver import RUNNING, iterate
from jaxpr_rec._solve.order import walk
from jaxpr_rec.classify._steps import contest, gain
from jaxpr_rec.criteria import perceptron_loss


class Plan(NamedTuple):
    update: str
    increment: str
    epochs: int
    average: bool
    pocket: bool | str
    standardize: bool
    history: bool
    is_shuffled: bool


class Rows(NamedTuple):
    Y: Array  # (n, 1 + d), sign-normalised if there are two classes
    labels: Array | None  # (n,), for more classes
    weights: Array | None  # (n,), by which the updates are scaled
    squares: Array | None  # (n,): |y|², twice over for more classes, if the increment needs it


class Lesson(NamedTuple):
    rows: Rows
    start: Array  # (1 + d,), or (c, 1 + d)
    handicap: Array  # (c,): -inf for a class of no weight, which is nobody's rival
    rate: Array
    decay: Array
    margin: Array
    rounding: Array  # a lead below this times |a| may be an error of rounding, so it counts as none


class Outcome(NamedTuple):
    a: Array
    errors: Array  # in units of the rows' weights
    updates: Array
    steps: Array
    status: Array
    scores: Array
    history: Any  # the criterion, the errors and the weights


class _Pocket(NamedTuple):
    a: Array
    errors: Array


class _State(NamedTuple):
    a: Array
    updates: Array
    total: Array | None  # of the weights after each visit, for their average
    visits: Array | None
    pocket: _Pocket  # the best weights so far, or without the pocket rule the latest


def train(plan: Plan, lesson: Lesson, lanes: tuple[int, ...]) -> Outcome:
    Y, features = lesson.rows.Y, -1 - len(lanes)
    start = jnp.broadcast_to(lesson.start, (*lesson.start.shape[: lesson.start.ndim - len(lanes)], *lanes))
    is_relaxed = plan.increment == "relaxation"

    def slack(a: Array) -> Array:
        return lesson.rounding * jnp.sqrt((lax.stop_gradient(a) ** 2).reshape(-1, *lanes).sum(axis=0))

    def scores_of(a: Array, y: Array) -> Array:
        return (a * y).sum(axis=features)

    def all_scores(a: Array) -> Array:
        if not lanes and Y.dtype == a.dtype:
            return Y @ a.T
        if platform() == "cpu" and plan.pocket != "updates":  # XLA would write out the products before summing them
            return as_one_kernel(lambda Y, a: lax.map(partial(scores_of, a), Y), Y, a)
        return jax.vmap(partial(scores_of, a))(Y)

    def leads(a: Array) -> Array:
        return jax.vmap(lambda scores, label: _lead(scores, label, lesson.handicap)[0])(
            all_scores(a), lesson.rows.labels
        )

    def weight_of(values: Array) -> Array:
        values = values.astype(start.dtype)
        return (values if lesson.rows.weights is None else values * lesson.rows.weights).sum(axis=0)

    def pocketed(pocket: _Pocket, a: Array, errors: Array) -> _Pocket:
        keep = (pocket.errors < errors) & bool(plan.pocket)
        return _Pocket(jnp.where(keep, pocket.a, a), jnp.where(keep, pocket.errors, errors))

    def change(state: _State, scores: Array, row: Rows, margin: Array) -> tuple[Array, Array]:
        """The multiple of the row that each vector of weights takes, and whether that is an update."""
        lead, direction = _lead(scores, row.labels, lesson.handicap)
        rate = lesson.rate
        if plan.increment == "variable":
            rate = rate / (1 + lesson.decay * state.updates.astype(rate.dtype))
        size = gain(plan.increment, lead, row.squares, rate, margin)
        if row.weights is not None:
            is_scaled = plan.update == "batch" or row.squares is None  # a step that is just long enough stays so
            size = size * (row.weights if is_scaled else row.weights > 0)
        return size * direction, size != 0

    def moved(state: _State, step: Array, is_update: Array, is_visit: Any) -> _State:
        state = state._replace(a=state.a + step, updates=state.updates + is_update)
        if state.total is not None:
            state = state._replace(total=state.total + is_visit * state.a, visits=state.visits + is_visit)
        return state

    def one_by_one(state: _State, order: Array | None) -> _State:
        margin = lesson.margin + slack(state.a)

        def look(state: _State) -> _Pocket:
            return pocketed(state.pocket, state.a, weight_of(leads(state.a) <= slack(state.a)))

        def visit(i: Array, state: _State) -> _State:
            place = i if order is None else order[i]
            row = jax.tree.map(
                lambda a: lax.dynamic_index_in_dim(a, place, 0, False, allow_negative_indices=False), lesson.rows
            )
            size, is_update = change(state, scores_of(state.a, row.Y), row, margin)
            state = moved(
                state,
                jnp.expand_dims(size, features) * row.Y,
                is_update,
                True if row.weights is None else row.weights > 0,
            )
            if plan.pocket == "updates":
                state = state._replace(pocket=lax.cond(is_update.any(), look, lambda state: state.pocket, state))
            return state

        return lax.fori_loop(0, len(Y), visit, state)

    def all_at_once(state: _State) -> _State:
        corrections = partial(change, state, margin=lesson.margin + slack(state.a))
        sizes, is_update = jax.vmap(corrections)(all_scores(state.a), lesson.rows)
        step = jnp.einsum("n...l,nkl->...kl" if lanes else "n...,nk->...k", sizes, Y)
        return moved(state, step, is_update.any(axis=0), True)

    def current(state: _State) -> Array:
        if state.total is None or state.visits is None:
            return state.a
        return jnp.where(state.visits == 0, state.a, state.total / state.visits.clip(1)).astype(start.dtype)

    def judged(state: _State) -> tuple[_State, Array]:
        a = current(state)
        lead = leads(a) - slack(a)
        errors = weight_of(lead <= 0)
        is_done = (errors if is_relaxed else weight_of(lead <= lesson.margin)) == 0
        status = jnp.where(jnp.isfinite(slack(a)), jnp.where(is_done, Status.OK, RUNNING), Status.DIVERGED)
        return state._replace(pocket=pocketed(state.pocket, a, errors)), status

    def epoch(state: _State, count: Array) -> tuple[_State, Array]:
        if plan.update == "batch":
            return judged(all_at_once(state))
        return judged(as_one_kernel(one_by_one, state, walk(len(Y), count) if plan.is_shuffled else None))

    def record(state: _State) -> tuple[Array, Array, Array]:
        lead = leads(current(state))
        losses = perceptron_loss(lead - lesson.margin)
        losses = losses**2 / (2 * lesson.rows.squares) if is_relaxed else losses  # type: ignore[operator]
        return weight_of(losses), weight_of(lead <= 0), current(state)

    total, visits = (jnp.zeros(start.shape), jnp.zeros(lanes, int)) if plan.average else (None, None)
    empty = _Pocket(start, jnp.full(lanes, jnp.inf, start.dtype))
    first, status = judged(_State(start, jnp.zeros(lanes, jnp.int32), total, visits, empty))
    run = iterate(epoch, first, plan.epochs, record=record if plan.history else None, status=status, is_heavy=True)
    a, errors = run.state.pocket
    status = jnp.where((run.status == Status.NOT_CONVERGED) & (errors > 0), Status.NOT_SEPARATED, run.status)
    return Outcome(a, errors, run.state.updates, run.steps, status, all_scores(a), run.history)


def _lead(scores: Array, label: Array | None, handicap: Array) -> tuple[Array, Any]:
    """How far one row is on its right side, and the sign with which each row of `a` takes its update."""
    if label is None:
        return scores, 1
    lead, direction = contest(scores + handicap, label)
    return lead, direction
