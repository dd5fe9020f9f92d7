"""`normkit diagnose`."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import click
import numpy as np
import torch
from torch import Tensor, nn

import normkit.torch as nk
from normkit._cli import inputs
from normkit._cli.inputs import explained
from normkit.torch._tools.batches import feed
from normkit.torch._tools.diagnose.report import Report

_IMAGENET = {"input_size": (3, 224, 224), "mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}


def _layers_in(state: dict[str, Tensor]) -> nn.Module:
    """A model that is nothing but the checkpoint's BatchNorm layers, under their names."""
    model = nn.Module()
    for key, values in state.items():
        if key.rpartition(".")[2] != "running_mean":
            continue
        prefix, parent = key.removesuffix("running_mean"), model
        *path, name = prefix.rstrip(".").split(".")
        for step in path:
            if step not in dict(parent.named_children()):
                parent.add_module(step, nn.Module())
            parent = parent.get_submodule(step)
        layer = nn.BatchNorm1d(values.numel())
        layer.load_state_dict({k: state[prefix + k] for k in layer.state_dict() if prefix + k in state}, strict=False)
        parent.add_module(name or "layer", layer)
    return model


def _load_into(model: nn.Module, state: dict[str, Tensor], path: Path) -> None:
    expected = model.state_dict()
    state = state if set(state) <= set(expected) else inputs.without_wrappers(state)
    problems = [f"{key} is missing" for key in expected if key not in state and "num_batches_tracked" not in key]
    for key, values in state.items():
        if key not in expected:
            problems.append(f"{key} is not in the model")
        elif not nn.parameter.is_lazy(expected[key]) and values.shape != expected[key].shape:
            problems.append(f"{key} has shape {tuple(values.shape)}, not {tuple(expected[key].shape)}")
    if problems:
        raise click.ClickException(
            f"{path} does not fit the model: {problems[0]} ({len(problems)} such keys). Name the model as "
            "module:function, or leave it out to check the weights alone"
        )
    model.load_state_dict(state, strict=False)


def _preprocessing(model: nn.Module, size: int | None, mean: tuple[float, ...], std: tuple[float, ...]) -> Any:
    from torchvision.transforms import v2

    known = _IMAGENET | getattr(model, "pretrained_cfg", {})
    grey = next((m.in_channels for m in model.modules() if isinstance(m, nn.Conv2d)), 3) == 1
    size = size or int(known["input_size"][-1])
    mean, std = mean or ((0.0,) if grey else known["mean"]), std or ((1.0,) if grey else known["std"])
    if not {len(mean), len(std)} <= {1, 1 if grey else 3}:
        raise click.ClickException("give --mean and --std once, or once for each channel")
    click.echo(f"Images: {size}×{size} {'grey' if grey else 'RGB'} in 0..1, less {mean}, over {std}.", err=True)
    colour = [v2.Grayscale()] if grey else []
    to_floats = v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.ToPureTensor()
    return v2.Compose([*colour, v2.Resize(size), v2.CenterCrop(size), *to_floats, v2.Normalize(mean, std)])


def _samples(data: Path, preprocessing: Callable[[], Any]) -> tuple[int, Callable[[int], Tensor]]:
    if data.is_dir():
        files, transform = inputs.image_files(data), preprocessing()
        return len(files), lambda number: inputs.read_image(files[number], transform)
    with explained(f"cannot read {data} as a .npy file"):
        array = np.lib.format.open_memmap(data, "r")
    if array.ndim < 2 or not len(array) or array.dtype.kind not in "fiub":
        raise click.ClickException(
            f"{data} must hold numbers, a sample a row; got {array.dtype} of shape {array.shape}"
        )
    return len(array), lambda number: torch.from_numpy(array[number].astype(np.float32))


def run(
    model: str | None,
    weights: Path | None,
    pretrained: bool,
    data: Path | None,
    batch: int,
    limit: int,
    size: int | None,
    mean: tuple[float, ...],
    std: tuple[float, ...],
    html: Path | None,
    device: str | None,
) -> Report:
    state = {} if weights is None else inputs.load_weights(weights)
    if model is None:
        with explained(f"cannot find the layers in {weights}"):
            network = _layers_in(inputs.without_wrappers(state))
    else:
        network = inputs.load_model(model, pretrained)
        if weights is not None:
            _load_into(network, state, weights)
    if data is None:
        with explained("cannot check the model"):
            report = nk.diagnose(network, None)
    else:
        network.to(inputs.find_device(device))
        dtype = next((parameter.dtype for parameter in network.parameters()), torch.float32)
        count, sample = _samples(data, lambda: _preprocessing(network, size, mean, std))
        # Shuffled, as in training: a folder lists its images class by class.
        order = torch.randperm(count, generator=torch.Generator().manual_seed(0))[:limit]

        def forward(network: nn.Module, x: Tensor) -> None:
            with explained(f"the model cannot run on a batch of shape {tuple(x.shape)}"):
                feed(network, x)

        batches = (torch.stack([sample(number) for number in rows.tolist()]).to(dtype) for rows in order.split(batch))
        report = nk.diagnose(network, batches, forward=forward)
    if html is not None:
        with explained(f"cannot write {html}"):
            report.save(html)
    return report
