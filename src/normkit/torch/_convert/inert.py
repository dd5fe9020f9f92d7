"""Which of Python's operations are sure to run no code of the user's, so that a norm can stay deferred across them."""

import functools
from collections import OrderedDict
from types import FunctionType, MethodType, ModuleType

import torch
from torch import Tensor, nn

from normkit.torch._compat import private

_SCALARS = frozenset((type(None), bool, int, float, str, torch.Size, torch.dtype))
_CONTAINERS = _SCALARS | {list, tuple, dict, OrderedDict, range, nn.ModuleList, nn.Sequential, nn.ModuleDict}
_METADATA = ("shape", "ndim", "dtype", "device", "requires_grad")
_ITERATORS = (enumerate, zip, range, len, reversed)
_LISTING_METHODS = (nn.Module.children, nn.Module.named_children, nn.ModuleDict.values, nn.ModuleDict.items)
# None of these swallows an error, or looks at a tensor.
_CONTEXTS = (
    torch.no_grad,
    torch.enable_grad,
    torch.set_grad_enabled,
    torch.inference_mode,
    torch.autocast,
    torch.cuda.amp.autocast,
    torch.profiler.record_function,
)
_STATE_OF_NORMS = (
    *("weight", "bias", "running_mean", "running_var", "num_batches_tracked", "training", "eps", "momentum"),
    *("track_running_stats", "num_groups", "normalized_shape", "ghost_size", "allow_single", "process_group"),
)


@private.constant_when_compiled
def _class_stores(kind: type, name: str) -> bool:
    if kind.__getattribute__ is not object.__getattribute__:
        return False
    for base in kind.__mro__:
        if name in base.__dict__:
            value = type(base.__dict__[name])
            return value is FunctionType or not hasattr(value, "__get__")
    return getattr(kind, "__getattr__", nn.Module.__getattr__) is nn.Module.__getattr__


def is_stored(owner: object, name: str) -> bool:
    """Whether getting the attribute only finds it."""
    kind = type(owner)
    if kind is ModuleType:
        return name in owner.__dict__
    return name in _METADATA if kind is Tensor else _class_stores(kind, name)


@functools.cache
def _stores_state(kind: type) -> bool:
    return all(_class_stores(kind, name) for name in _STATE_OF_NORMS)


@private.constant_when_compiled
def stores_its_state(kind: type) -> bool:
    """For a norm's class. A deferred norm reads its attributes late."""
    return _stores_state(kind)


def is_scalar(value: object) -> bool:
    """For comparing, and for indexing with."""
    return type(value) in _SCALARS


@private.constant_when_compiled
def _is_plain_module(kind: type) -> bool:
    return issubclass(kind, nn.Module) and not any(hasattr(kind, name) for name in ("__bool__", "__len__", "__iter__"))


def is_container(value: object) -> bool:
    """For testing, unpacking, and taking an item of."""
    kind = type(value)
    return kind in _CONTAINERS or (_is_plain_module(kind) and not hasattr(kind, "__getitem__"))


def iterates_plainly(part: object) -> bool:
    """For each function and argument in what a loop runs over."""
    if isinstance(part, MethodType):
        return part.__func__ in _LISTING_METHODS
    return type(part) in _CONTAINERS or any([part is function for function in _ITERATORS])  # noqa: C419


def is_plain_context(make: object) -> bool:
    return any([make is kind for kind in _CONTEXTS])  # noqa: C419
