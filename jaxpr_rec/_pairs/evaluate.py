"""The engine's front door: checks what a user passed, then runs one compiled program."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxpr_rec._core.checks import as_queries, require
from jaxpr_rec._core.data import rows_check
from jaxpr_rec._core.meshes import is_spread
from jaxpr_rec._core.opaque import in_float64
from jaxpr_rec._core.precise import Precise
from jaxpr_rec._core.pytree import pytree
from jaxpr_rec._core.report import Status
from jaxpr_rec._core.sizes import in_few_sizes
from jaxpr_rec._pairs import ring
from jaxpr_rec._pairs.log_density import log_density
from jaxpr_rec._pairs.mixture import Mixture, require_two_rows
from jaxpr_rec._pairs.request import Queries, Request, Result, make_request
from jaxpr_rec._pairs.ways import Way

Summer = Callable[[Request, Queries], Result]


@pytree
class Routes:
    """How many queries each way settled. The first four add up to the number of queries."""

    gridded: Array  # by interpolation on a lattice
    running: Array  # by running sums over sorted samples, in one dimension
    pruned: Array  # by sums that skip the tiles that cannot matter
    exact: Array  # by sums over all samples
    redone: Array  # of all these, how many a faster way had tried and could not vouch for


@jax.jit
def count_routes(way: Array, redone: Array) -> Routes:
    def count(mask: Array) -> Array:
        return mask.sum(dtype=jnp.int32)

    exact = (way == Way.GAUSSIAN) | (way == Way.DIRECT)
    return Routes(*map(count, (way >= Way.PATCH, way == Way.RUNNING, way == Way.PRUNED, exact, redone)))


def evaluate(
    mixture: Mixture, q: Any, method: str, tolerance: Any, routes: bool = False, by: Summer = log_density
) -> Any:
    """The log density at the user's queries, and with `routes` how it was found."""
    points, shape = as_queries(q, mixture.samples.shape[1])
    require([rows_check(Status.BAD_QUERIES, "q", points)])

    def at(request: Request, points: Precise) -> Any:
        return _per_query(by(request, Queries(points)), routes)

    return _present(*in_few_sizes(at, make_request(mixture, method, tolerance), points, shape=shape, skips_nan=True))


def leave_one_out(mixture: Mixture, method: str, tolerance: Any, routes: bool = False, by: Summer = log_density) -> Any:
    """The log density at each sample, from all the others."""
    require_two_rows(mixture)
    queries = Queries(mixture.samples, row_numbers(mixture.samples))
    return _present(*_per_query(by(make_request(mixture, method, tolerance), queries), routes))


def row_numbers(rows: Precise) -> Any:
    """0, 1, 2, ..., on the devices that hold the rows."""
    return _row_numbers(rows) if is_spread(rows) else np.arange(len(rows), dtype=np.int32)


@jax.jit
def _row_numbers(rows: Precise) -> Array:
    return in_float64(lambda rows: ring.divided(jnp.arange(len(rows), dtype=jnp.int32)), rows)


@partial(jax.jit, static_argnums=1)
def _per_query(result: Result, routes: bool) -> tuple[Array, Any]:
    return result.value.value.ravel(), (result.way, result.redone) if routes else None


def _present(values: Array, ways: tuple[Array, Array] | None) -> Any:
    return values if ways is None else (values, count_routes(*ways))
