"""From the stages' results to `cards.json` and the performance page's tables."""

import copy
import json
import statistics
from pathlib import Path
from typing import Any

from tabulate import tabulate

from gpu import card


def _measured(results: dict[str, Any], stage: str) -> dict[str, Any]:
    return {name: found for name, found in results.get(stage, {}).items() if "error" not in found}


def _over(seconds: dict[str, float], rival: str) -> str:
    return f"{seconds[rival] / seconds['normkit']:.2f}×" if rival in seconds else ""


def _table(rows: list[tuple[object, ...]], *headers: str) -> list[str]:
    return [tabulate(rows, headers, tablefmt="github", disable_numparse=True)] if rows else []


def cards(results: dict[str, Any]) -> dict[str, Any]:
    table = copy.deepcopy(card.tuning.CARDS)
    entry = table.setdefault(card.ARCHITECTURE, {})
    entry["measured on"] = results["environment"]["hardware"]
    for found in _measured(results, "sweep").values():
        entry.setdefault("tuning", {}).update(found["chosen"])
    for depth, found in _measured(results, "products").items():
        entry.setdefault("products", {})[depth] = found["chosen"]
    for step, found in _measured(results, "joint").items():
        entry.setdefault("joint", {})[step] = found["chosen"]
    return table


def page(results: dict[str, Any]) -> str:
    machine, layers = results["environment"], _measured(results, "layers")
    parts = [
        f"`make gpu` on {machine['hardware']}, with PyTorch {machine['torch']} and Triton {machine['triton']}. "
        "Rivals take turns in one process, with `cudnn.benchmark` on."
    ]
    rows: list[tuple[object, ...]] = []
    for name, found in _measured(results, "models").items():
        seconds, peaks = found["seconds"], found["peak bytes"]
        memory = f"{peaks['normkit'] / peaks['eager']:.2f}" if peaks["eager"] else ""
        rows.append(
            (
                name,
                f"{seconds['normkit'] * 1e3:.1f} ms",
                _over(seconds, "eager"),
                _over(seconds, "compile"),
                memory,
                found["target"],
            )
        )
    parts += _table(rows, "Model", "Step", "Over eager", "Over torch.compile", "Peak memory over eager's", "Target")
    rows = []
    for name, found in (layers | _measured(results, "transformers")).items():
        seconds, launches = found["seconds"], ", ".join(f"{time * 1e6:.0f}" for time in found["launches"].values())
        rows.append(
            (
                name,
                launches,
                _over(seconds, "eager"),
                _over(seconds, "compile"),
                _over(seconds, "Liger"),
                f"{seconds['normkit'] / seconds['floor']:.2f}",
            )
        )
    parts += _table(
        rows,
        "Layer, forward plus backward",
        "Each launch, µs",
        "Over eager",
        "Over torch.compile",
        "Over Liger",
        "Time over the floor",
    )
    if layers:
        mean = statistics.geometric_mean(
            found["seconds"]["eager"] / found["seconds"]["normkit"] for found in layers.values()
        )
        parts.append(f"The layers' geometric mean over eager is {mean:.2f}×.")
    rows = [
        (
            step,
            ", ".join(f"{gain:.2f}×" for gain in found["gains"]) if found["chosen"] else "None, so it is off",
            "; ".join(found["seconds"]),
        )
        for step, found in _measured(results, "joint").items()
    ]
    parts += _table(rows, "Joint step", "Gain", "On")
    rows = [
        (dtype, *(f"{found[name]['accuracy']:.1%}" for name in ("normkit", "eager")))
        for dtype, found in _measured(results, "training").items()
    ]
    parts += _table(rows, "ResNet-50 on digits", "Test accuracy: converted", "PyTorch")
    for found in _measured(results, "start").values():
        parts.append(
            f"ResNet-50's first step takes {found['cold']:.1f} s on an empty cache, "
            f"and {found['later']:.1f} s in a later process."
        )
    return "\n\n".join(parts) + "\n"


def write(results: dict[str, Any], out: Path) -> None:
    (out / "cards.json").write_text(json.dumps(cards(results), indent=1) + "\n", "utf-8")
    (out / "performance.md").write_text(page(results), "utf-8")
