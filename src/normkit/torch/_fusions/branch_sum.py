"""The sum of gradients where a residual block's input branches, made inside the first convolution.

`Branch` gives the convolution's output and an alias of x for the shortcut. Backward, the matrix
product adds into the shortcut's gradient. So the alias may go to one consumer only, and that one
must give a gradient that nothing else holds.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from normkit.torch._fusions import site as rules
from normkit.torch._fusions.buffers import image_like, kernels_can_read, rows_of
from normkit.torch._fusions.site import Site
from normkit.torch._run.autograd import pin

NAME = "branch sum"
_STRIDE_TO_GROUPS = ((1, 1), (0, 0), (1, 1), False, (0, 0), 1)


def matches(site: Site) -> bool:
    """Asked of the convolution that starts a block, and of the norm that ends it."""
    if site.convolution is not None:
        return site.convolution.out_channels <= site.convolution.in_channels and rules.is_pointwise(site.convolution)
    # Under an activation, the gradient of the norm's residual is a new tensor.
    return site.added and site.activation.name is not None and rules.trains_plainly(site)


def pays(site: Site, x: Tensor) -> bool:
    if torch.compiler.is_compiling():
        return False  # the compiler fuses that sum itself
    if site.convolution is None:
        return rules.has_usual_state(site.layer, x, x.shape[1], x.dtype)
    large = x.requires_grad and rules.within_limits(NAME, x, x.dtype, x.numel())
    return large and rules.is_channels_last(x) and rules.convolution_dtype(site.convolution, x) == x.dtype


class Branched(NamedTuple):
    z: Tensor
    shortcut: Tensor


def run(site: Site, x: Tensor) -> Branched:
    assert site.convolution is not None
    weight = site.convolution.weight.to(x.dtype)
    _pinned = pin(x, weight)
    return Branched(*Branch.apply(x, weight))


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
        x, weight = (tensor.to(dz.dtype) for tensor in ctx.saved_tensors)
        adds = dshortcut is not None and kernels_can_read(dz) and kernels_can_read(dshortcut)
        wanted = (not adds, ctx.needs_input_grad[1], False)
        dx, dweight, _ = torch.ops.aten.convolution_backward(dz, x, weight, None, *_STRIDE_TO_GROUPS, wanted)
        if dshortcut is None or not adds:
            return dx if dshortcut is None else dx + dshortcut, dweight
        dx = image_like(dshortcut).restored(dshortcut)
        rows_of(dx).addmm_(rows_of(image_like(dz).restored(dz)), weight.flatten(1))
        return dx, dweight
