"""The norms in plain PyTorch operations: for export, `torch.func`, tensor subclasses, higher
derivatives, and devices without a kernel.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from normkit import _formulas as formulas
from normkit import _layout, _private, _settings
from normkit._formulas import Moments
from normkit._layout import Job
from normkit._settings import Norm
from normkit.torch._operands import Operands, Running, real_dtype

# (z, negative_slope, whether z may be overwritten)
ACTIVATIONS: dict[str | None, Callable[[Tensor, float, bool], Tensor]] = {
    None: lambda z, slope, in_place: z,
    "relu": lambda z, slope, in_place: F.relu(z, in_place),
    "relu6": lambda z, slope, in_place: F.relu6(z, in_place),
    "leaky_relu": lambda z, slope, in_place: F.leaky_relu(z, slope, in_place),
    "silu": lambda z, slope, in_place: F.silu(z, in_place),
    "gelu": lambda z, slope, in_place: F.gelu(z),
    "hardswish": lambda z, slope, in_place: F.hardswish(z, in_place),
}
_DEVICES_WITH_INEXACT_BATCH_NORM = ("cpu",)


def memory_format(x: Tensor) -> torch.memory_format:
    if x.dim() in (4, 5) and not _private.transforms_active() and x.stride(1) == 1 and not x.is_contiguous():
        return torch.channels_last if x.dim() == 4 else torch.channels_last_3d
    return torch.contiguous_format


def with_channel_axis(mask: Tensor | None, x: Tensor) -> Tensor | None:
    return None if mask is None else (mask if mask.dim() == x.dim() else mask.unsqueeze(1)).bool()


def finish(norm: Norm, z: Tensor, residual: Tensor | None, mask: Tensor | None) -> Tensor:
    """The residual, the activation and the mask."""
    z = z if residual is None else z + residual
    # Every activation keeps 0 at 0.
    return ACTIVATIONS[norm.activation](z if mask is None else torch.where(mask, z, 0), norm.negative_slope, False)


def affine(job: Job, order: Sequence[int], operands: Operands, running: Running) -> tuple[Tensor, list[Moments]]:
    """gamma * x_hat + beta, and the batch's moments. `order` is the order of axes in `job.layout`."""
    x, weight, bias, _, mask = operands
    layout, real = job.layout, real_dtype(x.dtype)
    row = (layout.groups, layout.members, layout.span)
    ordered = x.permute(*order)
    rows = ordered.reshape(layout.total_rows, *row).to(real)
    counted = None if mask is None else mask.permute(*order).reshape(layout.total_rows, 1, 1, layout.span)

    def total(values: Tensor) -> Tensor:
        sums = formulas.local_sum(values)
        return _private.sum_over_ranks(sums, running.group) if job.sync else sums

    pieces: list[Tensor] = []
    moments = []
    for part, (blocks, length) in formulas.even_parts(layout):
        chosen = None if counted is None else counted[part].reshape(blocks, length, 1, 1, layout.span)
        blocked = rows[part].reshape(blocks, length, *row)
        mean, variance = [_per_block(values, layout.groups, len(pieces), blocks, real) for values in running[:2]]
        result = formulas.standardize(torch, job, blocked, chosen, mean, variance, running.renorm, total, _constant)
        pieces.append(result.x_hat.reshape(blocks * length, *row))
        if result.batch is not None:
            moments.append(Moments(*[plane.detach().reshape(blocks, layout.groups) for plane in result.batch]))
    z = pieces[0] if len(pieces) == 1 else torch.cat(pieces)
    z = z if weight is None else z * weight.reshape(*row[:2], 1).to(real)
    z = z if bias is None else z + bias.reshape(*row[:2], 1).to(real)
    return z.reshape(ordered.shape).permute(*_layout.inverse(order)), moments


def _per_block(values: Tensor | None, groups: int, part: int, blocks: int, dtype: torch.dtype) -> Tensor | None:
    """A copy of running statistics, given once or for each block, for one of the even parts."""
    if values is None:
        return None
    values = values.reshape(-1, 1, groups, 1, 1).to(dtype, copy=True)
    return values[-1:] if part else values[:blocks]


def _constant(values: Tensor) -> Tensor:
    return values.detach()


def update_running(job: Job, blocks: Moments, running: Running) -> None:
    offer = formulas.estimate(torch, blocks, unbiased=job.unbiased, averaged=job.averaged)
    assert running.mean is not None
    if not _private.transforms_active() or _private.is_transformed(running.mean):
        _store(offer, running)
        return
    with _private.outside_transforms() as plain:
        values = [plain(tensor) for tensor in offer]
        if any(value is None for value in values):
            raise RuntimeError(
                "under vmap each sample would update the same running statistics; "
                "call eval(), set track_running_stats=False, or batch the buffers too"
            )
        _store(tuple(values), running)


def _store(offer: Any, running: Running) -> None:
    mean, variance, counter = running[:3]
    assert mean is not None and variance is not None
    weight: Tensor | float | None = running.momentum
    if weight is None:
        assert counter is not None
        weight = 1 / (counter + 1).to(real_dtype(mean.dtype))
    new_mean, new_variance = formulas.blend(torch, (mean.detach(), variance.detach()), offer, weight)
    mean.detach().copy_(new_mean)
    variance.detach().copy_(new_variance)
    if counter is not None:
        counter.add_(offer[0].any())


def exchange_moments(local: Moments, group: Any) -> Moments:
    """The moments of all ranks joined, in one collective. `local` lists blocks on axis 0."""
    distributed = torch.distributed
    ours = torch.stack(formulas.pool(torch, local) if len(local.counts) > 1 else [plane[0] for plane in local])
    everyone = ours.new_zeros(distributed.get_world_size(group), *ours.shape)
    everyone[distributed.get_rank(group)] = ours
    distributed.all_reduce(everyone, group=group)
    return formulas.pool(torch, Moments(*everyone.unbind(1)))


def update_from_all_ranks(job: Job, local: Moments, running: Running) -> None:
    """For ghost runs, which are per rank: only the running statistics are shared."""
    pooled = exchange_moments(Moments(*[plane.double() for plane in local]), running.group)
    update_running(job, Moments(*[plane[None] for plane in pooled]), running)


def with_formulas(norm: Norm, operands: Operands, running: Running) -> Tensor:
    x, _, _, residual, mask = operands
    order = tuple(range(x.dim()))
    job = _layout.make_job(
        norm,
        _layout.layout_of(norm, x.shape, order),
        ("", "", ""),
        residual=residual is not None,
        masked=mask is not None,
        running=running.mean is not None,
    )
    z, parts = affine(job, order, operands, running)
    if running.updates:
        blocks = Moments(*[torch.cat(planes) for planes in zip(*parts, strict=True)])
        (update_running if job.sync or running.group is None else update_from_all_ranks)(job, blocks, running)
    dtype = x.dtype if residual is None else torch.promote_types(x.dtype, residual.dtype)
    return finish(norm, z, residual, mask).to(dtype)


def with_operator(norm: Norm, operands: Operands, running: Running) -> Tensor:
    """PyTorch's own operator, with the inputs on which it goes wrong avoided."""
    x, weight, bias, residual, mask = operands
    mean, variance = running[:2]
    # It wants one type for parameters and statistics, and on the CPU sums gradients in the input's.
    widened = x.device.type == "cpu" and not norm.fixed and norm.kind != "rms"
    recorded = _private.exporting() or torch.jit.is_tracing()
    # ONNX has no mixed types.
    widened = widened or (recorded and mean is not None and mean.dtype != x.dtype)
    source = x.to(real_dtype(x.dtype)) if widened else x
    if mean is not None or widened:
        real = real_dtype(x.dtype)
        weight, bias, mean, variance = [None if t is None else t.to(real) for t in (weight, bias, mean, variance)]
    if mask is not None:
        source = torch.where(mask, source, 0)
    if norm.fixed:
        if torch.is_grad_enabled() and not recorded and mean is not None and variance is not None:
            mean, variance = mean.clone(), variance.clone()  # its backward pass reads them again
        z = F.batch_norm(source, mean, variance, weight, bias, False, 0.0, norm.eps)
    elif norm.kind == "batch":
        z = _guarded_batch_norm(norm, source, weight, bias, running)
    elif norm.kind == "instance":
        z = F.group_norm(source.contiguous(), x.shape[1], weight, bias, norm.eps)
    elif norm.kind == "group":
        z = F.group_norm(source.contiguous(), norm.groups, weight, bias, norm.eps)
    elif norm.kind == "layer":
        z = F.layer_norm(source, norm.shape, weight, bias, norm.eps)
    else:
        z = F.rms_norm(source, norm.shape, weight, norm.eps)
    return finish(norm, z.to(x.dtype), residual, mask)


def _guarded_batch_norm(norm: Norm, x: Tensor, weight: Tensor | None, bias: Tensor | None, running: Running) -> Tensor:
    if not running.updates:
        return F.batch_norm(x, None, None, weight, bias, True, 0.0, norm.eps)
    mean, variance, counter = running[:3]
    assert mean is not None and variance is not None
    # The operator updates copies. A mean that is not finite spoils the variance too, so one test serves.
    new_mean, new_variance = torch.stack((mean, variance)).to(real_dtype(x.dtype)).unbind()
    momentum = 1.0 if running.momentum is None else running.momentum
    z = F.batch_norm(x, new_mean, new_variance, weight, bias, True, momentum, norm.eps)
    finite = new_variance <= torch.finfo(variance.dtype).max
    if running.momentum is None:
        _store((torch.ones_like(finite), new_mean, new_variance), running)
        return z
    mean.copy_(torch.where(finite, new_mean, mean))
    variance.copy_(torch.where(finite, new_variance, variance))
    if counter is not None:
        counter.add_(1)
    return z


def _operator_serves(norm: Norm, operands: Operands, running: Running) -> bool:
    """Whether PyTorch's operator can do this call, and gets it right."""
    if _settings.BACKEND == "reference" or _private.differentiating_forward():
        return False
    x = operands.x
    if norm.fixed:
        return True
    if operands.mask is not None or norm.ghost_size or norm.renorm or norm.sync or not norm.unbiased:
        return False
    if norm.kind == "batch":
        return x.device.type not in _DEVICES_WITH_INEXACT_BATCH_NORM and x.numel() > x.shape[1]
    return norm.trailing or (not running.updates and x.shape[2:].numel() > 1)


def normalize(norm: Norm, operands: Operands, running: Running) -> Tensor:
    x, weight, bias, residual, mask = operands
    if x.numel() == 0 and running.group is None:
        # The sums keep the parameters in the graph, so that their gradients are 0, not None.
        for parameter in (weight, bias):
            x = x if parameter is None else x + parameter.sum().to(x.dtype)
        return x.clone() if residual is None else x + residual
    operands = Operands(x, weight, bias, residual, with_channel_axis(mask, x))
    y = (with_operator if _operator_serves(norm, operands, running) else with_formulas)(norm, operands, running)
    return y if _private.transforms_active() else y.contiguous(memory_format=memory_format(x))
