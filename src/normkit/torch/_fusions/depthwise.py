"""A depthwise convolution beside a norm, whose backward pass the compiler must call as it is.

Inductor (PyTorch 2.14) takes the order of that pass's operands from the weight's strides, which an axis of size 1
leaves ambiguous. So it transposes both and back. It hides that in its own norms' loops, but cannot in ours.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from normkit.torch._compat import private
from normkit.torch._fusions import site as rules
from normkit.torch._fusions.buffers import image_like, operator, placeholder
from normkit.torch._run import compiled


def _pays(convolution: nn.Conv2d, x: object) -> bool:
    if not (type(x) is Tensor and x.dim() == 4 and compiled.is_worth_a_call(x)) or private.transforms_active():
        return False
    is_padded_plainly = convolution.padding_mode == "zeros" and not isinstance(convolution.padding, str)
    is_depthwise = convolution.groups > 1 and convolution.weight.shape[1] == 1
    is_usual = is_padded_plainly and rules.convolution_dtype(convolution, x) is not None
    return is_depthwise and is_usual and rules.is_channels_last(x) and compiled.kernel_threads(x.device) > 0


def forward(convolution: Any, x: Tensor) -> Tensor:
    """Of any `Conv2d`."""
    if not _pays(convolution, x):
        return convolution.forward(x)
    dtype, bias = rules.convolution_dtype(convolution, x), convolution.bias
    settings = convolution.stride, convolution.padding, convolution.dilation, convolution.groups
    return _Convolution.apply(
        x.to(dtype), convolution.weight.to(dtype), None if bias is None else bias.to(dtype), settings
    )


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, settings: tuple[Any, ...]) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.settings, ctx.has_bias = settings, bias is not None
        return F.conv2d(x, weight, bias, *settings)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        dx, dweight = _backward(dy, *ctx.saved_tensors, *ctx.settings)
        return dx, dweight, dy.sum((0, 2, 3)) if ctx.has_bias else None, None


@operator(
    "depthwise_backward",
    "Tensor dy, Tensor x, Tensor weight, SymInt[] stride, SymInt[] padding, SymInt[] dilation, SymInt groups",
)
def _backward(
    dy: Tensor, x: Tensor, weight: Tensor, stride: Any, padding: Any, dilation: Any, groups: int
) -> list[Tensor]:
    dx, dweight, _ = torch.ops.aten.convolution_backward(
        dy, x, weight, None, stride, padding, dilation, False, (0, 0), groups, (True, True, False)
    )
    return [image_like(x).restored(dx), torch.empty_like(weight).copy_(dweight)]


_backward.register_fake(lambda dy, x, weight, *settings: [placeholder(image_like(x)), torch.empty_like(weight)])
