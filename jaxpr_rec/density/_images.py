"""A folded estimate through the pair engine, which takes the samples and their images as one longer mixture."""

import dataclasses
import math
from functools import partial, reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxpr_rec._core.opaque import is_eager, wide_types
from jaxpr_rec._core.precise import Precise, pack
from jaxpr_rec._core.report import Status
from jaxpr_rec._core.wide import wide
from jaxpr_rec._pairs import direct, tiles
from jaxpr_rec._pairs.log_density import log_density
from jaxpr_rec._pairs.mixture import Mixture
from jaxpr_rec._pairs.problem import LARGEST_EXPONENT, as_weights, log_total_of
from jaxpr_rec._pairs.request import Queries, Request, Result, screen
from jaxpr_rec._pairs.ways import Progress, Way
from jaxpr_rec.density import _kernels, _tails
from jaxpr_rec.density._folding import Folded, Frame, engine, plain_mixture

MOST_COPIES = 64  # of the samples, beyond which exact products over the axes are faster

_TRACED_COPIES = 27
_BLEND = 1 / 32  # of the positive terms, summed with the negative ones so that those are never a far tail alone


class Terms(NamedTuple):
    """The samples, and then their images."""

    points: Array  # (d, N)
    weights: Array  # of either sign, and 0 in the places that are spare
    owner: Array  # the sample that each is an image of
    is_complete: Array  # whether there was room for all


class _Job(NamedTuple):
    """Two sums of positive terms: P, and the size of the negative terms plus a little of P."""

    mixtures: tuple[Mixture, Mixture]
    log_totals: Array  # (2, m): of the weights that each query sees in them
    log_norm: Array  # of the estimate itself
    points: Precise
    is_near: Array  # to a wall, so that the negative terms matter
    own: tuple[Array, Array]  # as factor · exp(exponent): the images of the sample left out, which the engine keeps
    log_dropped: Array  # a bound on the terms that are not summed


def log_folded(folded: Folded, request: Request, queries: Queries) -> Result:
    """`log_density` on a domain, for one bandwidth. The request is for the folded mixture."""
    domain, (n, d), m = folded.domain, request.mixture.samples.shape, len(queries.points)
    if m == 0 or domain.is_open:
        return log_density(request, queries)
    if m <= 16 or m * n * d <= 2**20:
        return _at_once(folded, request, queries, room=None)
    copies = math.prod(1 + 2 * (k in domain.circles) + sum(wall[0] == k for wall in domain.walls) for k in range(d))
    if not is_eager((folded, request, queries)):
        room = n * (min(copies, _TRACED_COPIES) - 1) if copies <= 9 * _TRACED_COPIES else None
        return _at_once(folded, request, queries, room=room)
    with wide_types():  # step by step, which compiles only the ways that some query needs
        count, is_signed = _survey(folded)
        result = _values(folded, request, queries, room=room_for(float(count), n), is_signed=bool(is_signed))
        return _packed(result, request.dtype)


def room_for(count: float, n: int) -> int | None:
    """One of a few sizes that holds so many images, or None if they are too many."""
    least = min(2 * n, max(n // 4, 2**13))
    return least * 2 ** math.ceil(math.log2(max(count / least, 1))) if count <= MOST_COPIES * n else None


def count_images(frame: Frame, low: Array, high: Array) -> Array:
    """How many images there are, when a circle's are those between `low` and `high`."""
    return (reduce(jnp.multiply, (1.0 + a + b for a, b in _choices(frame, low, high))) - 1).sum()


def terms(frame: Frame, low: Array, high: Array, room: int) -> Terms:
    """A sample's images are all combinations of its choices along the axes, counted like the digits of a number."""
    choices, n = _choices(frame, low, high), frame.centres.shape[1]
    extra = reduce(jnp.multiply, (1.0 + a + b for a, b in choices)) - 1
    is_complete = extra.sum() <= room
    extra = jnp.where(is_complete, extra, 0).astype(jnp.int32)
    owner = jnp.repeat(jnp.arange(n, dtype=jnp.int32), extra, total_repeat_length=room)
    place = jnp.arange(room, dtype=jnp.int32)
    is_used = place < extra.sum()
    number = jnp.where(is_used, place - (jnp.cumsum(extra) - extra)[owner] + 1, 0)
    points, weights = [], frame.weights.linear[owner] * is_used
    for k, (down, up) in enumerate(choices):
        x, down, up = frame.centres[k][owner], down[owner], up[owner]
        number, digit = jnp.divmod(number, 1 + down + up)
        step = jnp.where(digit <= down, -digit, digit - down)
        if frame.is_circle[k]:
            x += step * frame.high[k]
        for inward in (1, -1):
            if (k, inward) in frame.gains:
                x = jnp.where(step == -inward, 2 * frame.wall(k, inward) - x, x)
                weights *= jnp.where(step == -inward, frame.gains[k, inward][owner], 1)
        points.append(x)
    return Terms(
        jnp.hstack([frame.centres, jnp.stack(points)]),
        jnp.hstack([frame.weights.linear, weights]),
        jnp.hstack([jnp.arange(n, dtype=jnp.int32), owner]),
        is_complete,
    )


def _choices(frame: Frame, low: Array, high: Array) -> list[tuple[Array, Array]]:
    """For each axis, how many images each sample has below the domain and above it."""

    def along(k: int, inward: int) -> Array:
        x = lax.stop_gradient(frame.centres[k])
        if frame.is_circle[k]:
            turns = (x - low[k] if inward > 0 else high[k] - x) / frame.high[k]
            return jnp.clip(turns, 0, 1e6).astype(jnp.int32)
        return (frame.gains.get((k, inward), jnp.zeros_like(x)) != 0).astype(jnp.int32)

    return [(along(k, 1), along(k, -1)) for k in range(len(low))]


def _margin(frame: Frame, dtype: Any) -> Array:
    """How far past a circle's ends images are kept: at least so far that each query has its nearest of all."""
    reach = _tails.reach(frame.window, 1e-18 if dtype == np.float64 else 1e-10) * frame.widths.max(axis=1)
    return lax.stop_gradient(jnp.where(frame.is_circle, jnp.maximum(reach, frame.high / 2), reach))


@wide
def _survey(folded: Folded) -> tuple[Array, Array]:
    frame = Frame(folded)
    margin = _margin(frame, np.float64)
    is_signed = jnp.array([(gain < 0).any() for gain in folded.gains], bool).any()
    return count_images(frame, -margin, frame.high + margin), is_signed


def _values(folded: Folded, request: Request, queries: Queries, *, room: int | None, is_signed: Any = None) -> Result:
    """With `is_signed` given, the branches are taken on the host."""
    on_host = is_signed is not None
    is_signed = is_signed if on_host else bool(folded.gains) and folded.mixture.window.decreasing
    progress = _start(folded, request, queries)
    if room is not None:
        job = _prepare(folded, queries, room=room, dtype=request.dtype)
        # Where the negative terms cancel much of the positive ones, float32 is not enough.
        is_retried = request.dtype == np.float32 and (on_host or is_signed)
        for dtype in (request.dtype, np.dtype(np.float64))[: 1 + is_retried]:
            if on_host and not np.asarray(progress.pending).any():
                break
            progress = _attempt(job, request, queries, progress, dtype, is_signed, on_host)
    if not on_host or np.asarray(progress.pending).any():
        progress = _exactly(folded, queries, progress)
    return _finish(request, queries, progress)


_at_once = wide(_values)


@partial(jax.jit, static_argnums=1)
def _packed(result: Result, dtype: np.dtype) -> Result:
    value = pack(result.value.wide(), dtype)
    return result._replace(value=value, log_sum=value)


@wide
def _start(folded: Folded, request: Request, queries: Queries) -> Progress:
    """Queries outside the bounds are settled already."""
    computed = screen(request, queries)[0] & (folded.status == Status.OK)
    none = jnp.zeros_like(computed)
    pending = computed & Frame(folded).contains(queries.points)
    # A sample outside is absent, and 0 keeps a weighted sum of leave-one-out values right.
    outside = 0.0 if queries.skip is not None and queries.wanted is None else -jnp.inf
    return Progress(pending, jnp.full(len(none), outside), jnp.full(len(none), Way.DIRECT, jnp.int16), none)


def _located(frame: Frame, queries: Queries) -> Array:
    points = frame.locate(queries.points)
    return jnp.where(jnp.isfinite(queries.points.wide()).all(axis=1), points, frame.centres[:, :1])


@wide
def _prepare(folded: Folded, queries: Queries, *, room: int, dtype: np.dtype) -> _Job:
    frame, skip = Frame(folded), queries.skip
    window, margin, points = frame.window, _margin(frame, dtype), _located(frame, queries)
    n, (d, m) = len(folded.mixture.samples), points.shape
    found = terms(frame, -margin, frame.high + margin, room)
    factors = None if frame.factors is None else frame.factors[found.owner]
    positive, negative = jnp.where(found.weights < 0, 0, found.weights), jnp.where(found.weights < 0, -found.weights, 0)
    weightings = positive, negative + _BLEND * positive
    totals = [
        log_total_of(as_weights(Precise(w), None), skip) + jnp.log(lax.stop_gradient(w.max())) for w in weightings
    ]
    log_peaks = -jnp.log(frame.widths).sum(axis=0) - window.log_mass(d)

    own = jnp.zeros(m)
    if skip is not None:
        owner = found.owner[n:]
        images = direct.Side((found.points[:, n:],), None, None, None, None if factors is None else 1 / factors[n:])
        owners = direct.Side((frame.centres[:, owner],), None, None)
        factor, exponent = direct.window_at(window, owners, images, 1 / frame.bandwidth)
        heights = (1 if factor is None else factor) * (1 if exponent is None else jnp.exp(exponent))
        own = jnp.where(skip >= 0, jnp.zeros(n).at[owner].add(found.weights[n:] * heights)[skip], 0)

    # Beyond an end, the terms that are left out are at least the query's own depth away, and on a circle the margin.
    is_near, log_dropped = jnp.zeros(m, bool), jnp.full(m, -jnp.inf)
    for k, inward in (*frame.domain.walls, *((k, inward) for k in frame.domain.circles for inward in (1, -1))):
        depth = frame.depth(points, k, inward)
        u = inward * (depth + margin[k] * frame.is_circle[k]) / frame.widths[k].max()
        log = window.along_axis(u) if window.is_log else jnp.log(1.0 * window.along_axis(u))
        is_near |= (depth < margin[k]) & ~frame.is_circle[k]
        size = jnp.abs(found.weights).sum() if frame.is_circle[k] else jnp.where(depth < margin[k], 0, negative.sum())
        log_dropped = jnp.maximum(log_dropped, log + jnp.log(4 * d * size))
    # Weights and the left-out sample's terms are plain numbers here, which can underflow.
    is_lost = (frame.weights.logs.min() < -LARGEST_EXPONENT) | (skip is not None and window.is_log)
    log_dropped = jnp.where(is_lost, jnp.maximum(log_dropped, -LARGEST_EXPONENT), log_dropped) + log_peaks.max()
    return _Job(
        tuple(plain_mixture(found.points, frame.bandwidth, w, window, factors) for w in weightings),  # type: ignore[arg-type]
        jnp.stack([jnp.broadcast_to(total, m) for total in totals]),
        log_total_of(frame.kept(), skip),
        Precise(points.T),
        is_near,
        (own, jnp.zeros(m) if skip is None else log_peaks[skip]),
        lax.stop_gradient(jnp.where(found.is_complete, log_dropped, jnp.inf)),
    )


def _attempt(
    job: _Job, request: Request, queries: Queries, progress: Progress, dtype: np.dtype, is_signed: bool, on_host: bool
) -> Progress:
    tolerance, wanted = _plan(job, request.tolerance, progress.pending, dtype=dtype, is_again=dtype != request.dtype)

    def run(mixture: Mixture, wanted: Array) -> Result:
        return engine(mixture, Queries(job.points, queries.skip, wanted), dtype, tolerance, request.method)

    if on_host or not is_signed:
        results = list(map(run, job.mixtures[: 1 + is_signed], wanted))
    else:  # as a loop, so that the engine is compiled once
        weights = jnp.stack([mixture.weights.wide() for mixture in job.mixtures])  # type: ignore[union-attr]
        both = lax.map(
            lambda lane: run(dataclasses.replace(job.mixtures[0], weights=Precise(lane[0])), lane[1]),
            (weights, jnp.stack(wanted)),
        )
        results = [jax.tree.map(lambda a, k=k: a[k], both) for k in range(2)]
    return _settle(job, results, wanted, tolerance / request.tolerance, request.tolerance, progress)


@wide
def _plan(job: _Job, tolerance: Array, pending: Array, *, dtype: np.dtype, is_again: bool) -> tuple[Array, Any]:
    """The engine's tolerance, and the queries that each of the two sums is wanted at."""
    pending &= job.log_dropped < jnp.inf
    share = 1e-4 if is_again else 0.6
    return jnp.maximum(share * tolerance, 1e-12 if dtype == np.float64 else 1e-5), (pending, pending & job.is_near)


@wide
def _settle(
    job: _Job, results: list[Result], wanted: Any, share: Array, tolerance: Array, progress: Progress
) -> Progress:
    """Everything is measured against the positive sum P, of which the engine's error is a `share` of the tolerance."""
    logs = [result.value.wide()[:, 0] + total for result, total in zip(results, job.log_totals)]
    is_empty = logs[0] == -jnp.inf
    positive = jnp.where(is_empty | ~wanted[0], 0, logs[0])
    rest = 1 - job.own[0] * jnp.exp(tiles.smaller(job.own[1] - positive, LARGEST_EXPONENT))
    size = jnp.ones_like(rest)
    if len(results) > 1:
        blend = jnp.exp(jnp.where(wanted[1] & ~is_empty, logs[1] - positive, -jnp.inf))
        rest, size = rest + jnp.where(wanted[1], _BLEND - blend, 0), size + jnp.where(wanted[1], _BLEND + blend, 0)
    good = share * size + jnp.exp(job.log_dropped - positive) / tolerance <= 0.9 * rest
    value = positive + jnp.log(jnp.where(good, rest, 1)) - job.log_norm
    good = wanted[0] & jnp.where(is_empty, job.log_dropped == -jnp.inf, good)
    settled = progress.settle(jnp.where(is_empty, -jnp.inf, value), results[0].way[:, 0], good, wanted[0])
    return settled._replace(redone=settled.redone | (wanted[0] & results[0].redone[:, 0]))


@wide
def _exactly(folded: Folded, queries: Queries, progress: Progress) -> Progress:
    frame = Frame(folded)
    sums = _kernels.log_sums(frame.kernels, frame.weights, _located(frame, queries), queries.skip, progress.pending)
    return progress.settle(sums - log_total_of(frame.kept(), queries.skip), Way.DIRECT)


@wide
def _finish(request: Request, queries: Queries, progress: Progress) -> Result:
    computed, otherwise = screen(request, queries)
    # NaN times the query, because a NaN that `where` puts in has a silent zero gradient.
    spoiled = jnp.where(computed, 0, otherwise) * jnp.where(otherwise[:, None] == 0, 0, queries.points.wide()).sum(1)
    value = Precise((jnp.where(computed, progress.log_sum, 0) + spoiled)[:, None])
    return Result(value, value, jnp.where(computed, progress.way, 0)[:, None], progress.redone[:, None])
