"""The Hopper kernels against the oracle, through the public calls: interpreted, and on a Hopper GPU if there is one."""

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest

import jaxpr_rec as pr
from jaxpr_rec._pairs import direct, gaussian, hopper, ways

HAS_KERNELS = jax.__version_info__ >= (0, 11, 2)
ON_HOPPER = getattr(jax.devices()[0], "compute_capability", None) == "9.0"
FORMS = pytest.mark.parametrize("d", [1, 20], ids=["differences", "product"])


@pytest.fixture(params=["interpret", "hopper"])
def kernel(request, monkeypatch):
    """Turns the kernels on, and fails a test that traces none."""
    if not HAS_KERNELS:
        pytest.skip("The kernels and their interpreter need JAX 0.11.2.")
    if request.param == "hopper" and not ON_HOPPER:
        pytest.skip("There is no Hopper GPU.")
    monkeypatch.setattr(direct, "is_small", lambda *_: False)  # the interpreter is too slow for larger sums
    uses, kernels = [], hopper._kernels
    monkeypatch.setattr(hopper, "_kernels", lambda: uses.append(1) or kernels())
    with pr.tuning(kernel=request.param):
        yield request.param
    assert uses


def sample(n, d, seed=0):
    return np.random.default_rng(seed).normal(size=(n, d)).astype(np.float32)


def uneven_weights(n):
    return np.exp(3 * sample(n, 1, 7)[:, 0]) * (np.arange(n) % 11 != 3)


@pytest.mark.parametrize(("d", "m", "n"), [(2, 1201, 101), (64, 201, 171)])
def test_weighted_density(kernel, settled, d, m, n):
    q, x, weights, h = sample(m, d, 1), sample(n, d), uneven_weights(n), np.linspace(0.9, 1.3, d)
    x[weights == 0] = np.nan
    found = pr.density.fit_parzen(x, h, weights=weights).logpdf(q, "exact")
    oracle.assert_within_bound(found, oracle.logpdf(q, x, h, weights=weights))
    assert settled["gaussian"] > 0.9 * m


@pytest.mark.parametrize(("d", "n"), [(1, 171), (10, 171)])
def test_leave_one_out_with_a_factor_for_each_sample(kernel, settled, d, n):
    x, factors = sample(n, d), np.linspace(0.9, 1.1, n)
    found = pr.density.fit_parzen(x, 1.2, factors=factors).loo_logpdf("exact")
    oracle.assert_within_bound(found, oracle.loo_logpdf(x, 1.2, factors=factors))
    assert settled["gaussian"] > 0.9 * n


@FORMS
def test_tails_that_underflow(kernel, settled, d):
    """Some of these coordinates and squared norms are beyond float16's range, and some below it."""
    m, n = 51, 101
    q, x = sample(m, d, 1) * 1e-6, sample(n, d)
    q[:, 0] = np.geomspace(40, 3e3, m)
    x[-1, -1] = -1e6
    oracle.assert_within_bound(pr.density.fit_parzen(x, 1.0).logpdf(q, "exact"), oracle.logpdf(q, x))
    assert settled["shifted_gaussian"] > 0.8 * m


def test_products_that_cancel_are_left_to_another_way(kernel, settled):
    x = sample(120, 12) + np.where(np.arange(120) < 40, 300, 0).astype(np.float32)[:, None]
    oracle.assert_within_bound(pr.density.fit_parzen(x, 1.5).logpdf(x, "exact"), oracle.logpdf(x, x, 1.5))
    assert (settled["gaussian"], settled["direct"]) == (80, 40)


def test_few_queries_split_the_samples_over_blocks_and_tiles(kernel, settled):
    q, x = sample(43, 33, 1), sample(1501, 33)
    with pr.tuning(kernel=kernel, tile_scale=2**-8):
        found = pr.density.fit_parzen(x, 1.5).logpdf(q, "exact")
        assert hopper.tile_shape(43, 1501).columns < 1501
    oracle.assert_within_bound(found, oracle.logpdf(q, x, 1.5))
    assert settled["gaussian"] == 43


@pytest.mark.filterwarnings("ignore:sweep. the best bandwidth is at the edge")
@pytest.mark.parametrize(("d", "n"), [(3, 101), (12, 101)])
def test_sweep(kernel, settled, monkeypatch, d, n):
    """Nine bandwidths are two ragged groups. Only the way that shares distances is left working."""
    monkeypatch.setattr(gaussian, "log_sums", lambda _, pending: (jnp.full(len(pending), np.nan), pending, pending))
    x, weights, bandwidths = sample(n, d), uneven_weights(n), np.geomspace(0.8, 3, 9)
    found = pr.density.sweep(x, bandwidths, weights=weights, method="exact")
    expected = [np.average(oracle.loo_logpdf(x, h, weights=weights), weights=weights) for h in bandwidths]
    oracle.assert_within_bound(found.scores, expected)
    assert settled["gaussian"] > 0.8 * 9 * n


def brute_force(q, x, h, weights):
    exponents = -(((q[:, None] - x) / h) ** 2).sum(-1) / 2
    return jnp.log(jnp.exp(exponents) @ weights / weights.sum() / jnp.prod(h * np.sqrt(2 * np.pi)))


def library(q, x, h, weights):
    return pr.density.fit_parzen(x, h, weights=weights).logpdf(q, "exact")


def assert_same_derivative(monkeypatch, differentiate, *arguments):
    # No other way may stand in for the kernels.
    monkeypatch.setattr(ways, "stages", lambda *_: [ways.Stage(ways._by_gaussian)])
    monkeypatch.setattr(direct, "differentiable_log_sums", lambda _, chosen, *rest: jnp.zeros(chosen.shape))
    found = jax.jit(differentiate(library))(*arguments)
    with jax.enable_x64(True):
        expected = jax.jit(differentiate(brute_force))(*(np.float64(a) for a in arguments))
    for actual, wanted in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(actual, wanted, rtol=1e-4, atol=1e-4 * np.abs(wanted).max())


@pytest.mark.parametrize(("d", "m", "n"), [(1, 51, 101), (20, 101, 171)])
def test_gradient_in_every_argument(kernel, monkeypatch, d, m, n):
    cotangent = 1e12 * sample(m, 1, 2)[:, 0]  # far beyond float16

    def gradient(density):
        return jax.grad(lambda *arguments: (density(*arguments) * cotangent).sum(), (0, 1, 2, 3))

    arguments = sample(m, d, 1), sample(n, d), np.full(d, 1.5, np.float32), uneven_weights(n)
    assert_same_derivative(monkeypatch, gradient, *arguments)


def test_second_derivative(kernel, monkeypatch):
    def curvature(density):
        def along_samples(q, x, h, weights):
            return jax.jvp(jax.grad(lambda x: density(q, x, h, weights).sum()), (x,), (jnp.cos(x),))

        return along_samples

    arguments = sample(21, 1, 1), sample(301, 1), np.full(1, 1.5, np.float32), np.ones(301, np.float32)
    assert_same_derivative(monkeypatch, curvature, *arguments)


def test_the_choice_is_part_of_the_cache_key():
    traces = []
    function = jax.jit(lambda x: traces.append(1) or x)
    for options in ({}, {"kernel": "hopper"}, {"tile_scale": 2}, {"kernel": "hopper"}):
        with pr.tuning(**options):
            function(0.0)
    assert len(traces) == 3


@pytest.mark.parametrize("options", [{"kernel": "triton"}, {"tile_scale": 0}, {"tile_scale": np.nan}])
def test_bad_choices_are_refused(options):
    with pytest.raises(ValueError, match=next(iter(options))), pr.tuning(**options):
        pass


@pytest.mark.skipif(HAS_KERNELS, reason="This JAX has the kernels.")
def test_an_old_jax_is_refused():
    with pr.tuning(kernel="interpret"), pytest.raises(ValueError, match="need JAX"):
        pr.density.fit_parzen(sample(600, 1), 1.0).loo_logpdf("exact")
