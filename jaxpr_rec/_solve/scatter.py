"""Means and scatter matrices, class by class, from one pass over the rows in float64."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxpr_rec._core.data import Data
from jaxpr_rec._core.meshes import is_spread
from jaxpr_rec._core.opaque import is_eager
from jaxpr_rec._core.precise import Precise
from jaxpr_rec._core.pytree import pytree
from jaxpr_rec._core.report import Screened, Status
from jaxpr_rec._core.wide import block_rows, padded, wide
from jaxpr_rec._solve.linalg import safe_sqrt
from jaxpr_rec._solve.order import argsort

# Of the scatter about the class means: its pooled diagonal, the pooled matrix, or a matrix for each class.
Detail = Literal["diagonal", "pooled", "classes"]

_TILE = 128  # rows of one class that share a matrix product


@pytree
class Frame:
    """Standardised coordinates z = (x - origin) · scale. Its methods are for use inside `in_float64`."""

    origin: Precise  # (d,): the mean
    scale: Precise  # (d,): 1 over the standard deviation, and 0 for a constant column

    def of(self, x: Precise) -> Array:
        nearest, *rest = x.parts()
        return sum(rest, nearest - self.origin.wide()) * self.scale.wide()

    def of_data(self, data: Data) -> Array:
        """With zeros in the rows that are absent."""
        return data.offsets(self.origin.wide()) * self.scale.wide()


@pytree
class Scatter(Screened):
    """What the first two moments say about c classes. Means and covariances are in the frame's coordinates."""

    frame: Frame
    weights: Precise  # (c,): the total weight of each class
    sizes: Precise  # (c,): that or Kish's effective size, whichever is more. Counts then act as repeated rows.
    means: Precise  # (c, d), and 0 for a class of no weight
    within: Precise  # (d,), (d, d) or (c, d, d): covariance about the class means, with the weight as its divisor
    status: Any = Status.OK  # of the data

    def shares(self) -> Array:
        return self.weights.wide() / self.weights.wide().sum()

    def centre(self) -> Array:
        """The mean of all rows: 0, but for the rounding of the frame's origin."""
        return self.shares() @ self.means.wide()

    def pooled(self) -> Array:
        within = self.within.wide()
        return jnp.tensordot(self.shares(), within, 1) if within.ndim == 3 else within

    def between(self) -> Array:
        means = self.means.wide() - self.centre()
        return (means.T * self.shares()) @ means

    def total(self) -> Array:
        return self.pooled() + self.between()


class _Anchors(NamedTuple):
    """Sums about a sample of each class lose few digits, and are exactly 0 where the class is constant."""

    rows: Precise  # (c, d): the heaviest row of each class
    weights: Precise  # (c,): their weights


class _Sums(NamedTuple):
    weights: Any  # (c,). This and the rest are in units of the weight of each class's anchor.
    squared_weights: Any  # (c,)
    first: Any  # (c, d)
    second: Any  # as `Scatter.within`. When it is pooled, in units of the largest weight.


def scatter(data: Data, detail: Detail = "pooled") -> Scatter:
    """Call it from plain Python. Host data goes over in blocks, so it is never copied whole."""
    size = block_rows(data.x.shape[1])
    is_on_host = all(isinstance(leaf, np.ndarray | np.generic) for leaf in jax.tree.leaves(data))
    if len(data.x) <= size or not is_on_host or not is_eager(data):
        return _scatter(data, detail=detail)
    weights = None if data.weights is None else data.weights.read()
    heaviest = _heaviest_on_host(data.index, weights, data.n_classes)
    anchors = _Anchors(data.x[heaviest], Precise(np.ones(data.n_classes, np.float32)))
    if data.weights is not None:
        anchors = anchors._replace(weights=data.weights[heaviest])
    anchors, sums = jax.device_put(anchors), _no_sums(data, detail)
    for start in range(0, len(data.x), size):
        block = data.rows(lambda rows: rows[start : start + size])  # noqa: B023
        count, block = np.int32(len(block.x)), block.rows(partial(padded, size=size))
        # Waiting for the sums so far lets one block be copied while another is summed, and no more pile up.
        sums = _add_block(jax.block_until_ready(sums), block, count, anchors)
    return _finish(sums, anchors)


def scatter_inside(data: Data, detail: Detail = "pooled") -> Scatter:
    """`scatter`, for use inside `in_float64`."""
    n, classes, weights = len(data.x), data.classes(), lax.stop_gradient(data.row_weights())
    most = jnp.zeros(data.n_classes).at[classes].max(weights)
    candidates = jnp.where(weights == most[classes], jnp.arange(n), n - 1)
    heaviest = jnp.full(data.n_classes, n - 1).at[classes].min(candidates)
    anchors = _Anchors(jax.tree.map(lambda rows: lax.stop_gradient(rows[heaviest]), data.x), Precise(most))
    sums = sum_over_blocks(lambda block: _sums(block, anchors, detail), data)
    return dataclasses.replace(_from_sums(sums, anchors), status=data.status)


def sum_over_blocks(function: Callable[[Data], Any], data: Data, size: int | None = None) -> Any:
    """The sum of `function` over blocks of rows, in the memory of one block. For use inside `in_float64`."""
    n, size = len(data.x), size or block_rows(data.x.shape[1])
    if n <= size or is_spread(data):  # the compiler divides one sum among devices, but would gather for a loop
        return function(data)

    @jax.checkpoint
    def of_block(start: Array) -> Any:
        return function(data.rows(lambda rows: lax.dynamic_slice_in_dim(rows, start, size)))

    first = n % size or size
    total = function(data.rows(lambda rows: rows[:first]))
    starts = jnp.arange(first, n, size)
    return lax.scan(lambda total, start: (jax.tree.map(jnp.add, total, of_block(start)), None), total, starts)[0]


_scatter = wide(scatter_inside)


def _heaviest_on_host(index: np.ndarray | None, weights: np.ndarray | None, n_classes: int) -> np.ndarray:
    if index is None:
        return np.array([0 if weights is None else weights.argmax()])
    return np.array([((index == k) * (True if weights is None else weights)).argmax() for k in range(n_classes)])


def _no_sums(data: Data, detail: Detail) -> _Sums:
    c, d = data.n_classes, data.x.shape[1]
    shapes = (c,), (c,), (c, d), {"diagonal": (d,), "pooled": (d, d), "classes": (c, d, d)}[detail]
    return _Sums(*(Precise(np.zeros(shape, np.float32)) for shape in shapes))


@wide
def _add_block(sums: _Sums, block: Data, count: Array, anchors: _Anchors) -> _Sums:
    detail = ("diagonal", "pooled", "classes")[sums.second.ndim - 1]
    live = Precise(jnp.where(jnp.arange(len(block.x)) < count, block.row_weights(), 0))
    more = _sums(dataclasses.replace(block, weights=live), anchors, detail)
    return _Sums(*(Precise(old.wide() + new) for old, new in zip(sums, more)))


@wide
def _finish(sums: _Sums, anchors: _Anchors) -> Scatter:
    return _from_sums(_Sums(*(part.wide() for part in sums)), anchors)


def _sums(data: Data, anchors: _Anchors, detail: str) -> _Sums:
    c, classes, heaviest = data.n_classes, data.classes(), anchors.weights.wide()
    of_row = (lambda table: table[0]) if c == 1 else (lambda table: table[classes])
    offsets = data.offsets(of_row(anchors.rows.wide()))
    weights = data.row_weights() / of_row(jnp.where(heaviest > 0, heaviest, 1))
    members = jax.nn.one_hot(classes, c, dtype=float, axis=0) * weights
    if detail == "classes":
        second = _products_by_class(offsets, weights, members, classes)
    else:
        weighted = offsets if data.weights is None else offsets * (data.row_weights() / heaviest.max())[:, None]
        second = weighted.T @ offsets if detail == "pooled" else (weighted * offsets).sum(axis=0)
    return _Sums(members.sum(axis=1), members @ weights, members @ offsets, second)


def _products_by_class(offsets: Array, weights: Array, members: Array, classes: Array) -> Array:
    """Σ w z zᵀ for each class. Many rows are sorted into tiles of one class, so that each is multiplied once."""
    n, c = len(offsets), len(members)
    tiles = n // _TILE + c
    if 2 * tiles * _TILE > c * n or is_spread(offsets):
        return jnp.einsum("cn,nd,ne->cde", members, offsets, offsets)
    order = argsort(classes)
    counts = jnp.bincount(classes, length=c)
    ends, tile_ends = jnp.cumsum(counts), jnp.cumsum(-(-counts // _TILE))
    owner = (jnp.arange(tiles)[:, None] >= tile_ends[:-1]).sum(axis=1)
    back = (tile_ends[owner] - jnp.arange(tiles))[:, None] * _TILE - jnp.arange(_TILE)  # from the class's last row
    rows = order[(ends[owner, None] - back).clip(0, n - 1)]
    tile_weights = jnp.where((back > 0) & (back <= counts[owner, None]), weights[rows], 0)
    products = jnp.einsum("tnd,tne->tde", offsets[rows] * tile_weights[..., None], offsets[rows])
    return jax.ops.segment_sum(products, owner, c, indices_are_sorted=True)


def _from_sums(sums: _Sums, anchors: _Anchors) -> Scatter:
    is_present, heaviest = sums.weights > 0, anchors.weights.wide()
    relative = sums.weights * (heaviest / heaviest.max())
    shares, divisor = relative / relative.sum(), jnp.where(is_present, sums.weights, 1)
    shifts = sums.first / divisor[:, None]
    if sums.second.ndim == 3:
        within = sums.second / divisor[:, None, None] - shifts[:, :, None] * shifts[:, None]
        variances = shares @ within.diagonal(0, 1, 2)
    elif sums.second.ndim == 2:
        within = sums.second / relative.sum() - (shifts.T * shares) @ shifts
        variances = within.diagonal()
    else:
        within = variances = sums.second / relative.sum() - shares @ shifts**2
    base = anchors.rows.wide()[lax.stop_gradient(shares).argmax()]
    means = jnp.where(is_present[:, None], anchors.rows.wide() - base + shifts, 0)
    deviations = safe_sqrt(variances + shares @ (means - shares @ means) ** 2)
    scale = jnp.where(deviations == 0, 0, 1 / jnp.where(deviations == 0, 1, deviations))
    origin = base + shares @ means
    means = jnp.where(is_present[:, None], means - (origin - base), 0) * scale
    within = within * scale * (scale if within.ndim == 1 else scale[:, None])
    weights = sums.weights * heaviest
    sizes = jnp.maximum(weights, sums.weights**2 / jnp.where(is_present, sums.squared_weights, 1))
    return Scatter(Frame(Precise(origin), Precise(scale)), *map(Precise, (weights, sizes, means, within)))
