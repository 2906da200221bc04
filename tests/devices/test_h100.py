"""The density paths compile for an H100, in linear memory and long steps. With -s this prints the figures."""

import importlib.util
import json
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = [
    pytest.mark.h100,
    pytest.mark.skipif(not importlib.util.find_spec("jax_cuda13_plugin"), reason="The CUDA plugin is not installed."),
]
ROOT, GIB = Path(__file__).parents[2], 2**30


def run(script, *arguments):
    done = subprocess.run([sys.executable, ROOT / script, *map(str, arguments)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    return done.stdout


def compiled(kernel, path, d):
    facts = json.loads(run("tests/devices/h100.py", kernel, path, d))
    print(f"{kernel} {path} d={d}: {facts['temporary_bytes'] / GIB:.2f} GiB", facts)
    return facts


def allowed_bytes(d, copies=3):
    """A few tiles, and some float64 copies of 1e6 queries and 1e6 samples. All their pairs would take 4 TB."""
    return 2 * GIB + copies * 8 * 2e6 * d


@pytest.mark.parametrize("kernel", ["hopper", "xla"])
@pytest.mark.parametrize("path", ["logpdf", "gradient", "sweep"])
@pytest.mark.parametrize("d", [64, 1, 16, 3])
def test_exact_sums(d, path, kernel):
    facts = compiled(kernel, path, d)
    assert facts["temporary_bytes"] < allowed_bytes(d, 10 if path == "gradient" else 3)
    assert (facts["kernels"] > 0) == (kernel == "hopper")
    assert facts["host_decisions"] == 1  # after each row of tiles, and never inside one


def test_gridding_and_pruning():
    assert compiled("xla", "auto", 2)["temporary_bytes"] < allowed_bytes(2)


def test_a_careless_program_would_fail():
    facts = compiled("xla", "careless", 64)
    assert facts["temporary_bytes"] > allowed_bytes(64)
    assert facts["host_decisions"] == 2


def test_sums_keep_the_exponential_unit_busy():
    """A core issues 8 instructions in the time of one exponential."""
    rows = [line.strip("| ").split(" | ") for line in run("bench/instructions.py", 1, 16).splitlines()[2:]]
    sums = [(float(count), int(spills)) for _, name, count, *_, spills in rows if name == "sum"]
    assert len(sums) == 2
    assert all(count < 8 and spills == 0 for count, spills in sums)
