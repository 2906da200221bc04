"""The least possible error between two Gaussian classes: exact when they share a covariance, and bounded otherwise."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.special import ndtr

from jaxpr_rec._core.precise import Precise, as_precise
from jaxpr_rec._core.settings import FINITE, FRACTION, POSITIVE, Settings, make_settings
from jaxpr_rec._core.wide import wide
from jaxpr_rec._solve.linalg import as_matrix, safe_sqrt
from jaxpr_rec._solve.quantiles import bisect
from jaxpr_rec.parametric._gaussian import covariance_setting


def bayes_error(means: Any, covariance: Any, priors: Any = None) -> Any:
    """P_1 Φ(-Δ/2 - t/Δ) + P_2 Φ(-Δ/2 + t/Δ), for the Mahalanobis distance Δ between the means and t = log(P_1/P_2).

    Args:
        means: (2, d), or (2,) for one feature.
        covariance: The one that the classes share, as a matrix, its diagonal or one variance.
        priors: (2,). Equal by default.

    >>> print(f"{pr.evaluate.bayes_error([0, 2], 1):.4f}")
    0.1587

    Fukunaga (1990), Introduction to statistical pattern recognition, chapter 3.
    """
    return _bayes_error(_settings(means, priors, None, covariance=covariance)).read()


def bhattacharyya_bound(means: Any, covariances: Any, priors: Any = None) -> Any:
    """√(P_1 P_2) ∫ √(p_1 p_2) dx, which is `chernoff_bound` at s = ½.

    >>> print(f"{pr.evaluate.bhattacharyya_bound([0, 2], [1, 1]):.4f}")
    0.3033

    Kailath (1967), The divergence and Bhattacharyya distance measures in signal selection.
    """
    return chernoff_bound(means, covariances, priors, s=0.5)


def chernoff_bound(means: Any, covariances: Any, priors: Any = None, *, s: Any = None) -> Any:
    """P_1^s P_2^(1 - s) ∫ p_1^s p_2^(1 - s) dx, which the Bayes error never exceeds.

    Args:
        means, priors: As in `bayes_error`.
        covariances: One for each class, in any of its forms.
        s: From 0 to 1. By default the one that gives the least bound.

    >>> print(f"{pr.evaluate.chernoff_bound([0, 2], [1, 9]):.4f}")
    0.3332

    Chernoff (1952), A measure of asymptotic efficiency for tests of a hypothesis based on the sum of observations.
    """
    if not isinstance(covariances, list | tuple):
        covariances = as_precise(covariances, "covariances")
    if getattr(covariances, "ndim", 1) == 0 or len(covariances) != 2:
        raise ValueError("covariances must hold one covariance for each of the two classes.")
    pair = {f"covariances[{k}]": covariances[k] for k in range(2)}
    return _chernoff_bound(_settings(means, priors, s, **pair)).read()


def _settings(means: Any, priors: Any, s: Any, **covariances: Any) -> Settings:
    means = as_precise(means, "means")
    if means.ndim not in (1, 2) or len(means) != 2 or 0 in means.shape:
        raise ValueError(f"means must have shape (2, d) or (2,), for two classes, but has shape {means.shape}.")
    means = means.reshape(2, -1)
    return make_settings(
        means=(means, FINITE, means.shape),
        priors=(priors, POSITIVE, (2,)),
        s=(s, FRACTION),
        **{name: covariance_setting(as_precise(value, name), means.shape[1]) for name, value in covariances.items()},
    )


def _gap_and_priors(settings: Settings) -> tuple[Array, Array]:
    priors = settings.get("priors", jnp.ones(2))
    return settings["means"][1] - settings["means"][0], priors / priors.sum()


def _measured(gap: Array, covariance: Array) -> tuple[Array, Array]:
    """The squared Mahalanobis length of the gap, and ½ log det of the covariance."""
    root = jnp.linalg.cholesky(covariance)
    return (jax.scipy.linalg.solve_triangular(root, gap, lower=True) ** 2).sum(), jnp.log(root.diagonal()).sum()


@wide
def _bayes_error(settings: Settings) -> Precise:
    gap, priors = _gap_and_priors(settings)
    distance = safe_sqrt(_measured(gap, as_matrix(settings["covariance"], len(gap)))[0])
    shifts = jnp.log(priors / priors[::-1]) / jnp.where(distance == 0, 1, distance)
    return Precise(jnp.where(distance == 0, priors.min(), priors @ ndtr(-distance / 2 - shifts)))


@wide
def _chernoff_bound(settings: Settings) -> Precise:
    gap, priors = _gap_and_priors(settings)
    first, second = (as_matrix(settings[f"covariances[{k}]"], len(gap)) for k in range(2))
    heights = jnp.log(priors[::-1]) + jnp.stack([_measured(gap, covariance)[1] for covariance in (first, second)])

    def log_bound(s: Array) -> Array:
        square, half_log_det = _measured(gap, (1 - s) * first + s * second)
        return (1 - s) * heights[0] + s * heights[1] - half_log_det - s * (1 - s) / 2 * square

    s = settings["s"]
    if s is None:  # it is convex, and at its least the change in s adds nothing to a first derivative
        s = bisect(lambda s: lax.stop_gradient(jax.grad(log_bound)(s)) > 0, jnp.zeros(()), jnp.ones(()), 40)
    return Precise(jnp.exp(log_bound(s)))
