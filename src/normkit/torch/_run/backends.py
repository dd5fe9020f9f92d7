"""Which back end serves a device, and where its buffers come from."""

import ctypes
import mmap
from collections.abc import Callable

import torch
from torch import Tensor

from normkit._backends import reference, triton
from normkit._backends.cpu.plan import CpuBackend
from normkit._backends.cpu.threads import OpenMPTeam, Team, own_team
from normkit._core import settings
from normkit._core.backend import Backend
from normkit.torch._compat import private

type Allocate = Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], Tensor]  # (shape, strides, dtype)

_HUGE_PAGE = 2 << 20
_MADV_HUGEPAGE = getattr(mmap, "MADV_HUGEPAGE", None)
if _MADV_HUGEPAGE is not None:
    _madvise = ctypes.CDLL(None).madvise
    _madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)


def _pytorchs_team() -> Team:
    try:
        return OpenMPTeam(private.library_path())
    except (AttributeError, OSError):
        return own_team


CPU = CpuBackend(address=Tensor.data_ptr, from_numpy=torch.from_numpy, team=_pytorchs_team())
REFERENCE = reference.for_tensors(torch)


def on_triton(device: torch.device) -> bool:
    return settings.BACKEND == "triton" or device.type == "cuda"


def backend_for(device: torch.device) -> Backend[Tensor] | None:
    """None where no kernels run."""
    kind = device.type
    if settings.BACKEND == "reference" or kind not in ("cpu", "cuda"):
        return None
    return CPU if kind == "cpu" and settings.BACKEND == "auto" else triton.backend(device)


def sizer(device: torch.device) -> Backend[Tensor]:
    """Who gives the sizes of buffers, which must be the same should the formulas serve in the kernels' place."""
    return backend_for(device) or REFERENCE


def _empty_on_huge_pages(shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Faulting in fresh memory 4 KB at a time takes several times longer than the kernel that fills it."""
    tensor = private.empty_on_cpu(shape, strides, dtype)
    start = tensor.data_ptr()
    _madvise(start - start % mmap.PAGESIZE, tensor.nbytes, _MADV_HUGEPAGE)
    return tensor


def allocator(backend: Backend[Tensor] | None, device: torch.device, nbytes: int = 0) -> Allocate:
    if backend is CPU:
        return _empty_on_huge_pages if nbytes >= _HUGE_PAGE and _MADV_HUGEPAGE is not None else private.empty_on_cpu
    # A dispatch mode must see the formulas' buffers being made.
    return private.empty_on(device) if backend is REFERENCE else private.quick_empty_on(device)
