"""How kernels are compiled and cached. The only file that reaches into Numba's private parts."""

import copy
import ctypes
import functools
import hashlib
import os
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from types import FunctionType
from typing import Any, NamedTuple

import numba
from llvmlite import binding
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler
from numba.extending import overload

from normkit._backends.cpu.kernels.call import CallType, Record, Variant
from normkit._backends.cpu.machine import CONVERTS_FLOAT16, FEATURES
from normkit._core.backend import Unavailable, warn_once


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

    def finalize(self) -> None:
        """Leaves its callees for the kernel to link. Numba would keep two copies of each in every caller, for good."""
        self._finalized = True


class _KernelLibrary(JITCodeLibrary):
    """Optimized once, without the loop passes: the vectors are explicit, and copies of loops only cost time."""

    def add_ir_module(self, module: Any) -> None:
        # A vector that is spilled across the end of a page can double its loop's time.
        for function in module.functions:
            if not function.is_declaration:
                function.attributes.add("nounwind")  # llvmlite omits the alignment if it stands alone
                function.attributes.alignstack = 64
        super().add_ir_module(module)

    def finalize(self) -> None:
        # Callers come first, as the linker drops a function that nothing calls yet.
        self._linking_libraries = list(_callees_first(self, found={}))[::-1]
        super().finalize()

    def _optimize_final_module(self) -> None:
        tuning = binding.create_pipeline_tuning_options(speed_level=2)
        tuning.loop_vectorization = tuning.slp_vectorization = tuning.loop_unrolling = False
        builder = binding.create_pass_builder(self._codegen._tm, tuning)
        builder.getModulePassManager().run(self._final_module, builder)


def _callees_first(library: Any, found: dict[Any, None]) -> dict[Any, None]:
    for callee in library._linking_libraries:
        if callee not in found:
            _callees_first(callee, found)
            found[callee] = None
    return found


def _pipeline(library: type) -> type:
    class Pipeline(Compiler):
        def compile_extra(self, function: Any) -> Any:
            self.state.library = library(self.state.targetctx.codegen(), function.__qualname__)
            self.state.library.enable_object_caching()
            return super().compile_extra(function)

    return Pipeline


_KERNEL = ctypes.CFUNCTYPE(None)  # declared arguments would double the cost of a call, so the integers are C's int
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
    shared = [here / name for name in ("compiler.py", "machine.py", "tuning.py", "../../_core/layout.py")]
    shared.append(here / "../../_core/activations.py")
    return hashlib.sha256(
        b"".join(path.read_bytes() for path in sorted(here.glob("kernels/*.py")) + shared)
    ).hexdigest()


class Kernel(NamedTuple):
    run: Callable[[bytes, int, int], None]  # (packed record, steps, worker), without the GIL
    address: int
    owner: object  # of the machine code


def _compile(function: Callable[..., None], call: CallType) -> Kernel:
    """Through Numba's disk cache, or without it where it cannot be used.

    Numba's key misses edits in other files, and processes that add different signatures to one
    function's index can overwrite each other. So each signature gets a name, and files, of its own.
    """
    if numba.config.DISABLE_JIT:
        raise RuntimeError("NUMBA_DISABLE_JIT is set")
    signature = numba.void(call, numba.int32, numba.int32)
    key = f"{_source_digest()}{signature}{numba.__version__}{numba.config.CPU_NAME}{sorted(FEATURES)}"
    named = FunctionType(function.__code__, function.__globals__)
    named.__qualname__ = f"{function.__name__}_{hashlib.sha256(key.encode()).hexdigest()[:20]}"
    try:
        compiled = numba.cfunc(signature, cache=True, **_KERNEL_OPTIONS)(named)
    except Exception:  # no writable folder, a full disk and a damaged file all raise different types
        compiled = numba.cfunc(signature, **_KERNEL_OPTIONS)(named)
    return Kernel(_KERNEL(compiled.address), compiled.address, compiled)


# A child forked in the middle of compiling would wait for Numba's locks for ever, so the fork waits instead.
_compiling = getattr(numba.core.compiler, "global_compiler_lock", None) or threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_compiling.acquire, after_in_parent=_compiling.release, after_in_child=_compiling.release
    )


@functools.cache
def _kernel_or_none(function: Callable[..., None], record: Record, variant: Variant) -> Kernel | None:
    if not CONVERTS_FLOAT16 and "float16" in variant:
        return None
    try:
        with _compiling:
            return _compile(function, CallType(variant, record))
    except Exception as error:
        cause = f"{type(error).__name__}: {error}".splitlines()[0]
        warn_once("numba", f"Numba {numba.__version__} cannot build a kernel ({cause}); slower formulas serve instead")
        return None


def compiled_kernel(function: Callable[..., None], record: Record, variant: Variant) -> Kernel:
    kernel = _kernel_or_none(function, record, variant)
    if kernel is None:
        raise Unavailable
    return kernel


def numba_threads() -> int:
    """What `numba.set_num_threads` or NUMBA_NUM_THREADS asks for.

    Asking Numba would start its pool, which fixes the process's start method and breaks later forks.
    """
    parallel = sys.modules.get("numba.np.ufunc.parallel")
    if not getattr(parallel, "_is_initialized", False):
        return int(numba.config.NUMBA_NUM_THREADS)
    # Without the two locks that the public function takes.
    return int(getattr(parallel, "_get_num_threads", numba.get_num_threads)())
