"""Programs that patch PyTorch's functions and classes, or watch them through a function mode."""

import collections
import contextlib
import functools
from types import MethodType
from unittest import mock

import joint
import pytest
import timm
import torch
import torchvision
from models import Block, assert_all_near, assert_same, images, pair
from processes import python
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

import normkit.torch as nk

WARM = (True, True, True, False, False, False)  # enough calls for replays


class RMS(nn.Module):
    def forward(self, x):
        return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6)


class Everything(Block):
    def __init__(self):
        super().__init__()
        self.unit = nn.Sequential(nn.BatchNorm2d(4), nn.Identity(), timm.layers.DropPath(), timm.layers.GELU())
        self.joined = nn.Sequential(nn.Conv2d(4, 8, 1), joint.Tail(8, 24, nn.ReLU6), joint.stem(24))
        norms = nn.GroupNorm(2, 4), nn.InstanceNorm2d(4), nn.LayerNorm(6), nn.RMSNorm(6), RMS()
        others = timm.layers.BatchNormAct2d(4), timm.layers.LayerNorm2d(4), torchvision.ops.FrozenBatchNorm2d(4)
        self.norms = nn.ModuleList([*norms, *others])

    def forward(self, x):
        out = self.drop(self.bn(self.conv(x)))
        out += x
        out = self.unit(self.relu(out))
        last = (self.other(out) + x).relu()
        return torch.cat([y.flatten() for y in (last, self.joined(x), *[norm(out + x) for norm in self.norms])])


def bent(function):
    @functools.wraps(function)
    def wrapper(*arguments, **keywords):
        return function(*arguments, **keywords).sin() + 2 if function.__name__[:2] != "__" else arguments[0].sin()

    return wrapper


class Bending(TorchFunctionMode):
    def __init__(self, function=None):
        self.function, self.calls = function, collections.Counter()

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        self.calls[function] += 1
        return (bent(function) if function is self.function else function)(*arguments, **keywords or {})


FUNCTIONS = [
    *[(F, name) for name in ("relu", "hardtanh", "gelu", "dropout", "conv2d", "max_pool2d")],
    *[(F, f"{kind}_norm") for kind in ("batch", "instance", "group", "layer", "rms")],
    *[(torch, name) for name in ("relu_", "batch_norm", "layer_norm", "rsqrt")],
    (Tensor, "relu"),
]
METHODS = [
    (Tensor, "__iadd__"),
    (nn.Conv2d, "_conv_forward"),
    *[(kind, "forward") for kind in (nn.Sequential, nn.Identity, nn.Dropout, nn.ReLU, nn.Conv2d, nn.MaxPool2d)],
    *[(kind, "forward") for kind in (nn.BatchNorm2d, nn.GroupNorm, nn.LayerNorm)],
    *[(kind, "forward") for kind in (timm.layers.DropPath, timm.layers.GELU, timm.layers.BatchNormAct2d)],
]


def name_of(value):
    return getattr(value, "__name__", value)


@pytest.mark.parametrize(("owner", "name"), FUNCTIONS + METHODS, ids=name_of)
@pytest.mark.parametrize("when", ["before convert", "after some steps", "with joint steps"])
def test_patches_are_honoured(owner, name, when, monkeypatch):
    x = joint.last(images())
    taken = joint.allow_everywhere(monkeypatch) if when == "with joint steps" else None
    converted, original = pair(Everything())
    if when == "before convert":
        nk.revert(converted)
    else:
        assert_same(converted, original, x, modes=WARM)
    assert taken is None or {"covariance", "pooling"} <= set(taken)
    unpatched = original.eval()(x)
    with mock.patch.object(owner, name, bent(getattr(owner, name))):
        assert not torch.allclose(original(x), unpatched)
        assert_same(nk.convert(converted) if when == "before convert" else converted, original, x, modes=WARM)
    assert_same(converted, original, x)


@pytest.mark.parametrize(("owner", "name"), [(F, "relu"), (F, "batch_norm"), (nn.Dropout, "forward")], ids=name_of)
def test_patches_are_honoured_when_compiled(owner, name):
    torch.compiler.reset()
    (converted, original), x = pair(Block()), images()
    converted.compile(backend="eager", fullgraph=True)
    assert_same(converted, original, x, modes=[True])
    place = int(name == "forward")
    # No wrapper: a graph calls functions by name, so even a plain model would apply it twice.
    with mock.patch.object(owner, name, lambda *arguments, **keywords: arguments[place].sin()):
        assert_same(converted, original, x, modes=[True])


@pytest.mark.parametrize("name", ["functional.relu", "ReLU.forward", "Sequential.forward"])
def test_patches_from_before_the_import_are_honoured(name):
    program = f"""
import torch
torch.nn.{name} = lambda *arguments, **keywords: arguments[-1].sin()
from models import Block, assert_same, images, pair
model = Block()
model.drop = torch.nn.Sequential(model.drop)
assert_same(*pair(model), images())
print("same")
"""
    assert python(program) == "same"


def test_a_convolution_patched_on_the_instance_takes_no_joint_step(monkeypatch):
    joint.allow_everywhere(monkeypatch)
    models = pair(joint.Tail())
    for model in models:
        model.conv._conv_forward = MethodType(bent(nn.Conv2d._conv_forward), model.conv)
    assert_same(*models, joint.last(images(3, 8, 6, 6)))


def test_a_subclass_that_decorates_the_inherited_forward_keeps_its_decorator():
    class Decorated(nn.BatchNorm2d):
        forward = bent(nn.BatchNorm2d.forward)

    assert_same(*pair(nn.Sequential(Decorated(4), nn.ReLU(), nn.BatchNorm2d(4))), images())


@pytest.mark.parametrize("function", [F.relu, F.batch_norm, F.layer_norm, F.dropout, torch.rsqrt], ids=name_of)
def test_a_mode_can_change_any_function(function):
    converted, original = pair(Everything())
    assert_same(converted, original, images(), modes=WARM)
    with Bending(function) as mode:
        assert_same(converted, original, images())
    assert mode.calls[function]


def test_a_mode_can_change_a_compiled_model():
    class Softened(TorchFunctionMode):
        def __torch_function__(self, function, types, arguments=(), keywords=None):
            return F.softplus(arguments[0]) if function is F.relu else function(*arguments, **keywords or {})

    torch.compiler.reset()
    (converted, original), x = pair(Block()), images()
    converted.compile(backend="eager", fullgraph=True)
    assert_same(converted, original, x, modes=[True])
    with Softened():
        assert_same(converted, original, x, modes=[True])


@pytest.mark.parametrize("kind", [nn.BatchNorm2d, timm.layers.BatchNormAct2d])
def test_options_hold_under_a_mode(kind):
    layer, x = nk.convert(kind(4).double(), ghost_size=2), images(4, 4, 3, 3)
    with Bending():
        torch.testing.assert_close(layer(x), torch.cat([kind(4).double()(part) for part in x.split(2)]))


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_is_repeated_after_the_mode_has_ended(reentrant):
    models, x = pair(Everything()), images().requires_grad_()
    for model in models:
        with Bending():
            y = checkpoint(model, x, use_reentrant=reentrant)
        y.cos().sum().backward()
    assert_all_near(*[{n: p.grad for n, p in m.named_parameters() if p.grad is not None} for m in models], 1e-9)


@pytest.mark.parametrize("compiles", [False, True])
@pytest.mark.parametrize("context", [contextlib.nullcontext, lambda: torch.device("cpu")])
def test_a_default_device_is_no_interception(context, compiles):
    torch.compiler.reset()
    model = nk.convert(Block().double())
    if compiles:
        model.compile(backend="eager", fullgraph=True)
    with context():
        model(images().fill_(torch.nan))
    assert model.bn.running_mean.isfinite().all()  # PyTorch's would not be


def test_explain_names_what_is_patched():
    model = nk.convert(Block())
    assert "patched" not in str(nk.explain(model))
    with mock.patch.object(F, "relu", torch.tanh):
        assert "torch.nn.functional.relu" in str(nk.explain(model))
