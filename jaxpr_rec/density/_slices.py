"""Marginal and conditional densities, which are Parzen estimates on fewer axes with other weights."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxpr_rec._core.checks import Check, require
from jaxpr_rec._core.data import rows_check
from jaxpr_rec._core.precise import Precise, as_precise
from jaxpr_rec._core.pytree import is_concrete
from jaxpr_rec._core.report import Status
from jaxpr_rec._core.wide import first_fault, wide
from jaxpr_rec._core.windows import GAUSSIAN
from jaxpr_rec._pairs.problem import Weights
from jaxpr_rec.density._folding import Folded, Frame


def marginal(folded: Folded, axes: Any) -> Folded:
    kept = _as_axes(folded, axes, "marginal")
    if all(k in kept for k, _ in folded.domain.walls):
        return _only(folded, kept)
    return _only(folded, kept, weights=None, log_weights=_integrated(folded, kept=kept))


def conditional(folded: Folded, axes: Any, values: Any) -> Folded:
    given, d = _as_axes(folded, axes, "conditional"), folded.mixture.samples.shape[1]
    if len(given) == d:
        raise ValueError("conditional on every axis leaves no density. Leave an axis out of axes, or call pdf.")
    values = as_precise(values, "values")
    if values.ndim > 1 or math.prod(values.shape) != len(given):
        raise ValueError(
            f"values must have one entry for each of the {len(given)} axes, but has shape {values.shape}. "
            "Use vmap for many."
        )
    values = values.reshape(1, len(given))
    require([rows_check(Status.BAD_QUERIES, "values", values)])
    kept = tuple(k for k in range(d) if k not in given)
    log_weights, status, moved = _at(folded, _only(folded, given), values, given=given, kept=kept)
    complaint = "The density is zero at these values, so it has no conditional there. Choose values nearer the samples."
    require([Check(Status.BAD_QUERIES, complaint, lambda status: status != Status.BAD_QUERIES, (Precise(status),))])
    return _only(folded, kept, weights=None, log_weights=log_weights, data_status=status, **moved)


def _as_axes(folded: Folded, axes: Any, name: str) -> tuple[int, ...]:
    mixture, d = folded.mixture, folded.mixture.samples.shape[1]
    if mixture.window.radial or (mixture.matrix is not None and mixture.window is not GAUSSIAN and d > 1):
        given = "radial=True" if mixture.window.radial else "bandwidth_matrix"
        raise ValueError(f"With {given} a {name} has another window, unless it is the Gaussian. Use that window.")
    found = np.atleast_1d(axes) if is_concrete(axes) else np.zeros(0)
    is_valid = found.dtype.kind in "iu" and found.ndim == 1 and ((found >= -d) & (found < d)).all()
    if not is_valid or not 0 < len(found) == len(set(found % d)):
        raise ValueError(f"axes must be one or more different axes from 0 to {d - 1}, not traced, but is {axes!r}.")
    return tuple(map(int, found % d))


def _only(folded: Folded, axes: tuple[int, ...], **changes: Any) -> Folded:
    """The same samples on these axes alone."""
    mixture, index, domain = folded.mixture, np.array(axes), folded.domain.only(axes)
    is_shared = mixture.bandwidth is None or mixture.bandwidth.shape in ((), (1,))
    picked = {
        "samples": jax.tree.map(lambda a: a[:, index], mixture.samples),
        "bandwidth": mixture.bandwidth if is_shared else mixture.bandwidth[index if len(axes) > 1 else axes[0]],
        "matrix": jax.tree.map(lambda a: a[index][:, index], mixture.matrix),
    }
    gains = dict(zip(folded.domain.walls, folded.gains))
    kept = tuple(gains[axes[k], inward] for k, inward in domain.walls)
    return Folded(dataclasses.replace(mixture, **picked | changes), domain, kept)


def _logs(weights: Weights) -> Array:
    return jnp.where(weights.live, weights.logs + jnp.log(jnp.where(weights.live, weights.gains, 1)), -jnp.inf)


@wide
def _integrated(folded: Folded, *, kept: tuple[int, ...]) -> Precise:
    frame = Frame(folded)
    return Precise(_logs(frame.kept([k for k in range(len(frame.centres)) if k not in kept])))


@wide
def _at(
    folded: Folded, known: Folded, values: Precise, *, given: tuple[int, ...], kept: tuple[int, ...]
) -> tuple[Precise, Array, dict[str, Precise]]:
    """The log-weights, the status, and with a matrix the samples and the matrix too."""
    frame, moved = Frame(known), {}
    logs, gains, point = frame.weights.logs, frame.weights.gains, frame.locate(values)
    if folded.mixture.matrix is None:
        for kernels, q in zip(frame.kernels, point):
            factor, exponent = kernels.height(q)
            logs, gains = logs + exponent + kernels.log_scale, gains * factor
    else:
        whole, (a, b) = Frame(folded), map(np.array, (kept, given))
        units = whole.bandwidth[:, None]
        correlation = folded.mixture.matrix.wide() / units / units.T
        apart = (point - frame.centres) / units[b]
        pull, across = jnp.linalg.solve(correlation[b][:, b], apart), correlation[a][:, b]
        factors = 1.0 if frame.factors is None else frame.factors
        logs -= (apart * pull).sum(axis=0) / (2 * factors**2) + len(given) * jnp.log(factors)
        rest = correlation[a][:, a] - across @ jnp.linalg.solve(correlation[b][:, b], across.T)
        moved["samples"] = Precise(whole.origin[a] + (whole.centres[a] + units[a] * (across @ pull)).T)
        moved["matrix"] = Precise((rest + rest.T) / 2 * units[a] * units[a].T)
    logs = _logs(Weights(logs, gains))
    is_possible = (logs.max() > -jnp.inf) & frame.contains(values)[0] & jnp.isfinite(values.wide()).all()
    status = first_fault(folded.status, jnp.where(is_possible, Status.OK.value, Status.BAD_QUERIES.value))
    return Precise(logs), status, moved
