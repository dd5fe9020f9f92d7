"""What normkit assumes of PyTorch's private interfaces, so that a new version fails here first."""

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from normkit.torch._compat import private


def test_matcher_tells_apart_everything_that_a_plan_depends_on():
    x = torch.ones(2, 3)
    matches = private.matcher(x)
    assert matches(torch.zeros(2, 3))
    others = [
        torch.ones(3, 2),
        torch.ones(3, 2).T,
        x.double(),
        x.to("meta"),
        nn.Parameter(x, False),
        torch._neg_view(x),
        x.clone().requires_grad_(),
        1,
    ]
    assert not any(map(matches, others))
    with torch.autocast("cpu"):
        assert not matches(x)


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this PyTorch has no TorchScript")
def test_tracing_is_noticed():
    seen = []
    torch.jit.trace(lambda t: seen.append(private.operations_are_watched()) or t + 1, torch.ones(1), check_trace=False)
    assert seen == [True]


def test_quick_allocation():
    tensor = private.empty_on_cpu((2, 3), (1, 2), torch.float16)
    assert (tensor.shape, tensor.stride(), tensor.dtype) == ((2, 3), (1, 2), torch.float16)


def test_watchers_are_noticed():
    assert not private.operations_are_watched()
    with forward_ad.dual_level():
        assert private.differentiating_forward()
    with FlopCounterMode(display=False):
        assert private.operations_are_watched()
    seen = []
    torch.func.grad(lambda t: seen.append(private.operations_are_watched()) or t)(torch.ones(()))
    assert seen == [True]


def test_function_modes_are_noticed_but_for_the_default_device():
    with torch.device("cpu"):
        assert not private.under_function_mode()
    with torch.overrides.BaseTorchFunctionMode(), torch.device("cpu"):
        assert private.under_function_mode()


def test_a_replaced_convolution_is_noticed():
    convolution = nn.Conv2d(1, 1, 1)
    assert private.convolves_as_usual(convolution)
    convolution._conv_forward = lambda x, weight, bias: "replaced"
    assert convolution(torch.ones(1)) == "replaced" and not private.convolves_as_usual(convolution)


def test_the_runs_of_a_checkpoint_are_told_apart():
    def observe(x):
        state = (
            private.backward_pass_id() >= 0,
            private.inside_function_forward(),
            private.saved_tensor_hooks(False) is not None,
        )
        seen.append((*state, private.checkpoint_possible()))
        numbers.append(private.running_node_number() if state[0] else private.next_node_number())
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
            assert not private.checkpoint_possible()


def test_gradients_without_memory():
    assert private.have_storage(torch.ones(1)) and not private.have_storage(torch._efficientzerotensor(1))


def test_a_detached_view_is_no_view_but_counts_its_edits():
    base = torch.ones(2)
    view, before = base[:1], private.version(base)
    assert private.is_view(view) and not private.is_view(view.detach().add_(1))
    assert private.version(base) != before


def test_writes_in_place_raise_the_version():
    x = torch.ones(1)
    assert private.version(x) != (before := private.version(x.add_(1)))
    private.note_writes((x,))
    assert private.version(x) != before


def test_autocast_rules():
    assert private.autocast_widens("layer", "cuda") and not private.autocast_widens("batch", "cuda")


def test_hooks_of_every_kind_are_noticed():
    for name in ("forward_hook", "forward_pre_hook", "full_backward_hook", "full_backward_pre_hook"):
        module = nn.ReLU()
        for register in (getattr(module, f"register_{name}"), getattr(nn.modules.module, f"register_module_{name}")):
            with register(print):
                assert not private.is_plain_call(module)
        assert private.is_plain_call(module)
    module.compile()
    assert not private.is_plain_call(module)


def test_fx_tracing_is_noticed():
    seen = []
    torch.fx.symbolic_trace(lambda x: seen.append(private.recording()) or x)
    assert seen == [True] and not private.recording()


def test_constant_functions_are_marked_as_the_compiler_marks_them():
    ours, theirs = (private.constant_when_compiled(lambda: 1), torch.compiler.assume_constant_result(lambda: 1))
    assert vars(ours) == vars(theirs)


def test_names_that_exist_only_with_a_gpu_build():
    names = ("_cuda_getDevice", "_cuda_getCurrentRawStream")
    assert all(hasattr(torch._C, name) == torch.backends.cuda.is_built() for name in names)
    assert hasattr(nn.Module, private.REPLICATE) and hasattr(nn.Module, private.CALL)


def test_writes_that_leave_the_version_alone_are_noticed():
    for use, unwritten in [(torch.sum, True), (lambda t: t.data.add_(1), False), (lambda t: t.numpy().fill(0), False)]:
        private.watch_for_writes(tensor := torch.ones(3))
        use(tensor)
        assert private.stop_watching_for_writes(tensor) == unwritten
    assert private.sees_hooks()
