"""Logistic regression, and softmax regression for more than two classes."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from jaxpr_rec._core.checks import one_of, require_key, whole_number
from jaxpr_rec._core.columns import remembers_columns
from jaxpr_rec._core.data import Data
from jaxpr_rec._core.labels import labelled
from jaxpr_rec._core.precise import Precise, float_type
from jaxpr_rec._core.report import FitReport, warn_unless_converged
from jaxpr_rec._core.settings import NOT_NEGATIVE, POSITIVE, POSITIVE_OR_INFINITE, Settings, make_settings
from jaxpr_rec._core.wide import wide
from jaxpr_rec._solve.batches import Progress, descend_in_batches
from jaxpr_rec._solve.descent import as_optimizer, minimize, require_optimizer
from jaxpr_rec._solve.driver import RUNNING, Run, iterate, verdict
from jaxpr_rec._solve.linalg import whitening
from jaxpr_rec._solve.order import Visits
from jaxpr_rec._solve.scatter import Frame, scatter_inside
from jaxpr_rec.classify._entropy import Regression
from jaxpr_rec.classify._linear import History, Linear, as_augmented, in_frame, in_units, initial_setting, machine
from jaxpr_rec.classify._mse import refuse_unused
from jaxpr_rec.classify._newton import (
    exactly,
    in_float32,
    is_small,
    is_too_wide,
    live_directions,
    one_more_step,
    roughly,
)

# The most steps or epochs, and the tolerance.
_DEFAULTS = {"newton": (200, 1e-8), "gradient": (10_000, 1e-5), "minibatch": (1000, 1e-3)}


@remembers_columns
def fit_logistic(
    x: Any,
    y: Any,
    *,
    weights: Any = None,
    n_classes: int | None = None,
    C: Any = 1.0,
    solver: str = "newton",
    steps: int | None = None,
    tolerance: Any = None,
    rate: Any = None,
    optimizer: Any = None,
    batch_size: int | None = None,
    key: Array | None = None,
    initial: Any = None,
    standardize: bool = True,
    history: bool = False,
) -> Linear:
    """Minimise J = Σ -log P(y | x) + |W|²/(2C), where P is the softmax of Wx + w_0. The intercepts have no penalty.

    With two classes W is one vector, and P(second class | x) = 1/(1 + exp(-w·x - w_0)).

    Args:
        x, y, weights, n_classes: As in `fit_fisher`.
        C: The inverse of the penalty, which is in the units of x. With inf there is none, and then classes that a
            plane separates have no optimum: the report says so, and the weights are finite.
        solver: "newton" reaches the optimum in any units, and has the optimum's derivatives. "gradient" descends on
            all rows at once and "minibatch" on a few at a time, and their derivatives are those of their steps.
        steps: The most steps, 200 by default and 10,000 for "gradient". Or epochs of "minibatch", 1000 by default.
        tolerance: "newton" stops after a step that gains this share of J, 1e-8 by default. The others stop at this
            length of the whitened mean gradient, 1e-5 by default and 1e-3 for "minibatch".
        rate: η. By default it comes from the curvature, and "minibatch" adapts it after each epoch.
        optimizer: One from optax in place of the plain step, or a function from the rate to one.
        batch_size: For "minibatch", 64 by default.
        key: For "minibatch": shuffle the rows in each epoch.
        initial: The first weights, like `Linear.augmented`. Zero by default.
        standardize: Descend on whitened samples, where a rate of 1 is safe in any units. Without it the steps are
            those of `logistic_step` and `softmax_step`, on the raw rows.
        history: Keep J and the weights after each step or epoch in `history`. Newton's has no derivatives.

    >>> model = pr.classify.fit_logistic([0, 0, 0, 0, 1, 1, 1, 1], [0, 0, 0, 1, 0, 1, 1, 1], C=float("inf"))
    >>> print(model.predict_proba([0, 1])[:, 1].round(4))
    [0.25 0.75]

    Cox (1958), The regression analysis of binary sequences.
    """
    one_of("solver", solver, _DEFAULTS)
    refuse_unused(solver, "gradient minibatch", rate=rate, optimizer=optimizer, standardize=None if standardize else 0)
    refuse_unused(solver, "minibatch", batch_size=batch_size, key=key)
    require_key(key, is_optional=True)
    require_optimizer(optimizer, rate)
    data, labels = labelled(x, y, weights, n_classes)
    settings = make_settings(
        C=(C, POSITIVE_OR_INFINITE),
        rate=(rate, POSITIVE),
        tolerance=(_DEFAULTS[solver][1] if tolerance is None else tolerance, NOT_NEGATIVE),
        initial=initial_setting(initial, data),
    )
    plan = {"limit": whole_number("steps", _DEFAULTS[solver][0] if steps is None else steps), "history": history}
    if solver == "newton":
        model = _by_newton(data, settings, is_float32=float_type() == jnp.float32, **plan)
    else:
        size = whole_number("batch_size", 64 if batch_size is None else batch_size) if solver == "minibatch" else None
        model = _by_descent(data, settings, key, optimizer=optimizer, size=size, standardize=standardize, **plan)
    warn_unless_converged(model.report)
    return model._with_labels(labels)


def _frame_and_gram(data: Data, is_diagonal: bool) -> tuple[Frame, Array]:
    """The mean of (1, z)(1, z)ᵀ, or its diagonal. A constant column keeps its units, and so its penalty."""
    moments = scatter_inside(
        dataclasses.replace(data, index=None, n_classes=1), "diagonal" if is_diagonal else "pooled"
    )
    scale, variance = moments.frame.scale.wide(), moments.pooled()
    gram = jnp.pad(variance, (1, 0)).at[(0,) * variance.ndim].set(1)
    return Frame(moments.frame.origin, Precise(jnp.where(scale == 0, 1, scale))), gram


def _start(problem: Regression, frame: Frame, settings: Settings) -> Array:
    if settings["initial"] is None:
        return jnp.zeros(problem.shape)
    a = in_frame(frame, settings["initial"])
    return -a[None] if a.ndim == 1 else a


def _rows(a: Array) -> Array:
    """A row of weights for each class."""
    return jnp.pad(a, ((1, 0), (0, 0))) if len(a) == 1 else a


def _result(data: Data, frame: Frame, a: Array, run: Run, dropped: Any) -> Linear:
    totals, history = data.class_weights(), None
    if run.history is not None:
        values, path = run.history
        history = History(
            values * totals.sum(), _augmented=Precise(as_augmented(in_units(frame, jax.vmap(_rows)(path))))
        )
    return Linear(FitReport(run.status, run.steps, dropped), frame, machine(_rows(a), totals > 0), history=history)


def _at_the_optimum(data: Data, settings: Settings, model: Linear, **_: Any) -> Linear:
    """The frame stays where it is, and the weights in it follow the optimum."""
    problem = Regression.of(data, model._frame, settings["C"])
    a = jnp.where(problem.is_present[:, None], model._weights.wide(), 0)[-problem.shape[0] :]
    gram = _frame_and_gram(lax.stop_gradient(data), is_too_wide(*data.x.shape))[1]
    a = one_more_step(problem, live_directions(problem, gram)[0], a)
    return dataclasses.replace(model, _weights=machine(_rows(a), problem.is_present))


@partial(wide, surrogate=_at_the_optimum)
def _by_newton(data: Data, settings: Settings, *, limit: int, history: bool, is_float32: bool) -> Linear:
    frame, gram = _frame_and_gram(data, is_too_wide(*data.x.shape))
    problem, tolerance = Regression.of(data, frame, settings["C"]), settings["tolerance"]
    start = _start(problem, frame, settings)

    def finish(problem: Regression, start: Array, limit: Any, **options: Any) -> tuple[Run, Any]:
        live, dropped = live_directions(problem, gram)
        return exactly(problem, live, start, limit, tolerance, **options), dropped

    if history or is_small(len(data.x), problem.shape):
        run, dropped = finish(problem, start, limit, record=(lambda a: (problem.value(a), a)) if history else None)
        return _result(data, frame, run.state, run, dropped)

    def resume(state: tuple[Run, Any], _: Array) -> tuple[tuple[Run, Any], Array]:
        rough, here = lax.optimization_barrier((state[0], frame))  # or the float64 rows are made even if unused
        run, dropped = finish(Regression.of(data, here, settings["C"]), rough.state, limit - rough.steps)
        return (run._replace(steps=run.steps + rough.steps), dropped), run.status

    rough = roughly(in_float32(data, frame, settings["C"], gram), gram, start, limit, tolerance)
    # Only float64 can tell a far optimum from none. Unlike a branch, a loop of one step costs a vmap nothing unused.
    status = jnp.where(is_float32 & problem.penalty.any(), rough.status, RUNNING)
    nothing = None if gram.ndim == 1 else jnp.int32(0)
    run, dropped = iterate(resume, (rough, nothing), 1, status=status, is_heavy=True).state
    return _result(data, frame, run.state, run, dropped)


@wide
def _by_descent(
    data: Data,
    settings: Settings,
    key: Array | None,
    *,
    optimizer: Any,
    size: int | None,
    limit: int,
    standardize: bool,
    history: bool,
) -> Linear:
    frame, gram = _frame_and_gram(data, False)
    problem, tolerance = Regression.of(data, frame, settings["C"]), settings["tolerance"]
    # No curvature exceeds this bound (Böhning, 1992), so it gives the basis and the rate.
    bound = gram / (4 if data.n_classes == 2 else 2) + jnp.diag(problem.penalty)
    scale = lax.rsqrt(jnp.where(bound.diagonal() > 0, bound.diagonal(), 1))
    white = whitening(bound * scale * scale[:, None])
    whitened, start = scale[:, None] * white.matrix, _start(problem, frame, settings)
    # The optimiser's weights u are u Bᵀ on (1, z). Raw rows give the textbook's sum, and whitened rows the mean.
    if standardize:
        basis, start, count, rate = whitened, start @ bound @ whitened, jnp.ones(()), jnp.ones(())
        to_white = jnp.eye(len(basis))
    else:
        basis, start = in_frame(frame, jnp.eye(len(bound))).T, in_units(frame, start)
        count = data.class_weights().sum() * (1 if size is None else jnp.minimum(size / (problem.weights > 0).sum(), 1))
        rate = 1 / (count * jnp.linalg.eigvalsh(basis.T @ bound @ basis)[-1])
        to_white = in_units(frame, whitened.T).T / count
    is_adaptive = optimizer is None and settings["rate"] is None
    optimizer = as_optimizer(optimizer or optax.sgd, settings.get("rate", 0.1 if optimizer else rate))

    def criterion(u: Array, rows: Any = (problem.Y, problem.labels), weights: Array = problem.weights) -> Array:
        return count * problem._replace(Y=rows[0], labels=rows[1], weights=weights).value(u @ basis.T)

    def review(progress: Progress, _: Array) -> tuple[Progress, Array]:
        value, gradient = jax.value_and_grad(criterion)(progress.parameters)
        pace = progress.pace * jnp.where(value < progress.notes, 1.1, 0.5) if is_adaptive else None
        is_flat = ((gradient @ to_white) ** 2).sum() <= tolerance**2
        return progress._replace(notes=value, pace=pace), verdict(is_flat, value)

    def keep(value: Callable[[Any], Array]) -> Any:
        return (lambda state: (value(state) / count, state.parameters @ basis.T)) if history else None

    if size is None:
        options = {"rescale": lambda gradient: gradient @ to_white, "record": keep(lambda point: point.value)}
        run = minimize(criterion, start, optimizer, limit, tolerance, **options)
    else:
        first = Progress(start, optimizer.init(start), criterion(start), 1.0 if is_adaptive else None)
        rows = (problem.Y, problem.labels), problem.weights, Visits.of(data, key)
        options = {"size": size, "epochs": limit, "review": review, "record": keep(lambda progress: progress.notes)}
        run = descend_in_batches(criterion, first, optimizer, *rows, **options)
    return _result(data, frame, run.state.parameters @ basis.T, run, white.dropped)
