"""A job made ready to run on the CPU."""

import functools
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from normkit._backends.cpu import tuning
from normkit._backends.cpu.compiler import Kernel, compiled_kernel
from normkit._backends.cpu.kernels import entry
from normkit._backends.cpu.kernels.call import (
    CORRECT,
    FINISH,
    MERGE,
    NORM,
    REDUCE,
    WRITE,
    Variant,
    pack_bounds,
    pack_job,
    pack_streams,
    pack_tiling,
    pack_work_area,
)
from normkit._backends.cpu.kernels.memory import BIT_SLACK
from normkit._backends.cpu.kernels.tiles import PARTIAL_PLANES, SUM_PLANES, TABLE_PLANES, TOTAL_PLANES
from normkit._backends.cpu.machine import CACHE_LINE, LANES
from normkit._backends.cpu.threads import MOST_THREADS, Team
from normkit._backends.cpu.tiling import choose_tiling, prefetch_distances, streams
from normkit._core.activations import ACTIVATIONS
from normkit._core.call import Call, Job, Saved, getter

_ALL_STEPS = REDUCE | MERGE | CORRECT | WRITE | FINISH
_NO_BOUNDS = pack_bounds()


class CpuBackend[Array](NamedTuple):
    address: Callable[[Array], int]
    from_numpy: Callable[[np.ndarray], Array]
    team: Team

    def statistics_bytes(self, job: Job) -> int:
        return job.statistics_bytes

    def bit_bytes(self, job: Job, threads: int) -> int:
        return (job.layout.size + threads * BIT_SLACK) // 8 + 1

    def kernels(self, job: Job, threads: int, backward: bool) -> "CpuKernels[Array]":
        return CpuKernels(job, min(threads, MOST_THREADS), self, backward)


class _WorkArea(threading.local):
    """Scratch memory for the calls of one thread, aligned to a cache line."""

    size = 0
    address = 0

    def reserve(self, size: int) -> int:
        memory = np.zeros(size + CACHE_LINE // 8)
        self.doubles = memory[-memory.ctypes.data % CACHE_LINE // 8 :]
        self.size, self.address = size, self.doubles.ctypes.data
        return self.address


_work = _WorkArea()


def padded(size: int) -> int:
    """Whole vectors, and an odd number of them: planes a power of two apart would share cache sets."""
    return (-(-size // LANES) | 1) * LANES


class _Pass(NamedTuple):
    """What does not depend on sizes."""

    kernel: Kernel
    arrays: Callable[[object], tuple[Any, ...]]  # those that a `Call` or `Saved` has, in the record's order
    pack: Callable[..., bytes]


@functools.cache
def _pass_for(job: Job, order: str, periodic: bool, backward: bool) -> _Pass:
    """For a job without its layout and numbers."""
    costly = job.activation is not None and ACTIVATIONS[job.activation].costly
    variant = Variant(
        order=order,
        dtype=job.dtype,
        parameter_dtype=job.parameter_dtype,
        running_dtype="float32" if backward else job.running_dtype,
        activation=job.activation,
        adds_residual=job.keeps_residual if backward else job.has_residual,
        keeps_bits=job.keeps_bits,
        parks_gradient=backward and not job.from_running and (job.writes_dresidual or job.keeps_bits or costly),
        writes_dresidual=backward and job.writes_dresidual,
        masked=job.masked,
        centred=job.centred,
        one_pass=backward and job.from_running,
        periodic=periodic,
        learns_slope=job.has_slope,
        set_a_row=job.set_a_row and order == "rows",
        adds_shortcut=job.writes_total if backward else job.has_shortcut,
        copies_input=job.writes_total and not (backward or job.has_shortcut),
    )
    adds = job.has_shortcut and not backward
    has = {
        "statistics": backward,
        "bits": backward and job.keeps_bits,
        "x": True,
        "weight": job.has_weight,
        "bias": job.has_bias and (job.recomputes_activation or not backward),
        "slope": job.has_slope,
        **dict.fromkeys(("augend", "shortcut"), adds),
        "copy": variant.copies_input,
        "residual": variant.adds_residual,
        "mask": job.masked,
        **dict.fromkeys(("running_mean", "running_var"), job.has_running and not backward),
        "counter": job.has_counter and not backward,
    }
    arrays = [name for name, given in has.items() if given]
    first = (
        ("work", "out", "dy", "dz", "dweight", "dbias", "dslope", "dtotal")
        if backward
        else ("work", "out", "statistics", "bits")
    )
    pack = NORM.struct([*first, *arrays, *(() if backward else ("updates", "momentum"))], last="momentum").pack
    in_call = {"x": "total" if adds else "x", "augend": "x", "copy": "total"}
    kernel = compiled_kernel(entry.backward if backward else entry.forward, NORM, variant)
    return _Pass(kernel, getter(*[in_call.get(name, name) for name in arrays]), pack)


class CpuKernels[Array]:
    def __init__(self, job: Job, threads: int, backend: CpuBackend[Array], backward: bool) -> None:
        self.job, self.backend, self.address, self.run = job, backend, backend.address, backend.team.run
        self.tiling = tiling = choose_tiling(job, threads)
        self.workers, view = tiling.workers, tiling.layout
        # Whether a tile's writing step must wait for the sums of other tiles or other ranks.
        self.two_passes = not job.from_running and (tiling.pieces > 1 or job.sync)
        # The steps of a forward pass that needs a single entry into the kernel.
        alone = self.workers == 1 and not self.two_passes
        self.all_at_once = 0 if not alone else CORRECT | WRITE if job.from_running else _ALL_STEPS
        self.tiles_write_parameters = tiling.order == "rows" and (tiling.pieces > 1 or job.set_a_row)
        plane, channels = padded(tiling.width), job.layout.channels
        totals_plane = plane if self.tiles_write_parameters or tiling.period > 1 else padded(channels)
        totals_stride = totals_plane if job.has_sets and not self.tiles_write_parameters else 0
        if totals_stride:
            totals_plane *= min(view.blocks // self.workers + 2, view.blocks)
        self.partial_plane = padded(view.statistics if self.two_passes else tiling.tile_groups)
        own_partials = 0 if self.two_passes else PARTIAL_PLANES * self.partial_plane
        worker_stride = (TABLE_PLANES + SUM_PLANES) * plane + TOTAL_PLANES * totals_plane + own_partials
        self.partials_start = self.workers * worker_stride
        shared = tiling.pieces * PARTIAL_PLANES * self.partial_plane if self.two_passes else 0
        self.statistics_start = self.partials_start + shared
        self.copies_bias = False
        self.has_room_for_statistics = job.statistics_bytes <= tuning.SCRATCH_STATISTICS
        self.work_size = self.statistics_start + tuning.SCRATCH_STATISTICS // 8
        reduce_ahead, write_ahead = prefetch_distances(job, tiling)
        sizes = pack_job(
            eps=job.eps, negative_slope=job.negative_slope, blocks=view.blocks, rows=view.rows,
            extra_rows=view.extra_rows, groups=view.groups, members=view.members, span=view.span, channels=channels,
            from_running=job.from_running, extended=job.extended, unbiased=job.unbiased, averaged=job.averaged,
            renorm=job.renorm, single_uses_running=job.single_uses_running,
        ) + pack_tiling(
            workers=tiling.workers, tile_groups=tiling.tile_groups, strips=tiling.strips, pieces=tiling.pieces,
            splits_span=tiling.splits_span, repeat=tiling.repeat, fold=tiling.fold, period=tiling.period,
            reduce_ahead=reduce_ahead, write_ahead=write_ahead,
        ) + pack_work_area(
            shares_partials=self.two_passes, reals_per_double=1 if job.dtype == "float64" else 2, plane=plane,
            totals_plane=totals_plane, partial_plane=self.partial_plane, worker_stride=worker_stride,
            partials_start=self.partials_start, set_stride=channels * job.has_sets, totals_stride=totals_stride,
        )  # fmt: skip
        self.forward_record = sizes + pack_streams(streams=streams(job, tiling, backward=False))
        unsized, periodic = job.unsized, tiling.period > 1
        self.forward_pass = _pass_for(unsized, tiling.order, periodic, False)
        if backward:
            self.backward_record = _NO_BOUNDS + sizes + pack_streams(streams=streams(job, tiling, backward=True))
            self.backward_pass = _pass_for(unsized, tiling.order, periodic, True)

    def _forward_record(
        self, call: Call[Array], y: Array, statistics: Array | None, bits: Array | None, updates: bool
    ) -> bytes:
        (_, arrays, pack), address = self.forward_pass, self.address
        work = _work.address if _work.size >= self.work_size else _work.reserve(self.work_size)
        record = pack(
            work,
            address(y),
            work + 8 * self.statistics_start if statistics is None else address(statistics),
            0 if bits is None else address(bits),
            *map(address, arrays(call)),
            updates,
            -1.0 if call.momentum is None else call.momentum,
        )
        bounds = _NO_BOUNDS if call.renorm is None else pack_bounds(r_max=call.renorm[0], d_max=call.renorm[1])
        return record + bounds + self.forward_record

    def forward(
        self, call: Call[Array], *, y: Array, statistics: Array | None, bits: Array | None, updates: bool,
        exchange: Callable[[], None] | None,
    ) -> None:  # fmt: skip
        kernel, record = self.forward_pass.kernel, self._forward_record(call, y, statistics, bits, updates)
        if self.all_at_once:
            kernel.run(record, self.all_at_once, 0)
            return
        if self.job.from_running and self.tiling.pieces == 1:
            self.run(kernel, record, CORRECT | WRITE, self.workers)
        elif self.job.from_running:
            kernel.run(record, CORRECT, 0)
            self.run(kernel, record, WRITE, self.workers)
        elif self.two_passes:
            self.run(kernel, record, REDUCE, self.workers)
            kernel.run(record, MERGE, 0)
            if exchange is not None:
                exchange()
            kernel.run(record, CORRECT, 0)
            self.run(kernel, record, WRITE, self.workers)
        else:
            self.run(kernel, record, REDUCE | MERGE | CORRECT | WRITE, self.workers)
        if updates:
            kernel.run(record, FINISH, 0)

    def repeat(self, call: Call[Array], *, y: Array, statistics: Array) -> None:
        self.run(self.forward_pass.kernel, self._forward_record(call, y, statistics, None, False), WRITE, self.workers)

    def track(self, call: Call[Array], *, statistics: Array, measures: bool, updates: bool) -> None:
        kernel, record = self.forward_pass.kernel, self._forward_record(call, call.x, statistics, None, updates)
        if measures:
            self.run(kernel, record, REDUCE if self.two_passes else REDUCE | MERGE, self.workers)
        kernel.run(record, FINISH | (MERGE if measures and self.two_passes else 0), 0)

    def backward(
        self, saved: Saved[Array], dy: Array, *, dx: Array, dweight: Array | None, dbias: Array | None,
        dresidual: Array | None, exchange: Callable[[Array], None] | None,
        dslope: Array | None = None, dtotal: Array | None = None,
    ) -> None:  # fmt: skip
        (kernel, arrays, pack), address = self.backward_pass, self.address
        out = address(dx)
        record = pack(
            _work.address if _work.size >= self.work_size else _work.reserve(self.work_size),
            out,
            address(dy),
            out if dresidual is None else address(dresidual),
            0 if dweight is None else address(dweight),
            0 if dbias is None else address(dbias),
            0 if dslope is None else address(dslope),
            0 if dtotal is None else address(dtotal),
            *map(address, arrays(saved._replace(x=dy) if saved.x is None else saved)),
        )
        record += self.backward_record
        finish = 0 if self.tiles_write_parameters or (dweight is None and dbias is None and dslope is None) else FINISH
        steps = REDUCE if self.job.from_running else REDUCE | WRITE
        if self.all_at_once:
            kernel.run(record, steps | finish, 0)
        elif self.two_passes:
            self.run(kernel, record, REDUCE, self.workers)
            kernel.run(record, MERGE | finish, 0)
            if exchange is not None:
                sums = _work.doubles[self.partials_start :][: 2 * self.partial_plane]
                exchange(self.backend.from_numpy(sums.reshape(2, -1)[:, : self.job.layout.statistics].T))
            self.run(kernel, record, WRITE, self.workers)
        else:
            self.run(kernel, record, steps, self.workers)
            kernel.run(record, finish, 0)
