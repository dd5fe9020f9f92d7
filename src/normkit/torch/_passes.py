"""A call's two passes on a back end's kernels: allocation, layout copies and the exchange between ranks."""

import functools
from typing import Any

import torch
from torch import Tensor

from normkit import _gpu, _layout, _settings
from normkit._cpu.plan import supports
from normkit._formulas import Moments
from normkit._layout import COUNT, MEAN, VARIANCE, Job
from normkit._settings import Norm
from normkit.torch import _portable, _private
from normkit.torch._cpu_launcher import CpuLauncher
from normkit.torch._operands import DTYPE_NAMES, Operands, Running, autocasting, check_call, real_dtype

MOST_BIT_SLACK = 4096  # bytes that a back end may need beyond one bit an element
_MOST_PLANS = 2048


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
    empty_like = staticmethod(torch.empty_like)

    def __init__(self, job: Job) -> None:
        self.job = job

    def forward(self, tensors: tuple[Any, ...], updates: bool, momentum: Any, renorm: Any, exchange: Any) -> None:
        statistics = tensors[7].zero_()
        if exchange is not None:
            exchange()
        if updates:
            _portable.update_running(self.job, _moments(statistics, self.job), Running(*tensors[8:], True, momentum))  # type: ignore[call-arg]

    def backward(self, tensors: tuple[Any, ...], exchange: Any) -> None:
        statistics, *gradients = tensors[9:]
        for gradient in gradients:
            if gradient is not None:
                gradient.zero_()
        if exchange is not None:
            exchange(statistics.new_zeros(self.job.layout.groups, 2))


def kernels_exist(device: torch.device, *dtypes: str) -> bool:
    if _settings.BACKEND == "reference" or device.type not in ("cpu", "cuda"):
        return False
    if device.type == "cuda" or _settings.BACKEND == "triton":
        return _gpu.available(device)
    return supports(*dtypes)


def _launcher(job: Job, device: torch.device, threads: int) -> Any:
    if job.layout.size == 0:
        return _EmptyLauncher(job)
    if device.type == "cuda" or _settings.BACKEND == "triton":
        return _gpu.launcher(job, device)
    return CpuLauncher(job, threads)


class Passes:
    """Planned once for the shapes, strides and types of a call, and shared by all calls like it."""

    def __init__(self, norm: Norm, operands: Operands, running: Running, threads: int) -> None:
        x, weight, bias, residual, mask = operands
        self.norm, self.shape, self.dtype, self.device = norm, x.shape, x.dtype, x.device
        self.order = _layout.memory_order(norm, x.shape, x.stride())
        dense = _layout.dense_strides(x.shape, self.order)
        self.copies_x = not _layout.same_memory_order(x.shape, x.stride(), dense) or x.is_neg()
        self.strides = dense if self.copies_x else x.stride()
        self.parameter_order = _layout.parameter_order(norm, self.order)
        parameters = [tensor for tensor in (weight, bias) if tensor is not None]
        alike = all(tensor.dtype == x.dtype for tensor in parameters)
        self.parameter_dtype = x.dtype if alike else real_dtype(x.dtype)
        self.copies_parameters = any(
            tensor.dtype != self.parameter_dtype or not tensor.permute(self.parameter_order).is_contiguous()
            for tensor in parameters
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
        self.launcher = _launcher(self.job, x.device, threads)
        self.arranges = self.copies_x or self.copies_parameters or mask is not None
        self.keeps_bits, self.writes_dresidual = self.job.keeps_bits, self.job.writes_dresidual
        self.recomputes_activation = norm.activation is not None and not self.keeps_bits
        self.statistics_shape = self.job.statistics_shape
        self.parameter_shape = torch.Size(
            [norm.shape[axis] for axis in self.parameter_order] if norm.trailing else [x.shape[1]]
        )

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
            weight, bias = (
                None if tensor is None else tensor.permute(self.parameter_order).to(self.parameter_dtype).contiguous()
                for tensor in (weight, bias)
            )
        mask = _portable.with_channel_axis(mask, x)
        if mask is not None:
            mask = mask.permute(self.order).contiguous()
        return Operands(self.laid_out(x), weight, bias, residual, mask)

    def forward(
        self, x: Tensor, weight: Any, bias: Any, residual: Any, mask: Any, running: Running, for_backward: bool, bit_bytes: int = 0
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """y, the statistics and the gate bits."""
        launcher = self.launcher
        y, statistics, bits = launcher.empty_like(x), x.new_empty(self.statistics_shape, dtype=torch.float64), None
        if residual is not None:
            if not self.in_layout(residual):
                residual = y.copy_(residual)
            if for_backward and self.keeps_bits:
                bits = x.new_empty(max(bit_bytes, launcher.bit_bytes), dtype=torch.uint8)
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

    def backward(
        self, dy: Tensor, saved: tuple[Any, ...], wants_weight: bool, wants_bias: bool, group: Any
    ) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]:
        """The gradients of x, weight, bias and residual."""
        x, weight, bias, residual, mask, statistics, bits = saved
        launcher = self.launcher
        if x.shape != self.shape or not (self._fits(weight) and self._fits(bias)):
            raise RuntimeError("the input or a parameter changed shape, type or device since the forward pass")
        # Hooks on saved tensors may give them back with other strides.
        x = self.laid_out(x)
        residual = None if residual is None else self.laid_out(residual)
        dx = launcher.empty_like(x)
        dweight = torch.empty_like(weight) if wants_weight else None
        dbias = None
        if wants_bias:
            dbias = x.new_empty(self.parameter_shape, dtype=self.parameter_dtype) if weight is None else torch.empty_like(weight)
        dresidual = launcher.empty_like(x) if self.writes_dresidual else None
        dense = dy if self.in_layout(dy) else dx.copy_(dy)
        tensors = (x, dense, dx, residual, dresidual, mask, bits, weight, bias, statistics, dweight, dbias)
        launcher.backward(tensors, functools.partial(_share_sums, group) if self.job.sync else None)
        return dx, dweight, dbias, dy if dresidual is None and self.job.residual else dresidual


def _plan(norm: Norm, operands: Operands, running: Running, threads: int) -> Passes | None:
    check_call(norm, operands, running)
    x, mean, variance, counter = operands.x, *running[:3]
    tensors = [tensor for tensor in (*operands, mean, variance, counter) if tensor is not None]
    if any(type(tensor) not in (Tensor, torch.nn.Parameter) or tensor.device != x.device for tensor in tensors):
        return None
    if x.dtype.itemsize == 2 and autocasting(x) and _private.autocast_widens(norm.kind, x.device.type):
        return None
    if operands.residual is not None and operands.residual.dtype != x.dtype:
        return None
    if counter is not None and (counter.dtype != torch.int64 or counter.numel() != 1):
        return None
    dtypes = [DTYPE_NAMES[x.dtype]]
    if mean is not None and variance is not None:
        if mean.dtype != variance.dtype or not (mean.is_contiguous() and variance.is_contiguous()):
            return None
        dtypes.append(DTYPE_NAMES[mean.dtype])
    if (x.numel() == 0 and running.group is None) or not kernels_exist(x.device, *dtypes):
        return None
    return Passes(norm, operands, running, threads)


_plans: dict[tuple[Any, ...], Passes | None] = {}


def passes_for(norm: Norm, operands: Operands, running: Running, threads: int = 0) -> Passes | None:
    """Check a call, and plan it if kernels can run it. Kernels trust this, so the key omits nothing."""
    threads = threads or torch.get_num_threads()
    try:
        described = [t if t is None else (type(t), t.shape, t.stride(), t.dtype, t.device) for t in operands + running[:3]]  # type: ignore[union-attr]
        key = (norm, threads, running.group is None, _private.any_autocast() and autocasting(operands.x), *described)
        return _plans[key]
    except KeyError:
        pass
    except (AttributeError, RuntimeError, TypeError):
        return None  # not dense tensors, or not valid settings: the checks will say which
    if len(_plans) >= _MOST_PLANS:
        _plans.clear()
    passes = _plans[key] = _plan(norm, operands, running, threads)
    return passes
