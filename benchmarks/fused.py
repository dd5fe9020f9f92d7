"""Sums, modulation and the smooth and learned activations, through each interface, beside PyTorch's own operators."""

import copy
import statistics
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from cases import Case
from report import run_sections
from torch import Tensor, nn

import normkit.torch as nk
from normkit._cli.bench import peak_bytes
from normkit._cli.timing import race

CPU = torch.device("cpu")


class Feature(NamedTuple):
    norm: str
    activation: str | None = None
    modulated: bool = False
    summed: bool = False


FEATURES = {
    "add, then LayerNorm": Feature("layer", summed=True),
    "add, then RMSNorm": Feature("rms", summed=True),
    "LayerNorm + modulation": Feature("layer", modulated=True),
    "GroupNorm + modulation + SiLU": Feature("group", "silu", modulated=True),
    "BatchNorm + modulation": Feature("batch", modulated=True),
    "InstanceNorm + PReLU": Feature("instance", "prelu"),
    "BatchNorm + Mish": Feature("batch", "mish"),
    "BatchNorm + ELU": Feature("batch", "elu"),
    "LayerNorm + tanh-GELU": Feature("layer", "gelu_tanh"),
}
ROWS = {"small": (3, 50, 320), "large": (11, 600, 1152)}
MAPS = {"small": (3, 96, 13, 13), "large": (9, 160, 75, 70)}
MODULES = {"silu": nn.SiLU(), "mish": nn.Mish(), "elu": nn.ELU(), "gelu_tanh": nn.GELU("tanh"), None: nn.Identity()}


class Written(nn.Module):
    """As a model's own code has it."""

    def __init__(self, feature: Feature, norm: nn.Module, channels: int) -> None:
        super().__init__()
        self.norm, self.summed, self.modulated = norm, feature.summed, feature.modulated
        self.act = nn.PReLU(channels) if feature.activation == "prelu" else MODULES[feature.activation]

    def forward(self, x: Tensor, shortcut: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
        if self.summed:
            return self.norm(x + shortcut)
        if self.modulated:
            return self.act(self.norm(x) * (1 + scale) + shift)
        return self.act(self.norm(x))


def rivals(feature: Feature, shape: tuple[int, ...]) -> dict[str, Callable[[], Any]]:
    case = Case(feature.norm, shape)
    per_sample = (shape[0], 1, shape[2]) if len(shape) == 3 else (*shape[:2], 1, 1)
    given = x, shortcut, scale, shift = [torch.randn(s, requires_grad=True) for s in (shape, shape, *[per_sample] * 2)]
    written, layer, dy = Written(feature, case.layer(nn, "cpu"), shape[1]), case.layer(nk, "cpu"), torch.randn(shape)
    converted, function = nk.convert(copy.deepcopy(written)), case.function(nk.functional, layer)
    fused: dict[str, Any] = {"activation": feature.activation} | (
        {"scale": scale, "shift": shift} if feature.modulated else {}
    )
    if feature.activation == "prelu":
        fused["negative_slope"] = written.act.weight
    added = getattr(nk.functional, f"add_{feature.norm}_norm", None)

    def step(module: nn.Module, forward: Callable[[], Tensor]) -> Callable[[], Any]:
        inputs = [*given, *module.parameters(), *written.act.parameters()]
        return lambda: torch.autograd.grad(forward(), inputs, dy, allow_unused=True)

    in_numpy, (array, other, gradient) = case.numpy_layer(), (t.detach().numpy() for t in (x, shortcut, dy))
    arrays = {name: value.detach().numpy() if isinstance(value, Tensor) else value for name, value in fused.items()}
    by_summing = (
        lambda: layer.add_norm(x, shortcut)[0],
        lambda: added(x, shortcut, shape[-1:], *layer.parameters())[0],
        lambda: in_numpy.add_norm(array, other),
    )
    by_arguments = (lambda: layer(x, **fused), lambda: function(x, **fused), lambda: in_numpy(array, **arrays))
    by_layer, by_function, by_numpy = by_summing if feature.summed else by_arguments
    return {
        "eager": step(written, lambda: written(*given)),
        "layer": step(layer, by_layer),
        "function": step(layer, by_function),
        "converted": step(converted, lambda: converted(*given)),
        "NumPy": lambda: (by_numpy(), in_numpy.backward(gradient)),
    }


def interfaces() -> None:
    """Forward plus backward in float32: the speed of each interface over PyTorch eager."""
    for size in ROWS:
        found: dict[str, list[float]] = {}
        for name, feature in FEATURES.items():
            shape = (ROWS if feature.norm in ("layer", "rms") else MAPS)[size]
            times = race(rivals(feature, shape), CPU, range(9), pause=0.02)
            ratios = {label: times["eager"] / seconds for label, seconds in times.items() if label != "eager"}
            print(f"{size} {name:32}", *(f"{label} {ratio:5.2f}" for label, ratio in ratios.items()), flush=True)
            for label, ratio in ratios.items():
                found.setdefault(label, []).append(ratio)
        print(size, *(f"{label} {statistics.geometric_mean(r):.2f} [{min(r):.2f}]" for label, r in found.items()))


def growth() -> None:
    """Time and peak memory at about 300 MB, over those at a tenth of the batch."""
    for name, feature in FEATURES.items():
        batch, *rest = (ROWS if feature.norm in ("layer", "rms") else MAPS)["large"]
        costs = []
        for shape in ((batch, *rest), (10 * batch, *rest)):
            run = rivals(feature, shape)["converted"]
            costs.append((race({name: run}, CPU, range(9))[name], peak_bytes(run, CPU)))
        print(f"{name:32} time {costs[1][0] / costs[0][0]:.1f}, memory {costs[1][1] / costs[0][1]:.1f}", flush=True)


if __name__ == "__main__":
    run_sections(__doc__, interfaces, growth)
