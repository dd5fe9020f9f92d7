"""Reading users' functions without setting off what Python has left for later: annotations and lazy imports."""

import inspect
import sys
import types
from collections.abc import Callable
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


def imported(value: Any) -> Any:
    """What a lazy import stands for, if finding that runs no module's code. Any other global stays as it is."""
    if type(value) is not _LAZY_IMPORT:
        return value
    path = repr(value).split("'")[1]  # it has no attribute for this
    parent, _, name = path.rpartition(".")
    entry = getattr(sys.modules.get(parent), "__dict__", {}).get(name, value)
    return value.resolve() if path in sys.modules or type(entry) is not _LAZY_IMPORT else value
