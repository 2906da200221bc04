"""What rounding and duplication do to cross-validation, and how to undo it.

A row whose twin stays in the sample rewards ever smaller bandwidths. Leaving the twins out with it removes the
reward. For rounded data that also cuts a hole, one cell wide, out of the window, which `log_hole` makes up for.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxpr_rec._core.opaque import in_float64
from jaxpr_rec._core.precise import Precise, float_type, pack
from jaxpr_rec._core.windows import Window
from jaxpr_rec._pairs import ring
from jaxpr_rec._pairs.mixture import Mixture
from jaxpr_rec._pairs.problem import clean_samples, middle, relative
from jaxpr_rec.density._scoring import Rows

_SAME = 1e-9  # of the smallest bandwidth: rows that differ by less differ by arithmetic noise
SMOOTH = 0.6  # of the rounding step: a window with a smaller standard deviation shows the rounding as ripples


# How far below and above the tie-free optimum a peak of the plain score counts as the same one.
_BELOW, _ABOVE = math.log(2.5), math.log(4)


class Untied(NamedTuple):
    """Two sweeps, each as the samples' log-weights and the rows to score."""

    merged: tuple[Precise, Rows]  # equal samples are one, which each row that equals it leaves out
    plain: tuple[Precise, Rows]
    share: Array  # of the scored weight that has a twin among the samples
    steps: Precise
    log_scale: Precise  # of the merged sweep's mean density


class _Ties(NamedTuple):
    """The live samples that equal each row."""

    first: Any  # the index of the first
    twins: Any  # how many
    log_weight: Any  # of them all
    steps: Any  # for each axis, the step that it is rounded to, or 0


@jax.jit
def untie(mixture: Mixture, rows: Rows) -> Untied:
    dtype, n = float_type(), len(mixture.samples)

    def merge(inputs: tuple[Mixture, Rows]) -> Any:
        mixture, rows = inputs
        samples, weights = lax.optimization_barrier(clean_samples(mixture))
        scored, smallest = rows.as_weights(), mixture.bandwidth.wide().min(axis=0)
        few = np.arange(0, n, -(-n // 63))
        origin = middle(samples.piece(lambda a: a[few]), weights.live[few]).T
        columns = relative(samples.rows, origin), weights.live_logs
        ties = _find(None, columns, smallest)
        merged = jnp.where(weights.live & (ties.first == jnp.arange(n)), ties.log_weight, -jnp.inf)
        is_tied, logs, skips = ties.twins > 1, merged, (rows.skip, rows.skip)
        if rows.skip is None:
            ties = _find((relative(rows.points.parts(), origin), scored.live), columns, smallest)
            is_tied, logs = ties.twins > 0, scored.live_logs
            skips = jnp.where(is_tied, ties.first, -1), jnp.full_like(ties.first, -1)
        share = scored.linear.sum(where=is_tied) / scored.linear.sum()
        # A rounded row's twins are other draws, so its estimate keeps their weight in its denominator. That
        # changes a mean of logs by a constant, and a mean of densities by about this factor.
        left_out = jnp.exp(ties.log_weight - jax.nn.logsumexp(merged))
        log_scale = jnp.where((ties.steps > 0).all(), jnp.log1p(-(jax.nn.softmax(logs) * left_out).sum()), 0)
        wide = (merged, weights.live_logs), (logs, scored.live_logs), ties.steps, log_scale
        return skips, share.astype(dtype), *jax.tree.map(lambda a: pack(a, dtype), wide)

    skips, share, sample_logs, row_logs, steps, log_scale = in_float64(merge, (mixture, rows))
    merged, plain = ((sample_logs[k], Rows(rows.points, None, row_logs[k], skips[k])) for k in range(2))
    return Untied(merged, plain, share, steps, log_scale)


def best_index(merit: Array, guide: Array, allowed: Array, logs: Array, has_ties: Array) -> Array:
    """The peak of `merit` nearest the optimum of `guide`, if it has one nearby, and else that optimum.

    `logs` holds the logs of the (b, d) bandwidths.
    """
    volumes = logs.sum(axis=1)
    allowed = (merit > -jnp.inf) & jnp.where(allowed.any(), allowed, volumes == volumes.max())
    usable = allowed & (guide > -jnp.inf)
    anchor = jnp.argmax(
        jnp.where(jnp.where(usable.any(), usable, allowed), jnp.where(usable.any(), guide, merit), -jnp.inf)
    )

    def is_peak(candidate: tuple[Array, Array]) -> Array:
        """It has a smaller neighbour, and beats everything as near as the next smaller and the next larger."""
        own, own_merit = candidate
        apart = jnp.abs(logs - own).max(axis=1)
        smaller, larger = ((side.all(axis=1) & (apart > 0)) for side in (logs <= own, logs >= own))
        below, above = (apart.min(where=side, initial=jnp.inf) for side in (smaller, larger))
        return smaller.any() & ~((apart <= 1.001 * jnp.where(smaller, below, above)) & (merit > own_merit)).any()

    peaks = allowed & lax.map(is_peak, (logs, merit), batch_size=len(logs) if len(logs) <= 512 else 64)
    away = logs - logs[anchor]
    peaks &= has_ties & ((away >= -_BELOW) & (away <= _ABOVE)).all(axis=1)
    return jnp.where(peaks.any(), jnp.argmin(jnp.where(peaks, jnp.abs(away).max(axis=1), jnp.inf)), anchor)


def _find(rows: tuple[Array, Array] | None, samples: tuple[Array, Array], smallest: Array) -> _Ties:
    """Match rows, as (points, live), or else the samples themselves, with samples, as (points, log-weights).

    Points are measured from among the samples. `smallest` is the smallest bandwidth on each axis.
    """
    points, logs = samples
    if ring.device_count() == 1:
        found, gaps, is_rounded = _match(rows, samples, jnp.arange(len(points), dtype=jnp.int32), smallest)
    else:
        rows = rows or (points, logs > -jnp.inf)
        found, gaps, is_rounded = ring.around(_match, _merge, rows, samples, smallest)
        found = tuple(array[: len(rows[0])] for array in found)
    steps = jnp.where(is_rounded.any(axis=0), gaps.min(axis=0) * _SAME * smallest, 0)
    return _Ties(found[0], found[1], found[2], steps)


def _match(rows: Any, samples: tuple[Array, Array], index: Array, smallest: Array) -> Any:
    """What `_Ties` holds for each row. Then, as one row each: the least gaps, and which axes are mostly ties."""
    points, logs = samples
    n, live = len(points), (logs > -jnp.inf) & (index >= 0)
    if rows is not None:
        points, live = jnp.vstack([points, rows[0]]), jnp.hstack([live, rows[1]])
    cells = jnp.round(points / (_SAME * smallest) + 0.1234)
    cells = jnp.where(live[:, None], jnp.where(cells == 0, 0.0, cells), jnp.inf)
    group = _first_equal(cells, live)

    logs, own = jnp.where(live[:n], logs, -jnp.inf), group[:n]
    top = jnp.full(len(group), -jnp.inf).at[own].max(logs)
    log_weight = top + jnp.log(jnp.zeros(len(group)).at[own].add(jnp.where(live[:n], jnp.exp(logs - top[own]), 0)))
    twins = jnp.zeros(len(group), jnp.int32).at[own].add(live[:n].astype(jnp.int32))
    group = group if rows is None else group[n:]
    first = jnp.where(twins[group] > 0, index[jnp.minimum(group, n - 1)], np.iinfo(np.int32).max)

    gaps = jnp.diff(lax.sort(cells[:n].T, is_stable=False), axis=1)
    is_gap = (gaps > 0) & (gaps < jnp.inf)
    is_rounded = is_gap.any(axis=1) & (2 * (is_gap.sum(axis=1) + 1) <= live[:n].sum() + 1)
    return (
        (first, twins[group], log_weight[group]),
        gaps.min(axis=1, where=is_gap, initial=jnp.inf)[None],
        is_rounded[None],
    )


def _merge(a: Any, b: Any) -> Any:
    found = tuple(merge(x, y) for merge, x, y in zip((jnp.minimum, jnp.add, jnp.logaddexp), a[0], b[0]))
    return found, jnp.minimum(a[1], b[1]), a[2] | b[2]


def _first_equal(cells: Array, live: Array) -> Array:
    """For each live row, the first that equals it. Sorting by a hash, and then by index, puts equal rows together."""
    count, d = cells.shape
    words = pack(cells, jnp.float32).bits.reshape(count, -1).astype(jnp.uint64)
    hashes = (words * (np.random.default_rng(0).integers(2**63, size=2 * d, dtype=np.uint64) * 2 + 1)).sum(axis=1)
    hashes = (hashes ^ hashes >> 29) * np.uint64(0xBF58476D1CE4E5B9)
    shift, index = count.bit_length(), jnp.arange(count, dtype=jnp.int32)
    keys = lax.sort(hashes >> shift << shift | index.astype(jnp.uint64), is_stable=False)
    order = (keys & (2**shift - 1)).astype(jnp.int32)
    ordered = cells[order]
    is_new = jnp.concatenate([jnp.ones(1, bool), (ordered[1:] != ordered[:-1]).any(axis=1)]) | ~live[order]
    return index.at[order].set(order[lax.cummax(jnp.where(is_new, index, 0))])


def is_too_narrow(window: Window, steps: Array, bandwidths: Array) -> Array:
    """Which of the (b, d) bandwidths would resolve the rounding."""
    d = len(steps)
    deviation = window.deviation(d)
    narrow = bandwidths * (deviation if deviation < np.inf else 1) < SMOOTH * steps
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
    on_lattice = height(width[..., None] * np.arange(-256, 257)).sum(axis=-1) * width / mass
    return jnp.log(jnp.maximum(jnp.where(width > 1 / 24, on_lattice, 1).prod(axis=1) - middle, 1e-300))
