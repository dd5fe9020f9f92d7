"""Modules and functions whose meaning is known. Classes match exactly: a subclass may do anything."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn import functional as F

from normkit._core.activations import ACTIVATIONS, DEFAULT_SLOPE
from normkit._core.settings import Kind
from normkit.torch import functional
from normkit.torch._compat import language, private
from normkit.torch._modules.calls import NORM_SETTINGS
from normkit.torch._modules.stock import Activation

# Each activation as a function and a method, also in place.
_FUNCTIONS: dict[object, str] = {
    getattr(home, spelling): record.function
    for record in ACTIVATIONS.values()
    for home in (F, torch, torch.Tensor)
    for spelling in (record.function, f"{record.function}_")
    if hasattr(home, spelling)
}
_BY_SPELLING = {(record.function, record.approximate): record for record in ACTIVATIONS.values()}

NORM_FUNCTIONS: dict[object, tuple[Callable[..., torch.Tensor], Kind]] = {
    F.layer_norm: (functional.layer_norm, "layer"),
    F.group_norm: (functional.group_norm, "group"),
    F.rms_norm: (functional.rms_norm, "rms"),
}
FUNCTION_NAMES = [getattr(function, "__name__", "") for function in (*_FUNCTIONS, *NORM_FUNCTIONS)]
_KEYWORDS = {"inplace", "negative_slope", "approximate", "alpha", "weight"}


def function_activation(function: object, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Activation | None:
    """`arguments` and `keywords` are those after the input."""
    name = _FUNCTIONS.get(function)
    if name is None or (keywords and keywords.keys() - _KEYWORDS):
        return None
    record = _BY_SPELLING.get((name, keywords.get("approximate", "none")))
    if record is None:
        return None
    if record.learned:
        return Activation(record.name, slope=arguments[0] if arguments else keywords["weight"])
    if record.has_slope:
        slope = arguments[0] if arguments else keywords.get("negative_slope", DEFAULT_SLOPE)
        return Activation(record.name, slope) if isinstance(slope, int | float) else None
    alpha = 1 if name != "elu" else arguments[0] if arguments else keywords.get("alpha", 1)
    return Activation(record.name) if isinstance(alpha, int | float) and alpha == 1 else None


def _path(kind: type) -> str:
    return f"{kind.__module__}.{kind.__name__}"


def _written_as(function: object) -> str:
    return f"{language.home_of(function)}.{getattr(getattr(function, '__code__', None), 'co_qualname', '')}"


@functools.lru_cache(maxsize=1024)
def _was_written_for(kind: type, forward: Any) -> bool:
    return _written_as(forward) in [f"{base.__module__}.{base.__qualname__}.forward" for base in kind.__mro__]


@private.constant_when_compiled
def _is_unpatched(kind: type, forward: object) -> bool:
    """The forward is an argument so that the compiler guards it."""
    return _was_written_for(kind, forward)


def _forward_as_written(kind: Any) -> object:
    """A patch may be older than this import."""
    return kind.forward if _is_unpatched(kind, kind.forward) else None


SEQUENTIAL_FORWARD = _forward_as_written(nn.Sequential)
_OWN_MODULES = {getattr(nn, record.module): getattr(F, record.function) for record in ACTIVATIONS.values()}
# The attribute that PyTorch's module passes to its function.
_SETTINGS = {nn.LeakyReLU: "negative_slope", nn.GELU: "approximate", nn.ELU: "alpha", nn.PReLU: "weight"}
_WITHOUT_SETTINGS = {
    kind: function_activation(function, (), {}) for kind, function in _OWN_MODULES.items() if kind not in _SETTINGS
}
# Other libraries' classes.
_EQUAL_MODULES = {
    "timm.layers.activations.GELU": "gelu",
    "timm.layers.activations.GELUTanh": "gelu_tanh",
    "timm.layers.activations.Swish": "silu",
    "timm.layers.activations.Mish": "mish",
    "timm.layers.activations.HardSwish": "hardswish",
    "transformers.activations.SiLUActivation": "silu",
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

# All that a scope reads of a module in place of running its code, but for its tensors.
SETTINGS = frozenset((*NORM_SETTINGS, *_SETTINGS.values(), *_RATES.values(), "min_val", "max_val")) - {"weight"}

# These only read their input, so they can run while a norm is deferred.
_RANKED = [f"{name}{rank}d" for name in ("Conv", "ConvTranspose", "MaxPool", "AvgPool") for rank in (1, 2, 3)]
_READING = [getattr(nn, name) for name in (*_RANKED, "Linear", "Upsample", "ZeroPad2d")]
READERS = {kind: _forward_as_written(kind) for kind in _READING}

# Each saves its input, and gives a new tensor.
PRODUCTS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.Linear)

NORM_THEN_ACTIVATION = "timm.layers.norm_act.BatchNormAct2d"


def _foreign_activation(module: Any) -> Activation | None:
    kind, path = type(module), _path(type(module))
    # The path comes first, as the compiler cannot pass on every class's forward.
    if not (path == _CALLS_ITS_FUNCTION or path in _EQUAL_MODULES) or not _is_unpatched(kind, kind.forward):
        return None
    return Activation(_EQUAL_MODULES[path]) if path in _EQUAL_MODULES else function_activation(module.act, (), {})


def module_activation(module: Any) -> Activation | None:
    kind = type(module)
    if kind not in _OWN_MODULES:
        return _foreign_activation(module)
    if not _is_unpatched(kind, kind.forward):
        return None
    if kind is nn.ReLU6 and (module.min_val, module.max_val) != (0, 6):
        return None
    if kind in _WITHOUT_SETTINGS:
        return _WITHOUT_SETTINGS[kind]
    return function_activation(_OWN_MODULES[kind], (), {_SETTINGS[kind]: getattr(module, _SETTINGS[kind])})


def rate_of(module: nn.Module) -> float | None:
    """The rate of a module that drops at random. None for any other."""
    name = _RATES.get(_path(type(module)))
    return None if name is None else getattr(module, name) or 0.0


def is_identity(module: nn.Module) -> bool:
    kind = type(module)
    is_idle = kind is nn.Identity or ((rate := rate_of(module)) is not None and not (module.training and rate))
    return is_idle and _is_unpatched(kind, kind.forward)


def applies_activation(kind: Any) -> bool:
    """Whether the class's forward is that of timm's BatchNorm + dropout + activation."""
    return _written_as(kind.forward) == f"{NORM_THEN_ACTIVATION}.forward"
