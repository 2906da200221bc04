"""Bayes estimates of a Gaussian's parameters, in closed form from the moments."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxpr_rec._core.columns import keeps_columns, remembers_columns, require_same_columns
from jaxpr_rec._core.density import Density
from jaxpr_rec._core.precise import Precise, on_device, two_sum
from jaxpr_rec._core.pytree import pytree
from jaxpr_rec._core.report import FitReport
from jaxpr_rec._core.settings import FINITE, NOT_NEGATIVE, POSITIVE, Settings, make_settings
from jaxpr_rec._core.wide import wide
from jaxpr_rec._solve.linalg import as_matrix
from jaxpr_rec.parametric._gaussian import Elliptical, Gaussian, Student, covariance_setting
from jaxpr_rec.parametric._moments import Moments, as_moments, enough, require_fitted


@pytree
class Conjugate(Density):
    """A posterior that keeps its prior and the moments, so that updating it gives what one fit to all would.

    As a density it is the predictive one, p(x | samples).
    """

    of_mean: Elliptical  # the posterior density of μ
    predictive: Elliptical
    moments: Moments
    _prior: Settings

    _shown = ("mean", "report")

    @property
    def report(self) -> FitReport:
        return self.predictive.report

    @property
    def mean(self) -> Any:
        """The posterior mean of μ, (d,), which is its estimate under squared loss."""
        return self.of_mean.mean

    def logpdf(self, q: Any) -> Array:
        require_same_columns(self, q, "q")
        return self.predictive.logpdf(q)

    @keeps_columns
    def update(self, batch: Any, weights: Any = None) -> Any:
        """The posterior after one more sample, (d,), or a batch, (n, d)."""
        return self._of(self.moments.update(batch, weights), self._prior)

    @classmethod
    def _of(cls, found: Moments, prior: Settings) -> Any:
        of_mean, predictive, *more = cls._solve(found, prior)
        require_fitted(predictive.report)
        return cls(of_mean, predictive, found, prior, *more)

    @staticmethod
    def _solve(found: Moments, prior: Settings) -> tuple[Any, ...]:
        raise NotImplementedError


@pytree
class MeanPosterior(Conjugate):
    """Made by `fit_gaussian_mean`. `of_mean` and `predictive` are Gaussians."""

    @property
    def covariance(self) -> Any:
        """Of μ, (d, d). That of a new sample is `predictive.covariance`."""
        return self.of_mean._matrix()

    @staticmethod
    @wide
    def _solve(found: Moments, prior: Settings) -> tuple[Gaussian, Gaussian]:
        mean, shift, n = found._mean.wide(), found._rest.wide(), found._weight.wide()
        noise = as_matrix(prior["noise"], len(mean))
        if prior["prior_mean"] is None:
            spread, is_enough = noise / n, n > 0
        else:
            # The prior's share, as a ratio. One less the samples' share would round to 0 under a wide prior.
            before = as_matrix(prior["prior_covariance"], len(mean))
            share = jax.scipy.linalg.solve(n * before + noise, noise, assume_a="pos").T
            spread, is_enough = as_matrix(share @ before, len(mean)), jnp.bool(True)
            shift += share @ (prior["prior_mean"] - mean - shift)
        centre = two_sum(mean, shift)
        return enough((Gaussian._of(*centre, spread), Gaussian._of(*centre, spread + noise)), is_enough)


@pytree
class NormalInverseWishart(Conjugate):
    """Made by `fit_normal_inverse_wishart`. `of_mean` and `predictive` are Student densities."""

    _count: Precise
    _freedom: Precise
    _scale: Precise
    _covariance: Precise

    @property
    def count(self) -> Any:
        """κ_n."""
        return self._count.read()

    @property
    def freedom(self) -> Any:
        """ν_n."""
        return self._freedom.read()

    @property
    def scale(self) -> Any:
        """Ψ_n, (d, d)."""
        return self._scale.read()

    @property
    def covariance(self) -> Any:
        """The posterior mean of Σ, Ψ_n/(ν_n - d - 1). It is NaN while there is none."""
        return self._covariance.read()

    @staticmethod
    @wide
    def _solve(found: Moments, prior: Settings) -> tuple[Any, ...]:
        mean, rest, n, spread = (part.wide() for part in (found._mean, found._rest, found._weight, found._covariance))
        d, gap = len(mean), prior.get("prior_mean", mean) - mean - rest
        before = prior.get("prior_count", 0.0 if prior["prior_mean"] is None else 1.0)
        count, freedom = before + n, prior.get("prior_freedom", d + 2.0) + n
        scale = as_matrix(prior.get("prior_scale", spread.diagonal()), d)
        scale += n * spread + before * n / count * jnp.outer(gap, gap)
        centre, left = two_sum(mean, rest + before / count * gap), freedom - d + 1
        densities = [Student._of(*centre, scale * part / (count * left), Precise(left)) for part in (1, count + 1)]
        covariance = scale * jnp.where(left > 2, 1 / jnp.where(left > 2, left - 2, 1), jnp.nan)
        is_enough = (left > 0) & (count > 0) & ((n > 0) | (prior["prior_scale"] is not None))
        return enough((*densities, *map(Precise, (count, freedom, scale, covariance))), is_enough)


@remembers_columns
def fit_gaussian_mean(
    x: Any, noise: Any, *, weights: Any = None, prior_mean: Any = None, prior_covariance: Any = None
) -> MeanPosterior:
    """The posterior of μ, when x is N(μ, Σ) with Σ known and μ is N(μ_0, Σ_0).

    Σ_n⁻¹ = Σ_0⁻¹ + n Σ⁻¹ and μ_n = Σ_n (Σ_0⁻¹ μ_0 + n Σ⁻¹ m). A new sample is N(μ_n, Σ + Σ_n).

    Args:
        x: Samples, (n, d), or (n,) for one feature, or their `moments`. `no_moments` gives the prior.
        noise: Σ, as a matrix, its diagonal or one variance.
        weights: How many times each row counts.
        prior_mean, prior_covariance: μ_0 and Σ_0. Without them the prior is flat.

    >>> posterior = pr.parametric.fit_gaussian_mean([3.0], 1.0, prior_mean=0, prior_covariance=1).update(6.0)
    >>> print(posterior.mean.round(4), posterior.covariance.round(4))
    [3.] [[0.3333]]

    Duda and Hart (1973), Pattern classification and scene analysis, chapter 3.
    """
    if noise is None:
        raise ValueError("noise must be the covariance of x. If that is unknown, call fit_normal_inverse_wishart.")
    if (prior_mean is None) != (prior_covariance is None):
        raise ValueError("Give both prior_mean and prior_covariance, or neither for a flat prior.")
    found = as_moments(x, weights, diagonal=True)
    d = len(found._mean)
    prior = make_settings(
        noise=covariance_setting(noise, d),
        prior_mean=(prior_mean, FINITE, (), (d,)),
        prior_covariance=covariance_setting(prior_covariance, d),
    )
    return MeanPosterior._of(found, on_device(prior))


@remembers_columns
def fit_normal_inverse_wishart(
    x: Any,
    *,
    weights: Any = None,
    prior_mean: Any = None,
    prior_count: Any = None,
    prior_scale: Any = None,
    prior_freedom: Any = None,
) -> NormalInverseWishart:
    """The posterior of μ and Σ, when Σ is inverse Wishart (Ψ_0, ν_0) and μ given Σ is N(μ_0, Σ/κ_0).

    κ_n = κ_0 + n, ν_n = ν_0 + n, μ_n = (κ_0 μ_0 + n m)/κ_n and Ψ_n = Ψ_0 + S + (κ_0 n/κ_n)(m - μ_0)(m - μ_0)ᵀ,
    where S is the scatter. A new sample has Student's density with ν_n - d + 1 degrees of freedom.

    Args:
        x, weights: As in `fit_gaussian_mean`.
        prior_mean: μ_0. Without it the prior on μ is flat.
        prior_count: κ_0, the number of samples that μ_0 is worth. 1 by default.
        prior_scale: Ψ_0, as a matrix, its diagonal or one number. By default the variances of all the samples so
            far, which follow any units and give a proper density even when d > n.
        prior_freedom: ν_0. By default d + 2, which makes Ψ_0 the prior mean of Σ.

    >>> posterior = pr.parametric.fit_normal_inverse_wishart([1.0, 2.0, 6.0], prior_mean=3, prior_scale=2)
    >>> print(posterior.mean, posterior.covariance.round(4), posterior.predictive.freedom)
    [3.] [[4.]] 6.0

    Murphy (2007), Conjugate Bayesian analysis of the Gaussian distribution.
    """
    if prior_count is not None and prior_mean is None:
        raise ValueError("prior_count is the worth of prior_mean, and would be ignored without it.")
    found = as_moments(x, weights)
    d = len(found._mean)
    prior = make_settings(
        prior_mean=(prior_mean, FINITE, (), (d,)),
        prior_count=(prior_count, POSITIVE),
        prior_scale=covariance_setting(prior_scale, d),
        prior_freedom=(prior_freedom, NOT_NEGATIVE),
    )
    return NormalInverseWishart._of(found, on_device(prior))
