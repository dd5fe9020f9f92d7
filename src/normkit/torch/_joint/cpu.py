"""The joint steps on the CPU: the small algebra in float64 tensors, and the passes in kernels."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from normkit._cpu.call import Record, Variant
from normkit._cpu.compiler import compiled_kernel
from normkit._cpu.joint import pointwise, pooling
from normkit._cpu.memory import BIT_SLACK
from normkit._cpu.plan import padded
from normkit._cpu.threads import run, usable_threads
from normkit._cpu.tiling import STREAMED_FROM
from normkit._layout import Job, Window
from normkit.torch._cpu_launcher import address_of
from normkit.torch._operands import DTYPE_NAMES, real_dtype

CHOICE_DTYPE = getattr(torch, pooling.CHOICE_DTYPE)
# The variance that W x would have with independent channels, over the one it has. Beyond this,
# float32 sums would lose more digits of the gradients than PyTorch does.
_MOST_CANCELLATION = 4
_PIVOT_SAMPLES = 61  # a prime, so that they fall on different places of the images


def _launch(function: Any, record: Record, variant: Variant, **fields: Any) -> None:
    packed = {name: address_of(value) if name in record.addresses else value for name, value in fields.items()}
    run(compiled_kernel(function, record, variant), record.pack(**packed), 0, fields["workers"])


class Pointwise:
    """One call of `covariance.Joint`, from its forward pass to its backward pass."""

    def __init__(self, job: Job, inputs: int, device: torch.device) -> None:
        self.job, self.inputs, self.outputs, self.rows = job, inputs, job.layout.channels, job.layout.rows
        self.narrow, self.wide = padded(inputs), padded(self.outputs)
        self.workers = usable_threads(torch.get_num_threads())
        self.real = real_dtype(getattr(torch, job.dtype))
        self.plain = Variant("pointwise", job.dtype)
        self.activated = self.plain._replace(activation=job.activation, keeps_bits=job.keeps_bits)
        bits = (self.rows + pointwise.HEIGHT) * self.wide + self.workers * BIT_SLACK
        self.bit_bytes = bits // 8 if job.keeps_bits else 0

    def _run(self, function: Any, variant: Variant, x: Tensor, pivot: Tensor, **arrays: Tensor | None) -> None:
        _launch(
            function,
            pointwise.RECORD,
            variant,
            x=x,
            pivot=pivot,
            scratch=x.new_zeros(self.workers, pointwise.BLOCK, self.narrow + self.wide, dtype=self.real),
            negative_slope=self.job.negative_slope,
            streams=self.job.layout.size * x.itemsize >= STREAMED_FROM,
            reduce_ahead=2 * pointwise.HEIGHT * self.outputs,
            **{name: getattr(self, name) for name in ("rows", "inputs", "outputs", "narrow", "wide", "workers")},
            **arrays,
        )

    def _padded(self, matrix: Tensor) -> Tensor:
        return F.pad(matrix.to(self.real), (0, padded(matrix.shape[1]) - matrix.shape[1])).contiguous()

    def _correlation(self, function: Any, variant: Variant, columns: int, *given: Tensor, **arrays: Any) -> Any:
        """(x - pivot)ᵀ t and the sums of t's columns, for the tensor t that the kernel reads."""
        sums = given[0].new_zeros(self.workers, self.narrow + 1, padded(columns), dtype=torch.float64)
        if variant.sums_in_float64:
            arrays["doubles"] = sums.new_zeros(self.workers, pointwise.BLOCK, self.narrow + self.wide)
        self._run(function, variant, *given, sums=sums, **arrays)
        total = sums.sum(0)[:, :columns]
        return total[: self.inputs], total[-1]

    def _line(self, weights: Tensor, gamma: Tensor, beta: Tensor, offset: Tensor, variance: Tensor) -> dict[str, Any]:
        """What turns x - pivot into the norm's output."""
        scale = gamma * (variance + self.job.eps).rsqrt()
        shift = beta - scale * (weights @ offset)
        return {"weights": self._padded(weights.T), "scale": scale.to(self.real), "shift": shift.to(self.real)}

    def forward(
        self, x: Tensor, weight: Tensor, gamma: Tensor, beta: Tensor, residual: Any, y: Tensor, bits: Any
    ) -> tuple[Tensor, tuple[Tensor, ...]]:
        """Fills y and the bits. Gives the output's mean and variance, and what the backward pass needs."""
        weights = weight.double()
        pivot = x[:: self.rows // _PIVOT_SAMPLES + 1].double().mean(0).to(self.real)
        variant = self.plain._replace(sums_in_float64=True)
        products, sums = self._correlation(pointwise.find_moments, variant, self.inputs, x, pivot)
        offset = sums / self.rows  # mean(x) - pivot
        covariance = products / self.rows - offset.outer(offset)
        weighted_covariance = weights @ covariance
        variance = (weighted_covariance * weights).sum(1).clamp(min=0)
        cancellation = (weights.square() @ covariance.diagonal() / (variance + self.job.eps)).mean()
        self.cancels = x.dtype == torch.float32 and bool(cancellation > _MOST_CANCELLATION)
        variant = self.activated._replace(adds_residual=self.job.residual)
        line = self._line(weights, gamma, beta, offset, variance)
        self._run(pointwise.write_outputs, variant, x, pivot, out=y, residual=residual, bits=bits, **line)
        return torch.stack((weights @ (pivot + offset), variance)), (pivot, offset, weighted_covariance, variance)

    def backward(
        self, dy: Tensor, x: Tensor, weight: Tensor, gamma: Tensor, beta: Tensor, bits: Any, kept: Any, dx: Any, dz: Any
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Fills dx and dz where they are given. Gives the gradients of the weight, gamma and beta."""
        weights, (pivot, offset, weighted_covariance, variance) = weight.double(), kept
        inverse_std = (variance + self.job.eps).rsqrt()
        scale = gamma * inverse_std
        folded = self._padded(weights * scale[:, None])
        partial = dx if dx is None or dx.dtype == self.real else torch.empty_like(dx, dtype=self.real)
        variant = self.activated._replace(writes_dresidual=dz is not None, sums_in_float64=self.cancels)
        arrays = {"dy": dy, "dz": dz, "bits": bits, "folded": folded, "partial": partial}
        arrays |= self._line(weights, gamma, beta, offset, variance)
        products, dbeta = self._correlation(pointwise.find_gradient_sums, variant, self.outputs, x, pivot, **arrays)
        products = products.T - dbeta.outer(offset)
        dgamma = (products * weights).sum(1) * inverse_std
        through_variance = (dgamma * inverse_std)[:, None]
        dweight = scale[:, None] * (products - through_variance * weighted_covariance)
        if dx is not None:
            as_rounded = folded[:, : self.inputs].double() / -self.rows
            mixing = (weights * through_variance).T @ as_rounded
            shift = (dbeta @ as_rounded - offset @ mixing).to(self.real)
            arrays = {"out": dx, "partial": partial, "folded": self._padded(mixing), "shift": shift}
            self._run(pointwise.write_input_gradient, self.plain, x, pivot, **arrays)
        return dweight, dgamma, dbeta


def _pool(function: Any, window: Window, x: Tensor, **arrays: Tensor) -> None:
    variant, workers = Variant("pooling", DTYPE_NAMES[x.dtype]), usable_threads(torch.get_num_threads())
    _launch(function, pooling.RECORD, variant, x=x, workers=workers, **window._asdict(), **arrays)


def choose(window: Window, x: Tensor, signs: Tensor, pooled: Tensor, choices: Tensor) -> None:
    _pool(pooling.choose, window, x, table=signs, pooled=pooled, choices=choices)


def spread(window: Window, x: Tensor, line: Tensor, dpooled: Tensor, choices: Tensor, dx: Tensor) -> None:
    _pool(pooling.spread, window, x, table=line, pooled=dpooled, choices=choices, out=dx)
