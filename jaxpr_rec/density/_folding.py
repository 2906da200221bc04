"""A Parzen estimate folded into its domain. docs/bounds.md derives the weights of the mirror images."""

import dataclasses
import math
from collections.abc import Callable
from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxpr_rec._core.checks import require
from jaxpr_rec._core.opaque import is_eager, wide_types
from jaxpr_rec._core.precise import Precise, float_type, with_slope_of
from jaxpr_rec._core.progress import with_bar
from jaxpr_rec._core.pytree import is_concrete, pytree
from jaxpr_rec._core.report import Screened, Status
from jaxpr_rec._core.wide import wide
from jaxpr_rec._core.windows import GAUSSIAN, Window
from jaxpr_rec._pairs.log_density import log_density
from jaxpr_rec._pairs.mixture import Mixture
from jaxpr_rec._pairs.problem import Weights, clean_samples, middle, relative
from jaxpr_rec._pairs.request import Queries, Request, Result
from jaxpr_rec.density import _tails
from jaxpr_rec.density._domain import Domain, is_inside, wrapped
from jaxpr_rec.density._kernels import Kernels

FAR = 1e100  # in place of infinity, which has no slope

_DEPTH, _BREADTH = 3.5, 3.0  # of the region that gives the slope at a bound, in standard deviations of the window
_MOST_NEGATIVE = 0.9  # gain of an image
_FEW_ROWS = 2**15  # up to which picking those near a wall saves less than it compiles


@pytree
class Folded(Screened):
    """A mixture, its domain, and for each of the domain's walls the (n,) gains r of the samples' mirror images."""

    mixture: Mixture
    domain: Domain
    gains: tuple[Array, ...] = ()

    @property
    def status(self) -> Array:
        return self.mixture.status(*self.domain.width_checks(self.mixture))


class Frame:
    """A folded estimate in float64, measured from one of its samples. For use inside `in_float64`."""

    def __init__(self, folded: Folded) -> None:
        mixture, self.domain, self.window = folded.mixture, folded.domain, folded.mixture.window
        samples, weights = clean_samples(mixture)
        n, d = mixture.samples.shape
        self.is_circle = np.isin(np.arange(d), self.domain.circles)
        self.origin = jnp.where(self.is_circle, 0, middle(samples, weights.live if mixture.is_weighted else None)[:, 0])
        self.ends = self.domain.ends()
        self.low, self.high = (
            jnp.clip(end - self.origin + jnp.stack([_rest(number) for number in given]), -FAR, FAR)
            for end, given in zip(self.ends, (self.domain.lows, self.domain.highs))
        )
        self.centres = self._local(samples.rows)
        self.weights = Weights(weights.logs, jnp.where(self.contains(mixture.samples), weights.gains, 0))
        self.factors = None if mixture.factors is None else jnp.where(weights.live, mixture.factors.wide(), 1)
        given = mixture.bandwidth.wide().ravel() if mixture.matrix is None else mixture.matrix.wide().diagonal() ** 0.5
        self.bandwidth = given * jnp.ones(d)
        self.widths = self.bandwidth[:, None] * (jnp.ones(n) if self.factors is None else self.factors)
        self.gains = dict(zip(self.domain.walls, (gain.astype(jnp.float64) for gain in folded.gains)))

    def contains(self, points: Precise) -> Array:
        """Whether each is within the bounds."""
        values = points.wide()
        sides = (is_inside(values[:, k], self.ends[inward < 0][k], inward, points) for k, inward in self.domain.walls)
        return reduce(jnp.logical_and, sides, jnp.ones(len(points), bool))

    def locate(self, points: Precise) -> Array:
        """The (d, m) coordinates of the nearest points of the domain."""
        return self._local(points.parts())

    def placed(self, points: Array) -> Array:
        """(d, m) coordinates as the user's own, which rounding must not take past a bound."""
        moved = points + self.origin[:, None]
        return with_slope_of(jnp.clip(moved, self.ends[0][:, None], self.ends[1][:, None]), moved)

    def wall(self, k: int, inward: int) -> Array:
        return (self.low if inward > 0 else self.high)[k]

    def depth(self, points: Array, k: int, inward: int) -> Array:
        return inward * (points[k] - self.wall(k, inward))

    @property
    def kernels(self) -> list[Kernels]:
        def along(k: int, x: Array) -> Kernels:
            mirrors = tuple((2 * self.wall(*wall) - x, gain) for wall, gain in self.gains.items() if wall[0] == k)
            period = jnp.full_like(x, self.high[k]) if self.is_circle[k] else None
            return Kernels(x, 1 / self.widths[k], mirrors, period, self.window)

        return [along(k, x) for k, x in enumerate(self.centres)]

    def start(self, k: int) -> Array | None:
        """The lower end of an axis, if it has one."""
        return self.low[k] if self.is_circle[k] or self.domain.lows[k] is not None else None

    def kept(self, axes: Any = None) -> Weights:
        """The weights, times the mass that each sample's kernels have within the bounds of these axes, or of all."""
        bounded = {k for k, _ in self.domain.walls if axes is None or k in axes}
        kernels = self.kernels
        ends = {k: None if self.domain.highs[k] is None else self.high[k] for k in sorted(bounded)}
        masses = (kernels[k].mass(self.start(k), end) for k, end in ends.items())
        return Weights(self.weights.logs, reduce(jnp.multiply, masses, self.weights.gains))

    def _local(self, parts: tuple[Array, ...]) -> Array:
        along = list(jnp.clip(relative(parts, self.origin), -FAR, FAR).T)
        for k in self.domain.circles:
            along[k] = wrapped([part[:, k] for part in parts], self.high[k])
        for k, inward in self.domain.walls:  # a point on the bound keeps its whole slope
            along[k] = jnp.where(inward * (along[k] - self.wall(k, inward)) < 0, self.wall(k, inward), along[k])
        return jnp.stack(along)


def fold(mixture: Mixture, domain: Domain) -> Folded:
    """Set the gains of the mirror images, for one bandwidth."""
    require(domain.width_checks(mixture))
    (n, d), bare, dtype = mixture.samples.shape, Folded(mixture, domain), float_type()
    if not domain.walls:
        return bare
    if n <= 512 or d == 1 or not is_eager(bare):
        return Folded(mixture, domain, _gains_at_once(bare, dtype=dtype))
    with wide_types():  # step by step, which compiles only the ways that the engine takes
        return Folded(mixture, domain, _gains(bare, dtype=dtype, on_host=True))


def each_folded(function: Callable[[Folded], Any], mixture: Mixture, domain: Domain, job: str) -> Any:
    """Stack the function's results over the mixture's (b, d) bandwidths, each of which has its own gains."""

    def one(bandwidth: Precise) -> Any:
        return function(fold(dataclasses.replace(mixture, bandwidth=bandwidth), domain))

    if not is_eager((mixture, domain)):
        return lax.map(jax.checkpoint(one), mixture.bandwidth)
    bandwidths = jax.tree.map(np.asarray, mixture.bandwidth)
    found = [one(bandwidths[b]) for b in with_bar(range(len(bandwidths)), job)]
    return jax.tree.map(lambda *parts: jax.device_put(np.stack(parts)), *found)


def without_slopes(tree: Any) -> Any:
    """`stop_gradient` that leaves concrete arrays concrete, even inside the user's `jit`."""
    return jax.tree.map(lambda leaf: leaf if is_concrete(leaf) else lax.stop_gradient(leaf), tree)


def engine(mixture: Mixture, queries: Queries, dtype: Any, tolerance: Any, method: str = "auto") -> Result:
    """The engine's result for a mixture of plain float64 arrays, to the accuracy that a user of `dtype` gets."""
    return log_density(Request(mixture, jnp.asarray(tolerance, dtype), method, np.dtype(dtype), True), queries)


def plain_mixture(points: Array, bandwidth: Array, weights: Array, window: Window, factors: Any = None) -> Mixture:
    """One of (d, n) points that needs no checks."""
    factors = None if factors is None else Precise(factors)
    status = jnp.int32(Status.OK)
    return Mixture(Precise(points.T), Precise(bandwidth), None, factors, Precise(weights), None, status, window)


def _gains(bare: Folded, *, dtype: np.dtype, on_host: bool = False) -> tuple[Array, ...]:
    """`on_host` lets the data set a size, so that the engine sees only the rows that are near a wall."""
    n = len(bare.mixture.samples)

    def mean_depth(wall: tuple[int, int]) -> Array:
        rows = _padded_places(np.asarray(_is_near(bare, wall=wall))) if on_host and n > _FEW_ROWS else None
        mixtures, queries, mean = _pilots(bare, rows, wall=wall)
        if not mixtures:
            return mean
        tolerance = 1e-10 if dtype == np.float64 else 1e-4
        plain, weighed = (engine(mixture, queries, dtype, tolerance).value for mixture in mixtures)
        return _scaled(mean, plain, weighed, rows, n=n)

    gains = _from_depths(bare, tuple(map(mean_depth, bare.domain.walls)))
    return tuple(gain.astype(dtype) for gain in gains)


_gains_at_once = wide(_gains)


def _scale(window: Window) -> float:
    """The window's standard deviation, or a like measure if its tails are heavy."""
    return min(window.deviation(1), 2 * _tails.reach(window, 0.16))


def _depths(frame: Frame, k: int, inward: int) -> tuple[Array, Array]:
    """Each sample's distance from a wall: as a share of the pilot's depth, and of the distance where images end."""
    depth, reach = frame.depth(frame.centres, k, inward), _tails.reach(frame.window, 1e-3)
    pilot = jnp.minimum(_DEPTH * _scale(frame.window) * frame.bandwidth[k], frame.high[k] - frame.low[k])
    return jnp.minimum(depth / pilot, 1e6), depth / (frame.widths[k] * reach * 1.125)


@wide
def _is_near(bare: Folded, *, wall: tuple[int, int]) -> Array:
    """The rows that have a say in the slope or an image, and one that is surely present."""
    frame = Frame(bare)
    return (jnp.minimum(*_depths(frame, *wall)) < 1).at[frame.weights.heaviest(bare.mixture)].set(True)


def _padded_places(chosen: np.ndarray) -> np.ndarray:
    """Those of the chosen rows, and then one past the end until there are so many eighths of all rows."""
    places, n = np.flatnonzero(chosen).astype(np.int32), len(chosen)
    return np.pad(places, (0, -len(places) % -(-n // 8)), constant_values=n)


@wide
def _pilots(bare: Folded, rows: Any, *, wall: tuple[int, int]) -> tuple[tuple[Mixture, ...], Queries | None, Array]:
    """The mean depth along a whole wall, and two estimates over the wall whose ratio is how it varies there."""
    frame = Frame(bare)
    arrays = *_depths(frame, *wall), frame.weights.linear, frame.centres
    depth, reach, weights, centres = (a if rows is None else a.take(rows, axis=-1, mode="clip") for a in arrays)
    if rows is not None:
        weights, reach = jnp.where(rows < len(arrays[0]), weights, 0), jnp.where(rows < len(arrays[0]), reach, 1)
    depth = jnp.minimum(depth, 1)
    near = weights * ((1 - depth**2) ** 2 + jnp.where(reach < 1, 1e-9, 1e-30))
    deep = near * (depth + 1e-9)
    points, widths = [], []
    for k, x in enumerate(centres):
        if k != wall[0]:  # a circle is laid out in the plane, where it has no seam
            radius = frame.high[k] / (2 * math.pi)
            along = [radius * jnp.cos(x / radius), radius * jnp.sin(x / radius)] if frame.is_circle[k] else [x]
            points += along
            widths += [_BREADTH * _scale(frame.window) * frame.bandwidth[k]] * len(along)
    if not points:
        return (), None, deep.sum() / near.sum()
    mixtures = tuple(plain_mixture(jnp.stack(points), jnp.stack(widths), w, GAUSSIAN) for w in (near, deep))
    return mixtures, Queries(mixtures[0].samples, None, reach < 1), deep.sum() / near.sum()


@wide
def _scaled(mean: Array, plain: Precise, weighed: Precise, rows: Any, *, n: int) -> Array:
    local = mean * jnp.exp(weighed.wide() - plain.wide())[:, 0]
    return local if rows is None else jnp.full(n, mean).at[rows].set(local, mode="drop")


@wide
def _from_depths(bare: Folded, means: tuple[Array, ...]) -> tuple[Array, ...]:
    """The gains r = f(-t)/f(t) at depth t, for the f that has the given mean depth: a rising line, or a decay."""
    frame = Frame(bare)

    def gains(k: int, inward: int, mean: Array) -> Array:
        depth, reach = _depths(frame, k, inward)
        rise = depth * (8 / 15 * mean - 1 / 6) / jnp.maximum(8 / 105 - jnp.maximum(mean, 5 / 16) / 6, 1e-6)
        # A decay's ratio is cut to three terms of its series, so that a spike at the wall cannot blow it up.
        gain = jnp.where(rise > 0, (1 - rise) / (1 + jnp.abs(rise)), 1 - 2 * rise + 2 * rise**2)
        # Two walls together take away less than the sample itself gives, if its window falls with distance.
        share = frame.depth(frame.centres, k, inward) / (frame.high[k] - frame.low[k])
        floor = -_MOST_NEGATIVE * frame.window.decreasing * jnp.clip(2 - 3 * share, 0, 1)
        return jnp.maximum(gain, floor) * jnp.clip(9 * (1 - reach), 0, 1)

    return tuple(gains(*wall, mean) for wall, mean in zip(bare.domain.walls, means))


def _rest(number: Precise | None) -> Any:
    return sum(() if number is None else number.parts()[1:], jnp.zeros(()))
