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
from normkit._backends.cpu.tiling import can_stream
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

    @property
    def choice_dtype(self) -> str:
        return pooling.CHOICE_DTYPE

    def pointwise_bit_bytes(self, job: Job) -> int:
        view = job.layout
        return ((view.rows * view.span + pointwise.HEIGHT) * padded(view.channels) + self.threads * BIT_SLACK) // 8

    def kept_by_pointwise(self, weight: Tensor) -> list[Tensor]:
        """The pivot, mean(x) - pivot, W cov(x), the variance, and how much of it cancels."""
        outputs, inputs = weight.shape[:2]
        return [
            weight.new_empty(shape, dtype=torch.float64) for shape in (inputs, inputs, (outputs, inputs), outputs, 1)
        ]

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
        view, self.job, self.backend, self.workers = job.layout, job, backend, backend.threads
        self.inputs, self.outputs, self.rows, self.span = inputs, view.channels, view.rows * view.span, view.span
        self.narrow, self.wide, self.real = padded(inputs), padded(self.outputs), getattr(torch, job.parameter_dtype)
        plain = Variant(order="pointwise", dtype=job.dtype, channels_first=view.span > 1)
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
        arrays["x"], streams = x, self.job.layout.size * x.itemsize >= tuning.STREAMED_FROM
        for name in pointwise.TENSORS if self.span > 1 else ():
            if (planes := arrays.get(name)) is not None:
                arrays[f"planes_of_{name}"] = planes
                arrays[name] = planes.new_zeros(self.workers, pointwise.STAGED, planes.shape[1])
        self.backend.launch(
            kernel,
            _pack_pointwise,
            pivot=pivot.to(self.real),
            scratch=x.new_zeros(self.workers, pointwise.BLOCK, self.narrow + self.wide, dtype=self.real),
            negative_slope=self.job.negative_slope,
            streams=streams and self.span == 1 and can_stream(self.outputs, x.itemsize),
            streams_planes=streams and can_stream(self.span, x.itemsize),
            reduce_ahead=2 * pointwise.HEIGHT * self.outputs,
            **{name: getattr(self, name) for name in ("rows", "span", "inputs", "outputs", "narrow", "wide")},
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

    def measure(self, inputs: PointwiseInputs[Tensor], *, kept: Sequence[Tensor]) -> Tensor:
        x, weights, places = inputs.x, inputs.weight.double(), inputs.x.shape[2:].numel()
        samples = torch.arange(0, self.rows, self.rows // _PIVOT_SAMPLES + 1, device=x.device)
        pivot = x.flatten(2)[samples // places, :, samples % places].double().mean(0).to(self.real)
        products, sums = self._correlation(self.find_moments, self.inputs, x, pivot)
        offset = sums / self.rows
        covariance = products / self.rows - offset.outer(offset)
        weighted_covariance = weights @ covariance
        variance = (weighted_covariance * weights).sum(1).clamp(min=0)
        cancellation = (weights.square() @ covariance.diagonal() / (variance + self.job.eps)).mean()
        for room, values in zip(kept, (pivot, offset, weighted_covariance, variance, cancellation), strict=True):
            room.copy_(values)
        return torch.stack((weights @ (pivot + offset), variance))

    def write(
        self, inputs: PointwiseInputs[Tensor], *, kept: Sequence[Tensor], residual: Tensor | None, y: Tensor,
        bits: Tensor | None,
    ) -> None:  # fmt: skip
        pivot, offset, _, variance, _ = kept
        line = self._line(inputs, offset, variance)
        self._run(self.write_outputs, inputs.x, pivot, out=y, residual=residual, bits=bits, **line)

    def _summing_kernel(self, cancellation: Tensor) -> Kernel:
        if self.job.dtype == "float32" and cancellation > _MOST_CANCELLATION:
            with contextlib.suppress(Unavailable):
                variant = self.sums_variant._replace(sums_in_float64=True)
                return compiled_kernel(pointwise.find_gradient_sums, pointwise.RECORD, variant)
        return self.find_gradient_sums

    def backward(
        self, inputs: PointwiseInputs[Tensor], dy: Tensor, *, bits: Tensor | None, kept: Sequence[Tensor],
        dx: Tensor | None, dz: Tensor | None,
    ) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
        x, weights = inputs.x, inputs.weight.double()
        pivot, offset, weighted_covariance, variance, cancellation = kept
        inverse_std = (variance + self.job.eps).rsqrt()
        scale = inputs.gamma * inverse_std
        folded = self._padded(weights * scale[:, None])
        in_place = dx is None or (dx.dtype == self.real and self.span == 1)
        partial = dx if in_place else x.new_empty(x.numel(), dtype=self.real)
        arrays = {"dy": dy, "dz": dz, "bits": bits, "folded": folded, "partial": partial}
        arrays |= self._line(inputs, offset, variance)
        products, dbeta = self._correlation(self._summing_kernel(cancellation), self.outputs, x, pivot, **arrays)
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
    def __init__(self, window: Window, dtype: str, backend: CpuJointBackend) -> None:
        self.sizes, self.launch, variant = window._asdict(), backend.launch, Variant(order="pooling", dtype=dtype)
        self.chooser = compiled_kernel(pooling.choose, pooling.RECORD, variant)
        self.spreader = compiled_kernel(pooling.spread, pooling.RECORD, variant)

    def choose(self, x: Tensor, *, signs: Tensor, winners: Tensor, choices: Tensor) -> None:
        self.launch(self.chooser, _pack_pooling, x=x, table=signs, pooled=winners, choices=choices, **self.sizes)

    def spread(self, x: Tensor, *, line: Tensor, dwinners: Tensor, choices: Tensor, dx: Tensor) -> None:
        arrays = {"x": x, "table": line, "pooled": dwinners, "choices": choices, "out": dx}
        streams = can_stream(self.sizes["channels"], x.itemsize)
        self.launch(self.spreader, _pack_pooling, streams=streams, **arrays, **self.sizes)
