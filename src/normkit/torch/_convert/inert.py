"""Which of Python's operations are sure to run no code of the user's, so that a norm can stay deferred across them."""

import functools
from collections import OrderedDict
from types import FunctionType, MethodType, ModuleType

import numpy as np
import torch
from torch import Tensor, nn

from normkit.torch._compat import private
from normkit.torch._modules.calls import NORM_SETTINGS

_SCALARS = frozenset((type(None), bool, int, float, str, torch.Size, torch.dtype, np.int64, np.float32, np.float64))
_CONTAINERS = _SCALARS | {list, tuple, dict, OrderedDict, range, nn.ModuleList, nn.Sequential, nn.ModuleDict}
_INDEXED = _CONTAINERS | {Tensor, nn.Parameter}
_METADATA = ("shape", "ndim", "dtype", "device", "requires_grad")
VIEWS = ("view", "unsqueeze", "squeeze", "expand", "transpose", "permute", "chunk", "split", "unbind", "size")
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
    *("weight", "bias", "running_mean", "running_var", "num_batches_tracked"),
    *(*NORM_SETTINGS, "ghost_size", "allow_single", "process_group"),
)


@functools.lru_cache(maxsize=4096)
def _stores(kind: type, name: str) -> bool:
    if kind.__getattribute__ is not object.__getattribute__:
        return False
    for base in kind.__mro__:
        if name in base.__dict__:
            value = type(base.__dict__[name])
            return value is FunctionType or not hasattr(value, "__get__")
    return getattr(kind, "__getattr__", nn.Module.__getattr__) is nn.Module.__getattr__


@private.constant_when_compiled
def _class_stores(kind: type, name: str) -> bool:
    return _stores(kind, name)


def is_stored(owner: object, name: str) -> bool:
    """Whether getting the attribute only finds it."""
    kind = type(owner)
    if kind is ModuleType:
        return name in owner.__dict__
    return name in _METADATA or name in VIEWS if kind is Tensor or kind is nn.Parameter else _class_stores(kind, name)


@functools.cache
def _stores_state(kind: type) -> bool:
    return all(_stores(kind, name) for name in _STATE_OF_NORMS)


@private.constant_when_compiled
def stores_its_state(kind: type) -> bool:
    """For a norm's class. A deferred norm reads its attributes late."""
    return _stores_state(kind)


def is_scalar(value: object) -> bool:
    """For comparing."""
    return type(value) in _SCALARS


@private.constant_when_compiled
def is_plain_module(kind: type) -> bool:
    return issubclass(kind, nn.Module) and not any(
        hasattr(kind, name) for name in ("__bool__", "__len__", "__iter__", "__getitem__")
    )


def is_container(value: object) -> bool:
    """For testing and unpacking."""
    kind = type(value)
    return kind in _CONTAINERS or is_plain_module(kind)


def _are_numbers(values: object) -> bool:
    """Or slices of them, as for a view."""
    if type(values) is slice:
        return _are_numbers((values.start, values.stop, values.step))
    if type(values) in (tuple, list):
        return all([_are_numbers(value) for value in values])  # type: ignore[attr-defined]  # noqa: C419
    return values is Ellipsis or (is_scalar(values) and type(values) is not bool)


def only_indexes(owner: object, index: object) -> bool:
    """A tensor's view reads none of its values."""
    return type(owner) in _INDEXED and _are_numbers(index)


def only_looks(function: object, first: object, others: tuple[object, ...], keywords: dict[str, object]) -> bool:
    """Whether a call only finds an attribute, or makes a view."""
    if function is getattr or function is hasattr:
        return len(others) > 0 and type(others[0]) is str and is_stored(first, others[0])
    if torch.compiler.is_compiling() or not _are_numbers((*others, *keywords.values())):
        return False
    if function is torch.chunk or function is torch.unsqueeze:
        return type(first) is Tensor
    owner = getattr(function, "__self__", None)
    return type(owner) in (Tensor, nn.Parameter) and function.__name__ in VIEWS and _are_numbers(first)  # type: ignore[attr-defined]


def iterates_plainly(part: object) -> bool:
    """For each function and argument in what a loop runs over."""
    if isinstance(part, MethodType):
        return part.__func__ in _LISTING_METHODS
    if callable(part) and not isinstance(part, nn.Module):
        return any([part is function for function in _ITERATORS])  # noqa: C419
    return type(part) in _CONTAINERS


def is_plain_context(make: object) -> bool:
    return any([make is kind for kind in _CONTEXTS])  # noqa: C419
