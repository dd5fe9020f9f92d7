"""Installing, in new environments outside the checkout."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[1]
CORE = """
import importlib.util, numpy as np, normkit.numpy
assert importlib.util.find_spec("torch") is None and "site-packages" in normkit.numpy.__file__
import importlib.resources
assert importlib.resources.files("normkit").joinpath("_backends/triton/cards.json").is_file()
layer = normkit.numpy.BatchNorm2D()
print(round(layer(np.random.random([2, 3, 5, 5])).std(), 2), abs(layer.backward(np.ones([2, 3, 5, 5]))).max() < 1e-9)
"""


def run(folder, *command, status=0):
    environment = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "TRITON_INTERPRET")}
    result = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert result.returncode == status, result.stderr
    return result.stdout + result.stderr


def installed(folder, source, extra="", pinned=()):
    """The folder of the new environment's programs."""
    run(folder, sys.executable, "-m", "venv", "env")
    programs = folder / "env" / "bin"
    if source == "wheel":
        run(folder, programs / "pip", "wheel", "--no-deps", ROOT)
        requirement = f"{next(folder.glob('normkit-*.whl'))}{extra}"
    else:
        requirement = f"normkit{extra} @ git+{ROOT.as_uri().replace('://', '://localhost')}"  # older pips want a host
    run(folder, programs / "pip", "install", requirement, *pinned)
    return programs


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_core_runs_without_torch(source, tmp_path):
    programs = installed(tmp_path, source)
    assert run(tmp_path, programs / "python", "-c", CORE).split() == ["1.0", "True"]
    assert "pip install '.[torch]'" in run(tmp_path, programs / "python", "-c", "import normkit.torch", status=1)
    assert "pip install '.[cli]'" in run(tmp_path, programs / "normkit", "bench", status=1)


@pytest.mark.parametrize("pinned", [[], ["torch==2.11.*"]], ids=["newest", "oldest"])
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_commands_run_with_the_extra(source, pinned, tmp_path):
    programs = installed(tmp_path, source, "[cli]", pinned)
    assert "agree" in run(tmp_path, programs / "normkit", "bench", "--batch=2", "--size=64", "--steps=1")
    run(tmp_path, programs / "normkit", "diagnose", "resnet18", "--html=report.html", status=3)
    assert "untrained" in (tmp_path / "report.html").read_text("utf-8")
    shutil.rmtree(programs.parent)  # several GB
