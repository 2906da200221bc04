"""The pieces that the error bounds rest on."""

import jax
import numpy as np
import pytest
from numpy.random import default_rng
from scipy.interpolate import BSpline

from jaxpr_rec._pairs import lattice, patches
from jaxpr_rec._pairs.exp2 import exp2


@pytest.mark.parametrize("scheme", [*patches._SINGLE.values(), *patches._DOUBLE.values()], ids=str)
def test_error_kernel_bounds_the_error_at_random_offsets(scheme):
    order, density, reach = scheme
    rng = default_rng(0)
    source = rng.uniform(0, 1, 20_000)
    target = source + rng.uniform(-1.5, 1.5, len(source)) * reach
    spline = BSpline.basis_element(np.arange(order + 1) - order / 2, extrapolate=False)
    nodes = [np.floor(at).astype(int)[:, None] + np.arange(1 - order // 2, 1 + order // 2) for at in (source, target)]
    spread, read = (np.nan_to_num(spline(near - at[:, None])) for near, at in zip(nodes, (source, target)))

    def through_lattice(taps):
        between = np.pad(taps, 2 * reach)[nodes[0][:, :, None] - nodes[1][:, None] + 3 * reach]
        return np.einsum("pi,pij,pj->p", spread, between, read)

    exact = np.exp(-(((source - target) / density) ** 2) / 2)
    error = abs(through_lattice(lattice.kernel(scheme, 2, np.arange(-reach, reach + 1), xp=np)) - exact)
    taps, beyond = lattice.error_kernel(scheme)
    assert (error <= through_lattice(taps) + beyond + 8 * np.finfo(float).eps * exact).all()
    assert taps.max() < (1e-4 if order == 6 else 1e-10)


@pytest.mark.parametrize("lift", [0, 100])
def test_exp2_error(lift):
    t = np.float32(np.linspace(-125.4, 126.4, 1_000_001) - lift)
    np.testing.assert_allclose(jax.jit(exp2, static_argnums=1)(t, lift), 2 ** (np.float64(t) + lift), rtol=3.2e-6)


def test_exp2_is_exact_at_zero_and_underflows_to_zero():
    assert jax.jit(exp2)(np.float32([0, -200, -1e33, -np.inf])).tolist() == [1, 0, 0, 0]
