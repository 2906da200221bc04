"""Maximum likelihood for any smooth log density, with standard errors."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.special import ndtri

from jaxpr_rec._core.checks import require_room, whole_number
from jaxpr_rec._core.columns import remembers_columns
from jaxpr_rec._core.data import Data
from jaxpr_rec._core.density import Density
from jaxpr_rec._core.precise import Precise, on_device
from jaxpr_rec._core.pytree import is_concrete, pytree, static
from jaxpr_rec._core.report import FitReport, Status, warn_unless_converged
from jaxpr_rec._core.settings import OPEN_FRACTION, POSITIVE, Settings, make_settings
from jaxpr_rec._core.wide import block_rows, by_rows, spoiled, wide
from jaxpr_rec._solve.descent import as_optimizer, minimize, require_optimizer
from jaxpr_rec._solve.driver import RUNNING, iterate
from jaxpr_rec.parametric._family import Family, flat, make_family
from jaxpr_rec.parametric._gaussian import checked_queries

_FLAT = 1e-11  # a curvature, relative to that along each parameter alone, that is taken for none


@pytree
class Likelihood(Density):
    """The likeliest parameters, made by `fit_likelihood`. As a density it is the family's, at those parameters."""

    report: FitReport
    _estimate: Precise
    _covariance: Precise
    _log_likelihood: Precise
    _args: tuple[Any, ...]
    _family: Family = static()

    _shown = ("params", "standard_errors", "report")

    @property
    def params(self) -> Any:
        return self._family.tree(self._estimate.read())

    @property
    def covariance(self) -> Any:
        """Of the estimate: the inverse of the observed information. Its order is that of `jax.tree.leaves(params)`."""
        return self._covariance.read()

    @property
    def standard_errors(self) -> Any:
        """Shaped like `params`."""
        return self._family.tree(self.covariance.diagonal(0, -2, -1) ** 0.5)

    @property
    def log_likelihood(self) -> Any:
        """Σ w log p(x | params)."""
        return self._log_likelihood.read()

    def interval(self, confidence: Any = 0.95) -> tuple[Any, Any]:
        """Wald's interval, params ± z · standard_errors, as (low, high). It is right for large samples."""
        width = _width(make_settings(confidence=(confidence, OPEN_FRACTION))).read()
        half, estimate = width * self.covariance.diagonal(0, -2, -1) ** 0.5, self._estimate.read()
        return self._family.tree(estimate - half), self._family.tree(estimate + half)

    def logpdf(self, q: Any) -> Array:
        rows, shape = checked_queries(self, q, self._family.n_features)
        return _logpdf((self._estimate, self._args), rows, family=self._family).reshape(shape)


@remembers_columns
def fit_likelihood(
    logpdf: Callable[..., Any],
    params: Any,
    x: Any,
    *,
    weights: Any = None,
    args: tuple[Any, ...] = (),
    optimizer: Any = None,
    rate: Any = None,
    steps: int = 500,
    tolerance: Any = 1e-7,
) -> Likelihood:
    """Maximise l(θ) = Σ w log p(x | θ). The covariance of the estimate is (-∇²l)⁻¹.

    Args:
        logpdf: `logpdf(params, x, *args)`, in JAX, for one sample or for a batch of rows. It runs in float64, and may
            return NaN or -inf for parameters that are not allowed. Each new function object compiles again.
        params: Where to start: any pytree of numbers.
        x: Samples, (n, d) or (n,).
        weights: How many times each row counts. A row of zero weight is absent, even if it holds NaN.
        args: More arrays for `logpdf`. Traced values must come this way, and not by closure.
        optimizer: One from optax, or a function from the rate to one, to take the first steps. Newton's method, which
            is the default and needs no tuning in any units, finishes with the steps that are left.
        rate: For an optimizer that is given as a function. 0.1 by default.
        steps: The most steps.
        tolerance: Stop this near the maximum, in standard errors of an estimate from one sample.

    >>> from jax.scipy.stats import expon
    >>> fit = pr.parametric.fit_likelihood(lambda scale, x: expon.logpdf(x, scale=scale), 1.0, [1, 2, 3, 6])
    >>> print(f"{fit.params:.4f} ± {fit.standard_errors:.4f}")
    3.0000 ± 1.5000

    Fisher (1922), On the mathematical foundations of theoretical statistics.
    """
    require_optimizer(optimizer)
    if rate is not None and not callable(optimizer):
        raise ValueError("rate is for an optimizer that is given as a function, such as optax.adam.")
    family, start, data = make_family(logpdf, params, "params", x, weights)
    require_room("The standard errors", 32 * family.n_parameters**2, "Fit fewer parameters.")
    settings = make_settings(rate=(rate, POSITIVE), tolerance=(tolerance, POSITIVE))
    plan = {"family": family, "optimizer": optimizer, "limit": whole_number("steps", steps)}
    fit = Likelihood(*_fit(data, start, settings, tuple(args), **plan), on_device(tuple(args)), family)  # type: ignore[call-arg]
    if is_concrete(fit.report) and np.asarray(fit.report.status) == Status.BAD_SETTING:
        raise ValueError("params must give each row of x a finite logpdf. Start elsewhere, or check its support.")
    warn_unless_converged(fit.report)
    return fit


class _Point(NamedTuple):
    vector: Array
    curvature: Array  # the Hessian of the mean of -log p


class _Objective(NamedTuple):
    """The mean of -log p."""

    family: Family
    data: Data
    args: tuple[Any, ...]

    def __call__(self, vector: Array) -> Array:
        return -self.family.summed(lambda f: f(vector), self.data, self.args) / self.data.row_weights().sum()

    def expanded(self, vector: Array) -> tuple[Array, Array, Array]:
        """With its gradient and Hessian."""

        def orders(f: Callable[[Array], Array]) -> tuple[Array, Array, Array]:
            (value, gradient), slope = jax.linearize(jax.value_and_grad(f), vector)
            return value, gradient, jax.vmap(lambda way: slope(way)[1])(jnp.eye(len(vector)))

        sums = self.family.summed(orders, self.data, self.args, block_rows(self.family.n_features + len(vector)))
        return tuple(-part / self.data.row_weights().sum() for part in sums)


def _scaled(curvature: Array) -> tuple[Array, Array]:
    """The units in which the curvature along each parameter alone is ±1, and the curvature in them."""
    sizes = abs(lax.stop_gradient(curvature).diagonal())
    units = lax.rsqrt(jnp.where(sizes > 1e-300, sizes, 1))
    return units, curvature * units * units[:, None]


def _line_search(objective: Callable[[Array], Array], vector: Array, way: Array, value: Array) -> Array:
    """The length of a step: doubled from 1 while that gains, or halved until it does."""

    def attempt(state: tuple[Array, ...], count: Array) -> tuple[tuple[Array, ...], Array]:
        length, best, least = state
        found = objective(vector + length * way)
        is_better = found < least + jnp.where(count == 0, 1e-13 * (1 + abs(value)), 0)  # a last step gains too little
        is_done = jnp.where(is_better, length < 1, best > 0)
        state = (
            length * jnp.where(is_better, 2, 0.25),
            *jnp.where(is_better, jnp.r_[length, found], jnp.r_[best, least]),
        )
        return state, jnp.where(is_done, Status.OK, RUNNING)

    return iterate(attempt, (jnp.ones(()), jnp.zeros(()), value), 64, is_heavy=True).state[1]


def _search(
    data: Data, start: Settings, settings: Settings, args: Any, family: Family, optimizer: Any, limit: int
) -> Any:
    objective, vector = _Objective(family, data, args), flat(start)
    tolerance, used = settings["tolerance"], jnp.int32(0)
    # A family that is undefined where a parameter is 0 may still give numbers beyond, but they are no densities.
    probes = lax.map(objective, vector * (1 - jnp.eye(len(vector) + 1, len(vector))))
    first, sides = probes[-1], jnp.where(jnp.isfinite(probes[:-1]), 0, jnp.sign(vector))

    def guarded(vector: Array) -> Array:
        return jnp.where((sides * vector < 0).any(), np.inf, objective(vector))

    if optimizer is not None:
        units = _scaled(objective.expanded(vector)[2])[0]
        optimizer = as_optimizer(optimizer, settings.get("rate", 0.1))
        # Newton's method needs a few of the steps, to finish and to see that this is a maximum.
        run = minimize(guarded, vector, optimizer, limit - limit // 10, tolerance, rescale=lambda slope: slope * units)
        vector, used = run.state.parameters, run.steps

    def step(point: _Point, count: Array) -> tuple[_Point, Array]:
        value, gradient, curvature = objective.expanded(point.vector)
        units, scaled = _scaled(curvature)
        sizes, axes = jnp.linalg.eigh(scaled)
        way = -units * (axes @ (gradient * units @ axes / jnp.maximum(abs(sizes), _FLAT)))
        possible = (point.vector + way - point.vector) / units  # a parameter with an offset has only so many digits
        is_near = abs(sizes) @ (possible @ axes) ** 2 <= tolerance**2
        # On the way to a maximum at infinity the slope vanishes too, but the curvature never settles.
        is_done = is_near & (abs((curvature - point.curvature).diagonal() * units**2) < 0.1).all()
        length = lax.cond(is_done, lambda: 0.0, lambda: _line_search(guarded, point.vector, way, value))
        outcomes = [
            (~jnp.isfinite(value), Status.DIVERGED),
            (is_done & (sizes[0] > _FLAT), Status.OK),
            (is_done | ~jnp.isfinite(way).all() | (length == 0) & ~is_near, Status.NO_MAXIMUM),
            (used + count + 1 >= limit, Status.NOT_CONVERGED),
        ]
        status = jnp.select([holds for holds, _ in outcomes], [int(status) for _, status in outcomes], RUNNING)
        return _Point(jnp.where(length > 0, point.vector + length * way, point.vector), curvature), status

    run = iterate(step, _Point(vector, jnp.zeros((len(vector),) * 2)), limit, is_heavy=True)
    return run._replace(steps=run.steps + used), jnp.where(jnp.isfinite(first), Status.OK, Status.BAD_SETTING)


def _results(report: FitReport, vector: Array, value: Array, curvature: Array, data: Data) -> tuple[Any, ...]:
    weights = data.row_weights() / data.row_weights().max()
    total, (units, scaled) = data.row_weights().sum(), _scaled(curvature)
    size = jnp.maximum(total, weights.sum() ** 2 / (weights**2).sum())
    covariance = jnp.linalg.inv(scaled) * units * units[:, None] / size
    covariance *= jnp.where((report.status == Status.NO_MAXIMUM) | (covariance.diagonal() <= 0).any(), np.nan, 1)
    return report, *map(Precise, (vector, covariance, -value * total))


def _maximized(data: Data, start: Settings, settings: Settings, args: Any, *, family: Family, **plan: Any) -> Any:
    if family.n_features == 1:  # XLA sums a function of a column ten times slower than one of a vector
        data = dataclasses.replace(data, x=Precise(data.x.wide().ravel()))
    run, status = _search(data, start, settings, args, family, **plan)
    value = _Objective(family, data, args)(run.state.vector)
    return spoiled(
        _results(FitReport(run.status, run.steps), run.state.vector, value, run.state.curvature, data), status
    )


def _one_more_step(data: Data, _: Any, __: Any, args: Any, found: Any, *, family: Family, **plan: Any) -> Any:
    objective, vector = _Objective(family, data, args), found[1].wide()
    _, gradient, curvature = objective.expanded(vector)
    units, scaled = _scaled(lax.stop_gradient(curvature))
    vector -= units * jnp.linalg.solve(scaled, gradient * units)
    value, _, curvature = objective.expanded(vector)
    return _results(found[0], vector, value, curvature, data)


_fit = wide(_maximized, surrogate=_one_more_step)


@wide
def _width(settings: Settings) -> Precise:
    return Precise(-ndtri((1 - settings["confidence"]) / 2))


@by_rows
def _logpdf(model: tuple[Precise, Any], q: Precise, *, family: Family) -> Array:
    return family.log_densities(model[0].wide(), q.wide(), model[1])
