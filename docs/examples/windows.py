"""The textbook's grid: Parzen estimates with h = h1/√N, and the kN-NN estimate with k = √N, as N grows."""

import numpy as np
from matplotlib.figure import Figure

import jaxpr_rec as pr

rng = np.random.default_rng(1)
x = np.where(rng.random(4096) < 0.5, rng.uniform(-2.5, -2, 4096), rng.uniform(0, 2, 4096))
limits, sizes, widths = (-4, 4), (1, 16, 256, 4096), (0.25, 1.0, 4.0)

figure = Figure(figsize=(12, 7), layout="constrained")
panels = figure.subplots(4, 4, sharex=True, sharey=True)
for row, size in zip(panels, sizes):
    weights = np.arange(len(x)) < size  # so that every size shares one compiled program
    models = [pr.density.fit_parzen(x, h1, weights=weights, schedule=True) for h1 in widths]
    for ax, model in zip(row, [*models, *([pr.density.fit_neighbors(x, weights=weights)] if size > 1 else [])]):
        pr.plot.density(model, ax, limits=limits, linewidth=1)
    for ax in row:
        ax.stairs([1, 0, 0.25], [-2.5, -2, 0, 2], fill=True, color="0.85")
        ax.set(xlabel="", ylabel=f"N = {size}" if ax is row[0] else "", ylim=(0, 1.7))
for ax, title in zip(panels[0], [*(f"Parzen, h1 = {h1}" for h1 in widths), "kN-NN"]):
    ax.set_title(title)
figure.savefig("windows.png", dpi=80)
