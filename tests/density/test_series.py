import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.random import default_rng
from scipy import special, stats

import jaxpr_rec as pr

pytestmark = pytest.mark.usefixtures("quick_compilation")

fit = pr.density.fit_series
N = 2000
X = default_rng(0).beta(2, 5, N)
W = default_rng(1).random(N)
GRID = (np.arange(2**16) + 0.5) / 2**16


def functions(basis, t, terms):
    i = np.arange(terms)[:, None]
    if basis == "hermite":
        return special.eval_hermite(i, t) * np.exp(-(t**2 + i * np.log(2) + special.gammaln(i + 1)) / 2) / np.pi**0.25
    if basis == "laguerre":
        return special.eval_laguerre(i, t) * np.exp(-t / 2)
    if basis == "legendre":
        return special.eval_sh_legendre(i, t) * np.sqrt(2 * i + 1)
    return np.cos(np.pi * i * t) * np.where(i, np.sqrt(2), 1)


def test_hermite_function_of_order_29():
    assert pr.density.basis_functions("hermite", 3.0, 30)[29] == pytest.approx(-0.13167, abs=5e-6)


@pytest.mark.parametrize("basis", ["hermite", "laguerre", "legendre", "cosine"])
def test_coefficients_are_means_and_the_density_is_the_positive_part(basis):
    model = fit(X, basis, 25, weights=W)
    location, scale = model.location[0], model.scale[0]
    coefficients = functions(basis, (X - location) / scale, 25) @ W / W.sum()
    np.testing.assert_allclose(model.coefficients, coefficients, atol=1e-12)
    low, high = {"hermite": (-12, 12), "laguerre": (0, 170)}.get(basis, (0, 1))
    t = low + (high - low) * GRID
    series = coefficients @ functions(basis, t, 25) / scale
    assert series.min() < -1e-4 or basis == "cosine"
    density = series.clip(0) / (series.clip(0).mean() * (high - low) * scale)
    np.testing.assert_allclose(model.pdf(location + scale * t), density, rtol=2e-5, atol=1e-9)
    if basis == "cosine":
        np.testing.assert_allclose(model.expansion(location + scale * t), series, rtol=1e-6)
        assert (model.logpdf(location + scale * np.r_[GRID[1::2] + 1, -GRID[::2]]) == -np.inf).all()


def test_tensor_products_choose_terms_for_each_axis_and_have_mass_one():
    rng = default_rng(2)
    x = np.c_[rng.normal(size=N) + 4 * rng.integers(2, size=N), rng.random(N)]
    model = fit(x, ("hermite", "cosine"), bounds=[None, (0, 1)])
    assert model.terms[0] > 4 and model.terms[1] == 1
    t = (x - model.location) / model.scale
    means = functions("hermite", t[:, 0], model.terms[0]) @ functions("cosine", t[:, 1], 1).T / N
    np.testing.assert_allclose(model.coefficients[: model.terms[0], :1], means, atol=1e-12)
    q = np.c_[50 * GRID - 23, GRID]
    assert 50 * np.mean(model.pdf(q), dtype=float) == pytest.approx(1, abs=1e-4)


def test_terms_minimise_cross_validation_and_outliers_cost_no_resolution():
    rng = default_rng(3)
    x = rng.normal(size=N) * 0.5 + 3 * rng.integers(2, size=N)
    x[:2] = 1e9, -1e4
    model = fit(x)
    values = functions("hermite", ((x - model.location) / model.scale).clip(-30, 30), 60)
    others = (values.sum(axis=1, keepdims=True) - values) / (N - 1)
    assert model.terms == np.cumsum(values.mean(axis=1) ** 2 - 2 * (values * others).mean(axis=1)).argmin() + 1
    q = 20 * GRID - 10
    truth = (stats.norm.pdf(q, 0, 0.5) + stats.norm.pdf(q, 3, 0.5)) / 2
    assert 20 * np.mean((model.pdf(q) - truth) ** 2) < 0.002
    with pytest.warns(pr.ConvergenceWarning, match="max_terms"):
        assert fit(rng.normal(size=N) + 100 * rng.integers(2, size=N)).report.status == pr.Status.AT_EDGE


def test_far_tails_stay_in_logs():
    model, q = fit(X, "hermite", 1, location=0.5, scale=2.0), np.array([0.5, 100, -1e6])
    np.testing.assert_allclose(model.logpdf(q), stats.norm.logpdf(q, 0.5, 2), rtol=1e-6)


@pytest.mark.slow
def test_updates_by_one_sample_and_by_a_batch_give_the_fit_to_all():
    whole = fit(X, "legendre", weights=W, bounds=(0, 1))
    model = fit(X, "legendre", weights=W * (np.arange(N) < 3), bounds=(0, 1))
    model = model.update(X, W * (np.arange(N) >= 13))
    rows = pr.precise(X[3:13]), pr.precise(W[3:13])
    model = jax.lax.scan(lambda model, row: (model.update(*row), None), model, rows)[0]
    assert model.terms == whole.terms > 3
    np.testing.assert_allclose(model.coefficients, whole.coefficients, atol=1e-12)
    with pytest.raises(ValueError, match=r"outside the support .* row 0\b"):
        model.update(X + 1, W)


def test_a_gain_is_the_robbins_monro_recursion():
    first = np.arange(N) < 700
    model = fit(X, "cosine", 6, weights=1.0 * first, bounds=(0, 1), rate=0.5, decay=0.3).update(X, 1.0 * ~first)
    coefficients = np.zeros(6)
    for n, values in enumerate(functions("cosine", X, 6).T, 1):
        coefficients += 0.5 / n**0.3 * (values - coefficients)
    np.testing.assert_allclose(model.coefficients, coefficients, atol=1e-12)


def test_any_basis_gives_the_estimate_of_its_span():
    def powers(x):
        return jnp.append((100 * x) ** jnp.arange(5), 3 - x)

    first = np.arange(N) < 700
    model = pr.density.fit_online(X, powers, bounds=(0, 1), weights=W * first).update(X, W * ~first)
    series = (functions("legendre", X, 5) @ W / W.sum()) @ functions("legendre", GRID, 5)
    np.testing.assert_allclose(model.pdf(GRID), series.clip(0) / series.clip(0).mean(), atol=1e-5)
    assert model.report.dropped == 1 and series.min() < 0


def test_robbins_monro_steps_as_written_and_resumes():
    def residual(theta, x):
        return {"mean": theta["mean"] - x, "cube": theta["cube"] ** 3 - x}

    start, first = {"mean": 0.0, "cube": 0.5}, np.arange(N) < 700
    root = pr.density.robbins_monro(residual, start, np.where(first, X, np.nan), weights=W * first)
    root, cube = root.update(X, W * ~first), 0.5
    for x, gain in zip(X, W / W.cumsum()):
        cube -= gain * (cube**3 - x)
    assert root.value == pytest.approx({"mean": np.average(X, weights=W), "cube": cube}, rel=1e-12)
    assert root.steps == N


def test_averaged_robbins_monro_finds_quantiles_side_by_side():
    def quantile(p, rate):
        root = pr.density.robbins_monro(lambda q, x, p: (x < q) - p, 0.9, X, rate=rate, average=True, args=(p,))
        return root.value, root.report.status

    values, status = jax.vmap(quantile)(jnp.array([0.25, 0.5, 0.75, 0.5]), jnp.array([0.5, 1.0, 1.0, -1.0]))
    np.testing.assert_allclose(values, [*stats.beta(2, 5).ppf([0.25, 0.5, 0.75]), np.nan], atol=0.015)
    assert status.tolist() == [0, 0, 0, pr.Status.BAD_SETTING]


def test_robbins_monro_reports_divergence():
    with pytest.warns(pr.ConvergenceWarning, match="diverged"):
        pr.density.robbins_monro(lambda theta, x: theta - x, 0.0, X, rate=5, decay=0)


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ({"x": 0 * X + 0.1}, "no spread in column 0"),
        ({"basis": "fourier"}, "basis must be one of"),
        ({"terms": (3, 4)}, "terms must be one value"),
        ({"terms": 600}, "at most 512"),
        ({"terms": 3, "max_terms": 9}, "leave them out"),
        ({"basis": "cosine", "scale": 1}, "scale goes with"),
        ({"basis": "laguerre", "location": 1}, "location goes with"),
        ({"bounds": (0, 1)}, "closes an end of axis 0"),
        ({"basis": "cosine", "bounds": (1, 0)}, "bounds must be"),
        ({"basis": "legendre", "weights": W, "bounds": (0, X[:9].max())}, rf"row {np.argmax(X[:9].max() < X)}\b"),
        ({"x": np.ones((9, 7))}, "at most 6"),
    ],
)
def test_bad_input(arguments, complaint):
    with pytest.raises(ValueError, match=complaint):
        fit(**{"x": X, **arguments})
