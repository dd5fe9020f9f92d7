"""How kernels are compiled and cached. The only file that reaches into Numba's private parts."""

import contextlib
import copy
import ctypes
import functools
import hashlib
from collections.abc import Callable
from pathlib import Path
from types import FunctionType
from typing import Any

import numba
from llvmlite import binding
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler
from numba.extending import overload

from normkit._cpu.call import CallType, Record, Variant
from normkit._cpu.machine import FEATURES


class _PieceLibrary(JITCodeLibrary):
    """Code that is only ever linked into a kernel, so is neither optimized nor turned into machine code."""

    @property
    def codegen(self) -> Any:
        # Numba would write the address of a Python environment into the machine code.
        codegen = copy.copy(self._codegen)
        codegen.set_env = lambda name, environment: None
        return codegen

    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self._codegen._data_layout

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


class _KernelLibrary(JITCodeLibrary):
    """Optimized once, without the loop passes: the vectors are explicit, and copies of loops only cost time."""

    def _optimize_final_module(self) -> None:
        tuning = binding.create_pipeline_tuning_options(speed_level=2)
        tuning.loop_vectorization = tuning.slp_vectorization = tuning.loop_unrolling = False
        builder = binding.create_pass_builder(self._codegen._tm, tuning)
        builder.getModulePassManager().run(self._final_module, builder)


def _pipeline(library: type) -> type:
    class Pipeline(Compiler):
        def compile_extra(self, function: Any) -> Any:
            self.state.library = library(self.state.targetctx.codegen(), function.__qualname__)
            self.state.library.enable_object_caching()
            return super().compile_extra(function)

    return Pipeline


_KERNEL = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_int64, ctypes.c_int64)
_KERNEL_OPTIONS = {"error_model": "numpy", "pipeline_class": _pipeline(_KernelLibrary)}
_PIECE_OPTIONS = {
    "error_model": "numpy",
    "pipeline_class": _pipeline(_PieceLibrary),
    **dict.fromkeys(("forceinline", "no_cpython_wrapper", "no_cfunc_wrapper", "no_rewrites"), True),
}


def piece(function: Callable[..., Any]) -> Any:
    """A part of a kernel, inlined into its caller."""
    return numba.njit(function, **_PIECE_OPTIONS)


def by_variant(choose: Callable[[Variant], Any]) -> Any:
    """A kernel function `f(call, ...)` that stands for the piece `choose(variant)`.

    Only that piece is compiled.
    """

    def chosen(call: Any, *arguments: Any) -> Any:
        raise TypeError("this function exists only inside kernels")

    @overload(chosen, strict=False, jit_options=_PIECE_OPTIONS)
    def select(call: Any, *arguments: Any) -> Any:
        return choose(call.variant).py_func

    return chosen


@functools.cache
def _source_digest() -> str:
    here = Path(__file__).parent
    sources = [*sorted(here.rglob("*.py")), here.parent / "_layout.py"]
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


@functools.cache
def compiled_kernel(function: Any, record: Record, variant: Variant) -> Any:
    """`function(call, steps, worker)`, callable with a packed record."""
    signature = numba.void(CallType(variant, record), numba.int64, numba.int64)
    compiled = compile_cached(function, signature, numba.cfunc, **_KERNEL_OPTIONS)
    kernel: Any = _KERNEL(compiled.address)
    kernel.address, kernel.compiled = compiled.address, compiled
    return kernel


def thread_count_reader() -> Callable[[], int]:
    """`numba.get_num_threads` for a pool that has started, without the two locks that it takes."""
    from numba.np.ufunc import parallel

    return parallel._get_num_threads
