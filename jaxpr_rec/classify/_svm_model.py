"""What a fitted support vector machine holds, and its decision values."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxpr_rec._core.precise import Precise
from jaxpr_rec._core.pytree import is_concrete, pytree
from jaxpr_rec._core.report import FitReport, Report
from jaxpr_rec._core.wide import by_rows
from jaxpr_rec._pairs.kernels import Kernel, in_tiles, kernel_sums
from jaxpr_rec._solve.scatter import Frame
from jaxpr_rec.classify._contests import class_pairs, voted
from jaxpr_rec.classify._decision import as_pair
from jaxpr_rec.classify._linear import Linear
from jaxpr_rec.classify._model import Classifier


@pytree
class SVMReport(FitReport):
    """`steps` and `gap` are the largest over the pairs of classes."""

    gap: Any = None  # the worst violation of the conditions for an optimum, in units of the decision value


class Expansion(NamedTuple):
    """g(x) = Σ β K(x_i, x) + bias for each pair of classes. Its methods are for use inside `in_float64`."""

    kernel: Kernel
    frame: Frame
    beta: Precise  # (c - 1, n): each row's against each other class in turn, positive if that class comes before it
    classes: Array  # (n,): the class of each row
    bias: Precise  # (pairs,)
    normals: Precise | None  # (pairs, d): Σ β x_i, for the linear kernel
    is_present: Array  # (c,)
    tolerance: Array

    def decisions(self, samples: Precise | None, q: Array) -> Array:
        """(m, pairs), for queries in the frame."""
        if self.normals is not None:
            return q @ self.normals.wide().T + self.bias.wide()
        assert samples is not None
        beta, queries, c = self.beta.wide(), in_tiles(q.T), len(self.is_present)
        is_support = (beta != 0).any(axis=0)
        x = jnp.where(is_support[:, None], self.frame.of(_where(is_support, samples)), 0)
        allowed = self.tolerance / 2 if self.beta.bits is not None else None  # float64 users get no float32

        def sums(used: Array) -> Array:
            return kernel_sums(self.kernel, queries, x, beta * used, used & is_support, allowed)[:, : len(q)]

        if c == 2:
            return sums(is_support).T + self.bias.wide()
        # Each kernel value is computed once, and serves all the contests of its sample's class.
        of_class = lax.map(lambda k: sums(self.classes == k), jnp.arange(c))
        first, second = class_pairs(c).T
        return (of_class[first, second - 1] + of_class[second, first]).T + self.bias.wide()


@pytree
class SVM(Classifier):
    """A support vector machine for each pair of classes, in the order of `pairs`."""

    margin: Array  # (pairs,): 1/|w|, the distance from the boundary to either edge of the margin, in feature space
    objective: Array  # (pairs,): the dual's Σ α - |w|²/2, which at the optimum is the primal's
    _expansion: Expansion
    _samples: Precise

    @property
    def n_features(self) -> int:
        return self._samples.shape[-1]

    @property
    def pairs(self) -> np.ndarray:
        """The places in `classes` of the two sides of each machine: (0, 1), (0, 2), ..., (1, 2), ..."""
        return class_pairs(self._expansion.is_present.shape[-1])

    @property
    def multipliers(self) -> Any:
        """α, (c - 1, n): each training row's against each of the other classes, in their order."""
        return abs(self._expansion.beta.read())

    @property
    def is_support(self) -> Any:
        """Which training rows have a positive multiplier."""
        return (self.multipliers > 0).any(axis=-2)

    @property
    def support(self) -> np.ndarray:
        """The indices of the support vectors among the training rows."""
        if not is_concrete(self._expansion) or np.ndim(self.report.status):
            raise ValueError("The number of support vectors is no fixed shape. Under jit or vmap, use is_support.")
        return np.flatnonzero(self.is_support)

    @property
    def support_vectors(self) -> np.ndarray:
        return np.asarray(self._samples.read())[self.support]

    @property
    def gamma(self) -> Any:
        """The γ that was used, or None for a kernel that has none."""
        has_gamma = self._expansion.kernel.form in ("rbf", "poly", "sigmoid")
        return self._expansion.frame.scale.read()[..., 0] ** 2 if has_gamma else None

    @property
    def bias(self) -> Any:
        """b in g(x) = Σ y α K(x_i, x) + b, (pairs,)."""
        expansion = self._expansion
        if expansion.normals is None:
            return expansion.bias.read()
        return expansion.bias.read() - (expansion.normals.read() * expansion.frame.origin.read()[..., None, :]).sum(-1)

    def decisions(self, x: Any) -> Array:
        """g(x) of each machine, (m, pairs). It is positive for the second class, and ±1 on the edges of the margin."""
        rows, shape = self._rows(x)
        return _evaluate(self._essentials(), rows, vote=False).reshape(*shape, len(self.margin))

    def hyperplane(self, pair: tuple[int, int] | None = None) -> Linear:
        """For the linear kernel: the machine of two places in `classes`, as a classifier of those two."""
        expansion, c = self._expansion, len(self._labels)
        if expansion.normals is None:
            raise ValueError("Only kernel='linear' gives a hyperplane in the space of x.")
        places = sorted(as_pair(pair, c))
        row = class_pairs(c).tolist().index(places)
        weights = jax.tree.map(_as_two_rows, expansion.bias[row : row + 1], expansion.normals[row])
        labels = type(self._labels).of(self.classes[places])
        return Linear(Report(self.report.status), expansion.frame, weights, _labels=labels)

    def _scores(self, x: Precise) -> Array:
        return _evaluate(self._essentials(), x, vote=True)

    def _essentials(self) -> tuple[Expansion, Precise | None]:
        return self._expansion, self._samples if self._expansion.normals is None else None


@pytree
class LinearSVM(SVM, Linear):
    """With two classes and the linear kernel, a support vector machine is also a `Linear` classifier."""


@by_rows
def _evaluate(model: tuple[Expansion, Precise | None], x: Precise, *, vote: bool) -> Array:
    expansion, samples = model
    q = expansion.frame.of(x)
    decisions = expansion.decisions(samples, q)
    return voted(decisions, expansion.is_present) if vote else decisions


def _where(is_kept: Array, rows: Precise) -> Precise:
    """Zeros in place of the other rows, which may hold NaN."""
    return jax.tree.map(lambda a: jnp.where(is_kept, a.T, 0).T, rows)


def _as_two_rows(bias: Array, normal: Array) -> Array:
    row = jnp.concatenate([bias, normal])
    return jnp.stack([jnp.zeros_like(row), row])
