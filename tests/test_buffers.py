"""No kernel gets an address whose type, size, device and writability have not been checked."""

import copy

import joblib
import joint
import numpy as np
import pytest
import torch
from joint import last
from models import images, pair
from oracle import assert_near
from torch import nn
from torch.autograd.graph import saved_tensors_hooks

import normkit.torch as nk
from normkit.numpy import BatchNorm2D, InstanceNorm2D


def floats(convert):
    return lambda tensor: convert(tensor.detach()) if tensor.is_floating_point() else tensor


def off_by_one(tensor):
    return torch.cat([tensor.flatten()[:1], tensor.flatten()])[1:].view(tensor.shape)


# What the hook makes of each saved tensor, and the error that this alone causes.
HOOKS = {
    "narrower": (floats(lambda t: t.half().float()), 5e-3),
    "wider": (lambda t: t if t.dtype == torch.bool else t.detach().double(), 1e-5),
    "everything through bfloat16": (lambda t: t.detach().bfloat16().to(t.dtype), 5e-2),
    "negative view": (floats(lambda t: torch._neg_view(-t)), 1e-5),
    "with gaps": (lambda t: torch.stack([t.detach()] * 2, -1)[..., 0], 1e-5),
    "misaligned": (lambda t: off_by_one(t.detach()), 1e-5),
}


@pytest.mark.parametrize("hook", HOOKS)
@pytest.mark.parametrize("activation", ["relu", "silu"])
def test_saved_tensors_may_come_back_in_any_form(hook, activation, device):
    """The variance is past float16's range."""
    (change, tolerance), layer = HOOKS[hook], nk.BatchNorm1d(8, device=device)
    x, residual = (torch.randn(4, 8, 9, device=device).mul(scale).requires_grad_() for scale in (1000, 1))
    inputs, dy = (x, residual, layer.weight, layer.bias), torch.randn_like(x)
    fused = {"activation": activation, "residual": residual, "mask": dy[:, 0] > -1}
    wanted = torch.autograd.grad(layer(x, **fused), inputs, dy)
    with saved_tensors_hooks(change, lambda tensor: tensor):
        y = layer(x, **fused)
    for actual, expected in zip(torch.autograd.grad(y, inputs, dy), wanted, strict=True):
        assert_near(actual, expected, tolerance)


JOINED = {"covariance": joint.Tail, "pooling": lambda: joint.stem(8)}


@pytest.mark.parametrize("step", JOINED)
@pytest.mark.parametrize("hook", ["wider", "negative view", "with gaps", "misaligned"])
def test_so_may_those_of_the_joint_steps(step, hook, monkeypatch):
    taken, model = joint.allow_everywhere(monkeypatch), nk.convert(JOINED[step]())
    x = last(torch.randn(2, 8, 6, 6))
    wanted = joint.outcome(copy.deepcopy(model), [x])
    with saved_tensors_hooks(HOOKS[hook][0], lambda tensor: tensor):
        torch.testing.assert_close(joint.outcome(model, [x]), wanted, rtol=0, atol=0)
    assert taken[step] == 2


@pytest.mark.parametrize("build", [lambda: nn.Sequential(nn.BatchNorm2d(8), nn.ReLU()), *JOINED.values()])
def test_a_saved_tensor_of_another_size_is_refused(build, monkeypatch):
    joint.allow_everywhere(monkeypatch)
    model, x, count = nk.convert(build()), last(torch.randn(2, 8, 6, 6)).requires_grad_(), []
    with saved_tensors_hooks(lambda tensor: count.append(1) or tensor, lambda tensor: tensor):
        model(x).sum().backward()
    for place in range(len(count)):
        places = iter(range(len(count)))
        with saved_tensors_hooks(lambda t: t.detach()[:-1] if next(places) == place else t, lambda t: t):  # noqa: B023
            y = model(x)
        with pytest.raises(RuntimeError, match="changed shape"):
            y.sum().backward()


@pytest.mark.parametrize("step", JOINED)
def test_a_type_that_changes_between_the_passes_of_a_joint_step_is_refused(step, monkeypatch):
    joint.allow_everywhere(monkeypatch)
    model = nk.convert(JOINED[step]())
    y = model(last(torch.randn(2, 8, 6, 6)))
    model.half()
    with pytest.raises(RuntimeError, match="changed shape, type or device"):
        y.sum().backward()


@pytest.mark.parametrize("name", ["x", "weight", "running_var", "num_batches_tracked"])
@pytest.mark.parametrize(("offset", "share_left"), [(0, 0), (1, 0), (0, 0.5), (1, 0.5)])
def test_a_storage_that_has_shrunk_is_refused(name, offset, share_left):
    layer, x = nk.BatchNorm1d(64), torch.randn(4, 64)
    tensor = x if name == "x" else getattr(layer, name)
    tensor.data = torch.stack([tensor.data] * (1 + offset))[offset]
    y, counter = layer(x), layer.num_batches_tracked.clone()
    storage = tensor.untyped_storage()
    storage.resize_(int(storage.nbytes() * share_left))
    with pytest.raises(RuntimeError, match="freed"):
        layer(x)
    if name in ("x", "weight"):
        assert layer.num_batches_tracked == counter
        with pytest.raises(RuntimeError, match="freed"):
            y.sum().backward()


@pytest.mark.parametrize("name", ["weight", "bias", "running_mean", "running_var"])
@pytest.mark.parametrize("hook", ["negative view", "with gaps", "misaligned"])
@pytest.mark.parametrize("training", [True, False])
def test_state_may_lie_in_memory_in_any_way(name, hook, training, device):
    converted, original = (model.to(device).train(training) for model in pair(nn.BatchNorm2d(4)))
    changed = HOOKS[hook][0](getattr(converted, name))
    setattr(converted, name, nn.Parameter(changed) if name in ("weight", "bias") else changed)
    x = images().to(device)
    torch.testing.assert_close(converted(x), original(x))
    torch.testing.assert_close(converted.state_dict(), original.state_dict())


@pytest.mark.parametrize("kind", [nk.BatchNorm1d, nk.InstanceNorm1d])
def test_a_momentum_that_was_never_set_is_checked(kind):
    layer, x = kind(3, track_running_stats=True), torch.randn(2, 3, 4)
    layer(x)
    vars(layer)["momentum"] = -1.0
    with pytest.raises(ValueError, match="momentum must be between"):
        layer(x)


X = np.random.default_rng(0).normal(size=(4, 3, 5, 5))


@pytest.mark.parametrize("build", [BatchNorm2D, lambda size: InstanceNorm2D(size, track_running_stats=True)])
@pytest.mark.parametrize("mode", ["r", "r+"])
def test_a_numpy_layer_on_a_memory_map_trains_on_its_own_copy(build, mode, tmp_path):
    joblib.dump(wanted := build(3), path := tmp_path / "layer.joblib")
    stored, layer = path.read_bytes(), joblib.load(path, mmap_mode=mode)
    np.testing.assert_array_equal(layer(X), wanted(X))
    np.testing.assert_equal(layer.state_dict(), wanted.state_dict())
    assert path.read_bytes() == stored


def test_numpy_state_that_is_changed_in_place():
    layer, wanted = BatchNorm2D(3), BatchNorm2D(3)
    layer.running_var.flags.writeable = False
    vars(layer)["running_mean"] = np.zeros(6, np.float32)[::2]
    layer(X), wanted(X)
    np.testing.assert_equal(layer.state_dict(), wanted.state_dict())
    layer.gamma.resize(2, refcheck=False)
    with pytest.raises(ValueError, match=r"gamma must .* \(3,\), got \(2,\)"):
        layer(X)
