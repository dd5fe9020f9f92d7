"""Chooses how a call runs: by a plan, through registered operators, or in plain operations."""

import warnings

import torch
from torch import Tensor

from normkit._core.call import Call
from normkit.torch._compat import private
from normkit.torch._run import compiled, plain
from normkit.torch._run.cache import prepare
from normkit.torch._run.checkpointing import kernel_threads
from normkit.torch._run.checks import check_call, check_mask_values, widened_by_autocast

_is_compiling = torch.compiler.is_compiling


def normalize(call: Call[Tensor]) -> Tensor:
    if _is_compiling():
        return _without_plan(call)
    threads = kernel_threads()
    # Ranks that share a batch take a plan even without kernels, which gives them all the same collectives.
    if threads or (call.group is not None and not (private.differentiating_forward() or torch.jit.is_tracing())):
        plan = prepare(call, threads)
        if plan is not None:
            y = plan.apply(call)
            return y if plan.output_format is None else y.contiguous(memory_format=plan.output_format)
    if not torch.jit.is_tracing():
        return _without_plan(call)
    # The checks compare sizes, which the tracer would report as branches on data.
    with warnings.catch_warnings(action="ignore", category=torch.jit.TracerWarning):
        return _without_plan(call)


def _without_plan(call: Call[Tensor]) -> Tensor:
    norm, x, residual = call.norm, call.x, call.residual
    if isinstance(x, Tensor) and x.is_nested and norm.trailing:
        return plain.with_operator(call)
    check_call(call)
    if widened_by_autocast(norm, x):
        wider = None if residual is None else residual.to(torch.promote_types(residual.dtype, torch.float32))
        return normalize(call.replace(x=x.float(), residual=wider))
    if residual is not None and residual.dtype != x.dtype:
        z = normalize(call.replace(norm=norm._replace(activation=None), residual=None))
        return plain.finish(norm, z, residual, plain.with_channel_axis(call.mask, x))
    if _is_compiling():
        return compiled.normalize(call)
    if type(call.mask) is Tensor and not private.operations_are_watched():
        check_mask_values(call.mask)
    return plain.normalize(call)
