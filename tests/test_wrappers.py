"""What other code does to a converted module's class, `forward` and pickles; and what `convert` and `explain` say."""

import copy
import functools
import inspect
import io
import logging
import pickle
import typing
import warnings
from types import MethodType

import pytest
import timm
import torch
import torchvision
from models import Block, assert_same, images, pair
from torch import nn
from torch.nn.utils import parametrize

import normkit.torch as nk


class Inheriting(nn.BatchNorm2d):
    def forward(self, x):
        return torch.cat([super(Inheriting, self).forward(part) for part in [x]]).relu()


def network():
    norms = nn.GroupNorm(2, 4), nn.InstanceNorm2d(4), nn.LayerNorm(6), nn.RMSNorm(6), nn.SyncBatchNorm(4)
    others = Inheriting(4), timm.layers.BatchNormAct2d(4), timm.layers.LayerNorm2d(4)
    return nn.Sequential(nn.Sequential(Block(), nn.BatchNorm2d(4)), nn.ReLU(), *norms, *others)


def doubled(inner, *arguments):
    return inner(*arguments) * 2


def wrap_as_a_hook_does(module):
    module.inner_forward = module.forward
    module.forward = functools.update_wrapper(functools.partial(call_inner, module), module.inner_forward)


def call_inner(module, x):
    return doubled(module.inner_forward, x)


def wrap_the_function(module):
    function = module.forward.__func__
    module.forward = MethodType(functools.wraps(function)(lambda self, x: doubled(function, self, x)), module)


def wrap_with_a_closure(module):
    module.forward = functools.wraps(module.forward)(functools.partial(doubled, module.forward))


def unwrap(module):
    module.forward = MethodType(inspect.unwrap(module.forward.__func__), module)


def pickled(model):
    return pickle.loads(pickle.dumps(model))


@pytest.mark.parametrize("options", [{}, {"sync": True, "ghost_size": 2}, {"fuse": False}])
def test_classes_names_and_signatures_stay(options):
    converted, original = pair(network(), **options)
    assert repr(converted) == repr(original)
    for ours, theirs in zip(converted.modules(), original.modules(), strict=True):
        assert type(ours) is type(theirs) and inspect.signature(ours.forward) == inspect.signature(theirs.forward)


class Optional(Block):
    def forward(self, x: "torch.Tensor", labels=None, gain=1, *others, mask=None, **extras):
        out = self.relu(self.bn(x))
        return out * gain, labels, others, mask, extras


def test_a_forward_reads_as_the_original_does():
    (converted, original), x = pair(Optional()), images()

    def read(forward):
        code = forward.__code__
        return code.co_varnames, code.co_argcount, inspect.getsource(forward), typing.get_type_hints(forward)

    assert nk.explain(converted)[0].fused == "relu" and read(converted.forward) == read(original.forward)
    compiled = torch.compile(converted, backend="eager", fullgraph=True)
    for arguments, keywords in [((), {"x": x, "gain": 2}), ((x, None, 3, 4, 5), {"mask": 6, "out": 7}), ((x, 1), {})]:
        for model in (converted, compiled):
            torch.testing.assert_close(model(*arguments, **keywords), original(*arguments, **keywords))


def test_a_class_patched_later_gets_the_arguments_as_they_were_given(monkeypatch):
    model = nk.convert(Optional())
    monkeypatch.setattr(Optional, "forward", lambda self, *arguments, **keywords: (arguments, keywords))
    assert [model(), model(1, gain=None), model(*range(5))] == [((), {}), ((1,), {"gain": None}), ((*range(5),), {})]


class Talking(Block):
    def forward(self, x):
        warnings.warn("old", DeprecationWarning, stacklevel=1)
        logging.getLogger("model").warning("shape %s", x.shape)
        return self.relu(self.bn(x))


def test_warnings_and_log_records_name_the_model_s_own_lines(caplog, recwarn):
    for model in pair(Talking()):
        model(images())
    assert len({(record.pathname, record.lineno, record.funcName) for record in caplog.records}) == 1
    assert {warning.filename for warning in recwarn} == {__file__} and len(caplog.records) == 2


class Doubling(Block):
    def forward(self, x):
        return self.relu(self.bn(x)) * 2


def with_attributes_of(module, kind, shares):
    other = kind.__new__(kind)
    other.__dict__ = vars(module) if shares else dict(vars(module), _modules=dict(module.named_children()))
    return other


@pytest.mark.parametrize("shares", [False, True])
@pytest.mark.parametrize("kind", [Block, Doubling])
@pytest.mark.parametrize("hooked", [False, True])
def test_a_module_that_takes_another_s_attributes_runs_as_itself(kind, shares, hooked):
    models, x = pair(Block()), images()
    assert_same(*models, x, modes=[True] * 4)
    others = [with_attributes_of(model, kind, shares) for model in models]
    for other in others:
        other.relu, other.other = nn.Tanh(), with_attributes_of(other.other, nn.BatchNorm2d, shares)
        if hooked:
            other.register_forward_pre_hook(lambda module, x: None)
    for both in (others, models, others):
        assert_same(*both, x, modes=[True, False] * 3)


def test_a_module_that_borrows_a_forward_runs_the_lender():
    (converted, original), borrower = pair(Block()), Doubling()
    borrower.forward, x = converted.forward, images()
    torch.testing.assert_close(borrower(x), original(x))


@pytest.mark.parametrize("wrap", [wrap_as_a_hook_does, wrap_the_function, wrap_with_a_closure])
@pytest.mark.parametrize("name", ["", "0", "0.0", "0.0.bn", "0.1", "1", "7", "8"])
@pytest.mark.parametrize("before", [False, True])
def test_wrappers_are_honoured_and_survive(wrap, name, before):
    converted, original = pair(network())
    wrap(original.get_submodule(name))
    wrap((nk.revert(converted) if before else converted).get_submodule(name))
    nk.convert(converted)
    # A lambda cannot be pickled, converted or not.
    for clone in (copy.deepcopy, *[pickled] * (wrap is not wrap_the_function)):
        assert_same(clone(converted), clone(original), images(), modes=[True])
        assert_same(nk.revert(clone(converted)), clone(original), images(), modes=[True])
    if wrap is not wrap_the_function:
        assert b"normkit" not in pickle.dumps(nk.revert(converted))


@pytest.mark.parametrize("kind", [nn.BatchNorm2d, Inheriting, timm.layers.BatchNormAct2d])
@pytest.mark.parametrize("clone", [lambda layer: layer, copy.copy, copy.deepcopy, pickled])
def test_options_hold_in_copies_and_under_wrappers(kind, clone):
    layer, x = clone(nk.convert(kind(4).double(), ghost_size=2)), images(4, 4, 3, 3)
    wanted = torch.cat([kind(4).double()(part) for part in x.split(2)])
    torch.testing.assert_close(layer.forward(x), wanted)
    torch.compiler.reset()
    torch.testing.assert_close(torch.compile(layer, backend="eager", fullgraph=True)(x), wanted)
    wrap_as_a_hook_does(layer)
    torch.testing.assert_close(pickled(layer)(x), wanted * 2)
    layer.ghost_size = None
    torch.testing.assert_close(layer(x), kind(4).double()(x) * 2)


def test_a_subclass_without_source_takes_options():
    namespace = {"nn": nn}
    exec("class Typed(nn.BatchNorm1d):\n def forward(self, x): return super().forward(x) + 1", namespace)
    layer = nk.convert(namespace["Typed"](1), ghost_size=2)
    assert layer(torch.tensor([[0.0], [1], [10], [30]])).flatten().tolist() == pytest.approx([0, 2, 0, 2], abs=1e-4)


def test_taking_wrappers_off_leaves_the_conversion():
    converted, original = pair(Block())
    before = nk.explain(converted)
    wrap_the_function(converted)
    assert nk.explain(converted) == before
    unwrap(converted)
    assert nk.explain(pickled(converted)) == before
    assert_same(pickled(converted), original, images())


class TwoWays(Block):
    def other_forward(self, x):
        return self.conv(x)


def test_a_replaced_forward_can_be_pickled_and_is_explained():
    model, x = pair(TwoWays())[0], images()
    model.forward = model.other_forward
    torch.testing.assert_close(pickled(model)(x), model.conv(x))
    assert all(not row.fused and "replaced" in row.note for row in nk.explain(model))


def test_a_whole_model_loads_with_weights_only():
    (converted, original), file = pair(nn.Sequential(Block(), nn.BatchNorm2d(4), nn.SiLU())), io.BytesIO()
    torch.save(converted, file)
    with torch.serialization.safe_globals([set, *{type(module) for module in converted.modules()}]):
        loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    assert nk.explain(loaded) == nk.explain(converted)
    assert_same(loaded, original, images())


def test_classes_patched_later_are_honoured(monkeypatch):
    converted, original = pair(Block())
    monkeypatch.setattr(nn.ReLU, "forward", lambda self, x: x.sin())
    assert_same(converted, original, images())
    monkeypatch.setattr(Block.forward, "__code__", TwoWays.other_forward.__code__)
    assert_same(converted, original, images())


def passing_on(function):
    return functools.wraps(function)(lambda *arguments, **keywords: function(*arguments, **keywords))


def scaled(x, activation, gain=1, *, shift=0):
    return activation(x) * gain + shift


class Scaled(Block):
    def forward(self, x, gain=1, *, shift=0):
        return self.relu(self.bn(x)) * gain + shift


class ScaledWithDecorator(Block):
    @passing_on
    def forward(self, x, gain=1, *, shift=0):
        return self.relu(self.bn(x)) * gain + shift


class ScaledInMethod(Block):
    def forward(self, x):
        return self.inner(x)

    def inner(self, x, gain=1, *, shift=0):
        return self.relu(self.bn(x)) * gain + shift


class ScaledInFunction(Block):
    def forward(self, x):
        return scaled(self.bn(x), self.relu)


def reloaded(first, second, gain=1, *, shift=0):
    return (first if isinstance(first, torch.Tensor) else second).sin()


SCALING = {
    Scaled: Scaled.forward,
    ScaledWithDecorator: ScaledWithDecorator.forward.__wrapped__,
    ScaledInMethod: ScaledInMethod.inner,
    ScaledInFunction: scaled,
}
EDITS = {
    "code": lambda patch, f: patch.setattr(f, "__code__", reloaded.__code__),
    "defaults": lambda patch, f: patch.setattr(f, "__defaults__", (3,)),
    "keyword defaults": lambda patch, f: patch.setattr(f, "__kwdefaults__", {"shift": 3}),
    "one keyword default": lambda patch, f: patch.setitem(f.__kwdefaults__, "shift", 3),
}


@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("kind", SCALING)
def test_a_function_that_is_changed_in_place_is_followed(kind, edit, monkeypatch):
    models, x = pair(nn.Sequential(kind(), nn.BatchNorm2d(4))), images()
    assert_same(*models, x, modes=[True] * 4)
    EDITS[edit](monkeypatch, SCALING[kind])
    assert_same(*models, x, modes=[True] * 4)


@pytest.mark.parametrize("edit", EDITS)
def test_a_function_that_is_changed_in_place_is_compiled_again(edit, monkeypatch):
    (converted, original), x = pair(ScaledInMethod()), images()
    torch.compiler.reset()
    compiled = torch.compile(converted, backend="eager", fullgraph=True)
    torch.testing.assert_close(compiled(x), original(x))
    EDITS[edit](monkeypatch, ScaledInMethod.inner)
    torch.testing.assert_close(compiled(x), original(x))


class ScaledNorm(nn.BatchNorm2d):
    def forward(self, x, gain=1):
        return super().forward(x) * gain


def test_options_outlast_a_change_of_the_forward(monkeypatch):
    layer, x = nk.convert(ScaledNorm(4).double(), ghost_size=2), images(4, 4, 3, 3)
    before = layer(x)
    monkeypatch.setattr(ScaledNorm.forward, "__defaults__", (3,))
    torch.testing.assert_close(layer(x), before * 3)


class PositiveNorm(nn.BatchNorm2d):
    def __getattr__(self, name):
        value = super().__getattr__(name)
        return value.exp() if name == "weight" and hasattr(self, "running_var") else value


def test_a_class_that_computes_its_weight_is_left():
    converted, original = pair(nn.Sequential(PositiveNorm(4), nn.BatchNorm2d(4)))
    assert_same(converted, original, images())
    assert "computes weight" in nk.explain(converted)[0].note


class Slotted(nn.BatchNorm2d):
    __slots__ = ("gain",)

    def forward(self, x):
        return super().forward(x) * self.gain


class Registered(Inheriting):
    def __init_subclass__(cls, name):
        super().__init_subclass__()


def test_classes_with_slots_or_a_subclass_hook_keep_working():
    models = pair(nn.Sequential(Slotted(4), Registered(4), nn.BatchNorm2d(4)))
    for model in models:
        model[0].gain = 2
    assert_same(*models, images())


def test_a_forward_that_was_kept_stays_the_function_that_it_was(monkeypatch):
    (converted, original), x = pair(Block()), images()
    wanted, kept = original(x), converted.forward
    borrowing = type("Borrowing", (Block,), {"forward": kept.__func__})().double()
    borrowing.load_state_dict(original.state_dict())
    torch.testing.assert_close(borrowing(x), wanted)
    wrap_with_a_closure(converted)
    monkeypatch.setattr(Block, "forward", lambda self, x: kept(x) + 1)
    torch.testing.assert_close(converted(x), wanted * 2)
    torch.testing.assert_close(original(x), wanted + 1)


def test_parametrizing_a_converted_layer():
    models = pair(Block())
    for model in models:
        parametrize.register_parametrization(model.bn, "weight", nn.Dropout(0.5), unsafe=True)
        model.drop.p = 0.5
    assert_same(*map(copy.deepcopy, models), images())


def test_revert_makes_frozen_parameters_trainable():
    model = nk.revert(nk.freeze(nk.convert(Block())))
    assert all(parameter.requires_grad for parameter in model.parameters()) and model.train().bn.training


class HomemadeNorm(nn.Module):
    def forward(self, x):
        return x / x.abs().amax()


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: nn.Linear(2, 2), "no normalization layers"),
        (lambda: nn.Sequential(HomemadeNorm(), HomemadeNorm()), r"'0' \(HomemadeNorm\) and 1 more: "),
        (lambda: nn.Sequential(nn.BatchNorm1d(2, eps=-1)), "eps must be positive"),
    ],
)
def test_convert_says_when_it_takes_nothing(make, reason):
    with pytest.warns(UserWarning, match=f"nothing to take.*{reason}") as caught:
        model = nk.convert(make())
    assert len(caught) == 1 and caught[0].filename == __file__
    assert [row.note.startswith("not converted: ") for row in nk.explain(model)] == [True] * len(list(model.children()))


def test_convert_is_quiet_otherwise():
    with warnings.catch_warnings(action="error"):
        for model in (nk.convert(Block()), timm.layers.LayerNorm2d(4), torchvision.ops.FrozenBatchNorm2d(4)):
            assert not nk.explain(nk.convert(model))[0].note.startswith("not converted")


def test_explain_says_when_channels_last_would_gain():
    model = nk.convert(torchvision.models.resnet18())
    assert "torch.channels_last" in str(nk.explain(model))
    assert "channels_last" not in str(nk.explain(model.to(memory_format=torch.channels_last)))
