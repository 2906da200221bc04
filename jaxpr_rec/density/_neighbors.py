"""The kN-nearest-neighbour estimate."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxpr_rec._core.checks import as_queries, require, status_of, whole_number
from jaxpr_rec._core.columns import remembers_columns, require_same_columns
from jaxpr_rec._core.data import make_data, rows_check
from jaxpr_rec._core.density import Density
from jaxpr_rec._core.precise import Precise, float_type, on_device
from jaxpr_rec._core.pytree import is_concrete, pytree
from jaxpr_rec._core.report import Report, Status
from jaxpr_rec._core.wide import first_fault, wide
from jaxpr_rec._pairs.balls import Neighborhood, at_queries, balls, others_weight, relative_weights
from jaxpr_rec._pairs.candidates import log_ball_volume


@pytree
class NeighborDensity(Density):
    """A fitted kN-nearest-neighbour estimate, made by `fit_neighbors`."""

    k: Any
    report: Report
    _around: Neighborhood

    def logpdf(self, q: Any) -> Array:
        """log k/(N·V) at each query: (m, d), or (m,) for one feature, or with any leading axes."""
        require_same_columns(self, q, "q")
        rows, shape = as_queries(q, self._around.data.x.shape[1])
        require([rows_check(Status.BAD_QUERIES, "q", rows)])
        return _logpdf(self._around, rows).reshape(shape)

    def loo_logpdf(self) -> Array:
        """The log density at each sample from all the other rows. A row of zero weight that is not finite gets 0."""
        require([self._around.check(leaves_out=True)])
        return _left_out(self._around, dtype=float_type())


@remembers_columns
def fit_neighbors(x: Any, k: int | None = None, *, weights: Any = None, unbiased: bool = False) -> NeighborDensity:
    """Fit p(q) = k/(N·V), where V is the volume of the least ball about q that holds k of the N samples.

    Distances are Euclidean, so give the features comparable units. The estimate follows the density closely where
    there are samples, but its tails fall only as |q|⁻ᵈ, and its integral is infinite. Where k samples coincide
    with q, the ball grows to the nearest sample that does not, so the estimate is always finite.

    Args:
        x: Samples, (n, d), or (n,) for one feature.
        k: By default √N to the nearest whole number, where N counts the rows of positive weight.
        weights: One for each row. k/N becomes the share of the weight that lies in the ball. A row of zero weight is
            absent, even if it holds NaN. If k is given and all weights are whole numbers, they count repeated rows.
        unbiased: Use (k - 1)/(N·V), whose mean is p(q) where p is constant across the ball.

    >>> print(f"{pr.density.fit_neighbors([0.0, 1.0, 3.0, 7.0]).pdf(2.0):.2f}")
    0.25

    Loftsgaarden and Quesenberry (1965), A nonparametric estimate of a multivariate density function.
    """
    k = None if k is None else whole_number("k", k, 2 if unbiased else 1)
    around = Neighborhood(on_device(make_data(x, weights)), k, less=int(bool(unbiased)), needs_volume=True)
    require([around.check()])
    size, status = _fit(around)
    if is_concrete(status) and np.asarray(status) == Status.TIES:
        raise ValueError("x holds nothing but ties, so no ball has a volume. Use fit_parzen with a given bandwidth.")
    return NeighborDensity(size, Report(status), around.with_status(status))


@wide
def _fit(around: Neighborhood) -> tuple[Array, Array]:
    data = around.data
    anchor = data.x[data.heaviest()].parts()
    is_apart = sum(part != first for part, first in zip(data.x.parts(), anchor)) * (data.row_weights()[:, None] > 0)
    ties = jnp.where(is_apart.any(), Status.OK, Status.TIES)
    return around.size(), first_fault(data.status, status_of([around.check()]), ties)


def _log_density(around: Neighborhood, rows: Precise, total: Array, dtype: Any, leaves_out: bool) -> Array:
    found, d = balls(around, rows, dtype, leaves_out), rows.shape[1]
    return jnp.log(found.held[:, 0] / total) - d * found.log_radius - log_ball_volume(d)


@at_queries
def _logpdf(around: Neighborhood, rows: Precise, *, dtype: Any) -> Array:
    return _log_density(around, rows, relative_weights(around.data).sum(), dtype, False)


@wide
def _left_out(around: Neighborhood, *, dtype: Any) -> Array:
    values = _log_density(around, around.data.x, others_weight(relative_weights(around.data)), dtype, True)
    return values * jnp.isfinite(around.data.x.wide()).all(axis=1)
