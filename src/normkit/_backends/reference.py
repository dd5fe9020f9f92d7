"""The kernels' four steps in plain array operations, on the same buffers. It can serve any job."""

from collections.abc import Callable, Iterator
from types import ModuleType
from typing import NamedTuple

import numpy as np

from normkit._core import formulas
from normkit._core.activations import ACTIVATIONS, Values
from normkit._core.call import Call, Job, Saved
from normkit._core.formulas import Moments, Running, only_counted, total
from normkit._core.layout import GAIN, OFFSET

_quietly = np.errstate(all="ignore")  # as the kernels treat infinity and NaN


class ReferenceBackend(NamedTuple):
    xp: ModuleType
    flat: Callable[[Values], Values]  # a dense array's elements, as a view in the order of memory
    cast: Callable[[Values, Values], Values]  # (array, dtype)
    in_float64: bool  # otherwise, in the kernels' type of arithmetic

    def statistics_bytes(self, job: Job) -> int:
        return job.statistics_bytes

    def bit_bytes(self, job: Job, threads: int) -> int:
        return (job.layout.size + 7) // 8

    def kernels(self, job: Job, threads: int, backward: bool) -> "ReferenceKernels":
        return ReferenceKernels(job, self)


def for_tensors(torch: ModuleType) -> ReferenceBackend:
    return ReferenceBackend(
        xp=torch, flat=lambda dense: dense.as_strided((dense.numel(),), (1,)), cast=torch.Tensor.to, in_float64=False
    )


class _Standardized(NamedTuple):
    centred: Values
    rest: Values  # of the mean, beyond its rounding
    scale: Values
    x_hat: Values


class ReferenceKernels:
    has_room_for_statistics = copies_bias = False

    def __init__(self, job: Job, backend: ReferenceBackend) -> None:
        self.job, self.xp, self.flat, self.cast = job, backend.xp, backend.flat, backend.cast
        self.real = self.xp.float64 if backend.in_float64 or job.dtype == "float64" else self.xp.float32

    def _parts(self, mask: Values | None, *arrays: Values) -> Iterator[tuple[slice, Values | None, list[Values]]]:
        """For blocks of equal length: which they are, their mask, and views of the arrays, with five axes."""
        layout = self.job.layout

        def viewed(array: Values, *row: int) -> Values:
            return self.flat(array).reshape(layout.total_rows, *row)[part.rows].reshape(*part.shape, *row)

        for part in formulas.even_parts(layout):
            counted = None if mask is None else viewed(mask, 1, 1, layout.span)
            yield part.blocks, counted, [viewed(array, layout.groups, layout.members, layout.span) for array in arrays]

    def _per_statistic(self, plane: Values, blocks: slice) -> Values:
        return self.cast(plane[blocks][:, None, :, None, None], self.real)

    def _per_channel(self, values: Values | None, otherwise: float) -> Values:
        if values is None:
            return otherwise
        view, sets = self.job.layout, self.job.sets
        values = self.cast(self.flat(values), self.real).reshape(sets, 1, view.channels)
        each_block = self.xp.broadcast_to(values, (sets, view.blocks // sets if sets > 1 else 1, view.channels))
        return each_block.reshape(-1, 1, view.groups, view.members, 1)

    def _per_parameter(self, terms: Values) -> Values:
        return terms.sum(4).sum(1).reshape(self.job.sets, -1, self.job.layout.channels).sum(1)

    def _standardized(self, x: Values, counted: Values | None, statistics: Values, blocks: slice) -> _Standardized:
        xp, job, moments = self.xp, self.job, formulas.moments_in(self.xp, self.job, statistics)
        spread = moments.variance + job.eps if job.from_running else formulas.spread(xp, job, moments)
        scale, offset = 1 / xp.sqrt(spread), xp.zeros_like(spread)
        if job.extended and not job.from_running:
            stored = formulas.planes_in(xp, job, statistics)
            scale, offset = scale * stored[GAIN], stored[OFFSET]
        planes = (moments.mean, moments.mean - self.cast(moments.mean, self.real), scale, offset)
        centre, rest, scale, offset = (self._per_statistic(plane, blocks) for plane in planes)
        centred = only_counted(xp, self.cast(x, self.real) - centre - rest, counted)
        return _Standardized(centred, rest, scale, x_hat=centred * scale + offset)

    def _activated(self, x_hat: Values, source: Call[Values] | Saved[Values], residual: Values) -> tuple[Values, ...]:
        """z, the output, and the activation's derivative."""
        z = x_hat * self._per_channel(source.weight, 1) + self._per_channel(source.bias, 0)
        z = z if source.residual is None else z + self.cast(residual, self.real)
        if self.job.activation is None:
            return z, z, 1
        slope = self._per_channel(source.slope, self.job.negative_slope)
        return z, *ACTIVATIONS[self.job.activation].formula(self.xp, z, slope)

    @_quietly
    def forward(
        self,
        call: Call[Values],
        *,
        y: Values,
        statistics: Values,
        bits: Values | None,
        updates: bool,
        exchange: Callable[[], None] | None,
    ) -> None:
        xp, job, moments = self.xp, self.job, formulas.moments_in(self.xp, self.job, statistics)
        if call.total is not None:
            self.flat(call.total)[...] = self.flat(call.x) + (0 if call.shortcut is None else self.flat(call.shortcut))
            call = call.replace(x=call.total)
        if job.from_running:
            moments.counts[...], moments.mean[...], moments.variance[...] = 0, call.running_mean, call.running_var
        else:
            self.track(call, statistics=statistics, measures=True, updates=False)
        if exchange is not None:
            exchange()
        if job.extended and not job.from_running:
            running, planes = (
                Running(call.running_mean, call.running_var, call.renorm),
                formulas.planes_in(xp, job, statistics),
            )
            if job.has_running:
                running = Running(
                    self.cast(running.mean, xp.float64), self.cast(running.variance, xp.float64), call.renorm
                )
            planes[GAIN], planes[OFFSET] = formulas.corrections(xp, job, moments, 0, running)
        self.repeat(call, y=y, statistics=statistics, bits=bits)
        self.track(call, statistics=statistics, measures=False, updates=updates)

    @_quietly
    def repeat(self, call: Call[Values], *, y: Values, statistics: Values, bits: Values | None = None) -> None:
        xp = self.xp
        opened = xp.empty_like(self.flat(y), dtype=xp.uint8)
        added = call.x if call.residual is None else call.residual
        for blocks, counted, (x, residual, out, gate) in self._parts(call.mask, call.x, added, y, opened):
            _, values, derivative = self._activated(
                self._standardized(x, counted, statistics, blocks).x_hat, call, residual
            )
            out[...], gate[...] = only_counted(xp, values, counted), derivative == 1
        if bits is not None:
            bits[...] = 0
            for place in range(8):
                bits[: len(opened[place::8])] |= opened[place::8] << place

    def track(self, call: Call[Values], *, statistics: Values, measures: bool, updates: bool) -> None:
        xp, job, moments = self.xp, self.job, formulas.moments_in(self.xp, self.job, statistics)
        for blocks, counted, (x,) in self._parts(call.mask, call.x) if measures else ():
            _, batch, lost = formulas.centre(xp, job, self.cast(x, self.real), counted)
            for plane, values in zip(
                moments, batch._replace(mean=self.cast(batch.mean, xp.float64) + lost), strict=True
            ):
                plane[blocks] = values[:, 0, :, 0, 0]
        if updates and call.running_mean is not None and call.running_var is not None:
            offer = formulas.estimate(xp, moments, unbiased=job.unbiased, averaged=job.averaged)
            new = formulas.blend(xp, Running(call.running_mean, call.running_var), offer, call.momentum, call.counter)
            call.running_mean[...], call.running_var[...] = new.mean, new.variance
            if call.counter is not None:
                call.counter[...] += offer.usable.any()

    @_quietly
    def backward(
        self, saved: Saved[Values], dy: Values, *, dx: Values, dweight: Values | None, dbias: Values | None,
        dresidual: Values | None, exchange: Callable[[Values], None] | None,
        dslope: Values | None = None, dtotal: Values | None = None,
    ) -> None:  # fmt: skip
        xp, job, moments = self.xp, self.job, formulas.moments_in(self.xp, self.job, saved.statistics)
        opened = xp.empty_like(self.flat(dy), dtype=xp.uint8)
        for place in range(8) if saved.bits is not None else ():
            opened[place::8] = saved.bits[: len(opened[place::8])] >> place & 1  # type: ignore[index]
        arrays = [dy if array is None else array for array in (saved.x, saved.residual, dresidual, dtotal)]
        weight_sums: Values = 0
        bias_sums: Values = 0
        slope_sums: Values = 0
        for blocks, counted, views in self._parts(saved.mask, *arrays, dy, dx, opened):
            x, residual, dresidual_part, dtotal_part, dz, dx_part, gate = views
            forward, dz = self._standardized(x, counted, saved.statistics, blocks), self.cast(dz, self.real)
            if job.keeps_bits:
                dz = xp.where(gate == 1, dz, dz * job.negative_slope if job.negative_slope else 0)
            elif job.recomputes_activation:
                z, _, derivative = self._activated(forward.x_hat, saved, residual)
                if dslope is not None:
                    slope_sums = slope_sums + self._per_parameter(only_counted(xp, xp.where(z > 0, 0, dz * z), counted))
                dz = dz * derivative
            dz = only_counted(xp, dz, counted)
            weight_sums = weight_sums + self._per_parameter(dz * forward.x_hat)
            bias_sums = bias_sums + self._per_parameter(dz)
            if dresidual is not None:
                dresidual_part[...] = dz
            unscaled = dx_hat = dz * self._per_channel(saved.weight, 1)
            if not job.from_running:
                plain, products = total(dx_hat), total(dx_hat * forward.centred)
                if exchange is not None:
                    # The kernels' products are with x less the rounded mean.
                    exchange(sums := xp.stack((plain, products + forward.rest * plain), -1).reshape(-1, 2))
                    plain, products = (sums[:, column].reshape(plain.shape) for column in (0, 1))
                    products = products - forward.rest * plain
                batch = Moments(*(self._per_statistic(plane, blocks) for plane in moments))
                unscaled = formulas.input_gradient(xp, job, forward.centred, batch, dx_hat, plain, products)
            dx_part[...] = only_counted(xp, unscaled * forward.scale, counted) + (0 if dtotal is None else dtotal_part)
        for target, sums in ((dweight, weight_sums), (dbias, bias_sums), (dslope, slope_sums)):
            if target is not None:
                self.flat(target)[...] = sums.reshape(-1)
