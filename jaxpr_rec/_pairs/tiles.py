"""Reductions over pairs, tile by tile.

Queries are rows and samples are columns. Both are cut into tiles, as pytrees of arrays shaped (..., tiles, size).
A walk says which pairs of tiles to visit, and a tile function reduces each pair to a result for its rows.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxpr_rec._core import tuning
from jaxpr_rec._core.opaque import Call, Role, platform
from jaxpr_rec._core.pytree import rebuilder

Visit = Callable[[Array], Callable[[Array, Any], Any]]  # visit(row tiles)(column tiles, carry) -> carry


class Walk(NamedTuple):
    """`run(plan, visit, carry)` visits pairs of tiles: one pair at a time, or vectors of them."""

    run: Callable[[Any, Visit, Any], Any]
    plan: Any


class Selection(NamedTuple):
    """Chosen entries, moved to the front so that loops can stop after them."""

    order: Array  # (tiles, size): the entry in each place, and 0 in places past `total`
    place: Array  # where each chosen entry went
    total: Array

    @property
    def tiles_in_use(self) -> Array:
        return lax.div(self.total + (self.order.shape[1] - 1), np.int32(self.order.shape[1]))

    @property
    def in_use(self) -> Array:
        return jnp.arange(self.order.size).reshape(self.order.shape) < self.total

    @property
    def shape(self) -> tuple[int, ...]:
        return self.order.shape

    def take(self, tree: Any) -> Any:
        """From (..., entries) to (..., tiles, size)."""
        return jax.tree.map(lambda a: jnp.take(a, self.order, axis=-1, mode="clip"), tree)

    def restore(self, tiled: Array) -> Array:
        """Back again. Entries that were not chosen get arbitrary values."""
        return jnp.take(lax.collapse(tiled, -2), self.place, axis=-1, mode="clip")


class Everything(NamedTuple):
    """The selection of all entries, as they are and not in tiles."""

    shape: tuple[int, ...]

    def take(self, tree: Any) -> Any:
        return tree

    def restore(self, array: Array) -> Array:
        return array


@dataclasses.dataclass(frozen=True)
class Shape:
    """A tile of `rows` queries by `steps` × `unroll` × `lanes` samples.

    Each step adds `unroll` terms to each of `lanes` × `rows` accumulators. That is a plain elementwise
    loop, which XLA fuses, vectorises and spreads over cores. A reduction in its place gets none of the three.
    """

    rows: int
    steps: int
    unroll: int
    lanes: int

    @property
    def columns(self) -> int:
        return self.steps * self.unroll * self.lanes


def ceil_div(a: Any, b: int) -> Any:
    return (a + b - 1) // b


def even_size(total: int, most: int, multiple: int = 1) -> int:
    """A piece size of about `most` at most that leaves little padding."""
    size = ceil_div(total, ceil_div(total, most))
    return ceil_div(size, multiple) * multiple if size > multiple else size


def scaled(size: int, factor: int = 64) -> int:
    """A step's size on CPU, grown for an accelerator, where each step is a kernel launch and must be long."""
    return size if platform() == "cpu" else max(size, int(size * factor * tuning.current().tile_scale))


def tile_shape(m: int, n: int, *, rows: int, unroll: int, pairs: int, steps: int = 64) -> Shape:
    """The shape that suits the platform and the sizes, given a CPU's best rows in a tile and pairs in a step."""
    pairs = scaled(pairs)
    if platform() != "cpu":  # the host decides after each row tile whether to go on, so few samples need tall tiles
        rows = max(8 * rows, pairs // max(n, 64))
    rows = ceil_div(even_size(m, rows), 16) * 16
    unroll = max(1, min(unroll, n // 64, m * n // 2**15))
    # A loop of one step would be inlined, and fused into the slow reduction that follows it.
    lanes = even_size(
        ceil_div(n, min(2, steps) * unroll), max(1, pairs // (rows * unroll)), min(8, max(1, pairs // (rows * unroll)))
    )
    # Few steps keep float32 sums short. Tiles are added up in float64.
    steps = even_size(ceil_div(n, unroll * lanes), steps)
    return Shape(rows, steps, unroll, lanes)


def select(chosen: Array, size: int, among: Array | None = None) -> Selection:
    """Gather the chosen entries into tiles of `size`, in the order of the permutation `among` if there is one."""
    entries = jnp.arange(len(chosen), dtype=jnp.int32)
    places = ceil_div(len(chosen), size) * size
    listed = chosen if among is None else chosen[among]
    place = jnp.cumsum(listed, dtype=jnp.int32) - 1
    order = jnp.zeros(places, jnp.int32)
    order = order.at[jnp.where(listed, place, places)].set(entries if among is None else among, mode="drop")
    count = place[-1] + 1
    return Selection(order.reshape(-1, size), place if among is None else place.at[among].set(place), count)


def cut(array: Array, size: int, fill: Any = None) -> Array:
    """From (..., entries) to (..., tiles, size), padded with `fill`, or else with the first entry."""
    padding = (*array.shape[:-1], -array.shape[-1] % size)
    filler = jnp.broadcast_to(lax.stop_gradient(array[..., :1]) if fill is None else fill, padding).astype(array.dtype)
    return jnp.concatenate([array, filler], axis=-1).reshape(*array.shape[:-1], -1, size)


def piece(rows: Any, first: Array, size: int) -> tuple[Any, Array]:
    """`size` rows of each array, read in place, and their indices. A last piece starts early, before `first`."""
    start = jnp.minimum(first, len(jax.tree.leaves(rows)[0]) - size)
    picked = jax.tree.map(lambda a: lax.dynamic_slice_in_dim(a, start, size, allow_negative_indices=False), rows)
    return picked, start + jnp.arange(size, dtype=start.dtype)


def every_pair(row_tiles: Any, column_tiles: int = 1) -> Walk:
    """Each of the first row tiles, whose number may be traced, with every column tile."""

    def run(count: Array, visit: Visit, carry: Any) -> Any:
        def along_row(row: Array, carry: Any) -> Any:
            return lax.fori_loop(np.int32(0), np.int32(column_tiles), visit(row), carry)

        return lax.fori_loop(0, count, along_row, carry)

    return Walk(run, jnp.asarray(row_tiles, jnp.int32))


def over_pairs(
    walk: Walk | None,
    tile: Callable[[Any, Any, Any], Array],
    rows: Any,
    columns: Any,
    whole: Any = None,
    *,
    out: tuple[int, ...],
    role: Role = Role.ROWS,
    largest: bool = False,
) -> Array:
    """The float64 sum, or maximum, of `tile(rows, columns, whole)` over the pairs of tiles that `walk` visits.

    The sum has derivatives of any order, and each is again one walk: nothing is kept from tile to tile.
    `tile` must not close over traced values. `out` is the shape of the result, which is tiled as `role` says.
    With no walk, the rows and the columns are one tile each and have no axis of tiles.
    """
    if walk is None:
        return tile(rows, columns, whole).astype(jnp.float64)
    groups = (lax.stop_gradient(walk.plan), rows, columns, whole)
    leaves, plan_size = jax.tree.leaves(groups), len(jax.tree.leaves(walk.plan))
    rebuild, rebuild_plan = rebuilder(groups), rebuilder(walk.plan)
    kinds = (Role.WHOLE, Role.ROWS, Role.COLUMNS, Role.WHOLE)

    def drive(call: Call, arguments: Sequence[Array]) -> Sequence[Array]:
        def cut_out(arrays: Sequence[Array], role: Role, at: Array) -> list[Array]:
            return [_tile_of(array, at) if kind is role else array for array, kind in zip(arrays, call.roles)]

        def visit(row: Array) -> Callable[[Array, Any], Any]:
            # Cut here, outside the loop over columns: XLA does not always vectorise a loop with the cut fused in.
            with_rows = cut_out(arguments, Role.ROWS, row)

            def meet(column: Array, totals: Any) -> Any:
                at = {Role.ROWS: row, Role.COLUMNS: column, Role.WHOLE: None}
                results = call.function(*cut_out(with_rows, Role.COLUMNS, column))
                return [_merge(old, new, at[kind], largest) for old, new, kind in zip(totals, results, call.out_roles)]

            return meet

        start = [jnp.full(t.shape, -jnp.inf if largest else 0, t.dtype) for t in call.out_types]
        return walk.run(rebuild_plan(arguments[:plan_size]), visit, start)

    call = Call(
        lambda *pieces: [tile(*rebuild(pieces)[1:]).astype(jnp.float64)],
        tuple(kind for kind, group in zip(kinds, groups) for _ in jax.tree.leaves(group)),
        (role,),
        (jax.ShapeDtypeStruct(out, jnp.float64),),
        drive,
    )
    return call(*leaves)[0]


def fold(term: Callable[[Any, Any], Array], rows: Any, columns: Any, shape: Shape, largest: bool = False) -> Array:
    """The sum, or maximum, of an elementwise `term(rows, columns)` over a tile's columns."""
    # The queries are the contiguous axis, unless there are too few to fill a vector.
    across, along = (-2, -1) if shape.rows >= 16 else (-1, -2)
    rows = jax.tree.map(lambda a: jnp.expand_dims(a, across), rows)

    def terms(block: Any) -> list[Array]:
        def column(u: int) -> Any:
            return jax.tree.map(
                lambda a: jnp.expand_dims(a[..., u * shape.lanes : (u + 1) * shape.lanes], along), block
            )

        return [term(rows, column(u)) for u in range(shape.unroll)]

    is_loop = shape.steps * shape.unroll > 1
    total = fold_steps(terms, in_steps(columns, shape), largest) if is_loop else terms(columns)[0]
    return total.max(across) if largest else total.sum(across)


def in_steps(columns: Any, shape: Shape) -> Any:
    """From (..., columns) to (steps, ..., columns in a step)."""
    return jax.tree.map(lambda a: jnp.moveaxis(a.reshape(*a.shape[:-1], shape.steps, -1), -2, 0), columns)


def fold_steps(terms: Callable[[Any], Sequence[Array]], blocks: Any, largest: bool = False) -> Array:
    """The elementwise sum, or maximum, of the arrays that `terms` makes of each block."""
    combine = larger if largest else jnp.add
    step = jax.jit(lambda block: functools.reduce(combine, terms(block)), inline=True)  # traced once, used twice
    like = step.eval_shape(jax.tree.map(lambda a: a[0], blocks))
    start = jnp.full(like.shape, -jnp.inf if largest else 0, like.dtype)
    return lax.scan(lambda total, block: (combine(total, step(block)), None), start, blocks)[0]


def smaller(a: Any, b: Any) -> Array:
    return jnp.where(a < b, a, b)


def larger(a: Any, b: Any) -> Array:
    """One instruction, where `jnp.maximum` takes four to pass NaN on. A NaN in `a` gives `b`."""
    return jnp.where(a > b, a, b)


def when_any(chosen: Array, function: Callable[[], Any], otherwise: Any) -> Any:
    """`function()`, at no cost when nothing is chosen."""
    return lax.cond(chosen.any(), function, lambda: otherwise)


def _tile_of(array: Array, at: Array) -> Array:
    if at.ndim:
        return jnp.take(array, at, axis=-2, mode="clip")
    return lax.dynamic_index_in_dim(array, at, array.ndim - 2, keepdims=False, allow_negative_indices=False)


def _merge(total: Array, result: Array, at: Array | None, largest: bool) -> Array:
    if at is None:
        return total + result
    if at.ndim:
        return (
            total.at[..., at, :].max(result, mode="drop") if largest else total.at[..., at, :].add(result, mode="drop")
        )
    merged = (larger if largest else jnp.add)(result, _tile_of(total, at))
    return lax.dynamic_update_index_in_dim(total, merged, at, total.ndim - 2, allow_negative_indices=False)
