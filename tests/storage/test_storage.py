import copy
import json
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from storage.examples import EXAMPLES, FOLDER, Q, X, Y

import jaxpr_rec as pr

pytestmark = pytest.mark.usefixtures("quick_compilation")

FILES = sorted(FOLDER.glob("version-*/*.npz"))
LINE = pr.classify.linear([1.0, 2.0], 3.0)


def assert_close(actual, expected, tolerance):
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance, equal_nan=False)


def reloaded(model, folder):
    pr.save(folder / "model", model)
    return pr.load(folder / "model")


@pytest.mark.parametrize("path", FILES, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_a_file_of_each_released_format_gives_what_it_gave(path):
    model, expected = pr.load(path)
    assert_close(EXAMPLES[path.stem][1](model), expected, 1e-5)
    assert len(repr(model)) < 400


@pytest.mark.slow
@pytest.mark.parametrize("name", EXAMPLES)
def test_a_new_model_comes_back_the_same(name, tmp_path):
    make, use = EXAMPLES[name]
    model = make()
    again = reloaded(model, tmp_path)
    assert type(again) is type(model)
    assert_close((again, use(again)), (model, use(model)), 0)


def test_every_type_of_model_has_a_file():
    manifests = "".join(bytes(np.load(path)["manifest"]).decode() for path in FILES)
    holds_a_function = {"Likelihood", "Posterior", "OnlineDensity", "Root", "StreamedParzen", "Window"}
    never_held = {"Classifier", "BayesRule", "GaussianRule", "Boundary"}
    modules = pr.classify, pr.density, pr.evaluate, pr.parametric
    types = {name for module in modules for name in module.__all__ if isinstance(getattr(module, name), type)}
    assert {name for name in types if f'.{name}"' not in manifests} == holds_a_function | never_held


def test_lanes_keys_and_other_precisions_survive(tmp_path):
    lanes = jax.vmap(lambda h: pr.density.fit_parzen(X, h))(jnp.array([1.0, -1.0]))
    found = reloaded({"lanes": lanes, "key": jax.random.key(3), "best": np.float64(1.7e9 + 0.5)}, tmp_path)
    assert found["lanes"].report.status.tolist() == [pr.Status.OK, pr.Status.BAD_BANDWIDTH]
    assert found["key"] == jax.random.key(3) and float(found["best"]) == 1.7e9 + 0.5
    with jax.enable_x64(True):
        models = [pr.density.fit_parzen(jnp.asarray(X), 1.0), pr.classify.fit_qda(jnp.asarray(X), Y)]
        pr.save(tmp_path / "wide", models)
        expected = [np.asarray(models[0].logpdf(Q)), np.asarray(models[1].scores(Q))]
    kde, rule = pr.load(tmp_path / "wide")
    assert_close([kde.logpdf(Q), rule.scores(Q)], expected, 1e-5)


def test_a_bad_file_is_named_for_what_it_is(tmp_path):
    path = tmp_path / "model.npz"
    pr.save(path, LINE)
    whole, arrays = path.read_bytes(), dict(np.load(path))
    flipped = whole.replace(b"jaxpr_rec", b"jaxpr_rex")
    for content in (b"", whole[:2], whole[:100], whole[:-1], flipped):
        path.write_bytes(content)
        with pytest.raises(ValueError, match="truncated or damaged"):
            pr.load(path)
    for write in (lambda: path.write_bytes(pickle.dumps(1)), lambda: np.savez(path, x=X)):
        write()
        with pytest.raises(ValueError, match="not a jaxpr_rec model"):
            pr.load(path)
    manifest = json.dumps(json.loads(bytes(arrays["manifest"])) | {"version": 2})
    np.savez(path, **arrays | {"manifest": np.frombuffer(manifest.encode(), np.uint8)})
    with pytest.raises(ValueError, match="newer format 2"):
        pr.load(path)


def test_a_failed_save_leaves_the_old_file_and_nothing_else(tmp_path, monkeypatch):
    path = tmp_path / "model.npz"
    pr.save(path, LINE)
    before = path.read_bytes()
    with pytest.raises(ValueError, match=r"window is a function of yours"):
        pr.save(path, pr.density.fit_parzen(X, 1.0, window=lambda u: jnp.exp(-(u**4))))

    def fill_the_disk(file, **arrays):
        file.write(b"PK")
        raise OSError("No space left on device")

    monkeypatch.setattr(np, "savez", fill_the_disk)
    with pytest.raises(OSError, match="No space"):
        pr.save(path, LINE)
    assert path.read_bytes() == before and list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("options", [{}, {"window": "box", "radial": True}])
def test_a_copy_or_a_pickle_shares_the_originals_programs(options):
    kde = pr.density.fit_parzen(X, 4.0, **options)
    for again in (copy.deepcopy(kde), pickle.loads(pickle.dumps(kde))):
        assert jax.tree.structure(again) == jax.tree.structure(kde) and again.window.is_round
        assert_close(again.logpdf(Q), kde.logpdf(Q), 0)
