"""One job, a fit and then a score for each training row, through each way of calling the library."""

import warnings
from functools import partial

import jax
import numpy as np
from scipy import stats

import jaxpr_rec as pr
from bench.densities import normal
from bench.svm import curved
from bench.trial import Peer, Trial, bounds_used
from jaxpr_rec import classify


def network(x, y, **arguments):
    return classify.fit_mlp(x, y, key=jax.random.key(0), epochs=20, rate=1e-3, C=1e4, standardize=False, **arguments)


# scikit-learn's name: (its options, our fit, how much lower our training accuracy may be)
JOBS = {
    "LinearDiscriminantAnalysis": ({"solver": "lsqr"}, classify.fit_lda, 0.004),
    "QuadraticDiscriminantAnalysis": ({"solver": "eigen"}, classify.fit_qda, 0.004),
    "Perceptron": ({"max_iter": 20, "tol": None}, partial(classify.fit_perceptron, epochs=20), 0.15),
    "LogisticRegression": ({}, classify.fit_logistic, 0.004),
    "SVC": ({}, classify.fit_svm, 0.004),
    "MLPClassifier": ({"max_iter": 20, "random_state": 0}, network, 0.05),
    "KNeighborsClassifier": ({}, classify.fit_neighbors, 0.004),
}


def classifier(name, way, n, d):
    from sklearn.utils import all_estimators

    from jaxpr_rec.interop import sklearn

    warnings.simplefilter("ignore")
    (options, fit, allowed), (x, y) = JOBS[name], curved(n, d)
    job = lambda x, y: fit(x, y, n_classes=2).predict(x)  # noqa: E731
    through = lambda kind: lambda: kind(**options).fit(x, y).predict(x)  # noqa: E731
    ways = {"eager": partial(job, x, y), "jit": partial(jax.jit(job), x, y), "adapter": through(getattr(sklearn, name))}
    peer = Peer(through(dict(all_estimators("classifier"))[name]), target=1 if n >= 10**4 else None)
    error = lambda found: max(0.0, (peer.run() == y).mean() - (np.asarray(found) == y).mean()) / allowed  # noqa: E731
    return Trial(ways[way], error, {"scikit-learn": peer})


def density(way, n, d):
    from sklearn.neighbors import KernelDensity

    from jaxpr_rec.interop import scipy, sklearn

    x, some = normal(n, d), min(n, 1000)
    job = lambda x: pr.density.fit_parzen(x, 0.3).logpdf(x)  # noqa: E731
    ways = {
        "eager": partial(job, x),
        "jit": partial(jax.jit(job), x),
        "KernelDensity": lambda: sklearn.KernelDensity(bandwidth=0.3).fit(x).score_samples(x),
        "gaussian_kde": lambda: scipy.gaussian_kde(x.T).logpdf(x.T),
    }
    if way == "gaussian_kde":
        name, theirs = "scipy", lambda: np.log(stats.gaussian_kde(x.T).pdf(x[:some].T))
    else:
        name, theirs = "scikit-learn", lambda: KernelDensity(bandwidth=0.3, rtol=1e-6).fit(x).score_samples(x[:some])
    peer = Peer(theirs, some / n, 1 if n >= 10**4 else None)
    return Trial(ways[way], lambda found: bounds_used(found[:some], theirs()), {name: peer})


INTERFACES = {
    **{
        f"density, {n:,} × 2, {way}": partial(density, way, n, 2)
        for n in (300, 30_000)
        for way in ("eager", "jit", "KernelDensity", "gaussian_kde")
    },
    **{
        f"{name}, {n:,} × {d}, {way}": partial(classifier, name, way, n, d)
        for name in JOBS
        for n, d, ways in [(300, 7, ("eager", "adapter")), (10_000, 20, ("eager", "jit", "adapter"))]
        for way in ways
    },
}
