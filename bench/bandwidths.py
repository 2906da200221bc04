"""Choosing a bandwidth. bandwidth_study.py measures how good the choices are."""

from functools import partial

import numpy as np

import jaxpr_rec as pr
from bench.bandwidth_study import MIXTURES, draw, least, squared_error
from bench.densities import normal
from bench.trial import Peer, Trial, bounds_used

select = pr.density.select_bandwidth
CLAW = MIXTURES["claw"]


def near_the_best(x, allowed):
    """The integrated squared error of a bandwidth, as a multiple of `allowed` times the least."""
    error = squared_error(CLAW, x)
    return lambda h: error(float(h)) / (allowed * least(error))


def default_fit(n):
    x, q = normal(n, 1)[:, 0], normal(n, 1, 1)[:, 0]

    def scipy():
        from scipy.stats import gaussian_kde

        return gaussian_kde(x).logpdf(q)

    def error(found):
        from scipy.stats import gaussian_kde

        return bounds_used(found, gaussian_kde(x, select(x) / x.std(ddof=1)).logpdf(q))

    return Trial(lambda: pr.density.fit_parzen(x).logpdf(q), error, {"scipy": Peer(scipy, target=1)})


def one_axis(rule, n):
    x = draw(CLAW, n, 0)

    def kdepy():
        from KDEpy.bw_selection import improved_sheather_jones

        return improved_sheather_jones(x[:, None])

    return Trial(lambda: select(x, rule), near_the_best(x, 1.5), {"KDEpy ISJ": Peer(kdepy, target=1)})


def many_axes(n, d):
    """For normal data the best bandwidth is known roughly: it is within a factor of 1.5 of Scott's."""
    x = normal(n, d).astype(np.float32)
    return Trial(lambda: select(x), lambda h: abs(np.log(h * n ** (1 / (d + 4)))).max() / np.log(1.5))


def cross_validated(rule, n, d, target):
    x = normal(n, d)
    x = (x + 3 * (x > 1))[:, 0] if d == 1 else x + 3 * (x > 1)
    criterion = {"likelihood": "cv_ml", "least_squares": "cv_ls"}[rule]

    def error(h):
        """No bandwidth 1% away along any axis scores better."""
        nearby = np.reshape(h, d) * np.exp(0.01 * np.vstack([np.zeros(d), np.eye(d), -np.eye(d)]))
        scores = np.asarray(pr.density.sweep(x, nearby, criterion=rule).scores) * (1 if rule == "likelihood" else -1)
        return float(scores.max() - scores[0]) / 1e-5

    def statsmodels():
        from statsmodels.nonparametric.kernel_density import KDEMultivariate

        return KDEMultivariate(x, "c" * d, criterion).bw

    def statsmodels_once():
        """One of the evaluations of its search."""
        from statsmodels.nonparametric.kernel_density import KDEMultivariate

        model = KDEMultivariate(x, "c" * d, "normal_reference")
        return model.loo_likelihood(model.bw, np.log)

    def grid_search(count):
        from sklearn.model_selection import GridSearchCV
        from sklearn.neighbors import KernelDensity

        candidates = {"bandwidth": np.geomspace(0.05, 1, 20)[20 // count // 2 :: 20 // count]}
        return GridSearchCV(KernelDensity(), candidates, refit=False).fit(x.reshape(n, d)).best_params_

    if n > 1000:  # Its simplex search took no fewer evaluations than this on these data at any size tried.
        peers = {f"statsmodels {criterion}": Peer(statsmodels_once, 1 / (20 * d), target)}
    else:
        peers = {f"statsmodels {criterion}": Peer(statsmodels, target=target)}
    if rule == "likelihood":
        peers["GridSearchCV, 20 bandwidths"] = Peer(partial(grid_search, 4), 4 / 20, target)
    return Trial(lambda: select(x, rule), error, peers)


def adaptive(n):
    x = draw(CLAW, n, 0)

    def scipy(rows):
        from scipy.stats import gaussian_kde

        return gaussian_kde(x, 0.05 / x.std(ddof=1)).logpdf(x[:rows])

    def error(factors):
        logs, pilot = np.log(np.asarray(factors[:100], float)), scipy(100)
        return bounds_used(logs - logs.mean(), (pilot.mean() - pilot) / 2)

    rows = min(n, 10**7 // n)
    peers = {"scipy, the pilot": Peer(partial(scipy, rows), rows / n, 1)}
    return Trial(lambda: pr.density.adaptive_factors(x, 0.05), error, peers)


BANDWIDTHS = {
    "default fit and logpdf, n = m = 200": partial(default_fit, 200),
    "auto, n=1,000": partial(one_axis, "auto", 1000),
    "auto, n=1e6": partial(one_axis, "auto", 10**6),
    "auto, n=1e6, d=16": partial(many_axes, 10**6, 16),
    "isj, n=1,000": partial(one_axis, "isj", 1000),
    "isj, n=1e6": partial(one_axis, "isj", 10**6),
    "sheather_jones, n=1e6": partial(one_axis, "sheather_jones", 10**6),
    "likelihood, n=200": partial(cross_validated, "likelihood", 200, 1, 2),
    "likelihood, n=5,000": partial(cross_validated, "likelihood", 5000, 1, 100),
    "likelihood, n=5,000, d=2": partial(cross_validated, "likelihood", 5000, 2, 100),
    "least_squares, n=200, d=2": partial(cross_validated, "least_squares", 200, 2, 2),
    "Abramson's factors, n=1,000": partial(adaptive, 1000),
    "Abramson's factors, n=1e6": partial(adaptive, 10**6),
}
