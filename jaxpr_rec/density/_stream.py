"""A Parzen estimate over more samples than memory holds: a weighted mean of its chunks' estimates."""

import dataclasses
import functools
import math
import re
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxpr_rec._core.checks import as_queries, require
from jaxpr_rec._core.columns import remembers_columns, require_same_columns
from jaxpr_rec._core.data import rows_check
from jaxpr_rec._core.opaque import is_eager
from jaxpr_rec._core.precise import as_precise, float_type, on_device
from jaxpr_rec._core.progress import with_bar
from jaxpr_rec._core.report import Status
from jaxpr_rec._pairs.log_density import log_density
from jaxpr_rec._pairs.mixture import Mixture, make_mixture
from jaxpr_rec._pairs.request import Queries, make_request
from jaxpr_rec.density import _rules
from jaxpr_rec.density._chunks import Source, read_ahead
from jaxpr_rec.density._grid import Grid, grid_limits, make_grid


@dataclasses.dataclass(frozen=True, eq=False)
class StreamedParzen:
    """A Parzen estimate that reads its samples again for each call, made by `stream_parzen`.

    Its methods are `Parzen`'s, with the same accuracy. They run eagerly: not under `jit`, `vmap` or `grad`.
    """

    bandwidth: Any
    _source: Source = dataclasses.field(repr=False)
    _fit: Callable[..., Mixture] = dataclasses.field(repr=False)

    def logpdf(self, q: Any, method: str = "auto", *, tolerance: Any = None) -> Array:
        """The log density at each query, in one pass. The queries must fit in memory."""
        require_same_columns(self, q, "q")
        q = on_device(as_precise(q, "q"))
        total, weight, shape = np.array(-np.inf), -np.inf, None
        for mixture, log_weight, _ in self._chunks(q):
            points, first_shape = as_queries(q, mixture.samples.shape[1])
            if shape is None:
                require([rows_check(Status.BAD_QUERIES, "q", points)])
            found = log_density(make_request(mixture, method, tolerance), Queries(points)).value.read()
            total, weight = np.logaddexp(total, np.asarray(found) + log_weight), np.logaddexp(weight, log_weight)
            shape = first_shape
        return jnp.asarray((total - weight).reshape(shape), float_type())

    def pdf(self, q: Any, method: str = "auto", *, tolerance: Any = None) -> Array:
        return jnp.exp(self.logpdf(q, method, tolerance=tolerance))

    def grid(self, size: Any = 256, *, limits: Any = None, bandwidths: Any = None) -> Grid:
        """The density on a regular grid. Without `limits` it takes a second pass, to find them."""
        is_whole = limits is None
        if is_whole:
            _require_second_pass(self._source, "limits")
            ends = np.stack([grid_limits(mixture, bandwidths) for mixture, *_ in self._chunks()])
            limits = np.stack([ends[..., 0].min(axis=0), ends[..., 1].max(axis=0)], axis=1)
        mean, weight = np.array(0.0), -np.inf
        for mixture, log_weight, _ in self._chunks(limits, bandwidths):
            grid, weight = make_grid(mixture, size, limits, bandwidths), np.logaddexp(weight, log_weight)
            share = math.exp(log_weight - weight)
            mean = (1 - share) * mean + share * np.asarray(grid.pdf, np.float64)
        return dataclasses.replace(grid, pdf=jnp.asarray(mean, float_type()), _is_whole=is_whole)

    def _chunks(self, *arguments: Any) -> Iterator[tuple[Mixture, float, int]]:
        """Each chunk's mixture, log weight and first row. The next is read, checked and sent over meanwhile."""
        if not is_eager((self.bandwidth, arguments)):
            raise ValueError("A streamed density reads its source from Python, so call it outside jit, vmap and grad.")
        yield from with_bar(read_ahead(self._load()), "reading", self._source.chunk_count)

    def _load(self) -> Iterator[tuple[Mixture, float, int]]:
        start, is_empty = 0, True
        for samples, weights in self._source:
            if weights is None or np.any(weights != 0):
                try:
                    mixture = self._fit(samples, self.bandwidth, weights=weights)
                except ValueError as error:
                    in_source = re.sub(r"(?<=\brow )\d+", lambda row, start=start: str(start + int(row[0])), str(error))  # type: ignore[misc]
                    raise ValueError(in_source) from None
                is_empty = False
                yield on_device(mixture), math.log(len(samples)) if weights is None else _log_sum(weights), start
            start += len(samples)
        if is_empty:
            raise ValueError("source must have at least one row with positive weight.")


@remembers_columns
def stream_parzen(
    source: Any,
    bandwidth: Any = "auto",
    *,
    window: Any = "gaussian",
    radial: bool = False,
    weights: Any = None,
    counts: bool = False,
    bandwidth_matrix: Any = None,
    chunk_rows: int | None = None,
) -> StreamedParzen:
    """`fit_parzen` for samples that do not fit in memory. Peak memory does not grow with their number.

    Args:
        source: An array that can be sliced by rows, such as a `numpy.memmap`; or an iterable of chunks, each an
            array of rows or a tuple (rows, weights); or a function that returns such an iterable. An iterator
            gives one pass only, and a bandwidth rule takes one or two of its own.
        weights: For an array: one for each row, which may be memory-mapped too.
        chunk_rows: How many rows to hold at once. The default is about four million numbers' worth.

    The other arguments are those of `fit_parzen`.

    >>> import numpy as np, jaxpr_rec as pr
    >>> chunks = (np.full(1000, 2.0) for _ in range(3))
    >>> print(f"{pr.density.stream_parzen(chunks, 1.0).pdf(2.0):.5f}")
    0.39894
    """
    source = Source(source, weights, chunk_rows)
    fit = functools.partial(make_mixture, window=window, radial=radial, bandwidth_matrix=bandwidth_matrix)
    if bandwidth_matrix is not None and isinstance(bandwidth, str) and bandwidth == "auto":
        return StreamedParzen(None, source, fit)
    if bandwidth is None or (bandwidth_matrix is not None):
        raise ValueError("Give one of bandwidth and bandwidth_matrix.")
    if isinstance(bandwidth, str):
        _require_second_pass(source, "a bandwidth as numbers")
        bandwidth = _rules.by_rule_in_chunks(StreamedParzen(None, source, fit)._chunks, bandwidth, counts)
    return StreamedParzen(jax.tree.map(np.copy, bandwidth), source, fit)


def _require_second_pass(source: Source, instead: str) -> None:
    if not source.is_repeatable:
        raise ValueError(f"source is an iterator, which gives one pass. Give {instead}, or a function that makes one.")


def _log_sum(weights: np.ndarray) -> float:
    largest = float(weights.max())
    return math.log(largest) + math.log((weights.astype(np.float64) / largest).sum())
