import jax
import numpy as np
import pytest
from numpy.random import default_rng
from scipy import stats
from sklearn import metrics

import jaxpr_rec as pr
from jaxpr_rec.classify import linear
from jaxpr_rec.evaluate import binomial_interval, confusion_matrix, error_rate, mcnemar, sample_size

pytestmark = pytest.mark.usefixtures("quick_compilation")

CLASSES = np.array(["no", "yes"])
INDEX = default_rng(0).integers(0, 2, 200)
X, Y = default_rng(1).normal(size=200) + 2 * INDEX - 1, CLASSES[INDEX]
MODEL, SHIFTED = linear([1.0], 0.0, CLASSES), linear([1.0], 1.0, CLASSES)
WRONG = (X > 0) != INDEX


def exact(errors, size, confidence=0.95):
    return stats.binomtest(int(errors), int(size)).proportion_ci(confidence)


def test_the_binomial_interval_is_exact_at_any_size():
    counts = [(0, 10), (10, 10), (1, 1), (3, 50), (0, 1e7), (7, 1e7), (5e6, 1e7), (123_456, 1e7), (3e8, 1e9)]
    for confidence in (0.95, 0.5, 0.9999):
        found = binomial_interval(*np.array(counts).T, confidence)
        np.testing.assert_allclose(found, [exact(*pair, confidence) for pair in counts], rtol=2e-6)
    with pytest.raises(ValueError, match="at most size"):
        binomial_interval(3, 2)


@pytest.mark.parametrize(("precision", "rate"), [(0.05, 0.5), (0.01, 0.05), (0.1, 0.0)])
def test_the_sample_size_is_the_least_that_is_enough(precision, rate):
    def width(n):
        return max(stats.beta.ppf(0.975, rate * n + 1, n - rate * n) - rate, 0)

    size = int(sample_size(precision, rate))
    assert width(size) <= precision < width(size - 1)


def test_a_test_set_with_counts_and_absent_rows():
    found = error_rate(MODEL, X, Y)
    np.testing.assert_allclose([found.rate, *found.interval], [WRONG.mean(), *exact(WRONG.sum(), 200)], rtol=1e-6)
    counts = default_rng(2).integers(0, 4, 200)
    found = error_rate(MODEL, np.where(counts, X, np.nan), np.where(counts, Y, None), weights=counts)
    np.testing.assert_allclose(found.interval, exact(counts @ WRONG, counts.sum()), rtol=1e-6)
    np.testing.assert_allclose(
        error_rate(MODEL, X, Y, weights=np.full(200, 7.5)).interval, exact(WRONG.sum(), 200), 1e-6
    )


def test_labels_that_the_model_does_not_know():
    y = np.where(np.arange(200) == WRONG.argmin(), "maybe", Y)
    np.testing.assert_allclose(error_rate(MODEL, X, y).rate, (WRONG.sum() + 1) / 200)
    with pytest.raises(ValueError, match="among the model's classes"):
        error_rate(MODEL, X, INDEX)
    with pytest.raises(ValueError, match=r"maybe.* in row"):
        confusion_matrix(MODEL, X, y)
    with pytest.raises(ValueError, match="rows of each such class"):
        error_rate(MODEL, X, Y, weights=INDEX, priors=[0.5, 0.5])


def test_the_confusion_matrix():
    predicted, weights = CLASSES[(X > 0) * 1], default_rng(3).uniform(size=200)
    np.testing.assert_array_equal(confusion_matrix(MODEL, X, Y), metrics.confusion_matrix(Y, predicted))
    expected = metrics.confusion_matrix(Y, predicted, sample_weight=weights)
    np.testing.assert_allclose(confusion_matrix(MODEL, X, Y, weights=weights), expected, rtol=1e-6)


def test_mcnemars_test_is_the_exact_one():
    other = (X > -1) != INDEX
    first, second = (WRONG & ~other).sum(), (other & ~WRONG).sum()
    found = mcnemar(MODEL, SHIFTED, X, Y)
    np.testing.assert_allclose(found.p_value, stats.binomtest(first, first + second).pvalue, rtol=1e-6)
    np.testing.assert_allclose(found.rate, (first - second) / 200, rtol=1e-6)
    assert mcnemar(MODEL, MODEL, X, Y).p_value == 1


@pytest.mark.slow
def test_intervals_cover_and_a_bad_lane_is_nan():
    rng, model, shifted = default_rng(4), linear([1.0]), linear([1.0], 1.0)
    y = rng.integers(0, 2, (1001, 80))
    x, weights = rng.normal(size=y.shape) + 2 * y - 1, rng.lognormal(size=y.shape)
    x[0, 5] = np.nan

    def estimates(x, y, weights):
        return [
            error_rate(shifted, x, y),
            error_rate(shifted, x, y, weights=weights),
            error_rate(shifted, x, y, priors=[0.9, 0.1]),
            mcnemar(shifted, model, x, y),
        ]

    rates = np.array([0.5, stats.norm.cdf(-2)])
    truths = [rates.mean(), rates.mean(), rates @ [0.9, 0.1], rates.mean() - stats.norm.cdf(-1)]
    for found, truth in zip(jax.jit(jax.vmap(estimates))(x, y, weights), truths):
        assert np.isnan(found.rate[0]) and found.report.status[0] == pr.Status.BAD_SAMPLES
        low, high = np.asarray(found.interval[1:]).T
        assert 0.94 <= np.mean((low <= truth) & (truth <= high)) <= 0.99
        assert abs(found.rate[1:].mean() - truth) < 0.01
