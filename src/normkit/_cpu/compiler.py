"""How kernels are compiled and cached."""

import contextlib
import functools
import hashlib
from collections.abc import Callable
from pathlib import Path
from types import FunctionType
from typing import Any

import numba
from numba.extending import overload

from normkit._cpu.call import Variant
from normkit._cpu.machine import FEATURES

_OPTIONS = {"error_model": "numpy", "no_cpython_wrapper": True, "no_cfunc_wrapper": True}


def piece(function: Callable[..., Any]) -> Any:
    """A part of a kernel, inlined into its caller."""
    return numba.njit(function, forceinline=True, **_OPTIONS)


def by_variant(choose: Callable[[Variant], Any]) -> Any:
    """A kernel function `f(call, ...)` that stands for the piece `choose(variant)`.

    Only that piece is compiled.
    """

    def chosen(call: Any, *arguments: Any) -> Any:
        raise TypeError("this function exists only inside kernels")

    @overload(chosen, strict=False, jit_options={"forceinline": True, **_OPTIONS})
    def select(call: Any, *arguments: Any) -> Any:
        return choose(call.variant).py_func

    return chosen


@functools.cache
def _source_digest() -> str:
    here = Path(__file__).parent
    sources = [*sorted(here.glob("*.py")), here.parent / "_layout.py"]
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()


def compile_cached(function: Any, signature: Any, decorator: Callable[..., Any], **options: Any) -> Any:
    """Compile through Numba's disk cache, or without it where it cannot be used.

    Numba's key misses edits in other files, and processes that add different signatures to one
    function's index can overwrite each other. So each signature gets a name, and files, of its own.
    """
    key = f"{_source_digest()}{signature}{numba.__version__}{numba.config.CPU_NAME}{sorted(FEATURES)}"
    named = FunctionType(function.__code__, function.__globals__)
    named.__qualname__ = f"{function.__name__}_{hashlib.sha256(key.encode()).hexdigest()[:20]}"
    # No writable folder, a full disk and a damaged file all raise different types. A fault in the
    # kernel itself raises again below.
    with contextlib.suppress(Exception):
        return decorator(signature, cache=True, **options)(named)
    return decorator(signature, **options)(named)
