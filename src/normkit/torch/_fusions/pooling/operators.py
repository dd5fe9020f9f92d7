"""The step as registered operators, for the compiler."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from normkit.torch._compat import private
from normkit.torch._fusions import site as rules
from normkit.torch._fusions.buffers import (
    dense,
    has_kernels,
    image_like,
    operator,
    parameters_of,
    placeholder,
)
from normkit.torch._fusions.pooling.step import Step
from normkit.torch._fusions.site import Site
from normkit.torch._modules import half
from normkit.torch._run import compiled
from normkit.torch._run.backends import sizer


def in_graph(site: Site, x: Tensor, square: Sequence[int]) -> Tensor | None:
    (activation, negative_slope, _), sizes = site.activation, [private.usual_size(size) for size in x.shape]
    if not _has_kernels(x.device, x.dtype, *square, *sizes):
        return None
    call = rules.call_at(site, x)
    settings = float(call.norm.eps), activation, float(negative_slope), list(square), compiled.kernel_threads(x.device)
    y, batch, *_ = _forward(x, *parameters_of(call), *settings)
    compiled.track(call, batch)
    half.publish(site.layer, call)
    return y


@private.constant_when_compiled
def _has_kernels(device: torch.device, dtype: torch.dtype, size: int, stride: int, padding: int, *shape: int) -> bool:
    x = torch.empty((), dtype=dtype, device=device).expand(shape)
    return has_kernels(Step(x, 1.0, "relu", 0.0, (size, stride, padding), threads=1))


_SETTINGS = "float eps, str activation, float negative_slope, int[] square, int threads"


@operator("pooling", f"Tensor x, Tensor gamma, Tensor beta, {_SETTINGS}")
def _forward(x: Tensor, gamma: Tensor, beta: Tensor, *settings: Any) -> list[Tensor]:
    step = Step(x, *settings)
    return step.forward(step.whole.restored(x), dense(gamma), dense(beta))


@_forward.register_fake
def _(x: Tensor, gamma: Tensor, beta: Tensor, *settings: Any) -> list[Tensor]:
    step, channels = Step(x, *settings), gamma.shape[0]
    winners = placeholder(step.pooled)
    job = compiled.job_of(step.of_winners(winners, gamma, beta, gamma.new_empty(2, channels)))
    batch, statistics = [
        x.new_empty(n, dtype=torch.uint8) for n in (2 * 8 * channels, sizer(x.device).statistics_bytes(job))
    ]
    return [placeholder(step.pooled), batch, winners, statistics, placeholder(step.choices)]


@operator("pooling_backward", f"Tensor dy, Tensor[] saved, {_SETTINGS}")
def _backward(dy: Tensor, saved: list[Tensor], *settings: Any) -> list[Tensor]:
    x, gamma, beta, winners, statistics, choices = saved
    step = Step(x, *settings)
    images = step.whole.restored(x), step.pooled.restored(winners), step.choices.restored(choices)
    return step.by_kernels(dy, images[0], dense(gamma), dense(beta), images[1], dense(statistics), images[2])


@_backward.register_fake
def _(dy: Tensor, saved: list[Tensor], *settings: Any) -> list[Tensor]:
    x, gamma, beta, *_ = saved
    return [placeholder(image_like(x)), gamma.new_empty(gamma.shape), beta.new_empty(beta.shape)]


def _save(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    ctx.settings = inputs[3:]
    ctx.save_for_backward(*inputs[:3], *output[2:])
    ctx.mark_non_differentiable(*output[1:])


def _differentiate(ctx: Any, gradients: list[Tensor]) -> tuple[Any, ...]:
    return *_backward(gradients[0], list(ctx.saved_tensors), *ctx.settings), *[None] * len(ctx.settings)


_forward.register_autograd(_differentiate, setup_context=_save)
