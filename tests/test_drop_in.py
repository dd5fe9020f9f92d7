"""The layers and functions stand in for PyTorch's."""

import copy
import inspect
import pickle
from unittest import mock

import pytest
import torch
from oracle import Problem, assert_near
from torch import nn
from torch.nn import functional as F

import normkit.torch as nk

# Importing it would forbid setting cuDNN's flags, for every other test too.
with mock.patch("torch.backends.disable_global_flags"):
    from torch.testing._internal.common_modules import ModuleErrorEnum, module_db

INFOS = [pytest.param(info, id=info.name) for info in module_db if hasattr(nk, info.module_cls.__name__)]


def built(kind, sample):
    return kind(*sample.constructor_input.args, **sample.constructor_input.kwargs)


@pytest.mark.parametrize("info", INFOS)
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-9), (torch.float32, 1e-4)])
def test_samples_of_pytorch(info, training, dtype, tolerance):
    for sample in info.module_inputs_func(info, device="cpu", dtype=dtype, requires_grad=True, training=training):
        theirs = built(info.module_cls, sample).double().train(training)
        ours = built(getattr(nk, info.module_cls.__name__), sample).to(dtype).train(training)
        for parameter in theirs.parameters():
            nn.init.normal_(parameter)
        ours.load_state_dict(theirs.state_dict())
        assert isinstance(ours, info.module_cls) and repr(ours) == repr(theirs)
        (x,) = sample.forward_input.args
        dy, results = torch.randn_like(x), []
        for layer, y in ((ours, ours(x)), (theirs, theirs(x.double()))):
            gradients = torch.autograd.grad(y, [x, *layer.parameters()], dy.to(y.dtype), materialize_grads=True)
            results.append([y, *gradients, *layer.buffers()])
        if x.numel() == 0:  # PyTorch counts an empty batch, and its instance statistics become NaN
            results = [result[: 2 + len(list(ours.parameters()))] for result in results]
        for actual, wanted in zip(*results, strict=True):
            assert_near(actual, wanted, tolerance, sample.desc)


@pytest.mark.parametrize("info", [info for info in INFOS if info.values[0].module_error_inputs_func])
def test_error_cases_of_pytorch(info):
    kind = getattr(nk, info.module_cls.__name__)
    for case in info.module_error_inputs_func(
        info, device="cpu", dtype=torch.float32, requires_grad=False, training=True
    ):
        with pytest.raises(case.error_type, match=case.error_regex):
            layer = built(kind, case.module_error_input)
            assert case.error_on == ModuleErrorEnum.FORWARD_ERROR
            layer(*case.module_error_input.forward_input.args)


@pytest.mark.parametrize("name", [name for name in nk.functional.__all__ if not name.startswith("add_")])
def test_functions_have_the_signatures_of_pytorch(name):
    ours, theirs = (inspect.signature(getattr(module, name)).parameters.values() for module in (nk.functional, F))
    assert [(p.name, p.default) for p in ours][:-1] == [(p.name, p.default) for p in theirs]


def test_functions_give_the_results_of_pytorch():
    x, weight, bias = torch.randn(5, 4, 4), torch.randn(4), torch.randn(4)
    calls = {
        "batch_norm": (torch.zeros(4), torch.ones(4), weight, bias, True, 0.4),
        "instance_norm": (torch.zeros(4), torch.ones(4), weight, None, True, 0.4),
        "group_norm": (2, None, bias),
        "layer_norm": ([4], weight, bias),
        "rms_norm": ((4,), weight),
    }
    for name, arguments in calls.items():
        copies = copy.deepcopy(arguments)
        actual = getattr(nk.functional, name)(x, *arguments, activation="relu", residual=x)
        assert_near(actual, (getattr(F, name)(x, *copies) + x).relu(), 1e-5, name)
        torch.testing.assert_close(arguments, copies)


@pytest.mark.parametrize("kind", ["batch", "instance", "group", "layer", "rms"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.filterwarnings("ignore:Mismatch dtype")
def test_output_type_under_autocast(kind, dtype, device):
    problem = Problem(kind, (2, 4, 6), groups=2)
    x = torch.randn(problem.shape, device=device).to(dtype)
    with torch.autocast(device.type, torch.bfloat16):
        assert problem.layer().to(device)(x).dtype == problem.layer(nn).to(device)(x).dtype
        assert problem.layer().to(device)(x, residual=x.float()).dtype == torch.float32


X = torch.ones(2, 3, 4, 4)


@pytest.mark.parametrize(
    ("x", "options", "error", "message"),
    [
        (X[0], {}, ValueError, "expected 4D input .got 3D"),
        (torch.ones(2, 5, 4, 4), {}, RuntimeError, r"\(5,\), got \(3,\)"),
        (X.double(), {}, RuntimeError, "float64.*got torch.float32"),
        (X.long(), {}, NotImplementedError, "got torch.int64"),
        (X.to("meta"), {}, RuntimeError, "meta, got cpu"),
        (X.numpy(), {}, TypeError, "got ndarray"),
        (X, {"residual": X[:1]}, ValueError, r"\(2, 3, 4, 4\), got \(1, 3, 4, 4\)"),
        (X, {"residual": X.double()}, TypeError, "float32, got torch.float64"),
        (X, {"residual": 1.0}, TypeError, "got float"),
        (X, {"activation": "tanh"}, ValueError, "relu.*got 'tanh'"),
        (X, {"activation": ["relu"]}, ValueError, "got \\['relu'\\]"),
        (X, {"mask": X.bool()}, ValueError, r"\(2, 4, 4\).*got \(2, 3, 4, 4\)"),
        (X, {"mask": X[:, 0]}, TypeError, "boolean or integer"),
        (X, {"mask": X[:, 0].long() * 2}, ValueError, "only 0 and 1"),
    ],
)
def test_bad_input_is_refused_and_changes_nothing(x, options, error, message):
    layer = nk.BatchNorm2d(3)
    layer(X, mask=X[:, 0].long())
    before = copy.deepcopy(layer.state_dict())
    with pytest.raises(error, match=message):
        layer(x, **options)
    torch.testing.assert_close(layer.state_dict(), before)


@pytest.mark.parametrize("name", ["weight", "bias", "running_mean", "running_var"])
def test_state_of_the_wrong_shape_is_refused_after_a_good_call(name):
    layer = nk.BatchNorm2d(3)
    layer(X)
    getattr(layer, name).data = torch.ones(2)
    with pytest.raises(RuntimeError, match=f"needs {name} of shape"):
        layer(X)


def test_a_parameter_changed_between_the_passes_is_refused():
    layer = nk.BatchNorm2d(3)
    layer(X).sum().backward()
    y = layer(X)
    layer.half()
    with pytest.raises(RuntimeError, match="changed shape, type or device"):
        y.backward(X)


@pytest.mark.parametrize("activation", [None, "relu", "silu"])
@pytest.mark.parametrize("residual", [False, True])
def test_only_the_input_the_statistics_and_a_bit_are_saved(activation, residual):
    x, saved = torch.randn(16, 32, 7, 7, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.nbytes), lambda t: t):
        nk.BatchNorm2d(32)(x, activation=activation, residual=torch.randn_like(x) if residual else None)
    extra = {None: 0, "relu": x.numel() // 8, "silu": x.nbytes}[activation] if residual else 0
    assert 0 < sum(saved) - x.nbytes - extra < 1024


def test_saved_tensors_may_come_back_with_other_strides():
    layer, x = (
        nk.BatchNorm2d(3),
        torch.randn(2, 3, 4, 4).contiguous(memory_format=torch.channels_last).requires_grad_(),
    )
    (wanted,) = torch.autograd.grad(layer(x, activation="silu", residual=x).square().sum(), x)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t.detach().contiguous(), lambda t: t):
        y = layer(x, activation="silu", residual=x)
    assert_near(torch.autograd.grad(y.square().sum(), x)[0], wanted, 1e-6)


def test_outputs_are_ordinary_tensors():
    x = torch.randn(8, 64, 56, 56, requires_grad=True)
    y = nk.BatchNorm2d(64)(x)
    y.relu_().sum().backward()
    assert x.grad.isfinite().all()
    assert y.detach().untyped_storage().resizable()


def test_inference_mode_then_training():
    layer, x = nk.BatchNorm1d(3), torch.randn(4, 3)
    with torch.inference_mode():
        first = layer(x)
    y = layer(x)
    y.sum().backward()
    assert torch.equal(first, y) and layer.num_batches_tracked == 2


def test_options_survive_pickling_and_checkpoints_stay_plain():
    layer = pickle.loads(pickle.dumps(nk.BatchNorm2d(3, ghost_size=4, renorm=(2, 1))))
    assert (layer.ghost_size, layer.renorm) == (4, (2, 1))
    assert list(layer.state_dict()) == list(nn.BatchNorm2d(3).state_dict())


CHANGES = {
    "eps": lambda layer: setattr(layer, "eps", 0.5),
    "momentum": lambda layer: setattr(layer, "momentum", None),
    "mode": lambda layer: layer.eval(),
    "tracking": lambda layer: setattr(layer, "track_running_stats", False),
    "new weight": lambda layer: setattr(layer, "weight", nn.Parameter(layer.weight.detach() * 2)),
    "no bias": lambda layer: layer.register_parameter("bias", None),
    "new buffer": lambda layer: layer.register_buffer("running_mean", layer.running_mean + 1),
    "no counter": lambda layer: layer.register_buffer("num_batches_tracked", None),
    "no statistics": lambda layer: [layer.register_buffer(name, None) for name, _ in list(layer.named_buffers())],
    "parametrized": lambda layer: nn.utils.parametrize.register_parametrization(layer, "weight", nn.Softplus()),
    "type": lambda layer: layer.double(),
    "eps, unannounced": lambda layer: vars(layer).update(eps=0.5),
    "momentum, unannounced": lambda layer: vars(layer).update(momentum=0.9),
    "mode, unannounced": lambda layer: object.__setattr__(layer, "training", False),
    "a property": lambda layer: setattr(
        layer, "__class__", type("Scheduled", (type(layer),), {"momentum": property(lambda self: 0.7)})
    ),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_repeated_call_sees_every_change_to_the_layer(change):
    layers, x, outputs = (nk.BatchNorm2d(3), nn.BatchNorm2d(3)), torch.randn(4, 3, 5, 5), []
    for layer in layers:
        layer(x), layer(x)
        CHANGES[change](layer)
        outputs.append([layer(x.to(layer.weight.dtype) * scale) for scale in (1, 2)])
    torch.testing.assert_close(*outputs)
    torch.testing.assert_close(*(layer.state_dict() for layer in layers))


def test_a_repeated_call_sees_every_change_of_arguments():
    layer, x, residual = nk.LayerNorm(8), *torch.randn(2, 4, 8)
    calls = [
        {},
        {"activation": "leaky_relu"},
        {"activation": "leaky_relu", "negative_slope": 0.5},
        {"residual": residual},
    ]
    for fused in calls * 2:
        wanted = nk.functional.layer_norm(x, (8,), **fused)
        assert torch.equal(layer(x, **fused), wanted) and torch.equal(layer(x, **fused), wanted)


def test_a_repeated_call_sees_statistics_that_are_registered_later():
    layer, x = nk.BatchNorm1d(3, eps=0.75, track_running_stats=False).eval(), torch.randn(4, 3)
    layer(x)
    layer.register_buffer("running_mean", torch.ones(3))
    layer.register_buffer("running_var", torch.full((3,), 0.25))
    torch.testing.assert_close(layer(x), x - 1)
