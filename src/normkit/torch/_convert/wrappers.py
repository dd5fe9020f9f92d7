"""Puts another function at the heart of a chain of wrappers, which goes on doing all that it did."""

import functools
from collections.abc import Callable
from types import CellType, FunctionType, MethodType
from typing import Any


def _cells(function: FunctionType) -> list[Any]:
    """None for one that is still empty."""
    return [None if cell == CellType() else cell.cell_contents for cell in function.__closure__ or ()]


def _wrapped_by(wrapper: object) -> Any:
    """The function or bound method that a wrapper holds. One without `functools.wraps` is known by its name."""
    if not isinstance(wrapper, FunctionType):
        return None
    held = [value for value in _cells(wrapper) if isinstance(value, FunctionType | MethodType) and value is not wrapper]
    if hasattr(wrapper, "__wrapped__"):
        return next((value for value in held if value == wrapper.__wrapped__), None)
    named = [value for value in held if value.__name__ == "forward"]
    return named[0] if len(named) == 1 and wrapper.__name__ != "forward" else None


def chain_of(function: Any) -> list[Any]:
    """It, and all that it wraps."""
    inner = _wrapped_by(function)
    return [function] if inner is None else [function, *chain_of(inner)]


def innermost(function: Any) -> Any:
    return chain_of(function)[-1]


def around(wrapper: Any, heart: Callable[..., Any]) -> Any:
    """A copy of the chain, with `heart` in place of its `innermost`. All other variables stay shared."""
    inner = _wrapped_by(wrapper)
    if inner is None:
        return heart
    new = around(inner, heart)
    cells = zip(wrapper.__closure__, _cells(wrapper), strict=True)
    closure = tuple([CellType(new) if value is inner else cell for cell, value in cells])
    copy = FunctionType(wrapper.__code__, wrapper.__globals__, wrapper.__name__, wrapper.__defaults__, closure)
    copy.__kwdefaults__ = wrapper.__kwdefaults__
    functools.update_wrapper(copy, wrapper).__wrapped__ = new
    return copy
