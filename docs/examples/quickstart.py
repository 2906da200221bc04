"""The colours of a photograph as a density: choose a bandwidth, fit, score, and draw.

The photograph is china.jpg, which ships with scikit-learn (by danielbuechele on Flickr, CC BY 2.0).
"""

import sys
import time

import jax
import numpy as np
from matplotlib.figure import Figure
from sklearn.datasets import load_sample_image

import jaxpr_rec as pr


def timed(what, function):
    start = time.perf_counter()
    result = jax.block_until_ready(function())
    print(f"{what}: {time.perf_counter() - start:.2f} s")
    return result


image = load_sample_image("china.jpg")
colours = image.reshape(-1, 3)  # 273,280 rows of uint8
held_out, train = np.split(np.random.default_rng(0).permutation(colours), [2_000])

bandwidths = np.geomspace(0.5, 4, 7)
# For one sweep of so few rows, the fast ways would take longer to compile than all pairs take to sum.
sweep = timed("Sweep 7 bandwidths", lambda: pr.density.sweep(train, bandwidths, held_out=held_out, method="exact"))
print(f"Best bandwidth: {sweep.best:.2f} ({sweep.report.message})")

kde = pr.density.fit_parzen(colours, sweep.best)
timed(f"Score all {len(colours):,} pixels, compiling too", lambda: kde.logpdf(colours))
scores, routes = timed("Score them again", lambda: kde.logpdf(colours, return_routes=True))
print(f"That is {len(colours) ** 2:.1e} pairs. {routes}")

figure = Figure(figsize=(15, 4), layout="constrained")
photograph, curve, rarity = figure.subplots(1, 3, width_ratios=[3, 2, 3.5])
photograph.imshow(image)
photograph.set(title="The photograph", xticks=[], yticks=[])
curve.semilogx(bandwidths, sweep.scores, "o-", base=2)
curve.axvline(sweep.best, color="C1", label="best")
curve.set(title="Held-out likelihood", xlabel="bandwidth", ylabel="mean log density")
curve.legend()
figure.colorbar(rarity.imshow(-scores.reshape(image.shape[:2]), cmap="magma"), label="−log density", shrink=0.8)
rarity.set(title="How rare each pixel's colour is", xticks=[], yticks=[])
path = sys.argv[1] if len(sys.argv) > 1 else "quickstart.png"
figure.savefig(path, dpi=80)
print(f"Saved {path}")
