"""One small model of each type. `python tests/storage/examples.py` saves those that have no file yet.

A file of a released format is never rewritten: later releases must open it as it is.
"""

from functools import partial
from pathlib import Path

import jax
import numpy as np

import jaxpr_rec as pr
from jaxpr_rec import classify, density, evaluate, parametric, storage

FOLDER = Path(__file__).parent
INDEX = np.arange(24) % 3
X = np.round(np.random.default_rng(0).normal(size=(24, 2)) + 5 * np.eye(3, 2)[INDEX], 3) + np.array([1.7e9, 0])
Y = np.array(["b", "a", "c"])[INDEX]
Q = X[:4] + 0.25
WEIGHTS = 1 + np.arange(24) % 4


def logpdf(model):
    return model.logpdf(Q)


def updated(model):
    return model.update(Q).logpdf(Q)


def decided(model):
    return [model.scores(Q), model.predict_proba(Q), 1 * (model.predict(Q)[:, None] == model.classes)]


def fitted(fit, y=Y, **options):
    return partial(fit, X, y, **options), decided


# name: (make the model, compute something from it)
EXAMPLES = {
    "parzen": (partial(density.fit_parzen, X, 4.0, window="biweight", radial=True, weights=WEIGHTS), logpdf),
    "parzen-matrix": (partial(density.fit_parzen, X, bandwidth_matrix=[[2, 1], [1, 2]], factors=WEIGHTS), logpdf),
    "parzen-bounded": (partial(density.fit_parzen, X, 1.0, bounds=[None, (-3, None)], period=[16, None]), logpdf),
    "grid": (lambda: density.fit_parzen(X[:, 1], 1.0).grid(64), lambda grid: [grid.axes, grid.level(0.5)]),
    "sweep": (partial(density.sweep, X, [0.1, 1.0, 9.0]), lambda found: [found.best, found.scores]),
    "neighbor-density": (partial(density.fit_neighbors, X), logpdf),
    "series": (partial(density.fit_series, X, terms=3), updated),
    "moments": (partial(parametric.moments, X), lambda found: found.update(Q).covariance()),
    "gaussian": (partial(parametric.fit_gaussian, X), logpdf),
    "mean-posterior": (partial(parametric.fit_gaussian_mean, X, 4.0), updated),
    "wishart": (partial(parametric.fit_normal_inverse_wishart, X), updated),
    "student": (lambda: parametric.fit_normal_inverse_wishart(X).predictive, logpdf),
    "perceptron": fitted(classify.fit_perceptron, history=True),
    "ho-kashyap": fitted(classify.fit_ho_kashyap, INDEX == 0),
    "least-squares": fitted(classify.fit_mse, Y.astype(object)),
    "fisher": fitted(classify.fit_fisher, 2**60 + INDEX),
    "generalized": fitted(classify.fit_generalized),
    "lda": fitted(classify.fit_lda, loss=1 - np.eye(3) / 2),
    "qda": fitted(classify.fit_qda, INDEX / 4),
    "bayes": fitted(classify.fit_bayes, density=partial(density.fit_parzen, bandwidth=1.0)),
    "neighbors": fitted(classify.fit_neighbors, weights=WEIGHTS),
    "logistic": fitted(classify.fit_logistic),
    "network": fitted(classify.fit_mlp, key=jax.random.key(0), hidden=3, rate=0.1, history=True),
    "svm": fitted(classify.fit_svm),
    "linear-svm": fitted(classify.fit_svm, INDEX == 0, kernel="linear"),
    "committee": fitted(classify.fit_one_vs_one, base=classify.fit_fisher),
    "error-rate": (lambda: evaluate.error_rate(classify.fit_fisher(X, Y), X + 1, Y), lambda found: found.interval),
    "comparison": (
        lambda: evaluate.mcnemar(classify.fit_fisher(X, Y), classify.fit_fisher(X + 2, Y), X, Y),
        lambda found: found.p_value,
    ),
}

if __name__ == "__main__":
    for name, (make, use) in EXAMPLES.items():
        if not (path := FOLDER / f"version-{storage.VERSION}" / f"{name}.npz").exists():
            path.parent.mkdir(exist_ok=True)
            model = make()
            pr.save(path, [model, use(model)])
