"""Runs a kernel on several workers, through Numba's thread pool where that is safe."""

import ctypes
import functools
import multiprocessing
import os
import sys
import threading
from collections.abc import Callable
from typing import Any

import numba
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from normkit._cpu.compiler import compile_cached, thread_count_reader
from normkit._cpu.simd import Emitter

_address_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object)(("PyBytes_AsString", ctypes.pythonapi))
_MOST_THREADS = 256
# A worker may be the first to import this, too late for the hook below.
_forked = multiprocessing.parent_process() is not None and multiprocessing.get_start_method(True) == "fork"
_start_lock = threading.Lock()
# Not made in `_pool`, which threads that arrive together each run once.
_workqueue_lock = threading.Lock()


def _after_fork() -> None:
    # OpenMP's threads do not survive a fork, and the child dies on its first parallel loop.
    global _forked
    _forked = True


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


@intrinsic
def _invoke(_: Any, address: Any, record: Any, steps: Any, worker: Any) -> Emitter:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        kernel = ir.FunctionType(ir.VoidType(), [ir.IntType(64)] * 3).as_pointer()
        builder.call(builder.inttoptr(values[0], kernel), values[1:])

    return types.void(*[types.int64] * 4), emit


def _spread(address: int, record: int, steps: int, workers: int) -> None:
    for worker in numba.prange(workers):
        _invoke(address, record, steps, worker)


@functools.cache
def _pool() -> tuple[Callable[..., None], Any, Callable[[], int]]:
    """The one parallel loop that all kernels share, the lock that it needs, and its thread count."""
    torch = sys.modules.get("torch")
    with _start_lock:
        threads = torch and torch.get_num_threads()
        numba.get_num_threads()
        # Starting Numba's pool resets the thread count of the OpenMP runtime that PyTorch shares.
        if torch and torch.get_num_threads() != threads:
            torch.set_num_threads(threads)
    signature = types.void(*[types.int64] * 4)
    spread = compile_cached(_spread, signature, numba.njit, parallel=True, nogil=True)
    # The workqueue layer aborts the process on concurrent calls.
    lock = _workqueue_lock if numba.threading_layer() == "workqueue" else None
    return spread, lock, thread_count_reader()


def run(kernel: Any, record: bytes, steps: int, workers: int) -> None:
    if workers == 1 or _forked:
        for worker in range(workers):
            kernel(record, steps, worker)
        return
    spread, lock, pool_threads = _pool()
    before = pool_threads()
    if before != workers:
        numba.set_num_threads(workers)
    if lock is None:
        spread(kernel.address, _address_of(record), steps, workers)
    else:
        with lock:
            spread(kernel.address, _address_of(record), steps, workers)
    if before != workers:
        numba.set_num_threads(before)


def usable_threads(wanted: int) -> int:
    return min(wanted, numba.config.NUMBA_NUM_THREADS, _MOST_THREADS)


def numba_threads() -> int:
    """The count that `numba.set_num_threads` or NUMBA_NUM_THREADS asks for."""
    if _forked:
        return 1
    return _pool()[2]()
