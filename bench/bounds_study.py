"""How good the correction at a bound is: `python -m bench.bounds_study` prints the table of docs/bounds.md."""

import numpy as np
from scipy import stats

import jaxpr_rec as pr
from bench.bandwidth_study import print_row

SHAPES = {"half-normal": stats.halfnorm, "exponential": stats.expon, "rising": stats.truncnorm(-1, np.inf, 1)}


def by_getdist(x, **settings):
    import getdist

    getdist.chains.print_load_details = False
    samples = getdist.MCSamples(samples=x, names=["a", "b"], ranges={"a": (0, None)}, sampler="uncorrelated")
    return samples.get2DDensity("a", "b", normalized=True, **settings)


def errors(shape, seed, n=3000):
    """Root mean squares along the bound, of a density that is this shape across it and normal along it."""
    x = np.c_[shape.rvs(size=n, random_state=seed), np.random.default_rng(seed).normal(size=n)]
    q, h = np.c_[np.zeros(64), np.linspace(-3, 3, 64)], 0.3 * x.std(axis=0)
    found = [
        2 * pr.density.fit_parzen(x, h).pdf(q),
        pr.density.fit_parzen(x, h, bounds=[(0, None), None]).pdf(q),
        by_getdist(x, smooth_scale_2D=0.3, mult_bias_correction_order=0)(*q.T, grid=False),
        pr.density.fit_parzen(x, bounds=[(0, None), None]).pdf(q),
        by_getdist(x)(*q.T, grid=False),
    ]
    return ((np.array(found) - shape.pdf(1e-12) * stats.norm.pdf(q[:, 1])) ** 2).mean(axis=1)


if __name__ == "__main__":
    print_row("Across the bound", "reflection", "ours", "getdist", "ours, default", "getdist, default")
    for name, shape in SHAPES.items():
        print_row(name, *(f"{e:.4f}" for e in np.sqrt(np.mean([errors(shape, seed) for seed in range(20)], axis=0))))
