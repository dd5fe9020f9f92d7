"""The addresses of arrays, and memory for large outputs, recycled once the arrays on it are gone.

The system hands out fresh memory a page at a time, which takes longer than the kernel that fills it.
"""

import contextlib
import ctypes
import sys
from collections import deque
from collections.abc import Callable

import numpy as np

from normkit._backends.cpu.machine import CACHE_LINE

_RECYCLED_FROM = 512 << 10  # bytes; malloc recycles smaller blocks well enough
_MOST_IDLE = 256 << 20
# Only appends and pops, which need no lock: a lease can end in any thread, and inside `empty_like`.
_idle: deque[np.ndarray] = deque(maxlen=16)


_pointer_at, _HEADER = ctypes.c_size_t.from_address, object.__basicsize__


def address_of(array: np.ndarray) -> int:
    """NumPy's C interface fixes the pointer's place, and its Python interfaces take six times longer."""
    return _pointer_at(id(array) + _HEADER).value


class _Lease:
    """The base of an output and of every view of it."""

    def __init__(self, block: np.ndarray, like: np.ndarray) -> None:
        self.block = block
        start = -(-address_of(block) // CACHE_LINE) * CACHE_LINE
        self.__array_interface__ = {
            "version": 3,
            "data": (start, False),
            "shape": like.shape,
            "typestr": like.dtype.str,
        }

    def __del__(self, exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        if not exiting() and self.block.nbytes <= _MOST_IDLE // 2:
            _idle.append(self.block)
            _trim()


def _trim() -> None:
    with contextlib.suppress(IndexError):
        while sum(block.nbytes for block in _idle.copy()) > _MOST_IDLE:
            _idle.popleft()


def _take(size: int) -> np.ndarray:
    with contextlib.suppress(IndexError):
        for _ in range(len(_idle)):
            block = _idle.pop()
            if block.nbytes == size:
                return block
            _idle.appendleft(block)
    return np.empty(size, np.uint8)


def empty_like(x: np.ndarray) -> np.ndarray:
    """In C order. A large one starts on a cache line, which NumPy's allocator does not promise."""
    if x.nbytes < _RECYCLED_FROM:
        return np.empty(x.shape, x.dtype)
    return np.asarray(_Lease(_take(x.nbytes + CACHE_LINE), x))
