"""The dual of a support vector machine, and its conditions for an optimum. For use inside `in_float64`.

With β = y α it is: maximise y · β - βᵀKβ/2, with Σ β = 0 and each β in its own interval. Its slope is the residual
y - Kβ, and at the optimum no β that can rise has a larger residual than one that can fall.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.sparse.linalg import cg

from jaxpr_rec._core.report import Status
from jaxpr_rec._solve.driver import RUNNING, verdict

_ROUNDING = 1e-11  # a multiplier this near a bound, relatively, is at it


class Solution(NamedTuple):
    beta: Array
    residuals: Array
    steps: Array
    status: Array
    normal: Array | None = None  # w, from a solver that knows it better than Σ β x would


class Dual(NamedTuple):
    y: Array  # 1 or -1, and 0 in the rows that are absent
    costs: Array  # C times the weight: the most that α may be. It is infinite for a hard margin.

    @property
    def lower(self) -> Array:
        return jnp.where(self.y < 0, -self.costs, 0)

    @property
    def upper(self) -> Array:
        return jnp.where(self.y > 0, self.costs, 0)

    def pulls(self, beta: Array, residuals: Array) -> Array:
        """(2, n): what each β gains by rising and by falling, and -inf where it cannot."""
        return jnp.where(jnp.stack([beta < self.upper, beta > self.lower]), jnp.stack([residuals, -residuals]), -np.inf)

    def gap(self, beta: Array, residuals: Array) -> Array:
        """The worst violation of the Karush-Kuhn-Tucker conditions, in units of the decision value."""
        return self.pulls(beta, residuals).max(axis=1).sum().clip(0)

    def snapped(self, beta: Array) -> Array:
        """Rounding must not pass a multiplier off as free, because the free ones set the bias."""
        alpha = abs(beta)
        alpha = jnp.where(alpha <= _ROUNDING * jnp.minimum(self.costs, alpha.max()), 0, alpha)
        return self.y * jnp.where(alpha >= (1 - _ROUNDING) * self.costs, self.costs, alpha)

    def is_free(self, beta: Array) -> Array:
        return (beta > self.lower) & (beta < self.upper)

    def bias(self, beta: Array, residuals: Array) -> Array:
        """The mean residual of the free vectors. With none, the middle of the interval of optimal values."""
        is_free, ends = self.is_free(beta), self.pulls(beta, residuals).max(axis=1)
        middle = jnp.where((ends == -np.inf).any(), 0, (ends[0] - ends[1]) / 2)
        return jnp.where(is_free.any(), residuals.sum(where=is_free) / is_free.sum().clip(1), middle)

    def judged(self, beta: Array, residuals: Array, is_done: Array, square: Array, radius_square: Array) -> Array:
        """A step's status. The classes' convex hulls are at most 2|w|/Σα apart, where `square` is |w|²."""
        status = verdict(is_done, residuals.sum())
        hulls_meet = jnp.isinf(self.costs).any() & (square < radius_square * (1e-7 * abs(beta).sum()) ** 2)
        return jnp.where((status == RUNNING) & hulls_meet, Status.NOT_SEPARABLE, status).astype(jnp.int32)

    def with_slopes(
        self, beta: Array, moving: Callable[[Array], Array], fixed: Callable[[Array], Array]
    ) -> tuple[Array, Array]:
        """The optimal β and its residuals, with the derivatives that keep the free vectors on the margin.

        `moving` multiplies by K. `fixed` does so without K's derivatives, and only ever gets zeros off the free ones.
        """
        is_free = self.is_free(beta)

        def balanced(values: Array) -> Array:
            return jnp.where(is_free, values - values.sum(where=is_free) / is_free.sum().clip(1), 0)

        beta = jnp.where(is_free | (beta == 0), beta, self.y * jnp.where(jnp.isinf(self.costs), 0, self.costs))
        beta -= is_free * _slope_only(beta.sum()) / is_free.sum().clip(1)
        residuals = self.y - moving(beta)
        change = cg(lambda v: balanced(fixed(balanced(v))), balanced(_slope_only(residuals)), tol=1e-10)[0]
        return beta + balanced(change), residuals - fixed(balanced(change))


def _slope_only(value: Array) -> Array:
    return value - lax.stop_gradient(value)
