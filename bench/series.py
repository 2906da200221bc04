"""Orthogonal series and stochastic approximation. No library offers these, so the peers are what NumPy users write."""

from functools import partial

import numpy as np
from numpy.polynomial import hermite, legendre
from scipy.special import gammaln

import jaxpr_rec as pr
from bench.densities import normal
from bench.trial import Peer, Trial, bounds_used


def hermite_series(n, terms=30):
    """Fit and evaluate at the samples. Ours also finds the mass, which the peer is spared."""
    x = normal(n, 1)[:, 0]
    norms = np.exp(-(np.arange(terms) * np.log(2) + gammaln(np.arange(terms) + 1) + np.log(np.pi) / 2))

    def numpy():
        envelope = np.exp(-(x**2) / 2)
        return hermite.hermval(x, norms * (envelope @ hermite.hermvander(x, terms - 1)) / n) * envelope

    def ours():
        return pr.density.fit_series(x, "hermite", terms, location=0.0, scale=1.0).expansion(x)

    return Trial(ours, lambda found: bounds_used(found, numpy()), {"NumPy": Peer(numpy, target=2 if n > 1e4 else 1)})


def legendre_product(n, terms=16):
    x = np.random.default_rng(0).beta(2, 3, (n, 2))
    norms = 2 * np.arange(terms) + 1

    def numpy():
        left, right = (legendre.legvander(2 * axis - 1, terms - 1) for axis in x.T)
        return ((left @ (left.T @ right * np.outer(norms, norms) / n)) * right).sum(axis=1)

    def ours():
        return pr.density.fit_series(x, "legendre", terms, bounds=(0, 1)).expansion(x)

    return Trial(ours, lambda found: bounds_used(found, numpy()), {"NumPy": Peer(numpy, target=2)})


def above_median(theta, x):
    return (x < theta) - 0.5


def median(n):
    x = normal(n, 1)[:, 0]

    def loop():
        theta = 1.0
        for step, row in enumerate(x.tolist(), 1):
            theta -= 2.5 / step * ((row < theta) - 0.5)
        return theta

    def ours():
        return pr.density.robbins_monro(above_median, 1.0, x, rate=2.5).value

    return Trial(ours, lambda found: bounds_used(found, loop()), {"a Python loop": Peer(loop, target=2)})


SERIES = {
    "Hermite, 30 terms, n = m = 2,000": partial(hermite_series, 2000),
    "Hermite, 30 terms, n = m = 1e6": partial(hermite_series, 10**6),
    "Legendre, 16 × 16 terms, n = m = 1e6": partial(legendre_product, 10**6),
    "Robbins-Monro median, n=1e4": partial(median, 10**4),
    "Robbins-Monro median, n=1e6": partial(median, 10**6),
}
