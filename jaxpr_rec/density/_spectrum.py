"""Rules for one axis, as sums over the power |Σ w exp(iωx)|² of the samples. For use inside `in_float64`.

Lengths are in units of the column's width. The samples are wrapped around a circle many widths long, so that
neither outliers nor the space between modes cost any resolution.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxpr_rec._core.opaque import platform
from jaxpr_rec._solve.driver import iterate, verdict
from jaxpr_rec.density._sketch import SKETCH_ROWS, Column

_CIRCLES = {2**13: 16, 2**17: 32}  # the length of each, by its number of nodes

# A band of frequencies counts as signal if its power, in units of the noise and capped, is above the price.
_PRICE, _CAP, _DOUBT = 2.0, 10.0, 1.0

_LOG_STEP = 0.1  # between the bandwidths that are scored


class Spectrum(NamedTuple):
    power: Array  # at the frequencies 2πk/length, from k = 1
    size: Array  # the number of rows
    noise: Array  # the power that is left where the density has none: 1/size, or more if rows are duplicated

    @property
    def length(self) -> int:
        return _CIRCLES[2 * len(self.power)]

    def roughness(self, order: int, pilot: Array) -> Array:
        """∫ (f^(order))², as a sum over all pairs of a Gaussian's derivative with the bandwidth `pilot`."""
        squares = (2 * math.pi / self.length * jnp.arange(1, len(self.power) + 1)) ** 2
        return 2 / self.length * (squares**order * self.power * jnp.exp(-squares * pilot**2 / 2)).sum()


def node_count(rows: int) -> int:
    return min(_CIRCLES) if rows <= SKETCH_ROWS else max(_CIRCLES)


def binned(points: Array, shares: Array, columns: Column, nodes: int) -> Array:
    """The weight at each of the (d, nodes) nodes, shared linearly between neighbours. Atoms are left out."""
    places = (points - columns.origin) / columns.width * (nodes / _CIRCLES[nodes])
    places = jnp.where(abs(places) < 2.0**50, places, 0)
    left = jnp.floor(places)
    weights = jnp.where(points == columns.atom, 0, shares[:, None])
    parts = weights[..., None] * jnp.stack([1 - (places - left), places - left], axis=-1)
    index = (left.astype(jnp.int64)[..., None] + np.arange(2)) & (nodes - 1)
    index += nodes * np.arange(points.shape[1])[:, None]
    return jnp.zeros(points.shape[1] * nodes).at[index].add(parts, mode="promise_in_bounds").reshape(-1, nodes)


def spectrum(bins: Array, column: Column, size: Array) -> Spectrum:
    nodes = len(bins)
    transform = _fourier(bins)
    share, k = transform[0].real, np.arange(1, nodes // 2 + 1)
    damping = (2 + np.cos(2 * np.pi * k / nodes)) / 3  # by the binning, aliases included
    power = (transform.real**2 + transform.imag**2)[1:] / share**2 / damping
    # Rounded data repeats its spectrum beyond the frequency `last`. Just below that there is nothing but noise,
    # whose geometric mean is e^-γ times its mean, and is not moved by a few peaks.
    last = jnp.minimum(_CIRCLES[nodes] * column.width / (2 * column.step), nodes // 2)
    top = (k > last / 2) & (k <= last)
    seen = jnp.exp(jnp.log((power + 1e-30).astype(jnp.float32)).astype(float).mean(where=top) + np.euler_gamma)
    size = size * share
    noise = jnp.minimum(jnp.where(seen * size > 1.4, seen, 1 / size), 0.5)
    return Spectrum(jnp.where(k <= last, power, noise), size, noise)


def _fourier(bins: Array) -> Array:
    return jnp.fft.rfft(bins.astype(jnp.float32)).astype(complex) if platform() == "tpu" else jnp.fft.rfft(bins)


def least_risk(found: Spectrum) -> Array:
    """The h with the least mean integrated squared error, for the density whose spectrum is this one without noise.

    Cross-validation takes all of the power for signal, which is why it is erratic. Chiu drops it beyond a cutoff.
    Here each cutoff is weighed by the evidence for it, so that the result moves smoothly with the data.
    """
    band, sizes, logs, losses, spreads = _tables(2 * len(found.power))
    means = jax.ops.segment_sum(found.power, band, len(sizes), indices_are_sorted=True) / sizes
    # Frequencies that are 2π apart in these units are about independent.
    gains = (jnp.minimum(means / found.noise, _CAP) - _PRICE) * sizes / found.length
    up_to = np.tri(len(sizes))
    evidence = (up_to * gains).sum(axis=1) / _DOUBT
    odds = jnp.exp(evidence - lax.stop_gradient(evidence.max()))
    signal = (up_to * odds[:, None]).sum(axis=0) / odds.sum() * (means - found.noise) / (1 - found.noise)
    risks = (losses * signal + spreads * found.noise * (1 - signal)).sum(axis=1)
    best = risks[1:-1].argmin()
    before, at, after = lax.dynamic_slice_in_dim(risks, best, 3)
    shift = ((before - after) / jnp.maximum(2 * (before - 2 * at + after), 1e-300)).clip(-1, 1)
    return jnp.minimum(jnp.exp(logs[1] + _LOG_STEP * (best + shift)), 0.5 * found.noise**0.2)


@functools.cache
def _tables(nodes: int) -> tuple[np.ndarray, ...]:
    """Each frequency's band and the bands' sizes. The log bandwidths, and their squared bias and variance by band."""
    length, k = _CIRCLES[nodes], np.arange(1, nodes // 2 + 1)
    _, first, band, sizes = np.unique(
        np.floor(16 * np.log1p(k / 32)), return_index=True, return_inverse=True, return_counts=True
    )
    logs = np.arange(math.log(0.5 * length / nodes), 0, _LOG_STEP)
    passed = np.exp(-((2 * np.pi / length * k * np.exp(logs)[:, None]) ** 2) / 2)
    return band, sizes, logs, *(np.add.reduceat(a**2, first, axis=1) for a in (1 - passed, passed))


def sheather_jones(found: Spectrum, scale: Array, is_direct: bool) -> Array:
    """With R's constants and divisors. `scale` is the deviation of the normal density that sets the first pilots."""
    n = found.size

    def roughness(order: int, pilot: Array) -> Array:
        return found.roughness(order, pilot) * n / (n - 1)

    third = roughness(3, 1.23 * scale * n ** (-1 / 9))
    if is_direct:
        return _optimal(roughness(2, (2.394 / (n * third)) ** (1 / 7)), n)
    ratio = 1.357 * (roughness(2, 1.24 * scale * n ** (-1 / 7)) / third) ** (1 / 7)
    return _fixed_point(lambda h: _optimal(roughness(2, ratio * h ** (5 / 7)), n), least_risk(found))


def botev(found: Spectrum) -> Array:
    """Each derivative's roughness sets the pilot of the one below it, from the seventh down, with no normal density."""
    n = 1 / found.noise

    def improved(h: Array) -> Array:
        roughness = found.roughness(7, math.sqrt(2) * h)
        for order in range(6, 1, -1):
            factor = (1 + 0.5 ** (order + 0.5)) / 3 * math.prod(range(1, 2 * order, 2)) / math.sqrt(math.pi / 2)
            roughness = found.roughness(order, math.sqrt(2) * (factor / (n * roughness)) ** (1 / (3 + 2 * order)))
        return jnp.minimum(_optimal(roughness, n), 0.5 * n**-0.2)  # few samples may leave the equation no root

    return _fixed_point(improved, least_risk(found))


def _optimal(roughness: Array, n: Array) -> Array:
    return (2 * math.sqrt(math.pi) * n * roughness) ** -0.2


def _fixed_point(function: Callable[[Array], Array], start: Array) -> Array:
    """The function rises with h, so this is the nearest stable root. Ties and clusters add far ones that are not."""

    def step(h: Array, _: Array) -> tuple[Array, Array]:
        new = function(h)
        return new, verdict(abs(new / h - 1) < 1e-8, new)

    return iterate(step, lax.stop_gradient(start), 300).state
