"""Every norm as one view of memory: (blocks, rows, groups, members, span).

Statistics are per (block, group) and reduce rows, members and span. Gamma and beta are per
(group, member). A mask is per (block, row, span). Shapes here have the channel on axis 1.
"""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

from normkit._settings import GATED_ACTIVATIONS, Norm

# Planes of the float64 statistics that a forward pass leaves for its backward pass. The last three
# exist only where `Job.extended`; x_hat is corrected to `x_hat * GAIN + OFFSET`.
MEAN, VARIANCE, COUNT, GAIN, OFFSET = range(5)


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


class Job(NamedTuple):
    """All that a back end needs to plan a call. Types are names, such as "bfloat16"."""

    layout: Layout
    dtype: str
    parameter_dtype: str
    running_dtype: str
    eps: float
    centred: bool
    fixed: bool
    activation: str | None
    negative_slope: float
    residual: bool
    masked: bool
    unbiased: bool
    averaged: bool  # running statistics take the average over blocks, not their pooled moments
    renorm: bool
    single_uses_running: bool
    sync: bool
    forgets_input: bool = False  # the backward pass is not given x

    @property
    def extended(self) -> bool:
        return self.masked or self.sync or self.renorm or self.single_uses_running

    @property
    def by_rows(self) -> bool:
        """Whether each statistic is one contiguous row, along which gamma runs."""
        layout = self.layout
        one_row = layout.rows == layout.groups == layout.span == 1 and not layout.extra_rows
        return one_row and not (self.extended or self.fixed) and (layout.members > 1 or not self.centred)

    @property
    def statistics_shape(self) -> tuple[int, int, int]:
        return 5 if self.extended else 2, self.layout.blocks, self.layout.groups

    @property
    def keeps_bits(self) -> bool:
        """Whether the forward pass records the activation's gate, to spare saving the residual or x."""
        return (self.residual or self.forgets_input) and self.activation in GATED_ACTIVATIONS

    @property
    def keeps_residual(self) -> bool:
        return self.residual and self.activation is not None and not self.keeps_bits

    @property
    def writes_dresidual(self) -> bool:
        """Without an activation or a mask, the residual's gradient is dy itself."""
        return self.residual and (self.activation is not None or self.masked)


def make_job(
    norm: Norm, layout: Layout, dtypes: tuple[str, str, str], *, residual: bool, masked: bool, running: bool
) -> Job:
    may_be_single = masked or norm.sync or layout.rows * layout.span == 1
    return Job(
        layout,
        *dtypes,
        eps=float(norm.eps),
        centred=norm.kind != "rms",
        fixed=norm.fixed,
        activation=norm.activation,
        negative_slope=float(norm.negative_slope) if norm.activation == "leaky_relu" else 0.0,
        residual=residual,
        masked=masked,
        unbiased=norm.unbiased,
        averaged=norm.kind == "instance",
        renorm=norm.renorm,
        single_uses_running=norm.kind == "batch" and running and not norm.fixed and may_be_single,
        sync=norm.sync,
    )


def samples_per_block(norm: Norm, batch: int) -> int:
    if norm.fixed:
        return batch
    return min(norm.ghost_size or batch, batch) if norm.kind == "batch" else 1


def layout_of(norm: Norm, shape: Sequence[int], order: Sequence[int]) -> Layout:
    """The view of a dense, non-empty array whose axes lie in memory in `order`, outermost first."""
    if norm.trailing:
        return Layout(prod(list(shape[: len(shape) - len(norm.shape)])), 1, 1, prod(norm.shape), 1)
    place = list(order).index(1)
    outer = prod([shape[axis] for axis in order[:place]])
    span = prod([shape[axis] for axis in order[place + 1 :]])
    groups = norm.groups if norm.kind == "group" else shape[1]
    samples = samples_per_block(norm, shape[0])
    if samples == shape[0]:
        return Layout(1, outer, groups, shape[1] // groups, span)
    blocks, rows = shape[0] // samples, outer // shape[0] * samples
    return Layout(blocks, rows, groups, shape[1] // groups, span, outer - blocks * rows)


def inverse(order: Sequence[int]) -> tuple[int, ...]:
    return tuple([list(order).index(axis) for axis in range(len(order))])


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


def check_values_per_statistic(norm: Norm, shape: Sequence[int], masked: bool) -> None:
    """Refuse batch statistics of one value, where PyTorch does."""
    if norm.fixed or masked or norm.sync or norm.trailing:
        return
    positions = prod(list(shape[2:]))
    if norm.kind == "instance" and positions == 1:
        raise ValueError(
            f"Expected more than 1 spatial element when training, got input size {tuple(shape)}. "
            "Use group or layer norm on inputs this small"
        )
    if norm.kind == "group" and shape[0] * (shape[1] // norm.groups) * positions == 1:
        raise ValueError(f"Expected more than 1 value per channel when training, got input size {tuple(shape)}")
    if norm.kind == "batch" and not norm.allow_single and samples_per_block(norm, shape[0]) * positions == 1:
        ghost = f" and ghost_size={norm.ghost_size}" if norm.ghost_size else ""
        raise ValueError(
            f"Expected more than 1 value per channel when training, got input size {tuple(shape)}{ghost}. "
            "Use a larger batch, call eval(), or set allow_single=True"
        )


def check_mask_shape(norm: Norm, shape: Sequence[int], mask: Sequence[int]) -> None:
    if norm.trailing:
        raise ValueError(f"{norm.kind} norm takes no mask: each position has statistics of its own")
    if tuple(mask) != (shape[0], *shape[2:]) and tuple(mask) != (shape[0], 1, *shape[2:]):
        raise ValueError(
            f"mask must have the input's shape without its channel axis, {(shape[0], *shape[2:])}, "
            f"or with size 1 there; got {tuple(mask)}"
        )


def check_trailing_shape(norm: Norm, shape: Sequence[int], error: type[Exception]) -> None:
    if not norm.shape or tuple(shape[-len(norm.shape) :]) != norm.shape:
        raise error(
            f"Given normalized_shape={list(norm.shape)}, expected input with shape "
            f"[*, {', '.join([str(size) for size in norm.shape])}], but got input of size {list(shape)}"
        )


def parameter_order(norm: Norm, order: Sequence[int]) -> tuple[int, ...]:
    """The order in which gamma's axes meet the input's memory."""
    if not norm.trailing:
        return (0,)
    first = len(order) - len(norm.shape)
    return tuple([axis - first for axis in order if axis >= first])
