import jax
import numpy as np
import pytest
from matplotlib.figure import Figure
from scipy import stats

import jaxpr_rec as pr

pytestmark = pytest.mark.usefixtures("quick_compilation")

X, Y = np.array([[0.0, 0], [-1, 1], [-2, -1], [4, 0], [6, 1], [5, -2]]), list("aaabbb")


@pytest.fixture
def ax():
    return Figure().subplots()


def test_a_density_is_its_curve(ax):
    assert pr.plot.density(pr.density.fit_parzen([3.0], 2.0), ax) is ax
    pr.plot.density(pr.parametric.fit_gaussian([1.0, 5.0]), ax, limits=(0, 1))
    for line in ax.lines:
        np.testing.assert_allclose(line.get_ydata(), stats.norm.pdf(line.get_xdata(), 3, 2), atol=1e-4)
    with pytest.raises(ValueError, match="Give limits"):
        pr.plot.density(pr.parametric.fit_gaussian([1.0, 5.0]), ax)


def test_contours_hold_their_masses(ax):
    pr.plot.contours(pr.density.fit_parzen([[0.0, 5.0]], [1.0, 3.0]), ax, masses=[0.5, 0.9])
    for path, mass in zip(ax.collections[-1].get_paths(), [0.9, 0.5], strict=True):
        squares = (((path.vertices - [0, 5]) / [1, 3]) ** 2).sum(axis=1)
        np.testing.assert_allclose(stats.chi2.cdf(squares, 2), mass, atol=0.005)
    assert {text.get_text() for text in ax.texts} == {"50%", "90%"}


def test_a_sweep_marks_its_choice(ax):
    found = pr.density.sweep(X, [8.0, 0.5, 2.0])
    curve, choice = pr.plot.sweep(found, ax).lines
    np.testing.assert_allclose(curve.get_xydata(), np.c_[[0.5, 2, 8], np.asarray(found.scores)[[1, 2, 0]]])
    assert choice.get_xdata()[0] == pytest.approx(2)


def test_regions_show_the_boundary_the_margin_and_the_support_vectors(ax):
    pr.plot.regions(pr.classify.fit_svm(X, Y, kernel="linear", C=np.inf), X, Y, ax)
    _, boundary, first, _, _, _, rings, margins = ax.collections
    np.testing.assert_allclose(boundary.get_paths()[0].vertices[:, 0], 2, atol=1e-4)
    np.testing.assert_allclose([path.vertices[:, 0].mean() for path in margins.get_paths()], [0, 4], atol=1e-4)
    assert sorted(first.get_offsets().tolist()) == sorted(X[:3].tolist())
    assert rings.get_offsets().tolist() == [[0, 0], [4, 0]]


def test_each_history_stops_where_its_lane_did(ax):
    models = jax.vmap(lambda margin: pr.classify.fit_perceptron(X, Y, margin=margin, history=True))(np.array([0.0, 50]))
    lengths = [np.isfinite(line.get_ydata()).sum() for line in pr.plot.history(models, ax).lines]
    assert lengths == (models.report.steps + 1).tolist()
    with pytest.raises(ValueError, match="history=True"):
        pr.plot.history(pr.classify.linear([1.0]), ax)


def test_losses(ax):
    at_minus_two = {line.get_label(): line.get_ydata()[0] for line in pr.plot.losses(ax).lines}
    expected = {"0-1": 1, "perceptron": 2, "hinge": 3, "logistic": np.log1p(np.e**2), "squared": 9}
    assert at_minus_two == pytest.approx(expected)


def test_a_confusion_matrix_has_true_classes_down(ax):
    pr.plot.confusion(pr.classify.linear([1.0, 0.0], -4.5, classes=["a", "b"]), X, Y, ax)
    assert {text.get_position(): text.get_text() for text in ax.texts} == {(0, 0): "3", (0, 1): "1", (1, 1): "2"}
