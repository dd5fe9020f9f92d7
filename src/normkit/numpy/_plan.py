"""A call's plan, and its two passes. Arrays have their channels on axis 1, and any strides."""

import functools

import numpy as np

from normkit._backends.cpu import tuning
from normkit._backends.cpu.compiler import numba_threads
from normkit._backends.cpu.plan import CpuBackend
from normkit._backends.cpu.threads import own_team
from normkit._backends.reference import ReferenceBackend
from normkit._core import cache, layout, settings
from normkit._core.backend import Backend, Kernels, Unavailable
from normkit._core.call import Call, Gradients, Saved, job_for, saved_by
from normkit._core.shape_checks import check_values_per_statistic
from normkit.numpy._memory import address_of, empty_like

_CPU = CpuBackend(address=address_of, from_numpy=np.asarray, team=own_team)
_REFERENCE = ReferenceBackend(xp=np, flat=np.ravel, cast=np.asarray, in_float64=True)


def _dense(array: np.ndarray, spare: np.ndarray) -> np.ndarray:
    """`array` itself if the kernels can read it, else a copy in `spare`, which they then overwrite."""
    if array.flags.c_contiguous and array.dtype == spare.dtype:
        return array
    spare[...] = array
    return spare


class Plan:
    def __init__(self, call: Call[np.ndarray], threads: int) -> None:
        norm, x = call.norm, call.x
        settings.check_norm(norm, has_slope=call.slope is not None)
        check_values_per_statistic(norm, x.shape, call.mask is not None)
        self.order = layout.memory_order(norm, x.shape, x.strides)
        self.parameter_order = layout.parameter_order(norm, self.order)
        self.inverse, self.parameter_inverse = layout.inverse(self.order), layout.inverse(self.parameter_order)
        self.real = np.promote_types(x.dtype, np.float32)
        view = layout.layout_of(norm, x.shape, self.order)
        self.job = job_for(call, view, dtype=x.dtype.name, parameter_dtype=self.real.name, running_dtype="float64")
        self.backend: Backend[np.ndarray] = _REFERENCE if settings.BACKEND == "reference" else _CPU
        self.threads, self.statistics_bytes = threads, self.job.statistics_bytes
        self.bit_bytes = self.backend.bit_bytes(self.job, threads) if self.job.keeps_bits else 0
        # Only those that wrote the gate bits can read them. Otherwise the backward pass is built when it is needed.
        self.kernels = self.backward_kernels if self.job.keeps_bits else self._kernels(backward=False)

    def _kernels(self, backward: bool) -> Kernels[np.ndarray]:
        try:
            return self.backend.kernels(self.job, self.threads, backward)
        except Unavailable:
            return _REFERENCE.kernels(self.job, self.threads, backward)

    @functools.cached_property
    def backward_kernels(self) -> Kernels[np.ndarray]:
        return self._kernels(backward=True)

    def _parameter(self, values: np.ndarray | None) -> np.ndarray | None:
        """A copy, so that the backward pass sees it as it was."""
        return None if values is None else values.transpose(self.parameter_order).astype(self.real, order="C")

    def forward(self, call: Call[np.ndarray]) -> tuple[np.ndarray, Saved[np.ndarray]]:
        """It uses up the call, whose arrays it puts in memory order."""
        job, x = self.job, np.ascontiguousarray(call.x.transpose(self.order))
        y, statistics = empty_like(x), np.empty(self.statistics_bytes, np.uint8)
        bits = np.empty(self.bit_bytes, np.uint8) if self.bit_bytes else None
        residual = None if call.residual is None else call.residual.transpose(self.order)
        if residual is not None:
            residual = np.array(residual, x.dtype, order="C") if job.keeps_residual else _dense(residual, y)
        call.x, call.residual = x, residual
        call.weight, call.bias, call.slope = map(self._parameter, (call.weight, call.bias, call.slope))
        if call.shortcut is not None:
            call.shortcut, call.total = (
                np.ascontiguousarray(call.shortcut.transpose(self.order), x.dtype),
                empty_like(x),
            )
        call.mask = None if call.mask is None else np.ascontiguousarray(call.mask.transpose(self.order))
        self.kernels.forward(call, y=y, statistics=statistics, bits=bits, updates=call.updates, exchange=None)
        saved: Saved[np.ndarray] = Saved._make(saved_by(job, call, statistics, bits))
        call.total = None if call.total is None else call.total.transpose(self.inverse)
        return y.transpose(self.inverse), saved

    def backward(self, saved: Saved[np.ndarray], dy: np.ndarray, dtotal: np.ndarray | None) -> Gradients[np.ndarray]:
        assert saved.x is not None
        job, dy, dx = self.job, dy.transpose(self.order), empty_like(saved.x)
        dresidual = empty_like(dx) if job.has_residual else None
        if dresidual is not None and not job.writes_dresidual:
            dresidual[...] = dy
        dweight = None if saved.weight is None else np.empty_like(saved.weight)
        dbias = np.empty_like(saved.weight) if job.has_bias else None
        dslope = None if saved.slope is None else np.empty_like(saved.slope)
        dtotal = None if dtotal is None else np.ascontiguousarray(dtotal.transpose(self.order), dx.dtype)
        written = dresidual if job.writes_dresidual else None
        self.backward_kernels.backward(
            saved, _dense(dy, dx), dx=dx, dweight=dweight, dbias=dbias, dresidual=written, exchange=None,
            dslope=dslope, dtotal=dtotal,
        )  # fmt: skip
        return Gradients(
            x=dx.transpose(self.inverse),
            weight=None if dweight is None else dweight.transpose(self.parameter_inverse),
            bias=None if dbias is None else dbias.transpose(self.parameter_inverse),
            residual=None if dresidual is None else dresidual.transpose(self.inverse),
            slope=None if dslope is None else dslope.transpose(self.parameter_inverse),
        )


def plan_for(call: Call[np.ndarray]) -> Plan:
    """For a call that is not empty, whose shapes the layer has checked."""
    x = call.x
    threads = numba_threads() if x.size >= tuning.THREADED_FROM else 1
    key = (call.norm, x.shape, x.strides, x.dtype, threads, call.absent())
    plan: Plan | None = cache.plans.get(key)
    if plan is None:
        cache.remember(key, plan := Plan(call, threads))
    return plan
