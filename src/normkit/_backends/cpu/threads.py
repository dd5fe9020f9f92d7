"""The threads that kernels run on. Numba's pool is never started, as that changes the whole process."""

import contextlib
import ctypes
import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

from normkit._backends.cpu.compiler import Kernel, compiled_kernel
from normkit._backends.cpu.kernels import team
from normkit._backends.cpu.kernels.call import Variant
from normkit._core.backend import Unavailable

MOST_THREADS = 256
_FORKED_WITHOUT_EXEC = 0x40  # Linux's PF_FORKNOEXEC, in the ninth field of /proc/PID/stat
_pack_task = team.TASK.packer()

# A parent's threads do not survive a fork, so a child works alone. It may be the first to import this.
forked = False
with contextlib.suppress(OSError):
    forked = bool(int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6]) & _FORKED_WITHOUT_EXEC)


def _after_fork() -> None:
    global forked
    forked = True


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


class Team(Protocol):
    def run(self, kernel: Kernel, record: bytes, steps: int, workers: int) -> None:
        """Calls the kernel once for each worker, and returns when all have ended."""


def _in_turn(kernel: Kernel, record: bytes, steps: int, workers: int) -> None:
    for worker in range(workers):
        kernel.run(record, steps, worker)


def _compiled(function: Callable[..., None]) -> Kernel:
    return compiled_kernel(function, team.TASK, Variant(order="team", dtype="float32"))


def _address(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def _python_function(name: str, *arguments: type) -> Callable[..., int]:
    return ctypes.PYFUNCTYPE(ctypes.c_ssize_t, *arguments)((name, ctypes.pythonapi))


class OpenMPTeam:
    """The threads of the OpenMP runtime that a loaded library uses. Others would compete with them as they spin."""

    def __init__(self, library: str) -> None:
        """Raises AttributeError if the library has none."""
        runtime = ctypes.CDLL(library)
        self.parallel = runtime.GOMP_parallel  # which LLVM's and Intel's runtimes export too
        self.parallel.argtypes = (ctypes.c_void_p, ctypes.c_char_p, ctypes.c_uint, ctypes.c_uint)
        self.thread_number, self.team_size = _address(runtime.omp_get_thread_num), _address(runtime.omp_get_num_threads)
        self.entry = 0

    def run(self, kernel: Kernel, record: bytes, steps: int, workers: int) -> None:
        if workers == 1 or forked:
            return _in_turn(kernel, record, steps, workers)
        try:
            self.entry = self.entry or _compiled(team.join_openmp_team).address
        except Unavailable:
            return _in_turn(kernel, record, steps, workers)
        task = _pack_task(
            kernel=kernel.address,
            steps=steps,
            workers=workers,
            thread_number=self.thread_number,
            team_size=self.team_size,
        )
        self.parallel(self.entry, task + record, workers, 0)


class OwnTeam:
    """Native threads, started as needed. They outlive Python's objects, so their memory is never freed."""

    def __init__(self) -> None:
        self.busy = threading.Lock()
        self.size = 1  # with the caller
        self.allocate = _python_function("PyMem_RawCalloc", ctypes.c_size_t, ctypes.c_size_t)
        self.seats = self.allocate(MOST_THREADS * team.SEAT_WORDS, 8)
        self.acquire = _address(ctypes.pythonapi.PyThread_acquire_lock)
        self.release = _address(ctypes.pythonapi.PyThread_release_lock)

    def _task(self, kernel: Kernel, steps: int, workers: int) -> bytes:
        return _pack_task(
            seats=self.seats,
            kernel=kernel.address,
            steps=steps,
            workers=workers,
            acquire=self.acquire,
            release=self.release,
        )

    def _grow(self, size: int) -> None:
        self.lead = _compiled(team.lead).run
        for helper in range(self.size, size):
            seat = (ctypes.c_int64 * team.SEAT_WORDS).from_address(self.seats + helper * team.SEAT_WORDS * 8)
            for word in (team.HELPER_LOCK, team.CALLER_LOCK):
                seat[word] = _python_function("PyThread_allocate_lock")()
                _python_function("PyThread_acquire_lock", ctypes.c_void_p, ctypes.c_int)(seat[word], 1)
            task = self._task(_compiled(team.run_share), 0, helper)
            own = ctypes.memmove(self.allocate(len(task), 1), task, len(task))
            # Should no thread start, the caller does its share.
            start = _python_function("PyThread_start_new_thread", ctypes.c_void_p, ctypes.c_void_p)
            entry, self.size = _compiled(team.serve).address, helper + 1
            start(entry, own)

    def run(self, kernel: Kernel, record: bytes, steps: int, workers: int) -> None:
        # Where another thread has the team, the cores are taken already.
        if workers == 1 or forked or self.busy.locked():
            return _in_turn(kernel, record, steps, workers)
        try:
            with self.busy:
                if self.size < workers:
                    self._grow(workers)
                self.lead(self._task(kernel, steps, workers) + record, 0, 0)
        except Unavailable:
            _in_turn(kernel, record, steps, workers)


own_team = OwnTeam()
