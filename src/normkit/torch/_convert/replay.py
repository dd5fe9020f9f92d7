"""The steps that a block took on one input, to take again on its like without running the block's code."""

import contextlib
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from normkit._core.call import ARRAYS, Call, getter, present
from normkit.torch._compat import private
from normkit.torch._convert.conversion import Value
from normkit.torch._convert.guards import Guards
from normkit.torch._run.spec import check_memory, reaches

_BUFFERS = {"running_mean": "running_mean", "running_var": "running_var", "counter": "num_batches_tracked"}


class Step(NamedTuple):
    """Tensors are numbered: the block's input is 0, and each step makes the next."""

    run: Callable[..., Value]
    first: int
    second: int | None
    last_uses: tuple[int, ...] = ()


class DeferredNorm(NamedTuple):
    forward: Callable[[Tensor], Tensor]
    x: int
    during: range  # the steps that were taken before it, though the block's code has them after it


class NormStep:
    """A call that `is_direct`. Tensors unlike its own go to `decide_again`."""

    def __init__(self, layer: nn.Module, call: Call[Tensor], decide_again: Callable[..., Tensor]) -> None:
        self.layer, self.plan, self.norm, self.decide_again = layer, call.plan, call.norm, decide_again
        self.updates, self.momentum, self.copies_bias = call.updates, call.momentum, call.copies_bias
        self.buffers = [None if getattr(call, field) is None else name for field, name in _BUFFERS.items()]
        self.arrays = getter(*present(call, ARRAYS))
        self.matches, self.reaches = private.matcher(*self.arrays(call)), reaches(self.arrays(call))
        self.in_place = False

    def describe(self, x: Tensor, residual: Tensor | None) -> Call[Tensor]:
        (parameters, buffers), (mean, variance, counter) = private.tensor_tables(self.layer), self.buffers
        return Call(
            self.norm, x, parameters.get("weight"), parameters.get("bias"), residual,
            running_mean=buffers.get(mean), running_var=buffers.get(variance), counter=buffers.get(counter),
            updates=self.updates, momentum=self.momentum, copies_bias=self.copies_bias,
        )  # fmt: skip

    def run(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        call = self.describe(x, residual)
        tensors = self.arrays(call)
        if not self.matches(*tensors):
            return self.decide_again(x, residual)
        check_memory(tensors, self.reaches)
        return self.plan.forward(call, False, True)[0] if self.in_place else self.plan.apply(call)


class Replay:
    matches: Callable[[Tensor], bool]  # its input
    # Of a block that leaves a norm deferred: a function of the scope around it, and of the last step's tensors.
    ending: Callable[..., Value] | None = None

    def __init__(self) -> None:
        self.guards, self.is_stale = Guards(), False
        self.steps: list[Step] = []
        self.deferred: list[DeferredNorm] = []

    def finish(self) -> None:
        """Each tensor is dropped after its last use. The last step gives the result."""
        used_later: set[int | None] = {None}
        for place, step in reversed(list(enumerate(self.steps))):
            self.steps[place] = step._replace(last_uses=tuple({step.first, step.second} - used_later))
            used_later |= {step.first, step.second}

    def run(self, x: Tensor) -> Value:
        tensors: list[Value] = [x]
        try:
            for run, first, second, last_uses in self.steps:
                tensors.append(run(tensors[first]) if second is None else run(tensors[first], tensors[second]))
                for number in last_uses:
                    tensors[number] = None
        except Exception:
            # PyTorch would have updated these norms' statistics before it came to the error.
            with torch.no_grad(), contextlib.suppress(Exception):
                for norm in sorted(self.deferred, key=lambda norm: norm.during.start):
                    if len(tensors) - 1 in norm.during:
                        norm.forward(tensors[norm.x])
            raise
        return tensors[-1]
