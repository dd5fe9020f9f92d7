"""BatchNorm, an activation that never falls, and max pooling, without the full-size output."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from normkit._core.activations import ACTIVATIONS, is_gated
from normkit._core.call import Call
from normkit.torch._compat import private
from normkit.torch._fusions import site as rules
from normkit.torch._fusions.buffers import apply_step, parameters_of
from normkit.torch._fusions.pooling.operators import in_graph
from normkit.torch._fusions.pooling.step import Step, window_of
from normkit.torch._fusions.site import Site
from normkit.torch._run.autograd import KernelFunction
from normkit.torch._run.checkpointing import kernel_threads
from normkit.torch._run.plan import Plan

NAME = "pooling"
_WIDEST_WINDOW = 4


def _square(pool: nn.MaxPool2d) -> tuple[int, int, int] | None:
    """Size, stride and padding, for a pooling layer that the kernels can stand in for."""
    settings = [pool.kernel_size, pool.stride or pool.kernel_size, pool.padding, pool.dilation]
    values = [{setting} if isinstance(setting, int) else set(setting) for setting in settings]
    if pool.ceil_mode or pool.return_indices or any(len(value) != 1 for value in values):
        return None
    size, stride, padding, dilation = (value.pop() for value in values)
    fits = dilation == 1 and 2 <= stride <= size <= _WIDEST_WINDOW and 0 <= 2 * padding <= size
    return (size, stride, padding) if fits else None


def matches(site: Site) -> bool:
    name, slope, _ = site.activation
    never_falls = name is not None and is_gated(name) and (slope > 0 or not ACTIVATIONS[name].has_slope)
    fits = site.pool is None or _square(site.pool) is not None
    return never_falls and fits and not site.added and rules.trains_plainly(site)


def pays(site: Site, x: Tensor) -> bool:
    is_first = rules.is_channels_first(x)
    large = rules.within_limits(NAME, x, x.dtype, x.numel(), is_first=is_first)
    return (
        large and (is_first or rules.is_channels_last(x)) and rules.has_usual_state(site.layer, x, x.shape[1], x.dtype)
    )


def run(site: Site, x: Tensor) -> Tensor | None:
    """None if there are no kernels for it, or no window fits."""
    square: Any = _square(site.pool)  # type: ignore[arg-type]
    window = window_of(x.shape, *square)
    if window.pooled_height <= 0 or window.pooled_width <= 0:
        return None
    if torch.compiler.is_compiling():
        return in_graph(site, x, square)
    if not x.is_contiguous():
        return _eagerly(site, x, square)
    y = _eagerly(site, ChangeLayout.apply(x, False), square)
    return None if y is None else ChangeLayout.apply(y, True)


class ChangeLayout(torch.autograd.Function):
    """To the other layout, and its gradient back. PyTorch's pooling in channels first takes far longer than both."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, to_first: bool) -> Tensor:
        ctx.to_first = to_first
        ctx.set_materialize_grads(False)
        return x.clone(memory_format=torch.contiguous_format if to_first else torch.channels_last)

    @staticmethod
    def backward(ctx: Any, dy: Tensor | None) -> tuple[Tensor | None, None]:
        return ChangeLayout.apply(dy, not ctx.to_first) if private.have_storage(dy) else dy, None


def _eagerly(site: Site, x: Tensor, square: Sequence[int]) -> Tensor | None:
    call, threads, (activation, negative_slope, _) = rules.call_at(site, x), kernel_threads(), site.activation
    step = Step(x, call.norm.eps, str(activation), negative_slope, square, threads)
    return apply_step(Pooling, step, (x, *parameters_of(call)), site.layer, call.replace(x=x.detach()), threads)


class Pooling(KernelFunction):
    @staticmethod
    def forward(ctx: Any, x: Tensor, gamma: Tensor, beta: Tensor, rest: tuple[Step, Plan, Call[Tensor]]) -> Tensor:
        step, tracker, tracked = rest
        y, batch, winners, statistics, choices = step.forward(x, gamma, beta)
        tracker.track(tracked, batch)
        step.save(ctx, (x, gamma, beta, winners, statistics), exact=[choices.permute(0, 2, 3, 1)])
        return y
