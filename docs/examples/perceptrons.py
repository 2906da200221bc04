"""Forty perceptrons in one vmap, each with its own order of the rows, and then with a margin."""

import jax
import numpy as np
from matplotlib.figure import Figure

import jaxpr_rec as pr

rng = np.random.default_rng(0)
x = rng.normal(size=(200, 2))
x = x[abs(x @ [1, 1.5] - 0.5) > 0.35]
y = x @ [1, 1.5] > 0.5


def fit(key, margin):
    return pr.classify.fit_perceptron(x, y, key=key, margin=margin, epochs=200, history=True)


keys = jax.random.split(jax.random.key(0), 40)
figure = Figure(figsize=(12, 3.6), layout="constrained")
plane, curves, losses = figure.subplots(1, 3)
plane.scatter(*x.T, c=np.where(y, "0.2", "0.7"), s=10)
for margin, colour in [(0.0, "C0"), (20.0, "C1")]:
    models = jax.vmap(fit, (0, None))(keys, margin)
    (across, up), ends = np.asarray(models.coef[:, 1]).T, np.array([[-3], [3]])
    plane.plot(ends, -(models.intercept[:, 1] + across * ends) / up, color=colour, alpha=0.3, linewidth=1)
    pr.plot.history(models, curves, color=colour, alpha=0.3, label=f"margin {margin:g}")
plane.set(xlim=(-3, 3), ylim=(-3, 3))
curves.set(yscale="symlog", ylim=(0, 1e4))
curves.legend()
pr.plot.losses(losses)
figure.savefig("perceptrons.png", dpi=80)
