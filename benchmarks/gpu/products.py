"""The tiles of the covariance step's matrix products: every choice, on the shapes of ResNet-50 and MobileNetV2."""

import statistics
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from gpu import card
from normkit._backends.triton.tiling import depth_of
from normkit._backends.triton.tuning import Product, Products
from normkit.torch._fusions.buffers import empty
from normkit.torch._fusions.covariance.step import Settings, Step


class Case(NamedTuple):
    inputs: int
    outputs: int
    side: int
    added: bool


CASES = [
    Case(16, 96, 112, added=False),
    Case(24, 144, 56, added=False),
    Case(32, 192, 28, added=False),
    Case(64, 256, 56, added=True),
    Case(128, 512, 28, added=True),
    Case(256, 1024, 14, added=True),
]
DEPTHS = sorted({depth_of(case.inputs) for case in CASES})
# Rows, columns, warps, stages and programs.
_SHALLOW = [
    (64, 32, 4, 3, 8), (64, 32, 4, 4, 6), (128, 32, 4, 3, 4), (128, 32, 8, 4, 3), (256, 32, 8, 3, 2), (64, 64, 4, 3, 4),
    (64, 64, 4, 4, 5), (128, 64, 8, 3, 2), (128, 64, 4, 3, 3), (64, 128, 4, 3, 3), (64, 128, 8, 4, 2),
    (128, 128, 8, 3, 2), (64, 256, 8, 3, 2), (32, 128, 4, 4, 4),
]  # fmt: skip
_DEEP = [
    (64, 64, 4, 2, 4), (64, 64, 4, 3, 4), (64, 64, 4, 3, 3), (64, 64, 4, 3, 2), (64, 64, 8, 3, 2), (32, 64, 4, 4, 3),
    (32, 128, 8, 4, 2), (64, 128, 4, 2, 2), (64, 128, 8, 2, 2), (64, 128, 8, 3, 2), (64, 128, 8, 3, 1),
    (128, 64, 8, 3, 2), (128, 64, 8, 3, 1), (128, 64, 4, 3, 2), (128, 128, 8, 2, 1), (128, 128, 8, 3, 1),
    (64, 256, 8, 3, 1),
]  # fmt: skip


def choices(depth: int) -> list[Product]:
    return [Product(*tile) for tile in (_SHALLOW if depth < 64 else _DEEP)][: 1 if card.REHEARSAL else None]


def _step(case: Case, batch: int) -> Callable[[], object]:
    shape = (2, case.inputs, 2, 2) if card.REHEARSAL else (batch, case.inputs, case.side, case.side)
    with torch.device(card.DEVICE):
        x = torch.randn(shape, dtype=torch.bfloat16).contiguous(memory_format=torch.channels_last)
        given = x, torch.randn(case.outputs, case.inputs, 1, 1).to(x), *torch.rand(2, case.outputs)
    settings = Settings(1e-5, "relu" if case.added else "relu6", 0.0, case.added, threads=1)
    y, dy = (empty(Step(x, case.outputs, settings).wide).normal_() for _ in range(2))

    def run() -> None:
        step = Step(x, case.outputs, settings)
        _, kept = step.measure(inputs := step.readable(*given))
        step.by_kernels(dy, given, step.write(inputs, kept, dy if case.added else None, y), kept, wants_dx=True)

    return run


def _steps(depth: int, batch: int) -> list[Callable[[], object]]:
    return [_step(case, batch) for case in CASES if depth_of(case.inputs) == depth]


def _timed(
    steps: list[Callable[[], object]], depth: int, tiles: dict[str, Product]
) -> dict[str, tuple[list[float], Product]]:
    """For each kernel that fits the card."""
    try:
        with card.tuned({"products": {str(depth): tiles}}):
            launches = list(map(card.launch_seconds, steps))
    except RuntimeWarning as warning:
        card.forget_warnings()
        if not any(cause in str(warning) for cause in ("OutOfResources", "PTXASError")):
            raise
        alone = [_timed(steps, depth, {kernel: tile}) for kernel, tile in tiles.items() if len(tiles) > 1]
        return {kernel: result for found in alone for kernel, result in found.items()}
    return {kernel: ([seconds[kernel] for seconds in launches], tile) for kernel, tile in tiles.items()}


def _for_all(depth: int, tile: Product) -> dict[str, Product]:
    return dict.fromkeys(Products._fields, tile) | {"find_moments": tile._replace(columns=min(tile.columns, depth))}


def warm(depth: int, tile: Product) -> None:
    _timed(_steps(depth, batch=1), depth, _for_all(depth, tile))


def sweep(depth: int) -> dict[str, Any]:
    steps = _steps(depth, batch=256)
    found = [_timed(steps, depth, _for_all(depth, tile)) for tile in choices(depth)]
    tried = {
        kernel: sorted(
            (results[kernel] for results in found if kernel in results),
            key=lambda result: statistics.geometric_mean(result[0]),
        )
        for kernel in Products._fields
    }
    chosen = {kernel: results[0][1] for kernel, results in tried.items()}
    return {"usual": list(map(card.launch_seconds, steps)), "tried": tried, "chosen": chosen}
