"""The two passes.

The norm and its activation keep the order of a channel's values, or reverse it where gamma is negative. So each
window's winner is chosen among the inputs, and only the winners are normalized. They alone receive
a gradient from above, which makes their gradient sums those of the whole tensor.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from normkit._core.backend import Pool
from normkit._core.call import Call, Gradients, Saved
from normkit._core.layout import Window
from normkit._core.settings import Norm
from normkit.torch._fusions.buffers import (
    JointStep,
    empty,
    image_like,
    joint_backend,
    kernels_can_read,
)
from normkit.torch._run import plain
from normkit.torch._run.autograd import Tensors, differentiate
from normkit.torch._run.cache import prepare
from normkit.torch._run.checks import DTYPE_NAMES
from normkit.torch._run.plan import Plan


def window_of(shape: Sequence[int], size: int, stride: int, padding: int) -> Window:
    images, channels, height, width = shape
    pooled_height, pooled_width = [(extent + 2 * padding - size) // stride + 1 for extent in (height, width)]
    return Window(images, channels, height, width, pooled_height, pooled_width, size, stride, padding)


class Step(JointStep):
    def __init__(
        self, x: Tensor, eps: float, activation: str, negative_slope: float, square: Sequence[int], threads: int
    ) -> None:
        super().__init__()
        self.norm, self.threads = Norm("batch", eps, activation, negative_slope), threads
        self.window, self.backend = window_of(x.shape, *square), joint_backend(x.device, threads)
        self.whole = image_like(x)
        self.pooled = image_like(x, size=(self.window.pooled_height, self.window.pooled_width))
        self.choices = self.pooled._replace(dtype=getattr(torch, self.backend.choice_dtype))

    @functools.cached_property
    def kernels(self) -> Pool[Tensor]:
        return self.backend.pool(self.window, DTYPE_NAMES[self.whole.dtype])

    def of_winners(self, winners: Tensor, gamma: Tensor, beta: Tensor, moments: Tensor) -> Call[Tensor]:
        """`moments` has the batch's mean and variance, which stand where running statistics would."""
        given = self.norm._replace(from_running=True)
        return Call(given, winners, gamma, beta, running_mean=moments[0], running_var=moments[1])

    def plan_for(self, call: Call[Tensor]) -> Plan:
        plan = prepare(call, self.threads, insists=True)
        assert plan is not None
        return plan

    def forward(self, x: Tensor, gamma: Tensor, beta: Tensor) -> list[Tensor]:
        """y, the batch's statistics as bytes, the winners, their statistics, and the choices."""
        whole = Call(self.norm._replace(activation=None), x.detach())
        measuring = self.plan_for(whole)
        batch = measuring.track(whole)[: measuring.job.statistics_bytes]
        winners, choices = empty(self.pooled), empty(self.choices)
        self.kernels.choose(whole.x, signs=gamma.sign(), winners=winners, choices=choices)
        call = self.of_winners(winners, gamma, beta, batch.view(torch.float64).view(2, -1))
        y, statistics, _ = self.plan_for(call).forward(call)
        return [y, batch, winners, statistics, choices]

    def by_kernels(
        self, dy: Tensor, x: Tensor, gamma: Tensor, beta: Tensor, winners: Tensor, statistics: Tensor, choices: Tensor
    ) -> list[Tensor]:
        moments = statistics[: 2 * 8 * len(gamma)].view(torch.float64).view(2, -1)
        plan = self.plan_for(self.of_winners(winners, gamma, beta, moments))
        kept = Saved(
            x=winners, weight=gamma, bias=beta, slope=None, residual=None, mask=None, statistics=statistics, bits=None
        )
        found: Any = Gradients._make(plan.backward(dy, kept, wants_weight=True, wants_bias=True, group=None))
        mean, inverse_std = moments[0], (moments[1] + self.norm.eps).rsqrt()
        share = gamma * inverse_std * (-self.window.channels / x.numel())
        centre, slope = mean.to(gamma.dtype), share * inverse_std * found.weight
        line = torch.stack((centre, slope, share * found.bias + (centre - mean) * slope)).to(gamma.dtype)
        self.kernels.spread(x, line=line, dwinners=found.x, choices=choices, dx=(dx := empty(self.whole)))
        return [dx, found.weight, found.bias]

    def shaped_like(self, dy: Tensor, saved: Tensors) -> Tensors:
        return saved

    def gradients(self, dy: Tensor, saved: Tensors, needed: Sequence[bool]) -> Tensors:
        (x, gamma, beta, winners, statistics), (choices,) = self.restore(saved)
        norm, window = self.norm, self.window

        def by_formulas(x: Tensor, gamma: Tensor, beta: Tensor) -> Tensor:
            y = plain.with_formulas(Call(norm, x, weight=gamma, bias=beta))
            return F.max_pool2d(y, window.size, window.stride, window.padding)

        if not kernels_can_read(dy):
            return differentiate(by_formulas, (x, gamma, beta), needed, dy)
        return self.by_kernels(dy, x, gamma, beta, winners, statistics, choices)
