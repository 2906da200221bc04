"""The log of a Parzen estimate: runs the stages, and gives the result its derivatives."""

import itertools
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxpr_rec._core.meshes import is_spread
from jaxpr_rec._core.opaque import in_float64, is_eager, wide_types
from jaxpr_rec._core.precise import pack
from jaxpr_rec._core.progress import with_bar
from jaxpr_rec._pairs import costs, direct, sharded, tiles, ways
from jaxpr_rec._pairs.problem import Problem, make_problem
from jaxpr_rec._pairs.request import Queries, Request, Result, result_type, screen
from jaxpr_rec._pairs.ways import Progress

_PART = 2 * 10**9  # nanoseconds of an eager job between two chances to stop it


def log_density(request: Request, queries: Queries) -> Result:
    """Bad input gives NaN: everywhere for a bad mixture, and in its own row for a bad query."""
    m, (n, d) = len(queries.points), request.mixture.samples.shape
    if m == 0:
        return jax.tree.map(lambda t: jnp.zeros(t.shape, t.dtype), result_type(request, queries))
    if is_spread((request, queries)):
        return _across_devices(request, queries)
    if not direct.is_small(m, n, d) and is_eager((request, queries)):
        return _stage_by_stage(request, queries)
    return _as_one_program(request, queries)


@jax.jit
def _as_one_program(request: Request, queries: Queries) -> Result:
    m, (n, d) = len(queries.points), request.mixture.samples.shape
    lanes = max(1, 2**21 // (m * n * d)) if direct.is_small(m, n, d) else 1
    return in_float64(_values, request, queries, out=result_type(request, queries), surrogate=_surrogate, lanes=lanes)


@jax.jit
def _across_devices(request: Request, queries: Queries) -> Result:
    return in_float64(partial(sharded.values, _as_one_program), request, queries, out=result_type(request, queries))


def _values(request: Request, queries: Queries) -> Result:
    problem, progress = _problem(request, queries), _start(request, queries)
    stages = ways.stages(problem, request.method)
    for stage in stages:
        run, is_due = partial(stage.run, problem, progress), progress.pending.sum() >= stage.least
        if stage.pays:
            is_due = lax.cond(is_due, partial(stage.pays, problem, progress), lambda: False)
        progress = run() if len(stages) == 1 else lax.cond(is_due, run, lambda p=progress: p)
    return _finish(request, queries, progress)


def _stage_by_stage(request: Request, queries: Queries) -> Result:
    """`_values` with its branches taken on the host, which compiles only the stages that some query needs."""
    request, queries = jax.device_put((request, queries))
    with wide_types():
        progress, problem = _start(request, queries), _problem.eval_shape(request, queries)
        stages = ways.stages(problem, request.method)
        quadratic = [stage.run for stage in (*ways.stages(problem, "exact"), stages[-1])]
        for stage in stages:
            pending = np.asarray(progress.pending)
            if np.count_nonzero(pending) >= stage.least and (
                not stage.pays or _ask(stage.pays, request, queries, progress)
            ):
                parts = _parts(problem, pending) if stage.run in quadratic else [(0, pending.shape[1])]
                for start, end in with_bar(parts, "summing") if len(parts) > 1 else parts:
                    progress = jax.block_until_ready(_run_stage(stage.run, request, queries, progress, start, end))
        return _finish(request, queries, progress)


def _parts(problem: Problem, pending: np.ndarray) -> list[tuple[int, int]]:
    """Ranges of queries that take a few seconds each, and hold whole tiles of the pending ones."""
    rows, (m, n, _) = np.flatnonzero(pending.any(axis=0)), problem.sizes
    tile = tiles.scaled(1024, 8)
    size = tile * max(1, round(tiles.scaled(_PART) / (tile * n * len(pending) * costs.exact_pair(problem))))
    # A last part that is too short would not pay for its stage.
    return list(itertools.pairwise([0, *rows[size : len(rows) - tile // 2 : size].tolist(), m]))


@partial(jax.jit, static_argnums=0)
def _ask(question: Any, request: Request, queries: Queries, progress: Progress) -> jax.Array:
    return question(_problem(request, queries), progress)


@partial(jax.jit, static_argnums=0)
def _run_stage(run: Any, request: Request, queries: Queries, progress: Progress, start: int, end: int) -> Progress:
    row = jnp.arange(len(queries.points))
    now = (row >= start) & (row < end)
    after = run(_problem(request, queries), progress._replace(pending=progress.pending & now))
    return after._replace(pending=jnp.where(now, after.pending, progress.pending))


@partial(jax.jit, inline=True)
def _problem(request: Request, queries: Queries) -> Problem:
    return make_problem(request.mixture, queries.points, queries.skip, request.tolerance, request.dtype)


@partial(jax.jit, inline=True)
def _start(request: Request, queries: Queries) -> Progress:
    shape = (request.mixture.bandwidth_count, len(queries.points))
    pending = jnp.broadcast_to(screen(request, queries)[0], shape)
    return Progress(pending, jnp.zeros(shape), jnp.zeros(shape, jnp.int16), jnp.zeros(shape, bool))


@partial(jax.jit, inline=True)
def _finish(request: Request, queries: Queries, progress: Progress) -> Result:
    computed, otherwise = screen(request, queries)
    value = jnp.where(computed, progress.log_sum - _problem(request, queries).offset, otherwise)
    return Result(
        pack(value.T, request.dtype), pack(progress.log_sum.T, request.dtype), progress.way.T, progress.redone.T
    )


def _surrogate(request: Request, queries: Queries, result: Result) -> Result:
    """Something with the derivatives of `_values`, which uses its result and does not compute it again."""
    computed, otherwise = lax.stop_gradient(screen(request, queries))
    problem = make_problem(request.mixture, queries.points, queries.skip, request.tolerance, request.dtype)
    log_sum = result.log_sum.wide().T
    smooth = computed & jnp.isfinite(log_sum)
    log_sum = ways.differentiable(problem, request.method, smooth, jnp.where(smooth, log_sum, 0), result.way.T)
    # A NaN that `where` puts in has a silent zero gradient, so a bad row also gets NaN times every input.
    inputs = queries.points.wide().sum(axis=1) + problem.offset
    inputs += sum(a.sum() for a in (problem.stored.rows[0], problem.sharpness) if a is not None)
    value = jnp.where(smooth, log_sum - problem.offset, 0) + jnp.where(computed, 0, otherwise) * inputs
    return result._replace(value=pack(value.T, request.dtype), log_sum=pack(log_sum.T, request.dtype))
