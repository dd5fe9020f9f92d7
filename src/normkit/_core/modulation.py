"""How modulation, and PReLU's slope, become parameters that kernels read.

(x_hat * gamma + beta) * factor + shift is x_hat * (gamma * factor) + (beta * factor + shift). So wherever the factor
and the shift are constant over a sample, or over a run of rows, each such part gets its own set of gamma and beta.
"""

from collections.abc import Iterable, Sequence
from math import prod
from typing import NamedTuple

from normkit._core.activations import Values
from normkit._core.call import Modulation
from normkit._core.settings import Norm

_FEWEST_ROWS_A_SET = 8  # or summing a set's gradients costs more than writing each row's


class Sets(NamedTuple):
    number: int
    spread: tuple[int, ...]  # their shape, with x's rank
    stored: tuple[int, ...]  # their shape in a call


def check_modulation(shape: Sequence[int], **given: Values) -> None:
    for name, values in given.items():
        sizes = () if values is None else tuple(values.shape)
        if len(sizes) > len(shape) or any([a not in (1, b) for a, b in zip(sizes[::-1], shape[::-1], strict=False)]):  # noqa: C419
            raise ValueError(
                f"{name} of shape {sizes} does not broadcast to the input's shape {tuple(shape)}. "
                f"Give it size 1 on each axis that it is shared along, as with {name}[:, None]"
            )


def check_slope(shape: Sequence[int], slope: Sequence[int]) -> None:
    channels = shape[1] if len(shape) > 1 else 1
    if tuple(slope) not in ((), (1,), (channels,)):
        raise ValueError(
            f"negative_slope must have one value, or one for each of the {channels} channels on axis 1 of the "
            f"input's shape {tuple(shape)}; got shape {tuple(slope)}"
        )


def along_channels(values: Values, rank: int) -> Values:
    """One value, or one for each entry of axis 1."""
    return values.reshape((-1, *[1] * (rank - 2)) if rank > 1 else ())


def scaling(activation: str | None, negative_slope: float) -> Norm:
    """With a mean of 0 and a variance of 1, it runs a norm's last steps on their own."""
    return Norm("batch", 0.0, activation, negative_slope, from_running=True)


def sets_for(norm: Norm, shape: Sequence[int], others: Iterable[Sequence[int]], has_slope: bool) -> Sets | None:
    """For arrays of the `others` shapes. None if they vary where gamma cannot, or kernels cannot run the sets."""
    if 0 in shape:
        return None
    rank = len(shape)
    varying = [rank - len(other) + axis for other in others for axis, size in enumerate(other) if size != 1]
    if not norm.trailing:
        # Sets are blocks, which one batch's statistics would span.
        if any(axis > 1 or (axis == 0 and norm.kind == "batch" and not norm.from_running) for axis in varying):
            return None
        count, each, spread = shape[0] if 0 in varying else 1, (shape[1],), (shape[1], *[1] * (rank - 2))
        return Sets(count, (count, *spread), (count, *each) if count > 1 else each)
    leading = rank - len(norm.shape)
    end = max([axis + 1 for axis in varying if axis < leading], default=0)
    end = leading if end and prod(shape[end:leading]) < _FEWEST_ROWS_A_SET else end
    count = prod(shape[:end])
    spread = (*shape[:end], *[1] * (leading - end), *norm.shape)
    if prod(norm.shape) == 1 or (has_slope and count > 1):
        return None
    return Sets(count, spread, (count, *norm.shape) if count > 1 else norm.shape)


def modulated(gamma: Values, beta: Values, modulation: Modulation[Values]) -> tuple[Values, Values]:
    """Any of the four may be None. Gamma and beta must broadcast against x."""
    factor, shift = modulation
    if factor is not None:
        gamma, beta = factor if gamma is None else gamma * factor, None if beta is None else beta * factor
    return gamma, beta if shift is None else shift if beta is None else beta + shift
