"""Runs the stages, most telling first. Each result is written as it comes, so a run that is cut short still counts.

It leaves `cards.json`, for `src/normkit/_backends/triton`, and `performance.md`, for the performance page. Named
stages run in the order given, each with the constants chosen so far: `sweep joint models` tunes, then measures.
"""

import argparse
import functools
import itertools
import json
import multiprocessing
import os
import sys
import time
import traceback
from collections.abc import Callable
from concurrent import futures
from pathlib import Path
from typing import Any

# Each stage, and the seconds after which it starts nothing more.
STAGES = {
    "smoke": 60,
    "tests": 150,
    "models": 70,
    "layers": 35,
    "transformers": 20,
    "sweep": 30,
    "products": 30,
    "joint": 35,
    "training": 30,
    "profiles": 45,
    "start": 30,
    "huge": 40,
}
_LONGEST_COMPILING = 150


def _jobs(out: Path, seconds: dict[str, float]) -> tuple[dict[str, dict[str, Callable[[], Any]]], dict[str, list[Any]]]:
    """For each stage: what it measures, by name, and what can be compiled for it beforehand."""
    from gpu import checks, launches, models, products, training

    job = functools.partial
    measured = {
        "smoke": {"smoke": checks.smoke},
        "tests": {"tests": job(checks.tests, out, seconds["tests"])},
        "models": {case.name: job(models.measure, case) for case in models.CASES},
        "layers": {case.name: job(launches.measure, case) for case in launches.CASES},
        "transformers": {
            f"{name}, width {width}": job(launches.measure_transformer, name, width)
            for name, width in launches.TRANSFORMERS
        },
        "sweep": {family: job(launches.sweep, family) for family in launches.CHOICES},
        "products": {str(depth): job(products.sweep, depth) for depth in products.DEPTHS},
        "joint": {step: job(models.measure_joint, step) for step in models.JOINT},
        "training": {str(dtype).removeprefix("torch."): job(training.compare, dtype) for dtype in training.DTYPES},
        "profiles": {case.name: job(models.profile, case) for case in models.CASES},
        "start": {"first step": models.first_step},
        "huge": {"tests": job(checks.huge, out, seconds["huge"])},
    }
    ahead = {
        "models": [job(models.warm, case, "compile") for case in models.CASES if case.compiled]
        + [job(models.warm, case, "normkit") for case in models.CASES],
        "layers": [job(launches.warm, case) for case in launches.CASES],
        "transformers": [job(launches.warm_transformer, *case) for case in launches.TRANSFORMERS],
        "sweep": [
            job(launches.warm, case, constants)
            for family, choices in launches.CHOICES.items()
            for constants in choices
            for case in launches.swept_by(family)
        ],
        "products": [job(products.warm, depth, tile) for depth in products.DEPTHS for tile in products.choices(depth)],
        "joint": [job(models.warm_joint, step, cases[0]) for step, (cases, _) in models.JOINT.items()],
    }
    return measured, ahead


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stages", nargs="*", metavar="STAGE", help=f"of {', '.join(STAGES)}; by default, all")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--patience", type=float, default=1, help="a factor on each stage's time")
    parser.add_argument("--rehearse", action="store_true", help="in Triton's interpreter, on tiny inputs")
    options = parser.parse_args()
    if unknown := set(options.stages) - set(STAGES):
        parser.error(f"no stage is called {unknown.pop()}")
    if options.rehearse:
        os.environ.update(NORMKIT_BACKEND="triton", TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="")

    import torch

    if not (options.rehearse or torch.cuda.is_available()):
        parser.error("PyTorch sees no GPU; --rehearse runs every stage without one")

    from gpu import card, publish
    from normkit._cli.timing import environment

    options.out.mkdir(parents=True, exist_ok=True)
    torch.backends.cudnn.benchmark = True
    stages = list(dict.fromkeys(["smoke", *(options.stages or STAGES)]))
    seconds = {stage: limit * options.patience for stage, limit in STAGES.items()}
    measured, ahead = _jobs(options.out, seconds)
    results: dict[str, Any] = {"environment": environment(card.DEVICE) | {"triton": card.runtime.VERSION}}
    failures, begun = [], time.monotonic()

    def run(stage: str) -> None:
        deadline, found = time.monotonic() + seconds[stage], results.setdefault(stage, {})
        for name, job in measured[stage].items():
            if found and time.monotonic() > deadline:
                found[name] = {"error": "out of time"}
                continue
            try:
                found[name] = job()
                card.check_direct_launches()
            except Exception:
                found[name] = {"error": traceback.format_exc(limit=-4), "failed": True}
                card.forget_warnings()
            if found[name].get("failed"):
                failures.append(f"{stage}: {name}")
            print(f"[{time.monotonic() - begun:3.0f} s] {stage}: {name}: {json.dumps(found[name])[:400]}", flush=True)
            card.release_memory()
        (options.out / f"{stage}.json").write_text(
            json.dumps({"environment": results["environment"], stage: found}, indent=1)
        )
        publish.write(results, options.out)
        card.use(publish.cards(results))

    run("smoke")
    if failures:
        print(results["smoke"]["smoke"]["error"])
        return 1
    # Compiling shares the machine with the tests, which time nothing, and ends before anything is timed.
    # The stages take turns, so that few large models are on the card at once.
    warm = [job for jobs in itertools.zip_longest(*(ahead.get(stage, ()) for stage in stages)) for job in jobs if job]
    workers = max(len(os.sched_getaffinity(0)) // (2 if "tests" in stages else 1), 1)
    pool = futures.ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"))
    compiling = [pool.submit(card.warm, job) for job in (warm[:4] if options.rehearse else warm)]
    deadline = time.monotonic() + _LONGEST_COMPILING * options.patience
    if "tests" in stages:
        run("tests")
    done = futures.wait(compiling, max(deadline - time.monotonic(), 0)).done
    print(
        f"compiled {sum(job.exception() is None and job.result() for job in done)} of {len(compiling)} ahead",
        flush=True,
    )
    pool.shutdown(wait=False, cancel_futures=True)
    for worker in multiprocessing.active_children():
        worker.kill()
        worker.join()
    for stage in stages:
        if stage not in results:
            run(stage)
    print(publish.page(results), *(f"FAILED {failure}" for failure in failures), sep="\n")
    return int(bool(failures))


if __name__ == "__main__":
    sys.exit(main())
