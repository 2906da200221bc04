"""Five classifiers on two features of scikit-learn's wine data (Forina et al., from the UCI repository)."""

from functools import partial

import jax
import numpy as np
from matplotlib.figure import Figure
from sklearn.datasets import load_wine

import jaxpr_rec as pr

wine = load_wine()
x, y = wine.data[:, [0, 6]], wine.target_names[wine.target]
learners = {
    "least squares": pr.classify.fit_mse,
    "QDA": pr.classify.fit_qda,
    "softmax": pr.classify.fit_logistic,
    "5 neighbours": pr.classify.fit_neighbors,
    "SVM": partial(pr.classify.fit_svm, C=10, gamma=0.5),
}

figure = Figure(figsize=(12, 3.6), layout="constrained")
bars, regions, confusion = figure.subplots(1, 3)
for name, fit in learners.items():
    found = pr.evaluate.cross_validate(fit, x, y, key=jax.random.key(0))
    bars.errorbar(found.rate, name, xerr=abs(np.asarray(found.interval) - found.rate)[:, None], fmt="o", color="C0")
bars.set(xlabel="10-fold error rate, with its 95% interval", xlim=(0, None))
model = learners["SVM"](x[::2], y[::2])
pr.plot.regions(model, x[::2], y[::2], regions).set(
    title="The SVM of half the rows", xlabel="alcohol", ylabel="flavanoids"
)
pr.plot.confusion(model, x[1::2], y[1::2], confusion).set(title="On the other half")
figure.savefig("classifiers.png", dpi=80)
