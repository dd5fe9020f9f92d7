"""The checks made on a call before anything runs."""

from typing import Any, NoReturn

import torch
from torch import Tensor

from normkit._core import layout, settings, shape_checks
from normkit._core.call import Call
from normkit._core.settings import Norm
from normkit.torch._compat import private

DTYPE_NAMES = {getattr(torch, name): name for name in ("float64", "float32", "bfloat16", "float16")}
NOT_QUANTIZABLE = "normkit's layers cannot be quantized; call normkit.torch.revert(model) first"


def real_dtype(dtype: torch.dtype) -> torch.dtype:
    """The type of the arithmetic."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def as_number(setting: Any) -> Any:
    """PyTorch takes a tensor in a number's place. A cache must not, as its value can change."""
    return setting if type(setting) is float or not isinstance(setting, Tensor) else setting.item()


def check_call(call: Call[Tensor]) -> None:
    """Mistakes that PyTorch's own layers refuse raise the type of error that they raise."""
    norm, x, residual, mask = call.norm, call.x, call.residual, call.mask
    settings.check_norm(norm, has_slope=call.slope is not None)
    check_momentum(call)
    state = {
        "weight": call.weight,
        "bias": call.bias,
        "running_mean": call.running_mean,
        "running_var": call.running_var,
    }
    for name, tensor in {"input": x, **state, "residual": residual, "mask": mask}.items():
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
    if (call.running_mean is None) != (call.running_var is None):
        raise ValueError("running_mean and running_var must either both be None or neither be None")
    if norm.from_running and call.running_mean is None:
        raise RuntimeError("running_mean and running_var must be defined in evaluation mode")
    check_state(norm, x, state)
    settings.check_renorm_has_running(call.renorm, call.running_mean is not None)
    if residual is not None:
        check_residual(x, residual)
    if mask is not None:
        if mask.is_floating_point() or mask.is_complex():
            raise TypeError(f"mask must be boolean or integer 0/1, got {mask.dtype}; compare it first, as in mask > 0")
        shape_checks.check_mask_shape(norm, x.shape, mask.shape)
    if call.group is None and x.numel() > 0:
        shape_checks.check_values_per_statistic(norm, x.shape, mask is not None)
    if norm.kind == "batch" and not norm.from_running:
        settings.check_training_eps(norm.eps)


def check_companion(name: str, tensor: object, x: object) -> None:
    """For a tensor of numbers that goes with the input."""
    if not (isinstance(x, Tensor) and isinstance(tensor, Tensor)):
        name, tensor = (name, tensor) if isinstance(x, Tensor) else ("input", x)
        raise TypeError(f"{name} must be a tensor, got {type(tensor).__name__}")
    if tensor.dtype not in DTYPE_NAMES:
        raise TypeError(f"{name} must hold floating-point numbers, got {tensor.dtype}; convert it with .float()")
    if tensor.device != x.device:
        raise RuntimeError(
            f"expected {name} on the input's device, {x.device}, got {tensor.device}; move it with .to()"
        )


def check_residual(x: Tensor, residual: Tensor, name: str = "residual") -> None:
    check_companion(name, residual, x)
    if residual.shape != x.shape:
        raise ValueError(f"{name} must have the input's shape {tuple(x.shape)}, got {tuple(residual.shape)}")
    if residual.dtype != x.dtype and not autocasting(x):
        raise TypeError(f"{name} must have the input's type {x.dtype}, got {residual.dtype}")


def check_momentum(call: Call[Tensor]) -> None:
    settings.check_momentum(call.momentum)
    if call.updates and call.momentum is None and call.counter is None:
        raise TypeError("momentum must be a number here; only the layers count batches for momentum=None")


def autocasting(x: Tensor) -> bool:
    return x.device.type != "meta" and torch.is_autocast_enabled(x.device.type)


def widened_by_autocast(norm: Norm, x: Tensor) -> bool:
    return x.dtype.itemsize == 2 and autocasting(x) and private.autocast_widens(norm.kind, x.device.type)


def check_state(norm: Norm, x: Tensor, state: dict[str, Tensor | None]) -> None:
    if norm.trailing:
        too_few_axes = norm.kind == "rms" and x.dim() < len(norm.shape)
        shape_checks.check_trailing_shape(norm, x.shape, ValueError if too_few_axes else RuntimeError)
    elif x.dim() < 2:
        raise RuntimeError(f"Expected at least 2 dimensions, (N, C, ...), got input size {tuple(x.shape)}")
    if norm.kind == "group" and (norm.groups < 1 or x.shape[1] % norm.groups):
        raise RuntimeError(
            f"Expected the channels to be divisible by num_groups={norm.groups}, got input size {tuple(x.shape)}"
        )
    for name, tensor in state.items():
        if tensor is None:
            continue
        expected = (x.shape[1],) if name.startswith("running") else layout.parameter_shape(norm, x.shape)
        if tensor.shape != expected:
            raise RuntimeError(
                f"an input of size {tuple(x.shape)} needs {name} of shape {expected}, got {tuple(tensor.shape)}"
                + ("" if norm.trailing else ". The channels are on axis 1")
            )
        if tensor.dtype is x.dtype:
            continue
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


def refuse_to_script() -> NoReturn:
    raise RuntimeError("TorchScript cannot compile normkit's layers; call normkit.torch.revert(model) first")


def check_module(model: object) -> None:
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"expected a torch.nn.Module, got {type(model).__name__}")
