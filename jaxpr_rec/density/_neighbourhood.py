"""Bandwidths for several axes from the likelihood of a sketch. For use inside `in_float64`.

It is a fixed few Newton steps on dense products, which compile in the same short time for any number of features.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxpr_rec._core.precise import Precise
from jaxpr_rec.density._column import NORMAL_WIDTH, Column
from jaxpr_rec.density._sketch import Sketch, sketch

_DAMPING = np.array([1, 1, 1, 1, 0.8, 0.7, 0.6, 0.5])
_PRIOR = 16.0  # rows' worth of belief that bandwidths are in proportion to their columns' widths
_FAR = 50.0  # deviations from its neighbours, beyond which a row is an outlier and has no say


def by_likelihood(
    few: Sketch, columns: Column, least: Array, size: Array, counts: bool, scored: int
) -> tuple[Array, Array]:
    """The bandwidths for `size` rows, and about how sharp their optimum is: the curvature in one log bandwidth.

    `scored` rows are each predicted by all the others. `least` is the floor on each axis.
    """
    points, shares, (m, d) = few.rows.wide(), few.shares, few.rows.shape
    width = jnp.where(least > 0, jnp.maximum(columns.width / NORMAL_WIDTH, least), 1)  # 0 is a constant column
    z = jnp.where(shares[:, None] > 0, (points - columns.origin) / width, 0).clip(-1e7, 1e7)
    picked = sketch(Precise(jnp.arange(m)), shares, scored)
    index, votes = picked.rows.value, picked.shares
    queries = z[index]

    # A row's twins would reward ever smaller bandwidths, so they go out with it. If every axis is discrete they
    # are draws like any other, and the floors stop the collapse.
    marks = lax.stop_gradient(z) @ np.sqrt(np.arange(2, d + 2) + np.pi)
    is_twin = abs(marks[index, None] - marks) <= 1e-14 * (1 + abs(marks))
    twins = (is_twin * shares).sum(axis=1)
    own = jnp.minimum(shares[index], 1 / size) if counts else shares[index]
    is_self = index[:, None] == jnp.arange(m)
    distinct = (votes / jnp.where(votes > 0, twins, 1)).sum()
    is_discrete = (2 * columns.distinct <= distinct).all()
    weights = jnp.where(is_discrete, shares - is_self * own[:, None], ~is_twin * shares)
    rows = 1 / (votes * jnp.where(is_discrete, own, twins)).sum()
    floor = jnp.log(jnp.maximum(least / width, 1e-6))
    # A new row may lie as far beyond the extremes as they lie apart, which costs more than a little blur does.
    unseen = _tails(columns, width) / (2 * rows)
    powers = jnp.hstack([jnp.ones((m, 1)), z, z**2])

    def step(logs: Array, damping: Array) -> tuple[Array, Array]:
        precisions = jnp.exp(-2 * logs)
        exponents = (queries * precisions) @ z.T - (z**2 * precisions).sum(axis=1) / 2
        exponents = jnp.where(weights > 0, exponents, -1e300)
        terms = weights * _exp(exponents - lax.stop_gradient(exponents.max(axis=1, keepdims=True)))
        total, first, second = jnp.split(terms @ powers, [1, d + 1], axis=1)
        total = jnp.where(total > 0, total, 1)
        squares = queries**2 + (second - 2 * queries * first) / total
        say = votes * (squares.max(axis=1) < _FAR**2) + 1e-300
        say, squares = say / say.sum(), squares * precisions
        # The mean square is 1 at the optimum. It answers to h less, the more neighbours share in each estimate.
        slope = jnp.log(jnp.maximum(say @ squares + unseen * precisions, 1e-3)) / 2
        lonely = say @ ((terms**2).sum(axis=1) / total[:, 0] ** 2)
        is_free = (logs > floor) | (slope > 0)
        free = jnp.maximum(is_free.sum(), 1)
        common, mean = slope.sum(where=is_free) / free, logs.sum(where=is_free) / free
        prior = _PRIOR / jnp.minimum(rows, scored)
        change = common / (lonely * (1 + free * (1 - lonely) / 4))
        change += (slope - common - prior * (logs - mean)) / (lonely + prior + jnp.maximum(slope, 0))
        return jnp.maximum(logs + damping * jnp.where(is_free, change, 0).clip(-0.7, 0.7), floor), lonely

    start = jnp.maximum(-jnp.log(rows) / (d + 4), floor)
    logs, lonely = lax.scan(jax.checkpoint(step), start, _DAMPING)
    seen = 1 / (shares * (jnp.minimum(shares, 1 / size) if counts else shares)).sum()
    shrink = (seen / size) ** (1 / (d + 4))
    return jnp.maximum(width * jnp.exp(logs) * shrink, least) * (least > 0), 2 * lonely[-1] * shrink**4


def _tails(columns: Column, width: Array) -> Array:
    """The squared lengths that the last few gaps at each end take up, added up for each axis."""
    gaps = columns.gaps / width[:, None]
    rank, gaps = (gaps > 0).cumsum(axis=1), jnp.where(gaps < _FAR, gaps, 0)
    return gaps.sum(axis=1, where=rank <= 4) ** 2 + gaps.sum(axis=1, where=rank >= columns.distinct[:, None] - 4) ** 2


def _exp(exponents: Array) -> Array:
    return jnp.exp(exponents.astype(jnp.float32)).astype(float)
