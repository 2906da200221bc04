"""Nearest neighbours, and the density and the classifiers that come from them or from Parzen windows."""

from functools import partial

import numpy as np
from scipy.spatial import KDTree
from scipy.special import gammaln, logsumexp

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


def density(n, m, d, part=None):
    """Fit and score with k = √n. The peers score only the first `part` queries, with a tree that costs them nothing."""
    x, q, k = normal(n, d), normal(m, d, 1), round(n**0.5)
    expected = np.sort([np.linalg.norm(x - point, axis=1) for point in q[:20]])[:, k - 1]

    def log_density(radii):
        return np.log(k / n) - d * np.log(radii * np.pi**0.5) + gammaln(d / 2 + 1)

    def error(found):
        return bounds_used(found[:20], log_density(expected))

    def peer(fit, radii):
        built = fit() if part else None
        return Peer(lambda: log_density(radii(built or fit(), q[:part])), (part or m) / m, 2, error)

    from sklearn.neighbors import NearestNeighbors

    search = NearestNeighbors(n_neighbors=k, n_jobs=-1 if part else None)
    peers = {"scikit-learn": peer(lambda: search.fit(x), lambda search, q: search.kneighbors(q)[0][:, -1])}
    if d <= 8:
        peers["scipy"] = peer(lambda: KDTree(x), lambda tree, q: tree.query(q, [k], workers=-1 if part else 1)[0][:, 0])
    return Trial(lambda: pr.density.fit_neighbors(x).logpdf(q), error, peers)


def labelled(n, m, d):
    x = normal(n, d)
    return x, (x[:, 0] + normal(n, 1, 2)[:, 0] > 0) + 1 * (x[:, -1] > 1), normal(m, d, 1)


def votes(n, m, d, k=5):
    from sklearn.neighbors import KNeighborsClassifier

    x, y, q = labelled(n, m, d)
    expected = [np.bincount(y[np.argsort(np.linalg.norm(x - point, axis=1))[:k]], minlength=3) / k for point in q[:20]]

    def error(found):
        return bounds_used(found[:20], expected)

    peer = KNeighborsClassifier(k, n_jobs=-1 if n > 1000 else None)
    peers = {"scikit-learn": Peer(lambda: peer.fit(x, y).predict_proba(q), target=2, error=error)}
    return Trial(lambda: pr.classify.fit_neighbors(x, y, k=k).predict_proba(q), error, peers)


def parzen_rule(n, m, d, part=None, h=0.3):
    from sklearn.neighbors import KernelDensity

    x, y, q = labelled(n, m, d)

    def posterior(joint):
        return np.exp(joint - logsumexp(joint, axis=0)).T

    terms = -((q[:20, None] - x) ** 2).sum(axis=-1) / (2 * h * h)
    expected = posterior([logsumexp(terms[:, y == c], axis=1) for c in range(3)])

    def error(found):
        return bounds_used(found[:20], expected)

    def scikit_learn():
        fits = (KernelDensity(bandwidth=h, rtol=1e-4).fit(x[y == c]) for c in range(3))
        return posterior([kde.score_samples(q[:part]) + np.log((y == c).mean()) for c, kde in enumerate(fits)])

    parzen = partial(pr.density.fit_parzen, bandwidth=h)
    peers = {"scikit-learn": Peer(scikit_learn, (part or m) / m, 2, error)}
    return Trial(lambda: pr.classify.fit_bayes(x, y, density=parzen).predict_proba(q), error, peers)


NEAREST = {
    "k=10, n = m = 1e6, d=2": partial(nearest, 10**6, 10**6, 2, 1),
    "k=10, n = m = 2e5, d=3": partial(nearest, 200_000, 200_000, 3),
    "k=10, n=1e5, m=1e4, d=6": partial(nearest, 10**5, 10**4, 6),
    "k=10, n=1e5, m=2e4, d=32": partial(nearest, 10**5, 20_000, 32, 2),
}

NEIGHBOUR_RULES = {
    "kN density, n = m = 500, d=2": partial(density, 500, 500, 2),
    "kN density, n = m = 1e5, d=2": partial(density, 10**5, 10**5, 2, 10**4),
    "kN density, n=1e5, m=1e4, d=6": partial(density, 10**5, 10**4, 6, 2000),
    "5 neighbours vote, n = m = 500, d=4": partial(votes, 500, 500, 4),
    "5 neighbours vote, n = m = 1e5, d=3": partial(votes, 10**5, 10**5, 3),
    "5 neighbours vote, n=1e5, m=1e4, d=32": partial(votes, 10**5, 10**4, 32),
    "316 neighbours vote, n=1e5, m=3e4, d=2": partial(votes, 10**5, 30_000, 2, 316),
    "Parzen classifier, n = m = 500, d=4": partial(parzen_rule, 500, 500, 4),
    "Parzen classifier, n = m = 3e4, d=4": partial(parzen_rule, 30_000, 30_000, 4, 1000),
}
