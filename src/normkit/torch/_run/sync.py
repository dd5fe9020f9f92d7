"""The collectives of a batch that ranks share. Every path makes the same two, both in float64.

- Forward: each rank's count, mean and variance, (ranks, 3, channels).
- Backward: the sums of dx_hat and of dx_hat * (x - the rounded mean), (channels, 2).
"""

from typing import Any

import torch
from torch import Tensor, distributed
from torch.distributed import ProcessGroup

from normkit._core import formulas
from normkit._core.call import Call, Job
from normkit._core.formulas import Centred, Moments, Running


def pooled(local: Moments, group: ProcessGroup) -> Moments:
    """The moments of all ranks joined. `local` lists blocks on axis 0."""
    local = Moments(*[plane.double() for plane in local])
    ours = torch.stack(formulas.pool(torch, local) if len(local.counts) > 1 else [plane[0] for plane in local])
    everyone = ours.new_zeros(distributed.get_world_size(group), *ours.shape)
    everyone[distributed.get_rank(group)] = ours
    distributed.all_reduce(everyone, group=group)
    return formulas.pool(torch, Moments(*everyone.unbind(1)))


def share_moments(planes: Moments, group: ProcessGroup) -> None:
    for plane, values in zip(planes, pooled(planes, group), strict=True):
        plane.copy_(values)


def _summed(values: Tensor, group: ProcessGroup) -> Tensor:
    total = values.to(torch.float64, memory_format=torch.contiguous_format, copy=True)
    distributed.all_reduce(total, group=group)
    return total


def share_sums(sums: Tensor, group: ProcessGroup) -> None:
    sums.copy_(_summed(sums, group))


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, group: ProcessGroup) -> Tensor:
        ctx.group = group
        return _summed(values, group)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _Sum.apply(gradient, ctx.group), None


class _KnownSum(torch.autograd.Function):
    """The sum of each rank's `share`, whose value is known already. So only its gradient needs a collective.

    `basis` turns that gradient into the sums that kernels exchange. The `others` make this run whenever a
    kernel's backward pass would.
    """

    @staticmethod
    def forward(ctx: Any, share: Tensor, total: Tensor, basis: Tensor, group: Any, *others: Tensor) -> Tensor:
        ctx.save_for_backward(basis)
        ctx.group, ctx.others = group, len(others)
        return total.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        rest, by_mean, by_variance = ctx.saved_tensors[0].unbind(1)
        first, second = gradient.double().unbind(1)
        plain = (first + 2 * rest * second) / by_mean
        sums = torch.stack((plain, second / by_variance + rest * plain), 1)
        plain, products = (_Sum.apply if torch.is_grad_enabled() else _summed)(sums, ctx.group).unbind(1)
        second = (products - rest * plain) * by_variance
        share = torch.stack((plain * by_mean - 2 * rest * second, second), 1).to(gradient.dtype)
        return share, None, None, None, *[None] * ctx.others


def centre(
    job: Job, call: Call[Tensor], x: Tensor, counted: Tensor | None, running: Running, known: Moments | None
) -> Centred:
    """`formulas.centre` over all ranks, differentiable to any order. The moments may be `known` from a forward pass."""
    shape = (1, 1, job.layout.groups, 1, 1)
    if known is None:
        _, local, lost = formulas.centre(torch, job, x.detach(), counted)
        known = pooled(local._replace(mean=local.mean.double() + lost), call.group)
    exact = Moments(*[plane.reshape(shape) for plane in known])
    count, rounded, variance = [plane.to(x.dtype) for plane in exact]
    rest, spread = exact.mean - rounded, formulas.spread(torch, job, exact)
    scale = formulas.corrections(torch, job, exact, 0, running)[0] * spread.rsqrt()
    # Of a single value nothing flows through the statistics, and r may be 0.
    scale = torch.where(scale > 0, scale, 1)

    def columns(*planes: Tensor) -> Tensor:
        return torch.stack([plane.flatten() for plane in planes], 1)

    distance = formulas.only_counted(torch, x - rounded, counted)
    share = columns(*[formulas.total(power) / count.clamp(min=1) for power in (distance, distance * distance)])
    total, basis = columns(rest, exact.variance + rest * rest), columns(rest, -scale, -scale / (2 * spread))
    others = [tensor for tensor in (call.weight, call.bias, call.residual) if tensor is not None]
    first, second = _KnownSum.apply(share, total.to(x.dtype), basis, call.group, *others).unbind(1)
    first, second = first.reshape(shape), second.reshape(shape)
    # The value of the variance stays the exact one.
    variance = variance + (second - first * first - (second - first * first).detach())
    return Centred(
        formulas.only_counted(torch, distance - first, counted), Moments(count, rounded, variance), first.detach()
    )
