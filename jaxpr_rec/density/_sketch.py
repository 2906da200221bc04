"""A bounded sample of the rows, which is the same however they are divided up. For use inside `in_float64`."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxpr_rec._core.meshes import is_spread
from jaxpr_rec._core.precise import Precise

SKETCH_ROWS = 4096


class Sketch(NamedTuple):
    """Row i goes to slot i mod the number of slots. One row stands for each slot, drawn by weight, and takes it all."""

    rows: Any  # `Precise`, or NumPy float64 between chunks
    shares: Array  # of the total weight
    keys: Any = None  # the least wins a slot, so that the sketches of chunks can be merged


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
    return Sketch(rows, (1 - share) * a.shares + share * b.shares, np.minimum(*keys))


def _uniform(number: Array) -> Array:
    """A number between 0 and 1 that looks random, by Steele's SplitMix."""
    bits = (number.astype(jnp.uint64) + 1) * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits = (bits ^ bits >> shift) * np.uint64(factor)
    return ((bits >> 24).astype(float) + 0.5) * 2.0**-40
