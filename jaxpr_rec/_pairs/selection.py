"""The least entries of each row, found by counting. On a CPU a count costs a hundredth of what `top_k` does."""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxpr_rec._core.opaque import platform
from jaxpr_rec._pairs.tiles import larger, smaller

_PIECES = 16  # of a row, which are combined elementwise before the one reduction
_FEW = 2**13  # entries, for which a loop would cost more to compile than it saves
_FEW_PASSES, _MOST_PASSES = 24, 96  # one for each entry that is kept: quicker than counting, and than `top_k`


def along_rows(term: Callable[..., Array], *arrays: Any, combine: Any = jnp.add, in_loop: bool = False) -> Array:
    """The sum of an elementwise `term` along the last axis, or its least or largest with `smaller` or `larger`."""
    count = _PIECES if arrays[0].shape[-1] % _PIECES == 0 and arrays[0].size > (_FEW if in_loop else 32 * _FEW) else 1
    pieces = zip(*([None] * count if array is None else jnp.split(array, count, axis=-1) for array in arrays))
    total = functools.reduce(combine, (term(*piece) for piece in pieces))
    if combine is jnp.add:
        return total.sum(axis=-1, keepdims=True, dtype=total.dtype)
    return (total.min if combine is smaller else total.max)(axis=-1, keepdims=True)


def tally(is_chosen: Callable[[Array], Array], values: Array, counts: Array | None, in_loop: bool = False) -> Array:
    """How many of each row's values are chosen, each as often as `counts` says. The last axis is kept."""

    def term(values: Array, counts: Array | None) -> Array:
        return jnp.where(is_chosen(values), jnp.int32(1) if counts is None else counts, 0)

    return along_rows(term, values, counts, in_loop=in_loop)


def kth_least(values: Array, k: Any, counts: Array | None = None, limit: Any = jnp.inf) -> Array:
    """Of values that are not negative, by bisection, or infinity if it is not below `limit`. The last axis is kept."""
    top = along_rows(lambda v: jnp.where(v < jnp.inf, v, 0), values, combine=larger)
    top, tiny = smaller(top, limit).astype(values.dtype), jnp.finfo(values.dtype).tiny

    def narrow(state: tuple[Array, Array]) -> tuple[Array, Array]:
        (low, high, probe), shrink = state
        count, is_new = tally(lambda v: v <= probe, values, counts, True), (low < probe) & (probe < high)
        low, high = jnp.where(is_new & (count <= k), probe, low), jnp.where(is_new & (count >= k), probe, high)
        # Until there is a lower end, ever longer strides look for one, so that outliers cost only a few passes.
        middle = jnp.where(high > 4 * low, jnp.sqrt(larger(low, tiny)) * jnp.sqrt(high), low + (high - low) / 2)
        return jnp.stack([low, high, jnp.where(low < 0, high * shrink, middle)]), shrink * 0.7

    def is_open(state: tuple[Array, Array]) -> Array:
        low, high, probe = state[0]
        return ((low < probe) & (probe < high)).any()

    start = jnp.stack([jnp.full_like(top, -1), jnp.full_like(top, jnp.inf), top]), jnp.array(0.5, top.dtype)
    high = lax.while_loop(is_open, narrow, start)[0][1]
    return jnp.where(high < jnp.inf, along_rows(lambda v: jnp.where(v <= high, v, 0), values, combine=larger), high)


def in_order(values: Array, k: int) -> tuple[Array, Array]:
    """The k least values of each row, the least first, and their places."""
    if platform() == "cpu" and values.dtype == jnp.float32 and k <= _MOST_PASSES and values.size > _FEW:
        return _by_minima(values, k)
    # This is the one form of `top_k` that XLA does not turn into a full sort: of a matrix, with its results kept whole.
    top, places = lax.optimization_barrier(lax.top_k(-values.reshape(-1, values.shape[-1]), k))
    return -top.reshape(*values.shape[:-1], k), places.reshape(*values.shape[:-1], k)


def _in_whole_pieces(values: Array) -> Array:
    padding = [(0, 0)] * (values.ndim - 1) + [(0, -values.shape[-1] % _PIECES)]
    return jnp.pad(values, padding, constant_values=jnp.inf)


def _by_minima(values: Array, k: int) -> tuple[Array, Array]:
    """One pass for each of the k, over integers that hold a value and its place."""
    values = _in_whole_pieces(values)
    places = jnp.arange(values.shape[-1], dtype=jnp.uint64)
    packed = lax.bitcast_convert_type(jnp.abs(values), jnp.uint32).astype(jnp.uint64) << 32 | places

    def next_least(start: Array, _: None) -> tuple[Array, Array]:
        found = start + along_rows(
            lambda p: p - start, packed, combine=smaller, in_loop=True
        )  # those before it wrap around
        return found + 1, found[..., 0]

    found = jnp.moveaxis(lax.scan(next_least, jnp.zeros_like(packed[..., :1]), length=k)[1], 0, -1)
    return lax.bitcast_convert_type((found >> 32).astype(jnp.uint32), jnp.float32), found.astype(jnp.int32)


def least(values: Array, k: int, is_hot: bool = True) -> tuple[Array, Array]:
    """The places of the k least values of each row, in no order, and the largest of those values as a column.

    Unless the call `is_hot`, it takes the form that compiles soonest.
    """
    if platform() != "cpu" or values.size <= _FEW or k <= _FEW_PASSES or not is_hot:
        found, places = in_order(values, k)
        return places, found[..., -1:]
    values, width = _in_whole_pieces(values), values.shape[-1]
    last, pieces = kth_least(values, k), jnp.split(values, _PIECES, axis=-1)
    is_real = jnp.split(jnp.arange(values.shape[-1]) < width, _PIECES)
    # Bit u of word l stands for entry l of piece u. Entries that tie with the last come after all that are less.
    below = sum(jnp.where(piece < last, jnp.int32(1 << u), 0) for u, piece in enumerate(pieces))
    equal = sum(jnp.where((piece == last) & is_real[u], jnp.int32(1 << u), 0) for u, piece in enumerate(pieces))
    word, bit = _first_bits(jnp.concatenate([below, equal], axis=-1), k)
    lanes = pieces[0].shape[-1]
    return bit * lanes + jnp.where(word < lanes, word, word - lanes), last


def _first_bits(words: Array, k: int) -> tuple[Array, Array]:
    """Where the first k bits that are set lie in each row of 16-bit words: which word, and which bit of it."""
    ends, ranks = jnp.cumsum(lax.population_count(words), axis=-1, dtype=jnp.int32), jnp.arange(k, dtype=jnp.int32)
    word = jnp.zeros((*words.shape[:-1], k), jnp.int32)

    def at(array: Array, places: Array) -> Array:
        return jnp.take_along_axis(array, places, axis=-1, mode="clip")

    def bisect(word: Array, stride: Array) -> tuple[Array, None]:
        return jnp.where(at(ends, word + stride - 1) <= ranks, word + stride, word), None

    word = lax.scan(bisect, word, 1 << jnp.arange((words.shape[-1] - 1).bit_length(), dtype=jnp.int32)[::-1])[0]
    bits, from_top = lax.optimization_barrier((at(words, word), at(ends, word) - ranks))
    return word, sum((lax.population_count(bits >> u) >= from_top).astype(jnp.int32) for u in range(1, _PIECES))  # type: ignore[return-value]
