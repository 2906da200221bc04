"""A new number of queries seldom compiles, and the rows that are added for that change nothing."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxpr_rec as pr

pytestmark = pytest.mark.usefixtures("quick_compilation")

X = np.random.default_rng(0).normal(size=(40, 2))
Y = X[:, 0] > 0
Q = np.random.default_rng(1).normal(size=(1536, 2))
KDE, WISHART = pr.density.fit_parzen(X, 0.5), pr.parametric.fit_normal_inverse_wishart(X)

METHODS = {
    "pdf": lambda: pr.density.fit_parzen(X, 0.5).pdf,
    "bounded": lambda: pr.density.fit_parzen(X, 0.5, bounds=(-3, 3)).pdf,
    "cdf": lambda: pr.density.fit_parzen(X, 0.5).cdf,
    "nearest": lambda: lambda q: pr.nearest(q, X, 2)[1],
    "neighbours": lambda: pr.density.fit_neighbors(X).pdf,
    "series": lambda: pr.density.fit_series(X, terms=3).pdf,
    "gaussian": lambda: pr.parametric.fit_gaussian(X).pdf,
    "linear": lambda: pr.classify.linear([1.0, 2.0]).predict_proba,
    "bayes": lambda: pr.classify.fit_bayes(X, Y, density=pr.parametric.fit_gaussian).predict_proba,
    "committee": lambda: pr.classify.fit_one_vs_rest(X, Y + (X[:, 1] > 0) * 1, base=pr.classify.fit_mse).predict_proba,
    "svm": lambda: pr.classify.fit_svm(X, Y).scores,
    "distance": lambda: pr.classify.linear([1.0, 2.0]).distance,
    "quantile": lambda: lambda q: KDE.marginal(0).quantile(abs(q[:, 0]) % 1),
    "draws": lambda: lambda q: KDE.sample(jax.random.key(0), len(q)),
    "student's draws": lambda: lambda q: WISHART.predictive.sample(jax.random.key(0), len(q)),
    "basis": lambda: lambda q: pr.density.basis_functions("hermite", q, 3),
    "loss": lambda: pr.criteria.logistic_loss,
}
LINE = pr.classify.linear([1.0, 2.0])
TOTALS = {
    "error rate": lambda q: pr.evaluate.error_rate(LINE, q, q[:, 0] > 0).interval,
    "confusion": lambda q: pr.evaluate.confusion_matrix(LINE, q, q[:, 0] > 0),
    "moments": lambda q: pr.parametric.moments(X).update(q).covariance(),
    "series": lambda q: pr.density.fit_series(X, terms=3).update(q).coefficients,
}


@pytest.mark.parametrize("name", METHODS)
def test_a_loop_over_numbers_of_queries_compiles_nothing(name, caplog):
    method = METHODS[name]()
    expected, _ = np.asarray(method(Q)), method(Q[:1100])
    with jax.log_compiles():
        for m in (1025, 1300, 1535):
            np.testing.assert_allclose(method(Q[:m]), expected[:m], rtol=1e-6, equal_nan=False)
    assert "Compiling" not in caplog.text


@pytest.mark.parametrize("name", TOTALS)
def test_a_loop_over_batches_compiles_nothing(name, caplog):
    total = TOTALS[name]
    expected = jax.jit(total)(Q[:1300])
    total(Q[:1025])
    with jax.log_compiles():
        np.testing.assert_allclose(total(Q[:1300]), expected, rtol=1e-5)
    assert "Compiling" not in caplog.text


@pytest.mark.parametrize("name", ["committee", "quantile", "basis", "loss"])
def test_the_added_rows_do_not_trip_the_debugger(name):
    method = METHODS[name]()
    with jax.debug_nans(True):
        np.testing.assert_allclose(method(Q[:5]), method(Q[:6])[:5], rtol=1e-6)


@pytest.mark.parametrize("is_partitionable", [True, False])
def test_eager_draws_are_those_of_jit(is_partitionable):
    with jax.threefry_partitionable(is_partitionable):
        for model in (KDE, WISHART.predictive):
            expected = jax.jit(model.sample, static_argnums=1)(jax.random.key(0), 5)
            np.testing.assert_allclose(model.sample(jax.random.key(0), 5), expected, rtol=1e-5)


def test_routes_and_shapes_are_those_of_the_queries():
    kde, q = pr.density.fit_parzen(X, 0.5), np.round(Q[:35]).reshape(5, 7, 2)
    values, routes = kde.logpdf(jnp.asarray(q, jnp.int32), return_routes=True)
    assert values.shape == (5, 7) and routes.exact == 35
    np.testing.assert_allclose(values, jax.jit(kde.logpdf)(q), rtol=1e-6)


@pytest.mark.parametrize(
    "call",
    [
        lambda x: pr.density.fit_parzen(X, 0.5).logpdf(x),
        lambda x: pr.nearest(X[:32], x)[0],
        lambda x: pr.classify.fit_mse(x, Q[:, 0] > 0),
        lambda x: pr.parametric.moments(x),
    ],
    ids=["queries", "samples", "classifier", "moments"],
)
def test_a_call_has_read_the_users_array_when_it_returns(call):
    space = np.zeros(Q.size + 8)  # JAX reads an array in place when it starts on a 64-byte boundary
    x = space[-space.ctypes.data % 64 // 8 :][: Q.size].reshape(Q.shape)
    x[:], expected = Q, jax.block_until_ready(call(Q))
    jnp.sort(jnp.arange(2**20)[::-1])  # for the call to queue behind
    found = call(x)
    x[:] = 0
    jax.tree.map(np.testing.assert_array_equal, found, expected)
