"""The rules that take one or two passes over the rows, whether those are in memory or come in chunks."""

import functools
import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxpr_rec._core.meshes import is_spread
from jaxpr_rec._core.precise import Precise, as_precise
from jaxpr_rec._core.pytree import is_concrete
from jaxpr_rec._core.wide import wide
from jaxpr_rec._pairs.mixture import Mixture
from jaxpr_rec._pairs.problem import clean_samples, relative
from jaxpr_rec.density import _spectrum
from jaxpr_rec.density._column import NORMAL_WIDTH, Column, column
from jaxpr_rec.density._neighbourhood import by_likelihood
from jaxpr_rec.density._reference import effective_size, moments, scott, silverman_factor
from jaxpr_rec.density._sketch import SKETCH_ROWS, Sketch, merged, sketch
from jaxpr_rec.density._ties import SMOOTH

BY_MOMENTS = ("scott", "silverman")
BY_QUARTILES = ("nrd0", "nrd")
BY_SPECTRUM = ("sheather_jones", "sheather_jones_direct", "isj")

_LARGE = 2**16  # rows, beyond which it is worth scoring more of the sketch

Chunks = Callable[[], Iterable[tuple[Mixture, float, int]]]  # each with the log of its weight, and its first row


class Survey(NamedTuple):
    """What one pass finds. Its methods are for use inside `in_float64`."""

    size: Any
    reference: Any  # Scott's bandwidths, or None where nothing needs them
    few: Any  # a `Sketch`, or None likewise

    def columns(self, counts: bool) -> Column:
        return jax.vmap(lambda values: column(values, self.few.shares, self.size, counts))(self.few.rows.wide().T)

    def least(self, columns: Column) -> Array:
        """Narrower bandwidths would show the rounding. A discrete axis among others may have as little as Scott's."""
        least = SMOOTH * columns.step
        if self.reference is None:
            return least
        least = least if len(least) == 1 else jnp.minimum(least, self.reference)
        return jnp.where(columns.width > 0, least, self.reference)  # the sketch may miss a column's few other values


def survey(mixture: Mixture, counts: bool, slots: int, needs_reference: bool = True) -> Survey:
    size = effective_size(mixture, counts)
    points, shares = points_and_shares(mixture)
    reference = scott(moments(mixture)[1], size) if needs_reference else None
    return Survey(size, reference, sketch(Precise(points), shares, slots) if slots else None)


def points_and_shares(mixture: Mixture, anchor: Array | None = None) -> tuple[Array, Array]:
    """Only numbers that float64 cannot hold are moved, since a centre near an outlier would cost the others digits."""
    samples, weights = clean_samples(mixture)
    return relative(samples.rows, _anchor(mixture) if anchor is None else anchor), weights.linear / weights.linear.sum()


def _anchor(mixture: Mixture) -> Array:
    samples, weights = clean_samples(mixture)
    if len(samples.rows) == 1:
        return jnp.zeros(mixture.samples.shape[1])
    return lax.stop_gradient(samples.given[weights.heaviest(mixture)].wide())


def in_memory(mixture: Mixture, rule: str, counts: bool) -> Array:
    """The Gaussian window's bandwidths. For use inside `in_float64`."""
    n, d = mixture.samples.shape
    slots = 0 if rule in BY_MOMENTS else n if rule in BY_QUARTILES else SKETCH_ROWS
    found = survey(mixture, counts, slots, needs_reference=rule != "auto" or d > 1 or n > slots)
    bins = functools.partial(_bins, mixture, nodes=_spectrum.node_count(n))
    return _select(found, bins, rule, counts and n <= slots, n > _LARGE)


def without_compiling(mixture: Mixture, rule: str) -> float | None:
    """The default for one short concrete column, by the same code on NumPy arrays, or else None.

    Compiling it would take thousands of times as long as running it.
    """
    samples, (n, d) = mixture.samples, mixture.samples.shape
    is_plain = rule == "auto" and d == 1 and n <= SKETCH_ROWS and not mixture.is_weighted and samples.rest is None
    if not (is_plain and is_concrete(samples)) or is_spread(samples):
        return None
    values, shares = np.asarray(samples.read())[:, 0], np.full(n, 1 / n)
    if values.dtype in (np.int64, np.uint64):
        return None
    with np.errstate(all="ignore"):
        values = values.astype(np.float64)
        axis = column(values, shares, n, False)
        bins = _spectrum.binned(values, shares, axis, _spectrum.node_count(n))
        return np.maximum(_by_spectrum(rule, n, bins, axis), SMOOTH * axis.step)


def _select(found: Survey, bins: Callable[[Column], Array], rule: str, counts: bool, is_large: bool) -> Array:
    """`counts` says that the sketch holds all rows, and that their weights count them."""
    if rule in BY_MOMENTS:
        return found.reference * (1 if rule == "scott" else silverman_factor(len(found.reference)))
    axes, size, d = found.columns(counts), found.size, found.few.rows.shape[1]
    least = found.least(axes)
    if rule == "auto" and d > 1:
        return by_likelihood(found.few, axes, least, size, counts, min(512 * d, 2048) if is_large else 512)[0]

    deviation: Any = None if found.reference is None else found.reference * size ** (1 / (d + 4))
    # From the rate and the normal reference of one axis to those of d.
    widening = size ** (1 / 5 - 1 / (d + 4)) * silverman_factor(d) / silverman_factor(1)
    if rule in BY_QUARTILES:
        scale = _smaller(deviation, jax.vmap(lambda axis: axis.quartile_range(size))(axes) / 1.34)
        return (0.9 if rule == "nrd0" else 1.06) * scale * size**-0.2 * widening
    bandwidths = jax.vmap(functools.partial(_by_spectrum, rule, size))(bins(axes), axes, deviation) * widening
    return jnp.where(axes.width > 0, jnp.maximum(bandwidths, least), least)


def _by_spectrum(rule: str, size: Any, bins: Any, axis: Column, deviation: Any = None) -> Any:
    spectrum = _spectrum.spectrum(bins, axis, size)
    if rule in ("auto", "isj"):
        return axis.width * (_spectrum.least_risk(spectrum) if rule == "auto" else _spectrum.botev(spectrum))
    scale = _smaller(deviation, axis.quartile_range(size, with_atom=False) / 1.349) / axis.width
    # A spread beyond the width measures the space between modes, and not the modes.
    scale = jnp.where(scale > 1, 1 / NORMAL_WIDTH, scale)
    return axis.width * _spectrum.sheather_jones(spectrum, scale, is_direct=rule != "sheather_jones")


def _bins(mixture: Mixture, axes: Column, nodes: int, anchor: Array | None = None) -> Array:
    points, shares = points_and_shares(mixture, anchor)
    return jax.vmap(lambda values, axis: _spectrum.binned(values, shares, axis, nodes))(points.T, axes)


def _smaller(deviation: Array, robust: Array) -> Array:
    return jnp.where(robust > 0, jnp.minimum(deviation, robust), deviation)


def in_chunks(chunks: Chunks, rule: str, counts: bool) -> tuple[np.ndarray, Mixture]:
    """What `in_memory` gives for the union of the chunks, and the last of them."""
    summaries, few, log_total, anchor = [], None, -math.inf, None
    for mixture, log_weight, start in chunks():
        summaries.append((log_weight, *_on_host(_summary(mixture))))
        log_total, n = np.logaddexp(log_total, log_weight), start + len(mixture.samples)
        if rule not in BY_MOMENTS:
            anchor, part = _chunk_sketch(mixture, anchor, as_precise(np.float64(start), "start"))
            part = Sketch(*_on_host(part))
            few = part if few is None else merged(few, part, math.exp(log_weight - log_total))

    log_weights, sizes, means, deviations = map(np.array, zip(*summaries))
    shares = np.exp(log_weights - log_total)
    offsets = means - means[0]
    offsets -= shares @ offsets
    deviation = np.hypot.reduce(np.sqrt(shares)[:, None] * np.hypot(deviations, offsets), axis=0)
    size = np.exp(log_total) if counts else 1 / (shares**2 / sizes).sum()
    with np.errstate(divide="ignore", invalid="ignore"):
        found = jax.tree.map(_exactly, Survey(size, scott(deviation, size), few))

    bins, counts = None, counts and n <= SKETCH_ROWS
    if rule in BY_SPECTRUM or (rule == "auto" and len(deviation) == 1):
        of_chunk = functools.partial(_chunk_bins, counts=counts, nodes=_spectrum.node_count(n))
        parts = (_on_host(of_chunk(mixture, anchor, found)) for mixture, *_ in chunks())
        bins = _exactly(sum(share * part for share, part in zip(shares, parts)))
    return _on_host(_from_chunks(found, bins, rule=rule, counts=counts, is_large=n > _LARGE)), mixture


def _exactly(array: Any) -> Precise:
    return as_precise(array, "x")


def _map_precise(function: Callable[[Precise], Any], tree: Any) -> Any:
    return jax.tree.map(function, tree, is_leaf=lambda node: isinstance(node, Precise))


def _on_host(tree: Any) -> Any:
    return _map_precise(lambda part: np.asarray(part.read()), tree)


def _widened(found: Survey) -> Survey:
    found = _map_precise(Precise.wide, found)
    return found._replace(few=found.few and found.few._replace(rows=Precise(found.few.rows)))


@wide
def _summary(mixture: Mixture) -> list[Precise]:
    """The effective size, the means and the deviations."""
    return [Precise(a) for a in (effective_size(mixture, False), *moments(mixture))]


@wide
def _chunk_sketch(mixture: Mixture, anchor: Precise | None, start: Precise) -> tuple[Precise, Any]:
    origin = _anchor(mixture) if anchor is None else anchor.wide()
    points, shares = points_and_shares(mixture, origin)
    few = sketch(Precise(points), shares, SKETCH_ROWS, start.wide().astype(int))
    return Precise(origin), (few.rows, Precise(few.shares), Precise(few.keys))


@wide
def _chunk_bins(mixture: Mixture, anchor: Precise, found: Survey, *, counts: bool, nodes: int) -> Precise:
    return Precise(_bins(mixture, _widened(found).columns(counts), nodes, anchor.wide()))


@wide
def _from_chunks(found: Survey, bins: Any, *, rule: str, counts: bool, is_large: bool) -> Precise:
    return Precise(_select(_widened(found), lambda _: bins.wide(), rule, counts, is_large))
