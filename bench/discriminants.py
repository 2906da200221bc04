"""Perceptrons, minimum squared error and Fisher's discriminant."""

import warnings
from functools import partial

import jax
import numpy as np

import jaxpr_rec as pr
from bench.trial import Peer, Trial


def two_classes(*shape, noise=1.0):
    """Normal features, labelled by a plane and some noise."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=shape)
    return x, (x @ rng.normal(size=shape[-1]) + noise * rng.normal(size=shape[:-1]) > 0).astype(int)


def differs(actual, expected, tolerance=1e-6):
    return float(abs(np.asarray(actual) - expected).max() / (tolerance * abs(expected).max()))


def their_perceptron(x, y, epochs):
    from sklearn import config_context
    from sklearn.linear_model import Perceptron

    with config_context(assume_finite=True):
        return Perceptron(max_iter=epochs, tol=None, shuffle=False).fit(x, y)


def perceptron(n, d, epochs, target, count=None, textbook=False):
    """The textbook path must end at the peer's weights. The default must get no more rows wrong than they do."""
    warnings.simplefilter("ignore", pr.ConvergenceWarning)
    x, y = two_classes(count or 1, n, d)
    options = {"standardize": False, "pocket": False} if textbook else {}
    fit = partial(pr.classify.fit_perceptron, epochs=epochs, n_classes=2, **options)
    theirs = lambda some=None: [their_perceptron(*data, epochs) for data in zip(x[:some], y[:some])]  # noqa: E731
    many = jax.jit(jax.vmap(fit))
    if count:
        x = np.float32(x).astype(float)  # which vmap would round for us, and not for the peer
    narrow = np.float32(x), np.int32(y)

    def error(model):
        peers = theirs(16)
        if textbook:
            return differs(np.reshape(model.coef, (-1, 2, d))[:16, 1], np.array([peer.coef_[0] for peer in peers]))
        wrong = sum((peer.predict(a) != b).sum() for peer, a, b in zip(peers, x, y))
        return float(np.ravel(model.report.errors)[:16].sum() / (1.1 * wrong))

    ours = (lambda: many(*narrow)) if count else (lambda: fit(x[0], y[0]))
    return Trial(ours, error, {"scikit-learn": Peer(theirs, target=target)})


def descent(n, d, rates, steps, target):
    x, y = two_classes(n, d)
    Y, rates = pr.classify.normalize_signs(x, y), np.float32(np.geomspace(1e-3, 1, rates) / n)
    fit = partial(pr.classify.fit_mse, solver="gradient", steps=steps, tolerance=0, standardize=False)
    sweep = jax.jit(lambda x, rates: jax.vmap(lambda rate: fit(x, y, rate=rate).augmented)(rates))

    def loop(steps, Y):
        """All the rates at once, so that each step is two matrix products."""
        a = np.zeros((d + 1, len(rates)), Y.dtype)
        for _ in range(steps):
            a += rates * (Y.T @ (1 - Y @ a))
        return a.T

    def error(found):
        gram, a = Y.T @ Y, np.zeros((len(rates), d + 1))
        for _ in range(steps):
            a += rates[:, None] * (Y.sum(axis=0) - a @ gram)
        return differs(found, a, 1e-5)

    peer = Peer(partial(loop, 10, np.float32(Y)), 10 / steps, target)
    return Trial(lambda: sweep(x, rates), error, {"NumPy loop": peer})


def least_squares(n, d, target):
    x, y = two_classes(n, d)
    Y = np.c_[np.ones(n), x]
    peer = Peer(lambda: np.linalg.lstsq(Y, 1.0 - 2 * y)[0], target=target)
    return Trial(lambda: pr.classify.fit_mse(x, y), lambda m: differs(m.augmented, peer.run()), {"lstsq": peer})


def fisher(n, d, target):
    from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

    x, y = two_classes(n, d)
    peers = {
        f"scikit-learn, {solver}": Peer(partial(LinearDiscriminantAnalysis(solver=solver).fit, x, y), target=target)
        for solver in ("lsqr", "eigen")
    }
    expected = lambda: peers["scikit-learn, lsqr"].run().coef_[0] * (n - 2) / n  # noqa: E731
    return Trial(lambda: pr.classify.fit_fisher(x, y), lambda model: differs(model.coef[1], expected()), peers)


DISCRIMINANTS = {
    "512 perceptrons, 1,000 × 16, 20 epochs": partial(perceptron, 1000, 16, 20, 4, 512),
    "the same, textbook path": partial(perceptron, 1000, 16, 20, 4, 512, textbook=True),
    "perceptron, 2e5 × 64, 5 epochs": partial(perceptron, 200_000, 64, 5, 1),
    "perceptron, 2e5 × 64, 5 epochs, textbook path": partial(perceptron, 200_000, 64, 5, 1, textbook=True),
    "perceptron, 2e5 × 64, 50 epochs": partial(perceptron, 200_000, 64, 50, 1),
    "perceptron, 300 × 7, 20 epochs": partial(perceptron, 300, 7, 20, None),
    "MSE descent, 256 rates × 500 steps, 1e5 × 32": partial(descent, 10**5, 32, 256, 500, 100),
    "MSE, 1e6 × 64": partial(least_squares, 10**6, 64, 3),
    "MSE, 12,345 × 11": partial(least_squares, 12_345, 11, None),
    "Fisher, 1e6 × 64": partial(fisher, 10**6, 64, 2),
    "Fisher, 300 × 7": partial(fisher, 300, 7, None),
}
