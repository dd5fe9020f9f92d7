"""Gives norm layers normkit's classes, in place, so that parameters, hooks and references all stay."""

import functools
from typing import Any

import torch
from torch import nn
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.utils import parametrize

from normkit._core import settings
from normkit.torch import _layers
from normkit.torch._compat import patches, private
from normkit.torch._convert import install, known
from normkit.torch._layers import BATCH_OPTIONS, BatchNorm, Layer

_NAMES = [f"{kind}Norm{rank}d" for kind in ("Batch", "Instance") for rank in (1, 2, 3)]
_OURS = {
    getattr(nn, name): getattr(_layers, name)
    for name in (*_NAMES, "SyncBatchNorm", "GroupNorm", "LayerNorm", "RMSNorm")
}
_STOCK = {ours: stock for stock, ours in _OURS.items()}
_SET_BY_CONVERT = (
    "_stock_strides",
    "_stock_class",
    "_synchronized",
    "_mask_for",
    "_renorm",
    *BATCH_OPTIONS,
)


def _stock_base(kind: type) -> type | None:
    if issubclass(kind, LazyModuleMixin):
        return kind.cls_to_become if kind.cls_to_become in _OURS else None
    return next((base for base in kind.__mro__ if base in _OURS), None)


def is_norm(module: nn.Module) -> bool:
    return isinstance(module, private.BatchNormBase | private.InstanceNormBase) or _stock_base(type(module)) is not None


def has_own_forward(module: nn.Module) -> bool:
    return type(module).forward.__module__.split(".")[:2] not in (["torch", "nn"], ["normkit", "torch"])


def _calls_inherited_forward(kind: Any) -> bool:
    names = getattr(getattr(kind.forward, "__code__", None), "co_names", ())
    return "super" in names and "forward" in names


def obstacle(module: nn.Module) -> str | None:
    """Why a norm layer cannot have its class swapped."""
    kind, base = type(module), _stock_base(type(module))
    if isinstance(module, Layer):
        return None
    if base is None or kind.__module__.startswith("torch.ao"):
        return "its class is not one of PyTorch's norms"
    if parametrize.is_parametrized(module):
        return "it is parametrized"
    if "forward" in module.__dict__ and not install.is_installed(module):
        return "its forward was replaced on the instance"
    if has_own_forward(module) and not (_calls_inherited_forward(kind) or known.applies_activation(kind)):
        return "its class has a forward of its own"
    if clashes := sorted(_added_names(base) & set(dir(module))):
        return f"it has its own {clashes[0]}"
    try:
        for name in ("eps", "momentum"):
            if getattr(module, name, None) is not None:
                settings.ATTRIBUTE_CHECKS[name](getattr(module, name))
    except ValueError as error:
        return str(error)
    return None


@functools.cache
def _added_names(base: type) -> set[str]:
    return {name for name in set(dir(_OURS[base])) - set(dir(base)) if not name.startswith("__")}


def blank(kind: type) -> Any:
    """Pickled models name this function."""
    return object.__new__(_blend(kind))


@functools.cache
def _blend(kind: type) -> type:
    """A subclass of a user's subclass, in which `super().forward` reaches normkit's layer."""
    ours = _OURS[_stock_base(kind)]
    namespace: dict[str, Any] = {
        "__module__": __name__,
        "__reduce_ex__": lambda self, protocol: (blank, (kind,), self.__getstate__()),
        "_blend_of": kind,
    }
    if issubclass(kind, LazyModuleMixin):
        namespace["cls_to_become"] = ours
    return type(kind.__name__, (kind, ours), namespace)


def swap(module: Any, sync: Any, options: dict[str, Any]) -> None:
    kind: Any = type(module)
    if not isinstance(module, Layer):
        module.__class__ = _OURS.get(kind) or _blend(kind)
        module._stock_strides = True
        if isinstance(module, _layers.Tracking) and not isinstance(module, LazyModuleMixin):
            module.widen_statistics()
    if not isinstance(module, BatchNorm):
        return
    for name, value in options.items():
        setattr(module, name, value)
    if sync:
        module._synchronized = True
        if type(module) in _STOCK and type(module) is not _layers.SyncBatchNorm:
            module._stock_class, module.__class__ = _STOCK[type(module)], _layers.SyncBatchNorm
            module.process_group = None
            patches.let_cpu_data_parallel_accept(_layers.SyncBatchNorm)


def unswap(module: Any) -> None:
    kind = type(module)
    stock = module.__dict__.get("_stock_class") or vars(kind).get("_blend_of") or _STOCK.get(kind)
    if stock is None:
        return
    if "_stock_class" in module.__dict__:
        del module.process_group
    for name in _SET_BY_CONVERT:
        module.__dict__.pop(name, None)
    module.__class__ = stock
    # PyTorch's operator refuses 16-bit parameters beside float32 statistics.
    statistics = getattr(module, "running_mean", None)
    if statistics is not None and statistics.dtype == torch.float32:
        for parameter in (module.weight, module.bias):
            if parameter is not None and parameter.dtype.itemsize == 2:
                gradient, parameter.grad = parameter.grad, None
                parameter.data = parameter.data.float()
                parameter.grad = None if gradient is None else gradient.float()
