"""A widening 1×1 convolution and the BatchNorm after it, without the wide tensor z = W x between them.

    mean(z) = W mean(x)            var(z) = diag(W cov(x) Wᵀ)

Backward, with s = gamma / std and P = dzᵀ (x - mean(x)) over the R rows, where dz is the gradient
before the activation:

    dbeta = sum(dz)                dgamma = diag(P Wᵀ) / std                u = dgamma / std
    dW = s (P - u W cov(x))        dx = (dz - dbeta / R - (x - mean(x)) Wᵀ u / R) s W
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from normkit._core.activations import is_gated
from normkit._core.backend import Pointwise, PointwiseInputs, Unavailable
from normkit._core.call import Call, Job, job_for
from normkit._core.layout import Layout
from normkit._core.settings import Norm
from normkit.torch._fusions import site as rules
from normkit.torch._fusions.buffers import (
    JointStep,
    dense,
    empty,
    image_like,
    joint_backend,
    kernels_can_read,
    parameters_of,
    rows_of,
)
from normkit.torch._fusions.site import Site
from normkit.torch._modules import half
from normkit.torch._run import plain, recomputation
from normkit.torch._run.autograd import KernelFunction, Tensors, differentiate, pin
from normkit.torch._run.cache import prepare
from normkit.torch._run.checkpointing import kernel_threads
from normkit.torch._run.checks import DTYPE_NAMES, real_dtype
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
    assert site.convolution is not None
    dtype, inputs, outputs = rules.convolution_dtype(site.convolution, x), x.shape[1], site.convolution.out_channels
    if dtype is None or not rules.within_limits(NAME, x, dtype, x.numel() // inputs * outputs, inputs):
        return False
    return rules.is_channels_last(x) and rules.has_usual_state(site.layer, x, outputs, dtype)


def output_of(convolution: torch.nn.Conv2d, x: Tensor) -> Spec:
    return image_like(x, channels=convolution.out_channels, dtype=rules.convolution_dtype(convolution, x))


def run(site: Site, x: Tensor, residual: Tensor | None) -> Tensor | None:
    """None if there are no kernels for it."""
    assert site.convolution is not None
    y, threads = empty(output_of(site.convolution, x)), kernel_threads()
    call = rules.call_at(site, y, residual)
    # y stands for the tensor whose statistics these are.
    tracked = call.replace(norm=call.norm._replace(activation=None), weight=None, bias=None, residual=None)
    tracker = prepare(tracked, threads)
    real = real_dtype(y.dtype)
    view = Layout(blocks=1, rows=y.numel() // y.shape[1], groups=y.shape[1], members=1, span=1)
    job = job_for(call, view, dtype=DTYPE_NAMES[y.dtype], parameter_dtype=DTYPE_NAMES[real])
    job = job._replace(keeps_input=False, keeps_bits=is_gated(job.activation))
    try:
        kernels = joint_backend(x.device, threads).pointwise(job, x.shape[1])
    except Unavailable:
        return None
    if tracker is None:
        return None
    inputs = (x.to(y.dtype), site.convolution.weight.to(y.dtype), *parameters_of(call), residual)
    _pinned = pin(*inputs)
    y = Covariance.apply(*inputs, (_Step(call.norm, job, kernels), tracker, tracked))
    half.publish(site.layer, call)
    return y


class Covariance(KernelFunction):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, gamma: Tensor, beta: Tensor, residual: Tensor | None,
        rest: tuple["_Step", Plan, Call[Tensor]],
    ) -> Tensor:  # fmt: skip
        step, tracker, call = rest
        y, bit_bytes = call.x, step.kernels.bit_bytes
        bits = x.new_empty(bit_bytes, dtype=torch.uint8) if bit_bytes else None
        residual = None if residual is None else image_like(y).restored(residual)
        statistics, kept = step.kernels.forward(_inputs(x, weight, gamma, beta), residual=residual, y=y, bits=bits)
        tracker.track(call, statistics.reshape(-1).view(torch.uint8))
        step.save(ctx, (x, weight, gamma, beta, bits), exact=kept)
        if residual is None and (saver := recomputation.saver_in_charge()) is not None:
            # Copies, for the reasons that a plain norm has.
            parameters = [parameter.clone() for parameter in (weight, gamma, beta)]
            saver.offer(y, x, functools.partial(_repeat, step.kernels, image_like(y), *parameters))
        return y


def _repeat(kernels: Pointwise[Tensor], output: Spec, weight: Tensor, gamma: Tensor, beta: Tensor, x: Tensor) -> Tensor:
    y, bit_bytes = empty(output), kernels.bit_bytes
    bits = y.new_empty(bit_bytes, dtype=torch.uint8) if bit_bytes else None
    x = x.to(y.device, y.dtype)  # which the user's hooks may have changed
    kernels.forward(_inputs(x, weight, gamma, beta), residual=None, y=y, bits=bits)
    return y


def _inputs(x: Tensor, weight: Tensor, gamma: Tensor, beta: Tensor) -> PointwiseInputs[Tensor]:
    rows = rows_of(image_like(x).restored(x))
    return PointwiseInputs(x=rows, weight=dense(weight).flatten(1), gamma=dense(gamma), beta=dense(beta))


class _Step(JointStep):
    def __init__(self, norm: Norm, job: Job, kernels: Pointwise[Tensor]) -> None:
        super().__init__()
        self.norm, self.job, self.kernels = norm, job, kernels

    def shaped_like(self, dy: Tensor, saved: Tensors) -> Tensors:
        x, weight, gamma, beta, *_ = saved
        return x, weight, gamma, beta, dy

    def gradients(self, dy: Tensor, saved: Tensors, needed: Sequence[bool]) -> Tensors:
        (x, weight, gamma, beta, bits), kept = self.restore(saved)
        norm, job, wide = self.norm, self.job, image_like(x, channels=len(weight))

        def by_kernels(dy: Tensor, wants_dx: bool) -> Tensors:
            dx, dz = empty(image_like(x)) if wants_dx else None, empty(wide) if job.writes_dresidual else None
            inputs = _inputs(x, weight, gamma, beta)
            dweight, dgamma, dbeta = self.kernels.backward(
                inputs, wide.restored(dy), bits=bits, kept=kept, dx=dx, dz=dz
            )
            # DistributedDataParallel compares strides, even those of the two axes of size 1.
            strides = (x.shape[1], 1, *weight.stride()[2:])
            dweight = dweight.to(weight.dtype).contiguous().as_strided(weight.shape, strides)
            return dx, dweight, dgamma, dbeta, dy if job.has_residual and dz is None else dz

        def by_formulas(x: Tensor, weight: Tensor, gamma: Tensor, beta: Tensor) -> Tensor:
            return plain.with_formulas(Call(norm, F.conv2d(x, weight), weight=gamma, bias=beta))

        if kernels_can_read(dy):
            return by_kernels(dy, wants_dx=needed[0])
        if job.writes_dresidual:
            # The residual is gone. For dy = 1 the kernels give the activation's slope.
            with torch.no_grad():
                *_, slopes = by_kernels(x.new_ones(dy.shape), wants_dx=False)
            dy, norm = dy * slopes, norm._replace(activation=None)  # type: ignore[operator]
        return *differentiate(by_formulas, (x, weight, gamma, beta), needed, dy), dy if job.has_residual else None
