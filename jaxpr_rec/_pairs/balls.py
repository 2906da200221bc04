"""The ball about each query that holds k samples: its radius, and the weight of each class in it.

Samples that tie on its surface share what is left of k, so nothing depends on the order of the rows.
"""

import dataclasses
import math
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxpr_rec._core.checks import Check
from jaxpr_rec._core.data import Data
from jaxpr_rec._core.opaque import in_float64, is_differentiated
from jaxpr_rec._core.precise import Precise, float_type, with_slope_of
from jaxpr_rec._core.pytree import pytree, static
from jaxpr_rec._core.report import Status
from jaxpr_rec._core.sizes import in_few_sizes
from jaxpr_rec._core.wide import by_rows, spoiled
from jaxpr_rec._pairs import direct, tiles
from jaxpr_rec._pairs.candidates import Offer, Search, by_everything, settle
from jaxpr_rec._pairs.selection import along_rows, kth_least, tally


@pytree
class Neighborhood:
    """Samples, and how many of them a ball holds. Its methods are for use inside `in_float64`."""

    data: Data
    k: int | None = static()  # None: the root of the number of rows that are present
    less: int = static(default=0)  # how many of the k to leave out of the weight in the ball
    needs_volume: bool = static(default=False)  # a ball of radius 0 then grows to the nearest sample that is apart

    def counts(self) -> Array | None:
        """As how many neighbours each row counts, or None for once."""
        if self.k is None or self.data.weights is None:
            return None
        return _counts(lax.stop_gradient(self.data.row_weights()))

    def size(self) -> Array:
        """k."""
        if self.k is not None:
            return jnp.int32(self.k)
        return jnp.round(jnp.sqrt((self.data.row_weights() > 0).sum())).clip(1 + self.less).astype(jnp.int32)

    def check(self, leaves_out: bool = False) -> Check:
        """That there are k samples, whichever row is left out. It may be used in plain Python."""
        k, n, weights = self.k or 1 + self.less, len(self.data.x), self.data.weights
        others = " besides the row that is left out" if leaves_out else ""
        complaint = f"k is {k}, but there are fewer samples of positive weight{others}. Give a smaller k."

        def holds(weights: Any) -> Any:
            counts = _counts(weights) if self.k else weights > 0
            return counts.sum() - leaves_out * counts.max() >= k

        if weights is None:
            return Check(Status.TOO_FEW_SAMPLES, complaint, lambda n: n - leaves_out >= k, (Precise(np.int32(n)),))
        return Check(Status.TOO_FEW_SAMPLES, complaint, holds, (weights,))

    def with_status(self, status: Any) -> "Neighborhood":
        return dataclasses.replace(self, data=dataclasses.replace(self.data, status=status))


def _counts(weights: Any) -> Any:
    """Whole numbers are repeated rows. Weights of any other kind leave each row that is present one neighbour."""
    is_whole = ((weights % 1 == 0) & (weights <= 2**53)).all()
    return weights * is_whole + (weights > 0) * ~is_whole


class Balls(NamedTuple):
    """Both are arbitrary for a query that is not finite. `held` is NaN for one that has fewer than k samples."""

    log_radius: Array  # (m,)
    held: Array  # (m, c), in units of the largest weight


def balls(around: Neighborhood, queries: Precise, dtype: Any, leaves_out: bool = False) -> Balls:
    """For use inside `in_float64`. With `leaves_out`, the queries are the samples, and none counts itself."""
    m, status = len(queries), around.data.status
    around = spoiled(around, status) if is_differentiated() else around
    data = around.data
    types = jax.ShapeDtypeStruct((m,), jnp.int32), jax.ShapeDtypeStruct((m, data.n_classes), jnp.float64)
    if m == 0:
        return Balls(jnp.zeros(0), jnp.zeros(types[1].shape))
    # A call of its own, so that the lanes of a vmap run one after another, and each skips the ways that it can.
    find = partial(_find, dtype=dtype, leaves_out=leaves_out)
    edge, held = in_float64(find, lax.stop_gradient((around, queries)), out=types)
    if is_differentiated() and data.weights is not None:
        held = with_slope_of(held, _held_by_all_pairs(around, queries, edge, dtype, leaves_out))
    is_lost = edge[:, None] < 0
    offsets = jnp.where(is_lost, 1, direct.difference(queries.parts(), data.x[edge].parts()))
    unit = lax.stop_gradient(jnp.abs(offsets).max(axis=1))
    log_radius = jnp.log(unit) + jnp.log(((offsets / unit[:, None]) ** 2).sum(axis=1)) / 2
    held = jnp.where(is_lost, 1, held) * jnp.where(
        is_lost & jnp.isfinite(queries.wide()).all(axis=1)[:, None], np.nan, 1
    )
    return spoiled(Balls(log_radius, held), status)


def others_weight(weights: Array) -> Array:
    """For each entry, the sum of the others in its column. Subtracting the heaviest could leave only rounding."""
    is_heaviest = jax.nn.one_hot(weights.argmax(axis=0), len(weights), dtype=bool, axis=0)
    return jnp.where(is_heaviest, weights.sum(axis=0, where=~is_heaviest), weights.sum(axis=0) - weights)


def relative_weights(data: Data) -> Array:
    weights = data.row_weights()
    return weights / lax.stop_gradient(weights.max())


def _search(around: Neighborhood, queries: Precise, dtype: Any, leaves_out: bool) -> Search:
    n, data = len(around.data.x), around.data
    live = None if data.weights is None else data.row_weights() > 0
    most = min(around.k or round(math.sqrt(n)) + 1, n) + leaves_out
    return Search.of(data.x, queries, most, dtype, live, jnp.arange(n, dtype=jnp.int32) if leaves_out else None)


def _find(inputs: tuple[Neighborhood, Precise], dtype: Any, leaves_out: bool) -> tuple[Array, Array]:
    around, queries = inputs
    data, k, counts, weights = around.data, around.size(), around.counts(), relative_weights(around.data)
    is_plain = data.weights is None and data.index is None
    narrow = jnp.int32 if len(data.x) * (around.k or 1) < 2**31 else jnp.int64
    clipped = None if counts is None else jnp.minimum(counts, k).astype(narrow)

    def pick(offer: Offer) -> tuple[tuple[Array, Array], Array]:
        distances = offer.distances
        radius = kth_least(distances, k, _at(clipped, offer.rows), offer.floor)
        is_enough = is_plain & (radius > 0) & (radius <= offer.floor)  # the ball holds k, whatever else ties
        if around.needs_volume:
            apart = along_rows(lambda r: jnp.where(r > 0, r, jnp.inf), distances, combine=tiles.smaller)
            radius = tiles.larger(radius, apart)
        edge = along_rows(lambda r, j: jnp.where(r == radius, j, -1), distances, offer.rows, combine=tiles.larger)
        found = jnp.where(radius < jnp.inf, edge, -1)[..., 0], _held(around, offer, radius, k, counts, weights)
        return found, (radius < offer.floor) | is_enough & (radius < jnp.inf)

    blank = jnp.full(len(queries), -1, jnp.int32), jnp.zeros((len(queries), data.n_classes))
    return settle(_search(around, queries, dtype, leaves_out), pick, blank)


def _at(values: Array | None, index: Array) -> Any:
    return None if values is None else values.at[index].get(mode="clip")


def _held(around: Neighborhood, offer: Offer, radius: Array, k: Array, counts: Array | None, weights: Array) -> Array:
    data, distances, counts = around.data, offer.distances, _at(counts, offer.rows)
    inside, on_edge = (tally(test, distances, counts) for test in (lambda r: r < radius, lambda r: r == radius))
    # A ball that had to grow takes half of its surface, which is right for samples that were rounded to a lattice.
    part = jnp.where(inside < k, (k - around.less - inside).astype(float) / jnp.maximum(on_edge, 1), 0.5)
    if data.weights is None and data.index is None:
        return inside + part * on_edge
    weights = None if data.weights is None else _at(weights, offer.rows)  # type: ignore[assignment]
    classes = _at(data.index, offer.rows)

    def of_class(c: Array) -> Array:
        def total(test: Any) -> Array:
            def term(r: Array, weight: Array | None, label: Array | None) -> Array:
                is_in = test(r) if label is None else test(r) & (label == c)
                return jnp.where(is_in, jnp.int32(1) if weight is None else weight, 0)

            return along_rows(term, distances, weights, classes)

        return (total(lambda r: r < radius) + part * total(lambda r: r == radius))[..., 0]

    return jnp.moveaxis(lax.map(of_class, jnp.arange(data.n_classes, dtype=jnp.int32)), 0, -1)


def _held_by_all_pairs(around: Neighborhood, queries: Precise, edge: Array, dtype: Any, leaves_out: bool) -> Array:
    """The same sums with no search, for their derivatives in the weights."""
    offer_to = by_everything(_search(*lax.stop_gradient((around, queries)), dtype, leaves_out))
    k, counts, weights = around.size(), around.counts(), relative_weights(around.data)

    @jax.checkpoint
    def of_query(row: Array) -> Array:
        offer = offer_to(row[None])
        return _held(around, offer, offer.distances[..., edge[row].clip(0), None], k, counts, weights)[0, 0]

    size = max(1, tiles.scaled(2**19) // math.prod(around.data.x.shape))
    return lax.map(of_query, jnp.arange(len(queries)), batch_size=min(size, len(queries)))


def at_queries(function: Any) -> Any:
    """`by_rows`, with many queries kept together, because a search is quicker the closer they lie."""
    few = by_rows(function)
    many = jax.jit(few, static_argnames="dtype")

    def call(model: Any, rows: Precise) -> Any:
        if len(rows) <= 1024:
            return few(model, rows, dtype=float_type())
        return in_few_sizes(partial(many, dtype=float_type()), model, rows, shape=(len(rows),), skips_nan=True)

    return call
