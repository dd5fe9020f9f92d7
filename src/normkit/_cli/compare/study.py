"""Which runs are made. Results are keyed by (label, the value varied), with a result for each seed."""

import statistics
from pathlib import Path
from typing import Any, NamedTuple

import joblib
from tqdm import tqdm

from normkit._cli.compare import results
from normkit._cli.compare.data import Data, load
from normkit._cli.compare.training import METHODS, Result, Setting, train
from normkit._cli.inputs import explained


class Scale(NamedTuple):
    seeds: int
    steps: int
    rates: tuple[float, ...]
    initial_scales: tuple[float, ...]
    batches: tuple[int, ...]
    samples: int  # seen in each run of the batch-size study


FULL = Scale(3, 200, (0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1, 3), (0.1, 0.3, 1, 3, 10), (2, 4, 8, 16, 32, 64), 4096)
# As many samples as its 50 steps of 32 see. With fewer, a large batch would be judged on a handful of steps.
QUICK = Scale(2, 50, (0.003, 0.03, 0.3), (0.3, 3), (4, 32), 50 * 32)


def _study(title: str, settings: dict[Any, Setting], seeds: int, data: Data) -> dict[Any, list[Result]]:
    runs = [setting._replace(seed=seed) for setting in settings.values() for seed in range(seeds)]
    finished = joblib.Parallel(-1, return_as="generator")(joblib.delayed(train)(run, data) for run in runs)
    found = list(tqdm(finished, title, len(runs), leave=False, disable=None))
    return {key: found[place * seeds : (place + 1) * seeds] for place, key in enumerate(settings)}


def _batch_settings(usual: dict[str, Setting], scale: Scale) -> dict[Any, Setting]:
    """Equal numbers of samples, at a rate in proportion to the batch. Ghost runs are cut from the largest batch."""
    settings = {}
    for size in scale.batches:
        for label in ("batch", "ghost", "renorm", "group"):
            base, batch = (
                usual["group" if label == "group" else "batch"],
                scale.batches[-1] if label == "ghost" else size,
            )
            settings[label, size] = base._replace(
                rate=base.rate * batch / base.batch,
                batch=batch,
                steps=scale.samples // batch,
                ghost_size=size if label == "ghost" else None,
                renorm=label == "renorm",
            )
    return settings


def _caption(scale: Scale, quick: bool) -> str:
    caption = (
        f"A run is {scale.steps} steps of 32 samples; in the last table, {scale.samples} samples at each batch size."
    )
    return caption + "\nThese runs are short: they show which methods start fast, not which end best." * quick


def run(data: Path | None, size: int, out: Path, seeds: int | None, target: float, quick: bool) -> str:
    scale, images = QUICK if quick else FULL, load(data, size)
    seeds = seeds or scale.seeds
    with explained(f"cannot create {out}"):
        out.mkdir(parents=True, exist_ok=True)
    sweep = {(method, rate): Setting(method, rate, 0, scale.steps) for method in METHODS for rate in scale.rates}
    by_rate = _study("learning rates", sweep, seeds, images)

    def best(method: str) -> Setting:
        """By training loss, so that the held-out images choose nothing."""
        rate = min(scale.rates, key=lambda rate: statistics.fmean(result.loss for result in by_rate[method, rate]))
        return sweep[method, rate]

    usual = {method: best(method) for method in METHODS}
    watched = {(method, setting.rate): setting._replace(watched=True) for method, setting in usual.items()}
    scaled = {
        (method, factor): setting._replace(initial_scale=factor)
        for method, setting in usual.items()
        for factor in scale.initial_scales
    }
    studies = results.Studies(
        by_rate,
        _study("progress and drift", watched, seeds, images),
        _study("initialization", scaled, seeds, images),
        _study("batch sizes", _batch_settings(usual, scale), seeds, images),
    )
    with explained(f"cannot write to {out}"):
        table = results.write(studies, target, out, _caption(scale, quick))
    return f"{table}\nPlots, this table and every run's numbers are in {out}"
