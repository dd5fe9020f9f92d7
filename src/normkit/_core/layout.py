"""Every norm as one view of memory: (blocks, rows, groups, members, span).

Statistics are per (block, group) and reduce rows, members and span. Gamma and beta are per
(group, member). A mask is per (block, row, span). Shapes here have the channel on axis 1.
"""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

from normkit._core.settings import Norm

# Planes of the float64 statistics that a forward pass leaves for its backward pass. The last three
# exist only where `Job.extended`; x_hat is corrected to `x_hat * GAIN + OFFSET`.
MEAN, VARIANCE, COUNT, GAIN, OFFSET = range(5)
ITEM_SIZES = {"float64": 8, "float32": 4, "bfloat16": 2, "float16": 2}


class Layout(NamedTuple):
    blocks: int
    rows: int
    groups: int
    members: int
    span: int
    extra_rows: int = 0  # what the last block has beyond `rows`: a ghost batch's remainder

    @property
    def channels(self) -> int:
        return self.groups * self.members

    @property
    def statistics(self) -> int:
        return self.blocks * self.groups

    @property
    def total_rows(self) -> int:
        return self.blocks * self.rows + self.extra_rows

    @property
    def size(self) -> int:
        return self.total_rows * self.channels * self.span


class Window(NamedTuple):
    """Max pooling of channels-last images."""

    images: int
    channels: int
    height: int
    width: int
    pooled_height: int
    pooled_width: int
    size: int
    stride: int
    padding: int


def samples_per_block(norm: Norm, batch: int) -> int:
    if norm.from_running:
        return batch // norm.sets
    return min(norm.ghost_size or batch, batch) if norm.kind == "batch" else 1


def layout_of(norm: Norm, shape: Sequence[int], order: Sequence[int]) -> Layout:
    """The view of a dense, non-empty array whose axes lie in memory in `order`, outermost first."""
    if norm.trailing:
        return Layout(prod(list(shape[: len(shape) - len(norm.shape)])), 1, 1, prod(norm.shape), 1)
    place = order.index(1)
    outer = prod([shape[axis] for axis in order[:place]])
    span = prod([shape[axis] for axis in order[place + 1 :]])
    groups = norm.groups if norm.kind == "group" else shape[1]
    samples = samples_per_block(norm, shape[0])
    if samples == shape[0]:
        return Layout(1, outer, groups, shape[1] // groups, span)
    blocks, rows = shape[0] // samples, outer // shape[0] * samples
    return Layout(blocks, rows, groups, shape[1] // groups, span, outer - blocks * rows)


def inverse(order: Sequence[int]) -> tuple[int, ...]:
    return tuple([order.index(axis) for axis in range(len(order))])


def dense_strides(shape: Sequence[int], order: Sequence[int]) -> tuple[int, ...]:
    strides, step = [0] * len(shape), 1
    for axis in reversed(order):
        strides[axis] = step
        step *= shape[axis]
    return tuple(strides)


def same_memory_order(shape: Sequence[int], strides: Sequence[int], other: Sequence[int]) -> bool:
    return all(size == 1 or a == b for size, a, b in zip(shape, strides, other, strict=True))


def memory_order(norm: Norm, shape: Sequence[int], strides: Sequence[int]) -> tuple[int, ...]:
    """The order of axes to compute in: the input's own, wherever the view above can express it."""
    natural = tuple(range(len(shape)))
    steps = [abs(stride) for stride, size in zip(strides, shape, strict=True) if size > 1]
    if 0 in steps or steps == sorted(steps, reverse=True):
        return natural
    order = tuple(sorted(natural, key=lambda axis: (shape[axis] > 1, -abs(strides[axis]))))
    moving = [axis for axis in order if shape[axis] > 1]
    if norm.trailing:
        leading = [axis for axis in natural[: len(shape) - len(norm.shape)] if shape[axis] > 1]
        return order if moving[: len(leading)] == leading else natural
    if samples_per_block(norm, shape[0]) < shape[0]:
        return (0, *(axis for axis in order if axis != 0))
    return order


def parameter_order(norm: Norm, order: Sequence[int]) -> tuple[int, ...]:
    """The order in which gamma's axes meet the input's memory."""
    first = len(order) - len(norm.shape)
    own = [axis - first for axis in order if axis >= first] if norm.trailing else [0]
    return tuple(own) if norm.sets == 1 else (0, *[axis + 1 for axis in own])


def parameter_shape(norm: Norm, shape: Sequence[int]) -> tuple[int, ...]:
    each = norm.shape if norm.trailing else (shape[1],)
    return each if norm.sets == 1 else (norm.sets, *each)
