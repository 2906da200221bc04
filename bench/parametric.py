"""Parameter estimation, and the Bayes rule for Gaussian classes."""

from functools import partial

import jax.numpy as jnp
import numpy as np
from jax.scipy.special import gammaln
from scipy import stats

import jaxpr_rec as pr
from bench.discriminants import differs
from bench.trial import Peer, Trial, bounds_used


def correlated(n, d):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((n, d))
    x += 0.5 * x[:, :1] + 100
    return x


def moments(n, d, target, dtype=np.float64):
    x = correlated(n, d).astype(dtype, copy=False)
    peer = Peer(partial(np.cov, x, rowvar=False), target=target)
    return Trial(
        lambda: pr.parametric.moments(x).covariance(), lambda s: differs(s, peer.run(), 1e-10), {"numpy": peer}
    )


def ledoit_wolf(n, d):
    from sklearn.covariance import LedoitWolf

    x = correlated(n, d)
    peer = Peer(lambda: LedoitWolf().fit(x).covariance_)
    ours = partial(pr.parametric.fit_gaussian, x, shrinkage="auto", towards="spherical")
    return Trial(ours, lambda model: differs(model.covariance, peer.run()), {"scikit-learn": peer})


def log_density(m, d):
    q = correlated(m, d)
    model = pr.parametric.fit_gaussian(q)
    peer = Peer(partial(stats.multivariate_normal(model.mean, model.covariance).logpdf, q))
    return Trial(lambda: model.logpdf(q), lambda found: bounds_used(found, peer.run()), {"scipy": peer})


def student(params, x):
    freedom, centre, scale = params
    height = gammaln((freedom + 1) / 2) - gammaln(freedom / 2) - jnp.log(freedom * np.pi) / 2 - jnp.log(scale)
    return height - (freedom + 1) / 2 * jnp.log1p(((x - centre) / scale) ** 2 / freedom)


def likelihood(n):
    """Ours must be at least as likely as the peer's estimate, which comes with no standard errors."""
    x = 3 + 2 * np.random.default_rng(0).standard_t(4, n)
    peer = Peer(partial(stats.t.fit, x, 2.0, loc=0.0, scale=1.0))

    def error(fit):
        return max(0.0, stats.t.nnlf(fit.params, x) - stats.t.nnlf(peer.run(), x)) / 1e-6

    return Trial(lambda: pr.parametric.fit_likelihood(student, (2.0, 0.0, 1.0), x), error, {"scipy": peer})


def cauchy(centre, x):
    return -jnp.log1p((x - centre) ** 2)


def posterior(n):
    """The peer is told where the mass is."""
    from scipy.integrate import quad_vec

    x = 3 + np.random.default_rng(0).standard_cauchy(n)
    middle, reach = np.median(x), 20 / np.sqrt(n)

    def by_quadrature():
        top = np.log1p((x - middle) ** 2).sum()
        powers = lambda t: np.exp(top - np.log1p((x - t) ** 2).sum()) * np.array([1, t])  # noqa: E731
        mass, first = quad_vec(powers, middle - reach, middle + reach)[0]
        return first / mass

    ours = partial(pr.parametric.fit_posterior, cauchy, (middle - reach, middle + reach), x)
    return Trial(ours, lambda found: differs(found.mean, by_quadrature()), {"scipy": Peer(by_quadrature)})


def classes(n, d, c):
    y = np.random.default_rng(1).integers(0, c, n)
    return correlated(n, d) * (1 + y[:, None] / 100) - y[:, None] * np.linspace(0.9, 1.1, d), y


def classifier(name, n, d, c, target, predicts=False):
    from sklearn.discriminant_analysis import LinearDiscriminantAnalysis, QuadraticDiscriminantAnalysis

    x, y = classes(n, d, c)
    theirs = LinearDiscriminantAnalysis if name == "lda" else QuadraticDiscriminantAnalysis
    fits = {solver: partial(theirs(solver=solver).fit, x, y) for solver in ["lsqr"] * (name == "lda") + ["eigen"]}
    ours, reference = partial(getattr(pr.classify, f"fit_{name}"), x, y), fits["eigen"]()
    # The peer divides by N and not by N - 1, which moves a few rows that are close to a boundary.
    error = lambda labels: float((labels[:2000] != reference.predict(x[:2000])).mean() / 0.01)  # noqa: E731
    if predicts:
        return Trial(partial(ours().predict, x), error, {"scikit-learn": Peer(partial(reference.predict, x))})
    peers = {f"scikit-learn, {solver}": Peer(fit, target=target) for solver, fit in fits.items()}
    return Trial(ours, lambda model: error(model.predict(x[:2000])), peers)


PARAMETRIC = {
    "moments, 1e7 × 16": partial(moments, 10**7, 16, 2),
    "moments, 1e7 × 16, float32": partial(moments, 10**7, 16, 2, np.float32),
    "moments, 12,345 × 11": partial(moments, 12_345, 11, None),
    "Ledoit-Wolf, 2e5 × 64": partial(ledoit_wolf, 200_000, 64),
    "Ledoit-Wolf, 300 × 7": partial(ledoit_wolf, 300, 7),
    "Gaussian logpdf, 1e6 × 16": partial(log_density, 10**6, 16),
    "likelihood of Student's t, n=1e5": partial(likelihood, 10**5),
    "likelihood of Student's t, n=300": partial(likelihood, 300),
    "posterior mean, n=1e4": partial(posterior, 10**4),
    "posterior mean, n=100": partial(posterior, 100),
    "LDA, 5e5 × 64, 10 classes": partial(classifier, "lda", 500_000, 64, 10, 2),
    "QDA, 5e5 × 64, 10 classes": partial(classifier, "qda", 500_000, 64, 10, 2),
    "QDA prediction, 1e5 × 64, 10 classes": partial(classifier, "qda", 100_000, 64, 10, None, predicts=True),
    "LDA, 300 × 7": partial(classifier, "lda", 300, 7, 3, None),
    "QDA, 300 × 7": partial(classifier, "qda", 300, 7, 3, None),
}
