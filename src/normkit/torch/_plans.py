"""The cache of checked and planned calls. A call like an earlier one is neither checked nor planned again."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from normkit import _private
from normkit._settings import Norm
from normkit.torch._operands import DTYPE_NAMES, Operands, Running, check_call, widened_by_autocast
from normkit.torch._passes import Passes, kernels_exist

_MOST_KEYS = 2048
_MOST_PLANS_A_KEY = 16
_plans: dict[tuple[Any, ...], list[tuple[Callable[..., bool], Passes | None]]] = {}


def _plan(norm: Norm, operands: Operands, running: Running, threads: int) -> Passes | None:
    x, mean, variance, counter = operands.x, *running[:3]
    if widened_by_autocast(norm, x):
        return None
    if operands.residual is not None and operands.residual.dtype != x.dtype:
        return None
    if counter is not None and (counter.dtype != torch.int64 or counter.numel() != 1 or counter.device != x.device):
        return None
    dtypes = [DTYPE_NAMES[x.dtype]]
    if mean is not None and variance is not None:
        if mean.dtype != variance.dtype or not (mean.is_contiguous() and variance.is_contiguous()):
            return None
        dtypes.append(DTYPE_NAMES[mean.dtype])
    if (x.numel() == 0 and running.group is None) or not kernels_exist(x.device, *dtypes):
        return None
    return Passes(norm, operands, running, threads)


def passes_for(norm: Norm, operands: Operands, running: Running, threads: int = 0) -> Passes | None:
    """The plan for a call, or None if kernels cannot run it. They trust the match, so it omits nothing."""
    x, weight, bias, residual, mask = operands
    mean, variance, counter, _, _, _, group = running
    threads = threads or torch.get_num_threads()
    if residual is x is not None:
        residual = x.detach()
    tensors, absent = [x], 0
    for tensor in (weight, bias, residual, mask, mean, variance, counter):
        absent += absent
        if tensor is None:
            absent += 1
        else:
            tensors.append(tensor)
    try:
        key = (norm, x.numel(), absent, threads, group is None, _private.dual_level())
        known = _plans.get(key, ())
    except (AttributeError, TypeError):
        return None  # not a tensor, or not valid settings: the checks will say which
    for matches, passes in known:
        if matches(*tensors):
            return passes
    if _private.operations_are_watched() or any(
        type(t) not in (Tensor, torch.nn.Parameter) or t.is_nested for t in tensors
    ):
        return None
    check_call(norm, operands, running)
    passes = _plan(norm, operands, running, threads)
    if len(_plans) >= _MOST_KEYS:
        _plans.clear()
    matches = _private.matcher(*tensors)
    if passes is not None:
        passes.matches = matches
    _plans[key] = [(matches, passes), *known][:_MOST_PLANS_A_KEY]
    return passes
