"""The mean and covariance of a stream of samples, and confidence intervals for them."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy import special

from jaxpr_rec._core.checks import Check, as_column, as_queries, as_samples, require, status_of, whole_number
from jaxpr_rec._core.columns import keeps_columns, remembers_columns
from jaxpr_rec._core.data import Data, rows_check, weight_checks
from jaxpr_rec._core.opaque import is_eager
from jaxpr_rec._core.precise import Precise, two_sum
from jaxpr_rec._core.pytree import describe, is_concrete, pytree, static
from jaxpr_rec._core.report import Report, Screened, Status
from jaxpr_rec._core.settings import NOT_NEGATIVE, OPEN_FRACTION, Settings, make_settings
from jaxpr_rec._core.sizes import with_absent_rows
from jaxpr_rec._core.wide import block_rows, spoiled, wide
from jaxpr_rec._solve.linalg import as_matrix, reciprocal
from jaxpr_rec._solve.quantiles import chi_square_quantile, student_width
from jaxpr_rec._solve.scatter import Scatter, scatter_of
from jaxpr_rec._solve.sums import Anchors, Sums, summarize


@pytree
class Moments(Screened):
    """The first two moments of the samples so far, made by `moments`. It can be the carry of a `scan`."""

    report: Report
    _mean: Precise  # (d,)
    _rest: Precise  # (d,): what rounding took from the mean
    _covariance: Precise  # (d, d), or its diagonal, with the weight as its divisor
    _weight: Precise
    _concentration: Precise  # Σ w² / (Σ w)²
    _size: Precise
    counts: bool = static(default=True)

    @property
    def status(self) -> Any:
        return self.report.status

    @property
    def mean(self) -> Any:
        """(d,), and 0 before the first sample."""
        return self._mean.read()

    @property
    def weight(self) -> Any:
        """The total weight, which without weights is the number of samples."""
        return self._weight.read()

    @property
    def size(self) -> Any:
        """N, the number of samples that the weights stand for."""
        return self._size.read()

    def covariance(self, ddof: Any = 1) -> Any:
        """Σ (x - mean)(x - mean)ᵀ / (N - ddof), (d, d). 1 makes it unbiased, and 0 gives the Gaussian's likeliest."""
        if self._is_diagonal:
            raise ValueError("These moments were made with diagonal=True, so they have only variance().")
        return self._covariance.read() * self._correction(ddof)[..., None, None]

    def variance(self, ddof: Any = 1) -> Any:
        """The diagonal of `covariance`, (d,)."""
        held = self._covariance.read()
        return (held if self._is_diagonal else held.diagonal(0, -2, -1)) * self._correction(ddof)[..., None]

    @keeps_columns
    def update(self, batch: Any, weights: Any = None) -> "Moments":
        """With one more sample, (d,), or a batch, (n, d). A batch may be empty, or all of zero weight."""
        rows, shape = as_queries(batch, len(one_lane(self)._mean), "batch")
        if not shape and weights is not None and not np.ndim(weights):
            weights = [weights]
        return _summarized(rows, weights, "batch", self._is_diagonal, self.counts, self) if len(rows) else self

    @keeps_columns
    def merge(self, other: "Moments") -> "Moments":
        """The moments of both sets of samples together."""
        require_alike([self, other], "other")
        return _merge(self, other)

    def mean_interval(self, confidence: Any = 0.95) -> tuple[Any, Any]:
        """Student's interval, mean ± t s/√N, as (low, high) for each feature."""
        half = self._quantiles(confidence)[0][..., None] * (self.variance() / self.size[..., None]) ** 0.5
        return self.mean - half, self.mean + half

    def variance_interval(self, confidence: Any = 0.95) -> tuple[Any, Any]:
        """(N - 1) s²/χ², as (low, high) for each feature. However large N is, it holds only for Gaussian samples."""
        _, low, high = self._quantiles(confidence)
        squares = self.variance() * (self.size - 1)[..., None]
        return squares / high[..., None], squares / low[..., None]

    def __repr__(self) -> str:
        return f"Moments(size={describe(self.size)}, mean={describe(self.mean)})"

    @property
    def _is_diagonal(self) -> bool:
        return self._covariance.ndim == self._mean.ndim

    def _correction(self, ddof: Any) -> Any:
        settings, size = make_settings(ddof=(ddof, NOT_NEGATIVE)), self.size
        if not is_concrete((settings, size)):
            return _correction(self._size, settings)
        ddof = settings.values["ddof"].read()
        if not np.ndim(size) and size <= ddof:
            raise ValueError(f"This needs more than ddof={ddof:g} sample(s), but the moments hold {size:g}.")
        return size / np.where(size > ddof, size - ddof, np.nan)

    def _quantiles(self, confidence: Any) -> Any:
        """Student's width, and the two ends of χ². SciPy has them with nothing to compile."""
        settings = make_settings(confidence=(confidence, OPEN_FRACTION))
        if not is_concrete((settings, self)):
            return _quantiles(self._size, settings)
        tail, freedom = (1 - np.float64(settings.values["confidence"].read())) / 2, np.asarray(self.size) - 1
        return -special.stdtrit(freedom, tail), special.chdtri(freedom, 1 - tail), special.chdtri(freedom, tail)


@remembers_columns
def moments(x: Any, *, weights: Any = None, counts: bool = True, diagonal: bool = False) -> Moments:
    """The mean m = Σ w x / Σ w and the scatter Σ w (x - m)(x - m)ᵀ, in float64 whatever the type of x.

    Args:
        x: Samples, (n, d), or (n,) for one feature. They may be sharded by rows, or mapped from a file.
        weights: One for each row. A row of zero weight is absent, even if it holds NaN.
        counts: The weights count repeated rows, so N is their sum, or Kish's (Σ w)²/Σ w² if that is more.
            With False, N is always Kish's, and the scale of the weights does not matter.
        diagonal: Keep only the variances, in O(d) memory.

    >>> m = pr.parametric.moments([1.0, 2.0]).update(6.0)
    >>> print(m.mean, m.covariance())
    [3.] [[7.]]

    Chan, Golub and LeVeque (1983), Algorithms for computing the sample variance.
    """
    return _summarized(as_samples(x), weights, "x", diagonal, counts)


def no_moments(d: int, *, counts: bool = True, diagonal: bool = False) -> Moments:
    """The moments of no samples of d features, to start a stream from. See `moments`."""
    return dataclasses.replace(_none(d=whole_number("d", d), diagonal=diagonal), counts=counts)


def as_moments(x: Any, weights: Any, diagonal: bool = False) -> Moments:
    """Of a fit's `x`, which may be moments already. They are diagonal only if that will do."""
    if not isinstance(x, Moments):
        return moments(x, weights=weights, diagonal=diagonal)
    if weights is not None:
        raise ValueError("x is already moments, so weights would be ignored. Give them to moments() instead.")
    if x._is_diagonal and not diagonal:
        raise ValueError("x must be full moments for this fit, but was made with diagonal=True.")
    return one_lane(x)


def one_lane(model: Any) -> Any:
    if np.ndim(model.report.status):
        raise ValueError(f"This {type(model).__name__} holds the lanes of a vmap. Use it under jax.vmap too.")
    return model


def require_alike(parts: Sequence[Any], name: str) -> None:
    if not all(isinstance(part, Moments) for part in parts):
        raise ValueError(f"{name} must be made by parametric.moments. To add samples to moments, call update.")
    if len({(one_lane(part)._covariance.shape, part.counts) for part in parts}) > 1:
        raise ValueError(f"{name} must agree in the number of features, in diagonal and in counts.")


def enough(model: Any, is_enough: Array) -> Any:
    """The model, spoiled unless it had enough samples. For use inside `in_float64`."""
    return spoiled(model, jnp.where(is_enough, Status.OK, Status.TOO_FEW_SAMPLES))


def require_fitted(report: Report, name: str = "x") -> None:
    """Raise for a fault that shows only once the moments are known."""
    if is_concrete(report.status) and np.asarray(report.status) != Status.OK:
        raise ValueError(f"{name} cannot be fitted: {Report(report.status).message}.")


@wide
def as_scatter(*parts: Moments) -> Scatter:
    """With each as one class."""
    mean, rest, weight, concentration, size = (
        jnp.stack([getattr(part, name).wide() for part in parts])
        for name in ("_mean", "_rest", "_weight", "_concentration", "_size")
    )
    within = jnp.stack([as_matrix(part._covariance.wide(), mean.shape[1]) for part in parts])
    sums = Sums((weight > 0) * 1.0, concentration, rest, within + rest[:, :, None] * rest[:, None])
    status = jnp.stack([part.status for part in parts]).max()
    return dataclasses.replace(scatter_of(sums, Anchors(Precise(mean), Precise(weight)), status), sizes=Precise(size))


def _summarized(x: Precise, weights: Any, name: str, diagonal: bool, counts: bool, *before: Moments) -> Moments:
    data = Data(x, as_column(weights, len(x), "weights"), None, np.int32(Status.OK))
    *checks, is_finite = _checks(data, name, bool(before))
    # A row that is not finite shows in the mean, which saves a pass over many.
    is_late = len(x) > block_rows(x.shape[1]) and is_eager((data, before))
    require(checks if is_late else [*checks, is_finite])
    if not is_concrete(data):
        data = dataclasses.replace(data, status=_status(data, may_be_empty=bool(before)))
    if before and len(x) <= block_rows(x.shape[1]):  # a stream's batches come in any size
        x, weights = with_absent_rows(x, data.weights)
        data = dataclasses.replace(data, x=x, weights=weights)
    found = summarize(data, "diagonal" if diagonal else "pooled", _of_counts if counts else _of_shares, *before)
    if is_late and not np.isfinite(found.mean).all():
        require([is_finite])
    return found


def _checks(data: Data, name: str, may_be_empty: bool) -> list[Check]:
    of_weights = weight_checks(data.weights, None)
    return [*of_weights[: 1 if may_be_empty else None], rows_check(Status.BAD_SAMPLES, name, data.x, data.weights)]


@wide
def _status(data: Data, *, may_be_empty: bool) -> Array:
    return status_of(_checks(data, "x", may_be_empty))


def _of_sums(sums: Sums, anchors: Anchors, before: Sequence[Moments], counts: bool) -> Moments:
    per_weight = reciprocal(sums.weights[0])
    anchor, shift = jnp.where(sums.weights[0] > 0, anchors.rows.wide()[0], 0), sums.first[0] * per_weight
    covariance = sums.second * per_weight - _square(shift, sums.second)
    weight, concentration = sums.weights[0] * anchors.weights.wide()[0], sums.squared_weights[0] * per_weight**2
    found = _made(anchor, shift, (covariance + covariance.T) / 2, weight, concentration, counts)
    return _merged(before[0], found) if before else found


def _of_counts(sums: Sums, anchors: Anchors, _: Any, *before: Moments) -> Moments:
    return _of_sums(sums, anchors, before, True)


def _of_shares(sums: Sums, anchors: Anchors, _: Any, *before: Moments) -> Moments:
    return _of_sums(sums, anchors, before, False)


def _square(vector: Array, like: Array) -> Array:
    return jnp.outer(vector, vector) if like.ndim == 2 else vector**2


def _made(origin: Array, shift: Array, covariance: Array, weight: Array, concentration: Array, counts: bool) -> Moments:
    size = jnp.maximum(weight * counts, reciprocal(concentration) * (1 - 1e-12 * counts))  # so that N stays whole
    parts: Any = map(Precise, (*two_sum(origin, shift), covariance, weight, concentration, size))
    return Moments(Report(jnp.int32(Status.OK)), *parts, counts)  # type: ignore[call-arg]


def _merged(one: Moments, other: Moments) -> Moments:
    weight = one._weight.wide() + other._weight.wide()
    a, b = (part._weight.wide() * reciprocal(weight) for part in (one, other))
    gap = (other._mean.wide() - one._mean.wide()) + (other._rest.wide() - one._rest.wide())
    covariance = a * one._covariance.wide() + b * other._covariance.wide()
    origin = jnp.where(a >= b, one._mean.wide(), other._mean.wide())
    shift = jnp.where(a >= b, one._rest.wide() + b * gap, other._rest.wide() - a * gap)
    concentration = a**2 * one._concentration.wide() + b**2 * other._concentration.wide()
    return _made(origin, shift, covariance + a * b * _square(gap, covariance), weight, concentration, one.counts)


_merge = wide(_merged)


@wide
def _none(*, d: int, diagonal: bool) -> Moments:
    zero = jnp.zeros(())
    return _made(jnp.zeros(d), jnp.zeros(d), jnp.zeros(d if diagonal else (d, d)), zero, zero, True)


@wide
def _correction(size: Precise, settings: Settings) -> Array:
    return size.wide() / (size.wide() - settings["ddof"]) * jnp.where(size.wide() > settings["ddof"], 1, np.nan)


@wide
def _quantiles(size: Precise, settings: Settings) -> tuple[Array, ...]:
    confidence, freedom = settings["confidence"], size.wide() - 1
    ends = chi_square_quantile((1 + jnp.array([-1, 1]) * confidence) / 2, freedom[..., None])
    return student_width(confidence, freedom), ends[..., 0], ends[..., 1]
