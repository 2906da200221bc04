"""The examples in the docstrings and in the manual run."""

import doctest
import importlib
import pkgutil
import re
import runpy
from pathlib import Path

import pytest

import jaxpr_rec as pr

pytestmark = pytest.mark.usefixtures("quick_compilation")

ROOT = Path(__file__).parents[1]
PAGES = [page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if "```python\n" in page.read_text()]


def test_the_reference_is_built_from_todays_docstrings():
    assert (ROOT / "docs/api.md").read_text() == runpy.run_path(ROOT / "docs/build_api.py")["page"]()


def test_links_lead_somewhere():
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        for target in re.findall(r"\]\(([\w./-]+)[#)]", page.read_text()):
            assert (page.parent / target).exists(), (page.name, target)


@pytest.mark.slow
def test_docstrings():
    modules = [importlib.import_module(found.name) for found in pkgutil.walk_packages(pr.__path__, "jaxpr_rec.")]
    results = [doctest.testmod(module, extraglobs={"pr": pr}) for module in modules]
    assert sum(result.attempted for result in results) > 10 and not any(result.failed for result in results)


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_manual(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code = "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
    exec(compile(code, page.name, "exec"), {})
