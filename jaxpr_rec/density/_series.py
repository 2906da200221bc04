"""The orthogonal series estimate."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxpr_rec._core.checks import one_of, whole_number
from jaxpr_rec._core.columns import keeps_columns, remembers_columns
from jaxpr_rec._core.data import Data, make_data
from jaxpr_rec._core.precise import Precise, on_device
from jaxpr_rec._core.pytree import is_concrete, pytree, static
from jaxpr_rec._core.report import Report, Status, warn_unless_converged
from jaxpr_rec._core.settings import FINITE, POSITIVE, Settings, make_settings
from jaxpr_rec._core.wide import by_rows, first_fault, spoiled, wide
from jaxpr_rec._pairs.tiles import scaled
from jaxpr_rec._solve.scatter import sum_over_blocks
from jaxpr_rec.density._approximation import Clock, batch, gain_settings
from jaxpr_rec.density._bases import BASES, MOST_TERMS, Basis, nodes_per_axis
from jaxpr_rec.density._expansion import Expansion, in_blocks, log_positive_part
from jaxpr_rec.density._support import ORDERED, Fault, Support, as_bounds

_MOST_FEATURES = 6  # beyond which a product rule cannot find the mass


@pytree
class SeriesReport(Report):
    """A `Report` whose `Status.AT_EDGE` is about the number of terms."""

    @property
    def message(self) -> str:
        words = "the best number of terms is near max_terms, so the estimate may be too smooth: raise it"
        return super().message.replace(Status.AT_EDGE.message, words)


@dataclasses.dataclass(frozen=True)
class _Plan:
    names: tuple[str, ...]
    sizes: tuple[int, ...]  # of the coefficients that are kept up to date
    chooses: bool = False  # how many of them to use
    counts: bool = False

    @property
    def bases(self) -> list[Basis]:
        return [BASES[name] for name in self.names]

    @property
    def ends(self) -> list[int]:
        return [basis.ends for basis in self.bases]


@pytree
class Series(Expansion):
    """A fitted orthogonal series, made by `fit_series`."""

    terms: Any  # how many are in use: a number, or one for each axis
    report: SeriesReport
    _coefficients: Precise
    _log_mass: Precise  # of the series' positive part, over t
    _means: Precise  # of φ and of φ², stacked
    _support: Support
    _clock: Clock
    _settings: Settings
    _plan: _Plan = static()

    @property
    def coefficients(self) -> Any:
        """c_i, the mean of φ_i(t), with an axis for each feature. Those beyond `terms` are 0."""
        return self._coefficients.read()

    @property
    def location(self) -> Any:
        """Where t is 0 on each axis."""
        return self._support.origin.read() + self._support.shift.read()

    @property
    def scale(self) -> Any:
        """The length of a unit of t on each axis. For the Legendre and cosine bases, that of the support."""
        return self._support.scale.read()

    @property
    def n_features(self) -> int:
        return len(self._plan.names)

    @keeps_columns
    def update(self, x: Any, weights: Any = None) -> "Series":
        """Take in one more sample, or a batch. The number of terms is chosen again, and location and scale stay."""
        found, fault = _update(self, batch(x, weights, self.n_features, self.report))
        fault.raise_if_known()
        warn_unless_converged(found.report)
        return found

    def _at(self, rows: Precise, in_logs: bool) -> Array:
        plan = self._plan
        if plan.chooses and is_concrete(self.terms):  # most terms are unused, and a few sizes cover all cases
            plan = _Plan(plan.names, tuple(min(size, 32 if np.max(self.terms) <= 32 else size) for size in plan.sizes))
        return _at((self._support, self._coefficients, self._log_mass), rows, plan=plan, in_logs=in_logs)


@remembers_columns
def fit_series(
    x: Any,
    basis: str | Sequence[str] = "hermite",
    terms: int | Sequence[int] | None = None,
    *,
    weights: Any = None,
    counts: bool = False,
    max_terms: int | Sequence[int] | None = None,
    bounds: Any = None,
    location: Any = None,
    scale: Any = None,
    rate: Any = None,
    decay: Any = None,
) -> Series:
    """Fit p(x) = Σ_i c_i φ_i(t) / scale, with t = (x - location)/scale and c_i the mean of φ_i over the samples.

    With several features φ is a product over the axes. `pdf` is the series' positive part, divided by its mass.

    Args:
        x: Samples, (n, d) with d at most 6, or (n,) for one feature.
        basis: "hermite" on the whole line, "laguerre" on a half line, or "legendre" or "cosine" on an interval.
            Give one name, or one for each axis.
        terms: How many on each axis. By default, those that minimise an unbiased estimate of the squared error.
        weights: One for each row. A row of zero weight is absent, even if it holds NaN.
        counts: The weights count repeated rows. It matters only to the choice of `terms`.
        max_terms: The most that may be chosen: by default 128 for one feature, 32 for two, and 4,096 in all for more.
        bounds: The support, as (low, high) or one such pair for each axis. An end that the basis needs, and that is
            None or not given, is the least or the largest sample.
        location: For "hermite". By default the mean of the samples, without outliers.
        scale: For "hermite" and "laguerre". By default φ_0 is the Gaussian or exponential density that fits them.
        rate: With `decay`, makes the means c ← c + a_n (φ(t_n) - c) with a_n = rate / n^decay. Both are 1 by default.
        decay: From 0 to 1. Below 1, old rows are forgotten, so that the estimate follows a density that drifts.

    >>> print(f"{pr.density.fit_series([0.2, 0.4, 0.9], 'cosine', 1, bounds=(0, 2)).pdf(1.0):.2f}")
    0.50

    Čencov (1962), Evaluation of an unknown distribution density from observations. Hart (1985), On the choice of a
    truncation point in Fourier series density estimation.
    """
    data = make_data(x, weights)
    d = data.x.shape[1]
    if d > _MOST_FEATURES:
        raise ValueError(f"x has {d} features, and a series suits at most {_MOST_FEATURES}. Use fit_parzen.")
    names = _for_each_axis("basis", basis, d)
    for name in names:
        one_of("basis", name, BASES)
    if terms is not None and (max_terms is not None or counts):
        raise ValueError("max_terms and counts steer the choice of terms, so leave them out when you give terms.")
    if counts and (rate is not None or decay is not None):
        raise ValueError("With rate or decay a row's weight is not a count of rows. Leave counts out.")
    if location is not None and "hermite" not in names:
        raise ValueError("location goes with basis='hermite'. Place any other basis with bounds.")
    if scale is not None and not {"hermite", "laguerre"} & set(names):
        raise ValueError("scale goes with basis='hermite' or 'laguerre'. Give any other basis bounds.")
    default = {1: 128, 2: 32}.get(d, round(4096 ** (1 / d)))
    name, sizes = ("terms", terms) if terms is not None else ("max_terms", default if max_terms is None else max_terms)
    sizes = tuple(whole_number(name, size) for size in _for_each_axis(name, sizes, d))
    if max(sizes) > (most := min(MOST_TERMS, nodes_per_axis(d) // 3)):
        raise ValueError(f"{name} must be at most {most} on each of {d} axes, but is {max(sizes)}.")
    settings = make_settings(
        bounds=(as_bounds(bounds, d), ORDERED, (d, 2)),
        location=(location, FINITE, (), (d,)),
        scale=(scale, POSITIVE, (), (d,)),
        **gain_settings(rate, decay),
    )
    found, fault = _fit(data, on_device(settings), plan=_Plan(names, sizes, terms is None, bool(counts)))
    fault.raise_if_known()
    warn_unless_converged(found.report)
    return found


def _for_each_axis(name: str, value: Any, d: int) -> tuple[Any, ...]:
    values = tuple(value) if isinstance(value, list | tuple) or np.ndim(value) else (value,) * d
    if len(values) != d:
        raise ValueError(f"{name} must be one value, or one for each of the {d} features, but has {len(values)}.")
    return values


@wide
def _fit(data: Data, settings: Settings, *, plan: _Plan) -> tuple[Series, Fault]:
    support, fault = Support.fit(data, settings, plan.ends)
    return _absorb(data, jnp.zeros((2, *plan.sizes)), support, Clock.start(), settings, plan, fault)


@wide
def _update(old: Series, data: Data) -> tuple[Series, Fault]:
    status = jnp.where(old.report.status == Status.AT_EDGE, Status.OK, old.report.status)
    found, fault = _absorb(data, old._means.wide(), old._support, old._clock, old._settings, old._plan, Fault(0, 0))
    return spoiled(found, status), fault


def _absorb(
    data: Data, means: Array, support: Support, clock: Clock, settings: Settings, plan: _Plan, fault: Fault
) -> tuple[Series, Fault]:
    def sums(block: Data) -> Array:
        t, shares = support.of(block.x, plan.ends)[0], block.row_weights()
        left, right = _products(plan, t, range(len(t) // 2)), _products(plan, t, range(len(t) // 2, len(t)))
        second = (left**2 * shares) @ (right**2).T if plan.chooses else jnp.zeros((len(left), len(right)))
        return jnp.stack([(left * shares) @ right.T, second]).reshape(2, *plan.sizes)

    weights = data.row_weights()
    clock, kept, shares = clock.advanced(weights, settings)
    means = kept * means + sum_over_blocks(sums, dataclasses.replace(data, weights=Precise(shares)), _block(plan))
    size = clock.weight.wide() if plan.counts else 1 / clock.concentration.wide()
    terms = _best_terms(means[0], means[1], size) if plan.chooses else jnp.array(plan.sizes)
    is_used = functools.reduce(jnp.logical_and, (i < count for i, count in zip(jnp.indices(plan.sizes), terms)))
    coefficients = means[0] * is_used
    mass = _positive_mass(coefficients, plan)

    outside = Fault.first(Status.OUT_OF_BOUNDS, (weights > 0) & ~support.of(data.x, plan.ends)[1])
    fault = fault.otherwise(outside).otherwise(Fault.first(Status.BAD_SETTING, ~(mass > 0)))
    is_at_edge = plan.chooses & (terms > 0.9 * np.array(plan.sizes)).any()
    report = SeriesReport(first_fault(jnp.where(is_at_edge, Status.AT_EDGE, Status.OK)))
    parts = map(Precise, (coefficients, jnp.log(mass), means))
    found = Series(terms[0] if len(terms) == 1 else terms, report, *parts, support, clock, settings, plan)  # type: ignore[call-arg,arg-type]
    return spoiled(found, fault.status), fault


def _block(plan: _Plan) -> int:
    """Rows at a time, so that their values stay in the cache."""
    return scaled(max(256, 2**17 // math.prod(plan.sizes[len(plan.sizes) // 2 :])))


def _products(plan: _Plan, t: Array, axes: range, log_firsts: Array | None = None) -> Array:
    """The products of one function from each of these axes, as rows. One matrix product joins two halves."""
    products = jnp.ones((1, t.shape[1]))
    for k in axes:
        values = plan.bases[k].values(t[k], plan.sizes[k], None if log_firsts is None else log_firsts[k])
        products = (products[:, None] * values).reshape(-1, t.shape[1])
    return products


def _best_terms(means: Array, squares: Array, size: Array) -> Array:
    """A term takes its true c² from the squared error and adds its variance. c² less that is unbiased for the first."""
    gains = jnp.where(size > 1 + 1e-9, means**2 - 2 * (squares - means**2) / (size - 1), -1)
    totals = functools.reduce(jnp.cumsum, range(gains.ndim), gains)
    return jnp.stack(jnp.unravel_index(totals.argmax(), totals.shape)) + 1


def _positive_mass(coefficients: Array, plan: _Plan) -> Array:
    """The series' own integral, which is exact, plus that of its negative part."""
    values, total = coefficients, coefficients
    rules = [basis.rule(nodes_per_axis(values.ndim), size) for basis, size in zip(plan.bases, plan.sizes)]
    for basis, size, (nodes, weights) in zip(plan.bases, plan.sizes, rules):
        total = jnp.tensordot(total, basis.integrals(np.arange(size)), (0, 0))
        values = jnp.tensordot(values, basis.values(jnp.asarray(nodes), size) * weights, (0, 0))
    return total - jnp.minimum(values, 0).sum()


@by_rows
def _at(model: tuple[Support, Precise, Precise], rows: Precise, *, plan: _Plan, in_logs: bool) -> Array:
    support, coefficients, log_mass = model[0], model[1].wide()[tuple(map(slice, plan.sizes))], model[2].wide()

    def of_block(rows: Precise) -> Array:
        t, is_inside = support.of(rows, plan.ends)
        # Far out an envelope would underflow, so most of it is set aside as a log.
        logs = jnp.stack([basis.log_first(axis) for basis, axis in zip(plan.bases, t)])
        kept = logs.clip(-600 / len(t))
        half, sums = (len(t) + 1) // 2, coefficients[..., None]
        if half < len(t):
            sums = coefficients.reshape(*plan.sizes[:half], -1) @ _products(plan, t, range(half, len(t)), kept)
        for k in range(half):
            sums = plan.bases[k].total(sums, t[k], kept[k])
        sums = jnp.where(is_inside & jnp.isfinite(sums), sums, 0)
        log_factor = (logs - kept).sum(axis=0) - jnp.log(support.scale.wide()).sum()
        return log_positive_part(sums) + (log_factor - log_mass) if in_logs else sums * jnp.exp(log_factor)

    return in_blocks(of_block, rows, _block(plan) * (16 if len(plan.sizes) == 1 else 1))
