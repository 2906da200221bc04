"""A Parzen sum in the form that every way of computing it starts from: float64, features first, bad rows replaced.

value[b, i] = log Σ_j gains[j] exp(log_weights[j]) φ((q_i - x_j) · inverse[b] · sharpness[j]) - offset[b, i]
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxpr_rec._core.data import is_absent
from jaxpr_rec._core.precise import Precise, two_sum
from jaxpr_rec._core.pytree import pytree, static
from jaxpr_rec._core.windows import Window
from jaxpr_rec._pairs.mixture import Mixture

Parts = tuple[Array, ...]  # one or two (d, count) arrays that add up to the coordinates

LARGEST_EXPONENT = 600.0  # exp of it leaves room in float64 for sums and slopes


@pytree
class Weights:
    """Weights as gains · exp(logs): `logs` holds their size, at most 0, and `gains` their derivatives.

    A row of zero weight has gain 0 and log 0, which keeps the derivative in its weight.
    """

    logs: Array
    gains: Array

    @property
    def live(self) -> Array:
        return self.gains > 0

    @property
    def linear(self) -> Array:
        return self.gains * jnp.exp(self.logs)

    def heaviest(self, mixture: Mixture) -> Any:
        """As `Data.heaviest`."""
        return jnp.argmax(self.live_logs) if mixture.is_weighted else 0

    @property
    def live_logs(self) -> Array:
        return jnp.where(self.live, self.logs, -jnp.inf)


@pytree
class Samples:
    """Samples as the user stored them. Each way widens them as it reads them, which saves a float64 copy."""

    given: Precise
    usable: Array | None = None  # (n,): the others are absent and not finite
    stand_in: Parts = ()  # a row to put in their place

    @property
    def rows(self) -> Parts:
        """(n, d) arrays that add up to the coordinates."""
        parts = self.given.parts()
        if self.usable is None:
            return parts
        return tuple(jnp.where(self.usable[:, None], part, other) for part, other in zip(parts, self.stand_in))

    def piece(self, pick: Any) -> "Samples":
        """The samples whose rows `pick` takes from an array."""
        given, usable = jax.tree.map(pick, (self.given, self.usable))
        return Samples(given, usable, self.stand_in)


@pytree
class Problem:
    """`inverse` and `log_volume` have a first axis of bandwidths, which `each_bandwidth` takes off."""

    queries: Parts
    stored: Samples
    weights: Weights
    sharpness: Array | None  # (n,): 1 / factors
    skip: Array | None  # (m,): the sample that each query leaves out, which is at the same place, or -1
    inverse: Array  # (b, d): 1 / bandwidth
    log_volume: Array  # (b,): of the window
    log_total: Array  # (m,) or (): of the weights that each query sees
    log_weight: Array  # log Σ weights, which no log sum of a window with peak 1 exceeds
    origin: Array  # (d, 1): a point among the samples that outliers do not move
    tolerance: Array
    window: Window = static()
    dtype: Any = static()  # of the user's floats, which sets the accuracy to keep
    is_weighted: bool = static()
    is_isotropic: bool = static()  # each bandwidth is a scalar

    @property
    def samples(self) -> Parts:
        return tuple(part.T for part in self.stored.rows)

    @property
    def sizes(self) -> tuple[int, int, int]:
        """m, n and d."""
        return self.queries[0].shape[1], *self.stored.given.shape  # type: ignore[return-value]

    @property
    def offset(self) -> Array:
        return self.log_volume[..., None] + self.log_total

    @property
    def left_out(self) -> Any:
        """The weight of the sample that each query leaves out."""
        if self.skip is None:
            return 0.0
        return jnp.where(self.skip >= 0, self.weights.linear[self.skip] if self.is_weighted else 1.0, 0)

    def allowed_error(self, log_sum: Array) -> Array:
        """The error that a way may add to `log_sum`, after setting aside what all ways lose in summing."""
        slope, summing = (0.01, 1e-13) if self.dtype == jnp.float64 else (0.1, 1e-5)
        return 0.9 * self.tolerance * (1 + slope * jnp.abs(log_sum - self.offset)) - summing

    def each_bandwidth(self, function: Any, *arrays: Any) -> Any:
        """Stack `function(problem, *arrays)` over the bandwidths, which index the arrays' first axes too."""

        def one(lane: Any) -> Any:
            return function(dataclasses.replace(self, inverse=lane[0], log_volume=lane[1]), *lane[2:])

        lanes = (self.inverse, self.log_volume, *arrays)
        if len(self.inverse) == 1:
            return jax.tree.map(lambda a: a[None], one(jax.tree.map(lambda a: a[0], lanes)))
        return lax.map(jax.checkpoint(one), lanes)


def make_problem(mixture: Mixture, queries: Precise, skip: Array | None, tolerance: Array, dtype: Any) -> Problem:
    n, d = mixture.samples.shape
    stored, weights = clean_samples(mixture)
    is_weighted = mixture.is_weighted
    if is_weighted:
        log_total = log_total_of(weights, skip)
    else:
        log_total = jnp.log(n) if skip is None else jnp.where(skip >= 0, jnp.log(n - 1), jnp.log(n))
    log_volume: Any = mixture.window.log_mass(d)

    sharpness = None
    if mixture.factors is not None:
        factors = mixture.factors.wide()
        factors = jnp.where((factors > 0) & (factors < jnp.inf), factors, 1)
        fixed = lax.stop_gradient(factors)
        logs = weights.logs - d * jnp.log(fixed)
        top = jnp.max(logs, where=weights.live, initial=-jnp.inf)
        # An absent row can be far narrower than the live ones, and its zero gain must not meet an infinity.
        weights = Weights(jnp.minimum(logs - top, LARGEST_EXPONENT), weights.gains * (fixed / factors) ** d)
        sharpness, log_total, is_weighted = 1 / factors, log_total - top, True

    finite = jnp.isfinite(queries.wide()).all(axis=1)
    points = tuple(jnp.where(finite, part.T, 0) for part in queries.parts())
    if mixture.matrix is not None:
        units, whitener = _whitening(mixture.matrix.wide())
        points = _whiten(points, units, whitener)
        high, low = _whiten(tuple(part.T for part in stored.rows), units, whitener)
        stored = Samples(Precise(high.T, rest=low.T))
        inverse = jnp.ones((1, d))
        log_volume += jnp.log(units[:, 0] / whitener.diagonal()).sum(keepdims=True)
    else:
        bandwidths = jnp.atleast_2d(mixture.bandwidth.wide()) * jnp.ones(d)
        inverse = 1 / bandwidths
        log_volume += jnp.log(bandwidths).sum(axis=1)

    return Problem(
        queries=points,
        stored=stored,
        weights=weights,
        sharpness=sharpness,
        skip=skip,
        inverse=inverse,
        log_volume=jnp.asarray(log_volume),
        log_total=log_total,
        log_weight=lax.stop_gradient(jnp.log(weights.linear.sum() if is_weighted else n)),
        origin=middle(stored, weights.live if is_weighted else None),
        tolerance=lax.stop_gradient(tolerance).astype(jnp.float64),
        window=mixture.window,
        dtype=dtype,
        is_weighted=is_weighted,
        is_isotropic=mixture.bandwidth is not None and mixture.bandwidth.shape[-1:] in ((), (1,)),
    )


def clean_samples(mixture: Mixture) -> tuple[Samples, Weights]:
    """The samples and their weights. The heaviest stands in for absent samples that are not finite."""
    given, n = mixture.samples, len(mixture.samples)
    if not mixture.is_weighted:
        return Samples(given), Weights(jnp.zeros(n), jnp.ones(n))
    weights = as_weights(mixture.weights, mixture.log_weights)
    usable = jnp.isfinite(given.wide()).all(axis=1)
    heaviest = lax.stop_gradient(given[jnp.argmax(weights.live_logs)].parts())
    return Samples(given, usable, heaviest), Weights(weights.logs, jnp.where(usable, weights.gains, 0))


def as_weights(weights: Precise | None, log_weights: Precise | None) -> Weights:
    """One of the two, scaled so that the largest is 1."""
    if weights is not None:
        given = weights.wide()
        live = ~is_absent(given, None)
        size = lax.stop_gradient(jnp.where(live, given, given.max()))
        # Written so that the gain of a live row is exactly 1, and no step overflows in any units.
        return Weights(jnp.log(size) - jnp.log(size.max()), live + (given - lax.stop_gradient(given)) / size)
    assert log_weights is not None
    given = log_weights.wide()
    live = ~is_absent(None, given)
    given = jnp.where(live, given - lax.stop_gradient(given.max()), 0)
    return Weights(lax.stop_gradient(given), live * jnp.exp(given - lax.stop_gradient(given)))


def middle(samples: Samples, live: Array | None = None) -> Array:
    """The median, axis by axis, of a few of the live samples, as a column."""
    stride = -(-len(samples.given) // 63)
    few = lax.stop_gradient(samples.piece(lambda a: a[::stride]).rows[0].T)
    if live is None:
        return lax.sort(few, is_stable=False)[:, few.shape[1] // 2, None]
    count = live[::stride].sum()
    median = lax.sort(jnp.where(live[::stride], few, jnp.inf), is_stable=False)[:, count // 2]
    first = lax.stop_gradient(samples.given[jnp.argmax(live)].wide())
    return jnp.where(count > 0, median, first)[:, None]


def relative(parts: Parts, origin: Array) -> Array:
    """Coordinates measured from `origin`, to float64's precision in the result."""
    return sum(parts[1:], parts[0] - origin)


def log_total_of(weights: Weights, skip: Array | None) -> Array:
    linear = weights.linear
    if skip is None:
        return jnp.log(linear.sum())
    # Subtracting the heaviest weight could leave nothing but rounding, so what it leaves is summed afresh.
    heaviest = jnp.argmax(weights.live_logs)
    others = jnp.arange(len(linear)) != heaviest
    second = jnp.max(weights.live_logs, where=others, initial=-jnp.inf)
    scaled = weights.gains * jnp.exp(jnp.minimum(weights.logs - second, LARGEST_EXPONENT))
    without_heaviest = second + jnp.log(scaled.sum(where=others))
    left_out = jnp.where((skip >= 0) & (skip != heaviest), linear[skip], 0)
    return jnp.where(skip == heaviest, without_heaviest, jnp.log(linear.sum() - left_out))


def _power_of_two(values: Array) -> Array:
    return jnp.ldexp(1.0, jnp.ceil(jnp.log2(jnp.maximum(lax.stop_gradient(values), 1e-300))).astype(jnp.int32))


def _whitening(matrix: Array) -> tuple[Array, Array]:
    """Exact units for each axis, and the inverse Cholesky factor of the matrix in those units."""
    units = _power_of_two(jnp.sqrt(matrix.diagonal()))[:, None]
    root = jnp.linalg.cholesky(matrix / units / units.T)
    return units, jax.scipy.linalg.solve_triangular(root, jnp.eye(len(matrix)), lower=True)


def _whiten(parts: Parts, units: Array, whitener: Array) -> Parts:
    """whitener @ (points / units) in two parts, so that close points far from zero keep their difference."""

    def leading(values: Array, axis: int) -> Array:
        step = _power_of_two(jnp.abs(values).max(axis=axis, keepdims=True)) * 2.0**-22
        return lax.stop_gradient(jnp.round(values / step) * step)

    def times(a: Array, b: Array) -> Array:
        return jnp.matmul(a, b, precision="highest")

    # Products of the leading 22 bits of both factors, and their sums, are exact in float64.
    points = parts[0] / units
    short_whitener, short_points = leading(whitener, axis=1), leading(points, axis=0)
    tail = sum((part / units for part in parts[1:]), points - short_points)
    return two_sum(
        times(short_whitener, short_points), times(whitener, tail) + times(whitener - short_whitener, short_points)
    )
