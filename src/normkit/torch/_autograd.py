"""The kernels as an autograd function. Derivatives beyond the first come from the formulas."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from normkit import _layout, _private
from normkit._layout import GAIN, MEAN, OFFSET, VARIANCE, Job
from normkit.torch import _portable
from normkit.torch._operands import Operands, Running
from normkit.torch._passes import Passes


class Normalize(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Any, bias: Any, residual: Any, rest: tuple[Passes, Any, Running]
    ) -> Tensor:
        passes, mask, running = rest
        y, statistics, bits = passes.forward(x, weight, bias, residual, mask, running, passes.bit_bytes)
        if passes.recomputes_activation:
            ctx.save_for_backward(x, weight, bias, residual, mask, statistics, None)
        else:
            ctx.save_for_backward(x, weight, None, None, mask, statistics, bits)
        ctx.call = passes, bias, running.group
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        passes, bias, group = ctx.call
        saved, needed = ctx.saved_tensors, ctx.needs_input_grad
        ready = passes.is_ready(dy, saved)
        if torch.is_grad_enabled() or not (ready or _private.has_memory(dy)):
            return *_differentiable_backward(passes, saved, bias, group, dy, needed), None
        return *passes.backward(dy, saved, needed[1], needed[2], group, ready), None


_private.call_backward_directly(Normalize)


def run_passes(passes: Passes, x: Tensor, weight: Any, bias: Any, residual: Any, mask: Any, running: Running) -> Tensor:
    if torch.is_grad_enabled():
        for tensor in (x, weight, bias, residual):
            if tensor is not None and tensor.requires_grad:
                return Normalize.apply(x, weight, bias, residual, (passes, mask, running))
    return passes.forward(x, weight, bias, residual, mask, running, 0)[0]


def _running_as_used(job: Job, statistics: Tensor, group: Any) -> Running:
    """The running statistics have moved on. These give the same result as the forward pass's did."""
    mean, variance = statistics[MEAN], statistics[VARIANCE]
    if job.renorm or job.single_uses_running:
        std = (variance + job.eps).sqrt() / statistics[GAIN]
        mean, variance = mean - statistics[OFFSET] * std, std * std - job.eps
    return Running(mean, variance, renorm=(math.inf, math.inf), group=group)


def _differentiable_backward(
    passes: Passes, saved: tuple[Any, ...], any_bias: Tensor | None, group: Any, dy: Tensor, needed: tuple[bool, ...]
) -> list[Tensor | None]:
    x, weight, bias, residual, mask, statistics, _ = saved
    job, norm = passes.job, passes.norm
    if job.keeps_bits:
        # Only the kernels know where each bit lies. For dy = 1 they give the activation's slope.
        with torch.no_grad():
            slopes: Any = passes.backward(torch.ones_like(x), saved, False, False, group)[3]
        dy, norm = dy * slopes, norm._replace(activation=None)
    mask = None if mask is None else mask.permute(_layout.inverse(passes.order))
    # What was not saved does not affect any gradient.
    bias = any_bias if bias is None else bias
    if job.residual and residual is None:
        residual = torch.zeros_like(x, requires_grad=True)

    def formula(x: Tensor, weight: Any, bias: Any, residual: Any) -> Tensor:
        operands = Operands(x, weight, bias, residual, mask)
        z, _ = _portable.affine(job, passes.order, operands, _running_as_used(job, statistics, group))
        return _portable.finish(norm, z, residual, mask).to(x.dtype)

    return differentiate(formula, (x, weight, bias, residual), needed, dy)


def differentiate(
    function: Callable[..., Tensor], inputs: Sequence[Any], needed: Sequence[bool], dy: Tensor
) -> list[Tensor | None]:
    """A backward pass by autograd, which can itself be differentiated."""
    with torch.enable_grad():
        # Aliases, so that one tensor given twice still gets two separate gradients.
        inputs = [None if tensor is None else tensor.view_as(tensor) for tensor in inputs]
        y = function(*inputs)
    wanted = [tensor for tensor, need in zip(inputs, needed, strict=False) if need]
    gradients = iter(torch.autograd.grad(y, wanted, dy, create_graph=torch.is_grad_enabled()))
    return [next(gradients) if need else None for need in needed[: len(inputs)]]
