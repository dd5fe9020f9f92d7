"""The norms in plain PyTorch operations: for export, `torch.func`, tensor subclasses, higher
derivatives, and devices without a kernel.

A checkpoint's repeat runs the same operations as its first run, but for the last writes of an update.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from normkit._core import formulas, layout, settings
from normkit._core.activations import ACTIVATIONS
from normkit._core.call import Call, Job, job_for
from normkit._core.formulas import Centred, Estimate, Moments, Running
from normkit._core.settings import Norm
from normkit.torch._compat import private
from normkit.torch._run import sync
from normkit.torch._run.checks import real_dtype
from normkit.torch._run.views import as_no_view

_DEVICES_WITH_INEXACT_BATCH_NORM = ("cpu",)


def memory_format(x: Tensor) -> torch.memory_format:
    if x.dim() in (4, 5) and not private.transforms_active() and x.stride(1) == 1 and not x.is_contiguous():
        return torch.channels_last if x.dim() == 4 else torch.channels_last_3d
    return torch.contiguous_format


def with_channel_axis(mask: Tensor | None, x: Tensor) -> Tensor | None:
    return None if mask is None else (mask if mask.dim() == x.dim() else mask.unsqueeze(1)).bool()


def finish(norm: Norm, z: Tensor, residual: Tensor | None, mask: Tensor | None, slope: Tensor | None = None) -> Tensor:
    """The residual, the mask and the activation, which keeps 0 at 0. A learned slope broadcasts against z."""
    z = formulas.only_counted(torch, z if residual is None else z + residual, mask)
    if norm.activation is None:
        return z
    activation = ACTIVATIONS[norm.activation]
    if slope is not None:
        return torch.where(z > 0, z, z * slope.to(z.dtype))
    if activation.function == "gelu":
        return F.gelu(z, approximate=activation.approximate)
    return getattr(F, activation.function)(z, *[norm.negative_slope] * activation.has_slope)


def _standardized(job: Job, x: Tensor, centred: Centred, running: Running) -> Tensor:
    values, batch, lost = centred
    x_hat = values * formulas.spread(torch, job, batch).rsqrt()
    if job.renorm:
        gain, offset = formulas.corrections(torch, job, batch, lost, running)
        x_hat = x_hat * gain.detach() + offset.detach()
    if job.single_uses_running:
        x_hat = torch.where(batch.counts == 1, _from_running(job, x, running), x_hat)
    return x_hat


def _from_running(job: Job, x: Tensor, running: Running) -> Tensor:
    return (x - running.mean) * (running.variance + job.eps).rsqrt()


def affine(
    job: Job, order: Sequence[int], call: Call[Tensor], known: Moments | None = None
) -> tuple[Tensor, list[Moments]]:
    """gamma * x_hat + beta, and the batch's moments. `order` is the order of axes in `job.layout`.

    The running statistics may be given for each block. Moments that are `known` spare the ranks an exchange.
    """
    view, real = job.layout, real_dtype(call.x.dtype)
    row, ordered = (view.groups, view.members, view.span), call.x.permute(*order)
    mask = None if call.mask is None else call.mask.permute(*order).reshape(view.total_rows, 1, 1, view.span)
    rows = formulas.only_counted(torch, ordered.reshape(view.total_rows, *row).to(real), mask)

    def per_block(values: Tensor | None, blocks: slice) -> Tensor | None:
        """A copy, as the backward pass reads it again."""
        if values is None:
            return None
        return values.reshape(-1, 1, view.groups, 1, 1).expand(view.blocks, -1, -1, -1, -1)[blocks].to(real, copy=True)

    pieces, moments = [], []
    for part in formulas.even_parts(view):
        x = rows[part.rows].reshape(*part.shape, *row)
        counted = None if mask is None else mask[part.rows].reshape(*part.shape, 1, 1, view.span)
        running = Running(
            per_block(call.running_mean, part.blocks), per_block(call.running_var, part.blocks), call.renorm
        )
        if job.from_running:
            x_hat = _from_running(job, x, running)
        else:
            centred = (
                sync.centre(job, call, x, counted, running, known)
                if job.sync
                else formulas.centre(torch, job, x, counted)
            )
            x_hat = _standardized(job, x, centred, running)
            moments.append(Moments(*[plane.detach().reshape(-1, view.groups) for plane in centred.batch]))
        pieces.append(x_hat.flatten(0, 1))
    z = pieces[0] if len(pieces) == 1 else torch.cat(pieces)
    z, sets = z.unflatten(0, (job.sets, -1)), (job.sets, 1, view.groups, view.members, 1)
    z = z if call.weight is None else z * call.weight.reshape(sets).to(real)
    z = z if call.bias is None else z + call.bias.reshape(sets).to(real)
    return z.reshape(ordered.shape).permute(*layout.inverse(order)), moments


def update_running(job: Job, call: Call[Tensor], blocks: Moments) -> None:
    if call.group is not None and not job.sync:
        # Ghost batches are per rank, and only the running statistics are shared.
        blocks = Moments(*[plane[None] for plane in sync.pooled(blocks, call.group)])
    batch = formulas.estimate(torch, blocks, unbiased=job.unbiased, averaged=job.averaged)
    if not private.transforms_active() or private.is_transformed(call.running_mean):
        _blend_in(call, batch)
        return
    with private.outside_transforms() as plain:
        values = [plain(tensor) for tensor in batch]
        if any(value is None for value in values):
            raise RuntimeError(
                "under vmap each sample would update the same running statistics; "
                "call eval(), set track_running_stats=False, or batch the buffers too"
            )
        _blend_in(call, Estimate(*values))


def _blend_in(call: Call[Tensor], batch: Estimate) -> None:
    assert call.running_mean is not None and call.running_var is not None
    old = Running(call.running_mean.detach(), call.running_var.detach())
    _store(call, old, formulas.blend(torch, old, batch, call.momentum, call.counter), batch.usable.any())


def _store(call: Call[Tensor], old: Running, new: Running, counts: Tensor | int) -> None:
    if torch.compiler.is_compiling() or private.backward_pass_id() < 0:
        old.mean.copy_(new.mean)
        old.variance.copy_(new.variance)
        if call.counter is not None:
            call.counter.add_(counts)


def with_formulas(call: Call[Tensor]) -> Tensor:
    x, residual, order = call.x, call.residual, tuple(range(call.x.dim()))
    job = job_for(call, layout.layout_of(call.norm, x.shape, order))
    z, parts = affine(job, order, call)
    if call.updates:
        update_running(job, call, Moments(*[torch.cat(planes) for planes in zip(*parts, strict=True)]))
    dtype = x.dtype if residual is None else torch.promote_types(x.dtype, residual.dtype)
    return finish(call.norm, z, residual, call.mask).to(dtype)


def with_operator(call: Call[Tensor]) -> Tensor:
    """PyTorch's own operator, with the inputs on which it goes wrong avoided."""
    norm, x, weight, bias, mean, variance = (
        call.norm,
        call.x,
        call.weight,
        call.bias,
        call.running_mean,
        call.running_var,
    )
    # It wants one type for parameters and statistics, and on the CPU sums gradients in the input's.
    widened = x.device.type == "cpu" and not norm.from_running and norm.kind != "rms"
    recorded = private.exporting() or torch.jit.is_tracing()
    # ONNX has no mixed types.
    widened = widened or (recorded and mean is not None and mean.dtype != x.dtype)
    source = formulas.only_counted(torch, x.to(real_dtype(x.dtype)) if widened else x, call.mask)
    if mean is not None or widened:
        real = real_dtype(x.dtype)
        weight, bias, mean, variance = [None if t is None else t.to(real) for t in (weight, bias, mean, variance)]
    if norm.from_running:
        if torch.is_grad_enabled() and not recorded and mean is not None and variance is not None:
            mean, variance = mean.clone(), variance.clone()  # its backward pass reads them again
        z = F.batch_norm(source, mean, variance, weight, bias, False, 0.0, norm.eps)
    elif norm.kind == "batch":
        z = _guarded_batch_norm(call.replace(x=source, weight=weight, bias=bias))
    elif not norm.trailing:
        z = F.group_norm(
            source.contiguous(), norm.groups if norm.kind == "group" else x.shape[1], weight, bias, norm.eps
        )
    elif norm.kind == "layer":
        z = F.layer_norm(source, norm.shape, weight, bias, norm.eps)
    else:
        z = F.rms_norm(source, norm.shape, weight, norm.eps)
    return finish(norm, z.to(x.dtype), call.residual, call.mask)


def _guarded_batch_norm(call: Call[Tensor]) -> Tensor:
    if not call.updates or call.running_mean is None or call.running_var is None:
        return F.batch_norm(call.x, None, None, call.weight, call.bias, True, 0.0, call.norm.eps)
    # The operator updates copies. A mean that is not finite spoils the variance too, so one test serves.
    old = Running(call.running_mean, call.running_var)
    mean, variance = torch.stack((old.mean, old.variance)).to(real_dtype(call.x.dtype)).unbind()
    momentum = 1.0 if call.momentum is None else call.momentum
    z = F.batch_norm(call.x, mean, variance, call.weight, call.bias, True, momentum, call.norm.eps)
    finite = variance <= torch.finfo(old.variance.dtype).max
    if call.momentum is None:
        _blend_in(call, Estimate(torch.ones_like(finite), mean, variance))
    else:
        _store(call, old, Running(torch.where(finite, mean, old.mean), torch.where(finite, variance, old.variance)), 1)
    return z


def _operator_serves(call: Call[Tensor]) -> bool:
    """Whether PyTorch's operator can do this call, and gets it right."""
    norm, x = call.norm, call.x
    if settings.BACKEND == "reference" or not norm.centred or private.differentiating_forward():
        return False
    if norm.from_running:
        return norm.eps > 0  # PyTorch 2.11 refuses 0
    if (
        call.mask is not None
        or call.renorm is not None
        or call.group is not None
        or norm.ghost_size
        or not norm.unbiased
    ):
        return False
    if norm.kind == "batch":
        return x.device.type not in _DEVICES_WITH_INEXACT_BATCH_NORM and x.numel() > x.shape[1]
    return norm.trailing or (not call.updates and x.shape[2:].numel() > 1)


def normalize(call: Call[Tensor]) -> Tensor:
    x = call.x
    if x.numel() == 0 and call.group is None:
        # The sums keep the parameters in the graph, so that their gradients are 0, not None.
        for parameter in (call.weight, call.bias):
            x = x if parameter is None else x + parameter.sum().to(x.dtype)
        return x.clone() if call.residual is None else x + call.residual
    call = call.replace(mask=with_channel_axis(call.mask, x))
    y = with_operator(call) if _operator_serves(call) else with_formulas(call)
    return y if private.transforms_active() else as_no_view(y.contiguous(memory_format=memory_format(x)))
