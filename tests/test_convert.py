"""`convert` never changes the function, fuses what it says it does, and leaves the model as usable as it was."""

import copy
import inspect
import io
import pickle
import pickletools

import pytest
import timm
import torch
import torchvision
from models import Block, assert_same, images, pair
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import normkit.torch as nk

FORWARDS = []


def fuses(*expected):
    return lambda forward: FORWARDS.append(pytest.param(forward, expected, id=forward.__name__))


@fuses("add + relu")
def method_on_a_sum(self, x):
    return (x + self.bn(self.conv(x))).relu()


@fuses("leaky_relu", "gelu")
def functions_inside_an_expression(self, x):
    return torch.cat([F.leaky_relu(self.bn(x), 0.3), 2 * F.gelu(self.other(x))]).flatten(1)


@fuses("add")
def conditional_expression(self, x):
    y = self.bn(x)
    return x + y if self.relu.inplace else y


@fuses("gelu_tanh")
def tanh_approximation(self, x):
    return F.gelu(self.bn(x), approximate="tanh")


@fuses("")
def used_twice(self, x):
    y = self.bn(x)
    return F.relu(y) + y


@fuses("")
def alias_sees_the_change_in_place(self, x):
    y = self.bn(x)
    alias = y
    y = self.relu(y)
    return alias, y


@fuses("")
def added_in_place_to_the_input(self, x):
    x += self.bn(self.conv(x.clone()))
    return x


@fuses("")
def input_changed_before_the_activation(self, x):
    with torch.no_grad():
        y = self.bn(x)
        x *= 2
        y = F.relu(y)
    return self.conv(y)


@fuses("add")
def shortcut_changed_before_the_activation(self, x):
    shortcut = self.side(x)
    y = self.bn(self.conv(x)) + shortcut
    shortcut = self.relu(shortcut)
    return F.relu(y), shortcut


@fuses("", "modulation + relu")
def broadcast_sum(self, x):
    shift = x.mean((2, 3), keepdim=True)
    return self.relu(self.bn(x) + shift)


@fuses("")
def sum_with_a_number(self, x):
    return F.relu(1 + self.bn(x))


@fuses("", "add")
def one_layer_twice(self, x):
    first = self.bn(self.conv(x))
    second = self.bn(self.side(x))
    return first + second


@fuses("relu", "")
def result_unused(self, x):
    unused = self.other(x)  # noqa: F841
    return self.relu(self.bn(x))


@fuses("")
def statistics_read_in_between(self, x):
    y = self.bn(x)
    if self.bn.num_batches_tracked > 0:
        return F.relu(y)
    return F.silu(y)


@fuses("")
def grad_mode_changes(self, x):
    with torch.no_grad():
        y = self.bn(self.conv(x))
    return F.relu(y) + self.side(x)


@fuses("relu", "relu")
def loop_over_layers(self, x):
    for layer in (self.bn, self.relu, self.conv, self.other, self.relu):
        x = layer(x)
    return x


@fuses("", "relu")
def captured_by_a_closure(self, x):
    y = self.bn(x)
    scale = lambda: y.mean()  # noqa: E731
    return self.relu(self.other(x)) * scale()


@fuses("relu")
def branch_on_data(self, x, unused=None, *, flag=True):
    if isinstance(x, torch.Tensor) and x.shape[1] == 4 and x.abs().sum() > 0 and flag:
        return self.relu(self.bn(x))
    raise ValueError


@fuses("relu", "")
def assignments_inside_expressions(self, x):
    if (conv := self.conv) is not None:
        x = self.relu(self.bn(conv(x)))
    return F.relu(y := self.other(x)) + y


@fuses("", "")
def argument_assigned_inside_an_expression(self, x):
    return self.other(x) * F.relu(x := self.bn(x)).sin().add(x)


@fuses("", "relu")
def other_statements(self, x):
    y = self.bn(x)
    try:
        y = y * 2
        y -= 1
    finally:
        self.seen = y.shape
    while y.dim() < 5:
        y = F.relu(self.other(y))[None]
    return y


@fuses("", "")
def break_before_a_reassignment(self, x):
    for place, norm in enumerate((self.bn, self.other, self.bn)):
        h = torch.relu(x)
        if place == 2:
            break
        x = norm(h)
    return x


@fuses("", "add")
def tied_statistics(self, x):
    self.other.running_mean = self.bn.running_mean
    return self.bn(x) + self.other(self.conv(x))


@pytest.mark.parametrize(("forward", "expected"), FORWARDS)
def test_forwards(forward, expected, fusions):
    converted, original = pair(type("Custom", (Block,), {"forward": forward})())
    assert_same(converted, original, images(), modes=[True, True])
    assert tuple(fusions) == 2 * expected
    assert_same(converted, original, images(), modes=[False])


def test_the_model_keeps_its_identity():
    model = Block()
    parameters, layer, keys = list(model.parameters()), model.bn, list(model.state_dict())
    assert nk.convert(model) is model and type(model) is Block and model.bn is layer
    assert all(a is b for a, b in zip(parameters, model.parameters(), strict=True))
    assert list(model.state_dict()) == keys and list(inspect.signature(model.forward).parameters) == ["x"]
    before = nk.explain(model)
    assert nk.explain(nk.convert(model)) == before


def hooked(name):
    return lambda model: getattr(model, name).register_forward_hook(lambda module, inputs, output: output * 2)


@pytest.mark.parametrize(
    "change",
    [
        hooked("bn"),
        hooked("relu"),
        hooked("side"),
        lambda model: model.relu.register_forward_pre_hook(lambda module, inputs: inputs[0] - 1),
        lambda model: setattr(model.drop, "p", 0.5),
        lambda model: setattr(model, "relu", nn.Tanh()),
        lambda model: setattr(model, "bn", nn.GroupNorm(2, 4).double()),
        lambda model: setattr(model.relu, "forward", torch.sin),
        lambda model: setattr(model.bn, "eps", 0.5),
        lambda model: model.bn.requires_grad_(False),
    ],
)
@pytest.mark.parametrize("before", [False, True])
def test_changes_before_or_after_conversion(change, before):
    converted, original = pair(Block())
    change(original)
    change(nk.revert(converted) if before else converted)
    assert_same(nk.convert(converted) if before else converted, original, images())


def test_global_hooks_see_every_module():
    seen, model = [], nk.convert(Block())
    with nn.modules.module.register_module_forward_hook(lambda module, inputs, output: seen.append(module)):
        model(images().float())
    assert set(seen) == set(model.modules())


def through_torch_save(model):
    file = io.BytesIO()
    torch.save(model, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("clone", [copy.deepcopy, through_torch_save])
@pytest.mark.parametrize("make", [torchvision.models.resnet18, lambda: timm.create_model("mobilenetv3_small_050")])
def test_copies_are_converted_and_independent(clone, make):
    converted, original = pair(make())
    twin = clone(converted)
    assert nk.explain(twin) == nk.explain(converted)
    assert_same(twin, original, images(4, 3, 33, 33), modes=[True])
    assert not any(value for name, value in converted.state_dict().items() if name.endswith("tracked"))


@pytest.mark.parametrize("clone", [copy.copy, lambda model: model._replicate_for_data_parallel()])
def test_shallow_copies_run_on_their_own_attributes(clone):
    twin = clone(nk.convert(Block()))
    assert twin.forward.__self__ is twin


def test_taking_a_model_apart():
    from torchvision.models._utils import IntermediateLayerGetter
    from torchvision.models.feature_extraction import create_feature_extractor, get_graph_node_names

    converted, original = pair(torchvision.models.resnet18())
    assert get_graph_node_names(converted) == get_graph_node_names(original)
    for take in (
        torch.fx.symbolic_trace,
        lambda model: create_feature_extractor(model, ["bn1", "layer1.0.bn2", "layer2.0.add"]),
        lambda model: IntermediateLayerGetter(model, {"bn1": "a", "layer2": "b"}),
        lambda model: nn.Sequential(*model.children())[:6],
    ):
        assert_same(take(converted), take(original), images(2, 3, 32, 32))
    assert_same(nk.convert(torch.fx.symbolic_trace(copy.deepcopy(original))), original, images(2, 3, 40, 40))


class WithRelu(nn.BatchNorm2d):
    def forward(self, x):
        return super().forward(x).relu()


class Scaled(nn.LayerNorm):
    def forward(self, x):
        return super().forward(x) * 2


class OwnGhost(nn.BatchNorm2d):
    ghost_size = 2

    def forward(self, x):
        return torch.cat(list(map(super().forward, x.split(self.ghost_size))))


class OwnFormula(nn.BatchNorm2d):
    def forward(self, x):
        return x * self.weight[:, None, None]


def test_subclasses():
    shared = nn.BatchNorm2d(4)
    layers = (
        WithRelu(4),
        OwnGhost(4),
        OwnFormula(4),
        shared,
        nn.ReLU(),
        shared,
        Scaled(6),
        timm.layers.LayerNorm2d(4),
        nn.GELU(),
    )
    converted, original = pair(nn.Sequential(*layers))
    assert_same(pickle.loads(pickle.dumps(converted)), original, images())
    rows = nk.explain(converted)
    assert type(converted[0]) is WithRelu and rows[0].fused == "relu"
    assert "its own ghost_size" in rows[1].note and "forward of its own" in rows[2].note
    assert_same(torch.fx.symbolic_trace(converted[6:]), original[6:], images())
    with pytest.raises(ValueError, match="layer '1' cannot take these options"):
        nk.convert(original, sync=True)
    assert type(original[0]) is WithRelu


def test_lazy_layers():
    def make():
        return nn.Sequential(nn.LazyBatchNorm2d(dtype=torch.float64), nn.ReLU())

    converted = nk.convert(make(), allow_single=True)
    assert_same(converted, make(), images())
    assert type(converted[0]) is nn.BatchNorm2d and converted[0].allow_single and nk.explain(converted)[0].fused


@pytest.mark.parametrize("eps", [0.0, 1e-5])
def test_frozen_classes(eps):
    from transformers.models.detr.modeling_detr import DetrFrozenBatchNorm2d

    layers = [torchvision.ops.FrozenBatchNorm2d(4, eps), nn.ReLU(), timm.layers.norm_act.FrozenBatchNormAct2d(4, eps)]
    converted, original = pair(nn.Sequential(nn.Conv2d(4, 4, 1), *layers, DetrFrozenBatchNorm2d(4), nn.SiLU()))
    assert_same(converted, original, images())
    assert [row.fused for row in nk.explain(converted)] == ["relu", "relu", "silu"]
    with torch.autocast("cpu", torch.bfloat16):
        x = images().float()
        torch.testing.assert_close(converted.float()(x), original.float()(x))


def test_code_without_source_is_left_alone_with_the_reason():
    namespace = {}
    exec("def forward(self, x): return self.relu(self.bn(x))", namespace)
    converted, original = pair(type("Typed", (Block,), {"forward": namespace["forward"]})())
    assert_same(converted, original, images())
    assert "source cannot be read" in nk.explain(converted)[0].note


def test_source_edited_since_import_is_not_trusted(tmp_path):
    path, namespace = tmp_path / "edited.py", {}
    path.write_text("def forward(self, x):\n    return self.relu(self.other(x))\n")
    exec(compile(path.read_text().replace("other", "bn"), str(path), "exec"), namespace)
    converted, original = pair(type("Edited", (Block,), {"forward": namespace["forward"]})())
    assert_same(converted, original, images())
    assert "differs from the running code" in nk.explain(converted)[0].note


def test_strides_are_those_of_pytorch():
    converted, original = pair(nn.Sequential(nn.BatchNorm1d(4), nn.ReLU()))
    x = images(3, 5, 4).transpose(1, 2)
    assert converted(x).stride() == original(x).stride()
    converted, original = pair(nn.LayerNorm(6))
    x = images().contiguous(memory_format=torch.channels_last)
    assert converted(x).stride() == original(x).stride()


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(reentrant):
    converted, original = pair(Block())
    x = images().requires_grad_()
    checkpoint(converted, x, use_reentrant=reentrant).square().sum().backward()
    original(x).square().sum().backward()
    torch.testing.assert_close(converted.conv.weight.grad, original.conv.weight.grad)
    torch.testing.assert_close(converted.state_dict(), original.state_dict())


def test_convert_sync_batchnorm_keeps_the_activation():
    converted, original = pair(Block())
    assert_same(nn.SyncBatchNorm.convert_sync_batchnorm(converted), original, images())


def test_fuse_false_and_options(fusions):
    model = nk.convert(nn.Sequential(Block(), timm.layers.BatchNormAct2d(4)), fuse=False, ghost_size=2)
    assert model(images().float()).min() == 0
    assert fusions == ["", "", ""] and model[0].bn.ghost_size == model[1].ghost_size == 2
    with pytest.raises(TypeError, match="ghost"):
        nk.convert(Block(), ghost=2)


def test_revert_leaves_nothing():
    converted, original = pair(
        nn.Sequential(Block(), WithRelu(4), timm.layers.BatchNormAct2d(4)), sync=True, renorm=(2, 2)
    )
    reverted = nk.revert(nk.freeze(converted, affine=False))
    assert not any("normkit" in str(value) for _, value, _ in pickletools.genops(pickle.dumps(reverted)))
    for ours, theirs in zip(reverted.modules(), original.modules(), strict=True):
        assert type(ours) is type(theirs) and set(vars(ours)) == set(vars(theirs))
    assert_same(reverted, original, images())


def test_save_pretrained(tmp_path):
    from transformers import ResNetConfig, ResNetModel

    converted, original = pair(ResNetModel(ResNetConfig(depths=[1], hidden_sizes=[16], embedding_size=8)))
    converted.save_pretrained(tmp_path)
    assert_same(ResNetModel.from_pretrained(tmp_path).double(), original, images(2, 3, 16, 16))


@pytest.mark.parametrize("activation", [nn.ReLU, nn.ReLU6, nn.LeakyReLU, nn.SiLU, nn.GELU, nn.Hardswish])
def test_inference_on_small_inputs_stays_accurate_when_the_statistics_move(activation):
    converted, original = pair(nn.Sequential(nn.BatchNorm2d(4, momentum=1), activation(), Block()))
    converted.float()
    for mean, update in ((0, None), (1e5, "by training"), (0, "by hand"), (1e5, "by hand")):
        x = (images() * 4 + mean).float()
        with torch.no_grad():
            if update == "by training":
                converted.train()(x)
            elif update:
                converted[0].running_mean.fill_(mean)
            original.load_state_dict(converted.state_dict())
            for _ in range(2):
                torch.testing.assert_close(
                    converted.eval()(x).double(), original.eval()(x.double()), rtol=1e-5, atol=2e-5
                )


def test_a_layer_left_for_a_bad_setting_is_named():
    with pytest.warns(UserWarning, match="left '1': eps"):
        nk.convert(nn.Sequential(nn.LayerNorm(3), nn.LayerNorm(3, eps=-5)))
