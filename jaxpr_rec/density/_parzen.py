"""The Parzen window estimate."""

import dataclasses
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxpr_rec._core.opaque import in_float64
from jaxpr_rec._core.precise import on_device
from jaxpr_rec._core.pytree import describe, is_concrete, pytree
from jaxpr_rec._core.report import Report, Status
from jaxpr_rec._core.windows import Window
from jaxpr_rec._pairs.evaluate import evaluate, leave_one_out
from jaxpr_rec._pairs.mixture import Mixture, make_mixture
from jaxpr_rec.density._grid import Grid, make_grid
from jaxpr_rec.density._rules import by_rule, scheduled, spread_check


@pytree
class Parzen:
    """A fitted Parzen estimate, made by `fit_parzen`."""

    _mixture: Mixture
    report: Report

    @property
    def bandwidth(self) -> Any:
        """h in the data's units: a scalar, or one for each axis. For a matrix, the roots of its diagonal."""
        if self._mixture.bandwidth is None:
            return self.bandwidth_matrix.diagonal(0, -2, -1) ** 0.5
        return self._mixture.bandwidth.read()

    @property
    def bandwidth_matrix(self) -> Any:
        """The matrix that the fit was given, or None."""
        return None if self._mixture.matrix is None else self._mixture.matrix.read()

    @property
    def window(self) -> Window:
        return self._mixture.window

    def logpdf(self, q: Any, method: str = "auto", *, tolerance: Any = None, return_routes: bool = False) -> Any:
        """The log density at each query, within tolerance · (1 + |value|/10) of the exact sum.

        Args:
            q: Queries, (m, d), or (m,) for one feature. Any leading axes, or none, give a result of that shape.
            method: "auto" takes the cheapest way that keeps the bound at each query. "exact" sums all pairs.
            tolerance: From 1e-5 to 1, and 1e-4 by default. With `jax_enable_x64`: from 1e-12, 1e-10 by default,
                and the bound is tolerance · (1 + |value|/100).
            return_routes: Return `(values, Routes)`, which counts the queries that each way settled.
        """
        return evaluate(self._mixture, q, method, tolerance, return_routes)

    def pdf(self, q: Any, method: str = "auto", *, tolerance: Any = None, return_routes: bool = False) -> Any:
        """The exponential of `logpdf`, which is the one to use where densities are outside float32's range."""
        found = self.logpdf(q, method, tolerance=tolerance, return_routes=return_routes)
        return (jnp.exp(found[0]), found[1]) if return_routes else jnp.exp(found)

    def loo_logpdf(self, method: str = "auto", *, tolerance: Any = None, return_routes: bool = False) -> Any:
        """The log density at each sample from all the other rows, normalised by their weight. See `logpdf`.

        A row of zero weight that is not finite gets 0, so that a weighted sum of the result is right.
        """
        return leave_one_out(self._mixture, method, tolerance, return_routes)

    def grid(self, size: Any = 256, *, limits: Any = None, bandwidths: Any = None) -> Grid:
        """The density at the nodes of a regular grid, for up to three features, within 1e-4 of its peak.

        Args:
            size: Nodes along each axis: one number, or one for each axis.
            limits: The first and last node, as (low, high) or one such row for each axis. By default the grid
                covers the samples and the reach of the window beyond them.
            bandwidths: Use each of these in place of the fitted one: (b,), or (b, d). `pdf` gains a first axis.
        """
        return make_grid(self._mixture, size, limits, bandwidths)

    def __repr__(self) -> str:
        samples = self._mixture.samples
        return f"Parzen({self.window}, samples={list(samples.shape)}, bandwidth={describe(self.bandwidth)})"


def fit_parzen(
    x: Any,
    bandwidth: Any = "auto",
    *,
    window: Any = "gaussian",
    radial: bool = False,
    weights: Any = None,
    log_weights: Any = None,
    counts: bool = False,
    factors: Any = None,
    bandwidth_matrix: Any = None,
    schedule: bool = False,
) -> Parzen:
    """Fit p(q) = Σ_j w_j φ((q - x_j)/h) / (Σ_j w_j · Π h).

    Args:
        x: Samples, (n, d), or (n,) for one feature.
        bandwidth: h in the units of x, as a scalar or one for each axis, or a rule of `select_bandwidth`.
        window: "gaussian", "box", "exponential", "triangular", "epanechnikov", "biweight", "triweight", "cosine",
            or your own elementwise function (see `custom_window`).
        radial: Use φ(|u|), and not the product of φ over the axes.
        weights: One for each row. A row of zero weight is absent, even if it holds NaN.
        log_weights: Their logs, in place of `weights`.
        counts: The weights count repeated rows. It matters only to a rule and to `schedule`.
        factors: One for each row, by which that sample's bandwidth is multiplied.
        bandwidth_matrix: H in place of `bandwidth`, in squared units: u = L⁻¹(q - x_j) with H = L Lᵀ by Cholesky.
            H = diag(h²) is the bandwidth h, and a Gaussian window's covariance is H.
        schedule: Take `bandwidth` as h_1, and use h_1/√N for N samples.

    >>> import jaxpr_rec as pr
    >>> print(f"{pr.density.fit_parzen([2, 2, 2], 1.0).pdf(2):.5f}")
    0.39894

    Parzen (1962), On estimation of a probability density function and mode.
    """
    rule = bandwidth if isinstance(bandwidth, str) else None
    if bandwidth_matrix is None and bandwidth is None:
        raise ValueError("bandwidth must be numbers or the name of a rule, not None. The default is 'auto'.")
    if bandwidth_matrix is not None and rule not in (None, "auto"):
        raise ValueError("Give a bandwidth rule or bandwidth_matrix, not both.")
    if schedule and (rule is not None or bandwidth is None):
        raise ValueError("schedule=True divides h_1 by √N, so give h_1 as numbers in bandwidth.")
    mixture = make_mixture(
        x,
        bandwidth if rule is None else None,
        window=window,
        radial=radial,
        weights=weights,
        log_weights=log_weights,
        factors=factors,
        bandwidth_matrix=bandwidth_matrix,
    )
    mixture = on_device(mixture)
    is_by_rule = rule is not None and bandwidth_matrix is None
    if is_by_rule:
        mixture = dataclasses.replace(mixture, bandwidth=by_rule(mixture, bandwidth, counts))
    if schedule:
        mixture = dataclasses.replace(mixture, bandwidth=scheduled(mixture, mixture.bandwidth, counts))
    # Concrete input has passed every check by now.
    return Parzen(mixture, Report(np.int32(Status.OK) if is_concrete(mixture) else _status(mixture, is_by_rule)))


@partial(jax.jit, static_argnums=1)
def _status(mixture: Mixture, is_by_rule: bool) -> jax.Array:
    def status(mixture: Mixture) -> jax.Array:
        if not is_by_rule or mixture.bandwidth is None:
            return mixture.status()
        return dataclasses.replace(mixture, bandwidth=None).status(spread_check(mixture.bandwidth))

    return in_float64(status, mixture, out=jax.ShapeDtypeStruct((), jnp.int32))
