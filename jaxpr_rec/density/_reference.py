"""Rules that take the density for a normal one, and so need only its size and spread. For use inside `in_float64`."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxpr_rec._pairs.mixture import Mixture
from jaxpr_rec._pairs.problem import clean_samples, relative


def scott(deviation: Any, size: Any) -> Any:
    """From the root mean squares about the means."""
    return deviation * (size / (size - 1)) ** 0.5 * size ** (-1 / (len(deviation) + 4))


def silverman_factor(d: int) -> float:
    """The best bandwidth for a normal density, over Scott's."""
    return (4 / (d + 2)) ** (1 / (d + 4))


def effective_size(mixture: Mixture, counts: bool) -> Array:
    if not mixture.is_weighted:
        return jnp.float64(len(mixture.samples))
    if counts and mixture.weights is not None:
        return mixture.weights.wide().sum()
    if counts and mixture.log_weights is not None:
        return jnp.exp(mixture.log_weights.wide()).sum()
    weights = clean_samples(mixture)[1].linear
    return weights.sum() ** 2 / (weights**2).sum()


def moments(mixture: Mixture) -> tuple[Array, Array]:
    """Means, and root mean squares about them: exactly 0 for a constant column, and finite in any units."""
    samples, weights = clean_samples(mixture)
    anchor = samples.given[weights.heaviest(mixture)].parts()
    offsets = relative(samples.rows, lax.stop_gradient(anchor[0])) - sum(anchor[1:])
    # One pass is enough: the heaviest sample is within √n deviations of the mean, so little cancels.
    few = np.arange(0, len(offsets), -(-len(offsets) // 63))
    spread = jnp.abs(relative(samples.piece(lambda a: a[few]).rows, anchor[0]))
    unit = spread.max(
        axis=0, where=weights.live[few][:, None] if mixture.is_weighted else None, initial=0
    ) + 1e-16 * jnp.abs(anchor[0])
    unit = lax.stop_gradient(jnp.where(unit > 0, unit, 1))
    offsets = jnp.clip(offsets * (1 / unit), -1e150, 1e150)
    shares = weights.linear[:, None] if mixture.is_weighted else 1.0
    # A reduction of several arrays reads the samples in place, where one at a time would make float64 copies.
    first, second = _column_sums(shares * offsets, shares * offsets**2) / (
        jnp.sum(shares) if mixture.is_weighted else len(offsets)
    )
    return anchor[0] + unit * first, unit * jnp.sqrt(second - first**2)


@jax.custom_jvp
def _column_sums(a: Array, b: Array) -> Array:
    return jnp.stack(lax.reduce((a, b), (0.0, 0.0), lambda x, y: (x[0] + y[0], x[1] + y[1]), (0,)))


_column_sums.defjvp(lambda primals, tangents: (_column_sums(*primals), jnp.stack([t.sum(axis=0) for t in tangents])))
