"""A window along one axis as a distribution: its mass, its reach, and draws. For use inside `in_float64`."""

import functools
import math
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.special import ndtri
from numpy.polynomial import Polynomial

from jaxpr_rec._core import quadrature
from jaxpr_rec._core.windows import COSINE, EXPONENTIAL, GAUSSIAN, Window, horner, linear_curve


class _Table(NamedTuple):
    scale: float
    edges: np.ndarray
    below: np.ndarray
    above: np.ndarray


def between(window: Window, start: Any, end: Any) -> Array:
    """The mass from `start` to `end`. One of them may be None, for no limit."""
    if end is None:
        return _below(window, -start) if window.is_built_in else 1 - _below(window, start)
    if start is None:
        return _below(window, end)
    if window.is_built_in:  # the far side of a symmetric window is the near side of its mirror image
        flip = start + end > 0
        start, end = jnp.where(flip, -end, start), jnp.where(flip, -start, end)
    return _below(window, end) - _below(window, start)


def reach(window: Window, tail: float) -> float:
    """The |u| beyond which at most this mass lies on either side."""
    if window is GAUSSIAN or window is EXPONENTIAL:
        return math.sqrt(-2 * math.log(tail)) if window is GAUSSIAN else -math.log(tail)
    if window.is_built_in:
        return window.radius
    _, edges, below, above = _table(window, 0)
    return float(max(-edges[below <= tail][-1], edges[above <= tail][0]))


def invert(window: Window, chance: Array, power: int = 0) -> Array:
    """The quantiles of the density that is proportional to |u|^power φ(u)."""
    if window is GAUSSIAN and not power:
        return ndtri(chance)
    table = _table(window, power)
    return jnp.interp(chance, table.below, table.edges)


def _below(window: Window, u: Array) -> Array:
    if window is GAUSSIAN:
        return lax.erfc(u * -math.sqrt(0.5)) / 2
    if not window.is_built_in:
        return _from_table(_table(window, 0), u)
    size = jnp.where(u < 0, -u, u)
    inside = jnp.where(size < window.radius, window.radius - size, 0)
    if window is EXPONENTIAL:
        tail = jnp.exp(-size) / 2
    elif window is COSINE:
        tail = jnp.sin(math.pi / 4 * inside) ** 2
    else:  # in powers of the distance from the edge, so that a small tail keeps its digits
        from_edge: Any = Polynomial(np.array(window.polynomial))(Polynomial([window.radius, -1])).integ()
        tail = horner(from_edge.coef / (2 * from_edge(window.radius)), inside)
    return jnp.where(u < 0, tail, 1 - tail)


@functools.lru_cache(maxsize=64)
def _table(window: Window, power: int) -> _Table:
    scale, edges, masses = quadrature.mass_table(linear_curve(window), window.radius, power)
    below, above = np.r_[0, masses.cumsum()], np.r_[masses[::-1].cumsum()[::-1], 0]
    return _Table(scale, edges, below / below[-1], above)


def _from_table(table: _Table, u: Array) -> Array:
    edges, below, half = jnp.asarray(table.edges), jnp.asarray(table.below), len(table.edges) // 2
    u = jnp.clip(u, table.edges[0], table.edges[-1])
    place = half * (1 + jnp.arcsinh(u / table.scale) / math.asinh(table.edges[-1] / table.scale))
    left = jnp.clip(place.astype(jnp.int32), 0, 2 * half - 1)
    return below[left] + (u - edges[left]) * (below[left + 1] - below[left]) / (edges[left + 1] - edges[left])
