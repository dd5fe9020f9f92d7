"""Real weights and real data, and the command line."""

import copy
import json
import sys

import pytest
import timm
import torch
from click.testing import CliRunner
from models import Block
from sklearn.datasets import load_digits, load_sample_images
from torch import nn
from torchvision.transforms.v2.functional import to_pil_image

import normkit.torch as nk
from normkit.__main__ import main
from normkit._cli import families
from normkit._cli.commands import normkit


@pytest.mark.slow
def test_pretrained_top_five_on_photographs():
    original = timm.create_model("hf-hub:timm/resnet18.a1_in1k", pretrained=True).eval()
    prepare = timm.data.create_transform(**timm.data.resolve_model_data_config(original))
    x = torch.stack([prepare(to_pil_image(image)) for image in load_sample_images().images])
    for model in (nk.convert(copy.deepcopy(original)), nk.fold(original, x)):
        assert torch.equal(model(x).topk(5).indices, original(x).topk(5).indices)


def test_training_on_digits_follows_pytorch_step_by_step():
    pixels, labels = load_digits(return_X_y=True)
    x, y = torch.tensor(pixels).view(-1, 1, 8, 8) / 16, torch.tensor(labels)
    held_out, training = torch.randperm(len(x)).split([397, 1400])
    stem = nn.Conv2d(1, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU()
    head = (nn.Conv2d(4, 32, 3), nn.BatchNorm2d(32), nn.SiLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(288, 10))
    original = nn.Sequential(*stem, Block(), *head).double()
    converted, curves = nk.convert(copy.deepcopy(original)), []
    for model in (converted, original):
        optimizer, losses = torch.optim.SGD(model.parameters(), 0.03, momentum=0.9), []
        for rows in training.split(50) * 6:
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(x[rows]), y[rows])
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        curves.append(losses)
    assert curves[0] == pytest.approx(curves[1], rel=1e-8)
    assert (converted.eval()(x[held_out]).argmax(1) == y[held_out]).double().mean() > 0.97


def small_network():
    return nn.Sequential(nn.Conv2d(3, 4, 1), Block())


class Unsteady(nn.BatchNorm2d):
    def forward(self, x):
        return super().forward(x) * (2 if hasattr(self, "ghost_size") else 1)


def disagreeing_network():
    return Unsteady(3)


def bench(*arguments):
    return CliRunner().invoke(normkit, ["bench", "--batch=2", "--size=64", "--steps=1", *arguments])


@pytest.mark.parametrize(
    "arguments",
    [[], ["timm/test_resnet", "--layout=channels_first"], [f"{__name__}:small_network", "--dtype=bfloat16"]],
)
def test_bench(arguments):
    result = bench(*arguments, "--json")
    report = json.loads(result.stdout)
    assert result.exit_code == 0 and report["agreement"]["ok"] and report["norms"]["fused"] > 0
    assert all(row["step_ms"] > 0 and row["memory_mb"] > 0 for row in report["results"].values())


@pytest.mark.parametrize(
    "name", ["qwen3", *(pytest.param(name, marks=pytest.mark.slow) for name in ("mixtral", "vit", "dit", "flux"))]
)
def test_bench_builds_a_model_from_its_type(name):
    result = bench(name, "--size=16", "--json")
    report = json.loads(result.stdout)
    assert result.exit_code == 0 and report["norms"]["fused"] > 0
    assert report["agreement"]["ok"] and report["agreement"]["gradients"] > 0  # so normkit's kernels ran


@pytest.mark.parametrize("name", ["yolos", "videomae"])
def test_inputs_fit_oblong_images_and_videos(name):
    with torch.device("meta"):
        model, inputs = families.example(name)
        assert len(model(**inputs(2, 16)).last_hidden_state) == 2


@pytest.mark.slow
@pytest.mark.parametrize(("name", "cause"), [("mamba2", "hidden_size"), ("CacheMixin", "No installed transformers")])
def test_bench_says_why_it_cannot_build_a_type(name, cause):
    result = bench(name)
    assert result.exit_code != 0 and cause in result.stderr and "module:function" in result.stderr


def test_bench_shows_the_peak_with_low_memory():
    rows = json.loads(bench("timm/test_efficientnet", "--low-memory", "--json").stdout)["results"]
    for measure in ("peak_mb", "memory_mb"):
        assert 0 < rows["normkit, low memory"][measure] < rows["normkit"][measure] < rows["PyTorch"][measure]


def test_bench_fails_when_the_results_differ():
    result = bench(f"{__name__}:disagreeing_network")
    assert result.exit_code == 1 and "DISAGREE" in result.stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["resnet5O"], "did you mean resnet50"),
        (["nowhere:model"], "No module named 'nowhere'"),
        (["builtins:dict"], "must return a torch.nn.Module"),
        (["models:Block"], "cannot train on 2 RGB images"),
        (["--device=abacus"], "cannot use the device 'abacus'"),
    ],
)
def test_mistakes_get_one_line(arguments, message):
    result = bench(*arguments)
    assert result.exit_code == 1 and message in result.stderr and len(result.stderr.splitlines()) == 1


def test_a_missing_extra_gets_one_line(monkeypatch):
    monkeypatch.delitem(sys.modules, "normkit._cli.commands")
    monkeypatch.setitem(sys.modules, "click", None)
    with pytest.raises(SystemExit, match=r"needs click.*\[cli\]"):
        main()
