"""What the compiler knows of a tensor's sizes. Its module takes long to import, so only a trace does."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor


def if_static(sizes: Sequence[int]) -> tuple[Any, ...] | None:
    """As plain numbers, unless the compiler lets one of them vary."""
    from torch.fx.experimental.symbolic_shapes import guard_scalar, has_static_value

    return tuple([guard_scalar(size) for size in sizes]) if has_static_value(sum(sizes)) else None


def has_unknown_size(x: Tensor) -> bool:
    """Whether one depends on data, as after `x[mask]`, so that the compiler cannot test it."""
    from torch.fx.experimental.symbolic_shapes import guard_or_false, has_static_value

    return not (has_static_value(x.numel()) or all([has_static_value(n) or guard_or_false(n > 1) for n in x.shape]))  # noqa: C419
