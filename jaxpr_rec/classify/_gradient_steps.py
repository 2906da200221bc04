"""The single update of logistic regression, softmax regression and a network. See `_steps.py` for the others."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxpr_rec._core.checks import Check, one_of, require
from jaxpr_rec._core.precise import Precise
from jaxpr_rec._core.pytree import is_concrete
from jaxpr_rec._core.report import Status
from jaxpr_rec.classify._network import LOSSES, forward
from jaxpr_rec.classify._steps import as_array, compiled, full_product


def logistic_step(a: Any, Y: Any, rate: Any) -> Array:
    """a + η Σ y/(1 + exp(a·y)). Y holds augmented, sign-normalised samples as rows, or is one such sample.

    >>> print(pr.classify.logistic_step([0, 0], [[1, 2], [-1, -5]], 1.0))
    [ 0.  -1.5]
    """
    return _logistic_step((rate,), a, Y)


@compiled
def _logistic_step(settings: Any, a: Array, Y: Array) -> Array:
    (rate,), Y = settings, jnp.atleast_2d(Y)
    return a + rate * full_product(jax.nn.sigmoid(-full_product(Y, a)), Y)


def softmax_step(A: Any, Y: Any, labels: Any, rate: Any) -> Array:
    """A + η Σ (indicators - softmax(Ay)) yᵀ, where A has a row for each class and `labels` are such rows.

    Y holds augmented samples with their signs unchanged, or is one such sample.

    >>> print(pr.classify.softmax_step([[0, 0], [0, 0]], [1, 2], 0, 1.0))
    [[ 0.5  1. ]
     [-0.5 -1. ]]
    """
    return _softmax_step((_required(labels, len(A)), rate), A, Y)


@compiled
def _softmax_step(settings: Any, A: Array, Y: Array) -> Array:
    (labels, rate), Y = settings, jnp.atleast_2d(Y)
    labels, poison = _checked(labels, len(Y), len(A))
    errors = jax.nn.one_hot(labels, len(A), dtype=A.dtype) - jax.nn.softmax(full_product(Y, A.T))
    return A + rate * poison * full_product(errors.T, Y)


def backpropagation_step(
    layers: Any, x: Any, labels: Any, rate: Any, *, activation: Any = "relu", loss: str = "cross_entropy"
) -> list[tuple[Array, Array]]:
    """Subtract η times the gradient of Σ loss, over the rows of x, from layers like `Network.layers`.

    `labels` are places in `classes`. See `fit_mlp` for the rest.

    >>> (weights, biases), = pr.classify.backpropagation_step([([[0.0]], [0.0])], [[2.0]], [1], 1.0)
    >>> print(weights, biases)
    [[1.]] [0.5]
    """
    one_of("loss", loss, LOSSES)
    arrays = [array for layer in layers for array in layer]
    labels = _required(labels, max(2, len(arrays[-1])))
    return _backpropagation_step((labels, rate), x, *arrays, activation=activation, loss=loss)


@compiled
def _backpropagation_step(settings: Any, x: Array, *arrays: Array, activation: Any, loss: str) -> Any:
    labels, rate = settings
    layers, x = list(zip(arrays[::2], arrays[1::2])), x.reshape(-1, len(arrays[0])) if x.ndim < 2 else x
    is_present = jnp.ones(max(2, len(arrays[-1])), bool)
    labels, poison = _checked(labels, len(x), len(is_present))

    def total(layers: Any) -> Array:
        return LOSSES[loss](forward(layers, x, activation), labels, is_present).sum()

    with jax.default_matmul_precision("highest"), jax.numpy_rank_promotion("allow"):
        return jax.tree.map(lambda old, slope: old - rate * poison * slope, layers, jax.grad(total)(layers))


def _check(labels: Any, n_classes: int) -> Check:
    complaint = f"labels must be from 0 to {n_classes - 1}, but row {{row}} is not."
    return Check(
        Status.BAD_LABELS, complaint, lambda k: (k >= 0) & (k < n_classes) & (k == k.round()), (Precise(labels),)
    )


def _required(labels: Any, n_classes: int) -> Any:
    labels = as_array(labels)
    require([_check(np.asarray(labels, float).ravel() if is_concrete(labels) else labels, n_classes)])
    return labels


def _checked(labels: Array, n: int, n_classes: int) -> tuple[Array, Array]:
    """The labels as numbers, and 1, or NaN if a traced one is no class."""
    labels = jnp.asarray(labels)
    if labels.size != n:
        raise ValueError(f"labels must have one entry for each of the {n} rows, but has shape {labels.shape}.")
    labels = labels.reshape(n)
    return labels.astype(jnp.int32), jnp.where(_check(labels, n_classes).holds(labels).all(), 1.0, jnp.nan)
