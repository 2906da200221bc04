import itertools

import jax
import numpy as np
import pytest
from classifier_contracts import Contracts
from numpy.random import default_rng
from sklearn.datasets import load_wine
from sklearn.linear_model import Perceptron

import jaxpr_rec as pr
from jaxpr_rec.classify import fit_perceptron, fit_relaxation

pytestmark = pytest.mark.usefixtures("quick_compilation")
unconverged = pytest.mark.filterwarnings("ignore::jaxpr_rec.ConvergenceWarning")

X = default_rng(0).normal(size=(60, 3)) + 1
NOISY = (X @ [1, -2, 1] + default_rng(1).normal(size=60) > 0).astype(int)
CLEAN = (X @ [1, -2, 1] > 0).astype(int)
THREE = (X + default_rng(2).normal(size=X.shape) / 2).argmax(axis=1)
AUGMENTED = np.c_[np.ones(60), X]
Y = AUGMENTED * (1 - 2 * NOISY)[:, None]


class TestContracts(Contracts):
    counts_rows = is_smooth = False

    @staticmethod
    def fit(x, y, *, setting, **arguments):
        return fit_perceptron(x, y, margin=setting, **arguments)


class TestBatchRelaxationContracts(Contracts):
    n_classes, is_smooth = 2, False

    @staticmethod
    def fit(x, y, *, setting, **arguments):
        return fit_relaxation(x, y, update="batch", margin=setting, **arguments)


def textbook(size, margin, epochs=5, start=None):
    """The weights after each visit. `size` maps the shortfall, |y|² and the updates so far to the step."""
    a, updates, path = np.zeros(4) if start is None else start, 0, []
    for y in np.tile(Y, (epochs, 1)):
        if a @ y <= margin:
            a, updates = a + size(margin - a @ y, y @ y, updates) * y, updates + 1
        path.append(a)
    return np.array(path), updates


@unconverged
@pytest.mark.parametrize(
    ("fit", "options", "size"),
    [
        (fit_perceptron, {}, lambda gap, square, k: 0.3),
        (fit_perceptron, {"increment": "variable", "decay": 0.5}, lambda gap, square, k: 0.3 / (1 + k / 2)),
        (fit_perceptron, {"increment": "absolute"}, lambda gap, square, k: 0.3 * (gap // (0.3 * square) + 1)),
        (fit_relaxation, {}, lambda gap, square, k: 0.3 * gap / square),
    ],
)
def test_the_textbook_path(fit, options, size):
    start = np.array([0.5, -1, 0, 2])
    common = {"rate": 0.3, "margin": 0.7, "epochs": 5, "initial": start, "standardize": False, "pocket": False}
    model = fit(X, NOISY, history=True, **common, **options)
    path, updates = textbook(size, 0.7, start=start)
    path = np.vstack([start, path[59::60]])
    np.testing.assert_allclose(model.history.augmented, path, rtol=1e-12)
    np.testing.assert_allclose(model.augmented, path[-1], rtol=1e-12)
    assert (model.report.updates, model.report.steps) == (updates, 5)
    criterion = pr.criteria.perceptron if fit is fit_perceptron else pr.criteria.relaxation
    np.testing.assert_allclose(model.history.criterion, [criterion(a, Y, 0.7) for a in path], rtol=1e-6)
    np.testing.assert_array_equal(model.history.errors, (path @ Y.T <= 0).sum(axis=1))


@unconverged
def test_the_average_and_the_pockets():
    path, _ = textbook(lambda *_: 1, 0)
    errors = (path @ Y.T <= 0).sum(axis=1)
    assert errors.min() < errors[59::60].min() < errors[-1]
    options = {"epochs": 5, "standardize": False}
    np.testing.assert_allclose(fit_perceptron(X, NOISY, average=True, **options).augmented, path.mean(axis=0))
    for pocket, least in [(None, errors[59::60].min()), ("updates", errors.min())]:
        model = fit_perceptron(X, NOISY, pocket=pocket, **options)
        assert model.report.errors == (model.predict(X) != NOISY).sum() == least


@unconverged
def test_batch_updates_and_the_public_steps():
    weights = default_rng(3).integers(0, 3, 60)
    a = stepped = np.zeros(4)
    for _ in range(6):
        a, stepped = a + (weights * (Y @ a <= 0)) @ Y, pr.classify.perceptron_step(stepped, Y.repeat(weights, axis=0))
    model = fit_perceptron(X, NOISY, weights=weights, update="batch", epochs=6, standardize=False, pocket=False)
    np.testing.assert_allclose(model.augmented, a, rtol=1e-12)
    np.testing.assert_allclose(stepped, a, rtol=1e-4)
    np.testing.assert_allclose(pr.classify.relaxation_step([1, 0], [-1, 2], 1, 4), [0, 2])
    np.testing.assert_allclose(pr.classify.perceptron_step([11, 0], [-1, 2], increment="absolute"), [8, 6])


@unconverged
def test_many_classes_follow_the_linear_machine():
    A = stepped = np.zeros((3, 4))
    for y, label in list(zip(AUGMENTED, THREE)) * 2:
        rival = max((k for k in range(3) if k != label), key=lambda k: A[k] @ y)
        if A[label] @ y <= A[rival] @ y:
            A = A + np.outer(np.eye(3)[label] - np.eye(3)[rival], y)
        stepped = pr.classify.linear_machine_step(stepped, y, label)
    model = fit_perceptron(X, THREE, epochs=2, standardize=False, pocket=False)
    np.testing.assert_allclose(model.augmented, A, rtol=1e-12)
    np.testing.assert_allclose(stepped, A, atol=1e-5)


@unconverged
def test_nested_lanes_equal_single_fits_and_the_peer():
    """Over data sets outside, and over margins and first weights inside."""
    labels, margins, starts = (
        np.stack([NOISY, CLEAN]),
        np.float32([0, 0.5, 2]),
        np.float32(np.arange(3)[:, None] * Y[0]),
    )
    data = np.float32([X, 2 * X])

    def fit(x, y, margin, start):
        options = {"epochs": 30, "standardize": False, "pocket": False}
        return fit_perceptron(x, y, n_classes=2, margin=margin, initial=start, **options)

    models = jax.jit(jax.vmap(jax.vmap(fit, (None, None, 0, 0)), (0, 0, None, None)))(data, labels, margins, starts)
    for i, j in itertools.product(range(2), range(3)):
        single = fit(data[i], labels[i], margins[j], starts[j])
        np.testing.assert_allclose(models.augmented[i, j], single.augmented, rtol=1e-12)
        assert (models.report.steps[i, j], models.report.status[i, j]) == (single.report.steps, single.report.status)
    assert len(np.unique(models.report.steps)) > 1
    peer = Perceptron(max_iter=30, tol=None, shuffle=False).fit(np.float64(data[0]), NOISY)
    np.testing.assert_allclose(models.coef[0, 0, 1], peer.coef_[0], rtol=1e-12)
    with pytest.raises(ValueError, match="lanes of a vmap"):
        models.predict(X)


def test_the_mistake_bound_holds_for_every_shuffle():
    a = np.array([0, -1, 2, -1]) / 6**0.5
    is_clear = abs(AUGMENTED @ a) > 0.3
    bound = (AUGMENTED[is_clear] ** 2).sum(axis=1).max() / 0.3**2
    fit = jax.vmap(lambda key: fit_perceptron(X, CLEAN, weights=is_clear, key=key, standardize=False))
    models = fit(jax.random.split(jax.random.key(0), 40))
    assert models.report.converged.all() and 0 < models.report.updates.max() <= bound
    assert (((1 - 2 * CLEAN) * (models.augmented @ AUGMENTED.T))[:, is_clear] > 0).all()
    assert len(np.unique(models.augmented[:, 1])) > 30


@pytest.mark.parametrize("fit", [fit_perceptron, fit_relaxation])
def test_converged_means_that_no_sample_is_wrong(fit):
    square = [[0, 0], [0, 1], [1, 0], [1, 1]]
    for x, y in [([[1, 0], [2, 0], [3, 0], [4, 0]], [0, 0, 0, 1]), (square, [1, 1, 1, 0]), load_wine(return_X_y=True)]:
        model = fit(x, y)
        assert model.report.converged and (model.predict(x) == y).all()
        assert ((np.asarray(x) @ model.coef.T + model.intercept).argmax(axis=1) == y).all()
    with pytest.warns(pr.ConvergenceWarning, match="still wrong"):
        assert not fit(square, [0, 1, 1, 0]).report.converged


@unconverged
def test_sorted_overlapping_classes_give_a_good_model():
    y = np.repeat([0, 1], 200)
    x = default_rng(0).normal(size=(400, 2)) + y[:, None]
    model = fit_perceptron(x, y, epochs=50)
    in_order = fit_perceptron(x, y, epochs=50, standardize=False)
    assert model.report.errors < 0.3 * 400 < in_order.report.errors  # the Bayes rate is 0.24
    g = np.float64(model.scores(x)[:, 1]).reshape(2, 200)
    slope = (g[1].mean() - g[0].mean()) / g.var(axis=1).mean()
    np.testing.assert_allclose(model.predict_proba(x)[:, 1], 1 / (1 + np.exp(-slope * g.ravel())), atol=1e-5)


def test_the_weights_have_a_slope_in_the_rate():
    def first(rate):
        return fit_perceptron(X, NOISY, rate=rate, epochs=3, standardize=False).coef[1, 0]

    value, slope = jax.jit(jax.value_and_grad(first))(0.5)
    np.testing.assert_allclose(slope, value / 0.5, rtol=1e-6)


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"update": "batch", "increment": "absolute"}, "needs update='single'"),
        ({"decay": 1}, "decay is for"),
        ({"pocket": "updates", "average": True}, "pocket must be"),
        ({"epochs": 2.5}, "epochs must be a whole number"),
        ({"initial": [0, 0, 0]}, r"initial must have shape \(4,\)"),
        ({"rate": 0}, "rate must be positive"),
    ],
)
def test_bad_options(options, complaint):
    with pytest.raises(ValueError, match=complaint):
        fit_perceptron(X, NOISY, **options)


def test_a_step_keeps_the_precision_of_its_arrays(x64):
    a, Y = np.ones(2, np.float32), np.eye(2, dtype=np.float32)
    assert pr.classify.perceptron_step(a, Y, 0.1, np.float64(1)).dtype == np.float32
    assert pr.classify.softmax_step(Y, Y, [0.0, 1.0], 0.1).dtype == np.float32
