"""A bounded sample of the rows, and what its sorted columns say about scale and ties. For use inside `in_float64`."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxpr_rec._core.meshes import is_spread
from jaxpr_rec._core.precise import Precise

SKETCH_ROWS = 4096
NORMAL_WIDTH = 2 * np.sqrt(np.pi)  # of the standard normal density

_STARTS = np.linspace(0, 1, 32)
_SAME = 4e-16  # of their size: values that differ by less differ by arithmetic noise


class Sketch(NamedTuple):
    """Row i goes to slot i mod the number of slots. One row stands for each slot, drawn by weight, and takes it all."""

    rows: Precise
    shares: Array  # of the total weight
    keys: Any = None  # the least wins a slot, so that the sketches of chunks can be merged


class Column(NamedTuple):
    """One axis. Vmapped, each field has an entry for each axis."""

    origin: Array  # the median
    width: Array  # 1/∫f² of the distinct values: the room that the modes take up, without gaps and tails
    values: Array  # how many are distinct
    step: Array  # the least gap between distinct values
    atom: Array  # a value that holds most of the ties, such as the 0 of sparse data, or NaN
    quartile_range: Array
    bulk_range: Array  # the same without the atom


def sketch(rows: Precise, shares: Array, slots: int, start: Any = None) -> Sketch:
    """`start` is the number of the first row, if these are a chunk."""
    n = len(rows)
    if n <= slots and start is None and not is_spread(rows):
        return Sketch(rows, shares)
    place = jnp.arange(n)
    number = place if start is None else place + start
    slot, weights = number % slots, lax.stop_gradient(shares)
    keys = jnp.where(weights > 0, -jnp.log(_uniform(number)) / weights, jnp.inf)
    least = jax.ops.segment_min(keys, slot, slots)
    winner = jax.ops.segment_min(jnp.where(keys == least[slot], place, n), slot, slots).clip(0, n - 1)
    return Sketch(rows[winner], jax.ops.segment_sum(shares, slot, slots), least)


def merged(a: Sketch, b: Sketch, share: float) -> Sketch:
    """The sketch of two chunks, of which the second has this share of the weight. It is for NumPy arrays."""
    with np.errstate(divide="ignore", over="ignore"):
        keys = a.keys / (1 - share), b.keys / share
    rows = np.where((keys[1] < keys[0])[:, None], b.rows, a.rows)
    return Sketch(rows, (1 - share) * a.shares + share * b.shares, np.minimum(*keys))  # type: ignore[arg-type]


def _uniform(number: Array) -> Array:
    """A number between 0 and 1 that looks random, by Steele's SplitMix."""
    bits = (number.astype(jnp.uint64) + 1) * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits = (bits ^ bits >> shift) * np.uint64(factor)
    return ((bits >> 24).astype(float) + 0.5) * 2.0**-40


def columns(points: Array, shares: Array, size: Array, counts: bool) -> Column:
    """`size` is the number of rows that the shares stand for. A constant column has a width of 0."""
    return jax.vmap(lambda values: _column(values, shares, size, counts), 1)(points)


def _column(values: Array, shares: Array, size: Array, counts: bool) -> Column:
    values, shares = lax.sort((jnp.where(shares > 0, values, jnp.inf), shares), num_keys=1)
    is_live = shares > 0
    values = jnp.where(is_live, values, 0)
    gaps = values - jnp.concatenate([values[:1], values[:-1]])
    is_gap = is_live & (gaps > _SAME * abs(values))
    gaps, distinct = jnp.where(is_gap, gaps, 0), is_gap.sum()

    # Two running sums in one: the rows, each repeated as often as it counts, and the weight of the gaps.
    copies = shares * size if counts else 1.0 * is_live
    is_first = is_gap | (jnp.arange(len(values)) == 0)
    masses = is_gap * (1.0 if counts else shares + jnp.concatenate([shares[:1], shares[:-1]]))
    rows_to, mass_to = jnp.cumsum(jnp.stack([copies, masses]), axis=1)
    run = rows_to - lax.cummax(lax.stop_gradient(jnp.where(is_first, rows_to - copies, 0)))
    longest, rows = run.max(), rows_to[-1]
    is_atom = (longest >= jnp.maximum(4.5, 0.02 * rows)) & (2 * longest > rows - distinct) & (distinct >= 4)
    atom = jnp.where(is_atom, values[run.argmax()], jnp.nan)

    # The density is a mass over the length that it takes up. Each window holds a few gaps, so none is short by chance.
    window = (8 / jnp.minimum(distinct + 1, size)).clip(1 / 16, 1 / 2)
    starts = (1 - window) * _STARTS[:, None] * mass_to[-1]
    inside = jnp.minimum(mass_to, starts + window * mass_to[-1]) - jnp.maximum(mass_to - masses, starts)
    lengths = (jnp.maximum(inside, 0) / jnp.where(is_gap, masses, 1) * gaps).sum(axis=1)
    step = jnp.where(distinct > 0, gaps.min(where=is_gap, initial=jnp.inf), 0)
    unit = lax.stop_gradient(jnp.where(distinct > 0, lengths.min(), 1))
    width = (distinct > 0) * unit / (window * (1 / jnp.where(distinct > 0, lengths / unit, 1)).mean())

    ranges = (_quartile_range(gaps, size * weights) for weights in (shares, jnp.where(values == atom, 0, shares)))
    return Column(values[(2 * rows_to >= rows).argmax()], width, distinct + 1, step, atom, *ranges)


def _quartile_range(gaps: Array, copies: Array) -> Array:
    """Of quantiles that interpolate between neighbours, as NumPy's and R's do."""
    below = jnp.cumsum(copies) - copies
    low, high = ((p * (copies.sum() - 1) + 1 - below).clip(0, 1) for p in (0.25, 0.75))
    return (gaps * (high - low)).sum()
