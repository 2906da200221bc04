"""The peers, each with its fastest settings, and a float64 reference. Each returns log densities."""

import functools

import jax
import numpy as np
from scipy import special, stats


def log_volume(x, h):
    return np.log(h * np.ones(x.shape[1]) * np.sqrt(2 * np.pi)).sum()


def reference(q, x, h, weights=None, skip=None, log_window=None):
    """Float64 brute force. `log_window` is the log of a normalised 1-D window, and the Gaussian by default."""
    logs = np.zeros(len(x)) if weights is None else np.log(weights)
    x, values = np.asarray(x, float), []
    for i, point in enumerate(np.asarray(q, float)):
        u, own = (point - x) / h, logs if skip is None else np.where(np.arange(len(x)) == skip[i], -np.inf, logs)
        terms = -np.einsum("nd,nd->n", u, u) / 2 if log_window is None else log_window(u).sum(axis=1)
        values.append(special.logsumexp(terms + own) - special.logsumexp(own))
    return np.array(values) - log_volume(x, h) + (0 if log_window is None else x.shape[1] * np.log(2 * np.pi) / 2)


def checked_queries(q, count=40):
    """Some queries to check: the furthest out, where fast methods fail, and the first few."""
    distances = (((q - np.median(q[:1000], axis=0)) / q[:1000].std(axis=0).clip(1e-30)) ** 2).sum(axis=1)
    ranks = np.unique(np.geomspace(1, len(q), count * 3 // 4).astype(int))
    return np.union1d(np.argsort(-distances)[ranks - 1], np.arange(min(count // 4, len(q))))


def keops(x, h, weights=None):
    """The samples are scaled here, once, so that extrapolating from a few queries does not multiply that cost."""
    from pykeops.numpy import LazyTensor

    def scaled(points):
        return (points / (h * np.sqrt(2))).astype(np.float32)

    columns = LazyTensor(scaled(x)[None])
    levels = None if weights is None else LazyTensor(np.log(weights / weights.mean()).astype(np.float32)[None, :, None])

    def score(q):
        exponents = -LazyTensor(scaled(q)[:, None]).sqdist(columns)
        sums = (exponents if levels is None else exponents + levels).logsumexp(1)[:, 0]
        return sums - np.log(len(x)) - log_volume(x, h)

    return score


def keops_sweep(q, x, bandwidths):
    """Sums for a vector of bandwidths, from one pass over the distances."""
    from pykeops.numpy import LazyTensor

    squares = LazyTensor(q[:, None].astype(np.float32)).sqdist(LazyTensor(x[None].astype(np.float32)))
    return (squares * LazyTensor((-0.5 / bandwidths**2).astype(np.float32)[None, None])).exp().sum(1)


def scikit_learn(x, h, weights=None):
    """Its tree is built here, once, and left out of its time."""
    from sklearn.neighbors import KernelDensity

    fitted = KernelDensity(bandwidth=1.0, rtol=1e-4).fit(x / h, sample_weight=weights)
    return lambda q: fitted.score_samples(q / h) - np.log(h * np.ones(x.shape[1])).sum()


def scipy(q, x):
    return stats.gaussian_kde(x.T).logpdf(q.T)


@functools.partial(jax.jit, static_argnums=2)
def jax_scipy(q, x, chunk):
    """In chunks of queries, without which it asks for the whole m × n matrix. Its bandwidth is Scott's matrix."""
    kde = jax.scipy.stats.gaussian_kde(x.T)
    return jax.lax.map(lambda part: kde.logpdf(part.T), q.reshape(-1, chunk, q.shape[1])).ravel()
