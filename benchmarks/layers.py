"""Single layers, beside PyTorch eager, other peers and the memory floor.

The floor is the passes that any implementation makes: a copy of the tensor forward, and an add backward.
"""

import argparse
import json
import re
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
import peers
import torch
from cases import SUITES, Case
from report import DEVICE, show

import normkit.torch as nk
from normkit._cli.timing import environment, race


def rivals(case: Case, device: str, compiled: bool, with_peers: bool) -> dict[str, Callable[[], Any]]:
    backward = case.mode != "infer"
    x, dy = case.tensor(device, case.sliced).requires_grad_(backward), case.tensor(device)
    residual = case.tensor(device).requires_grad_(backward) if case.residual else None
    ours, theirs = (case.layer(library, device).train(case.mode == "train") for library in (nk, torch.nn))

    def step(layer: torch.nn.Module, forward: Callable[..., torch.Tensor]) -> Callable[[], Any]:
        inputs = [x, *layer.parameters(), *([] if residual is None else [residual])]
        if not backward:
            return lambda: forward(x, residual)
        return lambda: torch.autograd.grad(forward(x, residual), inputs, dy)

    our_call, their_call = ours, theirs
    if case.interface == "function":
        our_call, their_call = case.function(nk.functional, ours), case.function(torch.nn.functional, theirs)
    source, target = torch.empty_like(dy).copy_(x.detach()), torch.empty_like(dy)
    steps = {
        "normkit": step(ours, lambda x, residual: our_call(x, activation=case.activation, residual=residual)),
        "eager": step(theirs, case.in_pytorch(their_call)),
        "floor": lambda: (target.copy_(source), backward and torch.add(source, dy, out=target)),
    }
    if case.interface == "numpy":
        layer, arrays = case.numpy_layer().train(case.mode == "train"), (x.detach().numpy(), dy.numpy())
        steps["normkit"] = lambda: (layer(arrays[0]), backward and layer.backward(arrays[1]))
        if with_peers:
            steps["JAX"] = peers.in_jax(case, *arrays)
    if with_peers and not backward and case.interface == "layer":
        steps["ONNX Runtime"] = peers.in_onnx_runtime(theirs, x)
    if compiled:
        torch.compiler.reset()
        steps["compile"] = step(theirs, torch.compile(case.in_pytorch(their_call), dynamic=False))
    return steps


def measure(case: Case, device: str, compiled: bool, with_peers: bool, turns: int) -> dict[str, float]:
    steps = rivals(case, device, compiled, with_peers)
    with torch.set_grad_enabled(case.mode != "infer"):
        return race(steps, torch.device(device), range(turns), pause=0.02 * (case.interface == "numpy"))


def main() -> None:
    device = DEVICE.type
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", nargs="?", choices=SUITES, default="gpu" if device == "cuda" else "cpu")
    parser.add_argument("--device", default=device)
    parser.add_argument("--only", default="", help="a regular expression that case names must contain")
    parser.add_argument("--compile", nargs="?", const="", metavar="REGEX", help="add torch.compile to these cases")
    parser.add_argument("--peers", action="store_true", help="add ONNX Runtime to inference, and JAX to NumPy")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--turns", type=int, default=11)
    parser.add_argument("--json", type=Path, help="also write the results here")
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    numba.config.NUMBA_NUM_THREADS = options.threads  # setting Numba's count would start its pool
    torch.backends.cudnn.benchmark = True
    machine, results = environment(torch.device(options.device)), {}
    print(machine)
    for case in SUITES[options.suite]:
        if re.search(options.only, case.name):
            compiled = options.compile is not None and bool(re.search(options.compile, case.name))
            times = results[case.name] = measure(case, options.device, compiled, options.peers, options.turns)
            show(case.name, times)
    for peer in ("eager", "compile", "ONNX Runtime", "JAX", "floor"):
        ratios = [times[peer] / times["normkit"] for times in results.values() if peer in times]
        if ratios:
            mean = statistics.geometric_mean(ratios)
            print(f"{peer} / normkit: geometric mean {mean:.2f}, from {min(ratios):.2f} to {max(ratios):.2f}")
    print("\nThe widest gaps to PyTorch eager:")
    for name in sorted(results, key=lambda name: results[name]["eager"] / results[name]["normkit"])[:20]:
        show(name, results[name])
    if options.json:
        options.json.write_text(json.dumps({"environment": machine, "seconds": results}, indent=1) + "\n")


if __name__ == "__main__":
    main()
