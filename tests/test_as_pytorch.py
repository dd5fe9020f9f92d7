"""A converted layer gives PyTorch's strides and types, and allows the edits that PyTorch's allows."""

import copy
import io
import itertools
import random

import joint
import pytest
import timm
import torch
from models import Block, assert_same, images, pair
from torch import nn
from torch.nn import functional as F
from torchvision.ops import FrozenBatchNorm2d

import normkit.torch as nk

NORMS = {
    "batch": lambda shape: getattr(nn, f"BatchNorm{max(len(shape) - 2, 1)}d")(shape[1]),
    "instance": lambda shape: getattr(nn, f"InstanceNorm{len(shape) - 2}d")(shape[1], affine=True),
    "group": lambda shape: nn.GroupNorm(1, shape[1]),
    "layer": lambda shape: nn.LayerNorm(shape[-1]),
    "rms": lambda shape: nn.RMSNorm(shape[-1]),
    "frozen": lambda shape: FrozenBatchNorm2d(shape[1]),
    "function": lambda shape: timm.layers.GroupNorm1(shape[1]),
}
RANKS = {"instance": [3, 4, 5], "frozen": [4]}


class Followed(nn.Module):
    def __init__(self, norm, activation):
        super().__init__()
        self.norm, self.activation = norm, activation

    def forward(self, x, shortcut=None):
        y = self.norm(x)
        if shortcut is not None:
            y = shortcut + y
        return self.activation(y)


def oddly_strided(rng, shape, device):
    rank = len(shape)
    order = rng.choice([list(range(rank)), [0, *range(2, rank), 1], rng.sample(range(rank), rank)])
    steps = [rng.choice([1, 1, 1, 1, 2]) for _ in shape]
    dense = torch.randn([shape[axis] * steps[axis] for axis in order], dtype=torch.float64, device=device)
    x = dense.permute([order.index(axis) for axis in range(rank)])[tuple(slice(None, None, step) for step in steps)]
    return x[:1].expand(shape) if rng.random() < 0.1 else x


@pytest.mark.parametrize("kind", NORMS)
def test_strides(kind):
    """On the GPU where there is one, as PyTorch's rules differ there."""
    rng, device, wrong = random.Random(kind), "cuda" if torch.cuda.is_available() else "cpu", []
    for _ in range(500):
        shape = [rng.choice([1, 2, 3]) for _ in range(rng.choice(RANKS.get(kind, [2, 3, 4, 4, 5])))]
        activation = rng.choice([nn.Identity(), nn.ReLU(), nn.ReLU(inplace=True)])
        models = pair(Followed(NORMS[kind](shape), activation).to(device).train(rng.random() < 0.5))
        x = oddly_strided(rng, shape, device)
        inputs = rng.choice([[x], [x, x], [x, oddly_strided(rng, shape, device)]])
        try:
            wanted = models[1](*inputs)
        except ValueError:  # one value a statistic
            continue
        actual = models[0](*inputs)
        torch.testing.assert_close(actual, wanted)
        if actual.stride() != wanted.stride() or actual._is_view() > wanted._is_view():
            wrong.append((shape, [t.stride() for t in inputs], activation, actual.stride(), wanted.stride()))
    assert not wrong, "\n".join(map(str, wrong))


@pytest.mark.parametrize("kind", NORMS)
@pytest.mark.parametrize("activation", [nn.Identity, nn.ReLU, nn.SiLU])
def test_edits_between_the_passes(kind, activation):
    """Whatever PyTorch lets a program overwrite, for each choice of what needs a gradient."""
    shape, allowed = (3, 4, 5, 5), 0
    dtype = torch.bfloat16 if kind == "rms" else torch.float64

    def gradients(model, edited, wanted, added):
        torch.manual_seed(1)
        x, shortcut = (torch.randn(shape, dtype=dtype).requires_grad_(name in wanted) for name in ("x", "shortcut"))
        leaves = [x, shortcut, *model.to(dtype).requires_grad_("parameters" in wanted).parameters()]
        given = {"x": x * 1, "shortcut": shortcut * 1}
        y = model(*list(given.values())[: 1 + added])
        with torch.no_grad():
            (given | {"y": y} | model.norm.state_dict()).get(edited, torch.zeros(1)).mul_(-2)
        leaves = [leaf for leaf in leaves if leaf.requires_grad]
        return torch.autograd.grad(y, leaves, torch.randn_like(y), allow_unused=True) if y.requires_grad else ()

    edits = ("x", "shortcut", "y", "weight", "bias", *["running_var"] * (kind == "frozen"))
    needs = (["x", "shortcut", "parameters"], ["x"], ["shortcut"], ["parameters"])
    for case in itertools.product(edits, needs, [False, True]):
        converted, original = pair(Followed(NORMS[kind](shape), activation()))
        try:
            wanted = gradients(original, *case)
        except RuntimeError as error:
            assert "modified" in str(error)
            continue
        allowed += 1
        tolerances = {"rtol": 0.05, "atol": 0.3} if kind == "rms" else {}
        torch.testing.assert_close(gradients(converted, *case), wanted, msg=str(case), **tolerances)
    assert allowed >= 10


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
def test_rms_norm_takes_complex_inputs(dtype):
    x = torch.randn(3, 4, dtype=torch.complex128)
    original = Followed(nn.RMSNorm(4, dtype=dtype), nn.Identity())
    converted = nk.convert(copy.deepcopy(original))
    torch.testing.assert_close((converted(x, x), converted.norm(x)), (original(x, x), original.norm(x)))


@pytest.mark.parametrize("kind", [*NORMS, "joint steps"])
def test_settings_may_be_tensors(kind, monkeypatch):
    x = torch.randn(3, 3, 14, 14, dtype=torch.float64)
    if kind not in NORMS:
        joint.allow_everywhere(monkeypatch)
    models = pair(Followed(NORMS[kind](x.shape), nn.ReLU()) if kind in NORMS else joint.network())
    settings = {"eps": torch.tensor(0.5), "momentum": torch.tensor(0.5), "num_groups": torch.tensor(1)}
    for module in (*models[0].modules(), *models[1].modules()):
        vars(module).update({name: settings[name] for name in settings.keys() & vars(module)})
    for _ in range(2):
        assert_same(*models, x.requires_grad_())
        settings["eps"].div_(2), settings["momentum"].div_(2), settings["num_groups"].mul_(3)


def test_only_training_needs_the_counter():
    models = pair(Block())
    for model in models:
        del model.bn.num_batches_tracked
        model.bn.track_running_stats = False
    assert_same(*models, images())


def test_an_update_raises_the_version_of_the_counter():
    """A cache of what was derived from the statistics has no other sign of it."""
    model = nk.convert(Block().double())
    for training in (True, True, True, True, False):
        before = model.bn.num_batches_tracked._version
        model.train(training)(images())
        assert (model.bn.num_batches_tracked._version > before) == training


class GivesNoGradient(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * 1)
    backward = staticmethod(lambda ctx, dy: None)


@pytest.mark.parametrize("kind", [*NORMS, "joint steps", "joint steps in channels first"])
def test_no_gradient_does_not_become_zero(kind, monkeypatch):
    """An optimizer would decay such a parameter."""
    x = torch.randn(3, 3, 14, 14, dtype=torch.float64)
    if kind not in NORMS:
        joint.allow_everywhere(monkeypatch)
        x = x if "first" in kind else joint.last(x)
    found = []
    for model in pair(Followed(NORMS[kind](x.shape), nn.ReLU()) if kind in NORMS else joint.network()):
        leaf = x.clone().requires_grad_()
        GivesNoGradient.apply(model(leaf)).sum().backward()
        found.append([tensor.grad is None for tensor in (leaf, *model.parameters())])
    assert found[0] == found[1] and found[0][0]


@pytest.mark.parametrize("activation", [None, "relu", "leaky_relu"])
@pytest.mark.parametrize("added", [False, True])
@pytest.mark.parametrize("backend", ["numba", "triton"])
def test_a_layer_that_learns_nothing_saves_no_input(activation, added, backend, use_backend):
    device = use_backend(backend)
    layer, saved = nk.freeze(pair(nk.BatchNorm1d(4))[0].to(device)), []
    x, shortcut = (torch.randn(40, 4, dtype=torch.float64, device=device, requires_grad=True) for _ in range(2))

    def call(x, shortcut):
        return layer(x, activation=activation, residual=shortcut if added else None)

    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        y = call(x, shortcut)
    assert all(tensor.shape != x.shape for tensor in saved)
    z = F.batch_norm(x, layer.running_mean, layer.running_var, layer.weight, layer.bias) + shortcut * added
    dy, wanted = torch.randn_like(y), getattr(F, activation)(z) if activation else z
    for again in (False, True):
        found = [
            torch.autograd.grad(out, (x, shortcut), dy, retain_graph=True, create_graph=again, materialize_grads=True)
            for out in (y, wanted)
        ]
        torch.testing.assert_close(*found)


def tracking(dtype, kind=nn.BatchNorm1d, **options):
    return nk.convert(kind(1, affine=True, track_running_stats=True, **options)).to(dtype)


def through_a_file(value):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("kind", [nn.BatchNorm1d, nn.InstanceNorm1d])
@pytest.mark.parametrize("wrap", [lambda layer: layer, lambda layer: torch.compile(layer, backend="aot_eager")])
def test_16_bit_statistics_keep_their_type_and_do_not_stall(dtype, kind, wrap):
    torch.compiler.reset()
    layer, x = tracking(dtype, kind, momentum=1e-3), torch.tensor([[[1.25, 1.5]]], dtype=dtype)
    layer.running_mean.fill_(1)
    for _ in range(2):
        run = wrap(layer)
        for _ in range(200):
            run(x)
        layer = through_a_file(layer)
    assert layer.running_mean.item() == pytest.approx(1.375 - 0.375 * 0.999**400, rel=torch.finfo(dtype).eps)
    plain = kind(1, affine=True, track_running_stats=True).to(dtype)
    assert [t.dtype for t in layer.state_dict().values()] == [t.dtype for t in plain.state_dict().values()]
    plain.load_state_dict(layer.state_dict(), assign=True)
    torch.testing.assert_close(plain.eval()(x), layer.eval()(x))


@pytest.mark.parametrize("write", [lambda buffer: buffer.fill_(8), lambda buffer: buffer.data.fill_(8)])
def test_a_16_bit_buffer_that_was_written_counts(write):
    layer, x = tracking(torch.bfloat16, momentum=0.5), torch.tensor([[1.0], [3.0]], dtype=torch.bfloat16)
    layer(x)
    write(layer.running_mean)
    layer(x)
    assert layer.running_mean == 5


@pytest.mark.parametrize("how", ["training", "training where looking would wait", "half", "loading"])
def test_a_variance_that_float16_cannot_hold(how):
    x, wide = (torch.randn(4000, 1) * 1000).half(), nn.BatchNorm1d(1, momentum=1)
    wide(x.float())
    layer = nk.convert(copy.deepcopy(wide)).half() if how == "half" else tracking(torch.float16, momentum=1)
    if how == "loading":
        layer.load_state_dict(wide.state_dict())
    elif how != "half":
        (layer if how == "training" else torch.compile(layer, backend="aot_eager"))(x)
    assert layer.eval()(x).float().std().item() == pytest.approx(1, rel=0.01)
    assert layer.state_dict()["running_var"].item() == pytest.approx(wide.running_var.item(), rel=1e-4)
    assert nk.revert(layer)(x).float().std().item() == pytest.approx(1, rel=0.01)


def test_16_bit_layers_can_be_rebuilt_from_their_tensors():
    model, x = nk.convert(nn.Sequential(nn.BatchNorm1d(4), nn.ReLU())).bfloat16(), torch.randn(8, 4).bfloat16()
    model(x)
    wanted = model.eval()(x)
    torch.testing.assert_close(nn.SyncBatchNorm.convert_sync_batchnorm(model)(x), wanted)
