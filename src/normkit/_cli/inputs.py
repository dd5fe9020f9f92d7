"""Models and devices from what a user types."""

import contextlib
import difflib
import pkgutil
import re
import sys
from collections.abc import Iterator
from pathlib import Path

import click
import torch
from torch import Tensor, nn


class UnknownModel(click.ClickException):
    pass


@contextlib.contextmanager
def explained(doing: str) -> Iterator[None]:
    """For code that is not ours: one line in place of a traceback."""
    try:
        yield
    except Exception as error:
        text = re.sub(r":\s*\n\s*", ": ", str(error).strip(), count=1)  # a heading alone names no cause
        cause = text.partition("\n")[0].partition(". ")[0]
        raise click.ClickException(f"{doing}: {type(error).__name__}: {cause}") from error


def load_model(name: str, pretrained: bool = False) -> nn.Module:
    if ":" in name:
        if pretrained:
            raise click.ClickException("--pretrained is for torchvision and timm names; use --weights")
        sys.path.insert(0, str(Path.cwd()))
        with explained(f"cannot build {name}"):
            model = pkgutil.resolve_name(name.replace(".py:", ":"))()
        if not isinstance(model, nn.Module):
            raise click.ClickException(f"{name} must return a torch.nn.Module, got {type(model).__name__}")
        return model
    import torchvision

    if name in torchvision.models.list_models(torchvision.models):
        initialize = {"init_weights": True} if name in ("googlenet", "inception_v3") else {}
        with explained(f"cannot build {name}"):
            return torchvision.models.get_model(name, **{"weights": "DEFAULT"} if pretrained else initialize)
    import timm

    short = name.removeprefix("timm/")
    if not timm.is_model(short):
        close = difflib.get_close_matches(
            short, {*torchvision.models.list_models(torchvision.models), *timm.list_models()}
        )
        hint = f"; did you mean {' or '.join(close)}?" if close else "."
        raise UnknownModel(f"{name!r} is not an image classifier of torchvision or timm, nor module:function{hint}")
    with explained(f"cannot build {name}"):
        return timm.create_model(short, pretrained)


def find_device(name: str | None) -> torch.device:
    with explained(f"cannot use the device {name!r}"):
        return torch.zeros(1, device=name or ("cuda" if torch.cuda.is_available() else "cpu")).add(1).device


def sample_photographs(count: int, size: int) -> Tensor:
    """Random crops of scikit-learn's two photographs, standardized."""
    from sklearn.datasets import load_sample_images
    from torchvision.transforms import v2

    photographs = [torch.tensor(image).permute(2, 0, 1) for image in load_sample_images().images]
    crop = v2.RandomResizedCrop(size)
    crops = torch.stack([crop(photographs[number % 2]) for number in range(count)]) / 255
    return v2.functional.normalize(crops, [0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
