"""A job made ready to run on the CPU. Arrays come as addresses, with 0 for one left out.

Nothing is checked here: callers pass dense arrays of the job's types and sizes, and keep them alive.
"""

import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from normkit._cpu import kernels
from normkit._cpu.call import (
    CORRECT,
    FINISH,
    MERGE,
    NORM,
    REDUCE,
    WRITE,
    Variant,
    pack_backward,
    pack_forward,
    pack_plan,
)
from normkit._cpu.compiler import compiled_kernel
from normkit._cpu.machine import CONVERTS_FLOAT16, LANES
from normkit._cpu.memory import BIT_SLACK
from normkit._cpu.threads import run, usable_threads
from normkit._cpu.tiles import PARTIAL_PLANES, SUM_PLANES, TABLE_PLANES
from normkit._cpu.tiling import ITEM_SIZES, STREAMED_FROM, choose_tiling
from normkit._layout import Job

_ALL_STEPS = REDUCE | MERGE | CORRECT | WRITE | FINISH
_COSTLY_ACTIVATIONS = ("silu", "gelu")


def supports(*dtypes: str) -> bool:
    return CONVERTS_FLOAT16 or "float16" not in dtypes


class _WorkArea(threading.local):
    """Scratch memory for the calls of one thread, aligned to a cache line."""

    size = 0
    address = 0

    def reserve(self, size: int) -> int:
        memory = np.zeros(size + 8)
        self.doubles = memory[-memory.ctypes.data % 64 // 8 :]
        self.size, self.address = size, self.doubles.ctypes.data
        return self.address


_work = _WorkArea()


def padded(size: int) -> int:
    """Whole vectors, and an odd number of them: planes a power of two apart would share cache sets."""
    return (-(-size // LANES) | 1) * LANES


class Plan:
    def __init__(self, job: Job, threads: int) -> None:
        self.job = job
        tiling = choose_tiling(job, usable_threads(threads))
        self.workers, self.whole_statistics = tiling.workers, tiling.pieces == 1
        # Whether a tile's writing step must wait for the sums of other tiles or other ranks.
        self.two_passes = not job.fixed and (tiling.pieces > 1 or job.sync)
        self.bit_bytes = (job.layout.size + self.workers * BIT_SLACK) // 8 + 1 if job.keeps_bits else 0
        parks_gradient = job.writes_dresidual or job.keeps_bits or job.activation in _COSTLY_ACTIVATIONS
        self.one_entry = self.workers == 1 and not self.two_passes
        self.tiles_write_parameters = tiling.order == "rows" and tiling.pieces > 1
        self.variant = Variant(
            tiling.order,
            job.dtype,
            job.parameter_dtype,
            job.running_dtype,
            job.activation,
            job.residual,
            job.keeps_bits,
            parks_gradient and not job.fixed,
            job.writes_dresidual,
            job.masked,
            job.centred,
            periodic=tiling.period > 1,
        )
        plane = padded(tiling.width)
        totals_plane = plane if self.tiles_write_parameters or tiling.period > 1 else padded(job.layout.channels)
        self.partial_plane = padded(tiling.layout.statistics if self.two_passes else tiling.tile_groups)
        own_partials = 0 if self.two_passes else PARTIAL_PLANES * self.partial_plane
        worker_stride = (TABLE_PLANES + SUM_PLANES) * plane + 2 * totals_plane + own_partials
        self.partials_start = self.workers * worker_stride
        shared = tiling.pieces * PARTIAL_PLANES * self.partial_plane if self.two_passes else 0
        self.work_size = self.partials_start + shared
        fields = dict(
            {**job._asdict(), **tiling._asdict(), **tiling.layout._asdict()},
            channels=job.layout.channels,
            extended=job.extended,
            strips=tiling.strips,
            shares_partials=self.two_passes,
            reals_per_double=1 if job.dtype == "float64" else 2,
            plane=plane,
            totals_plane=totals_plane,
            partial_plane=self.partial_plane,
            worker_stride=worker_stride,
            partials_start=self.partials_start,
        )
        self.backward_record = pack_plan(**fields)
        # Inference keeps little alive, so more of its outputs are still in cache for the next layer.
        cached = job.fixed and job.layout.size * ITEM_SIZES[job.dtype] < 4 * STREAMED_FROM
        self.record = pack_plan(**fields | {"streams": False}) if cached else self.backward_record

    @functools.cached_property
    def forward_kernel(self) -> Any:
        return compiled_kernel(
            kernels.forward, NORM, self.variant._replace(parks_gradient=False, writes_dresidual=False)
        )

    @functools.cached_property
    def backward_kernel(self) -> Any:
        variant = self.variant._replace(
            adds_residual=self.job.keeps_residual, running_dtype="float32", one_pass=self.job.fixed
        )
        return compiled_kernel(kernels.backward, NORM, variant)

    def forward(
        self,
        addresses: Sequence[int],
        updates: bool,
        momentum: float | None,
        renorm: tuple[float, float] | None,
        exchange: Callable[[], None] | None = None,
    ) -> None:
        """`addresses` are those of `pack_forward`. `exchange` runs once the batch's moments are known."""
        work = _work.address if _work.size >= self.work_size else _work.reserve(self.work_size)
        r_max, d_max = renorm or (1.0, 0.0)
        record = (
            pack_forward(work, *addresses, updates, -1.0 if momentum is None else momentum, r_max, d_max) + self.record
        )
        kernel, workers = self.forward_kernel, self.workers
        if self.one_entry:
            kernel(record, CORRECT | WRITE if self.job.fixed else _ALL_STEPS, 0)
            return
        if self.job.fixed and self.whole_statistics:
            run(kernel, record, CORRECT | WRITE, workers)
        elif self.job.fixed:
            kernel(record, CORRECT, 0)
            run(kernel, record, WRITE, workers)
        elif self.two_passes:
            run(kernel, record, REDUCE, workers)
            kernel(record, MERGE, 0)
            if exchange is not None:
                exchange()
            kernel(record, CORRECT, 0)
            run(kernel, record, WRITE, workers)
        else:
            run(kernel, record, REDUCE | MERGE | CORRECT | WRITE, workers)
        if updates:
            kernel(record, FINISH, 0)

    def track(self, addresses: Sequence[int], measures: bool, updates: bool, momentum: float | None) -> None:
        """A forward pass without its output. Unless it `measures`, the statistics are given."""
        work = _work.address if _work.size >= self.work_size else _work.reserve(self.work_size)
        record = pack_forward(work, *addresses, updates, -1.0 if momentum is None else momentum, 1, 0) + self.record
        if measures:
            run(self.forward_kernel, record, REDUCE if self.two_passes else REDUCE | MERGE, self.workers)
        self.forward_kernel(record, FINISH | (MERGE if measures and self.two_passes else 0), 0)

    def backward(self, addresses: Sequence[int], exchange: Callable[[np.ndarray], None] | None = None) -> None:
        """`addresses` are those of `pack_backward`. `exchange` adds the other ranks' sums to ours, in place."""
        work = _work.address if _work.size >= self.work_size else _work.reserve(self.work_size)
        record = pack_backward(work, *addresses) + self.backward_record
        kernel, workers = self.backward_kernel, self.workers
        wants_parameters = addresses[-2] or addresses[-1]
        finish = FINISH if wants_parameters and not self.tiles_write_parameters else 0
        steps = REDUCE if self.job.fixed else REDUCE | WRITE
        if self.one_entry:
            kernel(record, steps | finish, 0)
        elif self.two_passes:
            run(kernel, record, REDUCE, workers)
            kernel(record, MERGE | finish, 0)
            if exchange is not None:
                sums = _work.doubles[self.partials_start :][: 2 * self.partial_plane]
                exchange(sums.reshape(2, -1)[:, : self.job.layout.statistics].T)
            run(kernel, record, WRITE, workers)
        else:
            run(kernel, record, steps, workers)
            kernel(record, finish, 0)
