"""Small models that take the joint steps, and a way to run those on small inputs."""

import collections
import copy

import torch
from models import randomized
from torch import nn

import normkit.torch as nk
from normkit._backends.cpu import tuning as cpu_tuning
from normkit._backends.triton import tuning as triton_tuning
from normkit._core.backend import Limit
from normkit.torch._fusions import branch_sum, covariance, pooling, scaled_weights

STEPS = {step.NAME: step for step in (covariance, pooling, scaled_weights, branch_sum)}
TUNINGS = {"numba": cpu_tuning, "triton": triton_tuning}
ACTIVATIONS = [nn.Identity, nn.ReLU, nn.ReLU6, nn.LeakyReLU, nn.SiLU, nn.GELU, nn.Hardswish]


def allow_everywhere(monkeypatch):
    """Lifts the limits on size, and those on type that are there for speed. Gives a count of the steps taken."""
    taken = collections.Counter()
    every_type = {"float64", "float32", "bfloat16", "float16"}
    on_triton = {"covariance": {"bfloat16"}, "pooling": every_type - {"float32"}}

    def counted(step, run):
        def run_and_count(*arguments):
            result = run(*arguments)
            if not torch.compiler.is_compiling():
                taken.update([step] * (result is not None))
            return result

        return run_and_count

    for name, step in STEPS.items():
        monkeypatch.setitem(cpu_tuning.JOINT_LIMITS, name, dict.fromkeys(every_type, Limit(0, least_bytes_first=0)))
        monkeypatch.setitem(triton_tuning.JOINT_LIMITS, name, dict.fromkeys(on_triton.get(name, every_type), Limit(0)))
        monkeypatch.setattr(step, "run", counted(name, step.run))
    monkeypatch.setattr(triton_tuning, "CARDS", {})
    for tuning in TUNINGS.values():
        monkeypatch.setattr(tuning, "FEWEST_JOINED", 1)
    monkeypatch.setattr(scaled_weights, "_ACTIVATIONS_A_WEIGHT", 0)
    return taken


class Tail(nn.Module):
    """activation(bn(conv(x)) + residual)."""

    def __init__(self, inputs=8, outputs=40, activation=nn.ReLU, size=1, **options):
        super().__init__()
        self.conv = nn.Conv2d(inputs, outputs, size, **{"bias": False} | options)
        self.bn, self.act = nn.BatchNorm2d(outputs), activation()

    def forward(self, x, residual=None):
        y = self.bn(self.conv(x))
        if residual is not None:
            y += residual
        return self.act(y)


class Bottleneck(nn.Module):
    def __init__(self, channels=32, stride=1):
        super().__init__()
        self.narrow = Tail(channels, 8)
        self.middle = Tail(8, 8, size=3, padding=1, stride=stride)
        self.conv, self.bn, self.act = nn.Conv2d(8, channels, 1, bias=False), nn.BatchNorm2d(channels), nn.ReLU(True)
        self.shortcut = nn.Identity() if stride == 1 else Tail(channels, channels, nn.Identity, stride=stride)

    def forward(self, x):
        y = self.bn(self.conv(self.middle(self.narrow(x))))
        y += self.shortcut(x)
        return self.act(y)


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.tail = nn.Conv2d(8, 4, 1, bias=False), Tail(4, 8, nn.SiLU)

    def forward(self, x):
        return self.tail.act(self.tail.bn(self.tail.conv(self.conv(x))) + x)


def stem(channels=32, activation=nn.ReLU, window=(3, 2, 1)):
    return nn.Sequential(nn.BatchNorm2d(channels), activation(), nn.MaxPool2d(*window))


def network():
    """Takes every step: the last block is frozen."""
    blocks = Bottleneck(), Bottleneck(stride=2), nk.freeze(Bottleneck())
    return nn.Sequential(nn.Conv2d(3, 32, 3), stem(), *blocks)


def last(tensor):
    return tensor.contiguous(memory_format=torch.channels_last)


def outcome(model, inputs, autocast=None):
    """The output, every gradient and the running statistics, by name."""
    inputs = [tensor.detach().requires_grad_() for tensor in inputs]
    with torch.autocast(inputs[0].device.type, autocast, enabled=autocast is not None):
        y = model(*inputs)
    dy = torch.randn(y.shape, generator=torch.Generator().manual_seed(1)).bfloat16()
    named = {f"input {place}": tensor for place, tensor in enumerate(inputs)} | dict(model.named_parameters())
    named = {f"gradient of {name}": tensor for name, tensor in named.items() if tensor.requires_grad}
    gradients = torch.autograd.grad(y, list(named.values()), dy.to(y))
    running = {name: buffer for name, buffer in model.named_buffers() if buffer.is_floating_point()}
    return {"y": y.detach(), **dict(zip(named, gradients, strict=True)), **running}


def errors(model, inputs, device, dtype, mixed=False):
    """For each result, normkit's error and PyTorch's in its better layout. `mixed` means autocast."""
    autocast = dtype if mixed else None
    model = model.to(torch.float32 if mixed else dtype).to(memory_format=torch.channels_last)
    inputs = [last(tensor.to(dtype)) for tensor in inputs]
    exact = outcome(copy.deepcopy(model).to(device).double(), [tensor.to(device).double() for tensor in inputs])

    def error(prepare, layout):
        copied = prepare(copy.deepcopy(model).to(device, memory_format=layout))
        found = outcome(copied, [t.to(device).contiguous(memory_format=layout) for t in inputs], autocast=autocast)
        return {name: float((found[name] - exact[name]).norm()) for name in exact}

    ours = error(nk.convert, torch.channels_last)
    theirs = [error(lambda model: model, layout) for layout in (torch.channels_last, torch.contiguous_format)]
    return {name: (ours[name], min(errors[name] for errors in theirs)) for name in exact}


def hard_case(name, model, x):
    """Changes a model and its input, so that they invite one kind of rounding error."""
    randomized(model)
    weights = [module.weight.data for module in model.modules() if isinstance(module, nn.Conv2d)]
    if "large mean" in name:
        x = x + 50
    if "collinear" in name:
        x = x[:, :1] + x / 50
    if "cancelling" in name:
        for weight in weights:
            weight -= weight.mean(1, keepdim=True)
    if name == "zero gamma":
        for module in model.modules():
            if isinstance(module, nn.BatchNorm2d):
                module.weight.data[::2], module.weight.data[1::4] = 0, -1
    return x


HARD_CASES = ["usual", "large mean", "large mean, cancelling", "collinear", "collinear, cancelling", "zero gamma"]
