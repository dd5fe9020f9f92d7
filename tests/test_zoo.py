"""Outputs, gradients and running statistics of real architectures, before and after `convert`, in float64."""

import copy

import pytest
import timm
import torch
from models import assert_same, randomized
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only
from zoo import ZOO

import normkit.torch as nk
from normkit.torch._tools.batches import tensors_in

QUICK = {
    "resnet18",
    "mobilenet_v3",
    "unet",
    "timm_seresnet",
    "timm_convnext",
    "hf_resnet",
    "bert",
    "wav2vec2_conformer",
}
MODES = (True, True, True, False, False, False)  # a block is recorded in its second call, and replayed in its third
FUSABLE = {"relu", "relu6", "hardtanh", "leaky_relu", "silu", "gelu", "hardswish", "add"}


def assert_converts(original, batch, prepare=lambda converted: None):
    converted = nk.convert(copy.deepcopy(original))
    prepare(converted)
    batch = tree_map_only(torch.Tensor, lambda t: t.double() if t.is_floating_point() else t, batch)
    arguments, keywords = ((), batch) if isinstance(batch, dict) else (batch, {})
    assert_same(converted, original, *arguments, tolerance=1e-6, modes=MODES, **keywords)


@pytest.mark.parametrize("name", [pytest.param(name, marks=[] if name in QUICK else pytest.mark.slow) for name in ZOO])
def test_architecture(name):
    build, batch = ZOO[name]
    model = build().double()
    assert_converts(model if "/" in name else randomized(model), batch(4))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["unet", "bert", "timm_convnext", "timm_vit", "timm_mobilevit", "shufflenet_v2"])
def test_architecture_compiles_to_one_graph(name):
    build, batch = ZOO[name]
    torch.compiler.reset()
    assert_converts(
        randomized(build().double()), batch(4), lambda model: model.compile(backend="eager", fullgraph=True)
    )


class Followers(TorchFunctionMode):
    """Counts the activations and additions that PyTorch runs straight on a BatchNorm's output."""

    def __init__(self, model):
        self.count, self.outputs = 0, {}
        for module in model.modules():
            if "BatchNorm" in type(module).__name__ and not hasattr(module, "act"):
                module.register_forward_hook(lambda module, inputs, output: self.outputs.update({id(output): output}))

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        name = getattr(function, "__name__", "").strip("_").removeprefix("i").removeprefix("r")
        name = {"elu": "relu", "elu6": "relu6"}.get(name, name)
        result = function(*arguments, **keywords or {})
        if not isinstance(result, torch.Tensor) or name.startswith("dropout"):
            return result
        direct = [self.outputs.pop(id(t)) for t in tensors_in(arguments) if id(t) in self.outputs]
        self.count += bool(direct) and name in FUSABLE
        if name == "batch_norm" or (direct and name == "add"):
            self.outputs[id(result)] = result
        return result


@pytest.mark.slow
def test_share_of_followers_that_are_fused(monkeypatch):
    from normkit.torch._run.plan import Plan

    forward, fused, followers = Plan.forward, {}, {}

    def counting(plan, call, *others, **keywords):
        fused[name] += (call.norm.kind == "batch") * ((call.norm.activation is not None) + (call.residual is not None))
        return forward(plan, call, *others, **keywords)

    monkeypatch.setattr(Plan, "forward", counting)
    for name, (build, batch) in ZOO.items():
        model, inputs, fused[name] = build().eval(), batch(2), 0
        arguments, keywords = ((), inputs) if isinstance(inputs, dict) else (inputs, {})
        nk.convert(copy.deepcopy(model))(*arguments, **keywords)
        with Followers(model) as watcher:
            model(*arguments, **keywords)
        followers[name] = watcher.count
    print({name: (fused[name], count) for name, count in followers.items() if fused[name] != count})
    print(f"{sum(fused.values())} of {sum(followers.values())} fused")
    assert 0.95 <= sum(fused.values()) / sum(followers.values()) <= 1


def smallest_of_family(family):
    def size(name):
        try:
            with torch.device("meta"):
                return sum(parameter.numel() for parameter in timm.create_model(name).parameters())
        except (NotImplementedError, RuntimeError):  # its constructor needs real values
            return 1e8

    names = timm.list_models(module=family)
    hints = ("test", "atto", "pico", "nano", "xxs", "tiny", "small", "_s", "0", "18")
    return min(sorted(names, key=lambda name: [hint not in name for hint in hints])[:6], key=size)


@pytest.mark.slow
@pytest.mark.parametrize("family", [family for family in timm.list_modules() if timm.list_models(module=family)])
def test_timm_family(family):
    model = timm.create_model(smallest_of_family(family))
    if sum(parameter.numel() for parameter in model.parameters()) > 1.2e8:
        pytest.skip("its smallest model is too large to train twice in float64")
    channels, size, _ = model.default_cfg["input_size"]
    with torch.no_grad():
        for trial in (128, size):
            try:
                model.eval()(torch.zeros(1, channels, trial, trial))
                break
            except (AssertionError, RuntimeError, ValueError, IndexError):
                continue
    model, x = randomized(model.double()), torch.randn(2, channels, trial, trial)
    if family == "inception_v3":
        # With random statistics its activations explode in eval mode, and PyTorch's own gradients move with rounding.
        nk.recalibrate(model, [x.double()])
    assert_converts(model, (x,))
