"""A layer's latest call, which the next one usually repeats.

After a large tensor has passed through the caches, each Python function on the way to a kernel costs
microseconds. A repeat skips those that would only state and look up the same settings again.
"""

from typing import Any

import torch
from torch import Tensor

from normkit import _private
from normkit.torch._autograd import run_passes
from normkit.torch._operands import Operands, Running
from normkit.torch._passes import Passes

_STATE = ("running_mean", "running_var", "num_batches_tracked")
_threads = torch.get_num_threads


class Repeat:
    """It holds no tensor. The layer drops it whenever one of its attributes is set."""

    def __init__(self, passes: Passes, operands: Operands, running: Running) -> None:
        self.passes, self.update = passes, running[3:]
        self.reads = [name if tensor is not None else None for name, tensor in zip(_STATE, running, strict=False)]
        absent = (operands.weight is None, operands.bias is None, operands.residual is None)
        self.call = (passes.norm.activation, passes.norm.negative_slope, *absent, _threads())

    def run(self, layer: Any, x: Any, activation: Any, slope: Any, residual: Any) -> Tensor | None:
        """None if anything differs."""
        weight, bias, state = _private.state_unless_special(layer, self.reads)
        if (
            state is None
            or (activation, slope, weight is None, bias is None, residual is None, _threads()) != self.call
        ):
            return None
        present = [tensor for tensor in (weight, bias, residual, *state) if tensor is not None]
        if not self.passes.matches(x, *present):
            return None
        return run_passes(self.passes, x, weight, bias, residual, None, tuple.__new__(Running, (*state, *self.update)))


def remember(layer: Any, passes: Passes, operands: Operands, running: Running) -> None:
    """For a call without a mask or copies, on the tensors that the layer itself holds."""
    if layer._mask_for is not None or getattr(layer, "_synchronized", False):
        return
    repeat = Repeat(passes, operands, running)
    weight, bias, state = _private.state_unless_special(layer, repeat.reads)
    if state is not None and all(
        a is b for a, b in zip((weight, bias, *state), (*operands[1:3], *running[:3]), strict=True)
    ):
        layer.__dict__["_repeat"] = repeat
