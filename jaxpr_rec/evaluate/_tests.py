"""Fitted models against a test set."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import betainc

from jaxpr_rec._core.checks import as_samples
from jaxpr_rec._core.columns import require_same_columns
from jaxpr_rec._core.data import make_data, present_rows
from jaxpr_rec._core.labels import Labels, as_labels
from jaxpr_rec._core.precise import Precise
from jaxpr_rec._core.pytree import is_concrete, pytree
from jaxpr_rec._core.report import Report, Screened, Status
from jaxpr_rec._core.settings import NOT_NEGATIVE, OPEN_FRACTION, Settings, make_settings
from jaxpr_rec._core.sizes import with_absent_rows
from jaxpr_rec._core.wide import first_fault, spoiled, wide
from jaxpr_rec.evaluate._intervals import ErrorRate, exact_limits, rate_and_size
from jaxpr_rec.evaluate._learners import are_counts, decisions_of, fault_of


@pytree
class Comparison:
    """The first error rate less the second, and how likely so large a difference is if they are equal."""

    rate: Array
    interval: Array  # (2,)
    p_value: Array  # two-sided
    report: Report


@pytree
class _Answers(Screened):
    truth: Any  # (n,): places in the model's classes, or -1 for a class that it does not know
    decisions: Any  # (n,)
    weights: Precise | None
    status: Any

    def row_weights(self) -> Array:
        return jnp.ones(len(self.truth)) if self.weights is None else self.weights.wide()


def error_rate(
    model: Any, x: Any, y: Any, *, weights: Any = None, priors: Any = None, confidence: Any = 0.95
) -> ErrorRate:
    """The share of independent test rows that a model gets wrong, with the exact binomial interval.

    Args:
        model: Anything with `classes` and `scores`. A label that is not among its classes counts as an error.
        x, y: Rows that the model was not fitted to.
        weights: Whole numbers count repeated rows. With any others the interval uses the effective number of rows.
        priors: The known probability of each of `model.classes`, for a test set that was drawn class by class.
            The rate is then Σ P_k e_k/n_k, and the interval combines the exact ones of the classes.
        confidence: The probability that the interval covers the true rate.

    >>> print(pr.evaluate.error_rate(pr.classify.linear([1.0]), [-2, -1, 1, 2], [0, 1, 1, 1]))
    ErrorRate(rate=0.25, interval=[0.0063, 0.8059], report=Report(ok))

    Highleyman (1962), The design and analysis of pattern recognition experiments.
    """
    labels = _labels_of(model)
    settings = make_settings(
        confidence=(confidence, OPEN_FRACTION), priors=(labels.arranged(priors, "priors"), NOT_NEGATIVE, (len(labels),))
    )
    answers = _answers(model, x, y, weights, needs_known="priors" if priors is not None else None)
    found = _error_rate(answers, settings)
    if is_concrete(found) and np.asarray(found.report.status) == Status.TOO_FEW_SAMPLES:
        raise ValueError("priors must be positive for some class, and y must hold rows of each such class.")
    return found


def confusion_matrix(model: Any, x: Any, y: Any, *, weights: Any = None) -> Array:
    """The number, or the weight, of the rows of class i that the model takes for class j, in the order of its classes.

    >>> print(pr.evaluate.confusion_matrix(pr.classify.linear([1.0]), [-2, -1, 1, 2], [0, 1, 1, 1]))
    [[1 0]
     [1 2]]
    """
    return _confusion(
        _answers(model, x, y, weights, "A confusion matrix"), c=len(model.classes), is_whole=weights is None
    )


def mcnemar(first: Any, second: Any, x: Any, y: Any, *, weights: Any = None, confidence: Any = 0.95) -> Comparison:
    """Whether two fitted models differ in error rate, from the test rows that just one of them gets wrong.

    The p-value is the exact binomial one. The arguments are those of `error_rate`.

    McNemar (1947), Note on the sampling error of the difference between correlated proportions or percentages.
    Bonett and Price (2012), Adjusted Wald confidence interval for a difference of binomial proportions based on
    paired data.
    """
    answers = (_answers(model, x, y, weights) for model in (first, second))
    return _mcnemar(*answers, make_settings(confidence=(confidence, OPEN_FRACTION)))


def _labels_of(model: Any) -> Labels:
    if not hasattr(model, "classes"):
        raise ValueError(f"model must be a fitted classifier, not {model!r}. To judge a learner, see cross_validate.")
    return Labels.of(np.asarray(model.classes))


def _answers(model: Any, x: Any, y: Any, weights: Any, needs_known: str | None = None) -> _Answers:
    require_same_columns(model, x, "x")
    data = make_data(as_samples(x), weights)
    y = as_labels(y, len(data.x))
    is_known = data.weights is not None and is_concrete(data.weights)
    is_live = np.asarray(data.weights.read()) > 0 if is_known else np.ones(len(y), bool)  # type: ignore[union-attr]
    truth = _labels_of(model).encode(y, is_live)
    if is_concrete(truth):
        is_strange = (truth < 0) & is_live
        if is_strange.any() and (needs_known or is_strange.sum() == is_live.sum()):
            raise ValueError(
                f"{needs_known or 'An error rate'} needs labels among the model's classes {model.classes}, but y has "
                f"{np.asarray(y)[is_strange.argmax()]!r} in row {is_strange.argmax()}."
            )
    places, weights = with_absent_rows((truth, decisions_of(model, present_rows(data))), data.weights)
    return _Answers(*places, weights, fault_of(model, data.status))  # type: ignore[call-arg]


def _status(answers: _Answers, *, needs_known: bool) -> Array:
    is_live = answers.row_weights() > 0
    is_unscored, is_strange = (((places < 0) & is_live).any() for places in (answers.decisions, answers.truth))
    return first_fault(is_unscored * Status.BAD_QUERIES, (is_strange & needs_known) * Status.BAD_LABELS)


@wide
def _error_rate(answers: _Answers, settings: Settings) -> ErrorRate:
    weights, priors = answers.row_weights(), settings["priors"]
    wrong, counts = answers.decisions != answers.truth, are_counts(weights)
    status = _status(answers, needs_known=priors is not None)
    if priors is None:
        rate, size = rate_and_size(wrong, weights, counts)
        return spoiled(ErrorRate(rate, exact_limits(rate, size, settings["confidence"]), Report(Status.OK)), status)
    by_class = jax.nn.one_hot(answers.truth, len(priors), axis=0) * weights
    is_untested = ((priors > 0) & (by_class.sum(axis=1) == 0)).any() | (priors.sum() == 0)
    (rates, sizes), priors = rate_and_size(wrong, by_class, counts), priors / priors.sum()
    # Each class's distance to its own limit stands for its standard error on that side.
    gaps = exact_limits(rates, jnp.where(priors > 0, sizes, 1), settings["confidence"]) - rates[:, None]
    interval = priors @ rates + jnp.array([-1, 1]) * jnp.sqrt(priors**2 @ gaps**2)
    found = ErrorRate(priors @ rates, interval.clip(0, 1), Report(Status.OK))
    return spoiled(found, first_fault(status, is_untested * Status.TOO_FEW_SAMPLES))


@wide
def _confusion(answers: _Answers, *, c: int, is_whole: bool) -> Array:
    table = jnp.zeros((c, c)).at[answers.truth, answers.decisions].add(answers.row_weights())
    status = first_fault(answers.status, _status(answers, needs_known=True))
    if is_whole:  # counts stay whole past float32's 2²⁴, and -1 stands for NaN
        return jnp.where(status == Status.OK, table, -1).astype(int)
    return spoiled(table, status)


@wide
def _mcnemar(first: _Answers, second: _Answers, settings: Settings) -> Comparison:
    weights = first.row_weights()
    weights = jnp.where(are_counts(weights), weights, weights * weights.sum() / (weights**2).sum())
    a, b = (answers.decisions != answers.truth for answers in (first, second))
    only_first, only_second, size = weights @ (a & ~b), weights @ (b & ~a), weights.sum()
    fewer, more = jnp.minimum(only_first, only_second), jnp.maximum(only_first, only_second)
    p_value = jnp.where(more > 0, jnp.minimum(1, 2 * betainc(more, fewer + 1, 0.5)), 1)
    p, q = (only_first + 1) / (size + 2), (only_second + 1) / (size + 2)
    width = jax.scipy.special.ndtri((1 + settings["confidence"]) / 2) * jnp.sqrt((p + q - (p - q) ** 2) / (size + 2))
    interval = (p - q + jnp.array([-1, 1]) * width).clip(-1, 1)
    found = Comparison((only_first - only_second) / size, interval, p_value, Report(Status.OK))
    return spoiled(found, first_fault(*(_status(answers, needs_known=False) for answers in (first, second))))
