"""The checks on an input's shape that both interfaces share."""

from collections.abc import Sequence
from math import prod

from normkit._core.layout import samples_per_block
from normkit._core.settings import Norm


def check_values_per_statistic(norm: Norm, shape: Sequence[int], masked: bool) -> None:
    """Refuse batch statistics of one value, where PyTorch does."""
    if norm.from_running or masked or norm.trailing:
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
