"""Bandwidths that vary from sample to sample."""

import dataclasses
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxpr_rec._core.precise import Precise, on_device
from jaxpr_rec._core.settings import FRACTION, Settings, make_settings
from jaxpr_rec._core.wide import spoiled, wide
from jaxpr_rec._pairs.log_density import log_density
from jaxpr_rec._pairs.mixture import Mixture, make_mixture
from jaxpr_rec._pairs.problem import clean_samples
from jaxpr_rec._pairs.request import Queries, make_request
from jaxpr_rec.density._rules import by_rule


def adaptive_factors(
    x: Any,
    bandwidth: Any = "auto",
    *,
    sensitivity: Any = 0.5,
    window: Any = "gaussian",
    radial: bool = False,
    weights: Any = None,
    log_weights: Any = None,
    counts: bool = False,
) -> Any:
    """Abramson's factors for `fit_parzen(x, bandwidth, factors=...)`, which widen the windows where samples are sparse.

        λ_i = (p(x_i) / g)^(-sensitivity)

    p is the estimate with the fixed bandwidth, and g its weighted geometric mean over the samples. A row of zero
    weight gets 1. `sensitivity` is from 0 to 1, and the other arguments are those of `fit_parzen`.

    >>> print(pr.density.adaptive_factors([0, 0, 0, 0, 9], 1.0).round(2))
    [0.87 0.87 0.87 0.87 1.74]

    Abramson (1982), On bandwidth variation in kernel estimates: a square root law.
    """
    is_rule = isinstance(bandwidth, str)
    if bandwidth is None:
        raise ValueError("bandwidth must be numbers or the name of a rule, not None. The default is 'auto'.")
    options = {"window": window, "radial": radial, "weights": weights, "log_weights": log_weights}
    mixture = on_device(make_mixture(x, None if is_rule else bandwidth, **options))
    if is_rule:
        mixture = dataclasses.replace(mixture, bandwidth=by_rule(mixture, bandwidth, counts))
    return abramson(mixture, sensitivity).read()


def abramson(mixture: Mixture, sensitivity: Any = 0.5) -> Precise:
    settings = make_settings(sensitivity=(sensitivity, FRACTION))
    pilot = log_density(make_request(mixture, "auto", None), Queries(mixture.samples, None, _live(mixture)))
    return _factors(mixture, pilot.value, settings)


@wide
def _live(mixture: Mixture) -> Array:
    return clean_samples(mixture)[1].live


@wide
def _factors(mixture: Mixture, pilot: Precise, settings: Settings) -> Precise:
    weights = clean_samples(mixture)[1]
    logs = jnp.where(weights.live, pilot.wide()[:, 0], 0)
    centred = jnp.where(weights.live, logs - weights.linear @ logs / weights.linear.sum(), 0)
    return spoiled(Precise(jnp.exp(-settings["sensitivity"] * centred)), mixture.status())
