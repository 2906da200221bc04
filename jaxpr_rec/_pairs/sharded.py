"""The log density when samples or queries are spread over devices: the estimate is a mixture of its shards'."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxpr_rec._core.precise import Precise, pack, with_slope_of
from jaxpr_rec._pairs import ring
from jaxpr_rec._pairs.problem import LARGEST_EXPONENT, as_weights, log_total_of
from jaxpr_rec._pairs.request import Queries, Request, Result, screen


class _Sum(NamedTuple):
    """exp(log) · gain. A sum over rows of zero weight has gain 0, and still has its derivatives in their weights."""

    log: Array
    gain: Array

    def plus(self, other: "_Sum") -> "_Sum":
        logs = [jnp.where(term.gain == 0, -jnp.inf, term.log) for term in (self, other)]
        top = jnp.maximum(*logs)
        top = lax.stop_gradient(jnp.where(top > -jnp.inf, top, jnp.maximum(self.log, other.log)))
        base = jnp.where(top > -jnp.inf, top, 0)
        first, second = (t.gain * jnp.exp(jnp.minimum(t.log - base, LARGEST_EXPONENT)) for t in (self, other))
        return _Sum(top, first + second)

    def as_log(self) -> Array:
        return jnp.where(self.gain == 0, -jnp.inf, self.log + jnp.log(jnp.where(self.gain == 0, 1, self.gain)))


def values(on_one_device: Callable[[Request, Queries], Result], request: Request, queries: Queries) -> Result:
    """For use inside `in_float64`. A query's way is the lowest-numbered that any shard took."""
    mixture, m = request.mixture, len(queries.points)
    computed, otherwise = screen(request, queries)
    by_row = mixture.samples, mixture.factors, mixture.weights, mixture.log_weights
    bare = dataclasses.replace(mixture, samples=None, factors=None, weights=None, log_weights=None)  # type: ignore[arg-type]

    def meet(queries: Queries, shard: Any, index: Array, request: Request) -> Any:
        return _shard_sums(on_one_device, request, queries, shard, index)

    def merge(a: Any, b: Any) -> Any:
        way = jnp.where((a[2] == 0) | (b[2] == 0), a[2] + b[2], jnp.minimum(a[2], b[2]))
        return a[0].plus(b[0]), a[1].plus(b[1]), way, a[3] | b[3]

    found = ring.around(
        meet, merge, queries._replace(wanted=computed), by_row, dataclasses.replace(request, mixture=bare)
    )
    terms, weight, way, redone = jax.tree.map(lambda a: a[:m], found)
    value = jnp.where(terms.gain == 0, -jnp.inf, terms.as_log() - weight.as_log()[:, None])
    # Bad input spoils the gradient as well as the value.
    spoiled = queries.points.wide().sum(axis=1) + sum(
        a.wide().sum() for a in (*by_row, mixture.bandwidth, mixture.matrix) if a is not None
    )
    slopes = jnp.where(computed, 0, otherwise) * spoiled
    value = jnp.where(computed[:, None], value, otherwise[:, None]) + with_slope_of(jnp.zeros(m), slopes)[:, None]
    return Result(pack(value, request.dtype), pack(value, request.dtype), way, redone)


def _shard_sums(on_one_device: Any, request: Request, queries: Queries, shard: Any, index: Array) -> Any:
    """Σ weight · window and Σ weight over one shard, and how they were found."""
    samples, factors, weights, log_weights = shard
    is_linear, present = log_weights is None, index >= 0
    given = jnp.ones(len(index)) if weights is None and is_linear else (weights if is_linear else log_weights).wide()
    given = jnp.where(present, given, 0 if is_linear else -jnp.inf)
    nothing = 0 if is_linear else -jnp.inf

    # A shard in which no row is live would be bad input. It is computed with all its weights raised by one unit
    # instead, and only its derivative in those weights is kept.
    is_empty = ~(given > nothing).any()
    usable = present & jnp.isfinite(samples.wide()).all(axis=1)
    is_void = is_empty & ~usable.any()
    raised = jnp.where(usable, given + 1, 1.0 * is_void) if is_linear else jnp.zeros_like(given)
    given = jnp.where(is_empty, raised, given)
    live = given > nothing
    samples = jax.tree.map(lambda a: jnp.where(is_empty & ~usable.reshape(-1, *(1,) * (a.ndim - 1)), 0, a), samples)
    mixture = dataclasses.replace(request.mixture, samples=samples, factors=factors)
    mixture, points = jax.tree.map(lambda a: jnp.where(is_empty, lax.stop_gradient(a), a), (mixture, queries.points))
    weighting = (Precise(given), None) if is_linear else (None, Precise(given))
    mixture = dataclasses.replace(mixture, weights=weighting[0], log_weights=weighting[1])

    # Leaving out a shard's only live row would be bad input too, and leaves nothing.
    skip, is_all_left_out = None, jnp.zeros(len(points), bool)
    if queries.skip is not None:
        skip = queries.skip - index[0]
        is_here = (skip >= 0) & (skip < len(index)) & (queries.skip >= 0)
        is_all_left_out = is_here & (live.sum() == 1) & live[skip]
        skip = jnp.where(is_here & ~is_all_left_out, skip, -1)
    request = dataclasses.replace(request, mixture=mixture, is_derived=True)
    result = on_one_device(request, Queries(points, skip, queries.wanted))

    unit = lax.stop_gradient(jnp.log(given.max()) if is_linear else given.max())
    log_weight = jnp.broadcast_to(log_total_of(as_weights(*weighting), skip) + unit, len(points))

    def as_sum(log: Array, counts: Array) -> _Sum:
        counts &= ~is_void & (log > -jnp.inf) & (is_linear | ~is_empty)
        fixed = lax.stop_gradient(jnp.where(counts, log, -jnp.inf))
        gain = jnp.exp(jnp.where(counts, log - fixed, 0)) - is_empty
        return _Sum(fixed, jnp.where(counts, gain, 0))

    terms = as_sum(result.value.wide() + log_weight[:, None], ~is_all_left_out[:, None])
    return terms, as_sum(log_weight, ~is_all_left_out), result.way, result.redone
