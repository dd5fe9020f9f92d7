"""Hands tensors to the CPU kernels."""

import ctypes
import mmap
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from normkit._cpu.plan import Plan
from normkit._layout import Job

_HUGE_PAGE = 2 << 20
_MADV_HUGEPAGE = getattr(mmap, "MADV_HUGEPAGE", None)
if _MADV_HUGEPAGE is not None:
    _madvise = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)(("madvise", ctypes.CDLL(None)))


def _empty_on_huge_pages(like: Tensor) -> Tensor:
    """Faulting in fresh memory 4 KB at a time takes several times longer than the kernel that fills it."""
    tensor = torch.empty_like(like)
    start = tensor.data_ptr()
    _madvise(start - start % mmap.PAGESIZE, tensor.nbytes, _MADV_HUGEPAGE)
    return tensor


def _freed() -> int:
    raise RuntimeError("a tensor's storage has been freed; gather sharded parameters before using the layer")


class CpuLauncher:
    def __init__(self, job: Job, threads: int) -> None:
        self.plan = Plan(job, threads)
        self.bit_bytes = self.plan.bit_bytes
        large = _MADV_HUGEPAGE is not None and job.layout.size * getattr(torch, job.dtype).itemsize >= _HUGE_PAGE
        self.empty_like: Callable[[Tensor], Tensor] = _empty_on_huge_pages if large else torch.empty_like

    def forward(
        self, tensors: tuple[Any, ...], updates: bool, momentum: float | None, renorm: Any, exchange: Any
    ) -> None:
        addresses = [0 if tensor is None else tensor.data_ptr() or _freed() for tensor in tensors]
        self.plan.forward(addresses, updates, momentum, renorm, exchange)

    def backward(self, tensors: tuple[Any, ...], exchange: Any) -> None:
        addresses = [0 if tensor is None else tensor.data_ptr() or _freed() for tensor in tensors]
        self.plan.backward(addresses, exchange and (lambda sums: exchange(torch.from_numpy(sums))))
