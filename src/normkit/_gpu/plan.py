"""A job made ready to run on a GPU: tile shapes, grids and launches. The tuning constants are here.

A tile's shape depends on the channel count and on a few classes of size, never on the size itself.
"""

import functools
import math
import struct
from typing import Any

import torch
from torch import Tensor

from normkit import _private
from normkit._gpu import runtime
from normkit._gpu.kernels import call
from normkit._gpu.kernels.call import Variant
from normkit._gpu.kernels.channels import TILES_A_WRITER
from normkit._gpu.kernels.entry import normkit_kernel
from normkit._gpu.kernels.statistics import MERGE_COLUMNS
from normkit._layout import Job

PROGRAMS_A_MULTIPROCESSOR = 2  # as many as its registers hold
TILE_BYTES = 8192
TILES_A_REDUCER = 4  # at least, before a unit is split among programs
LONGEST_WHOLE_ROW = 8192
WIDE_FROM = 1 << 30  # elements; leaves room for the lanes past the end of a tile

WRITE, FINISH, CORRECT = call.WRITE.value, call.FINISH.value, call.CORRECT.value


@functools.lru_cache(maxsize=256)
def float_bits(number: float) -> int:
    return int(struct.unpack("q", struct.pack("d", number))[0])


def ceil(a: int, b: int) -> int:
    return -(-a // b)


def power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length()


class _Plan:
    """Subclasses choose the tile and the launches."""

    bit_bytes = 0
    unit = splits = share = 1

    def __init__(self, job: Job, device: torch.device) -> None:
        self.job, self.device = job, device
        self.real = torch.float64 if job.dtype == "float64" else torch.float32
        item = getattr(torch, job.dtype).itemsize
        self.widest_vector, self.tile_size = max(16 // item, 4), TILE_BYTES // item
        self.programs = PROGRAMS_A_MULTIPROCESSOR * runtime.multiprocessors(device)
        self.tickets = runtime.tickets_of(device)
        self.finishers = ceil(job.layout.channels, MERGE_COLUMNS.value)
        settings = {
            call.UNBIASED: job.unbiased,
            call.AVERAGED: job.averaged,
            call.RENORM: job.renorm,
            call.SINGLE_USES_RUNNING: job.single_uses_running,
        }
        self.flags = sum(flag.value for flag, wanted in settings.items() if wanted)
        self.kernels: dict[tuple[Any, ...], runtime.Kernel] = {}

    def empty(self, shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        if self.device.type == "cpu":
            return _private.empty_on_cpu(shape, strides, dtype)
        if _private.current_gpu() == self.device.index:
            return _private.empty_on_gpu(shape, strides, dtype)
        return torch.empty_strided(shape, strides, dtype=dtype, device=self.device)

    empty_large = empty

    def tile(self, step: str) -> tuple[dict[str, Any], int]:
        """The tile's fields of `Variant`, and the number of warps."""
        raise NotImplementedError

    @functools.cached_property
    def sizes(self) -> tuple[int, ...]:
        layout = self.job.layout
        sizes = (layout.blocks, layout.rows, layout.extra_rows, layout.groups, layout.members, layout.span)
        return float_bits(self.job.eps), float_bits(self.job.negative_slope), *sizes, self.unit, self.splits, self.share

    def _kernel(self, step: str, launches: "_Launches") -> runtime.Kernel:
        job, (tile, warps) = self.job, self.tile(step)
        backward, bits, gamma, beta, running, *_ = launches.key
        variant = Variant(
            backward=backward,
            double=job.dtype == "float64",
            wide=job.layout.size >= WIDE_FROM,
            activation=job.activation or "",
            adds_residual=job.keeps_residual if backward else job.residual,
            uses_bits=bits,
            writes_dresidual=backward and job.writes_dresidual,
            masked=job.masked,
            centred=job.centred,
            fixed=job.fixed,
            extended=job.extended,
            has_gamma=gamma,
            has_beta=beta,
            has_running=running,
            **tile,
        )
        return runtime.kernel_for(
            normkit_kernel, (step, variant), warps, self.device, tuple(t.dtype for t in launches.tensors)
        )

    def start_forward(self, tensors: tuple[Any, ...], scratch: int, momentum: Any, renorm: Any) -> "_Launches":
        x, _, _, _, bits, gamma, beta, _, mean, _, counter = tensors
        key = (False, bits is not None, gamma is not None, beta is not None, mean is not None, counter is not None)
        r_max, d_max = renorm or (1.0, 0.0)
        numbers = (float_bits(-1.0 if momentum is None else momentum), float_bits(r_max), float_bits(d_max))
        flags = self.flags + (0 if counter is None else call.COUNTS_BATCHES.value)
        return _Launches(self, key, (*tensors, x, x), scratch, flags, numbers)

    def start_backward(self, tensors: tuple[Any, ...], scratch: int) -> "_Launches":
        bits, gamma, beta, dgamma, dbeta = *tensors[4:7], *tensors[10:]
        key = (True, bits is not None, gamma is not None, beta is not None, False, dgamma is None, dbeta is None)
        flags = self.flags + (0 if dgamma is None else call.WANTS_DGAMMA.value)
        flags += 0 if dbeta is None else call.WANTS_DBETA.value
        return _Launches(self, key, (*tensors[:10], None, dgamma, dbeta), scratch, flags, (0, 0, 0))


class _Launches:
    """The arguments that the launches of one pass share."""

    def __init__(
        self,
        plan: _Plan,
        key: tuple[bool, ...],
        tensors: tuple[Any, ...],
        scratch: int,
        flags: int,
        numbers: tuple[int, ...],
    ) -> None:
        self.plan, self.flags, self.numbers = plan, flags, numbers
        self.stream = runtime.current_stream(plan.device)
        x, tickets = tensors[0], plan.tickets.idle
        self.partials = plan.empty((scratch,), (1,), plan.real) if scratch else x
        self.key = (*key, scratch > 0)
        if plan.splits > 1 and isinstance(plan, ChannelPlan):
            tickets = plan.tickets.on(self.stream)
        self.tensors = [x if tensor is None else tensor for tensor in tensors]
        self.tensors += (self.partials, tickets)
        if tensors[10] is None:
            self.tensors[10] = plan.tickets.no_counter
        self.addresses = runtime.aligned_addresses(self.tensors)

    def run(self, step: str, programs: int, steps: int = 0, finishers: int = 0) -> None:
        plan = self.plan
        kernel = plan.kernels.get((step, self.key))
        if kernel is None:
            kernel = plan.kernels[step, self.key] = plan._kernel(step, self)
        integers = (self.flags + steps, *self.numbers, *plan.sizes, finishers)
        kernel.launch(programs, self.stream, self.tensors, self.addresses, integers)


class ChannelPlan(_Plan):
    def __init__(self, job: Job, device: torch.device) -> None:
        super().__init__(job, device)
        layout = job.layout
        channels, positions = layout.channels, (layout.rows + layout.extra_rows) * layout.span
        last = layout.span == 1
        if last:
            vector, tile_channels = math.gcd(channels, self.widest_vector), min(64, power_of_two(channels))
            tile_positions = self.tile_size // tile_channels
        else:
            vector = next(size for size in (self.widest_vector, 4, 1) if layout.span % size == 0)
            tile_channels = min(32 if positions <= 128 else 8, power_of_two(channels))
            tile_positions = min(self.tile_size, 2048) // tile_channels
        packs_channels = last and channels % 8 == 0
        # Whole groups, which start on a vector and on a byte of gate bits.
        grain = math.lcm(layout.members, 8 if packs_channels else vector if last else 1)
        self.unit = min(max(tile_channels // grain, 1) * grain, channels)
        units = layout.blocks * ceil(channels, self.unit)
        splits = max(1, min(self.programs // units, positions // (tile_positions * TILES_A_REDUCER)))
        self.share = ceil(positions, splits * tile_positions) * tile_positions
        self.splits = ceil(positions, self.share)
        assert self.splits == 1 or units <= runtime.MOST_TICKETS
        self.reducers = units * self.splits
        stretches = ceil(positions, tile_positions * TILES_A_WRITER.value)
        self.writers = layout.blocks * stretches * ceil(channels, tile_channels)
        # A program that reduces a whole unit writes it too, while it is in cache.
        self.one_pass = self.splits == 1 and not job.sync
        self.partial_size = call.PARTIAL_PLANES * layout.blocks * self.splits * channels
        if job.keeps_bits:
            eights = (layout.blocks - 1) * ceil(layout.rows * layout.span, 8) + ceil(positions, 8)
            self.bit_bytes = layout.size // 8 if packs_channels else eights * channels
        self.tile_fields = {
            "channels_last": last,
            "packs_channels": packs_channels,
            "whole_rows": False,
            "vector": vector,
            "positions": tile_positions,
            "channels": tile_channels,
            "stages": 3,
        }

    def tile(self, step: str) -> tuple[dict[str, Any], int]:
        return self.tile_fields, 8

    def _in_one_pass(self, launches: _Launches, finishers: int, finishes_own_channels: bool) -> None:
        launches.run("reduce", self.reducers, CORRECT | WRITE | (FINISH if finishers and finishes_own_channels else 0))
        if finishers and not finishes_own_channels:
            launches.run("write", finishers, 0, finishers)

    def forward(self, tensors: tuple[Any, ...], updates: bool, momentum: Any, renorm: Any, exchange: Any) -> None:
        launches = self.start_forward(tensors, 0 if self.job.fixed else self.partial_size, momentum, renorm)
        if self.job.fixed:
            launches.run("write", self.finishers + self.writers, 0, self.finishers)
            return
        # The plain average reads the counter and then raises it, which only a single program can do safely.
        finishers = 0 if not updates else 1 if momentum is None else self.finishers
        if self.one_pass:
            self._in_one_pass(launches, finishers, self.job.layout.blocks == 1 and momentum is not None)
            return
        launches.run("reduce", self.reducers, CORRECT)
        if exchange is not None:
            exchange()
            launches.run("correct_shared", self.finishers)
        launches.run("write", finishers + self.writers, 0, finishers)

    def track(self, x: Tensor | None, statistics: Tensor, running: Any) -> None:
        """Update the running statistics, from the moments of x or from those given."""
        tensors = (statistics if x is None else x, *[None] * 6, statistics, *running[:3])
        launches = self.start_forward(tensors, 0 if x is None else self.partial_size, running.momentum, None)
        if x is not None:
            launches.run("reduce", self.reducers)
        if running.updates:
            finishers = 1 if running.momentum is None else self.finishers
            launches.run("write", finishers, 0, finishers)

    def backward(self, tensors: tuple[Any, ...], exchange: Any) -> None:
        finishers = 0 if tensors[10] is None and tensors[11] is None else self.finishers
        reduces = finishers or not self.job.fixed
        launches = self.start_backward(tensors, self.partial_size + 2 * self.job.layout.statistics if reduces else 0)
        if reduces and self.one_pass:
            self._in_one_pass(launches, finishers, self.job.layout.blocks == 1)
            return
        if reduces:
            launches.run("reduce", self.reducers)
        if exchange is not None:
            exchange(launches.partials[self.partial_size :].view(-1, 2))
        launches.run("write", finishers + self.writers, 0, finishers)


class RowPlan(_Plan):
    def __init__(self, job: Job, device: torch.device) -> None:
        super().__init__(job, device)
        rows, self.length = job.layout.blocks, job.layout.members
        self.whole = self.length <= LONGEST_WHOLE_ROW
        self.bit_bytes = rows * ceil(self.length, 8) if job.keeps_bits else 0
        self.forward_programs = ceil(rows, self.shape("rows_forward")[0])
        tile_rows, tile_columns = self.shape("rows_backward")
        splits = max(1, min(self.programs, rows // (tile_rows * TILES_A_REDUCER))) if self.whole else 1
        self.share = ceil(rows, splits * tile_rows) * tile_rows
        self.splits = ceil(rows, self.share)
        self.backward_programs = self.splits * ceil(self.length, tile_columns)

    def shape(self, step: str) -> tuple[int, int]:
        if not self.whole:
            return (32, 64) if step == "rows_backward" else (1, min(4096, LONGEST_WHOLE_ROW))
        columns = max(power_of_two(self.length), 8)
        return max(2048 // columns, 1), columns

    def tile(self, step: str) -> tuple[dict[str, Any], int]:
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

    def forward(self, tensors: tuple[Any, ...], updates: bool, momentum: Any, renorm: Any, exchange: Any) -> None:
        self.start_forward(tensors, 0, 0.0, None).run("rows_forward", self.forward_programs)

    def backward(self, tensors: tuple[Any, ...], exchange: Any) -> None:
        finishes = self.splits > 1 and (tensors[10] is not None or tensors[11] is not None)
        launches = self.start_backward(
            tensors, 2 * (self.splits * self.length if self.whole else self.job.layout.blocks)
        )
        if not self.whole:
            launches.run("sum_long_rows", self.forward_programs)
        launches.run("rows_backward", self.backward_programs, FINISH if finishes else 0)
        if finishes:
            launches.run("rows_finish", self.finishers, 0, self.finishers)
