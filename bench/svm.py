"""Support vector machines."""

import functools
import platform
from functools import partial

import numpy as np

import jaxpr_rec as pr
from bench.trial import Peer, Trial


def curved(n, d, c=2):
    """Classes between the levels of a smooth function with some noise."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(n, d))
    height = x[:, 0] + np.sin(2 * x[:, 1]) + x[:, 2] * x[:, 3] + 0.5 * rng.normal(size=n)
    return x, np.digitize(height, np.quantile(height, np.arange(1, c) / c))


def machines(C):
    from sklearn.svm import SVC

    found = {"libsvm": SVC(C=C, cache_size=4000, decision_function_shape="ovo")}
    if platform.machine() == "x86_64":
        from sklearnex.svm import SVC

        found["scikit-learn-intelex"] = SVC(C=C, cache_size=4000, decision_function_shape="ovo")
    return found


def kernel_fit(n, d, c, C, targets=(None, None)):
    """Each stops at a gap of 1e-3, so their decision values may differ by a few times that."""
    (x, y), models = curved(n, d, c), machines(C)

    def error(model):
        expected = models["libsvm"].fit(x, y).decision_function(x[:500]).reshape(-1, len(model.pairs))
        return float(abs(model.decisions(x[:500]) - expected * (1 if c == 2 else -1)).max() / 5e-3)

    peers = {name: Peer(partial(model.fit, x, y), target=t) for (name, model), t in zip(models.items(), targets)}
    return Trial(lambda: pr.classify.fit_svm(x, y, C=C), error, peers)


def prediction(n, d, C, target):
    x, y = curved(n, d)
    model, (name, peer) = pr.classify.fit_svm(x, y, C=C), machines(C).popitem()
    theirs = partial(peer.fit(x, y).decision_function, x)
    error = lambda scores: float(abs(scores[:, 1] - theirs()).max() / 1e-2)  # noqa: E731
    return Trial(lambda: model.scores(x), error, {name: Peer(theirs, target=target)})


def many_rows(n, d):
    """For the memory. Each row's decision value must fit its multiplier."""
    x, y = curved(n, d)

    def error(model):
        leads, alpha = (2 * y[:2000] - 1) * np.asarray(model.scores(x[:2000])[:, 1]) - 1, model.multipliers[0, :2000]
        return float(max(leads[alpha > 0].max(), -leads[alpha < 1].min()) / 2e-3)

    return Trial(lambda: pr.classify.fit_svm(x, y), error)


def linear_fit(n, d):
    """The peer penalises the bias too, which hardly matters here. Our objective may not exceed its."""
    from sklearn.svm import LinearSVC

    x, y = curved(n, d)
    peer = partial(LinearSVC(loss="hinge", C=0.01, max_iter=10_000, random_state=0).fit, x, y)

    def objective(coef, intercept):
        return coef @ coef / 2 + 0.01 * np.maximum(0, 1 - (2 * y - 1) * (x @ coef + intercept)).sum()

    @functools.cache
    def theirs():
        model = peer()
        return objective(model.coef_[0], model.intercept_)

    error = lambda model: max(0.0, objective(model.coef[1], model.intercept[1]) / theirs() - 1) / 1e-7  # noqa: E731
    return Trial(lambda: pr.classify.fit_svm(x, y, kernel="linear", C=0.01), error, {"liblinear": Peer(peer, target=2)})


SVM = {
    "RBF, 2e4 × 20, C=10": partial(kernel_fit, 20_000, 20, 2, 10, (5, 2)),
    "its prediction, m=2e4": partial(prediction, 20_000, 20, 10, 2),
    "RBF, 7,000 × 9, 5 classes": partial(kernel_fit, 7000, 9, 5, 1),
    "RBF, 1e5 × 20": partial(many_rows, 10**5, 20),
    "linear, 1e6 × 20, C=0.01": partial(linear_fit, 10**6, 20),
}
