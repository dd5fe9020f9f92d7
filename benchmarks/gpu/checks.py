"""The stages that say whether the kernels are right."""

import functools
import os
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import torch
from oracle import Problem, check, run_torch

from gpu import card

ROOT = Path(__file__).parents[2]
LAST = (0, 2, 3, 1)
TESTS = (
    "gpu", "gpu_trials", "distributed", "as_pytorch", "joint", "buffers", "drop_in", "toolchain", "compiled",
    "low_memory", "tools", "modulation", "faults", "properties",
)  # fmt: skip


def smoke() -> dict[str, object]:
    """A large and a small call of each loop order, against float64. The second launches take the direct path."""
    side = 4 if card.REHEARSAL else 56
    problems = [
        Problem("batch", (16, 64, side, side), torch.bfloat16, LAST, "relu", residual=True),
        Problem("batch", (2, 24, 7, 7), activation="silu"),
        Problem("layer", (16 * side, 96 if card.REHEARSAL else 768), torch.bfloat16),
    ]
    for problem in problems:
        for _ in range(2):
            check(problem, functools.partial(run_torch, device=card.DEVICE))
    if not card.runtime.kernel_for.cache_info().currsize:
        raise RuntimeError("no Triton kernel ran: this card or this Triton is not supported")
    return {"passed": len(problems)}


def tests(out: Path, seconds: float) -> dict[str, object]:
    """On half the cores, as the others compile for the later stages."""
    chosen = "test_misaligned_input" if card.REHEARSAL else "(triton or gpu or overhead) and not (past_32 or rehearsed)"
    return _pytest(out / "tests.xml", seconds, "-n", str(max(len(os.sched_getaffinity(0)) // 2, 1)), "-k", chosen)


def huge(out: Path, seconds: float) -> dict[str, object]:
    return _pytest(out / "huge.xml", seconds, "-k", "past_32")


def _pytest(report: Path, seconds: float, *options: str) -> dict[str, object]:
    files = [f"tests/test_{name}.py" for name in (TESTS[:1] if card.REHEARSAL else TESTS)]
    environment = {name: value for name, value in os.environ.items() if name != "NORMKIT_BACKEND"}
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "--tb=short",
        "-m",
        "",
        f"--junit-xml={report.absolute()}",
        *options,
        *files,
    ]
    # Interrupted, pytest still writes its report.
    limited = ["timeout", "--signal=INT", "--kill-after=20", str(max(round(seconds), 1)), *command]
    status = subprocess.run(limited, cwd=ROOT, env=environment).returncode
    cases = ElementTree.parse(report).iter("testcase") if report.exists() else ()
    outcomes = {case.get("name"): {child.tag for child in case} for case in cases if case.get("name")}
    failed = [name for name, tags in outcomes.items() if tags & {"failure", "error"}]
    passed = sum(not tags & {"failure", "error", "skipped"} for tags in outcomes.values())
    out_of_time = status in (124, 137)
    if status and not out_of_time and not failed:
        failed = [f"pytest exited with {status}"]
    return {"passed": passed, "failed": failed, "out of time": out_of_time}
