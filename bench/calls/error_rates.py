"""Error rates, with LDA as the learner. Ours also give an interval, which the peers are mostly spared."""

import numpy as np
from scipy import optimize, stats
from sklearn import metrics, model_selection, utils
from statsmodels.stats import contingency_tables, proportion

from bench.calls.call import KEY, Call, within
from bench.calls.classifiers import LDA, QDA
from jaxpr_rec import classify, evaluate

SAMPLES, SOME = 20, 30


def near(allowed):
    """Other random splits give another rate."""
    return lambda ours, theirs, _: abs(ours - theirs) / allowed


def resampled(function, theirs, allowed=0.05, queries=None, **options):
    ours = lambda x, y: function(classify.fit_lda, x, y, n_classes=2, **options).rate  # noqa: E731
    return Call(ours, "scikit-learn", theirs, near(allowed), queries=queries)


def their_folds(x, y, estimator=LDA, folds=10):
    return 1 - model_selection.cross_val_score(estimator(), x, y, cv=folds).mean()


def their_hold_out(x, y):
    train, test, known, unknown = model_selection.train_test_split(x, y, test_size=0.3, stratify=y, random_state=0)
    return 1 - LDA().fit(train, known).score(test, unknown)


def their_left_out(x, y):
    return their_folds(x, y, folds=[(np.delete(np.arange(len(x)), i), [i]) for i in range(SOME)])


def their_bootstrap(x, y):
    draws = (utils.resample(np.arange(len(x)), random_state=seed) for seed in range(SAMPLES))
    return their_folds(x, y, folds=[(rows, np.flatnonzero(np.bincount(rows, minlength=len(x)) == 0)) for rows in draws])


def on_test_rows(ours, peer, theirs, *error):
    models = (
        lambda x, y: (classify.fit_lda(x, y), classify.fit_qda(x, y)),
        lambda x, y: (LDA().fit(x, y), QDA().fit(x, y)),
    )
    return Call(ours, peer, theirs, *error, models)


def their_interval(models, x, y):
    return proportion.proportion_confint((models[0].predict(x) != y).sum(), len(y), method="beta")


def their_mcnemar(models, x, y):
    table = metrics.confusion_matrix(*(model.predict(x) == y for model in models))
    return contingency_tables.mcnemar(table).pvalue


def their_sample_size(*_):
    def excess(size):
        return max(abs(np.array(proportion.proportion_confint(0.05 * size, size, method="beta")) - 0.05)) - 0.01

    return optimize.brentq(excess, 10, 1e6, xtol=0.5)


def covariances(x):
    return np.eye(x.shape[1]) * np.array([1.0, 2.0])[:, None, None] + 0.25


def their_bound(x, s):
    (first, second), gap = covariances(x), x[1] - x[0]
    mixed = (1 - s) * first + s * second
    logs = np.linalg.slogdet([mixed, first, second])[1] @ [1, s - 1, -s]
    return np.exp(-(s * (1 - s) * gap @ np.linalg.solve(mixed, gap) + logs) / 2) / 2


def their_bayes_error(x, _):
    return stats.norm.cdf(-np.sqrt((x[1] - x[0]) @ np.linalg.solve(covariances(x)[0], x[1] - x[0])) / 2)


CALLS = {
    "cross_validate": resampled(evaluate.cross_validate, their_folds, key=KEY),
    "hold_out": resampled(evaluate.hold_out, their_hold_out, 0.15, key=KEY),
    "resubstitution": resampled(evaluate.resubstitution, lambda x, y: 1 - LDA().fit(x, y).score(x, y), 0.006),
    "leave_one_out": resampled(evaluate.leave_one_out, their_left_out, 0.2, SOME),
    "bootstrap": resampled(evaluate.bootstrap, their_bootstrap, key=KEY, samples=SAMPLES),
    "compare": Call(
        lambda x, y: evaluate.compare(classify.fit_lda, classify.fit_qda, x, y, key=KEY, n_classes=2).rate,
        "scikit-learn",
        lambda x, y: their_folds(x, y) - their_folds(x, y, QDA),
        near(0.05),
    ),
    "error_rate": on_test_rows(
        lambda models, x, y: evaluate.error_rate(models[0], x, y).interval, "statsmodels", their_interval, within(0.02)
    ),
    "confusion_matrix": on_test_rows(
        lambda models, x, y: evaluate.confusion_matrix(models[0], x, y),
        "scikit-learn",
        lambda models, x, y: metrics.confusion_matrix(y, models[0].predict(x)),
        within(0.01),
    ),
    "mcnemar": on_test_rows(
        lambda models, x, y: evaluate.mcnemar(*models, x, y).p_value, "statsmodels", their_mcnemar, near(0.2)
    ),
    "binomial_interval": Call(
        lambda _, y: evaluate.binomial_interval(y.cumsum(), len(y)),
        "statsmodels",
        lambda _, y: np.stack(proportion.proportion_confint(y.cumsum(), len(y), method="beta"), axis=1),
    ),
    "sample_size": Call(lambda *_: evaluate.sample_size(0.01, 0.05), "statsmodels", their_sample_size, within(1e-3)),
    "bayes_error": Call(lambda x, _: evaluate.bayes_error(x[:2], covariances(x)[0]), "scipy", their_bayes_error),
    "bhattacharyya_bound": Call(
        lambda x, _: evaluate.bhattacharyya_bound(x[:2], covariances(x)), "NumPy", lambda x, _: their_bound(x, 0.5)
    ),
    "chernoff_bound": Call(
        lambda x, _: evaluate.chernoff_bound(x[:2], covariances(x)),
        "scipy",
        lambda x, _: optimize.minimize_scalar(lambda s: their_bound(x, s), bounds=(0, 1)).fun,
    ),
}
