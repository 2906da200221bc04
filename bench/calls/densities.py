"""Densities and neighbours."""

import tempfile
from functools import partial
from pathlib import Path

import jax.numpy as jnp
import joblib
import numpy as np
from KDEpy import FFTKDE, bw_selection
from numpy.polynomial import hermite, legendre
from scipy import optimize, spatial, special, stats
from sklearn.neighbors import KernelDensity
from statsmodels.nonparametric.kernel_density import KDEMultivariate, KDEMultivariateConditional

import jaxpr_rec as pr
from bench.calls.call import KEY, Call, alike_draws, within
from jaxpr_rec import density
from jaxpr_rec.interop import scipy, sklearn

H, SOME, TERMS, RULE = 0.3, 300, 20, legendre.leggauss(128)
CHANCES, BANDWIDTHS = np.array([0.025, 0.16, 0.5, 0.84, 0.975]), np.geomspace(0.1, 1, 8)


def by_scipy(x, _=None):
    """For one feature, with the bandwidth H."""
    return stats.gaussian_kde(x, H / x.std(ddof=1))


def tree(kind, x, h=H, rows=None):
    return kind(bandwidth=h, **{"rtol": 1e-6} if kind is KernelDensity else {}).fit(x).score_samples(x[:rows])


def left_out(x, h=H):
    own = 1 / (2 * np.pi * h * h)
    return np.log((len(x) * np.exp(tree(KernelDensity, x, h, SOME)) - own) / (len(x) - 1))


def method(ours, peer, theirs, *error, d=1, **options):
    models = lambda x, _: density.fit_parzen(x, H), by_scipy if d == 1 else lambda x, _: None
    return Call(ours, peer, theirs, *error, models=models, d=d, **options)


def their_quantiles(kde, *_):
    return [optimize.brentq(lambda q, p=p: kde.integrate_box_1d(-np.inf, q) - p, -9, 9) for p in CHANCES]


def their_entropy(kde, *_):
    nodes = np.linspace(-7, 7, 141)
    return special.entr(kde(nodes)).sum() / 10


def their_conditional(_, x, y):
    fitted = KDEMultivariateConditional(x[:, 1], x[:, 0], "c", "c", np.array([H, H]))
    return fitted.pdf(x[:SOME, 1], np.full(SOME, 0.5))


def their_level(_, x, y):
    values = np.sort(FFTKDE(bw=H).fit(x).evaluate((128, 128))[1])[::-1]
    return values[np.searchsorted(values.cumsum(), 0.5 * values.sum())]


def their_factors(x, _):
    pilot = by_scipy(x).logpdf(x[:SOME])
    return np.exp((pilot[0] - pilot) / 2)


def their_likelihood(x, _):
    """Its search for many rows would take hours, so it gets a few, and its result is scaled by the usual rate."""
    return KDEMultivariate(x[:SOME], "c", "cv_ml").bw[0] * (SOME / len(x)) ** 0.2


def their_neighbours(x, _):
    k = round(np.sqrt(len(x)))
    return np.log(k / len(x) / np.pi / spatial.KDTree(x).query(x, [k], workers=-1)[0][:, 0] ** 2)


def hermite_functions(x, _=None):
    orders = np.arange(TERMS)
    norms = np.exp(-(orders * np.log(2) + special.gammaln(orders + 1) + np.log(np.pi) / 2) / 2)
    return hermite.hermvander(x, TERMS - 1) * np.exp(-(x**2) / 2)[:, None] * norms


def their_series(x, _):
    values = hermite_functions(x)
    return values @ values.mean(axis=0)


def series(x, _=None):
    return density.fit_series(x, "hermite", TERMS, location=0.0, scale=1.0)


def waves(x, xp=jnp):
    return xp.exp(-((x - np.linspace(-4, 4, 8)) ** 2) / 2)


def their_online(x, _):
    nodes, weights = RULE
    at_nodes, values = waves(8 * nodes[:, None], np), waves(x[:, None], np)
    return values @ np.linalg.solve(8 * (at_nodes.T * weights) @ at_nodes, values.mean(axis=0))


def above_median(theta, x):
    return (x < theta) - 0.5


def their_median(x, _):
    theta = 1.0
    for step, row in enumerate(x.tolist(), 1):
        theta -= 2.5 / step * above_median(theta, row)
    return theta


def through_a_file(save, load, model):
    with tempfile.TemporaryDirectory() as folder:
        save(Path(folder, "model.npz"), model)
        return load(Path(folder, "model.npz"))


def relative(values):
    return values / values[0]


TRIANGLE = density.custom_window(lambda u: jnp.maximum(1 - abs(u), 0))
fit = partial(density.fit_parzen, bandwidth=H)
CALLS = {
    "fit_parzen, logpdf": Call(
        lambda x, _: fit(x).logpdf(x),
        "scikit-learn",
        lambda x, _: tree(KernelDensity, x, rows=SOME),
        adapter=lambda x, _: tree(sklearn.KernelDensity, x),
        d=2,
        queries=SOME,
    ),
    "fit_parzen by Scott's rule, pdf": Call(
        lambda x, _: density.fit_parzen(x, "scott").pdf(x),
        "scipy",
        lambda x, _: stats.gaussian_kde(x)(x[:SOME]),
        adapter=lambda x, _: scipy.gaussian_kde(x)(x),
        d=1,
        queries=SOME,
    ),
    "parzen_log_sum, precise": Call(
        lambda x, _: pr.criteria.parzen_log_sum(x, pr.precise(x), H),
        "scipy",
        lambda x, _: np.log(by_scipy(x)(x[:SOME])),
        d=1,
        queries=SOME,
    ),
    "custom_window": Call(
        lambda x, _: fit(x, window=TRIANGLE).pdf(x),
        "scikit-learn",
        lambda x, _: np.exp(KernelDensity(bandwidth=H, kernel="linear").fit(x[:, None]).score_samples(x[:SOME, None])),
        within(1e-3),
        d=1,
        queries=SOME,
    ),
    "stream_parzen": Call(
        lambda x, _: density.stream_parzen(x, H).logpdf(x),
        "scipy",
        lambda x, _: np.log(by_scipy(x)(x[:SOME])),
        d=1,
        queries=SOME,
        can_jit=False,
    ),
    "loo_logpdf": method(
        lambda kde, *_: kde.loo_logpdf(), "scikit-learn", lambda _, x, y: left_out(x), within(1e-3), d=2, queries=SOME
    ),
    "grid, level": method(lambda kde, *_: kde.grid(128).level(0.5), "KDEpy", their_level, within(0.02), d=2),
    "cdf": method(
        lambda kde, x, _: kde.cdf(x),
        "scipy",
        lambda kde, x, _: [kde.integrate_box_1d(-np.inf, q) for q in x[:SOME]],
        queries=SOME,
    ),
    "probability": method(
        lambda kde, *_: kde.probability(-1.0, 0.5), "scipy", lambda kde, *_: kde.integrate_box_1d(-1, 0.5)
    ),
    "quantile": method(lambda kde, *_: kde.quantile(CHANCES), "scipy, brentq", their_quantiles),
    "Parzen.sample": method(
        lambda kde, x, _: kde.sample(KEY, len(x)), "scipy", lambda kde, x, _: kde.resample(len(x), 0)[0], alike_draws
    ),
    "Parzen.entropy": method(lambda kde, *_: kde.entropy(), "scipy, 141 nodes", their_entropy, within(2e-3)),
    "marginal": method(
        lambda kde, x, _: kde.marginal(1).pdf(x[:, 1]),
        "scipy",
        lambda _, x, y: by_scipy(x[:, 1])(x[:SOME, 1]),
        d=2,
        queries=SOME,
    ),
    "conditional": method(
        lambda kde, x, _: kde.conditional(0, 0.5).pdf(x[:, 1]), "statsmodels", their_conditional, d=2, queries=SOME
    ),
    "sweep": Call(
        lambda x, _: density.sweep(x, BANDWIDTHS).scores[-1],
        "scikit-learn",
        lambda x, _: [left_out(x, h).mean() for h in BANDWIDTHS][-1],
        within(0.05),
        d=2,
        queries=SOME,
    ),
    "select_bandwidth": Call(
        lambda x, _: density.select_bandwidth(x),
        "KDEpy ISJ",
        lambda x, _: bw_selection.improved_sheather_jones(x[:, None]),
        lambda ours, _, y: abs(np.log(ours / 1.2 / len(y) ** -0.2)) / 0.3,  # against the best for a normal density
        d=1,
    ),
    "select_bandwidth by likelihood": Call(
        lambda x, _: density.select_bandwidth(x, "likelihood"),
        "statsmodels",
        their_likelihood,
        within(0.6),
        d=1,
        queries=SOME,
    ),
    "adaptive_factors": Call(
        lambda x, _: relative(density.adaptive_factors(x, H)), "scipy", their_factors, d=1, queries=SOME
    ),
    "nearest": Call(
        lambda x, _: pr.nearest(x, x, 5)[0], "scipy", lambda x, _: spatial.KDTree(x).query(x, 5, workers=-1)[0], d=3
    ),
    "density.fit_neighbors": Call(lambda x, _: density.fit_neighbors(x).logpdf(x), "scipy", their_neighbours, d=2),
    "fit_series, expansion": Call(lambda x, _: series(x).expansion(x), "NumPy", their_series, d=1),
    "Series.update": Call(
        lambda model, x, _: model.update(x).coefficients,
        "NumPy",
        lambda old, x, _: (old + hermite_functions(x).mean(axis=0)) / 2,
        models=(series, lambda x, _: hermite_functions(x).mean(axis=0)),
        d=1,
    ),
    "basis_functions": Call(lambda x, _: density.basis_functions("hermite", x, TERMS), "NumPy", hermite_functions, d=1),
    "fit_online": Call(
        lambda x, _: density.fit_online(x, waves, bounds=(-8, 8)).expansion(x), "NumPy", their_online, d=1
    ),
    "robbins_monro": Call(
        lambda x, _: density.robbins_monro(above_median, 1.0, x, rate=2.5).value, "a Python loop", their_median, d=1
    ),
    "save, load": Call(
        lambda kde, *_: through_a_file(pr.save, pr.load, kde).samples,
        "scikit-learn, joblib",
        lambda kde, *_: through_a_file(lambda path, kde: joblib.dump(kde, path), joblib.load, kde).tree_.data,
        models=(lambda x, _: fit(x), lambda x, _: KernelDensity().fit(x)),
        can_jit=False,
    ),
}
