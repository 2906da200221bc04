import jax
import numpy as np
import pytest
from numpy.random import default_rng

from jaxpr_rec._core import wide
from jaxpr_rec._core.data import make_data
from jaxpr_rec._core.precise import on_device
from jaxpr_rec._solve import sums
from jaxpr_rec._solve.scatter import scatter

pytestmark = pytest.mark.usefixtures("quick_compilation")
N, D, C = 7001, 3, 4
RNG = default_rng(0)
Y = RNG.choice([0, 1, 3], N, p=[0.9, 0.098, 0.002]).astype(np.int32)  # class 2 is absent
Z = np.round(64 * RNG.standard_t(4, (N, D)) * (1 + Y[:, None])) + 1000 * Y[:, None]
WEIGHTS = RNG.exponential(size=N) * (RNG.random(N) < 0.8) * np.array([1, 1e-9, 1, 1e9])[Y]


@pytest.fixture(autouse=True)
def _short_blocks(monkeypatch):
    monkeypatch.setattr(wide, "_VALUES_IN_A_BLOCK", 1024 * D)


def assert_right(found, detail, weights=None, offset=0):
    weights, present = np.ones(N) if weights is None else weights, [0, 1, 3]
    totals = np.bincount(Y, weights, C)
    means = [np.average(Z[k == Y], 0, weights[k == Y]) for k in present]
    within = np.array([np.cov(Z[k == Y].T, aweights=weights[k == Y], ddof=0) for k in present])
    pooled, units = np.average(within, 0, totals[present]), 1 / found.frame.scale.read()
    np.testing.assert_allclose(found.weights.read(), totals, rtol=1e-12)
    centre = found.frame.origin.read() - offset
    np.testing.assert_allclose(centre + found.means.read()[present] * units, means, atol=1e-9)
    if detail == "diagonal":
        np.testing.assert_allclose(found.within.read() * units**2, pooled.diagonal(), rtol=1e-10)
    else:
        actual = found.within.read() * np.outer(units, units)
        actual, expected = (actual, pooled) if detail == "pooled" else (actual[present], within)
        np.testing.assert_allclose(actual, expected, rtol=1e-9)


def placed(x, skip):
    """A copy that starts this many numbers past a multiple of 64 bytes."""
    space = np.full(x.size + 32, np.nan, x.dtype)
    copy = space[-space.ctypes.data % 64 // x.itemsize + skip :][: x.size].reshape(x.shape)
    copy[:] = x
    return copy


@pytest.mark.parametrize("detail", ["pooled", "classes"])
def test_host_rows_go_over_in_blocks_wherever_they_lie(detail, monkeypatch):
    monkeypatch.delattr(sums, "_at_once")
    for x in (placed(Z, 0), placed(Z, 2), placed(Z, 7), np.asfortranarray(Z)):
        assert_right(scatter(make_data(x, None, Y, C), detail), detail)
    for x in (placed(np.float32(Z), 15), np.asfortranarray(np.float32(Z)), jax.device_put(np.float32(Z))):
        assert_right(scatter(make_data(x, None, Y, C), detail), detail)


@pytest.mark.parametrize("detail", ["diagonal", "pooled", "classes"])
def test_weights_offsets_and_absent_rows_on_the_host_and_traced(detail):
    data = make_data(np.where(WEIGHTS[:, None] > 0, Z + 1.7e12, np.nan), WEIGHTS, Y, C)
    assert_right(scatter(data, detail), detail, WEIGHTS, 1.7e12)
    assert_right(jax.jit(scatter, static_argnums=1)(on_device(data), detail), detail, WEIGHTS, 1.7e12)


def test_nanoseconds_keep_the_digits_that_float64_lacks():
    found = scatter(make_data(np.int64(Z) + 1_700_000_000 * 10**9, None, Y, C))
    assert_right(found, "pooled", offset=1.7e18)


def test_a_constant_column_has_no_scale():
    found = scatter(make_data(np.float32(np.c_[Z[:, :2], np.full(N, 0.1)]), None, Y, C))
    assert found.frame.scale.read()[2] == 0 and not found.within.read()[2].any()
