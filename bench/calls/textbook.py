"""Criteria, losses and single steps. No library offers most of them, so the peers are a line of NumPy with no checks.

Here x stands for sign-normalised rows, and its first row for the weights.
"""

import numpy as np
from scipy import special

from bench.calls.call import Call, within
from jaxpr_rec import classify, criteria

RATE = 1e-3


def line(ours, theirs, **options):
    return Call(ours, "NumPy", theirs, **options)


def their_fisher(x, y):
    first, second = (z := x @ x[0])[y == 0], z[y == 1]
    return (first.mean() - second.mean()) ** 2 / (first.var() * len(first) + second.var() * len(second))


def their_ho_kashyap(x, _):
    errors = x @ np.linalg.lstsq(x, np.ones(len(x)))[0] - 1
    return 1 + (errors + abs(errors)) / 2


def their_machine(x, _):
    rival = 1 + (x[1:3] @ x[3]).argmax()
    return x[:3] + np.outer(np.eye(3)[0] - np.eye(3)[rival], x[3]) * (x[0] @ x[3] <= x[rival] @ x[3])


def their_backpropagation(x, y):
    hidden = np.maximum(x @ x[:8].T, 0)
    slopes = np.outer(special.expit(hidden @ x[:8, 0]) - y, x[:8, 0]) * (hidden > 0)
    return x[:8].T - RATE * x.T @ slopes


def backpropagation(x, y):
    layers = [(x[:8].T, np.zeros(8)), (x[:8, :1], np.zeros(1))]
    return classify.backpropagation_step(layers, x, y, RATE)[0][0]


LOSSES = {
    "zero_one_loss": lambda z: 1.0 * (z <= 0),
    "perceptron_loss": lambda z: np.maximum(-z, 0),
    "hinge_loss": lambda z: np.maximum(1 - z, 0),
    "logistic_loss": lambda z: np.logaddexp(0, -z),
    "squared_loss": lambda z: (1 - z) ** 2,
}
CALLS = {
    **{
        name: line(lambda x, _, name=name: getattr(criteria, name)(x), lambda x, _, loss=loss: loss(x), d=1)
        for name, loss in LOSSES.items()
    },
    "perceptron": line(lambda x, _: criteria.perceptron(x[0], x), lambda x, _: np.maximum(-(x @ x[0]), 0).sum()),
    "relaxation": line(
        lambda x, _: criteria.relaxation(x[0], x),
        lambda x, _: (np.maximum(1 - x @ x[0], 0) ** 2 / np.einsum("nd,nd->n", x, x)).sum() / 2,
    ),
    "squared_error": line(lambda x, _: criteria.squared_error(x[0], x), lambda x, _: ((x @ x[0] - 1) ** 2).sum()),
    "misclassified": line(lambda x, _: criteria.misclassified(x[0], x), lambda x, _: (x @ x[0] <= 0).sum()),
    "fisher": line(lambda x, y: criteria.fisher(x[0], x, y), their_fisher),
    "augment": line(lambda x, _: classify.augment(x), lambda x, _: np.c_[np.ones(len(x)), x]),
    "normalize_signs": line(
        lambda x, y: classify.normalize_signs(x, y, n_classes=2),
        lambda x, y: np.c_[np.ones(len(x)), x] * (1 - 2 * y)[:, None],
    ),
    "perceptron_step": line(
        lambda x, _: classify.perceptron_step(x[0], x, RATE), lambda x, _: x[0] + RATE * ((x @ x[0] <= 0) @ x)
    ),
    "relaxation_step": line(
        lambda x, _: classify.relaxation_step(x[0], x, RATE),
        lambda x, _: x[0] + RATE * (np.maximum(1 - x @ x[0], 0) / np.einsum("nd,nd->n", x, x)) @ x,
    ),
    "linear_machine_step": line(lambda x, _: classify.linear_machine_step(x[:3], x[3], 0), their_machine),
    "mse_step": line(lambda x, y: classify.mse_step(x[0], x, y, RATE), lambda x, y: x[0] + RATE * (y - x @ x[0]) @ x),
    "ho_kashyap_step": line(
        lambda x, _: classify.ho_kashyap_step(x, np.ones(len(x)))[1], their_ho_kashyap, error=within(1e-3)
    ),
    "logistic_step": line(
        lambda x, _: classify.logistic_step(x[0], x, RATE), lambda x, _: x[0] + RATE * special.expit(-(x @ x[0])) @ x
    ),
    "softmax_step": line(
        lambda x, y: classify.softmax_step(x[:2], x, y, RATE),
        lambda x, y: x[:2] + RATE * (np.eye(2)[y] - special.softmax(x @ x[:2].T, axis=1)).T @ x,
    ),
    "backpropagation_step": line(backpropagation, their_backpropagation),
}
