"""Draws from a Parzen estimate, and integrals by evenly spread draws."""

import math

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.special import ndtri

from jaxpr_rec._core.precise import Precise
from jaxpr_rec._core.wide import wide
from jaxpr_rec._pairs.request import Queries, make_request
from jaxpr_rec.density import _tails
from jaxpr_rec.density._distribution import solve
from jaxpr_rec.density._domain import kronecker
from jaxpr_rec.density._folding import Folded, Frame, without_slopes
from jaxpr_rec.density._images import log_folded
from jaxpr_rec.density._kernels import Kernels


@wide
def sample(folded: Folded, key: Array, *, n: int, is_flat: bool) -> Precise:
    frame = Frame(folded)
    bits = jax.random.bits(key, (n, _chances_needed(frame) + 1), jnp.uint64).T
    chances = ((bits >> 12).astype(jnp.float64) + 0.5) * 2.0**-52
    points = _draw(folded, frame, _pick(folded, frame, chances[0]), chances[1:])
    return Precise(points[0] if is_flat else points.T)


def entropy(folded: Folded, size: int) -> Array:
    return _entropy(_at_nodes(folded, size))


def log_square(folded: Folded) -> Precise:
    """log ∫ p²."""
    return _log_square(_at_nodes(folded, 2**15))


def _at_nodes(folded: Folded, size: int) -> Precise:
    """The log density at about `size` even draws from it, as many from each sample if their weights are equal."""
    n = len(folded.mixture.samples)
    nodes = _nodes(without_slopes(folded), count=n * math.ceil(size / n))
    return log_folded(folded, make_request(folded.mixture, "auto", None), Queries(nodes)).value


@wide
def _nodes(folded: Folded, *, count: int) -> Precise:
    frame, place = Frame(folded), jnp.arange(count) + 0.5
    order = jnp.argsort(frame.centres[0])
    owner = _pick(folded, frame, place / count, order)
    chances = kronecker(_chances_needed(frame))[:, None] * place % 1
    return Precise(_draw(folded, frame, owner, jnp.clip(chances, 1e-12, 1 - 1e-12)).T)


# The draws stay put under differentiation, and stand for p by the ratio exp(log p - its fixed value).
@wide
def _entropy(values: Precise) -> Array:
    logs, fixed = values.wide(), lax.stop_gradient(values.wide())
    level = fixed.mean() + 1  # ∫ p has no slope, so any constant may be taken out, and this one leaves least noise
    return -(jnp.exp(logs - fixed) * (logs - level)).mean() - level


@wide
def _log_square(values: Precise) -> Precise:
    logs = values.wide()
    return Precise(jax.nn.logsumexp(2 * logs - lax.stop_gradient(logs), axis=0) - math.log(len(logs)))


def _chances_needed(frame: Frame) -> int:
    return len(frame.centres) + frame.window.radial


def _pick(folded: Folded, frame: Frame, chances: Array, order: Array | None = None) -> Array:
    """The sample at which each chance falls, when the samples' masses are laid end to end in this order."""
    weights = lax.stop_gradient(frame.kept().linear)
    if folded.mixture.is_weighted or folded.domain.walls:
        running = jnp.cumsum(weights if order is None else weights[order])
        places = jnp.searchsorted(running, chances * running[-1])
    else:
        places = jnp.minimum(chances * len(weights), len(weights) - 1).astype(jnp.int32)
    return places if order is None else order[places]


def _draw(folded: Folded, frame: Frame, owner: Array, chances: Array) -> Array:
    """(d, count) points from the kernels of the given samples, by inverting their distributions."""
    window, matrix, d = frame.window, folded.mixture.matrix, len(frame.centres)
    if window.radial:
        directions = ndtri(chances[1:])
        u = _tails.invert(window, chances[0], d - 1) * directions / jnp.linalg.norm(directions, axis=0)
    else:
        u = _tails.invert(window, chances)
    if matrix is not None:
        u = jnp.linalg.cholesky(matrix.wide() / frame.bandwidth / frame.bandwidth[:, None]) @ u
    points = list(frame.centres[:, owner] + u * frame.widths[:, owner])
    for k, kernels in enumerate(frame.kernels):
        if frame.is_circle[k]:
            points[k] = jnp.mod(points[k], frame.high[k])
        elif kernels.mirrors:
            own = jax.tree.map(lambda a: a[owner], kernels)
            points[k] = _within_walls(own, frame.start(k), frame.high[k], chances[k], points[k])
    return frame.placed(jnp.stack(points))


def _within_walls(kernels: Kernels, low: Array | None, high: Array, chance: Array, guess: Array) -> Array:
    width = 1 / kernels.inverse
    reach = _tails.reach(kernels.window, 1e-18) * width
    ends = (
        jnp.maximum(kernels.centre - reach, -jnp.inf if low is None else low),
        jnp.minimum(kernels.centre + reach, high),
    )
    target = chance * kernels.mass(low, high)
    return solve(lambda given, q: given[0].mass(given[1], q), (kernels, low), target, guess, ends, width)
