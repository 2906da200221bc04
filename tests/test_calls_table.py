import inspect
import re
from pathlib import Path

import jaxpr_rec as pr


def test_the_table_of_calls_names_every_public_function():
    manual = (Path(__file__).parents[1] / "docs" / "benchmarks.md").read_text()
    timed = {word for name in re.findall(r"^\| `(.*?)`", manual, re.M) for word in re.findall(r"\w+", name)}
    modules = pr, pr.criteria, pr.density, pr.parametric, pr.classify, pr.evaluate
    public = {name for module in modules for name in module.__all__ if inspect.isfunction(getattr(module, name))}
    assert public - timed == {"tuning"}  # which computes nothing
