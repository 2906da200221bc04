"""Streamed densities agree with brute force, hold little, and long jobs can be watched and stopped."""

import io
import sys
import threading
import tracemalloc

import jax
import numpy as np
import oracle
import pytest

import jaxpr_rec as pr
from jaxpr_rec._core import progress
from jaxpr_rec._pairs import log_density
from jaxpr_rec.density._chunks import read_ahead

RNG = np.random.default_rng(0)
X = 1.7e9 + RNG.standard_t(4, (1000, 2)) * [30, 1]
Q = X[:40] + RNG.normal(size=(40, 2))
W = np.where(np.arange(1000) // 250 == 1, 0, RNG.lognormal(0, 2, 1000))  # one whole chunk has no weight
H = np.array([8.0, 0.3])


def ragged(*arrays):
    pieces = [np.split(array, [1, 1, 130, 900]) for array in arrays]
    return iter(pieces[0]) if len(arrays) == 1 else zip(*pieces)


@pytest.mark.parametrize("mode", ["r", "c"])
def test_memory_mapped_array_with_a_rule(tmp_path, mode):
    np.save(tmp_path / "x.npy", X - 5 * (mode == "c"))
    mapped = np.load(tmp_path / "x.npy", mmap_mode=mode)
    if mode == "c":  # the changes exist in memory alone, and must outlive a pass
        mapped[:] = X
    kde = pr.density.stream_parzen(mapped, "scott", weights=W, chunk_rows=250)
    size = W.sum() ** 2 / (W**2).sum()
    np.testing.assert_allclose(kde.bandwidth, np.sqrt(np.cov(X.T, aweights=W).diagonal()) * size ** (-1 / 6), rtol=1e-6)
    oracle.assert_within_bound(kde.logpdf(Q), oracle.logpdf(Q, X, kde.bandwidth, weights=W))


@pytest.mark.parametrize("columns", [0, slice(None)], ids=["one", "two"])
def test_the_default_rule_gives_what_it_does_in_memory(columns):
    streamed = pr.density.stream_parzen(X[:, columns], weights=W, chunk_rows=250).bandwidth
    np.testing.assert_allclose(streamed, pr.density.select_bandwidth(X[:, columns], weights=W), rtol=1e-3)


def test_ragged_chunks_from_a_function_and_their_grid():
    kde = pr.density.stream_parzen(lambda: ragged(X, W), H, chunk_rows=250)
    oracle.assert_within_bound(kde.logpdf(Q), oracle.logpdf(Q, X, H, weights=W))
    grid = kde.grid(12)
    nodes = np.stack(np.meshgrid(*grid.axes, indexing="ij"), -1).reshape(-1, 2)
    expected = np.exp(oracle.logpdf(nodes, X, H, weights=W))
    np.testing.assert_allclose(grid.pdf.ravel(), expected, atol=1e-4 * expected.max())
    assert (nodes.min(axis=0) < X[W > 0].min(axis=0)).all() and (nodes.max(axis=0) > X[W > 0].max(axis=0)).all()


def test_an_iterator_gives_one_pass_and_may_reuse_its_buffer():
    def reader():
        buffer = np.empty((100, 2))
        for start in range(0, 1000, 100):
            buffer[:] = X[start : start + 100]
            yield buffer

    with pytest.raises(ValueError, match="one pass"):
        pr.density.stream_parzen(reader())
    kde = pr.density.stream_parzen(reader(), H, chunk_rows=250)
    with pytest.raises(ValueError, match="Give limits"):
        kde.grid(8)
    oracle.assert_within_bound(kde.logpdf(Q), oracle.logpdf(Q, X, H))
    with pytest.raises(ValueError, match="used up"):
        kde.logpdf(Q)


def test_bad_input():
    bad = X.copy()
    bad[777, 1] = np.nan
    with pytest.raises(ValueError, match="row 777"):
        pr.density.stream_parzen(bad, H, chunk_rows=250).logpdf(Q)
    with pytest.raises(ValueError, match="features of the first"):
        pr.density.stream_parzen([X, X[:, :1]], 1.0).logpdf(Q)
    with pytest.raises(ValueError, match="at least one row"):
        pr.density.stream_parzen([], 1.0).logpdf(Q)
    with pytest.raises(ValueError, match="outside jit"):
        jax.jit(pr.density.stream_parzen(X, H).logpdf)(Q)
    with pytest.raises(ValueError, match="stream_parzen"):
        pr.density.fit_parzen(ragged(X))


def test_host_memory_does_not_grow_with_the_stream():
    def peak(chunks):
        kde = pr.density.stream_parzen((np.ones((20_000, 2)) for _ in range(chunks)), 1.0, chunk_rows=20_000)
        tracemalloc.start()
        kde.logpdf([[0.0, 0.0]])
        held = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return held

    peak(1)
    assert peak(200) < 15 * 20_000 * 2 * 8


def test_the_next_chunk_is_read_while_one_is_in_use():
    second_was_read = threading.Event()

    def chunks():
        yield 1
        second_was_read.set()
        yield 2

    items = read_ahead(chunks())
    assert next(items) == 1 and second_was_read.wait(60)


def test_a_long_exact_job_runs_in_parts_that_an_interrupt_can_stop(monkeypatch):
    x = RNG.normal(size=5000)
    kde = pr.density.fit_parzen(x, 0.2)
    monkeypatch.setattr(log_density, "_PART", 1)
    oracle.assert_within_bound(kde.logpdf(x, "exact")[::50], oracle.logpdf(x[::50], x, 0.2))

    def interrupted(parts, _):
        assert len(parts) == 5
        yield parts[0]
        raise KeyboardInterrupt

    monkeypatch.setattr(log_density, "with_bar", interrupted)
    with pytest.raises(KeyboardInterrupt):
        kde.logpdf(x, "exact")


@pytest.mark.parametrize("is_terminal", [True, False])
def test_the_bar_is_for_terminals_only(monkeypatch, is_terminal):
    screen = io.StringIO()
    screen.isatty = lambda: is_terminal
    monkeypatch.setattr(sys, "stderr", screen)
    bar = progress.with_bar(range(3), "summing")
    bar.refresh()
    assert ("summing" in screen.getvalue()) == is_terminal
    bar.close()
