"""A call's two passes: allocation, layout copies, and the checks on whatever comes back for the second."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from normkit._core import formulas, layout
from normkit._core.backend import Backend
from normkit._core.call import Call, Saved, getter, job_for, present
from normkit.torch._compat import private
from normkit.torch._run import plain, sync
from normkit.torch._run.backends import REFERENCE, allocator, sizer
from normkit.torch._run.checks import DTYPE_NAMES, check_mask_values, check_momentum, real_dtype
from normkit.torch._run.spec import Spec, check_memory, contiguous, reaches

_ONE_STEP, _BYTE = (1,), torch.uint8


class _Checked(NamedTuple):
    """The tensors of a backward pass that needed no copy."""

    arrays: Callable[[Saved[Tensor]], tuple[Tensor, ...]]
    matches: Callable[..., bool]
    reaches: list[int]


class Plan:
    """Made for the shapes, strides and types of a call, and shared by all calls like it. See `cache.prepare`."""

    differentiable = has_run = False
    _as_before: _Checked | None = None

    def __init__(self, call: Call[Tensor], backend: Backend[Tensor], threads: int, learns: bool = True) -> None:
        norm, x = call.norm, call.x
        shape, strides, dtype, device = tuple(x.shape), x.stride(), x.dtype, x.device
        self.norm, self.order, self.threads = norm, tuple(range(len(shape))), threads
        copies_x = x.is_neg()
        if not x.is_contiguous():
            self.order = layout.memory_order(norm, shape, strides)
            dense = layout.dense_strides(shape, self.order)
            if not layout.same_memory_order(shape, strides, dense):
                copies_x, strides = True, dense
        self.x, self.reach = Spec(shape, strides, dtype, device), [x.nbytes]
        # The kernels may need another order than the caller's channels last, which the output must have.
        self.output_format = plain.memory_format(x) if copies_x and norm.trailing else None
        self.parameter_order = order = layout.parameter_order(norm, self.order)
        parameters = [tensor for tensor in (call.weight, call.bias, call.slope) if tensor is not None]
        real = real_dtype(dtype)
        parameter_dtype = dtype if all(tensor.dtype == dtype for tensor in parameters) else real
        given_shape = layout.parameter_shape(norm, shape)
        parameter_shape = tuple([given_shape[axis] for axis in order])
        self.parameter = contiguous(parameter_shape, parameter_dtype, device)
        permuted = order != tuple(range(len(order)))
        self.copies_parameters = permuted or not all(map(self.parameter.fits, parameters))
        self.arranges = copies_x or self.copies_parameters or call.mask is not None or call.shortcut is not None
        self.copies_residual = call.residual is not None and not self.x.fits(call.residual)
        self.job = job = job_for(
            call,
            layout.layout_of(norm, shape, self.order),
            dtype=DTYPE_NAMES[dtype],
            parameter_dtype=DTYPE_NAMES[parameter_dtype],
            running_dtype=DTYPE_NAMES[real if call.running_mean is None else call.running_mean.dtype],
            learns=learns,
        )
        self.kernels = backend.kernels(job, threads, backward=self.differentiable)
        sizes = sizer(device) if backend is REFERENCE else backend
        self.statistics_shape = (sizes.statistics_bytes(job),)
        self.needs_statistics = call.group is not None or not self.kernels.has_room_for_statistics
        self.bits_shape = (sizes.bit_bytes(job, threads),) if job.keeps_bits and self.differentiable else None
        self.empty, self.empty_large = allocator(backend, device), allocator(backend, device, x.nbytes)

    def arrange(self, call: Call[Tensor]) -> None:
        """Gives the call differentiable copies of whatever the kernels cannot read as it is."""
        if call.mask is not None:
            check_mask_values(call.mask)
            call.mask = plain.with_channel_axis(call.mask, call.x).permute(self.order).contiguous()  # type: ignore[union-attr]
        if self.copies_parameters:
            order, dtype = self.parameter_order, self.parameter.dtype
            call.weight, call.bias, call.slope = (
                None if t is None else t.permute(order).to(dtype).resolve_neg().contiguous()
                for t in (call.weight, call.bias, call.slope)
            )
        call.x = self.x.restored(call.x)
        if call.shortcut is not None:
            call.shortcut = self.x.restored(call.shortcut)

    def apply(self, call: Call[Tensor]) -> Tensor:
        """It leaves any `total` in the call."""
        return self.forward(call, keeps=False)[0]

    def _updates(self, call: Call[Tensor]) -> bool:
        """Not while activation checkpointing runs a batch for the second time."""
        if call.momentum is None or not 0 <= call.momentum <= 1:
            check_momentum(call)
        updates = call.running_mean is not None and private.backward_pass_id() < 0
        if updates and call.counter is not None:
            private.note_writes((call.counter,))  # the only sign that PyTorch's layer leaves of an update
        return updates

    def forward(
        self, call: Call[Tensor], keeps: bool = True, in_place: bool = False
    ) -> tuple[Tensor, Any, Tensor | None]:
        """y, the statistics and the gate bits. Unless the caller `keeps` the statistics, they may be None."""
        shape, strides, dtype, _ = self.x
        y = call.x if in_place else self.empty_large(shape, strides, dtype)
        statistics = self.empty(self.statistics_shape, _ONE_STEP, _BYTE) if keeps or self.needs_statistics else None
        bits = None if self.bits_shape is None else self.empty(self.bits_shape, _ONE_STEP, _BYTE)
        if self.job.writes_total:
            call.total = self.empty_large(shape, strides, dtype)
        if self.copies_residual and call.residual is not None:
            call = call.replace(residual=self.x.restored(call.residual) if in_place else y.copy_(call.residual))
        updates = call.updates and self._updates(call)
        if call.group is None:
            self.kernels.forward(call, y=y, statistics=statistics, bits=bits, updates=updates, exchange=None)
        elif self.job.sync:
            share = functools.partial(sync.share_moments, formulas.moments_in(torch, self.job, statistics), call.group)
            self.kernels.forward(call, y=y, statistics=statistics, bits=bits, updates=updates, exchange=share)
        else:
            self.kernels.forward(call, y=y, statistics=statistics, bits=bits, updates=False, exchange=None)
            if call.updates:
                plain.update_running(self.job, call, formulas.moments_in(torch, self.job, statistics))
        return y, statistics, bits

    def repeat(self, call: Call[Tensor], statistics: Tensor, x: Tensor) -> Tensor:
        """The output of a call that has run, in one pass over its input. It changes no state."""
        call = call.replace(x=self.x.restored(x))
        if self.job.by_rows or self.job.from_running:
            return self.forward(call, keeps=False)[0]
        y = self.empty_large(*self.x[:3])
        self.kernels.repeat(call, y=y, statistics=statistics)
        return y

    def track(self, call: Call[Tensor], statistics: Tensor | None = None) -> Tensor:
        """A forward pass without its output: updates the running statistics from x's, or from those given."""
        measures, given = statistics is None, contiguous((self.job.statistics_bytes,), _BYTE, self.x.device)
        statistics = (
            self.empty(self.statistics_shape, _ONE_STEP, _BYTE) if statistics is None else given.restored(statistics)
        )
        self.kernels.track(call, statistics=statistics, measures=measures, updates=call.updates and self._updates(call))
        return statistics

    def saved_spec(self, name: str) -> Spec:
        if name in ("x", "residual", "weight", "bias", "slope"):
            return self.x if name in ("x", "residual") else self.parameter
        if name == "mask":
            shape = tuple([1 if axis == 1 else self.x.shape[axis] for axis in self.order])
            return contiguous(shape, torch.bool, self.x.device)
        return Spec(
            self.statistics_shape if name == "statistics" else self.bits_shape or (), _ONE_STEP, _BYTE, self.x.device
        )

    def restored(self, saved: Saved[Tensor]) -> Saved[Tensor]:
        """The saved tensors as the forward pass left them."""
        names = present(saved, Saved._fields)
        return saved._replace(**{name: self.saved_spec(name).restored(getattr(saved, name)) for name in names})

    def _checked(self, dy: Tensor, saved: Saved[Tensor]) -> _Checked | None:
        """None unless the kernels can read these tensors as they are."""
        names = present(saved, Saved._fields)
        arrays = getter(*names)
        tensors = (dy, *arrays(saved))
        if not (
            private.have_storage(*tensors) and all(map(Spec.fits, (self.x, *map(self.saved_spec, names)), tensors))
        ):
            return None
        self._as_before = _Checked(arrays, private.matcher(*tensors), reaches(tensors))
        return self._as_before

    def backward(
        self, dy: Tensor, saved: Saved[Tensor], wants_weight: bool, wants_bias: bool, group: ProcessGroup | None,
        wants_slope: bool = False, dtotal: Tensor | None = None,
    ) -> tuple[Tensor | None, ...]:  # fmt: skip
        """The fields of `Gradients`, or nothing if dy is batched, or has no memory for another reason."""
        (shape, strides, dtype, _), job, checked, dense = self.x, self.job, self._as_before, dy
        dx = self.empty_large(shape, strides, dtype)
        if checked is None or not checked.matches(*(tensors := (dy, *checked.arrays(saved)))):
            if not private.have_storage(dy):
                return ()
            if not self.x.fits(dy):
                check_memory([dy], reaches([dy]))
                dense = dx.copy_(dy)
            if checked is None or not checked.matches(dense, *checked.arrays(saved)):
                checked = self._checked(dense, saved)
            tensors = (dense, *checked.arrays(saved)) if checked else ()
        if checked is not None and not saved.statistics.storage_offset():
            check_memory(tensors, checked.reaches)
        else:
            check_memory([dense], self.reach)
            saved = self.restored(saved)
        if dtotal is not None:
            if checked is not None and checked.matches(dtotal, *tensors[1:]):
                check_memory((dtotal,), self.reach)
            elif private.have_storage(dtotal):
                dtotal = self.x.restored(dtotal)
            else:
                return ()
        shape_of_parameter, steps, parameter_dtype, _ = self.parameter
        dweight = self.empty(shape_of_parameter, steps, parameter_dtype) if wants_weight else None
        dbias = self.empty(shape_of_parameter, steps, parameter_dtype) if wants_bias else None
        dslope = self.empty(shape_of_parameter, steps, parameter_dtype) if wants_slope else None
        dresidual = self.empty_large(shape, strides, dtype) if job.writes_dresidual else None
        exchange = functools.partial(sync.share_sums, group=group) if group is not None and job.sync else None
        self.kernels.backward(
            saved,
            dense,
            dx=dx,
            dweight=dweight,
            dbias=dbias,
            dresidual=dresidual,
            exchange=exchange,
            dslope=dslope,
            dtotal=dtotal,
        )
        if dresidual is None and job.has_residual:
            dresidual = dx if self.norm.shifts_only else dy
        return dx, dweight, dbias, dresidual, dslope
