"""A job made ready to run on a GPU: tile shapes, grids and launches.

A tile's shape depends on the channel count and on a few classes of size, never on the size itself.
"""

import collections
import functools
import math
import struct
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from normkit._backends.triton import runtime, tuning
from normkit._backends.triton.kernels import call as arguments
from normkit._backends.triton.kernels.call import Variant
from normkit._backends.triton.kernels.channels import TILES_A_WRITER
from normkit._backends.triton.kernels.entry import normkit_kernel
from normkit._backends.triton.kernels.statistics import MERGE_COLUMNS
from normkit._core.call import Call, Gradients, Job, Saved
from normkit.torch._compat import private

WRITE, FINISH, CORRECT = arguments.WRITE.value, arguments.FINISH.value, arguments.CORRECT.value
# The arrays of a launch, in the kernel's order. Those left out are None.
Arrays: Any = collections.namedtuple("Arrays", arguments.ARRAYS, defaults=[None] * len(arguments.ARRAYS))  # type: ignore


@functools.lru_cache(maxsize=256)
def float_bits(number: float) -> int:
    return int(struct.unpack("q", struct.pack("d", number))[0])


def ceil(a: int, b: int) -> int:
    return -(-a // b)


def power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length()


class TritonBackend(NamedTuple):
    device: torch.device

    def bit_bytes(self, job: Job, threads: int) -> int:
        """Each row, or each channel of a block, starts on a byte."""
        view = job.layout
        return view.size // 8 + view.blocks * (1 if job.by_rows else view.channels)

    def kernels(self, job: Job, threads: int, backward: bool) -> "ChannelKernels | RowKernels":
        return (RowKernels if job.by_rows else ChannelKernels)(job, self.device)


class _Kernels:
    """Subclasses choose the tile and the launches."""

    has_room_for_statistics = False
    unit = splits = share = 1

    def __init__(self, job: Job, device: torch.device) -> None:
        self.job, self.device, self.empty = job, device, private.quick_empty_on(device)
        self.real = torch.float64 if job.dtype == "float64" else torch.float32
        item = getattr(torch, job.dtype).itemsize
        self.widest_vector, self.tile_size = max(16 // item, 4), tuning.TILE_BYTES // item
        self.programs = tuning.PROGRAMS_A_MULTIPROCESSOR * runtime.multiprocessors(device)
        self.finishers = ceil(job.layout.channels, MERGE_COLUMNS.value)
        settings = {
            arguments.UNBIASED: job.unbiased,
            arguments.AVERAGED: job.averaged,
            arguments.RENORM: job.renorm,
            arguments.SINGLE_USES_RUNNING: job.single_uses_running,
        }
        self.flags = sum(flag.value for flag, wanted in settings.items() if wanted)
        self.steps: dict[tuple[str, bool, bool], runtime.Kernel] = {}

    def tile(self, step: str) -> tuple[dict[str, int], int]:
        """The tile's fields of `Variant`, and the number of warps."""
        raise NotImplementedError

    @functools.cached_property
    def sizes(self) -> tuple[int, ...]:
        view = self.job.layout
        sizes = (view.blocks, view.rows, view.extra_rows, view.groups, view.members, view.span)
        return float_bits(self.job.eps), float_bits(self.job.negative_slope), *sizes, self.unit, self.splits, self.share

    def kernel(self, step: str, backward: bool, uses_bits: bool) -> runtime.Kernel:
        job, (tile, warps) = self.job, self.tile(step)
        variant = Variant(
            backward=backward,
            double=job.dtype == "float64",
            wide=job.layout.size >= tuning.WIDE_FROM,
            activation=job.activation or "",
            adds_residual=job.keeps_residual if backward else job.has_residual,
            uses_bits=uses_bits,
            writes_dresidual=backward and job.writes_dresidual,
            masked=job.masked,
            centred=job.centred,
            from_running=job.from_running,
            extended=job.extended,
            has_gamma=job.has_weight,
            has_beta=job.has_bias and (job.recomputes_activation or not backward),
            has_running=job.has_running and not backward,
            **tile,  # type: ignore[arg-type]
        )
        element, parameter = getattr(torch, job.dtype), getattr(torch, job.parameter_dtype)
        running = torch.float32 if backward else getattr(torch, job.running_dtype)
        dtypes = Arrays(
            x=element, out=element, residual=element, mask=torch.bool, bits=torch.uint8, gamma=parameter,
            beta=parameter, statistics=torch.uint8, running_mean=running, running_var=running, counter=torch.int64,
            dy=element, dresidual=element, dgamma=parameter, dbeta=parameter, partials=self.real, tickets=torch.int32,
        )  # fmt: skip
        return runtime.kernel_for(normkit_kernel, (step, variant), warps, self.device, dtypes)

    def start_forward(
        self, call: Call[Tensor], y: Tensor | None, statistics: Tensor | None, bits: Tensor | None, scratch: int
    ) -> "_Pass":
        arrays = Arrays(
            x=call.x, out=y, residual=call.residual, mask=call.mask, bits=bits, gamma=call.weight, beta=call.bias,
            statistics=statistics, running_mean=call.running_mean, running_var=call.running_var, counter=call.counter,
            **self._scratch(scratch),
        )  # fmt: skip
        r_max, d_max = call.renorm or (1.0, 0.0)
        numbers = (float_bits(-1.0 if call.momentum is None else call.momentum), float_bits(r_max), float_bits(d_max))
        flags = self.flags + (0 if call.counter is None else arguments.COUNTS_BATCHES.value)
        return _Pass(self, arrays, flags, numbers)

    def start_backward(self, saved: Saved[Tensor], dy: Tensor, into: Gradients[Tensor], scratch: int) -> "_Pass":
        arrays = Arrays(
            x=dy if saved.x is None else saved.x, out=into.x, residual=saved.residual, mask=saved.mask, bits=saved.bits,
            gamma=saved.weight, beta=saved.bias, statistics=saved.statistics, dy=dy, dresidual=into.residual,
            dgamma=into.weight, dbeta=into.bias, **self._scratch(scratch),
        )  # fmt: skip
        flags = self.flags + (0 if into.weight is None else arguments.WANTS_DGAMMA.value)
        return _Pass(self, arrays, flags + (0 if into.bias is None else arguments.WANTS_DBETA.value), (0, 0, 0))

    def _scratch(self, size: int) -> dict[str, Tensor | None]:
        return {
            "partials": self.empty((size,), (1,), self.real) if size else None,
            "tickets": runtime.tickets_of(self.device).current() if self.splits > 1 else None,
        }


class _Pass:
    """The arguments that the launches of one pass share."""

    def __init__(self, kernels: _Kernels, arrays: Arrays, flags: int, numbers: tuple[int, ...]) -> None:
        self.kernels, self.arrays, self.flags, self.numbers = kernels, arrays, flags, numbers
        self.addresses = runtime.aligned_addresses(arrays)

    def run(self, step: str, programs: int, steps: int = 0, finishers: int = 0) -> None:
        kernels, key = self.kernels, (step, self.arrays.dy is not None, self.arrays.bits is not None)
        kernel = kernels.steps.get(key) or kernels.steps.setdefault(key, kernels.kernel(*key))
        integers = (self.flags + steps, *self.numbers, *kernels.sizes, finishers)
        kernel.launch(programs, self.arrays, self.addresses, integers)


class ChannelKernels(_Kernels):
    def __init__(self, job: Job, device: torch.device) -> None:
        super().__init__(job, device)
        view = job.layout
        channels, positions = view.channels, (view.rows + view.extra_rows) * view.span
        last = view.span == 1
        if last:
            vector, tile_channels = math.gcd(channels, self.widest_vector), min(64, power_of_two(channels))
            tile_positions = self.tile_size // tile_channels
        else:
            vector = next(size for size in (self.widest_vector, 4, 1) if view.span % size == 0)
            tile_channels = min(32 if positions <= 128 else 8, power_of_two(channels))
            tile_positions = min(self.tile_size, 2048) // tile_channels
        packs_channels = last and channels % 8 == 0
        # Whole groups, which start on a vector and on a byte of gate bits.
        grain = math.lcm(view.members, 8 if packs_channels else vector if last else 1)
        self.unit = min(max(tile_channels // grain, 1) * grain, channels)
        units = view.blocks * ceil(channels, self.unit)
        splits = max(1, min(self.programs // units, positions // (tile_positions * tuning.TILES_A_REDUCER)))
        self.share = ceil(positions, splits * tile_positions) * tile_positions
        self.splits = ceil(positions, self.share)
        assert self.splits == 1 or units <= runtime.MOST_TICKETS
        self.reducers = units * self.splits
        stretches = ceil(positions, tile_positions * TILES_A_WRITER.value)
        self.writers = view.blocks * stretches * ceil(channels, tile_channels)
        # A program that reduces a whole unit writes it too, while it is in cache.
        self.one_pass = self.splits == 1 and not job.sync
        self.partial_size = arguments.PARTIAL_PLANES * view.blocks * self.splits * channels
        self.tile_fields = {
            "channels_last": last,
            "packs_channels": packs_channels,
            "whole_rows": False,
            "vector": vector,
            "positions": tile_positions,
            "channels": tile_channels,
            "stages": 3,
        }

    def tile(self, step: str) -> tuple[dict[str, int], int]:
        return self.tile_fields, 8

    def _in_one_pass(self, launches: _Pass, finishers: int, finishes_own_channels: bool) -> None:
        launches.run("reduce", self.reducers, CORRECT | WRITE | (FINISH if finishers and finishes_own_channels else 0))
        if finishers and not finishes_own_channels:
            launches.run("write", finishers, 0, finishers)

    def forward(
        self, call: Call[Tensor], *, y: Tensor, statistics: Tensor | None, bits: Tensor | None, updates: bool,
        exchange: Callable[[], None] | None,
    ) -> None:  # fmt: skip
        launches = self.start_forward(call, y, statistics, bits, 0 if self.job.from_running else self.partial_size)
        if self.job.from_running:
            launches.run("write", self.finishers + self.writers, 0, self.finishers)
            return
        # The plain average reads the counter and then raises it, which only a single program can do safely.
        finishers = 0 if not updates else 1 if call.momentum is None else self.finishers
        if self.one_pass:
            self._in_one_pass(launches, finishers, self.job.layout.blocks == 1 and call.momentum is not None)
            return
        launches.run("reduce", self.reducers, CORRECT)
        if exchange is not None:
            exchange()
            launches.run("correct_shared", self.finishers)
        launches.run("write", finishers + self.writers, 0, finishers)

    def track(self, call: Call[Tensor], *, statistics: Tensor, measures: bool, updates: bool) -> None:
        launches = self.start_forward(call, None, statistics, None, self.partial_size if measures else 0)
        if measures:
            launches.run("reduce", self.reducers)
        if updates:
            finishers = 1 if call.momentum is None else self.finishers
            launches.run("write", finishers, 0, finishers)

    def backward(
        self, saved: Saved[Tensor], dy: Tensor, *, dx: Tensor, dweight: Tensor | None, dbias: Tensor | None,
        dresidual: Tensor | None, exchange: Callable[[Tensor], None] | None,
    ) -> None:  # fmt: skip
        into = Gradients(x=dx, weight=dweight, bias=dbias, residual=dresidual)
        finishers = 0 if into.weight is None and into.bias is None else self.finishers
        reduces = finishers or not self.job.from_running
        launches = self.start_backward(
            saved, dy, into, self.partial_size + 2 * self.job.layout.statistics if reduces else 0
        )
        if reduces and self.one_pass:
            self._in_one_pass(launches, finishers, self.job.layout.blocks == 1)
            return
        if reduces:
            launches.run("reduce", self.reducers)
        if exchange is not None:
            exchange(launches.arrays.partials[self.partial_size :].view(-1, 2))
        launches.run("write", finishers + self.writers, 0, finishers)


class RowKernels(_Kernels):
    def __init__(self, job: Job, device: torch.device) -> None:
        super().__init__(job, device)
        rows, self.length = job.layout.blocks, job.layout.members
        self.whole = self.length <= tuning.LONGEST_WHOLE_ROW
        self.forward_programs = ceil(rows, self.shape("rows_forward")[0])
        tile_rows, tile_columns = self.shape("rows_backward")
        splits = max(1, min(self.programs, rows // (tile_rows * tuning.TILES_A_REDUCER))) if self.whole else 1
        self.share = ceil(rows, splits * tile_rows) * tile_rows
        self.splits = ceil(rows, self.share)
        self.backward_programs = self.splits * ceil(self.length, tile_columns)

    def shape(self, step: str) -> tuple[int, int]:
        if not self.whole:
            return (32, 64) if step == "rows_backward" else (1, min(4096, tuning.LONGEST_WHOLE_ROW))
        columns = max(power_of_two(self.length), 8)
        return max(2048 // columns, 1), columns

    def tile(self, step: str) -> tuple[dict[str, int], int]:
        rows, columns = self.shape(step)
        fields = {
            "channels_last": False,
            "packs_channels": False,
            "whole_rows": self.whole,
            "vector": math.gcd(self.length, self.widest_vector),
            "positions": rows,
            "channels": columns,
            "stages": 3 if rows * columns <= self.tile_size else 1,  # more would overflow shared memory
        }
        return fields, max(rows * columns // 512, 8 if step == "rows_backward" else 4)

    def forward(
        self, call: Call[Tensor], *, y: Tensor, statistics: Tensor | None, bits: Tensor | None, updates: bool,
        exchange: Callable[[], None] | None,
    ) -> None:  # fmt: skip
        self.start_forward(call, y, statistics, bits, 0).run("rows_forward", self.forward_programs)

    def track(self, call: Call[Tensor], *, statistics: Tensor, measures: bool, updates: bool) -> None:
        raise NotImplementedError("rows have no running statistics")

    def backward(
        self, saved: Saved[Tensor], dy: Tensor, *, dx: Tensor, dweight: Tensor | None, dbias: Tensor | None,
        dresidual: Tensor | None, exchange: Callable[[Tensor], None] | None,
    ) -> None:  # fmt: skip
        into = Gradients(x=dx, weight=dweight, bias=dbias, residual=dresidual)
        finishes = self.splits > 1 and (into.weight is not None or into.bias is not None)
        launches = self.start_backward(
            saved, dy, into, 2 * (self.splits * self.length if self.whole else self.job.layout.blocks)
        )
        if not self.whole:
            launches.run("sum_long_rows", self.forward_programs)
        launches.run("rows_backward", self.backward_programs, FINISH if finishes else 0)
        if finishes:
            launches.run("rows_finish", self.finishers, 0, self.finishers)
