"""Whether an operand can be fused with a deferred norm: the result must have the norm's own shape, type and strides."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from normkit._core.layout import dense_strides
from normkit.torch._compat import private
from normkit.torch._convert.conversion import Value
from normkit.torch._convert.deferring import Deferred
from normkit.torch._modules import stock, strides
from normkit.torch._run.checks import DTYPE_NAMES, autocasting


def _output(deferred: Deferred) -> tuple[Any, ...]:
    x = deferred.x
    return deferred.like or (x.shape, x.stride(), x.dtype, x.device)


def residual(deferred: Deferred, other: Value) -> bool:
    if type(other) is not Tensor:
        return False
    shape, steps, dtype, device = _output(deferred)
    return tuple(other.shape) == tuple(shape) and (other.stride(), other.dtype, other.device) == (steps, dtype, device)


def terms(left: Value, right: Value) -> bool:
    """Of a sum that a norm could take."""
    if not (stock.is_ordinary(left) and stock.is_ordinary(right) and left.dtype in DTYPE_NAMES and left.dim() > 1):
        return False
    steps = left.stride()
    alike = (left.shape, steps, left.dtype, left.device) == (right.shape, right.stride(), right.dtype, right.device)
    return alike and steps == strides.of_output("layer", left).strides


@functools.lru_cache(maxsize=1024)
def _keeps_strides(
    shape: Sequence[int], steps: tuple[int, ...], other_shape: Sequence[int], other_steps: tuple[int, ...], first: bool
) -> bool:
    """PyTorch orders a result's axes by comparing its operands' strides, so tiny ones in the same order tell."""
    if len(other_shape) > len(shape) or any(
        a not in (1, b) for a, b in zip(other_shape[::-1], shape[::-1], strict=False)
    ):
        return False
    order = sorted(range(len(shape)), key=lambda axis: (-steps[axis], -shape[axis]))
    if steps != dense_strides(shape, order):
        return False
    small, ranks = [min(size, 2) for size in shape], sorted({0, *other_steps})
    ours = torch.empty_strided(small, dense_strides(small, order), device="cpu")
    other = torch.empty_strided(
        [min(size, 2) for size in other_shape], list(map(ranks.index, other_steps)), device="cpu"
    )
    return (ours + other if first else other + ours).stride() == ours.stride()


def _broadcasts(deferred: Deferred, other: Value, first: bool) -> bool:
    """`first` says that the norm is the left operand."""
    shape, steps, dtype, device = _output(deferred)
    if not (isinstance(other, Tensor) and other.dtype is dtype and other.device == device):
        return False
    # Joining gamma and beta to one of the input's size would cost more than it saves.
    if other.numel() * 8 > shape.numel() and any(t is not None for t in private.named_tensors(deferred.owner).values()):
        return False
    return _keeps_strides(shape, steps, other.shape, other.stride(), first)


factor = _broadcasts


def shift(deferred: Deferred, other: Value, first: bool) -> bool:
    return (deferred.modulation is None or deferred.modulation.shift is None) and _broadcasts(deferred, other, first)


def slope(deferred: Deferred, weight: Tensor) -> bool:
    """PReLU's. Under autocast it gives the lower precision."""
    shape, _, dtype, device = _output(deferred)
    if not deferred.takes_more or type(weight) not in (Tensor, nn.Parameter) or weight.device != device:
        return False
    wanted = torch.get_autocast_dtype(device.type) if autocasting(weight) and weight.itemsize <= 4 else weight.dtype
    one_sample = isinstance(deferred.owner, private.InstanceNormBase) and private.is_one_sample(
        deferred.owner, deferred.x
    )
    return dtype is wanted and (
        weight.shape == (1,) or (weight.shape == shape[1:2] and len(shape) > 1 and not one_sample)
    )
