"""A function's code and defaults at one time. A patch, or a notebook's reloading, changes them in place."""

from types import FunctionType

import torch

_in_dynamo = torch.compiler.is_dynamo_compiling


def _are_same(one: object, other: object) -> bool:
    """The compiler cannot tell whether two tuples are one."""
    if not (isinstance(one, tuple) and isinstance(other, tuple)):
        return one is other
    return len(one) == len(other) and all([_are_same(*pair) for pair in zip(one, other, strict=True)])  # noqa: C419


def key_of(function: FunctionType) -> tuple[object, ...]:
    """For a cache whose value keeps the defaults alive. They may not be hashable."""
    return function.__code__, id(function.__defaults__), id(function.__kwdefaults__)


class Edition:
    def __init__(self, function: FunctionType) -> None:
        self.function, self.code = function, function.__code__
        self.defaults, self.keyword_defaults = function.__defaults__, function.__kwdefaults__

    def is_current(self) -> bool:
        function = self.function
        if function.__code__ is not self.code or function.__kwdefaults__ is not self.keyword_defaults:
            return False
        defaults = function.__defaults__
        return _are_same(defaults, self.defaults) if _in_dynamo() else defaults is self.defaults
