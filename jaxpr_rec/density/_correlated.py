"""The probability of a box under Gaussian windows with a full covariance. For use inside `in_float64`.

Genz (1992), Numerical computation of multivariate normal probabilities.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.special import ndtr, ndtri

from jaxpr_rec.density._domain import kronecker
from jaxpr_rec.density._folding import Frame

_NODES, _LEAST_FOR_EACH_SAMPLE, _AT_ONCE = 2**20, 16, 2**16


def masses(frame: Frame, matrix: Array, shares: Array, starts: Array, ends: Array) -> Array:
    """For boxes with (d, m) corners. Each axis's mass is exact given the earlier axes, which take even draws."""
    d, n = frame.centres.shape
    root = jnp.linalg.cholesky(matrix / frame.bandwidth / frame.bandwidth[:, None])
    count = max(_LEAST_FOR_EACH_SAMPLE, _NODES // n)
    steps, shifts = kronecker(2 * d).reshape(2, d)
    steps[0] = 1 / count

    def of_box(box: tuple[Array, Array]) -> Array:
        low, high = (((corner[:, None] - frame.centres) / frame.widths).clip(-50, 50) for corner in box)

        @jax.checkpoint
        def at_node(node: Array) -> Array:
            # Folding makes the integrand periodic, and each sample's own shift makes their errors cancel.
            chances = abs((steps[:, None] * node + shifts[:, None] * jnp.arange(0.5, n)) % 1 * 2 - 1)
            mass, drawn = shares, jnp.zeros((d, n))
            for k in range(d):
                a, b = ((side[k] - drawn[k]) / root[k, k] for side in (low, high))
                sign = jnp.where(a + b > 0, -1, 1)  # the lower tail keeps its digits
                first, width = ndtr(sign * a), ndtr(sign * b) - ndtr(sign * a)
                mass *= sign * width
                drawn += root[:, k, None] * sign * ndtri((first + chances[k] * width).clip(1e-300, 1 - 1e-16))
            return mass.sum()

        return lax.map(at_node, jnp.arange(count), batch_size=min(count, max(1, _AT_ONCE // n))).mean()

    return lax.map(of_box, (starts.T, ends.T))
