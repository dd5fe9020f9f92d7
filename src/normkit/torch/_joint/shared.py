"""What the joint steps have in common."""

import functools
from typing import Any

import torch
from torch import Tensor

from normkit import _gpu, _layout, _private
from normkit._layout import Job, Layout
from normkit._settings import Norm
from normkit.torch._joint import cpu
from normkit.torch._operands import DTYPE_NAMES, Running, real_dtype
from normkit.torch._passes import launcher_for, on_triton

_launcher = functools.lru_cache(maxsize=512)(launcher_for)


def back_end(x: Tensor) -> Any:
    """The module that has `Pointwise`, `choose` and `spread` for x's device."""
    return _gpu.joint_steps() if on_triton(x.device) else cpu


def planned(
    norm: Norm, layout: Layout, like: Tensor, running: Running, residual: bool = False, forgets_input: bool = False
) -> tuple[Job, Any]:
    """A job with parameters in the type of the arithmetic, and its launcher."""
    real = real_dtype(like.dtype)
    dtypes = (
        DTYPE_NAMES[like.dtype],
        DTYPE_NAMES[real],
        DTYPE_NAMES[real if running.mean is None else running.mean.dtype],
    )
    job = _layout.make_job(norm, layout, dtypes, residual=residual, masked=False, running=False)
    job = job._replace(forgets_input=forgets_input)
    return job, _launcher(job, like.device, torch.get_num_threads())


def channels_last(tensor: Tensor) -> Tensor:
    """Gradients come in any layout, and so may what hooks on saved tensors give back."""
    return tensor.resolve_neg().contiguous(memory_format=torch.channels_last)


def rows_of(x: Tensor) -> Tensor:
    return channels_last(x).permute(0, 2, 3, 1).view(-1, x.shape[1])


def image_like(x: Tensor, channels: int = 0, size: tuple[int, ...] = ()) -> tuple[Any, ...]:
    """The shape, strides and type of a channels-last tensor that differs from x as given."""
    shape = (len(x), channels or x.shape[1], *(size or x.shape[2:]))
    return shape, _layout.dense_strides(shape, (0, 2, 3, 1)), x.dtype


def kernels_can_read(dy: Tensor) -> bool:
    """False where the backward pass is itself differentiated, or batched."""
    return not torch.is_grad_enabled() and _private.has_memory(dy)
