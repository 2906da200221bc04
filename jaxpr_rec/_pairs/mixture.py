"""The inputs of a Parzen sum as the user gave them, and the checks on them."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxpr_rec._core.checks import Check, as_column, as_samples, finite, positive, require, status_of
from jaxpr_rec._core.data import count_checks, is_absent, rows_check, weight_checks
from jaxpr_rec._core.opaque import in_float64
from jaxpr_rec._core.precise import Precise, as_precise
from jaxpr_rec._core.pytree import is_concrete, pytree, static
from jaxpr_rec._core.report import Status
from jaxpr_rec._core.windows import Window, as_window


@pytree
class Mixture:
    """A weighted sum of windows, one centred on each sample."""

    samples: Precise  # (n, d)
    bandwidth: Any  # Precise: (), (d,), or (b, d) to evaluate b bandwidths at once. None with a matrix.
    matrix: Precise | None  # (d, d), in place of `bandwidth`
    factors: Precise | None  # (n,), and so are the next two
    weights: Precise | None
    log_weights: Precise | None
    data_status: Any  # from the checks that read the data, so that they run once
    window: Window = static()

    @property
    def is_weighted(self) -> bool:
        return self.weights is not None or self.log_weights is not None

    @property
    def bandwidth_count(self) -> int:
        return len(self.bandwidth) if self.bandwidth is not None and self.bandwidth.ndim == 2 else 1

    def status(self, *more: Check, least_rows: int = 1) -> Array:
        """What is wrong with the mixture, if anything, or else with `more`. For use inside `in_float64`."""
        counts = count_checks(self.weights, self.log_weights, least_rows) if least_rows > 1 else []
        rest = status_of([*counts, _bandwidth_check("bandwidth", self.bandwidth), *more])
        return jnp.where(self.data_status == Status.OK, rest, self.data_status)


def make_mixture(
    x: Any,
    bandwidth: Any = None,
    *,
    window: Any = "gaussian",
    radial: bool = False,
    weights: Any = None,
    log_weights: Any = None,
    factors: Any = None,
    bandwidth_matrix: Any = None,
) -> Mixture:
    """Check the shapes of a user's arguments, and the values of those that are concrete."""
    samples = as_samples(x)
    n, d = samples.shape
    if weights is not None and log_weights is not None:
        raise ValueError("Give weights or log_weights, not both.")
    if bandwidth is not None and bandwidth_matrix is not None:
        raise ValueError("Give bandwidth or bandwidth_matrix, not both.")
    if bandwidth is not None:
        bandwidth = as_precise(bandwidth, "bandwidth")
        if bandwidth.shape not in ((), (1,), (d,)):
            raise ValueError(
                f"bandwidth must be a scalar or have one entry for each of the {d} features, but has shape "
                f"{bandwidth.shape}. Pass a matrix as bandwidth_matrix, one number for each sample as factors, "
                "and several candidates to density.sweep."
            )
    if bandwidth_matrix is not None:
        bandwidth_matrix = as_precise(bandwidth_matrix, "bandwidth_matrix")
        if bandwidth_matrix.shape != (d, d):
            raise ValueError(f"bandwidth_matrix must have shape {(d, d)}, but has shape {bandwidth_matrix.shape}.")
    mixture = Mixture(
        samples,
        bandwidth,
        bandwidth_matrix,
        as_column(factors, n, "factors"),
        as_column(weights, n, "weights"),
        as_column(log_weights, n, "log_weights"),
        np.int32(Status.OK),
        as_window(window, radial, d),
    )
    require([*_data_checks(mixture), _bandwidth_check("bandwidth", bandwidth)])
    data = dataclasses.replace(mixture, bandwidth=None)
    return mixture if is_concrete(data) else dataclasses.replace(mixture, data_status=_data_status(data))


def require_two_rows(mixture: Mixture) -> None:
    if len(mixture.samples) < 2:
        raise ValueError("x must have at least 2 rows to leave one out, but has 1.")
    require(count_checks(mixture.weights, mixture.log_weights, least_rows=2))


def _data_checks(mixture: Mixture) -> list[Check]:
    weighting = (mixture.weights, mixture.log_weights)
    return [
        *weight_checks(*weighting),
        rows_check(Status.BAD_SAMPLES, "x", mixture.samples, *weighting),
        Check(
            Status.BAD_BANDWIDTH,
            "factors must be positive and finite, but row {row} is not. Fix it, or give the row zero weight.",
            lambda factors, *weighting: positive(factors) | is_absent(*weighting),
            (mixture.factors, *weighting),
        ),
        Check(
            Status.BAD_BANDWIDTH,
            "bandwidth_matrix must be symmetric and positive definite, like the covariance of full-rank data.",
            _is_positive_definite,
            (mixture.matrix,),
        ),
    ]


@jax.jit
def _data_status(mixture: Mixture) -> Array:
    return in_float64(
        lambda mixture: status_of(_data_checks(mixture)), mixture, out=jax.ShapeDtypeStruct((), jnp.int32)
    )


def with_bandwidths(mixture: Mixture, bandwidths: Any) -> Mixture:
    """The mixture with a user's list of bandwidths in place of its own."""
    bandwidths, d = as_precise(bandwidths, "bandwidths"), mixture.samples.shape[1]
    if 0 in bandwidths.shape or bandwidths.shape[1:] not in ((), (1,), (d,)):
        raise ValueError(f"bandwidths must have shape (b,) or (b, {d}) with b ≥ 1, but has shape {bandwidths.shape}.")
    require([_bandwidth_check("bandwidths", bandwidths)])
    return dataclasses.replace(mixture, bandwidth=bandwidths.reshape(math.prod(bandwidths.shape[:1]), -1), matrix=None)


def _bandwidth_check(name: str, bandwidth: Precise | None) -> Check:
    complaint = name + " must be positive and finite, but entry {row} is not. Give it in the units of x."
    return Check(Status.BAD_BANDWIDTH, complaint, positive, (bandwidth,))


def _is_positive_definite(matrix: Any) -> Any:
    xp: Any = np if isinstance(matrix, np.ndarray) else jnp
    usable = finite(matrix).all() & (matrix.diagonal() > 0).all()
    matrix = xp.where(usable, matrix, 1.0)
    scale = xp.sqrt(matrix.diagonal())
    correlation = matrix / scale / scale[:, None]
    # A float32 product A Aᵀ is symmetric only to rounding.
    symmetric = (abs(correlation - correlation.T) <= 1e-4).all()
    correlation = correlation.astype(float)
    return usable & symmetric & (xp.linalg.eigvalsh((correlation + correlation.T) / 2)[0] > 1e-14 * len(matrix))
