"""Every private PyTorch interface that normkit calls. `tests/test_private.py` checks each."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch._C._dynamo import guards as _guards
from torch.autograd import forward_ad
from torch.nn.modules import module as _module

Function = TypeVar("Function", bound=Callable[..., Any])

REPLICATE = "_replicate_for_data_parallel"
_MODULE_CALL = nn.Module._wrapped_call_impl

BatchNormBase = nn.modules.batchnorm._BatchNorm
InstanceNormBase = nn.modules.instancenorm._InstanceNorm

transforms_active = torch._C._are_functorch_transforms_active
backward_pass_id = torch._C._current_graph_task_id  # -1 outside a backward pass
next_node_number = torch._C._autograd._get_sequence_nr
_dispatch_modes = torch._C._len_torch_dispatch_stack
_tracing_state = torch._C._get_tracing_state
_saved_tensor_hooks = torch._C._autograd._top_saved_tensors_default_hooks
_forward_grad_enabled = torch._C._is_fwd_grad_enabled
outside_function_modes = torch._C.DisableTorchFunction

# (shape, strides, dtype) -> tensor, in half the time of `torch.empty_like`. On a GPU, the current one.
empty_on_cpu: Callable[..., Tensor] = _guards._empty_strided_cpu  # type: ignore[attr-defined]
empty_on_gpu: Callable[..., Tensor] = _guards._empty_strided_cuda  # type: ignore[attr-defined]


def current_gpu() -> int:
    return torch._C._cuda_getDevice()


def current_gpu_stream(device_index: int) -> int:
    return torch._C._cuda_getCurrentRawStream(device_index)


def matcher(*tensors: Tensor) -> Callable[..., bool]:
    """A quick test that tensors are like these in class, shape, strides, type, device and dispatch keys.

    The keys cover autocast, inference mode, tracing, `torch.func` and dispatch modes as well.
    It fails where one tensor is given twice.
    """
    guards = _guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
    return guards.check


def differentiating_forward() -> bool:
    """Whether `torch.func` or forward-mode differentiation is at work."""
    return transforms_active() or forward_ad._current_level >= 0


def operations_are_watched() -> bool:
    """Whether something needs to see PyTorch operations, and would miss a kernel."""
    return bool(differentiating_forward() or _dispatch_modes() or _tracing_state())


def call_backward_directly(function: Any) -> None:
    """Skip the two wrappers that autograd puts around a function's backward, a microsecond a call."""
    function._backward_cls.apply = function.backward


def batch_norm_state(layer: nn.Module) -> tuple[Any, ...]:
    """Weight, bias, mean, variance, and a value that changes when PyTorch writes to the last two.

    All None where a wrapper has moved them, or inside a reentrant checkpoint.
    """
    parameters, buffers = layer._parameters, layer._buffers
    try:
        mean: Any = buffers["running_mean"]
        variance: Any = buffers["running_var"]
        versions = None if mean.is_inference() else (mean._version, variance._version)
        if _forward_grad_enabled() or torch.is_inference_mode_enabled():
            return parameters["weight"], parameters["bias"], mean, variance, (id(mean), id(variance), versions)
    except (AttributeError, KeyError, RuntimeError):
        pass
    return (None,) * 5


def state_unless_special(layer: nn.Module, names: list[str | None]) -> tuple[Any, Any, list[Any] | None]:
    """Weight, bias and the named buffers, with None for None.

    No buffers where one is gone, in forward-mode differentiation, or where a checkpoint may be at work.
    """
    parameters, buffers = layer._parameters, layer._buffers
    state = [buffers.get(name or "") for name in names]
    for name, tensor in zip(names, state, strict=True):
        if name and tensor is None:
            return None, None, None
    special = forward_ad._current_level >= 0 or checkpoint_possible()
    return parameters.get("weight"), parameters.get("bias"), None if special else state


def version(tensor: Tensor) -> int:
    """Rises with every write in place."""
    return tensor._version


def dual_level() -> int:
    return forward_ad._current_level


def has_memory(tensor: Tensor) -> bool:
    """False for the batched and the all-zero gradients that autograd may hand to a backward pass."""
    return type(tensor) is Tensor and torch._C._has_storage(tensor) and not tensor._is_zerotensor()


def running_node_number() -> int:
    node = torch._C._current_autograd_node()
    return -1 if node is None else int(node._sequence_nr())


def checkpoint_possible() -> bool:
    """False where this call is certainly outside a checkpoint's first run and its repeat."""
    return (
        backward_pass_id() >= 0
        or _saved_tensor_hooks(False) is not None
        or (not _forward_grad_enabled() and inside_function_forward())
    )


def unpack_hook() -> Callable[..., Any] | None:
    """The innermost hook on saved tensors. Each non-reentrant checkpoint has its own."""
    hooks = _saved_tensor_hooks(False)
    return None if hooks is None else hooks[1]


def inside_function_forward() -> bool:
    """Whether an autograd function's forward is running, as it is for a reentrant checkpoint."""
    return not _forward_grad_enabled() and not torch.is_inference_mode_enabled()


_AUTOCAST_RULES = {
    (kind, device)
    for kind in ("batch", "instance", "group", "layer", "rms")
    for device in ("cpu", "cuda", "mps", "xpu")
    if torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{kind}_norm", f"Autocast{device.upper()}")
}


def autocast_widens(kind: str, device_type: str) -> bool:
    """Whether autocast has a rule for a norm. Every such rule says float32."""
    return (kind, device_type) in _AUTOCAST_RULES


@contextlib.contextmanager
def outside_transforms() -> Iterator[Callable[[Tensor], Tensor | None]]:
    """Suspend `torch.func`. Gives a function for a tensor's plain value: None if `vmap` batches it."""
    functorch = torch._C._functorch

    def plain(tensor: Tensor) -> Tensor | None:
        while functorch.is_functorch_wrapped_tensor(tensor):
            if functorch.is_batchedtensor(tensor):
                return None
            tensor = functorch.get_unwrapped(tensor)
        return tensor

    with torch._C._DisableFuncTorch():
        yield plain


def is_transformed(tensor: Tensor) -> bool:
    return bool(torch._C._functorch.is_functorch_wrapped_tensor(tensor))


def sum_over_ranks(tensor: Tensor, group: Any) -> Tensor:
    """An all-reduce that autograd and the compiler can both follow."""
    from torch.distributed import _functional_collectives as collectives

    return collectives.wait_tensor(collectives.all_reduce(tensor, "sum", group))


def constant_when_compiled(function: Function) -> Function:
    """`torch.compiler.assume_constant_result`, without the second that importing the compiler takes."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@constant_when_compiled
def exporting() -> bool:
    """Asked outside the trace, because inside it PyTorch 2.11 answers True under `torch.compile` too."""
    return torch.compiler.is_exporting()


def surely(condition: bool) -> bool:
    """While compiling: whether a condition on sizes holds for all sizes that the graph will meet."""
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    return statically_known_true(condition)


def has_stock_call(module: nn.Module) -> bool:
    return type(module).__call__ is _MODULE_CALL


def is_plain_call(module: nn.Module) -> bool:
    """Whether calling the module does nothing but run its `forward`."""
    return type(module).__call__ is _MODULE_CALL and not (
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or _module._global_forward_hooks
        or _module._global_forward_pre_hooks
        or _module._global_backward_hooks
        or _module._global_backward_pre_hooks
        or module._compiled_call_impl is not None
    )


def module_calls_are_traced() -> bool:
    """`torch.fx` replaces `Module.__call__` while it traces."""
    return nn.Module.__call__ is not _MODULE_CALL or _tracing_state() is not None


@functools.cache
def let_cpu_data_parallel_accept(kind: type) -> None:
    """DistributedDataParallel refuses any `nn.SyncBatchNorm` on the CPU, where PyTorch's own cannot run."""
    parallel = nn.parallel.DistributedDataParallel
    check = parallel._passing_sync_batchnorm_handle

    def check_the_others(self: Any, module: nn.Module) -> None:
        others = [layer for layer in module.modules() if not isinstance(layer, kind)]
        check(self, SimpleNamespace(modules=lambda: others))

    parallel._passing_sync_batchnorm_handle = check_the_others  # type: ignore[method-assign]


def parameters(module: nn.Module) -> dict[str, Any]:
    """By name, without the microsecond that each attribute lookup costs."""
    return module._parameters


def buffers(module: nn.Module) -> dict[str, Any]:
    return module._buffers


def unbatched_rank(instance_norm: Any) -> int:
    return int(instance_norm._get_no_batch_dim())


def replace_parameters(module: nn.Module, values: dict[str, Any]) -> None:
    """For a shallow copy, which otherwise shares its table of parameters with the original."""
    module._parameters = module._parameters | values


def refuse_quantization_fusers(replacements: dict[type, type], refuse: Callable[..., Any]) -> None:
    """`fuse_modules` looks its patterns up by exact class, and would only say that it found none."""
    mappings = sys.modules.get("torch.ao.quantization.fuser_method_mappings")
    table = getattr(mappings, "_DEFAULT_OP_LIST_TO_FUSER_METHOD", {})
    for pattern in list(table):
        table.setdefault(tuple(replacements.get(kind, kind) for kind in pattern), refuse)
