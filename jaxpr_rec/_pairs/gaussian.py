"""Gaussian sums in the user's own precision: the fast way, which says for each query whether it can be trusted.

Coordinates are measured from the samples' middle, in units in which a term is 2^(log_weight - distance²). Few
features take direct differences, and many take one matrix product. Either loses digits far from the middle, so
each result comes with a bound on its error.
"""

import dataclasses
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from jaxpr_rec._pairs import hopper, tiles
from jaxpr_rec._pairs.exp2 import LOG2_E, PRODUCT_FROM, Side, by_differences, exp2, without_own
from jaxpr_rec._pairs.problem import Problem, Weights, relative
from jaxpr_rec._pairs.tiles import Shape, cut, every_pair, over_pairs, select

_WORST_ERROR = 8.0  # of an exponent, beyond which a lifted term could overflow
_UNIT = math.sqrt(LOG2_E / 2)  # of these coordinates, in bandwidths
_FAR = 1e15  # coordinates are clipped here, so that their squares are finite
_ABSENT = -1e33  # the log-weight of a row that is not there
_LIFT = 100  # terms are scaled by 2^100, which nearly doubles the range that they can fall through
_CAP = 80  # of an exponent in the gradient's pass


def log_sums(problem: Problem, pending: Array) -> tuple[Array, Array, Array]:
    """For one bandwidth: the log sums, which pending ones are good, and which were tried."""
    # Far from the middle the result would only be thrown away.
    typical = jnp.full(len(pending), problem.log_weight - 4)
    by_product = problem.sizes[2] >= PRODUCT_FROM
    tried = pending & (_error(problem, typical) < (1 if by_product else problem.allowed_error(typical)))
    log_sum, good = _judge(problem, _reduce(problem, tried), 0.0)
    return log_sum, good & tried, tried


def shifted_log_sums(problem: Problem, pending: Array) -> tuple[Array, Array, Array]:
    """`log_sums` at over twice the cost, with terms relative to the largest, so that they cannot underflow.

    Differences are taken in two floats here, which carries them far from the middle too.
    """
    tried = pending & (_error(problem, jnp.full(len(pending), problem.log_weight), split=True) < _WORST_ERROR)
    shift = _reduce(problem, tried, largest=True, split=True)
    # A product's error is known before the sum is.
    tried &= _error(problem, shift / LOG2_E, split=True) <= 1.2 * problem.allowed_error(shift / LOG2_E)
    log_sum, good = _judge(problem, _reduce(problem, tried, shift, split=True), shift / LOG2_E, split=True)
    return log_sum, good & tried, pending


def are_proportional(problem: Problem) -> Array:
    """Whether the bandwidths are multiples of one, to the rounding of the user's floats."""
    ratios = problem.inverse / problem.inverse[0]
    return (jnp.abs(ratios / ratios[:, :1] - 1) <= 4 * jnp.finfo(problem.dtype).eps).all()


def shared_log_sums(problem: Problem, pending: Array) -> tuple[Array, Array]:
    """For proportional bandwidths: the log sums, and which are good.

    Distances are computed once for all bandwidths. Terms are taken relative to the nearest sample's.
    """
    m, n, d = problem.sizes
    count = len(problem.inverse)
    widest = problem.inverse[jnp.argmin(problem.inverse[:, 0])]
    rates = ((problem.inverse / widest) ** 2).mean(axis=1)
    flat = dataclasses.replace(problem, inverse=widest, weights=Weights(jnp.zeros(n), problem.weights.gains))
    nearest = _reduce(flat, pending, largest=True)

    in_kernel = hopper.applies(problem.dtype, d)
    shape = tiles.tile_shape(m, n, rows=1024, unroll=16, pairs=2**20 // count, steps=max(4, count // 4))
    shape = hopper.tile_shape(m, n) if in_kernel else shape
    chosen, rows, columns, walk = _arrange(flat, pending, shape, nearest)
    levels = cut(LOG2_E * problem.weights.logs, shape.columns).astype(problem.dtype)

    def tile(rows: Side, columns: tuple[Side, Array], rates: Array) -> Array:
        if in_kernel:
            return hopper.swept_sums(rows, columns[0], columns[1] + _LIFT, rates)
        exponents = _exponents(rows, columns[0]).reshape(-1, shape.lanes, shape.rows)
        levels = columns[1].reshape(-1, shape.lanes, 1)

        def term(at: Array) -> Array:
            # A slice for each term: XLA does not always vectorise a loop in which one slice has several users.
            level, exponent = (
                lax.dynamic_index_in_dim(a, at, allow_negative_indices=False) for a in (levels, exponents)
            )
            return exp2(level + rates[:, None, None] * exponent, _LIFT)

        starts = jnp.arange(shape.steps, dtype=jnp.int32) * shape.unroll
        return tiles.fold_steps(lambda start: [term(start + u) for u in range(shape.unroll)], starts).sum(axis=-2)

    sums = over_pairs(walk, tile, rows, (columns, levels), rates.astype(problem.dtype), out=(count, *chosen.shape))
    shifts = rates[:, None] * nearest / LOG2_E
    return problem.each_bandwidth(partial(_judge, roundings=16), chosen.restore(sums), shifts)


def shares(problem: Problem, pending: Array, log_sum: Array) -> tuple[Array, Array]:
    """Σ terms / exp(log_sum), which has the derivatives of the log sum, and the pending queries that it is good for."""
    m, n, d = problem.sizes
    fixed, shift = lax.stop_gradient((problem, log_sum))
    # Slopes come from the product form whatever d is, and a bandwidth's loses distance² roundings.
    good = pending & (_error(fixed, shift, by_product=True) < 2**13 * jnp.finfo(problem.dtype).eps)
    shape = tiles.tile_shape(m, n, rows=512, unroll=1, pairs=2**20, steps=1)
    shape = hopper.tile_shape(m, n, 2**17) if hopper.applies(problem.dtype, d) else shape

    def tile(rows: tuple[Side, Array], columns: tuple[Side, Array, Array], _: None) -> Array:
        smooth = (a.astype(rows[0].points.dtype) for a in (rows[1], *columns[1:]))
        return _sum_of_terms(rows[0], columns[0], *smooth)

    def compute() -> Array:
        everyone = dataclasses.replace(fixed, weights=Weights(fixed.weights.logs, jnp.ones(n)))
        chosen, rows, columns, walk = _arrange(everyone, good, shape, shift * LOG2_E)
        if problem.is_isotropic:  # then the bandwidth's slope needs only the queries' side, which halves its cost
            row_features, column_features = _features(dataclasses.replace(problem, inverse=fixed.inverse), jnp.float64)
            row_features *= (problem.inverse[0] / fixed.inverse[0]) ** 2
        else:
            row_features, column_features = _features(problem, jnp.float64)
        smooth = _by_sample(column_features, shape), cut(problem.weights.gains, shape.columns, 0)
        sums = over_pairs(walk, tile, (rows, chosen.take(row_features.T)), (columns, *smooth), out=chosen.shape)
        return chosen.restore(sums)

    return tiles.when_any(good, compute, jnp.zeros(m)) * jnp.exp(shift - log_sum), good


def _reduce(
    problem: Problem, pending: Array, shift: Array | None = None, largest: bool = False, split: bool = False
) -> Array:
    """Each query's largest exponent, or its sum of 2^(exponent - shift + lift)."""
    m, n, d = problem.sizes
    by_product = d >= PRODUCT_FROM
    shape = tiles.tile_shape(
        m, n, rows=1024, unroll=16 if d <= 4 and not split else 4 if split and 4 < d < PRODUCT_FROM else 8, pairs=2**20
    )
    in_kernel = hopper.applies(problem.dtype, d)
    shape = hopper.tile_shape(m, n) if in_kernel else shape
    finish = (lambda exponent: exponent) if largest else partial(exp2, lift=_LIFT)

    def tile(rows: Side, columns: Side, _: None) -> Array:
        if in_kernel:
            return hopper.largest(rows, columns) if largest else hopper.sums(rows, columns, _LIFT)
        if not by_product:
            return tiles.fold(lambda *sides: finish(by_differences(*sides)), rows, columns, shape, largest)

        def terms(block: Side) -> list[Array]:
            exponents = _by_product(rows.points, block.points).reshape(shape.unroll, shape.lanes, -1)
            index = [None] * shape.unroll if block.key is None else block.key.reshape(shape.unroll, -1, 1)
            return [finish(without_own(exponents[u], rows.key, index[u])) for u in range(shape.unroll)]

        total = tiles.fold_steps(terms, tiles.in_steps(columns, shape), largest)
        return total.max(axis=0) if largest else total.sum(axis=0)

    chosen, rows, columns, walk = _arrange(problem, pending, shape, shift, split)
    return chosen.restore(over_pairs(walk, tile, rows, columns, out=chosen.shape, largest=largest))


def _local(problem: Problem, dtype: Any) -> tuple[Array, Array]:
    """The (m, d) queries and (n, d) samples in this way's coordinates."""
    sides = tuple(part.T for part in problem.queries), problem.stored.rows
    q, x = (jnp.clip(relative(side, problem.origin.T) * (problem.inverse * _UNIT), -_FAR, _FAR) for side in sides)
    return q.astype(dtype), x.astype(dtype)


def _in_two_floats(points: Array) -> Array:
    high = lax.reduce_precision(points, 11, 23)  # a cast there and back could be optimised away
    return jnp.stack([high, points - high], axis=-1)


def _features(problem: Problem, dtype: Any, levels: Any = 0) -> tuple[Array, Array]:
    """(m, d + 2) rows and (n, d + 2) columns whose products are the sample's level - distance²."""
    q, x = _local(problem, dtype)
    scale = jnp.ones((len(x), 1), dtype) if problem.sharpness is None else problem.sharpness[:, None].astype(dtype) ** 2
    rows = jnp.concatenate([q, _squared_norms(q)[:, None], jnp.ones_like(q[:, :1])], axis=1)
    last = (levels - scale[:, 0] * _squared_norms(x)).astype(dtype)
    return rows, jnp.concatenate([2 * scale * x, -scale, last[:, None]], axis=1)


def _squared_norms(points: Array) -> Array:
    return (points * points).sum(axis=1)


def _arrange(
    problem: Problem, pending: Array, shape: Shape, shift: Array | None, split: bool = False
) -> tuple[tiles.Selection, Side, Side, tiles.Walk]:
    """Tiles of the pending queries and of all samples, whose exponents are log2 weight - distance² - shift."""
    _, n, d = problem.sizes
    levels = jnp.maximum(LOG2_E * problem.weights.live_logs, _ABSENT)
    index = None if problem.skip is None else cut(jnp.arange(n, dtype=jnp.int32), shape.columns)
    if d >= PRODUCT_FROM and not hopper.applies(problem.dtype, d):
        q, x = _features(problem, problem.dtype, levels)
        if shift is not None:
            q, x = jnp.column_stack([q, shift]), jnp.column_stack([x, jnp.full(n, -1, x.dtype)])
        padding = np.where(np.arange(x.shape[1]) == d + 1, _ABSENT, 0)
        rows, columns = Side(q.T, None, problem.skip), Side(_by_sample(x, shape, padding), None, index)
    else:
        q, x = _local(problem, problem.dtype)
        if split and problem.dtype != jnp.float64 and d < PRODUCT_FROM:
            q, x = (_in_two_floats(side) for side in _local(problem, jnp.float64))
        else:
            q, x = q[..., None], x[..., None]
        scale = None if problem.sharpness is None else cut(problem.sharpness**2, shape.columns)
        rows = Side(q.transpose(1, 2, 0), shift, problem.skip)
        columns = Side(cut(x.transpose(1, 2, 0), shape.columns), cut(levels, shape.columns, _ABSENT), index, scale)
    rows, columns = jax.tree.map(lambda a: a.astype(problem.dtype) if a.dtype == jnp.float64 else a, (rows, columns))
    chosen = select(pending, shape.rows)
    return chosen, chosen.take(rows), columns, every_pair(chosen.tiles_in_use, tiles.ceil_div(n, shape.columns))


def _by_product(rows: Array, columns: Array) -> Array:
    return jnp.matmul(columns.reshape(-1, len(rows)), rows, precision="highest")


def _by_sample(features: Array, shape: Shape, padding: Any = 0) -> Array:
    """Tiles in which each sample's features lie together, as a matrix product runs fastest."""
    n, width = features.shape
    filler = jnp.broadcast_to(jnp.asarray(padding, features.dtype), (-n % shape.columns, width))
    return jnp.concatenate([features, filler]).reshape(-1, shape.columns * width)


def _exponents(rows: Side, columns: Side) -> Array:
    """A whole tile, as (samples, queries)."""
    across = jax.tree.map(lambda a: a[..., None], columns)
    if columns.level is None:
        return without_own(_by_product(rows.points, columns.points), rows.key, across.key)
    return by_differences(rows, across)


@jax.custom_jvp
def _terms(rows: Side, columns: Side, row_features: Array, column_features: Array) -> Array:
    """A tile of terms over their query's sum. The features serve only the derivative."""
    # Only a sample of zero weight can exceed its query's sum, and its term must stay finite.
    return exp2(tiles.smaller(_exponents(rows, columns), _CAP))


@_terms.defjvp
def _terms_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    terms = _terms(*primals)
    return terms, terms * jax.jvp(_by_product, primals[2:], tangents[2:])[1] / LOG2_E


@jax.custom_jvp
def _sum_of_terms(rows: Side, columns: Side, row_features: Array, column_features: Array, gains: Array) -> Array:
    tile = (rows, columns, row_features, column_features)
    if hopper.applies(gains.dtype, len(row_features) - 2):
        return _in_kernel(tile, gains[None])[0]
    return jnp.matmul(gains, _terms(*tile), precision="highest")


def _weighers(tile: tuple) -> tuple[Callable[[Array], Array], Callable[[Array], Array]]:
    """Functions that sum the terms times the samples' values: with samples along the last axis, and the first."""
    row_features = tile[2]
    if hopper.applies(row_features.dtype, len(row_features) - 2):
        return partial(_in_kernel, tile), lambda values: _in_kernel(tile, values.T).T
    terms = _terms(*tile)
    return (
        lambda values: jnp.matmul(values, terms, precision="highest"),
        lambda values: jnp.einsum("ji,jf->if", terms, values, precision="highest"),
    )


def _in_strips(tile: tuple, values: Array) -> Array:
    """`values @ terms` a strip of samples at a time, since a kernel's tile is too large to hold."""
    rows, columns, row_features, column_features = tile
    m, n = row_features.shape[1], values.shape[1]
    width = math.gcd(n, 2 ** max(0, 26 - m.bit_length()))
    strips = tiles.in_steps((columns, column_features, values), Shape(m, n // width, 1, width))

    def strip(columns: Side, column_features: Array, values: Array) -> Array:
        return jnp.matmul(values, _terms(rows, columns, row_features, column_features), precision="highest")

    return tiles.fold_steps(lambda block: [jax.checkpoint(strip)(*block)], strips)


_in_kernel = partial(hopper.weighted_sums, _in_strips, _CAP)


@partial(_sum_of_terms.defjvp, symbolic_zeros=True)
def _sum_of_terms_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    """One thin matrix product gives the slopes in all of a query's features, and one a sample's and its gain."""
    (*_, row_features, column_features, gains), (*_, d_rows, d_columns, d_gains) = primals, tangents
    (weigh, weigh_by_sample), shape = _weighers(primals[:-1]), (len(gains), len(row_features))
    slope = jnp.zeros(row_features.shape[1], gains.dtype)
    if not isinstance(d_rows, SymbolicZero):
        weighted = column_features.reshape(shape).T * (gains / LOG2_E)
        slope += (d_rows * weigh(weighted)).sum(0)
    moved, partners = [], []
    if not isinstance(d_columns, SymbolicZero):
        moved, partners = [d_columns.reshape(shape) * (gains[:, None] / LOG2_E)], [row_features.T]
    if not isinstance(d_gains, SymbolicZero):
        moved, partners = [*moved, d_gains[:, None]], [*partners, jnp.ones_like(slope)[:, None]]
    if moved:
        slope += (jnp.hstack(partners) * weigh_by_sample(jnp.hstack(moved))).sum(1)
    return _sum_of_terms(*primals), slope


def _has_underflowed(problem: Problem, sums: Array) -> Array:
    """Whether the terms that were too small to hold could add up to a rounding error of the sum."""
    info = jnp.finfo(problem.dtype)
    return ~(sums > problem.sizes[1] * float(info.tiny) / float(info.eps))


def _judge(problem: Problem, sums: Array, shift: Any, **form: Any) -> tuple[Array, Array]:
    log_sum = jnp.log(sums) + (shift - _LIFT / LOG2_E)
    error = _error(problem, log_sum, **form)
    return log_sum, ~_has_underflowed(problem, sums) & (
        error <= jnp.minimum(problem.allowed_error(log_sum), _WORST_ERROR)
    )


def _error(
    problem: Problem, log_sum: Array, roundings: int = 0, by_product: bool = False, split: bool = False
) -> Array:
    """A bound on the rounding error of a log sum. docs/accuracy.md derives it."""
    d = problem.sizes[2]
    sharpest = 1.0 if problem.sharpness is None else problem.sharpness.max(where=problem.weights.live, initial=0)
    q, x = (jnp.sqrt(_squared_norms(side)) * (sharpest / _UNIT) for side in _local(problem, problem.dtype))

    # By Jensen's inequality the mean of u²/2 over the terms, weighted by their size, is at most this.
    depth = jnp.maximum(problem.log_weight - log_sum, 0) + 1
    u = jnp.sqrt(2 * depth)
    in_kernel = hopper.applies(problem.dtype, d)
    if by_product or d >= PRODUCT_FROM:
        widest = 1.0 if problem.sharpness is None else 1 / problem.sharpness.min()
        x = jnp.minimum(q + u * sharpest * widest, x.max())
        # Tensor cores lose 8 roundings to the split of their operands, and truncate as they add.
        of_product = 14 + d / 3 if in_kernel and d >= PRODUCT_FROM else 2 + min(d / 4, 2 * math.sqrt(d))
        error = of_product * q * x + 1.5 * (q + x) ** 2 + (4 + roundings) * depth
    else:
        error = 2 * q * u * (2.0**-22 if split and problem.dtype != jnp.float64 else 1) + (d + 4 + roundings) * depth
    if in_kernel:  # which lifts an exponent before it is complete: each rounding near 100 is worth 64 ln 2 near 1
        error += 45 * (d + 1 if d < PRODUCT_FROM else 4)
    return float(jnp.finfo(problem.dtype).eps) / 2 * error
