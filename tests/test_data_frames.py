"""What pandas has labelled is never taken by position against its labels, and the usual slips are named."""

import pickle
import warnings
from functools import partial

import jax
import numpy as np
import pandas as pd
import pytest
from scipy import stats

import jaxpr_rec as pr
from jaxpr_rec import classify, density, evaluate, parametric

pytestmark = pytest.mark.usefixtures("quick_compilation")

X = pd.DataFrame(np.random.default_rng(0).normal(size=(48, 2)), columns=["length", "mass"])
Y = pd.Series(np.where(X.length > 0.5, "big", "small"))
SWAPPED = X[["mass", "length"]]
COMPLAINT = r"order of the samples: \['length', 'mass'\]"

METHODS = {
    "parzen": lambda: density.fit_parzen(X, 0.5).pdf,
    "cdf": lambda: density.fit_parzen(x=X, bandwidth=0.5).cdf,
    "stream": lambda: density.stream_parzen(X, 0.5).logpdf,
    "neighbours": lambda: density.fit_neighbors(X).logpdf,
    "series": lambda: density.fit_series(X, terms=2).update(X).logpdf,
    "moments": lambda: lambda x: parametric.no_moments(2).update(X).update(x).mean,
    "gaussian": lambda: parametric.fit_gaussian(parametric.moments(X)).logpdf,
    "posterior": lambda: parametric.fit_gaussian_mean(X, 1.0).update(X).logpdf,
    "classifier": lambda: classify.fit_lda(X, Y).predict_proba,
    "error rate": lambda: lambda x: evaluate.error_rate(classify.fit_lda(X, Y), x, Y).rate,
    "nearest": lambda: lambda q: pr.nearest(q, X)[0],
    "criterion": lambda: lambda q: pr.criteria.parzen_log_sum(q, X, 0.5),
}


@pytest.mark.parametrize("name", METHODS)
def test_columns_in_another_order_are_refused_and_other_names_are_not(name):
    method = METHODS[name]()
    with pytest.raises(ValueError, match=COMPLAINT):
        method(SWAPPED)
    np.testing.assert_array_equal(method(X.set_axis(["mass", "age"], axis=1)), method(X.to_numpy()))


def test_every_fit_remembers_its_columns():
    fits = [getattr(m, name) for m in (classify, density, parametric) for name in m.__all__ if name.startswith("fit_")]
    assert [fit.__name__ for fit in fits if not hasattr(fit, "__wrapped__")] == []


def test_the_names_are_saved(tmp_path):
    model = classify.fit_lda(X, Y)
    pr.save(tmp_path / "model.npz", model)
    for copy in (pr.load(tmp_path / "model.npz"), pickle.loads(pickle.dumps(model))):
        assert copy.predict(X.iloc[0]) == Y[0]
        with pytest.raises(ValueError, match=COMPLAINT):
            copy.predict(SWAPPED.iloc[0])


def test_priors_and_losses_go_by_their_labels():
    shares = Y.value_counts(normalize=True)
    assert shares.index.tolist() == ["small", "big"]
    loss = pd.DataFrame([[0, 9], [1, 0]], shares.index, shares.index)
    expected = classify.fit_lda(X, Y, priors=shares.to_numpy()[::-1], loss=[[0, 1], [9, 0]]).scores(X)
    for priors in (shares, shares.to_dict()):
        np.testing.assert_array_equal(classify.fit_lda(X, Y, priors=priors, loss=loss).scores(X), expected)
    model = classify.linear([1.0, 0.0], classes=["small", "big"])
    assert evaluate.error_rate(model, X, Y, priors=shares[::-1]).rate == pytest.approx((model.predict(X) != Y).mean())
    with pytest.raises(ValueError, match="priors must have shape"):
        classify.fit_lda(X, X.index % 2, priors=pd.Series([0.5, 0.3, 0.2]))
    with pytest.raises(ValueError, match="has none for 'small'"):
        classify.fit_fisher(X, Y, priors={"big": 1})


@pytest.mark.parametrize(
    ("slip", "complaint"),
    [
        (lambda: density.fit_parzen(X.assign(kind=Y)), "^Column 'kind' of x must"),
        (lambda: density.fit_parzen(X, 0.5).sample(0, 3), "key must be like"),
        (lambda: parametric.gaussian(0).sample(np.random.default_rng(0), 3), "key must be like"),
        (lambda: evaluate.cross_validate(classify.fit_lda, X, Y, key=0), "key must be like"),
        (lambda: classify.fit_perceptron(X, Y, key=42), "key must be like"),
        (lambda: evaluate.error_rate(classify.fit_lda, X, Y), "must be a fitted classifier"),
        (lambda: parametric.fit_likelihood(lambda m, x: stats.norm.logpdf(x, m), 0.0, X.mass), "with jax.numpy"),
    ],
)
def test_slips_are_named(slip, complaint):
    with pytest.raises(ValueError, match=complaint):
        slip()


def test_a_warning_points_at_the_users_line():
    fit = partial(classify.fit_perceptron, epochs=1, key=jax.random.PRNGKey(0))
    with warnings.catch_warnings(record=True, action="always") as caught:
        classify.fit_generalized(X, X.index % 2, base=fit)
    assert [warning.filename for warning in caught] == [__file__]


def test_pictures_name_their_axes():
    for ax in (pr.plot.contours(density.fit_parzen(X, 0.5)), pr.plot.regions(classify.fit_lda(X, Y), X, Y)):
        assert (ax.get_xlabel(), ax.get_ylabel()) == ("length", "mass")


def test_a_repr_shows_the_estimate():
    assert repr(classify.fit_lda(X, Y)).startswith("SharedGaussian(classes=['big', 'small'], n_features=2")
    assert repr(density.robbins_monro(lambda mean, x: mean - x, 0.0, [1.0, 2.0, 6.0])).startswith("Root(value=3.")
