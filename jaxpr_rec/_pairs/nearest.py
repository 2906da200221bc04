"""Exact nearest neighbours."""

import operator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxpr_rec._core.checks import as_queries, as_samples, require, require_room
from jaxpr_rec._core.columns import require_same_columns
from jaxpr_rec._core.data import rows_check
from jaxpr_rec._core.opaque import in_float64
from jaxpr_rec._core.precise import Precise, float_type
from jaxpr_rec._core.report import Status
from jaxpr_rec._core.sizes import in_few_sizes
from jaxpr_rec._core.windows import root
from jaxpr_rec._pairs import direct, tiles
from jaxpr_rec._pairs.candidates import Offer, Search, settle
from jaxpr_rec._pairs.selection import in_order


def nearest(q: Any, x: Any, k: int = 1) -> tuple[Array, Array]:
    """The k samples nearest each query, by Euclidean distance, nearest first.

    The search is exact, and takes n log n time with few features. Samples at equal distances, to the rounding of
    the result, come in no set order. A traced row that is not finite gives NaN and -1: in its own row for a query,
    and everywhere for a sample.

    Args:
        q: Queries, (m, d).
        x: Samples, (n, d).
        k: How many neighbours, at most n.

    Returns:
        Distances, which have derivatives in q and x, and indices into x. Both are (m, k).

    >>> import jaxpr_rec as pr
    >>> distances, indices = pr.nearest([0.75], [0.0, 1.0, 5.0], 2)
    >>> distances.tolist(), indices.tolist()
    ([[0.25, 0.75]], [[1, 0]])
    """
    require_same_columns(x, q, "q")
    samples = as_samples(x)
    queries, shape = as_queries(q, samples.shape[1])
    if not hasattr(k, "__index__") or not 1 <= operator.index(k) <= len(samples):
        raise ValueError(f"k must be a whole number from 1 to the number of samples, {len(samples)}, not {k!r}.")
    require_room(f"{len(queries):,} × {k:,} neighbours", 32 * len(queries) * int(k), "Ask for fewer queries at a time.")
    require([rows_check(Status.BAD_SAMPLES, "x", samples), rows_check(Status.BAD_QUERIES, "q", queries)])
    return in_few_sizes(partial(_nearest, k=int(k)), samples, queries, shape=shape, skips_nan=True)


@partial(jax.jit, static_argnames="k")
def _nearest(samples: Precise, queries: Precise, k: int) -> tuple[Array, Array]:
    dtype, m = float_type(), len(queries)
    if m == 0:
        return jnp.zeros((0, k), dtype), jnp.zeros((0, k), jnp.int32)
    find = partial(_find, k=k, dtype=dtype)
    indices = in_float64(find, *lax.stop_gradient((samples, queries)), out=jax.ShapeDtypeStruct((m, k), jnp.int32))
    distances = in_float64(
        partial(_distances, dtype=dtype), samples, (queries, indices), out=jax.ShapeDtypeStruct((m, k), dtype)
    )
    return distances, indices


def _distances(samples: Precise, rows: tuple[Precise, Array], dtype: Any) -> Array:
    @jax.checkpoint
    def of_query(row: tuple[Precise, Array]) -> Array:
        offsets = direct.difference(row[0].parts(), samples[row[1]].parts()) * jnp.where(row[1][0] < 0, jnp.nan, 1)
        squares: Any = sum(offsets.T**2) if samples.shape[1] <= 16 else (offsets**2).sum(axis=1)
        return root(squares).astype(dtype)

    m, width = len(rows[1]), rows[1].shape[1] * samples.shape[1]
    return lax.map(of_query, rows, batch_size=min(m, max(1, tiles.scaled(2**18) // width)))


def _find(samples: Precise, queries: Precise, k: int, dtype: Any) -> Array:
    def pick(offer: Offer) -> tuple[Array, Array]:
        distances, places = in_order(offer.distances, k)
        last = distances[..., -1:]
        return jnp.take_along_axis(offer.rows, places, axis=-1, mode="clip"), (last <= offer.floor) & (last < jnp.inf)

    return settle(Search.of(samples, queries, k, dtype), pick, jnp.full((len(queries), k), -1, jnp.int32))
