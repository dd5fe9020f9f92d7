"""The joint steps on the CPU: the small algebra in float64 tensors, and the passes in kernels."""

import contextlib
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from normkit._backends.cpu import tuning
from normkit._backends.cpu.compiler import Kernel, compiled_kernel
from normkit._backends.cpu.kernels import pointwise, pooling
from normkit._backends.cpu.kernels.call import Variant
from normkit._backends.cpu.kernels.memory import BIT_SLACK
from normkit._backends.cpu.plan import padded
from normkit._backends.cpu.threads import MOST_THREADS, Team
from normkit._core.backend import PointwiseInputs, Unavailable
from normkit._core.call import Job
from normkit._core.layout import Window

_pack_pointwise, _pack_pooling = pointwise.RECORD.packer(), pooling.RECORD.packer()
# The variance that W x would have with independent channels, over the one it has. Beyond this,
# float32 sums would lose more digits of the gradients than PyTorch does.
_MOST_CANCELLATION = 4
_PIVOT_SAMPLES = 61  # a prime, so that they fall on different places of the images


class CpuJointBackend(NamedTuple):
    team: Team
    threads: int

    def pointwise(self, job: Job, inputs: int) -> "CpuPointwise":
        return CpuPointwise(job, inputs, self)

    def pool(self, window: Window, dtype: str) -> "CpuPool":
        return CpuPool(window, dtype, self)

    def launch(self, kernel: Kernel, pack: Callable[..., bytes], **fields: Tensor | float | None) -> None:
        workers = min(self.threads, MOST_THREADS)
        packed = {name: value.data_ptr() if isinstance(value, Tensor) else value or 0 for name, value in fields.items()}
        self.team.run(kernel, pack(workers=workers, **packed), 0, workers)


class CpuPointwise:
    def __init__(self, job: Job, inputs: int, backend: CpuJointBackend) -> None:
        self.job, self.inputs, self.outputs, self.rows = job, inputs, job.layout.channels, job.layout.rows
        self.narrow, self.wide, self.backend, self.workers = (
            padded(inputs),
            padded(self.outputs),
            backend,
            backend.threads,
        )
        self.real = getattr(torch, job.parameter_dtype)
        bits = (self.rows + pointwise.HEIGHT) * self.wide + self.workers * BIT_SLACK
        self.bit_bytes = bits // 8 if job.keeps_bits else 0
        plain = Variant(order="pointwise", dtype=job.dtype)
        activated = plain._replace(activation=job.activation, keeps_bits=job.keeps_bits)
        self.sums_variant = activated._replace(writes_dresidual=job.writes_dresidual)
        self.find_moments, self.write_outputs, self.find_gradient_sums, self.write_input_gradient = (
            compiled_kernel(function, pointwise.RECORD, variant)
            for function, variant in (
                (pointwise.find_moments, plain._replace(sums_in_float64=True)),
                (pointwise.write_outputs, activated._replace(adds_residual=job.has_residual)),
                (pointwise.find_gradient_sums, self.sums_variant),
                (pointwise.write_input_gradient, plain),
            )
        )

    def _run(self, kernel: Kernel, x: Tensor, pivot: Tensor, **arrays: Tensor | None) -> None:
        self.backend.launch(
            kernel,
            _pack_pointwise,
            x=x,
            pivot=pivot,
            scratch=x.new_zeros(self.workers, pointwise.BLOCK, self.narrow + self.wide, dtype=self.real),
            negative_slope=self.job.negative_slope,
            streams=self.job.layout.size * x.itemsize >= tuning.STREAMED_FROM,
            reduce_ahead=2 * pointwise.HEIGHT * self.outputs,
            **{name: getattr(self, name) for name in ("rows", "inputs", "outputs", "narrow", "wide")},
            **arrays,
        )

    def _padded(self, matrix: Tensor) -> Tensor:
        return F.pad(matrix.to(self.real), (0, padded(matrix.shape[1]) - matrix.shape[1])).contiguous()

    def _correlation(
        self, kernel: Kernel, columns: int, x: Tensor, pivot: Tensor, **arrays: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """(x - pivot)ᵀ t and the sums of t's columns, for the tensor t that the kernel reads."""
        sums = x.new_zeros(self.workers, self.narrow + 1, padded(columns), dtype=torch.float64)
        doubles = sums.new_zeros(self.workers, pointwise.BLOCK, self.narrow + self.wide)
        self._run(kernel, x, pivot, sums=sums, doubles=doubles, **arrays)
        total = sums.sum(0)[:, :columns]
        return total[: self.inputs], total[-1]

    def _line(self, inputs: PointwiseInputs[Tensor], offset: Tensor, variance: Tensor) -> dict[str, Tensor | None]:
        """What turns x - pivot into the norm's output."""
        weights, scale = inputs.weight.double(), inputs.gamma * (variance + self.job.eps).rsqrt()
        shift = inputs.beta - scale * (weights @ offset)
        return {"weights": self._padded(weights.T), "scale": scale.to(self.real), "shift": shift.to(self.real)}

    def forward(
        self, inputs: PointwiseInputs[Tensor], *, residual: Tensor | None, y: Tensor, bits: Tensor | None
    ) -> tuple[Tensor, Sequence[Tensor]]:
        x, weights = inputs.x, inputs.weight.double()
        pivot = x[:: self.rows // _PIVOT_SAMPLES + 1].double().mean(0).to(self.real)
        products, sums = self._correlation(self.find_moments, self.inputs, x, pivot)
        offset = sums / self.rows  # mean(x) - pivot
        covariance = products / self.rows - offset.outer(offset)
        weighted_covariance = weights @ covariance
        variance = (weighted_covariance * weights).sum(1).clamp(min=0)
        cancellation = (weights.square() @ covariance.diagonal() / (variance + self.job.eps)).mean()
        if x.dtype == torch.float32 and cancellation > _MOST_CANCELLATION:
            with contextlib.suppress(Unavailable):
                variant = self.sums_variant._replace(sums_in_float64=True)
                self.find_gradient_sums = compiled_kernel(pointwise.find_gradient_sums, pointwise.RECORD, variant)
        line = self._line(inputs, offset, variance)
        self._run(self.write_outputs, x, pivot, out=y, residual=residual, bits=bits, **line)
        return torch.stack((weights @ (pivot + offset), variance)), (pivot, offset, weighted_covariance, variance)

    def backward(
        self, inputs: PointwiseInputs[Tensor], dy: Tensor, *, bits: Tensor | None, kept: Sequence[Tensor],
        dx: Tensor | None, dz: Tensor | None,
    ) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
        x, weights, (pivot, offset, weighted_covariance, variance) = inputs.x, inputs.weight.double(), kept
        inverse_std = (variance + self.job.eps).rsqrt()
        scale = inputs.gamma * inverse_std
        folded = self._padded(weights * scale[:, None])
        partial = dx if dx is None or dx.dtype == self.real else torch.empty_like(dx, dtype=self.real)
        arrays = {"dy": dy, "dz": dz, "bits": bits, "folded": folded, "partial": partial}
        arrays |= self._line(inputs, offset, variance)
        products, dbeta = self._correlation(self.find_gradient_sums, self.outputs, x, pivot, **arrays)
        products = products.T - dbeta.outer(offset)
        dgamma = (products * weights).sum(1) * inverse_std
        through_variance = (dgamma * inverse_std)[:, None]
        dweight = scale[:, None] * (products - through_variance * weighted_covariance)
        if dx is not None:
            as_rounded = folded[:, : self.inputs].double() / -self.rows
            mixing = (weights * through_variance).T @ as_rounded
            shift = (dbeta @ as_rounded - offset @ mixing).to(self.real)
            arrays = {"out": dx, "partial": partial, "folded": self._padded(mixing), "shift": shift}
            self._run(self.write_input_gradient, x, pivot, **arrays)
        return dweight, dgamma, dbeta


class CpuPool:
    choice_dtype = pooling.CHOICE_DTYPE

    def __init__(self, window: Window, dtype: str, backend: CpuJointBackend) -> None:
        self.sizes, self.launch, variant = window._asdict(), backend.launch, Variant(order="pooling", dtype=dtype)
        self.chooser = compiled_kernel(pooling.choose, pooling.RECORD, variant)
        self.spreader = compiled_kernel(pooling.spread, pooling.RECORD, variant)

    def choose(self, x: Tensor, *, signs: Tensor, winners: Tensor, choices: Tensor) -> None:
        self.launch(self.chooser, _pack_pooling, x=x, table=signs, pooled=winners, choices=choices, **self.sizes)

    def spread(self, x: Tensor, *, line: Tensor, dwinners: Tensor, choices: Tensor, dx: Tensor) -> None:
        self.launch(
            self.spreader, _pack_pooling, x=x, table=line, pooled=dwinners, choices=choices, out=dx, **self.sizes
        )
