"""Bandwidths for several axes from the likelihood of a sketch. For use inside `in_float64`.

It is a fixed few Newton steps on dense products, which compile in the same short time for any number of features.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxpr_rec._core.precise import Precise
from jaxpr_rec._pairs.tiles import scaled
from jaxpr_rec.density._column import NORMAL_WIDTH, Column
from jaxpr_rec.density._sketch import Sketch, sketch

_DAMPING = np.array([1, 1, 1, 1, 0.8, 0.7, 0.6, 0.5])
_BLOCK = 128
_ABSENT = -1e37  # the log of no weight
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

    def each_scored(function: Callable[..., Any], *rows: Array) -> Any:
        """In blocks that stay in the cache."""
        size = len(index) if len(index) % _BLOCK else scaled(_BLOCK)
        return lax.map(jax.checkpoint(lambda row: function(*row)), rows, batch_size=min(size, len(index)))

    def is_twin(i: Array) -> Array:
        return abs(marks[i] - marks) <= 1e-14 * (1 + abs(marks))

    twins = each_scored(lambda i: is_twin(i) @ shares, index)
    own = jnp.minimum(shares, 1 / size) if counts else shares
    distinct = (votes / jnp.where(votes > 0, twins, 1)).sum()
    is_discrete = (2 * columns.distinct <= distinct).all()
    levels, own_levels = _logs(shares), _logs(jnp.where(is_discrete, shares - own, 0))

    def others(i: Array) -> Array:
        return jnp.where(i == jnp.arange(m), own_levels[i], jnp.where(is_twin(i) & ~is_discrete, _ABSENT, levels))

    log_weights = each_scored(others, index)
    rows = 1 / (votes * jnp.where(is_discrete, own[index], twins)).sum()
    floor = jnp.log(jnp.maximum(least / width, 1e-6))
    # A new row may lie as far beyond the extremes as they lie apart, which costs more than a little blur does.
    unseen = _tails(columns, width) / (2 * rows)
    powers = jnp.hstack([jnp.ones((m, 1)), z, z**2])

    def step(logs: Array, damping: Array) -> tuple[Array, Array]:
        precisions = jnp.exp(-2 * logs)
        samples = jnp.column_stack([z, -(z**2 @ precisions) / 2, jnp.ones(m)])
        factors = jnp.column_stack([queries * precisions, jnp.ones(len(index)), -(queries**2 @ precisions) / 2])

        def sums(factors: Array, log_weights: Array) -> tuple[Array, Array]:
            # Only the two products cancel, so what lies between them is float32. XLA fuses it worse without barriers.
            exponents = lax.optimization_barrier((factors @ samples.T).astype(jnp.float32) + log_weights)
            top = jnp.maximum(lax.stop_gradient(exponents.max()), _ABSENT / 2)
            terms = lax.optimization_barrier(jnp.exp(exponents - top))
            return terms.astype(float) @ powers, terms @ terms

        moments, squared_terms = each_scored(sums, factors, log_weights)
        total, first, second = jnp.split(moments, [1, d + 1], axis=1)
        total = jnp.where(total > 0, total, 1)
        squares = queries**2 + (second - 2 * queries * first) / total
        say = votes * (squares.max(axis=1) < _FAR**2) + 1e-300
        say, squares = say / say.sum(), squares * precisions
        # The mean square is 1 at the optimum. It answers to h less, the more neighbours share in each estimate.
        slope = jnp.log(jnp.maximum(say @ squares + unseen * precisions, 1e-3)) / 2
        lonely = say @ (squared_terms / total[:, 0] ** 2)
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


def _logs(weights: Array) -> Array:
    return jnp.where(weights > 0, jnp.log(jnp.where(weights > 0, weights, 1)), _ABSENT).astype(jnp.float32)


def _tails(columns: Column, width: Array) -> Array:
    """The squared lengths that the last few gaps at each end take up, added up for each axis."""
    gaps = columns.gaps / width[:, None]
    rank, gaps = (gaps > 0).cumsum(axis=1), jnp.where(gaps < _FAR, gaps, 0)
    return gaps.sum(axis=1, where=rank <= 4) ** 2 + gaps.sum(axis=1, where=rank >= columns.distinct[:, None] - 4) ** 2
