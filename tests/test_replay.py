"""A block that has run on an input takes the same steps on its like, until anything that it read changes."""

import collections
import copy
import functools
import gc
import pickle
import weakref
from unittest import mock

import numpy as np
import pytest
import torch
import torchvision
from models import Block, images, pair, randomized
from observing import differences, observe
from programs import SIZE, ChainWriter, StraightWriter, straight_program
from torch import nn
from torch.nn import functional as F
from torch.utils.flop_counter import FlopCounterMode

import normkit.torch as nk
from normkit.torch._convert.replay import NormStep, Replay

WARM = 3  # calls, of which the last is a replay
GAIN = 1


@pytest.fixture
def replays(monkeypatch):
    count, run = collections.Counter(), Replay.run
    monkeypatch.setattr(Replay, "run", lambda *given: count.update(["blocks"]) or run(*given))
    run_norm = NormStep.run
    monkeypatch.setattr(
        NormStep, "run", lambda step, *given: count.update(norms=1, in_place=step.in_place) or run_norm(step, *given)
    )
    return count


class Gate(nn.Module):
    """Has no norm, so `convert` leaves it alone."""

    def __init__(self):
        super().__init__()
        self.conv, self.sharp = nn.Conv2d(8, 8, 1), False

    def weights(self, x):
        return self.conv(x.mean((2, 3), keepdim=True))

    def forward(self, x):
        weights = self.weights(x)
        return x * (weights.tanh() if self.sharp else weights.sigmoid())


def activate(x, layer):
    return layer(x)


class Residual(nn.Module):
    skips = True

    def __init__(self):
        super().__init__()
        self.unit = nn.Sequential(nn.Conv2d(8, 8, 1), nn.GroupNorm(2, 8), nn.LeakyReLU(0.1), nn.Dropout(0.0))
        self.conv, self.side, self.gate = nn.Conv2d(8, 8, 3, padding=1), nn.Conv2d(8, 8, 1), Gate()
        self.bn, self.other, self.act = nn.BatchNorm2d(8), nn.BatchNorm2d(8), nn.ReLU(True)
        self.register_module("extra", None)

    def forward(self, x):
        out = self.bn(self.conv(self.gate(self.unit(x))))
        if self.extra is not None:
            out = self.extra(out)
        if self.skips and not getattr(self, "plain", False):
            out += self.other(self.side(x))
        return F.hardtanh(activate(out, self.act), 0, 4) * GAIN


def _reorder(model):
    model.unit._modules["1"] = model.unit._modules.pop("1")


def _tie(model):
    model.other.running_mean, model.other.running_var = model.bn.running_mean, model.bn.running_var


def _shrink(model):
    model.side.kernel_size, model.side.weight = (SIZE, SIZE), nn.Parameter(torch.ones(8, 8, SIZE, SIZE).double().tril())


CHANGES = {
    "nothing": lambda model: None,
    "a hook": lambda model: model.bn.register_forward_hook(lambda module, inputs, y: y * 2),
    "a hook on a convolution": lambda model: model.conv.register_forward_pre_hook(lambda module, x: x[0] * 2),
    "a hook on an activation": lambda model: model.act.register_full_backward_pre_hook(lambda module, g: (g[0] * 2,)),
    "a hook inside": lambda model: model.gate.conv.register_forward_hook(lambda module, inputs, y: y * 2),
    "a wrapper": lambda model: setattr(model.bn, "forward", lambda x, inner=model.bn.forward: inner(x) + 1),
    "a forward": lambda model: setattr(model.side, "forward", torch.sin),
    "a method": lambda model: setattr(model.gate, "weights", torch.cos),
    "a flag of the class, on the instance": lambda model: setattr(model, "skips", False),
    "a flag that was absent": lambda model: setattr(model, "plain", True),
    "a flag inside": lambda model: setattr(model.gate, "sharp", True),
    "a child": lambda model: setattr(model, "act", nn.Tanh()),
    "a child that was None": lambda model: setattr(model, "extra", nn.Tanh()),
    "a child shadowed": lambda model: vars(model).update(act=torch.sin),
    "a child's class": lambda model: setattr(model.act, "__class__", nn.Sigmoid),
    "another in a sequence": lambda model: model.unit.append(nn.Tanh()),
    "the order of a sequence": _reorder,
    "eps": lambda model: setattr(model.bn, "eps", 0.5),
    "momentum": lambda model: setattr(model.other, "momentum", None),
    "a slope": lambda model: setattr(model.unit[2], "negative_slope", 0.5),
    "a rate": lambda model: setattr(model.unit[3], "p", 0.5),
    "one layer's mode": lambda model: model.bn.train(not model.bn.training),
    "a frozen weight": lambda model: model.bn.weight.requires_grad_(False),
    "new parameters": lambda model: setattr(model.bn, "weight", nn.Parameter(model.bn.weight.flip(0))),
    "a weight shadowed": lambda model: vars(model.bn).update(weight=model.bn.weight.detach() * 2),
    "a bias shadowed": lambda model: vars(model.unit[1]).update(bias=model.bn.weight.detach() * 2),
    "no bias": lambda model: setattr(model.bn, "bias", None),
    "no statistics": lambda model: [setattr(model.bn, name, None) for name in ("running_mean", "running_var")],
    "shared statistics": _tie,
    "the weights' layout": lambda model: model.conv.to(memory_format=torch.channels_last),
    "the shortcut's shape": _shrink,
    "a wrong type": lambda model: model.unit[1].float(),
}


def assert_alike(models, x, with_gradients, calls=WARM):
    for _ in range(calls):
        wanted, actual = (observe(model, x, with_gradients) for model in models[::-1])
        assert differences(wanted, actual) == []


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("training", [True, False])
def test_changes_are_noticed(change, training, replays):
    models, x = [model.train(training) for model in pair(Residual())], images(3, 8, SIZE, SIZE)
    assert_alike(models, x, training)
    assert replays == collections.Counter(blocks=1, norms=3, in_place=0 if training else 3)
    for model in models:
        CHANGES[change](model)
    assert_alike(models, x, training, calls=2 * WARM)


@pytest.mark.parametrize(
    "patch",
    [
        lambda patch: patch.setitem(globals(), "GAIN", 3),
        lambda patch: patch.setattr(Residual, "skips", False),
        lambda patch: patch.setattr(Residual, "act", property(lambda self: torch.sin), raising=False),
        lambda patch: patch.setattr(Gate, "weights", lambda self, x: x),
        lambda patch: patch.setattr(Gate.forward, "__code__", (lambda self, x: x * 2).__code__),
        lambda patch: patch.setattr(Gate.weights, "__code__", (lambda self, x: x * 2).__code__),
        lambda patch: patch.setattr(activate, "__code__", (lambda x, layer: x * 2).__code__),
        lambda patch: patch.setattr(nn.BatchNorm2d, "eps", property(lambda self: 0.5), raising=False),
        lambda patch: patch.setattr(nn.ReLU, "forward", lambda self, x: x.sin()),
        lambda patch: patch.setattr(nn.Conv2d, "__call__", lambda self, x: x.cos(), raising=False),
        lambda patch: patch.setattr(nn.ReLU, "_call_impl", lambda self, x: x.cos(), raising=False),
        lambda patch: patch.setattr(F, "hardtanh", lambda x, low, high: x + high),
        lambda patch: patch.setitem(nn.modules.module._global_forward_hooks, -1, lambda module, inputs, y: y * 0.5),
    ],
)
def test_changes_to_classes_and_globals_are_noticed(patch, replays, monkeypatch):
    models, x = pair(Residual()), images(3, 8, SIZE, SIZE)
    assert_alike(models, x, True)
    assert replays["blocks"] == 1
    patch(monkeypatch)
    assert_alike(models, x, True)


class Rate(float):
    pass


def _assigned(number):
    return lambda module, name, value: setattr(module, name, number(value))


def _filled(module, name, value):
    if not isinstance(getattr(module, name), torch.Tensor):
        setattr(module, name, torch.zeros((), dtype=torch.float64))
    getattr(module, name).fill_(value)


def _on_the_class(module, name, value):
    if vars(module).pop(name, None) is not None:
        module.__class__ = type("Own", (type(module),), {})
    setattr(type(module), name, value)


SCHEDULES = {number.__name__: _assigned(number) for number in (np.float64, np.float32, Rate, torch.tensor)}
SCHEDULES |= {"in place": _filled, "on the class": _on_the_class}


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("path", ["bn.momentum", "other.eps", "unit.1.eps", "unit.2.negative_slope", "unit.3.p"])
def test_a_schedule_is_followed_whatever_holds_its_numbers(path, schedule, replays):
    models, x, (owner, _, name) = pair(Residual()), images(3, 8, SIZE, SIZE), path.rpartition(".")
    for value in (0.0 if name == "p" else 0.5, 0.25):
        for model in models:
            SCHEDULES[schedule](model.get_submodule(owner), name, value)
        assert_alike(models, x, True, calls=2 * WARM)
    assert replays["norms"] > 3 * WARM or schedule != "float64"


def test_a_replay_has_the_bits_of_the_first_call(replays):
    model, x = nk.convert(randomized(torchvision.models.efficientnet_b0()).eval()), torch.randn(1, 3, 32, 32)
    with torch.no_grad():
        first, *later = [model(x) for _ in range(WARM)]
    assert all(torch.equal(first, y) for y in later) and replays["norms"] == 49


def test_surroundings_are_noticed(replays):
    (converted, original), x = [model.float() for model in pair(Block())], images().float()
    for _ in range(WARM):
        converted(x), original(x)
    with torch.autocast("cpu", torch.bfloat16):
        assert converted(x).dtype == original(x).dtype == torch.bfloat16
    with FlopCounterMode(display=False):
        converted(x)
    with nk.masked(converted, lambda name, x: torch.zeros_like(x[:, 0], dtype=torch.bool)):
        assert not any(converted(x).any() for _ in range(2 * WARM))
    assert replays["blocks"] == 1


class Keeps(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.bn = nn.Conv2d(8, 8, 1), nn.BatchNorm2d(8)

    def forward(self, x):
        z = self.conv(x)
        return self.bn(z).relu() * z * self.bn(x).relu()


def test_only_a_tensor_that_nothing_else_reads_is_overwritten(replays):
    assert_alike([model.eval() for model in pair(Keeps())], images(3, 8, SIZE, SIZE), False)
    assert (replays["norms"], replays["in_place"]) == (2, 0)


@pytest.mark.parametrize("by_mode", [False, True])
def test_outputs_that_a_tool_collects_are_not_overwritten(by_mode):
    class Collecting(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, arguments=(), keywords=None):
            return (collect if function is convolve else function)(*arguments, **keywords or {})

    def collect(*arguments):
        seen.append((z := convolve(*arguments), z.clone()))
        return z

    model, x, seen, convolve = nk.convert(Block().double().eval()), images(), [], F.conv2d
    with torch.no_grad():
        for _ in range(WARM):
            model(x)
        with Collecting() if by_mode else mock.patch.object(F, "conv2d", collect):
            for _ in range(2 * WARM):
                model(x)
    assert seen and all(torch.equal(*both) for both in seen)


def test_replays_keep_no_tensor_alive_and_are_not_copied(replays):
    model = nk.convert(Block().double())
    size = len(pickle.dumps(model))
    gc.disable()
    try:
        for _ in range(WARM):
            x = images()
            references = [weakref.ref(tensor) for tensor in (x, model(x))]
            del x
            assert not any(reference() is not None for reference in references)
        old, model.bn.weight = weakref.ref(model.bn.weight), nn.Parameter(model.bn.weight.detach())
        assert old() is None
    finally:
        gc.enable()
    assert replays["blocks"] == 1 and abs(len(pickle.dumps(model)) - size) < 50
    twin, count = copy.deepcopy(model), model.bn.num_batches_tracked.item()
    twin(images())
    assert (model.bn.num_batches_tracked, twin.bn.num_batches_tracked) == (count, count + 1)


def test_a_replaced_submodule_is_freed():
    model = nk.convert(Block().double())
    for training in (False, True):
        for _ in range(WARM):
            model.train(training)(images())
    old, model.side = weakref.ref(model.side), copy.deepcopy(model.side)
    model(images())
    gc.collect()
    assert old() is None


def test_a_freed_parameter_is_refused(replays):
    model = nk.convert(Block().double())
    for _ in range(WARM):
        model(images())
    model.other.weight.untyped_storage().resize_(8)
    with pytest.raises(RuntimeError, match="freed"):
        model(images())


@pytest.mark.parametrize("broken", ["conv", "side", "other"])
def test_an_error_midway_leaves_the_statistics_as_pytorch_does(broken, replays):
    original = Block().double()
    models, x = (nk.convert(copy.deepcopy(original)), original), images()
    for model in models:
        for _ in range(WARM):
            model(x)
        weight = getattr(model, broken).weight
        weight.data = weight.data.float()
        with pytest.raises(RuntimeError):
            model(x)
    assert replays["blocks"] == 2
    for state in (states := [model.state_dict() for model in models]):
        del state["other.num_batches_tracked"]  # PyTorch counts a batch that it then refuses
    torch.testing.assert_close(*states)


def test_a_subclass_that_only_builds_a_layer_is_replayed(replays):
    class Pointwise(nn.Conv2d):
        width: int = 4

        def __init__(self):
            super().__init__(self.width, self.width, 1)
            self.role = "shortcut"

    model = Block()
    model.side = Pointwise()
    assert_alike(pair(model), images(), True)
    assert replays["blocks"] == 1


class Inverted(Block):
    """Ends with a norm, as MobileNet's blocks do."""

    def forward(self, x):
        out = self.other(self.side(self.relu(self.bn(self.conv(x)))))
        return out + self.conv(x)


class Chain(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks, self.act = nn.ModuleList([Inverted(), Inverted()]), nn.ReLU()

    def forward(self, x):
        return self.act(self.blocks[1](self.blocks[0](x)))


@pytest.mark.parametrize("training", [True, False])
def test_blocks_that_hand_on_a_deferred_norm_are_replayed_with_the_same_fusions(training, replays, fusions):
    models, x = [model.train(training) for model in pair(Chain())], images()
    assert_alike(models, x, training, calls=1)
    at_first = list(fusions)
    assert_alike(models, x, training, calls=WARM - 1)
    assert replays["blocks"] == 2 and len(at_first) == 4 and fusions == at_first * WARM


def test_an_error_in_such_a_block_leaves_the_statistics_as_pytorch_does(replays):
    models, x = pair(Chain()), images()
    for model in models:
        for _ in range(WARM):
            model(x)
        outcomes = [mock.DEFAULT] * 5 + [RuntimeError]  # once the last norm is deferred
        convolve = functools.partialmethod(mock.Mock(wraps=nn.Conv2d._conv_forward, side_effect=outcomes))
        with mock.patch.object(nn.Conv2d, "_conv_forward", convolve), pytest.raises(RuntimeError):
            model(x)
    assert replays["blocks"] == 4
    torch.testing.assert_close(*[model.state_dict() for model in models])


def check_programs(seeds, folder, writer, replays):
    for seed in seeds:
        *models, x = straight_program(seed, folder, writer)
        for flag in (True, False):
            for model in models:
                model.flag = flag
            assert_alike(models, x, with_gradients=models[0].training or seed % 2 == 0)
    assert replays["norms"] > len(seeds) and replays["in_place"]


@pytest.mark.parametrize("writer", [StraightWriter, ChainWriter])
def test_programs(writer, tmp_path, replays):
    check_programs(range(40), tmp_path, writer, replays)


@pytest.mark.slow
@pytest.mark.parametrize("writer", [StraightWriter, ChainWriter])
def test_a_thousand_programs(writer, tmp_path, replays):
    check_programs(range(100, 1100), tmp_path, writer, replays)
