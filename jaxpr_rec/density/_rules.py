"""Bandwidths from the size and the spread of the data."""

import math
from collections.abc import Iterable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxpr_rec._core.checks import Check, one_of, positive, require
from jaxpr_rec._core.opaque import in_float64
from jaxpr_rec._core.precise import Precise, as_precise, float_type, pack
from jaxpr_rec._core.report import Status
from jaxpr_rec._pairs.mixture import Mixture, make_mixture
from jaxpr_rec._pairs.problem import clean_samples, relative

# The Gaussian window's bandwidth is this, given d, times the standard deviation times n^(-1/(d+4)).
_FACTORS = {
    "auto": lambda d: 1.0,
    "scott": lambda d: 1.0,
    "silverman": lambda d: (4 / (d + 2)) ** (1 / (d + 4)),
}


def select_bandwidth(
    x: Any,
    rule: str = "auto",
    *,
    window: Any = "gaussian",
    radial: bool = False,
    weights: Any = None,
    log_weights: Any = None,
    counts: bool = False,
) -> Any:
    """A bandwidth for each axis, in the units of x, or a scalar for one feature.

    With σ_k the standard deviation of axis k, the Gaussian window gets

        "scott", and "auto":  h_k = σ_k n^(-1/(d+4))
        "silverman":          h_k = σ_k (n (d+2)/4)^(-1/(d+4))

    Any other window gets the bandwidth at which it has the same standard deviation. With weights, n is Kish's
    effective size (Σw)²/Σw², or Σw if `counts` says that they count repeated rows. Both rules suit data with one
    mode and oversmooth others: `sweep` chooses from the data.

    >>> import jaxpr_rec as pr
    >>> print(f"{pr.density.select_bandwidth([1.0, 2.0, 3.0], 'scott'):.4f}")
    0.8027

    Scott (1992), Multivariate Density Estimation. Silverman (1986), Density Estimation for Statistics and
    Data Analysis.
    """
    mixture = make_mixture(x, window=window, radial=radial, weights=weights, log_weights=log_weights)
    return by_rule(mixture, rule, counts).read()


def by_rule(mixture: Mixture, rule: str, counts: bool) -> Precise:
    bandwidth = _by_rule(mixture, _factor(mixture, rule), counts)
    require([spread_check(bandwidth)])
    return bandwidth


def by_rule_in_chunks(chunks: Iterable[tuple[Mixture, float]], rule: str, counts: bool) -> Any:
    """`by_rule` for the union of mixtures, each given with the log of its weight."""
    found = [
        (_factor(mixture, rule), log_weight, *(np.asarray(part.read()) for part in _summary(mixture)))
        for mixture, log_weight in chunks
    ]
    factors, log_weights, sizes, means, deviations = map(np.array, zip(*found))
    log_total = np.logaddexp.reduce(log_weights)
    shares = np.exp(log_weights - log_total)
    offsets = means - means[0]
    offsets -= shares @ offsets
    deviation = np.hypot.reduce(np.sqrt(shares)[:, None] * np.hypot(deviations, offsets), axis=0)
    with np.errstate(divide="ignore", invalid="ignore"):
        bandwidth = _bandwidth(factors[0], deviation, np.exp(log_total) if counts else 1 / (shares**2 / sizes).sum())
    require([spread_check(as_precise(bandwidth, "bandwidth"))])
    return bandwidth


def _factor(mixture: Mixture, rule: str) -> float:
    one_of("a bandwidth rule", rule, _FACTORS)
    d = mixture.samples.shape[1]
    deviation = mixture.window.deviation(d)
    if not math.isfinite(deviation):
        raise ValueError("This window has no finite variance, so no rule can scale it. Give a bandwidth.")
    return _FACTORS[rule](d) / deviation


def _bandwidth(factor: float, deviation: Any, size: Any) -> Any:
    d = len(deviation)
    bandwidth = factor * deviation * (size / (size - 1)) ** 0.5 * size ** (-1 / (d + 4))
    return bandwidth[0] if d == 1 else bandwidth


def spread_check(bandwidth: Precise) -> Check:
    complaint = (
        "x has no spread in column {row}, so no rule can set its bandwidth. Give a bandwidth, or drop the column."
    )
    return Check(Status.NO_SPREAD, complaint, positive, (bandwidth,))


@partial(jax.jit, static_argnums=2)
def scheduled(mixture: Mixture, first: Precise, counts: bool) -> Precise:
    """h_N = h_1 / √N."""
    dtype = float_type()
    return in_float64(lambda both: pack(both[1].wide() / jnp.sqrt(_size(both[0], counts)), dtype), (mixture, first))


@partial(jax.jit, static_argnums=(1, 2))
def _by_rule(mixture: Mixture, factor: float, counts: bool) -> Precise:
    dtype = float_type()
    return in_float64(lambda given: pack(_bandwidth(factor, _moments(given)[1], _size(given, counts)), dtype), mixture)


@jax.jit
def _summary(mixture: Mixture) -> list[Precise]:
    """The effective size, the means and the deviations."""
    dtype = float_type()
    return in_float64(lambda given: [pack(a, dtype) for a in (_size(given, False), *_moments(given))], mixture)


def _size(mixture: Mixture, counts: bool) -> Array:
    if not mixture.is_weighted:
        return jnp.float64(len(mixture.samples))
    if counts and mixture.weights is not None:
        return mixture.weights.wide().sum()
    if counts and mixture.log_weights is not None:
        return jnp.exp(mixture.log_weights.wide()).sum()
    weights = clean_samples(mixture)[1].linear
    return weights.sum() ** 2 / (weights**2).sum()


def _moments(mixture: Mixture) -> tuple[Array, Array]:
    """Means, and root mean squares about them: exactly 0 for a constant column, and finite in any units."""
    samples, weights = clean_samples(mixture)
    anchor = samples.given[jnp.argmax(weights.live_logs) if mixture.is_weighted else 0].parts()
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
