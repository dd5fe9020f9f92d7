"""A checkpoint's repeat takes the path of its first run, whatever has changed around it."""

import contextlib
import functools

import joint
import pytest
import torch
from models import Block, assert_all_near, images, pair
from torch import nn
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

import normkit.torch as nk
from normkit.torch._run import cache, plain


@contextlib.contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def counting():
    return FlopCounterMode(display=False)


def every_norm():
    tracking = nn.InstanceNorm2d(4, affine=True, track_running_stats=True)
    return nn.Sequential(Block(), nn.GroupNorm(2, 4), nn.SiLU(), tracking, nn.LayerNorm(48), nn.RMSNorm(48))


def assert_as_without_checkpoint(build, x, forward=contextlib.nullcontext, backward=contextlib.nullcontext, **options):
    converted, original = pair(build())
    with forward():
        y = checkpoint(converted, x, use_reentrant=False, **options)
    with backward():
        y.cos().sum().backward()
    original(x).cos().sum().backward()
    found = [
        {f"gradient of {name}": p.grad for name, p in model.named_parameters() if p.requires_grad} | model.state_dict()
        for model in (converted, original)
    ]
    assert_all_near(*found, 1e-9)


SURROUNDINGS = {
    "a mode in the first run": {"forward": counting},
    "a mode in the repeat": {"backward": counting},
    "other threads": {"forward": functools.partial(threads, 1), "backward": functools.partial(threads, 3)},
}


@pytest.mark.parametrize("change", SURROUNDINGS)
def test_layers(change):
    assert_as_without_checkpoint(every_norm, images(4, 4, 48, 48), **SURROUNDINGS[change])


@pytest.mark.parametrize("change", SURROUNDINGS)
def test_joint_steps(change, monkeypatch):
    taken = joint.allow_everywhere(monkeypatch)
    assert_as_without_checkpoint(joint.network, joint.last(images(2, 3, 14, 14)), **SURROUNDINGS[change])
    assert set(taken) == (set() if change == "a mode in the first run" else set(joint.STEPS))


@pytest.mark.parametrize("saved", [torch.ops.aten.mul.Tensor, torch.ops.aten.sum.dim_IntList])
def test_selective_checkpointing_sees_the_same_operations_twice(saved):
    def policy(context, operator, *arguments, **keywords):
        return CheckpointPolicy.MUST_SAVE if operator is saved else CheckpointPolicy.MUST_RECOMPUTE

    contexts = functools.partial(create_selective_checkpoint_contexts, policy)
    assert_as_without_checkpoint(lambda: nn.Sequential(Block(), Block()), images(), context_fn=contexts)


def test_a_device_without_kernels(use_backend, monkeypatch):
    use_backend("numba")
    monkeypatch.setattr(cache, "backend_for", lambda device: None)
    monkeypatch.setattr(plain, "_DEVICES_WITH_INEXACT_BATCH_NORM", ())
    assert_as_without_checkpoint(every_norm, images(2, 4, 3, 48))


def test_meta_tensors():
    x = torch.empty(2, 4, 3, 48, device="meta", requires_grad=True)
    checkpoint(nk.convert(every_norm()).to("meta"), x, use_reentrant=False).sum().backward()
    assert x.grad.shape == x.shape
