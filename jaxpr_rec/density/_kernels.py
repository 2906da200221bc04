"""Each sample's window along one axis, with its images, and exact sums of their products over the axes.

All of it is for use inside `in_float64`.
"""

import dataclasses
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxpr_rec._core.pytree import pytree, static
from jaxpr_rec._core.windows import Window
from jaxpr_rec._pairs import direct, tiles
from jaxpr_rec._pairs.problem import LARGEST_EXPONENT, Weights
from jaxpr_rec.density import _tails
from jaxpr_rec.density._domain import MOST_TURNS, NEGLIGIBLE


@pytree
class Kernels:
    """κ_j(q) = φ((q - x_j)/h) + Σ r_j φ((q - x'_j)/h), over the images x' of each sample. All arrays are (n,)."""

    centre: Array
    inverse: Array  # 1/h
    mirrors: tuple[tuple[Array, Array], ...]  # x' and r for each bound
    period: Any  # None, or an array with which there is an image at each turn, and r = 1
    window: Window = static()

    def height(self, q: Array) -> tuple[Any, Any]:
        """κ as factor · exp(exponent)."""
        window = self.window
        if self.period is not None:
            u, turn = self._nearest(q)
            top = self._top([u, u - turn, u + turn])
            return _over_turns(partial(_height, window), self._turns(), turn, (u,), (top,)), top
        us = [(q - centre) * self.inverse for centre in self._centres]
        if len(us) == 1 and window.is_log and window.decreasing:
            return 1.0, window.along_axis(us[0])
        top = self._top(us)
        return self._with_gains([_height(window, u, top) for u in us]), top

    def mass(self, start: Array | None, end: Array | None) -> Array:
        """The integral of κ over that of φ. On a circle the range is at most one turn."""
        between = partial(_tails.between, self.window)
        if self.period is not None:
            assert start is not None and end is not None
            u, turn = self._nearest(start)
            return _over_turns(between, self._turns() + 1, turn, (u, u + (end - start) * self.inverse), ())
        ends = (
            [None if at is None else (at - centre) * self.inverse for at in (start, end)] for centre in self._centres
        )
        return self._with_gains([between(*pair) for pair in ends])

    @property
    def log_scale(self) -> Array:
        """What makes a density of φ((q - x)/h)."""
        return jnp.log(self.inverse) - self.window.log_mass(1)

    @property
    def _centres(self) -> list[Array]:
        return [self.centre, *(place for place, _ in self.mirrors)]

    def _with_gains(self, terms: list[Array]) -> Array:
        """The sum of a term for each of `_centres`."""
        return sum((gain * term for term, (_, gain) in zip(terms[1:], self.mirrors)), terms[0])

    def _nearest(self, q: Array) -> tuple[Array, Array]:
        """The distance to the nearest image, and the period, both in bandwidths."""
        apart = q - self.centre
        return (apart - jnp.round(apart / self.period) * self.period) * self.inverse, self.period * self.inverse

    def _turns(self) -> Array:
        turns = _tails.reach(self.window, NEGLIGIBLE) / (self.period * self.inverse).min()
        return jnp.where(turns <= 100 * MOST_TURNS, jnp.ceil(turns), 1).astype(jnp.int32)

    def _top(self, us: list[Array]) -> Array:
        """An exponent to take out of the terms, the first of which is the nearest."""
        if not self.window.is_log:
            return jnp.zeros(())
        top = reduce(jnp.maximum, map(self.window.along_axis, us[:1] if self.window.decreasing else us))
        return lax.stop_gradient(jnp.where(top > -jnp.inf, top, 0))


def log_sums(kernels: list[Kernels], weights: Weights, points: Array, skip: Array | None, pending: Array) -> Array:
    """log Σ_j w_j Π_k κ_jk(q_k)/h_jk for the pending (d, m) points, with windows that integrate to 1."""
    level = weights.logs + sum(axis.log_scale for axis in kernels)
    index = None if skip is None else jnp.arange(len(level), dtype=jnp.int32)

    def parts(rows: Any, columns: Any) -> tuple[Array, Array]:
        (points, skip, _), (kernels, exponent, index), factor = rows, columns[0], columns[1]
        for axis, q in zip(kernels, points):
            height = axis.height(q)
            factor, exponent = factor * height[0], exponent + height[1]
        return (factor if skip is None else jnp.where(skip == index, 0, factor)), exponent

    def size(rows: Any, columns: Any) -> Array:
        factor, exponent = parts(rows, columns)
        return jnp.where(factor > 0, exponent, -jnp.inf)

    def term(rows: Any, columns: Any) -> Array:
        factor, exponent = parts(rows, columns)
        return factor * jnp.exp(jnp.minimum(exponent - rows[2], LARGEST_EXPONENT))

    columns = (kernels, level, index), weights.gains
    shift = over_samples(size, *lax.stop_gradient(((list(points), skip, None), *columns)), pending, largest=True)
    shift = jnp.where(pending & (shift > -jnp.inf), shift, 0)
    sums = over_samples(term, (list(points), skip, shift), *columns, pending)
    is_empty = ~pending | (sums <= 0)
    return jnp.where(is_empty, -jnp.inf, shift + jnp.log(jnp.where(is_empty, 1, sums)))


def masses(
    kernels: list[Kernels], shares: Array, starts: list[Array | None], ends: list[Array], wanted: Any = True
) -> Array:
    """Σ_j shares_j Π_k ∫ κ_jk over m boxes, which are given axis by axis."""

    def term(rows: Any, columns: Any) -> Array:
        return reduce(jnp.multiply, (axis.mass(*box) for axis, *box in zip(columns[0], *rows)), columns[1])

    return over_samples(term, (starts, ends), kernels, shares, jnp.broadcast_to(wanted, len(ends[0])))


def over_samples(
    term: Callable[[Any, Any], Array], rows: Any, columns: Any, gains: Array, pending: Array, largest: bool = False
) -> Array:
    """The sum, or maximum, of `term(rows, (columns, gains))` over the samples. Padding has a gain of 0."""
    m, n = len(pending), len(gains)
    layout: direct.Dense = direct.OneTile(tiles.Shape(m, 1, 1, n))
    if m * n > 2**18:
        shape = tiles.tile_shape(m, n, rows=128, unroll=1, pairs=2**16, steps=4)
        layout = direct.Dense(shape if m >= 16 else dataclasses.replace(shape, rows=m))
    chosen, shape = layout.rows(pending), layout.shape
    walk = None if isinstance(layout, direct.OneTile) else tiles.every_pair(chosen.tiles_in_use, -(-n // shape.columns))

    def tile(rows: Any, columns: Any, _: None) -> Array:
        return tiles.fold(term, rows, columns, shape, largest)

    tiled = jax.tree.map(layout.columns, columns), layout.columns(gains, 0)
    return chosen.restore(tiles.over_pairs(walk, tile, chosen.take(rows), tiled, out=chosen.shape, largest=largest))


def _height(window: Window, u: Array, top: Array) -> Array:
    return jnp.exp(window.along_axis(u) - top) if window.is_log else window.along_axis(u).astype(u.dtype)


def _over_turns(term: Any, count: Array, turn: Array, places: tuple[Array, ...], rest: tuple[Array, ...]) -> Array:
    """The sum of `term(*places, *rest)` with the places moved by each number of turns from -count to count."""

    def moved(i: Array, turn: Array, *arguments: Array) -> Array:
        return term(*(place + i * turn for place in arguments[: len(places)]), *arguments[len(places) :])

    return _series(moved, count, (turn, *places, *rest))


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _series(term: Callable[..., Array], count: Array, arguments: tuple[Array, ...]) -> Array:
    """Σ term(i, *arguments) for |i| ≤ count, elementwise. Its slopes are such sums too, so `count` may be traced."""
    first = term(0, *arguments) + term(-1, *arguments) + term(1, *arguments)
    return lax.fori_loop(2, count + 1, lambda i, total: total + term(-i, *arguments) + term(i, *arguments), first)


@_series.defjvp
def _series_jvp(term: Callable[..., Array], primals: Any, tangents: Any) -> tuple[Array, Array]:
    def slope(k: int, i: Array, *arguments: Array) -> Array:
        def along(value: Array) -> Array:
            return term(i, *arguments[:k], value, *arguments[k + 1 :])

        return jax.jvp(along, (arguments[k],), (jnp.ones_like(arguments[k]),))[1]

    slopes = (_series(partial(slope, k), *primals) * tangent for k, tangent in enumerate(tangents[1]))
    return _series(term, *primals), reduce(jnp.add, slopes)
