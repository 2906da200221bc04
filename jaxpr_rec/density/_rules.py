"""Bandwidths chosen from the data."""

import math
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxpr_rec._core.checks import Check, one_of, positive, require, whole_number
from jaxpr_rec._core.precise import Precise, as_precise, float_type
from jaxpr_rec._core.report import Status, warn_unless_converged
from jaxpr_rec._core.wide import spoiled, wide
from jaxpr_rec._pairs.mixture import Mixture, make_mixture, require_two_rows
from jaxpr_rec._pairs.request import make_request
from jaxpr_rec._solve.descent import require_optimizer
from jaxpr_rec.density import _survey
from jaxpr_rec.density._descent import Options, descend
from jaxpr_rec.density._reference import effective_size, moments
from jaxpr_rec.density._survey import BY_MOMENTS, BY_QUARTILES, BY_SPECTRUM

_BY_DESCENT = ("likelihood", "least_squares")
_IN_CHUNKS = ("auto", *BY_MOMENTS, *BY_SPECTRUM)
_RULES = (*_IN_CHUNKS, *BY_QUARTILES, *_BY_DESCENT)
_STEPS = 500


def select_bandwidth(
    x: Any,
    rule: str = "auto",
    *,
    window: Any = "gaussian",
    radial: bool = False,
    weights: Any = None,
    log_weights: Any = None,
    counts: bool = False,
    matrix: bool = False,
    optimizer: Any = None,
    steps: int | None = None,
) -> Any:
    """A bandwidth for each axis, in the units of x, or a scalar for one feature.

    With σ the standard deviation of an axis and s = min(σ, IQR/1.34), the Gaussian window gets

        "auto":            for one feature the least integrated squared error, estimated from the spectrum without
                           its noise. For more, the greatest leave-one-out likelihood of a sample of the rows.
        "scott":           σ n^(-1/(d+4)), as in scipy
        "silverman":       σ (n (d+2)/4)^(-1/(d+4)), as in scipy
        "nrd0", "nrd":     0.9 s n^(-1/5) and 1.06 s n^(-1/5), as in R
        "sheather_jones":  the root of h = (2√π n ∫f''²)^(-1/5), where the estimate of f'' depends on h
        "sheather_jones_direct":  the same with a fixed estimate of f''
        "isj":             Botev's form of that equation, which assumes no normal density
        "likelihood":      the maximum of the mean of log p_-i(x_i), where p_-i leaves row i out
        "least_squares":   the minimum of ∫p² - 2 · the mean of p_-i(x_i)

    Any other window gets the bandwidth at which it has the same standard deviation. With weights, n is Kish's
    effective size (Σw)²/Σw², or Σw if `counts` says that they count repeated rows.

    Args:
        matrix: Return a full (d, d) matrix for `fit_parzen`'s `bandwidth_matrix`. It goes with "scott" and
            "silverman", which scale the covariance, and with the last two rules.
        optimizer: For the last two rules, an optax optimiser such as `optax.adam(0.05)` in place of L-BFGS.
        steps: The most steps that they may take: 500 by default.

    >>> print(f"{pr.density.select_bandwidth([1.0, 2.0, 3.0], 'scott'):.4f}")
    0.8027

    Scott (1992), Multivariate Density Estimation. Silverman (1986), Density Estimation for Statistics and Data
    Analysis. Sheather and Jones (1991), A reliable data-based bandwidth selection method for kernel density
    estimation. Chiu (1992), An automatic bandwidth selector for kernel density estimation. Botev, Grotowski and
    Kroese (2010), Kernel density estimation via diffusion.
    """
    one_of("rule", rule, _RULES)
    if matrix:
        one_of("With matrix=True, rule", rule, (*BY_MOMENTS, *_BY_DESCENT))
    if optimizer is not None or steps is not None:
        one_of("With optimizer or steps, rule", rule, _BY_DESCENT)
    require_optimizer(optimizer)
    mixture = make_mixture(x, window=window, radial=radial, weights=weights, log_weights=log_weights)
    steps = _STEPS if steps is None else whole_number("steps", steps)
    return by_rule(mixture, rule, counts, matrix=matrix, optimizer=optimizer, steps=steps).read()


def by_rule(
    mixture: Mixture, rule: str, counts: bool, *, matrix: bool = False, optimizer: Any = None, steps: int = _STEPS
) -> Precise:
    one_of("a bandwidth rule", rule, _RULES)
    factor, report = _window_factor(mixture), None
    if rule in _BY_DESCENT:
        require_two_rows(mixture)
        options = Options(rule, counts, matrix, optimizer, steps, float_type())
        root, report, *_ = descend(make_request(mixture, "auto", None), options=options)
        bandwidth, result = _from_root(mixture, root, factor=factor, is_matrix=matrix)
    elif (quick := _survey.without_compiling(mixture, rule)) is not None:
        bandwidth = result = as_precise(factor * quick, "bandwidth")
    else:
        bandwidth = result = _in_memory(mixture, rule=rule, counts=counts, factor=factor)
        result = _with_correlations(mixture, bandwidth) if matrix else result
    if report is not None:
        warn_unless_converged(report)
    require([spread_check(bandwidth)])
    return result


def by_rule_in_chunks(chunks: _survey.Chunks, rule: str, counts: bool) -> Any:
    """`by_rule` for the union of the chunks."""
    one_of("a bandwidth rule for a stream", rule, _IN_CHUNKS)
    bandwidth, last = _survey.in_chunks(chunks, rule, counts)
    bandwidth = _squeezed(_window_factor(last) * bandwidth)
    require([spread_check(as_precise(bandwidth, "bandwidth"))])
    return bandwidth


def spread_check(bandwidth: Precise) -> Check:
    complaint = (
        "x has no spread in column {row}, so no rule can set its bandwidth. Give a bandwidth, or drop the column."
    )
    return Check(Status.NO_SPREAD, complaint, positive, (bandwidth,))


def scheduled(mixture: Mixture, first: Precise, counts: bool) -> Precise:
    """h_N = h_1 / √N."""
    return _scheduled(mixture, first, counts=counts)


def _window_factor(mixture: Mixture) -> float:
    deviation = mixture.window.deviation(mixture.samples.shape[1])
    if not math.isfinite(deviation):
        raise ValueError("This window has no finite variance, so no rule can scale it. Give a bandwidth.")
    return 1 / deviation


def _squeezed(bandwidth: Any) -> Any:
    return bandwidth[0] if len(bandwidth) == 1 else bandwidth


@wide
def _scheduled(mixture: Mixture, first: Precise, *, counts: bool) -> Precise:
    return Precise(first.wide() / jnp.sqrt(effective_size(mixture, counts)))


@wide
def _in_memory(mixture: Mixture, *, rule: str, counts: bool, factor: float) -> Precise:
    return _checked(factor * _squeezed(_survey.in_memory(mixture, rule, counts)), mixture)


@wide
def _from_root(mixture: Mixture, root: Precise, *, factor: float, is_matrix: bool) -> tuple[Precise, Precise]:
    """The bandwidths to check, and the result."""
    lower = factor * root.wide()
    bandwidth = _checked(_squeezed(lower.diagonal()), mixture)
    return bandwidth, _checked(lower @ lower.T, mixture) if is_matrix else bandwidth


@wide
def _with_correlations(mixture: Mixture, bandwidth: Precise) -> Precise:
    points, shares = _survey.points_and_shares(mixture)
    scaled = (points - shares @ points) / moments(mixture)[1] * bandwidth.wide()
    return _checked((scaled.T * shares) @ scaled, mixture)


def _checked(bandwidth: Array, mixture: Mixture) -> Precise:
    """NaN for bad input, and for a column with no spread."""
    return spoiled(
        Precise(bandwidth * jnp.where(bandwidth.ndim == 2 or bandwidth > 0, 1, jnp.nan)), mixture.data_status
    )
