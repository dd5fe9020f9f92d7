"""Chooses how a call runs: on kernels, through registered operators, or in plain operations."""

import warnings
from typing import Any

import torch
from torch import Tensor

from normkit import _private
from normkit._settings import Norm
from normkit.torch import _compiled, _portable
from normkit.torch._autograd import run_passes
from normkit.torch._operands import Operands, Running, check_call, check_mask_values, widened_by_autocast
from normkit.torch._plans import passes_for
from normkit.torch._repeat import remember

_is_compiling = torch.compiler.is_compiling


def normalize(norm: Norm, operands: Operands, running: Running, layer: Any = None) -> Tensor:
    """A `layer` is told how to repeat the call."""
    if _is_compiling():
        return _without_plan(norm, operands, running)
    if running.updates and _private.backward_pass_id() >= 0:
        # Activation checkpointing is running this batch for the second time.
        running = running._replace(updates=False)
    passes = passes_for(norm, operands, running)
    if passes is None and torch.jit.is_tracing():
        # The checks compare sizes, which the tracer would report as branches on data.
        with warnings.catch_warnings(action="ignore", category=torch.jit.TracerWarning):
            return _without_plan(norm, operands, running)
    if passes is None:
        return _without_plan(norm, operands, running)
    if not passes.arranges:
        if layer is not None:
            remember(layer, passes, operands, running)
        return run_passes(passes, *operands, running)
    if operands.mask is not None:
        check_mask_values(operands.mask)
    y = run_passes(passes, *passes.arrange(operands), running)
    return y if passes.output_format is None else y.contiguous(memory_format=passes.output_format)


def _without_plan(norm: Norm, operands: Operands, running: Running) -> Tensor:
    x, weight, bias, residual, mask = operands
    if isinstance(x, Tensor) and x.is_nested and norm.trailing:
        return _portable.with_operator(norm, operands, running)
    check_call(norm, operands, running)
    if widened_by_autocast(norm, x):
        wider = None if residual is None else residual.to(torch.promote_types(residual.dtype, torch.float32))
        return normalize(norm, Operands(x.float(), weight, bias, wider, mask), running)
    if residual is not None and residual.dtype != x.dtype:
        z = normalize(norm._replace(activation=None), Operands(x, weight, bias, None, mask), running)
        return _portable.finish(norm, z, residual, _portable.with_channel_axis(mask, x))
    if _is_compiling():
        return _compiled.normalize(norm, operands, running)
    if mask is not None and type(mask) is Tensor and not _private.operations_are_watched():
        check_mask_values(mask)
    return _portable.normalize(norm, operands, running)
