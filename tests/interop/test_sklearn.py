import warnings

import numpy as np
import pandas as pd
import pytest
from numpy.random import default_rng
from sklearn import discriminant_analysis, exceptions, linear_model, neighbors, neural_network, svm
from sklearn.base import clone
from sklearn.datasets import load_wine
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator
from sklearn.utils.validation import has_fit_parameter

from jaxpr_rec.interop import sklearn as ours

pytestmark = pytest.mark.usefixtures("quick_compilation")

MODULES = discriminant_analysis, linear_model, neighbors, neural_network, svm
Y = default_rng(0).permutation(np.repeat([0, 1, 2], [20, 30, 40]))
X = default_rng(1).normal(size=(90, 3)) * [1, 2, 0.5] + np.eye(3)[Y] * 1.5
Q = 1.5 * default_rng(2).normal(size=(32, 3))
NAMES = np.array(["b", "c", "a"])[Y]
WEIGHTS = default_rng(3).integers(0, 4, 90)


def both(name, y=NAMES, sample_weight=None, **options):
    theirs = next(getattr(module, name) for module in MODULES if hasattr(module, name))
    more = {} if sample_weight is None else {"sample_weight": sample_weight}
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        return [kind(**options).fit(X, y, **more) for kind in (getattr(ours, name), theirs)]


def assert_agree(pair, members, tolerance=1e-5):
    for member in members.split():
        found, expected = (getattr(model, member) for model in pair)
        found, expected = (found(Q), expected(Q)) if callable(found) else (found, expected)
        assert np.shape(found) == np.shape(expected), member
        np.testing.assert_allclose(found, expected, atol=tolerance, rtol=tolerance, err_msg=member)


@pytest.mark.adapters
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ours.__all__)
def test_scikit_learns_own_checks_pass(name):
    needs_float64 = {"check_sample_weight_equivalence_on_dense_data": "its tolerance is 1e-7"}
    excused = needs_float64 if name in ("LogisticRegression", "MLPClassifier", "SVC") else None
    results = check_estimator(getattr(ours, name)(), expected_failed_checks=excused, on_fail=None)
    assert [(r["check_name"], r["exception"]) for r in results if r["status"] == "failed"] == []
    assert sum(result["status"] == "passed" for result in results) > 35


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize(
    "model",
    [ours.LogisticRegression(), ours.SVC(tol=1e-6), ours.MLPClassifier(8, "tanh", max_iter=50, random_state=0)],
    ids=lambda model: type(model).__name__,
)
def test_weights_are_repeated_rows_to_float32s_precision(model):
    assert has_fit_parameter(model, "sample_weight")
    pair = clone(model).fit(X, Y, WEIGHTS), clone(model).fit(X.repeat(WEIGHTS, axis=0), Y.repeat(WEIGHTS))
    assert_agree(pair, "predict_log_proba" if hasattr(model, "predict_log_proba") else "decision_function")


@pytest.mark.parametrize("kernel", ["gaussian", "tophat", "epanechnikov", "exponential", "linear", "cosine"])
def test_kernel_density(kernel):
    found, expected = both("KernelDensity", None, WEIGHTS + 1.0, kernel=kernel, bandwidth=2.5, leaf_size=100)
    assert_agree((found, expected), "score_samples score", 1e-4)


def test_kernel_density_rules_draws_and_edges():
    found, expected = both("KernelDensity", None, bandwidth="silverman")
    assert found.bandwidth_ == pytest.approx(expected.bandwidth_)
    np.testing.assert_allclose(found.sample(20_000, 0).var(axis=0), X.var(axis=0) + found.bandwidth_**2, rtol=0.04)
    on_the_edge = ours.KernelDensity(kernel="tophat").fit([[0], [1]]).score_samples([[0]])
    assert on_the_edge == pytest.approx(np.log(1 / 4))


@pytest.mark.parametrize("weights", ["uniform", "distance"])
def test_neighbours(weights):
    found, expected = pair = both("KNeighborsClassifier", n_neighbors=7, weights=weights)
    assert_agree(pair, "predict_proba kneighbors")
    np.testing.assert_array_equal(found.predict(X), expected.predict(X))
    np.testing.assert_allclose(found.kneighbors(), expected.kneighbors(), rtol=1e-6)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"priors": [0.6, 0.3, 0.1]},
        {"solver": "eigen", "priors": [0.6, 0.3, 0.1]},
        {"solver": "eigen", "shrinkage": 0.3},
        {"solver": "eigen", "shrinkage": "auto"},
    ],
    ids=str,
)
@pytest.mark.parametrize("name", ["LinearDiscriminantAnalysis", "QuadraticDiscriminantAnalysis"])
def test_discriminant_analysis(name, options):
    assert_agree(both(name, **options), "predict_log_proba means_ priors_")


def test_what_each_discriminant_analysis_has_of_its_own():
    assert_agree(
        both("QuadraticDiscriminantAnalysis", reg_param=0.4, store_covariance=True), "predict_proba covariance_"
    )
    found, expected = pair = both("LinearDiscriminantAnalysis", store_covariance=True)
    assert_agree(pair, "covariance_ explained_variance_ratio_ coef_ intercept_ decision_function")
    np.testing.assert_allclose(abs(found.transform(Q)), abs(expected.transform(Q)), atol=1e-5)


@pytest.mark.parametrize("y", [NAMES, Y == 1], ids=["three", "two"])
def test_logistic_regression(y):
    options = {"C": 0.3, "class_weight": "balanced", "solver": "newton-cg", "tol": 1e-9}
    assert_agree(both("LogisticRegression", y, WEIGHTS, **options), "coef_ intercept_ decision_function predict_proba")
    assert_agree(
        [ours.LogisticRegression(**given).fit(X, y, WEIGHTS) for given in ({"C": 0.25}, {"alpha": 4})], "coef_"
    )


@pytest.mark.parametrize("y", [NAMES, Y == 1], ids=["three", "two"])
def test_the_perceptron_takes_the_same_steps(y):
    pair = both("Perceptron", y, shuffle=False, tol=None, max_iter=7, eta0=0.5)
    assert_agree(pair, "coef_ intercept_ decision_function")
    found, expected = both("Perceptron", y)
    assert found.n_iter_ < 50 and found.score(X, y) >= expected.score(X, y)


@pytest.mark.parametrize(
    ("y", "options"),
    [
        (NAMES, {"class_weight": {"a": 3}}),
        (NAMES, {"kernel": "linear", "decision_function_shape": "ovo"}),
        (Y == 1, {"kernel": "poly", "degree": 2, "coef0": 1}),
    ],
)
def test_support_vector_machines(y, options):
    found, expected = pair = both("SVC", y, tol=1e-7, **options)
    assert_agree(pair, "decision_function support_ n_support_ support_vectors_ dual_coef_ intercept_", 1e-3)
    assert_agree(pair, "coef_" * (options.get("kernel") == "linear"), 1e-3)
    np.testing.assert_array_equal(found.predict(Q), expected.predict(Q))


def test_a_network_reaches_the_same_optimum_and_warns_in_scikit_learns_way():
    """With no bend in its units it is softmax regression, whose optimum is unique."""
    options = {"alpha": 3.0, "batch_size": 45, "max_iter": 400, "n_iter_no_change": 400, "learning_rate_init": 0.003}
    with pytest.warns(exceptions.ConvergenceWarning, match="reached its limit"):
        pair = both("MLPClassifier", hidden_layer_sizes=(5,), activation="identity", random_state=0, **options)
    assert_agree(pair, "predict_proba", 0.02)


def test_a_grid_search_over_a_pipeline_of_a_data_frame():
    x, y = load_wine(return_X_y=True, as_frame=True)
    x, y = x[:176], pd.Series(np.array(["barolo", "grignolino", "barbera"])[y[:176]])
    steps = make_pipeline(StandardScaler(), ours.LinearDiscriminantAnalysis(), ours.KNeighborsClassifier())
    search = GridSearchCV(steps.set_output(transform="pandas"), {"kneighborsclassifier__n_neighbors": [3, 87]}, cv=2)
    assert search.fit(x, y).best_params_ == {"kneighborsclassifier__n_neighbors": 3} and search.best_score_ > 0.9
    assert search.predict(x[:1])[0] == "barolo"


@pytest.mark.parametrize(
    ("name", "option", "value"),
    [
        ("KernelDensity", "metric", "manhattan"),
        ("KNeighborsClassifier", "p", 1),
        ("LinearDiscriminantAnalysis", "covariance_estimator", object()),
        ("LogisticRegression", "penalty", "l1"),
        ("LogisticRegression", "solver", "liblinear"),
        ("MLPClassifier", "solver", "lbfgs"),
        ("Perceptron", "fit_intercept", False),
        ("SVC", "kernel", "precomputed"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(name, option, value):
    with pytest.raises(ValueError, match=option):
        getattr(ours, name)(**{option: value}).fit(X, Y)
