"""The sum of gradients where a residual block's input branches, made inside the first convolution.

`Branch` gives the convolution's output and an alias of x for the shortcut. Backward, the matrix
product adds into the shortcut's gradient. So the alias may go to one consumer only, and that one
must give a gradient that nothing else holds.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from normkit.torch._joint.shared import channels_last, kernels_can_read, rows_of

_STRIDE_TO_GROUPS = ((1, 1), (0, 0), (1, 1), False, (0, 0), 1)


class Branch(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(x, weight)
        ctx.set_materialize_grads(False)
        return F.conv2d(x, weight), x.view(x.shape)

    @staticmethod
    def backward(ctx: Any, dz: Tensor | None, dshortcut: Tensor | None) -> tuple[Tensor | None, Tensor | None]:
        if dz is None:
            return dshortcut, None
        x, weight = ctx.saved_tensors
        adds = dshortcut is not None and kernels_can_read(dz) and kernels_can_read(dshortcut)
        wanted = (not adds, ctx.needs_input_grad[1], False)
        dx, dweight, _ = torch.ops.aten.convolution_backward(dz, x, weight, None, *_STRIDE_TO_GROUPS, wanted)
        if dshortcut is None or not adds:
            return dx if dshortcut is None else dx + dshortcut, dweight
        dx = channels_last(dshortcut)
        rows_of(dx).addmm_(rows_of(dz), weight.flatten(1))
        return dx, dweight
