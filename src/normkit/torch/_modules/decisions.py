"""Decides once for each kind of call how it runs. If one went to a plan as it came, the next goes straight there."""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from normkit._core.call import Call
from normkit._core.settings import Norm
from normkit.torch._compat import private
from normkit.torch._modules.half import PRECISE
from normkit.torch._run import cache
from normkit.torch._run.checkpointing import may_be_repeated
from normkit.torch._run.plan import Plan

# (layer, call) -> y. Its way may depend on the call's settings and on what `private.matcher` tells apart.
type Decide = Callable[[Any, Call[Tensor]], Tensor]

_in_dynamo, _threads = torch.compiler.is_dynamo_compiling, torch.get_num_threads
_replaceable = operator.attrgetter("x", "weight", "residual", "mask", "shortcut")


class _Decision(NamedTuple):
    plan: Plan
    norm: Norm
    copies_bias: bool


def are_repeatable() -> bool:
    """Whether nothing is at work that decisions depend on, beside the call, the grad mode and the threads."""
    return not (_in_dynamo() or private.operations_are_watched() or may_be_repeated())


@private.only_inlined(callees_too=True)
def run(layer: Any, call: Call[Tensor], decide: Decide) -> Tensor:
    """It sets `call.is_direct`."""
    state = layer.__dict__
    has_tools = state.get("_mask_for") or state.get("_stand_in") or state.get(PRECISE) is not None
    if not are_repeatable() or has_tools or call.modulation is not None or call.slope is not None:
        return decide(layer, call)
    decision, place = cache.look_up(call, (decide, _threads()))
    if decision is not None:
        (call.plan, call.norm, call.copies_bias), call.is_direct = decision, True
        return call.plan.apply(call)
    given = _replaceable(call)
    y, plan = decide(layer, call), call.plan
    if place is not None and plan is not None and call.group is None and not plan.copies_parameters:
        call.is_direct = y.stride() == plan.x.strides and all(map(operator.is_, given, _replaceable(call)))
        # A shape that comes only once is spared the remembering.
        if call.is_direct and plan.has_run:
            cache.remember(place, _Decision(plan, call.norm, call.copies_bias))
        plan.has_run = True
    return y
