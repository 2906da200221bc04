"""Probabilities and quantiles of a Parzen estimate."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxpr_rec._core.checks import Check, as_queries, require
from jaxpr_rec._core.precise import Precise, as_precise, with_slope_of
from jaxpr_rec._core.report import Status
from jaxpr_rec._core.settings import FRACTION
from jaxpr_rec._core.sizes import in_few_sizes
from jaxpr_rec._core.wide import wide
from jaxpr_rec._core.windows import GAUSSIAN
from jaxpr_rec._solve.driver import iterate, verdict
from jaxpr_rec.density import _correlated, _kernels, _tails
from jaxpr_rec.density._domain import wrapped
from jaxpr_rec.density._folding import FAR, Folded, Frame


def cdf(folded: Folded, q: Any) -> Array:
    _require_product(folded, "cdf")
    points, shape = _corners(folded, q, "q")
    return in_few_sizes(_cdf, folded, points, shape=shape, skips_nan=True) if len(points) else jnp.zeros(shape)


def probability(folded: Folded, low: Any, high: Any) -> Array:
    _require_product(folded, "probability")
    (low, low_shape), (high, high_shape) = _corners(folded, low, "low"), _corners(folded, high, "high")
    try:
        shape = np.broadcast_shapes(low_shape, high_shape)
    except ValueError:
        raise ValueError(f"low and high must broadcast, but hold {low_shape} and {high_shape} corners.") from None
    low, high = (
        corners if own == shape else corners[np.broadcast_to(np.arange(len(corners)).reshape(own), shape).ravel()]
        for corners, own in ((low, low_shape), (high, high_shape))
    )
    is_circle = np.isin(np.arange(low.shape[1]), folded.domain.circles)
    complaint = "low must not be above high, but in box {row} it is. Swap them."
    require([Check(Status.BAD_QUERIES, complaint, lambda a, b: (a <= b) | is_circle, (low, high))])
    return in_few_sizes(_probability, folded, low, high, shape=shape, skips_nan=True) if len(low) else jnp.zeros(shape)


def quantile(folded: Folded, p: Any) -> Any:
    if (d := folded.mixture.samples.shape[1]) > 1:
        raise ValueError(f"quantile needs one feature, and this density has {d}. Take marginal(axis) first.")
    p = as_precise(p, "p")
    require([Check(Status.BAD_QUERIES, "p must be from 0 to 1, but entry {row} is not.", FRACTION.holds, (p,))])
    count = math.prod(p.shape)
    return in_few_sizes(_quantile, folded, p.reshape(count), shape=p.shape).read() if count else jnp.zeros(p.shape)


def solve(
    rising: Callable[[Any, Array], Array], given: Any, target: Array, guess: Array, ends: Any, unit: Any
) -> Array:
    """The q between the ends at which the elementwise `rising(given, q)` is the target, to 1e-12 of a `unit`.

    Newton's method, which bisects when a step would leave the bracket or fails to shrink. The result has the
    first and second derivatives of the root. For use inside `in_float64`.
    """
    fixed, goal, guess, (low, high), unit = lax.stop_gradient((given, target, guess, ends, unit))

    def step(state: Any, _: Array) -> tuple[Any, Array]:
        q, low, high, last, _, was_done = state
        value, slope = jax.jvp(lambda q: rising(fixed, q), (q,), (jnp.ones_like(q),))
        low, high = jnp.where(value < goal, q, low), jnp.where(value < goal, high, q)
        newton = q - (value - goal) / slope
        small = 1e-12 * unit + 1e-15 * jnp.abs(q)
        is_done = was_done | (jnp.minimum(high - low, jnp.nan_to_num(jnp.abs(newton - q), nan=np.inf)) <= small)
        is_done |= jnp.abs(value - goal) <= 1e-15 * goal
        is_sound = (newton > low) & (newton < high) & (jnp.abs(newton - q) < last / 2)
        after = jnp.where(is_done, q, jnp.where(is_sound, newton, (low + high) / 2))
        return (after, low, high, jnp.abs(after - q), slope, is_done), verdict(is_done.all(), value)

    low, high = (jnp.broadcast_to(end, goal.shape) for end in (low, high))
    start = jnp.clip(guess, low, high), low, high, 2 * (high - low), jnp.zeros_like(goal), jnp.zeros(goal.shape, bool)
    root, *_, slope, _ = iterate(step, start, 200, is_heavy=True).state
    moving = root
    for _ in range(2):
        moving = with_slope_of(root, moving - (rising(given, moving) - target) / jnp.where(slope > 0, slope, np.inf))
    return moving


def _is_correlated(folded: Folded) -> bool:
    return folded.mixture.matrix is not None and folded.mixture.samples.shape[1] > 1


def _require_product(folded: Folded, name: str) -> None:
    mixture = folded.mixture
    if mixture.window.radial or (_is_correlated(folded) and mixture.window is not GAUSSIAN):
        given = "radial=True" if mixture.window.radial else "bandwidth_matrix"
        raise ValueError(
            f"{name} needs a window that is Gaussian or a product over the axes, and with {given} this is neither. "
            "Count draws from sample instead."
        )


def _corners(folded: Folded, given: Any, name: str) -> tuple[Precise, tuple[int, ...]]:
    points, shape = as_queries(given, folded.mixture.samples.shape[1], name)
    complaint = name + " holds NaN in row {row}. Use -inf or inf for a side with no limit."
    require([Check(Status.BAD_QUERIES, complaint, lambda q: q >= -math.inf, (points,))])
    return points, shape


def _shares(frame: Frame) -> Array:
    return frame.weights.linear / frame.kept().linear.sum()


def _within(folded: Folded, frame: Frame, starts: list[Any], ends: list[Array], is_good: Array) -> Array:
    if (matrix := folded.mixture.matrix) is not None and _is_correlated(folded):
        lows = jnp.stack([jnp.full(len(is_good), -FAR) if start is None else start for start in starts])
        mass = _correlated.masses(frame, matrix.wide(), _shares(frame), lows, jnp.stack(ends))
    else:
        mass = _kernels.masses(frame.kernels, _shares(frame), starts, ends, is_good)
    return with_slope_of(jnp.clip(mass, 0, 1), mass) * jnp.where(is_good, 1, np.nan)


@wide
def _cdf(folded: Folded, q: Precise) -> Array:
    frame, given = Frame(folded), q.wide().T
    ends = list(frame.locate(q))
    for k in frame.domain.circles:
        ends[k] = jnp.where(given[k] < 0, 0, jnp.where(given[k] > frame.high[k], frame.high[k], given[k]))
    starts = [None if (start := frame.start(k)) is None else jnp.full(len(q), start) for k in range(len(ends))]
    return _within(folded, frame, starts, ends, ~jnp.isnan(given).any(axis=0))


@wide
def _probability(folded: Folded, low: Precise, high: Precise) -> Array:
    frame = Frame(folded)
    starts, ends = list(frame.locate(low)), list(frame.locate(high))
    first, last = jnp.clip(low.wide().T, -FAR, FAR), jnp.clip(high.wide().T, -FAR, FAR)
    for k in frame.domain.circles:
        period, length = frame.high[k], last[k] - first[k]
        starts[k] = wrapped([first[k]], period)
        ends[k] = starts[k] + jnp.where(length >= period, period, jnp.where(length < 0, length % period, length))
    is_good = (first <= last) | (frame.is_circle[:, None] & (first > last))
    return _within(folded, frame, starts, ends, is_good.all(axis=0))


@wide
def _quantile(folded: Folded, p: Precise) -> Precise:
    frame, chance = Frame(folded), p.wide()
    chance *= jnp.where(FRACTION.holds(chance), 1, np.nan)
    x, widths, live = frame.centres[0], frame.widths[0], frame.weights.live

    def support(reach: float) -> list[Array]:
        ends = (x - reach * widths).min(where=live, initial=FAR), (x + reach * widths).max(where=live, initial=-FAR)
        low, high = (jnp.clip(end, frame.low[0], frame.high[0]) for end in ends)
        if frame.is_circle[0]:  # what passes one end comes in at the other
            return [jnp.where(high < frame.high[0], low, 0), jnp.where(low > 0, high, frame.high[0])]
        return [low, high]

    def below(given: Any, q: Array) -> Array:
        kernels, shares, start = given
        return _kernels.masses(kernels, shares, [None if start is None else jnp.full_like(q, start)], [q])

    is_inner = (chance > 0) & (chance < 1)
    target, given = jnp.where(is_inner, chance, 0.5), (frame.kernels, _shares(frame), frame.start(0))
    ends = support(_tails.reach(frame.window, 1e-300))
    inner = solve(below, given, target, jnp.zeros_like(target), ends, frame.bandwidth[0])
    lowest, highest = support(min(frame.window.radius, FAR**1.5))
    outer = jnp.where(chance == 0, lowest, highest)
    local = jnp.where(is_inner, inner, jnp.where(jnp.abs(outer) < FAR, outer, lax.stop_gradient(outer) * np.inf))
    return Precise(frame.placed(local[None])[0] + 0 * chance)
