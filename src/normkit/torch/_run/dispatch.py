"""Chooses how a call runs: by a plan, through registered operators, or in plain operations."""

import warnings

import torch
from torch import Tensor

from normkit._core.call import Call
from normkit.torch._compat import private, sizes
from normkit.torch._run import compiled, modulation, plain
from normkit.torch._run.cache import prepare
from normkit.torch._run.checkpointing import kernel_threads
from normkit.torch._run.checks import check_call, check_mask_values, check_residual, widened_by_autocast

_is_compiling = torch.compiler.is_compiling


def _by_plan(call: Call[Tensor], threads: int) -> Tensor | None:
    plan = prepare(call, threads)
    if plan is None:
        return None
    y, call.plan = plan.apply(call), plan
    return y if plan.output_format is None else y.contiguous(memory_format=plan.output_format)


def normalize(call: Call[Tensor]) -> Tensor:
    """With a shortcut, it leaves the sum in `call.total`."""
    if call.modulation is not None or call.slope is not None or call.shortcut is not None:
        return _with_more(call)
    if _is_compiling():
        return _without_plan(call)
    threads = kernel_threads()
    # Ranks that share a batch take a plan even without kernels, which gives them all the same collectives.
    if threads or (call.group is not None and not (private.differentiating_forward() or torch.jit.is_tracing())):
        y = _by_plan(call, threads)
        if y is not None:
            return y
    if not torch.jit.is_tracing():
        return _without_plan(call)
    # The checks compare sizes, which the tracer would report as branches on data.
    with warnings.catch_warnings(action="ignore", category=torch.jit.TracerWarning):
        return _without_plan(call)


def add_normalize(call: Call[Tensor], shortcut: Tensor) -> tuple[Tensor, Tensor]:
    if shortcut is None:
        raise TypeError("shortcut must be a tensor, got None; without one, call the norm itself")
    call.shortcut = shortcut
    y = normalize(call)
    assert call.total is not None
    return y, call.total


def _with_more(call: Call[Tensor]) -> Tensor:
    """In one kernel where it can be, and otherwise step by step."""
    modulation.check(call)
    if call.shortcut is not None:
        check_residual(call.x, call.shortcut, "shortcut")
    threads = 0 if _is_compiling() else kernel_threads()
    whole = modulation.in_parameters(call) if threads else None
    if whole is not None and (y := _by_plan(whole, threads)) is not None:
        call.total = whole.total
        return y
    if call.shortcut is not None:
        call.total = call.x + call.shortcut
        return normalize(call.replace(x=call.total, shortcut=None, total=None))
    norm = call.norm._replace(activation=None)
    z = normalize(call.replace(norm=norm, residual=None, modulation=None, slope=None))
    rest = modulation.in_parameters(modulation.after_norm(call, z)) if threads and not norm.trailing else None
    if rest is not None and (y := _by_plan(rest, threads)) is not None:
        return y
    return modulation.in_plain_operations(call, z)


def _only_operator_can(call: Call[Tensor]) -> bool:
    """The checks and the formulas test sizes, which these inputs do not have."""
    norm, x = call.norm, call.x
    if x.is_nested:
        return norm.trailing
    is_pytorchs = norm.trailing or (norm.kind == "group" and call.mask is None)
    return is_pytorchs and torch.compiler.is_dynamo_compiling() and sizes.has_unknown_size(x)


def _without_plan(call: Call[Tensor]) -> Tensor:
    norm, x, residual = call.norm, call.x, call.residual
    if isinstance(x, Tensor) and _only_operator_can(call):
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
