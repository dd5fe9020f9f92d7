"""Times rivals in turns, so that a busy moment on the machine slows them all alike."""

import platform
import random
import statistics
import time
from collections.abc import Callable, Iterable, Mapping
from importlib import metadata
from pathlib import Path

import torch

_SHORTEST_TURN = 0.004  # seconds; quicker calls are repeated within a turn


def race(
    rivals: Mapping[str, Callable[[], object]],
    device: torch.device,
    turns: Iterable[object],
    repeats: int | None = None,
    pause: float = 0.0,
) -> dict[str, float]:
    """The median seconds that each rival's call takes, after two calls to warm up.

    Ranks that run collectives must agree on `repeats`, the calls in a turn. Rivals on different thread pools need
    a `pause`, in seconds, for the last one's threads to stop spinning.
    """

    def seconds(call: Callable[[], object], repeats: int) -> float:
        start = time.perf_counter()
        for _ in range(repeats):
            call()
        if device.type != "cpu":
            torch.accelerator.synchronize(device)
        return (time.perf_counter() - start) / repeats

    estimates = {name: min(seconds(call, 1), seconds(call, 1)) for name, call in rivals.items()}
    times: dict[str, list[float]] = {name: [] for name in rivals}
    order = random.Random(0)
    for _ in turns:
        # In a new order each time, or one rival would always find the caches as the same other left them.
        for name, call in order.sample(list(rivals.items()), len(rivals)):
            if pause:
                time.sleep(pause)
                call()
            times[name].append(seconds(call, repeats or max(1, round(_SHORTEST_TURN / estimates[name]))))
    return {name: statistics.median(values) for name, values in times.items()}


def environment(device: torch.device) -> dict[str, object]:
    """What a figure was measured on."""
    if device.type == "cuda":
        hardware = torch.cuda.get_device_name(device)
    else:
        info = Path("/proc/cpuinfo")
        names = [line for line in info.read_text().splitlines() if "model name" in line] if info.exists() else []
        hardware = names[0].partition(": ")[2] if names else platform.processor()
    versions = {name: metadata.version(name) for name in ("torch", "numba", "numpy")}
    return {"hardware": hardware, "threads": torch.get_num_threads(), "python": platform.python_version(), **versions}
