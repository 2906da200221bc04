"""The means over rows that cross-validation criteria are made of, for many bandwidths."""

import dataclasses
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxpr_rec._core.checks import Check, as_column, as_queries, require
from jaxpr_rec._core.data import rows_check, weight_checks
from jaxpr_rec._core.opaque import in_float64, is_eager
from jaxpr_rec._core.precise import Precise, float_type, pack
from jaxpr_rec._core.progress import with_bar
from jaxpr_rec._core.report import Status
from jaxpr_rec._core.windows import self_overlap
from jaxpr_rec._pairs import tiles
from jaxpr_rec._pairs.evaluate import Routes, count_routes, row_numbers
from jaxpr_rec._pairs.log_density import log_density
from jaxpr_rec._pairs.mixture import Mixture, require_two_rows
from jaxpr_rec._pairs.problem import Weights, as_weights
from jaxpr_rec._pairs.request import Queries, Request, Result
from jaxpr_rec.density._domain import Domain
from jaxpr_rec.density._draws import log_square
from jaxpr_rec.density._folding import Folded, each_folded
from jaxpr_rec.density._images import log_folded

_SUMS_AT_ONCE = 2**23  # more are done in groups of bandwidths, to bound the memory


class Rows(NamedTuple):
    """The rows that are scored."""

    points: Precise
    weights: Precise | None
    log_weights: Precise | None
    skip: Any

    def checks(self) -> list[Check]:
        weighting = weight_checks(self.weights, None, prefix="held_out_")
        return [*weighting, rows_check(Status.BAD_QUERIES, "held_out", self.points, self.weights, self.log_weights)]

    def as_weights(self) -> Weights:
        if self.weights is None and self.log_weights is None:
            # The barrier keeps XLA from folding reductions over these constants, which takes it seconds.
            return lax.optimization_barrier(Weights(jnp.zeros(len(self.points)), jnp.ones(len(self.points))))
        return as_weights(self.weights, self.log_weights)


def scored_rows(mixture: Mixture, held_out: Any, held_out_weights: Any) -> Rows:
    if held_out is None:
        if held_out_weights is not None:
            raise ValueError("held_out_weights needs held_out. Weigh the samples with weights.")
        require_two_rows(mixture)
        return Rows(mixture.samples, mixture.weights, mixture.log_weights, row_numbers(mixture.samples))
    points, _ = as_queries(held_out, mixture.samples.shape[1], "held_out")
    if not len(points):
        raise ValueError("held_out must have at least one row. Leave it out to score by leave-one-out.")
    rows = Rows(points, as_column(held_out_weights, len(points), "held_out_weights"), None, None)
    require(rows.checks())
    return rows


def means(request: Request, rows: Rows, in_logs: bool, domain: Domain | None = None) -> tuple[Precise, Routes]:
    """For each bandwidth, the rows' weighted mean log density, or else the log of their mean density."""
    bandwidths, count = request.mixture.bandwidth, request.mixture.bandwidth_count
    queries = Queries(rows.points, rows.skip, _live(rows))

    def of_group(group: Precise) -> tuple[Precise, Routes]:
        mixture = dataclasses.replace(request.mixture, bandwidth=group)
        return _mean(log_density(dataclasses.replace(request, mixture=mixture), queries), rows, in_logs)

    def on_domain(folded: Folded) -> tuple[Precise, Routes]:
        return _mean(log_folded(folded, dataclasses.replace(request, mixture=folded.mixture), queries), rows, in_logs)

    size = tiles.even_size(count, max(1, _SUMS_AT_ONCE // len(rows.points)))
    if domain is not None:
        found, routes = jax.tree.map(lambda a: a[:, 0], each_folded(on_domain, request.mixture, domain, "sweep"))
    elif size == count:
        found, routes = of_group(bandwidths)
    else:
        groups = np.minimum(np.arange(tiles.ceil_div(count, size) * size), count - 1).reshape(-1, size)
        if is_eager((request, rows)):
            grouped = jax.tree.map(
                lambda *parts: jnp.stack(parts), *(of_group(bandwidths[group]) for group in with_bar(groups, "sweep"))
            )
        else:
            grouped = lax.map(jax.checkpoint(of_group), bandwidths[groups])
        found, routes = jax.tree.map(lambda a: lax.collapse(a, 0, 2)[:count], grouped)
    return found, _total(routes)


@jax.jit
def _live(rows: Rows) -> Array:
    return in_float64(lambda rows: rows.as_weights().gains != 0, rows)


@jax.jit
def _total(routes: Routes) -> Routes:
    return jax.tree.map(jnp.sum, routes)


@partial(jax.jit, static_argnums=2)
def _mean(result: Result, rows: Rows, in_logs: bool) -> tuple[Precise, Routes]:
    dtype = float_type()

    def mean(inputs: tuple[Precise, Rows]) -> Precise:
        values, weights = inputs[0].wide(), inputs[1].as_weights()
        shares = (weights.linear / weights.linear.sum())[:, None]
        values = jnp.where(weights.live[:, None], values, 0 if in_logs else -jnp.inf)
        empty = values == -jnp.inf
        if in_logs:
            return pack(
                jnp.where(empty.any(axis=0), -jnp.inf, (shares * jnp.where(empty, 0, values)).sum(axis=0)), dtype
            )
        top = lax.stop_gradient(jnp.where(empty.all(axis=0), 0, values.max(axis=0)))
        total = (shares * jnp.exp(values - top)).sum(axis=0)
        return pack(jnp.where(total == 0, -jnp.inf, top + jnp.log(jnp.where(total == 0, 1, total))), dtype)

    return in_float64(mean, (result.value, rows)), jax.vmap(count_routes, 1)(result.way, result.redone)


def log_squares(request: Request, domain: Domain | None = None) -> Precise:
    """log ∫ p², which is the samples' mean density under the window's overlap with itself."""
    mixture = request.mixture
    if domain is not None and domain.walls:  # which cut the overlaps short
        return jax.tree.map(lambda a: a[:, 0], each_folded(log_square, mixture, domain, "sweep"))
    window, widening = self_overlap(mixture.window, mixture.samples.shape[1])
    overlapping = dataclasses.replace(mixture, window=window, bandwidth=_times(mixture.bandwidth, widening))
    rows = Rows(mixture.samples, mixture.weights, mixture.log_weights, None)
    return means(dataclasses.replace(request, mixture=overlapping), rows, False, domain)[0]


@partial(jax.jit, static_argnums=1)
def _times(values: Precise, factor: float) -> Precise:
    dtype = float_type()
    return in_float64(lambda values: pack(values.wide() * factor, dtype), values)
