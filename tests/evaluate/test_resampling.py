from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.random import default_rng
from scipy import stats
from sklearn.datasets import load_iris

import jaxpr_rec as pr
from jaxpr_rec.classify import fit_fisher, fit_mse, fit_perceptron
from jaxpr_rec.evaluate import bootstrap, compare, cross_validate, hold_out, leave_one_out, resubstitution

pytestmark = pytest.mark.usefixtures("quick_compilation")

KEY = jax.random.key(0)
X, Y = load_iris(return_X_y=True)


class NearestMean:
    """A user's own learner, with nothing but `scores`."""

    def __init__(self, x, y, *, weights, n_classes):
        members = jax.nn.one_hot(y, n_classes, axis=0) * weights
        self.means = members @ x / members.sum(axis=1, keepdims=True)

    def scores(self, x):
        return -((x[:, None] - self.means) ** 2).sum(axis=2)


class NearestRow:
    def __init__(self, x, y, *, weights, n_classes):
        self.x, self.is_member = x, (y == jnp.arange(n_classes)[:, None]) & (weights > 0)

    def scores(self, x):
        return -jnp.where(self.is_member, ((x[:, None] - self.x) ** 2).sum(axis=2)[:, None], np.inf).min(axis=2)


@pytest.mark.slow
def test_folds_of_sorted_iris_are_stratified_and_corrected():
    found = cross_validate(fit_fisher, X, np.array(list("abc"))[Y], folds=3, repeats=4, key=KEY)
    assert found.rate < 0.06 and found.rates.shape == (12,) and len(np.unique(found.rates)) > 1
    width = stats.t.ppf(0.975, 11) * np.std(found.rates, ddof=1) * (1 / 12 + 1 / 2) ** 0.5
    errors = 150 * float(found.rate)
    low, high = stats.beta.ppf(0.025, errors, 151 - errors), stats.beta.ppf(0.975, errors + 1, 150 - errors)
    expected = max(0, min(low, found.rate - width)), max(high, found.rate + width)
    np.testing.assert_allclose(found.interval, expected, atol=1e-6)


def test_each_row_is_tested_once_by_a_fit_that_never_saw_it():
    seen = []

    def spy(x, y, *, weights, n_classes):
        jax.debug.callback(lambda weights: seen.append(np.asarray(weights) == 0), weights)
        return NearestMean(x, y, weights=weights, n_classes=n_classes)

    found = jax.block_until_ready(cross_validate(spy, X, Y, folds=7, key=KEY))
    jax.effects_barrier()
    assert (np.sum(seen, axis=0) == 1).all() and set(np.reshape(seen, (7, 3, 50)).sum(axis=2).flat) == {7, 8}
    errors = 0
    for is_held in seen:
        means = np.array([X[~is_held & (k == Y)].mean(axis=0) for k in range(3)])
        errors += (((X[is_held, None] - means) ** 2).sum(axis=2).argmin(axis=1) != Y[is_held]).sum()
    np.testing.assert_allclose(found.rate, errors / 150, rtol=1e-6)


@pytest.mark.parametrize(("c", "solver"), [(2, "pinv"), (3, "pinv"), (3, "gradient")])
def test_leave_one_out_with_or_without_a_closed_form(c, solver):
    x, y, weights = default_rng(0).normal(size=(30, 8)), np.arange(30) % c, default_rng(1).integers(0, 4, 30)
    augmented, wrong = np.c_[np.ones(len(x)), x], []
    for i in range(len(x)):
        roots = np.sqrt(weights * (np.arange(len(x)) != i))[:, None]
        wrong.append((augmented[i] @ np.linalg.lstsq(roots * augmented, roots * np.eye(3)[y])[0]).argmax() != y[i])
    found = leave_one_out(partial(fit_mse, solver=solver), x, y, weights=weights)
    np.testing.assert_allclose(found.rate, np.average(wrong, weights=weights), rtol=1e-6)


@pytest.mark.slow
def test_absent_rows_and_offsets_change_nothing():
    x, y = np.vstack([np.full((7, 4), np.nan), 10 * X + 1e12]), np.r_[np.full(7, 9), Y]
    for estimate in (cross_validate, hold_out, partial(bootstrap, samples=10)):
        found, expected = estimate(fit_mse, x, y, weights=y != 9, key=KEY), estimate(fit_mse, X, Y, key=KEY)
        np.testing.assert_allclose([found.rate, *found.interval], [expected.rate, *expected.interval], rtol=1e-6)


def test_the_bootstrap_is_not_fooled_by_a_learner_that_memorises():
    x, y = default_rng(0).normal(size=(200, 5)), np.arange(200) % 2
    apparent = resubstitution(NearestRow, x, y)
    assert apparent.rate == 0 and apparent.interval.tolist() == [0, 1]
    assert 0.43 < bootstrap(NearestRow, x, y, samples=30, key=KEY).rate < 0.57


@pytest.mark.slow
def test_a_new_setting_compiles_nothing_and_a_bad_one_is_named(caplog):
    cross_validate(partial(fit_fisher, shrinkage=0.1), X, Y, key=KEY)
    with jax.log_compiles():
        assert float(cross_validate(partial(fit_fisher, shrinkage=1.0), X, Y, key=KEY).rate) > 0.03
    assert "Compiling" not in caplog.text
    with pytest.raises(ValueError, match="shrinkage must be"):
        cross_validate(partial(fit_fisher, shrinkage=2.0), X, Y, key=KEY)
    sweep = jax.vmap(lambda amount: cross_validate(partial(fit_fisher, shrinkage=amount), X, Y, key=KEY))
    found = sweep(np.float32([0, 1, 2]))
    assert found.rate[0] < found.rate[1] and np.isnan(found.rate[2]) and found.report.status[2] == pr.Status.BAD_SETTING


@pytest.mark.slow
def test_fits_that_did_not_converge_are_counted_and_reported():
    with pytest.warns(pr.ConvergenceWarning, match="still wrong"):
        assert cross_validate(partial(fit_perceptron, epochs=5), X, Y, folds=3, key=KEY).rate < 0.2


def test_bad_arguments():
    for fit, options, complaint in [
        (lambda x, y: None, {}, "must be a function fit"),
        (partial(fit_mse, weights=np.ones(150)), {}, "leave weights"),
        (fit_mse, {"folds": 151}, "at most the 150 rows"),
        (fit_mse, {"confidence": 95}, "confidence must be"),
    ]:
        with pytest.raises(ValueError, match=complaint):
            cross_validate(fit, X, Y, key=KEY, **options)


@pytest.mark.slow
def test_the_intervals_cover_the_true_rate_of_the_fitted_model():
    """Two Gaussian classes, for which a linear model's error rate is known exactly."""
    y, shift = np.arange(60) % 2, np.array([0.8, 0, 0, 0])
    x = np.float32(default_rng(0).normal(size=(400, 60, 4)) + np.outer(2 * y - 1, shift))

    def half(x, y, **arguments):
        return NearestMean(x, y, **{**arguments, "weights": arguments["weights"] * (jnp.arange(60) < 10)})

    def estimates(x, key):
        return [
            cross_validate(NearestMean, x, y, key=key),
            hold_out(NearestMean, x, y, key=key),
            leave_one_out(NearestMean, x, y),
            bootstrap(NearestMean, x, y, samples=40, key=key),
        ], compare(half, NearestMean, x, y, repeats=2, key=key)

    def true_rate(x):
        first, second = x[:, 0::2].mean(axis=1), x[:, 1::2].mean(axis=1)
        w, middle = (second - first) / np.linalg.norm(second - first, axis=1, keepdims=True), (first + second) / 2
        return sum(stats.norm.cdf((w * (side * middle - shift)).sum(axis=1)) for side in (1, -1)) / 2

    found, paired = jax.jit(jax.vmap(estimates))(x, jax.random.split(KEY, 400))
    for each, truth in [*((each, true_rate(x)) for each in found), (paired, true_rate(x[:, :10]) - true_rate(x))]:
        low, high = np.asarray(each.interval).T
        assert np.mean((low <= truth) & (truth <= high)) >= 0.94 and np.mean(high - low) < 0.42
        assert abs(each.rate.mean() - truth.mean()) < 0.02
    np.testing.assert_array_equal(paired.p_value < 0.05, paired.interval.prod(axis=1) > 0)
