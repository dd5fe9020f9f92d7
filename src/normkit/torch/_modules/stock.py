"""Runs a converted layer so that its caller sees what PyTorch's layer would give, and may do all that it allows."""

from typing import TypeGuard

import torch
from torch import Tensor, nn

from normkit._core.activations import DEFAULT_SLOPE, is_gated
from normkit._core.call import Call
from normkit.torch._compat import private
from normkit.torch._modules import calls, half, strides
from normkit.torch._modules.calls import BATCH_OPTIONS, CONVERSION, NormLayer
from normkit.torch._run import plain
from normkit.torch._run.checks import check_call
from normkit.torch._run.dispatch import normalize

_ORDINARY = (nn.Parameter, Tensor, type(None), nn.UninitializedParameter)
_is_compiling, _grad_enabled, _STRIDED = torch.compiler.is_compiling, torch.is_grad_enabled, torch.strided


def is_ordinary(x: object) -> TypeGuard[Tensor]:
    """Anything else runs code of its own, or has no strides."""
    return type(x) is Tensor and x.layout is _STRIDED and not (x.is_nested or x.is_quantized)


def has_ordinary_weight(layer: NormLayer) -> bool:
    return type(private.stored_weight(layer)) in _ORDINARY


def _unshare(call: Call[Tensor], owns_x: bool) -> None:
    """The program may overwrite whatever PyTorch's operators do not save, so the backward pass gets copies of that."""
    norm, x, weight, bias, residual = call.norm, call.x, call.weight, call.bias, call.residual
    kind = norm.kind
    learns = (weight is not None and weight.requires_grad) or (bias is not None and bias.requires_grad)
    if learns or x.requires_grad:
        # RMSNorm is a chain of operators, which may save x widened or normalized. InstanceNorm saves gamma repeated.
        copies_x = kind == "rms" and not (x.requires_grad and x.itemsize > 2) and not private.fuses_rms_norm(x, weight)
        copies_weight = kind == "instance" or (copies_x and not x.requires_grad)
    elif isinstance(residual, Tensor) and residual.requires_grad:
        copies_x = copies_weight = True
    else:
        return
    if copies_x and not owns_x:
        call.x = x.clone()
    if copies_weight and weight is not None:
        call.weight = weight.clone()
    if norm.activation is not None and (residual is None or not is_gated(norm.activation)):
        if isinstance(residual, Tensor):
            call.residual = residual.clone()
        if bias is not None and (kind != "layer" or copies_x):
            call.bias = bias.clone()


def run(call: Call[Tensor], layer: NormLayer = None) -> Tensor:
    """For an ordinary x."""
    x, kind, compiling = call.x, call.norm.kind, _is_compiling()
    wanted, given = strides.of_output(kind, x), x.stride()
    if not wanted.known:
        check_call(call)
        return plain.with_operator(call)
    if wanted.strides != given:
        if kind == "batch" and not (x.is_cpu or compiling or private.takes_cudnn(call)):
            wanted = strides.preserved(x)
        call.x = strides.arranged(x, wanted)
    if _grad_enabled() and not compiling:
        _unshare(call, owns_x=call.x is not x and not x.permute(wanted.order).is_contiguous())
    y = normalize(call) if layer is None else calls.run(layer, call)
    return y if y.stride() == wanted.strides else strides.arranged(y, wanted)


def _needs_normkit(layer: NormLayer) -> bool:
    """Whether PyTorch's own forward would compute something else, or nothing."""
    state = layer.__dict__
    if state.get("_mask_for") is not None or state.get("_stand_in") is not None or state.get("_synchronized"):
        return True
    mean, weight = getattr(layer, "running_mean", None), private.stored_weight(layer)
    widened = mean is not None and weight is not None and mean.dtype != weight.dtype
    return widened or any([state.get(name, usual) != usual for name, usual in BATCH_OPTIONS.items()])  # noqa: C419


def forward(
    layer: NormLayer,
    input: Tensor,
    *,
    activation: str | None = None,
    negative_slope: float = DEFAULT_SLOPE,
    residual: Tensor | None = None,
    mask: Tensor | None = None,
) -> Tensor:
    family = layer.__dict__[CONVERSION].family
    ordinary = is_ordinary(input) or type(input) is nn.Parameter
    if not ordinary or not has_ordinary_weight(layer) or private.recording():
        # Tracers, quantizers and tensor subclasses know PyTorch's functions by name.
        alone = activation is None and residual is None and mask is None
        if not isinstance(input, Tensor) or (alone and not _needs_normkit(layer)):
            return family.stock.forward(layer, input)
        ordinary = False
    call = family.describe(layer, input, activation, negative_slope)
    call.residual, call.mask = residual, mask
    y = run(call, layer) if ordinary else calls.run(layer, call)
    if call.updates:
        half.publish(layer, call)
    return y
