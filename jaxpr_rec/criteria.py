"""Criteria as plain functions of plain arrays, to embed in your own `jit`, `vmap` and `grad`."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxpr_rec._core.checks import as_column
from jaxpr_rec._core.columns import require_same_columns
from jaxpr_rec._core.data import Data, make_data
from jaxpr_rec._core.labels import labelled
from jaxpr_rec._core.precise import Precise, as_precise, float_type
from jaxpr_rec._core.pytree import is_concrete
from jaxpr_rec._core.settings import FINITE, Settings, make_settings
from jaxpr_rec._core.sizes import in_few_sizes, may_pad
from jaxpr_rec._core.wide import wide
from jaxpr_rec._pairs.evaluate import evaluate
from jaxpr_rec._pairs.mixture import make_mixture
from jaxpr_rec._solve.scatter import scatter_inside

__all__ = [
    "fisher",
    "hinge_loss",
    "logistic_loss",
    "misclassified",
    "parzen_log_sum",
    "perceptron",
    "perceptron_loss",
    "relaxation",
    "squared_error",
    "squared_loss",
    "zero_one_loss",
]


def perceptron(a: Any, Y: Any, margin: Any = 0.0, *, weights: Any = None) -> Array:
    """J_p(a) = Σ -(a·y - margin), over the samples with a·y ≤ margin.

    Y holds augmented, sign-normalised samples as rows, as `classify.normalize_signs` makes them. A sample on the
    boundary counts in full, so the gradient at a = 0 is -Σy and descent can start there.

    >>> import jax
    >>> print(jax.grad(pr.criteria.perceptron)(jax.numpy.zeros(2), [[1, 2], [-1, -5]]))
    [0. 3.]

    Rosenblatt (1958), The perceptron: a probabilistic model for information storage and organization in the brain.
    """
    return _total(*_arguments(a, Y, margin, weights), loss=_perceptron)


def relaxation(a: Any, Y: Any, margin: Any = 1.0, *, weights: Any = None) -> Array:
    """J_r(a) = ½ Σ (a·y - margin)²/|y|², over the samples with a·y ≤ margin. See `perceptron`.

    Agmon (1954), The relaxation method for linear inequalities.
    """
    return _total(*_arguments(a, Y, margin, weights), loss=_relaxation)


def squared_error(a: Any, Y: Any, b: Any = 1.0, *, weights: Any = None) -> Array:
    """J_s(a) = |Ya - b|², with one margin b for all rows or one for each. See `perceptron`.

    >>> print(pr.criteria.squared_error([1, 1], [[1, 2], [-1, -5]], [1, 1]))
    53.0

    Widrow and Hoff (1960), Adaptive switching circuits.
    """
    return _total(*_arguments(a, Y, b, weights, "b"), loss=_squared)


def misclassified(a: Any, Y: Any, margin: Any = 0.0, *, weights: Any = None) -> Array:
    """The number, or the weight, of the samples with a·y ≤ margin. Its gradient is zero. See `perceptron`."""
    return _total(*_arguments(a, Y, margin, weights), loss=_wrong)


def fisher(w: Any, x: Any, y: Any, *, weights: Any = None, n_classes: int | None = None) -> Array:
    """J_F(w) = (m1 - m2)²/(s1² + s2²), from the means and scatters of two classes projected onto w.

    For more classes, or for directions as the columns of a (d, k) matrix, it is det(WᵀS_B W)/det(WᵀS_W W).
    Traced labels are 0 and 1, unless `n_classes` says more.

    >>> print(pr.criteria.fisher([1.0], [0, 2, 5, 7], ["a", "a", "b", "b"]))
    6.25

    Fisher (1936), The use of multiple measurements in taxonomic problems.
    """
    data, _ = labelled(x, y, weights, n_classes or (None if is_concrete(y) else 2))
    w, d = as_precise(w, "w"), data.x.shape[1]
    most = max(1, min(d, data.n_classes - 1))
    return _fisher(data, make_settings(w=(w, FINITE, (d,), *((d, k + 1) for k in range(most)))))


def zero_one_loss(margin: Any) -> Array:
    """1 where z ≤ 0. Like the other losses it acts on each margin z = t·g(x), where the target t is ±1."""
    return _each(margin, _zero_one)


def perceptron_loss(margin: Any) -> Array:
    """max(0, -z), with the slope -1 at z = 0."""
    return _each(margin, _ramp)


def hinge_loss(margin: Any) -> Array:
    """max(0, 1 - z), with the slope -1 at z = 1."""
    return _each(margin, _hinge)


def logistic_loss(margin: Any) -> Array:
    """log(1 + exp(-z)), which does not overflow, and has the slope -1/2 at z = 0."""
    return _each(margin, _logistic)


def squared_loss(margin: Any) -> Array:
    """(1 - z)²."""
    return _each(margin, _square)


def parzen_log_sum(
    q: Any,
    x: Any,
    bandwidth: Any = None,
    *,
    window: Any = "gaussian",
    radial: bool = False,
    weights: Any = None,
    log_weights: Any = None,
    factors: Any = None,
    bandwidth_matrix: Any = None,
    method: str = "auto",
    tolerance: Any = None,
) -> Array:
    """The log of the Parzen estimate at q: log Σ_j w_j φ((q - x_j)/h) - log(Σ_j w_j · Π h).

    It has derivatives of any order in the queries, samples, weights and bandwidth. The arguments are those of
    `density.fit_parzen` and `Parzen.logpdf`, except that the bandwidth must be numbers and not a rule.

    >>> import jax, jaxpr_rec as pr
    >>> print(f"{jax.grad(pr.criteria.parzen_log_sum)(1.0, [0.0], 2.0):.2f}")
    -0.25

    Parzen (1962), On estimation of a probability density function and mode.
    """
    if isinstance(bandwidth, str) or (bandwidth is None and bandwidth_matrix is None):
        raise ValueError("Give bandwidth or bandwidth_matrix as numbers. density.select_bandwidth applies a rule.")
    require_same_columns(x, q, "q")
    mixture = make_mixture(
        x,
        bandwidth,
        window=window,
        radial=radial,
        weights=weights,
        log_weights=log_weights,
        factors=factors,
        bandwidth_matrix=bandwidth_matrix,
    )
    return evaluate(mixture, q, method, tolerance)


def _each(margin: Any, loss: Callable[[Array], Array]) -> Array:
    z = as_precise(margin, "margin").read().astype(float_type())
    if not z.ndim or not may_pad(None, z):
        return loss(z)
    return in_few_sizes(lambda _, z: loss(z.value), None, Precise(np.ravel(z)), shape=z.shape)


_zero_one = jax.jit(lambda z: jnp.where(z <= 0, 1, jnp.where(z > 0, 0, z)))
_ramp = jax.jit(lambda z: jnp.where(z > 0, 0, 0 - z))
_hinge = jax.jit(lambda z: _ramp(z - 1))
_logistic = jax.jit(lambda z: -jax.nn.log_sigmoid(z))
_square = jax.jit(lambda z: (1 - z) ** 2)


def _arguments(a: Any, Y: Any, margin: Any, weights: Any, name: str = "margin") -> tuple[Data, Settings]:
    data = make_data(Y, weights, name="Y")
    n, d = data.x.shape
    margin = as_precise(margin, name)
    margin = as_column(margin, n, name) if margin.ndim else margin
    return data, make_settings(a=(a, FINITE, (d,)), **{name: (margin, FINITE, (), (n,))})


@wide
def _total(data: Data, settings: Settings, *, loss: Any) -> Array:
    Y = data.offsets(jnp.zeros(()))
    return data.row_weights() @ loss(Y @ settings["a"] - settings.get("b", settings["margin"]), Y)


def _perceptron(excess: Array, Y: Array) -> Array:
    return _ramp(excess)


def _relaxation(excess: Array, Y: Array) -> Array:
    squares = (Y**2).sum(axis=1)
    return _ramp(excess) ** 2 / (2 * jnp.where(squares > 0, squares, 1))


def _squared(excess: Array, Y: Array) -> Array:
    return excess**2


def _wrong(excess: Array, Y: Array) -> Array:
    return _zero_one(excess)


@wide
def _fisher(data: Data, settings: Settings) -> Array:
    w = settings["w"]
    origin = jax.lax.stop_gradient(data.x[data.heaviest()].wide())
    projected = Precise(data.offsets(origin) @ w.reshape(len(w), -1))
    moments = scatter_inside(dataclasses.replace(data, x=projected))
    if w.ndim == 1 and data.n_classes == 2:
        first, second = moments.means.wide()[:, 0]
        return (first - second) ** 2 / (moments.pooled()[0, 0] * moments.weights.wide().sum())
    return jnp.linalg.det(jnp.linalg.solve(moments.pooled(), moments.between()))
