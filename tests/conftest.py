import collections

import jax
import pytest

from jaxpr_rec._pairs import log_density, ways

pytest.register_assert_rewrite("classifier_contracts")


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture
def settled(monkeypatch):
    """How many sums each stage of an eager call settles. `Routes` counts all the exact stages as one."""
    counts, run_stage = collections.Counter(), log_density._run_stage

    def counting(run, request, queries, progress, *rest):
        before = int(progress.pending.sum())
        progress = run_stage(run, request, queries, progress, *rest)
        counts[getattr(run, "func", run).__name__.removeprefix("_by_")] += before - int(progress.pending.sum())
        return progress

    monkeypatch.setattr(log_density, "_run_stage", counting)
    return counts


@pytest.fixture
def keep_only(monkeypatch):
    """Leave out all stages but one and the last: a program with all of them takes long to compile."""
    stages = ways.stages

    def keep(name):
        def fewer(problem, method):
            *fast, last = stages(problem, method)
            return [*(stage for stage in fast if stage.run.__name__ == f"_by_{name}"), last]

        monkeypatch.setattr(ways, "stages", fewer)

    return keep


@pytest.fixture(scope="module")
def quick_compilation():
    """For modules whose time goes into compiling and not into running."""
    before = jax.config.values["jax_disable_most_optimizations"]
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", before)


@pytest.fixture(autouse=True, scope="module")
def _release_programs():
    """Each compiled program holds memory maps, of which a process may have only so many."""
    yield
    jax.clear_caches()
