"""BatchNorm, an activation that never falls, and max pooling, without the full-size output.

Such a chain keeps the order of a channel's values, or reverses it where gamma is negative. So each
window's winner is chosen among the inputs, and only the winners are normalized. They alone receive
a gradient from above, which makes their gradient sums those of the whole tensor.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from normkit._core import formulas
from normkit._core.activations import ACTIVATIONS, is_gated
from normkit._core.backend import Pool, Unavailable
from normkit._core.call import Call, Gradients, Saved
from normkit._core.layout import Window
from normkit.torch._fusions import site as rules
from normkit.torch._fusions.buffers import JointStep, empty, image_like, joint_backend, kernels_can_read, parameters_of
from normkit.torch._fusions.site import Site
from normkit.torch._modules import half
from normkit.torch._run import plain
from normkit.torch._run.autograd import KernelFunction, Tensors, differentiate, pin
from normkit.torch._run.cache import prepare
from normkit.torch._run.checkpointing import kernel_threads
from normkit.torch._run.checks import DTYPE_NAMES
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
    large = rules.within_limits(NAME, x, x.dtype, x.numel()) and rules.is_channels_last(x)
    return large and rules.has_usual_state(site.layer, x, x.shape[1], x.dtype)


def run(site: Site, x: Tensor) -> Tensor | None:
    """None if there are no kernels for it, or no window fits."""
    (size, stride, padding), (images, channels, height, width) = _square(site.pool), x.shape  # type: ignore[arg-type, misc]
    pooled_height, pooled_width = ((extent + 2 * padding - size) // stride + 1 for extent in (height, width))
    if min(pooled_height, pooled_width) <= 0:
        return None
    window = Window(images, channels, height, width, pooled_height, pooled_width, size, stride, padding)
    call, threads = rules.call_at(site, x), kernel_threads()
    whole = call.replace(norm=call.norm._replace(activation=None), x=x.detach(), weight=None, bias=None)
    tracker = prepare(whole, threads)
    try:
        kernels = joint_backend(x.device, threads).pool(window, DTYPE_NAMES[x.dtype])
    except Unavailable:
        return None
    if tracker is None:
        return None
    inputs = (x, *parameters_of(call))
    _pinned = pin(*inputs)
    y = Pooling.apply(*inputs, (_Step(call, window, kernels, threads), tracker, whole))
    half.publish(site.layer, call)
    return y


class Pooling(KernelFunction):
    @staticmethod
    def forward(ctx: Any, x: Tensor, gamma: Tensor, beta: Tensor, rest: tuple["_Step", Plan, Call[Tensor]]) -> Tensor:
        step, tracker, whole = rest
        batch = formulas.moments_in(torch, tracker.job, tracker.track(whole))
        pooled = image_like(x, size=(step.window.pooled_height, step.window.pooled_width))
        winners, choices = empty(pooled), empty(pooled._replace(dtype=getattr(torch, step.kernels.choice_dtype)))
        given = step.norm._replace(from_running=True)
        call = Call(given, winners, gamma, beta, running_mean=batch.mean[0], running_var=batch.variance[0])
        step.plan = prepare(call, step.threads, insists=True)  # type: ignore[assignment]
        step.kernels.choose(whole.x, signs=gamma.sign(), winners=winners, choices=choices)
        y, statistics, _ = step.plan.forward(call)
        step.save(ctx, (x, gamma, beta, winners, statistics), exact=[choices.permute(0, 2, 3, 1)])
        return y


class _Step(JointStep):
    plan: Plan  # of the winners

    def __init__(self, call: Call[Tensor], window: Window, kernels: Pool[Tensor], threads: int) -> None:
        super().__init__()
        self.norm, self.window, self.kernels, self.threads = call.norm, window, kernels, threads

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
        kept = Saved(
            x=winners, weight=gamma, bias=beta, slope=None, residual=None, mask=None, statistics=statistics, bits=None
        )
        found: Any = Gradients._make(self.plan.backward(dy, kept, wants_weight=True, wants_bias=True, group=None))
        _, mean, variance = (plane[0] for plane in formulas.moments_in(torch, self.plan.job, statistics))
        inverse_std = (variance + norm.eps).rsqrt()
        share = gamma * inverse_std * (-window.channels / x.numel())
        centre, slope = mean.to(gamma.dtype), share * inverse_std * found.weight
        line = torch.stack((centre, slope, share * found.bias + (centre - mean) * slope)).to(gamma.dtype)
        dx = empty(image_like(x))
        self.kernels.spread(x, line=line, dwinners=found.x, choices=choices, dx=dx)
        return dx, found.weight, found.bias
