"""Minimising a smooth criterion with any optax optimiser."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxpr_rec._core.report import Status
from jaxpr_rec._solve.driver import Run, iterate, verdict


class Point(NamedTuple):
    parameters: Any
    value: Array
    gradient: Any
    memory: Any  # the optimiser's state


def require_optimizer(optimizer: Any, rate: Any = None) -> None:
    if not (optimizer is None or isinstance(optimizer, optax.GradientTransformation) or callable(optimizer)):
        raise ValueError(f"optimizer must be like optax.adam(0.01), or like optax.adam, not {optimizer!r}.")
    if rate is not None and isinstance(optimizer, optax.GradientTransformation):
        raise ValueError("This optimizer has its own rate. Leave rate out, or pass a function such as optax.adam.")


def as_optimizer(optimizer: Any, rate: Any) -> optax.GradientTransformationExtraArgs:
    """A user's optimiser. Given as a function of the rate, such as `optax.adam`, it lets the rate be traced."""
    is_made = isinstance(optimizer, optax.GradientTransformation)
    return optax.with_extra_args_support(optimizer if is_made else optimizer(rate))


def minimize(
    criterion: Callable[[Any], Array],
    start: Any,
    optimizer: optax.GradientTransformationExtraArgs,
    steps: int,
    tolerance: Any,
    *,
    rescale: Callable[[Any], Any] = lambda gradient: gradient,
    record: Callable[[Point], Any] | None = None,
    is_heavy: bool = False,
) -> Run:
    """Descend until the gradient's norm is at most `tolerance`. The run's state is a `Point`.

    That test means something only for a gradient with no units, so scale the problem first or give `rescale`.
    """

    def step(point: Point, _: Array) -> tuple[Point, Array]:
        parameters, value, gradient, memory = point
        change, memory = optimizer.update(gradient, memory, parameters, value=value, grad=gradient, value_fn=criterion)
        parameters = optax.apply_updates(parameters, change)
        value, gradient = (optax.tree.get(memory, name) for name in ("value", "grad"))  # a line search has them
        if value is None or gradient is None:
            value, gradient = jax.value_and_grad(criterion)(parameters)
        is_flat = sum(jnp.vdot(leaf, leaf) for leaf in jax.tree.leaves(rescale(gradient))) <= tolerance**2
        return Point(parameters, value.astype(point.value.dtype), gradient, memory), verdict(is_flat, value)

    first = Point(start, *jax.value_and_grad(criterion)(start), optimizer.init(start))
    run = iterate(step, first, steps, record=record, is_heavy=is_heavy)
    has_climbed = (run.status == Status.NOT_CONVERGED) & (run.state.value > first.value)
    return run._replace(status=jnp.where(has_climbed, jnp.int32(Status.DIVERGED), run.status))
