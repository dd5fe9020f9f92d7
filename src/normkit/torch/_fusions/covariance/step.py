"""The two passes.

    mean(z) = W mean(x)            var(z) = diag(W cov(x) Wᵀ)

Backward, with s = gamma / std and P = dzᵀ (x - mean(x)) over the R rows, where dz is the gradient
before the activation:

    dbeta = sum(dz)                dgamma = diag(P Wᵀ) / std                u = dgamma / std
    dW = s (P - u W cov(x))        dx = (dz - dbeta / R - (x - mean(x)) Wᵀ u / R) s W
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from normkit._core.activations import is_gated
from normkit._core.backend import Pointwise, PointwiseInputs
from normkit._core.call import Call, job_for
from normkit._core.layout import layout_of
from normkit._core.settings import Norm
from normkit.torch._fusions.buffers import (
    JointStep,
    dense,
    empty,
    image_like,
    joint_backend,
    kernels_can_read,
)
from normkit.torch._run import plain
from normkit.torch._run.autograd import Tensors, differentiate
from normkit.torch._run.checks import DTYPE_NAMES, real_dtype


class Settings(NamedTuple):
    """Of a step, all that is not in its tensors."""

    eps: float
    activation: str | None
    negative_slope: float
    added: bool
    threads: int
    is_first: bool = False


class Step(JointStep):
    def __init__(self, x: Tensor, outputs: int, settings: Settings) -> None:
        super().__init__()
        self.norm = Norm("batch", settings.eps, settings.activation, settings.negative_slope)
        self.narrow = image_like(x, is_first=settings.is_first)
        self.wide = image_like(x, channels=outputs, is_first=settings.is_first)
        view = layout_of(self.norm, self.wide.shape, range(4) if settings.is_first else (0, 2, 3, 1))
        call = Call(
            self.norm, x, weight=x, bias=x, residual=x if settings.added else None
        )  # only their presence matters
        job = job_for(call, view, dtype=DTYPE_NAMES[x.dtype], parameter_dtype=DTYPE_NAMES[real_dtype(x.dtype)])
        self.job = job._replace(keeps_input=False, keeps_bits=is_gated(job.activation))
        self.backend = joint_backend(x.device, settings.threads)
        self.bit_bytes = self.backend.pointwise_bit_bytes(self.job) if self.job.keeps_bits else 0

    @functools.cached_property
    def kernels(self) -> Pointwise[Tensor]:
        return self.backend.pointwise(self.job, self.narrow.shape[1])

    def readable(self, x: Tensor, weight: Tensor, gamma: Tensor, beta: Tensor) -> PointwiseInputs[Tensor]:
        x = self.narrow.restored(x)
        return PointwiseInputs(x=x, weight=dense(weight).flatten(1), gamma=dense(gamma), beta=dense(beta))

    def measure(self, inputs: PointwiseInputs[Tensor]) -> tuple[Tensor, list[Tensor]]:
        """The statistics as bytes, and what the other passes need."""
        kept = self.backend.kept_by_pointwise(inputs.weight)
        return self.kernels.measure(inputs, kept=kept).reshape(-1).view(torch.uint8), kept

    def write(
        self, inputs: PointwiseInputs[Tensor], kept: Sequence[Tensor], residual: Tensor | None, y: Tensor
    ) -> Tensor | None:
        """Gives the gate bits."""
        bits = y.new_empty(self.bit_bytes, dtype=torch.uint8) if self.bit_bytes else None
        residual = None if residual is None else self.wide.restored(residual)
        self.kernels.write(inputs, kept=kept, residual=residual, y=y, bits=bits)
        return bits

    def repeat(self, parameters: Sequence[Tensor], kept: Sequence[Tensor], x: Tensor) -> Tensor:
        self.write(self.readable(x, *parameters), kept, None, y := empty(self.wide))
        return y

    def by_kernels(
        self, dy: Tensor, given: Sequence[Tensor], bits: Tensor | None, kept: Sequence[Tensor], wants_dx: bool
    ) -> Tensors:
        """The gradients of x, the weight, gamma and beta, and the residual's unless that is dy."""
        dx, dz = empty(self.narrow) if wants_dx else None, empty(self.wide) if self.job.writes_dresidual else None
        inputs, weight = self.readable(*given), given[1]
        dweight, dgamma, dbeta = self.kernels.backward(
            inputs, self.wide.restored(dy), bits=bits, kept=kept, dx=dx, dz=dz
        )
        # DistributedDataParallel compares strides, even those of the two axes of size 1.
        dweight = dweight.to(weight.dtype).contiguous().as_strided(weight.shape, weight_strides(weight))
        return dx, dweight, dgamma.to(inputs.gamma.dtype), dbeta.to(inputs.beta.dtype), dz

    def shaped_like(self, dy: Tensor, saved: Tensors) -> Tensors:
        x, weight, gamma, beta, *_ = saved
        return x, weight, gamma, beta, dy

    def gradients(self, dy: Tensor, saved: Tensors, needed: Sequence[bool]) -> Tensors:
        (*given, bits), kept = self.restore(saved)
        norm, job = self.norm, self.job

        def by_formulas(x: Tensor, weight: Tensor, gamma: Tensor, beta: Tensor) -> Tensor:
            return plain.with_formulas(Call(norm, F.conv2d(x, weight), weight=gamma, bias=beta))

        if kernels_can_read(dy):
            *found, dz = self.by_kernels(dy, given, bits, kept, wants_dx=needed[0])
            return *found, dy if job.has_residual and dz is None else dz
        if job.writes_dresidual:
            # The residual is gone. For dy = 1 the kernels give the activation's slope.
            with torch.no_grad():
                *_, slopes = self.by_kernels(given[0].new_ones(dy.shape), given, bits, kept, wants_dx=False)
            dy, norm = dy * slopes, norm._replace(activation=None)  # type: ignore[operator]
        return *differentiate(by_formulas, given, needed, dy), dy if job.has_residual else None


def weight_strides(weight: Tensor) -> tuple[int, ...]:
    return weight.shape[1], 1, *weight.stride()[2:]
