"""Error rates with their confidence intervals."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxpr_rec._core.checks import Check, require, status_of
from jaxpr_rec._core.precise import as_precise
from jaxpr_rec._core.pytree import pytree
from jaxpr_rec._core.report import Report, Status
from jaxpr_rec._core.settings import FRACTION, NOT_NEGATIVE, OPEN_FRACTION, POSITIVE, Range, Settings, make_settings
from jaxpr_rec._core.wide import spoiled, wide
from jaxpr_rec._solve.quantiles import beta_quantile, bisect, student_width

_PRECISIONS = Range("from 1e-4 to 1", lambda value: (value >= 0.999e-4) & (value <= 1))


@pytree
class ErrorRate:
    """An estimate of the probability of error."""

    rate: Array
    interval: Array  # (2,): its lower and upper confidence limits
    report: Report  # the first fault of any of the fits that it took
    rates: Array | None = None  # of each fold, (repeats · folds,)


def binomial_interval(errors: Any, size: Any, confidence: Any = 0.95) -> Array:
    """The exact interval for an error rate, from the errors among `size` independent tests, along a last axis of 2.

    Each limit is the rate at which a count so extreme has the probability (1 - confidence)/2.

    >>> print(pr.evaluate.binomial_interval(0, 10).round(4))
    [0.     0.3085]

    Clopper and Pearson (1934), The use of confidence or fiducial limits illustrated in the case of the binomial.
    """
    errors, size = as_precise(errors, "errors"), as_precise(size, "size")
    settings = make_settings(
        errors=(errors, NOT_NEGATIVE, errors.shape),
        size=(size, POSITIVE, (), errors.shape),
        confidence=(confidence, OPEN_FRACTION),
    )
    require([_count_check(settings)])
    return _binomial_interval(settings)


def sample_size(precision: Any, rate: Any = 0.5, confidence: Any = 0.95) -> Array:
    """The test rows needed for both exact limits to be within `precision` of an observed error rate.

    The default rate is the one that needs the most.

    >>> print(pr.evaluate.sample_size(0.01, rate=0.05))
    2181

    Highleyman (1962), The design and analysis of pattern recognition experiments.
    """
    given = {"precision": (precision, _PRECISIONS), "rate": (rate, FRACTION), "confidence": (confidence, OPEN_FRACTION)}
    return _sample_size(make_settings(**given))


def exact_limits(rate: Array, size: Any, confidence: Array) -> Array:
    """Clopper and Pearson's, for any real size. For use inside `in_float64`, like the rest of this file."""
    errors, rights, tail = rate * size, (1 - rate) * size, (1 - confidence) / 2
    # The upper limit is 1 less the lower limit for the rows that are right.
    counts = jnp.stack(jnp.broadcast_arrays(errors, rights), axis=-1)
    lower = jnp.where(counts > 0, beta_quantile(jnp.where(counts > 0, counts, 1), counts[..., ::-1] + 1, tail), 0)
    return jnp.stack([lower[..., 0], 1 - lower[..., 1]], axis=-1) + 0 * rate[..., None]  # NaN stays NaN


def rate_and_size(wrong: Array, weights: Array, are_counts: Array) -> tuple[Array, Array]:
    """The weighted rate along the last axis, and how many independent tests would pin it down as well.

    For weights that are not counts that is Kish's size, or less if the errors fall on heavy rows.
    """
    total = weights.sum(axis=-1)
    shares = weights / jnp.where(total > 0, total, 1)[..., None]
    rate = (shares * wrong).sum(axis=-1).clip(0, 1)
    variance = ((shares * (wrong - rate[..., None])) ** 2).sum(axis=-1)
    spread = jnp.where(variance > 0, variance / (rate * (1 - rate)).clip(1e-300), 0)
    return rate, jnp.where(are_counts, total, 1 / jnp.maximum((shares**2).sum(axis=-1), spread))


def corrected_spread(values: Array, is_used: Array, folds: int) -> tuple[Array, Array]:
    """The standard error of the mean over folds, and its degrees of freedom.

    Folds share training rows, which Nadeau and Bengio allow for by adding the ratio of test to training rows to 1/k.
    """
    count = is_used.sum()
    variance = jnp.var(values, where=is_used, ddof=1)
    return jnp.sqrt((1 / count + 1 / (folds - 1)) * variance), count - 1.0


def around(centre: Array, spread: Array, freedom: Array, confidence: Array) -> Array:
    return centre + jnp.array([-1, 1]) * spread * student_width(confidence, freedom)


def _count_check(settings: Settings) -> Check:
    counts = (settings.values["errors"], settings.values["size"])
    return Check(
        Status.BAD_SETTING, "errors must be at most size, but entry {row} is not.", lambda a, b: a <= b, counts
    )


@wide
def _binomial_interval(settings: Settings) -> Array:
    limits = exact_limits(settings["errors"] / settings["size"], settings["size"], settings["confidence"])
    return spoiled(limits, status_of([_count_check(settings)]))


@wide
def _sample_size(settings: Settings) -> Array:
    def is_enough(size: Array) -> Array:
        limits = exact_limits(settings["rate"], jnp.ceil(size), settings["confidence"])
        return abs(limits - settings["rate"]).max() <= settings["precision"]

    size = jnp.ceil(bisect(is_enough, jnp.zeros(()), jnp.full((), 2.0**31), steps=31))
    return jnp.where((settings.status == Status.OK) & (size < 2**31), size, -1).astype(int)
