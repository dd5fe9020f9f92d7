"""Plants causes of bad evaluation in trained models, and scores each model before and after `diagnose`'s advice.

Prints a Markdown table, and exits with 1 on a missed cause, a false alarm, or advice that lowers the score.
"""

import argparse
import copy
import sys
from collections.abc import Callable, Iterator
from importlib.metadata import distribution
from typing import NamedTuple

import timm
import torch
from PIL import Image
from sklearn.datasets import load_digits
from tabulate import tabulate
from torch import Tensor, nn
from torchvision.transforms import v2

import normkit.torch as nk

PHOTOGRAPHS = [
    ("scikit-learn", "sklearn/datasets/images/china.jpg"),
    ("scikit-learn", "sklearn/datasets/images/flower.jpg"),
    ("matplotlib", "matplotlib/mpl-data/sample_data/grace_hopper.jpg"),
    ("ultralytics", "ultralytics/assets/bus.jpg"),
    ("ultralytics", "ultralytics/assets/zidane.jpg"),
]
standardized = v2.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))


class Subject(NamedTuple):
    """A healthy model, with pixels in 0..1 to diagnose on, and others to score on."""

    name: str
    model: nn.Module
    prepare: Callable[[Tensor], Tensor]
    pixels: Tensor
    groups: Tensor  # each image's photograph or digit
    held_out: Tensor
    answers: Tensor


class Case(NamedTuple):
    name: str
    kinds: tuple[str, ...] = ()  # that must be found, and nothing else
    prepare: Callable[[Tensor], Tensor] | None = None  # in place of the right preprocessing
    damage: Callable[[nn.Module], object] | None = None
    groups: int | None = None  # diagnose on only so many photographs or digits
    samples: int | None = None


def pretrained(name: str, seed: int, size: int) -> Subject:
    """There are no labels, so the answers are its own on the clean crops."""
    torch.manual_seed(seed)
    files = [distribution(package).locate_file(path) for package, path in PHOTOGRAPHS]
    photographs = [v2.functional.pil_to_tensor(Image.open(file).convert("RGB")) / 255 for file in files]
    crop, groups = v2.RandomResizedCrop(size, scale=(0.3, 1)), torch.arange(40) % 5
    pixels, held_out = (torch.stack([crop(photographs[group]) for group in groups]) for _ in range(2))
    model = timm.create_model(f"hf-hub:timm/{name}", pretrained=True).eval().to(memory_format=torch.channels_last)
    with torch.no_grad():
        answers = model(standardized(held_out)).argmax(1)
    return Subject(name, model, standardized, pixels, groups, held_out, answers)


def digits(seed: int) -> Subject:
    """The one subject with data as varied as its training's."""
    torch.manual_seed(seed)
    pixels, labels = (torch.tensor(array) for array in load_digits(return_X_y=True))
    pixels = pixels.float().view(-1, 1, 8, 8) / 16
    training, sample, held_out = torch.randperm(len(pixels)).split([1000, 400, 397])
    model = nn.Sequential()
    for inputs, outputs in ((1, 16), (16, 32), (32, 32)):
        model.extend([nn.Conv2d(inputs, outputs, 3, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()])
    model.extend([nn.Flatten(), nn.Linear(128, 64, bias=False), nn.BatchNorm1d(64), nn.ReLU(), nn.Linear(64, 10)])
    optimizer = torch.optim.SGD(model.parameters(), 0.03, momentum=0.9)
    for rows in training.split(50) * 8:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(pixels[rows]), labels[rows]).backward()
        optimizer.step()
    return Subject(
        "digits", model.eval(), lambda x: x, pixels[sample], labels[sample], pixels[held_out], labels[held_out]
    )


def norms(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if hasattr(module, "running_var")]


def stale(model: nn.Module) -> None:
    norms(model)[2].running_var.mul_(9)


def fog(x: Tensor) -> Tensor:
    return x * 0.3 + 0.6


def rescale_weights(model: nn.Module) -> None:
    """Averaging weights shrinks them, and leaves the statistics."""
    for module in model.modules():
        if isinstance(module, nn.Conv2d):
            module.weight.mul_(0.5)


SHIFT, ORDER, STALE = ("shifted-input",), ("channel-order",), ("stale-statistics",)
ON_PHOTOGRAPHS = [
    Case("healthy"),
    Case("healthy, one photograph", groups=1),
    Case("fog", SHIFT, lambda x: standardized(fog(x))),
    Case("pixels in 0..255", SHIFT, lambda x: x * 255),
    Case("pixels in 0..1", SHIFT, lambda x: x),
    Case("BGR", ORDER, lambda x: standardized(x.flip(1))),
    Case("one variance 9 times too large", STALE, damage=stale),
]
MORE_ON_PHOTOGRAPHS = [
    Case("healthy, two photographs", groups=2),
    Case("healthy, five crops", samples=5),
    Case("pixels in -1..1", SHIFT, lambda x: x * 2 - 1),
    Case("standardized twice", SHIFT, lambda x: standardized(standardized(x))),
    Case("not divided by 255", SHIFT, lambda x: standardized(x * 255)),
    Case("BGR in 0..255", SHIFT + ORDER, lambda x: x.flip(1) * 255),
    Case("underexposed", SHIFT, lambda x: standardized(x * 0.3)),
]
ON_DIGITS = [
    Case("healthy"),
    Case("healthy, one digit", groups=1),
    Case("healthy, two digits", groups=2),
    Case("healthy, eight images", samples=8),
    Case("fog", SHIFT, fog),
    Case("fog, two digits", SHIFT, fog, groups=2),
    Case("pixels in 0..255", SHIFT, lambda x: x * 255),
    Case("heavy noise", SHIFT, lambda x: x + 0.6 * torch.randn_like(x)),
    Case("one variance 9 times too large", STALE, damage=stale),
    Case("weights halved", SHIFT, damage=rescale_weights),
    Case("statistics reset", ("untrained",), damage=lambda model: [n.reset_running_stats() for n in norms(model)]),
]


class Row(NamedTuple):
    model: str
    planted: str
    found: str
    advice: str
    before: float
    after: float  # the worse, where there are two pieces of advice
    verdict: str


@torch.no_grad()
def run(subject: Subject, case: Case) -> Row:
    model, prepare = copy.deepcopy(subject.model), case.prepare or subject.prepare
    if case.damage is not None:
        case.damage(model)
    chosen = subject.pixels if case.groups is None else subject.pixels[subject.groups < case.groups]
    batches, held_out = prepare(chosen[: case.samples]).split(50), prepare(subject.held_out)

    def score(x: Tensor) -> float:
        return 100 * float((model(x).argmax(1) == subject.answers).float().mean())

    findings, before, scores = nk.diagnose(model, batches).findings, score(held_out), {}
    if corrections := [finding.correction for finding in findings if finding.correction]:
        scores["correct the input"] = min(score(correction(held_out)) for correction in set(corrections))
    if any(finding.recalibrate for finding in findings):
        nk.recalibrate(model, batches)
        scores["recalibrate"] = score(held_out)
    advice, after = " or ".join(scores) or "-", min(scores.values(), default=before)
    kinds = dict.fromkeys(finding.kind for finding in findings)
    alarms = set(kinds) - {"narrow-sample"}  # which says to change nothing
    # ResNet-50's published weights do have layers in which a tenth of the channels are constant.
    if any((layer.running_var <= 1e-8).float().mean() >= 0.1 for layer in norms(subject.model)):
        alarms -= {"dead-channels"}
    faults = {"missed": set(case.kinds) - alarms, "false alarm": alarms - set(case.kinds), "harm": after < before}
    verdict = ", ".join(name for name, fault in faults.items() if fault) or "right"
    return Row(subject.name, case.name, ", ".join(kinds) or "nothing", advice, before, after, verdict)


def rows(models: list[str], seed: int, size: int, more: bool) -> Iterator[Row]:
    for name in models:
        if name == "digits":
            subject, cases = digits(seed), ON_DIGITS
        else:
            subject, cases = pretrained(name, seed, size), MORE_ON_PHOTOGRAPHS if more else ON_PHOTOGRAPHS
        yield from (run(subject, case) for case in cases)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["resnet18.a1_in1k", "resnet50.a1_in1k", "digits"])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--size", type=int, default=160, help="of the crops")
    parser.add_argument("--more", action="store_true", help="a second set of causes for the photographs")
    table = list(rows(**vars(parser.parse_args())))
    print(tabulate(table, Row._fields, "github", floatfmt=".0f"))
    sys.exit(any(row.verdict != "right" for row in table))
