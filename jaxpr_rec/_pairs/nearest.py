"""Exact nearest neighbours. As with the sums, each way settles the queries for which it can prove its answer."""

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxpr_rec._core.checks import as_queries, as_samples, require, require_room
from jaxpr_rec._core.data import rows_check
from jaxpr_rec._core.opaque import in_float64
from jaxpr_rec._core.precise import Precise, float_type
from jaxpr_rec._core.report import Status
from jaxpr_rec._core.windows import root
from jaxpr_rec._pairs import direct, tiles, tree
from jaxpr_rec._pairs.problem import Parts, Samples, middle, relative

_LEAF = 16  # samples in a leaf of the tree, and in a group of the search by groups


class _Search(NamedTuple):
    queries: Parts  # (m, d) each
    samples: Parts  # (n, d) each
    origin: Array  # (d,)
    scale: Array  # brings typical distances near 1, where their squares keep float32's range
    k: int
    dtype: Any


Way = Callable[[Array], tuple[Array, Array]]  # some queries' indices -> their neighbours, and which are proven


def nearest(q: Any, x: Any, k: int = 1) -> tuple[Array, Array]:
    """The k samples nearest each query, by Euclidean distance, nearest first.

    The search is exact, and takes n log n time with few features. Samples at equal distances, to the rounding of
    the result, come in no set order. A traced row that is not finite gives NaN and -1: in its own row for a query,
    and everywhere for a sample.

    Args:
        q: Queries, (m, d).
        x: Samples, (n, d).
        k: How many neighbours, at most n.

    Returns:
        Distances, which have derivatives in q and x, and indices into x. Both are (m, k).

    >>> import jaxpr_rec as pr
    >>> distances, indices = pr.nearest([0.75], [0.0, 1.0, 5.0], 2)
    >>> distances.tolist(), indices.tolist()
    ([[0.25, 0.75]], [[1, 0]])
    """
    samples = as_samples(x)
    queries, shape = as_queries(q, samples.shape[1])
    if not hasattr(k, "__index__") or not 1 <= operator.index(k) <= len(samples):
        raise ValueError(f"k must be a whole number from 1 to the number of samples, {len(samples)}, not {k!r}.")
    require_room(f"{len(queries):,} × {k:,} neighbours", 32 * len(queries) * int(k), "Ask for fewer queries at a time.")
    require([rows_check(Status.BAD_SAMPLES, "x", samples), rows_check(Status.BAD_QUERIES, "q", queries)])
    return _nearest(queries, samples, int(k), shape)


@partial(jax.jit, static_argnums=(2, 3))
def _nearest(queries: Precise, samples: Precise, k: int, shape: tuple[int, ...]) -> tuple[Array, Array]:
    dtype, m = float_type(), len(queries)
    if m == 0:
        return jnp.zeros((*shape, k), dtype), jnp.zeros((*shape, k), jnp.int32)
    find = partial(_find, k=k, dtype=dtype)
    indices = in_float64(find, *lax.stop_gradient((samples, queries)), out=jax.ShapeDtypeStruct((m, k), jnp.int32))
    distances = in_float64(
        partial(_distances, dtype=dtype), samples, (queries, indices), out=jax.ShapeDtypeStruct((m, k), dtype)
    )
    return distances.reshape(*shape, k), indices.reshape(*shape, k)


def _distances(samples: Precise, rows: tuple[Precise, Array], dtype: Any) -> Array:
    @jax.checkpoint
    def of_query(row: tuple[Precise, Array]) -> Array:
        offsets = direct.difference(row[0].parts(), samples[row[1]].parts()) * jnp.where(row[1][0] < 0, jnp.nan, 1)
        squares: Any = sum(offsets.T**2) if samples.shape[1] <= 16 else (offsets**2).sum(axis=1)
        return root(squares).astype(dtype)

    m, width = len(rows[1]), rows[1].shape[1] * samples.shape[1]
    return lax.map(of_query, rows, batch_size=min(m, max(1, tiles.scaled(2**18) // width)))


def _find(samples: Precise, queries: Precise, k: int, dtype: Any) -> Array:
    m, (n, d) = len(queries), samples.shape
    origin = middle(Samples(samples))[:, 0]
    spreads = jnp.abs(relative(samples[:: -(-n // 63)].parts(), origin)).max(axis=1)
    typical = jnp.nanmedian(jnp.where(spreads > 0, spreads, jnp.nan))
    search = _Search(queries.parts(), samples.parts(), origin, 1 / jnp.where(typical > 0, typical, 1), k, dtype)
    pending = jnp.isfinite(queries.wide()).all(axis=1) & jnp.isfinite(samples.wide()).all()
    found = jnp.full((m, k), -1, jnp.int32)

    def run(way: Callable[[], Way], size: int, order: Array | None = None) -> None:
        def attempt() -> tuple[Array, Array]:
            chosen, step = tiles.select(pending, size, order), way()

            def add(tile: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
                rows, in_use = chosen.order[tile], tile * size + jnp.arange(size) < chosen.total
                # Spare places repeat the tile's first query, so that they do not widen its box.
                neighbours, proven = step(jnp.where(in_use, rows, rows[0]))
                rows = jnp.where(in_use & proven, rows, m)
                return state[0].at[rows].set(neighbours, mode="drop"), state[1].at[rows].set(False, mode="drop")

            return lax.fori_loop(0, chosen.tiles_in_use, add, (found, pending))

        nonlocal found, pending
        found, pending = tiles.when_any(pending, attempt, (found, pending))

    def batch(work: int, multiple: int = 1) -> int:
        return multiple * tiles.even_size(tiles.ceil_div(m, multiple), max(1, tiles.scaled(2**19) // (work * multiple)))

    together = 2 ** int(math.log2(min(max(_LEAF * m / n, 1), 2 * _LEAF))) if d <= 3 else 1
    beam = _beam_width(k, d, together)
    if m * n * (0.2 + 0.01 * d) > m * beam * _LEAF * (10 if together > 1 else 35) + 400 * n + 2e6:  # in nanoseconds
        leaves = tree.build(_local(search, search.samples).T, _LEAF)
        order = tree.build(_local(search, search.queries).T, together).order.ravel()[:m] if d <= 3 else None
        run(lambda: _by_beam(search, leaves, beam, together), batch(beam * _LEAF, together), order)
        wider = 4 * _beam_width(k, d, 1)
        run(lambda: _by_beam(search, leaves, wider, 1), batch(4 * wider * _LEAF))
    rows = tiles.even_size(m, max(16, min(512, tiles.scaled(2**26, 8) // max(n, 16 * _LEAF * k * d))), 16)
    if d >= 3 and m * n > 2**20:
        run(lambda: _by_groups(search, by_product=True), rows)
    run(lambda: _by_groups(search, by_product=False), min(rows, 32))
    return found


def _local(search: _Search, parts: Parts) -> Array:
    return jnp.clip(relative(parts, search.origin) * search.scale, -1e15, 1e15)


def _squares(search: _Search, queries: Parts, samples: Parts) -> Array:
    """Squared distances from exact differences, between arrays with features last."""
    d = len(search.origin)
    if d > 16:
        return ((direct.difference(queries, samples) * search.scale) ** 2).sum(axis=-1)
    axes = (direct.difference([p[..., k] for p in queries], [p[..., k] for p in samples]) for k in range(d))
    return sum((axis * search.scale) ** 2 for axis in axes)  # type: ignore[return-value]


def _keys(search: _Search, squares: Array) -> Array:
    """Keys that grow as squared distances shrink, finite, and float32 where that is enough: `top_k` is fast on it."""
    return -tiles.smaller(jnp.sqrt(squares), float(jnp.finfo(search.dtype).max) / 2).astype(search.dtype)


def _top(keys: Array, k: int) -> tuple[Array, Array]:
    """`top_k` in the one form that XLA does not turn into a full sort: of a matrix, with its results kept whole."""
    values, where = lax.optimization_barrier(lax.top_k(keys.reshape(-1, keys.shape[-1]), k))
    return values.reshape(*keys.shape[:-1], k), where.reshape(*keys.shape[:-1], k)


def _choose(search: _Search, keys: Array, candidates: Array) -> tuple[Array, Array]:
    """The k best candidates in each row, and the distance of the last. Indices from n up are empty places."""
    best, where = _top(jnp.where(candidates < len(search.samples[0]), keys, -jnp.inf), search.k)
    return jnp.take_along_axis(jnp.broadcast_to(candidates, keys.shape), where, axis=-1), -best[..., -1]


def _beam_width(k: int, d: int, together: int) -> int:
    """About how many leaves meet the balls that hold the neighbours of a tile of queries."""
    if d > 16:
        return 2**30
    ball = math.pi ** (d / 2) / math.gamma(d / 2 + 1)
    radius, side = (1.5 * (k + 2) / ball) ** (1 / d), _LEAF ** (1 / d) + (together ** (1 / d) if together > 1 else 0)
    # Steiner's formula for the volume of a cube grown by a ball.
    volume = sum(
        math.comb(d, j) * side ** (d - j) * radius**j * math.pi ** (j / 2) / math.gamma(j / 2 + 1) for j in range(d + 1)
    )
    return math.ceil(1.2 * volume / _LEAF) + 1


def _by_beam(search: _Search, leaves: tree.Tree, beam: int, together: int) -> Way:
    """Keep the nearest few nodes at each level for each run of queries. No dropped node may be nearer than the kth."""
    points = search.samples[0].T
    levels = list(zip(leaves.extremes(points, None, largest=False), leaves.extremes(points, None, largest=True)))
    members = tuple(leaves.arrange(part.T) for part in search.samples)
    slack = len(search.samples) + len(search.queries) > 2

    def step(rows: Array) -> tuple[Array, Array]:
        queries = tuple(part[rows.reshape(-1, together)] for part in search.queries)
        low, high = (side.T[..., None, None] for side in (queries[0].min(axis=1), queries[0].max(axis=1)))
        nodes, dropped = jnp.zeros((len(queries[0]), 1), jnp.int32), jnp.full(len(queries[0]), jnp.inf, search.dtype)
        for node_low, node_high in levels:
            fan = node_low.shape[-1]
            gaps = tree.gaps(low, high, node_low[:, nodes], node_high[:, nodes], slack) * search.scale
            squares = jnp.reshape(sum(gaps * gaps), (len(nodes), -1))
            nodes = (nodes[..., None] * fan + jnp.arange(fan, dtype=jnp.int32)).reshape(squares.shape)
            if nodes.shape[1] > beam:
                keys, where = _top(jnp.where(squares < jnp.inf, _keys(search, squares), -jnp.inf), beam + 1)
                nodes, dropped = jnp.take_along_axis(nodes, where[:, :-1], axis=1), jnp.minimum(dropped, -keys[:, -1])
        samples = tuple(jnp.moveaxis(lax.collapse(part[:, nodes], -2), 0, -1)[:, None] for part in members)
        keys = _keys(search, _squares(search, tuple(part[:, :, None] for part in queries), samples))
        neighbours, last = _choose(search, keys, lax.collapse(leaves.order[nodes], -2)[:, None])
        return neighbours.reshape(len(rows), -1), ((last <= dropped[:, None]) & (last < jnp.inf)).ravel()

    return step


def _by_groups(search: _Search, by_product: bool) -> Way:
    """Meet every sample, keeping only the best of each group, then look inside the best groups.

    The k nearest lie in the k best groups. A matrix product's rounding blurs that, so it keeps spare groups, and
    no dropped group may be within its error of the kth.
    """
    (n, d), k = search.samples[0].shape, search.k
    keep = k + 6 if by_product else k
    lanes = tiles.even_size(tiles.ceil_div(n, _LEAF), tiles.scaled(128 if by_product else max(8, 2**11 // d)))
    index = tiles.cut(jnp.arange(n, dtype=jnp.int32), _LEAF * lanes, n).reshape(-1, _LEAF, lanes)
    if by_product:
        x = _local(search, search.samples).astype(search.dtype)
        norms = (x * x).sum(axis=1, keepdims=True)
        nobody = jnp.zeros((1, d + 1), x.dtype).at[0, d].set(jnp.finfo(x.dtype).min)
        blocks: Any = jnp.vstack([jnp.hstack([2 * x, -norms]), nobody])[index]
    else:
        blocks = tuple(part.at[index].get(mode="clip") for part in search.samples)
    members = index.swapaxes(1, 2).reshape(-1, _LEAF)

    def step(rows: Array) -> tuple[Array, Array]:
        queries = tuple(part[rows] for part in search.queries)
        q = _local(search, queries).astype(search.dtype)

        def best_of_groups(block: tuple[Any, Array]) -> Array:
            if by_product:  # |q|² - distance²
                keys = jnp.matmul(
                    block[0].reshape(-1, d + 1), jnp.vstack([q.T, jnp.ones_like(q[:, 0])]), precision="highest"
                )
            else:
                keys = _keys(search, _squares(search, queries, tuple(part[:, :, None] for part in block[0])))
                keys = jnp.where(block[1][..., None] < n, keys, -jnp.inf)
            return jax.tree.reduce(tiles.larger, list(keys.reshape(_LEAF, lanes, -1)))

        groups, dropped = _best_rows(lax.collapse(lax.map(best_of_groups, (blocks, index)), 0, 2), keep)
        candidates = lax.collapse(members.at[groups].get(mode="fill", fill_value=n), 1)
        samples = tuple(part.at[candidates].get(mode="clip") for part in search.samples)
        neighbours, last = _choose(
            search, _keys(search, _squares(search, tuple(p[:, None] for p in queries), samples)), candidates
        )
        if not by_product:
            return neighbours, jnp.ones(len(rows), bool)
        size = jnp.linalg.norm(q.astype(jnp.float64), axis=1)
        error = (d + 8) * float(jnp.finfo(search.dtype).eps) / 2 * (2 * size + last) ** 2
        return neighbours, (last == 0) | (size < 1e14) & (last.astype(jnp.float64) ** 2 + error <= size**2 - dropped)

    return step


def _best_rows(keys: Array, keep: int) -> tuple[Array, Array]:
    """For each column: the rows of the `keep` largest keys, and a key that none of the other rows exceeds."""
    count, columns = keys.shape
    if count <= keep:
        return jnp.broadcast_to(jnp.arange(count, dtype=jnp.int32), (columns, count)), jnp.full(columns, -jnp.inf)
    rows = jnp.arange(count, dtype=jnp.int32)[None]
    if count > 4 * _LEAF * keep:  # the same idea again, as `top_k` is slower than a maximum
        groups = jnp.pad(keys, ((0, -count % _LEAF), (0, 0)), constant_values=-jnp.inf).reshape(-1, _LEAF, columns)
        best, _ = _best_rows(groups.max(axis=1), keep)
        rows = lax.collapse(best[..., None] * _LEAF + jnp.arange(_LEAF, dtype=jnp.int32), 1)
        keys = keys.at[rows.T, jnp.arange(columns)].get(mode="fill", fill_value=-math.inf)
    top, where = _top(keys.T, keep)
    return jnp.take_along_axis(rows, where, axis=1), top[:, -1]
