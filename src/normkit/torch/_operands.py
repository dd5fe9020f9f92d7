"""The tensors of a call, and the checks made on them before anything runs."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from normkit import _layout, _private, _settings
from normkit._settings import Norm

DTYPE_NAMES = {getattr(torch, name): name for name in ("float64", "float32", "bfloat16", "float16")}
NOT_QUANTIZABLE = "normkit's layers cannot be quantized; call normkit.torch.revert(model) first"


class Operands(NamedTuple):
    x: Tensor
    weight: Tensor | None
    bias: Tensor | None
    residual: Tensor | None
    mask: Tensor | None


class Running(NamedTuple):
    """The running statistics, and how this call treats them."""

    mean: Tensor | None = None
    variance: Tensor | None = None
    counter: Tensor | None = None
    updates: bool = False
    momentum: float | None = 0.0  # None: the plain average of all batches
    renorm: tuple[float, float] | None = None
    group: Any = None  # the process group to share the batch with


NO_RUNNING = Running()


def real_dtype(dtype: torch.dtype) -> torch.dtype:
    """The type of the arithmetic."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def check_call(norm: Norm, operands: Operands, running: Running) -> None:
    """Mistakes that PyTorch's own layers refuse raise the type of error that they raise."""
    _settings.check_eps(norm.eps)
    _settings.check_activation(norm.activation, norm.negative_slope)
    x, weight, bias, residual, mask = operands
    state = {"weight": weight, "bias": bias, "running_mean": running.mean, "running_var": running.variance}
    named = {"input": x, **state, "residual": residual, "mask": mask}
    for name, tensor in named.items():
        if tensor is None and name != "input":
            continue
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} must be a tensor, got {type(tensor).__name__}")
        if tensor.layout != torch.strided:
            raise NotImplementedError(f"{name} must be a dense tensor, got {tensor.layout}; call to_dense()")
        if tensor.device != x.device:
            raise RuntimeError(
                f"expected {name} on the input's device, {x.device}, got {tensor.device}; move it with .to()"
            )
    if x.is_quantized:
        raise NotImplementedError(NOT_QUANTIZABLE)
    if x.dtype not in DTYPE_NAMES:
        raise NotImplementedError(
            f"expected a float16, bfloat16, float32 or float64 input, got {x.dtype}; convert it with .float()"
        )
    _check_state(norm, x, state)
    if residual is not None:
        if residual.shape != x.shape:
            raise ValueError(f"residual must have the input's shape {tuple(x.shape)}, got {tuple(residual.shape)}")
        if residual.dtype != x.dtype and not (residual.dtype in DTYPE_NAMES and autocasting(x)):
            raise TypeError(f"residual must have the input's type {x.dtype}, got {residual.dtype}")
    if mask is not None:
        if mask.is_floating_point() or mask.is_complex():
            raise TypeError(f"mask must be boolean or integer 0/1, got {mask.dtype}; compare it first, as in mask > 0")
        _layout.check_mask_shape(norm, x.shape, mask.shape)
    if x.numel() > 0 and running.group is None:
        _layout.check_values_per_statistic(norm, x.shape, mask is not None)
    if norm.kind == "batch" and not norm.fixed:
        _settings.check_training_eps(norm.eps)


def autocasting(x: Tensor) -> bool:
    return x.device.type != "meta" and torch.is_autocast_enabled(x.device.type)


def widened_by_autocast(norm: Norm, x: Tensor) -> bool:
    return x.dtype.itemsize == 2 and autocasting(x) and _private.autocast_widens(norm.kind, x.device.type)


def _check_state(norm: Norm, x: Tensor, state: dict[str, Tensor | None]) -> None:
    if norm.trailing:
        too_few_axes = norm.kind == "rms" and x.dim() < len(norm.shape)
        _layout.check_trailing_shape(norm, x.shape, ValueError if too_few_axes else RuntimeError)
    elif x.dim() < 2:
        raise RuntimeError(f"Expected at least 2 dimensions, (N, C, ...), got input size {tuple(x.shape)}")
    if norm.kind == "group" and (norm.groups < 1 or x.shape[1] % norm.groups):
        raise RuntimeError(
            f"Expected the channels to be divisible by num_groups={norm.groups}, got input size {tuple(x.shape)}"
        )
    tracked = state["running_mean"] is not None
    if tracked != (state["running_var"] is not None):
        raise ValueError("running_mean and running_var must either both be None or neither be None")
    if norm.fixed and not tracked:
        raise RuntimeError("running_mean and running_var must be defined in evaluation mode")
    _settings.check_renorm_has_running(norm.renorm or None, tracked)
    expected = norm.shape if norm.trailing else (x.shape[1],)
    for name, tensor in state.items():
        if tensor is None:
            continue
        if tuple(tensor.shape) != expected:
            raise RuntimeError(
                f"an input of size {tuple(x.shape)} needs {name} of shape {expected}, got {tuple(tensor.shape)}"
                + ("" if norm.trailing else ". The channels are on axis 1")
            )
        lenient = norm.kind == "rms" or name.startswith("running") or autocasting(x)
        if tensor.dtype not in (DTYPE_NAMES if lenient else (x.dtype, real_dtype(x.dtype))):
            raise RuntimeError(
                f"expected {name} of type {x.dtype} to match the input, got {tensor.dtype}; "
                "convert the layer or the input with .to()"
            )


def check_mask_values(mask: Tensor) -> None:
    """On a GPU, looking would make the host wait, so any value but 0 counts there."""
    if mask.dtype != torch.bool and mask.is_cpu and mask.numel() and not 0 <= mask.min() <= mask.max() <= 1:
        raise ValueError(f"an integer mask may hold only 0 and 1, got values from {mask.min()} to {mask.max()}")


def check_module(model: Any) -> None:
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"expected a torch.nn.Module, got {type(model).__name__}")
