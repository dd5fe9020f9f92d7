"""The joint steps on a GPU: their buffers, grids and launches."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from normkit._backends.triton import runtime
from normkit._backends.triton.kernels import pointwise, pooling
from normkit._backends.triton.plan import float_bits
from normkit._backends.triton.tiling import ceil, depth_of, power_of_two
from normkit._backends.triton.tuning import JOINT_TILE, Products
from normkit._core.backend import PointwiseInputs
from normkit._core.call import Job
from normkit._core.layout import Window

_FEW, _SOME = pointwise.FEW.value, pointwise.SOME.value
_LONGEST_SUM = 1 << 14  # rows; sums in float32 lose a little at every step
CHOICE_DTYPE = "int8"


class _Launch:
    """All but its arrays, which come before a kernel's integers and always have the same types."""

    kernel: runtime.Kernel | None = None

    def __init__(
        self, function: Any, programs: int, variant: object, warps: int = 8, registers: int = 128, **integers: int
    ) -> None:
        self.function, self.programs, self.variant, self.limits = function, programs, variant, (warps, registers)
        self.names = [name for name in function.arg_names[:-1] if name not in integers]
        self.integers = [integers[name] for name in function.arg_names[len(self.names) : -1]]

    def __call__(self, **given: Any) -> None:
        arrays = [given[name] for name in self.names]
        if self.kernel is None:
            dtypes = tuple([(arrays[0] if array is None else array).dtype for array in arrays])
            self.kernel = runtime.kernel_for(self.function, (self.variant,), dtypes, arrays[0].device, *self.limits)
        self.kernel.launch(self.programs, *runtime.aligned(arrays, self.names), self.integers)


class _Sums(NamedTuple):
    """Programs share the rows, and a second launch adds their parts."""

    find: _Launch
    add: _Launch
    size: int
    splits: int

    def __call__(self, sums: Tensor, **arrays: Tensor | None) -> None:
        partials = sums.new_empty(self.splits * self.size, dtype=torch.float32)
        self.find(partials=partials, **arrays)
        self.add(partials=partials, sums=sums)


def kept_by_pointwise(weight: Tensor) -> list[Tensor]:
    return [weight.new_empty(pointwise.kept_size(weight.shape[1], weight.shape[0]), dtype=torch.float64)]


class TritonPointwise:
    def __init__(self, job: Job, inputs: int, products: Products, multiprocessors: int, wide: bool) -> None:
        self.inputs, self.outputs, self.rows = inputs, job.layout.channels, job.layout.rows
        self.products, self.multiprocessors = products, multiprocessors
        self.plain = plain = pointwise.Variant(inputs, self.outputs, wide=wide, interpreted=runtime.INTERPRETED)
        activated = plain._replace(activation=job.activation or "", uses_bits=job.keeps_bits)
        # Without dz, the second pass would compute the convolution a third time.
        self.writes_dz = job.writes_dresidual or (job.activation is not None and not job.keeps_bits)
        self.numbers = numbers = {
            "rows": self.rows,
            "eps": float_bits(job.eps),
            "slope": float_bits(job.negative_slope),
        }
        self.find_pivot = _Launch(pointwise.find_pivot, ceil(inputs, _FEW), plain, **numbers)
        self.find_moments = self._sums(pointwise.find_moments, inputs, plain)
        self.fold = _Launch(pointwise.fold, ceil(self.outputs, _FEW), plain, **numbers)
        self.write_outputs, _ = self._shared_out(
            pointwise.write_outputs, self.outputs, activated._replace(adds_residual=job.has_residual), self.rows
        )
        self.find_gradient_sums = self._sums(
            pointwise.find_gradient_sums, self.outputs, activated._replace(writes_dz=self.writes_dz)
        )
        self.write_parameter_gradients = _Launch(
            pointwise.write_parameter_gradients, self.fold.programs, plain, **numbers
        )
        self.find_mixing = _Launch(pointwise.find_mixing, ceil(inputs, _SOME) ** 2, plain)
        programs = ceil(self.rows, products.write_input_gradient.rows)
        self.write_input_gradient = self._product(
            pointwise.write_input_gradient, programs, plain if self.writes_dz else activated
        )

    def _product(self, function: Any, programs: int, variant: pointwise.Variant, share: int = 0) -> _Launch:
        tile = getattr(self.products, function.__name__)
        tiled = variant._replace(depth=depth_of(self.inputs), rows=tile.rows, columns=tile.columns, stages=tile.stages)
        return _Launch(function, programs, tiled, tile.warps, tile.registers, share=share, **self.numbers)

    def _shared_out(
        self, function: Any, channels: int, variant: pointwise.Variant, longest: int
    ) -> tuple[_Launch, int]:
        """And how many programs share the rows of each strip of channels."""
        tile = getattr(self.products, function.__name__)
        strips = ceil(channels, tile.columns)
        splits = max(tile.programs * self.multiprocessors // strips, 1)
        splits *= ceil(self.rows, splits * longest)  # in whole waves
        share = ceil(self.rows, splits * tile.rows) * tile.rows
        splits = ceil(self.rows, share)
        return self._product(function, strips * splits, variant, share), splits

    def _sums(self, function: Any, channels: int, variant: pointwise.Variant) -> _Sums:
        (find, splits), size = self._shared_out(function, channels, variant, _LONGEST_SUM), channels * (self.inputs + 1)
        columns = min(max(power_of_two(size) >> 9, 16), 256)  # so that there are programs for every multiprocessor
        adding = self.plain._replace(outputs=channels, rows=JOINT_TILE // columns, columns=columns, stages=3)
        return _Sums(find, _Launch(pointwise.add_partials, ceil(size, columns), adding, splits=splits), size, splits)

    def measure(self, inputs: PointwiseInputs[Tensor], *, kept: Sequence[Tensor]) -> Tensor:
        self.find_pivot(x=inputs.x, kept=kept[0])
        self.find_moments(sums=kept[0], x=inputs.x, kept=kept[0])
        self.fold(kept=kept[0], weight=inputs.weight, gamma=inputs.gamma, beta=inputs.beta)
        return kept[0].narrow(0, self.find_moments.size, 2 * self.outputs).view(2, -1)

    def write(
        self, inputs: PointwiseInputs[Tensor], *, kept: Sequence[Tensor], residual: Tensor | None, y: Tensor,
        bits: Tensor | None,
    ) -> None:  # fmt: skip
        self.write_outputs(x=inputs.x, kept=kept[0], weight=inputs.weight, out=y, residual=residual, bits=bits)

    def backward(
        self, inputs: PointwiseInputs[Tensor], dy: Tensor, *, bits: Tensor | None, kept: Sequence[Tensor],
        dx: Tensor | None, dz: Tensor | None,
    ) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
        dz = torch.empty_like(dy) if dz is None and self.writes_dz else dz
        given = {"x": inputs.x, "weight": inputs.weight, "kept": kept[0], "bits": bits}
        self.find_gradient_sums(sums := kept[0].new_empty(self.find_gradient_sums.size), dy=dy, dz=dz, **given)
        dweight, dgamma, dbeta = map(torch.empty_like, (inputs.weight, inputs.gamma, inputs.beta))
        given["mixing"] = sums.new_empty(pointwise.mixing_size(self.inputs, self.outputs))
        self.write_parameter_gradients(sums=sums, dweight=dweight, dgamma=dgamma, dbeta=dbeta, **given)
        if dx is not None:
            self.find_mixing(**given)
            self.write_input_gradient(dy=dy if dz is None else dz, dx=dx, **given)
        return dweight, dgamma, dbeta


class TritonPool:
    def __init__(self, window: Window, dtype: str, wide: bool) -> None:
        self.window, tile_channels = window, min(power_of_two(window.channels), 64)
        self.variant = pooling.Variant(
            channels=window.channels,
            size=window.size,
            stride=window.stride,
            padding=window.padding,
            tile_positions=JOINT_TILE // tile_channels,
            tile_channels=tile_channels,
            double=dtype == "float64",
            wide=wide,
        )

    def _run(self, function: Any, tiled: Tensor, **arrays: Tensor) -> None:
        variant = self.variant
        positions = ceil(tiled.numel() // variant.channels, variant.tile_positions)
        programs = positions * ceil(variant.channels, variant.tile_channels)
        _Launch(function, programs, variant, **self.window._asdict())(**arrays)

    def choose(self, x: Tensor, *, signs: Tensor, winners: Tensor, choices: Tensor) -> None:
        self._run(pooling.choose, winners, x=x, signs=signs, pooled=winners, choices=choices)

    def spread(self, x: Tensor, *, line: Tensor, dwinners: Tensor, choices: Tensor, dx: Tensor) -> None:
        self._run(pooling.spread, dx, x=x, line=line, dpooled=dwinners, choices=choices, dx=dx)
