"""Rules for one axis, as sums over the power |Σ w exp(iωx)|² of the samples.

Lengths are in units of the column's width. The samples are wrapped around a circle many widths long, so that
neither outliers nor the space between modes cost any resolution. Arrays are float64. Up to `least_risk` they may be
NumPy's as well as JAX's.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxpr_rec._core.opaque import platform
from jaxpr_rec._solve.driver import iterate, verdict
from jaxpr_rec.density._column import Column, totals
from jaxpr_rec.density._sketch import SKETCH_ROWS

_CIRCLES = {2**12: 16, 2**15: 32, 2**17: 32}  # the length of each, by its number of nodes

# A band of frequencies counts as signal if its power, in units of the noise and capped, is above the price.
_PRICE, _CAP = 2.0, 10.0

_DUPLICATED = 1.4  # times 1/size: more noise than this is no accident
_WIDEST = 0.5  # times size^(-1/5). A normal density's best bandwidth is 0.3 times it.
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
    return 2**12 if rows <= SKETCH_ROWS else 2**15 if rows <= 2**15 else 2**17


def binned(values: Any, shares: Any, axis: Column, nodes: int) -> Any:
    """The weight at each node of the circle, shared linearly between neighbours. The atom is left out."""
    xp = values.__array_namespace__()
    places = (values - axis.origin) / xp.where(axis.width > 0, axis.width, 1) * (nodes / _CIRCLES[nodes])
    places = xp.where(abs(places) < 2.0**50, places, 0)
    left = xp.floor(places)
    index, weights = left.astype(np.int64) & (nodes - 1), xp.where(values == axis.atom, 0, shares)
    onward = totals(weights * (places - left), index, nodes)
    return totals(weights, index, nodes) - onward + xp.roll(onward, 1)


def spectrum(bins: Any, axis: Column, size: Any) -> Spectrum:
    xp, nodes = bins.__array_namespace__(), len(bins)
    tables = _tables(nodes)
    is_narrow = xp is not np and platform() == "tpu"  # which has no complex128
    transform = xp.fft.rfft(bins.astype(np.float32) if is_narrow else bins)
    power, share = (transform.real**2 + transform.imag**2)[1:] / tables.damping, bins.sum()
    power, size = power / share**2, size * share
    # Rounded data repeats its spectrum beyond the frequency `last`. Just below that there is nothing but noise,
    # whose geometric mean is e^-γ times its mean, and is not moved by a few peaks.
    last = (_CIRCLES[nodes] / 2 * axis.width / xp.where(axis.step > 0, axis.step, 1)).clip(2, nodes // 2)
    is_below = tables.k <= last
    is_top = is_below & (tables.k > last / 2)
    seen = xp.exp((is_top * xp.log(power + 1e-30)).sum() / is_top.sum() + np.euler_gamma)
    noise = xp.minimum(xp.where(seen * size > _DUPLICATED, seen, 1 / size), 0.5)
    return Spectrum(xp.where(is_below, power, noise), size, noise)


def least_risk(found: Spectrum) -> Any:
    """The h with the least mean integrated squared error, for the density whose spectrum is this one without noise.

    Cross-validation takes all of the power for signal, which is why it is erratic. Chiu drops it beyond a cutoff.
    Here each cutoff is weighed by the evidence for it, so that the result moves smoothly with the data.
    """
    xp, tables = found.power.__array_namespace__(), _tables(2 * len(found.power))
    means = totals(found.power, tables.band, len(tables.sizes)) / tables.sizes
    # Frequencies that are 2π apart in these units are about independent.
    evidence = ((xp.minimum(means / found.noise, _CAP) - _PRICE) * (tables.sizes / found.length)).cumsum()
    odds = xp.exp(evidence - evidence.max())[::-1].cumsum()[::-1]  # of a cutoff at or beyond each band
    signal = odds / odds[0] * (means - found.noise) / (1 - found.noise)
    risks = signal @ tables.biases + found.noise * (1 - signal) @ tables.variances
    best = risks[1:-1].argmin()
    before, at, after = risks[best + np.arange(3)]
    shift = ((before - after) / xp.maximum(2 * (before - 2 * at + after), 1e-30)).clip(-1, 1)
    return xp.minimum(tables.narrowest * xp.exp(_LOG_STEP * (best + 1 + shift)), _WIDEST * found.noise**0.2)


class _Tables(NamedTuple):
    k: np.ndarray
    damping: np.ndarray  # of the power at each frequency by the binning, aliases included
    band: np.ndarray  # of each frequency
    sizes: np.ndarray  # of the bands
    narrowest: float  # of the bandwidths that are scored
    biases: np.ndarray  # (bands, bandwidths): the squared bias for a unit of signal
    variances: np.ndarray  # and the variance for a unit of noise


@functools.cache
def _tables(nodes: int) -> _Tables:
    length, k = _CIRCLES[nodes], np.arange(1.0, nodes // 2 + 1)
    bands = np.floor(16 * np.log1p(k / 32))
    _, first, band, sizes = np.unique(bands, return_index=True, return_inverse=True, return_counts=True)
    bandwidths = np.exp(np.arange(math.log(0.5 * length / nodes), 0, _LOG_STEP))
    passed = np.exp(-np.minimum((2 * np.pi / length * k[:, None] * bandwidths) ** 2 / 2, 40))
    errors = (np.add.reduceat(a**2, first) for a in (1 - passed, passed))
    return _Tables(k, (2 + np.cos(2 * np.pi * k / nodes)) / 3, band, sizes, bandwidths[0], *errors)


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
        return jnp.minimum(_optimal(roughness, n), _WIDEST * n**-0.2)  # few samples may leave the equation no root

    return _fixed_point(improved, least_risk(found))


def _optimal(roughness: Array, n: Array) -> Array:
    return (2 * math.sqrt(math.pi) * n * roughness) ** -0.2


def _fixed_point(function: Callable[[Array], Array], start: Array) -> Array:
    """The function rises with h, so this is the nearest stable root. Ties and clusters add far ones that are not."""

    def step(h: Array, _: Array) -> tuple[Array, Array]:
        new = function(h)
        return new, verdict(abs(new / h - 1) < 1e-8, new)

    return iterate(step, lax.stop_gradient(start), 300).state
