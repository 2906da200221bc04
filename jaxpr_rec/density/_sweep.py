"""Cross-validation over many bandwidths."""

import dataclasses
import warnings
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxpr_rec._core.checks import one_of, require
from jaxpr_rec._core.columns import require_same_columns
from jaxpr_rec._core.opaque import in_float64, is_eager
from jaxpr_rec._core.precise import Precise, as_precise, float_type, on_device, pack
from jaxpr_rec._core.pytree import describe, is_concrete, pytree
from jaxpr_rec._core.report import Report, Status
from jaxpr_rec._pairs.evaluate import Routes
from jaxpr_rec._pairs.mixture import make_mixture, with_bandwidths
from jaxpr_rec._pairs.request import Request, make_request, tolerance_check
from jaxpr_rec.density import _ties
from jaxpr_rec.density._domain import make_domain
from jaxpr_rec.density._folding import without_slopes
from jaxpr_rec.density._scoring import Rows, log_squares, means, scored_rows
from jaxpr_rec.density._ties import Untied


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
    bounds: Any = None,
    period: Any = None,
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
    mixture, domain = make_domain(with_bandwidths(mixture, bandwidths), bounds, period)
    require_same_columns(x, held_out, "held_out")
    rows = scored_rows(mixture, held_out, held_out_weights)
    if domain is not None and held_out is not None:
        require(domain.row_checks("held_out", *rows[:3]))
    mixture, rows, domain = on_device((mixture, rows, domain))
    request, in_logs = make_request(mixture, method, tolerance), criterion == "likelihood"

    squares = None if in_logs else log_squares(request, domain)
    fixed, fixed_rows, fixed_domain = without_slopes((request, rows, domain))
    untied = _ties.untie(fixed.mixture, fixed_rows)

    def reweighted(log_weights: Precise, rows: Rows) -> tuple[Precise, Routes]:
        mixture = dataclasses.replace(fixed.mixture, weights=None, log_weights=log_weights)
        return means(dataclasses.replace(fixed, mixture=mixture, is_derived=True), rows, in_logs, fixed_domain)

    if is_concrete(untied.share) and np.asarray(untied.share) == 0:
        plain, routes = means(request, rows, in_logs, domain)
        tie_free = without_slopes(plain)
    else:
        tie_free, _ = reweighted(*untied.merged)
        # In the same form as that sweep, the plain one needs nothing compiled anew.
        is_now = is_eager((request, rows, domain))
        plain, routes = reweighted(*untied.plain) if is_now else means(request, rows, in_logs, domain)

    scores, best, index, status, corrected = _choose(request, rows, plain, tie_free, squares, untied, bandwidths.shape)
    report = SweepReport(status, untied.share, corrected, routes)
    if is_concrete(status) and np.asarray(status) != Status.OK:
        warnings.warn(f"sweep: {report.message}", stacklevel=2)
    return Sweep(bandwidths, scores, best, index, report)


@partial(jax.jit, static_argnums=6)
def _choose(
    request: Request,
    rows: Rows,
    plain: Precise,
    tie_free: Precise,
    squares: Precise | None,
    untied: Untied,
    shape: tuple[int, ...],
) -> tuple[Array, Precise, Array, Array, Array]:
    """The scores, the best bandwidth, its index, the status, and whether ties moved it."""
    dtype = float_type()

    def choose(inputs: Any) -> Any:
        request, rows, plain, tie_free, squares, untied = inputs
        mixture, steps = request.mixture, untied.steps.wide()
        given = mixture.bandwidth.wide()
        bandwidths = lax.stop_gradient(given) * jnp.ones(mixture.samples.shape[1])
        guide = tie_free.wide() - _ties.log_hole(mixture.window, steps * (untied.share > 0), bandwidths)
        scores = merit = plain.wide()
        if squares is not None:
            unit = lax.stop_gradient(squares.wide().min())  # keeps the ranking where densities leave float64's range
            merit, guide = (
                2 * jnp.exp(m - unit) - jnp.exp(squares.wide() - unit) for m in (merit, guide + untied.log_scale.wide())
            )
            scores = -merit * jnp.exp(unit)
        allowed = ~_ties.is_too_narrow(mixture.window, steps, bandwidths)
        index = _ties.best_index(*lax.stop_gradient((merit, guide)), allowed, jnp.log(bandwidths), untied.share > 0)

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
