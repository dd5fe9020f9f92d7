"""Other libraries' norms are taken by what they compute, and blocks are fused through their decorators."""

import collections
import contextlib
import copy
import functools
import math
import pickle
from types import SimpleNamespace

import numpy as np
import pytest
import timm
import torch
import transformers
from models import assert_all_near, assert_same, images, pair, results
from torch import nn
from torch.nn import functional as F
from torch.utils.flop_counter import FlopCounterMode

import normkit.torch as nk
from normkit._backends.cpu import tuning

WIDTH = 6


@pytest.fixture(autouse=True)
def at_any_size(monkeypatch):
    monkeypatch.setattr(tuning, "INFERENCE_FROM", dict.fromkeys(tuning.INFERENCE_FROM, 0))


def rms(x, axis=-1, eps=1e-5):
    return x * torch.rsqrt(x.pow(2).mean(axis, keepdim=True) + eps)


def standardized(x, axis=-1, eps=1e-5):
    return rms(x - x.mean(axis, keepdim=True), axis, eps)


class Written(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.rand(WIDTH)), nn.Parameter(torch.rand(WIDTH))
        self.eps, self.groups = 1e-3, 2


def written(forward):
    return type("HomemadeNorm", (Written,), {"forward": forward})()


class StraightThrough(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-5))
    backward = staticmethod(lambda ctx, dy: dy)


def remembering(self, x):
    self.latest = x
    return rms(x)


NORMS = {
    "rounded before the weight": lambda self, x: self.weight * rms(x.float(), eps=self.eps).to(x.dtype),
    "1 + weight": lambda self, x: (rms(x.float()) * (1.0 + self.weight.float())).type_as(x),
    "no weight": lambda self, x: rms(x, eps=1e-12),
    "layer": lambda self, x: standardized(x, eps=self.eps) * self.weight + self.bias,
    "by var": lambda self, x: (
        (x - x.mean(-1, True)) / (x.var(-1, unbiased=False, keepdim=True) + 0.1).sqrt() + self.bias
    ),
    "length": lambda self, x: x * torch.rsqrt(x.pow(2).sum(-1, keepdim=True) + self.eps),
    "channels": lambda self, x: self.weight[:, None, None] * standardized(x, 1) + self.bias[:, None, None],
    "channels, permuted": lambda self, x: F.layer_norm(x.permute(0, 2, 3, 1), [WIDTH], self.weight).permute(0, 3, 1, 2),
    "normalize": lambda self, x: F.normalize(x, dim=1) * WIDTH**0.5 * self.weight.view(-1, 1, 1) + 0.0,
    "group": lambda self, x: (
        standardized(x.reshape(len(x), self.groups, -1)).view(x.shape) * self.weight.view(-1, 1, 1)
    ),
    "root mean square of each map": lambda self, x: rms(x, (2, 3)) * self.weight.view(-1, 1, 1),
    "groups of a row": lambda self, x: rms(x.unflatten(-1, (self.groups, -1))).flatten(-2) * self.weight,
}
OTHERS = {
    "unbiased": lambda self, x: (x - x.mean(-1, keepdim=True)) / (x.var(-1, keepdim=True) + 1e-5).sqrt(),
    "eps outside the root": lambda self, x: x / (x.pow(2).mean(-1, keepdim=True).sqrt() + 1e-6),
    "clamped": lambda self, x: rms(x).clamp(max=1e4),
    "over the batch": lambda self, x: standardized(x, 0),
    "detached": lambda self, x: x * torch.rsqrt(x.detach().pow(2).mean(-1, keepdim=True) + 1e-5),
    "another gradient": lambda self, x: StraightThrough.apply(x) if torch.rsqrt else x.mean(),
    "weight first": lambda self, x: rms(x * self.weight),
    "squared weight": lambda self, x: rms(x) * self.weight**2,
    "in place": lambda self, x: x.mul_(torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-5)),
    "noisy": lambda self, x: rms(x) + 1e-9 * torch.randn_like(x),
    "remembering": remembering,
    "printing": lambda self, x: print(x.shape) or rms(x),
    "a global tensor": lambda self, x: rms(x) * GAINS,
}


def assert_as_the_original(converted, original, x, tolerance):
    actual, wanted = (results(model, [x]) for model in (converted, original))
    assert_all_near(actual, wanted, tolerance)
    assert actual["output 0"]._is_view() <= wanted["output 0"]._is_view()
    assert (actual["output 0"].dtype, actual["output 0"].stride()) == (
        wanted["output 0"].dtype,
        wanted["output 0"].stride(),
    )


@pytest.mark.parametrize("make", [lambda: written(NORMS["channels"]), lambda: nn.BatchNorm2d(WIDTH)])
@pytest.mark.parametrize("context", [contextlib.nullcontext, lambda: FlopCounterMode(display=False)])
def test_an_output_can_be_edited_as_the_original_can(make, context):
    x, found = images(3, WIDTH, 4, 5), []
    for model in pair(make()):
        with context():
            with torch.no_grad():
                fixed = model(x)
            y = model(x)
        fixed += torch.ones((), requires_grad=True)
        y.register_hook(found.append)
        (y.relu_() * fixed).sum().backward()
    torch.testing.assert_close(*found)


@pytest.mark.parametrize("name", NORMS)
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("types", [("float32", "float32"), ("bfloat16", "bfloat16"), ("float32", "bfloat16")])
def test_norms_are_taken(name, layout, types, fusions):
    parameters, inputs = (getattr(torch, dtype) for dtype in types)
    original = nn.Sequential(written(NORMS[name]), nn.SiLU()).to(parameters)
    converted = nk.convert(copy.deepcopy(original))
    x = (torch.randn(3, WIDTH, 4, WIDTH) + 0.5).to(inputs, memory_format=layout).requires_grad_()
    try:
        original(x)
    except RuntimeError:
        with pytest.raises(RuntimeError):
            converted(x)
        return
    assert_as_the_original(converted, original, x, 1e-4 if inputs == torch.float32 else 6e-2)
    assert nk.explain(converted)[0].fused == "silu"
    assert "silu" in fusions or (layout is torch.channels_last and name == "groups of a row")


@pytest.mark.parametrize("name", OTHERS)
def test_what_does_not_match_is_left(name):
    with pytest.warns(UserWarning, match="register_norm"):
        model = nk.convert(written(OTHERS[name]))
    assert "forward" not in vars(model) and nk.explain(model)[0].note.startswith("not converted: its forward is not")


def test_each_call_is_as_the_module_would_run_it(fusions):
    def forward(self, x, gate=None):
        y = rms(x, eps=self.eps) * self.weight if len(x) < 20 else standardized(x)
        return y if gate is None else y * gate

    converted, original = pair(written(forward))
    for change, x, more, runs in [
        (lambda model: None, images(3, 4, WIDTH), [], 1),
        (lambda model: setattr(model, "eps", 0.5), images(3, 4, WIDTH), [None], 1),
        (lambda model: None, images(3, 4, WIDTH), [2.0], 0),
        (lambda model: None, images(30, 4, WIDTH), [], 0),
        (lambda model: setattr(model, "eps", torch.tensor(0.1)), images(3, 4, WIDTH), [], 0),
    ]:
        fusions.clear()
        change(converted), change(original)
        assert_same(converted, original, x.requires_grad_(), *more, modes=[True])
        assert len(fusions) == runs


EPS, SETTINGS, TABLE, GAINS, CALLS = 1e-5, SimpleNamespace(gain=1.0), {"gain": 1.0}, torch.ones(WIDTH), []


class Helped(Written):
    tiny = 1e-5

    def helper(self, x):
        return rms(x, eps=self.tiny)


def helped(self, x):
    return self.helper(x) * getattr(self, "gain", 1.0)


def with_an_optional_child(self, x):
    return self.after(rms(x)) if hasattr(self, "after") else rms(x)


def on_each(name, value):
    return lambda patch, models: [setattr(model, name, value) for model in models]


CHANGES = {
    "a global": (lambda self, x: rms(x, eps=EPS), lambda patch, _: patch.setitem(globals(), "EPS", 0.5)),
    "a global's attribute": (
        lambda self, x: rms(x) * SETTINGS.gain,
        lambda patch, _: patch.setattr(SETTINGS, "gain", 2.0),
    ),
    "a global's item": (lambda self, x: rms(x) * TABLE["gain"], lambda patch, _: patch.setitem(TABLE, "gain", 2.0)),
    "a global function": (lambda self, x: rms(x), lambda patch, _: patch.setitem(globals(), "rms", torch.sin)),
    "a class attribute": (helped, lambda patch, _: patch.setattr(Helped, "tiny", 0.5)),
    "a new class attribute": (helped, lambda patch, _: patch.setattr(Helped, "gain", 2.0, raising=False)),
    "a method": (helped, lambda patch, _: patch.setattr(Helped, "helper", lambda self, x: x.sin())),
    "a method on the instance": (helped, on_each("helper", torch.sin)),
    "a NumPy number on the instance": (helped, on_each("tiny", np.float64(0.5))),
    "an optional attribute": (helped, on_each("gain", torch.arange(WIDTH))),
    "an optional child": (with_an_optional_child, on_each("after", nn.Tanh())),
}


@pytest.mark.parametrize("name", CHANGES)
def test_changes_to_what_a_norm_reads_are_noticed(name, fusions, monkeypatch):
    forward, change = CHANGES[name]
    models, x = pair(type("HomemadeNorm", (Helped,), {"forward": forward})()), images().requires_grad_()
    assert_same(*models, x, modes=[True])
    assert len(fusions) == 1
    change(monkeypatch, models)
    assert_same(*models, x, modes=[True])
    assert len(fusions) == 1


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x: rms(x) * x.shape[1] ** -0.5,
        lambda self, x: rms(x) * math.log(len(x)),
        lambda self, x: rms(x, eps=0.01 * x.shape[1]),
        lambda self, x: rms(x, -1 if x.shape[1] < 5 else 1),
    ],
)
def test_numbers_and_axes_that_depend_on_the_size(forward):
    assert_same(*pair(written(forward)), images(4, 7, WIDTH).requires_grad_(), modes=[True])


def test_reading_a_forward_builds_nothing():
    class OnDemand(collections.OrderedDict):
        def __getitem__(self, name):
            pytest.fail("convert looked a value up")

    table = OnDemand(relu=nn.ReLU)
    model = nn.Sequential(written(lambda self, x: table["relu"]()(x)), nn.LayerNorm(WIDTH))
    assert "forward" not in vars(nk.convert(model)[0])


def test_a_norm_keeps_its_side_effects():
    model, x = nk.convert(written(lambda self, x: CALLS.append(1) or rms(x))), torch.randn(4, 7, WIDTH)
    model(x)
    CALLS.clear()
    model(x)
    assert CALLS == [1]


@pytest.mark.parametrize("name", ["rounded before the weight", "1 + weight", "channels"])
def test_the_input_may_be_overwritten_where_the_module_does_not_save_it(name):
    original, found = written(NORMS[name]).bfloat16(), []
    for model in (nk.convert(copy.deepcopy(original)), original):
        torch.manual_seed(0)
        leaf = torch.randn(3, WIDTH, 4, WIDTH).bfloat16().requires_grad_()
        x = leaf * 1
        x += model(x)
        (dx,) = torch.autograd.grad(x.float().sin().sum(), leaf, create_graph=True)
        found.append({"output": dx, "output again": torch.autograd.grad(dx.float().square().sum(), leaf)[0]})
    assert_all_near(*found, 0.1)


class Exponential(Written):
    def forward(self, x):
        return rms(x) * self.weight.exp()


def test_a_registered_norm(fusions):
    @nk.register_norm(Exponential)
    def run(layer, x, **fused):
        return nk.functional.rms_norm(x, x.shape[-1:], layer.weight.exp(), 1e-5, **fused)

    converted, original = pair(nn.Sequential(Exponential(), nn.SiLU()))
    assert_same(pickle.loads(pickle.dumps(converted)), original, images(), modes=[True])
    assert fusions == ["silu"] == [row.fused for row in nk.explain(converted)]
    with pytest.raises(TypeError, match="MyNorm"):
        nk.register_norm(run)


def logged(function):
    @functools.wraps(function)
    def wrapper(self, *arguments, **keywords):
        self.calls = [*getattr(self, "calls", []), function.__code__.co_varnames[:3]]
        return function(self, *arguments, **keywords) * 2

    return wrapper


def unnamed(function):
    return lambda self, x: function(self, x) + 1


class Plain(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)

    def forward(self, x, shift=3, *, power=1):
        return F.silu(self.norm(x)) ** power + shift


@pytest.mark.parametrize(
    "decorate", [logged, unnamed, torch.autocast("cpu", enabled=False), lambda f: logged(logged(f))]
)
def test_decorators_are_kept_and_fused_through(decorate, fusions):
    converted, original = pair(type("Decorated", (Plain,), {"forward": decorate(Plain.forward)})())
    assert_same(converted, original, images(), modes=[True])
    assert fusions == ["silu"] == [row.fused for row in nk.explain(converted)]
    assert getattr(converted, "calls", None) == getattr(original, "calls", None)


def test_a_forward_that_was_wrapped_before_is_fused_through(fusions):
    model, x = Plain().double(), images()
    inner, wanted = model.forward, model(x) * 2
    model.forward = functools.wraps(inner)(lambda x: inner(x) * 2)
    torch.testing.assert_close(nk.convert(model)(x), wanted)
    assert fusions == ["silu"] == [row.fused for row in nk.explain(model)]
    torch.testing.assert_close(nk.revert(model)(x), wanted)
    assert fusions == ["silu"]


SMALL = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32, "vocab_size": 50}
DECODER = SMALL | {"num_key_value_heads": 2, "head_dim": 8}
MODELS = {
    "llama": (DECODER, {"sum": 2}),
    "qwen3": (DECODER, {"sum": 2}),
    "gemma3_text": (DECODER, {"add": 4}),
    "bert": (SMALL, {"sum": 4}),
    "t5": ({"d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 2, "num_heads": 2, "vocab_size": 50}, {}),
}


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("checkpointing", [False, True])
def test_transformers(name, checkpointing, fusions):
    options, expected = MODELS[name]
    original = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(name, **options)).train()
    if checkpointing:
        original.gradient_checkpointing_enable()
    converted, tokens = nk.convert(copy.deepcopy(original)), torch.randint(1, 50, (2, 9))
    inputs = {"input_ids": tokens, "use_cache": False} | ({"decoder_input_ids": tokens} if name == "t5" else {})
    converted(**inputs)
    rows = nk.explain(converted)
    # BERT's embeddings add terms of two shapes, which `explain` cannot know.
    assert sorted(fusions) == sorted(row.fused * (row.layer != "embeddings.LayerNorm") for row in rows)
    assert all(fusions.count(fused) == count for fused, count in expected.items())
    actual, wanted = (results(model, inputs) for model in (converted, original))
    assert_all_near(actual, wanted, 2e-4)


def test_gradients_of_hidden_states_are_whole():
    """A sum that the program can see is not fused, as its gradient would lack the part through the norm."""
    models, found = pair(timm.create_model("test_vit", img_size=32)), []
    for model in models:
        torch.manual_seed(0)
        seen = []
        model.blocks[1].register_forward_pre_hook(lambda module, inputs, seen=seen: seen.append(inputs[0]))
        found.append(torch.autograd.grad(model(images(2, 3, 32, 32)).sum(), seen))
    torch.testing.assert_close(*found)
    assert "sum" in nk.explain(models[0])[1].fused


@pytest.mark.parametrize("inside", [False, True])
def test_a_norm_stays_converted_when_a_library_deletes_its_forward(inside):
    norm = written(NORMS["no weight"])
    model, x = nk.convert(nn.Sequential(norm, nn.SiLU()) if inside else norm), torch.randn(3, WIDTH, requires_grad=True)
    del norm.forward
    assert type(model(x).grad_fn).__name__ == "NormalizeBackward"
    del norm.forward
    assert "not converted" not in nk.explain(model)[0].note
    assert vars(nk.revert(norm)).keys() == vars(written(NORMS["no weight"])).keys()
