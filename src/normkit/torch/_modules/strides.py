"""The strides that PyTorch's norms give their output, on axes of size 1 too: later operators choose a layout by them.

The rules are those of `Normalization.cpp`, `group_norm.cpp` and `layer_norm.cpp` in PyTorch's `aten/src/ATen/native`.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from normkit._core.layout import dense_strides, inverse, same_memory_order
from normkit._core.settings import Kind
from normkit.torch._compat import private, sizes


class Arrangement(NamedTuple):
    order: tuple[int, ...]  # of the axes in memory
    strides: tuple[int, ...]
    stable: bool  # whether an activation or a sum gives these strides too, in place or not
    known: bool = True


def _arrangement(shape: Sequence[int], order: Sequence[int]) -> Arrangement:
    strides, contiguous = dense_strides(shape, order), dense_strides(shape, range(len(shape)))
    stable = strides == contiguous or not same_memory_order(shape, strides, contiguous)
    return Arrangement(tuple(order), strides, stable)


def _suggests(order: Sequence[int], shape: Sequence[int], strides: Sequence[int]) -> bool:
    """`Tensor::suggest_memory_format`, for the order of channels last."""
    least = strides[1]
    for axis in reversed(order):
        if least == 0 or strides[axis] < least or (axis == 0 and least == strides[1]):
            return False
        least = strides[axis] * shape[axis]
    return True


def _for_layout(kind: Kind, shape: Sequence[int], strides: Sequence[int], on_cpu: bool) -> Arrangement:
    rank = len(shape)
    contiguous = _arrangement(shape, range(rank))
    if strides == contiguous.strides or kind in ("layer", "instance") or (kind == "group" and not on_cpu):
        return contiguous
    last = _arrangement(shape, (0, *range(2, rank), 1)) if rank in (4, 5) else contiguous
    if kind == "batch" and on_cpu:
        for dense in (contiguous, last):
            if same_memory_order(shape, strides, dense.strides):
                return dense
    suggested = last if last is not contiguous and _suggests(last.order, shape, strides) else contiguous
    if kind == "rms" and 1 in shape:
        # A chain of elementwise operators places these axes, unless its result is copied at the end.
        steps = [stride for stride, size in zip(strides, shape, strict=True) if size > 1 and stride > 0]
        if suggested is not contiguous or steps == sorted(steps, reverse=True):
            return suggested._replace(stable=False, known=False)
    return suggested


_for_known_layout = functools.lru_cache(maxsize=1024)(_for_layout)


@private.constant_when_compiled
def _untraced(kind: Kind, shape: tuple[int, ...], strides: tuple[int, ...], on_cpu: bool) -> tuple[Any, ...]:
    """Tracing this arithmetic for each layer would slow the first call."""
    return tuple(_for_known_layout(kind, shape, strides, on_cpu))


def of_output(kind: Kind, x: Tensor, compiling: bool = False) -> Arrangement:
    """For BatchNorm on a GPU, cuDNN's."""
    if not compiling:
        return _for_known_layout(kind, x.shape, x.stride(), x.is_cpu)
    shape, strides = sizes.if_static(x.shape), sizes.if_static(x.stride())
    if shape is None or strides is None:
        return _for_layout(kind, x.shape, x.stride(), x.is_cpu)
    order, steps, stable, known = _untraced(kind, shape, strides, x.is_cpu)
    return Arrangement(order, (*steps,), stable, known)  # PyTorch 2.11 cannot compare a constant tuple with sizes


def preserved(x: Tensor) -> Arrangement:
    """That of `torch.empty_like`."""
    strides = torch.empty_like(x, device="meta").stride()
    return _arrangement(x.shape, sorted(range(x.dim()), key=lambda axis: (-strides[axis], -x.shape[axis])))


def arranged(x: Tensor, wanted: Arrangement) -> Tensor:
    ordered = x.permute(wanted.order)
    ordered = ordered.contiguous() if x.numel() > 1 else ordered.clone(memory_format=torch.contiguous_format)
    # Flattening renews the strides of axes of size 1.
    return ordered.view(-1).view(ordered.shape).permute(inverse(wanted.order))
