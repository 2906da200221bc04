"""A layout for the direct sums that visits only the pairs of tiles that can matter.

The samples sit in a tree and the queries in tiles of neighbours. A node is opened for a tile when its box and its
largest weight could give some query of that tile a term above the query's floor.
"""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxpr_rec._core.windows import Window
from jaxpr_rec._pairs import costs, direct, tiles, tree
from jaxpr_rec._pairs.direct import Side
from jaxpr_rec._pairs.problem import Problem, relative
from jaxpr_rec._pairs.tiles import Selection, Shape, Visit, Walk

_ROWS, _LEAF = 32, 32
_NEAR_ENOUGH = -20.0  # no log term is above 0, so one above this is a safe shift


class _Nodes(NamedTuple):
    """One level of the tree, as (..., parents, fan) arrays."""

    low: Array
    high: Array
    level: Array  # the largest log-weight
    sharpness: Array | None  # the least


@dataclasses.dataclass(frozen=True)
class Pruned:
    """It has the methods of `direct.Dense`."""

    shape: Shape
    samples: tree.Tree
    levels: list[_Nodes]
    query_order: Array
    batch: int  # pairs of tiles in a visit

    def rows(self, pending: Array) -> Selection:
        return tiles.select(pending, _ROWS, among=self.query_order)

    def columns(self, array: Array, fill: Any = None) -> Array:
        return self.samples.arrange(array, fill)

    def walk(self, problem: Problem, chosen: Selection, floor: Array | None) -> Walk:
        floor = jnp.where(chosen.in_use, -jnp.inf if floor is None else floor, jnp.inf)
        plan = (chosen.take(problem.queries[0]), floor, chosen.tiles_in_use, self.levels, problem.inverse)
        window, slack, batch = problem.window, _has_two_parts(problem), self.batch
        return Walk(lambda plan, visit, carry: _descend(window, slack, batch, plan, visit, carry), plan)

    def shifts(self, problem: Problem, chosen: Selection, rows: Side, columns: Side) -> Array:
        """A term from each query's likeliest leaf, and a full search only where that term is small."""
        size = tiles.scaled(64)  # tiles at a time
        window, slack = problem.window, _has_two_parts(problem)

        def tile(rows: Side, _: None, whole: Any) -> Array:
            levels, columns, inverse = whole
            node = jnp.zeros(rows.level.shape, jnp.int32)
            for nodes in levels:
                bounds = _bound(window, slack, rows.points[0][..., None], _children(nodes, node), inverse)
                node = node * bounds.shape[-1] + jnp.argmax(bounds, axis=-1).astype(jnp.int32)
            rows = jax.tree.map(lambda a: a[..., None], rows)
            return direct.log_term(window, rows, _children(columns, node), inverse).max(axis=-1)

        joined = jax.tree.map(lambda a: tiles.cut(lax.collapse(a, -2), size * _ROWS), rows)
        walk = tiles.every_pair(tiles.ceil_div(chosen.tiles_in_use, size))
        whole = (self.levels, columns, problem.inverse)
        found = tiles.over_pairs(walk, tile, joined, None, whole, out=joined.level.shape)
        found = found.ravel()[: math.prod(chosen.shape)].reshape(chosen.shape)
        floor = jnp.where(found > _NEAR_ENOUGH, jnp.inf, found)
        return jnp.maximum(found, direct.largest_terms(problem, self, chosen, rows, columns, floor))


def applies(problem: Problem) -> bool:
    """Whether a box bounds the window, and boxes can be small enough to tell anything."""
    return problem.sizes[2] <= 12 and (problem.window.decreasing or problem.window.radius < math.inf)


def layout(problem: Problem, for_slopes: bool = False) -> Pruned:
    """Sort a problem's points. One layout serves all its bandwidths."""
    problem = lax.stop_gradient(problem)
    m, n, d = problem.sizes

    def sort(parts: Any, leaf: int) -> tree.Tree:
        return tree.build(relative(parts, problem.origin) * problem.inverse[0, :, None], leaf)

    samples = sort(problem.samples, _LEAF)
    # Queries that leave samples out are those samples, if there are as many. If not, any order is still right.
    queries = samples if problem.skip is not None and m == n else sort(problem.queries, _ROWS)
    # The derivative in a weight does not shrink with the weight.
    live = None if for_slopes or not problem.is_weighted else problem.weights.live
    logs = problem.weights.logs
    if for_slopes:
        logs = jnp.maximum(logs, 0)
    points = problem.samples[0]
    sharpness = (
        [None] * len(samples.fans) if problem.sharpness is None else samples.extremes(problem.sharpness, live, False)
    )
    bounds = (
        samples.extremes(points, live, False),
        samples.extremes(points, live, True),
        samples.extremes(logs, live, True),
    )
    unroll = min(direct.unroll(d), _LEAF // 2)
    batch = min(tiles.scaled(256 // tiles.ceil_div(d, 2) if for_slopes else 1024), 8 * tiles.ceil_div(m, _ROWS))
    levels = [_Nodes(*nodes) for nodes in zip(*bounds, sharpness)]
    return Pruned(Shape(_ROWS, _LEAF // unroll, unroll, 1), samples, levels, queries.order.ravel()[:m], batch)


def saving(problem: Problem, pending: Array) -> Array:
    """The time that pruning should save on the pending queries, sorting aside, as a few pairs suggest."""
    _, n, d = problem.sizes
    count = pending.sum()
    rows, columns = probes(problem, pending, 64, 1024)
    terms = direct.log_term(problem.window, rows, columns, problem.inverse)
    near = ((terms > terms.max(axis=1, keepdims=True) - direct.margin(problem)).sum(axis=1) + 0.1) / terms.shape[1]
    # A pair of tiles is kept when any of its pairs is near, which widens each query's reach by both tiles' widths.
    widening = 0.7 * ((_LEAF / n) ** (1 / d) + (_ROWS / jnp.maximum(count, _ROWS)) ** (1 / d))
    kept = jnp.minimum((near ** (1 / d) + widening) ** d, _ROWS * (near ** (1 / d) + (_LEAF / n) ** (1 / d)) ** d)
    return count * (n * costs.exact_pair(problem) - costs.PRUNED_QUERY - n * kept.mean() * costs.pruned_pair(problem))


def probes(problem: Problem, pending: Array, rows: int, columns: int) -> tuple[Side, Side]:
    """Some pending queries down one axis and some samples along the other, both spread evenly."""
    n = problem.sizes[1]
    which = spread_out(pending, rows)
    picked = (jnp.arange(min(columns, n)) * 0.6180339887498949 % 1 * n).astype(
        jnp.int32
    )  # follows no period in the data
    queries = jax.tree.map(lambda a: a[..., which, None], Side(problem.queries, None, problem.skip))
    points = tuple(part.T[:, None] for part in problem.stored.piece(lambda a: a[picked]).rows)
    sharpness = None if problem.sharpness is None else problem.sharpness[picked]
    return queries, Side(points, problem.weights.live_logs[picked], picked, None, sharpness)


def spread_out(pending: Array, count: int) -> Array:
    """The indices of so many pending entries, from all over the list. They repeat if there are fewer."""
    ranks = jnp.cumsum(pending, dtype=jnp.int32)
    wanted = (jnp.arange(count) * 0.6180339887498949 % 1 * ranks[-1]).astype(jnp.int32)
    return jnp.minimum(jnp.searchsorted(ranks, wanted, side="right"), len(pending) - 1)


def _has_two_parts(problem: Problem) -> bool:
    return len(problem.queries) > 1 or len(problem.samples) > 1


def _children(tree: Any, parents: Array) -> Any:
    return jax.tree.map(lambda a: jnp.take(a, parents, axis=-2, mode="clip"), tree)


def _bound(window: Window, slack: bool, points: Any, nodes: _Nodes, inverse: Array) -> Array:
    """No log term between these points and the nodes' samples is larger. It is -inf where all terms are zero."""
    gaps = [
        tree.gaps(at, at, low, high, slack) * scale
        for at, low, high, scale in zip(points, nodes.low, nodes.high, inverse)
    ]
    gaps = gaps if nodes.sharpness is None else [gap * nodes.sharpness for gap in gaps]
    square: Any = sum(gap * gap for gap in gaps)
    if window.is_log and window.decreasing:
        return nodes.level + (window.at_square(square) if window.is_round else sum(map(window.along_axis, gaps)))
    reach = square if window.radial else jax.tree.reduce(tiles.larger, [gap * gap for gap in gaps])
    # The window's peak is not known here, so every node in reach is kept. The nearest still ranks first.
    in_reach = (reach <= window.radius**2 * (1 + 1e-12)) & (nodes.level > -jnp.inf)
    return jnp.where(in_reach, 1e6 - square * window.radius**-2, -jnp.inf)


def _descend(window: Window, slack: bool, batch: int, plan: Any, visit: Visit, carry: Any) -> Any:
    """Walk down from the root depth first, a batch of (tile, node) pairs at a time, so that memory stays bounded."""
    points, floor, tile_count, levels, inverse = plan
    nowhere = len(floor)  # a tile whose results are dropped
    width = 2 * batch
    unroll = 4 if len(inverse) <= 4 else 2

    def in_batches(size: int, pairs: Array, count: Array, step: Any, carry: Any) -> Any:
        pairs = jnp.pad(pairs, ((0, 0), (0, -pairs.shape[1] % size)))

        def one(index: Array, carry: Any) -> Any:
            tile, node = lax.dynamic_slice_in_dim(pairs, index * size, size, axis=1, allow_negative_indices=False)
            return step(jnp.where(index * size + jnp.arange(size, dtype=jnp.int32) < count, tile, nowhere), node, carry)

        return lax.fori_loop(0, tiles.ceil_div(count, size), one, carry)

    def open_nodes(depth: int, pairs: Array, count: Array, carry: Any) -> Any:
        if depth == len(levels):
            return in_batches(batch, pairs, count, lambda tile, leaf, carry: visit(tile)(leaf, carry), carry)

        def expand(tile: Array, node: Array, carry: Any) -> Any:
            # With the batch as the last axis, the tests below are one vectorised loop.
            children = jax.tree.map(lambda a: a.swapaxes(-1, -2), _children(levels[depth], node))
            queries = jax.tree.map(lambda a: jnp.moveaxis(a, -1, 0), _children((points, floor), tile))
            blocks = jax.tree.map(lambda a: a.reshape(-1, unroll, *a.shape[1:]), queries)

            def excesses(step: Array) -> list[Array]:
                def pick(array: Array, *index: int) -> Array:
                    start = (step, *(jnp.int32(i) for i in (*index, 0)))
                    sizes = (1,) * (array.ndim - 1) + array.shape[-1:]
                    return lax.dynamic_slice(array, start, sizes, allow_negative_indices=False).ravel()

                rows = (
                    ([pick(blocks[0], u, k) for k in range(len(inverse))], pick(blocks[1], u)) for u in range(unroll)
                )
                return [
                    tiles.larger(_bound(window, slack, point, children, inverse) - floor, -1.0) for point, floor in rows
                ]

            excess = tiles.fold_steps(excesses, jnp.arange(_ROWS // unroll, dtype=jnp.int32), largest=True)
            fan = len(excess)
            kept = tiles.select(((excess >= 0) & (tile < nowhere)).T.ravel(), batch)
            parent, child = jnp.divmod(kept.order.ravel(), fan)
            return open_nodes(depth + 1, jnp.stack([tile[parent], node[parent] * fan + child]), kept.total, carry)

        return in_batches(min(width, pairs.shape[1]), pairs, count, expand, carry)

    roots = jnp.stack([jnp.arange(nowhere, dtype=jnp.int32), jnp.zeros(nowhere, jnp.int32)])
    return open_nodes(0, roots, tile_count, carry)
