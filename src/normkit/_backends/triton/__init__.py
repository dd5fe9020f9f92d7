"""Triton kernels. Start at `admission.py`. Triton is imported when the first tensor on a GPU arrives."""

import functools
import importlib.util
from typing import TYPE_CHECKING

import torch

from normkit._core.backend import warn_once

if TYPE_CHECKING:
    from normkit._backends.triton.admission import TritonBackend


@functools.cache
def backend(device: torch.device) -> "TritonBackend | None":
    """None where Triton is not installed, or cannot serve this device."""
    if importlib.util.find_spec("triton") is None:
        return None
    try:
        from normkit._backends.triton import runtime
        from normkit._backends.triton.admission import TritonBackend
    except Exception as error:
        warn_once("triton", f"this Triton cannot load the kernels ({error!r}); PyTorch's operators serve instead")
        return None
    return TritonBackend(device) if runtime.serves(device) else None
