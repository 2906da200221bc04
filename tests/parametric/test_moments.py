import os
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.random import default_rng
from scipy import stats

import jaxpr_rec as pr

pytestmark = pytest.mark.usefixtures("quick_compilation")
moments, no_moments = pr.parametric.moments, pr.parametric.no_moments
RNG = default_rng(0)
X = RNG.standard_t(3, (48, 2)) @ [[1, 0.8], [0, 5]] + [10, -3]
COUNTS = RNG.integers(0, 4, 48)


def test_weights_are_counts_unless_told_otherwise():
    m = moments(np.where(COUNTS[:, None] > 0, X, np.nan), weights=COUNTS)
    np.testing.assert_allclose(m.mean, np.average(X, 0, COUNTS), rtol=1e-14)
    for ddof in (0, 1):
        np.testing.assert_allclose(m.covariance(ddof), np.cov(X.T, fweights=COUNTS, ddof=ddof), rtol=1e-12)
    for m in (moments(X, weights=COUNTS * 1e-30), moments(X, weights=COUNTS * 7.0, counts=False)):
        np.testing.assert_allclose(m.covariance(), np.cov(X.T, aweights=COUNTS), rtol=1e-12)


def test_one_at_a_time_in_batches_and_merged_are_all_the_same():
    x = X + 1.7e12
    single, first = no_moments(2), np.arange(48) < 20
    for row in x:
        single = single.update(row)
    batched = no_moments(2).update(x, first * 0.0).update(x, first * 1.0).update(x[:0]).update(x, ~first * 1.0)
    merged = moments(x, weights=first * 1.0).merge(no_moments(2)).merge(moments(x, weights=~first * 1.0))
    for m in (single, batched, merged):
        assert m.size == m.weight == 48
        np.testing.assert_allclose(m.mean, (x - 1.7e12).mean(axis=0) + 1.7e12, rtol=0, atol=3e-4)
        np.testing.assert_allclose(m.covariance(), np.cov((x - 1.7e12).T), rtol=1e-12)


def test_nist_numacc4_and_a_constant_column():
    m = moments(np.c_[np.r_[10000000.2, [10000000.1, 10000000.3] * 500], np.full(1001, np.float32(0.1))], diagonal=True)
    np.testing.assert_allclose([m.mean[0], m.variance()[0] ** 0.5], [10000000.2, 0.1], rtol=0, atol=2e-9)
    assert m.variance()[1] == 0
    with pytest.raises(ValueError, match="diagonal=True"):
        m.covariance()


def test_a_float32_stream_of_1e8_samples_keeps_its_digits():
    x = np.float32(RNG.normal(100, 1, 10**4))
    shifts = np.float32(RNG.integers(-2, 3, 10**4))
    m = jax.jit(lambda: jax.lax.scan(lambda m, shift: (m.update(x + shift), None), no_moments(1), shifts)[0])()
    assert m.size == 10**8
    np.testing.assert_allclose(m.mean, x.mean(dtype=float) + shifts.mean(dtype=float), rtol=1e-12)
    np.testing.assert_allclose(m.variance(0), x.var(dtype=float) + shifts.var(dtype=float), rtol=1e-10)


@pytest.mark.slow
def test_intervals_are_scipys_eager_and_traced_and_have_slopes():
    def intervals(count, confidence):
        m = moments(X, weights=jnp.full(48, count))
        return jnp.stack([*m.mean_interval(confidence), *m.variance_interval(confidence)])

    def expected(count, confidence):
        n = 48 * count
        squares = X.var(axis=0) * n
        around = stats.t.interval(confidence, n - 1, X.mean(axis=0), np.sqrt(squares / (n - 1) / n))
        return np.array([*around, *(squares / end for end in stats.chi2.interval(confidence, n - 1)[::-1])])

    traced = jax.jit(lambda *both: jax.jvp(intervals, both, (both[0], 0.01)))
    for count, confidence in [(2.0, 0.95), (2000.0, 0.5), (2.0**21, 0.99)]:
        right, (found, slope) = expected(count, confidence), traced(count, confidence)
        np.testing.assert_allclose(intervals(count, confidence), right, rtol=3e-7)
        np.testing.assert_allclose(found, right, rtol=1e-6)
        difference = (expected(count * 1.001, confidence + 1e-5) - expected(count * 0.999, confidence - 1e-5)) / 2e-3
        np.testing.assert_allclose(slope, difference, rtol=1e-2, atol=1e-5)


def test_a_bad_lane_is_spoiled_alone_and_stays_so():
    x, weights = np.float32([X, X, X]), np.ones((3, 48), np.float32)
    x[1, 5], weights[2, 5] = np.inf, -1
    m = jax.vmap(lambda x, w: moments(x, weights=w).update(X[0]))(x, weights)
    assert m.report.status.tolist() == [pr.Status.OK, pr.Status.BAD_SAMPLES, pr.Status.BAD_WEIGHTS]
    np.testing.assert_allclose(m.covariance()[0], np.cov(np.vstack([X, X[0]]).T), rtol=1e-5)
    assert np.isnan(m.mean[1:]).all() and np.isnan(m.covariance()[1:]).all()
    with pytest.raises(ValueError, match="lanes"):
        m.update(X)


def test_bad_input_is_named():
    many = np.zeros(1_100_000, np.float32)
    many[777_777] = np.inf
    for call, complaint in [
        (lambda: moments(many), "x .* row 777777"),
        (lambda: no_moments(2).update([[0, 0], [0, np.nan]]), "batch .* row 1"),
        (lambda: no_moments(2).update(np.ones((4, 3))), "batch must have 2 feature"),
        (lambda: moments(X, weights=0 * COUNTS), "weights must leave"),
        (lambda: no_moments(2).update(X[0]).covariance(), "more than ddof=1"),
        (lambda: no_moments(2).merge(X), "call update"),
        (lambda: no_moments(2).merge(no_moments(2, counts=False)), "must agree"),
        (lambda: no_moments(2).mean_interval(95), "confidence"),
    ]:
        with pytest.raises(ValueError, match=complaint):
            call()


@pytest.mark.slow
def test_sharded_rows_stay_where_they_are():
    here = Path(__file__).parent
    environment = {**os.environ, "PYTHONPATH": str(here.parents[1])}
    command = [sys.executable, here / "on_four_devices.py"]
    run = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    assert run.returncode == 0 and run.stdout.split() == ["Explicit", "Auto"], run.stderr
