import jax
import numpy as np
import oracle
import pytest
from numpy.random import default_rng

import jaxpr_rec as pr
from jaxpr_rec._pairs import candidates, nearest


def check(q, x, k, rtol=1e-6):
    distances, indices = map(np.asarray, pr.nearest(q, x, k))
    assert distances.shape == indices.shape == (len(q), k)
    assert (indices >= 0).all() and (np.diff(np.sort(indices)) > 0).all()
    q, x = oracle.as_rows(q), oracle.as_rows(x)
    for row in np.union1d(np.arange(min(len(q), 100)), np.argsort(distances[:, -1])[-30:]):
        exact = np.linalg.norm((q[row] - x).astype(float), axis=1)
        np.testing.assert_allclose(distances[row], np.sort(exact)[:k], rtol=rtol)
        np.testing.assert_allclose(distances[row], exact[indices[row]], rtol=rtol)


@pytest.fixture
def proven(monkeypatch):
    """For each way, how many queries it has proved, spare places in its tiles included."""
    counts, last = {"beam": 0, "product": 0, "everything": 0}, []

    def naming(name, way):
        return lambda *arguments: (last.append(name), way(*arguments))[1]

    def counting(pick):
        def counted(offer):
            found, good, name = *pick(offer), last[-1]
            jax.debug.callback(lambda count: counts.update({name: counts[name] + int(count)}), good.sum(dtype="int32"))
            return found, good

        return counted

    for name in counts:
        monkeypatch.setattr(candidates, f"by_{name}", naming(name, getattr(candidates, f"by_{name}")))
    monkeypatch.setattr(nearest, "settle", lambda search, pick, blank: candidates.settle(search, counting(pick), blank))
    return counts


@pytest.mark.parametrize(
    ("m", "n", "d", "k", "way"),
    [
        (20_000, 20_001, 1, 3, "beam"),
        (20_000, 20_001, 2, 10, "beam"),
        (5000, 100_000, 3, 1, "beam"),
        (500, 5001, 32, 10, "product"),
        (3, 100_000, 2, 5, "everything"),
        (300, 5000, 5, 700, "everything"),
        (300, 50_000, 5, 110, "product"),
        (7, 37, 20, 37, "everything"),
    ],
)
@pytest.mark.slow
def test_each_way_on_awkward_data(m, n, d, k, way, proven):
    rng = default_rng(0)
    q, x = rng.normal(size=(m, d)), rng.normal(size=(n, d))
    check(q, x, k)
    assert proven[way] > 0.9 * m
    check(np.round(q), np.round(x), k)
    check(q, 0 * x, k)
    check(1e-25 * q, 1e-25 * x, k)
    check(1e25 * q, 1e25 * x, k)
    check(q + 1.7e9 * (np.arange(m) % 2)[:, None], x + 1.7e9 * (np.arange(n) % 2)[:, None], k)
    check(q / rng.normal(size=(m, 1)) ** 3, x / rng.normal(size=(n, 1)) ** 3, k)
    q[0], x[:2] = 1e30, np.array([[-1e30], [1e20]])
    check(q, x, k)


def test_one_sample_and_no_queries():
    check([1.0, 2.0], [5.0], 1)
    assert pr.nearest(np.zeros((0, 2)), np.ones((4, 2)), 3)[0].shape == (0, 3)


@pytest.mark.slow
def test_nanoseconds():
    q, x = 1_700_000_000_000_000_001 + default_rng(0).integers(0, 10**6, (2, 20_000))
    check(q, x, 2)


def test_float64(x64):
    q, x = default_rng(0).normal(size=(2, 1500, 4))
    check(q, x, 3, rtol=1e-14)
    check(q, x[0] + 1e-9 * x, 3, rtol=1e-14)


def test_gradient_is_the_unit_vector_and_zero_at_a_sample():
    q, x = np.array([[3.0, 4.0], [20.0, 0.0]]), np.array([[0.0, 0.0], [20.0, 0.0]])
    in_q, in_x = jax.grad(lambda q, x: pr.nearest(q, x, 1)[0].sum(), (0, 1))(q, x)
    np.testing.assert_allclose(in_q, [[0.6, 0.8], [0, 0]], rtol=1e-6)
    np.testing.assert_allclose(in_x, -in_q)


def test_bad_traced_rows_spoil_their_own_lane():
    q, x = np.float32([[0.25, np.nan]] * 2), np.float32([[0, 1, 2], [0, np.inf, 2]])
    distances, indices = jax.vmap(pr.nearest)(q, x)
    np.testing.assert_array_equal(distances[..., 0], [[0.25, np.nan], [np.nan, np.nan]])
    np.testing.assert_array_equal(indices[..., 0], [[0, -1], [-1, -1]])


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (([0], [1, 2], 3), "k must"),
        (([0], [1, 2], 0), "k must"),
        (([0], [1, 2], 1.5), "k must"),
        (([0], [1, np.nan], 1), "x .* row 1"),
        (([0, 0, np.inf], [1, 2], 1), "q .* row 2"),
        ((np.zeros((2, 3)), np.zeros((2, 2)), 1), "q must have 2 feature"),
    ],
)
def test_bad_input(arguments, complaint):
    with pytest.raises(ValueError, match=complaint):
        pr.nearest(*arguments)
