"""Which of PyTorch's norm layers `convert` can take, and the attributes that it gives them."""

import functools
from typing import Any, Generic

import torch
from torch import nn
from torch.nn.utils import parametrize

from normkit._core import settings
from normkit.torch._compat import language, patches, private
from normkit.torch._convert import inert, known
from normkit.torch._layers import STOCK_CLASSES, Layer
from normkit.torch._modules import calls, half, stock
from normkit.torch._modules.calls import BATCH_OPTIONS, Family, NormLayer, has_own_forward

_VIEW = "_normkit_view"
PASSING_STATE = ("_mask_for", "_stand_in", _VIEW)  # which copies leave out


def stock_family(kind: type) -> Family | None:
    return next((family for family in calls.FAMILIES if issubclass(kind, family.stock)), None)


def is_norm(module: nn.Module) -> bool:
    return stock_family(type(module)) is not None


def calls_inherited_forward(kind: Any) -> bool:
    codes = language.codes_in(getattr(kind.forward, "__code__", None))
    return has_own_forward(kind) and {"super", "forward"} <= {name for code in codes for name in code.co_names}


def family_for(kind: type) -> Family | None:
    """For a class whose arithmetic is that of PyTorch's layer."""
    inherits = not has_own_forward(kind) or calls_inherited_forward(kind) or known.applies_activation(kind)
    return stock_family(kind) if inherits and not issubclass(kind, Layer) else None


def obstacle(module: nn.Module) -> str | None:
    """Why normkit cannot run a layer that `is_norm`."""
    kind, family = type(module), family_for(type(module))
    if calls.family_of(module) is not None:
        return None
    if kind.__module__.startswith("torch.ao") or private.overrides_arithmetic(kind):
        return "its class computes something else than PyTorch's norm"
    if parametrize.is_parametrized(module):
        return "it is parametrized; convert the model before parametrizing it"
    if family is None:
        return "its class has a forward of its own; call super().forward in it"
    if calls_inherited_forward(kind) and not _has_view(kind):
        return "its class has __slots__ or an __init_subclass__, beside a forward of its own"
    if computed := [name for name in private.named_tensors(module) if not inert.is_stored(module, name)]:
        return f"its class computes {computed[0]} when it is read; do that in a forward that calls PyTorch's function"
    if clashes := sorted(family.attributes.keys() & dir(module)):
        return f"it has its own {clashes[0]}; rename that attribute"
    return bad_setting(module)


def bad_setting(module: nn.Module) -> str | None:
    try:
        for name in ("eps", "momentum"):
            if getattr(module, name, None) is not None:
                settings.ATTRIBUTE_CHECKS[name](getattr(module, name))
    except ValueError as error:
        return str(error)
    return None


def add_attributes(layer: nn.Module, family: Family) -> None:
    layer.__dict__.update(family.attributes | layer.__dict__)
    if family is calls.SYNCHRONIZED:
        patches.let_cpu_data_parallel_accept_ours()


def set_options(layer: NormLayer, sync: bool, options: dict[str, object]) -> None:
    if calls.kind_of(layer) == "batch":
        for name, value in (options | ({"_synchronized": True} if sync else {})).items():
            setattr(layer, name, value)


def _has_view(kind: type) -> bool:
    """A view is of a subclass, and shares only the `__dict__`."""
    own = [vars(base) for base in kind.__mro__ if base not in (*nn.Module.__mro__, Generic)]
    return not any(entries.get("__slots__") or "__init_subclass__" in entries for entries in own)


@functools.cache
def _with_our_forward(kind: type) -> type:
    family = stock_family(kind)
    assert family is not None
    return type(kind.__name__, (kind, type("Converted", (family.stock,), {"forward": stock.forward})), {})


def view_of(layer: NormLayer) -> nn.Module:
    """An object with the layer's own attributes, in whose methods `super().forward` is normkit's."""
    view = layer.__dict__.get(_VIEW)
    if view is None or not (torch.compiler.is_compiling() or view.__dict__ is layer.__dict__):
        kind: type = type(layer)
        view = layer.__dict__[_VIEW] = object.__new__(_with_our_forward(kind))
        object.__setattr__(view, "__dict__", layer.__dict__)
    return view


def _stock_class(kind: Any) -> type:
    """Sharding and parametrizing wrap a layer's class in one that they generate."""
    if kind in STOCK_CLASSES or not (issubclass(kind, Layer) and kind.__module__.startswith("torch.")):
        return STOCK_CLASSES.get(kind, kind)
    bases = tuple(map(_stock_class, kind.__bases__))
    return kind if bases == kind.__bases__ else type(kind.__name__, bases, dict(vars(kind)))


def release(layer: Any) -> None:
    """Leaves PyTorch's layer. Users' subclasses of normkit's layers stay what they are."""
    family, kind = calls.family_of(layer), _stock_class(type(layer))
    if family is None or (kind is type(layer) and isinstance(layer, Layer)):
        return
    if half.PRECISE in layer.__dict__:
        half.widen_if_overflowed(layer)
    for name in (*family.attributes, *BATCH_OPTIONS, *PASSING_STATE, "_renorm"):
        layer.__dict__.pop(name, None)
    layer.__class__ = kind
    # PyTorch's operator refuses 16-bit parameters beside float32 statistics.
    statistics = getattr(layer, "running_mean", None)
    if statistics is not None and statistics.dtype == torch.float32:
        for parameter in (layer.weight, layer.bias):
            if parameter is not None and parameter.dtype.itemsize == 2:
                gradient, parameter.grad = parameter.grad, None
                parameter.data = parameter.data.float()
                parameter.grad = None if gradient is None else gradient.float()
