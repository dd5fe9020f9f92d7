"""The joint steps on a GPU: their buffers, grids and launches."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from normkit._backends.triton import runtime
from normkit._backends.triton.kernels import pointwise, pooling
from normkit._backends.triton.plan import float_bits
from normkit._backends.triton.tiling import ceil, power_of_two
from normkit._backends.triton.tuning import Product, Products, depth_of
from normkit._core.backend import PointwiseInputs
from normkit._core.call import Job
from normkit._core.layout import Window

_FEW, _SOME = pointwise.FEW.value, pointwise.SOME.value
_LONGEST_SUM = 1 << 14  # rows; sums in float32 lose a little at every step
_POOLING_TILE = 2048
CHOICE_DTYPE = "int8"
_KEPT = ("pivot", "moments", "table", "line", "weighted_covariance", "folded")


def _launch(
    function: Any, programs: int, variant: object, warps: int = 8, registers: int = 128, /,
    **arguments: Tensor | int | None,
) -> None:  # fmt: skip
    """A kernel's arrays come before its integers."""
    names = [name for name in function.arg_names[:-1] if not isinstance(arguments[name], int)]
    arrays: list[Any] = [arguments[name] for name in names]
    integers: list[Any] = [arguments[name] for name in function.arg_names[len(names) : -1]]
    dtypes = tuple([(arrays[0] if array is None else array).dtype for array in arrays])
    kernel = runtime.kernel_for(function, (variant,), dtypes, arrays[0].device, warps, registers)
    kernel.launch(programs, *runtime.aligned(arrays, names), integers)


def kept_by_pointwise(weight: Tensor) -> list[Tensor]:
    """The arrays of `_KEPT`."""
    outputs, inputs = weight.shape[:2]
    return [
        weight.new_empty(inputs, dtype=torch.float32),
        weight.new_empty(inputs, inputs + 1, dtype=torch.float64),
        weight.new_empty(pointwise.TABLE_PLANES, outputs, dtype=torch.float64),
        weight.new_empty(2, outputs, dtype=torch.float32),
        weight.new_empty(outputs, inputs, dtype=torch.float64),
        weight.new_empty(outputs, inputs),
    ]


class TritonPointwise:
    def __init__(self, job: Job, inputs: int, products: Products, multiprocessors: int, wide: bool) -> None:
        self.job, self.inputs, self.outputs, self.rows = job, inputs, job.layout.channels, job.layout.rows
        self.products, self.multiprocessors = products, multiprocessors
        self.plain = pointwise.Variant(inputs, self.outputs, wide=wide, interpreted=runtime.INTERPRETED)
        self.activated = self.plain._replace(activation=job.activation or "", uses_bits=job.keeps_bits)
        self.numbers = {"rows": self.rows, "eps": float_bits(job.eps), "slope": float_bits(job.negative_slope)}

    def _multiply(self, function: Any, programs: int, variant: pointwise.Variant, **arguments: Any) -> None:
        tile = getattr(self.products, function.__name__)
        variant = variant._replace(
            depth=depth_of(self.inputs), rows=tile.rows, columns=tile.columns, stages=tile.stages
        )
        _launch(function, programs, variant, tile.warps, tile.registers, **arguments)

    def _shared_out(self, tile: Product, channels: int, longest: int) -> tuple[int, int, int]:
        """The rows of each program, how many programs share a strip of channels, and how many there are."""
        strips = ceil(channels, tile.columns)
        splits = max(tile.programs * self.multiprocessors // strips, 1)
        splits *= ceil(self.rows, splits * longest)  # in whole waves
        share = ceil(self.rows, splits * tile.rows) * tile.rows
        return share, ceil(self.rows, share), strips * ceil(self.rows, share)

    def _sums(
        self, function: Any, channels: int, variant: pointwise.Variant, total: Tensor | None, x: Tensor, **arrays: Any
    ) -> Tensor:
        """Programs share the rows. Their parts are added in float64, in a fixed order."""
        share, splits, programs = self._shared_out(getattr(self.products, function.__name__), channels, _LONGEST_SUM)
        partials = x.new_empty(splits, channels, self.inputs + 1, dtype=torch.float64)
        self._multiply(function, programs, variant, x=x, partials=partials, share=share, **arrays)
        return torch.sum(partials, 0, out=total)

    def _given(self, inputs: PointwiseInputs[Tensor], kept: Sequence[Tensor]) -> dict[str, Any]:
        return inputs._asdict() | self.numbers | dict(zip(_KEPT, kept, strict=True))

    def measure(self, inputs: PointwiseInputs[Tensor], *, kept: Sequence[Tensor]) -> Tensor:
        given = self._given(inputs, kept)
        _launch(pointwise.find_pivot, ceil(self.inputs, _FEW), self.plain, **given)
        self._sums(pointwise.find_moments, self.inputs, self.plain, given["moments"], **given)
        _launch(pointwise.fold, ceil(self.outputs, _FEW), self.plain, **given)
        return given["table"][:2]

    def write(
        self, inputs: PointwiseInputs[Tensor], *, kept: Sequence[Tensor], residual: Tensor | None, y: Tensor,
        bits: Tensor | None,
    ) -> None:  # fmt: skip
        share, _, programs = self._shared_out(self.products.write_outputs, self.outputs, self.rows)
        variant, given = self.activated._replace(adds_residual=self.job.has_residual), self._given(inputs, kept)
        self._multiply(
            pointwise.write_outputs, programs, variant, out=y, residual=residual, bits=bits, share=share, **given
        )

    def backward(
        self, inputs: PointwiseInputs[Tensor], dy: Tensor, *, bits: Tensor | None, kept: Sequence[Tensor],
        dx: Tensor | None, dz: Tensor | None,
    ) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
        given: dict[str, Any] = self._given(inputs, kept) | {"bits": bits}
        if dz is None and self.job.activation and not self.job.keeps_bits:
            dz = torch.empty_like(dy)  # or the second pass would compute the convolution a third time
        variant = self.activated._replace(writes_dz=dz is not None)
        sums = self._sums(pointwise.find_gradient_sums, self.outputs, variant, None, dy=dy, dz=dz, **given)
        dweight, dgamma, dbeta = map(torch.empty_like, (inputs.weight, inputs.gamma, inputs.beta))
        given |= {"sums": sums, "factors": sums.new_empty(2, self.outputs)}
        gradients = {"dweight": dweight, "dgamma": dgamma, "dbeta": dbeta}
        _launch(pointwise.write_parameter_gradients, ceil(self.outputs, _FEW), self.plain, **gradients, **given)
        if dx is not None:
            given |= {"mixing": dx.new_empty(2, self.inputs, self.inputs), "constant": torch.empty_like(given["pivot"])}
            _launch(pointwise.find_mixing, ceil(self.inputs, _SOME) ** 2, self.plain, **given)
            programs = ceil(self.rows, self.products.write_input_gradient.rows)
            variant, gradient = (self.activated, dy) if dz is None else (self.plain, dz)
            self._multiply(pointwise.write_input_gradient, programs, variant, dy=gradient, dx=dx, **given)
        return dweight, dgamma, dbeta


class TritonPool:
    def __init__(self, window: Window, dtype: str, wide: bool) -> None:
        self.window, tile_channels = window, min(power_of_two(window.channels), 64)
        self.variant = pooling.Variant(
            channels=window.channels,
            size=window.size,
            stride=window.stride,
            padding=window.padding,
            tile_positions=_POOLING_TILE // tile_channels,
            tile_channels=tile_channels,
            double=dtype == "float64",
            wide=wide,
        )

    def _run(self, function: Any, tiled: Tensor, **arrays: Tensor) -> None:
        variant = self.variant
        positions = ceil(tiled.numel() // variant.channels, variant.tile_positions)
        _launch(
            function,
            positions * ceil(variant.channels, variant.tile_channels),
            variant,
            **arrays,
            **self.window._asdict(),
        )

    def choose(self, x: Tensor, *, signs: Tensor, winners: Tensor, choices: Tensor) -> None:
        self._run(pooling.choose, winners, x=x, signs=signs, pooled=winners, choices=choices)

    def spread(self, x: Tensor, *, line: Tensor, dwinners: Tensor, choices: Tensor, dx: Tensor) -> None:
        self._run(pooling.spread, dx, x=x, line=line, dpooled=dwinners, choices=choices, dx=dx)
