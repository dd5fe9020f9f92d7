"""What surrounds a norm, and the tests on it that the joint steps share."""

from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from normkit._backends.cpu import tuning as cpu_tuning
from normkit._backends.triton import tuning as triton_tuning
from normkit._core.backend import Limit
from normkit._core.call import Call
from normkit._core.layout import dense_strides
from normkit.torch._compat import private
from normkit.torch._modules import calls
from normkit.torch._modules.stock import Activation
from normkit.torch._run import compiled
from normkit.torch._run.backends import backend_for, on_triton
from normkit.torch._run.checkpointing import kernel_threads
from normkit.torch._run.checks import DTYPE_NAMES, autocasting, real_dtype

_in_dynamo = torch.compiler.is_dynamo_compiling


class Site(NamedTuple):
    """As much as has been seen: a step is asked before all that follows the norm is known, and again after."""

    layer: Any = None  # normkit's BatchNorm, a frozen class, or any other norm
    training: bool = True
    convolution: nn.Conv2d | None = None
    activation: Activation = Activation()
    added: bool = False
    pool: nn.MaxPool2d | None = None
    gamma_trains: bool = False


class Fusion(Protocol):
    NAME: str

    def matches(self, site: Site) -> bool:
        """From the modules alone."""

    def pays(self, site: Site, x: Tensor) -> bool:
        """For a site that matches: whether the step can take this input, and gains on it."""


def _limits(step: str, device: torch.device) -> dict[str, Limit]:
    if backend_for(device) is None:
        return {}
    return triton_tuning.joint_limits(step, device) if on_triton(device) else cpu_tuning.JOINT_LIMITS[step]


def describe(step: Fusion, site: Site) -> str:
    """The types and sizes for which a step runs on the layer's device. Empty if there are none."""
    by_size: dict[str, list[str]] = {}
    for dtype, limit in _limits(step.NAME, (site.convolution or site.layer).weight.device).items():
        if site.convolution is None or site.convolution.in_channels <= limit.most_inputs:
            last, first = limit.least_bytes, limit.least_bytes_first
            otherwise = "" if first in (None, last) else f", or {(first or 0) / 2**20:g} in channels first"
            by_size.setdefault(f"{last / 2**20:g} MiB{otherwise}", []).append(dtype)
    sizes = [f"{', '.join(names)} from {size}" for size, names in by_size.items()]
    return f"{step.NAME} ({'; '.join(sizes)})" if sizes else ""


def may_join(x: object, convolution: nn.Conv2d | None = None) -> bool:
    """The quick test that comes before all others."""
    if type(x) is not Tensor:
        return False
    is_traced = _in_dynamo()
    elements = private.usual_size(x.numel()) if is_traced else x.numel()
    if convolution is not None and convolution.out_channels > convolution.in_channels:
        elements = elements * convolution.out_channels // convolution.in_channels
    if elements < (cpu_tuning if x.is_cpu else triton_tuning).FEWEST_JOINED or x.is_nested or x.layout != torch.strided:
        return False
    if x.dim() != 4 or (convolution is not None and convolution_dtype(convolution, x) is None):
        return False  # its error must come at its own place
    if is_traced:
        return torch.is_grad_enabled() and not private.transforms_active() and compiled.kernel_threads(x.device) > 0
    return torch.is_grad_enabled() and not x.is_neg() and kernel_threads() > 0


@private.constant_when_compiled
def _admits(step: str, device: torch.device, dtype: torch.dtype, elements: int, inputs: int, is_first: bool) -> bool:
    limit = _limits(step, device).get(DTYPE_NAMES.get(dtype, ""))
    if limit is None or (least := limit.least_bytes_first if is_first else limit.least_bytes) is None:
        return False
    return elements * dtype.itemsize >= least and inputs <= limit.most_inputs


def within_limits(
    step: str, x: Tensor, dtype: torch.dtype | None, elements: int, inputs: int = 0, is_first: bool = False
) -> bool:
    """`elements` are those of the tensor that the step does without. `is_first` says channels first."""
    if dtype is None:
        return False
    if is_first:  # never under the compiler, whose convolutions are in channels last
        return not _in_dynamo() and _admits(step, x.device, dtype, elements, inputs, True)
    return _admits(step, x.device, dtype, private.usual_size(elements), private.usual_size(inputs), False)


def _is_ordinary(tensor: Tensor | None, x: Tensor) -> bool:
    ordinary = tensor is not None and type(tensor) in (Tensor, nn.Parameter)
    return ordinary and tensor is not None and tensor.device == x.device and tensor.dtype in DTYPE_NAMES


def convolution_dtype(convolution: nn.Conv2d, x: Tensor) -> torch.dtype | None:
    """The type that the convolution computes in. None if the call is unusual, or wrong."""
    weight = convolution.weight
    expected = (convolution.out_channels, x.shape[1] / convolution.groups, *convolution.kernel_size)
    if not (_is_ordinary(weight, x) and x.dtype in DTYPE_NAMES and weight.shape == expected):
        return None
    if not private.convolves_as_usual(convolution):
        return None
    if autocasting(x) and torch.float64 not in (x.dtype, weight.dtype):
        return torch.get_autocast_dtype(x.device.type)
    return x.dtype if x.dtype == weight.dtype else None


def has_usual_state(layer: Any, x: Tensor, channels: int, dtype: torch.dtype) -> bool:
    """Anything else goes to the layer itself, which handles it or says what is wrong."""
    parameters, running = (layer.weight, layer.bias), (layer.running_mean, layer.running_var)
    if not all(_is_ordinary(t, x) and t.shape == (channels,) and t.is_contiguous() for t in parameters + running):
        return False
    return all(t.dtype in (dtype, real_dtype(dtype)) for t in parameters + running)


def is_plain_layer(layer: Any) -> bool:
    if not (isinstance(layer, nn.BatchNorm2d | nn.SyncBatchNorm) and calls.family_of(layer)):
        return False
    # A layer that was ever masked keeps a function there, as a checkpoint may yet repeat that call.
    return layer._mask_for is None and layer._stand_in is None and layer.affine and layer.track_running_stats


def trains_plainly(site: Site) -> bool:
    layer = site.layer
    if not (site.training and is_plain_layer(layer)):
        return False
    return layer.eps > 0 and not (layer.ghost_size or layer.renorm or calls.sync_group(layer) is not None)


def call_at(site: Site, x: Tensor, residual: Tensor | None = None) -> Call[Tensor]:
    call = calls.BATCH.describe(site.layer, x, site.activation.name, site.activation.negative_slope)
    call.residual = residual
    return call


def is_pointwise(convolution: nn.Conv2d) -> bool:
    unit = convolution.kernel_size == convolution.stride == (1, 1) and convolution.padding in ((0, 0), "valid", "same")
    return unit and convolution.groups == 1 and convolution.bias is None


def is_channels_first(x: Tensor) -> bool:
    return x.stride() == dense_strides(x.shape, range(4)) and x.shape[1] > 1 and x.shape[2] * x.shape[3] > 1


def is_channels_last(x: Tensor) -> bool:
    return x.stride() == dense_strides(x.shape, (0, 2, 3, 1)) and not x.is_contiguous()
