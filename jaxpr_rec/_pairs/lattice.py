"""Gaussian sums by way of a lattice: spread the samples with B-splines, convolve, and read with B-splines.

Lengths here are in lattice steps. The kernel on the lattice is the Gaussian with the splines' blur taken out, so
the error left is aliasing, which is small and relative to each term. docs/accuracy.md derives its bound.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.polynomial import Polynomial, hermite_e

from jaxpr_rec._core.opaque import platform
from jaxpr_rec._core.windows import horner
from jaxpr_rec._pairs import tiles, tree

Place = Callable[[Any, Any], tuple[Array, Array, Array]]


class Scheme(NamedTuple):
    order: int  # of the splines: a point touches so many nodes along each axis
    density: float  # nodes per bandwidth
    reach: int  # of the kernel


@functools.cache
def spline_pieces(order: int) -> np.ndarray:
    """[power, node]: the polynomials in f that weigh nodes 0, 1, ... for a point at f + order/2 - 1, 0 ≤ f < 1."""
    pieces = np.zeros((order, order))
    for node in range(order):
        whole = order - 1 - node
        for power in range(order):  # in integers, because the truncated powers cancel
            total = sum((-1) ** k * math.comb(order, k) * (whole - k) ** (order - 1 - power) for k in range(whole + 1))
            pieces[power, node] = math.comb(order - 1, power) * total / math.factorial(order - 1)
    return pieces


def stencils(positions: Array, order: int) -> tuple[Array, Array]:
    """For (d, count) positions: the first node (d, count) and the weights (d, count, order) along each axis."""
    first = lax.stop_gradient(jnp.floor(positions))
    return first.astype(jnp.int32), horner(spline_pieces(order), (positions - first)[..., None])


def kernel(scheme: Scheme, blurs: int, distance: Any, stretch: Any = 1.0, xp: Any = jnp) -> Any:
    """What becomes exp(-(stretch · distance / density)²/2) when the spline blurs it so many times."""
    step = stretch / scheme.density
    square = (distance * step) ** 2
    series = _deblurring(scheme.order, blurs)  # [power of square, power of step²]
    return horner([horner(row, step**2) for row in series], square) * xp.exp(-square / 2)


@functools.cache
def error_kernel(scheme: Scheme) -> tuple[np.ndarray, float]:
    """(e, c) such that, along one axis, a term errs by at most c plus what the lattice gives with the kernel e."""
    order, reach = scheme.order, scheme.reach
    fractions = np.linspace(0, 1, 33)
    weights = horner(spline_pieces(order), fractions[:, None])
    apart = np.arange(-reach - order, reach + order + 1)
    distance = apart[:, None, None] + fractions[:, None] - fractions

    def through_lattice(taps: np.ndarray) -> np.ndarray:
        nodes = apart[:, None, None] + np.arange(order)[:, None] - np.arange(order)
        return weights @ np.pad(taps, 2 * order)[nodes + reach + 2 * order] @ weights.T

    exact = np.exp(-((distance / scheme.density) ** 2) / 2)
    error = abs(through_lattice(kernel(scheme, 2, np.arange(-reach, reach + 1), xp=np)) - exact) + 1e-15 * exact
    taps = np.array([error[abs(distance - node) <= 0.5].max() for node in range(-reach, reach + 1)])
    inside = abs(distance) < reach - order
    taps *= 1.05 * (error[inside] / through_lattice(taps)[inside]).max()
    return taps, 1.05 * max((error - through_lattice(taps)).max(), math.exp(-((reach / scheme.density) ** 2) / 2))


def spread(place: Place, points: Any, whole: Any, count: Any, order: int, shape: tuple[int, ...]) -> Array:
    """The float64 lattice of the first `count` rows of `points`.

    `place(rows, whole)` gives their stencils and masses, and must not close over traced values.
    """
    return _spread(place, order, shape, points, whole, jnp.asarray(count, jnp.int32))


def convolve(lattice: Array, kernels: Array) -> Array:
    """Convolve each axis with its row of `kernels`, and keep the nodes that the whole kernel covers.

    Each side must be a multiple of the kernel's length less one: then a long banded product is two block products.
    """
    block, side = kernels.shape[1] - 1, len(lattice)
    is_short = side <= 6 * block  # then the whole band is as fast, and needs half the memory
    lag = np.arange(side if is_short else 2 * block)[:, None] - np.arange(side - block if is_short else block)
    for taps in kernels[::-1]:
        band = jnp.where((lag >= 0) & (lag <= block), taps[np.clip(lag, 0, block)], 0).astype(lattice.dtype)
        if is_short:
            lattice = jnp.matmul(lattice, band, precision="highest")
        else:
            both = jnp.matmul(lattice.reshape(-1, block), jnp.hstack(jnp.split(band, 2)), precision="highest")
            both = both.reshape(*lattice.shape[:-1], -1, 2 * block)
            lattice = lax.collapse(both[..., :-1, :block] + both[..., 1:, block:], -2)
        lattice = jnp.moveaxis(lattice, -1, 0)
    return lattice


def read(lattices: Array, positions: Array, count: Array, order: int) -> Array:
    """The values of lattices, stacked along a last axis, at the first `count` tiles of (d, tiles, size) positions."""
    d, stacked = len(positions), lattices.shape[-1]

    def tile(positions: Array, _: None, lattices: Array) -> Array:
        first, weights = stencils(positions, order)
        axes = lax.GatherDimensionNumbers(tuple(range(1, d + 1)), (), tuple(range(d)))
        corners = first.at[-1].multiply(stacked).T
        values: Any = lax.gather(lattices, corners, axes, (*(order,) * (d - 1), order * stacked), mode="clip")
        values = values.reshape(-1, *(order,) * d, stacked)
        for k, along in enumerate(weights.astype(lattices.dtype)):
            values = sum(values[:, a] * along[:, a].reshape(-1, *(1,) * (d - k)) for a in range(order))
        return values.T

    walk, shape = tiles.every_pair(count), (stacked, *positions.shape[1:])
    return tiles.over_pairs(walk, tile, positions, None, lax.collapse(lattices, -2), out=shape)


def tile_size(count: int, order: int, d: int) -> int:
    """How many points to spread or read in a step."""
    return min(count, tiles.even_size(count, tiles.scaled(min(8192, 2**19 // order**d)), 8))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1, 2))
def _spread(place: Place, order: int, shape: tuple[int, ...], points: Any, whole: Any, count: Array) -> Array:
    n, d = len(jax.tree.leaves(points)[0]), len(shape)
    size = (
        tiles.even_size(n, min(2**16, max(n // 16, 2**10)))
        if d == 3 and platform() == "cpu"
        else tile_size(n, order, d)
    )

    def add(piece: Array, lattice: Array) -> Array:
        rows, index = tiles.piece(points, piece * size, size)
        first, weights, masses = place(rows, whole)
        return _deposit(lattice, first, weights, jnp.where((index >= piece * size) & (index < count), masses, 0))

    return lax.fori_loop(0, tiles.ceil_div(count, size), add, jnp.zeros(shape))


@_spread.defjvp
def _spread_jvp(place: Place, order: int, shape: tuple[int, ...], primals: Any, tangents: Any) -> tuple[Array, Array]:
    def tile(rows: Any, _: None, whole: Any) -> Array:
        points, wanted = jax.tree.map(lambda a: jnp.moveaxis(a, -1, 0), rows)
        first, weights, masses = place(points, whole)
        return _scatter(jnp.zeros(shape), first, weights, jnp.where(wanted, masses, 0))

    def by_scatter(points: Any, whole: Any) -> Array:
        wanted = tiles.cut(jnp.arange(n) < count, size, False)
        rows = jax.tree.map(lambda a: tiles.cut(jnp.moveaxis(a, 0, -1), size), points), wanted
        walk = tiles.every_pair(tiles.ceil_div(count, size))
        return tiles.over_pairs(walk, tile, rows, None, whole, out=shape, role=tiles.Role.WHOLE)

    n, count = len(jax.tree.leaves(primals[0])[0]), primals[2]
    size = tile_size(n, order, len(shape))
    return _spread(place, order, shape, *primals), jax.jvp(by_scatter, primals[:2], tangents[:2])[1]


def _deposit(lattice: Array, first: Array, weights: Array, masses: Array) -> Array:
    """Add each point's mass times its stencil to the lattice. Every stencil must lie inside it."""
    d, count, order = weights.shape
    if platform() != "cpu" or d == 1:
        return _scatter(lattice, first, weights, masses)

    # On CPU a loop that touches few bytes a turn compiles to one kernel, three times as fast as a scatter. So in
    # three dimensions each turn adds one plane of a stencil.
    planes = order ** (d - 2)
    if d == 3:  # where the lattice outgrows the cache, unless neighbours take their turns together
        turns = tree.sort_by(
            (first[0] * lattice.shape[1] + first[1]).astype(jnp.float32), jnp.arange(count, dtype=jnp.int32)
        )
        first, weights, masses = first[:, turns], weights[:, turns], masses[turns]
    weights = weights * jnp.where(jnp.arange(d)[:, None] == 0, masses, 1)[..., None]

    def add(turn: Array, lattice: Array) -> Array:
        j, plane = lax.div(turn, np.int32(planes)), lax.rem(turn, np.int32(planes))

        def pick(array: Array, start: tuple[Any, ...], size: int = 1) -> Array:
            start = tuple(jnp.int32(i) for i in start)
            return lax.dynamic_slice(
                array, start, (1,) * (array.ndim - 1) + (size,), allow_negative_indices=False
            ).ravel()

        corner = [pick(first, (k, j))[0] for k in range(d)]
        block = pick(weights, (d - 2, j, 0), order)[:, None] * pick(weights, (d - 1, j, 0), order)
        if d == 3:
            corner[0], block = corner[0] + plane, (pick(weights, (0, j, plane)) * block)[None]
        block += lax.dynamic_slice(lattice, corner, block.shape, allow_negative_indices=False)
        return lax.dynamic_update_slice(lattice, block, corner, allow_negative_indices=False)

    return lax.while_loop(
        lambda state: state[0] < count * planes, lambda state: (state[0] + 1, add(*state)), (jnp.int32(0), lattice)
    )[1]


def _scatter(lattice: Array, first: Array, weights: Array, masses: Array) -> Array:
    d = len(first)
    axes = lax.ScatterDimensionNumbers(tuple(range(1, d + 1)), (), tuple(range(d)))
    return lax.scatter_add(lattice, first.T, jax.vmap(_outer, (1, 0))(weights, masses), axes, mode="promise_in_bounds")


def _outer(weights: Array, mass: Array) -> Array:
    return functools.reduce(lambda block, along: block[..., None] * along, weights, mass)


@functools.cache
def _deblurring(order: int, blurs: int) -> np.ndarray:
    """Divide by the spline's transform, sinc^order, as a series: each ω^2k turns the Gaussian into He_2k times it."""
    terms = order + 2
    sinc = Polynomial([(-0.25) ** k / math.factorial(2 * k + 1) for k in range(terms)])
    blur = (sinc ** (order * blurs)).coef[:terms]
    inverse = [1.0]
    for k in range(1, terms):
        inverse.append(-float(np.dot(blur[1 : k + 1], inverse[::-1])))
    series = np.zeros((terms, terms))
    for k in range(terms):
        series[: k + 1, k] = (-1) ** k * inverse[k] * hermite_e.herme2poly([0] * (2 * k) + [1])[::2]
    return series
