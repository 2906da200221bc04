"""Gaussian sums in linear time for up to three features, on patches of lattice laid where the queries are dense.

A patch has a fixed number of nodes and a step tied to the bandwidth, so its accuracy never depends on the data's
span. Each query's result comes with an error bound, and one that the bound does not clear stays pending.
"""

import functools
import math
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxpr_rec._core.windows import GAUSSIAN
from jaxpr_rec._pairs import costs, lattice, pruned, tiles
from jaxpr_rec._pairs.lattice import Scheme
from jaxpr_rec._pairs.problem import Problem, relative

MOST_PATCHES = 4096
_SINGLE = {1: Scheme(6, 4.0, 40), 2: Scheme(6, 3.0, 30), 3: Scheme(6, 2.5, 20)}
_DOUBLE = {1: Scheme(12, 5.0, 56), 2: Scheme(12, 4.0, 44), 3: Scheme(12, 3.5, 32)}
_PROBES = 256


class _Patch(NamedTuple):
    """The static shape of every patch of a problem."""

    scheme: Scheme
    side: int

    @property
    def width(self) -> int:
        """Of the region, in steps, in which queries can be read."""
        return self.side - 2 * self.scheme.reach - self.scheme.order - 1


class _Search(NamedTuple):
    untried: Array
    log_sum: Array
    number: Array  # of the patch that settled each query, or -1
    patches: Array
    saved: Array  # time, so far
    region: Array  # the queries of the next patch
    worth: Array  # the time that each of them would take another way


def least_queries(problem: Problem) -> float:
    """The fewest queries for which a patch could pay, or infinity if patches do not apply."""
    _, n, d = problem.sizes
    if problem.window is not GAUSSIAN or d > 3 or problem.sharpness is not None:
        return math.inf
    patch = _patch(problem)
    saving = n * costs.exact_pair(problem) - costs.stencil(patch.scheme.order, d)
    return 1.5 * costs.patch(problem, patch.side**d) / saving if saving > 0 else math.inf


def log_sums(problem: Problem, pending: Array) -> tuple[Array, Array, Array]:
    """For one bandwidth: the log sums, the patch that vouches for each or -1, and which queries were tried."""
    m, n, d = problem.sizes
    patch = _patch(problem)
    affordable_loss = 0.05 * pending.sum() * n * costs.exact_pair(problem)

    def advance(search: _Search) -> _Search:
        search = tiles.when_any(search.region, lambda: lay(search), search)
        region, worth = _next_region(problem, patch, search.untried)
        go_on = (search.saved > -affordable_loss) & (search.patches < MOST_PATCHES)
        return search._replace(region=region & go_on, worth=worth)

    def lay(search: _Search) -> _Search:
        sums, errors = _sums(problem, patch, search.region, with_errors=True)
        log_sum = jnp.log(sums)
        good = search.region & (sums > 0) & (errors <= (sums - errors) * problem.allowed_error(log_sum))
        return search._replace(
            untried=search.untried & ~search.region,
            log_sum=jnp.where(good, log_sum, search.log_sum),
            number=jnp.where(good, search.patches, search.number),
            patches=search.patches + 1,
            saved=search.saved + good.sum() * search.worth - costs.patch(problem, patch.side**d),
        )

    def step(state: tuple[Array, _Search]) -> tuple[Array, _Search]:
        search = advance(state[1])
        return search.region.any(), search

    nothing = jnp.zeros(())
    start = _Search(
        pending, jnp.zeros(m), jnp.full(m, -1, jnp.int16), jnp.int16(0), nothing, jnp.zeros(m, bool), nothing
    )
    _, search = lax.while_loop(lambda state: state[0], step, (jnp.asarray(True), start))
    return search.log_sum, search.number, pending & ~search.untried


def shares(problem: Problem, number: Array, log_sum: Array) -> tuple[Array, Array]:
    """Sums over exp(log_sum) from the same patches, which have the derivatives of the log sums, and where they hold."""
    m, _, d = problem.sizes
    patch = _patch(problem)
    count = number.max() + 1

    def tile(which: Array, _: None, whole: tuple[Problem, Array]) -> Array:
        return _sums(whole[0], patch, whole[1] == which[0], with_errors=False)[0]

    # A vmap over queries finds its patches for all lanes at once, and they may be larger than one lane's.
    points, safe = lax.stop_gradient(problem.queries[0]), jnp.maximum(number, 0)
    corners = jnp.full((d, MOST_PATCHES), jnp.inf).at[:, safe].min(jnp.where(number >= 0, points, jnp.inf))
    steps = (points - corners[:, safe]) * lax.stop_gradient(problem.inverse[:, None]) * patch.scheme.density
    good = (number >= 0) & (steps <= patch.width + 0.25).all(axis=0)

    numbers = jnp.arange(MOST_PATCHES, dtype=number.dtype)[:, None]
    whole = (problem, jnp.where(good, number, -1))
    sums = tiles.over_pairs(tiles.every_pair(count), tile, numbers, None, whole, out=(m,), role=tiles.Role.WHOLE)
    return sums * jnp.exp(-jnp.where(good, log_sum, 0)), good


def _patch(problem: Problem) -> _Patch:
    """Nodes in proportion to the points, so that neither the convolution nor the points' passes dominate."""
    m, n, d = problem.sizes
    scheme = (_DOUBLE if problem.dtype == jnp.float64 else _SINGLE)[d]
    block = 2 * scheme.reach
    nodes = {1: min((m + n) / 4, 2**20), 2: min((m + n) / 2, 2**23), 3: min(4 * (m + n), 2**25)}[d]
    return _Patch(scheme, block * max(round(nodes ** (1 / d) / block), {1: 16, 2: 4, 3: 3}[d]))


def _next_region(problem: Problem, patch: _Patch, untried: Array) -> tuple[Array, Array]:
    """The queries of the patch that should save most, and their cost each without it. None if it would not pay."""
    _, n, d = problem.sizes
    count = untried.sum()
    rows, columns = pruned.probes(problem, untried, _PROBES, 2 * _PROBES)
    scale = problem.inverse[:, None] * patch.scheme.density
    queries, samples = rows.points[0][..., 0], columns.points[0][:, 0]

    def within(centres: Array, others: Array, steps: Any) -> Array:
        near = [jnp.abs(others[k] - centres[k][:, None]) * scale[k] <= steps for k in range(d)]
        return functools.reduce(jnp.logical_and, near)

    neighbours = n * within(queries, samples, 7 * patch.scheme.density).mean(axis=1, dtype=jnp.float64)
    by_pruning = costs.sorting(problem) / count + costs.PRUNED_QUERY + neighbours * costs.pruned_pair(problem)
    worth = jnp.minimum(by_pruning, n * costs.exact_pair(problem))
    covers = within(queries, queries, patch.width / 2)
    covered = covers[jnp.argmax(jnp.where(covers, worth, 0).sum(axis=1))]
    centre = (
        queries.min(axis=1, where=covered, initial=jnp.inf) / 2
        + queries.max(axis=1, where=covered, initial=-jnp.inf) / 2
    )

    # Parts of a coordinate past the first can move it by half an ulp, which must not take it out of the patch.
    room = patch.width / 2 - (0 if len(problem.queries) == 1 else 2.0**-51 * (jnp.abs(centre) * scale[:, 0]).max())
    region = untried & within(centre[:, None], problem.queries[0], room)[0]
    worth = worth.mean(where=covered)
    points = region.sum() + n * within(centre[:, None], samples, patch.side / 2).mean()
    cost = costs.patch(problem, patch.side**d) + points * costs.stencil(patch.scheme.order, d)
    return region & (region.sum() * worth > 1.5 * cost), worth


def _sums(problem: Problem, patch: _Patch, region: Array, with_errors: bool) -> tuple[Array, Any]:
    """The sums of the queries in a region, 0 for the others, and bounds on their errors."""
    m, _, d = problem.sizes
    scheme, (order, density, reach) = patch.scheme, patch.scheme
    inverse = lax.stop_gradient(problem.inverse[:, None])
    corner = lax.stop_gradient(problem.queries[0]).min(
        axis=1, where=region, initial=jnp.finfo(jnp.float64).max, keepdims=True
    )

    def inside(positions: Array, side: int) -> Array:
        return ((positions >= 0) & (positions < side - order + 1)).all(axis=0)

    def place(rows: Array, whole: tuple[Array, Array | None]) -> tuple[Array, Array, Any]:
        positions, masses = whole
        first, weights = lattice.stencils(jnp.clip(positions[:, rows], 0, patch.side - order + 1 - 1e-9), order)
        return first, weights, 1.0 if masses is None else masses[rows]

    positions = relative(problem.samples, corner) * (inverse * density) + (reach + 0.5)
    sources = tiles.select(inside(positions, patch.side), 1)
    whole = positions, problem.weights.linear if problem.is_weighted else None
    nodes = lattice.spread(place, sources.order.ravel(), whole, sources.total, order, (patch.side,) * d)
    nodes = nodes.astype(problem.dtype)

    positions = relative(problem.queries, corner) * (inverse * density) + 0.5
    region &= inside(positions, patch.side - 2 * reach)
    targets = tiles.select(region, lattice.tile_size(m, order, d))
    positions = jnp.where(targets.in_use, targets.take(positions), 0)

    def through(*kernels: Array) -> Array:
        fields = jnp.stack([lattice.convolve(nodes, along_axes) for along_axes in kernels], axis=-1)
        return targets.restore(lattice.read(fields, positions, targets.tiles_in_use, order))

    # The step stays fixed under differentiation, and the bandwidth's slope comes from the kernel.
    kernels = lattice.kernel(scheme, 2, jnp.arange(-reach, reach + 1.0), problem.inverse[:, None] / inverse)
    if not with_errors:
        return jnp.where(region, through(kernels)[0] - problem.left_out, 0), None
    taps, beyond = lattice.error_kernel(scheme)
    eps = float(jnp.finfo(problem.dtype).eps)
    weight = 1e-3 if problem.dtype == jnp.float32 else 1e-8  # any number up to 1 gives a bound
    sums, upper = through(kernels, jnp.abs(kernels) + taps / weight)
    errors = weight * (upper - sums) + 8 * d * eps * upper + 2 * d * beyond * jnp.exp(problem.log_weight)
    return jnp.where(region, sums - problem.left_out, 0), errors
