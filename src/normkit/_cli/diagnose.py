"""`normkit diagnose`."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import click
import numpy as np
import torch
from torch import Tensor, nn

import normkit.torch as nk
from normkit._cli import checkpoints, images, inputs, limits
from normkit._cli.inputs import explained
from normkit.torch._tools.batches import feed
from normkit.torch._tools.diagnose.corrections import IMAGENET_MEAN, IMAGENET_STD
from normkit.torch._tools.diagnose.report import Report

_IMAGENET = {"input_size": (3, 224, 224), "mean": IMAGENET_MEAN, "std": IMAGENET_STD}


def _preprocessing(
    model: nn.Module, batch: int, size: int | None, mean: tuple[float, ...], std: tuple[float, ...]
) -> Any:
    from torchvision.transforms import v2

    known = _IMAGENET | getattr(model, "pretrained_cfg", {})
    grey = next((m.in_channels for m in model.modules() if isinstance(m, nn.Conv2d)), 3) == 1
    size = size or int(known["input_size"][-1])
    limits.check_images(batch, size)
    mean, std = mean or ((0.0,) if grey else known["mean"]), std or ((1.0,) if grey else known["std"])
    if not {len(mean), len(std)} <= {1, 1 if grey else 3}:
        raise click.ClickException("give --mean and --std one value, or one for each channel, as in 0.485,0.456,0.406")
    click.echo(f"Images: {size}×{size} {'grey' if grey else 'RGB'} in 0..1, less {mean}, over {std}.", err=True)
    colour = [v2.Grayscale()] if grey else []
    to_floats = v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.ToPureTensor()
    return v2.Compose([*colour, v2.Resize(size), v2.CenterCrop(size), *to_floats, v2.Normalize(mean, std)])


def _takes_token_ids(model: nn.Module, array: np.ndarray) -> bool:
    """Integer pixels are cast to floats, also for a vision model that embeds its positions."""
    embeds = any(isinstance(module, nn.Embedding | nn.EmbeddingBag) for module in model.modules())
    sees = array.ndim > 2 and any(isinstance(module, nn.Conv2d | nn.Conv3d) for module in model.modules())
    return array.dtype.kind in "iu" and embeds and not sees


def _rows(data: Path, model: nn.Module, batch: int) -> tuple[int, Callable[[int], Tensor]]:
    with explained(f"cannot read {data} as a .npy file"):
        array = np.lib.format.open_memmap(data, "r")
    if array.ndim < 2 or not array.size or array.dtype.kind not in "fiub":
        raise click.ClickException(
            f"{data} must hold numbers, a sample a row; got {array.dtype} of shape {array.shape}"
        )
    limits.check_values(f"a batch from {data}", min(batch, len(array)) * array[0].size, "lower --batch")
    dtype = np.int64 if _takes_token_ids(model, array) else np.float64
    return len(array), lambda number: torch.from_numpy(array[number].astype(dtype))


def _files(folder: Path, transform: Any) -> tuple[int, Callable[[int], Tensor]]:
    files = images.files_in(folder)
    return len(files), lambda number: images.read(files[number], transform)


def run(
    model: str | None,
    weights: Path | None,
    key: str | None,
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
    if (data is None or not data.is_dir()) and (size or mean or std):
        click.echo("Note: --size, --mean and --std are ignored, as they are for a folder of images.", err=True)
    state = {} if weights is None else checkpoints.load(weights, key)
    if model is None:
        with explained(f"cannot find the layers in {weights}"):
            network: nn.Module = checkpoints.Layers(state)
    else:
        network = inputs.load_model(model, pretrained)
        if weights is not None:
            checkpoints.load_into(network, state, weights)
    if data is None:
        with explained("cannot check the model"):
            report = nk.diagnose(network, None)
    else:
        network.to(inputs.find_device(device))
        dtype = next((p.dtype for p in network.parameters() if p.is_floating_point()), torch.float32)
        if data.is_dir():
            count, sample = _files(data, _preprocessing(network, batch, size, mean, std))
        else:
            count, sample = _rows(data, network, batch)
        # Shuffled, as in training: a folder lists its images class by class.
        order = torch.randperm(count, generator=torch.Generator().manual_seed(0))[:limit]

        def forward(network: nn.Module, x: Tensor) -> None:
            with explained(f"the model cannot run on a batch of shape {tuple(x.shape)}"):
                feed(network, x.to(dtype) if x.is_floating_point() else x)

        batches = (torch.stack([sample(number) for number in rows.tolist()]) for rows in order.split(batch))
        report = nk.diagnose(network, batches, forward=forward)
    if html is not None:
        with explained(f"cannot write {html}"):
            report.save(html)
    return report
