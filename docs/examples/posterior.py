"""Importance samples of a posterior whose first parameter cannot be negative."""

import numpy as np
from matplotlib.figure import Figure

import jaxpr_rec as pr

rng = np.random.default_rng(0)
draws = np.c_[rng.exponential(1.5, 20_000), rng.normal(0.5, 1.5, 20_000)]
mass, tilt = draws.T
log_posterior = -(mass**2) / 2 - (tilt - mass**2 / 2) ** 2 / 0.5
log_weights = log_posterior + mass / 1.5 + ((tilt - 0.5) / 1.5) ** 2 / 2

kde = pr.density.fit_parzen(draws, log_weights=log_weights, bounds=[(0, None), None])
marginal = kde.marginal(0)
limit = marginal.quantile(0.95)

figure = Figure(figsize=(12, 3.6), layout="constrained")
joint, curve, choice = figure.subplots(1, 3)
pr.plot.contours(kde, joint, limits=[(0, 4), (-3, 6)]).set(
    xlabel="mass", ylabel="tilt", xlim=(0, 2.6), ylim=(-1.5, 3.5)
)
pr.plot.density(marginal, curve, limits=(0, 4), label="with the bound")
unbounded = pr.density.fit_parzen(mass, marginal.bandwidth, log_weights=log_weights)
pr.plot.density(unbounded, curve, limits=(-0.5, 4), label="without", linestyle="dashed")
curve.axvline(limit, color="k", linewidth=0.8, label=f"95% limit: {limit:.2f} (true: 1.96)")
curve.set(xlabel="mass", ylim=(0, 1.1))
curve.legend()
pr.plot.sweep(pr.density.sweep(tilt, np.geomspace(0.02, 1, 20), log_weights=log_weights), choice).set(title="For tilt")
figure.savefig("posterior.png", dpi=80)
