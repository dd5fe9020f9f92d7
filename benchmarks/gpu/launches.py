"""Single layers of 50 MB and more: each launch, the rivals, and a sweep of the tuning constants."""

import statistics
from collections.abc import Callable
from typing import Any

import layers
import torch
import transformers_and_diffusion
from cases import Case

from gpu import card
from normkit._cli.timing import race

_B = "bfloat16"
SWEPT = {
    "channels": [
        Case("batch", (256, 256, 56, 56), _B, True, "relu", residual=True),
        Case("batch", (256, 64, 56, 56), _B, True, "relu"),
        Case("batch", (256, 256, 14, 14), _B, True, "relu"),
        Case("batch", (128, 256, 56, 56), "float16", False, "relu"),
    ],
    "short units": [
        Case("group", (256, 2048, 7, 7), _B, False, "silu"),
        Case("group", (256, 2048, 7, 7), _B, True, "silu"),
        Case("group", (128, 1024, 14, 14), _B, False, "relu"),
    ],
    "rows": [Case("layer", (256, 197, 768), _B), Case("rms", (8, 2048, 4096), _B)],
    "long rows": [Case("layer", (32, 256 * 56 * 56), _B), Case("layer", (120, 1 << 18), _B)],
}
CASES = [
    *SWEPT["channels"],
    *SWEPT["rows"],
    *SWEPT["short units"],
    *SWEPT["long rows"],
    Case("batch", (256, 64, 112, 112), _B, True, "relu"),
    Case("batch", (256, 24, 112, 112), _B, True),
    Case("batch", (256, 144, 56, 56), _B, True, "silu"),
    Case("batch", (256, 2048, 7, 7), _B, True, "relu", residual=True),
    Case("batch", (256, 2048, 7, 7), _B, False, "relu"),
    Case("batch", (128, 256, 56, 56), activation="relu"),
    Case("group", (32, 320, 64, 64), _B, False, "silu"),
    Case("group", (4, 128, 512, 512), _B, True, "silu"),
    Case("instance", (2, 32, 128, 128, 128), "float16", False, "leaky_relu"),
    Case("layer", (256, 3136, 96), _B),
    Case("rms", (128, 4096, 128), _B),
]
TRANSFORMERS = [(name, width) for width in (4096, 128, 1152, 8192) for name in transformers_and_diffusion.TRAFFIC]
# What to try for each constant, and the family of kernels that it concerns.
CHOICES: dict[str, list[dict[str, int]]] = {
    "channels": [
        {"programs_a_multiprocessor": 3, "most_registers": 80},
        {"programs_a_multiprocessor": 4, "warps": 4},
        {"programs_a_multiprocessor": 4, "warps": 4, "tile_bytes": 4096},
        {"programs_a_multiprocessor": 4, "most_registers": 64, "tile_bytes": 4096},
        {"programs_a_multiprocessor": 1, "stages": 6},
        *({"tile_bytes": size} for size in (4096, 16384)),
        *({"tiles_a_writer": count} for count in (2, 4, 16)),
        *({"stages": count} for count in (1, 2, 4)),
        {"tiles_a_writer": 1, "stages": 1},
        {"fan": 16},
        {"fan": 64},
    ],
    "short units": [{"short_unit_warps": 1}, {"short_unit_warps": 4}, {"short_unit_elements": 0}],
    "rows": [{"forward_row_elements": 16}, {"backward_row_elements": 12}, {"backward_row_elements": 32}],
    "long rows": [{"long_row_strip": 8192}, {"long_row_gradients": 4096}, {"fewest_pieces": 2}],
}
_WORTH_A_CHANGE = 1.02


def swept_by(family: str) -> list[Case]:
    """Its own cases first. The channels' constants reach the rows too."""
    return SWEPT[family] + (SWEPT["rows"] if family == "channels" else [])


def _sized(case: Case) -> Case:
    if not card.REHEARSAL:
        return case
    trailing = case.norm in ("layer", "rms")
    return case._replace(shape=(2, 2, 32) if trailing else (2, 8, *[2] * (len(case.shape) - 2)))


def _rivals(case: Case, compiled: bool = False) -> dict[str, Callable[[], object]]:
    return layers.rivals(_sized(case), str(card.DEVICE), compiled=compiled and not card.REHEARSAL, with_peers=False)


def warm(case: Case, constants: dict[str, int] | None = None) -> None:
    with card.tuned({"tuning": constants or {}}):
        for name, step in _rivals(case, compiled=constants is None).items():
            if name in ("normkit", "compile"):
                step()


def measure(case: Case) -> dict[str, Any]:
    return _raced(_rivals(case, compiled=True))


def _raced(rivals: dict[str, Callable[[], object]]) -> dict[str, Any]:
    seconds = race(rivals, card.DEVICE, range(card.TURNS))
    return {"seconds": seconds, "launches": card.launch_seconds(rivals["normkit"])}


def _of_transformer(name: str, width: int) -> dict[str, Callable[[], object]]:
    shape = (2, 2, 32) if card.REHEARSAL else (32, (1 << 21) // width, width)
    return transformers_and_diffusion.rivals(name, shape, torch.bfloat16, compiled=not card.REHEARSAL)


def warm_transformer(name: str, width: int) -> None:
    for step in _of_transformer(name, width).values():
        step()


def measure_transformer(name: str, width: int) -> dict[str, Any]:
    return _raced(_of_transformer(name, width))


def sweep(family: str) -> dict[str, Any]:
    """Each choice alone, then those that gained together. The best stands, unless it slows some case."""
    steps, launches = [_rivals(case)["normkit"] for case in swept_by(family)], {}

    def seconds(constants: dict[str, int]) -> list[float]:
        with card.tuned({"tuning": constants}):
            launches[str(constants)] = found = list(map(card.launch_seconds, steps))
        return [sum(each.values()) for each in found]

    def tried(constants: dict[str, int]) -> dict[str, Any]:
        try:
            gains = [before / after for before, after in zip(usual, seconds(constants), strict=True)]
        except RuntimeWarning as warning:  # such a kernel may not fit the card
            card.forget_warnings()
            return {"constants": constants, "gain": 0.0, "error": str(warning)}
        own = statistics.geometric_mean(gains[: len(SWEPT[family])])
        return {"constants": constants, "gains": gains, "gain": own if min(gains) > 0.95 else 0.0}

    usual = seconds({})
    results = sorted(map(tried, CHOICES[family]), key=lambda result: result["gain"])
    winners = [result["constants"] for result in results if result["gain"] >= _WORTH_A_CHANGE]
    if len(winners) > 1:
        results.append(tried({name: value for constants in winners for name, value in constants.items()}))
    best = max(results, key=lambda result: result["gain"])
    return {"launches": launches, "results": results, "chosen": best["constants"] if winners else {}}
