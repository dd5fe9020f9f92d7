"""What normkit assumes of PyTorch's private interfaces, so that a new version fails here first."""

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from normkit import _private


def test_matcher_tells_apart_everything_that_a_plan_depends_on():
    x = torch.ones(2, 3)
    matches = _private.matcher(x)
    assert matches(torch.zeros(2, 3))
    others = [
        torch.ones(3, 2),
        torch.ones(3, 2).T,
        x.double(),
        x.to("meta"),
        nn.Parameter(x, False),
        torch._neg_view(x),
        1,
    ]
    assert not any(map(matches, others))
    for context in (torch.autocast("cpu"), FlopCounterMode(display=False)):
        with context:
            assert not matches(x)
    seen = []
    torch.func.grad(lambda t: seen.append(matches(x)) or t)(torch.ones(()))
    assert seen == [False]


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this PyTorch has no TorchScript")
def test_matcher_notices_tracing():
    x, seen = torch.ones(2, 3), []
    matches = _private.matcher(x)
    torch.jit.trace(lambda t: seen.append(matches(x)) or t + 1, x, check_trace=False)
    assert seen == [False]


def test_quick_allocation():
    tensor = _private.empty_on_cpu((2, 3), (1, 2), torch.float16)
    assert (tensor.shape, tensor.stride(), tensor.dtype) == ((2, 3), (1, 2), torch.float16)


def test_watchers_are_noticed():
    assert not _private.operations_are_watched()
    with forward_ad.dual_level():
        assert _private.differentiating_forward() and _private.dual_level() == 0
    with FlopCounterMode(display=False):
        assert _private.operations_are_watched()


def test_the_runs_of_a_checkpoint_are_told_apart():
    def observe(x):
        state = (
            _private.backward_pass_id() >= 0,
            _private.inside_function_forward(),
            _private.unpack_hook() is not None,
        )
        seen.append((*state, _private.checkpoint_possible()))
        numbers.append(_private.running_node_number() if state[0] else _private.next_node_number())
        return x.sin()

    seen, numbers, x = [], [], torch.ones(1, requires_grad=True)
    for reentrant in (True, False):
        checkpoint(observe, x, use_reentrant=reentrant).backward()
    assert seen == [
        (False, True, False, True),
        (True, False, False, True),
        (False, False, True, True),
        (True, False, True, True),
    ]
    assert numbers[1] < numbers[0] and numbers[3] >= numbers[2]
    for context in (torch.no_grad(), torch.inference_mode()):
        with context:
            assert not _private.checkpoint_possible()


def test_gradients_without_memory():
    assert _private.has_memory(torch.ones(1)) and not _private.has_memory(torch._efficientzerotensor(1))


def test_writes_in_place_raise_the_version():
    x = torch.ones(1)
    assert _private.version(x) < _private.version(x.add_(1))


def test_autocast_rules():
    assert _private.autocast_widens("layer", "cuda") and not _private.autocast_widens("batch", "cuda")


def test_hooks_of_every_kind_are_noticed():
    for name in ("forward_hook", "forward_pre_hook", "full_backward_hook", "full_backward_pre_hook"):
        module = nn.ReLU()
        for register in (getattr(module, f"register_{name}"), getattr(nn.modules.module, f"register_module_{name}")):
            with register(print):
                assert not _private.is_plain_call(module)
        assert _private.is_plain_call(module)
    module.compile()
    assert not _private.is_plain_call(module)


def test_fx_tracing_is_noticed():
    seen = []
    torch.fx.symbolic_trace(lambda x: seen.append(_private.module_calls_are_traced()) or x)
    assert seen == [True] and not _private.module_calls_are_traced()


def test_constant_functions_are_marked_as_the_compiler_marks_them():
    ours, theirs = (_private.constant_when_compiled(lambda: 1), torch.compiler.assume_constant_result(lambda: 1))
    assert vars(ours) == vars(theirs)


def test_names_that_exist_only_with_a_gpu_build():
    names = ("_cuda_getDevice", "_cuda_getCurrentRawStream")
    assert all(hasattr(torch._C, name) == torch.backends.cuda.is_built() for name in names)
    assert hasattr(nn.Module, _private.REPLICATE)
