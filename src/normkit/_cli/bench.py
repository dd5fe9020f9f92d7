"""`normkit bench`."""

import copy
import functools
import gc
import itertools
import os
from collections.abc import Callable, Iterable
from typing import Any

import click
import numpy as np
import torch
from tabulate import tabulate
from torch import Tensor, nn
from tqdm import tqdm

import normkit.torch as nk
from normkit._cli import families
from normkit._cli.families import Example, Inputs
from normkit._cli.inputs import UnknownModel, explained, find_device, load_model, sample_photographs
from normkit._cli.timing import environment, race
from normkit.torch._compat import private
from normkit.torch._convert.explain import is_foreign
from normkit.torch._tools.batches import tensors_in

_CHECKED_SAMPLES = 4
_TOLERANCES = {"float64": 1e-6, "float32": 1e-3}


def _subject(name: str) -> Example:
    """A name that torchvision or timm has too means theirs."""
    try:
        return Example(load_model(name), sample_photographs)
    except UnknownModel as unknown:
        with explained(f"cannot build a small {name}; write a module:function that builds it"):
            example = families.example(name)
        if example is None:
            raise UnknownModel(f"{unknown.message} No installed transformers or diffusers has it either") from None
        return example


def _moved(inputs: Inputs, device: torch.device, dtype: torch.dtype, memory_format: torch.memory_format) -> Inputs:
    def move(tensor: Tensor) -> Tensor:
        tensor = tensor.to(device, dtype if tensor.is_floating_point() else None)
        return tensor.contiguous(memory_format=memory_format) if tensor.dim() == 4 else tensor

    return move(inputs) if isinstance(inputs, Tensor) else {name: move(value) for name, value in inputs.items()}


def _step(model: nn.Module, inputs: Inputs, autocast: torch.dtype | None) -> list[Tensor]:
    model.zero_grad()
    given = list(tensors_in(inputs))
    with torch.autocast(given[0].device.type, autocast, enabled=autocast is not None):
        result = model(inputs) if isinstance(inputs, Tensor) else model(**inputs)
    outputs = [tensor for tensor in tensors_in(result) if tensor.requires_grad]
    if not outputs:
        raise ValueError("the model returns no tensor that needs gradients")
    # Not a sum of squares, which a final norm would make constant.
    dtype = torch.promote_types(outputs[0].dtype, torch.float32)
    torch.stack([(output + 1).cos().mean(dtype=dtype) for output in outputs]).sum().backward()
    return outputs


def _relative_difference(ours: list[Tensor], theirs: list[Tensor]) -> float:
    error = sum(float((a.detach() - b.detach()).square().sum()) for a, b in zip(ours, theirs, strict=True))
    return float((error / max(sum(float(b.detach().square().sum()) for b in theirs), 1e-300)) ** 0.5)


def _checked_in(model: nn.Module) -> str:
    """In float32, deep BatchNorm networks turn rounding alone into gradients a percent apart.

    But other libraries' norms often round to float32, and then a float64 call is left to their own code.
    """
    has_batchnorm = any(isinstance(module, private.BatchNormBase) for module in model.modules())
    return "float32" if any(map(is_foreign, model.modules())) and not has_batchnorm else "float64"


def _agreement(model: nn.Module, inputs: Inputs, target: torch.device) -> dict[str, Any]:
    device = torch.device("cpu") if target.type == "mps" else target
    name = _checked_in(model)
    # PyTorch's InstanceNorm gives wrong gradients in channels last.
    inputs, results = _moved(inputs, device, getattr(torch, name), torch.contiguous_format), []
    for prepare in (nk.convert, lambda original: original):
        twin = prepare(copy.deepcopy(model).to(device, getattr(torch, name), memory_format=torch.contiguous_format))  # type: ignore[call-overload]
        torch.manual_seed(0)
        np.random.seed(0)  # speech models draw their masks from it
        outputs = _step(twin, inputs, None)
        results.append((outputs, [parameter.grad for parameter in twin.parameters() if parameter.grad is not None]))
    outputs_error, gradients_error = (_relative_difference(*pair) for pair in zip(*results, strict=True))
    ok = outputs_error <= _TOLERANCES[name] and gradients_error <= _TOLERANCES[name]
    return {"outputs": outputs_error, "gradients": gradients_error, "ok": ok, "dtype": name}


def saved_bytes(step: Callable[[], object], without: Iterable[Tensor] = ()) -> int:
    """What the forward pass keeps for the backward pass, each storage counted once."""
    storages = {}

    def record(tensor: Tensor) -> Tensor:
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(record, lambda tensor: tensor):
        step()
    left_out = {tensor.untyped_storage().data_ptr() for tensor in without}
    return sum(size for address, size in storages.items() if address not in left_out)


def peak_bytes(step: Callable[[], object], device: torch.device) -> int | None:
    """Of what a step allocates, beyond what was there before it."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        step()
        return torch.cuda.max_memory_allocated(device) - before
    if device.type != "cpu":
        return None
    gc.collect()  # or older tensors that it frees would count against the step
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or it reports its own start and stop
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        step()
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    return max(itertools.accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))


def run(
    name: str,
    batch: int,
    size: int,
    dtype: str,
    layout: str,
    device: str | None,
    steps: int,
    with_compile: bool,
    low_memory: bool,
) -> dict[str, Any]:
    target = find_device(device)
    torch.manual_seed(0)
    torch.backends.cudnn.benchmark = True
    precision = torch.float64 if dtype == "float64" else torch.float32
    autocast = getattr(torch, dtype) if dtype.endswith("16") else None
    subject = _subject(name)
    if any(parameter.dim() > 4 for parameter in subject.model.parameters()):
        layout = "channels_first"
    memory_format = torch.channels_last if layout == "channels_last" else torch.contiguous_format
    original = nn.Module.to(subject.model, target, precision, memory_format=memory_format).train()  # type: ignore[call-overload]
    with explained(f"cannot make inputs for {name}; write a module:function that takes images"):
        inputs = _moved(subject.inputs(batch, size), target, precision, memory_format)
    shapes = "" if isinstance(inputs, Tensor) else ", ".join(f"{key} {tuple(t.shape)}" for key, t in inputs.items())
    described = shapes or f"{batch} RGB images of {size}×{size}"

    with tqdm(total=3 + with_compile + low_memory + steps, desc="PyTorch", leave=False, disable=None) as progress:
        with explained(f"{name} cannot train on {described}; try another --size or --batch"):
            _step(original, inputs, autocast)
        models = {"PyTorch": original, "normkit": nk.convert(copy.deepcopy(original))}
        if low_memory:
            models["normkit, low memory"] = nk.convert(copy.deepcopy(original), low_memory=True)
        if with_compile:
            models["torch.compile"] = torch.compile(copy.deepcopy(original))
        rivals = {label: functools.partial(_step, model, inputs, autocast) for label, model in models.items()}
        memory, peaks = {}, {}
        for label, step in rivals.items():
            progress.set_description(f"first step: {label}")
            step()
            models[label].zero_grad()
            peaks[label] = peak_bytes(step, target)
            memory[label] = (target.type == "cuda" and peaks[label]) or saved_bytes(step)
            progress.update()
        progress.set_description("comparing results")
        with explained(f"cannot compare {name} with its converted copy"):
            agreement = _agreement(original, subject.inputs(min(batch, _CHECKED_SAMPLES), size), target)
        progress.update()
        progress.set_description("timing")
        seconds = race(rivals, target, (progress.update() for _ in range(steps)))

    layers = nk.explain(models["normkit"])
    return {
        "model": name,
        "input": {"batch": batch, "size": size, "dtype": dtype, "layout": layout, "device": str(target)},
        "described": described,
        "environment": environment(target),
        "norms": {"total": len(layers), "fused": sum(bool(row.fused) for row in layers)},
        "agreement": agreement,
        "memory_measure": "peak" if target.type == "cuda" else "saved for backward",
        "results": {
            label: {
                "step_ms": time * 1e3,
                "speedup": seconds["PyTorch"] / time,
                "memory_mb": memory[label] / 1e6,
                "peak_mb": (peak := peaks[label]) and peak / 1e6,
            }
            for label, time in seconds.items()
        },
    }


def describe(report: dict[str, Any]) -> str:
    given, machine, agreement, norms = (report[key] for key in ("input", "environment", "agreement", "norms"))
    columns = {"peak_mb": "peak (MB)", "memory_mb": "saved for backward (MB)"}
    if report["memory_measure"] == "peak":
        del columns["memory_mb"]
    rows = [
        (label, row["step_ms"], f"{row['speedup']:.2f}×", *[row[column] for column in columns])
        for label, row in report["results"].items()
    ]
    headers = ("", "step (ms)", "speed", *columns.values())
    verdict = "agree" if agreement["ok"] else click.style("DISAGREE", fg="red")
    return "\n".join(
        [
            f"{report['model']}: {report['described']}, {given['dtype']}, {given['layout']}, forward and backward",
            f"{machine['hardware']}, {machine['threads']} threads, torch {machine['torch']}",
            f"{norms['total']} norms, {norms['fused']} fused with the steps around them",
            "",
            tabulate(rows, headers, floatfmt=".1f"),
            "",
            f"Outputs and gradients {verdict} in {agreement['dtype']}: relative differences "
            f"{agreement['outputs']:.0e} and {agreement['gradients']:.0e}.",
        ]
    )
