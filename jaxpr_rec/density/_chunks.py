"""Samples that do not fit in memory, read a chunk at a time."""

import mmap
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import numpy as np

T = TypeVar("T")
Chunk = tuple[Any, Any]  # samples, and their weights or None

_VALUES_IN_A_CHUNK = 2**22


class Source:
    """An array to slice, an iterable of chunks, or a function that returns such an iterable."""

    def __init__(self, source: Any, weights: Any, chunk_rows: int | None) -> None:
        self.is_array = hasattr(source, "shape")
        if not (self.is_array or callable(source) or isinstance(source, Iterable)):
            raise ValueError(f"source must be an array, an iterable of chunks or a function, not {type(source)}.")
        if weights is not None and not self.is_array:
            raise ValueError("weights goes with an array. Let the chunks be (samples, weights) tuples instead.")
        if weights is not None and len(weights) != len(source):
            raise ValueError(f"weights must have one entry for each of the {len(source)} rows, not {len(weights)}.")
        if chunk_rows is not None and (not isinstance(chunk_rows, int | np.integer) or chunk_rows < 1):
            raise ValueError(f"chunk_rows must be a positive whole number, not {chunk_rows!r}.")
        self.is_repeatable = not isinstance(source, Iterator)
        self._source, self._weights, self._chunk_rows, self._is_spent = source, weights, chunk_rows, False

    @property
    def chunk_count(self) -> int | None:
        return -(-len(self._source) // self._rows_for(self._source)) if self.is_array else None

    def __iter__(self) -> Iterator[Chunk]:
        """Chunks of one size, so that they share one compiled program, and then what is left."""
        if self._is_spent:
            raise ValueError("source is an iterator, and has been used up. Pass a function that makes a new one.")
        self._is_spent = not self.is_repeatable
        if self.is_array:
            size = self._rows_for(self._source)
            for start in range(0, len(self._source), size):
                yield _read(self._source, start, size), _read(self._weights, start, size)
        else:
            yield from self._regrouped(self._source() if callable(self._source) else self._source)

    def _rows_for(self, samples: Any) -> int:
        return self._chunk_rows or max(1, _VALUES_IN_A_CHUNK // max(1, int(np.prod(samples.shape[1:]))))

    def _regrouped(self, chunks: Iterable[Any]) -> Iterator[Chunk]:
        waiting: list[Chunk] = []
        rows, layout = 0, None
        for chunk in chunks:
            samples, weights = _copied(chunk)
            layout = layout or (samples.shape[1:], weights is None)
            if layout != (samples.shape[1:], weights is None):
                raise ValueError("Every chunk must have the features of the first, and weights if and only if it has.")
            if waiting and samples.dtype != waiting[0][0].dtype:  # joining them could round the digits of one
                yield _joined(waiting)
                waiting, rows = [], 0
            waiting.append((samples, weights))
            rows, size = rows + len(samples), self._rows_for(samples)
            if rows >= size:
                joined, whole = _joined(waiting), rows - rows % size
                yield from (_part(joined, start, start + size) for start in range(0, whole, size))
                waiting, rows = [_part(joined, whole, rows)] if rows > whole else [], rows - whole
        if rows:
            yield _joined(waiting)


def read_ahead(items: Iterator[T]) -> Iterator[T]:
    """Each item, while another thread makes the next. No item may be None."""
    worker = ThreadPoolExecutor(1)
    try:
        coming = worker.submit(next, items, None)
        while (item := coming.result()) is not None:
            coming = worker.submit(next, items, None)
            yield item
    finally:
        worker.shutdown(wait=False, cancel_futures=True)


def _read(array: Any, start: int, size: int) -> np.ndarray | None:
    if array is None:
        return None
    chunk = np.array(array[start : start + size], subok=np.ma.isMaskedArray(array))
    # Pages of a mapped file stay resident until they are given back. A private map's pages may hold the only copy.
    if isinstance(array, np.memmap) and array.mode not in ("c", None) and hasattr(mmap, "MADV_DONTNEED"):
        array._mmap.madvise(mmap.MADV_DONTNEED)  # type: ignore[attr-defined]
    return chunk


def _copied(chunk: Any) -> Chunk:
    """A reader may fill the same buffer again for its next chunk."""
    samples, weights = chunk if isinstance(chunk, tuple) else (chunk, None)
    if np.ndim(samples) == 0 or (weights is not None and np.shape(weights)[:1] != np.shape(samples)[:1]):
        raise ValueError("Each chunk must be an array of rows, or a tuple of such an array and a weight for each row.")
    return _read(samples, 0, len(samples)), _read(weights, 0, len(samples))


def _joined(chunks: list[Chunk]) -> Chunk:
    join: Callable[..., Any] = np.ma.concatenate if np.ma.isMaskedArray(chunks[0][0]) else np.concatenate
    samples, weights = zip(*chunks)
    return join(samples), None if weights[0] is None else np.concatenate(weights)


def _part(chunk: Chunk, start: int, end: int) -> Chunk:
    return chunk[0][start:end], None if chunk[1] is None else chunk[1][start:end]
