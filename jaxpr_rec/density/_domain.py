"""Where a density lives: the bounds and periods that a user gave, and the checks on them."""

import dataclasses
import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxpr_rec._core.checks import Check, positive, require
from jaxpr_rec._core.data import is_absent
from jaxpr_rec._core.precise import Precise, as_precise
from jaxpr_rec._core.pytree import is_concrete, pytree
from jaxpr_rec._core.report import Status
from jaxpr_rec._core.wide import wide
from jaxpr_rec._pairs.mixture import Mixture
from jaxpr_rec._pairs.problem import clean_samples, relative
from jaxpr_rec.density import _tails

Numbers = tuple[Precise | None, ...]  # a scalar or None for each axis

NEGLIGIBLE = 1e-14  # of a window's mass
MOST_TURNS = 1000  # that a window may reach around a circle
_BINS = 256


@pytree
class Domain:
    lows: Numbers
    highs: Numbers
    periods: Numbers

    @classmethod
    def open(cls, d: int) -> "Domain":
        return cls((None,) * d, (None,) * d, (None,) * d)

    @property
    def walls(self) -> list[tuple[int, int]]:
        """The axis of each bound, and the direction from it into the domain."""
        sides = ((self.lows, 1), (self.highs, -1))
        return [(k, inward) for k in range(len(self.lows)) for ends, inward in sides if ends[k] is not None]

    @property
    def circles(self) -> list[int]:
        """The periodic axes."""
        return [k for k, period in enumerate(self.periods) if period is not None]

    @property
    def closed(self) -> tuple[int, ...]:
        """The axes that have a bound or a period."""
        return tuple(sorted({*self.circles, *(k for k, _ in self.walls)}))

    @property
    def is_open(self) -> bool:
        return not self.closed

    def only(self, axes: Sequence[int]) -> "Domain":
        return Domain(*(tuple(numbers[k] for k in axes) for numbers in (self.lows, self.highs, self.periods)))

    def ends(self) -> tuple[Array, Array]:
        """The (d,) lower and upper ends: 0 and the period on a circle. For use inside `in_float64`."""
        low = [
            -np.inf if a is None and p is None else 0.0 if a is None else a.wide()
            for a, p in zip(self.lows, self.periods)
        ]
        high = [p if b is None else b for b, p in zip(self.highs, self.periods)]
        return jnp.stack(low), jnp.stack([np.inf if b is None else b.wide() for b in high])

    def checks(self) -> list[Check]:
        disorder = "bounds must be (low, high) with low < high, but those of axis {} are not. Use None for no bound."
        not_positive = "period must be positive and finite, but that of axis {} is not. Use None for no period."
        checks = []
        for k, (low, high, period) in enumerate(zip(self.lows, self.highs, self.periods)):
            checks += [
                Check(Status.BAD_LIMITS, disorder.format(k), _is_below, (low, high)),
                Check(Status.BAD_LIMITS, disorder.format(k), lambda high: high > -math.inf, (high,)),
                Check(Status.BAD_LIMITS, not_positive.format(k), positive, (period,)),
            ]
        return checks

    def row_checks(self, name: str, rows: Precise, weights: Precise | None, log_weights: Precise | None) -> list[Check]:
        def holds(k: int, inward: int, wall: Any, values: Any, *weighting: Any) -> Any:
            return is_inside(values[:, k], wall, inward, rows) | is_absent(*weighting)

        complaint = "{} is outside the bounds of axis {} in row {{row}}. Widen them, or drop that row."
        return [
            Check(
                Status.OUT_OF_BOUNDS,
                complaint.format(name, k),
                partial(holds, k, inward),
                ((self.lows if inward > 0 else self.highs)[k], rows, weights, log_weights),
            )
            for k, inward in self.walls
        ]

    def width_checks(self, mixture: Mixture) -> list[Check]:
        def holds(k: int, period: Any, bandwidth: Any) -> Any:
            along = bandwidth[..., k % bandwidth.shape[-1]] if bandwidth.ndim else bandwidth
            return along * _tails.reach(mixture.window, NEGLIGIBLE) <= MOST_TURNS * period

        complaint = (
            f"With this bandwidth the window reaches over {MOST_TURNS} times around the period of axis {{}}. "
            "Give both in the units of x, and use a window with light tails."
        )
        return [
            Check(Status.BAD_BANDWIDTH, complaint.format(k), partial(holds, k), (self.periods[k], mixture.bandwidth))
            for k in self.circles
        ]


def is_inside(values: Any, wall: Any, inward: int, source: Precise) -> Any:
    """Whether values are on the right side of a bound. Those from a float32 source may equal its rounding."""
    inside = values >= wall if inward > 0 else values <= wall
    if source.bits is None and source.value.dtype == np.float32:
        with np.errstate(over="ignore"):
            return inside | (values == wall.astype(np.float32))
    return inside


def make_domain(mixture: Mixture, bounds: Any, period: Any) -> tuple[Mixture, Domain | None]:
    """The domain, or None if it is all of space, and the mixture with any fault in traced values as its status."""
    if bounds is None and period is None:
        return mixture, None
    d = mixture.samples.shape[1]
    domain = Domain(*lows_and_highs(bounds, d), _as_periods(period, d))
    if domain.is_open:
        return mixture, None
    for k, _ in domain.walls:
        if k in domain.circles:
            raise ValueError(f"Axis {k} has both bounds and a period, but a circle has no ends. Give it one of them.")
    if mixture.matrix is not None or mixture.window.radial:
        given = "radial=True" if mixture.matrix is None else "bandwidth_matrix"
        raise ValueError(f"bounds and period act axis by axis, so they cannot be combined with {given}. Leave it out.")
    data = dataclasses.replace(mixture, bandwidth=None)
    require(_data_checks(data, domain))
    if not is_concrete((data, domain)):
        mixture = dataclasses.replace(mixture, data_status=_data_status(data, domain))
    return mixture, domain


def _data_checks(mixture: Mixture, domain: Domain) -> list[Check]:
    return [*domain.checks(), *domain.row_checks("x", mixture.samples, mixture.weights, mixture.log_weights)]


@wide
def _data_status(mixture: Mixture, domain: Domain) -> Array:
    return mixture.status(*_data_checks(mixture, domain))


def _is_below(low: Any, high: Any) -> Any:
    return low < (math.inf if high is None else high)


def _entries(given: Any) -> list[Any] | None:
    """The entries of a sequence or an array, or None for anything else."""
    if isinstance(given, list | tuple):
        return list(given)
    if not getattr(given, "ndim", 0):
        return None
    given = np.asarray(given) if hasattr(given, "iloc") else given
    return [given[k] for k in range(len(given))]


def _as_number(given: Any, name: str, *absent: float) -> Precise | None:
    """None, also for the concrete values that stand for it."""
    if given is None:
        return None
    number = as_precise(given, name)
    if number.shape:
        raise ValueError(f"{name} must hold single numbers, but has an entry of shape {number.shape}.")
    return None if is_concrete(number) and float(number.read()) in absent else number


def lows_and_highs(bounds: Any, d: int) -> tuple[Numbers, Numbers]:
    given = [None, None] if bounds is None else _entries(bounds) or []
    is_shared = all(_entries(entry) is None for entry in given) and any(entry is not None for entry in given)
    if all(entry is None for entry in given) and len(given) in (2, d):
        return (None,) * d, (None,) * d
    pairs = [given] * d if is_shared else [[None, None] if entry is None else _entries(entry) or [] for entry in given]
    if len(pairs) != d or any(len(pair) != 2 for pair in pairs):
        raise ValueError(f"bounds must be (low, high), or one such pair or None for each of the {d} axes.")
    lows = tuple(_as_number(low, "bounds", -math.inf) for low, _ in pairs)
    return lows, tuple(_as_number(high, "bounds", math.inf) for _, high in pairs)


def _as_periods(period: Any, d: int) -> Numbers:
    given = _entries(period)
    if given is None:
        return (_as_number(period, "period"),) * d
    if len(given) != d:
        raise ValueError(f"period must be a number, or one or None for each of the {d} axes, but has {len(given)}.")
    return tuple(_as_number(entry, "period", 0, math.inf) for entry in given)


def wrapped(parts: Sequence[Array], period: Array) -> Array:
    """The sum of the parts, from 0 to the period."""
    turned = jnp.mod(parts[0], period)
    return turned if len(parts) == 1 else jnp.mod(turned + parts[1], period)


@wide
def unrolled(mixture: Mixture, domain: Domain, *, is_softened: bool) -> Precise:
    """The samples as a bandwidth rule should see them: each circle is cut where it is emptiest.

    A rule that measures roughness would still take an end for a sharp feature. `is_softened` moves up to half of
    the samples near each end to their images beyond it, so that the density fades out there.
    """
    samples, weights = clean_samples(mixture)
    shares, (lows, highs) = weights.linear / weights.linear.sum(), domain.ends()
    anchor = lax.stop_gradient(samples.given[weights.heaviest(mixture)].wide())
    columns = list(relative(samples.rows, anchor).T)
    rank = jnp.cumsum(weights.live)
    for k in domain.closed:
        x, low, high = columns[k], lows[k] - anchor[k], highs[k] - anchor[k]
        if k in domain.circles:
            low, high = jnp.zeros(()), highs[k]
            x = wrapped([part[:, k] for part in samples.rows], high)
            x -= x[weights.heaviest(mixture)]  # so that the bins turn with the data
            x = jnp.mod(x - _emptiest(jnp.mod(x, high) / high, shares) * high, high)
        if is_softened:
            is_low = x - low < high - x
            gap, inward = jnp.minimum(jnp.where(is_low, x - low, high - x), 1e300), jnp.where(is_low, 1, -1)
            fade = jnp.minimum(jnp.sqrt(shares @ (x - shares @ x) ** 2), (high - low) / 4)
            is_moved = rank * kronecker(len(columns))[k] % 1 < lax.erfc(gap / fade * math.sqrt(0.5)) / 2
            x = jnp.where(is_moved, x + inward * (high if k in domain.circles else -2 * gap), x)
        columns[k] = x
    return Precise(jnp.stack(columns, axis=1))


def kronecker(d: int) -> np.ndarray:
    """Steps whose multiples, modulo 1, fill the unit cube evenly: the golden ratio, and roots of primes."""
    primes = [p for p in range(2, 10 * d + 10) if p != 5 and all(p % f for f in range(2, math.isqrt(p) + 1))]
    return np.r_[(1 + math.sqrt(5)) / 2, np.sqrt(primes)][:d] % 1


def _emptiest(turns: Array, shares: Array) -> Array:
    """The place, from 0 to 1, at which a smoothed histogram around the circle is lowest."""
    counts = jnp.zeros(_BINS).at[(turns * _BINS).astype(jnp.int32) % _BINS].add(lax.stop_gradient(shares))
    angles = 2 * np.pi / _BINS * (np.arange(_BINS)[:, None] - np.arange(_BINS))
    return (jnp.argmin(1 / (1.02 - np.cos(angles)) @ counts) + 0.5) / _BINS
