"""`normkit bench`."""

import copy
import functools
from collections.abc import Callable, Iterable
from typing import Any

import click
import torch
from tabulate import tabulate
from torch import Tensor, nn
from tqdm import tqdm

import normkit.torch as nk
from normkit._cli.inputs import explained, find_device, load_model, sample_photographs
from normkit._cli.timing import environment, race
from normkit.torch._tools.batches import tensors_in

# In float64, because in float32 a deep network turns rounding alone into gradients a percent apart.
_CHECKED_IMAGES = 4
_TOLERANCE = 1e-6


def _step(model: nn.Module, images: Tensor, autocast: torch.dtype | None) -> list[Tensor]:
    model.zero_grad()
    with torch.autocast(images.device.type, autocast, enabled=autocast is not None):
        outputs = [tensor for tensor in tensors_in(model(images)) if tensor.requires_grad]
    if not outputs:
        raise ValueError("the model returns no tensor that needs gradients")
    # Not a sum of squares, which a final norm would make constant.
    torch.stack([(output + 1).cos().mean(dtype=images.dtype) for output in outputs]).sum().backward()
    return outputs


def _relative_difference(ours: list[Tensor], theirs: list[Tensor]) -> float:
    error = sum(float((a.detach() - b.detach()).square().sum()) for a, b in zip(ours, theirs, strict=True))
    return float((error / max(sum(float(b.detach().square().sum()) for b in theirs), 1e-300)) ** 0.5)


def _agreement(model: nn.Module, images: Tensor) -> dict[str, Any]:
    device = "cpu" if images.device.type == "mps" else images.device
    results = []
    for prepare in (nk.convert, lambda original: original):
        twin = prepare(copy.deepcopy(model).to(device).double())
        torch.manual_seed(0)
        # PyTorch's InstanceNorm gives wrong gradients in channels last.
        outputs = _step(
            twin.to(memory_format=torch.contiguous_format),
            images[:_CHECKED_IMAGES].to(device).double().contiguous(),
            None,
        )
        results.append((outputs, [parameter.grad for parameter in twin.parameters() if parameter.grad is not None]))
    outputs_error, gradients_error = (_relative_difference(*pair) for pair in zip(*results, strict=True))
    ok = outputs_error <= _TOLERANCE and gradients_error <= _TOLERANCE
    return {"outputs": outputs_error, "gradients": gradients_error, "ok": ok}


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


def _peak_bytes(step: Any, device: torch.device) -> int:
    torch.cuda.reset_peak_memory_stats(device)
    step()
    return torch.cuda.max_memory_allocated(device)


def run(
    name: str, batch: int, size: int, dtype: str, layout: str, device: str | None, steps: int, with_compile: bool
) -> dict[str, Any]:
    target = find_device(device)
    torch.manual_seed(0)
    torch.backends.cudnn.benchmark = True
    memory_format = torch.channels_last if layout == "channels_last" else torch.contiguous_format
    precision = torch.float64 if dtype == "float64" else torch.float32
    autocast = getattr(torch, dtype) if dtype.endswith("16") else None
    original = load_model(name).to(target, precision, memory_format=memory_format).train()  # type: ignore[call-overload]
    images = sample_photographs(batch, size).to(target, precision, memory_format=memory_format)

    with tqdm(total=3 + with_compile + steps, desc="PyTorch", leave=False, disable=None) as progress:
        with explained(f"{name} cannot train on {batch} RGB images of {size}×{size}; try another --size or --batch"):
            _step(original, images, autocast)
        models = {"PyTorch": original, "normkit": nk.convert(copy.deepcopy(original))}
        if with_compile:
            models["torch.compile"] = torch.compile(copy.deepcopy(original))
        rivals = {label: functools.partial(_step, model, images, autocast) for label, model in models.items()}
        memory = {}
        for label, step in rivals.items():
            progress.set_description(f"first step: {label}")
            step()
            memory[label] = _peak_bytes(step, target) if target.type == "cuda" else saved_bytes(step)
            progress.update()
        progress.set_description("comparing results")
        agreement = _agreement(original, images)
        progress.update()
        progress.set_description("timing")
        seconds = race(rivals, target, (progress.update() for _ in range(steps)))

    layers = nk.explain(models["normkit"])
    return {
        "model": name,
        "input": {"batch": batch, "size": size, "dtype": dtype, "layout": layout, "device": str(target)},
        "environment": environment(target),
        "norms": {"total": len(layers), "fused": sum(bool(row.fused) for row in layers)},
        "agreement": agreement,
        "memory_measure": "peak" if target.type == "cuda" else "saved for backward",
        "results": {
            label: {"step_ms": time * 1e3, "speedup": seconds["PyTorch"] / time, "memory_mb": memory[label] / 1e6}
            for label, time in seconds.items()
        },
    }


def describe(report: dict[str, Any]) -> str:
    given, machine, agreement, norms = (report[key] for key in ("input", "environment", "agreement", "norms"))
    rows = [
        (label, row["step_ms"], f"{row['speedup']:.2f}×", row["memory_mb"]) for label, row in report["results"].items()
    ]
    headers = ("", "step (ms)", "speed", f"{report['memory_measure']} (MB)")
    verdict = "agree" if agreement["ok"] else click.style("DISAGREE", fg="red")
    return "\n".join(
        [
            f"{report['model']}: {given['batch']} images of {given['size']}×{given['size']}, {given['dtype']}, "
            f"{given['layout']}, forward and backward",
            f"{machine['hardware']}, {machine['threads']} threads, torch {machine['torch']}",
            f"{norms['total']} norms, {norms['fused']} fused with what follows",
            "",
            tabulate(rows, headers, floatfmt=".1f"),
            "",
            f"Outputs and gradients {verdict} in float64: relative differences "
            f"{agreement['outputs']:.0e} and {agreement['gradients']:.0e}.",
        ]
    )
