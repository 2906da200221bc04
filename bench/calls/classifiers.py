"""Classifiers: a fit and then a label for each training row, or one method of a fitted model."""

from functools import partial

import numpy as np
from scipy import optimize
from sklearn import discriminant_analysis, linear_model, multiclass, neighbors, neural_network, svm
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import PolynomialFeatures

from bench.calls.call import KEY, Call, as_accurate, within
from jaxpr_rec import classify, density, parametric
from jaxpr_rec.interop import sklearn

LDA = partial(discriminant_analysis.LinearDiscriminantAnalysis, solver="lsqr")
QDA = partial(discriminant_analysis.QuadraticDiscriminantAnalysis, solver="eigen")
RIDGE = partial(linear_model.RidgeClassifier, alpha=1e-9)
SOME = 300


def job(fit, estimator, allowed=0.006, adapts=False, **options):
    def through(make):
        return lambda x, y: make().fit(x, y).predict(x)

    ours = lambda x, y: fit(x, y, n_classes=2).predict(x)  # noqa: E731
    adapter = through(partial(getattr(sklearn, estimator.func.__name__), **estimator.keywords)) if adapts else None
    return Call(ours, "scikit-learn", through(estimator), as_accurate(allowed), adapter=adapter, **options)


def method(fit, estimator, ours, theirs, *error, **options):
    models = fit, lambda x, y: estimator().fit(x, y)
    return Call(lambda m, x, _: ours(m, x), "scikit-learn", lambda m, x, _: theirs(m, x), *error, models, **options)


def from_moments(make):
    def fit(x, y, n_classes):
        return make([parametric.moments(x, weights=y == k) for k in range(n_classes)])

    return fit


def their_bayes(x, y):
    logs = [neighbors.KernelDensity(bandwidth=0.4, rtol=1e-4).fit(x[y == k]).score_samples(x[:SOME]) for k in (0, 1)]
    return np.argmax(logs + np.log(np.bincount(y))[:, None], axis=0)


def their_separation(x, y):
    """Whether a linear programme finds a separating plane."""
    rows = np.c_[np.ones(len(x)), x] * (2 * y[:, None] - 1)
    return optimize.linprog(np.zeros(rows.shape[1]), rows, -np.ones(len(x)), bounds=(None, None)).success


def given_weights(x, y):
    weights = -classify.fit_mse(x, y).augmented
    return classify.linear(weights[1:], weights[0])


def their_height(model, x):
    return model.decision_function(x) / np.linalg.norm(model.coef_)


def their_projection(model, x):
    return x - their_height(model, x)[:, None] * model.coef_ / np.linalg.norm(model.coef_)


def same_axis(ours, theirs, _):
    return (1 - abs(np.corrcoef(ours[:, 0], theirs[:, 0])[0, 1])) / 1e-6


network = partial(classify.fit_mlp, key=KEY, epochs=20, rate=1e-3, C=1e4, standardize=False)
parzen = partial(density.fit_parzen, bandwidth=0.4)
precise_logistic = partial(linear_model.LogisticRegression, tol=1e-8)
CALLS = {
    "fit_lda": job(classify.fit_lda, LDA, adapts=True),
    "fit_qda": job(classify.fit_qda, QDA, adapts=True),
    "lda_from_moments": job(from_moments(classify.lda_from_moments), LDA),
    "qda_from_moments": job(from_moments(classify.qda_from_moments), QDA),
    "fit_fisher": job(classify.fit_fisher, LDA),
    "fit_mse": job(classify.fit_mse, RIDGE),
    "fit_perceptron": job(
        partial(classify.fit_perceptron, epochs=20), partial(linear_model.Perceptron, max_iter=20, tol=None), 0.15, True
    ),
    "fit_relaxation": job(
        partial(classify.fit_relaxation, epochs=20),
        partial(linear_model.SGDClassifier, "squared_hinge", max_iter=20, tol=None, random_state=0),
        0.15,
    ),
    "fit_ho_kashyap": Call(
        lambda x, y: classify.fit_ho_kashyap(x, y, n_classes=2).report.converged,
        "scipy, linprog",
        their_separation,
        lambda ours, theirs, _: 2.0 * (ours != theirs),
    ),
    "fit_logistic": job(classify.fit_logistic, partial(linear_model.LogisticRegression), adapts=True),
    "fit_svm": job(classify.fit_svm, partial(svm.SVC), adapts=True),
    "fit_mlp": job(network, partial(neural_network.MLPClassifier, max_iter=20, random_state=0), 0.08, True),
    "classify.fit_neighbors": job(classify.fit_neighbors, partial(neighbors.KNeighborsClassifier), adapts=True),
    "fit_bayes": Call(
        lambda x, y: classify.fit_bayes(x, y, density=parzen, n_classes=2).predict(x),
        "scikit-learn",
        their_bayes,
        lambda ours, theirs, _: np.mean(ours[:SOME] != theirs) / 0.01,
        d=2,
        queries=SOME,
    ),
    "fit_generalized": job(classify.fit_generalized, lambda: make_pipeline(PolynomialFeatures(2), RIDGE())),
    "fit_one_vs_rest": job(
        partial(classify.fit_one_vs_rest, base=classify.fit_mse), lambda: multiclass.OneVsRestClassifier(RIDGE())
    ),
    "fit_one_vs_one": job(
        partial(classify.fit_one_vs_one, base=classify.fit_mse), lambda: multiclass.OneVsOneClassifier(RIDGE())
    ),
    "linear, then predict": method(given_weights, RIDGE, *[lambda model, x: model.predict(x)] * 2, as_accurate(1e-3)),
    "Linear.predict_proba": method(
        classify.fit_logistic,
        precise_logistic,
        lambda model, x: model.predict_proba(x),
        lambda model, x: model.predict_proba(x),
        within(1e-3),
    ),
    "Linear.distance": method(classify.fit_mse, RIDGE, lambda model, x: model.distance(x), their_height, within(1e-4)),
    "Linear.project": method(
        classify.fit_mse, RIDGE, lambda model, x: model.project(x), their_projection, within(1e-4)
    ),
    "Fisher.transform": method(
        classify.fit_fisher,
        partial(LDA, solver="eigen"),
        lambda model, x: model.transform(x),
        lambda model, x: model.transform(x),
        same_axis,
    ),
    "Quadratic.predict_proba": method(
        classify.fit_qda, QDA, lambda m, x: m.predict_proba(x), lambda m, x: m.predict_proba(x), within(0.02)
    ),
    "Quadratic.risk": method(
        classify.fit_qda, QDA, lambda m, x: m.risk(x), lambda m, x: 1 - m.predict_proba(x), within(0.02)
    ),
    "SVM.decisions": method(
        classify.fit_svm,
        svm.SVC,
        lambda model, x: model.decisions(x)[:, 0],
        lambda model, x: model.decision_function(x[:SOME]),
        within(0.01),
        queries=SOME,
    ),
}
