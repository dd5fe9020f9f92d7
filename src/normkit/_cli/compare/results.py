"""Tables and plots of a comparison. Lines are medians over seeds, and bands and brackets their range."""

import json
import math
import statistics
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure
from tabulate import tabulate

from normkit._cli.compare.training import CHECK_EVERY, METHODS, Result

Study = dict[tuple[str, float], list[Result]]
# label -> (positions, values by position and seed)
Lines = dict[str, tuple[Sequence[float], Any]]
_COLOURS = {label: f"C{place}" for place, label in enumerate((*METHODS, "ghost", "renorm"))}


class Studies(NamedTuple):
    rates: Study
    progress: Study
    initial_scales: Study
    batches: Study


def _accuracies(study: Study) -> Lines:
    lines: dict[str, Any] = {}
    for (label, value), runs in study.items():
        positions, values = lines.setdefault(label, ([], []))
        positions.append(value)
        values.append([run.accuracy * 100 for run in runs])
    return lines


def _series(study: Study, series: Callable[[Result], list[float]], start: int, step: int = 1) -> Lines:
    """Runs that diverged have shorter series, and are left out."""
    lines: Lines = {}
    for (label, _), runs in study.items():
        longest = max(len(series(run)) for run in runs)
        if longest:
            values = np.array([series(run) for run in runs if len(series(run)) == longest]).T
            lines[label] = range(start, start + longest * step, step), values
    return lines


def _plot(path: Path, lines: Lines, **settings: Any) -> None:
    figure = Figure((6.4, 3.4), dpi=110, layout="constrained")
    axes = figure.subplots()
    for label, (positions, values) in lines.items():
        axes.plot(positions, np.median(values, 1), ".-", color=_COLOURS[label], label=label)
        axes.fill_between(positions, np.min(values, 1), np.max(values, 1), color=_COLOURS[label], alpha=0.15, lw=0)
    axes.set(**settings)
    if settings.get("xscale") == "log":
        ticks = next(iter(lines.values()))[0]
        axes.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
        axes.minorticks_off()
    figure.legend(loc="outside right upper", frameon=False)
    figure.savefig(path, metadata={"Software": None})


def _spread(values: Sequence[float], style: str) -> str:
    ordered = sorted(values) or [math.nan]
    middle, low, high = (
        format(value, style) if math.isfinite(value) else "never" if value == math.inf else "-"
        for value in (statistics.median(ordered), ordered[0], ordered[-1])
    )
    return middle if low == high else f"{middle} [{low}, {high}]"


def _summary(studies: Studies, target: float) -> str:
    rows = []
    for (method, rate), runs in studies.progress.items():
        steps = [
            next((n * CHECK_EVERY for n, value in enumerate(run.curve) if value >= target), math.inf) for run in runs
        ]
        trains = [
            value
            for (label, value), sweep in studies.rates.items()
            if label == method and np.median([run.accuracy for run in sweep]) >= target
        ]
        accuracy = _spread([run.accuracy * 100 for run in runs], ".1f")
        gradients = _spread([run.gradients[0] / (run.gradients[-1] or math.nan) for run in runs], ".2g")
        drift = _spread([float(np.mean(run.drift)) for run in runs if run.drift], ".2f")
        rows.append((method, rate, accuracy, _spread(steps, ".0f"), max(trains, default="none"), gradients, drift))
    headers = ("", "best rate", "accuracy (%)", f"steps to {target:.0%}", f"largest rate to {target:.0%}")
    return tabulate(rows, (*headers, "gradient, first / last", "drift"), "github", disable_numparse=True)


def _grid(corner: str, study: Study) -> str:
    lines = _accuracies(study)
    rows = [(label, *(_spread(seeds, ".0f") for seeds in values)) for label, (_, values) in lines.items()]
    return tabulate(rows, (corner, *map(str, next(iter(lines.values()))[0])), "github", disable_numparse=True)


def write(studies: Studies, target: float, out: Path, caption: str) -> str:
    accuracy = {"ylabel": "held-out accuracy (%)"}
    progress = _series(studies.progress, lambda run: [value * 100 for value in run.curve], 0, CHECK_EVERY)
    _plot(out / "steps.png", progress, xlabel="step, at each method's best rate", **accuracy)
    for name, study, label in (
        ("learning_rate", studies.rates, "learning rate"),
        ("initialization", studies.initial_scales, "initial weights, times He's"),
        ("batch_size", studies.batches, "samples per statistic"),
    ):
        _plot(out / f"{name}.png", _accuracies(study), xlabel=label, xscale="log", **accuracy)
    gradients = _series(studies.progress, lambda run: run.gradients, 1)
    _plot(
        out / "gradients.png",
        gradients,
        xlabel="convolution",
        ylabel="|gradient| / |weights| at the start",
        yscale="log",
    )
    drift = _series(studies.progress, lambda run: run.drift, 2)
    _plot(out / "drift.png", drift, xlabel="convolution", ylabel=f"its input's change in {CHECK_EVERY} steps (std)")

    runs = [
        {"study": name, "label": label, "value": value, "seed": seed, **run._asdict()}
        for name, study in studies._asdict().items()
        for (label, value), seeds in study.items()
        for seed, run in enumerate(seeds)
    ]
    # JSON has no NaN or infinity.
    (out / "runs.json").write_text(json.dumps(json.loads(json.dumps(runs), parse_constant=lambda name: None)) + "\n")
    grids = (
        _grid("accuracy by initial scale", studies.initial_scales),
        _grid("accuracy by batch size", studies.batches),
    )
    table = "\n\n".join((f"Median [lowest, highest] over seeds. {caption}", _summary(studies, target), *grids)) + "\n"
    (out / "table.md").write_text(table, "utf-8")
    return table
