"""Compiled code that spreads a kernel over threads, which never touch Python."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from normkit._backends.cpu.compiler import piece
from normkit._backends.cpu.kernels.call import Call, Record
from normkit._backends.cpu.kernels.memory import INT, LONG, Pointer
from normkit._backends.cpu.kernels.simd import Emitter, call_llvm
from normkit._backends.cpu.machine import X86
from normkit._backends.cpu.tuning import SPINS

# The kernel's own record follows a task in memory. The last four fields are addresses of C functions.
TASK = Record(
    addresses={"seats": "int64"},
    numbers=(),
    integers=("kernel", "steps", "workers", "thread_number", "team_size", "acquire", "release"),
)
_TASK_BYTES = 8 * len(TASK.slots)

# The words of a helper thread's seat, which has cache lines of its own. A thread sleeps on one of the two locks.
STATE, POSTED_TASK, HELPER_LOCK, CALLER_LOCK = range(4)
SEAT_WORDS = 16
_IDLE, _POSTED, _RUNNING, _SLEEPER = 0, 1, 2, 4


def _on_words(emit: Callable[..., Any]) -> Any:
    """A kernel function whose arguments and result are addresses or integers."""

    @intrinsic
    def function(_: Any, *arguments: Any) -> Emitter:
        def unpacked(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            return emit(builder, *(builder.extract_value(values[0], place) for place in range(len(arguments))))

        return types.int64(types.StarArgTuple.from_types(arguments)), unpacked

    return function


@_on_words
def _invoke(builder: Any, address: Any, *arguments: Any) -> Any:
    kind = ir.FunctionType(INT, [argument.type for argument in arguments])
    return builder.sext(builder.call(builder.inttoptr(address, kind.as_pointer()), arguments), LONG)


@_on_words
def _look(builder: Any, word: Any) -> Any:
    if X86:
        call_llvm(builder, "llvm.x86.sse2.pause", ir.VoidType(), [])
    return builder.load_atomic(word, "acquire", 8)


_address = _on_words(lambda builder, pointer: builder.ptrtoint(pointer, LONG))
_exchange = _on_words(lambda builder, word, new: builder.atomic_rmw("xchg", word, new, "seq_cst"))
_replace = _on_words(
    lambda builder, word, old, new: builder.zext(
        builder.extract_value(builder.cmpxchg(word, old, new, "seq_cst"), 1), LONG
    )
)


@piece
def _work(task: Call, worker: int) -> None:
    _invoke(task.kernel, _address(task) + _TASK_BYTES, task.steps, worker)


def join_openmp_team(task: Call, steps: int, worker: int) -> None:
    """The team may be smaller than was asked for."""
    for share in range(_invoke(task.thread_number), task.workers, _invoke(task.team_size)):
        _work(task, share)


@piece
def _wait_while(task: Call, seat: Pointer, state: int, lock: int) -> None:
    for _ in range(SPINS):
        if _look(seat + STATE) != state:
            return
    if _replace(seat + STATE, state, state | _SLEEPER):
        _invoke(task.acquire, seat[lock], 1)


@piece
def _announce(task: Call, seat: Pointer, state: int, lock: int) -> None:
    if _exchange(seat + STATE, state) & _SLEEPER:
        _invoke(task.release, seat[lock])


def lead(task: Call, steps: int, worker: int) -> None:
    """The caller's side. It takes back any share whose helper has not started, so a busy machine costs no wait."""
    for helper in range(1, task.workers):
        seat = task.seats + helper * SEAT_WORDS
        seat[POSTED_TASK] = _address(task)
        _announce(task, seat, _POSTED, HELPER_LOCK)
    _work(task, 0)
    for helper in range(1, task.workers):
        if _replace(task.seats + (helper * SEAT_WORDS + STATE), _POSTED, _IDLE):
            _work(task, helper)
    for helper in range(1, task.workers):
        _wait_while(task, task.seats + helper * SEAT_WORDS, _RUNNING, CALLER_LOCK)


def run_share(task: Call, steps: int, worker: int) -> None:
    _work(task, worker)


def serve(own: Call, steps: int, worker: int) -> None:
    """A helper's life. In its own task, `workers` is its number and `kernel` is `run_share`."""
    seat = own.seats + own.workers * SEAT_WORDS
    while True:
        _wait_while(own, seat, _IDLE, HELPER_LOCK)
        if _replace(seat + STATE, _POSTED, _RUNNING):
            _invoke(own.kernel, seat[POSTED_TASK], 0, own.workers)
            _announce(own, seat, _IDLE, CALLER_LOCK)
