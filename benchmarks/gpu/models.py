"""Whole models: a step before and after `convert`, and the joint steps one at a time."""

import copy
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torchvision
from torch import nn

import normkit.torch as nk
from gpu import card
from normkit._cli.timing import race
from normkit._core.backend import Limit

BF16, FP16 = torch.bfloat16, torch.float16


class Case(NamedTuple):
    model: str
    batch: int
    dtype: torch.dtype = BF16
    channels_last: bool = True
    mode: str = "train"  # or "frozen", or "infer"
    compiled: bool = False  # whether torch.compile is a rival
    target: str = "no slower than eager"

    @property
    def name(self) -> str:
        layout = "channels last" if self.channels_last else "channels first"
        mode = "" if self.mode == "train" else f", {self.mode}"
        return f"{self.model}, batch {self.batch}, {str(self.dtype).removeprefix('torch.')}, {layout}{mode}"


CASES = [
    Case("resnet50", 256, compiled=True, target="1.8× eager, 1.25× compile, 0.75 of the memory"),
    Case("mobilenet_v2", 256, target="2× eager"),
    *(Case("resnet50", batch) for batch in (64, 32, 8)),
    *(Case(name, 128, FP16, False, target="1.3× eager") for name in ("resnet50", "efficientnet_b0", "densenet121")),
    Case("resnet50", 1, mode="infer"),
    Case("convnext_tiny", 64),
    Case("vit_b_16", 64, channels_last=False),
]

_MB = 1 << 20
_HALVES = ("bfloat16", "float16")


def _in_both_layouts(size: int) -> Limit:
    return Limit(size * _MB, least_bytes_first=size * _MB)


# For each joint step: the models that it concerns, and the limits to choose from. The first turns it off.
JOINT: dict[str, tuple[list[Case], list[dict[str, tuple[int, ...]]]]] = {
    "covariance": (CASES[:3], [{}, *({"bfloat16": (size * _MB, 256)} for size in (48, 128))]),
    "pooling": (
        [CASES[0], CASES[2], CASES[5]],
        [
            {},
            *(
                dict.fromkeys(_HALVES, limit)
                for limit in (Limit(128 * _MB), _in_both_layouts(128), _in_both_layouts(64))
            ),
        ],
    ),
    "branch sum": (CASES[:3:2], [{}, *(dict.fromkeys(_HALVES, (size * _MB,)) for size in (48, 128))]),
    "scaled weights": (
        [Case("resnet50", batch, mode="frozen") for batch in (256, 64)],
        [{}, *(dict.fromkeys(("float32", *_HALVES), (size * _MB,)) for size in (48, 128))],
    ),
}


def _original(case: Case) -> tuple[nn.Module, torch.Tensor]:
    layout = torch.channels_last if case.channels_last else torch.contiguous_format
    batch, side = (min(case.batch, 2), 32) if card.REHEARSAL else (case.batch, 224)
    with torch.device(card.DEVICE):
        model = torchvision.models.get_model(case.model, **{"image_size": side} if "vit" in case.model else {})
        x = torch.randn(batch, 3, side, side).contiguous(memory_format=layout)
    model = model.to(memory_format=layout).train(case.mode != "infer")
    return nk.freeze(model) if case.mode == "frozen" else model, x


def _step(
    case: Case, model: Callable[[torch.Tensor], torch.Tensor], owner: nn.Module, x: torch.Tensor
) -> Callable[[], object]:
    def step() -> None:
        with torch.set_grad_enabled(case.mode != "infer"), torch.autocast(card.DEVICE.type, case.dtype):
            loss = model(x).float().square().mean()
        if loss.requires_grad:
            loss.backward()
            owner.zero_grad()

    # The interpreter would take minutes, so a rehearsal launches nothing.
    return (lambda: card.runtime.rehearse(step)) if card.REHEARSAL else step


def _rivals(case: Case) -> dict[str, Callable[[], object]]:
    original, x = _original(case)
    converted = nk.convert(copy.deepcopy(original))
    rivals = {"normkit": _step(case, converted, converted, x), "eager": _step(case, original, original, x)}
    if case.compiled:
        compiled = torch.compile(original, backend="eager" if card.REHEARSAL else "inductor")
        rivals["compile"] = _step(case, compiled, original, x)
    return rivals


def warm(case: Case, rival: str) -> None:
    _rivals(case)[rival]()


def peak_bytes(step: Callable[[], object]) -> int:
    if card.REHEARSAL:
        return 0
    torch.cuda.reset_peak_memory_stats()
    step()
    return torch.cuda.max_memory_allocated()


def host_seconds(step: Callable[[], object]) -> float:
    """Until all is launched. It is the least that a step can take."""
    start = time.perf_counter()
    step()
    seconds = time.perf_counter() - start
    if not card.REHEARSAL:
        torch.cuda.synchronize()
    return seconds


def measure(case: Case) -> dict[str, Any]:
    rivals = _rivals(case)
    seconds = race(rivals, card.DEVICE, range(card.TURNS), repeats=1 if card.REHEARSAL else 3)
    return {
        "seconds": seconds,
        "host seconds": {name: min(host_seconds(step), host_seconds(step)) for name, step in rivals.items()},
        "peak bytes": {name: peak_bytes(step) for name, step in rivals.items()},
        "target": case.target,
    }


def profile(case: Case) -> dict[str, Any]:
    return {name: card.profile(step) for name, step in _rivals(case._replace(compiled=False)).items()}


def _with_limits(step: str, case: Case) -> dict[str, Callable[[], object]]:
    original, x = _original(case)

    def limited(limits: dict[str, tuple[int, ...]]) -> Callable[[], object]:
        model = nk.convert(copy.deepcopy(original))  # its own, as blocks remember their steps
        run = _step(case, model, model, x)
        return lambda: card.tuned({"joint": {step: limits}})(run)()

    return {str(place): limited(limits) for place, limits in enumerate(JOINT[step][1])}


def warm_joint(step: str, case: Case) -> None:
    for run in _with_limits(step, case).values():
        run()


def measure_joint(step: str) -> dict[str, Any]:
    """The quickest limits that pay: they save memory or a percent of time, and cost no model more than a percent."""
    cases, choices = JOINT[step]
    seconds, peaks = {}, {}
    for case in cases:
        rivals = _with_limits(step, case)
        seconds[case.name] = list(
            race(rivals, card.DEVICE, range(card.TURNS), repeats=1 if card.REHEARSAL else 2).values()
        )
        peaks[case.name] = list(map(peak_bytes, rivals.values()))
    gains = [[times[0] / times[place] for times in seconds.values()] for place in range(len(choices))]

    def pays(place: int) -> bool:
        saves = any(sizes[place] < 0.98 * sizes[0] for sizes in peaks.values())
        return min(gains[place]) >= 0.99 and (saves or max(gains[place]) >= 1.01)

    best = max(filter(pays, range(1, len(choices))), key=lambda place: sum(gains[place]), default=0)
    return {"choices": choices, "seconds": seconds, "peak bytes": peaks, "gains": gains[best], "chosen": choices[best]}


def first_step() -> dict[str, float]:
    """In new processes: on an empty cache, then on the one that it leaves. PyTorch's own start is left out."""
    with tempfile.TemporaryDirectory() as folder:
        environment = os.environ | {"TRITON_CACHE_DIR": folder}
        command = [sys.executable, "-m", "gpu.models"]
        return {name: float(subprocess.check_output(command, env=environment)) for name in ("cold", "later")}


if __name__ == "__main__":
    for rival_step in [*reversed(_rivals(CASES[0]._replace(compiled=False)).values())]:
        start = time.perf_counter()
        rival_step()
        if not card.REHEARSAL:
            torch.cuda.synchronize()
    print(time.perf_counter() - start)
