"""Float64 brute force, written from the definitions and sharing no code with the library."""

import numpy as np
from scipy import integrate, special

LOG_WINDOWS = {
    "box": lambda u: np.log(1.0 * (u <= 0.5)),
    "gaussian": lambda u: -(u**2) / 2 - np.log(2 * np.pi) / 2,
    "exponential": lambda u: -u - np.log(2),
    "triangular": lambda u: np.log(np.maximum(1 - u, 0)),
    "epanechnikov": lambda u: np.log(3 / 4 * np.maximum(1 - u**2, 0)),
    "biweight": lambda u: np.log(15 / 16 * np.maximum(1 - u**2, 0) ** 2),
    "triweight": lambda u: np.log(35 / 32 * np.maximum(1 - u**2, 0) ** 3),
    "cosine": lambda u: np.log(np.pi / 4 * np.sin(np.pi / 2 * np.maximum(1 - u, 0))),
}


def ramp(u):
    """A user's window that is one-sided and not normalised."""
    return 7 * abs(u) * ((u > 0) & (u < 2))


def log_window(window, u):
    return np.log(ramp(u) / 14) if window is ramp else LOG_WINDOWS[window](abs(u))


def as_rows(x):
    x = np.asarray(x)
    x = x.astype(np.longdouble if x.dtype.kind in "iu" and x.dtype.itemsize == 8 else np.float64)
    return x.reshape(len(x), -1)


def radial_log_mass(window, d):
    end = {"box": 0.5, "gaussian": 60, "exponential": 300}.get(window, 1)
    inner = integrate.quad(lambda r: r ** (d - 1) * np.exp(LOG_WINDOWS[window](r)), 0, end, epsabs=0, epsrel=1e-13)[0]
    return np.log(2 * inner) + d / 2 * np.log(np.pi) - special.gammaln(d / 2)


def log_sum(logs, signs):
    top = logs.max()
    return top if top == -np.inf else top + np.log((signs * np.exp(logs - top)).sum())


@np.errstate(divide="ignore", over="ignore")
def logpdf(
    q, x, bandwidth=1.0, *, window="gaussian", radial=False, weights=None, log_weights=None, factors=None,
    bandwidth_matrix=None, skip=None,
):  # fmt: skip
    """The log Parzen estimate. Query i leaves sample skip[i] out."""
    q, x = as_rows(q), as_rows(x)
    n, d = x.shape
    signs = np.ones(n) if weights is None else np.sign(weights)  # a finite difference takes a zero weight below 0
    if log_weights is None:
        log_weights = np.zeros(n) if weights is None else np.log(abs(np.asarray(weights, float)))
    log_weights = np.asarray(log_weights, float)
    factors = np.ones(n) if factors is None else np.asarray(factors, float)
    h = np.asarray(bandwidth, float) * np.ones(d)
    if bandwidth_matrix is not None:
        root = np.linalg.cholesky(np.asarray(bandwidth_matrix, float))
        h, whitener = root.diagonal(), np.linalg.inv(root)
    log_mass = radial_log_mass(window, d) if radial else 0
    values = []
    for i, point in enumerate(q):
        keep = (log_weights > -np.inf) & (np.arange(n) != (-1 if skip is None else skip[i]))
        delta = (point - x[keep]).astype(float)
        u = (delta / h if bandwidth_matrix is None else delta @ whitener.T) / factors[keep, None]
        logs = log_window(window, np.linalg.norm(u, axis=1)) if radial else log_window(window, u).sum(axis=1)
        logs = logs + log_weights[keep] - d * np.log(factors[keep])
        values.append(log_sum(logs, signs[keep]) - log_sum(log_weights[keep], signs[keep]))
    return np.array(values) - np.log(h).sum() - log_mass


def loo_logpdf(x, bandwidth=1.0, rows=None, **options):
    rows = np.arange(len(x)) if rows is None else rows
    return logpdf(np.asarray(x)[rows], x, bandwidth, skip=rows, **options)


def assert_within_bound(actual, expected, absolute=1e-4, relative=1e-5):
    """The accuracy contract: |actual - expected| ≤ 1e-4 + 1e-5 |expected| everywhere."""
    assert np.shape(actual) == np.shape(expected)
    np.testing.assert_allclose(np.asarray(actual, float), expected, atol=absolute, rtol=relative, equal_nan=False)
