"""The card, or in a rehearsal Triton's interpreter, and how its launches are timed and tuned."""

import collections
import contextlib
import copy
import gc
import os
import statistics
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch

from normkit._backends import triton
from normkit._backends.triton import runtime, tuning
from normkit._core import backend, cache

REHEARSAL = os.environ.get("NORMKIT_BACKEND") == "triton"
DEVICE = torch.device("cpu") if REHEARSAL else torch.device("cuda", 0)
ARCHITECTURE = tuning.architecture(DEVICE)
TURNS = 1 if REHEARSAL else 5

# A kernel that fails its trial, and a launcher that is abandoned, each give one.
warnings.filterwarnings("error", "normkit", RuntimeWarning)


def check_direct_launches() -> None:
    if not runtime.Kernel.direct:
        raise RuntimeError("the direct launcher was abandoned")


def forget_warnings() -> None:
    """Each is given once, and a later failure must not pass in silence."""
    backend._warned.clear()


def release_memory() -> None:
    gc.collect()  # a converted model refers to itself
    if not REHEARSAL:
        torch.cuda.empty_cache()


def warm(job: Callable[[], object]) -> bool:
    """In a worker. It fills the caches on disk; what fails here fails again, and is reported, when it is timed."""
    from torch._inductor import config

    torch.set_num_threads(1)
    # Under contention the compiler would tune its kernels badly, and remember that.
    config.autotune_local_cache, config.compile_threads = False, 2
    try:
        job()
    except Exception as error:
        print(f"while compiling {job}: {error!r}"[:300], flush=True)
        return False
    finally:
        forget_warnings()
        release_memory()
    return True


def use(cards: dict[str, Any]) -> None:
    """In place of `cards.json`. Only a change of constants needs new plans."""
    before, tuning.CARDS = tuning.tuning_for(DEVICE), cards
    if tuning.tuning_for(DEVICE) != before:
        cache.plans.clear()
        triton.backend.cache_clear()


@contextlib.contextmanager
def tuned(entry: dict[str, dict[str, Any]]) -> Iterator[None]:
    """Runs with more in this card's entry."""
    before = tuning.CARDS
    cards = copy.deepcopy(before)
    for part, values in entry.items():
        cards.setdefault(ARCHITECTURE, {}).setdefault(part, {}).update(values)
    use(cards)
    try:
        yield
    finally:
        use(before)


def profile(step: Callable[[], object]) -> list[tuple[str, float]]:
    """Each kernel of a step, in order, with its microseconds. The profiler slows all launches that come after it."""
    step()
    kinds = torch.profiler.ProfilerActivity
    with torch.profiler.profile(activities=[kinds.CPU if REHEARSAL else kinds.CUDA]) as profiler:
        step()
        if not REHEARSAL:
            torch.cuda.synchronize()
    kernels = [event for event in profiler.events() if event.device_type.name == DEVICE.type.upper()]
    kernels.sort(key=lambda event: event.time_range.start)
    return [(event.name[:120], round(event.time_range.elapsed_us(), 1)) for event in kernels]


def launch_seconds(step: Callable[[], object]) -> dict[str, float]:
    """The card's time for each launch of a step."""

    def mark() -> Any:
        if REHEARSAL:
            return time.perf_counter()
        (event := torch.cuda.Event(enable_timing=True)).record()
        return event

    def timed(kernel: runtime.Kernel, *arguments: Any) -> None:
        name, variant = (kernel.function.__name__, *kernel.constants)[-2:]
        start = mark()
        launch(kernel, *arguments)
        marks[f"{name}, backward" if getattr(variant, "backward", False) else name].append((start, mark()))

    step()
    marks, launch = collections.defaultdict(list), runtime.Kernel.launch
    ballast = torch.empty(1 if REHEARSAL else 1 << 30, dtype=torch.uint8, device=DEVICE)
    runtime.Kernel.launch = timed
    try:
        for _ in range(TURNS):
            for _ in range(4):  # so that the host runs ahead, and the cache is cold
                ballast.zero_()
            step()
    finally:
        runtime.Kernel.launch = launch
    if REHEARSAL:
        return {name: statistics.median(end - start for start, end in pairs) for name, pairs in marks.items()}
    torch.cuda.synchronize()
    return {name: statistics.median(a.elapsed_time(b) for a, b in pairs) / 1e3 for name, pairs in marks.items()}
