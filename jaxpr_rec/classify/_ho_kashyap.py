"""The Ho-Kashyap procedure: least squares in the weights and in the margins too."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxpr_rec._core.checks import whole_number
from jaxpr_rec._core.columns import remembers_columns
from jaxpr_rec._core.data import Data
from jaxpr_rec._core.labels import labelled
from jaxpr_rec._core.precise import Precise
from jaxpr_rec._core.pytree import pytree
from jaxpr_rec._core.report import FitReport, Status, warn_unless_converged
from jaxpr_rec._core.settings import OPEN_FRACTION, Settings, make_settings
from jaxpr_rec._core.wide import wide
from jaxpr_rec._solve.driver import RUNNING, iterate
from jaxpr_rec._solve.scatter import Scatter, scatter
from jaxpr_rec.classify._linear import History, Linear, in_units, require_two_classes, signs, with_ones
from jaxpr_rec.classify._mse import linear_fit, whitened_basis
from jaxpr_rec.classify._steps import raised_margins

_OVERLAP = 1e-7  # how nearly the convex hulls of the classes must meet, in deviations of the rows that show it
_OUTCOMES = {Status.OK: "separable", Status.NOT_SEPARABLE: "not separable", Status.UNDECIDED: "undecided"}


@pytree
class SeparationReport(FitReport):
    """It has converged if the classes are separable."""

    @property
    def outcome(self) -> Any:
        """One of "separable", "not separable" and "undecided", or "invalid" for bad input. Read it outside `jit`."""
        return np.vectorize(lambda code: _OUTCOMES.get(code, "invalid"))(self.status)[()]


@remembers_columns
def fit_ho_kashyap(
    x: Any,
    y: Any,
    *,
    weights: Any = None,
    n_classes: int | None = None,
    rate: Any = 0.5,
    steps: int = 10_000,
    accelerate: bool = True,
    history: bool = False,
) -> Linear:
    """Minimise |Ya - b|² over a and b ≥ 1, to separate two classes or show that no hyperplane can.

    `report.outcome` is "separable" if the model gets every row right. It is "not separable" if the residuals give a
    point that lies in the convex hulls of both classes, to 1e-7 deviations. Otherwise it is "undecided".

    Args:
        x, y, weights, n_classes: As in `fit_fisher`.
        rate: η, between 0 and 1, in b ← b + η (e + |e|) with e = Ya - b.
        steps: The most steps.
        accelerate: Add Nesterov's momentum, and let a margin fall back towards 1. It needs far fewer steps, and a
            rate of at most 1/2. Without it the steps are those of `ho_kashyap_step`, from b = 1.
        history: Keep J_s, the errors and the weights after each step in `history`.

    >>> print(pr.classify.fit_ho_kashyap([1, 2, 3, 40], [0, 0, 1, 1]).report.outcome)
    separable

    Ho and Kashyap (1965), An algorithm for linear inequalities and its applications.
    """
    data, labels = labelled(x, y, weights, n_classes)
    require_two_classes(labels, "Ho-Kashyap")
    settings = make_settings(rate=(rate, OPEN_FRACTION))
    plan = {"limit": whole_number("steps", steps), "accelerate": accelerate, "history": history}
    model = _fit(data, scatter(data), settings, **plan)
    warn_unless_converged(model.report)
    return model._with_labels(labels)


class _State(NamedTuple):
    margins: Array
    ahead: Array  # the margins with their momentum, to which the weights are fitted
    a: Array
    errors: Array  # Ya - ahead
    age: Array  # of the momentum, in steps


@wide
def _fit(data: Data, moments: Scatter, settings: Settings, *, limit: int, accelerate: bool, history: bool) -> Linear:
    white, weights = whitened_basis(moments), data.row_weights()
    z, shares, is_live = moments.frame.of_data(data), weights / weights.sum(), weights > 0
    Y = (signs(data.index) * is_live)[:, None] * (with_ones(z) @ white.matrix)
    rate = jnp.minimum(settings["rate"], 0.5) if accelerate else settings["rate"]

    def fitted(margins: Array, ahead: Array, age: Any) -> _State:
        a = (shares * ahead) @ Y
        return _State(margins, ahead, a, jnp.where(is_live, Y @ a - ahead, 0), jnp.asarray(age))

    def wrong(state: _State) -> Array:
        return state.errors + state.ahead <= 1e-9  # clear of rounding, as the margins are near 1 or more

    def judged(state: _State) -> Array:
        # Yᵀe = 0, so if no error is positive then -e weights the rows into a point of both hulls.
        over, under = (shares @ (side * state.errors).clip(0) for side in (1, -1))
        status = jnp.where(over <= 0.01 * _OVERLAP * under, Status.NOT_SEPARABLE, RUNNING)
        return jnp.where((wrong(state) & is_live).any(), status, Status.OK)

    def step(state: _State, _: Array) -> tuple[_State, Array]:
        margins = raised_margins(state.ahead, state.errors, rate, 1.0 if accelerate else state.margins)
        change = margins - state.margins
        age = jnp.where(shares @ ((state.ahead - margins) * change) > 0, 0, state.age + 1) if accelerate else 0.0
        state = fitted(margins, margins + age / (age + 3) * change, age)
        return state, judged(state)

    def record(state: _State) -> tuple[Array, ...]:
        return weights @ state.errors**2, weights @ wrong(state), state.a

    first = fitted(jnp.ones(len(Y)), jnp.ones(len(Y)), 0.0)
    run = iterate(
        step, first, limit, record=record if history else None, out_of_steps=Status.UNDECIDED, status=judged(first)
    )
    is_doubtful = (run.status == Status.NOT_SEPARABLE) & ~_hulls_meet(
        z, data.index, shares * (-run.state.errors).clip(0)
    )
    report = SeparationReport(jnp.where(is_doubtful, Status.UNDECIDED, run.status), run.steps, white.dropped)
    path = None
    if history:
        values, errors, path = run.history
        path = History(values, errors, Precise(in_units(moments.frame, path @ white.matrix.T)))
    return linear_fit(moments, (white.matrix @ run.state.a)[None], report, path)


def _hulls_meet(z: Array, index: Array, mix: Array) -> Array:
    """Whether the classes have one mean under these weights. An outlier that has no weight cannot blur the test."""
    first, second = (part / part.sum() for part in (mix * (index == 0), mix * (index == 1)))
    offsets = z - z[mix.argmax()]
    return (abs((first - second) @ offsets) <= _OVERLAP * jnp.sqrt((first + second) @ offsets**2)).all()
