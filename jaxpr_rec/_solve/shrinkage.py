"""Shrinking a covariance, by a given amount or by Ledoit and Wolf's."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxpr_rec._core.checks import one_of
from jaxpr_rec._core.data import Data
from jaxpr_rec._core.wide import wide
from jaxpr_rec._solve.linalg import reciprocal
from jaxpr_rec._solve.scatter import Scatter, sum_over_blocks

TARGETS = ("diagonal", "spherical")


def shrunk(covariance: Array, amount: Array, towards: str = "diagonal") -> Array:
    """Its own diagonal is the target that makes the result independent of each feature's units."""
    variances = covariance.diagonal() if towards == "diagonal" else covariance.diagonal().mean()
    return (1 - amount) * covariance + amount * variances * jnp.eye(len(covariance))


def shrinkage_amount(shrinkage: Any, data: Data | None, moments: Scatter, towards: str = "diagonal") -> Any:
    """The user's number, or for "auto" the estimate: one for each class if the scatter has a matrix for each."""
    if not isinstance(shrinkage, str):
        return shrinkage
    one_of("shrinkage, if it is not a number,", shrinkage, ("auto",))
    if data is None:
        raise ValueError("shrinkage='auto' needs the samples, and not only their moments. Give a number from 0 to 1.")
    return _ledoit_wolf(data, moments, towards=towards)


@wide
def _ledoit_wolf(data: Data, moments: Scatter, *, towards: str) -> Array:
    """The sampling variance of the covariances over their squared distance from the target, both in its units."""
    within, c = moments.within.wide(), data.n_classes
    variances = within.diagonal(0, -2, -1)
    if towards == "diagonal":
        precisions, count = reciprocal(variances.clip(0)), (variances > 0).sum(axis=-1)
    else:
        units = reciprocal(moments.frame.scale.wide()) ** 2
        precisions, count = units * reciprocal((variances * units).mean(axis=-1, keepdims=True)), jnp.array(len(units))

    def fourth_powers(block: Data) -> Array:
        classes = block.classes()
        residuals = moments.frame.of_data(block) - moments.means.wide()[classes]
        squares = (residuals**2 * (precisions[classes] if within.ndim == 3 else precisions)).sum(axis=1)
        return jax.ops.segment_sum(block.row_weights() * squares**2, classes, c)

    sums = sum_over_blocks(fourth_powers, data), moments.weights.wide(), moments.sizes.wide()
    fourth, weight, size = (a if within.ndim == 3 else a.sum() for a in sums)
    squared = (within**2 * precisions[..., None] * precisions[..., None, :]).sum(axis=(-2, -1))
    distance = squared - count
    noise = (fourth / jnp.where(weight > 0, weight, 1) - squared) / jnp.maximum(size, 1)
    return jnp.where(distance > 0, noise / jnp.where(distance > 0, distance, 1), 0).clip(0, 1)
