"""The network, and one training run of it."""

import copy
import itertools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn

import normkit.torch as nk
from normkit._cli.compare.data import Data

DEPTH, WIDTH = 10, 16
CHECK_EVERY = 10  # steps
RENORM = (3.0, 5.0)

NORMS: dict[str, Callable[[], nn.Module]] = {
    "batch": lambda: nk.BatchNorm2d(WIDTH),
    "layer": lambda: nk.GroupNorm(1, WIDTH),  # over a sample's channels and positions, with gamma per channel
    "instance": lambda: nk.InstanceNorm2d(WIDTH, affine=True),
    "group": lambda: nk.GroupNorm(4, WIDTH),
}
METHODS = ("none", "min-max", "z-score", *NORMS)


class Setting(NamedTuple):
    method: str
    rate: float
    seed: int
    steps: int
    batch: int = 32
    initial_scale: float = 1.0
    ghost_size: int | None = None
    renorm: bool = False
    watched: bool = False  # follow accuracy and drift along the way


class Result(NamedTuple):
    accuracy: float  # held out, at the end
    loss: float  # in training, over the last fifth of the steps; infinite if it diverged
    curve: list[float]  # held-out accuracy at each check
    gradients: list[float]  # each convolution's, relative to its weights, at the first step
    drift: list[float]  # of each convolution's input between checks, in standard deviations


def network(setting: Setting, data: Data) -> nn.Sequential:
    """A plain stack without shortcuts, with He's initialization so that the baseline is a fair one."""
    model, (channels, height, width) = nn.Sequential(), data.x.shape[1:]
    for depth in range(DEPTH):
        convolution = nn.Conv2d(WIDTH if depth else channels, WIDTH, 3, padding=1, bias=setting.method not in NORMS)
        nn.init.normal_(convolution.weight, std=setting.initial_scale * math.sqrt(2 / (9 * convolution.in_channels)))
        if convolution.bias is not None:
            nn.init.zeros_(convolution.bias)
        model.extend([convolution, *([NORMS[setting.method]()] if setting.method in NORMS else []), nn.ReLU()])
        if depth % 3 == 2 and min(height, width) >= 8:
            model.append(nn.AvgPool2d(2))
            height, width = height // 2, width // 2
    model.extend([nn.Flatten(), nn.Linear(WIDTH * height * width, data.classes)])
    if setting.method in NORMS:
        nk.convert(model, ghost_size=setting.ghost_size)
    return model.to(memory_format=torch.channels_last)


def _scaled(method: str, x: Tensor, training: Tensor) -> Tensor:
    if method == "min-max":
        low, high = training.amin((0, 2, 3), keepdim=True), training.amax((0, 2, 3), keepdim=True)
        return (x - low) / (high - low).clamp(min=1e-12)
    if method == "z-score":
        std, mean = torch.std_mean(training, (0, 2, 3), keepdim=True)
        return (x - mean) / std.clamp(min=1e-12)
    return x


def _shuffled_batches(count: int, batch: int) -> Iterator[Tensor]:
    while True:
        yield from torch.randperm(count)[: max(count // batch, 1) * batch].split(batch)


@torch.no_grad()
def _input_moments(model: nn.Sequential, probe: Tensor) -> Tensor:
    """(convolution, mean or standard deviation, channel), for all but the first. On a copy, as in training."""
    moments = []
    for layer in copy.deepcopy(model):
        if isinstance(layer, nn.Conv2d):
            moments.append(torch.stack(torch.std_mean(probe, (0, 2, 3))[::-1]))
        probe = layer(probe)
    return torch.stack(moments[1:])


def _drift(history: list[Tensor]) -> list[float]:
    """The distance between successive checks' means and standard deviations, over the layer's own spread."""
    if len(history) < 2:
        return []
    moments = torch.stack(history)
    distance, spread = moments.diff(dim=0).square().sum((2, 3)), moments[1:, :, 1].square().sum(2)
    return list((distance / spread.clamp(min=1e-30)).sqrt().mean(0).tolist())


def train(setting: Setting, data: Data) -> Result:
    torch.set_num_threads(1)
    torch.manual_seed(setting.seed)
    raw, y, held_out_raw, held_out_y = (torch.tensor(array) for array in data)
    x, held_out = (_scaled(setting.method, images, raw) for images in (raw, held_out_raw))
    model = network(setting, data)
    weights = [layer.weight for layer in model if isinstance(layer, nn.Conv2d)]
    optimizer = torch.optim.SGD(model.parameters(), setting.rate, momentum=0.9, fused=True)
    # A linear decay to 0, so that the last step's noise does not decide the result.
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, setting.steps)

    @torch.no_grad()
    def accuracy() -> float:
        correct = model.eval()(held_out).argmax(1) == held_out_y
        model.train()
        return float(correct.float().mean())

    losses, curve, gradients, history = [], [], [], []
    for step, rows in enumerate(itertools.islice(_shuffled_batches(len(x), setting.batch), setting.steps)):
        if setting.watched and step % CHECK_EVERY == 0:
            curve.append(accuracy())
            history.append(_input_moments(model, x[:128]))
        if setting.renorm and step == setting.steps // 4:  # once the running statistics mean something
            nk.convert(model, renorm=RENORM)
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(x[rows]), y[rows])
        loss.backward()
        losses.append(loss.item())
        if step == 0:
            gradients = [float(w.grad.norm() / w.detach().norm()) for w in weights if w.grad is not None]
        if not math.isfinite(losses[-1]):
            return Result(accuracy(), math.inf, curve, gradients, [])
        optimizer.step()
        schedule.step()
    last = losses[-max(len(losses) // 5, 1) :]
    return Result(accuracy(), sum(last) / len(last), curve, gradients, _drift(history))
