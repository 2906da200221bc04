import os
import pickle
import re
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.random import default_rng
from scipy import stats

from jaxpr_rec.interop.scipy import gaussian_kde

pytestmark = pytest.mark.usefixtures("quick_compilation")

DATA = np.array([[1, 0], [2, 1.5]]) @ default_rng(0).normal(size=(2, 60))
POINTS = 3 * default_rng(1).normal(size=(2, 9))
WEIGHTS = default_rng(2).uniform(size=60)


@pytest.mark.adapters
def test_scipys_own_tests_pass(tmp_path):
    (tmp_path / "pytest.ini").touch()
    command = [sys.executable, "-m", "pytest", "-c", "pytest.ini", "-p", "as_scipy", "-p", "no:cacheprovider", "-rA"]
    environment = {**os.environ, "PYTHONPATH": str(Path(__file__).parent), "SCIPY_XSLOW": "1"}
    chosen = ["--pyargs", "scipy.stats.tests.test_kdeoth", "-k", "not logpdf_overflow and not marginal_2_axis"]
    output = subprocess.run([*command, *chosen], cwd=tmp_path, env=environment, capture_output=True, text=True).stdout
    passed, failed = (set(re.findall(rf"^{word} \S*::(\w+)", output, re.MULTILINE)) for word in ("PASSED", "FAILED"))
    assert len(passed - failed) >= 19, output


def test_it_gives_scipys_numbers_at_a_large_offset():
    ours, theirs = gaussian_kde(DATA + 1e9, "silverman", WEIGHTS), stats.gaussian_kde(DATA, "silverman", WEIGHTS)
    values = ours.logpdf(POINTS + 1e9)
    assert isinstance(values, np.ndarray) and values.dtype == np.float64
    np.testing.assert_allclose(values, theirs.logpdf(POINTS), atol=1e-4, rtol=1e-5)
    for name in ("factor", "neff", "weights", "covariance", "inv_cov"):
        np.testing.assert_allclose(getattr(ours, name), getattr(theirs, name), rtol=1e-6)
    np.testing.assert_array_equal(ours.dataset, DATA + 1e9)
    np.testing.assert_allclose(ours.integrate_kde(ours), theirs.integrate_kde(theirs), rtol=1e-4)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(ours)).logpdf(POINTS + 1e9), values)


def test_it_stands_in_for_jaxs_under_jit_and_grad():
    def total(make, data, factor):
        kde = make(data, factor)
        return kde.logpdf(POINTS).sum() + kde.integrate_gaussian(jnp.ones(2), jnp.eye(2)), kde

    slopes = jax.jit(jax.grad(total, (1, 2), has_aux=True), static_argnums=0)
    (ours, kde), (theirs, peer) = (slopes(make, DATA, 0.5) for make in (gaussian_kde, jax.scipy.stats.gaussian_kde))
    for a, b in zip(ours, theirs):
        np.testing.assert_allclose(a, b, rtol=1e-3, atol=1e-3)
    np.testing.assert_allclose(jax.jit(lambda kde: kde(POINTS[:, 0]))(kde), peer(POINTS[:, 0]), rtol=1e-4)
    draws = kde.resample(jax.random.key(0), (100, 200))
    assert isinstance(draws, jax.Array) and draws.shape == (2, 100, 200)
    np.testing.assert_allclose(np.cov(draws.reshape(2, -1)), np.cov(DATA, ddof=0) + kde.covariance, rtol=0.05)
