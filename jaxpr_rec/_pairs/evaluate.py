"""The engine's front door: checks what a user passed, then runs one compiled program."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxpr_rec._core.checks import as_queries, one_of, require
from jaxpr_rec._core.precise import as_precise, float_type
from jaxpr_rec._core.pytree import pytree
from jaxpr_rec._core.report import Status
from jaxpr_rec._pairs.log_density import Queries, Request, Result, log_density, tolerance_check
from jaxpr_rec._pairs.mixture import Mixture, require_two_rows, rows_check
from jaxpr_rec._pairs.ways import Way

METHODS = ("auto", "exact")


@pytree
class Routes:
    """How many queries each way settled. The first four add up to the number of queries."""

    gridded: Array  # by interpolation on a lattice
    running: Array  # by running sums over sorted samples, in one dimension
    pruned: Array  # by sums that skip the tiles that cannot matter
    exact: Array  # by sums over all samples
    redone: Array  # of all these, how many a faster way had tried and could not vouch for


def count_routes(way: Array, redone: Array) -> Routes:
    def count(mask: Array) -> Array:
        return mask.sum(dtype=jnp.int32)

    exact = (way == Way.GAUSSIAN) | (way == Way.DIRECT)
    return Routes(*map(count, (way >= Way.PATCH, way == Way.RUNNING, way == Way.PRUNED, exact, redone)))


def make_request(mixture: Mixture, method: str, tolerance: Any) -> Request:
    one_of("method", method, METHODS)
    return Request(mixture, _as_tolerance(tolerance), method, float_type())


def _as_tolerance(tolerance: Any) -> Any:
    if tolerance is None:
        return np.float64(1e-10) if float_type() == np.float64 else np.float32(1e-4)
    tolerance = as_precise(tolerance, "tolerance")
    if tolerance.shape:
        raise ValueError(f"tolerance must be a scalar, but has shape {tolerance.shape}.")
    require([tolerance_check(tolerance, float_type())])
    return tolerance.read().astype(float_type())


def evaluate(mixture: Mixture, q: Any, method: str, tolerance: Any, routes: bool = False) -> Any:
    """The log density at the user's queries, and with `routes` how it was found."""
    points, shape = as_queries(q, mixture.samples.shape[1])
    require([rows_check(Status.BAD_QUERIES, "q", points)])
    return _present(log_density(make_request(mixture, method, tolerance), Queries(points)), shape, routes)


def leave_one_out(mixture: Mixture, method: str, tolerance: Any, routes: bool = False) -> Any:
    """The log density at each sample, from all the others."""
    require_two_rows(mixture)
    own = np.arange(len(mixture.samples), dtype=np.int32)
    return _present(
        log_density(make_request(mixture, method, tolerance), Queries(mixture.samples, own)), own.shape, routes
    )


@partial(jax.jit, static_argnums=(1, 2))
def _present(result: Result, shape: tuple[int, ...], routes: bool) -> Any:
    value = result.value.value.reshape(shape)
    return (value, count_routes(result.way, result.redone)) if routes else value
