"""Each fault is planted in a trained model, and must be found at its layer and nowhere else."""

import copy
import functools
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import timm
import torch
import torchvision
from click.testing import CliRunner
from PIL import Image
from processes import python
from sklearn.datasets import load_digits
from torch import nn

import normkit.torch as nk
from normkit._cli.commands import normkit
from normkit._cli.inputs import sample_photographs

PIXELS, LABELS = (torch.tensor(array) for array in load_digits(return_X_y=True))
X = PIXELS.float().view(-1, 1, 8, 8) / 16
BATCHES = X[:512].split(32)


def network(dropout=0.0):
    def stage(inputs, outputs):
        return nn.Conv2d(inputs, outputs, 3, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()

    head = (
        nn.Flatten(),
        nn.Dropout(dropout),
        nn.Linear(64, 32, bias=False),
        nn.BatchNorm1d(32),
        nn.ReLU(),
        nn.Linear(32, 10),
    )
    return nn.Sequential(*stage(1, 8), *stage(8, 16), *stage(16, 16), *head)


@functools.cache
def _trained(dropout):
    torch.manual_seed(0)
    model = network(dropout)
    optimizer = torch.optim.SGD(model.parameters(), 0.03, momentum=0.9)
    for rows in torch.randperm(1792).split(32) * 4:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(X[rows]), LABELS[rows]).backward()
        optimizer.step()
    return model


def trained(dropout=0.0):
    return copy.deepcopy(_trained(dropout))


def found(model, batches=BATCHES):
    return [(finding.layer, finding.kind) for finding in nk.diagnose(model, batches).findings]


@pytest.mark.parametrize(
    "batches", [BATCHES, [X[:8]], [X[-16:]], X[LABELS.argsort()].split(64), [*BATCHES, X[:1]], None]
)
def test_a_healthy_model_has_no_findings(batches):
    assert found(trained(), batches) == []


def with_bias(model):
    model[3].bias = nn.Parameter(torch.zeros(16))


PLANTED = [
    (lambda model: model[4].running_mean.add_(2 * model[4].running_var.sqrt()), "4", "stale-statistics"),
    (lambda model: model[6].weight.mul_(3), "7", "stale-statistics"),
    (lambda model: model[12].running_var.mul_(4), "12", "stale-statistics"),
    (lambda model: model[4].reset_running_stats(), "4", "untrained"),
    (lambda model: model[4].running_var[3].fill_(torch.inf), "4", "non-finite"),
    (lambda model: model[1].weight[0].fill_(torch.nan), "1", "non-finite"),
    (lambda model: model[6].weight[0].fill_(torch.nan), "7", "non-finite"),
    (lambda model: nk.recalibrate(model, [(model[3].weight[:3].zero_(), X)[1]]), "4", "dead-channels"),
    (lambda model: model[12].bias[:4].fill_(-50), "12", "dead-channels"),
    (lambda model: setattr(model[7], "momentum", 0.99), "7", "momentum"),
    (with_bias, "4", "useless-bias"),
]


@pytest.mark.parametrize("prepare", [lambda model: model, nk.convert], ids=["plain", "converted"])
@pytest.mark.parametrize(("plant", "layer", "kind"), PLANTED)
def test_planted_faults(prepare, plant, layer, kind):
    model = prepare(trained())
    with torch.no_grad():
        plant(model)
    assert found(model) == [(layer, kind)]


def test_two_faults_are_both_named_worst_first():
    model = trained()
    model[4].running_var *= 4
    model[12].running_var *= 30
    model[1].momentum = 0.9
    assert found(model) == [("12", "stale-statistics"), ("4", "stale-statistics"), ("1", "momentum")]


def test_shifted_inputs_are_named_once_and_recalibration_clears_them():
    model, shifted = trained(), [batch * 3 + 1 for batch in BATCHES]
    assert found(model, shifted) == [("1", "shifted-input")]
    assert found(nk.recalibrate(model, shifted), shifted) == []


def test_dropout_before_batch_norm():
    model = trained(dropout=0.5)
    assert found(model) == [("12", "dropout-shift")]
    assert found(nk.recalibrate(model, BATCHES)) == []


def test_too_few_values():
    assert found(trained(), X[:256].split(2)) == [("12", "few-values")]


def test_the_model_is_left_exactly_as_it_was_after_three_passes():
    model, calls = trained(dropout=0.5), []
    model[4].eval()
    model.register_forward_pre_hook(lambda module, inputs: calls.append(len(inputs[0])))
    before, random_state = copy.deepcopy(model), torch.get_rng_state()
    nk.diagnose(model, iter(BATCHES))
    assert sum(calls) == 3 * 512 and torch.equal(torch.get_rng_state(), random_state)
    with pytest.raises(RuntimeError):
        nk.diagnose(model, [torch.zeros(2, 5, 8, 8)])
    with pytest.raises(ValueError, match="empty"):
        nk.diagnose(model, [])
    torch.testing.assert_close(model.state_dict(), before.state_dict(), rtol=0, atol=0)
    for ours, theirs in zip(model.modules(), before.modules(), strict=True):
        assert (ours.training, set(vars(ours))) == (theirs.training, set(vars(theirs)))
        assert not ours._forward_hooks


def test_the_page_is_self_contained_and_names_stay_text(tmp_path):
    model = nn.Sequential()
    model.add_module('<script>alert("$x$")</script>', nn.BatchNorm1d(3))
    model[0].running_var[0] = torch.nan
    nk.diagnose(model, [torch.randn(16, 3)]).save(tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert "<script>" not in page and "&lt;script&gt;" in page and "http" not in page.split("base64")[0]
    assert page.count("data:image/png") == 1


@pytest.mark.slow
def test_shifted_inputs_of_a_pretrained_resnet():
    model, batches = (
        timm.create_model("hf-hub:timm/resnet18.a1_in1k", pretrained=True),
        sample_photographs(64, 160).split(32),
    )
    shifted = [batch * 58 + 114 for batch in batches]  # pixels in 0..255, not standardized
    assert not nk.diagnose(model, None).findings
    worst = nk.diagnose(model, shifted).findings[0]
    assert (worst.layer, worst.kind, worst.serious) == ("bn1", "shifted-input", True)
    assert not nk.diagnose(nk.recalibrate(model, shifted), shifted).serious


@pytest.mark.slow
def test_the_benchmark_of_advice():
    script = Path(__file__).parents[1] / "benchmarks" / "advice.py"
    pytest.importorskip("ultralytics")
    result = subprocess.run([sys.executable, script, "resnet18.a1_in1k", "digits"], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def test_a_narrow_or_small_sample_gets_no_advice_to_recalibrate():
    (finding,) = nk.diagnose(trained(), X[LABELS == 1].split(64)).findings
    assert (finding.kind, finding.serious, finding.recalibrate) == ("narrow-sample", False, False)
    model = trained()
    model[7].running_var *= 30
    for batches, advised in (([X[:16]], False), (BATCHES, True)):
        (finding,) = nk.diagnose(model, batches).findings
        assert (finding.layer, finding.recalibrate, "nk.recalibrate" in finding.message) == ("7", advised, advised)


@pytest.mark.parametrize(
    ("spoil", "words"),
    [(lambda x: x * 255, "in 0..255"), (lambda x: x * 2 - 1, "in -1..1"), (lambda x: x * 0.3 + 0.6, "0.60 to 0.90")],
)
def test_the_correction_undoes_a_known_mistake(spoil, words):
    (finding,) = nk.diagnose(trained(), list(map(spoil, BATCHES[:4]))).findings
    assert words in finding.message and not finding.recalibrate
    torch.testing.assert_close(finding.correction(spoil(X)), X)


def test_any_other_scale_and_offset_are_fitted():
    (finding,) = nk.diagnose(trained(), [batch * 7 - 20 for batch in BATCHES[:4]]).findings
    assert (finding.correction(X * 7 - 20) - X).abs().max() < 0.05


def test_reversed_colours():
    x = sample_photographs(64, 16)
    model = nk.recalibrate(nn.Sequential(nn.Conv2d(3, 16, 3, bias=False), nn.BatchNorm2d(16)), [x])
    standard = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    bgr = ((x * standard[1] + standard[0]).flip(1) - standard[0]) / standard[1]
    (finding,) = (finding for finding in nk.diagnose(model, [bgr]).findings if finding.kind == "channel-order")
    torch.testing.assert_close(finding.correction(bgr), x)
    assert found(model, [x]) == []


class HandwrittenRMSNorm(nn.Module):
    def __init__(self, size, eps=1e-6):
        super().__init__()
        self.weight, self.variance_epsilon = nn.Parameter(torch.ones(size)), eps

    def forward(self, x):
        return self.weight * x * (x.square().mean(-1, keepdim=True) + self.variance_epsilon).rsqrt()


@pytest.mark.parametrize(
    "norm", [nn.LayerNorm, nk.RMSNorm, HandwrittenRMSNorm, lambda size, eps: nn.GroupNorm(2, size, eps)]
)
def test_norms_without_running_statistics(norm):
    def model():
        return nn.Sequential(nn.Identity(), norm(16, 1e-5), nn.Linear(16, 16), norm(16, 1e-5))

    x, spoiled = torch.randn(32, 16), model()
    assert nk.diagnose(model(), [x]).summary == "No findings. Norm layers checked: 2, against data: 2."
    assert found(model(), [x * 1e-4]) == [("1", "large-eps")]
    assert found(model(), [x * torch.tensor([500.0] + [1] * 15)]) == [("1", "outlier-channels")]
    assert found(model(), [x / 0]) == [("1", "non-finite")]
    assert found(model().half(), [(x * 1e5).half()]) == [("1", "overflow")]
    spoiled[2].weight.data[0, 0] = torch.nan
    assert (found(spoiled, [x]), found(spoiled, None)) == ([("3", "non-finite")], [("2", "non-finite")])
    assert "2.weight has 1 NaN" in nk.diagnose(spoiled, [x]).findings[0].message


def test_squares_that_overflow_in_a_handwritten_norm():
    x = (torch.randn(8, 16) * 300).half()
    assert found(HandwrittenRMSNorm(16).half(), [x]) == [("", "overflow")]
    assert found(nn.RMSNorm(16).half(), [x]) == []


@pytest.mark.parametrize("prepare", [lambda model: model, nk.convert], ids=["plain", "converted"])
def test_frozen_classes(prepare):
    model = trained()
    for place in (1, 4, 7):
        frozen = torchvision.ops.FrozenBatchNorm2d(model[place].num_features)
        frozen.load_state_dict(model[place].state_dict())
        model[place] = frozen
    assert found(prepare(model), BATCHES[:4]) == []
    model[4].running_var *= 9
    (finding,) = nk.diagnose(model, BATCHES[:4]).findings
    assert (finding.layer, finding.kind, finding.recalibrate) == ("4", "stale-statistics", False)


def test_masked_padding_is_no_fault():
    model, x = nk.convert(nn.Sequential(nn.GroupNorm(2, 4))), torch.randn(8, 4, 9)
    x[..., 6:] = torch.nan
    with nk.masked(model, lambda name, x: (torch.arange(9) < 6).expand(8, 9)):
        assert found(model, [x]) == []


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this PyTorch has no TorchScript")
@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_scripted_norm_is_named_as_out_of_reach():
    model, x, reports = nn.Sequential(torch.jit.script(nn.BatchNorm1d(4)), nn.BatchNorm1d(4)), torch.randn(8, 4), []
    nk.recalibrate(model, [x], report=reports.append)
    assert list(reports[0].left) == list(nk.diagnose(model, [x]).unchecked) == ["0"]


def test_what_was_not_checked_is_said():
    model = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4))
    model[0].spare = nn.LayerNorm(4)
    reports = [nk.diagnose(model, [torch.randn(8, 4)]), nk.diagnose(model, None), nk.diagnose(nn.Linear(4, 4), None)]
    assert list(reports[0].unchecked) == ["0.spare"] and "'0.spare'" in str(reports[0])
    assert not any("No findings" in str(report) for report in reports)


@pytest.mark.parametrize("batch", [{"image": X[:4], "label": LABELS[:4]}, X[:4].numpy(), (LABELS[:4], X[:4])])
def test_unreadable_batches_point_to_forward(batch):
    with pytest.raises((TypeError, RuntimeError), match="forward="):
        nk.diagnose(network(), [batch])


def diagnose(*arguments):
    return CliRunner().invoke(normkit, ["diagnose", *map(str, arguments)])


MODEL = f"{__name__}:network"


@pytest.mark.parametrize("name", ["w.safetensors", "plain.pt", "ddp.pth", "training.ckpt"])
@pytest.mark.parametrize("model", [[MODEL], []])
def test_checkpoints_alone(name, model, tmp_path):
    state = trained().state_dict()
    state["4.running_mean"][0] = torch.nan
    state = {f"module.{key}": value for key, value in state.items()} if name != "plain.pt" else state
    save = safetensors.torch.save_file if name.endswith("safetensors") else torch.save
    save({"epoch": 3, "state_dict": state} if name.endswith("ckpt") else state, tmp_path / name)
    result = diagnose(*model, "--weights", tmp_path / name, "--json")
    assert result.exit_code == 3
    assert [(f["layer"], f["kind"]) for f in json.loads(result.stdout)["findings"]] == [("4", "non-finite")]


def test_arrays_and_folders_as_people_keep_them(tmp_path):
    torch.save(trained().state_dict(), tmp_path / "w.pt")
    np.save(tmp_path / "good.npy", np.asfortranarray(X.numpy().astype(">f8")))
    np.save(tmp_path / "raw.npy", (X * 16).numpy().astype(np.uint8))
    folder = tmp_path / "my images"
    (folder / "sub").mkdir(parents=True)
    for number, (mode, suffix) in enumerate([("L", "png"), ("RGBA", "PNG"), ("RGB", "JPG"), ("P", "bmp")] * 16):
        image = Image.fromarray((X[number, 0] * 255).byte().numpy()).convert(mode)
        image.save(folder / "sub" / f"{number}.{suffix}")
    for stray in ("notes.txt", ".DS_Store", "sub/._0.png"):
        (folder / stray).write_text("not an image")
    common = (MODEL, "--weights", tmp_path / "w.pt", "--size=8", "--data")
    for data in (tmp_path / "good.npy", folder):
        assert diagnose(*common, data).stdout.startswith("No findings. Norm layers checked: 4, against data: 4")
    result = diagnose(*common, tmp_path / "raw.npy", "--html", tmp_path / "report.html")
    assert result.exit_code == 3 and "shifted-input" in result.stdout and (tmp_path / "report.html").exists()


def test_mistakes_get_one_line(tmp_path):
    (tmp_path / "text.pt").write_text("text")
    (tmp_path / "empty").mkdir()
    (tmp_path / "broken.jpg").write_text("text")
    torch.save(nn.Linear(2, 2).state_dict(), tmp_path / "other.pt")
    torch.save(nn.Linear(2, 2), tmp_path / "whole.pt")
    np.save(tmp_path / "flat.npy", np.zeros((4, 64)))
    for arguments, message in [
        ([], "name a MODEL"),
        (["--weights", tmp_path / "absent.pt"], "does not exist"),
        (["--weights", tmp_path / "text.pt"], "cannot read"),
        (["--weights", tmp_path / "whole.pt"], "save model.state_dict()"),
        ([MODEL, "--weights", tmp_path / "other.pt"], "0.weight is missing"),
        ([MODEL, "--data", tmp_path / "empty"], "holds no images"),
        ([MODEL, "--data", tmp_path], "broken.jpg"),
        ([MODEL, "--data", tmp_path / "text.pt"], "as a .npy file"),
        ([MODEL, "--data", tmp_path / "flat.npy"], "batch of shape (4, 64)"),
    ]:
        result = diagnose(*arguments)
        errors = [line for line in result.stderr.splitlines() if not line.startswith("Images:")]
        assert result.exit_code == 1 and len(errors) == 1 and message in errors[0], result.stderr


def test_help_imports_nothing_heavy():
    code = (
        "import sys; from normkit._cli.commands import normkit; print({'torch', 'numpy', 'numba'} & set(sys.modules))"
    )
    assert python(code) == "set()"
