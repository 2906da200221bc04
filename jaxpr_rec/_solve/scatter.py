"""Means and scatter matrices, class by class, in standardised coordinates."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxpr_rec._core.data import Data
from jaxpr_rec._core.precise import Precise
from jaxpr_rec._core.pytree import pytree
from jaxpr_rec._core.report import Screened, Status
from jaxpr_rec._solve.linalg import reciprocal, safe_sqrt
from jaxpr_rec._solve.sums import Anchors, Detail, Sums, summarize, sums_inside
from jaxpr_rec._solve.sums import sum_over_blocks as sum_over_blocks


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


def scatter(data: Data, detail: Detail = "pooled") -> Scatter:
    """Call it from plain Python. Host data goes over in blocks, so it is never copied whole."""
    return summarize(data, detail, scatter_of)


def scatter_inside(data: Data, detail: Detail = "pooled") -> Scatter:
    """`scatter`, for use inside `in_float64`."""
    return scatter_of(*sums_inside(data, detail), data.status)


def scatter_of(sums: Sums, anchors: Anchors, status: Any) -> Scatter:
    """For use inside `in_float64`."""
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
    scale = reciprocal(safe_sqrt(variances + shares @ (means - shares @ means) ** 2))
    origin = base + shares @ means
    means = jnp.where(is_present[:, None], means - (origin - base), 0) * scale
    within = within * scale * (scale if within.ndim == 1 else scale[:, None])
    weights = sums.weights * heaviest
    sizes = jnp.maximum(weights, sums.weights**2 / jnp.where(is_present, sums.squared_weights, 1))
    frame = Frame(Precise(origin), Precise(scale))
    return Scatter(frame, Precise(weights), Precise(sizes), Precise(means), Precise(within), status)
