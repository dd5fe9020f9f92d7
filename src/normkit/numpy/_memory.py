"""Memory for large outputs, recycled once the arrays on it are gone.

The system hands out fresh memory a page at a time, which takes longer than the kernel that fills it.
"""

import contextlib
import sys
from collections import deque
from collections.abc import Callable

import numpy as np

_RECYCLED_FROM = 128 << 10  # bytes; malloc recycles smaller blocks itself
_MOST_IDLE = 256 << 20
_LINE = 64
# Only appends and pops, which need no lock: a lease can end in any thread, and inside `empty_like`.
_idle: deque[np.ndarray] = deque(maxlen=16)


class _Lease:
    """The base of an output and of every view of it."""

    def __init__(self, block: np.ndarray, like: np.ndarray) -> None:
        self.block = block
        start = -(-block.__array_interface__["data"][0] // _LINE) * _LINE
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
    return np.asarray(_Lease(_take(x.nbytes + _LINE), x))
