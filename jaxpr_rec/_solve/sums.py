"""Sums of rows and of their products, class by class, from one pass in float64."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxpr_rec._core.data import Data
from jaxpr_rec._core.meshes import is_in_host_memory, is_spread
from jaxpr_rec._core.opaque import is_eager
from jaxpr_rec._core.precise import Precise, as_precise
from jaxpr_rec._core.sizes import padded
from jaxpr_rec._core.wide import block_rows, wide
from jaxpr_rec._solve.order import argsort

# Of the scatter about the class means: its pooled diagonal, the pooled matrix, or a matrix for each class.
Detail = Literal["diagonal", "pooled", "classes"]

_ALIGNMENT = 64  # bytes: on a CPU, JAX reads an array that starts at a multiple of this where it lies
_MARGIN = 16  # numbers, which is at least that many bytes


class Anchors(NamedTuple):
    """Sums about a sample of each class lose few digits, and are exactly 0 where the class is constant."""

    rows: Precise  # (c, d): the heaviest row of each class
    weights: Precise  # (c,): their weights


class Sums(NamedTuple):
    weights: Any  # (c,). This and the rest are in units of the weight of each class's anchor.
    squared_weights: Any  # (c,)
    first: Any  # (c, d)
    second: Any  # (d,), (d, d) or (c, d, d). When it is pooled, in units of the largest weight.


def summarize(data: Data, detail: Detail, finish: Callable[..., Any], *more: Any) -> Any:
    """`finish(sums, anchors, status, *more)` in float64. Call it from plain Python. Host data is never copied whole."""
    size = block_rows(data.x.shape[1])
    if len(data.x) <= size or not is_eager(data) or not all(map(is_in_host_memory, jax.tree.leaves(data))):
        return _at_once(data, *more, detail=detail, finish=finish)
    return _finished(*_sums_from_host(jax.tree.map(np.asarray, data), detail, size), data.status, *more, finish=finish)


def sums_inside(data: Data, detail: Detail) -> tuple[Sums, Anchors]:
    """For use inside `in_float64`."""
    anchors = anchors_of(data)

    def of_block(block: Data) -> Sums:
        n, c = len(block.x), block.n_classes
        if detail != "classes" or c == 1 or n < 256 * c or is_spread(block):
            return _sums(block, anchors, detail)
        rows, is_live = _tiles(argsort(block.index), jnp.bincount(block.index, length=c), _tile_rows(n, c), jnp)
        return _sums_of_tiles(block.rows(lambda array: array[rows.ravel()]), is_live, anchors)

    return sum_over_blocks(of_block, data), anchors


def anchors_of(data: Data) -> Anchors:
    """For use inside `in_float64`."""
    n, c, classes, weights = len(data.x), data.n_classes, data.classes(), lax.stop_gradient(data.row_weights())
    if c == 1:
        most, heaviest = weights.max()[None], jnp.atleast_1d(data.heaviest())
    else:
        most = jnp.zeros(c).at[classes].max(weights)
        heaviest = jnp.full(c, n - 1).at[classes].min(jnp.where(weights == most[classes], jnp.arange(n), n - 1))

    def pick(rows: Array) -> Array:
        if not is_spread(rows):
            return rows[heaviest]
        # To slice rows out, XLA would gather them all.
        return jax.vmap(lambda row: jnp.where(jnp.arange(n) == row, rows.T, 0).sum(-1, rows.dtype).T)(heaviest)

    return Anchors(jax.tree.map(pick, lax.stop_gradient(data.x)), Precise(most))


def sum_over_blocks(function: Callable[[Data], Any], data: Data, size: int | None = None) -> Any:
    """The sum of `function` over blocks of rows, in the memory of one block. For use inside `in_float64`."""
    n, size = len(data.x), size or block_rows(data.x.shape[1])
    if n <= size or is_spread(data):  # the compiler divides one sum among devices, but would gather for a loop
        return function(data)

    @jax.checkpoint
    def of_block(start: Array) -> Any:
        return function(data.rows(lambda rows: lax.dynamic_slice_in_dim(rows, start, size)))

    first = n % size or size
    total = function(data.rows(lambda rows: rows[:first]))
    starts = jnp.arange(first, n, size)
    return lax.scan(lambda total, start: (jax.tree.map(jnp.add, total, of_block(start)), None), total, starts)[0]


@wide
def _at_once(data: Data, *more: Any, detail: Detail, finish: Callable[..., Any]) -> Any:
    return finish(*sums_inside(data, detail), data.status, *more)


@wide
def _finished(sums: Sums, *rest: Any, finish: Callable[..., Any]) -> Any:
    return finish(Sums(*(part.wide() for part in sums)), *rest)


def _sums(data: Data, anchors: Anchors, detail: str, is_live: Any = True) -> Sums:
    c, classes, heaviest = data.n_classes, data.classes(), _positive(anchors.weights.wide())
    of_row = (lambda table: table[0]) if c == 1 else (lambda table: table[classes])
    offsets = jnp.where(jnp.asarray(is_live)[..., None], data.offsets(of_row(anchors.rows.wide())), 0)
    weights = data.row_weights() * is_live / of_row(heaviest)
    members = jax.nn.one_hot(classes, c, dtype=float, axis=0) * weights
    if detail == "classes":
        second = jnp.einsum("cn,nd,ne->cde", members, offsets, offsets)
    else:
        largest = _positive(anchors.weights.wide().max())
        weighted = offsets if data.weights is None else offsets * (data.row_weights() / largest)[:, None]
        second = weighted.T @ offsets if detail == "pooled" else (weighted * offsets).sum(axis=0)
    return Sums(members.sum(axis=1), members @ weights, members @ offsets, second)


def _sums_of_tiles(data: Data, is_live: Array, anchors: Anchors) -> Sums:
    """Rows that `_tiles` has arranged are multiplied once, and not once for each class."""
    tiles, tile = is_live.shape
    owners = data.index[::tile]
    offsets = data.offsets(jnp.repeat(anchors.rows.wide()[owners], tile, axis=0)).reshape(tiles, tile, -1)
    offsets = jnp.where(is_live[..., None], offsets, 0)
    weights = data.row_weights().reshape(tiles, tile) * is_live / _positive(anchors.weights.wide())[owners, None]
    weighted = offsets if data.weights is None else offsets * weights[..., None]
    parts = weights.sum(1), (weights**2).sum(1), weighted.sum(1), jnp.einsum("tnd,tne->tde", weighted, offsets)
    return Sums(*(jax.ops.segment_sum(part, owners, data.n_classes) for part in parts))


def _positive(weights: Array) -> Array:
    return jnp.where(weights > 0, weights, 1)


def _tile_rows(n: int, c: int) -> int:
    """As long as they can be, in powers of two, while padding adds at most a quarter."""
    return 1 << min(11, max(1, n // (4 * c)).bit_length() - 1)


def _tiles(order: Any, counts: Any, tile: int, xp: Any) -> tuple[Any, Any]:
    """Row numbers, with one class in each tile, and which of them are not padding. `order` sorts by class."""
    places, ends = xp.arange(len(order) // tile + len(counts)), xp.cumsum(-(-counts // tile))
    owners = (places[:, None] >= ends[:-1]).sum(axis=1)
    ranks = (places - (ends + -counts // tile)[owners])[:, None] * tile + xp.arange(tile)
    rows = order[((xp.cumsum(counts) - counts)[owners, None] + ranks).clip(0, len(order) - 1)]
    return rows, ranks < counts[owners, None]


def _anchors_on_host(data: Data) -> Anchors:
    c, weights = data.n_classes, None if data.weights is None else data.weights.read()
    most, heaviest = np.ones(c), np.zeros(c, int)
    if data.index is None:
        if weights is not None:
            most[0], heaviest[0] = weights.max(), weights.argmax()
    elif weights is None:
        heaviest[data.index] = np.arange(len(data.x))
    else:
        most = np.zeros(c)
        np.maximum.at(most, data.index, weights.astype(float, copy=False))
        rows = np.flatnonzero(weights == most[data.index])
        heaviest[data.index[rows]] = rows
    return Anchors(data.x[heaviest], as_precise(most, "weights"))


def _sums_from_host(data: Data, detail: Detail, size: int) -> tuple[Sums, Anchors]:
    c, d, anchors = data.n_classes, data.x.shape[1], _anchors_on_host(data)
    shapes = (c,), (c,), (c, d), {"diagonal": (d,), "pooled": (d, d), "classes": (c, d, d)}[detail]
    blocks = _sorted_blocks if detail == "classes" else _plain_blocks
    with jax.enable_x64(True):  # plain float64 is quicker to read than its bits
        plain = Anchors(*(Precise(part.read()) for part in anchors))
        sums, placed = jax.device_put((Sums(*map(np.zeros, shapes)), plain))
        for block in blocks(data.x.read(), dataclasses.replace(data, x=Precise(rest=data.x.rest)), size):
            # Waiting for the sums so far lets one block be made while another is summed, and no more pile up.
            sums = _add_block(jax.block_until_ready(sums), jax.device_put(block), placed, detail=detail)
    return Sums(*(as_precise(np.asarray(part), "sums") for part in sums)), anchors


class _Block(NamedTuple):
    window: Any  # flat, with the block's x from `skip` on
    skip: Any
    others: Data  # all but that
    is_live: Any  # (size,), or (tiles, rows of a tile)


def _plain_blocks(x: np.ndarray, others: Data, size: int) -> Iterator[_Block]:
    for start in range(0, len(x), size):
        rows, first = slice(start, start + size), start * x.shape[1]
        if x.flags.c_contiguous and _MARGIN <= first <= x.size - size * x.shape[1] - _MARGIN:
            window = _window(x.reshape(-1), first, size * x.shape[1])
        else:
            room, window = _room(x, size)
            room[: len(x) - start] = x[rows]
        is_live = np.zeros(size, bool)
        is_live[: len(x) - start] = True
        yield _Block(*window, others.rows(lambda array: padded(array[rows], size)), is_live)  # noqa: B023


def _sorted_blocks(x: np.ndarray, others: Data, size: int) -> Iterator[_Block]:
    c = others.n_classes
    classes = np.zeros(len(x), np.int32) if others.index is None else others.index
    others, tile = dataclasses.replace(others, index=classes), min(size, _tile_rows(len(x), c))
    order = np.argsort(classes.astype(np.min_scalar_type(c)), kind="stable")  # by radix, for a type this short
    tiles, count = _tiles(order, np.bincount(classes, minlength=c), tile, np), size // tile
    for start in range(0, len(tiles[0]), count):
        rows, is_live = padded([array[start : start + count] for array in tiles], count)
        room, window = _room(x, size)
        if x.flags.c_contiguous:
            x.take(rows.ravel(), axis=0, out=room, mode="clip")
        else:  # `take` would copy all of it first
            room[:] = x[rows.ravel()]
        yield _Block(*window, others.rows(lambda array: array[rows.ravel()]), is_live)  # noqa: B023


def _window(flat: np.ndarray, first: int, length: int) -> tuple[np.ndarray, np.int32]:
    """An aligned view that holds these numbers, and their place in it."""
    skip = (flat.ctypes.data + first * flat.itemsize) % _ALIGNMENT // flat.itemsize
    return flat[first - skip : first - skip + length + _MARGIN], np.int32(skip)


def _room(x: np.ndarray, size: int) -> tuple[np.ndarray, tuple[np.ndarray, np.int32]]:
    """Space for `size` rows like those of x, and its window."""
    flat = np.empty(size * x.shape[1] + 2 * _MARGIN, x.dtype)
    return flat[_MARGIN:-_MARGIN].reshape(size, -1), _window(flat, _MARGIN, size * x.shape[1])


@wide
def _add_block(sums: Sums, block: _Block, anchors: Anchors, *, detail: Detail) -> Sums:
    x = lax.dynamic_slice_in_dim(block.window, block.skip, len(block.window) - _MARGIN).reshape(block.is_live.size, -1)
    data = dataclasses.replace(block.others, x=Precise(x, rest=block.others.x.rest))
    if detail == "classes":
        return jax.tree.map(jnp.add, sums, _sums_of_tiles(data, block.is_live, anchors))
    return jax.tree.map(jnp.add, sums, _sums(data, anchors, detail, block.is_live))
