"""Finds a module that took a converted one's `__dict__`, or a copy of it. Its forward is bound to the other module."""

import sys
from types import SimpleNamespace

from torch import nn

from normkit.torch._compat import private

_BOUND = "__reduce_ex__"  # which, unlike a forward, no program lends to another module


def _references(module: object) -> int:
    state = module.__dict__
    return sys.getrefcount(state) + sys.getrefcount(state.get(_BOUND))


_UNSHARED = _references(SimpleNamespace(**{_BOUND: object()}))


@private.only_inlined(callees_too=True)
def called_alias(module: nn.Module, depth: int) -> nn.Module | None:
    """Only the stack can tell. `depth` counts the calls from the function that asks up to PyTorch's."""
    if _references(module) == _UNSHARED:  # reading the stack costs three times as much
        return None
    try:
        called = sys._getframe(depth + 1).f_locals.get("self")
    except ValueError:  # the stack is not that deep
        return None
    is_other = called is not module and isinstance(called, nn.Module)
    return called if is_other and getattr(called.__dict__.get(_BOUND), "__self__", None) is module else None
