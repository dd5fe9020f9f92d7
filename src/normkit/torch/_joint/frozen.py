"""A convolution and a frozen BatchNorm after it: the scale goes into the weights.

What is left of the norm is a shift, whose backward pass needs only the activation's gate. So the
convolution's output is not saved.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from normkit import _layout
from normkit._settings import GATED_ACTIVATIONS, Norm
from normkit.torch._dispatch import normalize
from normkit.torch._joint.shared import kernels_can_read, planned
from normkit.torch._operands import Operands, Running, real_dtype


def convolve(convolution: nn.Conv2d, layer: Any, eps: float, x: Tensor) -> tuple[Tensor, Tensor]:
    """The convolution with the scale in its weights, and the shift that is still to add."""
    # No method of a parameter is called, for the reason given in `Passes.arrange`.
    scale = (layer.running_var.double() + eps).rsqrt() * layer.weight
    mean = layer.running_mean.double() - (0 if convolution.bias is None else convolution.bias)
    weight = torch.mul(convolution.weight, scale.to(convolution.weight.dtype).view(-1, 1, 1, 1))
    settings: Any = (convolution.stride, convolution.padding, convolution.dilation, convolution.groups)
    return F.conv2d(x, weight, None, *settings), torch.sub(layer.bias, mean * scale)


def finish(
    shift: Tensor, z: Tensor, residual: Tensor | None, activation: str | None = None, negative_slope: float = 0.01
) -> Tensor:
    """activation(z + shift + residual). It may overwrite z."""
    shift, norm = shift.to(real_dtype(z.dtype)), Norm("batch", 0.0, activation, negative_slope, fixed=True)
    unit = Running(torch.zeros_like(shift), torch.ones_like(shift))
    if activation is None or activation in GATED_ACTIVATIONS:
        return Shift.apply(z, shift, residual, (norm, unit))
    return normalize(norm, Operands(z, None, shift, residual, None), unit)


class Shift(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, z: Tensor, shift: Tensor, residual: Any, rest: tuple[Norm, Running]) -> Tensor:
        norm, unit = rest
        layout = _layout.layout_of(norm, z.shape, _layout.memory_order(norm, z.shape, z.stride()))
        launcher = planned(norm, layout, z, unit, residual is not None, forgets_input=True)[1]
        # Planned without the residual, whose gradient is z's own.
        ctx.call = planned(norm, layout, z, unit, forgets_input=True)[1], z.stride(), residual is not None
        bits = z.new_empty(launcher.bit_bytes, dtype=torch.uint8) if launcher.bit_bytes else None
        statistics = z.new_empty(2, len(shift), dtype=torch.float64)
        residual = None if residual is None else residual.resolve_neg()
        y = z if z.is_cpu else torch.empty_like(z)  # only a CPU gains from writing what it has just read
        launcher.forward((z, y, residual, None, bits, None, shift, statistics, *unit[:3]), False, 0.0, None, None)
        if y is z:
            ctx.mark_dirty(z)
        ctx.save_for_backward(bits, statistics)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (launcher, strides, added), (bits, statistics) = ctx.call, ctx.saved_tensors

        def through_gate(gradient: Tensor, dshift: Tensor | None) -> Tensor:
            dz = launcher.empty_large(tuple(dy.shape), strides, dy.dtype)
            dense = gradient if gradient.stride() == strides and not gradient.is_neg() else dz.copy_(gradient)
            launcher.backward((dense, dz, None, None, bits, None, None, statistics, dense, dz, None, dshift), None)
            return dz

        real, wants_shift = real_dtype(dy.dtype), ctx.needs_input_grad[1]
        if bits is not None and kernels_can_read(dy):
            dshift = dy.new_empty(dy.shape[1], dtype=real) if wants_shift else None
            dz = through_gate(dy, dshift)
        else:
            dz = dy if bits is None else dy * through_gate(bits.new_ones(dy.shape, dtype=dy.dtype), None)
            dshift = dz.sum(3, dtype=real).sum(2).sum(0) if wants_shift else None
        return dz, dshift, dz if added else None, None
