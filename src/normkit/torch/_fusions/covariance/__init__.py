"""A widening 1×1 convolution and the BatchNorm after it, without the wide tensor z = W x between them."""

import functools
from typing import Any

import torch
from torch import Tensor

from normkit._core.activations import is_gated
from normkit._core.call import Call
from normkit.torch._fusions import site as rules
from normkit.torch._fusions.buffers import apply_step, empty, image_like, parameters_of
from normkit.torch._fusions.covariance.operators import in_graph
from normkit.torch._fusions.covariance.step import Settings, Step
from normkit.torch._fusions.site import Site
from normkit.torch._run import recomputation
from normkit.torch._run.autograd import KernelFunction
from normkit.torch._run.checkpointing import kernel_threads
from normkit.torch._run.plan import Plan
from normkit.torch._run.spec import Spec

NAME = "covariance"
_LEAST_WIDENING = 3


def matches(site: Site) -> bool:
    if site.convolution is None or not (rules.is_pointwise(site.convolution) and rules.trains_plainly(site)):
        return False
    inputs, outputs = site.convolution.in_channels, site.convolution.out_channels
    widens = outputs >= _LEAST_WIDENING * inputs and inputs % 8 == outputs % 8 == 0  # whole vectors and bytes of bits
    # The other activations need the residual again in the backward pass.
    return widens and (not site.added or site.activation.name is None or is_gated(site.activation.name))


def pays(site: Site, x: Tensor) -> bool:
    convolution = site.convolution
    assert convolution is not None
    dtype, inputs, outputs = rules.convolution_dtype(convolution, x), convolution.in_channels, convolution.out_channels
    # Weights in channels last would make the output so.
    is_first = rules.is_channels_first(x) and convolution.weight.stride() == (inputs, 1, 1, 1)
    if dtype is None or not rules.within_limits(NAME, x, dtype, x.numel() // inputs * outputs, inputs, is_first):
        return False
    return (is_first or rules.is_channels_last(x)) and rules.has_usual_state(site.layer, x, outputs, dtype)


def output_of(convolution: torch.nn.Conv2d, x: Tensor) -> Spec:
    dtype = rules.convolution_dtype(convolution, x)
    return image_like(x, channels=convolution.out_channels, dtype=dtype, is_first=x.is_contiguous())


def run(site: Site, x: Tensor, residual: Tensor | None) -> Tensor | None:
    """None if there are no kernels for it."""
    assert site.convolution is not None
    output = output_of(site.convolution, x)
    x, weight = x.to(output.dtype), site.convolution.weight.to(output.dtype)
    return (in_graph if torch.compiler.is_compiling() else _eagerly)(site, x, weight, residual, output)


def _eagerly(site: Site, x: Tensor, weight: Tensor, residual: Tensor | None, output: Spec) -> Tensor | None:
    y, threads, (activation, negative_slope, _) = empty(output), kernel_threads(), site.activation
    call = rules.call_at(site, y, residual)
    settings = Settings(call.norm.eps, activation, negative_slope, residual is not None, threads, x.is_contiguous())
    inputs = (x, weight, *parameters_of(call), residual)
    return apply_step(Covariance, Step(x, len(weight), settings), inputs, site.layer, call, threads)


class Covariance(KernelFunction):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, gamma: Tensor, beta: Tensor, residual: Tensor | None,
        rest: tuple[Step, Plan, Call[Tensor]],
    ) -> Tensor:  # fmt: skip
        step, tracker, call = rest
        y, inputs = call.x, step.readable(x, weight, gamma, beta)
        statistics, kept = step.measure(inputs)
        bits = step.write(inputs, kept, residual, y)
        tracker.track(call, statistics)
        step.save(ctx, (x, weight, gamma, beta, bits), exact=kept)
        if residual is None and (saver := recomputation.saver_in_charge()) is not None:
            # Copies, for the reasons that a plain norm has.
            parameters = [parameter.clone() for parameter in (weight, gamma, beta)]
            saver.offer(y, x, functools.partial(step.repeat, parameters, kept))
        return y
