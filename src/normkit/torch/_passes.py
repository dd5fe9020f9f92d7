"""A call's two passes on a back end's kernels: allocation, layout copies and the exchange between ranks."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from normkit import _gpu, _layout, _private, _settings
from normkit._cpu.plan import supports
from normkit._formulas import Moments
from normkit._layout import COUNT, MEAN, VARIANCE, Job
from normkit._settings import Norm
from normkit.torch import _portable
from normkit.torch._cpu_launcher import CpuLauncher
from normkit.torch._operands import DTYPE_NAMES, Operands, Running, real_dtype


def _moments(statistics: Tensor, job: Job) -> Moments:
    if job.extended:
        return Moments(statistics[COUNT], statistics[MEAN], statistics[VARIANCE])
    layout = job.layout
    counts = torch.full_like(statistics[MEAN], layout.rows * layout.members * layout.span)
    counts[-1] += layout.extra_rows * layout.members * layout.span
    return Moments(counts, statistics[MEAN], statistics[VARIANCE])


def _share_moments(statistics: Tensor, job: Job, group: Any) -> None:
    local = _moments(statistics, job)
    for plane, pooled in zip(local, _portable.exchange_moments(local, group), strict=True):
        plane.copy_(pooled)


def _share_sums(group: Any, sums: Tensor) -> None:
    dense = sums.contiguous()
    torch.distributed.all_reduce(dense, group=group)
    if dense is not sums:
        sums.copy_(dense)


class _EmptyLauncher:
    """A rank without samples has nothing to compute, but must take part in the collectives."""

    bit_bytes = 0

    def __init__(self, job: Job, device: torch.device) -> None:
        self.job = job
        self.empty = self.empty_large = lambda *sizes_and_type: torch.empty_strided(
            *sizes_and_type[:2], dtype=sizes_and_type[2], device=device
        )

    def forward(self, tensors: tuple[Any, ...], updates: bool, momentum: Any, renorm: Any, exchange: Any) -> None:
        statistics = tensors[7].zero_()
        if exchange is not None:
            exchange()
        if updates:
            running = Running(*tensors[8:])._replace(updates=True, momentum=momentum)
            _portable.update_running(self.job, _moments(statistics, self.job), running)

    def backward(self, tensors: tuple[Any, ...], exchange: Any) -> None:
        for gradient in tensors[-2:]:
            if gradient is not None:
                gradient.zero_()
        if exchange is not None:
            exchange(tensors[7].new_zeros(self.job.layout.groups, 2))


def on_triton(device: torch.device) -> bool:
    return device.type == "cuda" or _settings.BACKEND == "triton"


def kernels_exist(device: torch.device, *dtypes: str) -> bool:
    if _settings.BACKEND == "reference" or device.type not in ("cpu", "cuda"):
        return False
    return _gpu.available(device) if on_triton(device) else supports(*dtypes)


def launcher_for(job: Job, device: torch.device, threads: int) -> Any:
    if job.layout.size == 0:
        return _EmptyLauncher(job, device)
    return _gpu.launcher(job, device) if on_triton(device) else CpuLauncher(job, threads)


def _dense(shape: tuple[int, ...], dtype: torch.dtype) -> tuple[Any, ...]:
    return shape, _layout.dense_strides(shape, range(len(shape))), dtype


class Passes:
    """Planned once for the shapes, strides and types of a call, and shared by all calls like it."""

    matches: Callable[..., bool]  # whether a call's tensors are like those; set by `passes_for`

    def __init__(self, norm: Norm, operands: Operands, running: Running, threads: int) -> None:
        x, weight, bias, residual, mask = operands
        self.norm, self.shape, self.dtype, self.device = norm, x.shape, x.dtype, x.device
        self.order = _layout.memory_order(norm, x.shape, x.stride())
        dense = _layout.dense_strides(x.shape, self.order)
        self.copies_x = not _layout.same_memory_order(x.shape, x.stride(), dense) or x.is_neg()
        self.strides = dense if self.copies_x else x.stride()
        # The kernels may need another order than the caller's channels last, which the output must have.
        self.output_format = _portable.memory_format(x) if self.copies_x and norm.trailing else None
        self.parameter_order = _layout.parameter_order(norm, self.order)
        parameters = [tensor for tensor in (weight, bias) if tensor is not None]
        alike = all(tensor.dtype == x.dtype for tensor in parameters)
        self.parameter_dtype = x.dtype if alike else real_dtype(x.dtype)
        self.copies_parameters = any(
            tensor.dtype != self.parameter_dtype or not tensor.is_contiguous() for tensor in parameters
        ) or self.parameter_order != tuple(sorted(self.parameter_order))
        running_dtype = real_dtype(x.dtype) if running.mean is None else running.mean.dtype
        self.job = _layout.make_job(
            norm,
            _layout.layout_of(norm, x.shape, self.order),
            (DTYPE_NAMES[x.dtype], DTYPE_NAMES[self.parameter_dtype], DTYPE_NAMES[running_dtype]),
            residual=residual is not None,
            masked=mask is not None,
            running=running.mean is not None,
        )
        self.launcher = launcher_for(self.job, x.device, threads)
        self.arranges = self.copies_x or self.copies_parameters or mask is not None
        self.copies_residual = residual is not None and not self.in_layout(residual)
        self.adds_residual, self.writes_dresidual = self.job.residual, self.job.writes_dresidual
        self.recomputes_activation = norm.activation is not None and not self.job.keeps_bits
        self.bit_bytes = self.launcher.bit_bytes
        self.parameter_shape = (
            tuple(norm.shape[axis] for axis in self.parameter_order) if norm.trailing else (x.shape[1],)
        )
        self.like_x = (tuple(x.shape), self.strides, x.dtype)
        self.like_parameter = _dense(self.parameter_shape, self.parameter_dtype)
        self.like_statistics = _dense(self.job.statistics_shape, torch.float64)
        self._ready: tuple[Callable[..., bool], Any] = lambda *tensors: False, lambda saved: ()

    def in_layout(self, tensor: Tensor) -> bool:
        strides = tensor.stride()
        same = strides == self.strides or _layout.same_memory_order(self.shape, strides, self.strides)
        return same and tensor.dtype == self.dtype and not tensor.is_neg()

    def laid_out(self, tensor: Tensor) -> Tensor:
        if self.in_layout(tensor):
            return tensor
        return tensor.new_empty_strided(self.shape, self.strides, dtype=self.dtype).copy_(tensor)

    def arrange(self, operands: Operands) -> Operands:
        """Differentiable copies of whatever the kernels cannot read as it is."""
        x, weight, bias, residual, mask = operands
        if self.copies_parameters:
            # Not by a method: PyTorch can deadlock if one records a parameter while another thread is in `apply`.
            order = self.parameter_order
            weight, bias = (
                None if tensor is None else torch.permute(tensor, order).to(self.parameter_dtype).contiguous()
                for tensor in (weight, bias)
            )
        mask = _portable.with_channel_axis(mask, x)
        if mask is not None:
            mask = mask.permute(self.order).contiguous()
        return Operands(self.laid_out(x), weight, bias, residual, mask)

    def forward(
        self, x: Tensor, weight: Any, bias: Any, residual: Any, mask: Any, running: Running, bit_bytes: int
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """y, the statistics, and the gate bits if `bit_bytes` makes room for them."""
        launcher = self.launcher
        y, statistics = launcher.empty_large(*self.like_x), launcher.empty(*self.like_statistics)
        bits = launcher.empty((bit_bytes,), (1,), torch.uint8) if bit_bytes else None
        if residual is not None and self.copies_residual:
            residual = y.copy_(residual)
        mean, variance, counter, updates, momentum, renorm, group = running
        tensors = (x, y, residual, mask, bits, weight, bias, statistics, mean, variance, counter)
        if group is None:
            launcher.forward(tensors, updates, momentum, renorm, None)
        elif self.job.sync:
            share = functools.partial(_share_moments, statistics, self.job, group)
            launcher.forward(tensors, updates, momentum, renorm, share)
        else:
            launcher.forward(tensors, False, momentum, renorm, None)
            if updates:
                _portable.update_from_all_ranks(self.job, _moments(statistics, self.job), running)
        return y, statistics, bits

    def _fits(self, parameter: Tensor | None) -> bool:
        return parameter is None or (
            parameter.dtype is self.parameter_dtype
            and parameter.shape == self.parameter_shape
            and parameter.device == self.device
            and parameter.is_contiguous()
        )

    def is_ready(self, dy: Tensor, saved: tuple[Any, ...]) -> bool:
        """Whether these are like tensors that `make_ready` found nothing wrong with."""
        matches, present = self._ready
        return matches(dy, *present(saved))

    def make_ready(self, dy: Tensor, saved: tuple[Any, ...]) -> tuple[tuple[Any, ...], bool]:
        """The saved tensors as the kernels need them, and whether dy must be copied."""
        x, weight, bias, residual, mask, *rest = saved
        if x.shape != self.shape or x.device != self.device or not (self._fits(weight) and self._fits(bias)):
            raise RuntimeError("the input or a parameter changed shape, type or device since the forward pass")
        if all(tensor is None or self.in_layout(tensor) for tensor in (dy, x, residual)):
            present = [place for place, tensor in enumerate(saved[:4]) if tensor is not None]
            # With the statistics, so that there are always several, and the getter gives a tuple.
            getter = operator.itemgetter(*present, 5)
            self._ready = _private.matcher(dy, *getter(saved)), getter
        # Hooks on saved tensors may give them back with other strides.
        residual = None if residual is None else self.laid_out(residual)
        return (self.laid_out(x), weight, bias, residual, mask, *rest), not self.in_layout(dy)

    def backward(
        self, dy: Tensor, saved: tuple[Any, ...], wants_weight: bool, wants_bias: bool, group: Any, ready: bool = False
    ) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]:
        """The gradients of x, weight, bias and residual."""
        launcher, dense = self.launcher, dy
        dx = dz = launcher.empty_large(*self.like_x)
        if not ready:
            saved, copies_dy = self.make_ready(dy, saved)
            dense = dx.copy_(dy) if copies_dy else dy
        x, weight, bias, residual, mask, statistics, bits = saved
        dweight = launcher.empty(*self.like_parameter) if wants_weight else None
        dbias = launcher.empty(*self.like_parameter) if wants_bias else None
        dresidual = dy if self.adds_residual else None
        if self.writes_dresidual:
            dresidual = dz = launcher.empty_large(*self.like_x)
        tensors = (x, dx, residual, mask, bits, weight, bias, statistics, dense, dz, dweight, dbias)
        launcher.backward(tensors, functools.partial(_share_sums, group) if group and self.job.sync else None)
        return dx, dweight, dbias, dresidual
