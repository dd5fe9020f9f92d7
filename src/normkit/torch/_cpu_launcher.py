"""Hands tensors to the CPU kernels."""

import ctypes
import mmap
from typing import Any

import torch
from torch import Tensor

from normkit import _private
from normkit._cpu.plan import Plan
from normkit._layout import Job
from normkit.torch._operands import Running

_HUGE_PAGE = 2 << 20
_MADV_HUGEPAGE = getattr(mmap, "MADV_HUGEPAGE", None)
if _MADV_HUGEPAGE is not None:
    _madvise = ctypes.CDLL(None).madvise
    _madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)


def _empty_on_huge_pages(shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Faulting in fresh memory 4 KB at a time takes several times longer than the kernel that fills it."""
    tensor = _private.empty_on_cpu(shape, strides, dtype)
    start = tensor.data_ptr()
    _madvise(start - start % mmap.PAGESIZE, tensor.nbytes, _MADV_HUGEPAGE)
    return tensor


def _freed() -> int:
    raise RuntimeError("a tensor's storage has been freed; gather sharded parameters before using the layer")


def address_of(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr() or _freed()


class CpuLauncher:
    """The addresses are spelled out, because on small inputs a loop over them costs more than the kernel."""

    def __init__(self, job: Job, threads: int) -> None:
        self.plan = Plan(job, threads)
        self.bit_bytes = self.plan.bit_bytes
        large = _MADV_HUGEPAGE is not None and job.layout.size * getattr(torch, job.dtype).itemsize >= _HUGE_PAGE
        self.empty = _private.empty_on_cpu
        self.empty_large = _empty_on_huge_pages if large else self.empty

    def forward(self, tensors: tuple[Any, ...], updates: bool, momentum: Any, renorm: Any, exchange: Any) -> None:
        x, y, residual, mask, bits, weight, bias, statistics, mean, variance, counter = tensors
        addresses = (
            x.data_ptr() or _freed(),
            y.data_ptr(),
            0 if residual is None else residual.data_ptr() or _freed(),
            0 if mask is None else mask.data_ptr() or _freed(),
            0 if bits is None else bits.data_ptr(),
            0 if weight is None else weight.data_ptr() or _freed(),
            0 if bias is None else bias.data_ptr() or _freed(),
            statistics.data_ptr(),
            0 if mean is None else mean.data_ptr() or _freed(),
            0 if variance is None else variance.data_ptr() or _freed(),
            0 if counter is None else counter.data_ptr(),
        )
        self.plan.forward(addresses, updates, momentum, renorm, exchange)

    def track(self, x: Tensor | None, statistics: Tensor, running: Running) -> None:
        """Update the running statistics, from the moments of x or from those given."""
        tensors = (x, *[None] * 6, statistics, *running[:3])
        self.plan.track(tuple(map(address_of, tensors)), x is not None, running.updates, running.momentum)

    def backward(self, tensors: tuple[Any, ...], exchange: Any) -> None:
        x, dx, residual, mask, bits, weight, bias, statistics, dy, dz, dweight, dbias = tensors
        addresses = (
            x.data_ptr() or _freed(),
            dx.data_ptr(),
            0 if residual is None else residual.data_ptr() or _freed(),
            0 if mask is None else mask.data_ptr() or _freed(),
            0 if bits is None else bits.data_ptr(),
            0 if weight is None else weight.data_ptr() or _freed(),
            0 if bias is None else bias.data_ptr() or _freed(),
            statistics.data_ptr(),
            dy.data_ptr() or _freed(),
            dz.data_ptr(),
            0 if dweight is None else dweight.data_ptr(),
            0 if dbias is None else dbias.data_ptr(),
        )
        self.plan.backward(addresses, exchange and (lambda sums: exchange(torch.from_numpy(sums))))
