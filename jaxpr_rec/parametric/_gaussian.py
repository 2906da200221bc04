"""The Gaussian density and its maximum-likelihood fit, and Student's density, which has the same contours."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import gammaln

from jaxpr_rec._core.checks import as_queries, finite, one_of, positive, require, whole_number
from jaxpr_rec._core.columns import remembers_columns, require_same_columns
from jaxpr_rec._core.data import make_data, rows_check
from jaxpr_rec._core.density import Density
from jaxpr_rec._core.precise import Precise, as_precise, float_type
from jaxpr_rec._core.pytree import describe, is_concrete, pytree
from jaxpr_rec._core.report import FitReport, Status
from jaxpr_rec._core.settings import FINITE, FRACTION, NOT_NEGATIVE, Range, Settings, make_settings
from jaxpr_rec._core.sizes import draws
from jaxpr_rec._core.wide import by_rows, wide
from jaxpr_rec._solve.linalg import LEAST_SHARE, Whitening, as_matrix, safe_sqrt, squared_norms, whitening_within
from jaxpr_rec._solve.scatter import Frame
from jaxpr_rec._solve.shrinkage import TARGETS, shrinkage_amount, shrunk
from jaxpr_rec.parametric._moments import Moments, as_moments, as_scatter, enough, one_lane, require_fitted


def _is_covariance(value: Any) -> Any:
    if value.ndim < 2:
        return positive(value)
    xp: Any = np if isinstance(value, np.ndarray) else jnp
    variances = value.diagonal(0, -2, -1)
    scale = xp.where(positive(variances), variances, 1) ** -0.5
    scaled = xp.where(finite(value), value, 0) * scale[..., None] * scale[..., None, :]
    is_definite = xp.linalg.eigvalsh(scaled)[..., :1, None] > 0
    return finite(value) & (abs(scaled - scaled.mT) < 1e-5) & is_definite


COVARIANCE = Range("positive and finite, or as a matrix symmetric positive definite", _is_covariance)


def covariance_setting(value: Any, d: int) -> tuple[Any, ...]:
    """For `make_settings`: one variance for all features, one for each, or a matrix."""
    return value, COVARIANCE, (), (d,), (d, d)


@pytree
class Elliptical(Density):
    """A density that depends on x only through its Mahalanobis distance from a centre."""

    report: FitReport
    _frame: Frame
    _rest: Precise  # (d,): the centre less the frame's origin
    _spread: Precise  # (d, d), or its diagonal
    _whitening: Precise | None  # on the frame's coordinates. None for a diagonal.
    _log_volume: Precise  # -½ log det of the spread

    @classmethod
    def _of(cls, centre: Array, rest: Array, spread: Array, *more: Any) -> Any:
        """For use inside `in_float64`. A direction with no variance gets a tiny one, so that the density exists."""
        variances = spread if spread.ndim == 1 else spread.diagonal()
        is_constant = variances <= 0
        least = LEAST_SHARE * jnp.where(is_constant.all(), 1, variances.max())
        scale = jnp.where(is_constant, least, variances) ** -0.5
        matrix, log_volume, floored = None, jnp.log(scale).sum(), is_constant.sum(dtype=jnp.int32)
        if spread.ndim == 2:
            plain = Whitening(jnp.eye(len(scale)), jnp.ones(len(scale), bool), 0.0)
            white, lacking = whitening_within(spread * scale * scale[:, None] + jnp.diag(is_constant), plain)
            matrix, log_volume, floored = Precise(white.matrix), log_volume + white.log_volume, floored + lacking
        frame, report = Frame(Precise(centre), Precise(scale)), FitReport(jnp.int32(Status.OK), floored=floored)
        return cls(report, frame, Precise(rest), Precise(spread), matrix, Precise(log_volume), *more)

    @property
    def mean(self) -> Any:
        """(d,)."""
        return self._frame.origin.read()

    def logpdf(self, q: Any) -> Array:
        rows, shape = checked_queries(self, q, self.mean.shape[-1])
        return _logpdf(self, rows).reshape(shape)

    def mahalanobis(self, q: Any) -> Array:
        """The distance √((q - mean)ᵀ Σ⁻¹ (q - mean)) of each query."""
        rows, shape = checked_queries(self, q, self.mean.shape[-1])
        return _mahalanobis(self, rows).reshape(shape)

    def sample(self, key: Array, n: int) -> Any:
        """n draws, (n, d)."""
        return draws(_sample, one_lane(self), key, whole_number("n", n, 0), dtype=float_type()).read()

    def __repr__(self) -> str:
        return f"{type(self).__name__}(mean={describe(self.mean)}, report={self.report})"

    def _matrix(self) -> Any:
        spread = self._spread.read()
        if self._whitening is not None:
            return spread
        return spread[..., None] * np.eye(spread.shape[-1], dtype=spread.dtype)

    def _squared_distances(self, rows: Precise) -> Array:
        z = self._frame.of(rows) - self._rest.wide() * self._frame.scale.wide()
        return squared_norms(z if self._whitening is None else z @ self._whitening.wide())

    def _log_profile(self, squares: Array, d: int) -> Array:
        """The log density at these squared distances, if the spread is the identity."""
        raise NotImplementedError

    def _stretches(self, key: Array, n: int) -> Any:
        """What makes n Gaussian draws into draws of this density."""
        return 1.0


@pytree
class Gaussian(Elliptical):
    """N(mean, covariance), made by `fit_gaussian` or `gaussian`."""

    shrinkage: Any = None  # the amount that the fit used

    @property
    def covariance(self) -> Any:
        """(d, d)."""
        return self._matrix()

    @property
    def variance(self) -> Any:
        """(d,)."""
        return self._spread.read() if self._whitening is None else self._spread.read().diagonal(0, -2, -1)

    def entropy(self) -> Any:
        """½ log det(2πe Σ), in nats."""
        return self.mean.shape[-1] * math.log(2 * math.pi * math.e) / 2 - self._log_volume.read()

    def _log_profile(self, squares: Array, d: int) -> Array:
        return -(squares + d * math.log(2 * math.pi)) / 2


@pytree
class Student(Elliptical):
    """The multivariate t density, whose Σ is `scale`."""

    _freedom: Precise

    @property
    def freedom(self) -> Any:
        """ν, the degrees of freedom. The covariance is scale · ν/(ν - 2) when ν > 2."""
        return self._freedom.read()

    @property
    def scale(self) -> Any:
        """(d, d)."""
        return self._matrix()

    def _log_profile(self, squares: Array, d: int) -> Array:
        freedom = self._freedom.wide()
        height = gammaln((freedom + d) / 2) - gammaln(freedom / 2) - d / 2 * jnp.log(freedom * math.pi)
        return height - (freedom + d) / 2 * jnp.log1p(squares / freedom)

    def _stretches(self, key: Array, n: int) -> Array:
        half = self._freedom.wide() / 2
        return (jax.random.gamma(key, half, (n, 1), float) / half) ** -0.5


def gaussian(mean: Any, covariance: Any = 1.0) -> Gaussian:
    """The Gaussian with this mean, (d,) or a scalar, and covariance: a matrix, its diagonal or one variance.

    >>> print(f"{pr.parametric.gaussian(0, 4).pdf(0):.5f}")
    0.19947
    """
    mean = as_precise(mean, "mean")
    if mean.ndim > 1 or 0 in mean.shape:
        raise ValueError(f"mean must have shape (d,) or be a scalar, but has shape {mean.shape}.")
    d = math.prod(mean.shape)
    return _given(make_settings(mean=(mean.reshape(d), FINITE, (d,)), covariance=covariance_setting(covariance, d)))


@remembers_columns
def fit_gaussian(
    x: Any,
    *,
    weights: Any = None,
    mean: Any = None,
    covariance: Any = "full",
    ddof: Any = None,
    shrinkage: Any = None,
    towards: str | None = None,
) -> Gaussian:
    """Maximise Σ w log N(x | μ, Σ): μ is the mean, and Σ the mean of (x - μ)(x - μ)ᵀ.

    Args:
        x: Samples, (n, d), or (n,) for one feature, or their `moments`.
        weights: One for each row. A row of zero weight is absent, even if it holds NaN.
        mean: μ, if it is known.
        covariance: "full", "diagonal" or "spherical". Or Σ if it is known: a matrix, its diagonal or one variance.
        ddof: Divide by N - ddof. It is 0 by default, and 1 makes Σ unbiased when μ is fitted.
        shrinkage: Of a full Σ, from 0 to 1, or "auto" for Ledoit and Wolf's estimate.
        towards: "diagonal", the default, shrinks the correlations whatever the units. "spherical" shrinks towards the
            mean variance times the identity, as Ledoit and Wolf do.

    >>> model = pr.parametric.fit_gaussian([1.0, 2.0, 6.0], mean=2.0)
    >>> print(model.mean, model.variance.round(3))
    [2.] [5.667]

    Ledoit and Wolf (2004), A well-conditioned estimator for large-dimensional covariance matrices.
    """
    kind = covariance if isinstance(covariance, str) or covariance is None else "known"
    if kind is covariance:
        one_of("covariance, if it is not numbers,", kind, ("full", "diagonal", "spherical"))
    if kind == "known" and (ddof is not None or mean is not None):
        raise ValueError("With a known covariance only the mean is fitted: leave out mean and ddof, or call gaussian.")
    if shrinkage is not None and kind != "full":
        raise ValueError("shrinkage is for covariance='full', and would be ignored.")
    if towards is not None and shrinkage is None:
        raise ValueError("towards needs shrinkage, and would be ignored without it.")
    one_of("towards", towards := "diagonal" if towards is None else towards, TARGETS)
    found = as_moments(x, weights, diagonal=kind != "full")
    if isinstance(shrinkage, str):
        data = None if isinstance(x, Moments) else make_data(x, weights)
        shrinkage = shrinkage_amount(shrinkage, data, as_scatter(found), towards)[0]
    d = len(found._mean)
    settings = make_settings(
        mean=(mean, FINITE, (), (d,)),
        covariance=covariance_setting(covariance if kind == "known" else None, d),
        ddof=(ddof, NOT_NEGATIVE),
        shrinkage=(shrinkage, FRACTION),
    )
    model = _fit(found, settings, kind=kind, towards=towards)
    if is_concrete((found, settings)):
        require_fitted(model.report)
    return model


def checked_queries(model: Any, q: Any, d: int) -> tuple[Precise, tuple[int, ...]]:
    one_lane(model)
    require_same_columns(model, q, "q")
    rows, shape = as_queries(q, d)
    require([rows_check(Status.BAD_QUERIES, "q", rows)])
    return rows, shape


def _as_spread(value: Array, d: int) -> Array:
    return as_matrix(value, d) if value.ndim == 2 else jnp.broadcast_to(value, (d,))


@wide
def _given(settings: Settings) -> Gaussian:
    mean = settings["mean"]
    return Gaussian._of(mean, jnp.zeros_like(mean), _as_spread(settings["covariance"], len(mean)))


@wide
def _fit(found: Moments, settings: Settings, *, kind: str, towards: str) -> Gaussian:
    mean, rest, spread, size = (part.wide() for part in (found._mean, found._rest, found._covariance, found._size))
    if kind != "full" and spread.ndim == 2:
        spread = spread.diagonal()
    if settings["mean"] is not None:
        gap = mean - settings["mean"] + rest
        mean, rest = jnp.broadcast_to(settings["mean"], mean.shape), jnp.zeros_like(rest)
        spread += jnp.outer(gap, gap) if kind == "full" else gap**2
    spread *= size / (size - settings.get("ddof", 0))
    if kind in ("known", "spherical"):
        spread = _as_spread(settings.get("covariance", spread.mean()), len(mean))
    if settings["shrinkage"] is not None:
        spread = shrunk(spread, settings["shrinkage"], towards)
    return enough(Gaussian._of(mean, rest, spread, settings["shrinkage"]), size > settings.get("ddof", 0))


@by_rows
def _logpdf(model: Elliptical, q: Precise) -> Array:
    return model._log_volume.wide() + model._log_profile(model._squared_distances(q), q.shape[1])


@by_rows
def _mahalanobis(model: Elliptical, q: Precise) -> Array:
    return safe_sqrt(model._squared_distances(q))


@wide
def _sample(model: Elliptical, key: Array, *, n: int, dtype: Any) -> Precise:
    (first, second), spread, scale = jax.random.split(key), model._spread.wide(), model._frame.scale.wide()
    white = jax.random.normal(first, (n, len(scale)), dtype).astype(float) * model._stretches(second, n)
    if model._whitening is None:
        return Precise(model._frame.origin.wide() + white * safe_sqrt(spread))
    # The whitening's axes have no derivative, and would not move smoothly with the covariance. This root does.
    ridge = jnp.where(model.report.floored > 0, LEAST_SHARE, 0) * jnp.eye(len(scale))
    root = jnp.linalg.cholesky(spread * scale * scale[:, None] + ridge)
    return Precise(model._frame.origin.wide() + white @ root.T / scale)
