"""A widening 1×1 convolution and the BatchNorm after it, without the wide tensor z = W x between them.

    mean(z) = W mean(x)            var(z) = diag(W cov(x) Wᵀ)

Backward, with s = gamma / std and P = dzᵀ (x - mean(x)) over the R rows, where dz is the gradient
before the activation:

    dbeta = sum(dz)                dgamma = diag(P Wᵀ) / std                u = dgamma / std
    dW = s (P - u W cov(x))        dx = (dz - dbeta / R - (x - mean(x)) Wᵀ u / R) s W
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from normkit._layout import Layout
from normkit._settings import Norm
from normkit.torch import _portable
from normkit.torch._autograd import differentiate
from normkit.torch._joint.shared import back_end, channels_last, image_like, kernels_can_read, planned, rows_of
from normkit.torch._operands import NO_RUNNING, Operands, Running


class Covariance(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, gamma: Tensor, beta: Tensor, residual: Any, rest: tuple[Norm, Running]
    ) -> Tensor:
        (norm, running), rows = rest, rows_of(x)
        layout = Layout(1, len(rows), len(weight), 1, 1)
        job, launcher = planned(norm, layout, x, running, residual is not None, forgets_input=True)
        products = back_end(x).Pointwise(job, x.shape[1], x.device)
        y = launcher.empty_large(*image_like(x, len(weight)))
        bits = x.new_empty(products.bit_bytes, dtype=torch.uint8) if job.keeps_bits else None
        statistics, kept = products.forward(rows, weight.flatten(1).contiguous(), gamma, beta, residual, y, bits)
        if running.updates:
            tracker = planned(norm._replace(activation=None), layout, x, running)[1]
            tracker.track(None, statistics, running)
        ctx.save_for_backward(x, weight, gamma, beta, bits, *kept)
        ctx.call = norm, job, launcher, products
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (norm, job, _, _), saved, needed = ctx.call, ctx.saved_tensors, ctx.needs_input_grad
        if kernels_can_read(dy):
            return *_gradients(ctx.call, saved, dy, needed[0]), None
        if job.writes_dresidual:
            # The residual is gone. For dy = 1 the kernels give the activation's slope.
            with torch.no_grad():
                slopes = _gradients(ctx.call, saved, saved[0].new_ones(dy.shape), False)[4]
            dy, norm = dy * slopes, norm._replace(activation=None)

        def plain(x: Tensor, weight: Tensor, gamma: Tensor, beta: Tensor) -> Tensor:
            return _portable.with_formulas(norm, Operands(F.conv2d(x, weight), gamma, beta, None, None), NO_RUNNING)

        return *differentiate(plain, saved[:4], needed, dy), dy if job.residual else None, None


def _gradients(call: Any, saved: tuple[Any, ...], dy: Tensor, wants_dx: bool) -> tuple[Any, ...]:
    (_, job, launcher, products), (x, weight, gamma, beta, bits, *kept) = call, saved
    dx = launcher.empty_large(*image_like(x)) if wants_dx else None
    dz = launcher.empty_large(*image_like(x, len(weight))) if job.writes_dresidual else None
    parameters = (weight.flatten(1).contiguous(), gamma.contiguous(), beta.contiguous())
    dweight, dgamma, dbeta = products.backward(channels_last(dy), rows_of(x), *parameters, bits, kept, dx, dz)
    dresidual = dy if job.residual and dz is None else dz
    # DistributedDataParallel compares strides, even those of the two axes of size 1.
    dweight = dweight.to(weight.dtype).contiguous().as_strided(weight.shape, (x.shape[1], 1, *weight.stride()[2:]))
    return dx, dweight, dgamma, dbeta, dresidual
