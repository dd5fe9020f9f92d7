"""Files and options as people give them to the commands."""

import argparse
import json
import pathlib

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from PIL import Image
from torch import nn

from normkit._cli import checkpoints, images, limits
from normkit._cli.commands import normkit
from normkit._cli.compare import data, study, training

SEEN = []


def watched(model):
    SEEN.clear()
    model.register_forward_pre_hook(lambda _, inputs: SEEN.append(inputs[0]))
    return model


def network():
    return watched(nn.Sequential(nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4)))


def language_model():
    return watched(nn.Sequential(nn.Embedding(50, 8), nn.LayerNorm(8)))


def command(*arguments):
    return CliRunner().invoke(normkit, list(map(str, arguments)))


PIXELS = np.random.default_rng(0).integers(0, 256, (2, 3), np.uint8).repeat(8, 0).repeat(8, 1)


def test_images_as_people_save_them(tmp_path):
    folder, exif = tmp_path / "data", Image.Exif()
    exif[274] = 6
    folder.mkdir()
    (tmp_path / "elsewhere").mkdir()
    Image.fromarray(PIXELS.astype("u2") * 257).save(folder / "16.png")
    Image.fromarray(PIXELS.astype(">u2") * 257).save(folder / "16.tif")
    Image.fromarray(np.rot90(PIXELS)).save(folder / "turned.jpg", quality=100, exif=exif)
    Image.fromarray(PIXELS).convert("CMYK").save(folder / "print.JFIF", "jpeg", quality=100)
    Image.fromarray(PIXELS).save(tmp_path / "elsewhere" / "linked.bmp")
    (folder / "link").symlink_to(tmp_path / "elsewhere")
    (folder / "loop").symlink_to(folder)
    files = images.files_in(folder)
    assert len(files) == 5
    for path in files:
        assert np.abs(images.read(path, np.array).astype(int) - PIXELS[..., None]).max() <= 2, path


@pytest.mark.parametrize(
    "options",
    [
        "--mean 0.1,0.2,0.4 --std 0.5",
        "--mean 0.1 0.2 0.4 --std 0.5 0.5 0.5",
        "--mean [0.1, 0.2, 0.4] --std (0.5,)",
        "--mean=0.1 0.2 0.4 --std=.5",
        "--mean 0.1 --mean 0.2 --mean 0.4 --std 0.5",
        "--mean 25.5,51,102 --std 127.5",
    ],
)
def test_spellings_of_the_mean(options, tmp_path):
    Image.new("RGB", (2, 2), "white").save(tmp_path / "white.png")
    command("diagnose", *options.split(), f"{__name__}:network", "--data", tmp_path, "--size=2")
    assert SEEN[0][0, :, 0, 0].tolist() == pytest.approx([1.8, 1.6, 1.2])


def test_token_ids_stay_integers(tmp_path):
    np.save(tmp_path / "ids.npy", np.arange(40, dtype=np.uint16).reshape(4, 10))
    result = command("diagnose", f"{__name__}:language_model", "--data", tmp_path / "ids.npy")
    assert result.stdout.startswith("No findings") and sorted(SEEN[0].flatten().tolist()) == list(range(40))


class AttributeDict(dict):
    pass


def under(prefix, state):
    return {prefix + key: values for key, values in state.items()}


CHECKPOINTS = {
    "Lightning": lambda state: {
        "state_dict": under("net.", state) | {"loss.weight": torch.ones(2)},
        "hyper_parameters": AttributeDict(folder=pathlib.Path("runs")),
    },
    "AveragedModel": lambda state: {"n_averaged": torch.tensor(1)} | under("module.", state),
    "objects beside": lambda state: {"model": state, "args": argparse.Namespace(lr=0.1), "best": np.float64(0.9)},
    "another key": lambda state: {"net": state, "optimizer": {"state": {0: {"step": torch.ones(1)}}}, "s": np.ones(2)},
    "numbers among": lambda state: state | {"epoch": 3, "loss": torch.tensor(0.5)},
    "compiled in part": lambda state: {key.replace("0.", "0._orig_mod."): values for key, values in state.items()},
}


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_checkpoints_as_trainers_write_them(name, tmp_path):
    state, model, path = dict(network().state_dict()), network(), tmp_path / "last.pt"
    torch.save(CHECKPOINTS[name](state), path)
    checkpoints.load_into(model, checkpoints.load(path, None), path)
    torch.testing.assert_close(dict(model.state_dict()), state)


def test_two_sets_of_weights_need_a_key(tmp_path):
    good, bad = network().state_dict(), network().state_dict()
    good["1.running_mean"] += 1
    bad["0.weight"].fill_(torch.nan)
    torch.save({"student": good, "teacher": bad}, tmp_path / "two.pt")
    common = ("diagnose", f"{__name__}:network", "--weights", tmp_path / "two.pt")
    assert "student and teacher; choose with --key" in command(*common).stderr
    assert [command(*common, "--key", key).exit_code for key in ("student", "teacher", "ema")] == [0, 3, 1]


def test_every_layer_of_a_bare_checkpoint_is_checked(tmp_path):
    statistics = {"running_mean": torch.ones(3), "running_var": -torch.ones(3)}
    others = {"dense.weight": torch.tensor([torch.nan]), "attention.mask": torch.tensor([-torch.inf])}
    torch.save(under("a.type.", statistics) | under("a.", statistics) | others, tmp_path / "w.pt")
    findings = json.loads(command("diagnose", "--weights", tmp_path / "w.pt", "--json").stdout)["findings"]
    assert [finding["layer"] for finding in findings] == ["a.type", "a", "dense"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("bench --size 100000", "8192"),
        ("bench --batch 10000000", "65536"),
        ("bench --batch 5000 --size 5000", "lower --batch or --size"),
        ("bench --steps 100000000", "10000"),
        (f"diagnose {__name__}:network --data . --batch 5000 --size 5000", "lower --batch or --size"),
        ("diagnose resnet18 --mean nan", "0.485,0.456,0.406"),
        ("diagnose resnet18 --mean 120", "give --std"),
        ("diagnose resnet18 --std 1,0,1", "above 0"),
        ("compare --size 5000", "256"),
        ("compare --seeds 1000000", "100"),
    ],
)
def test_absurd_options_are_refused(line, message):
    result = command(*line.split())
    assert result.exit_code in (1, 2) and message in result.stderr.splitlines()[-1]


def test_compare_refuses_too_much_data_by_its_header(tmp_path, monkeypatch):
    np.savez(tmp_path / "data.npz", x=np.zeros((30, 6, 6)))
    monkeypatch.setattr(limits, "VALUES", 1000)
    assert "1,080 values" in command("compare", "--data", tmp_path / "data.npz").stderr


def test_splits_are_not_classes(tmp_path):
    for folder in ("splits/val/cat", "splits/train/cat", "vehicles/train", "vehicles/truck"):
        (tmp_path / folder).mkdir(parents=True)
        for number in range(10):
            Image.new("L", (2, 2)).save(tmp_path / folder / f"{number}.png")
    assert f"--data {tmp_path / 'splits' / 'train'}" in command("compare", "--data", tmp_path / "splits").stderr
    assert data.load(tmp_path / "vehicles", 2).classes == 2


def test_a_quick_comparison_makes_the_same_run_in_both_tables():
    usual = {method: training.Setting(method, 0.03, 0, study.QUICK.steps) for method in ("batch", "group")}
    assert study._batch_settings(usual, study.QUICK)["batch", 32] == usual["batch"]
