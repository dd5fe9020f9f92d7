"""The joint steps on a GPU: their buffers, grids and launches. `torch/_joint/cpu.py` has the same interface."""

from typing import Any

import torch
from torch import Tensor

from normkit._gpu import plan, runtime
from normkit._gpu.kernels import pointwise, pooling
from normkit._gpu.plan import ceil, float_bits, power_of_two
from normkit._layout import Job, Window

CHOICE_DTYPE = torch.int8
_TILE, _STEP, _FEW, _SOME = (size.value for size in (pointwise.TILE, pointwise.STEP, pointwise.FEW, pointwise.SOME))
_LONGEST_SUM = 1 << 14  # rows; sums in float32 lose a little at every step
_POOLING_TILE = 2048


def _launch(function: Any, programs: int, tensors: tuple[Any, ...], integers: tuple[int, ...], variant: Any) -> None:
    """The first tensor stands in for those that are None."""
    present = [tensors[0] if tensor is None else tensor for tensor in tensors]
    device, dtypes = present[0].device, tuple([tensor.dtype for tensor in present])
    kernel = runtime.kernel_for(function, (variant,), 8, device, dtypes)
    kernel.launch(programs, runtime.current_stream(device), present, runtime.aligned_addresses(present), integers)


class Pointwise:
    def __init__(self, job: Job, inputs: int, device: torch.device) -> None:
        self.job, self.inputs, self.outputs, self.rows = job, inputs, job.layout.channels, job.layout.rows
        self.programs = plan.PROGRAMS_A_MULTIPROCESSOR * runtime.multiprocessors(device)
        self.narrow = min(max(power_of_two(inputs), 16), _TILE)
        wide = job.layout.size >= plan.WIDE_FROM
        stages = 3 if inputs <= _STEP else 2  # more would not fit the 99 KB of shared memory on smaller cards
        self.plain = pointwise.Variant(inputs, self.outputs, self.narrow, stages, wide, runtime.INTERPRETED)
        self.activated = self.plain._replace(activation=job.activation or "", uses_bits=job.keeps_bits)
        self.bit_bytes = job.layout.size // 8 if job.keeps_bits else 0
        self.eps, self.slope = float_bits(job.eps), float_bits(job.negative_slope)

    def _sums(self, function: Any, channels: int, tensors: tuple[Any, ...], numbers: Any, variant: Any) -> Tensor:
        """Programs share the rows. Their parts are added in float64, in a fixed order."""
        tiles = ceil(channels, min(_STEP, max(power_of_two(channels), 16))) * ceil(self.inputs, self.narrow)
        share = min(ceil(self.rows, max(self.programs // tiles, 1) * _STEP) * _STEP, _LONGEST_SUM)
        partials = tensors[0].new_empty(ceil(self.rows, share), channels, self.inputs + 1, dtype=torch.float64)
        _launch(function, tiles * len(partials), (*tensors, partials), (self.rows, share, *numbers), variant)
        return partials.sum(0)

    def forward(
        self, x: Tensor, weight: Tensor, gamma: Tensor, beta: Tensor, residual: Any, y: Tensor, bits: Any
    ) -> tuple[Tensor, tuple[Tensor, ...]]:
        pivot = x.new_empty(self.inputs, dtype=torch.float32)
        _launch(pointwise.find_pivot, ceil(self.inputs, _FEW), (x, pivot), (self.rows,), self.plain)
        moments = self._sums(pointwise.find_moments, self.inputs, (x, pivot), (), self.plain)
        table = moments.new_empty(pointwise.TABLE_PLANES, self.outputs)
        weighted_covariance, folded = moments.new_empty(weight.shape), torch.empty_like(weight)
        tensors: Any = (moments, pivot, weight, gamma, beta, table, weighted_covariance, folded)
        _launch(pointwise.fold, ceil(self.outputs, _FEW), tensors, (self.rows, self.eps), self.plain)
        programs, tensors = (
            ceil(self.rows, _TILE) * ceil(self.outputs, _TILE),
            (x, pivot, weight, table, y, residual, bits),
        )
        variant = self.activated._replace(adds_residual=self.job.residual)
        _launch(pointwise.write_outputs, programs, tensors, (self.rows, self.slope), variant)
        return table, (pivot, moments, table, weighted_covariance, folded)

    def backward(
        self, dy: Tensor, x: Tensor, weight: Tensor, gamma: Tensor, beta: Tensor, bits: Any, kept: Any, dx: Any, dz: Any
    ) -> tuple[Tensor, Tensor, Tensor]:
        pivot, moments, table, weighted_covariance, folded = kept
        if dz is None and dx is not None and self.job.activation and not self.job.keeps_bits:
            dz = torch.empty_like(dy)  # or the second pass would compute the convolution a third time
        variant = self.activated._replace(writes_dz=dz is not None)
        tensors: Any = (x, pivot, weight, table, dy, bits, dz)
        sums = self._sums(pointwise.find_gradient_sums, self.outputs, tensors, (self.slope,), variant)
        dweight, dgamma, dbeta = map(torch.empty_like, (weight, gamma, beta))
        factors = sums.new_empty(2, self.outputs)
        tensors = (sums, moments, weight, table, weighted_covariance, dweight, dgamma, dbeta, factors)
        _launch(
            pointwise.write_parameter_gradients, ceil(self.outputs, _FEW), tensors, (self.rows, self.eps), self.plain
        )
        if dx is not None:
            mixing, constant = x.new_empty(2, self.inputs, self.inputs), torch.empty_like(pivot)
            tensors = (weight, folded, factors, mixing, constant)
            _launch(pointwise.find_mixing, ceil(self.inputs, _SOME) ** 2, tensors, (), self.plain)
            programs = ceil(self.rows, _TILE) * ceil(self.inputs, self.narrow)
            tensors = (x, pivot, dy if dz is None else dz, bits, folded, mixing, constant, dx)
            variant = self.activated if dz is None else self.plain
            _launch(pointwise.write_input_gradient, programs, tensors, (self.rows, self.slope), variant)
        return dweight, dgamma, dbeta


def _pool(function: Any, window: Window, tensors: tuple[Tensor, ...]) -> None:
    """A program for each tile of the last tensor."""
    images, channels, *sizes, size, stride, padding = window
    tile_channels = min(power_of_two(channels), 64)
    tile = (_POOLING_TILE // tile_channels, tile_channels)
    wide = tensors[0].numel() >= plan.WIDE_FROM
    variant = pooling.Variant(channels, size, stride, padding, *tile, tensors[0].dtype == torch.float64, wide)
    programs = ceil(tensors[-1].numel() // channels, tile[0]) * ceil(channels, tile_channels)
    _launch(function, programs, tensors, (images, *sizes), variant)


def choose(window: Window, x: Tensor, signs: Tensor, pooled: Tensor, choices: Tensor) -> None:
    _pool(pooling.choose, window, (x, signs, pooled, choices))


def spread(window: Window, x: Tensor, line: Tensor, dpooled: Tensor, choices: Tensor, dx: Tensor) -> None:
    _pool(pooling.spread, window, (x, line, dpooled, choices, dx))
