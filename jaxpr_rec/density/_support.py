"""Where a series lives: t = (x - location)/scale on each axis, from the user's numbers or else from the samples."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxpr_rec._core.data import Data
from jaxpr_rec._core.precise import Precise, as_precise
from jaxpr_rec._core.pytree import is_concrete, pytree
from jaxpr_rec._core.report import Status
from jaxpr_rec._core.settings import Range, Settings
from jaxpr_rec._solve.linalg import safe_sqrt
from jaxpr_rec.density._domain import lows_and_highs

_ROUNDS = 6
_FAR = 4.5  # deviations, beyond which a sample has no say in the location and the scale

ORDERED = Range("pairs with the lower end first", lambda ends: ends[:, 0] < ends[:, 1])


def as_bounds(bounds: Any, d: int) -> Precise | None:
    """(d, 2), from one pair for all axes or one for each. None stands for an open end, or for two."""
    if bounds is None:
        return None
    lows, highs = lows_and_highs(bounds, d)
    pairs = [[-math.inf if a is None else a.read(), math.inf if b is None else b.read()] for a, b in zip(lows, highs)]
    return as_precise(pairs, "bounds")


class Fault(NamedTuple):
    """What a core found wrong, and in which row or column."""

    status: Any
    place: Any

    @classmethod
    def first(cls, status: Status, is_wrong: Array) -> "Fault":
        return cls(jnp.where(is_wrong.any(), jnp.int32(status), 0), is_wrong.argmax())

    def otherwise(self, other: "Fault") -> "Fault":
        return Fault(*(jnp.where(self.status == Status.OK, b, a) for a, b in zip(self, other)))

    def raise_if_known(self) -> None:
        if is_concrete(self) and (status := np.asarray(self.status)) != Status.OK:
            raise ValueError(_COMPLAINTS[int(status)].format(int(self.place)))


_COMPLAINTS: dict[int, str] = {
    Status.NO_SPREAD: "x has no spread in column {} to set a scale by. Give scale or bounds, or drop the column.",
    Status.OUT_OF_BOUNDS: "x lies outside the support of the basis in row {}. Fit with wider bounds, or drop that row.",
    Status.BAD_LIMITS: "bounds closes an end of axis {} that its basis leaves open. Give None there, or another basis.",
    Status.BAD_SETTING: "The basis vanishes at every sample. Give one that covers them, or its location and scale.",
}


@pytree
class Support:
    """Its methods are for use inside `in_float64`."""

    origin: Precise  # (d,): a number near the samples, so that `shift` keeps digits that their sum could not
    shift: Precise  # (d,): the location, measured from there
    scale: Precise  # (d,)

    @classmethod
    def fit(cls, data: Data, settings: Settings, ends: Sequence[int]) -> tuple["Support", Fault]:
        """`ends` says how many each axis has: none, a lower one, or two, which t puts at 0 and 1."""
        weights, has = data.row_weights(), np.array(ends)
        origin = lax.stop_gradient(data.x[data.heaviest()].wide())
        x, weights = data.offsets(origin).T, weights / lax.stop_gradient(weights.max())
        low, high = settings.get("bounds", jnp.array([[-np.inf, np.inf]])).T - origin
        misplaced = Fault.first(Status.BAD_LIMITS, (low > -np.inf) & (has < 1) | (high < np.inf) & (has < 2))
        low, high = jnp.where(low == -np.inf, x.min(axis=1), low), jnp.where(high == np.inf, x.max(axis=1), high)
        shift, scale = low, high - low
        if min(ends) < 2:
            mean, deviation = _bulk(x, weights)
            # These make φ_0 the Gaussian or the exponential density that fits the samples.
            shift = jnp.where(has > 0, low, mean if settings["location"] is None else settings["location"] - origin)
            scale = jnp.where(has == 2, scale, settings.get("scale", jnp.where(has == 0, deviation, (mean - low) / 2)))
        is_outside = ((low > x.T) | (high < x.T)).any(axis=1) & (weights > 0)
        cause = Fault.first(Status.OUT_OF_BOUNDS, is_outside & ~(scale > 0).all())  # `of` finds it in other cases
        fault = misplaced.otherwise(cause).otherwise(Fault.first(Status.NO_SPREAD, ~(scale > 0)))
        return cls(Precise(origin), Precise(shift), Precise(scale)), fault

    def of(self, x: Precise, ends: Sequence[int]) -> tuple[Array, Array]:
        """t as (d, m), moved into the support if it is not there, and which rows were."""
        origin, has = self.origin.wide(), np.array(ends)[:, None]
        nearest, *rest = x.parts()
        is_finite = jnp.isfinite(nearest)
        offsets = jnp.where(is_finite, sum(rest, nearest - origin) - self.shift.wide(), 0).T
        unit = lax.stop_gradient(self.scale.wide())[:, None]  # the derivative squares the divisor
        t = (offsets / unit).clip(-1e100, 1e100) / (self.scale.wide()[:, None] / unit)
        is_single = x.bits is None and x.value.dtype == jnp.float32  # a sample on a bound may have been rounded past it
        slack = 1e-14 + (2.0**-24 * jnp.abs(nearest.T) / unit if is_single else 0)
        is_inside = is_finite.T & ((t >= -slack) | (has < 1)) & ((t <= 1 + slack) | (has < 2))
        return jnp.where(is_inside, t, 0.5), is_inside.all(axis=0)


def _bulk(x: Array, weights: Array) -> tuple[Array, Array]:
    """The mean and the deviation of each row of x, without the outliers that would cost a series its resolution."""
    unit = lax.stop_gradient(jnp.abs(x).max(axis=1))
    unit = jnp.where(unit > 0, unit, 1)
    z = x / unit[:, None]

    def trim(found: tuple[Array, Array], _: None) -> tuple[tuple[Array, Array], None]:
        near = jnp.where(jnp.abs(z - found[0][:, None]) <= _FAR * found[1][:, None], weights, 0)
        total = near.sum(axis=1)
        mean = (near * z).sum(axis=1) / total
        deviation = safe_sqrt((near * (z - mean[:, None]) ** 2).sum(axis=1) / total)
        is_tied = deviation <= 1e-14 * jnp.abs(mean)  # all that is left of mostly equal samples
        return (jnp.where(is_tied, found[0], mean), jnp.where(is_tied, found[1], deviation)), None

    start = jnp.zeros(len(x)), jnp.where((x != 0).any(axis=1), 1.0, 0)
    mean, deviation = lax.scan(trim, start, length=_ROUNDS)[0]
    return mean * unit, deviation * unit
