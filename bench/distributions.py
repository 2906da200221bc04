"""Bounds, periods, and what a fitted density can do besides `logpdf`."""

from functools import partial

import jax
import numpy as np
from scipy import optimize, special, stats

import jaxpr_rec as pr
from bench.bounds_study import by_getdist
from bench.densities import normal
from bench.trial import Peer, Trial, bounds_used

fit = pr.density.fit_parzen


def on_a_domain(n, **domain):
    """The peer is our own estimate with open ends. Few queries take the exact way, and so check the fast one."""
    x, q = abs(normal(n, 2)), abs(normal(n, 2, 1))
    error = lambda values: bounds_used(values[:16], fit(x, 0.1, **domain).logpdf(q[:16], "exact"))  # noqa: E731
    return Trial(lambda: fit(x, 0.1, **domain).logpdf(q), error, {"no domain": Peer(lambda: fit(x, 0.1).logpdf(q))})


def bounded_grid(n):
    """Each chooses its own bandwidth. bounds_study.py compares their accuracy."""
    x = np.c_[abs(normal(n, 1)), normal(n, 1, 1)]
    estimate = partial(fit, x, bounds=[(0, None), None])

    def error(grid):
        along = estimate().pdf(np.c_[grid.axes[0][::16], np.full(16, grid.axes[1][128])], "exact")
        return float(abs(grid.pdf[::16, 128] - along).max() / (1e-4 * grid.pdf.max()))

    return Trial(lambda: estimate().grid(256), error, {"getdist": Peer(partial(by_getdist, x), target=1)})


def one_feature(n):
    x = normal(n, 1)[:, 0]
    return x, stats.gaussian_kde(x, 0.2 / x.std(ddof=1))


def cdf(n, m):
    (x, peer), q = one_feature(n), normal(m, 1, 1)[:, 0]
    theirs = lambda: [peer.integrate_box_1d(-np.inf, end) for end in q[:200]]  # noqa: E731
    error = lambda values: float(abs(values[:200] - np.array(theirs())).max() / 1e-6)  # noqa: E731
    return Trial(lambda: fit(x, 0.2).cdf(q), error, {"scipy": Peer(theirs, min(1, 200 / m), 1)})


def quantile(n):
    (x, peer), p = one_feature(n), np.array([0.025, 0.16, 0.5, 0.84, 0.975])

    def theirs():
        return [optimize.brentq(lambda q, p=chance: peer.integrate_box_1d(-np.inf, q) - p, -9, 9) for chance in p]

    error = lambda found: float(abs(special.ndtr((found[:, None] - x) / 0.2).mean(axis=1) - p).max() / 1e-9)  # noqa: E731
    return Trial(lambda: fit(x, 0.2).quantile(p), error, {"scipy, with brentq": Peer(theirs, target=1)})


def draws(n):
    x, key = normal(n, 2), jax.random.key(0)
    kde, peer = fit(x, 0.3), stats.gaussian_kde(x.T, 0.3)
    error = lambda found: float(abs(found.var(axis=0) / (x.var(axis=0) + 0.09) - 1).max() / (5 * np.sqrt(2 / n)))  # noqa: E731
    return Trial(lambda: kde.sample(key, n), error, {"scipy": Peer(partial(peer.resample, n, 0), target=1)})


DISTRIBUTIONS = {
    "logpdf, n = m = 1e6, d=2, bounded": partial(on_a_domain, 10**6, bounds=(0, None)),
    "logpdf, n = m = 1e6, d=2, periodic": partial(on_a_domain, 10**6, period=[3, None]),
    "bounded 256² grid, default bandwidth, n=3,000": partial(bounded_grid, 3000),
    "bounded 256² grid, default bandwidth, n=1e6": partial(bounded_grid, 10**6),
    "cdf, n = m = 200": partial(cdf, 200, 200),
    "cdf, n=1e5, m=1,000": partial(cdf, 10**5, 1000),
    "5 quantiles, n=1e5": partial(quantile, 10**5),
    "1,000 draws, d=2": partial(draws, 1000),
    "1e6 draws, d=2": partial(draws, 10**6),
}
