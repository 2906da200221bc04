"""Sums for any window, from float64 differences of the user's own numbers. This way is right for every query."""

import dataclasses
import math
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxpr_rec._core.windows import Window
from jaxpr_rec._pairs import slopes, tiles
from jaxpr_rec._pairs.exp2 import LOG2_E, exp2
from jaxpr_rec._pairs.problem import LARGEST_EXPONENT, Parts, Problem, Samples, Weights
from jaxpr_rec._pairs.tiles import Selection, Shape, Walk, cut, over_pairs

_AXES_AT_ONCE = 16  # more are looped over, to bound the size of the program
_SAFE_PRODUCT = 64  # so many factors of a window cannot underflow float64 between them


class Side(NamedTuple):
    """The queries or the samples of a tile."""

    points: Parts
    level: Any  # a sample's log-weight, or a query's shift
    key: Any  # a sample's index, or that of the sample that a query leaves out
    gain: Any = None
    sharpness: Array | None = None


class Dense(NamedTuple):
    """The layout in which each query meets every sample. `pruned.Pruned` is the other."""

    shape: Shape

    def rows(self, pending: Array) -> Selection:
        return tiles.select(pending, self.shape.rows)

    def columns(self, array: Array, fill: Any = None) -> Array:
        return cut(array, self.shape.columns, fill)

    def walk(self, problem: Problem, chosen: Selection, floor: Array | None) -> Walk:
        """Visit at least the pairs whose log term is above their query's floor."""
        return tiles.every_pair(chosen.tiles_in_use, tiles.ceil_div(problem.sizes[1], self.shape.columns))

    def shifts(self, problem: Problem, chosen: Selection, rows: Side, columns: Side) -> Array:
        """For each query, a log term of its own that is near the largest."""
        return largest_terms(problem, self, chosen, rows, columns, None)


class OneTile(Dense):
    """The layout for small problems, which has no loops and so compiles fastest."""

    def rows(self, pending: Array) -> Any:
        return tiles.Everything(pending.shape)

    def columns(self, array: Array, fill: Any = None) -> Array:
        return array

    def walk(self, problem: Problem, chosen: Selection, floor: Array | None) -> Any:
        return None


def is_small(m: int, n: int, d: int) -> bool:
    return m * n * tiles.ceil_div(d, 8) <= 2**18


def dense(problem: Problem, for_slopes: bool = False, rows: int = 128) -> Dense:
    m, n, d = problem.sizes
    if is_small(m, n, d):
        return OneTile(Shape(m, 1, 1, n))
    if for_slopes:  # which keep a few numbers for each pair and axis
        return Dense(
            tiles.tile_shape(m, n, rows=rows, unroll=min(unroll(d), 4), pairs=max(2**13, 2**18 // d), steps=16)
        )
    return Dense(tiles.tile_shape(m, n, rows=rows, unroll=unroll(d), pairs=2**19 if d <= _AXES_AT_ONCE else 2**16))


def unroll(d: int) -> int:
    return 8 if d <= 4 else 4 if d <= 8 else 2 if d <= _AXES_AT_ONCE else 1


def log_sums(problem: Problem, pending: Array, layout: Any) -> Array:
    """The log sums of the pending queries, for one bandwidth."""
    d, window = problem.sizes[2], problem.window
    if window.is_log or (d > _SAFE_PRODUCT and not window.radial):
        return _shifted_log_sums(problem, pending, layout)
    chosen, rows, columns = _arrange(problem, pending, layout)

    def tile(rows: Side, columns: Side, inverse: Array) -> Array:
        def term(rows: Side, columns: Side) -> Array:
            return _without_own(window_at(window, rows, columns, inverse)[0] * columns.gain, rows, columns, 0)

        return tiles.fold(term, rows, columns, layout.shape)

    columns = columns._replace(gain=layout.columns(problem.weights.linear, 0))
    walk = layout.walk(problem, chosen, None)
    log_sum = jnp.log(chosen.restore(over_pairs(walk, tile, rows, columns, problem.inverse, out=chosen.shape)))
    if not problem.is_weighted:
        return log_sum
    # Log-weights can span more than float64 does, and the only samples in reach may be the light ones.
    lost = pending & (log_sum < -LARGEST_EXPONENT) & (problem.weights.logs.min() < -LARGEST_EXPONENT / 2)
    return jnp.where(lost, tiles.when_any(lost, lambda: _shifted_log_sums(problem, lost, layout), log_sum), log_sum)


def few_log_sums(problem: Problem, pending: Array) -> Array:
    """`log_sums` for a few queries, where the time goes into reading the samples: each is read once, in place."""
    m, n, d = problem.sizes
    size = tiles.even_size(n, tiles.scaled(max(2**10, 2**17 // (d + m))))

    def of_piece(first: Array) -> Array:
        by_row = problem.stored.given, problem.stored.usable, problem.sharpness
        (given, usable, sharpness, weights), index = tiles.piece(
            (*by_row, problem.weights if problem.is_weighted else None), first, size
        )
        weights = weights or Weights(jnp.zeros(size), jnp.ones(size))
        piece = dataclasses.replace(
            problem,
            stored=Samples(given, usable, problem.stored.stand_in),
            weights=Weights(weights.logs, jnp.where(index >= first, weights.gains, 0)),
            sharpness=sharpness,
            skip=None if problem.skip is None else problem.skip - index[0],
        )
        return log_sums(piece, pending, OneTile(Shape(m, 1, 1, size)))

    return jax.nn.logsumexp(lax.map(of_piece, jnp.arange(0, n, size, dtype=jnp.int32)), axis=0)


def differentiable_log_sums(problem: Problem, pending: Array, log_sum: Array, layout: Any) -> Array:
    """The log sums again, less a constant, in a form that has derivatives. `log_sum` must be finite."""
    window, dtype, is_weighted = problem.window, problem.dtype, problem.is_weighted
    shift = lax.stop_gradient(log_sum)
    chosen, rows, columns = _arrange(problem, pending, layout)
    rows = rows._replace(level=chosen.take(shift))
    weights = problem.weights
    columns = columns._replace(level=layout.columns(weights.logs, 0), gain=layout.columns(weights.gains, 0))

    def term(rows: Side, columns: Side, inverse: Any) -> Array:
        factor, exponent = window_at(window, rows, columns, inverse)
        size = columns.gain if factor is None else columns.gain * factor
        # Only terms that a zero gain or factor removes can reach these caps.
        level = lax.stop_gradient(rows.level)
        if factor is None:
            exponent = (exponent + columns.level - level) * (_tempering(level) * LOG2_E)
            size *= exp2(tiles.smaller(exponent, 100).astype(dtype))
        elif is_weighted or exponent is not None:
            exponent = lax.stop_gradient(columns.level) - level + (0 if exponent is None else exponent)
            size *= jnp.exp(tiles.smaller(exponent, LARGEST_EXPONENT))
        return _without_own(size, rows, columns, 0)

    walk = layout.walk(problem, chosen, rows.level - margin(problem))
    inverse = problem.inverse[:1] if problem.is_isotropic else problem.inverse
    sums = over_pairs(walk, partial(slopes.tile_sum, term, layout.shape), rows, columns, inverse, out=chosen.shape)
    sums = chosen.restore(sums)
    return jnp.log(jnp.where(pending, sums, 1)) / _tempering(shift)


def largest_terms(
    problem: Problem, layout: Any, chosen: Selection, rows: Side, columns: Side, floor: Array | None
) -> Array:
    window = problem.window

    def tile(rows: Side, columns: Side, inverse: Array) -> Array:
        return tiles.fold(partial(log_term, window, inverse=inverse), rows, columns, layout.shape, largest=True)

    walk = layout.walk(problem, chosen, floor)
    return over_pairs(walk, tile, rows, columns, problem.inverse, out=chosen.shape, largest=True)


def log_term(window: Window, rows: Side, columns: Side, inverse: Array) -> Array:
    factor, exponent = window_at(window, rows, columns, inverse)
    total = columns.level if exponent is None else columns.level + exponent
    return _without_own(total if factor is None else total + jnp.log(factor), rows, columns, -jnp.inf)


def window_at(window: Window, rows: Side, columns: Side, inverse: Array) -> tuple[Any, Any]:
    """The window between broadcast queries and samples, as factor · exp(exponent). Either may be None."""
    d = len(inverse)
    radial = window.is_round and d > 1
    is_sum = radial or window.is_log

    def over_axes(q: Parts, x: Parts, inverse: Array) -> Array:
        total = None
        for k in range(len(inverse)):
            u = difference([part[k] for part in q], [part[k] for part in x]) * inverse[k]
            if not radial:
                u = window.along_axis(u if columns.sharpness is None else u * columns.sharpness).astype(u.dtype)
            value = u * u if radial else u
            total = value if total is None else total + value if is_sum else total * value
        assert total is not None
        return total

    axes = (rows.points, columns.points, inverse)
    groups, first = divmod(d - 1, _AXES_AT_ONCE)
    total = over_axes(*(jax.tree.map(lambda a: a[: first + 1], axes) if groups else axes))
    exponent: Any = None
    if groups:
        rescale = not is_sum and d > _SAFE_PRODUCT

        def step(carry: Any, group: Any) -> Any:
            total, exponent = carry
            total = total + over_axes(*group) if is_sum else total * over_axes(*group)
            if rescale:
                size = lax.stop_gradient(jnp.where(total > 0, total, 1))
                total, exponent = total / size, exponent + jnp.log(size)
            return (total, exponent), None

        rest = jax.tree.map(lambda a: a[first + 1 :].reshape(groups, _AXES_AT_ONCE, *a.shape[1:]), axes)
        (total, exponent), _ = lax.scan(step, (total, jnp.zeros_like(total) if rescale else None), rest)
    if radial:
        total = window.at_square(total if columns.sharpness is None else total * columns.sharpness**2).astype(
            total.dtype
        )
    return (None, total) if window.is_log else (total, exponent)


def difference(q: Any, x: Any) -> Array:
    """q - x for numbers in one or two parts, exact where they are close."""
    total = q[0] - x[0]
    total = total + q[1] if len(q) > 1 else total
    return total - x[1] if len(x) > 1 else total


def _arrange(problem: Problem, pending: Array, layout: Any) -> tuple[Selection, Side, Side]:
    m, n, _ = problem.sizes
    chosen = layout.rows(pending)
    index = None if problem.skip is None else jnp.arange(n, dtype=jnp.int32)
    columns = jax.tree.map(layout.columns, Side(problem.samples, None, index, None, problem.sharpness))
    columns = columns._replace(level=layout.columns(problem.weights.live_logs, -jnp.inf))
    return chosen, chosen.take(Side(problem.queries, jnp.zeros(m), problem.skip)), columns


def _shifted_log_sums(problem: Problem, pending: Array, layout: Any) -> Array:
    window, dtype = problem.window, problem.dtype
    chosen, rows, columns = _arrange(problem, pending, layout)
    shift = layout.shifts(problem, chosen, rows, columns)
    empty = shift == -jnp.inf
    shift = jnp.where(empty, 0, shift)

    def tile(rows: Side, columns: Side, inverse: Array) -> Array:
        def term(rows: Side, columns: Side) -> Array:
            return exp2(((log_term(window, rows, columns, inverse) - rows.level) * rows.gain).astype(dtype))

        return tiles.fold(term, rows, columns, layout.shape)

    rows = rows._replace(level=shift, gain=_tempering(shift) * LOG2_E)
    walk = layout.walk(problem, chosen, jnp.where(empty, jnp.inf, shift - margin(problem) / _tempering(shift)))
    sums = over_pairs(walk, tile, rows, columns, problem.inverse, out=chosen.shape)
    return chosen.restore(shift + jnp.log(sums) / _tempering(shift))


def margin(problem: Problem) -> Array:
    """Terms this far below one that is kept cannot add up to a fifth of the tolerance."""
    return math.log(5 * problem.sizes[1]) - jnp.log(problem.tolerance)


def _tempering(shift: Array) -> Array:
    """1, except where exponents are so large that their rounding errors alone could overflow.

    There exponents are scaled down before the sum and its log is scaled back, which errs by log(n) parts in 2^48.
    """
    return 2.0**48 / jnp.maximum(jnp.abs(shift), 2.0**48)


def _without_own(term: Array, rows: Side, columns: Side, nothing: float) -> Array:
    return term if rows.key is None else jnp.where(rows.key == columns.key, nothing, term)
