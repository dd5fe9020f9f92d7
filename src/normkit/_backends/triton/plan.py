"""A job made ready to run on a GPU: its grids and launches."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from normkit._backends.triton import runtime
from normkit._backends.triton.kernels import call as arguments
from normkit._backends.triton.kernels.call import Variant
from normkit._backends.triton.kernels.entry import normkit_kernel
from normkit._backends.triton.kernels.merging import MERGE_COLUMNS, SUM_COLUMNS
from normkit._backends.triton.kernels.rows import ROW_PLANES, STRETCH_PLANES
from normkit._backends.triton.kernels.statistics import TABLE_PLANES
from normkit._backends.triton.tiling import Tile, ceil, fold_of, pieces_of_row, unit_of
from normkit._core.call import Call, Job, Saved
from normkit.torch._compat import private

_WRITE, _FINISH, _HAS_BITS = arguments.WRITE.value, arguments.FINISH.value, arguments.HAS_BITS.value
_WANTS_DGAMMA, _WANTS_DBETA = arguments.WANTS_DGAMMA.value, arguments.WANTS_DBETA.value
_WANTS_DSLOPE, _HAS_DTOTAL = arguments.WANTS_DSLOPE.value, arguments.HAS_DTOTAL.value
_UNTILED_STEPS = ("publish", "finish", "rows_finish")
_ALL_REGISTERS = 255


class Arrays(NamedTuple):
    """Of a launch, in the kernel's order."""

    x: Tensor
    out: Tensor | None = None
    residual: Tensor | None = None
    mask: Tensor | None = None
    bits: Tensor | None = None
    gamma: Tensor | None = None
    beta: Tensor | None = None
    slope: Tensor | None = None
    shortcut: Tensor | None = None
    total: Tensor | None = None
    statistics: Tensor | None = None
    running_mean: Tensor | None = None
    running_var: Tensor | None = None
    counter: Tensor | None = None
    dy: Tensor | None = None
    dresidual: Tensor | None = None
    dgamma: Tensor | None = None
    dbeta: Tensor | None = None
    dslope: Tensor | None = None
    partials: Tensor | None = None
    tickets: Tensor | None = None


assert Arrays._fields == arguments.ARRAYS


class Build(NamedTuple):
    """With a job's settings, all that its kernels are compiled for. Any sizes that suit the tiles can run on it."""

    forward: Tile
    backward: Tile
    wide: bool
    most_registers: int


class Sharing(NamedTuple):
    programs: int  # of 8 warps, that the card runs at once
    tiles_a_reducer: int
    tiles_a_writer: int


@functools.lru_cache(maxsize=256)
def float_bits(number: float, dtype: torch.dtype = torch.float64) -> int:
    return int(np.float64(number).view(np.int64) if dtype == torch.float64 else np.float32(number).view(np.int32))


@functools.lru_cache(maxsize=256)
def _numbers(momentum: float | None, renorm: tuple[float, float] | None) -> tuple[int, ...]:
    return tuple(map(float_bits, (-1.0 if momentum is None else momentum, *(renorm or (1.0, 0.0)))))


def statistics_bytes(job: Job) -> int:
    plane = job.layout.statistics * (8 if job.dtype == "float64" else 4)
    if job.by_rows:  # which have planes of their own, but the formulas may serve in their place
        return ROW_PLANES * plane if job.dtype == "float64" else job.statistics_bytes
    return job.statistics_bytes + TABLE_PLANES * plane


def _variant(job: Job, build: Build, step: str, backward: bool) -> tuple[Variant, int]:
    """And the warps. Each step is told only what it reads, so that jobs share kernels."""
    variant = Variant(
        double=job.dtype == "float64",
        wide=build.wide,
        backward=backward,
        extended=job.extended,
        has_running=job.has_running and not backward and step != "write",
    )
    if step in _UNTILED_STEPS:
        return variant._replace(activation="prelu" if backward and job.has_slope else ""), 4
    tile = (build.backward if backward and step != "reduce_long_rows" else build.forward)._asdict()
    warps = tile.pop("warps")
    variant = variant._replace(masked=job.masked, centred=job.centred, **tile)
    if step == "write":
        variant = variant._replace(one_pass=False, fan=1)
    elif step == "reduce" and not (backward or variant.one_pass):
        return variant, warps
    return variant._replace(
        activation=job.activation or "",
        adds_residual=job.keeps_residual if backward else job.has_residual,
        uses_bits=job.keeps_bits,
        writes_dresidual=backward and job.writes_dresidual,
        from_running=job.from_running,
        has_gamma=job.has_weight,
        has_beta=job.has_bias and (job.recomputes_activation or not backward),
        sums_beta=backward and job.by_rows and (job.centred or job.has_bias),
        has_sets=job.has_sets,
        set_a_row=backward and job.set_a_row and job.by_rows,
        adds_shortcut=job.has_shortcut and not backward,
        has_total=job.writes_total,
    ), warps


class _Kernels:
    """Subclasses choose the launches."""

    has_room_for_statistics = copies_bias = False
    fold = unit = splits = share = stretch = 1
    tickets = 0

    def __init__(self, job: Job, build: Build, device: torch.device) -> None:
        self.job, self.build, self.device, self.empty = job, build, device, private.quick_empty_on(device)
        self.real = torch.float64 if job.dtype == "float64" else torch.float32
        settings = {
            arguments.UNBIASED: job.unbiased,
            arguments.AVERAGED: job.averaged,
            arguments.RENORM: job.renorm,
            arguments.SINGLE_USES_RUNNING: job.single_uses_running,
            arguments.COUNTS_BATCHES: job.has_counter,
        }
        self.flags = sum(flag.value for flag, wanted in settings.items() if wanted)
        self.steps: dict[tuple[str, bool], runtime.Kernel] = {}

    @functools.cached_property
    def sizes(self) -> tuple[int, ...]:
        job, view = self.job, self.job.layout
        sizes = {
            "eps": float_bits(job.eps, self.real),
            "negative_slope": float_bits(job.negative_slope, self.real),
            **view._replace(rows=view.rows // self.fold, extra_rows=view.extra_rows // self.fold)._asdict(),
            **{name: getattr(self, name) for name in ("fold", "unit", "splits", "share", "stretch")},
            "set_blocks": view.blocks // job.sets,
        }
        return tuple(sizes[name] for name in arguments.INTEGERS[arguments.INTEGERS.index("eps") :])

    def kernel(self, step: str, backward: bool) -> runtime.Kernel:
        job, (variant, warps) = self.job, _variant(self.job, self.build, step, backward)
        element, parameter = getattr(torch, job.dtype), getattr(torch, job.parameter_dtype)
        running = torch.float32 if backward else getattr(torch, job.running_dtype)
        dtypes = {"mask": torch.bool, "counter": torch.int64, "partials": self.real, "tickets": torch.int32}
        dtypes |= dict.fromkeys(("bits", "statistics"), torch.uint8) | dict.fromkeys(
            ("running_mean", "running_var"), running
        )
        dtypes |= dict.fromkeys(("gamma", "beta", "slope", "dgamma", "dbeta", "dslope"), parameter)
        types = tuple(dtypes.get(name, element) for name in Arrays._fields)
        # A row's learned slopes and their sums stay in registers too.
        registers = _ALL_REGISTERS if step == "rows_backward" and job.has_slope else self.build.most_registers
        return runtime.kernel_for(normkit_kernel, (step, variant), types, self.device, warps, registers)

    def start_forward(
        self, call: Call[Tensor], y: Tensor | None, statistics: Tensor | None, bits: Tensor | None, scratch: int
    ) -> "_Pass":
        arrays = Arrays(
            x=call.x, out=y, residual=call.residual, mask=call.mask, bits=bits, gamma=call.weight, beta=call.bias,
            slope=call.slope, shortcut=call.shortcut, total=call.total, dbeta=call.bias_copy,
            statistics=statistics, running_mean=call.running_mean, running_var=call.running_var, counter=call.counter,
            partials=self.empty((scratch,), (1,), self.real) if scratch else None, tickets=self._tickets(scratch),
        )  # fmt: skip
        flags = self.flags if call.bias_copy is None else self.flags + _WANTS_DBETA
        return _Pass(self, arrays, flags, _numbers(call.momentum, call.renorm))

    def start_backward(
        self, saved: Saved[Tensor], dy: Tensor, dx: Tensor, dweight: Tensor | None, dbias: Tensor | None,
        dresidual: Tensor | None, dslope: Tensor | None, dtotal: Tensor | None, scratch: int,
    ) -> "_Pass":  # fmt: skip
        arrays = Arrays(
            x=dy if saved.x is None else saved.x, out=dx, residual=saved.residual, mask=saved.mask, bits=saved.bits,
            gamma=saved.weight, beta=saved.bias, statistics=saved.statistics, dy=dy, dresidual=dresidual,
            dgamma=dweight, dbeta=dbias, slope=saved.slope, dslope=dslope, total=dtotal,
            partials=self.empty((scratch,), (1,), self.real) if scratch else None, tickets=self._tickets(scratch),
        )  # fmt: skip
        flags = self.flags + (dweight is not None) * _WANTS_DGAMMA + (dbias is not None) * _WANTS_DBETA
        flags += (dslope is not None) * _WANTS_DSLOPE + (dtotal is not None) * _HAS_DTOTAL
        return _Pass(self, arrays, flags, (0, 0, 0))

    def _tickets(self, scratch: int) -> Tensor | None:
        return runtime.tickets_of(self.device).current(self.tickets) if scratch and self.tickets else None


class _Pass:
    """The arguments that the launches of one pass share."""

    def __init__(self, kernels: _Kernels, arrays: Arrays, flags: int, numbers: tuple[int, ...]) -> None:
        self.kernels, self.partials, self.numbers = kernels, arrays.partials, numbers
        self.backward, self.flags = arrays.dy is not None, flags if arrays.bits is None else flags + _HAS_BITS
        self.arrays, self.addresses = runtime.aligned(arrays, Arrays._fields, exempt=arguments.WRITTEN_STATE)

    def run(self, step: str, programs: int, steps: int = 0) -> None:
        kernels, key = self.kernels, (step, self.backward)
        kernel = kernels.steps.get(key) or kernels.steps.setdefault(key, kernels.kernel(*key))
        kernel.launch(programs, self.arrays, self.addresses, (self.flags + steps, *self.numbers, *kernels.sizes))


class ChannelKernels(_Kernels):
    copies_bias = True  # which spares a launch

    def __init__(self, job: Job, build: Build, sharing: Sharing, device: torch.device) -> None:
        super().__init__(job, build, device)
        view, tile = job.layout, build.forward
        self.one_pass, self.fold, self.unit = tile.one_pass, fold_of(view, tile), unit_of(view, tile)
        columns, positions = view.channels * self.fold, (view.rows + view.extra_rows) * view.span // self.fold
        strips = view.blocks * ceil(columns, tile.channels)
        if tile.one_pass:
            self.reducers = view.blocks * ceil(columns, self.unit)
        else:
            splits = max(1, min(sharing.programs // strips, positions // (tile.positions * sharing.tiles_a_reducer)))
            self.share = ceil(positions, splits * tile.positions) * tile.positions
            self.splits = ceil(positions, self.share)
            self.reducers = self.tickets = strips * self.splits
        self.stretch = tile.positions * sharing.tiles_a_writer
        self.writers = strips * ceil(positions, self.stretch)
        self.partial_size = arguments.PARTIAL_PLANES * view.blocks * self.splits * columns
        self.slope_sums = job.has_slope * view.blocks * self.splits * columns
        self.updaters = ceil(view.groups, MERGE_COLUMNS.value)

    def _update(self, launches: _Pass, call: Call[Tensor]) -> None:
        # The plain average reads the counter and then raises it, which only a single program can do safely.
        launches.run("finish", 1 if call.momentum is None else self.updaters)

    def forward(
        self, call: Call[Tensor], *, y: Tensor, statistics: Tensor | None, bits: Tensor | None, updates: bool,
        exchange: Callable[[], None] | None,
    ) -> None:  # fmt: skip
        launches = self.start_forward(call, y, statistics, bits, 0 if self.job.from_running else self.partial_size)
        at_once = _FINISH if updates and self.job.layout.blocks == 1 and call.momentum is not None else 0
        if exchange is not None:
            launches.run("reduce", self.reducers)
            exchange()
            launches.run("publish", self.updaters, at_once)
        elif not self.job.from_running:
            launches.run("reduce", self.reducers, _WRITE | at_once)
        if self.job.from_running or not self.one_pass:
            launches.run("write", self.writers)
        if updates and not at_once:
            self._update(launches, call)

    def repeat(self, call: Call[Tensor], *, y: Tensor, statistics: Tensor) -> None:
        if self.one_pass:
            self.forward(call, y=y, statistics=statistics, bits=None, updates=False, exchange=None)
        else:
            self.start_forward(call, y, statistics, None, 0).run("write", self.writers)

    def track(self, call: Call[Tensor], *, statistics: Tensor, measures: bool, updates: bool) -> None:
        launches = self.start_forward(call, None, statistics, None, self.partial_size if measures else 0)
        if measures:
            launches.run("reduce", self.reducers)
        if updates:
            self._update(launches, call)

    def backward(
        self, saved: Saved[Tensor], dy: Tensor, *, dx: Tensor, dweight: Tensor | None, dbias: Tensor | None,
        dresidual: Tensor | None, exchange: Callable[[Tensor], None] | None,
        dslope: Tensor | None = None, dtotal: Tensor | None = None,
    ) -> None:  # fmt: skip
        view, wants_parameters = self.job.layout, not (dweight is None and dbias is None and dslope is None)
        reduces = wants_parameters or not self.job.from_running
        scratch = self.partial_size + 2 * view.statistics + self.slope_sums if reduces else 0
        launches = self.start_backward(saved, dy, dx, dweight, dbias, dresidual, dslope, dtotal, scratch)
        at_once = _FINISH if view.blocks == view.members == 1 and dslope is None else 0
        if reduces:
            launches.run("reduce", self.reducers, _WRITE | at_once)
        if exchange is not None and launches.partials is not None:
            exchange(launches.partials[self.partial_size :][: 2 * view.statistics].view(-1, 2))
        if not (reduces and self.one_pass):
            launches.run("write", self.writers)
        if wants_parameters and not at_once:
            launches.run("finish", self.job.sets * ceil(view.channels, SUM_COLUMNS.value))


class RowKernels(_Kernels):
    def __init__(self, job: Job, build: Build, sharing: Sharing, device: torch.device) -> None:
        super().__init__(job, build, device)
        rows, tile, self.length = job.layout.blocks, build.backward, job.layout.members
        self.whole, self.forward_programs = tile.chunks > 0, ceil(rows, build.forward.positions)
        self.long_scratch = 2 * rows
        if not build.forward.one_pass:
            pieces = pieces_of_row(job.layout, build.forward, sharing.programs, sharing.tiles_a_reducer)
            self.stretch = ceil(self.length, pieces * build.forward.channels) * build.forward.channels
            self.forward_programs, self.tickets = rows * ceil(self.length, self.stretch), rows
            self.long_scratch += STRETCH_PLANES * self.forward_programs
        self.sets = 1 if job.set_a_row else job.sets
        rows //= self.sets
        most = min(sharing.programs * 8 // (tile.warps * self.sets), rows // (tile.positions * sharing.tiles_a_reducer))
        self.share = ceil(rows, (max(most, 1) if self.whole else 1) * tile.positions) * tile.positions
        self.splits = ceil(rows, self.share)
        self.backward_programs = self.sets * (self.splits if self.whole else ceil(self.length, tile.channels))

    def forward(
        self, call: Call[Tensor], *, y: Tensor, statistics: Tensor | None, bits: Tensor | None, updates: bool,
        exchange: Callable[[], None] | None,
    ) -> None:  # fmt: skip
        shared = not self.build.forward.one_pass
        launches = self.start_forward(call, y, statistics, bits, self.long_scratch if shared else 0)
        if shared:
            launches.run("reduce_long_rows", self.forward_programs)
        launches.run("rows_forward", self.forward_programs)

    def repeat(self, call: Call[Tensor], *, y: Tensor, statistics: Tensor) -> None:
        raise AssertionError("rows are measured again, in the same pass")

    def track(self, call: Call[Tensor], *, statistics: Tensor, measures: bool, updates: bool) -> None:
        raise AssertionError("a job with running statistics is never by rows")

    def backward(
        self, saved: Saved[Tensor], dy: Tensor, *, dx: Tensor, dweight: Tensor | None, dbias: Tensor | None,
        dresidual: Tensor | None, exchange: Callable[[Tensor], None] | None,
        dslope: Tensor | None = None, dtotal: Tensor | None = None,
    ) -> None:  # fmt: skip
        job, wants_parameters = self.job, not (dweight is None and dbias is None and dslope is None)
        finishes = self.splits > 1 and wants_parameters and not job.set_a_row
        scratch = (2 + job.has_slope) * self.sets * self.splits * self.length if self.whole else self.long_scratch
        launches = self.start_backward(saved, dy, dx, dweight, dbias, dresidual, dslope, dtotal, scratch)
        if not self.whole:
            launches.run("reduce_long_rows", self.forward_programs)
        launches.run("rows_backward", self.backward_programs, _FINISH if finishes else 0)
        if finishes:
            launches.run("rows_finish", self.sets * ceil(self.length, SUM_COLUMNS.value))


def kernels_for(job: Job, build: Build, sharing: Sharing, device: torch.device) -> ChannelKernels | RowKernels:
    return (RowKernels if job.by_rows else ChannelKernels)(job, build, sharing, device)
