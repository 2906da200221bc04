"""The contracts that every classifier keeps. To put a new one under them, subclass `Contracts` in its test file.

Every call here has one of a few shapes and types, because each new one is a compilation.
"""

import dataclasses
import re

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.random import default_rng

import jaxpr_rec as pr

CENTRES = np.array([[0, 0], [7, 1], [2, 8]])


def changed(array, row, value):
    array = np.array(array)
    array[row] = value
    return array


def with_precise(*arrays):
    return [pr.precise(np.float64(array)) for array in arrays]


class Contracts:
    """`fit(x, y, *, weights, n_classes, setting)` may pass the traced number `setting` to any keyword of its own."""

    n_classes = 3
    setting = 0.5  # a valid one. Its negative must be invalid.
    has_setting = True
    counts_rows = True  # whether integer weights are repeated rows, which sequential updates break
    is_smooth = True  # in x and the weights
    follows_units = True  # whether a change of the units of all features together changes no score
    tolerance = 1e-4
    step = 0.1  # in x, of a finite difference

    @staticmethod
    def fit(x, y, *, setting, **arguments):
        raise NotImplementedError

    @pytest.fixture(autouse=True)
    def _data(self):
        rng = default_rng(0)
        self.y = np.arange(48) % self.n_classes
        self.x = np.round(16 * (CENTRES[self.y] + rng.normal(size=(48, 2))) + 64)
        self.q = np.round(16 * (CENTRES[self.y[:15]] + rng.normal(size=(15, 2))) + 64)
        self.weights = np.float64(rng.integers(1, 4, 48))

    def model(self, x=None, y=None, **changes):
        arguments = {"weights": self.weights, "n_classes": None, "setting": self.setting, **changes}
        return self.fit(self.x if x is None else x, self.y if y is None else y, **arguments)

    def assert_same(self, actual, expected=None):
        expected = self.model().scores(self.q) if expected is None else expected
        size = np.abs(np.nan_to_num(expected, neginf=0)).max()
        np.testing.assert_allclose(actual, expected, atol=self.tolerance * size, rtol=0, equal_nan=False)

    def test_the_model_is_an_immutable_pytree_that_predicts(self):
        model = self.model()
        assert all(isinstance(leaf, jax.Array | np.ndarray | np.generic) for leaf in jax.tree.leaves(model))
        assert model.report.converged and len(repr(model)) < 400
        with pytest.raises(dataclasses.FrozenInstanceError):
            model.report = None
        scores, chances = model.scores(self.q), model.predict_proba(self.q)
        assert scores.shape == chances.shape == (15, self.n_classes) and scores.dtype == np.float32
        np.testing.assert_array_equal(model.predict(self.q), self.y[:15])
        np.testing.assert_array_equal(np.argmax(chances, axis=1), self.y[:15])
        np.testing.assert_allclose(np.sum(chances, axis=1), 1, rtol=1e-5)
        assert model.predict(self.q[1]) == 1 and model.predict(self.q[:0]).shape == (0,)

    def test_labels_come_back_as_they_were(self):
        names = np.array(["b", "a", "c"])
        tables = [[1, -1, 0], np.uint8([255, 0, 7]), [2**60 + 1, 2**60, 3], [0.5, 0.1, 2], names, names.astype(object)]
        for table in map(np.array, [*tables, *([[True, False]] if self.n_classes == 2 else [])]):
            for y in (table[self.y], table[self.y][:, None], pd.Series(table[self.y], dtype="category")):
                predicted = self.model(y=y).predict(self.q)
                assert predicted.tolist() == table[self.y[:15]].tolist()
                assert predicted.dtype.kind in (table.dtype.kind, "O")

    def test_a_new_setting_and_new_labels_compile_nothing(self, caplog):
        self.model().predict(self.q)
        with jax.log_compiles():
            self.model(self.x + 1, self.y + 5, setting=self.setting * 0.75).predict(self.q)
        assert "Compiling" not in caplog.text

    @pytest.mark.slow
    def test_lanes_of_a_vmap_are_apart_and_have_gradients(self):
        x, y, weights, setting = self.x, self.y, self.weights, self.setting
        lanes = [
            (x, y, weights, setting, pr.Status.OK),
            (changed(x, 3, np.nan), y, weights, setting, pr.Status.BAD_SAMPLES),
            (x, y, changed(weights, 3, -1), setting, pr.Status.BAD_WEIGHTS),
            (x, y, 0 * weights, setting, pr.Status.BAD_WEIGHTS),
            (x, changed(y, 3, 7), weights, setting, pr.Status.BAD_LABELS),
            (x, 0 * y, weights, setting, pr.Status.BAD_LABELS),
            (changed(x, 35, np.nan), changed(y, 35, 9), changed(weights, 35, 0), setting, pr.Status.OK),
            *([(x, y, weights, -setting, pr.Status.BAD_SETTING)] if self.has_setting else []),
        ]
        *arguments, statuses = (np.array(column) for column in zip(*lanes))
        mix = default_rng(1).normal(size=(15, self.n_classes))

        def total(x, y, weights, setting):
            model = self.model(x, y, weights=weights, n_classes=self.n_classes, setting=setting)
            scores = model.scores(self.q)
            return (mix * scores).sum(), (scores, model.predict(self.q), model.report.status)

        function = jax.grad(total, (0, 2), has_aux=True) if self.is_smooth else total
        slopes, (scores, predicted, status) = jax.jit(jax.vmap(function))(*arguments)
        good = statuses == pr.Status.OK
        is_bandwidth = (statuses == pr.Status.BAD_SETTING) & (status == pr.Status.BAD_BANDWIDTH)
        np.testing.assert_array_equal(np.where(is_bandwidth, pr.Status.BAD_SETTING, status), statuses)
        assert np.isnan(scores[~good]).all() and (predicted[~good] == -1).all()
        self.assert_same(scores[0])
        self.assert_same(scores[6], self.model(weights=changed(weights, 35, 0)).scores(self.q))
        if not self.is_smooth:
            return
        for slope, name, step in zip(slopes, ("x", "weights"), (self.step, 0.01)):
            assert np.isfinite(slope[good]).all() and np.isnan(slope[~good]).reshape(sum(~good), -1).any(axis=1).all()
            direction = np.sign(slope[0]) * step
            up, down = (self.model(**{name: getattr(self, name) + np.float64(way)}) for way in (direction, -direction))
            difference = (mix * (np.float64(up.scores(self.q)) - down.scores(self.q))).sum() / 2
            noise = 10 * self.tolerance * np.abs(scores[0]).max()
            np.testing.assert_allclose((slope[0] * direction).sum(), difference, rtol=0.02, atol=noise / 100)

    def test_a_bad_query_spoils_its_own_row(self):
        model, q = self.model(), changed(self.q, 2, np.inf)
        with pytest.raises(ValueError, match=r"x .* row 2\b"):
            model.predict(q)
        with pytest.raises(ValueError, match="x must have 2 feature"):
            model.predict(np.ones((4, 3)))
        predicted = jax.jit(type(model).predict)(model, *with_precise(q))
        np.testing.assert_array_equal(predicted, changed(self.y[:15], 2, -1))

    def test_bad_concrete_values_are_named(self):
        for bad, complaint in [
            ({"x": changed(changed(self.x, 9, np.inf), 7, np.nan)}, r"x .* row 7\b.*zero weight"),
            ({"x": self.x[None]}, "x must have shape"),
            ({"y": self.y[1:]}, "y must have one label"),
            ({"y": 0 * self.y}, "at least two classes"),
            ({"y": changed(np.float64(self.y), 4, np.nan)}, r"y has no label in row 4\b"),
            ({"y": self.y + 1, "n_classes": self.n_classes}, rf"y must be .* row {self.n_classes - 1}\b"),
            ({"weights": changed(self.weights, 5, -1)}, r"weights .* row 5\b"),
            ({"weights": 0 * self.weights}, "weights must leave"),
            *([({"setting": -self.setting}, "must be")] if self.has_setting else []),
        ]:
            with pytest.raises(ValueError) as error:
                self.model(**bad)
            assert re.search(complaint, str(error.value))

    def test_any_container_offset_and_unit(self):
        for convert in (np.int64, np.uint8, np.ndarray.tolist, np.asfortranarray, pd.DataFrame):
            self.assert_same(self.model(convert(self.x)).scores(convert(self.q)))
        for offset, unit in [(1.7e12, 1), *([(0, 1e-30), (1e33, 1e30)] if self.follows_units else [])]:
            self.assert_same(self.model(offset + unit * self.x).scores(offset + unit * self.q))

    def test_a_row_of_zero_weight_is_absent(self):
        x, y = np.vstack([np.full((6, 2), np.nan), self.x[:42]]), np.r_[np.full(6, 99), self.y[:42]]
        padded = self.model(x, y, weights=np.r_[np.zeros(6), self.weights[:42]])
        self.assert_same(
            padded.scores(self.q), self.model(self.x[:42], self.y[:42], weights=self.weights[:42]).scores(self.q)
        )

    def test_a_class_of_zero_weight_is_never_predicted(self):
        if self.n_classes > 2:
            model = self.model(weights=self.weights * (self.y != 0), n_classes=3)
            predicted, is_kept = model.predict(self.q), self.y[:15] != 0
            assert (predicted > 0).all() and (predicted == self.y[:15])[is_kept].all()
            assert not np.any(model.predict_proba(self.q)[:, 0])

    def test_integer_weights_are_repeated_rows(self):
        x, y = (np.repeat(array, self.weights.astype(int), axis=0) for array in (self.x, self.y))
        repeated = self.model(x, y, weights=None)
        np.testing.assert_array_equal(repeated.predict(self.q), self.y[:15])
        if self.counts_rows:
            self.assert_same(repeated.scores(self.q))

    def test_the_model_does_not_share_the_users_arrays(self):
        space = np.zeros(self.x.size + 8)  # JAX adopts an array without a copy when it starts on a 64-byte boundary
        x = space[-space.ctypes.data % 64 // 8 :][: self.x.size].reshape(self.x.shape)
        x[:], weights = self.x, self.weights.copy()
        model = self.model(x, weights=weights)
        x[:], weights[:5] = 0, 100
        self.assert_same(model.scores(self.q))

    def test_float64_when_enabled(self):
        with jax.enable_x64(True):
            scores = np.asarray(self.model().scores(self.q))
        assert scores.dtype == np.float64
        self.assert_same(scores)
