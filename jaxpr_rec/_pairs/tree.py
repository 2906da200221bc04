"""A k-d tree with no pointers: points are ordered so that every node is a run of them, with a bounding box."""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxpr_rec._pairs.tiles import ceil_div, larger


class Tree(NamedTuple):
    order: Array  # (leaves, leaf size): the point in each place, or the number of points in the empty last places
    fans: tuple[int, ...]  # how many children a node has, from the root down

    def arrange(self, array: Array, fill: float | None = None) -> Array:
        """From (..., points) to (..., leaves, leaf size). Empty places get `fill`, or else the last point's entry."""
        tiled = jnp.take(array, self.order, axis=-1, mode="clip")
        return tiled if fill is None else jnp.where(self.order < array.shape[-1], tiled, fill)

    def extremes(self, values: Array, live: Array | None, largest: bool) -> list[Array]:
        """The least or largest live value in each node: (..., parents, fan) for each level from the root down."""
        nothing = -jnp.inf if largest else jnp.inf
        values, levels = self.arrange(values if live is None else jnp.where(live, values, nothing), nothing), []
        for fan in reversed(self.fans):
            values = values.max(axis=-1) if largest else values.min(axis=-1)
            values = values.reshape(*values.shape[:-1], -1, fan)
            levels.append(values)
        return levels[::-1]


def build(points: Array, leaf: int) -> Tree:
    """Sort (d, n) points, measured from their middle in units that are alike on all axes, into leaves of `leaf`.

    Each level cuts every node into equal counts along its longest side, so outliers cannot unbalance the tree.
    """
    d, n = points.shape
    fans = _fan_outs(ceil_div(n, leaf), d)
    points = lax.stop_gradient(points)
    order = jnp.minimum(jnp.arange(math.prod(fans) * leaf, dtype=jnp.int32), n)[None]
    for fan in fans if d > 1 else (math.prod(fans),):
        members = jnp.take(points, order, axis=1, mode="clip")
        low, high = members.min(axis=-1, keepdims=True), members.max(axis=-1, keepdims=True)
        longest = jnp.argmax(high - low, axis=0, keepdims=True)
        # Measured from the node's corner, float32 resolves a small node that is far away.
        keys = jnp.take_along_axis(members - jnp.clip(0, low, high), longest, axis=0)[0]
        keys = jnp.where(order < n, jnp.clip(keys, -1e38, 1e38), jnp.inf)
        order = sort_by(keys.astype(jnp.float32), order).reshape(len(order) * fan, -1)
    return Tree(order, fans)


def _fan_outs(leaves: int, d: int) -> tuple[int, ...]:
    """Children per level that give room for so many leaves. Few levels sort fast, and many keep boxes square."""
    widest = {1: 32, 2: 16, 3: 8}.get(d, 4)
    rounds = d if d <= 3 else 1  # so that each axis is cut equally often
    levels = rounds * max(1, math.ceil(math.log(leaves) / math.log(widest) / rounds))
    fans = [math.ceil(leaves ** (1 / levels) - 1e-9)] * levels
    for level in range(levels):
        if math.prod(fans) // fans[level] * (fans[level] - 1) >= leaves:
            fans[level] -= 1
    return tuple(fan for fan in fans if fan > 1) or (1,)


def gaps(low: Array, high: Array, other_low: Array, other_high: Array, slack: bool) -> Array:
    """Distances between intervals. With `slack`, their ends were rounded to float64 and they may be nearer."""
    gap = larger(other_low - high, low - other_high)
    if slack:
        gap = gap * (1 - 2.0**-51) - 2.0**-51 * (jnp.abs(low) + jnp.abs(high))
    return larger(gap, 0)


def sort_by(keys: Array, values: Array) -> Array:
    """Sort int32 values along the last axis by float32 keys, as single integers: XLA does that four times faster."""
    bits = lax.bitcast_convert_type(keys, jnp.int32)
    ordered = jnp.where(bits < 0, bits ^ 0x7FFFFFFF, bits)
    packed = ordered.astype(jnp.int64) << 32 | values.astype(jnp.int64)
    return (lax.sort(packed, is_stable=False) & 0x7FFFFFFF).astype(jnp.int32)
