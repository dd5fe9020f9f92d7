"""Every private PyTorch name that normkit reads, each with what serves where a version lacks it.

A fall-back costs speed and one warning. `tests/test_private.py` checks each name, and runs without each.
"""

import contextlib
import inspect
import operator
from collections.abc import Callable, Iterator
from types import BuiltinFunctionType
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

from normkit._core.backend import warn_once
from normkit._core.call import Call

if TYPE_CHECKING:
    BatchNormBase = nn.modules.batchnorm._BatchNorm
    InstanceNormBase = nn.modules.instancenorm._InstanceNorm
    TrackingBase = nn.modules.batchnorm._NormBase
else:
    BatchNormBase, InstanceNormBase = nn.BatchNorm1d.__base__, nn.InstanceNorm1d.__base__
    TrackingBase = BatchNormBase.__base__

# Methods of a module that PyTorch looks up on the instance. Should one go, ours is never called.
REPLICATE, APPLY, SAVE, LOAD = "_replicate_for_data_parallel", "_apply", "_save_to_state_dict", "_load_from_state_dict"
CALL, CHILDREN = "_call_impl", "_modules"
STATE_OF_A_CALL = (
    "_forward_hooks",
    "_forward_pre_hooks",
    "_backward_hooks",
    "_backward_pre_hooks",
    "_compiled_call_impl",
)
_MODULE_CALL, _MODULE_CALL_IMPL, _every = nn.Module.__call__, getattr(nn.Module, CALL, None), nn.modules.module
_is_compiling = torch.compiler.is_compiling
_CHECKPOINT = "torch.utils.checkpoint"
_ORDINARY = {Tensor, nn.Parameter}
FUNCTIONS: list[str] = []


def _missing(name: str) -> None:
    warn_once("torch", f"PyTorch {torch.__version__} has no {name}, so normkit runs slower; please report this")


def _private[Function: Callable[..., object]](path: str, fallback: Function) -> Function:
    FUNCTIONS.append(path)
    try:
        return operator.attrgetter(path)(torch)
    except AttributeError:
        return lambda *arguments, **keywords: _missing(f"torch.{path}") or fallback(*arguments, **keywords)  # type: ignore


# Allocation and comparison


def _storage_opens(tensor: Tensor) -> bool:
    try:
        return tensor.untyped_storage() is not None
    except (NotImplementedError, RuntimeError):
        return False


def empty_on(device: torch.device | str) -> Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], Tensor]:
    return lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype, device=device)


# In half the time of the public function. On a GPU, the current one.
empty_on_cpu = _private("_C._dynamo.guards._empty_strided_cpu", empty_on("cpu"))
empty_on_gpu = _private("_C._dynamo.guards._empty_strided_cuda", empty_on("cuda"))
current_gpu = _private("_C._cuda_getDevice", torch.cuda.current_device)
current_gpu_stream = _private(
    "_C._cuda_getCurrentRawStream", lambda index: torch.cuda.current_stream(index).cuda_stream
)
_has_storage = _private("_C._has_storage", _storage_opens)
is_view = _private("Tensor._is_view", lambda tensor: True)
_is_zero_tensor = _private("Tensor._is_zerotensor", lambda tensor: tensor.numel() > 0 and tensor.data_ptr() == 0)


def quick_empty_on(device: torch.device) -> Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], Tensor]:
    def on_gpu(shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return (empty_on_gpu if current_gpu() == index else elsewhere)(shape, strides, dtype)

    index, elsewhere = device.index, empty_on(device)
    return empty_on_cpu if device.type == "cpu" else on_gpu


class _SlowGuards:
    def __init__(self, *tensors: Tensor, **options: None) -> None:
        self.expected = list(map(self.traits, tensors))

    def traits(self, t: Tensor) -> tuple[object, ...]:
        if not have_storage(t) or t.is_nested:
            return ()
        autocasts = not t.is_meta and torch.is_autocast_enabled(t.device.type)
        return type(t), t.shape, t.stride(), t.dtype, t.device, t.requires_grad, t.is_neg(), autocasts

    def check(self, *tensors: Tensor) -> bool:
        return list(map(self.traits, tensors)) == self.expected


_guards = _private("_C._dynamo.guards.TensorGuards", _SlowGuards)


def matcher(*tensors: Tensor) -> Callable[..., bool]:
    """A quick test that tensors are like these in class, shape, strides, type, device, sign and need of gradients.

    It also tells whether autocast is on. It may fail where one tensor is given twice.
    """
    return _guards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


def have_storage(*tensors: Any) -> bool:
    """False for subclasses, and for the batched and all-zero gradients that autograd may hand to a backward pass."""
    return (
        _ORDINARY.issuperset(map(type, tensors))
        and all(map(_has_storage, tensors))
        and not any(map(_is_zero_tensor, tensors))
    )


def library_path() -> str:
    """Of PyTorch's compiled module, which is linked with its OpenMP runtime."""
    return str(torch._C.__file__)


note_writes = _private("_C._increment_version", torch.autograd.graph.increment_version)


def version(tensor: Tensor) -> object:
    """Changes with every write in place."""
    return getattr(tensor, "_version", object())


# What is watching the operations. In doubt, something is.

transforms_active = _private("_C._are_functorch_transforms_active", lambda: True)
_dispatch_modes = _private("_C._len_torch_dispatch_stack", lambda: 1)
tracing_state = _private("_C._get_tracing_state", lambda: torch.jit.is_tracing() or None)
_function_modes = _private("_C._len_torch_function_stack", lambda: int(torch.overrides.has_torch_function((None,))))
_function_mode_at = _private("_C._get_function_stack_at", lambda place: None)
outside_function_modes = _private("_C.DisableTorchFunction", contextlib.nullcontext)
_outside_transforms = _private("_C._DisableFuncTorch", contextlib.nullcontext)
is_transformed = _private("_C._functorch.is_functorch_wrapped_tensor", lambda t: torch.func.debug_unwrap(t) is not t)
_is_batched = _private("_C._functorch.is_batchedtensor", lambda t: _unwrapped(t).dim() > t.dim())
_has_kernel = _private("_C._dispatch_has_kernel_for_dispatch_key", lambda name, key: None)


def differentiating_forward() -> bool:
    """Whether `torch.func` or forward-mode differentiation is at work."""
    return transforms_active() or getattr(forward_ad, "_current_level", 0) >= 0


def operations_are_watched() -> bool:
    """Whether something needs to see PyTorch's operations, and would miss a kernel."""
    level = getattr(forward_ad, "_current_level", 0)
    return level >= 0 or _dispatch_modes() > 0 or transforms_active() or tracing_state() is not None


def under_function_mode() -> bool:
    """Other than the one that sets the default device."""
    count = _function_modes()
    return count > 0 and any([type(_function_mode_at(i)).__name__ != "DeviceContext" for i in range(count)])  # noqa: C419


def recording() -> bool:
    """Whether a tracer or an exporter is at work. `torch.fx` replaces `Module.__call__` while it traces."""
    if _is_compiling():
        return exporting()
    return nn.Module.__call__ is not _MODULE_CALL or tracing_state() is not None


def _unwrapped(tensor: Tensor) -> Tensor:
    return torch.func.debug_unwrap(tensor, recurse=False)


@contextlib.contextmanager
def outside_transforms() -> Iterator[Callable[[Tensor], Tensor | None]]:
    """Suspend `torch.func`. Gives a function for a tensor's plain value: None if `vmap` batches it."""

    def plain(tensor: Tensor) -> Tensor | None:
        while is_transformed(tensor):
            if _is_batched(tensor):
                return None
            tensor = _unwrapped(tensor)
        return tensor

    with _outside_transforms():
        yield plain


def constant_when_compiled[Function: Callable[..., object]](function: Function) -> Function:
    """`torch.compiler.assume_constant_result`, without the second that importing the compiler takes."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


# Not None where code runs outside the graphs of a compiled function, as it does around a graph break.
frame_compiler = _private("_C._dynamo.eval_frame.get_eval_frame_callback", lambda: None)


def only_inlined[Function: Callable[..., object]](*, callees_too: bool) -> Callable[[Function], Function]:
    """The compiler traces the function as part of its caller. Where that fails, it runs as it is."""

    def mark(function: Function) -> Function:
        with contextlib.suppress(AttributeError, TypeError):
            frames: Any = torch._C._dynamo.eval_frame
            skip, usual = frames._FrameAction.SKIP, frames._FrameAction.DEFAULT
            frames.set_code_exec_strategy(
                function.__code__, frames._FrameExecStrategy(skip, skip if callees_too else usual)
            )
        return function

    return mark


def usual_size(size: int) -> int:
    """Under dynamic shapes, that of the first input. A test on it does not make the compiler start again."""
    if not _is_compiling():
        return size
    from torch.fx.experimental import symbolic_shapes

    name = "optimization_hint" if hasattr(symbolic_shapes, "optimization_hint") else "size_hint"
    return getattr(symbolic_shapes, name)(size, 1 << 24) if hasattr(symbolic_shapes, name) else size


@constant_when_compiled
def exporting() -> bool:
    """Asked outside the trace, because inside it PyTorch 2.11 answers True under `torch.compile` too."""
    return torch.compiler.is_exporting()


@constant_when_compiled
def autocast_widens(kind: str, device_type: str) -> bool:
    """Whether autocast has a rule for a norm. Every such rule says float32."""
    has_rule = _has_kernel(f"aten::{kind}_norm", f"Autocast{device_type.upper()}")
    # As PyTorch's documentation lists them.
    return device_type != "cpu" and kind in ("group", "layer") if has_rule is None else has_rule


# Which of its own operators PyTorch would run

_batch_norm_backend = _private("_C._select_batch_norm_backend", lambda *arguments: "Cudnn")


def takes_cudnn(call: Call[Tensor]) -> bool:
    state, norm = (call.weight, call.bias, call.running_mean, call.running_var), call.norm
    if any(tensor is None for tensor in state[:2]):
        return False
    # It takes no None for the running statistics, and only their presence matters.
    weight, bias, mean, variance = (call.weight if tensor is None else tensor for tensor in state)
    backend = _batch_norm_backend(call.x, weight, bias, mean, variance, not norm.from_running, norm.eps)
    return "Native" not in str(backend)


def fuses_rms_norm(x: Tensor, weight: Tensor | None) -> bool:
    """Whether it is one operator that saves x. Elsewhere it is a chain of them."""
    return x.is_cuda and x.is_contiguous() and (weight is None or weight.dtype == x.dtype)


# Autograd and checkpoints


def _backward_pass_by_stack() -> int:
    """Finds the one backward pass that matters here, that of a checkpoint."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_globals.get("__name__") == _CHECKPOINT and frame.f_code.co_name in ("backward", "recompute_fn"):
            return id(frame)
        frame = frame.f_back
    return -1


backward_pass_id = _private("_C._current_graph_task_id", _backward_pass_by_stack)  # -1 outside a backward pass
next_node_number = _private("_C._autograd._get_sequence_nr", lambda: 0)
_running_node = _private("_C._current_autograd_node", lambda: None)
# The innermost (pack, unpack), or None. Each run of a non-reentrant checkpoint has its own.
saved_tensor_hooks = _private("_C._autograd._top_saved_tensors_default_hooks", lambda ignore_tracing: None)
_forward_grad_enabled = _private("_C._is_fwd_grad_enabled", torch.is_grad_enabled)


_lazy_clone = _private("_lazy_clone", lambda tensor: tensor)
_is_copied_on_write = _private("_C._is_cow_tensor", lambda tensor: False)


def sees_hooks() -> bool:
    """Whether `saved_tensor_hooks` can be trusted to find the user's."""
    return isinstance(saved_tensor_hooks, BuiltinFunctionType)


def watch_for_writes(tensor: Tensor) -> None:
    """Marks its storage as copy-on-write. The clone is dropped at once, so a write only takes the mark off."""
    with contextlib.suppress(RuntimeError):  # some allocators cannot
        _lazy_clone(tensor)


def stop_watching_for_writes(tensor: Tensor) -> bool:
    """Whether it is sure that nothing has written to the storage since `watch_for_writes`."""
    unwritten = _is_copied_on_write(tensor)
    tensor.data_ptr()
    return unwritten


def without_wrappers(function: Any) -> Callable[..., Any]:
    """An autograd function's `apply`, for plain tensors outside `torch.func`. It saves microseconds in each pass."""
    with contextlib.suppress(AttributeError):
        function._backward_cls.apply = function.backward
    return getattr(super(torch.autograd.Function, function), "apply", function.apply)


def running_node_number() -> int:
    return int(getattr(_running_node(), "_sequence_nr", lambda: -1)())


def inside_function_forward() -> bool:
    """Whether an autograd function's forward is running, as it is for a reentrant checkpoint."""
    return not _forward_grad_enabled() and not torch.is_inference_mode_enabled()


def checkpoint_possible(hooks_are_ours: Callable[[], bool] = bool) -> bool:
    """False where this call is certainly outside a checkpoint's first run and its repeat."""
    return (
        backward_pass_id() >= 0
        or (saved_tensor_hooks(False) is not None and not hooks_are_ours())
        or (not _forward_grad_enabled() and inside_function_forward())
    )


class CheckpointRun(NamedTuple):
    checkpoint: object  # the same in the first run and in each repeat
    repeat: object | None  # None in the first run


def checkpoint_run(pack_hook: Callable[[Tensor], object]) -> CheckpointRun | None:
    """The run of a non-reentrant checkpoint that a hook belongs to."""
    pack = inspect.unwrap(pack_hook)
    if getattr(pack, "__module__", None) != _CHECKPOINT:
        return None
    cells = dict(zip(pack.__code__.co_freevars, pack.__closure__ or (), strict=True))
    if "frame" in cells:
        return CheckpointRun(cells["frame"].cell_contents, repeat=None)
    if "target_frame_ref" in cells:
        return CheckpointRun(cells["target_frame_ref"].cell_contents(), repeat=pack)
    return None


# Modules


def has_stock_call(module: nn.Module) -> bool:
    return type(module).__call__ is _MODULE_CALL


def is_plain_call(module: nn.Module) -> bool:
    """Whether calling the module does nothing but run its `forward`."""
    kind, state = type(module), module.__dict__  # as a module's own attributes take three times as long
    try:
        return kind.__call__ is _MODULE_CALL and not (
            kind._call_impl is not _MODULE_CALL_IMPL
            or state["_forward_hooks"]
            or state["_forward_pre_hooks"]
            or state["_backward_hooks"]
            or state["_backward_pre_hooks"]
            or _every._global_forward_hooks
            or _every._global_forward_pre_hooks
            or _every._global_backward_hooks
            or _every._global_backward_pre_hooks
            or module._compiled_call_impl is not None
        )
    except (AttributeError, KeyError) as error:
        _missing(f"Module hooks where expected ({error})")
        return False


def hooks_of_every_module() -> list[dict[int, object]]:
    """Should one be missing, no call is plain."""
    return [getattr(_every, f"_global{name}", {}) for name in STATE_OF_A_CALL[:4]]


def tensor_tables(module: nn.Module) -> tuple[dict[Any, Any], dict[Any, Any]]:
    """Its own parameters and buffers by name, with None for those that it was built without."""
    try:
        return module._parameters, module._buffers
    except AttributeError:
        return dict(module.named_parameters(recurse=False)), dict(module.named_buffers(recurse=False))


def stored_weight(layer: nn.Module) -> Tensor | None:
    """None if it is computed, as asking for it would compute it again."""
    try:
        return layer._parameters.get("weight")
    except AttributeError:
        return None


def named_tensors(module: nn.Module) -> dict[str, Any]:
    parameters, buffers = tensor_tables(module)
    return {**parameters, **buffers}


def is_one_sample(layer: Any, x: Tensor) -> bool:
    """Whether an InstanceNorm's input has no batch axis."""
    try:
        return bool(x.dim() == layer._get_no_batch_dim())
    except AttributeError:
        return x.dim() == (2 if isinstance(layer, nn.InstanceNorm1d) else 3 + isinstance(layer, nn.InstanceNorm3d))


def overrides_arithmetic(kind: type) -> bool:
    """InstanceNorm's forward leaves it to other methods."""
    names = ("_apply_instance_norm", "_handle_no_batch_input")
    return any(getattr(kind, name, None) not in (None, getattr(InstanceNormBase, name, None)) for name in names)


_CONVOLVE = getattr(nn.Conv2d, "_conv_forward", None)
_CONVOLVES_AS_WRITTEN = getattr(_CONVOLVE, "__globals__", None) is vars(nn.modules.conv)


def convolves_as_usual(convolution: nn.Conv2d) -> bool:
    """Its forward leaves the arithmetic to a method, which programs replace, as for seamless tiling."""
    is_the_same = getattr(nn.Conv2d, "_conv_forward", None) is _CONVOLVE
    return _CONVOLVES_AS_WRITTEN and is_the_same and "_conv_forward" not in convolution.__dict__


def weight_and_bias(layer: nn.Module, has_bias: bool = True) -> tuple[Any, Any]:
    """Without the microsecond that each attribute lookup costs, unless a wrapper has moved them."""
    state = layer.__dict__
    try:
        if "weight" not in state and "bias" not in state:
            parameters = state["_parameters"]
            return parameters["weight"], parameters["bias"] if has_bias else None
    except KeyError:
        pass
    return layer.weight, getattr(layer, "bias", None) if has_bias else None


type State = tuple[Tensor | None, Tensor | None, Tensor | None, Tensor | None, Tensor | None]


def state_for(layer: Any, x: Tensor) -> State:
    """A Batch or Instance norm's weight, bias, mean, variance and counter, once its class has checked x's rank."""
    state = layer.__dict__
    try:
        layer._check_input_dim(x)
        if not ("weight" in state or "bias" in state or "running_mean" in state or "running_var" in state):
            parameters, buffers = state["_parameters"], state["_buffers"]
            mean, variance, counter = buffers["running_mean"], buffers["running_var"], buffers["num_batches_tracked"]
            return parameters["weight"], parameters["bias"], mean, variance, counter
    except (AttributeError, KeyError):
        pass
    counter = getattr(layer, "num_batches_tracked", None)  # which only training needs
    return layer.weight, layer.bias, layer.running_mean, layer.running_var, counter
