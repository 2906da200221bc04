"""A Gaussian for each class, from all the rows or with each left out. For use inside `in_float64`."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxpr_rec._core.data import Data
from jaxpr_rec._core.precise import Precise
from jaxpr_rec._core.pytree import pytree
from jaxpr_rec._core.report import FitReport, Status
from jaxpr_rec._solve.driver import RUNNING, iterate
from jaxpr_rec._solve.linalg import Whitening, reciprocal, safe_sqrt, squared_norms, whitening, whitening_within
from jaxpr_rec._solve.order import argsort
from jaxpr_rec._solve.scatter import Scatter
from jaxpr_rec._solve.shrinkage import shrunk
from jaxpr_rec.classify._fisher import pooled_whitening, unbiased


@pytree
class Gaussians:
    """In the coordinates of the moments' frame. There are k covariances: one that is shared, or one for each class."""

    report: FitReport
    moments: Scatter
    covariances: Precise  # (k, d, d)
    whitenings: Precise  # (k, d, d)
    log_volumes: Precise  # (k,)
    shrinkage: Precise  # a scalar, or (c,)
    pooling: Precise | None  # None if the covariance is shared

    @classmethod
    def of(cls, moments: Scatter, shrinkage: Array, pooling: Array | None) -> "Gaussians":
        if pooling is None:
            covariance, white, report = pooled_whitening(moments, shrinkage)
            covariances, white = jax.tree.map(lambda part: part[None], (covariance, white))
        else:
            covariances, white, report = _separate(moments, shrinkage, pooling)
        parts = map(Precise, (covariances, white.matrix, white.log_volume, shrinkage))
        return cls(report, moments, *parts, None if pooling is None else Precise(pooling))  # type: ignore[call-arg]

    def squared_distances(self, z: Array) -> Array:
        """Mahalanobis's, (m, c). One class at a time, so that memory does not grow with their number."""
        means, whitenings = self.moments.means.wide(), self.whitenings.wide()
        if self.pooling is None:
            z = z @ whitenings[0]
            return lax.map(lambda mean: squared_norms(z - mean), means @ whitenings[0]).T
        return lax.map(jax.checkpoint(lambda own: squared_norms((z - own[0]) @ own[1])), (means, whitenings)).T

    def log_likelihoods(self, z: Array) -> Array:
        return self.log_volumes.wide() - self.squared_distances(z) / 2


def _separate(moments: Scatter, shrinkage: Array, pooling: Array) -> tuple[Array, Whitening, FitReport]:
    sizes, is_present = moments.sizes.wide(), moments.shares() > 0
    pooled = moments.pooled() * unbiased(sizes.sum(), is_present.sum())
    covariances = (1 - pooling) * moments.within.wide() * unbiased(sizes, 1)[:, None, None] + pooling * pooled
    covariances = jax.vmap(shrunk)(covariances, jnp.broadcast_to(shrinkage, sizes.shape))
    total = whitening(jnp.tensordot(moments.shares(), covariances, 1) + moments.between())
    whiten = jax.vmap(lambda covariance: whitening_within(covariance, total))
    # A tiny variance would rule a class out for any row that leaves its span. So for each direction that it lacks, it
    # is given one more sample's worth of the pooled variances.
    lacking = whiten(lax.stop_gradient(covariances))[1]
    amounts = (lacking * reciprocal(jnp.maximum(sizes - 1, 0) + lacking))[:, None, None]
    covariances = (1 - amounts) * covariances + amounts * jnp.diag(pooled.diagonal())
    floored = (lacking * is_present).sum(dtype=jnp.int32)
    return covariances, whiten(covariances)[0], FitReport(Status.OK, dropped=total.dropped, floored=floored)


def left_out_log_likelihoods(model: Gaussians, data: Data) -> Array:
    """(n, c), up to a term for each row.

    Leaving a row out takes a matrix of rank one from a scatter, so Sherman and Morrison's formula serves. Where that
    is not all that changes, the row is taken out of the moments, and the Gaussians are made again from those.
    """
    moments, classes, weights = model.moments, data.index, data.row_weights()
    z, is_own = moments.frame.of_data(data), jax.nn.one_hot(classes, data.n_classes, dtype=bool)
    totals, sizes = moments.weights.wide(), moments.sizes.wide()
    members, squares = (jnp.zeros(len(totals)).at[classes].add(part) for part in (weights > 0, weights**2))
    kept = jnp.where(members[classes] > (weights > 0), totals[classes] - weights, 0)
    kept_sizes = jnp.maximum(kept, kept**2 * reciprocal(squares[classes] - weights**2))
    stretches = totals[classes] * reciprocal(kept)  # of the row's offset from its class's mean

    if model.pooling is None:
        c, size = (totals > 0).sum(), sizes.sum()
        divisor = totals.sum() / unbiased(size, c)
        ratios = (totals.sum() - weights) / unbiased(size - sizes[classes] + kept_sizes, c) / divisor
    else:
        divisor = (totals / unbiased(sizes, 1))[classes]
        ratios = kept / unbiased(kept_sizes, 1) / divisor
    distances = model.squared_distances(z)
    own, pulls = jnp.where(is_own, distances, 0).sum(axis=1), weights * stretches / divisor
    left = 1 - pulls * own  # of the scatter, along the row's own direction
    of_own = -ratios * stretches**2 * own / left / 2
    if model.pooling is None:
        products = (own[:, None] + distances - model.squared_distances(moments.means.wide())[classes]) / 2
        others = -ratios[:, None] * (distances + (pulls / left)[:, None] * products**2) / 2
    else:
        others = model.log_volumes.wide() - distances / 2
        of_own += model.log_volumes.wide()[classes] + ((z.shape[1] - model.report.dropped) * jnp.log(ratios)) / 2
        of_own -= jnp.log(left) / 2
    pooling = None if model.pooling is None else model.pooling.wide()
    is_plain = (model.report.floored == 0) & (model.shrinkage.wide() == 0).all() & (pooling is None or pooling == 0)
    is_hard = (weights > 0) & ~(is_plain & (left > 1e-6) & (kept > 0))
    hard, count = argsort(~is_hard), is_hard.sum()

    def refit(found: Array, place: Array) -> tuple[Array, Any]:
        row = hard[place]
        fewer, scale = _without(moments, z[row], classes[row], kept[row], kept_sizes[row])
        values = Gaussians.of(fewer, model.shrinkage.wide(), pooling).log_likelihoods((z[row] * scale)[None])[0]
        return found.at[row].set(values), jnp.where(place + 1 < count, RUNNING, Status.OK)

    found = jnp.where(is_own, of_own[:, None], others)
    return iterate(refit, found, len(z), status=jnp.where(count > 0, RUNNING, Status.OK), is_heavy=True).state


def _without(moments: Scatter, z: Array, k: Array, kept: Array, kept_size: Array) -> tuple[Scatter, Array]:
    """The moments less a row of class k, standardised again, and the factors that did that."""
    weights, means, within = moments.weights.wide(), moments.means.wide(), moments.within.wide()
    offset, share = z - means[k], (weights[k] - kept) * reciprocal(kept)
    lost = share * weights[k] * jnp.outer(offset, offset)
    if within.ndim == 3:
        within = within.at[k].set((within[k] * weights[k] - lost) * reciprocal(kept))
    else:
        within = (within * weights.sum() - lost) / weights.at[k].set(kept).sum()
    counts = Precise(weights.at[k].set(kept)), Precise(moments.sizes.wide().at[k].set(kept_size))
    means = means.at[k].add(-share * offset)
    variances = Scatter(moments.frame, *counts, Precise(means), Precise(within)).total().diagonal()
    scale = reciprocal(safe_sqrt(jnp.where(variances > 1e-13, variances, 0)))  # less is the subtraction's rounding
    return Scatter(moments.frame, *counts, Precise(means * scale), Precise(within * scale * scale[:, None])), scale
