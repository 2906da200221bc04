"""The perceptron and the relaxation procedure: correct the weights wherever a sample is wrong."""

import dataclasses
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxpr_rec._core.checks import one_of, require_key, whole_number
from jaxpr_rec._core.columns import remembers_columns
from jaxpr_rec._core.data import Data
from jaxpr_rec._core.labels import labelled
from jaxpr_rec._core.opaque import platform
from jaxpr_rec._core.precise import Precise, float_type
from jaxpr_rec._core.pytree import pytree
from jaxpr_rec._core.report import FitReport, warn_unless_converged
from jaxpr_rec._core.settings import NOT_NEGATIVE, POSITIVE, Settings, make_settings
from jaxpr_rec._core.wide import wide
from jaxpr_rec._solve.lanes import with_lanes_last
from jaxpr_rec._solve.order import Visits
from jaxpr_rec._solve.scatter import scatter_inside
from jaxpr_rec.classify._epochs import Lesson, Plan, Rows, train
from jaxpr_rec.classify._linear import (
    History,
    Linear,
    as_rows,
    in_frame,
    in_units,
    initial_setting,
    machine,
    plain_frame,
    signs,
    with_ones,
)
from jaxpr_rec.classify._model import temperature_of


@pytree
class PerceptronReport(FitReport):
    """It has converged if no sample is wrong. `steps` counts epochs."""

    errors: Any = None  # the number, or the weight, of the training rows that the model gets wrong
    updates: Any = None


@remembers_columns
def fit_perceptron(
    x: Any,
    y: Any,
    *,
    weights: Any = None,
    n_classes: int | None = None,
    update: str = "single",
    increment: str = "fixed",
    rate: Any = 1.0,
    decay: Any = None,
    margin: Any = 0.0,
    epochs: int | None = None,
    average: bool = False,
    pocket: bool | str | None = None,
    initial: Any = None,
    key: Array | None = None,
    standardize: bool = True,
    history: bool = False,
) -> Linear:
    """Minimise J_p by a ← a + η y for the samples with a·y ≤ margin, until there are none.

    With more than two classes, η y is added to the true class's weights and taken from its best rival's.

    Args:
        x, y, weights, n_classes: As in `fit_fisher`. A row's weight multiplies its update.
        update: "single" updates after each sample, and "batch" once an epoch with the sum.
        increment: "fixed" is η = rate. "variable" is rate/(1 + decay · k) after k updates, with a decay of 1 by
            default. "absolute" is the least multiple of the rate that puts the sample right.
        margin: How far on its side each sample must be.
        epochs: The most passes over the rows. By default 1000, and fewer beyond 20,000 rows, down to 20.
        average: Return the mean of the weights after each visit to a row.
        pocket: Return the weights with the fewest errors among those at the end of an epoch, or with "updates"
            among all, which costs a pass for each update. It is on by default, unless `average` is.
        initial: The first weights, like `Linear.augmented`. Zero by default.
        key: Shuffle the rows in each epoch.
        standardize: Train on z-scores, in an order that mixes sorted rows, with the weights scaled to a mean of 1
            (a sum of 1 for "batch"). Without it the updates are the textbook's, on the raw rows in their order.
        history: Keep J_p, the errors and the weights after each epoch in `history`.

    >>> model = pr.classify.fit_perceptron([1, 2, 3, 4], [0, 0, 0, 1], standardize=False)
    >>> print(model.augmented, model.report.updates)
    [10. -3.] 34

    Rosenblatt (1958), The perceptron. Gallant (1990), Perceptron-based learning algorithms.
    """
    one_of("increment", increment, ("fixed", "variable", "absolute"))
    if decay is not None and increment != "variable":
        raise ValueError(f"decay is for increment='variable', not {increment!r}.")
    if increment == "absolute" and update == "batch":
        raise ValueError("increment='absolute' puts one sample right, so it needs update='single'.")
    require_key(key, is_optional=True)
    data, labels = labelled(x, y, weights, n_classes)
    settings = make_settings(
        rate=(rate, POSITIVE),
        decay=(decay, NOT_NEGATIVE),
        margin=(margin, NOT_NEGATIVE),
        initial=initial_setting(initial, data),
    )
    plan = _plan(data, update, increment, epochs, average, pocket, standardize, history, key)
    model = _fit(data, settings, key, plan=plan, dtype=float_type())
    warn_unless_converged(model.report)
    return model._with_labels(labels)


@remembers_columns
def fit_relaxation(
    x: Any,
    y: Any,
    *,
    weights: Any = None,
    n_classes: int | None = None,
    update: str = "single",
    rate: Any = None,
    margin: Any = 1.0,
    epochs: int | None = None,
    pocket: bool | str = True,
    initial: Any = None,
    key: Array | None = None,
    standardize: bool = True,
    history: bool = False,
) -> Linear:
    """Minimise J_r by a ← a + η (margin - a·y) y/|y|² for the samples with a·y ≤ margin, until every a·y > 0.

    The arguments are those of `fit_perceptron`. The rate η is 1.5 by default, and single updates converge for any
    below 2. For "batch" the default is 1.5 over the total weight, which keeps the sum from overshooting.

    >>> print(pr.classify.fit_relaxation([1, 2, 3, 4], [0, 0, 0, 1]).report.errors)
    0.0

    Motzkin and Schoenberg (1954), The relaxation method for linear inequalities.
    """
    require_key(key, is_optional=True)
    data, labels = labelled(x, y, weights, n_classes)
    settings = make_settings(rate=(rate, POSITIVE), margin=(margin, POSITIVE), initial=initial_setting(initial, data))
    plan = _plan(data, update, "relaxation", epochs, False, pocket, standardize, history, key)
    model = _fit(data, settings, key, plan=plan, dtype=float_type())
    warn_unless_converged(model.report)
    return model._with_labels(labels)


def _plan(
    data: Data,
    update: str,
    increment: str,
    epochs: int | None,
    average: bool,
    pocket: bool | str | None,
    standardize: bool,
    history: bool,
    key: Array | None,
) -> Plan:
    one_of("update", update, ("single", "batch"))
    if pocket not in (None, False, True, "updates") or (pocket == "updates" and average):
        raise ValueError(f"pocket must be True, False or, without average, 'updates', but is {pocket!r}.")
    if key is not None and update == "batch":
        raise ValueError("key shuffles the rows, whose order does not matter to update='batch'. Leave it out.")
    epochs = min(max(20, 20_000_000 // len(data.x)), 1000) if epochs is None else whole_number("epochs", epochs)
    pocket = not average if pocket is None else pocket
    return Plan(update, increment, epochs, average, pocket, standardize, history, key is not None)


def _lanes(data: Data, *_: Any, **static: Any) -> int:
    """On a CPU, few enough that their samples stay in its cache from one epoch to the next."""
    fitting = 2**26 // int(np.prod(data.x.shape))
    return min(32, fitting) if platform() == "cpu" else fitting


@partial(wide, lanes=_lanes)
def _fit(data: Data, settings: Settings, key: Array | None, *, plan: Plan, dtype: np.dtype) -> Linear:
    (n, d), c, is_present = data.x.shape, data.n_classes, data.class_weights() > 0
    is_batch, total = plan.update == "batch", data.row_weights().sum()
    if plan.standardize:
        frame = scatter_inside(dataclasses.replace(data, index=None, n_classes=1), "diagonal").frame
        unit, stored = total if is_batch else total / (data.row_weights() > 0).sum(), dtype
    else:  # raw rows may need all their digits
        stored = np.dtype(np.float32 if data.x.bits is None and data.x.value.dtype == np.float32 else np.float64)
        frame, unit, dtype = plain_frame(d), jnp.ones(()), np.dtype(np.float64)
    visits = Visits.of(data, key, is_mixed=plan.standardize and not is_batch)
    z, data = visits.arranged(frame.of_data(data).astype(stored)), data.rows(visits.arranged)

    side = (signs(data.index) if c == 2 else jnp.ones(n)).astype(stored)
    Y = side[:, None] * with_ones(z)
    squares = (Y.astype(dtype) ** 2).sum(axis=1) * (1 if c == 2 else 2)
    rows = Rows(
        Y,
        None if c == 2 else data.index,
        None if data.weights is None and not is_batch else (data.row_weights() / unit).astype(dtype),
        squares if plan.increment in ("absolute", "relaxation") else None,
    )
    numbers = (
        in_frame(frame, settings.get("initial", jnp.zeros(d + 1 if c == 2 else (c, d + 1)))),
        jnp.where(is_present, 0, -np.inf),
        settings.get("rate", 1.5 * (unit / total if is_batch else 1)),
        settings.get("decay", 1),
        settings["margin"],
        4 * (d + 4) * jnp.finfo(dtype).eps if plan.standardize else 0,
    )
    found = with_lanes_last(partial(train, plan), Lesson(rows, *(jnp.asarray(a, dtype) for a in numbers)))

    history = None
    if plan.history:
        values, errors, path = found.history
        history = History(values * unit, errors * unit, Precise(in_units(frame, path.astype(float))))
    report = PerceptronReport(found.status, found.steps, errors=found.errors * unit, updates=found.updates)
    scores = as_rows(found.scores * side).T if c == 2 else found.scores
    weights = machine(found.a.astype(float), is_present)
    return Linear(report, frame, weights, history=history, _temperature=temperature_of(scores, data))
