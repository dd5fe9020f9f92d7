"""Triton kernels. Start at `plan.py`. Triton is imported when the first tensor on a GPU arrives."""

import functools
import importlib.util

import torch
from torch import Tensor

from normkit._core.backend import Backend, JointBackend, warn_once


@functools.cache
def backend(device: torch.device) -> Backend[Tensor] | None:
    """None where Triton is not installed, or cannot serve this device."""
    if importlib.util.find_spec("triton") is None:
        return None
    try:
        from normkit._backends.triton import plan, runtime
    except Exception as error:
        warn_once("triton", f"this Triton cannot load the kernels ({error!r}); PyTorch's operators serve instead")
        return None
    return plan.TritonBackend(device) if runtime.usable(device) else None


def joint_backend(device: torch.device) -> JointBackend[Tensor]:
    from normkit._backends.triton.joint import TritonJointBackend

    return TritonJointBackend(device)
