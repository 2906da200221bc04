"""Cross-validation over many bandwidths."""

import dataclasses
import math
import warnings
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxpr_rec._core.checks import Check, as_column, as_queries, one_of, require
from jaxpr_rec._core.opaque import in_float64, is_eager
from jaxpr_rec._core.precise import Precise, as_precise, float_type, on_device, pack
from jaxpr_rec._core.progress import with_bar
from jaxpr_rec._core.pytree import describe, is_concrete, pytree
from jaxpr_rec._core.report import Report, Status
from jaxpr_rec._core.windows import self_overlap
from jaxpr_rec._pairs import tiles
from jaxpr_rec._pairs.evaluate import Routes, count_routes, row_numbers
from jaxpr_rec._pairs.log_density import log_density
from jaxpr_rec._pairs.mixture import Mixture, make_mixture, require_two_rows, rows_check, weight_checks, with_bandwidths
from jaxpr_rec._pairs.problem import Weights, as_weights, clean_samples, middle, relative
from jaxpr_rec._pairs.request import Queries, Request, Result, make_request, tolerance_check
from jaxpr_rec.density import _ties

_SUMS_AT_ONCE = 2**23  # more are done in groups of bandwidths, to bound the memory
_NEARBY = math.log(2.5)  # how far from the tie-free optimum a peak of the plain score counts as the same one


@pytree
class SweepReport(Report):
    """How a sweep went. `status` is `AT_EDGE` or `NO_VALID_BANDWIDTH` when `best` is not to be taken as it is."""

    ties: Array  # the share of the scored weight that has an equal row among the samples
    corrected: Array  # whether ties or rounding made `best` differ from the optimum of `scores`
    routes: Routes  # over all pairs of a scored row and a bandwidth

    @property
    def at_edge(self) -> Array:
        return self.status == Status.AT_EDGE

    @property
    def message(self) -> str:
        notes = [Report.message.fget(self)]  # type: ignore[attr-defined]
        if np.any(self.ties):
            notes.append(f"{np.max(self.ties):.2%} of the rows are ties")
        if np.any(self.corrected):
            notes.append("the optimum of scores is an artefact of ties or rounding, and best is corrected for it")
        return "; ".join(notes)

    __repr__ = Report.__repr__


@pytree
class Sweep:
    """The result of `sweep`."""

    _bandwidths: Precise
    scores: Array
    _best: Precise
    index: Array  # of `best` among `bandwidths`, or -1 if there is none
    report: SweepReport

    @property
    def bandwidths(self) -> Any:
        return self._bandwidths.read()

    @property
    def best(self) -> Any:
        """The bandwidth to use, or NaN if none is valid."""
        return self._best.read()

    def __repr__(self) -> str:
        return f"Sweep(best={describe(self.best)}, scores={describe(self.scores)}, report={self.report})"


class _Rows(NamedTuple):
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


class _Untied(NamedTuple):
    """The same sweep with equal samples merged into one, which each scored row leaves out."""

    log_weights: Precise
    rows: _Rows
    share: Array
    steps: Precise
    log_scale: Precise  # of a least-squares term, see `_untie`


def sweep(
    x: Any,
    bandwidths: Any,
    *,
    criterion: str = "likelihood",
    weights: Any = None,
    log_weights: Any = None,
    held_out: Any = None,
    held_out_weights: Any = None,
    window: Any = "gaussian",
    radial: bool = False,
    method: str = "auto",
    tolerance: Any = None,
) -> Sweep:
    """Score many bandwidths by cross-validation, and choose one.

        "likelihood":     the weighted mean of log p_-i(x_i); higher is better
        "least_squares":  ∫ p² - 2 · the weighted mean of p_-i(x_i); lower is better

    p_-i is the estimate without row i. With `held_out`, the means are of the whole estimate at those rows.

    `scores` is the plain criterion, and `best` is its optimum unless the data has ties. Rounded or duplicated data
    drags that optimum toward 0, so `best` then comes from a second sweep that leaves the ties out too. `report`
    says when that changed the answer, when the best is at the edge of the grid, and when no bandwidth is valid.

    Args:
        x: Samples, (n, d), or (n,) for one feature.
        bandwidths: The candidates, in any order: (b,) scalars, or (b, d) with one for each axis.
        held_out: Rows to score in place of leaving one out.
        held_out_weights: One for each of those rows.

    The other arguments are those of `fit_parzen` and `Parzen.logpdf`.

    >>> import numpy as np, jaxpr_rec as pr
    >>> x = np.random.default_rng(9).standard_t(3, 500)
    >>> print(f"{pr.density.sweep(x, np.geomspace(0.05, 3, 40)).best:.3f}")
    1.775

    Rudemo (1982), Empirical choice of histograms and kernel density estimators. Duin (1976), On the choice of
    smoothing parameters for Parzen estimators of probability density functions.
    """
    one_of("criterion", criterion, ("likelihood", "least_squares"))
    bandwidths = on_device(as_precise(bandwidths, "bandwidths"))
    mixture = make_mixture(x, window=window, radial=radial, weights=weights, log_weights=log_weights)
    mixture = with_bandwidths(mixture, bandwidths)
    mixture, rows = on_device((mixture, _scored_rows(mixture, held_out, held_out_weights)))
    request, in_logs = make_request(mixture, method, tolerance), criterion == "likelihood"

    plain, routes = _means(request, rows, in_logs)
    squares = None if in_logs else _log_squares(request)
    fixed, fixed_rows = jax.tree.map(_fixed, (request, rows))
    untied, tie_free = _untie(fixed.mixture, fixed_rows), jax.tree.map(_fixed, plain)
    if not is_concrete(untied.share) or untied.share > 0:
        merged = dataclasses.replace(fixed.mixture, weights=None, log_weights=untied.log_weights)
        tie_free, _ = _means(dataclasses.replace(fixed, mixture=merged), untied.rows, in_logs)

    scores, best, index, status, corrected = _choose(request, rows, plain, tie_free, squares, untied, bandwidths.shape)
    report = SweepReport(status, untied.share, corrected, routes)
    if is_concrete(status) and status != Status.OK:
        warnings.warn(f"sweep: {report.message}", stacklevel=2)
    return Sweep(bandwidths, scores, best, index, report)


def _fixed(leaf: Any) -> Any:
    return leaf if is_concrete(leaf) else lax.stop_gradient(leaf)


def _scored_rows(mixture: Mixture, held_out: Any, held_out_weights: Any) -> _Rows:
    if held_out is None:
        if held_out_weights is not None:
            raise ValueError("held_out_weights needs held_out. Weigh the samples with weights.")
        require_two_rows(mixture)
        return _Rows(mixture.samples, mixture.weights, mixture.log_weights, row_numbers(mixture.samples))
    points, _ = as_queries(held_out, mixture.samples.shape[1], "held_out")
    if not len(points):
        raise ValueError("held_out must have at least one row. Leave it out to score by leave-one-out.")
    rows = _Rows(points, as_column(held_out_weights, len(points), "held_out_weights"), None, None)
    require(rows.checks())
    return rows


def _means(request: Request, rows: _Rows, in_logs: bool) -> tuple[Precise, Routes]:
    """For each bandwidth, the rows' weighted mean log density, or else the log of their mean density."""
    bandwidths, count = request.mixture.bandwidth, request.mixture.bandwidth_count
    queries = Queries(rows.points, rows.skip, _live(rows))

    def of_group(group: Precise) -> tuple[Precise, Routes]:
        mixture = dataclasses.replace(request.mixture, bandwidth=group)
        return _mean(log_density(dataclasses.replace(request, mixture=mixture), queries), rows, in_logs)

    size = tiles.even_size(count, max(1, _SUMS_AT_ONCE // len(rows.points)))
    if size == count:
        means, routes = of_group(bandwidths)
    else:
        groups = np.minimum(np.arange(tiles.ceil_div(count, size) * size), count - 1).reshape(-1, size)
        if is_eager((request, rows)):
            found = jax.tree.map(
                lambda *parts: jnp.stack(parts), *(of_group(bandwidths[group]) for group in with_bar(groups, "sweep"))
            )
        else:
            found = lax.map(jax.checkpoint(of_group), bandwidths[groups])
        means, routes = jax.tree.map(lambda a: lax.collapse(a, 0, 2)[:count], found)
    return means, _total(routes)


@jax.jit
def _live(rows: _Rows) -> Array:
    return in_float64(lambda rows: rows.as_weights().gains != 0, rows)


@jax.jit
def _total(routes: Routes) -> Routes:
    return jax.tree.map(jnp.sum, routes)


@partial(jax.jit, static_argnums=2)
def _mean(result: Result, rows: _Rows, in_logs: bool) -> tuple[Precise, Routes]:
    dtype = float_type()

    def mean(inputs: tuple[Precise, _Rows]) -> Precise:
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


def _log_squares(request: Request) -> Precise:
    """log ∫ p², which is the samples' mean density under the window's overlap with itself."""
    mixture = request.mixture
    window, widening = self_overlap(mixture.window, mixture.samples.shape[1])
    overlapping = dataclasses.replace(mixture, window=window, bandwidth=_times(mixture.bandwidth, widening))
    rows = _Rows(mixture.samples, mixture.weights, mixture.log_weights, None)
    return _means(dataclasses.replace(request, mixture=overlapping), rows, in_logs=False)[0]


@partial(jax.jit, static_argnums=1)
def _times(values: Precise, factor: float) -> Precise:
    dtype = float_type()
    return in_float64(lambda values: pack(values.wide() * factor, dtype), values)


@jax.jit
def _untie(mixture: Mixture, rows: _Rows) -> _Untied:
    dtype, n = float_type(), len(mixture.samples)

    def untie(inputs: tuple[Mixture, _Rows]) -> Any:
        mixture, rows = inputs
        samples, weights = lax.optimization_barrier(clean_samples(mixture))
        scored, smallest = rows.as_weights(), mixture.bandwidth.wide().min(axis=0)
        few = np.arange(0, n, -(-n // 63))
        origin = middle(samples.piece(lambda a: a[few]), weights.live[few]).T
        columns = relative(samples.rows, origin), weights.live_logs
        ties = _ties.find(None, columns, smallest)
        merged = jnp.where(weights.live & (ties.first == jnp.arange(n)), ties.log_weight, -jnp.inf)
        if rows.skip is None:
            held = _ties.find((relative(rows.points.parts(), origin), scored.live), columns, smallest)
            ties, skip, is_tied, logs = (
                held,
                jnp.where(held.twins > 0, held.first, -1),
                held.twins > 0,
                scored.live_logs,
            )
        else:
            skip, is_tied, logs = rows.skip, ties.twins > 1, merged
        share = scored.linear.sum(where=is_tied) / scored.linear.sum()
        # A rounded row's twins are other draws, so its estimate keeps their weight in its denominator. That
        # changes a mean of logs by a constant, and a mean of densities by about this factor.
        left_out = jnp.exp(ties.log_weight - jax.nn.logsumexp(merged))
        log_scale = jnp.where((ties.steps > 0).all(), jnp.log1p(-(jax.nn.softmax(logs) * left_out).sum()), 0)
        return skip, share.astype(dtype), *(pack(a, dtype) for a in (merged, logs, ties.steps, log_scale))

    skip, share, merged, logs, steps, log_scale = in_float64(untie, (mixture, rows))
    return _Untied(merged, _Rows(rows.points, None, logs, skip), share, steps, log_scale)


@partial(jax.jit, static_argnums=6)
def _choose(
    request: Request,
    rows: _Rows,
    plain: Precise,
    tie_free: Precise,
    squares: Precise | None,
    untied: _Untied,
    shape: tuple[int, ...],
) -> tuple[Array, Precise, Array, Array, Array]:
    """The scores, the best bandwidth, its index, the status, and whether ties moved it."""
    dtype = float_type()

    def choose(inputs: Any) -> Any:
        request, rows, plain, tie_free, squares, untied = inputs
        mixture, steps = request.mixture, untied.steps.wide()
        given = mixture.bandwidth.wide()
        bandwidths = lax.stop_gradient(given) * jnp.ones(mixture.samples.shape[1])
        guide = tie_free.wide() - jnp.where(untied.share > 0, _ties.log_hole(mixture.window, steps, bandwidths), 0)
        scores = merit = plain.wide()
        if squares is not None:
            unit = lax.stop_gradient(squares.wide().min())  # keeps the ranking where densities leave float64's range
            merit, guide = (
                2 * jnp.exp(m - unit) - jnp.exp(squares.wide() - unit) for m in (merit, guide + untied.log_scale.wide())
            )
            scores = -merit * jnp.exp(unit)
        allowed = ~_ties.is_too_narrow(mixture.window, steps, bandwidths)
        index = _best_index(*lax.stop_gradient((merit, guide)), allowed, jnp.log(bandwidths), untied.share > 0)

        checks = [*rows.checks(), tolerance_check(Precise(request.tolerance), dtype)]
        status = mixture.status(*checks, least_rows=1 if rows.skip is None else 2)
        low, high = bandwidths.min(axis=0), bandwidths.max(axis=0)
        spoil = jnp.where(status == Status.OK, 1, jnp.nan)
        valid = (status == Status.OK) & (merit[index] > -jnp.inf)
        at_edge = ((low < high) & ((bandwidths[index] == low) | (bandwidths[index] == high))).any()
        found = jnp.where(
            valid, jnp.where(at_edge, Status.AT_EDGE.value, Status.OK.value), Status.NO_VALID_BANDWIDTH.value
        )
        return (
            (scores * spoil).astype(dtype).reshape(shape[:1]),
            pack(given[index].reshape(shape[1:]) * jnp.where(valid, 1, jnp.nan), dtype),
            jnp.where(valid, index, -1).astype(jnp.int32),
            jnp.where(status == Status.OK, found, status).astype(jnp.int32),
            valid & (merit[index] < merit.max()),
        )

    return in_float64(choose, (request, rows, plain, tie_free, squares, untied))


def _best_index(merit: Array, guide: Array, allowed: Array, logs: Array, has_ties: Array) -> Array:
    """The peak of `merit` nearest the optimum of `guide`, if it has one nearby, and else that optimum."""
    volumes = logs.sum(axis=1)
    allowed = (merit > -jnp.inf) & jnp.where(allowed.any(), allowed, volumes == volumes.max())
    usable = allowed & (guide > -jnp.inf)
    anchor = jnp.argmax(
        jnp.where(usable.any(), jnp.where(usable, guide, -jnp.inf), jnp.where(allowed, merit, -jnp.inf))
    )
    # A peak beats everything as near to it as the next smaller and the next larger bandwidth, and has a smaller one.
    apart = jnp.abs(logs - logs[:, None]).max(axis=-1)
    smaller = (logs <= logs[:, None]).all(axis=-1) & (apart > 0)
    below, above = (apart.min(axis=1, where=side, initial=jnp.inf) for side in (smaller, smaller.T))
    beside = jnp.where(smaller, apart <= 1.001 * below[:, None], apart <= 1.001 * above[:, None])
    is_peak = allowed & smaller.any(axis=1) & ~(beside & (merit > merit[:, None])).any(axis=1)
    distances = jnp.where(is_peak, apart[anchor], jnp.inf)
    return jnp.where(has_ties & (distances.min() <= _NEARBY), jnp.argmin(distances), anchor)
