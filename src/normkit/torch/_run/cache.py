"""The only way to a plan. A call like an earlier one is neither checked nor planned again."""

import operator
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from normkit._core import cache
from normkit._core.backend import NotYet, Unavailable
from normkit._core.call import ARRAYS, Call, getter, present
from normkit.torch._compat import private
from normkit.torch._run.autograd import DifferentiablePlan
from normkit.torch._run.backends import REFERENCE, backend_for
from normkit.torch._run.checks import check_call, widened_by_autocast
from normkit.torch._run.plan import Plan
from normkit.torch._run.spec import check_memory, reaches

_MOST_PLANS_A_KEY = 16
_grad_enabled, _requires_grad = torch.is_grad_enabled, operator.attrgetter("requires_grad")


class Place(NamedTuple):
    """In the cache."""

    key: Hashable
    arrays: Callable[[Call[Tensor]], tuple[Tensor, ...]]
    known: tuple[tuple[Callable[..., bool], list[int], object], ...]  # a matcher, the tensors' reaches, and the value
    tensors: tuple[Tensor, ...]


def _state_is_writable(call: Call[Tensor]) -> bool:
    """Kernels update it where it lies, so no copy can stand in."""
    mean, variance, counter = call.running_mean, call.running_var, call.counter
    if counter is not None and (
        counter.dtype != torch.int64 or counter.numel() != 1 or counter.device != call.x.device
    ):
        return False
    if mean is None or variance is None:
        return True
    dense = mean.is_contiguous() and variance.is_contiguous() and not (mean.is_neg() or variance.is_neg())
    return dense and mean.dtype == variance.dtype


def _plan(call: Call[Tensor], threads: int, differentiable: bool, insists: bool) -> tuple[Plan | None, bool]:
    """And whether later calls may have the same answer."""
    x, residual, shortcut = call.x, call.residual, call.shortcut
    if widened_by_autocast(call.norm, x) or (residual is not None and residual.dtype != x.dtype):
        return None, True
    if not _state_is_writable(call) or (shortcut is not None and (shortcut.dtype != x.dtype or x.shape[-1] == 1)):
        return None, True
    backend, lasts = backend_for(x.device) if threads and x.numel() else None, True
    kind = DifferentiablePlan if differentiable else Plan
    learns = insists or not differentiable or any(t is not None and t.requires_grad for t in (call.weight, call.bias))
    try:
        if backend is not None:
            return kind(call, backend, threads, learns), True
    except Unavailable as error:
        lasts = not isinstance(error, NotYet)
    return kind(call, REFERENCE, threads, learns) if insists or call.group is not None else None, lasts


def look_up(call: Call[Tensor], context: Hashable) -> tuple[Any, Place | None]:
    """What is remembered of calls like this one, whose memory is then checked; or else the place to remember it."""
    x = call.x
    try:
        key = (call.norm, x.numel(), context, _grad_enabled(), call.absent())
        arrays, known = cache.plans.get(key) or (getter(*present(call, ARRAYS)), ())
    except (AttributeError, TypeError):
        return None, None  # not a tensor, or not valid settings: the checks will say which
    tensors = arrays(call)
    if call.residual is x or call.shortcut is x:  # the matcher refuses one tensor twice
        tensors = (x.detach(), *tensors[1:])
    for matches, needed, value in known:
        if matches(*tensors):
            check_memory(tensors, needed)
            return value, None
    return None, Place(key, arrays, known, tensors)


def remember(place: Place, value: object) -> None:
    key, arrays, known, tensors = place
    entry = (private.matcher(*tensors), reaches(tensors), value)
    cache.remember(key, (arrays, (entry, *known[: _MOST_PLANS_A_KEY - 1])))


def prepare(call: Call[Tensor], threads: int, insists: bool = False) -> Plan | None:
    """The call's plan, or None where plain operations must serve. The call is left as its kernels can read it.

    With no threads there are no kernels. A caller that `insists` gets the formulas in their place, and a plan
    with a backward pass whatever the mode.
    """
    plan, place = look_up(call, (threads, insists))
    if place is not None:
        tensors = place.tensors
        if not private.have_storage(*tensors) or call.x.is_nested or call.x.is_meta:
            return None
        check_call(call)
        check_memory(tensors, reaches(tensors))
        differentiable = insists or (_grad_enabled() and any(map(_requires_grad, tensors)))
        plan, lasts = _plan(call, threads, differentiable, insists)
        if lasts:
            remember(place, plan)
    if plan is not None and plan.arranges:
        plan.arrange(call)
    return plan
