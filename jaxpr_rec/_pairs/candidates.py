"""The search for neighbours. Each way offers some samples to each query, with a bound on how near the others are.

As with the sums, a way settles the queries for which that bound proves the answer, and leaves the rest to the next.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxpr_rec._core.opaque import platform
from jaxpr_rec._core.precise import Precise
from jaxpr_rec._pairs import direct, tiles, tree
from jaxpr_rec._pairs.problem import Parts, Samples, middle, relative
from jaxpr_rec._pairs.selection import least

_LEAF = 16  # samples in a group of the search by products
_SPARE_GROUPS = 6
_FUSED = 8  # features


class Search(NamedTuple):
    queries: Parts  # (m, d) each
    samples: Parts  # (n, d) each
    live: Array | None  # (n,): the others are absent
    skip: Array | None  # (m,): the sample that each query leaves out
    origin: Array  # (d,)
    scale: Array  # brings typical distances near 1, where their squares keep float32's range
    k: int  # no query needs more neighbours, unless they tie
    dtype: Any

    @classmethod
    def of(cls, samples: Precise, queries: Precise, k: int, dtype: Any, live: Any = None, skip: Any = None) -> "Search":
        origin, parts, stride = middle(Samples(samples), live)[:, 0], samples.parts(), -(-len(samples) // 63)
        if live is not None:
            is_usable = jnp.isfinite(parts[0]).all(axis=1, keepdims=True)
            parts = tuple(jnp.where(is_usable, part, other) for part, other in zip(parts, (origin, jnp.zeros(()))))
        spreads = jnp.abs(relative(tuple(part[::stride] for part in parts), origin)).max(axis=1)
        is_telling = spreads > 0 if live is None else (spreads > 0) & live[::stride]
        typical = jnp.sort(jnp.where(is_telling, spreads, jnp.inf))[is_telling.sum() // 2]
        widest = jnp.abs(relative(parts, origin)).max(where=None if live is None else live[:, None], initial=0)
        typical = jnp.where(is_telling.any(), typical, jnp.where(widest > 0, widest, 1))
        return cls(queries.parts(), parts, live, skip, origin, 1 / typical, k, dtype)

    @property
    def leaf(self) -> int:
        """Samples in a leaf of the tree. Few neighbours lie in a ball that is small beside a large leaf."""
        return 8 if self.k <= 24 else 16

    def local(self, parts: Parts) -> Array:
        return jnp.clip(jnp.nan_to_num(relative(parts, self.origin) * self.scale, nan=jnp.inf), -1e15, 1e15)

    def root(self, squares: Array) -> Array:
        """Finite, and float32 where that is enough."""
        return tiles.smaller(jnp.sqrt(squares), float(jnp.finfo(self.dtype).max) / 2).astype(self.dtype)

    def distances(self, rows: Array, samples: Parts, index: Array) -> Array:
        """Scaled, from exact differences, and infinite at a sample that does not count. See `Offer` for the shapes."""
        queries, (n, d) = [part[rows][..., None, :] for part in self.queries], self.samples[0].shape
        if d > 16:
            squares: Any = ((direct.difference(queries, samples) * self.scale) ** 2).sum(axis=-1)
        else:
            axes = (direct.difference([p[..., k] for p in queries], [p[..., k] for p in samples]) for k in range(d))
            squares = sum((axis * self.scale) ** 2 for axis in axes)
        counts = index < n if self.live is None else self.live.at[index].get(mode="fill", fill_value=False)
        if self.skip is not None:
            counts = counts & (index != self.skip[rows][..., None])
        return jnp.where(counts, self.root(squares), jnp.inf)


class Offer(NamedTuple):
    """For g runs of t queries, c candidates that each run shares."""

    distances: Array  # (g, t, c)
    rows: Array  # (g, 1, c). From n up are empty places.
    floor: Array  # (g, t, 1), or broadcast to it: no other sample is nearer


Way = Callable[[Array], Offer]  # of some queries' indices
Pick = Callable[[Offer], tuple[Any, Array]]  # arrays of (g, t, ...), and whether the floor proves them: (g, t, 1)


def settle(search: Search, pick: Pick, found: Any) -> Any:
    """`found`, with what `pick` makes of its candidates in the row of each query that is finite."""
    m, (n, d), k = len(search.queries[0]), search.samples[0].shape, search.k
    pending = jnp.isfinite(search.queries[0]).all(axis=1) & jnp.isfinite(search.samples[0]).all()

    def run(way: Callable[[], Way], size: int, order: Array | None = None) -> None:
        def attempt() -> tuple[Any, Array]:
            chosen, offer = tiles.select(pending, size, order), way()

            def add(tile: Array, state: tuple[Any, Array]) -> tuple[Any, Array]:
                rows, in_use = chosen.order[tile], tile * size + jnp.arange(size) < chosen.total
                # Spare places repeat the tile's last query, so that they do not widen the box of its run.
                picked, is_proven = pick(offer(jnp.where(in_use, rows, rows[in_use.sum() - 1])))
                rows = jnp.where(in_use & is_proven.ravel(), rows, m)
                new = (jax.tree.map(lambda a: lax.collapse(a, 0, 2), picked), False)
                return jax.tree.map(lambda old, new: old.at[rows].set(new, mode="drop"), state, new)

            return lax.fori_loop(0, chosen.tiles_in_use, add, (found, pending))

        nonlocal found, pending
        found, pending = tiles.when_any(pending, attempt, (found, pending))

    def batch(work: int, multiple: int = 1) -> int:
        return multiple * tiles.even_size(tiles.ceil_div(m, multiple), max(1, tiles.scaled(2**19) // (work * multiple)))

    if m * n * d <= 2**21:
        picked, _ = pick(by_everything(search)(jnp.arange(m)))
        return jax.tree.map(lambda old, new: jnp.where(pending, new[0].T, old.T).T, found, picked)
    # Costs are in nanoseconds for each query.
    by_all, by_products = n * (1.2 + 0.1 * d), n * (0.2 + 0.01 * d) + (k + _SPARE_GROUPS) * _LEAF * (4 + 0.5 * d)
    by_tree, together = min((_beam_cost(search, 2**i), 2**i) for i in range(7))
    has_tree = by_tree + (400 * n + 2e6) / m < (min(by_all, by_products) if d > 1 else by_all)
    if has_tree:
        leaves, width = tree.build(search.local(search.samples).T, search.leaf), _beam_width(search, 1) * search.leaf
        order = tree.build(search.local(search.queries).T, together).order.ravel()[:m] if together > 1 else None
        run(
            lambda: by_beam(search, leaves, together, 1),
            batch(_beam_width(search, together) * search.leaf, together),
            order,
        )
        run(lambda: by_beam(search, leaves, 1, 4), batch(16 * width))
        if d <= 3 and (widening := n // (32 * width)) > 8:  # for outliers, and for samples with many ties
            run(lambda: by_beam(search, leaves, 1, widening), batch(n // 8))
    if d > (3 if has_tree else 1) and by_products < by_all:
        rows = tiles.even_size(m, max(16, min(512, tiles.scaled(2**26, 8) // max(n, 16 * _LEAF * k * d))), 16)
        run(lambda: by_product(search, rows), rows)
    run(lambda: by_everything(search), batch(4 * n * tiles.ceil_div(d, 16)))
    return found


def _beam_width(search: Search, together: int, node: int | None = None) -> int:
    """About how many nodes of so many samples meet the balls that hold the neighbours of a run of queries."""
    m, (n, d) = len(search.queries[0]), search.samples[0].shape
    if d > 16:
        return 2**30
    node = node or search.leaf
    radius = ((search.k + 2 * math.sqrt(search.k) + 2) / math.exp(log_ball_volume(d))) ** (1 / d)
    side = node ** (1 / d) + (together * n / m) ** (1 / d) * (together - 1) / (together + 1)
    # Steiner's formula for the volume of a cube grown by a ball.
    volume = sum(math.comb(d, j) * side ** (d - j) * radius**j * math.exp(log_ball_volume(j)) for j in range(d + 1))
    return 8 * math.ceil((1.6 * volume / node + 1) / 8)


def _beam_cost(search: Search, together: int) -> float:
    d = search.samples[0].shape[1]
    return _beam_width(search, together) * search.leaf * (1.5 + (3 + 3 * d) / together) + (400 if together > 1 else 0)


def log_ball_volume(d: int) -> float:
    return d / 2 * math.log(math.pi) - math.lgamma(d / 2 + 1)


def _levels(search: Search, leaves: tree.Tree, together: int, widening: int) -> list[tuple[Array, Array, int]]:
    """The boxes, (d, parents, fan), and the beam at each level that is worth a choice."""
    lows, highs = (leaves.extremes(search.samples[0].T, search.live, largest) for largest in (False, True))
    levels, parents, kept = [], 1, 1
    for low, high, fan_below in zip(lows, highs, (*leaves.fans[1:], math.inf)):
        count = low[0].size
        beam = widening * _beam_width(search, together, leaves.order.size // count)
        if kept * count // parents * fan_below > max(640, 2 * beam * fan_below) or fan_below == math.inf:
            levels.append((low.reshape(len(low), parents, -1), high.reshape(len(low), parents, -1), beam))
            parents, kept = count, min(beam, kept * count // parents)
    return levels


def by_beam(search: Search, leaves: tree.Tree, together: int, widening: int) -> Way:
    """Keep the nearest few nodes at each level of the tree, for each run of queries."""
    levels = _levels(search, leaves, together, widening)
    members = tuple(leaves.arrange(part.T) for part in search.samples)
    slack, is_hot = len(search.samples) + len(search.queries) > 2, widening > 4 or (together < 8 and widening == 1)

    def offer(rows: Array) -> Offer:
        rows = rows.reshape(-1, together)
        queries = search.queries[0][rows]
        low, high = (side.T[..., None, None] for side in (queries.min(axis=1), queries.max(axis=1)))
        nodes, floor = jnp.zeros((len(rows), 1), jnp.int32), jnp.full((len(rows), 1), jnp.inf, search.dtype)
        for node_low, node_high, beam in levels:
            fan = node_low.shape[-1]
            gaps = tree.gaps(low, high, node_low[:, nodes], node_high[:, nodes], slack) * search.scale
            squares = jnp.reshape(sum(gaps * gaps), (len(nodes), -1))
            nodes = (nodes[..., None] * fan + jnp.arange(fan, dtype=jnp.int32)).reshape(squares.shape)
            if nodes.shape[1] > beam:
                places, last = least(jnp.where(squares < jnp.inf, search.root(squares), jnp.inf), beam, is_hot)
                nodes, floor = jnp.take_along_axis(nodes, places, axis=1, mode="clip"), jnp.minimum(floor, last)
        samples = tuple(jnp.moveaxis(lax.collapse(part[:, nodes], -2), 0, -1)[:, None] for part in members)
        index = lax.collapse(leaves.order[nodes], -2)[:, None]
        # What is so far from the run's box is farther still from a query deep inside it.
        depth = jnp.minimum(queries - queries.min(axis=1, keepdims=True), queries.max(axis=1, keepdims=True) - queries)
        depth = jnp.zeros(()) if slack or together == 1 else 0.99 * search.scale * depth.min(axis=-1, keepdims=True)
        floor = jnp.where(floor[:, None] > 0, floor[:, None] + depth, 0).astype(search.dtype)
        return Offer(search.distances(rows, samples, index), index, floor)

    return offer


def by_product(search: Search, rows_at_once: int) -> Way:
    """Meet every sample in a matrix product, keep only the best of each group, and offer the best groups.

    The k nearest lie in the k best groups. The product's rounding blurs that, so it keeps spare groups.
    """
    n, d = search.samples[0].shape
    lanes = tiles.even_size(tiles.ceil_div(n, _LEAF), tiles.scaled(2**16) // rows_at_once)
    index = jnp.arange(n, dtype=jnp.int32)
    index = tiles.cut(index if search.live is None else jnp.where(search.live, index, n), _LEAF * lanes, n)
    index = index.reshape(-1, _LEAF, lanes)
    x = search.local(search.samples).astype(search.dtype)
    nobody = jnp.zeros((1, d + 1), x.dtype).at[0, d].set(jnp.finfo(x.dtype).max / 4)
    blocks = jnp.vstack([jnp.hstack([-2 * x, (x * x).sum(axis=1, keepdims=True)]), nobody])[index]
    members = index.swapaxes(1, 2).reshape(-1, _LEAF)

    def offer(rows: Array) -> Offer:
        q = search.local(tuple(part[rows] for part in search.queries)).astype(search.dtype)
        norms, right = (q * q).sum(axis=1), jnp.vstack([q.T, jnp.ones_like(q[:, 0])])

        def best_of_groups(block: Array) -> Array:
            if d <= _FUSED and platform() == "cpu":  # written out, so short a product never goes through memory
                products = [sum((x[:, i, None] * right[i] for i in range(d)), x[:, d, None]) for x in block]
            else:
                products = list(jnp.matmul(lax.collapse(block, 0, 2), right).reshape(_LEAF, lanes, -1))
            return tiles.larger(jax.tree.reduce(tiles.smaller, products) + norms, 0)

        groups, square = _least_rows(lax.collapse(lax.map(best_of_groups, blocks), 0, 2), search.k + _SPARE_GROUPS)
        candidates = lax.collapse(members.at[groups].get(mode="fill", fill_value=n), 1)[:, None]
        samples = tuple(part.at[candidates].get(mode="clip") for part in search.samples)
        size, square = jnp.sqrt(norms.astype(jnp.float64))[:, None], square.astype(jnp.float64)
        error = (d + 8) * float(jnp.finfo(search.dtype).eps) / 2 * (2 * size + jnp.sqrt(square)) ** 2
        floor = jnp.where(size < 1e14, jnp.sqrt(tiles.larger(square - error, 0)), 0)  # `local` clips larger ones
        floor = jnp.where(square < jnp.inf, floor, jnp.inf)
        return Offer(search.distances(rows[:, None], samples, candidates), candidates, floor[:, None].astype(x.dtype))

    return offer


def _least_rows(values: Array, keep: int) -> tuple[Array, Array]:
    """For each column: the rows of the `keep` least values, and a value that none of the other rows is below."""
    count, columns = values.shape
    rows = jnp.arange(count, dtype=jnp.int32)[None]
    if count <= keep:
        return jnp.broadcast_to(rows, (columns, count)), jnp.full((columns, 1), jnp.inf, values.dtype)
    if count > 4 * _LEAF * keep:  # the same idea again
        groups = jnp.pad(values, ((0, -count % _LEAF), (0, 0)), constant_values=jnp.inf).reshape(-1, _LEAF, columns)
        best, _ = _least_rows(groups.min(axis=1), keep)
        rows = lax.collapse(best[..., None] * _LEAF + jnp.arange(_LEAF, dtype=jnp.int32), 1)
        values = values.at[rows.T, jnp.arange(columns)].get(mode="fill", fill_value=math.inf)
    places, last = least(values.T, keep)
    return jnp.take_along_axis(rows, places, axis=1, mode="clip"), last


def by_everything(search: Search) -> Way:
    """The way that is always right."""
    n = len(search.samples[0])
    index = jnp.arange(n + -n % _LEAF, dtype=jnp.int32)[None, None]
    samples = tuple(jnp.pad(part, ((0, -n % _LEAF), (0, 0))) for part in search.samples)
    floor = jnp.full((1, 1, 1), jnp.inf, search.dtype)
    return lambda rows: Offer(search.distances(rows[None], samples, index), index, floor)
