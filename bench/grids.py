"""Densities on a grid, in memory and streamed."""

import tempfile
from functools import partial
from pathlib import Path

import numpy as np

import jaxpr_rec as pr
from bench import peers
from bench.densities import normal
from bench.trial import Peer, Trial, bounds_used

H = 0.1


def error_at_nodes(x, nodes, values):
    """Near the peak and out along the diagonal, as a multiple of 1e-4 of the peak."""
    picked = np.r_[np.argsort(values)[-4:], np.linspace(0, len(values) - 1, 9).astype(int)]
    expected = np.exp(peers.reference(nodes[picked], x, H))
    return float(abs(values[picked] - expected).max() / (1e-4 * expected.max()))


def grid(d, size, target):
    x = normal(10**7, d)

    def error(grid):
        nodes = np.stack(np.meshgrid(*grid.axes, indexing="ij"), axis=-1).reshape(-1, d)
        return error_at_nodes(x, nodes, np.asarray(grid.pdf).ravel())

    def kdepy():
        from KDEpy import FFTKDE

        return FFTKDE(bw=H).fit(x).evaluate((size,) * d if d > 1 else size)

    peer = Peer(kdepy, target=target, error=lambda found: error_at_nodes(x, found[0].reshape(-1, d), found[1]))
    return Trial(lambda: pr.density.fit_parzen(x, H).grid(size), error, {"KDEpy FFTKDE": peer})


def streamed(job):
    """2e8 float32 rows in a file. They are one block of 1e6 over and over, whose density is the same."""
    block, folder = normal(10**6, 2).astype(np.float32), tempfile.TemporaryDirectory()
    path = Path(folder.name, "samples")
    with path.open("wb") as file:
        for _ in range(200):
            block.tofile(file)
    q = normal(100_000, 2, 1)

    def run(_keep=folder):
        kde = pr.density.stream_parzen(np.memmap(path, np.float32, "r", shape=(2 * 10**8, 2)), H)
        return kde.logpdf(q) if job == "logpdf" else kde.grid(256)

    def error(result):
        if job == "logpdf":
            checked = peers.checked_queries(q)
            return bounds_used(result[checked], peers.reference(q[checked], block, H))
        nodes = np.stack(np.meshgrid(*result.axes, indexing="ij"), axis=-1).reshape(-1, 2)
        return error_at_nodes(block, nodes, np.asarray(result.pdf).ravel())

    return Trial(run, error)


GRID = {
    "n=1e7, 1,024 nodes": partial(grid, 1, 1024, 1),
    "n=1e7, 256² nodes": partial(grid, 2, 256, 2),
    "n=1e7, 64³ nodes": partial(grid, 3, 64, 4),
}
STREAM = {"2e8 rows, d=2, m=1e5": partial(streamed, "logpdf"), "2e8 rows, 256² nodes": partial(streamed, "grid")}
