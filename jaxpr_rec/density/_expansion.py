"""Densities that are a sum of basis functions, and their online estimate for any basis."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxpr_rec._core.checks import as_queries, finite, require
from jaxpr_rec._core.columns import keeps_columns, remembers_columns, require_same_columns
from jaxpr_rec._core.data import Data, make_data, rows_check
from jaxpr_rec._core.density import Density
from jaxpr_rec._core.precise import Precise, on_device
from jaxpr_rec._core.pytree import pytree, static
from jaxpr_rec._core.quadrature import panel_rule
from jaxpr_rec._core.report import FitReport, Status
from jaxpr_rec._core.settings import Range, Settings, make_settings
from jaxpr_rec._core.wide import by_rows, spoiled, wide
from jaxpr_rec._pairs.tiles import cut, scaled
from jaxpr_rec._solve.linalg import safe_sqrt, whitening
from jaxpr_rec._solve.scatter import sum_over_blocks
from jaxpr_rec.density._approximation import Clock, batch, gain_settings
from jaxpr_rec.density._bases import nodes_per_axis
from jaxpr_rec.density._support import Fault, as_bounds

_BOX = Range("finite, with each lower end first", lambda ends: finite(ends).all(axis=1) & (ends[:, 0] < ends[:, 1]))
_BLOCK = 4096


class Expansion(Density):
    """A sum of basis functions can be negative. The density is its positive part, divided by the mass of that."""

    @property
    def n_features(self) -> int:
        raise NotImplementedError

    def _at(self, rows: Precise, in_logs: bool) -> Array:
        """The log density or the plain sum, at checked rows."""
        raise NotImplementedError

    def logpdf(self, q: Any) -> Array:
        """The log density at each query, which is -inf outside the support and where the sum is not positive."""
        return self._at_queries(q, in_logs=True)

    def expansion(self, q: Any) -> Array:
        """The sum Σ c_i φ_i itself at each query, which may be negative and whose integral may not be 1."""
        return self._at_queries(q, in_logs=False)

    def _at_queries(self, q: Any, in_logs: bool) -> Array:
        if np.ndim(self.report.status):
            raise ValueError("This model holds the lanes of a vmap. Call its methods under jax.vmap too.")
        require_same_columns(self, q, "q")
        rows, shape = as_queries(q, self.n_features)
        require([rows_check(Status.BAD_QUERIES, "q", rows)])
        return self._at(rows, in_logs).reshape(shape) if len(rows) else jnp.zeros(shape)


def log_positive_part(values: Array) -> Array:
    return jnp.where(values <= 0, -np.inf, jnp.log(jnp.where(values <= 0, 1, values)))


def in_blocks(function: Callable[[Precise], Array], rows: Precise, size: int) -> Array:
    """A number for each row, in the memory of `size` rows."""
    if len(rows) <= size:
        return function(rows)
    return lax.map(jax.checkpoint(function), rows[cut(jnp.arange(len(rows)), size)]).ravel()[: len(rows)]


@pytree
class OnlineDensity(Expansion):
    """A density in the span of the user's own functions, made by `fit_online`."""

    report: FitReport
    _coefficients: Precise
    _log_mass: Precise
    _white: Precise  # W, with W Wᵀ the inverse of the Gram matrix
    _clock: Clock
    _settings: Settings
    _basis: Callable[[Array], Any] = static()

    @property
    def coefficients(self) -> Any:
        return self._coefficients.read()

    @property
    def n_features(self) -> int:
        return self._settings.values["bounds"].shape[-2]

    @keeps_columns
    def update(self, x: Any, weights: Any = None) -> "OnlineDensity":
        """Take in one more sample, or a batch, as if it had followed the others in one call."""
        found, fault = _update(self, batch(x, weights, self.n_features, self.report))
        fault.raise_if_known()
        return found

    def _at(self, rows: Precise, in_logs: bool) -> Array:
        return _at(self, rows, in_logs=in_logs)

    def _values(self, x: Array) -> tuple[Array, Array]:
        """φ at each row, and which rows are within the bounds. The others get its values at the centre."""
        low, high = self._settings["bounds"].T
        is_inside = ((x >= low) & (x <= high)).all(axis=1)
        x = jnp.where(is_inside[:, None], x, (low + high) / 2)
        values = jax.vmap(lambda row: jnp.asarray(self._basis(row), float))(x[:, 0] if len(low) == 1 else x)
        if values.ndim != 2:
            raise ValueError(f"basis must return a vector for one sample, but returns shape {values.shape[1:]}.")
        return values, is_inside

    def _integral(self, integrand: Callable[[Array, Array], Array]) -> Array:
        """Over the bounds, of what `integrand` sums from φ at some nodes and their weights."""
        (low, high), d = self._settings["bounds"].T, self.n_features
        nodes, weights = panel_rule(nodes_per_axis(d) // 8)
        points = jnp.stack(jnp.meshgrid(*[jnp.asarray(nodes)] * d, indexing="ij"), axis=-1).reshape(-1, d)
        weights = functools.reduce(jnp.outer, [jnp.asarray(weights)] * d).ravel() * (high - low).prod()
        rule = Data(Precise(low + (high - low) * points), Precise(weights), None, Status.OK)
        return self._sum(integrand, rule)

    def _sum(self, term: Callable[[Array, Array], Array], data: Data) -> Array:
        return sum_over_blocks(lambda b: term(self._values(b.x.wide())[0], b.row_weights()), data, scaled(_BLOCK))


@remembers_columns
def fit_online(
    x: Any, basis: Callable[[Array], Any], *, bounds: Any, weights: Any = None, rate: Any = None, decay: Any = None
) -> OnlineDensity:
    """Fit p(x) = Σ_i c_i φ_i(x) for any functions φ, by the Robbins-Monro iteration on the integrated squared error.

    c ← c + a_n (G⁻¹ φ(x_n) - c), where a_n = rate / n^decay and G = ∫ φ φᵀ. No sample is kept. `fit_series` does the
    same for the classical bases, whose G is the identity.

    Args:
        x: The first samples, (n, d) with d at most 3, or (n,) for one feature.
        basis: Maps one sample, a vector or for one feature a scalar, to the vector φ. The functions need not be
            orthogonal or independent. It runs in float64, and must close over no traced value.
        bounds: The support, as (low, high) or one such pair for each axis.
        weights: One for each row. A row of zero weight is absent, even if it holds NaN.
        rate: 1 by default. With `decay` at 1 too, c is the least-squares estimate from all the rows so far.
        decay: From 0 to 1. Below 1, old rows are forgotten, so that the estimate follows a density that drifts.

    >>> line = pr.density.fit_online([0.5, 0.7], lambda x: [1.0, x], bounds=(0, 1))
    >>> print(line.update(0.8).coefficients.round(2) + 0)
    [0. 2.]

    Kashyap and Blaydon (1968), Estimation of probability density and distribution functions.
    """
    data = make_data(x, weights)
    d = data.x.shape[1]
    if d > 3:
        raise ValueError(f"x has {d} features, and the Gram matrix can be integrated for at most 3. Use fit_series.")
    if not callable(basis):
        raise ValueError(f"basis must be a function, not {basis!r}. fit_series takes the names of the classical bases.")
    if bounds is None:
        raise ValueError("bounds must be given, because the basis is integrated between them.")
    settings = make_settings(bounds=(as_bounds(bounds, d), _BOX, (d, 2)), **gain_settings(rate, decay))
    found, fault = _fit(data, on_device(settings), basis=basis)
    fault.raise_if_known()
    return found


@wide
def _fit(data: Data, settings: Settings, *, basis: Callable[[Array], Any]) -> tuple[OnlineDensity, Fault]:
    zero = Precise(jnp.zeros(()))
    empty = OnlineDensity(FitReport(Status.OK), zero, zero, zero, Clock.start(), settings, basis)
    gram = empty._integral(lambda values, weights: (values.T * weights) @ values)
    norms = lax.stop_gradient(safe_sqrt(gram.diagonal()))
    norms = jnp.where(norms > 0, norms, 1)
    white = whitening(gram / norms / norms[:, None])
    report = FitReport(Status.OK, dropped=white.dropped)
    return _absorb(dataclasses.replace(empty, report=report, _white=Precise(white.matrix / norms[:, None])), data)


def _absorb(old: OnlineDensity, data: Data) -> tuple[OnlineDensity, Fault]:
    weights, white = data.row_weights(), old._white.wide()
    clock, kept, shares = old._clock.advanced(weights, old._settings)
    mean = old._sum(lambda values, shares: shares @ values, dataclasses.replace(data, weights=Precise(shares)))
    coefficients = kept * old._coefficients.wide() + white @ (white.T @ mean)
    mass = old._integral(lambda values, weights: weights @ jnp.maximum(values @ coefficients, 0))
    outside = Fault.first(Status.OUT_OF_BOUNDS, (weights > 0) & ~old._values(data.x.wide())[1])
    fault = outside.otherwise(Fault.first(Status.BAD_SETTING, ~(mass > 0)))
    new = dataclasses.replace(old, _coefficients=Precise(coefficients), _log_mass=Precise(jnp.log(mass)), _clock=clock)
    return spoiled(spoiled(new, fault.status), old.report.status), fault


_update = wide(_absorb)


@by_rows
def _at(model: OnlineDensity, rows: Precise, *, in_logs: bool) -> Array:
    def of_block(rows: Precise) -> Array:
        values, is_inside = model._values(rows.wide())
        sums = (values @ model._coefficients.wide()) * is_inside
        return log_positive_part(sums) - model._log_mass.wide() if in_logs else sums

    return in_blocks(of_block, rows, scaled(_BLOCK))
