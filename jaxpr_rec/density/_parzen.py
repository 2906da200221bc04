"""The Parzen window estimate."""

import dataclasses
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxpr_rec._core.checks import one_of, whole_number
from jaxpr_rec._core.columns import remembers_columns, require_same_columns
from jaxpr_rec._core.density import Density
from jaxpr_rec._core.opaque import in_float64
from jaxpr_rec._core.precise import Precise, as_precise, on_device
from jaxpr_rec._core.pytree import describe, is_concrete, pytree, static
from jaxpr_rec._core.report import Report, Status
from jaxpr_rec._core.sizes import draws, exp
from jaxpr_rec._core.wide import first_fault, spoiled, wide
from jaxpr_rec._core.windows import Window
from jaxpr_rec._pairs.evaluate import Summer, evaluate, leave_one_out
from jaxpr_rec._pairs.log_density import log_density
from jaxpr_rec._pairs.mixture import Mixture, make_mixture
from jaxpr_rec._pairs.problem import clean_samples
from jaxpr_rec.density import _distribution, _draws, _slices
from jaxpr_rec.density._adaptive import abramson
from jaxpr_rec.density._domain import Domain, make_domain, unrolled
from jaxpr_rec.density._folding import Folded, fold
from jaxpr_rec.density._grid import Grid, make_grid
from jaxpr_rec.density._images import log_folded
from jaxpr_rec.density._rules import by_rule, scheduled, spread_check
from jaxpr_rec.density._survey import BY_MOMENTS, BY_QUARTILES


@pytree
class Parzen(Density):
    """A fitted Parzen estimate, made by `fit_parzen`."""

    _mixture: Mixture
    report: Report
    _domain: Domain | None = None
    _gains: tuple[jax.Array, ...] = ()
    _is_flat: bool = static(default=False)  # the samples came as (n,), and go back so

    @property
    def samples(self) -> Any:
        """The samples with all their digits: (n, d), or (n,) if they were given so."""
        samples = self._mixture.samples
        return (samples.reshape(len(samples)) if self._is_flat else samples).read()

    @property
    def weights(self) -> jax.Array:
        """The (n,) weights of the samples, scaled to add up to 1."""
        return _shares(self._mixture)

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
        require_same_columns(self, q, "q")
        return evaluate(self._mixture, q, method, tolerance, return_routes, self._summer)

    def pdf(self, q: Any, method: str = "auto", *, tolerance: Any = None, return_routes: bool = False) -> Any:
        """The exponential of `logpdf`, which is the one to use where densities are outside float32's range."""
        found = self.logpdf(q, method, tolerance=tolerance, return_routes=return_routes)
        return (exp(found[0]), found[1]) if return_routes else exp(found)

    def loo_logpdf(self, method: str = "auto", *, tolerance: Any = None, return_routes: bool = False) -> Any:
        """The log density at each sample from all the other rows, normalised by their weight. See `logpdf`.

        A row of zero weight that is not finite, or is outside the bounds, gets 0, so that a weighted sum of the
        result is right. With bounds, the other rows' mirror images keep the weights that the whole fit gave them.
        """
        return leave_one_out(self._mixture, method, tolerance, return_routes, self._summer)

    def grid(self, size: Any = 256, *, limits: Any = None, bandwidths: Any = None) -> Grid:
        """The density at the nodes of a regular grid, for up to three features, within 1e-4 of its peak.

        Args:
            size: Nodes along each axis: one number, or one for each axis.
            limits: The first and last node, as (low, high) or one such row for each axis. By default the grid
                covers the samples and the reach of the window beyond them, or up to a bound, or a whole period.
            bandwidths: Use each of these in place of the fitted one: (b,), or (b, d). `pdf` gains a first axis.
        """
        return make_grid(self._mixture, size, limits, bandwidths, None if self._domain is None else self._folded)

    def cdf(self, q: Any) -> jax.Array:
        """P(X ≤ q) on every axis at once, for queries as in `logpdf`. They may be infinite. A circle starts at 0.

        >>> print(f"{pr.density.fit_parzen([0.0], 1.0).cdf(1.96):.4f}")
        0.9750
        """
        require_same_columns(self, q, "q")
        return _distribution.cdf(self._folded, q)

    def probability(self, low: Any, high: Any) -> jax.Array:
        """P(low < X ≤ high) for boxes whose corners are shaped like queries, and broadcast. They may be infinite.

        On a periodic axis the range is the arc that runs upward from `low` to `high`, and at most a whole turn.

        >>> print(f"{pr.density.fit_parzen([0.0], 5.0, period=360).probability(355, 5):.4f}")
        0.6827
        """
        require_same_columns(self, low, "low")
        require_same_columns(self, high, "high")
        return _distribution.probability(self._folded, low, high)

    def quantile(self, p: Any) -> Any:
        """The q at which `cdf(q)` is p, for one feature. It is differentiable in p and in all that the fit was given.

        >>> print(f"{pr.density.fit_parzen([0.0], 1.0).quantile(0.975):.3f}")
        1.960
        """
        return _distribution.quantile(self._folded, p)

    def sample(self, key: jax.Array, n: int) -> Any:
        """n independent draws, shaped like `samples`. Those on a periodic axis run from 0 to the period."""
        return draws(_draws.sample, self._folded, key, whole_number("n", n, 0), is_flat=self._is_flat).read()

    def marginal(self, axes: Any) -> "Parzen":
        """The density of these axes, in this order, with the others integrated out."""
        return self._like(_slices.marginal(self._folded, axes), np.ndim(axes) == 0)

    def conditional(self, axes: Any, values: Any) -> "Parzen":
        """The density of the other axes, given that these axes have these values.

        >>> kde = pr.density.fit_parzen([[0.0, 1.0], [10.0, 5.0]], 1.0)
        >>> print(f"{kde.conditional(0, 10.0).quantile(0.5):.2f}")
        5.00
        """
        folded = _slices.conditional(self._folded, axes, values)
        return self._like(folded, folded.mixture.samples.shape[1] == 1)

    def entropy(self, size: int = 2**16) -> jax.Array:
        """-∫ p log p in nats, from at least `size` evenly spread draws, and at least one for each sample.

        >>> print(f"{pr.density.fit_parzen([0.0], 1.0).entropy():.3f}")
        1.419
        """
        return _draws.entropy(self._folded, whole_number("size", size))

    @property
    def _folded(self) -> Folded:
        return Folded(self._mixture, self._domain or Domain.open(self._mixture.samples.shape[1]), self._gains)

    @property
    def _summer(self) -> Summer:
        return log_density if self._domain is None else partial(log_folded, self._folded)

    def _like(self, folded: Folded, is_flat: bool) -> "Parzen":
        report = Report(first_fault(self.report.status, folded.mixture.data_status))
        return Parzen(folded.mixture, report, None if folded.domain.is_open else folded.domain, folded.gains, is_flat)

    def __repr__(self) -> str:
        samples = self._mixture.samples
        return f"Parzen({self.window}, samples={list(samples.shape)}, bandwidth={describe(self.bandwidth)})"


@remembers_columns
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
    bounds: Any = None,
    period: Any = None,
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
        factors: One for each row, by which that sample's bandwidth is multiplied, or "abramson" for
            factors in proportion to 1/√p at the samples.
        bandwidth_matrix: H in place of `bandwidth`, in squared units: u = L⁻¹(q - x_j) with H = L Lᵀ by Cholesky.
            H = diag(h²) is the bandwidth h, and a Gaussian window's covariance is H.
        schedule: Take `bandwidth` as h_1, and use h_1/√N for N samples.
        bounds: (low, high) for every axis, or one such pair or None for each. None or an infinity leaves a side open.
            The estimate is 0 outside, has mass 1 inside, and is unbiased to first order up to the bound.
        period: One for every axis, or a number or None for each. Samples and queries may lie in any turn.

    >>> import jaxpr_rec as pr
    >>> print(f"{pr.density.fit_parzen([2, 2, 2], 1.0).pdf(2):.5f}")
    0.39894
    >>> print(f"{pr.density.fit_parzen([359], 5.0, period=360).pdf(1):.5f}")
    0.07365

    Parzen (1962), On estimation of a probability density function and mode.
    """
    rule = bandwidth if isinstance(bandwidth, str) else None
    if bandwidth_matrix is None and bandwidth is None:
        raise ValueError("bandwidth must be numbers or the name of a rule, not None. The default is 'auto'.")
    if bandwidth_matrix is not None and rule not in (None, "auto"):
        raise ValueError("Give a bandwidth rule or bandwidth_matrix, not both.")
    if schedule and (rule is not None or bandwidth is None):
        raise ValueError("schedule=True divides h_1 by √N, so give h_1 as numbers in bandwidth.")
    is_adaptive = isinstance(factors, str)
    if is_adaptive:
        one_of("a rule for factors", factors, ("abramson",))
    x = as_precise(x, "x")
    mixture = make_mixture(
        x,
        bandwidth if rule is None else None,
        window=window,
        radial=radial,
        weights=weights,
        log_weights=log_weights,
        factors=None if is_adaptive else factors,
        bandwidth_matrix=bandwidth_matrix,
    )
    mixture, domain = on_device(make_domain(mixture, bounds, period))
    is_by_rule = rule is not None and bandwidth_matrix is None
    if is_by_rule:
        mixture = dataclasses.replace(mixture, bandwidth=_by_rule(mixture, domain, bandwidth, counts))
    if schedule:
        mixture = dataclasses.replace(mixture, bandwidth=scheduled(mixture, mixture.bandwidth, counts))
    if is_adaptive:
        mixture = dataclasses.replace(mixture, factors=abramson(mixture))
    gains = () if domain is None else fold(mixture, domain).gains
    # Concrete input has passed every check by now.
    status = np.int32(Status.OK) if is_concrete((mixture, domain)) else _status(mixture, domain, is_by_rule)
    return Parzen(mixture, Report(status), domain, gains, x.ndim == 1)


def _by_rule(mixture: Mixture, domain: Domain | None, rule: str, counts: bool) -> Precise:
    is_softened = rule not in (*BY_MOMENTS, *BY_QUARTILES) and not counts
    if domain is not None and (is_softened or domain.circles):
        mixture = dataclasses.replace(mixture, samples=unrolled(mixture, domain, is_softened=is_softened))
    return by_rule(mixture, rule, counts)


@wide
def _shares(mixture: Mixture) -> jax.Array:
    weights = clean_samples(mixture)[1].linear
    return spoiled(weights / weights.sum(), mixture.data_status)


@partial(jax.jit, static_argnums=2)
def _status(mixture: Mixture, domain: Domain | None, is_by_rule: bool) -> jax.Array:
    def status(inputs: tuple[Mixture, Domain | None]) -> jax.Array:
        mixture, domain = inputs
        widths = [] if domain is None else domain.width_checks(mixture)
        if not is_by_rule or mixture.bandwidth is None:
            return mixture.status(*widths)
        return dataclasses.replace(mixture, bandwidth=None).status(spread_check(mixture.bandwidth), *widths)

    return in_float64(status, (mixture, domain), out=jax.ShapeDtypeStruct((), jnp.int32))
