"""When each joint step runs. Nothing else decides it, and no rule looks at values or at a clock.

A type is listed where the step's error against float64 is within twice PyTorch's own. A size is
where the passes saved outweigh the step's fixed cost.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from normkit import _layout, _private
from normkit._cpu.machine import AVX, AVX512
from normkit._layout import Window
from normkit._settings import GATED_ACTIVATIONS
from normkit.torch._layers import BatchNorm
from normkit.torch._operands import DTYPE_NAMES, autocasting, real_dtype
from normkit.torch._passes import kernels_exist, on_triton

_MB = 1 << 20


class Limit(NamedTuple):
    least_bytes: int  # of the tensor that the step spares
    most_inputs: int = 1 << 30  # the convolution's channels; the work that a step adds grows with them


# By step, kind of kernels and type.
LIMITS: dict[str, dict[tuple[str, torch.dtype], Limit]] = {
    "covariance": {
        **({("cpu", torch.float32): Limit(8 * _MB, 64 if AVX512 else 24)} if AVX else {}),
        **({("cpu", torch.bfloat16): Limit(16 * _MB, 16)} if AVX512 else {}),
        ("gpu", torch.bfloat16): Limit(48 * _MB, 256),
    },
    "pooling": {
        **{("cpu", dtype): Limit(3 * _MB) for dtype in (torch.float32, torch.bfloat16)},
        **{("gpu", dtype): Limit(128 * _MB) for dtype in (torch.bfloat16, torch.float16)},
    },
    "scaled weights": {
        **{("cpu", dtype): Limit(6 * _MB) for dtype in (torch.float32, torch.bfloat16)},
        **{("gpu", dtype): Limit(64 * _MB) for dtype in (torch.float32, torch.bfloat16, torch.float16)},
    },
    "branch sum": {("gpu", dtype): Limit(64 * _MB) for dtype in (torch.bfloat16, torch.float16)},
}
# No step runs below this many elements on the CPU and on a GPU, which spares small calls the other tests.
FEWEST_ELEMENTS = {True: 1 << 19, False: 1 << 24}
_LEAST_WIDENING = 3
_ACTIVATIONS_A_WEIGHT = 8  # or scaling the weights costs more than it saves
_WIDEST_WINDOW = 4


def _kind(device: torch.device) -> str:
    return "gpu" if on_triton(device) else "cpu"


def describe(step: str, device: torch.device, convolution: Any = None) -> str:
    """The types and sizes for which a step runs on a device. Empty if there are none."""
    by_size: dict[int, list[str]] = {}
    for (kind, dtype), limit in LIMITS[step].items():
        fits = convolution is None or convolution.in_channels <= limit.most_inputs
        if kind == _kind(device) and fits and kernels_exist(device, DTYPE_NAMES[dtype]):
            by_size.setdefault(limit.least_bytes, []).append(DTYPE_NAMES[dtype])
    sizes = [f"{', '.join(names)} from {size / _MB:g} MB" for size, names in by_size.items()]
    return f"{step} ({'; '.join(sizes)})" if sizes else ""


def may_join(x: Any, convolution: Any = None) -> bool:
    """The quick test that comes before all others."""
    if type(x) is not Tensor:
        return False
    elements = x.numel()
    if convolution is not None and convolution.out_channels > convolution.in_channels:
        elements = elements * convolution.out_channels // convolution.in_channels
    if elements < FEWEST_ELEMENTS[x.is_cpu] or x.is_nested or x.layout != torch.strided or x.dim() != 4:
        return False
    return not (x.is_neg() or _private.operations_are_watched())


def _pays(step: str, x: Tensor, dtype: torch.dtype | None, elements: int, inputs: int = 0) -> bool:
    limit = None if dtype is None else LIMITS[step].get((_kind(x.device), dtype))
    if limit is None or dtype is None or elements * dtype.itemsize < limit.least_bytes or inputs > limit.most_inputs:
        return False
    return kernels_exist(x.device, DTYPE_NAMES[dtype])


def _is_ordinary(tensor: Any, x: Tensor) -> bool:
    return type(tensor) in (Tensor, nn.Parameter) and tensor.device == x.device and tensor.dtype in DTYPE_NAMES


def convolution_dtype(convolution: nn.Conv2d, x: Tensor) -> torch.dtype | None:
    """The type that the convolution computes in. None if the call is unusual, or wrong."""
    weight = convolution.weight
    expected = (convolution.out_channels, x.shape[1] / convolution.groups, *convolution.kernel_size)
    if not (_is_ordinary(weight, x) and x.dtype in DTYPE_NAMES and weight.shape == expected):
        return None
    if autocasting(x) and torch.float64 not in (x.dtype, weight.dtype):
        return torch.get_autocast_dtype(x.device.type)
    return x.dtype if x.dtype == weight.dtype else None


def _has_usual_state(layer: Any, x: Tensor, channels: int, dtype: torch.dtype) -> bool:
    """Anything else goes to the layer itself, which handles it or says what is wrong."""
    state = (layer.weight, layer.bias, layer.running_mean, layer.running_var)
    if not all(_is_ordinary(tensor, x) and tensor.shape == (channels,) and tensor.is_contiguous() for tensor in state):
        return False
    counter, real = getattr(layer, "num_batches_tracked", None), real_dtype(dtype)
    if counter is not None and (counter.dtype, counter.device, counter.numel()) != (torch.int64, x.device, 1):
        return False
    return (
        state[0].dtype in (dtype, real) and state[1].dtype in (dtype, real) and state[2].dtype == state[3].dtype == real
    )


def is_plain_layer(layer: Any) -> bool:
    if not (isinstance(layer, BatchNorm) and isinstance(layer, nn.BatchNorm2d | nn.SyncBatchNorm)):
        return False
    # A layer that was ever masked keeps the attribute, and a checkpoint may yet repeat that call.
    unmasked = "_mask_for" not in layer.__dict__ and "_compute" not in layer.__dict__
    return unmasked and layer.affine and layer.track_running_stats


def has_plain_options(layer: Any) -> bool:
    return layer.eps > 0 and not (layer.ghost_size or layer.renorm or layer._group() is not None)


def trains_plainly(layer: Any) -> bool:
    return is_plain_layer(layer) and layer.training and has_plain_options(layer)


def _is_pointwise(convolution: Any) -> bool:
    unit = convolution.kernel_size == convolution.stride == (1, 1) and convolution.padding in ((0, 0), "valid", "same")
    return unit and convolution.groups == 1 and convolution.bias is None


def _is_channels_last(x: Tensor) -> bool:
    return x.stride() == _layout.dense_strides(x.shape, (0, 2, 3, 1)) and not x.is_contiguous()


def covariance_suits(convolution: Any) -> bool:
    inputs, outputs = convolution.in_channels, convolution.out_channels
    widens = outputs >= _LEAST_WIDENING * inputs and inputs % 8 == outputs % 8 == 0  # whole vectors and bytes of bits
    return widens and _is_pointwise(convolution)


def covariance_runs(convolution: nn.Conv2d, layer: Any, x: Tensor) -> bool:
    if not (covariance_suits(convolution) and trains_plainly(layer) and _is_channels_last(x)):
        return False
    dtype, inputs, outputs = convolution_dtype(convolution, x), convolution.in_channels, convolution.out_channels
    pays = _pays("covariance", x, dtype, x.numel() // inputs * outputs, inputs)
    return pays and dtype is not None and _has_usual_state(layer, x, outputs, dtype)


def covariance_takes(activation: str | None, added: bool) -> bool:
    """The other activations need the residual again in the backward pass."""
    return not added or activation is None or activation in GATED_ACTIVATIONS


def scaling_suits(convolution: Any) -> bool:
    """16-bit weights would be rounded a second time."""
    return convolution.padding_mode == "zeros" and convolution.weight.dtype.itemsize >= 4


def scaling_runs(convolution: nn.Conv2d, layer: Any, x: Tensor) -> bool:
    if not scaling_suits(convolution):
        return False
    dtype, (down, across) = convolution_dtype(convolution, x), convolution.stride
    elements = x.numel() // convolution.in_channels * convolution.out_channels // (down * across)
    if dtype is None or not _pays("scaled weights", x, dtype, elements):
        return False
    if not _has_usual_state(layer, x, convolution.out_channels, dtype):
        return False
    if layer.running_mean.requires_grad or layer.running_var.requires_grad:
        return False
    if layer.weight.requires_grad and dtype == torch.float32:
        return False  # gamma's gradient would come from the convolution's sums, which lose more digits than the norm's
    saves = x.requires_grad or convolution.weight.requires_grad or layer.weight.requires_grad
    return saves and elements >= _ACTIVATIONS_A_WEIGHT * convolution.weight.numel()


def never_falls(activation: str, negative_slope: float) -> bool:
    return activation in GATED_ACTIVATIONS and (activation != "leaky_relu" or negative_slope > 0)


def pooling_may_follow(layer: Any, activation: str, negative_slope: float, x: Tensor) -> bool:
    pays = _pays("pooling", x, x.dtype, x.numel()) and torch.is_grad_enabled()
    return pays and never_falls(activation, negative_slope) and trains_plainly(layer)


def square_window(pool: Any) -> tuple[int, int, int] | None:
    """Size, stride and padding, for a pooling layer that the kernels can stand in for."""
    settings = [pool.kernel_size, pool.stride or pool.kernel_size, pool.padding, pool.dilation]
    values = [{setting} if isinstance(setting, int) else set(setting) for setting in settings]
    if pool.ceil_mode or pool.return_indices or any(len(value) != 1 for value in values):
        return None
    size, stride, padding, dilation = (value.pop() for value in values)
    fits = dilation == 1 and 2 <= stride <= size <= _WIDEST_WINDOW and 0 <= 2 * padding <= size
    return (size, stride, padding) if fits else None


def pooling_window(pool: nn.MaxPool2d, layer: Any, x: Tensor) -> Window | None:
    square = square_window(pool)
    if square is None or not (_is_channels_last(x) and _has_usual_state(layer, x, x.shape[1], x.dtype)):
        return None
    (size, stride, padding), (images, channels, height, width) = square, x.shape
    pooled = [(extent + 2 * padding - size) // stride + 1 for extent in (height, width)]
    return Window(images, channels, height, width, pooled[0], pooled[1], *square) if min(pooled) > 0 else None


def branch_suits(convolution: Any) -> bool:
    return convolution.out_channels <= convolution.in_channels and _is_pointwise(convolution)


def branch_runs(convolution: nn.Conv2d, x: Tensor) -> bool:
    if not (_pays("branch sum", x, x.dtype, x.numel()) and x.requires_grad and branch_suits(convolution)):
        return False
    return _is_channels_last(x) and convolution_dtype(convolution, x) == x.dtype


def gives_own_gradient(layer: Any, x: Tensor) -> bool:
    """Whether, under an activation, the gradient of this layer's residual x is a new tensor that nothing else holds."""
    return trains_plainly(layer) and _has_usual_state(layer, x, x.shape[1], x.dtype)
