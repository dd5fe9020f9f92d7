"""Running statistics of 16-bit layers. In 16 bits small updates vanish, and a float16 variance overflows.

A converted layer's buffers keep PyTorch's type. Updates go to a float32 copy outside the `state_dict`, which is
trusted wherever the buffer equals its rounding. Only a value that does not fit widens the buffers.
"""

from typing import Any

import torch
from torch import Tensor, nn

from normkit._core.call import Call
from normkit.torch._compat import private

PRECISE = "_precise_statistics"  # mean and variance, (2, channels)
_NAMES = ("running_mean", "running_var")


def widen(layer: nn.Module, mean: Tensor, variance: Tensor) -> None:
    with torch.inference_mode(False):
        layer.running_mean, layer.running_var = (values.to(torch.float32, copy=True) for values in (mean, variance))


def _holds_values(*tensors: Tensor | None) -> bool:
    return all(type(t) is Tensor and not t.is_meta for t in tensors)


def _reconciled(precise: Tensor | None, mean: Tensor, variance: Tensor) -> Tensor:
    visible = torch.stack((mean, variance))
    if precise is None or precise.shape != visible.shape or precise.device != visible.device:
        return visible.float()
    return torch.where(precise.to(visible.dtype) == visible, precise, visible)


def for_call(layer: nn.Module, mean: Tensor, variance: Tensor) -> tuple[Tensor, Tensor]:
    """The statistics to give a call, in place of a converted layer's 16-bit buffers. `publish` must follow."""
    precise = layer.__dict__[PRECISE]
    # In float16 the copy may hold what the buffer cannot.
    needed = layer.training or (precise is not None and mean.dtype == torch.float16)
    if not needed or not _holds_values(mean, variance) or private.transforms_active():
        return mean, variance
    values = _reconciled(precise, mean, variance)
    if not layer.training:
        # What fits is rounded, as it would be after saving and loading.
        values = torch.where(values.half().isinf(), values, values.half())
    elif precise is not None and precise.shape == values.shape and precise.device == values.device:
        values = precise.copy_(values)  # where it is, for a CUDA graph
    else:
        values = _keep(layer, values)
    return values[0], values[1]


def _keep(layer: nn.Module, values: Tensor) -> Tensor:
    if not torch.compiler.is_compiling() and values.is_inference():
        with torch.inference_mode(False):
            values = values.clone()
    setattr(layer, PRECISE, values)
    return values


def publish(layer: Any, call: Call[Tensor]) -> None:
    """After a call that updates."""
    if layer.__dict__.get(PRECISE) is None or call.running_mean is None or call.running_var is None:
        return
    mean, variance = layer.running_mean, layer.running_var
    if call.running_mean is not mean:
        mean.copy_(call.running_mean)
        variance.copy_(call.running_var)
        # On a GPU, looking would make the host wait.
        if mean.is_cpu and not torch.compiler.is_compiling() and not private.operations_are_watched():
            widen_if_overflowed(layer)


def widen_if_overflowed(layer: Any) -> None:
    precise, mean, variance = layer.__dict__.get(PRECISE), layer.running_mean, layer.running_var
    if precise is not None and _holds_values(mean, variance) and mean.dtype == torch.float16:
        values = _reconciled(precise, mean, variance)
        if (values.isfinite() & values.half().isinf()).any():
            widen(layer, values[0], values[1])
            setattr(layer, PRECISE, None)


def remember(layer: Any, mean: Tensor | None, variance: Tensor | None) -> None:
    """The layer's buffers have just been given these values, which may have more digits."""
    if PRECISE not in layer.__dict__:
        return
    setattr(layer, PRECISE, None)
    buffer = layer.running_mean
    if mean is None or variance is None or not _holds_values(buffer, mean, variance):
        return
    if buffer.dtype.itemsize < 4 <= mean.dtype.itemsize and mean.shape == variance.shape == buffer.shape:
        _keep(layer, torch.stack((mean, variance)).detach().to(buffer.device, torch.float32))
        widen_if_overflowed(layer)


# These stand in for a converted layer's methods.


def apply(layer: Any, *arguments: Any, **keywords: Any) -> nn.Module:
    widen_if_overflowed(layer)
    before = mean, variance = layer.running_mean, layer.running_var
    result: nn.Module = getattr(type(layer), private.APPLY)(layer, *arguments, **keywords)
    if layer.running_mean is not mean or layer.running_var is not variance:
        remember(layer, *before)
        # Inference is quicker without the copy, and PyTorch's layer would start from the rounded values too.
        setattr(layer, PRECISE, None)
    return result


def save(layer: Any, *arguments: Any, **keywords: Any) -> None:
    widen_if_overflowed(layer)
    getattr(type(layer), private.SAVE)(layer, *arguments, **keywords)


def load(layer: Any, state: dict[str, Any], prefix: str, *arguments: Any, **keywords: Any) -> None:
    getattr(type(layer), private.LOAD)(layer, state, prefix, *arguments, **keywords)
    if all(prefix + name in state for name in _NAMES):
        remember(layer, *(state[prefix + name] for name in _NAMES))


METHODS = {private.APPLY: apply, private.SAVE: save, private.LOAD: load}
