"""Modules and functions whose meaning is known. Classes match exactly: a subclass may do anything."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn import functional as F

from normkit._core.activations import ACTIVATIONS, DEFAULT_SLOPE
from normkit._core.settings import Kind
from normkit.torch import functional
from normkit.torch._fusions.site import Activation

# Each activation as a function and a method, also in place.
_FUNCTIONS: dict[object, str] = {
    getattr(home, spelling): name
    for name in ACTIVATIONS
    for home in (F, torch, torch.Tensor)
    for spelling in (name, f"{name}_")
    if hasattr(home, spelling)
}

NORM_FUNCTIONS: dict[object, tuple[Callable[..., torch.Tensor], Kind]] = {
    F.layer_norm: (functional.layer_norm, "layer"),
    F.group_norm: (functional.group_norm, "group"),
    F.rms_norm: (functional.rms_norm, "rms"),
}
_KEYWORDS = {"inplace", "negative_slope", "approximate"}


def function_activation(
    function: object, arguments: tuple[object, ...], keywords: dict[str, object]
) -> Activation | None:
    """`arguments` and `keywords` are those after the input."""
    name = _FUNCTIONS.get(function)
    if name is None or (keywords and (keywords.keys() - _KEYWORDS or keywords.get("approximate", "none") != "none")):
        return None
    if not ACTIVATIONS[name].has_slope:
        return Activation(name)
    slope = arguments[0] if arguments else keywords.get("negative_slope", DEFAULT_SLOPE)
    return Activation(name, slope) if isinstance(slope, int | float) else None


def _path(kind: type) -> str:
    return f"{kind.__module__}.{kind.__name__}"


_OWN_MODULES = {getattr(nn, record.module): name for name, record in ACTIVATIONS.items()}
_OWN_FORWARDS = {kind: kind.forward for kind in _OWN_MODULES}  # a program may patch them
# Other libraries' classes, each with PyTorch's that it equals.
_EQUAL_MODULES = {
    "timm.layers.activations.GELU": nn.GELU,
    "timm.layers.activations.Swish": nn.SiLU,
    "timm.layers.activations.HardSwish": nn.Hardswish,
    "transformers.activations.SiLUActivation": nn.SiLU,
}
_CALLS_ITS_FUNCTION = "transformers.activations.GELUActivation"

DROPOUTS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d)
# The attribute that holds the rate. At rate 0, and in eval mode, these return their input.
_RATES = {
    **dict.fromkeys(map(_path, DROPOUTS), "p"),
    "torchvision.ops.stochastic_depth.StochasticDepth": "p",
    "timm.layers.drop.DropPath": "drop_prob",
    "timm.layers.drop.DropBlock2d": "drop_prob",
}

# These only read their input, so they can run while a norm is deferred.
_RANKED = [f"{name}{rank}d" for name in ("Conv", "ConvTranspose", "MaxPool", "AvgPool") for rank in (1, 2, 3)]
READERS = {getattr(nn, name): getattr(nn, name).forward for name in (*_RANKED, "Linear", "Upsample", "ZeroPad2d")}

NORM_THEN_ACTIVATION = "timm.layers.norm_act.BatchNormAct2d"


def module_activation(module: Any) -> Activation | None:
    kind = type(module)
    name = _OWN_MODULES.get(kind) or _OWN_MODULES.get(_EQUAL_MODULES.get(_path(kind)))
    if name is None:
        return function_activation(module.act, (), {}) if _path(kind) == _CALLS_ITS_FUNCTION else None
    if _OWN_FORWARDS.get(kind, kind.forward) is not kind.forward:
        return None
    if (kind is nn.ReLU6 and (module.min_val, module.max_val) != (0, 6)) or (
        kind is nn.GELU and module.approximate != "none"
    ):
        return None
    if ACTIVATIONS[name].has_slope:
        return function_activation(getattr(F, name), (module.negative_slope,), {})
    return Activation(name)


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
