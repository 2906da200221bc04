"""Small problems, which take the direct way in one tile."""

import jax
import numpy as np
import oracle
import pandas as pd
import pytest
from numpy.random import default_rng
from scipy import stats

from jaxpr_rec.density import fit_parzen, select_bandwidth

pytestmark = pytest.mark.usefixtures("quick_compilation")

X = default_rng(0).normal(size=(200, 3)) * [1, 2, 0.5]
Q = default_rng(1).normal(size=(50, 3))


def check(q, x, bandwidth="auto", bound=(1e-4, 1e-5), **options):
    kde = fit_parzen(x, bandwidth, **options)
    bandwidth = 1.0 if "bandwidth_matrix" in options else bandwidth
    if q is None:
        oracle.assert_within_bound(kde.loo_logpdf(), oracle.loo_logpdf(x, bandwidth, **options), *bound)
    else:
        oracle.assert_within_bound(kde.logpdf(q), oracle.logpdf(q, x, bandwidth, **options), *bound)


def random_problem(seed):
    """Queries, samples, bandwidths and options, in random units and far from zero."""
    rng = default_rng(seed)
    unit = 10 ** rng.uniform(-20, 20, 3)
    x = unit * (10 ** rng.uniform(0, 9) + rng.standard_t(2, (200, 3)))
    h = unit * 10 ** rng.uniform(-1.5, 1)
    q = x[:50] + h * rng.standard_t(1, (50, 3)) / 4
    return (
        q,
        x,
        h,
        {"weights": 10 ** rng.uniform(-12, 0, 200) * (rng.random(200) > 0.1), "factors": rng.lognormal(0, 0.5, 200)},
    )


@pytest.mark.parametrize("radial", [False, True])
@pytest.mark.parametrize("window", oracle.LOG_WINDOWS)
def test_random_problems(window, radial):
    for seed in range(12):
        q, x, h, options = random_problem(seed)
        check(q, x, h, window=window, radial=radial, **options)


@pytest.mark.parametrize("window", oracle.LOG_WINDOWS)
def test_random_problems_in_float64(window, x64):
    for seed in range(6):
        q, x, h, options = random_problem(seed)
        check(q, x, h, (1e-10, 1e-12), window=window, radial=window == "cosine", **options)


@pytest.mark.parametrize("window", ["gaussian", "triangular", oracle.ramp])
def test_matrix(window):
    for seed in range(6):
        q, x, h, _ = random_problem(seed)
        root = h[:, None] * default_rng(seed).normal(size=(3, 3))
        check(q, x, bandwidth_matrix=root @ root.T, window=window)


@pytest.mark.parametrize("window", ["gaussian", "epanechnikov"])
def test_log_weights_that_span_thousands(window):
    log_weights = default_rng(2).uniform(-5000, 5000, 200)
    log_weights[::9] = -np.inf
    for h in (0.02, 1.0):
        check(Q, X, h, log_weights=log_weights, window=window)
        check(None, X, h, log_weights=log_weights, window=window)


def test_leave_one_out_with_a_dominant_weight():
    for weight in (1e8, 1e17, 1e300):
        check(None, X, 0.2, weights=np.where(np.arange(200) == 7, weight, 1))


@pytest.mark.parametrize(("window", "radial"), [("gaussian", False), ("triweight", False), ("exponential", True)])
def test_a_hundred_features(window, radial):
    q, x = default_rng(0).normal(size=(2, 30, 100))
    for unit in (1e-20, 1, 1e20):
        check(unit * q, unit * x, unit * 4.0, window=window, radial=radial)


def test_an_absent_row_among_large_factors_in_many_dimensions():
    q, x = default_rng(0).normal(size=(2, 30, 60))
    weights = np.arange(30) % 2
    check(q, x, 1e-5, window="triangular", weights=weights, factors=np.where(weights, 1e6, np.nan))


def test_timestamps():
    x = 1.7e9 + default_rng(0).normal(0, 30, 1000)
    np.testing.assert_allclose(
        fit_parzen(x, 8).pdf(1.7e9 + np.array([0, 30, 60])), [0.01306, 0.00764, 0.00168], atol=6e-6
    )
    for start, dtype in ((1.7e9, float), (1_700_000_000_000, np.int64), (1_700_000_000_000_000_001, np.int64)):
        x = start + default_rng(0).normal(0, 1e7, 1000).astype(dtype)
        check(x[:3] + 3, x, 5.0)


def test_a_data_frame_keeps_the_digits_of_an_integer_column():
    times, values = default_rng(0).integers(0, 1000, 30), default_rng(1).normal(size=30)
    frame = pd.DataFrame({"time": times + 1_700_000_000_000_000_001, "value": values})
    expected = oracle.loo_logpdf(np.column_stack([times, values]), [50, 1])
    oracle.assert_within_bound(fit_parzen(frame, [50, 1]).loo_logpdf(), expected)


def test_far_tails():
    x = default_rng(0).normal(size=1000)
    np.testing.assert_allclose(
        fit_parzen(x, 0.2).logpdf(np.array([5.0, 6, 10])), [-52.97, -113.82, -607.22], atol=0.006
    )
    x[:2] = 1e30, -1e300
    check(np.array([1e18, 1e30, -1e300]), x, 0.2)


def test_degenerate_samples():
    assert fit_parzen([2, 2, 2], 1).pdf(2) == pytest.approx(0.39894, abs=1e-5)
    check(Q, X[:, :1] * [1, 2, 3], 0.5)
    check(Q, X[:2], 0.5)


def test_the_box_holds_its_edge_and_nothing_beyond():
    np.testing.assert_allclose(
        fit_parzen([9, 0], 2, window="box").logpdf([0, 1, 5]), [*np.log([0.25, 0.25]), -np.inf], 1e-6
    )


def test_the_result_has_the_shape_of_the_queries():
    kde = fit_parzen(X, 1.0)
    assert [kde.logpdf(q).shape for q in (Q[0], Q[:0], Q.reshape(5, 10, 3))] == [(), (0,), (5, 10)]


def test_schedule():
    weights = np.arange(200) % 3
    assert fit_parzen(X, 2.0, schedule=True).bandwidth == pytest.approx(2 / 200**0.5)
    kde = fit_parzen(X, 8.0, schedule=True, weights=weights, counts=True)
    oracle.assert_within_bound(kde.logpdf(Q), oracle.logpdf(Q, X, 8 / weights.sum() ** 0.5, weights=weights))


@pytest.mark.parametrize("rule", ["scott", "silverman"])
@pytest.mark.parametrize("weights", [None, default_rng(3).lognormal(size=200)], ids=["plain", "weighted"])
def test_rules_agree_with_scipy_in_any_units(rule, weights):
    expected = stats.gaussian_kde(X.T, rule, weights).covariance.diagonal() ** 0.5
    for offset, unit in ((0, 1), (1.7e9, 1000), (0, 1e-50), (0, 1e200)):
        np.testing.assert_allclose(
            select_bandwidth(offset + unit * X, rule, weights=weights), unit * expected, rtol=1e-6
        )


def test_a_rule_with_counts_equals_repeated_rows():
    counts = np.arange(200) % 3
    np.testing.assert_allclose(
        select_bandwidth(X, "scott", weights=counts, counts=True),
        select_bandwidth(np.repeat(X, counts, 0), "scott"),
        1e-6,
    )


def test_a_rule_keeps_the_smoothing_across_windows():
    np.testing.assert_allclose(select_bandwidth(X, window="box"), 12**0.5 * select_bandwidth(X), rtol=1e-6)


def test_a_rule_has_a_gradient():
    x = X[:, 0]
    slope = jax.grad(lambda x: fit_parzen(x, "scott").bandwidth)(x)
    np.testing.assert_allclose(slope, 200**-0.2 * (x - x.mean()) / (199 * x.std(ddof=1)), atol=1e-8, rtol=1e-5)


def test_a_constant_column_has_no_rule():
    x = np.column_stack([X[:, 0], np.full(200, 0.1)])
    with pytest.raises(ValueError, match="no spread in column 1"):
        fit_parzen(x)
    assert "constant" in jax.jit(fit_parzen)(x).report.message


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"bandwidth": [1, 2]}, "one entry for each of the 3"),
        ({"bandwidth": [1, -2, 1]}, "entry 1"),
        ({"bandwidth": "unknown"}, "rule must be one of"),
        ({"bandwidth": 1, "bandwidth_matrix": np.eye(3)}, "not both"),
        ({"bandwidth_matrix": np.ones((3, 3))}, "positive definite"),
        ({"bandwidth_matrix": np.tri(3)}, "symmetric"),
        ({"weights": np.ones(200), "log_weights": np.ones(200)}, "not both"),
        ({"log_weights": np.where(np.arange(200) == 4, np.inf, 0)}, "log_weights .* row 4"),
        ({"factors": np.arange(200)}, "factors .* row 0"),
        ({"schedule": True}, "give h_1"),
    ],
)
def test_bad_options(options, complaint):
    with pytest.raises(ValueError, match=complaint):
        fit_parzen(X, **options)


def test_bad_requests():
    kde = fit_parzen(X, 1.0)
    with pytest.raises(ValueError, match="method must be one of"):
        kde.logpdf(Q, "fast")
    with pytest.raises(ValueError, match="jax_enable_x64"):
        kde.logpdf(Q, tolerance=1e-9)
    with pytest.raises(ValueError, match="q must have 3 feature"):
        kde.logpdf(Q[:, :2])
    with pytest.raises(ValueError, match="at least 2"):
        fit_parzen([1.0, 2.0], 1.0, weights=[1, 0]).loo_logpdf()
