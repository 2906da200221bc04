"""What rounding and duplication do to cross-validation, and how to undo it.

A row whose twin stays in the sample rewards ever smaller bandwidths. Leaving the twins out with it removes the
reward. For rounded data that also cuts a hole, one cell wide, out of the window, which `log_hole` makes up for.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxpr_rec._core.precise import pack
from jaxpr_rec._core.windows import Window

_SAME = 1e-9  # of the smallest bandwidth: rows that differ by less differ by arithmetic noise
_SMOOTH = 0.6  # of the rounding step: a window with a smaller standard deviation shows the rounding as ripples


class Ties(NamedTuple):
    first: Any  # for each row, the first live row that equals it
    steps: Any  # for each axis, the step that it is rounded to, or 0


def find(points: Array, live: Array, smallest: Array) -> Ties:
    """For (count, d) points, measured from among them, and the smallest bandwidth on each axis."""
    count, d = points.shape
    cells = jnp.round(points / (_SAME * smallest) + 0.1234)
    cells = jnp.where(live[:, None], jnp.where(cells == 0, 0.0, cells), jnp.inf)

    # Equal rows have equal hashes, so sorting by hash and then by index puts them side by side.
    words = pack(cells, jnp.float32).bits.reshape(count, -1).astype(jnp.uint64)
    hashes = (words * (np.random.default_rng(0).integers(2**63, size=2 * d, dtype=np.uint64) * 2 + 1)).sum(axis=1)
    hashes = (hashes ^ hashes >> 29) * np.uint64(0xBF58476D1CE4E5B9)
    shift, index = count.bit_length(), jnp.arange(count, dtype=jnp.int32)
    order = (lax.sort(hashes >> shift << shift | index.astype(jnp.uint64), is_stable=False) & (2**shift - 1)).astype(
        jnp.int32
    )
    ordered = cells[order]
    is_new = jnp.concatenate([jnp.ones(1, bool), (ordered[1:] != ordered[:-1]).any(axis=1)]) | ~live[order]
    first = index.at[order].set(order[lax.cummax(jnp.where(is_new, index, 0))])

    gaps = jnp.diff(lax.sort(cells.T, is_stable=False), axis=1)
    is_gap = (gaps > 0) & (gaps < jnp.inf)
    is_rounded = is_gap.any(axis=1) & (2 * (is_gap.sum(axis=1) + 1) <= live.sum() + 1)
    return Ties(first, jnp.where(is_rounded, gaps.min(axis=1, where=is_gap, initial=jnp.inf) * _SAME * smallest, 0))


def is_too_narrow(window: Window, steps: Array, bandwidths: Array) -> Array:
    """Which of the (b, d) bandwidths would resolve the rounding."""
    d = len(steps)
    deviation = window.deviation(d)
    narrow = bandwidths * (deviation if deviation < np.inf else 1) < _SMOOTH * steps
    # Multiples of one bandwidth are held up by their finest axis. Where axes vary freely, each can collapse alone.
    ratios = bandwidths / bandwidths[0]
    return jnp.where((jnp.abs(ratios / ratios[:, :1] - 1) < 1e-4).all(), narrow.all(axis=1), narrow.any(axis=1))


def log_hole(window: Window, steps: Array, bandwidths: Array) -> Array:
    """The log of the share of the window's mass that is left on the rounding's lattice without its middle cell."""
    d = len(steps)
    width = steps / bandwidths

    def height(u: Array) -> Array:
        values = window.along_axis(u).astype(jnp.float64)
        return jnp.exp(values) if window.is_log else values

    mass = np.exp(window.log_mass(d) / d)  # for each axis
    middle = (height(jnp.zeros(())) ** (1 / d if window.radial else 1) * width / mass).prod(axis=1)
    if window.radial:  # whose sum over the lattice is taken as its integral
        return jnp.log(jnp.maximum(1 - middle, 1e-3))
    on_lattice = height(width[..., None] * np.arange(-2048, 2049)).sum(axis=-1) * width / mass
    return jnp.log(jnp.maximum(jnp.where(width > 1 / 64, on_lattice, 1).prod(axis=1) - middle, 1e-300))
