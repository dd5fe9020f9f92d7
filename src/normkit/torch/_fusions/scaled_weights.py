"""A convolution and a frozen BatchNorm after it: the scale goes into the weights.

What is left of the norm is a shift, whose backward pass needs only the activation's gate. So the
convolution and a residual share one gradient.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from normkit._core.activations import is_gated
from normkit.torch._fusions import site as rules
from normkit.torch._fusions.site import Site
from normkit.torch._modules.calls import family_of
from normkit.torch._modules.stock import Following
from normkit.torch._run.checks import real_dtype
from normkit.torch._run.dispatch import normalize
from normkit.torch._run.modulation import scaling

NAME = "scaled weights"
_ACTIVATIONS_A_WEIGHT = 8  # or scaling the weights costs more than it saves


def matches(site: Site) -> bool:
    convolution = site.convolution
    if convolution is None or site.training or (family_of(site.layer) and not rules.is_plain_layer(site.layer)):
        return False
    if site.gamma_trains:
        return False  # its gradient would come from the convolution's sums, which lose more digits than the norm's
    # 16-bit weights would be rounded a second time.
    return convolution.padding_mode == "zeros" and convolution.weight.dtype.itemsize >= 4


def pays(site: Site, x: Tensor) -> bool:
    convolution, layer = site.convolution, site.layer
    assert convolution is not None
    dtype, (down, across) = rules.convolution_dtype(convolution, x), convolution.stride
    elements = x.numel() // convolution.in_channels * convolution.out_channels // (down * across)
    if dtype is None or not rules.within_limits(NAME, x, dtype, elements):
        return False
    if not rules.has_usual_state(layer, x, convolution.out_channels, dtype):
        return False
    # Gamma too, as it may be computed from what trains.
    if layer.weight.requires_grad or layer.running_mean.requires_grad or layer.running_var.requires_grad:
        return False
    has_backward = x.requires_grad or convolution.weight.requires_grad
    return has_backward and elements >= _ACTIVATIONS_A_WEIGHT * convolution.weight.numel()


class Scaled(NamedTuple):
    z: Tensor  # the convolution with the scale in its weights
    shift: Tensor  # still to add


def run(site: Site, x: Tensor, eps: float) -> Scaled:
    convolution, layer = site.convolution, site.layer
    assert convolution is not None
    scale = (layer.running_var.double() + eps).rsqrt() * layer.weight
    mean = layer.running_mean.double() - (0 if convolution.bias is None else convolution.bias)
    weight = convolution.weight * scale.to(convolution.weight.dtype).view(-1, 1, 1, 1)
    z = F.conv2d(x, weight, None, convolution.stride, convolution.padding, convolution.dilation, convolution.groups)
    # A frozen class's arithmetic promotes the type, where a BatchNorm keeps it.
    z = z if family_of(layer) else z.to(torch.promote_types(z.dtype, layer.weight.dtype))
    return Scaled(z, shift=(layer.bias - mean * scale).to(real_dtype(z.dtype)))


def finish(shift: Tensor, layer: object, z: Tensor, following: Following) -> Tensor:
    """activation(z + shift + residual). It may overwrite z."""
    (activation, negative_slope, _), residual = following.activation, following.residual
    shifts_only = activation is None or is_gated(activation)
    call = scaling(z, activation, negative_slope)
    if residual is not None and not shifts_only:
        residual = residual.clone()  # PyTorch does not save it, so the program may overwrite it
    return normalize(call.replace(norm=call.norm._replace(shifts_only=shifts_only), bias=shift, residual=residual))
