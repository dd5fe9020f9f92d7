"""Modules and functions whose meaning is known. Classes match exactly: a subclass may do anything."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn import functional as F

from normkit.torch import functional


class Activation(NamedTuple):
    name: str
    negative_slope: float = 0.01


_FUNCTIONS: dict[Any, str] = {
    **dict.fromkeys((F.relu, F.relu_, torch.relu, torch.relu_, torch.Tensor.relu, torch.Tensor.relu_), "relu"),
    **dict.fromkeys((F.leaky_relu, F.leaky_relu_), "leaky_relu"),
    F.relu6: "relu6",
    F.silu: "silu",
    F.gelu: "gelu",
    F.hardswish: "hardswish",
}

NORM_FUNCTIONS: dict[Any, Callable[..., torch.Tensor]] = {
    F.layer_norm: functional.layer_norm,
    F.group_norm: functional.group_norm,
    F.rms_norm: functional.rms_norm,
}


def function_activation(function: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Activation | None:
    """`arguments` and `keywords` are those after the input."""
    name = _FUNCTIONS.get(function)
    if name is None or keywords.get("approximate", "none") != "none":
        return None
    if name != "leaky_relu":
        return Activation(name)
    slope = arguments[0] if arguments else keywords.get("negative_slope", 0.01)
    return Activation(name, slope) if isinstance(slope, int | float) else None


def _always(name: str) -> Callable[[Any], Activation | None]:
    activation = Activation(name)
    return lambda module: activation


def _path(kind: type) -> str:
    return f"{kind.__module__}.{kind.__name__}"


_RELU = Activation("relu")
_ACTIVATIONS: dict[str, Callable[[Any], Activation | None]] = {
    _path(nn.ReLU6): lambda module: Activation("relu6") if (module.min_val, module.max_val) == (0, 6) else None,
    _path(nn.LeakyReLU): lambda module: function_activation(F.leaky_relu, (module.negative_slope,), {}),
    _path(nn.SiLU): _always("silu"),
    _path(nn.GELU): lambda module: Activation("gelu") if module.approximate == "none" else None,
    _path(nn.Hardswish): _always("hardswish"),
    "timm.layers.activations.GELU": _always("gelu"),
    "timm.layers.activations.Swish": _always("silu"),
    "timm.layers.activations.HardSwish": _always("hardswish"),
    "transformers.activations.SiLUActivation": _always("silu"),
    "transformers.activations.GELUActivation": lambda module: function_activation(module.act, (), {}),
}

DROPOUTS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d)
# The attribute that holds the rate. At rate 0, and in eval mode, these return their input.
_RATES = {
    **dict.fromkeys(map(_path, DROPOUTS), "p"),
    "torchvision.ops.stochastic_depth.StochasticDepth": "p",
    "timm.layers.drop.DropPath": "drop_prob",
    "timm.layers.drop.DropBlock2d": "drop_prob",
}

# These only read their input, so they can run while a norm is held.
READERS = frozenset(
    [getattr(nn, f"{name}{rank}d") for name in ("Conv", "ConvTranspose", "MaxPool", "AvgPool") for rank in (1, 2, 3)]
    + [nn.Linear, nn.Upsample, nn.ZeroPad2d]
)

NORM_THEN_ACTIVATION = "timm.layers.norm_act.BatchNormAct2d"


def module_activation(module: nn.Module) -> Activation | None:
    if type(module) is nn.ReLU:
        return _RELU
    describe = _ACTIVATIONS.get(_path(type(module)))
    return None if describe is None else describe(module)


def rate_of(module: nn.Module) -> float | None:
    """The rate of a module that drops at random. None for any other."""
    name = _RATES.get(_path(type(module)))
    return None if name is None else getattr(module, name) or 0.0


def is_identity(module: nn.Module) -> bool:
    return type(module) is nn.Identity or ((rate := rate_of(module)) is not None and not (module.training and rate))


def applies_activation(kind: type) -> bool:
    """Whether the class's forward is that of timm's BatchNorm + dropout + activation."""
    forward = kind.forward  # type: ignore[attr-defined]
    return f"{forward.__module__}.{getattr(forward, '__qualname__', '')}" == f"{NORM_THEN_ACTIVATION}.forward"
