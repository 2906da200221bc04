"""Logistic and softmax regression, and the multilayer perceptron."""

import warnings
from functools import partial

import jax
import numpy as np
from scipy.special import logsumexp

import jaxpr_rec as pr
from bench.trial import Peer, Trial


def correlated(n, d, c, strength=3.0):
    """Features that share a few factors, and labels drawn from a softmax whose scores have this deviation."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(n, d)) @ (rng.normal(size=(d, d)) / np.arange(1, d + 1)[:, None] + 0.1 * np.eye(d))
    scores = x @ rng.normal(size=(d, c))
    return x, (strength * scores / scores.std() + rng.gumbel(size=(n, c))).argmax(axis=1)


def objective(coef, intercept, x, y):
    scores = x @ coef.T + intercept
    scores = np.c_[0 * scores, scores] if len(coef) == 1 else scores
    return (logsumexp(scores, axis=1) - scores[np.arange(len(y)), y]).sum() + (coef**2).sum() / 2


def regression(n, d, c, solvers, target):
    """Our objective may exceed no peer's by more than 1e-8 of it."""
    from sklearn.linear_model import LogisticRegression

    x, y = correlated(n, d, c)
    models = {solver: LogisticRegression(solver=solver, max_iter=5000) for solver in solvers}
    peers = {f"scikit-learn, {name}": Peer(partial(model.fit, x, y), target=target) for name, model in models.items()}

    def error(model):
        best = models["newton-cholesky"].fit(x, y)
        excess = objective(model.coef, model.intercept, x, y) / objective(best.coef_, best.intercept_, x, y) - 1
        return max(float(excess), 0.0) / 1e-8

    return Trial(lambda: pr.classify.fit_logistic(x, y), error, peers)


def grid_search(n, d, count, target):
    """The folds differ, so each error rate must be within 0.005 of the peer's."""
    from joblib import parallel_config
    from sklearn.linear_model import LogisticRegression
    from sklearn.model_selection import GridSearchCV

    (x, y), grid, key = correlated(n, d, 2), np.geomspace(1e-3, 1e3, count), jax.random.key(0)

    @jax.jit
    def sweep(x, grid):
        rate = lambda C: pr.evaluate.cross_validate(partial(pr.classify.fit_logistic, C=C), x, y, key=key).rate  # noqa: E731
        return jax.vmap(rate)(grid)

    def theirs(solver):
        search = GridSearchCV(
            LogisticRegression(solver=solver, max_iter=1000), {"C": grid}, cv=10, n_jobs=-1, refit=False
        )
        with parallel_config("loky", idle_worker_timeout=10):  # or its workers keep the case alive for five minutes
            return 1 - search.fit(x, y).cv_results_["mean_test_score"]

    peers = {
        f"GridSearchCV, {name}": Peer(partial(theirs, name), target=target) for name in ("lbfgs", "newton-cholesky")
    }
    return Trial(lambda: sweep(x, grid), lambda rates: float(abs(rates - theirs("lbfgs")).max() / 0.005), peers)


def network(n, d, c, hidden, epochs, target):
    """Both run Adam at one rate on standardised float32 batches of 200. Our loss may be 3% above the peer's."""
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.metrics import log_loss
    from sklearn.neural_network import MLPClassifier

    for warning in (ConvergenceWarning, pr.ConvergenceWarning):
        warnings.simplefilter("ignore", warning)
    x, y = correlated(n, d, c)
    x, key = np.float32((x - x.mean(axis=0)) / x.std(axis=0)), jax.random.key(0)
    peer = MLPClassifier(hidden, alpha=0, max_iter=epochs, n_iter_no_change=epochs, random_state=0)
    ours = partial(
        pr.classify.fit_mlp, x, y, key=key, hidden=hidden, C=np.inf, rate=1e-3, epochs=epochs, patience=epochs
    )

    def error(model):
        found, expected = (log_loss(y, np.asarray(fit.predict_proba(x))) for fit in (model, peer.fit(x, y)))
        return max(found / expected - 1, 0.0) / 0.03

    return Trial(ours, error, {"MLPClassifier": Peer(partial(peer.fit, x, y), target=target)})


SOLVERS = "lbfgs", "newton-cg", "newton-cholesky"
LOGISTIC = {
    "softmax, 1e5 × 64, 10 classes": partial(regression, 10**5, 64, 10, SOLVERS, 5),
    "logistic, 2e5 × 50": partial(regression, 200_000, 50, 2, SOLVERS, 2),
    "softmax, 3,000 × 13, 4 classes": partial(regression, 3000, 13, 4, SOLVERS, 2),
    "logistic, 300 × 7": partial(regression, 300, 7, 2, SOLVERS, None),
    "10 folds × 32 values of C, 5,000 × 20": partial(grid_search, 5000, 20, 32, 5),
    "MLP 64-100-10, 2e4 rows, 20 epochs": partial(network, 20_000, 64, 10, (100,), 20, 2),
    "MLP 200-256-128-10, 2e4 rows, 5 epochs": partial(network, 20_000, 200, 10, (256, 128), 5, 2),
    "MLP 7-30-1, 300 rows, 200 epochs": partial(network, 300, 7, 2, (30,), 200, 2),
}
