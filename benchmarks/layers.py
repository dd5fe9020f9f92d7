"""Forward plus backward of single layers, beside PyTorch eager, torch.compile and the memory floor.

The floor is one copy and one add of the tensor: the five passes that any implementation makes.
"""

import argparse
import json
import re
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from cases import SUITES, Case
from report import DEVICE, show

import normkit.torch as nk
from normkit.torch._timing import environment, race


def measure(case: Case, device: str, compiled: bool, turns: int) -> dict[str, float]:
    x, dy = case.tensor(device).requires_grad_(), case.tensor(device)
    residual = case.tensor(device).requires_grad_() if case.residual else None
    ours, theirs = case.layer(nk, device), case.layer(torch.nn, device)

    def step(layer: torch.nn.Module, forward: Callable[..., torch.Tensor]) -> Callable[[], Any]:
        inputs = [x, *layer.parameters(), *([] if residual is None else [residual])]
        return lambda: torch.autograd.grad(forward(x, residual), inputs, dy)

    source, target = x.detach(), torch.empty_like(x)
    rivals = {
        "normkit": step(ours, lambda x, residual: ours(x, activation=case.activation, residual=residual)),
        "eager": step(theirs, case.in_pytorch(theirs)),
        "floor": lambda: (target.copy_(source), torch.add(source, dy, out=target)),
    }
    if compiled:
        torch.compiler.reset()
        rivals["compile"] = step(theirs, torch.compile(case.in_pytorch(theirs), dynamic=False))
    return race(rivals, torch.device(device), range(turns))


def main() -> None:
    device = DEVICE.type
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", nargs="?", choices=SUITES, default="gpu" if device == "cuda" else "cpu")
    parser.add_argument("--device", default=device)
    parser.add_argument("--only", default="", help="a regular expression that case names must contain")
    parser.add_argument("--compile", nargs="?", const="", metavar="REGEX", help="add torch.compile to these cases")
    parser.add_argument("--turns", type=int, default=11)
    parser.add_argument("--json", type=Path, help="also write the results here")
    options = parser.parse_args()
    torch.backends.cudnn.benchmark = True
    machine, results = environment(torch.device(options.device)), {}
    print(machine)
    for case in SUITES[options.suite]:
        if re.search(options.only, case.name):
            compiled = options.compile is not None and bool(re.search(options.compile, case.name))
            times = results[case.name] = measure(case, options.device, compiled, options.turns)
            show(case.name, times)
    for peer in ("eager", "compile", "floor"):
        ratios = [times[peer] / times["normkit"] for times in results.values() if peer in times]
        if ratios:
            mean = statistics.geometric_mean(ratios)
            print(f"{peer} / normkit: geometric mean {mean:.2f}, from {min(ratios):.2f} to {max(ratios):.2f}")
    if options.json:
        options.json.write_text(json.dumps({"environment": machine, "seconds": results}, indent=1) + "\n")


if __name__ == "__main__":
    main()
