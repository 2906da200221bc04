"""Running any learner on a table of weights, as one compiled batch.

A learner is `fit(x, y, *, weights, n_classes)`, and returns a model with `scores(x)`.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxpr_rec._core.data import Data
from jaxpr_rec._core.precise import Precise
from jaxpr_rec._core.pytree import pytree, static
from jaxpr_rec._core.report import Status
from jaxpr_rec._core.wide import wide
from jaxpr_rec.classify._model import Classifier, decided, with_module

# After these a model still predicts, so its error rate means something.
UNFINISHED = (
    Status.NOT_CONVERGED,
    Status.NOT_SEPARATED,
    Status.NOT_SEPARABLE,
    Status.UNDECIDED,
    Status.NO_MAXIMUM,
    Status.AT_EDGE,
)

_VALUES_SIDE_BY_SIDE = 2**23  # of x, over all the fits that run at once


@pytree
class Learner:
    """A function and its options. Those that are numbers or arrays are traced, so new ones compile nothing."""

    numbers: dict[str, Any]
    fit: Callable[..., Any] = static()
    choices: tuple[tuple[str, Any], ...] = static()

    @property
    def is_ours(self) -> bool:
        """A user's function may read globals or change its rows, so it gets no cache and no closed form."""
        return getattr(self.fit, "__module__", "").startswith("jaxpr_rec.")

    def __call__(self, data: Data, weights: Any) -> Any:
        x = data.x if self.is_ours else data.x.read()
        return self.fit(x, data.index, weights=weights, n_classes=data.n_classes, **dict(self.choices), **self.numbers)


def as_learner(fit: Any, name: str = "fit") -> Learner:
    try:
        inspect.signature(fit).bind("x", "y", weights=None, n_classes=2)
    except TypeError as error:
        raise ValueError(
            f"{name} must be a function fit(x, y, *, weights, n_classes), like classify.fit_lda or a functools.partial "
            f"of it, but: {error}."
        ) from None
    if not isinstance(fit, functools.partial) or fit.args:
        return Learner({}, fit, ())
    if taken := {"weights", "n_classes"} & set(fit.keywords):
        raise ValueError(f"{name} must leave {taken.pop()} to the resampling. Give weights beside x and y.")
    plain = Learner({}, fit.func, ())
    if not plain.is_ours:
        return Learner({}, fit, ())
    numbers = {key: value for key, value in fit.keywords.items() if _is_numbers(value)}
    return Learner(numbers, fit.func, tuple((key, value) for key, value in fit.keywords.items() if key not in numbers))


class Trials(NamedTuple):
    """What each of k fits trains on and is tested on, made one fit at a time so that no k × n table is needed."""

    weights: Callable[[Data, Any], Array]  # (the data, one entry of the table) -> (n,). For use inside `in_float64`.
    rows: Callable[[Any], Array] | None = None  # one entry of the table -> the rows to test. None: all of them.


def decisions(learner: Learner, data: Data, trials: Trials, table: Any) -> tuple[Array, Array]:
    """For each entry of the table, the class that its fit gives to each of its test rows, and that fit's status."""
    return (_cached if learner.is_ours else _decisions)(learner, data, trials, table)


def decisions_of(model: Any, rows: Precise) -> Any:
    return model.predict_index(rows) if isinstance(model, Classifier) else decided(model.scores(rows.read()))


def status_of_model(model: Any) -> Any:
    return model.report.status if hasattr(model, "report") else np.int32(Status.OK)


def is_fault(status: Any) -> Any:
    return functools.reduce(lambda found, benign: found & (status != benign), UNFINISHED, status != Status.OK)


def fault_of(model: Any, otherwise: Any) -> Any:
    status = status_of_model(model)
    xp, status, otherwise = with_module(status, otherwise)
    return xp.where(is_fault(status), status, otherwise).astype(np.int32)


def are_counts(weights: Array) -> Array:
    return (weights % 1 == 0).all()


def _is_numbers(value: Any) -> bool:
    return isinstance(value, float | list | np.ndarray | np.floating | jax.Array | Precise)


def _decisions(learner: Learner, data: Data, trials: Trials, table: Any) -> tuple[Array, Array]:
    def run(entry: Any) -> tuple[Array, Array]:
        weights = _weights(data, entry, weights=trials.weights)
        model = learner(data, weights if learner.is_ours else weights.read())
        rows = jax.tree.map(jnp.asarray, data.x)[trials.rows(entry)] if trials.rows else jax.tree.map(_traced, data.x)
        return decisions_of(model, rows), jnp.asarray(status_of_model(model), jnp.int32)

    count = len(jax.tree.leaves(table)[0])
    most = max(1, _VALUES_SIDE_BY_SIDE // int(np.prod(data.x.shape)))
    # Equal batches, because a last smaller one would compile the learner a second time.
    size = -(-count // -(-count // most))
    table = jax.tree.map(lambda a: jnp.concatenate([a, a[: -count % size]]), table)
    return jax.tree.map(lambda a: a[:count], lax.map(run, table, batch_size=size if size > 1 else None))


def _traced(array: Any) -> Array:
    """Concrete rows would be refused for the NaN that an absent one may hold."""
    return lax.optimization_barrier(jnp.asarray(array))


_cached = jax.jit(_decisions, static_argnums=2)


@wide
def _weights(data: Data, entry: Any, *, weights: Callable[[Data, Any], Array]) -> Precise:
    return Precise(weights(data, entry))
