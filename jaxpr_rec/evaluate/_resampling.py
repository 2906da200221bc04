"""A learner's error rate from its own training set."""

import warnings
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxpr_rec._core.checks import require_key, whole_number
from jaxpr_rec._core.data import Data
from jaxpr_rec._core.labels import labelled
from jaxpr_rec._core.pytree import is_concrete
from jaxpr_rec._core.report import ConvergenceWarning, Report, Status, warn_unless_converged
from jaxpr_rec._core.settings import OPEN_FRACTION, Settings, make_settings
from jaxpr_rec._core.wide import first_fault, spoiled, wide
from jaxpr_rec._solve.quantiles import student_tails
from jaxpr_rec.classify._model import decided
from jaxpr_rec.evaluate import _splits as splits
from jaxpr_rec.evaluate._intervals import ErrorRate, around, corrected_spread, exact_limits, rate_and_size
from jaxpr_rec.evaluate._learners import (
    Learner,
    are_counts,
    as_learner,
    decisions,
    is_fault,
    status_of_model,
)
from jaxpr_rec.evaluate._tests import Comparison


class _Results(NamedTuple):
    decisions: Array  # (k, m)
    statuses: Array  # (k,)


def cross_validate(
    fit: Any,
    x: Any,
    y: Any,
    *,
    key: Array,
    folds: int = 10,
    repeats: int = 1,
    stratify: bool = True,
    weights: Any = None,
    n_classes: int | None = None,
    confidence: Any = 0.95,
) -> ErrorRate:
    """The k-fold estimate: each row is tested by a fit to the other folds.

    The interval is Student's over the folds, with the variance (1/(repeats · k) + 1/(k - 1)) s² that allows for
    their shared training rows. It is never narrower than the exact binomial one for all the rows.

    Args:
        fit: A learner `fit(x, y, *, weights, n_classes)`, such as `classify.fit_lda` or a `functools.partial` of it.
        x, y, weights, n_classes: As for the learner. A row goes into a fold with all its weight.
        key: Draws the folds.
        folds: k.
        repeats: How many times to draw them.
        stratify: Give each fold its share of each class.
        confidence: The probability that the interval covers the true rate.

    >>> import jax
    >>> x, y = range(8), list("aaaabbbb")
    >>> found = pr.evaluate.cross_validate(pr.classify.fit_mse, x, y, folds=4, key=jax.random.key(0))
    >>> print(found.rates.shape)
    (4,)

    Nadeau and Bengio (2003), Inference for the generalization error.
    """
    learner, (data, settings) = as_learner(fit), _arguments(x, y, weights, n_classes, confidence)
    table = _folds(data, key, folds, repeats, stratify)
    found = _over_folds(data, settings, table, _run(learner, data, splits.FOLDS, table), folds=folds)
    warn_unless_converged(found.report)
    return found


def compare(
    first: Any,
    second: Any,
    x: Any,
    y: Any,
    *,
    key: Array,
    folds: int = 10,
    repeats: int = 1,
    stratify: bool = True,
    weights: Any = None,
    n_classes: int | None = None,
    confidence: Any = 0.95,
) -> Comparison:
    """Whether two learners differ in error rate: the corrected paired t-test, on the same folds for both.

    The arguments are those of `cross_validate`. For two fitted models and a test set, see `mcnemar`.

    Bouckaert and Frank (2004), Evaluating the replicability of significance tests for comparing learning algorithms.
    """
    learners = as_learner(first, "first"), as_learner(second, "second")
    data, settings = _arguments(x, y, weights, n_classes, confidence)
    table = _folds(data, key, folds, repeats, stratify)
    found = _paired(data, settings, table, *(_run(each, data, splits.FOLDS, table) for each in learners), folds=folds)
    warn_unless_converged(found.report)
    return found


def hold_out(
    fit: Any,
    x: Any,
    y: Any,
    *,
    key: Array,
    fraction: Any = 0.3,
    stratify: bool = True,
    weights: Any = None,
    n_classes: int | None = None,
    confidence: Any = 0.95,
) -> ErrorRate:
    """Test on this fraction of the rows after a fit to the rest, with the exact interval. See `cross_validate`."""
    learner, (data, settings) = as_learner(fit), _arguments(x, y, weights, n_classes, confidence)
    require_key(key)
    is_held = splits.held_out(data, make_settings(fraction=(fraction, OPEN_FRACTION)), key, stratify=stratify)
    found = _over_rows(data, settings, _run(learner, data, splits.MASKS, is_held), is_held)
    warn_unless_converged(found.report)
    return found


def resubstitution(
    fit: Any, x: Any, y: Any, *, weights: Any = None, n_classes: int | None = None, confidence: Any = 0.95
) -> ErrorRate:
    """The error on the training rows themselves. See `cross_validate`.

    It flatters the learner by an amount that the rows cannot tell, so the interval's upper limit is 1.
    """
    learner, (data, settings) = as_learner(fit), _arguments(x, y, weights, n_classes, confidence)
    is_held = np.zeros((1, len(data.x)), bool)
    found = _over_rows(data, settings, _run(learner, data, splits.MASKS, is_held), ~is_held, is_optimistic=True)
    warn_unless_converged(found.report)
    return found


def leave_one_out(
    fit: Any, x: Any, y: Any, *, weights: Any = None, n_classes: int | None = None, confidence: Any = 0.95
) -> ErrorRate:
    """Test each row with a fit to all the others. See `cross_validate`.

    The library's Parzen, neighbour, Gaussian and MSE classifiers need only one fit, whose bandwidths and shrinkage
    are then kept. Any other learner, a lambda included, is fitted n times. The interval is the exact binomial one
    for half of the rows, which is what the correction of `cross_validate` comes to when each fold is one row.

    Lachenbruch and Mickey (1968), Estimation of error rates in discriminant analysis.
    """
    learner, (data, settings) = as_learner(fit), _arguments(x, y, weights, n_classes, confidence)
    model = _quietly(learner, data) if learner.is_ours else None
    scores = None if model is None else model._left_out_scores(data)
    if scores is None:
        results = _run(learner, data, splits.FOLDS, np.arange(len(data.x), dtype=np.int32)[:, None])
        results = results._replace(decisions=results.decisions.T)
    else:
        results = _Results(decided(scores)[None], status_of_model(model)[None])
    found = _over_rows(data, settings, results, np.ones((1, len(data.x)), bool), worth=0.5)
    warn_unless_converged(found.report)
    return found


def bootstrap(
    fit: Any,
    x: Any,
    y: Any,
    *,
    key: Array,
    samples: int = 100,
    weights: Any = None,
    n_classes: int | None = None,
    confidence: Any = 0.95,
) -> ErrorRate:
    """The .632+ bootstrap estimate, from this many samples drawn class by class. See `cross_validate`.

    It mixes the error on the rows that a sample left out with the resubstitution error, and trusts the latter less
    the more the learner overfits. The interval spans the exact binomial ones, for half of the rows, at the estimate
    and at the error on the rows left out.

    Efron and Tibshirani (1997), Improvements on cross-validation: the .632+ bootstrap method.
    """
    learner, (data, settings) = as_learner(fit), _arguments(x, y, weights, n_classes, confidence)
    require_key(key)
    counts = splits.resampled(data, key, samples=whole_number("samples", samples))
    found = _632_plus(data, settings, counts, _run(learner, data, splits.COUNTS, counts))
    warn_unless_converged(found.report)
    return found


def _arguments(x: Any, y: Any, weights: Any, n_classes: int | None, confidence: Any) -> tuple[Data, Settings]:
    return labelled(x, y, weights, n_classes)[0], make_settings(confidence=(confidence, OPEN_FRACTION))


def _folds(data: Data, key: Array, folds: int, repeats: int, stratify: bool) -> Array:
    require_key(key)
    if whole_number("folds", folds, 2) > len(data.x):
        raise ValueError(f"folds must be at most the {len(data.x)} rows, but is {folds}.")
    return splits.folds(data, key, count=folds, repeats=whole_number("repeats", repeats), stratify=stratify)


def _quietly(learner: Learner, data: Data) -> Any:
    """A fit to all the rows, which leaves any warning to the caller."""
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        return learner(data, data.weights)


def _run(learner: Learner, data: Data, trials: Any, table: Any) -> _Results:
    results = _Results(*decisions(learner, data, trials, table))
    if is_concrete(results) and (faults := is_fault(statuses := np.asarray(results.statuses))).any():
        _quietly(learner, data)  # raises a message that names the cause, if it is not in the resampling
        raise ValueError(f"The fit to resample {faults.argmax()} failed: {Status(statuses[faults][0]).message}.")
    return results


def _finished(found: Any, *results: _Results, is_unscored: Array, size: Array) -> Any:
    """With the first status of any fit, and NaN after a fault."""
    statuses = jnp.concatenate([each.statuses for each in results])
    faults = jnp.where(is_fault(statuses), statuses, Status.OK)
    fault = first_fault(
        faults[(faults != Status.OK).argmax()], is_unscored * Status.BAD_QUERIES, ~(size > 0) * Status.TOO_FEW_SAMPLES
    )
    return spoiled(found(report=Report(statuses[(statuses != Status.OK).argmax()])), fault)


@wide
def _over_rows(
    data: Data,
    settings: Settings,
    results: _Results,
    is_tested: Array,
    *,
    worth: float = 1,
    is_optimistic: bool = False,
) -> ErrorRate:
    weights, decisions = data.row_weights() * is_tested[0], results.decisions[0]
    rate, size = rate_and_size(decisions != data.index, weights, are_counts(weights))
    interval = exact_limits(rate, worth * size, settings["confidence"])
    found = partial(ErrorRate, rate, interval.at[1].set(1) if is_optimistic else interval)
    return _finished(found, results, is_unscored=((decisions < 0) & (weights > 0)).any(), size=weights.sum())


def _tested(data: Data, table: Array) -> tuple[Array, Array]:
    """The weight and the class of each fold's test rows."""
    return jnp.where(table < len(data.x), data.row_weights()[table], 0), data.classes()[table]


def _pooled(values: Array, weights: Array, folds: int) -> tuple[Array, Array, Array, Array, Array]:
    """The mean of all, the mean of each fold, the former's standard error and its freedom, and the number of rows."""
    totals, repeats = weights.sum(axis=1), len(weights) // folds
    means = (weights * values).sum(axis=1) / totals
    size = rate_and_size(values.ravel() != 0, weights.ravel(), are_counts(weights))[1] / repeats
    return (weights * values).sum() / totals.sum(), means, *corrected_spread(means, totals > 0, folds), size


@wide
def _over_folds(data: Data, settings: Settings, table: Array, results: _Results, *, folds: int) -> ErrorRate:
    weights, truth = _tested(data, table)
    rate, rates, spread, freedom, size = _pooled(results.decisions != truth, weights, folds)
    # Folds that happen to agree, as when none has an error, do not make the rate certain.
    exact, student = (
        exact_limits(rate, size, settings["confidence"]),
        around(rate, spread, freedom, settings["confidence"]),
    )
    interval = jnp.array([jnp.minimum(exact[0], student[0]), jnp.maximum(exact[1], student[1])]).clip(0, 1)
    is_unscored = ((results.decisions < 0) & (weights > 0)).any()
    return _finished(partial(ErrorRate, rate, interval, rates=rates), results, is_unscored=is_unscored, size=freedom)


@wide
def _paired(
    data: Data, settings: Settings, table: Array, first: _Results, second: _Results, *, folds: int
) -> Comparison:
    weights, truth = _tested(data, table)
    gaps = (first.decisions != truth) * 1.0 - (second.decisions != truth)
    gap, _, spread, freedom, size = _pooled(gaps, weights, folds)
    # No less than if the rows were independent tests, with one more on which the learners differ.
    spread = jnp.maximum(spread, jnp.sqrt(((weights * gaps**2).sum() / weights.sum() - gap**2 + 1 / size) / size))
    interval = around(gap, spread, freedom, settings["confidence"]).clip(-1, 1)
    is_unscored = (((first.decisions < 0) | (second.decisions < 0)) & (weights > 0)).any()
    found = partial(Comparison, gap, interval, student_tails(gap / spread, freedom))
    return _finished(found, first, second, is_unscored=is_unscored, size=freedom)


@wide
def _632_plus(data: Data, settings: Settings, counts: Array, results: _Results) -> ErrorRate:
    weights, wrong, is_out = data.row_weights(), results.decisions != data.index, counts == 0
    shares, times_out = weights / weights.sum(), is_out.sum(axis=0)
    of_row = (wrong & is_out).sum(axis=0) / times_out.clip(1)
    left_out, size = rate_and_size(of_row, weights * (times_out > 0), are_counts(weights))
    apparent = shares @ wrong[0]  # the first sample is the data itself
    guessed = jnp.zeros(data.n_classes).at[results.decisions[0]].add(shares)
    no_information = 1 - guessed @ data.class_weights() / weights.sum()
    capped = jnp.minimum(left_out, no_information)
    overfit = jnp.where(capped > apparent, (capped - apparent) / (no_information - apparent), 0)
    rate = 0.368 * apparent + 0.632 * left_out + (capped - apparent) * 0.368 * 0.632 * overfit / (1 - 0.368 * overfit)
    limits = exact_limits(jnp.array([rate, left_out]), size / 2, settings["confidence"])
    found = partial(ErrorRate, rate, jnp.array([limits.min(), limits.max()]))
    is_unscored = ((results.decisions < 0) & (weights > 0)).any()
    return _finished(found, results, is_unscored=is_unscored, size=weights @ times_out)
