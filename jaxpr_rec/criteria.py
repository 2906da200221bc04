"""Criteria as plain functions of plain arrays, to embed in your own `jit`, `vmap` and `grad`."""

from typing import Any

from jax import Array

from jaxpr_rec._pairs.evaluate import evaluate
from jaxpr_rec._pairs.mixture import make_mixture

__all__ = ["parzen_log_sum"]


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
