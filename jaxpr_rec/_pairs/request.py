"""What goes into the engine and what comes out."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxpr_rec._core.checks import Check, one_of, require
from jaxpr_rec._core.precise import Precise, as_precise, float_type, packed_type
from jaxpr_rec._core.pytree import pytree, static
from jaxpr_rec._core.report import Status
from jaxpr_rec._pairs.mixture import Mixture


@pytree
class Request:
    """A mixture, and how to evaluate it."""

    mixture: Mixture
    tolerance: Array
    method: str = static()
    dtype: Any = static()
    is_derived: bool = static(default=False)  # from a mixture that is known to have enough rows to leave one out


class Queries(NamedTuple):
    points: Precise  # (m, d)
    skip: Any = None  # (m,): the sample that each leaves out, which is at the same place, or -1
    wanted: Any = None  # (m,): the others get the value 0


class Result(NamedTuple):
    """Arrays with a row for each query and a column for each bandwidth."""

    value: Precise
    log_sum: Precise  # the value before it is normalised, which its derivatives need
    way: Any
    redone: Any  # whether a faster way was tried first, and its error bound was too large


def make_request(mixture: Mixture, method: str, tolerance: Any) -> Request:
    one_of("method", method, ("auto", "exact"))
    dtype = float_type()
    if tolerance is None:
        return Request(mixture, dtype.type(1e-10 if dtype == np.float64 else 1e-4), method, dtype)
    tolerance = as_precise(tolerance, "tolerance")
    if tolerance.shape:
        raise ValueError(f"tolerance must be a scalar, but has shape {tolerance.shape}.")
    require([tolerance_check(tolerance, dtype)])
    return Request(mixture, tolerance.read().astype(dtype), method, dtype)


def result_type(request: Request, queries: Queries) -> Result:
    shape = (len(queries.points), request.mixture.bandwidth_count)
    floats = packed_type(shape, request.dtype)
    return Result(floats, floats, jax.ShapeDtypeStruct(shape, jnp.int16), jax.ShapeDtypeStruct(shape, bool))


def tolerance_check(tolerance: Precise, dtype: Any) -> Check:
    least, remedy = (1e-12, "") if dtype == jnp.float64 else (1e-5, " Smaller ones need jax_enable_x64.")
    complaint = f"tolerance must be between {least:g} and 1.{remedy}"
    return Check(Status.BAD_TOLERANCE, complaint, lambda t: (t >= 0.999 * least) & (t <= 1), (tolerance,))


def screen(request: Request, queries: Queries) -> tuple[Array, Array]:
    """Which queries to compute, and the value of the others. For use inside `in_float64`."""
    least_rows = 1 if queries.skip is None or request.is_derived else 2
    tolerance = tolerance_check(Precise(request.tolerance), request.dtype)
    ok = request.mixture.status(tolerance, least_rows=least_rows) == Status.OK
    finite = jnp.isfinite(queries.points.wide()).all(axis=1)
    # Queries that leave a sample out are samples themselves, so in a good mixture one that is not finite is absent.
    wanted = jnp.ones_like(finite) if queries.skip is None else finite
    wanted = wanted if queries.wanted is None else queries.wanted
    return ok & finite & wanted, jnp.where(ok & ~wanted, 0.0, np.nan)
