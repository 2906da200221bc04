"""The log of a Parzen estimate: runs the stages, and gives the result its derivatives."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxpr_rec._core.checks import Check
from jaxpr_rec._core.opaque import in_float64, is_eager, wide_types
from jaxpr_rec._core.precise import Precise, pack, packed_type
from jaxpr_rec._core.pytree import pytree, static
from jaxpr_rec._core.report import Status
from jaxpr_rec._pairs import direct, ways
from jaxpr_rec._pairs.mixture import Mixture
from jaxpr_rec._pairs.problem import Problem, make_problem
from jaxpr_rec._pairs.ways import Progress


@pytree
class Request:
    """A mixture, and how to evaluate it."""

    mixture: Mixture
    tolerance: Array
    method: str = static()
    dtype: Any = static()


class Queries(NamedTuple):
    points: Precise  # (m, d)
    skip: Any = None  # (m,): the sample that each leaves out, or -1
    wanted: Array | None = None  # (m,): the others get the value 0


class Result(NamedTuple):
    """Arrays with a row for each query and a column for each bandwidth."""

    value: Precise
    log_sum: Precise  # the value before it is normalised, which its derivatives need
    way: Array
    redone: Array  # whether a faster way was tried first, and its error bound was too large


def log_density(request: Request, queries: Queries) -> Result:
    """Bad input gives NaN: everywhere for a bad mixture, and in its own row for a bad query."""
    m, (n, d) = len(queries.points), request.mixture.samples.shape
    if m > 0 and not direct.is_small(m, n, d) and is_eager((request, queries)):
        return _stage_by_stage(request, queries)
    return _as_one_program(request, queries)


def tolerance_check(tolerance: Precise, dtype: Any) -> Check:
    least, remedy = (1e-12, "") if dtype == jnp.float64 else (1e-5, " Smaller ones need jax_enable_x64.")
    complaint = f"tolerance must be between {least:g} and 1.{remedy}"
    return Check(Status.BAD_TOLERANCE, complaint, lambda t: (t >= 0.999 * least) & (t <= 1), (tolerance,))


@jax.jit
def _as_one_program(request: Request, queries: Queries) -> Result:
    m, (n, d) = len(queries.points), request.mixture.samples.shape
    shape = (m, request.mixture.bandwidth_count)
    floats: Any = packed_type(shape, request.dtype)
    out = Result(floats, floats, *(jax.ShapeDtypeStruct(shape, dtype) for dtype in (jnp.int16, bool)))  # type: ignore[arg-type]
    if m == 0:
        return jax.tree.map(lambda t: jnp.zeros(t.shape, t.dtype), out)
    lanes = max(1, 2**21 // (m * n * d)) if direct.is_small(m, n, d) else 1
    return in_float64(_values, request, queries, out=out, surrogate=_surrogate, lanes=lanes)


def _values(request: Request, queries: Queries) -> Result:
    problem, progress = _problem(request, queries), _start(request, queries)
    stages = ways.stages(problem, request.method)
    for stage in stages:
        run = partial(stage.run, problem, progress)
        progress = (
            run() if len(stages) == 1 else lax.cond(progress.pending.sum() >= stage.least, run, lambda p=progress: p)
        )
    return _finish(request, queries, progress)


def _stage_by_stage(request: Request, queries: Queries) -> Result:
    """`_values` with its branches taken on the host, so that a stage is compiled only if some query needs it."""
    request, queries = jax.device_put((request, queries))
    with wide_types():
        progress = _start(request, queries)
        for stage in ways.stages(_problem.eval_shape(request, queries), request.method):
            if int(_count(progress.pending)) >= stage.least:
                progress = _run_stage(stage.run, request, queries, progress)
        return _finish(request, queries, progress)


_count = jax.jit(jnp.sum)


@partial(jax.jit, static_argnums=0, donate_argnums=3)
def _run_stage(run: Any, request: Request, queries: Queries, progress: Progress) -> Progress:
    return run(_problem(request, queries), progress)


@partial(jax.jit, inline=True)
def _problem(request: Request, queries: Queries) -> Problem:
    return make_problem(request.mixture, queries.points, queries.skip, request.tolerance, request.dtype)


def _screen(request: Request, queries: Queries) -> tuple[Array, Array]:
    """Which queries to compute, and the value of the others."""
    tolerance = tolerance_check(Precise(request.tolerance), request.dtype)
    ok = request.mixture.status(tolerance, least_rows=1 if queries.skip is None else 2) == Status.OK
    finite = jnp.isfinite(queries.points.wide()).all(axis=1)
    # Queries that leave a sample out are samples themselves, so in a good mixture one that is not finite is absent.
    wanted = jnp.ones_like(finite) if queries.skip is None else finite
    wanted = wanted if queries.wanted is None else queries.wanted
    return ok & finite & wanted, jnp.where(ok & ~wanted, 0.0, np.nan)


@partial(jax.jit, inline=True)
def _start(request: Request, queries: Queries) -> Progress:
    shape = (request.mixture.bandwidth_count, len(queries.points))
    pending = jnp.broadcast_to(_screen(request, queries)[0], shape)
    return Progress(pending, jnp.zeros(shape), jnp.zeros(shape, jnp.int16), jnp.zeros(shape, bool))


@partial(jax.jit, inline=True)
def _finish(request: Request, queries: Queries, progress: Progress) -> Result:
    computed, otherwise = _screen(request, queries)
    value = jnp.where(computed, progress.log_sum - _problem(request, queries).offset, otherwise)
    return Result(
        pack(value.T, request.dtype), pack(progress.log_sum.T, request.dtype), progress.way.T, progress.redone.T
    )


def _surrogate(request: Request, queries: Queries, result: Result) -> Result:
    """Something with the derivatives of `_values`, which uses its result and does not compute it again."""
    computed, otherwise = lax.stop_gradient(_screen(request, queries))
    problem = make_problem(request.mixture, queries.points, queries.skip, request.tolerance, request.dtype)
    log_sum = result.log_sum.wide().T
    smooth = computed & jnp.isfinite(log_sum)
    log_sum = ways.differentiable(problem, request.method, smooth, jnp.where(smooth, log_sum, 0), result.way.T)
    # A NaN that `where` puts in has a silent zero gradient, so a bad row also gets NaN times every input.
    inputs = queries.points.wide().sum(axis=1) + problem.offset
    inputs += sum(a.sum() for a in (problem.stored.rows[0], problem.sharpness) if a is not None)
    value = jnp.where(smooth, log_sum - problem.offset, 0) + jnp.where(computed, 0, otherwise) * inputs
    return result._replace(value=pack(value.T, request.dtype), log_sum=pack(log_sum.T, request.dtype))
