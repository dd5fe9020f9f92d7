"""The examples in the docs run, each page's in order."""

import re
import runpy
from pathlib import Path

import pytest

import normkit.numpy
import normkit.torch

ROOT = Path(__file__).parents[1]
PAGES = {path.name: path for path in (ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")))}


@pytest.mark.parametrize("name", [name for name, path in PAGES.items() if "```python" in path.read_text("utf-8")])
def test_examples(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    script = tmp_path / "page.py"
    script.write_text("\n".join(re.findall(r"```python\n(.*?)```", PAGES[name].read_text("utf-8"), re.DOTALL)), "utf-8")
    assert {"nk", "np"} & set(runpy.run_path(str(script)))


@pytest.mark.parametrize("name", PAGES)
def test_links_lead_somewhere(name):
    for target in re.findall(r"\]\((?!http|#)([^)#]+)", PAGES[name].read_text("utf-8")):
        assert (PAGES[name].parent / target).exists(), target


def test_every_public_name_is_documented():
    text = "".join(path.read_text("utf-8") for path in PAGES.values())
    names = (*normkit.numpy.__all__, *normkit.torch.__all__, *normkit.torch.functional.__all__)
    assert [name for name in names if name not in text] == []


def test_numpy_network_learns_the_digits(capsys):
    runpy.run_path(str(ROOT / "examples" / "numpy_digits.py"))
    assert float(capsys.readouterr().out.split()[-1].rstrip("%")) > 95
