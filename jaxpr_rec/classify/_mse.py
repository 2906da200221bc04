"""Minimum squared error: Ya = b by the pseudo-inverse, by descent, or one sample at a time."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from jaxpr_rec._core.checks import Check, as_column, finite, one_of, require, require_key, status_of, whole_number
from jaxpr_rec._core.columns import remembers_columns
from jaxpr_rec._core.data import Data, is_absent
from jaxpr_rec._core.labels import labelled
from jaxpr_rec._core.precise import Precise
from jaxpr_rec._core.pytree import is_concrete, pytree
from jaxpr_rec._core.report import FitReport, Screened, Status, warn_unless_converged
from jaxpr_rec._core.settings import NOT_NEGATIVE, POSITIVE, Settings, make_settings
from jaxpr_rec._core.wide import wide
from jaxpr_rec._solve.descent import as_optimizer, minimize, require_optimizer
from jaxpr_rec._solve.driver import Run, iterate, verdict
from jaxpr_rec._solve.linalg import Whitening, whitening
from jaxpr_rec._solve.order import Visits
from jaxpr_rec._solve.scatter import Scatter, scatter, sum_over_blocks
from jaxpr_rec.classify._linear import (
    History,
    Linear,
    as_augmented,
    as_rows,
    in_frame,
    in_units,
    initial_setting,
    machine,
    require_two_classes,
    signs,
    with_ones,
)
from jaxpr_rec.classify._model import centred, temperature
from jaxpr_rec.classify._steps import mse_step

# The most steps or epochs, and the tolerance.
_DEFAULTS = {"pinv": (1, None), "gradient": (1000, 1e-6), "lms": (200, 1e-2)}


@remembers_columns
def fit_mse(
    x: Any,
    y: Any,
    *,
    weights: Any = None,
    n_classes: int | None = None,
    margins: Any = "ones",
    solver: str = "pinv",
    rate: Any = None,
    decay: Any = None,
    steps: int | None = None,
    tolerance: Any = None,
    optimizer: Any = None,
    initial: Any = None,
    key: Array | None = None,
    standardize: bool = True,
    history: bool = False,
) -> Linear:
    """Minimise J_s(a) = |Ya - b|². For more than two classes, regress the indicator of each class on (1, x).

    Args:
        x, y, weights, n_classes: As in `fit_fisher`.
        margins: b. "ones" approaches the least-squares fit to the Bayes discriminant. For two classes, "fisher" is
            N/N1 and N/N2, which gives Fisher's direction, or give one number for each row.
        solver: "pinv" is a = Y⁺b. "gradient" repeats `mse_step` on all rows, and "lms" on one row at a time.
        rate: η. By default "gradient" takes it from the curvature, and "lms" from the longest sample.
        decay: For "lms": sample k has the rate η/(1 + decay · k). By default it comes from the curvature.
        steps: The most steps of "gradient", 1000 by default, or epochs of "lms", 200 by default.
        tolerance: Stop when Ya is this near its optimum, relative to |b|: 1e-6 by default, and 1e-2 for "lms".
        optimizer: For "gradient": one from optax in place of the plain step, or a function from the rate to one.
        initial: The first weights, like `Linear.augmented`. Zero by default.
        key: For "lms": shuffle the rows in each epoch.
        standardize: Iterate on whitened samples, where a batch rate below 2 converges in any units, and let "lms"
            mix the order of the rows. Without it the steps are the textbook's, on the raw rows in their order.
        history: Keep J_s and the weights after each step or epoch in `history`.

    >>> print(pr.classify.fit_mse([[1, 2], [2, 0], [3, 1], [2, 3]], [1, 1, 2, 2]).augmented.round(4))
    [ 3.6667 -1.3333 -0.6667]

    Widrow and Hoff (1960), Adaptive switching circuits.
    """
    one_of("solver", solver, _DEFAULTS)
    refuse_unused(solver, "gradient lms", rate=rate, steps=steps, tolerance=tolerance, initial=initial)
    refuse_unused(solver, "gradient lms", history=history or None)
    refuse_unused(solver, "gradient", optimizer=optimizer)
    refuse_unused(solver, "lms", decay=decay, key=key)
    require_optimizer(optimizer)
    if rate is not None and isinstance(optimizer, optax.GradientTransformation):
        raise ValueError("This optimizer has its own rate. Leave rate out, or pass a function such as optax.adam.")
    require_key(key, is_optional=True)
    data, labels = labelled(x, y, weights, n_classes)
    if not isinstance(margins, str) or margins != "ones":
        require_two_classes(labels, "margins other than 'ones'")
    settings = make_settings(
        rate=(rate, POSITIVE),
        decay=(decay, NOT_NEGATIVE),
        tolerance=(_DEFAULTS[solver][1] if tolerance is None else tolerance, NOT_NEGATIVE),
        initial=initial_setting(initial, data),
    )
    limit = whole_number("steps", _DEFAULTS[solver][0] if steps is None else steps)
    moments = scatter(data)
    if isinstance(margins, str):
        one_of("margins, if it is not an array,", margins, ("ones", "fisher"))
        targets = _class_targets(moments, is_fisher=margins == "fisher")
    else:
        margins = as_column(margins, len(data.x), "margins")
        require([_margin_check(margins, data)])
        targets = _row_targets(moments, data, margins)
    if solver == "pinv":
        return _solved(moments, targets, is_plain=isinstance(margins, str) and margins == "ones")._with_labels(labels)
    plan = {"limit": limit, "standardize": standardize, "history": history}
    if solver == "gradient":
        model = _by_descent(moments, targets, settings, optimizer=optimizer, **plan)
    else:
        model = _by_lms(moments, targets, settings, data, None if isinstance(margins, str) else margins, key, **plan)
    warn_unless_converged(model.report)
    return model._with_labels(labels)


@pytree
class LeastSquares(Linear):
    """The exact fit with margins of one, from which a row's own pull can be taken out again."""

    def _left_out_scores(self, data: Data) -> Array | None:
        scores = _without_own_pull(self._scores(data.x), data, scatter(data))
        return None if is_concrete(scores) and np.isnan(scores).any() else scores


@pytree
class _Targets(Screened):
    """All that J_s needs of the k targets t of each row: the signed margin, or the indicators of the classes."""

    of_class: Precise  # (c, k): their means
    with_samples: Precise  # (k, 1 + d): the mean of t (1, z)
    square: Precise  # the mean of |t|²
    status: Any = Status.OK


class _Problem(NamedTuple):
    """J_s in the coordinates that an iteration uses: sample (1, z) is (1, z) B there, and weights A are A Bᵀ here."""

    basis: Array  # B
    gram: Array  # the mean of y yᵀ
    cross: Array  # the mean of t y
    start: Array
    rescale: Callable[[Array], Array]  # from the mean of (A y - t) y to how far Ya is from its optimum, over |b|


def refuse_unused(solver: str, solvers: str, **options: Any) -> None:
    for name, value in options.items():
        if value is not None and solver not in solvers.split():
            raise ValueError(f"{name} is for solver={' or '.join(map(repr, solvers.split()))}, not {solver!r}.")


def _margin_check(margins: Precise, data: Data) -> Check:
    complaint = "margins must be finite, but row {row} is not. Fix it, or give the row zero weight."
    return Check(Status.BAD_SETTING, complaint, lambda b, w: finite(b) | is_absent(w, None), (margins, data.weights))


@wide
def _class_targets(moments: Scatter, *, is_fisher: bool) -> _Targets:
    shares = moments.shares()
    table = jnp.eye(len(shares)) if len(shares) > 2 else jnp.array([[1.0], [-1.0]])
    table = table / shares[:, None] if is_fisher else table
    parts = table, (table.T * shares) @ with_ones(moments.means.wide()), shares @ (table**2).sum(axis=1)
    return _Targets(*map(Precise, parts))


@wide
def _row_targets(moments: Scatter, data: Data, margins: Precise) -> _Targets:
    weights, total = data.row_weights(), moments.weights.wide().sum()
    t = _signed(margins, data)[:, 0]
    scaled = dataclasses.replace(data, index=weights * t)  # so that it is cut into blocks with the rows
    cross = sum_over_blocks(lambda block: block.index @ with_ones(moments.frame.of_data(block)), scaled)
    means = jax.ops.segment_sum(weights * t, data.index, 2) / moments.weights.wide()
    parts = Precise(means[:, None]), Precise(cross[None] / total), Precise(weights @ t**2 / total)
    return _Targets(*parts, status_of([_margin_check(margins, data)]))


def _signed(margins: Precise, data: Data) -> Array:
    return jnp.where(data.row_weights() > 0, signs(data.index) * margins.wide(), 0)[:, None]


def whitened_basis(moments: Scatter) -> Whitening:
    """B, for which the samples (1, z) B have the identity as their mean outer product."""
    white = whitening(moments.total())
    top = jnp.concatenate([jnp.ones(1), -moments.centre() @ white.matrix])
    return Whitening(jnp.vstack([top, jnp.pad(white.matrix, ((0, 0), (1, 0)))]), jnp.r_[True, white.is_live])


def linear_fit(moments: Scatter, a: Array, report: FitReport, history: History | None = None) -> Linear:
    """The model with these weights on (1, z): a row for each class, or one row for two classes."""
    is_present, rows = moments.shares() > 0, _as_classes(a)
    slopes = centred(rows[:, 1:].T, is_present)
    means = with_ones(moments.means.wide()) @ rows.T
    found = temperature(moments.shares(), means, (slopes * (moments.pooled() @ slopes)).sum())
    return Linear(report, moments.frame, machine(rows, is_present), history=history, _temperature=found)


def _as_classes(a: Array) -> Array:
    return as_rows(a[0]) if len(a) == 1 else a


@wide
def _solved(moments: Scatter, targets: _Targets, *, is_plain: bool) -> Linear:
    white = whitened_basis(moments)
    model = linear_fit(moments, white.solve(targets.with_samples.wide().T).T, FitReport(Status.OK, None, white.dropped))
    return LeastSquares(**vars(model)) if is_plain else model


@wide
def _without_own_pull(scores: Array, data: Data, moments: Scatter) -> Array:
    """Each residual grows by 1/(1 - leverage). A row that alone spans a direction has no such form, and gets NaN."""
    shares, c = data.row_weights() / data.row_weights().sum(), data.n_classes
    rest = 1 - shares * ((with_ones(moments.frame.of_data(data)) @ whitened_basis(moments).matrix) ** 2).sum(axis=1)
    t = jax.nn.one_hot(data.index, c) if c > 2 else jnp.outer(-signs(data.index), jnp.arange(2))
    return jnp.where(shares[:, None] > 0, t + (scores - t) / jnp.where(rest > 1e-3, rest, np.nan)[:, None], 0)


def _problem(moments: Scatter, targets: _Targets, settings: Settings, standardize: bool) -> _Problem:
    white, centre, size = whitened_basis(moments), jnp.r_[1, moments.centre()], len(moments.centre()) + 1
    gram = jnp.pad(moments.total(), (1, 0)) + jnp.outer(centre, centre)
    cross, length = targets.with_samples.wide(), jnp.sqrt(targets.square.wide()).clip(1e-150)
    start = jnp.zeros_like(cross) if settings["initial"] is None else settings["initial"].reshape(cross.shape)
    if standardize:
        start, basis = in_frame(moments.frame, start) @ gram @ white.matrix, white.matrix
        return _Problem(basis, jnp.diag(white.is_live * 1.0), cross @ basis, start, lambda slope: slope / length)
    basis = in_frame(moments.frame, jnp.eye(size)).T
    to_white = in_units(moments.frame, white.matrix.T).T / length
    return _Problem(basis, basis.T @ gram @ basis, cross @ basis, start, lambda slope: slope @ to_white)


def _mean_square(problem: _Problem, targets: _Targets, a: Array) -> Array:
    return (a * (a @ problem.gram - 2 * problem.cross)).sum() + targets.square.wide()


def _result(moments: Scatter, problem: _Problem, a: Array, run: Run) -> Linear:
    history = None
    if run.history is not None:
        values, path = run.history
        path = as_augmented(jax.vmap(_as_classes)(in_units(moments.frame, path @ problem.basis.T)))
        history = History(values * moments.weights.wide().sum(), _augmented=Precise(path))
    report = FitReport(run.status, run.steps, whitened_basis(moments).dropped)
    return linear_fit(moments, a @ problem.basis.T, report, history)


@wide
def _by_descent(
    moments: Scatter,
    targets: _Targets,
    settings: Settings,
    *,
    optimizer: Any,
    limit: int,
    standardize: bool,
    history: bool,
) -> Linear:
    problem = _problem(moments, targets, settings, standardize)
    # Raw rows give the textbook's sum. Whitening divides it by the weight, so that a rate has no units.
    count = 1.0 if standardize else moments.weights.wide().sum()
    curvature = 1.0 if standardize else count * jnp.linalg.eigvalsh(problem.gram)[-1]
    if optimizer is None:
        optimizer = optax.sgd(settings.get("rate", 1 / curvature) / 2)
    run = minimize(
        lambda a: count * _mean_square(problem, targets, a),
        problem.start,
        as_optimizer(optimizer, settings.get("rate", 0.1)),
        limit,
        settings["tolerance"],
        rescale=lambda gradient: problem.rescale(gradient) / (2 * count),
        record=(lambda point: (point.value / count, point.parameters)) if history else None,
    )
    return _result(moments, problem, run.state.parameters, run)


@wide
def _by_lms(
    moments: Scatter,
    targets: _Targets,
    settings: Settings,
    data: Data,
    margins: Precise | None,
    key: Array | None,
    *,
    limit: int,
    standardize: bool,
    history: bool,
) -> Linear:
    problem, weights = _problem(moments, targets, settings, standardize), data.row_weights()
    weights = weights * (weights > 0).sum() / weights.sum()
    Y = with_ones(moments.frame.of_data(data)) @ problem.basis
    t = targets.of_class.wide()[data.index] if margins is None else _signed(margins, data)
    rate = settings.get("rate", 1 / (weights * (Y**2).sum(axis=1)).max())
    # The rates then approach 2/(λ k) for the least curvature λ, at which the error falls as fast as it can.
    decay = settings.get("decay", rate / 2 * (1.0 if standardize else jnp.linalg.eigvalsh(problem.gram)[0].clip(0)))
    visits = Visits.of(data, key, is_mixed=standardize)
    rows = visits.arranged((Y, t, weights))

    def learn(state: tuple[Array, Array], row: tuple[Array, Array, Array]) -> tuple[tuple[Array, Array], None]:
        (a, seen), (y, t, weight) = state, row
        return (mse_step(a, y, t, weight * rate / (1 + decay * seen)), seen + weight), None

    def epoch(state: tuple[Array, Array], count: Array) -> tuple[tuple[Array, Array], Array]:
        a, seen = jax.lax.scan(learn, state, visits.for_epoch(rows, count))[0]
        distance = jnp.linalg.norm(problem.rescale(a @ problem.gram - problem.cross))
        return (a, seen), verdict(distance <= settings["tolerance"], distance)

    record = (lambda state: (_mean_square(problem, targets, state[0]), state[0])) if history else None
    run = iterate(epoch, (problem.start, 0.0), limit, record=record, is_heavy=True)
    return _result(moments, problem, run.state[0], run)
