"""Small models, and a check that two models compute the same."""

import copy

import torch
from oracle import assert_near
from torch import nn

import normkit.torch as nk
from normkit.torch._tools.batches import tensors_in


class Block(nn.Module):
    """The parts that the tests' forwards use."""

    def __init__(self):
        super().__init__()
        self.conv, self.side = nn.Conv2d(4, 4, 3, padding=1), nn.Conv2d(4, 4, 1)
        self.bn, self.other = nn.BatchNorm2d(4), nn.BatchNorm2d(4)
        self.relu, self.drop = nn.ReLU(inplace=True), nn.Dropout(0.0)

    def forward(self, x):
        out = self.drop(self.bn(self.conv(x)))
        shortcut = self.other(self.side(x))
        out += shortcut
        return self.relu(out)


def randomized(model):
    """With norms that are not the identity, as after training."""
    with torch.no_grad():
        for module in model.modules():
            if "Norm" in type(module).__name__:
                for name, tensor in [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]:
                    if tensor.is_floating_point():
                        tensor.uniform_(0.5, 1.5).sub_(float(name in ("bias", "running_mean")))
    return model


def results(model, inputs, backward=True):
    torch.manual_seed(1)
    model.zero_grad()
    inputs = copy.deepcopy(inputs)
    outputs = list(tensors_in(model(**inputs) if isinstance(inputs, dict) else model(*inputs)))
    if backward:
        sum((output + 1).cos().sum() for output in outputs if output.requires_grad).backward()
    found = {f"output {place}": output for place, output in enumerate(outputs)} | model.state_dict()
    found |= {f"input {place} afterwards": tensor for place, tensor in enumerate(tensors_in(inputs))}
    return found | {f"gradient of {name}": p.grad for name, p in model.named_parameters() if p.grad is not None}


def assert_all_near(actual, wanted, tolerance, what=""):
    """Some results are 0 but for rounding, as the gradient of a bias before a norm is. The others give their scale."""
    assert list(actual) == list(wanted)
    largest = max(float(values.detach().abs().max()) for values in wanted.values() if values.numel())
    for name in wanted:
        cancels = (
            not str(name).startswith(("output", "input")) and not str(name).endswith("running_var") and name != "y"
        )
        assert_near(actual[name], wanted[name], tolerance, f"{name} {what}", cancels * min(largest / 100, 1))


def assert_same(converted, original, *inputs, tolerance=1e-9, modes=(True, False), **keywords):
    for training in modes:
        actual, wanted = (results(model.train(training), keywords or inputs) for model in (converted, original))
        assert_all_near(actual, wanted, tolerance, f"with training={training}")


def pair(model, **options):
    original = randomized(model.double())
    return nk.convert(copy.deepcopy(original), **options), original


def images(*shape):
    return torch.randn(shape or (3, 4, 6, 6), dtype=torch.float64)
