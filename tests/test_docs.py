"""The examples in the docs run, each page's in order."""

import ast
import inspect
import re
import runpy
from pathlib import Path

import pytest

import normkit.numpy
import normkit.torch

ROOT = Path(__file__).parents[1]
PAGES = {path.name: path for path in (ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")))}


# `test_libraries.py` runs that page's.
WITH_EXAMPLES = [
    name for name, path in PAGES.items() if "```python" in path.read_text("utf-8") and name != "libraries.md"
]


def run_examples(name, folder):
    script = folder / "page.py"
    script.write_text("\n".join(re.findall(r"```python\n(.*?)```", PAGES[name].read_text("utf-8"), re.DOTALL)), "utf-8")
    return runpy.run_path(str(script))


@pytest.mark.parametrize("name", WITH_EXAMPLES)
def test_examples(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert {"nk", "np"} & set(run_examples(name, tmp_path))


@pytest.mark.parametrize("name", PAGES)
def test_links_lead_somewhere(name):
    for target in re.findall(r"\]\((?!http|#)([^)#]+)", PAGES[name].read_text("utf-8")):
        assert (PAGES[name].parent / target).exists(), target


@pytest.mark.parametrize("module", [normkit.numpy, normkit.torch, normkit.torch.functional])
def test_the_reference_has_every_public_name_and_argument(module):
    page = PAGES["api.md"].read_text("utf-8")
    shared, section = page.split("\n## ")[1], page.split(f"## `{module.__name__}`")[1].split("\n## ")[0]
    for name in set(module.__all__) - {"functional"}:
        assert f"`{name}`" in section or f"`{name}(" in section, name
        for written in re.findall(rf"`{name}\((.*?)\)`", section):
            wanted = inspect.signature(getattr(module, name)).parameters.values()
            named = [parameter for parameter in wanted if parameter.kind is not parameter.VAR_KEYWORD]
            given = dict(part.partition("=")[::2] for part in re.findall(r"\w+(?:=[\w.-]+)?", f"{shared} {written}"))
            assert [p.name for p in named if p.name not in given] == [], name
            defaults = {p.name: p.default for p in named if p.default is not p.empty}
            assert {key: ast.literal_eval(given[key]) for key in defaults} == defaults, name


def test_numpy_network_learns_the_digits(capsys):
    runpy.run_path(str(ROOT / "examples" / "numpy_digits.py"))
    assert float(capsys.readouterr().out.split()[-1].rstrip("%")) > 95
