"""`normkit compare`."""

import json

import joblib
import numpy as np
import pytest
import torch
from click.testing import CliRunner
from PIL import Image

from normkit._cli.commands import normkit
from normkit._cli.compare import data, study, training


@pytest.fixture(autouse=True)
def thread_count_restored():
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


def test_batch_norm_trains_at_a_rate_that_ruins_the_plain_network():
    """A run that diverges does so by chance, so one seed would test the processor's rounding."""
    digits = data.load(None, 0)
    plain, normalized = (
        np.median([training.train(training.Setting(method, 0.1, seed, 80), digits).accuracy for seed in range(5)])
        for method in ("none", "batch")
    )
    assert plain < 0.5 and normalized > 0.9


def test_drift_is_in_standard_deviations():
    still = torch.tensor([[[0.0], [2.0]]])
    assert training._drift([still, still + torch.tensor([[[1.0], [0.0]]])]) == [0.5]


def test_a_folder_of_ones_own(tmp_path, monkeypatch):
    monkeypatch.setattr(study, "QUICK", study.Scale(1, 12, (0.01, 1e9), (3,), (2, 8), 16))
    rng = np.random.default_rng(0)
    for name, mode, level in (("dark", "L", 0), ("light", "RGBA", 128)):
        (tmp_path / name).mkdir()
        for number in range(15):
            image = Image.fromarray(rng.integers(level, level + 128, (9 + number, 12), np.uint8)).convert(mode)
            image.save(tmp_path / name / f"{number}.PNG")
    (tmp_path / "README").write_text("stray")
    with joblib.parallel_config("sequential"):
        result = CliRunner().invoke(
            normkit, ["compare", "--quick", "--size=4", f"--data={tmp_path}", f"--out={tmp_path / 'out'}"]
        )
    assert result.exit_code == 0, result.output
    assert (
        len(list((tmp_path / "out").glob("*.png"))) == 6
        and (tmp_path / "out" / "table.md").read_text() in result.stdout
    )
    runs = json.loads((tmp_path / "out" / "runs.json").read_text())
    assert {run["label"] for run in runs} == {*training.METHODS, "ghost", "renorm"}
    assert {run["value"] for run in runs if run["study"] == "progress"} == {0.01}


@pytest.mark.parametrize("shape", [(30, 6, 6), (30, 3, 6, 6), (30, 6, 6, 3)])
def test_arrays_of_ones_own(shape, tmp_path):
    np.savez(tmp_path / "data.npz", x=np.zeros(shape, np.uint8), y=["cat", "dog"] * 15)
    loaded = data.load(tmp_path / "data.npz", 0)
    assert loaded.x.shape == (24, 1 if len(shape) == 3 else 3, 6, 6) and sorted(loaded.held_out_y) == [0, 0, 0, 1, 1, 1]


def test_unusable_arrays_get_one_line(tmp_path):
    np.savez(tmp_path / "data.npz", images=np.zeros((30, 6, 6)))
    result = CliRunner().invoke(normkit, ["compare", f"--data={tmp_path / 'data.npz'}"])
    assert result.exit_code == 1 and "arrays x and y" in result.stderr and len(result.stderr.splitlines()) == 1
