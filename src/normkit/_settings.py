"""What one call computes, and the checks on settings that both interfaces share."""

import math
import os
from numbers import Integral, Real
from typing import Any, Literal, NamedTuple

# One bit an element is all that the backward pass of these needs to know.
GATED_ACTIVATIONS = ("relu", "relu6", "leaky_relu")
ACTIVATIONS = (*GATED_ACTIVATIONS, "silu", "gelu", "hardswish")

Kind = Literal["batch", "instance", "group", "layer", "rms"]


class Norm(NamedTuple):
    """The settings of a call that do not change from step to step."""

    kind: Kind
    eps: float
    activation: str | None = None
    negative_slope: float = 0.01
    fixed: bool = False  # normalize with the running statistics
    groups: int = 1  # group norm
    shape: tuple[int, ...] = ()  # layer and RMS norm: the trailing axes
    unbiased: bool = True
    ghost_size: int | None = None
    renorm: bool = False
    allow_single: bool = False
    sync: bool = False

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


def check_activation(activation: Any, negative_slope: Any) -> None:
    if activation is not None and activation not in ACTIVATIONS:
        raise ValueError(f"activation must be None or one of {', '.join(ACTIVATIONS)}; got {activation!r}")
    if not isinstance(negative_slope, Real) or not -math.inf < float(negative_slope) < math.inf:
        raise ValueError(f"negative_slope must be a finite number, got {negative_slope!r}")


def check_eps(eps: Any) -> None:
    if not isinstance(eps, Real) or not 0 <= float(eps) < math.inf:
        raise ValueError(f"eps must be positive (or 0) and finite, got {eps!r}; the usual value is 1e-5")


def check_training_eps(eps: float) -> None:
    if eps == 0:
        raise ValueError(f"batch_norm eps must be positive during training, but got {eps}")


def check_momentum(momentum: Any) -> None:
    if momentum is not None and not 0 <= momentum <= 1:
        raise ValueError(
            f"momentum must be between 0 and 1, or None for a plain average; got {momentum!r}. "
            "It is the weight of the new batch, usually 0.1"
        )


def check_count(name: str, value: Any, least: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise ValueError(f"{name} must be an integer of at least {least}, got {value!r}")


def check_groups(groups: int, channels: int) -> None:
    check_count("the number of groups", groups)
    if channels % groups:
        raise ValueError(f"num_channels ({channels}) must be divisible by num_groups ({groups})")


def check_ghost_size(ghost_size: Any) -> None:
    if ghost_size is not None:
        check_count("ghost_size", ghost_size)


def check_renorm(renorm: Any) -> None:
    if renorm is None:
        return
    if not (isinstance(renorm, tuple | list) and len(renorm) == 2 and all(isinstance(v, Real) for v in renorm)):
        raise ValueError(f"renorm must be None or two numbers (r_max, d_max) such as (3, 5), got {renorm!r}")
    if not (renorm[0] >= 1 and renorm[1] >= 0):
        raise ValueError(f"renorm needs r_max >= 1 and d_max >= 0, got r_max={renorm[0]}, d_max={renorm[1]}")


def check_renorm_has_running(renorm: Any, tracks: bool) -> None:
    if renorm is not None and not tracks:
        raise ValueError("renorm corrects towards the running statistics, so it needs track_running_stats=True")


# Layers run these whenever the attribute is set, at construction or later.
ATTRIBUTE_CHECKS = {
    "eps": check_eps,
    "momentum": check_momentum,
    "ghost_size": check_ghost_size,
    "renorm": check_renorm,
}
