"""Reading users' functions without setting off what Python has left for later: annotations and lazy imports."""

import inspect
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

_LAZY_IMPORT = getattr(types, "LazyImportType", None)  # since Python 3.15


def signature_of(function: Callable[..., object]) -> inspect.Signature:
    """An annotation may name what only a type checker imports."""
    if sys.version_info >= (3, 14):
        import annotationlib

        return inspect.signature(function, annotation_format=annotationlib.Format.FORWARDREF)
    return inspect.signature(function)


def home_of(function: object) -> str:
    """The module in which a function was written. A wrapper's `__module__` may be that of what it wraps."""
    return str(getattr(function, "__globals__", {}).get("__name__"))


def codes_in(code: object) -> Iterator[types.CodeType]:
    """It, and that of the functions defined inside it. Nothing for what is no code."""
    if isinstance(code, types.CodeType):
        yield code
        for constant in code.co_consts:
            yield from codes_in(constant)


def imported(value: Any) -> Any:
    """What a lazy import stands for, if finding that runs no module's code. Any other global stays as it is."""
    if type(value) is not _LAZY_IMPORT:
        return value
    path = repr(value).split("'")[1]  # it has no attribute for this
    parent, _, name = path.rpartition(".")
    entry = getattr(sys.modules.get(parent), "__dict__", {}).get(name, value)
    return value.resolve() if path in sys.modules or type(entry) is not _LAZY_IMPORT else value
