"""Every public method lowers for a GPU and a TPU, with no trip to the host and no product at default precision."""

import re

import jax
import jax.numpy as jnp
import pytest

import jaxpr_rec as pr
from jaxpr_rec._core import opaque
from jaxpr_rec._pairs import hopper, tiles, ways

fit = pr.density.fit_parzen
LARGE = 10**6


def slope(q, x, h, **options):
    return jax.grad(lambda q, x, h: fit(x, h, **options).logpdf(q).sum(), (0, 1, 2))(q, x, h)


def grid_and_level(q, x, h):
    grid = fit(x, h).grid(64)
    return grid.pdf, grid.axes, grid.level(0.95)


def scored(learner, **options):
    return lambda q, x, h: learner(x, x[:, 0] > h, n_classes=2, **options).predict_proba(q)


def of_one_feature(q, x, h):
    kde = fit(x[:, 0], "isj", bounds=(-h, None))
    return kde.cdf(q[:, 0]), kde.quantile(h), kde.sample(KEY, 9), kde.logpdf(q[:, 0])


def error_rates(q, x, h):
    arguments = pr.classify.fit_lda, x, x[:, 0] > h
    return pr.evaluate.cross_validate(*arguments, n_classes=2, key=KEY), pr.evaluate.leave_one_out(
        *arguments, n_classes=2
    )


KEY = jax.random.key(0)
LEARNERS = "fisher", "mse", "perceptron", "ho_kashyap", "qda", "neighbors", "logistic", "svm"
OTHERS = {
    "one feature": of_one_feature,
    "neighbour density": lambda q, x, h: pr.density.fit_neighbors(x, 9).logpdf(q),
    "series": lambda q, x, h: pr.density.fit_series(x).logpdf(q),
    "posterior": lambda q, x, h: pr.parametric.fit_normal_inverse_wishart(x).logpdf(q),
    "likelihood": lambda q, x, h: pr.parametric.fit_likelihood(lambda p, x: -((x - p) ** 2), h, x[:, 0]).params,
    **{name: scored(getattr(pr.classify, f"fit_{name}")) for name in LEARNERS},
    "linear svm": scored(pr.classify.fit_svm, kernel="linear"),
    "mlp": scored(pr.classify.fit_mlp, key=KEY),
    "error rates": error_rates,
}
# name: (function of queries, samples and a bandwidth; m, n and d; the stages that it must reach)
CASES = {
    "fit by a rule": (lambda q, x, h: fit(x).bandwidth, (1, 5000, 2), ""),
    "small pdf": (lambda q, x, h: fit(x, bandwidth_matrix=h * jnp.eye(2)).pdf(q), (50, 50, 2), "direct"),
    "few queries": (lambda q, x, h: pr.criteria.parzen_log_sum(q, x, h), (3, LARGE, 2), "reading_once"),
    "gradient": (slope, (LARGE, LARGE, 2), "patches pruning gaussian shifted_gaussian"),
    "many features": (slope, (LARGE, LARGE, 16), "gaussian shifted_gaussian direct"),
    "leave one out": (
        lambda q, x, h: fit(x, h, window="epanechnikov", weights=q[:, 0] ** 2).loo_logpdf(),
        (LARGE, LARGE, 1),
        "running_sums pruning",
    ),
    "sweep": (lambda q, x, h: pr.density.sweep(x, h * jnp.arange(1, 9)).best, (1, LARGE, 16), "gaussian"),
    "grid and level": (grid_and_level, (1, LARGE, 2), ""),
    "nearest": (lambda q, x, h: pr.nearest(q, x, 5), (LARGE, LARGE, 3), ""),
    **{name: (function, (100, 3000, 2), "") for name, function in OTHERS.items()},
}


def lower(function, sizes, platform):
    m, n, d = sizes
    arguments = (jax.ShapeDtypeStruct(shape, jnp.float32) for shape in ((m, d), (n, d), ()))
    return jax.jit(function).trace(*arguments).lower(lowering_platforms=(platform,)).as_text()


def faults(text):
    products = re.findall(r"stablehlo\.(?:dot_general|dot|convolution)\b.*", text)
    trips = re.findall(r"custom_call @\S*callback|stablehlo\.(?:send|recv|infeed|outfeed)\b", text)
    return trips + [line for line in products if line.count("HIGHEST") < 2]


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.parametrize("name", CASES)
def test_public_methods(name, platform, monkeypatch):
    function, sizes, expected = CASES[name]
    reached, stages = set(), ways.stages

    def recording(*arguments):
        found = stages(*arguments)
        reached.update(getattr(stage.run, "func", stage.run).__name__.removeprefix("_by_") for stage in found)
        return found

    monkeypatch.setattr(ways, "stages", recording)
    assert faults(lower(function, sizes, platform)) == []
    assert reached >= set(expected.split())


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_default_precision_is_found(platform):
    assert faults(lower(lambda q, x, h: q @ x.T, (4, 4, 2), platform))
    assert faults(lower(lambda q, x, h: jnp.convolve(q[0], x[0]), (4, 4, 2), platform))


def test_a_callback_is_found():
    """For a platform that is not present, JAX itself refuses to lower one."""
    platform = {"gpu": "cuda"}.get(jax.default_backend(), jax.default_backend())
    assert faults(lower(lambda q, x, h: jax.pure_callback(abs, h, h), (4, 4, 2), platform))


@pytest.mark.parametrize("platform", ["cpu", "tpu"])
def test_the_hopper_kernels_are_for_gpus_alone(platform):
    with pr.tuning(kernel="hopper"):
        assert "mosaic" not in lower(lambda q, x, h: fit(x, h).logpdf(q, "exact"), (1000, 1000, 1), platform)


@pytest.mark.parametrize("n", [100, 10**4, LARGE])
def test_a_gpu_asks_the_host_only_after_many_pairs(n, monkeypatch):
    """The loop over row tiles has a traced length, so its predicate goes to the host after each."""
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    assert opaque.platform() == "gpu"
    assert tiles.tile_shape(10**8, n, rows=1024, unroll=16, pairs=2**20).rows * n > 5e7
    assert hopper.tile_shape(10**8, n).rows * n > 5e7
