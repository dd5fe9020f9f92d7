"""The back end: it chooses a job's tiles, and gives out only kernels that have passed their trial on this card."""

import functools

import torch

from normkit._backends.triton import runtime, verdicts
from normkit._backends.triton.joint import CHOICE_DTYPE, TritonPointwise, TritonPool, kept_by_pointwise
from normkit._backends.triton.plan import Build, ChannelKernels, RowKernels, Sharing, kernels_for, statistics_bytes
from normkit._backends.triton.tiling import channel_tile, depth_of, row_tile
from normkit._backends.triton.trials import NormTrial, PointwiseTrial, PoolTrial
from normkit._backends.triton.tuning import PRODUCTS, products_for, tuning_for
from normkit._core.backend import Unavailable
from normkit._core.call import Job
from normkit._core.layout import Window


class TritonBackend:
    statistics_bytes = staticmethod(statistics_bytes)
    kept_by_pointwise = staticmethod(kept_by_pointwise)
    choice_dtype = CHOICE_DTYPE

    def __init__(self, device: torch.device) -> None:
        self.device, self.tuning = device, tuning_for(device)
        self.multiprocessors = runtime.multiprocessors(device)
        self.programs = self.tuning.programs_a_multiprocessor * self.multiprocessors
        self.planned_pointwise = functools.lru_cache(maxsize=256)(TritonPointwise)
        if not runtime.capturing(device):
            runtime.tickets_of(device)  # now, as a compiled graph's first run may allocate only from its own pool

    def bit_bytes(self, job: Job, threads: int) -> int:
        """Each row, or each channel of a block, starts on a byte."""
        view = job.layout
        return view.size // 8 + view.blocks * (1 if job.by_rows else view.channels)

    def kernels(self, job: Job, threads: int, backward: bool) -> ChannelKernels | RowKernels:
        tuning = self.tuning
        if job.by_rows:
            forward_tile = row_tile(job, tuning, self.programs, backward=False)
            backward_tile = row_tile(job, tuning, self.programs, backward=True)
        else:
            forward_tile = backward_tile = channel_tile(job, tuning, self.programs)
        wide = job.layout.size >= tuning.wide_from
        build = Build(forward=forward_tile, backward=backward_tile, wide=wide, most_registers=tuning.most_registers)
        has_blocks = job.layout.blocks > 1 and not job.by_rows
        verdicts.require(NormTrial(job.unsized, build, job.by_rows, has_blocks, backward), self.device)
        sharing = Sharing(self.programs, tuning.tiles_a_reducer, tuning.tiles_a_writer)
        return kernels_for(job, build, sharing, self.device)

    def pointwise_bit_bytes(self, job: Job) -> int:
        return job.layout.size // 8

    def pointwise(self, job: Job, inputs: int) -> TritonPointwise:
        if inputs > max(PRODUCTS):
            raise Unavailable
        wide, products = job.layout.size >= self.tuning.wide_from, products_for(depth_of(inputs), self.device)
        verdicts.require(PointwiseTrial(job.unsized, inputs, job.layout.channels, products, wide), self.device)
        return self.planned_pointwise(job, inputs, products, self.multiprocessors, wide)

    def pool(self, window: Window, dtype: str) -> TritonPool:
        wide = window.images * window.channels * window.height * window.width >= self.tuning.wide_from
        verdicts.require(
            PoolTrial(window.channels, window.size, window.stride, window.padding, dtype, wide), self.device
        )
        return TritonPool(window, dtype, wide)
