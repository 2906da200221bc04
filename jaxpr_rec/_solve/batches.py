"""Descent on a few rows at a time, with any optax optimiser. For use inside `in_float64`."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from jaxpr_rec._solve.driver import Run, iterate
from jaxpr_rec._solve.order import Visits


class Progress(NamedTuple):
    parameters: Any
    memory: Any  # the optimiser's state
    notes: Any  # whatever `review` remembers
    pace: Any = None  # a factor on the optimiser's steps


def descend_in_batches(
    criterion: Callable[[Any, Any, Array], Array],
    progress: Progress,
    optimizer: optax.GradientTransformationExtraArgs,
    rows: Any,
    weights: Array,
    visits: Visits,
    *,
    size: int,
    epochs: int,
    review: Callable[[Progress, Array], tuple[Progress, Array]],
    record: Callable[[Progress], Any] | None = None,
) -> Run:
    """Take one step for each batch of rows, epoch after epoch. The run's state is a `Progress`.

    Args:
        criterion: Maps the parameters, some rows and their weights to a weighted sum, penalty included.
        progress: At the start.
        optimizer: It gets the gradient of the mean over a batch. A last batch that is short counts for less.
        rows: A pytree of arrays with a row for each sample.
        weights: They sum to 1. Rows that `visits` counts as absent take no place in any batch.
        visits: The order of the rows.
        size: Of a batch.
        epochs: The most passes over the rows.
        review: After each epoch, maps the progress and the mean of the criterion over the epoch to the progress to
            go on from, and `RUNNING` or a `Status`.
        record: Maps the progress after an epoch to what the history keeps of it.
    """
    n = len(weights)
    size, first = min(size, n), visits.arranged(jnp.arange(n, dtype=jnp.int32))
    batches = jnp.maximum(visits.count / size, 1).astype(weights.dtype)

    def learn(progress: Progress, rows: Any, weights: Array) -> tuple[Progress, Array]:
        def mean(parameters: Any) -> Array:
            return criterion(parameters, rows, batches * weights)

        parameters, memory, notes, pace = progress
        value, gradient = jax.value_and_grad(mean)(parameters)
        change, memory = optimizer.update(gradient, memory, parameters, value=value, grad=gradient, value_fn=mean)
        change = change if pace is None else optax.tree.scale(pace, change)
        return Progress(optax.apply_updates(parameters, change), memory, notes, pace), value

    def learn_batch(progress: Progress, batch: tuple[Array, Array]) -> tuple[Progress, Array]:
        places, is_live = batch
        chosen, shares = jax.tree.map(
            lambda a: a.at[places].get(mode="promise_in_bounds", wrap_negative_indices=False), (rows, weights)
        )

        def go(progress: Progress) -> tuple[Progress, Array]:
            return learn(progress, chosen, jnp.where(is_live, shares, 0))

        if isinstance(visits.count, int):
            return go(progress)
        return lax.cond(is_live[0], go, lambda progress: (progress, jnp.zeros_like(batches)), progress)

    def epoch(progress: Progress, count: Array) -> tuple[Progress, Array]:
        if size == n:
            return review(*learn(progress, rows, weights))
        order = jnp.pad(visits.for_epoch(first, count), (0, -n % size)).reshape(-1, size)
        is_live = jnp.arange(order.size).reshape(order.shape) < visits.count
        progress, values = lax.scan(learn_batch, progress, (order, is_live))
        return review(progress, values.sum() / batches)

    return iterate(epoch, progress, epochs, record=record, is_heavy=size < n)
