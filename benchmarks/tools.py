"""The tools, the commands, and the time to start."""

import copy
import os
import resource
import subprocess
import sys
import tempfile
import time

import numpy as np
import torch
import torchvision
from report import DEVICE, run_sections, show
from torch import nn
from torch.optim.swa_utils import update_bn

import normkit.torch as nk
from normkit._cli.timing import race

FIRST_CALL = """
import time, torch, normkit.torch as nk
x = torch.randn(32, 64, 28, 28).contiguous(memory_format=torch.channels_last).requires_grad_()
start = time.perf_counter()
y = nk.BatchNorm2d(64)(x, activation="relu")
middle = time.perf_counter()
y.sum().backward()
print(f"forward {middle - start:.2f} s, backward {time.perf_counter() - middle:.2f} s")
"""


def _python(*arguments: str) -> None:
    """A diagnosis exits with 3 on a serious finding."""
    result = subprocess.run([sys.executable, *arguments], capture_output=True, text=True)
    if result.returncode not in (0, 3):
        raise RuntimeError(result.stderr)


def start() -> None:
    """A new process that imports; then the first call, with an empty kernel cache and in a second process."""
    for ours, theirs in [("normkit.numpy", "numba"), ("normkit.torch", "torch")]:
        rivals = {name: lambda name=name: _python("-c", f"import {name}") for name in (ours, theirs)}
        show("import", race(rivals, torch.device("cpu"), range(5)))
    with tempfile.TemporaryDirectory() as cache:
        for _ in range(2):
            subprocess.run([sys.executable, "-c", FIRST_CALL], env=os.environ | {"NUMBA_CACHE_DIR": cache}, check=True)


def models() -> None:
    """Each tool on ResNet-50, with 4 batches of 8 images of 128×128 for those that take data."""
    model = torchvision.models.resnet50().to(DEVICE)
    batches = list(torch.randn(4, 8, 3, 128, 128, device=DEVICE))
    converted = nk.convert(copy.deepcopy(nk.recalibrate(model, batches)))
    for name, call in {
        "convert and revert": lambda: nk.revert(nk.convert(model)),
        "explain": lambda: nk.explain(converted),
        "freeze and unfreeze": lambda: nk.unfreeze(nk.freeze(model)),
        "fold": lambda: nk.fold(model, batches[0][:1]),
    }.items():
        show(name, race({"normkit": call}, DEVICE, range(5)))
    for name, subject in (("plain", model), ("converted", converted)):
        rivals = {
            "normkit": lambda m=subject: nk.recalibrate(m, batches),
            "update_bn": lambda: update_bn(batches, model),
        }
        show(f"recalibrate, {name} model", race(rivals, DEVICE, range(5)))
    evaluate = torch.no_grad()(lambda: [model.eval()(batch) for batch in batches])
    show("diagnose", race({"normkit": lambda: nk.diagnose(model, batches), "eval": evaluate}, DEVICE, range(3)))


def tracing() -> None:
    """The first training call of a compiled ResNet-50, without the back end's share."""

    def trace(model: nn.Module) -> None:
        torch.compiler.reset()
        torch.compile(model, backend="eager", fullgraph=True)(x)

    model, x = torchvision.models.resnet50().to(DEVICE), torch.randn(2, 3, 64, 64, device=DEVICE)
    converted = nk.convert(copy.deepcopy(model))
    show("tracing", race({"normkit": lambda: trace(converted), "plain": lambda: trace(model)}, DEVICE, range(1)))


def growth() -> None:
    """Time, and peak memory of the process, after ever more batches."""
    model = nn.Sequential(nn.Conv2d(3, 32, 3), nn.BatchNorm2d(32), nn.ReLU(), nn.BatchNorm2d(32))
    for tool in (nk.recalibrate, nk.diagnose):
        for count in (10, 100, 1000):
            begun = time.perf_counter()
            tool(model, (torch.randn(16, 3, 32, 32) for _ in range(count)))
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6
            print(f"{tool.__name__}, {count:4} batches: {time.perf_counter() - begun:.2f} s, {peak:.0f} MB")


def commands() -> None:
    """Each command in a new process, the second time that it runs."""
    with tempfile.TemporaryDirectory() as folder:
        np.save(f"{folder}/inputs.npy", np.random.default_rng(0).standard_normal((64, 3, 224, 224), np.float32))
        for line in (
            "--help",
            "bench",
            f"diagnose resnet18 --data {folder}/inputs.npy",
            f"compare --quick --out {folder}",
        ):
            for _ in range(2):
                begun = time.perf_counter()
                _python("-m", "normkit", *line.split())
            print(f"normkit {line.replace(folder, '.')}: {time.perf_counter() - begun:.2f} s")


if __name__ == "__main__":
    run_sections(__doc__, start, models, tracing, growth, commands)
