"""Nearest neighbours."""

from functools import partial

import numpy as np

import jaxpr_rec as pr
from bench.densities import normal
from bench.trial import Peer, Trial, bounds_used


def nearest(n, m, d, target=None, k=10):
    x, q = normal(n, d).astype(np.float32), normal(m, d, 1).astype(np.float32)

    def error(found):
        expected = [np.sort(np.linalg.norm(x - point.astype(float), axis=1))[:k] for point in q[:20]]
        return bounds_used(np.log(found[0][:20]), np.log(expected))

    def scikit_learn():
        from sklearn.neighbors import NearestNeighbors

        return NearestNeighbors(n_neighbors=k, n_jobs=-1).fit(x).kneighbors(q)

    return Trial(lambda: pr.nearest(q, x, k), error, {"scikit-learn": Peer(scikit_learn, target=target, error=error)})


NEAREST = {
    "k=10, n = m = 1e6, d=2": partial(nearest, 10**6, 10**6, 2, 1),
    "k=10, n = m = 2e5, d=3": partial(nearest, 200_000, 200_000, 3),
    "k=10, n=1e5, m=1e4, d=6": partial(nearest, 10**5, 10**4, 6),
    "k=10, n=1e5, m=2e4, d=32": partial(nearest, 10**5, 20_000, 32, 2),
}
