"""The steps that join BatchNorm with a neighbouring layer."""

import copy
import functools
import itertools
import random

import joint
import pytest
import torch
import torchvision
from joint import ACTIVATIONS, HARD_CASES, Bottleneck, Tail, errors, hard_case, last, outcome, stem
from models import assert_all_near, assert_same, images, pair, randomized
from oracle import assert_near
from torch import nn
from torch.utils.checkpoint import checkpoint

import normkit.torch as nk
from normkit._cli.bench import saved_bytes
from normkit._core import settings
from normkit.torch._fusions.site import Site, trains_plainly

EVERY_STEP = set(joint.STEPS)
BF16 = torch.bfloat16
LAYOUTS = (last, torch.Tensor.contiguous)


@pytest.fixture
def taken(monkeypatch, poisoned_memory):
    return joint.allow_everywhere(monkeypatch)


@pytest.fixture(params=["numba", "triton"])
def device(request, use_backend):
    return use_backend(request.param)


def networks(build=joint.network):
    return pair(build().to(memory_format=torch.channels_last))


assert_outcomes_near = functools.partial(assert_all_near, tolerance=1e-9)


def assert_as_original(model, shapes, device="cpu", layout=last):
    converted, original = pair(model)
    inputs = [layout(images(*shape)) for shape in shapes]
    assert_outcomes_near(outcome(converted.to(device), [x.to(device) for x in inputs]), outcome(original, inputs))


@pytest.mark.parametrize(("activation", "added"), list(itertools.product(ACTIVATIONS[:5], (False, True))))
def test_covariance_is_exact_at_any_size(activation, added, taken):
    for seed in range(6):
        draw = random.Random(seed)
        inputs, size = 8 * draw.randint(1, 9), (draw.randint(1, 13), draw.randint(2, 13))
        outputs, batch = 3 * inputs + 8 * draw.randint(0, 4), draw.randint(1, 4)
        shapes = [(batch, inputs, *size), (batch, outputs, *size)][: 1 + added]
        assert_as_original(Tail(inputs, outputs, activation), shapes, layout=LAYOUTS[seed % 2])
    assert taken["covariance"] == (0 if added and activation is nn.SiLU else 6)


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize(("inputs", "outputs", "added"), [(8, 40, False), (24, 136, True), (136, 408, False)])
def test_covariance_on_the_gpu_kernels(activation, inputs, outputs, added, taken, use_backend, tune):
    if added:
        tune(wide_from=0)
    if inputs > 128 and activation not in (nn.ReLU, nn.SiLU):
        inputs, outputs = 16, 48
    model, device = randomized(Tail(inputs, outputs, activation)), use_backend("triton")
    tensors = [torch.randn(2, channels, 9, 11) for channels in (inputs, outputs)[: 1 + added]]
    found = errors(model, tensors, device, BF16)
    assert all(ours <= 2 * theirs for ours, theirs in found.values()), found
    assert taken["covariance"] == (not added or activation in ACTIVATIONS[:4])


@pytest.mark.parametrize("window", [(3, 2, 1), (2, 2, 0), (3, 2, 0), (3, 3, 1), (4, 2, 2), (4, 3, 1)])
def test_pooling_is_exact_for_any_window_and_sign_of_gamma(window, device, taken):
    for activation, shape in zip(ACTIVATIONS[1:4], [(2, 5, 7, 8), (1, 70, 4, 5), (3, 32, 9, 4)], strict=True):
        converted, original = pair(stem(shape[1], activation, window))
        for model in (converted, original):
            model[0].weight.data[::3], model[0].weight.data[1::3] = 0, -4
        x = LAYOUTS[settings.BACKEND == "auto" and device.type == "cpu" and shape[0] == 3](
            images(*shape).round(decimals=1)
        )  # with ties
        assert_outcomes_near(outcome(converted.to(device), [x.to(device)]), outcome(original, [x]))
    assert taken["pooling"] == 3


@pytest.mark.parametrize(
    "parts",
    [
        (nn.SiLU(), nn.MaxPool2d(2)),
        (nn.LeakyReLU(-1), nn.MaxPool2d(2)),
        (nn.ReLU(), nn.MaxPool2d(3, 2, ceil_mode=True)),
        (nn.ReLU(), nn.MaxPool2d((2, 3))),
        (nn.ReLU(), nn.MaxPool2d(2, dilation=2)),
        (nn.ReLU(), nn.AvgPool2d(2)),
        (nn.ReLU(), nn.ReLU6()),
    ],
)
def test_what_pooling_cannot_stand_in_for(parts, taken):
    assert_as_original(nn.Sequential(nn.BatchNorm2d(4), *parts), [(2, 4, 8, 8)])
    assert not taken


@pytest.mark.parametrize("activation", ACTIVATIONS[:5])
@pytest.mark.parametrize("layout", [last, torch.Tensor.contiguous])
def test_scaled_weights_are_exact(activation, layout, device, taken):
    options = [{}, {"bias": True, "groups": 2, "padding": "same", "dilation": 2, "size": 3}, {"stride": 2}]
    for beta_trains, added, chosen in zip((False, True, True), (True, True, False), options, strict=True):
        model = nk.freeze(Tail(4, 6, activation, **chosen))
        model.bn.bias.requires_grad_(beta_trains)
        assert_as_original(model, [(2, 4, 5, 7), (2, 6, 5, 7)][: 1 + added], device, layout)
    assert taken["scaled weights"] == 3


@pytest.mark.parametrize("autocast", [None, BF16])
def test_frozen_classes_take_scaled_weights(autocast, taken):
    original = Tail(size=3)
    original.bn = torchvision.ops.FrozenBatchNorm2d(40)
    converted, inputs = nk.convert(copy.deepcopy(randomized(original))), [torch.randn(2, 8, 6, 6)]
    actual, wanted = (outcome(model, inputs, autocast=autocast) for model in (converted, original))
    assert actual["y"].dtype == wanted["y"].dtype and taken["scaled weights"] == 1
    assert_outcomes_near(
        *([{"y": run["y"]} for run in (actual, wanted)] if autocast else (actual, wanted)),
        tolerance=1e-2 if autocast else 1e-5,
    )


# Gradients are compared without a gate, where one element on its edge would outweigh all rounding.
SUBJECTS = {
    "covariance": lambda: Tail(8, 144, nn.SiLU),
    "pooling": lambda: stem(8),
    "scaled weights": lambda: nk.freeze(Tail(8, 48, nn.Identity, size=3)),
    "branch sum": joint.Branching,
}
CARD_MAY_TURN_ON = {"branch sum": ["bfloat16", "float16"], "scaled weights": ["float32", "bfloat16", "float16"]}
# Every type that the rules list. Scaled weights in 16 bits come only by autocast.
LISTED = [
    (step, backend, getattr(torch, dtype), mixed)
    for backend, tuning in joint.TUNINGS.items()
    for step, limits in tuning.JOINT_LIMITS.items()
    for dtype in (CARD_MAY_TURN_ON.get(step, limits) if backend == "triton" else limits)
    for mixed in ([False] if dtype == "float32" else [True] if step == "scaled weights" else [False, True])
]


@pytest.mark.parametrize(("step", "backend", "dtype", "mixed"), LISTED, ids=str)
def test_error_is_at_most_twice_pytorchs(step, backend, dtype, mixed, use_backend, taken, monkeypatch):
    device = use_backend(backend)
    for case in HARD_CASES:
        model = SUBJECTS[step]()
        x = hard_case(case, model, torch.randn((2, 8, 15, 15) if backend == "triton" else (8, 8, 40, 40)))
        if step == "scaled weights":
            model.bn.running_var, model.bn.running_mean = torch.var_mean(model.conv(x).detach(), (0, 2, 3))
            model.bn.bias.requires_grad_()
        found = errors(model, [x], device, dtype, mixed)
        worse = {name: ours for name, (ours, theirs) in found.items() if not ours <= 2 * theirs}
        if worse:  # then it must be a result that the step does not touch
            with monkeypatch.context() as patch:
                patch.setitem(joint.TUNINGS[backend].JOINT_LIMITS, step, {})
                plain = errors(model, [x], device, dtype, mixed)
            assert worse == {name: plain[name][0] for name in worse}, (case, found)
    assert taken[step] == len(HARD_CASES)


@pytest.mark.slow
@pytest.mark.parametrize(("backend", "dtype"), [("numba", torch.float32), ("numba", BF16), ("triton", BF16)])
def test_error_on_pretrained_weights_and_photographs(backend, dtype, taken, use_backend):
    import timm
    from sklearn.datasets import load_sample_images

    resnet, seen = timm.create_model("hf-hub:timm/resnet50.a1_in1k", pretrained=True), {}
    blocks = [resnet.layer1[0], resnet.layer1[2], resnet.layer2[1], resnet.layer3[4]]
    for block in blocks:
        block.conv3.register_forward_pre_hook(lambda conv, inputs: seen.update({conv: inputs[0]}))
    photographs = torch.stack([torch.tensor(image) for image in load_sample_images().images]).permute(0, 3, 1, 2)
    with torch.no_grad():
        resnet(nn.functional.interpolate(photographs / 64 - 2, 112, mode="area"))
    device = use_backend(backend)
    for block in blocks:
        model = Tail(block.conv3.in_channels, block.conv3.out_channels, nn.SiLU)
        model.conv.weight, model.bn = block.conv3.weight, block.bn3
        found = errors(model, [seen[block.conv3]], device, dtype)
        assert all(ours <= 2 * theirs for ours, theirs in found.values()), found
    assert taken["covariance"] == len(blocks)


@pytest.mark.parametrize(
    ("affine", "dtype", "autocast"), [(False, torch.float32, None), (False, torch.float32, BF16), (True, BF16, None)]
)
def test_weights_are_not_scaled_where_that_would_cost_digits(affine, dtype, autocast, taken):
    outcome(nk.convert(nk.freeze(Tail(), affine)).to(dtype), [torch.randn(2, 8, 4, 4, dtype=dtype)], autocast)
    assert not taken


def test_scaled_weights_follow_whether_gamma_trains(taken):
    model, inputs = nk.convert(Tail(activation=nn.Identity)).eval(), [torch.randn(2, 8, 4, 4)]
    for gamma_trains in (True, False, True, False):
        model.bn.weight.requires_grad_(gamma_trains)
        taken.clear()
        for _ in range(4):  # so that the block is replayed
            outcome(model, inputs)
        assert taken["scaled weights"] == (0 if gamma_trains else 4)


@pytest.mark.parametrize("dtype", [torch.float32, BF16])
def test_a_constant_input_gives_beta(dtype, device, taken):
    model = nk.convert(randomized(Tail(activation=nn.Identity))).to(device, dtype)
    y = model(last(torch.full((3, 8, 10, 10), 1234.567, dtype=dtype, device=device)))
    assert torch.equal(y, model.bn.bias.view(-1, 1, 1).expand_as(y))


@pytest.mark.parametrize("build", [Tail, lambda: stem(8)])
def test_a_bad_batch_does_no_lasting_harm(build, device, taken):
    model, x = nk.convert(build()).to(device, BF16), last(torch.randn(2, 8, 6, 6).to(device, BF16))
    x[1, :, 2, 3] = torch.inf
    assert model(x).isnan().all() and taken
    assert all(buffer.isfinite().all() for buffer in model.buffers())


@pytest.mark.parametrize(
    "options", [{"momentum": None}, {"momentum": 0.3, "eps": 0.1}, {"unbiased_running_var": False}]
)
def test_a_whole_network_with_options_of_the_running_update(options, taken):
    joined, original = networks()
    plain = nk.convert(original, fuse=False)
    for layer in (*joined.modules(), *plain.modules()):
        for name, value in options.items() if isinstance(layer, nn.BatchNorm2d) else ():
            setattr(layer, name, value)
    assert_same(joined, plain, last(images(3, 3, 15, 14)), modes=(True, True, False))
    assert set(taken) == EVERY_STEP


@pytest.mark.parametrize("options", [{"ghost_size": 2}, {"renorm": (2, 1)}])
def test_other_options_take_the_plain_path(options, taken):
    joined, original = networks()
    assert_same(nk.convert(joined, **options), nk.convert(original, fuse=False, **options), last(images(4, 3, 14, 14)))
    assert set(taken) == {"scaled weights", "branch sum"}


def test_statistics_shared_between_ranks_take_the_plain_path(monkeypatch):
    layer = nk.SyncBatchNorm(4)
    assert trains_plainly(Site(layer))
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.distributed, "get_world_size", lambda group: 2)
    layer.process_group = object()
    assert not trains_plainly(Site(layer))


def test_masks_hooks_and_mixed_layouts_take_the_plain_path(taken):
    joined, original = networks(Tail)
    x, seen = last(images(2, 8, 4, 4)), []
    assert_same(joined, original, x.contiguous(), modes=[True])
    for module in (joined.conv, joined.bn):
        with module.register_forward_hook(lambda module, inputs, output: seen.append(output.shape)):
            assert_same(joined, original, x, modes=[True])
    with nk.masked(joined, lambda name, x: x[:, 0] > 0):
        y = checkpoint(joined, x.requires_grad_(), use_reentrant=False)
    y.sum().backward()
    assert seen == [y.shape] * 2 and not taken


class Checkpointed(nn.Module):
    def __init__(self, inner, reentrant):
        super().__init__()
        self.inner, self.reentrant = inner, reentrant

    def forward(self, x):
        return checkpoint(self.inner, x.clone().requires_grad_(), use_reentrant=self.reentrant)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_updates_once(reentrant, taken):
    joined, original = networks()
    plain = nn.Sequential()
    plain.inner = original
    assert_same(Checkpointed(joined, reentrant), plain, last(images(2, 3, 14, 14)), modes=[True])
    assert set(taken) == EVERY_STEP


def test_saved_tensors_may_come_back_in_another_layout(taken):
    (joined, original), x = networks(), last(images(2, 3, 14, 14))
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t.detach().contiguous(), lambda t: t):
        assert_outcomes_near(outcome(joined, [x]), outcome(original, [x]))
    assert set(taken) == EVERY_STEP


def test_second_batched_and_repeated_derivatives(taken):
    def derivatives(model):
        y = model(x)
        parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        first = torch.autograd.grad(y.sin().sum(), [x, *parameters], create_graph=True)
        second = torch.autograd.grad(sum(g.square().sum() for g in first), [x, *parameters], retain_graph=True)
        batched = torch.autograd.grad(y, x, torch.stack([y, y.cos()]).detach(), True, is_grads_batched=True)
        return dict(enumerate([*first, *second, *batched, *torch.autograd.grad(y.sum(), x)]))

    x = last(images(2, 3, 14, 14)).requires_grad_()
    assert_outcomes_near(*map(derivatives, networks()), tolerance=1e-7)
    assert set(taken) == EVERY_STEP


def test_the_branch_point_keeps_its_whole_gradient_and_dy_is_untouched(device, taken):
    x, found = last(images(2, 32, 4, 4)).to(device).requires_grad_(), []
    dy = torch.randn_like(x)
    for model in networks(Bottleneck):
        branch_point, given = x * 2, dy.clone()
        branch_point.register_hook(found.append)
        model.to(device)(branch_point).backward(given)
        assert torch.equal(given, dy)
    assert_near(*found, 1e-9)
    assert taken["branch sum"] == 1


class Reuses(Tail):
    def forward(self, x):
        z, early = self.conv(x), self.conv(x)
        x.mul_(2)
        return self.act(self.bn(z)) + z, self.bn(early)


def test_a_convolution_is_not_held_past_a_second_use_or_a_write(taken):
    joined, original = networks(Reuses)
    x = last(images(2, 8, 4, 4))
    assert_outcomes_near(*(dict(enumerate(model(x.clone()))) for model in (joined, original)))
    assert not taken


@pytest.mark.parametrize("shape", [(2, 16, 4, 4), (1, 8, 1, 1)])
def test_refused_inputs_raise_as_before_and_change_nothing(shape, taken):
    joined, original = networks(Tail)
    with pytest.raises((RuntimeError, ValueError)) as wanted:
        original(last(images(*shape)))
    with pytest.raises(wanted.type):
        joined(last(images(*shape)))
    assert joined.bn.num_batches_tracked == 0


class Adds(Tail):
    def forward(self, x, residual):
        return self.act(self.bn(self.conv(x)) + residual)


@pytest.mark.parametrize(
    ("build", "shapes"),
    [
        *((functools.partial(Adds, activation=kind), [(2, 8, 4, 4), (2, 40, 4, 4)]) for kind in (nn.ReLU, nn.SiLU)),
        (lambda: nk.freeze(Tail(activation=nn.SiLU)), [(2, 8, 4, 4)]),
        (lambda: stem(8, nn.SiLU), [(2, 8, 4, 4)]),
        (lambda: stem(8, window=(2, 1)), [(2, 8, 4, 4)]),
        (joint.Branching, [(2, 8, 4, 4)]),
        (joint.network, [(2, 3, 14, 14)]),
    ],
)
@pytest.mark.parametrize("training", [True, False])
def test_explain_lists_the_steps_that_run(build, shapes, training, taken):
    model = networks(build)[0].train(training)
    outcome(model, [last(images(*shape)) for shape in shapes])
    taken["branch sum"] *= training  # it starts in either mode, but only a norm in training takes the alias
    listed = [step for row in nk.explain(model) for step in joint.STEPS if step in row.joint]
    assert {step: listed.count(step) for step in listed} == {step: count for step, count in taken.items() if count}


def test_explain_names_the_steps_and_their_limits(use_backend, tune):
    model = nk.convert(joint.network())
    steps = {row.layer: row.joint for row in nk.explain(model)}
    assert steps["1.0"] == "pooling (float32, bfloat16 from 3 MiB)" and steps["2.narrow.bn"] == ""
    assert steps["4.bn"].startswith("scaled weights (")
    tune()
    model.to(use_backend("triton"))
    steps = {row.layer: row.joint for row in nk.explain(model)}
    assert steps["2.bn"] == "covariance (bfloat16 from 128 MiB)"
    assert not any(row.joint for row in nk.explain(nk.convert(model, fuse=False)))


@pytest.mark.skipif(not joint.cpu_tuning.AVX, reason="covariance needs AVX")
def test_large_inputs_take_the_steps_by_default_and_save_less():
    model = nn.Sequential(stem(16), Tail(16, 96, nn.ReLU6)).to(memory_format=torch.channels_last)
    x = last(torch.randn(8, 16, 112, 112)).requires_grad_()
    plain, joined = (saved_bytes(lambda fuse=fuse: nk.convert(model, fuse=fuse)(x)) for fuse in (False, True))
    assert joined < 1.7 * x.nbytes < 4 * x.nbytes < plain


@pytest.mark.slow
def test_bfloat16_training_reaches_the_same_accuracy(taken):
    from sklearn.datasets import load_digits

    digits = load_digits()
    x = last(torch.tensor(digits.images, dtype=torch.float32)[:, None].expand(-1, 3, -1, -1) / 8 - 1)
    labels, accuracy = torch.tensor(digits.target), {}
    layers = nn.Conv2d(3, 32, 3, padding=1), stem(), Bottleneck(), Bottleneck(), nn.Flatten(), nn.Linear(512, 10)
    start = nn.Sequential(*layers).to(memory_format=torch.channels_last)
    for fuse in (True, False):
        model = nk.convert(copy.deepcopy(start), fuse=fuse)
        optimizer = torch.optim.Adam(model.parameters(), 3e-3)
        for batch in torch.randint(len(x) // 2, (150, 64), generator=torch.Generator().manual_seed(0)) * 2:
            with torch.autocast("cpu", BF16):
                nn.functional.cross_entropy(model(last(x[batch])), labels[batch]).backward()
            optimizer.step()
            optimizer.zero_grad()
        accuracy[fuse] = (model.eval()(x[1::2]).argmax(1) == labels[1::2]).float().mean()
    assert accuracy[True] > 0.96 and abs(accuracy[True] - accuracy[False]) < 0.015
    assert taken["covariance"] == 2 * taken["pooling"] == 300


@pytest.mark.parametrize("name", ["resnet50", "mobilenet_v2"])
def test_the_gpu_rules_save_a_quarter_of_the_memory_at_batch_256(name, use_backend, monkeypatch):
    """A few images stand for 256, with the limits on size shrunk alike. No kernel runs."""
    from normkit._backends.triton import runtime, verdicts

    def saved(model, batch):
        x, share = last(torch.randn(batch, 3, 224, 224).to(device, BF16)), batch / 256
        with monkeypatch.context() as patch:
            patch.setattr(tuning, "CARDS", {})
            for each in joint.TUNINGS.values():
                patch.setattr(each, "FEWEST_JOINED", 1)
            for step, limits in tuning.JOINT_LIMITS.items():
                shrunk = {key: limit._replace(least_bytes=limit.least_bytes * share) for key, limit in limits.items()}
                patch.setitem(tuning.JOINT_LIMITS, step, shrunk)
            return saved_bytes(lambda: model(x))

    tuning, device = joint.triton_tuning, use_backend("triton")
    monkeypatch.setattr(verdicts, "ENABLED", False)
    monkeypatch.setattr(runtime.Kernel, "launch", lambda *arguments: None)
    original = torchvision.models.get_model(name).to(device, BF16, memory_format=torch.channels_last)
    sizes = [(saved(model, 2), saved(model, 4)) for model in (nk.convert(copy.deepcopy(original)), original)]
    ours, theirs = (two + (four - two) * 127 for two, four in sizes)
    print(f"{name}: {ours / 2**30:.2f} GiB, {ours / theirs:.2f} of PyTorch's")
    assert ours <= 0.75 * theirs
