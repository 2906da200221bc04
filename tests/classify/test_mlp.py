from functools import partial

import jax
import numpy as np
import optax
import pytest
from classifier_contracts import Contracts
from numpy.random import default_rng
from scipy.special import expit
from sklearn.datasets import load_wine
from sklearn.neural_network import MLPClassifier

import jaxpr_rec as pr

pytestmark = pytest.mark.usefixtures("quick_compilation")
fit_mlp = partial(pr.classify.fit_mlp, key=jax.random.key(0))
WINE = load_wine(return_X_y=True)
XOR = np.array([[0.0, 0], [0, 1], [1, 0], [1, 1]]), np.array([0, 1, 1, 0])


class TestContracts(Contracts):
    counts_rows = False
    setting = 0.05

    @staticmethod
    def fit(x, y, *, setting, **arguments):
        """Every fit stops after the same epoch, so that it is smooth. The last batch of each is short."""
        options = {"hidden": 6, "activation": "tanh", "batch_size": 20, "epochs": 9, "tolerance": 9.0, "patience": 7}
        return fit_mlp(x, y, rate=setting, **options, **arguments)


@pytest.mark.slow
def test_the_defaults_learn_xor_from_any_key_and_raw_wine():
    for seed in range(20):
        assert fit_mlp(*XOR, key=jax.random.key(seed)).predict_proba(XOR[0])[np.arange(4), XOR[1]].min() > 0.9
    x, y = WINE
    model = fit_mlp(x[::2], y[::2])
    assert (model.predict(x[::2]) == y[::2]).all() and (model.predict(x[1::2]) == y[1::2]).mean() > 0.95

    (first, bias), (second, last_bias) = model.layers
    hidden = np.maximum(x @ first + bias, 0)
    np.testing.assert_allclose(model.transform(x), hidden, atol=1e-5)
    np.testing.assert_allclose(model.scores(x), hidden @ second + last_bias, atol=1e-4)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_adam_takes_scikit_learns_steps():
    x, y = WINE[0] / WINE[0].std(axis=0), WINE[1]
    options = {"alpha": 0.5, "learning_rate_init": 0.01, "max_iter": 20, "n_iter_no_change": 99, "random_state": 0}
    expected = MLPClassifier((7, 5), **options).fit(x, y)
    start = MLPClassifier((7, 5), **{**options, "learning_rate_init": 1e-300}).fit(x, y)
    initial = list(zip(start.coefs_, start.intercepts_))
    with pytest.warns(pr.ConvergenceWarning, match="limit"):
        model = fit_mlp(
            x, y, hidden=(7, 5), C=2, rate=0.01, epochs=20, initial=initial, standardize=False, history=True
        )
    np.testing.assert_allclose(model.history.criterion[:20] / len(x), expected.loss_curve_, rtol=1e-3)
    np.testing.assert_allclose(model.predict_proba(x), expected.predict_proba(x), atol=1e-3)


@pytest.mark.filterwarnings("ignore::jaxpr_rec.ConvergenceWarning")
def test_a_step_on_the_squared_error_is_the_textbooks():
    (x, y), rng = XOR, default_rng(0)
    layers = (W, b), (V, c) = [(rng.normal(size=(2, 3)), rng.normal(size=3)), (rng.normal(size=(3, 1)), np.ones(1))]
    hidden = expit(x @ W + b)
    output = expit(hidden @ V + c)
    late = (y[:, None] - output) * output * (1 - output)
    early = late @ V.T * hidden * (1 - hidden)
    expected = [W + x.T @ early, b + early.sum(axis=0), V + hidden.T @ late, c + late.sum(axis=0)]

    options = {"activation": "logistic", "loss": "squared_error"}
    plan = {"hidden": 3, "C": np.inf, "optimizer": optax.sgd(4.0), "epochs": 1, "standardize": False}
    for found in (
        pr.classify.backpropagation_step(layers, x, y, 1.0, **options),
        fit_mlp(x, y, initial=layers, **plan, **options).layers,
    ):
        for actual, wanted in zip(jax.tree.leaves(found), expected, strict=True):
            np.testing.assert_allclose(actual, wanted, atol=1e-6)


@pytest.mark.slow
def test_early_stopping_returns_the_best_epoch_before_noise_is_learnt():
    rng = default_rng(0)
    x, y = rng.normal(size=(300, 20)), np.arange(300) % 2
    fit = partial(fit_mlp, x, y, C=np.inf, validation=0.2, batch_size=32, epochs=300, patience=60, history=True)
    model = fit(weights=np.ones(300))
    history, steps = model.history, int(model.report.steps)
    best = np.argmin(history.validation[1:]) + 1
    assert steps < best + 61 < 100 and history.criterion[steps] < 0.2 * history.criterion[best]
    assert history.validation[steps] > 1.5 * history.validation[best]  # so no row that was held out was learnt
    total = -np.log(np.asarray(model.predict_proba(x))[np.arange(300), y]).sum()
    np.testing.assert_allclose(total, history.criterion[best] + 60 * history.validation[best], rtol=1e-5)

    with pytest.raises(ValueError, match="less than a row"):
        fit(weights=1.0 * (np.arange(300) < 4))


def test_a_wild_rate_is_reported():
    with pytest.warns(pr.ConvergenceWarning, match="diverged"):
        fit_mlp(*XOR, rate=1e30)
    with pytest.warns(pr.ConvergenceWarning, match="diverged"):
        fit_mlp(*XOR, rate=1e3, C=1e-3)


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"key": 0}, "key must be"),
        ({"hidden": (4, 0)}, "hidden"),
        ({"hidden": (10**6, 10**6)}, "GiB"),
        ({"activation": "step"}, "activation"),
        ({"loss": "hinge"}, "loss must be one of"),
        ({"validation": 1.0}, "validation must be"),
        ({"optimizer": optax.sgd(0.1), "rate": 0.1}, "its own rate"),
        ({"initial": [(np.ones((2, 3)), np.ones(3))] * 2}, r"initial\[0\]\[0\] must have shape"),
    ],
)
def test_bad_options(options, complaint):
    with pytest.raises(ValueError, match=complaint):
        fit_mlp(*XOR, **options)


def test_a_step_sees_an_activation_that_has_changed():
    slopes, layers = [0.1], [(np.eye(1), np.zeros(1)), (np.eye(1), np.zeros(1))]
    activation = lambda z: slopes[-1] * z  # noqa: E731
    for slope in (0.1, 2.0):
        slopes.append(slope)
        bias = pr.classify.backpropagation_step(layers, [[1.0]], [0], 1.0, activation=activation)[1][1]
        np.testing.assert_allclose(bias, [-1 / (1 + np.exp(-slope))], rtol=1e-6)
