"""Modulation, PReLU and add_norm against float64, on every back end and through every interface."""

import copy
import math
import random

import numpy as np
import pytest
import torch
from models import randomized
from oracle import TOLERANCE, assert_near, random_problem
from torch import nn
from torch.nn import functional as F

import normkit.numpy
import normkit.torch as nk
from normkit._core import settings
from normkit.torch._run.plan import Plan

KINDS = ["batch", "instance", "group", "layer", "rms"]
# Each of these compiles its own kernels.
VARIANTS = {
    "modulated": {"dtype": torch.float64},
    "modulated silu": {"dtype": torch.bfloat16, "activation": "silu", "residual": True},
    "prelu": {"dtype": torch.float64, "activation": "prelu"},
}


def random_inputs(problem, rng, modulates):
    """The shapes that models use most come most often."""
    shape, trailing = problem.shape, problem.kind in ("layer", "rms")
    leading = len(shape) - problem.trailing if trailing else 1

    def broadcast():
        features = range(leading, len(shape)) if trailing else [1]
        kept = rng.choice([[0, *features]] * 3 + [range(len(shape)), features, rng.sample(range(len(shape)), 1)])
        sizes = [size if axis in kept else 1 for axis, size in enumerate(shape)]
        # A slice, as `chunk` gives.
        return (torch.randn(*sizes[:-1], 3 * sizes[-1]) / 2).chunk(3, -1)[1][
            (0,) * (sizes[0] == 1 and rng.random() < 0.5)
        ]

    inputs = {"x": problem.laid_out(torch.randn(shape) * 2 + 1)}
    for name in rng.choice([["scale", "shift"]] * 3 + [["scale"], ["shift"]]) if modulates else ():
        inputs[name] = torch.randn_like(inputs["scale"]) if "scale" in inputs and rng.random() < 0.8 else broadcast()
    if problem.residual:
        inputs["residual"] = torch.randn(shape)
    if trailing and rng.random() < 0.5:
        inputs["shortcut"] = torch.randn(shape)
    if problem.activation == "prelu":
        inputs["negative_slope"] = torch.randn(rng.choice([1, shape[1]]))
    return {name: values.to(problem.dtype) for name, values in inputs.items()}


def by_pytorch(layer, activation, x, scale=0, shift=0, residual=0, shortcut=None, negative_slope=None, rounded=None):
    total = x if shortcut is None else x + shortcut
    total = total + (total.to(rounded) - total).detach()
    z = layer(total.contiguous()).clone(memory_format=torch.contiguous_format) * (1 + scale) + shift + residual
    y = F.prelu(z, negative_slope) if activation == "prelu" else F.silu(z) if activation else z
    return [y] if shortcut is None else [y, total]


def by_normkit(layer, activation, x, shortcut=None, **fused):
    if shortcut is None:
        return [layer(x, activation=activation, **fused)]
    return list(layer.add_norm(x, shortcut, activation=activation, **fused))


def with_gradients(run, layer, problem, inputs, dys, create_graph=False, **more):
    leaves = {name: values.detach().requires_grad_() for name, values in inputs.items()}
    outputs = run(layer, problem.activation, **leaves, **more)
    leaves |= dict(layer.named_parameters())
    dys = [dy.to(output) for dy, output in zip(dys, outputs, strict=False)]
    gradients = torch.autograd.grad(outputs, list(leaves.values()), dys, create_graph=create_graph)
    found = dict(zip(("y", "total"), outputs, strict=False)) | dict(
        zip(map("d{}".format, leaves), gradients, strict=True)
    )
    if create_graph:
        again = torch.autograd.grad(
            sum(g.square().sum() for g in gradients), list(leaves.values()), materialize_grads=True
        )
        found |= dict(zip(map("dd{}".format, leaves), again, strict=True))
    return found | {name: buffer for name, buffer in layer.named_buffers() if "running" in name}


def by_numpy(problem, state, inputs, dys):
    options = {"eps": problem.eps, "affine": problem.affine}
    if problem.tracks:
        kind = getattr(normkit.numpy, f"{problem.kind.title()}Norm{max(len(problem.shape) - 2, 1)}D")
        layer = kind(momentum=problem.momentum, track_running_stats=True, **options)
    else:
        kind = getattr(normkit.numpy, {"group": "GroupNorm", "layer": "LayerNorm", "rms": "RMSNorm"}[problem.kind])
        layer = kind(problem.groups if problem.kind == "group" else problem.parameter_shape, **options)
    layer.load_state_dict(state)
    arrays = {name: values.numpy() for name, values in inputs.items()}
    outputs = by_normkit(layer.train(problem.training), problem.activation, **arrays)
    found = dict(zip(("y", "total"), outputs, strict=False))
    found["dx"] = found["dshortcut"] = layer.backward(*(dy.numpy() for dy in dys[: len(outputs)]))
    found |= {f"d{name}": getattr(layer, f"grad_{name}") for name in ("scale", "shift", "residual", "negative_slope")}
    return found | {"dweight": layer.grad_gamma, "dbias": layer.grad_beta} | vars(layer)


def check(seed, kind, variant, most, device=None, wrap=lambda run: run, **more):
    """Through the NumPy layers if there is no device."""
    problem, rng = random_problem(seed, kind, most, **VARIANTS[variant]), random.Random(seed)
    problem.options = {}
    if kind == "batch" and math.prod(problem.shape) < 6 * problem.shape[1]:
        problem.training = False
    torch.manual_seed(seed)
    inputs = random_inputs(problem, rng, modulates=variant != "prelu" or seed % 3 == 0)
    dys, exact = (
        [torch.randn(problem.shape).to(problem.dtype) for _ in range(2)],
        randomized(problem.layer(nn).double()),
    )
    layer = problem.layer().to(torch.promote_types(problem.dtype, torch.float32)).train(problem.training)
    layer.load_state_dict(exact.state_dict())
    if device is None:
        actual = by_numpy(problem, layer.state_dict(), inputs, dys)
    else:
        moved = {name: values.to(device) for name, values in inputs.items()}
        actual = with_gradients(wrap(by_normkit), layer.to(device), problem, moved, dys, **more)
    doubles = {name: values.double() for name, values in inputs.items()}
    wanted = with_gradients(
        by_pytorch, exact.train(problem.training), problem, doubles, dys, rounded=problem.dtype, **more
    )
    for name, values in wanted.items():
        # A sum over many terms may happen to be near 0.
        terms = (math.prod(problem.shape) / max(values.numel(), 1)) ** 0.5 * name.startswith("d")
        assert_near(actual[name], values, TOLERANCE[problem.dtype], f"{name} of {problem}, {inputs.keys()}", terms)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("variant", VARIANTS)
def test_layers(kind, variant, device, poisoned_memory):
    on_triton = device.type == "cuda" or settings.BACKEND == "triton"
    for seed in range(5 if on_triton else 30):
        check(seed, kind, variant, 2000 if on_triton else 20_000, device)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("variant", ["modulated", "prelu"])
def test_every_way_of_tiling_on_the_cpu(kind, variant, tile_finely, poisoned_memory):
    for seed in range(100, 140):
        device = tile_finely(workers=1 + seed % 7)
        check(seed, kind, variant, 60_000, device)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("variant", ["modulated", "prelu"])
def test_split_sums_and_long_rows_on_a_gpu(kind, variant, use_backend, tune, poisoned_memory):
    device = use_backend("triton")
    tune(tile_bytes=4096, tiles_a_reducer=1, programs_a_multiprocessor=12, fan=2, longest_whole_row=128)
    for seed in range(200, 203):
        check(seed, kind, variant, 4000, device)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("variant", ["modulated", "prelu"])
@pytest.mark.parametrize("backend", ["numba", "reference"])
def test_numpy_layers(kind, variant, backend, use_backend):
    use_backend(backend)
    for seed in range(25):
        check(seed, kind, variant, 5000)


@pytest.mark.parametrize("kind", ["batch", "group", "layer", "rms"])
@pytest.mark.parametrize("variant", ["modulated", "prelu"])
def test_second_derivatives(kind, variant):
    for seed in range(12):
        check(seed, kind, variant, 500, torch.device("cpu"), create_graph=True)


@pytest.mark.parametrize("kind", ["batch", "layer"])
def test_compiled(kind):
    torch.compiler.reset()
    check(
        3, kind, "prelu", 500, torch.device("cpu"), lambda run: torch.compile(run, backend="aot_eager", fullgraph=True)
    )


@pytest.mark.parametrize(
    ("layer", "x", "scale", "passes"),
    [
        (nk.LayerNorm(8, elementwise_affine=False), (3, 20, 8), (3, 1, 8), 1),
        (nk.RMSNorm(8), (3, 20, 8), (3, 20, 8), 1),
        (nk.GroupNorm(2, 4), (3, 4, 5, 5), (3, 4, 1, 1), 1),
        (nk.InstanceNorm2d(4), (3, 4, 5, 5), (3, 4, 1, 1), 1),
        (nk.BatchNorm2d(4), (3, 4, 5, 5), (3, 4, 1, 1), 2),
    ],
)
def test_the_usual_shapes_run_in_kernels(layer, x, scale, passes, monkeypatch):
    jobs, forward = [], Plan.forward
    monkeypatch.setattr(
        Plan, "forward", lambda plan, *given, **more: jobs.append(plan.job) or forward(plan, *given, **more)
    )
    x, scale = torch.randn(x, dtype=torch.float64), torch.randn(scale, dtype=torch.float64)
    layer.double()(x, scale=scale, shift=scale)
    assert len(jobs) == passes and jobs[-1].has_sets


def test_modulation_under_a_mask(device):
    layer, x = nk.GroupNorm(2, 4).to(device).double(), torch.randn(3, 4, 9, dtype=torch.float64, device=device)
    mask = torch.arange(9, device=device) < 6
    for shift in (torch.randn_like(x[..., :1]), torch.randn_like(x)):
        y = layer(torch.where(mask, x, torch.nan), shift=shift, mask=mask.expand(3, 9))
        assert_near(y, F.pad(layer(x[..., :6]) + shift[..., :6], (0, 3)), 1e-12)


@pytest.mark.parametrize("used", ["y", "total"])
def test_add_norm_with_one_output_unused(used):
    x, weight = (
        torch.randn(3, 8, dtype=torch.float64, requires_grad=True),
        torch.ones(8, dtype=torch.float64).requires_grad_(),
    )
    ours = dict(zip(("y", "total"), nk.functional.add_rms_norm(x, x, [8], weight), strict=True))
    theirs = {"y": F.rms_norm(x + x, [8], weight), "total": x + x}
    found = [
        torch.autograd.grad(outputs[used].sin().sum(), (x, weight), allow_unused=True) for outputs in (ours, theirs)
    ]
    torch.testing.assert_close(*found)
    assert not nk.functional.add_layer_norm(x.detach(), x.detach(), [8], weight)[1].requires_grad


@pytest.mark.parametrize(
    ("fused", "error", "message"),
    [
        ({"scale": torch.zeros(3, 4)}, ValueError, r"scale of shape \(3, 4\).*\(3, 4, 5\)"),
        ({"shift": torch.zeros(2, 3, 4, 5)}, ValueError, r"shift of shape \(2, 3, 4, 5\).*\(3, 4, 5\)"),
        ({"activation": "prelu", "negative_slope": torch.zeros(5)}, ValueError, r"\(3, 4, 5\).*\(5,\)"),
        ({"activation": "prelu"}, TypeError, "leaky_relu"),
        ({"activation": "relu", "negative_slope": torch.zeros(4)}, ValueError, "finite number"),
        ({"scale": torch.zeros(3, 4, 1), "residual": torch.zeros(3, 4)}, ValueError, r"\(3, 4, 5\), got \(3, 4\)"),
    ],
)
def test_mistakes_are_named_and_change_nothing(fused, error, message):
    for layer, convert in ((nk.BatchNorm1d(4), lambda t: t), (normkit.numpy.BatchNorm1D(4), np.asarray)):
        before = copy.deepcopy(layer.state_dict())
        with pytest.raises(error, match=message):
            layer(
                convert(torch.randn(3, 4, 5)), **{k: convert(v) if k != "activation" else v for k, v in fused.items()}
            )
        assert all((layer.state_dict()[name] == values).all() for name, values in before.items())


@pytest.mark.parametrize("layer", [nk.LayerNorm(5), nk.convert(nn.RMSNorm(5)), normkit.numpy.RMSNorm(5)])
def test_a_shortcut_of_another_shape_is_refused(layer):
    with pytest.raises(ValueError, match=r"shortcut.*\(3, 5\), got \(5,\)"):
        layer.add_norm(torch.randn(3, 5), torch.randn(5))


@pytest.mark.parametrize("kind", ["BatchNorm1d", "InstanceNorm1d", "GroupNorm", "LayerNorm", "RMSNorm"])
@pytest.mark.parametrize("shape", [(0, 4, 4), (0, 4, 16), (3, 0, 4)])
@pytest.mark.parametrize("training", [True, False])
def test_an_empty_batch(kind, shape, training):
    trailing = kind in ("LayerNorm", "RMSNorm")
    shape = shape if trailing or shape[1] else (3, 4, 0)
    sizes = (2, 4) if kind == "GroupNorm" else (shape[-1 if trailing else 1],)
    layer, x = getattr(nk, kind)(*sizes).train(training), torch.ones(shape, requires_grad=True)
    numpy_layer = getattr(normkit.numpy, kind.replace("1d", "1D"))(*sizes[: 1 if trailing else 2])
    for axes in ([0, 1, 2], [0, 2], [0, 1], [1], [2]):
        scale = torch.ones([size if axis in axes else 1 for axis, size in enumerate(shape)], requires_grad=True)
        y = layer(x, scale=scale, shift=scale, activation="silu")
        gradients = torch.autograd.grad(y.sum(), [x, scale, *layer.parameters()])
        assert y.shape == shape and not any(gradient.any() for gradient in gradients)
        array = scale.detach().numpy()
        y = numpy_layer(np.ones(shape, np.float32), scale=array, shift=array, activation="silu")
        assert y.shape == numpy_layer.backward(y).shape == shape
        np.testing.assert_array_equal(numpy_layer.grad_scale, np.zeros_like(array), strict=True)
