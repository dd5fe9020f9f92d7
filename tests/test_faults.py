"""Inputs on which PyTorch goes wrong, with the right values. See docs/differences.md."""

import copy
import functools
import math

import pytest
import torch
from oracle import FIXED_ACTIVATIONS, Problem, assert_near, check, run_torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import normkit.torch as nk
from normkit._core import settings

LAST = (0, 2, 3, 1)
KINDS = ["batch", "instance", "group", "layer", "rms"]


def column(device, *values):
    return torch.tensor(values, dtype=torch.float32, device=device)[:, None]


def state(layer):
    return [*layer.running_mean.tolist(), int(layer.num_batches_tracked)]


def test_variance_of_a_million_values_far_from_zero(device):
    rows = 50_000 if device.type == "cpu" and settings.BACKEND == "triton" else 1_000_000
    x = torch.randn(rows, 2, device=device) + 1000
    layer = nk.BatchNorm1d(2, momentum=1, device=device)
    layer(x)
    assert_near(layer.running_var, x.double().var(0), 2e-6)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("order", [None, LAST])
def test_accuracy_does_not_depend_on_the_mean(kind, order, device):
    problem = Problem(kind, (2, 32, 24, 24), order=order, groups=8, trailing=3, mean=1e5)
    check(problem, functools.partial(run_torch, device=device))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("order", [None, LAST])
def test_an_outlier_in_the_first_place_costs_no_accuracy(kind, order, device):
    class WithOutlier(Problem):
        def data(self):
            data = super().data()
            data["x"][0, :, 0, 0] = 3e4
            return data

    check(
        WithOutlier(kind, (2, 4, 64, 64), order=order, groups=2, trailing=3),
        functools.partial(run_torch, device=device),
    )


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("order", [None, LAST])
def test_squares_beyond_float32_do_not_overflow_on_the_cpu(kind, order, use_backend):
    use_backend("numba")
    problem = Problem(kind, (4, 6, 9, 9), order=order, groups=2)
    x = problem.laid_out(torch.randn(problem.shape))
    layer = problem.layer()
    layer.eps = 1e-12
    assert_near(layer(x * 1e25), layer(x), 1e-5)


@pytest.mark.parametrize("kind", KINDS[:4])
@pytest.mark.parametrize("order", [None, LAST])
def test_a_constant_gives_exactly_zero(kind, order, device):
    problem = Problem(kind, (4, 4, 10, 10), order=order, groups=2)
    x = problem.laid_out(torch.full(problem.shape, 1234.567, device=device))
    assert problem.layer().to(device)(x).count_nonzero() == 0


@pytest.mark.parametrize("kind", KINDS)
def test_gradients_for_any_strides(kind, device):
    layer = Problem(kind, (1, 4, 5, 6), groups=2).layer().to(device)
    wide = torch.randn(1, 4, 5, 12, device=device, requires_grad=True)
    dy = torch.randn(1, 4, 5, 6, device=device)
    for x in (wide[..., ::2], wide[..., 6:], wide[..., :6].contiguous(memory_format=torch.channels_last)):
        for gradient in (dy.contiguous(memory_format=torch.channels_last), dy[:, :1].expand_as(dy), dy.flip(2)):
            (actual,) = torch.autograd.grad(layer(x), wide, gradient, retain_graph=True)
            (wanted,) = torch.autograd.grad(layer(x.contiguous()), wide, gradient.contiguous(), retain_graph=True)
            assert_near(actual, wanted, 1e-5)


@pytest.mark.parametrize("make", [lambda: nk.LayerNorm(64), lambda: nk.BatchNorm1d(64), lambda: nk.GroupNorm(1, 64)])
def test_sums_are_not_kept_in_16_bits(make, device):
    layer = make().to(device, torch.bfloat16)
    layer(torch.randn(4096, 64, device=device).bfloat16()).sum().backward()
    assert layer.bias.grad.tolist() == [4096] * 64


def narrowed_by_loading(layer):
    layer.load_state_dict(
        {name: t.half() if t.is_floating_point() else t for name, t in layer.state_dict().items()}, assign=True
    )
    return layer


@pytest.mark.parametrize(
    "make",
    [
        lambda: nk.BatchNorm1d(1, momentum=1).half(),
        lambda: nk.BatchNorm1d(1, momentum=1, dtype=torch.float16),
        lambda: nk.convert(nn.BatchNorm1d(1, momentum=1).half()),
        lambda: nk.InstanceNorm1d(1, momentum=1, track_running_stats=True).half(),
        lambda: narrowed_by_loading(nk.BatchNorm1d(1, momentum=1)),
    ],
)
def test_running_statistics_stay_float32(make, device):
    layer, x = make().to(device), (torch.randn(4, 1, 1000, device=device) * 300).half()
    layer(x)
    assert layer.running_var.item() == pytest.approx(90_000, rel=0.1)
    assert layer.half().eval()(x).float().std().item() == pytest.approx(1, rel=0.01)
    if isinstance(layer, nn.BatchNorm1d):
        assert nk.revert(layer)(x).float().std().item() == pytest.approx(1, rel=0.01)


@pytest.mark.parametrize("kind", ["batch", "instance"])
@pytest.mark.parametrize("bad", [math.inf, math.nan, 3e38])
def test_a_bad_batch_does_no_lasting_harm(kind, bad, device):
    layer = Problem(kind, (4, 2, 5)).layer().to(device)
    x = torch.randn(4, 2, 5, device=device) + 1
    x[1, 0, 2] = bad
    y = layer(x, activation="relu")
    assert y[:, 1].isfinite().all() and (math.isfinite(bad) or y[1, 0].isnan().all())
    assert (layer.running_mean[0], layer.running_var[0]) == (0, 1)
    assert layer.running_mean[1].item() == pytest.approx(0.3 * x[:, 1].mean().item())


@pytest.mark.parametrize("reentrant", [False, True])
def test_one_batch_is_one_update(reentrant, device):
    layer = nk.BatchNorm1d(1, device=device)
    checkpoint(layer, column(device, 9, 11).requires_grad_(), use_reentrant=reentrant).sum().backward()
    assert state(layer) == pytest.approx([1, 1])


def test_empty_and_refused_batches_change_nothing(device):
    layer = nk.BatchNorm1d(1, momentum=None, device=device)
    layer(column(device)).sum().backward()
    assert layer.weight.grad == layer.bias.grad == 0
    layer(column(device, 5, 7), mask=torch.zeros(2, dtype=torch.bool, device=device))
    with pytest.raises(ValueError, match="more than 1 value"):
        layer(column(device, 3))
    assert state(layer) == [0, 0]
    layer(column(device, 9, 11))
    assert state(layer) == [10, 1]
    layer(column(device, 19, 21))
    assert state(layer) == [15, 2]


@pytest.mark.parametrize("create_graph", [False, True])
def test_backward_uses_what_forward_used(create_graph, device):
    layer, x = nk.BatchNorm1d(1, device=device), column(device, 1, 3).requires_grad_()
    y = layer.eval()(x)
    layer.train()(column(device, 0, 100))
    assert_near(torch.autograd.grad(y.sum(), x, create_graph=create_graph)[0], torch.ones(2, 1), 1e-5)


@pytest.mark.parametrize("outer", [torch.func.jacfwd, torch.func.jacrev])
@pytest.mark.parametrize("inner", [torch.func.jacfwd, torch.func.jacrev])
def test_second_derivatives_in_every_mode(outer, inner):
    layer, x = nk.BatchNorm1d(2).double(), torch.randn(4, 2, dtype=torch.float64)

    def formula(x):
        return (x - x.mean(0)) / (x.var(0, correction=0) + 1e-5).sqrt()

    assert_near(outer(inner(layer))(x), outer(inner(formula))(x), 1e-10)
    assert_near(layer.running_mean, 0.1 * x.mean(0), 1e-12)


@pytest.mark.parametrize(
    "problem",
    [
        *(Problem(kind, (3, 4, 2, 2), order=LAST, groups=2, trailing=3) for kind in KINDS),
        Problem("batch", (5, 2, 3), activation="leaky_relu", residual=True, masked=True, options={"ghost_size": 2}),
        Problem("batch", (3, 2, 3), activation="gelu", residual=True, training=False),
    ],
)
def test_derivatives_by_finite_differences(problem):
    layer, data = problem.layer().double().train(problem.training), problem.data()
    names = [name for name, _ in layer.named_parameters()]

    def call(x, residual, *parameters):
        fused = {
            "activation": problem.activation,
            "residual": residual if problem.residual else None,
            "mask": data.get("mask"),
        }
        return torch.func.functional_call(layer, dict(zip(names, parameters, strict=True)), x, fused)

    x = problem.laid_out(data["x"].nan_to_num().double())
    inputs = [t.double().requires_grad_() for t in (x, torch.randn_like(x), *(data[name] for name in names))]
    assert torch.autograd.gradcheck(call, inputs, check_forward_ad=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(call, inputs)


@pytest.mark.parametrize("options", [{"renorm": (1.1, 0.2), "ghost_size": 2}, {"allow_single": True, "ghost_size": 1}])
def test_differentiable_backward_uses_the_corrections_of_its_forward(options, device):
    layer = nk.BatchNorm1d(3, momentum=0.9, device=device, dtype=torch.float64, **options)
    x = torch.randn(5, 3, device=device, dtype=torch.float64, requires_grad=True)
    loss, inputs = layer(x * 3 + 1).sin().sum(), (x, layer.weight)
    plain = torch.autograd.grad(loss, inputs, retain_graph=True)
    for actual, wanted in zip(torch.autograd.grad(loss, inputs, create_graph=True), plain, strict=True):
        assert_near(actual, wanted, 1e-9)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("shape", [(2, 4, 3, 5), (2, 4, 3, 2, 5)])
def test_layout_is_kept(kind, shape, device):
    layout = torch.channels_last if len(shape) == 4 else torch.channels_last_3d
    x = torch.randn(shape, device=device).contiguous(memory_format=layout)
    for trailing in (1, len(shape) - 1):
        assert Problem(kind, shape, groups=2, trailing=trailing).layer().to(device)(x).stride() == x.stride()


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("eps", -5),
        ("eps", math.nan),
        ("momentum", 2),
        ("momentum", -0.1),
        ("ghost_size", 0),
        ("ghost_size", 2.5),
        ("renorm", (0.5, 1)),
        ("renorm", (2, -1)),
        ("renorm", 3),
    ],
)
def test_impossible_settings_are_refused_when_made(name, value):
    shown = str(value[0] if value == (0.5, 1) else value[1] if isinstance(value, tuple) else value)
    with pytest.raises(ValueError, match=f"{name}.*{shown}"):
        nk.BatchNorm2d(3, **{name: value})
    layer = nk.BatchNorm2d(3)
    with pytest.raises(ValueError, match=name):
        setattr(layer, name, value)
    assert repr(layer) == repr(nn.BatchNorm2d(3))


def test_eps_of_zero_is_refused_only_in_training():
    layer, x = nk.BatchNorm1d(3, eps=0), torch.randn(4, 3)
    with pytest.raises(ValueError, match="eps must be positive"):
        layer(x)
    assert torch.equal(layer.eval()(x), x)
    assert nk.LayerNorm(3, eps=0)(x).isfinite().all()


def test_padding_is_not_data(device):
    mask = torch.arange(100, device=device) < torch.tensor([[100], [10]], device=device)
    layer = nk.BatchNorm1d(1, momentum=1, device=device)
    layer(5.0 * mask[:, None], mask=mask.long())
    assert layer.running_mean.item() == 5


@pytest.mark.parametrize("activation", FIXED_ACTIVATIONS)
def test_activations_keep_nan(activation, device):
    y = nk.BatchNorm1d(1, device=device).eval()(column(device, math.nan, 1), activation=activation)
    assert y.isnan().flatten().tolist() == [True, False]


def test_gamma_of_zero_or_below(device):
    class WithSuchGamma(Problem):
        def data(self):
            return super().data() | {"weight": torch.tensor([0.0, -1.0, 0.0, 2.0])}

    for residual in (False, True):
        check(
            WithSuchGamma("batch", (3, 4, 9), activation="relu", residual=residual),
            functools.partial(run_torch, device=device),
        )


@pytest.mark.parametrize("kind", KINDS)
def test_results_repeat_bit_for_bit(kind, device):
    problem = Problem(kind, (6, 16, 24, 24), order=LAST, groups=2, trailing=3)
    data = problem.data()
    first, second = (run_torch(problem, copy.deepcopy(data), device) for _ in range(2))
    assert all(torch.equal(first[name], second[name]) for name in first)
