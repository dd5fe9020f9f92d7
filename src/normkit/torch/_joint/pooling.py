"""BatchNorm, an activation that never falls, and max pooling, without the full-size output.

Such a chain keeps the order of a channel's values, or reverses it where gamma is negative. So each
window's winner is chosen among the inputs, and only the winners are normalized. They alone receive
a gradient from above, which makes their gradient sums those of the whole tensor.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from normkit._layout import MEAN, VARIANCE, Layout, Window
from normkit._settings import Norm
from normkit.torch import _portable
from normkit.torch._autograd import differentiate
from normkit.torch._joint.shared import back_end, channels_last, image_like, kernels_can_read, planned
from normkit.torch._operands import NO_RUNNING, Operands, Running


class Pooling(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, gamma: Tensor, beta: Tensor, rest: tuple[Norm, Running, Window]) -> Tensor:
        norm, running, window = rest
        whole = Layout(1, x.numel() // window.channels, window.channels, 1, 1)
        statistics = x.new_empty(2, window.channels, dtype=torch.float64)
        planned(norm._replace(activation=None), whole, x, running)[1].track(x, statistics, running)
        given = Running(statistics[MEAN], statistics[VARIANCE])
        part = whole._replace(rows=window.images * window.pooled_height * window.pooled_width)
        launcher = planned(norm._replace(fixed=True), part, x, given)[1]
        shape, strides, _ = image_like(x, size=(window.pooled_height, window.pooled_width))
        dtypes = (x.dtype, x.dtype, back_end(x).CHOICE_DTYPE)
        winners, y, choices = (launcher.empty_large(shape, strides, dtype) for dtype in dtypes)
        back_end(x).choose(window, x, gamma.sign(), winners, choices)
        copy = torch.empty_like(statistics)
        launcher.forward((winners, y, None, None, None, gamma, beta, copy, *given[:3]), False, 0.0, None, None)
        ctx.save_for_backward(x, gamma, beta, winners, choices, statistics)
        ctx.call = norm, window, launcher
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (norm, window, launcher), (x, gamma, beta, winners, choices, statistics) = ctx.call, ctx.saved_tensors

        def plain(x: Tensor, gamma: Tensor, beta: Tensor) -> Tensor:
            y = _portable.with_formulas(norm, Operands(x, gamma, beta, None, None), NO_RUNNING)
            return F.max_pool2d(y, window.size, window.stride, window.padding)

        if not kernels_can_read(dy):
            return *differentiate(plain, (x, gamma, beta), ctx.needs_input_grad, dy), None
        x, dy, winners, choices = map(channels_last, (x, dy, winners, choices))
        dwinners = launcher.empty_large(*image_like(winners))
        gamma, beta = gamma.contiguous(), beta.contiguous()
        dgamma, dbeta = torch.empty_like(gamma), torch.empty_like(beta)
        tensors = (winners, dwinners, None, None, None, gamma, beta, statistics, dy, dwinners, dgamma, dbeta)
        launcher.backward(tensors, None)
        mean, inverse_std = statistics[MEAN], (statistics[VARIANCE] + norm.eps).rsqrt()
        share = gamma * inverse_std * (-window.channels / x.numel())
        centre, slope = mean.to(gamma.dtype), share * inverse_std * dgamma
        line = torch.stack((centre, slope, share * dbeta + (centre - mean) * slope)).to(gamma.dtype)
        dx = launcher.empty_large(*image_like(x))
        back_end(x).spread(window, x, line, dwinners, choices, dx)
        return dx, dgamma, dbeta, None
