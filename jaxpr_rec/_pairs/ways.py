"""The ways of computing a Parzen sum, fastest first. Each settles the queries that it can vouch for."""

import dataclasses
import enum
import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxpr_rec._core.windows import GAUSSIAN
from jaxpr_rec._pairs import costs, direct, gaussian, patches, pruned, running
from jaxpr_rec._pairs.problem import Problem
from jaxpr_rec._pairs.tiles import cut, even_size, scaled, when_any

_FEW_QUERIES = 6  # up to which arranging the samples costs more than the sums
_FEATURES_AT_ONCE = 2**19  # of the queries, under the Gaussian derivative, which holds several float64 copies of them


class Way(enum.IntEnum):
    """What settled a query. Its derivative goes the same way where it can."""

    NONE = 0
    GAUSSIAN = 1
    DIRECT = 2
    PRUNED = 3
    RUNNING = 4
    PATCH = 5  # and up, one number for each patch


class Progress(NamedTuple):
    """Arrays with a row for each bandwidth and a column for each query."""

    pending: Array
    log_sum: Array
    way: Array
    redone: Array

    def settle(self, log_sum: Array, way: Any, good: Any = True, tried: Any = True) -> "Progress":
        good = self.pending & good
        return Progress(
            self.pending & ~good,
            jnp.where(good, log_sum, self.log_sum),
            jnp.where(good, jnp.asarray(way, self.way.dtype), self.way),
            self.redone | (self.pending & tried & ~good),
        )


class Stage(NamedTuple):
    run: Callable[[Problem, Progress], Progress]
    least: float = 1  # pending sums for which it is worth starting
    pays: Callable[[Problem, Progress], Array] | None = None  # a closer look at that, which compiles faster than `run`


def stages(problem: Problem, method: str) -> list[Stage]:
    """What to try, in order. It depends on the problem's shapes alone, and the last stage settles everything."""
    m, n, d = problem.sizes
    if direct.is_small(m, n, d):
        return [Stage(_by_direct)]
    if m <= _FEW_QUERIES:
        return [Stage(_by_reading_once)]
    found = []
    if method == "auto":
        sorting = costs.sorting(problem) / (n * costs.exact_pair(problem)) if pruned.applies(problem) else math.inf
        found += [Stage(_by_patches, patches.least_queries(problem))]
        found += [
            Stage(_by_running_sums, running.least_queries(problem)),
            Stage(_by_pruning, 1.5 * sorting, _pruning_pays),
        ]
        # Patches and running sums start afresh for each bandwidth, while one sorting serves them all.
        found = [s for s in found if s.least <= m * (len(problem.inverse) if s.run is _by_pruning else 1)]
    if problem.window is GAUSSIAN:
        found += [Stage(run, _least_for_tall_tiles(problem)) for run in (_by_gaussian, _by_shifted_gaussian)]
    # Patches and running sums leave very few queries, and a tall tile would be nearly empty.
    leaves_few = any(stage.run in (_by_patches, _by_running_sums) for stage in found)
    return [*found, Stage(_by_short_tiles if leaves_few else _by_direct)]


def differentiable(problem: Problem, method: str, pending: Array, log_sum: Array, way: Array) -> Array:
    """Something with the derivatives of the pending log sums, which must be finite."""
    used = [stage.run for stage in stages(problem, method)]
    total = jnp.zeros(pending.shape)

    def add(part: Callable[..., tuple[Array, Array]], chosen: Array, prepare: Callable[[], Any] = lambda: None) -> None:
        """`part(problem, chosen, log_sum, way, prepared)` returns values, and which of them hold."""
        nonlocal total, pending

        def run() -> tuple[Array, Array]:
            prepared = prepare()

            def one(problem: Problem, chosen: Array, *rest: Array) -> tuple[Array, Array]:
                return part(problem, chosen, *rest, prepared)

            return problem.each_bandwidth(one, chosen, log_sum, way)

        # Without the checkpoint, every way's copy of the points would be held until the backward pass.
        nothing = jnp.zeros(chosen.shape), chosen
        values, good = run() if len(used) == 1 else when_any(chosen, jax.checkpoint(run), nothing)
        total, pending = jnp.where(good, values, total), pending & ~good

    def on_patches(problem: Problem, chosen: Array, log_sum: Array, way: Array, _: None) -> tuple[Array, Array]:
        return patches.shares(problem, jnp.where(chosen, way - Way.PATCH, -1), log_sum)

    def running_sums(problem: Problem, chosen: Array, log_sum: Array, _: Array, order: Array) -> tuple[Array, Array]:
        return running.sums(problem, order, True)[0] * jnp.exp(-jnp.where(chosen, log_sum, 0)), chosen

    def by_gaussian(problem: Problem, chosen: Array, log_sum: Array, *_: Any) -> tuple[Array, Array]:
        m, d = len(chosen), problem.sizes[2]
        size = even_size(m, max(1024, scaled(_FEATURES_AT_ONCE) // (d + 2)))
        if m <= 2 * size:
            return gaussian.shares(problem, chosen, log_sum)

        @jax.checkpoint
        def of_piece(piece: Any) -> tuple[Array, Array]:
            queries, skip, *rest = piece
            return gaussian.shares(dataclasses.replace(problem, queries=queries, skip=skip), *rest)

        pieces = jax.tree.map(
            lambda a: jnp.moveaxis(cut(a, size, 0), -2, 0), (problem.queries, problem.skip, chosen, log_sum)
        )
        return jax.tree.map(lambda a: a.ravel()[:m], lax.map(of_piece, pieces))

    def by_direct(problem: Problem, chosen: Array, log_sum: Array, _: Array, layout: Any) -> tuple[Array, Array]:
        return direct.differentiable_log_sums(problem, chosen, log_sum, layout), chosen

    if _by_patches in used:
        add(on_patches, pending & (way >= Way.PATCH))
    if _by_running_sums in used:
        add(running_sums, pending & (way == Way.RUNNING), lambda: running.sample_order(problem))
    if _by_pruning in used:
        add(by_direct, pending & (way == Way.PRUNED), lambda: pruned.layout(problem, for_slopes=True))
    if _by_gaussian in used:
        add(by_gaussian, pending)
    add(by_direct, pending, lambda: direct.dense(problem, True, 16 if _by_short_tiles in used else 128))
    return total


def _for_each(problem: Problem, progress: Progress, step: Any, worthwhile: Array | None = None) -> Progress:
    """Run `step(problem, progress)` for each bandwidth that has work. The stage itself runs only if one has."""
    if len(problem.inverse) == 1:
        return problem.each_bandwidth(step, progress)

    def one(problem: Problem, progress: Progress, worthwhile: Array) -> Progress:
        return when_any(worthwhile, lambda: step(problem, progress), progress)

    return problem.each_bandwidth(one, progress, progress.pending.any(axis=1) if worthwhile is None else worthwhile)


def _by_patches(problem: Problem, progress: Progress) -> Progress:
    def step(problem: Problem, progress: Progress) -> Progress:
        log_sum, number, tried = patches.log_sums(problem, progress.pending)
        return progress.settle(log_sum, Way.PATCH + number, number >= 0, tried)

    return _for_each(problem, progress, step)


def _by_running_sums(problem: Problem, progress: Progress) -> Progress:
    order = running.sample_order(problem)

    def step(problem: Problem, progress: Progress) -> Progress:
        sums, errors = running.sums(problem, order)
        log_sum = jnp.log(sums)
        return progress.settle(
            log_sum, Way.RUNNING, (sums > 0) & (errors <= (sums - errors) * problem.allowed_error(log_sum))
        )

    return _for_each(problem, progress, step)


def _pruning_pays(problem: Problem, progress: Progress) -> Array:
    savings = problem.each_bandwidth(pruned.saving, progress.pending)
    return jnp.maximum(savings, 0).sum() > 1.2 * costs.sorting(problem)


def _by_pruning(problem: Problem, progress: Progress) -> Progress:
    layout = pruned.layout(problem)

    def step(problem: Problem, progress: Progress) -> Progress:
        return progress.settle(direct.log_sums(problem, progress.pending, layout), Way.PRUNED)

    return _for_each(problem, progress, step, problem.each_bandwidth(pruned.saving, progress.pending) > 0)


def _by_gaussian(problem: Problem, progress: Progress) -> Progress:
    def one_at_a_time() -> Progress:
        return _for_each(problem, progress, partial(_gaussian_step, gaussian.log_sums))

    def together() -> Progress:
        log_sum, good = gaussian.shared_log_sums(problem, progress.pending.any(axis=0))
        return progress.settle(log_sum, Way.GAUSSIAN, good)

    count, d = len(problem.inverse), problem.sizes[2]
    if count < 3:
        return one_at_a_time()
    # Sharing computes every bandwidth for each query that needs one, and a second pass for the nearest sample.
    shared = progress.pending.any(axis=0).sum() * (costs.swept_term() * count + 2.5 * costs.exact_pair(problem))
    is_cheaper = shared < progress.pending.sum() * costs.exact_pair(problem) * (1 if d < 3 else 1.5)
    return lax.cond(gaussian.are_proportional(problem) & is_cheaper, together, one_at_a_time)


def _by_shifted_gaussian(problem: Problem, progress: Progress) -> Progress:
    step = partial(_gaussian_step, gaussian.shifted_log_sums)
    return _for_each(problem, progress, step, progress.pending.sum(axis=1) >= _least_for_tall_tiles(problem))


def _gaussian_step(log_sums: Any, problem: Problem, progress: Progress) -> Progress:
    log_sum, good, tried = log_sums(
        problem, progress.pending & (progress.pending.sum() >= _least_for_tall_tiles(problem))
    )
    return progress.settle(log_sum, Way.GAUSSIAN, good, tried)


def _least_for_tall_tiles(problem: Problem) -> float:
    """With fewer queries the Gaussian way's tiles are so empty that the direct way is faster."""
    return min(problem.sizes[0], 1024) / 8


def _by_direct(problem: Problem, progress: Progress, rows: int = 128) -> Progress:
    def step(problem: Problem, progress: Progress) -> Progress:
        return progress.settle(direct.log_sums(problem, progress.pending, direct.dense(problem, rows=rows)), Way.DIRECT)

    return _for_each(problem, progress, step)


_by_short_tiles = partial(_by_direct, rows=16)


def _by_reading_once(problem: Problem, progress: Progress) -> Progress:
    return _for_each(
        problem, progress, lambda one, so_far: so_far.settle(direct.few_log_sums(one, so_far.pending), Way.DIRECT)
    )
