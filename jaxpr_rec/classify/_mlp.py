"""The multilayer perceptron, trained by back-propagation."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from jaxpr_rec._core.checks import one_of, require_key, require_room, whole_number
from jaxpr_rec._core.columns import remembers_columns
from jaxpr_rec._core.data import Data
from jaxpr_rec._core.labels import labelled
from jaxpr_rec._core.precise import Precise, float_type
from jaxpr_rec._core.pytree import is_concrete
from jaxpr_rec._core.report import FitReport, Status, warn_unless_converged
from jaxpr_rec._core.settings import FINITE, NOT_NEGATIVE, POSITIVE, POSITIVE_OR_INFINITE, Settings, make_settings
from jaxpr_rec._core.wide import spoiled, wide
from jaxpr_rec._solve.batches import Progress, descend_in_batches
from jaxpr_rec._solve.descent import as_optimizer, require_optimizer
from jaxpr_rec._solve.driver import verdict
from jaxpr_rec._solve.order import Visits, argsort
from jaxpr_rec._solve.scatter import Frame, scatter_inside
from jaxpr_rec.classify._entropy import n_outputs, usable_labels
from jaxpr_rec.classify._linear import in_frame, plain_frame
from jaxpr_rec.classify._network import LOSSES, Layers, Network, NetworkHistory, activation_of, forward

_PATIENCE = 10  # epochs
_LEAST_PATIENCE = 200  # steps, because a few rows make an epoch too short to leave a plateau in
_ADAM = partial(optax.adam, eps_root=1e-20)  # which keeps derivatives through the steps finite at a zero gradient


@remembers_columns
def fit_mlp(
    x: Any,
    y: Any,
    *,
    key: Array,
    weights: Any = None,
    n_classes: int | None = None,
    hidden: int | Sequence[int] = 100,
    activation: str | Callable[[Array], Array] = "relu",
    loss: str = "cross_entropy",
    C: Any = 100.0,
    optimizer: Any = None,
    rate: Any = None,
    batch_size: int = 200,
    epochs: int = 2000,
    tolerance: Any = 1e-3,
    patience: int | None = None,
    validation: float | None = None,
    initial: Any = None,
    standardize: bool = True,
    history: bool = False,
) -> Network:
    """Minimise J = Σ loss + |W|²/(2C) over a network's weights, a batch of rows at a time. Biases have no penalty.

    Args:
        x, y, weights, n_classes: As in `fit_fisher`.
        key: Draws the first weights, and shuffles the rows.
        hidden: The units in the hidden layer, or in each of several.
        activation: Of the hidden units: "relu", "tanh", "logistic", "identity", or a function of your own.
        loss: "cross_entropy" is -log P(y | x), and "squared_error" is ½|P - indicators|². P is the softmax of the
            outputs, or with two classes the logistic function of one output.
        C: The inverse of the penalty. With inf there is none.
        optimizer: One from optax in place of Adam, or a function from the rate to one. It gets a batch's mean gradient.
        rate: 0.003 by default.
        batch_size: The rows in each step.
        epochs: The most passes over the rows.
        tolerance, patience: Stop when the mean of J has not fallen by `tolerance` in `patience` epochs. By default
            those are 10, or as many more as make 200 steps.
        validation: Stop early: hold out this share of each class, watch its mean loss in place of J, and return the
            weights of the epoch in which that was least.
        initial: The first weights, like `Network.layers`.
        standardize: Learn from z-scores, so that the fit and its penalty do not depend on the units of x.
        history: Keep J, and the loss of the rows held out, after each epoch in `history`.

    >>> import jax
    >>> xor = [[0, 0], [0, 1], [1, 0], [1, 1]]
    >>> print(pr.classify.fit_mlp(xor, [0, 1, 1, 0], key=jax.random.key(0)).predict(xor))
    [0 1 1 0]

    Rumelhart, Hinton and Williams (1986), Learning representations by back-propagating errors.
    """
    one_of("loss", loss, LOSSES)
    activation_of(activation)
    require_optimizer(optimizer, rate)
    require_key(key)
    if validation is not None and not (isinstance(validation, float | np.floating) and 0 < validation < 1):
        raise ValueError(f"validation must be a share between 0 and 1, and not traced, but is {validation!r}.")
    data, labels = labelled(x, y, weights, n_classes)
    units = [whole_number("Each of hidden", size) for size in (hidden if np.iterable(hidden) else [hidden])]
    shapes = tuple(itertools.pairwise([data.x.shape[1], *units, n_outputs(len(labels))]))
    require_room("The network", 16 * sum(map(math.prod, shapes)), "Give it fewer hidden units.")
    settings = make_settings(
        C=(C, POSITIVE_OR_INFINITE),
        rate=(3e-3 if rate is None else rate, POSITIVE),
        tolerance=(tolerance, NOT_NEGATIVE),
        patience=(None if patience is None else whole_number("patience", patience), POSITIVE),
        **_initial_settings(initial, shapes),
    )
    plan = _Plan(
        shapes,
        activation,
        loss,
        optimizer or _ADAM,
        whole_number("batch_size", batch_size),
        whole_number("epochs", epochs),
        validation,
        standardize,
        history,
    )
    model = _fit(data, settings, key, plan=plan, dtype=float_type())
    if is_concrete(model.report) and model.report.status == Status.TOO_FEW_SAMPLES:
        raise ValueError(f"validation={validation} of each class is less than a row. Raise it, or leave it out.")
    warn_unless_converged(model.report)
    return model._with_labels(labels)


class _Plan(NamedTuple):
    shapes: tuple[tuple[int, int], ...]
    activation: str | Callable[[Array], Array]
    loss: str
    optimizer: Any
    batch_size: int
    epochs: int
    validation: float | None
    standardize: bool
    history: bool


class _Watch(NamedTuple):
    level: Array  # the watched loss when it last fell by the tolerance
    waited: Array  # epochs since then
    least: Array
    best: Layers | None  # the weights that had the least, if rows are held out


def _initial_settings(initial: Any, shapes: Sequence[tuple[int, int]]) -> dict[str, tuple[Any, ...]]:
    if initial is None:
        return {}
    if not isinstance(initial, Sequence) or [len(layer) for layer in initial] != [2] * len(shapes):
        raise ValueError(f"initial must list (weights, biases) for each of the {len(shapes)} layers.")
    return {f"initial[{i}][{j}]": (initial[i][j], FINITE, s[j:]) for i, s in enumerate(shapes) for j in range(2)}


def _start(plan: _Plan, settings: Settings, frame: Frame, key: Array) -> Layers:
    if settings["initial[0][0]"] is not None:
        layers = [(settings[f"initial[{i}][0]"], settings[f"initial[{i}][1]"]) for i in range(len(plan.shapes))]
        first = in_frame(frame, jnp.column_stack([layers[0][1], layers[0][0].T]))
        return [(first[:, 1:].T, first[:, 0]), *layers[1:]]
    # Glorot and Bengio (2010). One draw serves all the layers, because each takes long to compile.
    sizes = [(inputs + 1) * outputs for inputs, outputs in plan.shapes]
    draws = jnp.split(jax.random.uniform(key, (sum(sizes),), jnp.float32, -1, 1), np.cumsum(sizes)[:-1])
    blocks = [draw.reshape(-1, shape[1]) * math.sqrt(6 / sum(shape)) for draw, shape in zip(draws, plan.shapes)]
    return [(block[1:], block[0]) for block in blocks]


def _held_out(data: Data, share: float, key: Array) -> Array:
    """Which rows: of each class, that share of those present, rounded to the nearest but never all."""
    order = Visits.of(data, key).arranged(jnp.arange(len(data.x)))
    classes = jnp.where(data.row_weights() > 0, data.index, data.n_classes)
    order = order[argsort(classes[order])]
    counts = jnp.bincount(classes, length=data.n_classes + 1)
    quotas = jnp.minimum(jnp.round(share * counts), counts - 1).at[-1].set(0)
    is_held = jnp.arange(len(order)) < (jnp.cumsum(counts) - counts + quotas)[classes[order]]
    return jnp.zeros(len(order), bool).at[order].set(is_held)


@wide
def _fit(data: Data, settings: Settings, key: Array, *, plan: _Plan, dtype: Any) -> Network:
    first_key, order_key, split_key = jax.random.split(key, 3)
    frame = plain_frame(data.x.shape[1])
    if plan.standardize:
        frame = scatter_inside(dataclasses.replace(data, index=None, n_classes=1), "diagonal").frame
    is_present, rows = data.class_weights() > 0, (frame.of_data(data).astype(dtype), usable_labels(data))
    status, held = jnp.int32(Status.OK), None
    if plan.validation is not None:
        is_held = _held_out(data, plan.validation, split_key)
        places = argsort(~is_held)[: math.ceil(plan.validation * len(is_held)) + data.n_classes]
        shares = (data.row_weights() * is_held)[places]
        held = jax.tree.map(lambda a: a[places], rows), (shares / shares.sum()).astype(dtype)
        data = dataclasses.replace(data, weights=Precise(data.row_weights() * ~is_held))
        status = jnp.where(is_held.any(), Status.OK, Status.TOO_FEW_SAMPLES)
    total, visits = data.row_weights().sum(), Visits.of(data, order_key)
    weights, strength = (data.row_weights() / total).astype(dtype), (0.5 / total / settings["C"]).astype(dtype)
    steps_in_an_epoch = jnp.ceil(visits.count / plan.batch_size)
    patience = settings.get("patience", jnp.maximum(_PATIENCE, _LEAST_PATIENCE / steps_in_an_epoch))

    def loss(layers: Layers, rows: tuple[Array, Array], weights: Array) -> Array:
        return weights @ LOSSES[plan.loss](forward(layers, rows[0], plan.activation), rows[1], is_present)

    def criterion(layers: Layers, rows: tuple[Array, Array], weights: Array) -> Array:
        return loss(layers, rows, weights) + strength * weights.sum() * sum((W**2).sum() for W, _ in layers)

    def review(progress: Progress, mean: Array) -> tuple[Progress, Array]:
        layers, (level, waited, least, best) = progress.parameters, progress.notes
        value = mean if held is None else loss(layers, *held)
        if held is not None:
            best = optax.tree.where(value < least, layers, best)
        has_fallen = value < level - settings["tolerance"]
        waited = jnp.where(has_fallen, 0, waited + 1)
        watch = _Watch(jnp.where(has_fallen, value, level), waited, jnp.minimum(value, least), best)
        status = verdict(waited >= patience, value, layers)
        # To end far above where it was, and above guessing too, is not to converge.
        has_climbed = (status == Status.OK) & (mean > 2 * jnp.maximum(watch.least, math.log(data.n_classes)))
        return progress._replace(notes=watch), jnp.where(has_climbed, Status.DIVERGED, status)

    def record(progress: Progress) -> NetworkHistory:
        layers = progress.parameters
        return NetworkHistory(total * criterion(layers, rows, weights), validation=held and loss(layers, *held))

    start = optax.tree.cast(_start(plan, settings, frame, first_key), dtype)
    optimizer, worst = as_optimizer(plan.optimizer, settings["rate"].astype(dtype)), jnp.array(jnp.inf, dtype)
    first = Progress(start, optimizer.init(start), _Watch(worst, jnp.int32(0), worst, held and start))
    options: dict[str, Any] = {
        "size": plan.batch_size,
        "epochs": plan.epochs,
        "record": record if plan.history else None,
    }
    run = descend_in_batches(criterion, first, optimizer, rows, weights, visits, review=review, **options)
    layers = run.state.parameters if held is None else run.state.notes.best
    model = Network(FitReport(run.status, run.steps), frame, layers, is_present, run.history, plan.activation)
    return spoiled(model, status)
