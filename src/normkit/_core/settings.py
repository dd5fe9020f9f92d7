"""The settings of a call, and the checks on them that both interfaces share."""

import math
import os
from collections.abc import Callable
from numbers import Integral, Real
from typing import Any, Literal, NamedTuple, TypeGuard

from normkit._core.activations import ACTIVATIONS, DEFAULT_SLOPE

Kind = Literal["batch", "instance", "group", "layer", "rms"]


class Norm(NamedTuple):
    """The settings that a plan depends on."""

    kind: Kind
    eps: float
    activation: str | None = None
    negative_slope: float = DEFAULT_SLOPE
    from_running: bool = False  # normalize with the running statistics
    groups: int = 1  # group norm
    shape: tuple[int, ...] = ()  # layer and RMS norm: the trailing axes
    unbiased: bool = True
    ghost_size: int | None = None
    allow_single: bool = False
    shifts_only: bool = False  # the scale is 1, so no gradient depends on x, and the residual's is x's own
    centred: bool = True  # False takes the root mean square of any kind's values, as RMS norm does
    sets: int = 1  # of gamma and beta, along a new first axis: one for each sample, or each run of rows
    copies_input: bool = False  # the backward pass must not depend on x, which the caller may overwrite

    @property
    def trailing(self) -> bool:
        """Whether gamma spans the trailing axes, not the channel axis."""
        return self.kind in ("layer", "rms")


def backend_from_environment() -> str:
    name = os.environ.get("NORMKIT_BACKEND") or "auto"
    if name not in ("auto", "reference", "triton"):
        raise ValueError(f"NORMKIT_BACKEND must be auto, reference or triton, got {name!r}")
    return name


BACKEND = backend_from_environment()


def _is_real(value: object) -> TypeGuard[float]:
    return isinstance(value, (float, Real))  # `float` first, as asking `Real` is slow


def check_activation(activation: object, negative_slope: object, has_slope: bool = False) -> None:
    """`has_slope` says that PReLU has its array."""
    if activation is not None and not (isinstance(activation, str) and activation in ACTIVATIONS):
        raise ValueError(f"activation must be None or one of {', '.join(ACTIVATIONS)}; got {activation!r}")
    if activation == "prelu" and not has_slope:
        raise TypeError(
            "the activation 'prelu' needs a tensor or array as negative_slope; for a number, use 'leaky_relu'"
        )
    if not (_is_real(negative_slope) and -math.inf < negative_slope < math.inf):
        raise ValueError(f"negative_slope must be a finite number, got {negative_slope!r}")


def check_eps(eps: object) -> None:
    if not (_is_real(eps) and 0 <= eps < math.inf):
        raise ValueError(f"eps must be positive (or 0) and finite, got {eps!r}; the usual value is 1e-5")


def check_norm(norm: Norm, has_slope: bool = False) -> None:
    """A layer's attributes can change without being set, so each new plan checks them again."""
    check_eps(norm.eps)
    check_activation(norm.activation, norm.negative_slope, has_slope)
    check_ghost_size(norm.ghost_size)


def check_training_eps(eps: float) -> None:
    if eps == 0:
        raise ValueError(f"batch_norm eps must be positive during training, but got {eps}")


def check_momentum(momentum: float | None) -> None:
    if momentum is not None and not 0 <= momentum <= 1:
        raise ValueError(
            f"momentum must be between 0 and 1, or None for a plain average; got {momentum!r}. "
            "It is the weight of the new batch, usually 0.1"
        )


def check_count(name: str, value: object, least: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise ValueError(f"{name} must be an integer of at least {least}, got {value!r}")


def check_groups(groups: int, channels: int) -> None:
    check_count("the number of groups", groups)
    if channels % groups:
        raise ValueError(f"num_channels ({channels}) must be divisible by num_groups ({groups})")


def check_ghost_size(ghost_size: object) -> None:
    if ghost_size is not None:
        check_count("ghost_size", ghost_size)


def check_renorm(renorm: object) -> None:
    if renorm is None:
        return
    if not (isinstance(renorm, tuple | list) and len(renorm) == 2 and all(map(_is_real, renorm))):
        raise ValueError(f"renorm must be None or two numbers (r_max, d_max) such as (3, 5), got {renorm!r}")
    if not (renorm[0] >= 1 and renorm[1] >= 0):
        raise ValueError(f"renorm needs r_max >= 1 and d_max >= 0, got r_max={renorm[0]}, d_max={renorm[1]}")


def check_renorm_has_running(renorm: object, tracks: bool) -> None:
    if renorm is not None and not tracks:
        raise ValueError("renorm corrects towards the running statistics, so it needs track_running_stats=True")


# Layers run these whenever the attribute is set, at construction or later.
ATTRIBUTE_CHECKS: dict[str, Callable[[Any], None]] = {
    "eps": check_eps,
    "momentum": check_momentum,
    "ghost_size": check_ghost_size,
    "renorm": check_renorm,
}
