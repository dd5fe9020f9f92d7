"""Labelled images, split into a training part and a held-out part."""

import math
import re
import zipfile
from pathlib import Path
from typing import NamedTuple

import click
import numpy as np

from normkit._cli import images, inputs, limits

_SPLIT = re.compile(r"(train(ing)?|val(id(ation)?)?|dev|eval|test(ing)?)([-_ ]?(set|data|images|\d+))?", re.IGNORECASE)
_MOST_HELD_OUT = 500  # they are classified many times in every run


class Data(NamedTuple):
    """Images are (N, C, H, W) float32, in their original units."""

    x: np.ndarray
    y: np.ndarray
    held_out_x: np.ndarray
    held_out_y: np.ndarray

    @property
    def classes(self) -> int:
        return int(max(self.y.max(), self.held_out_y.max())) + 1


def _from_folder(folder: Path, size: int) -> tuple[np.ndarray, np.ndarray]:
    from torchvision.transforms import v2

    files = [path for path in images.files_in(folder) if path.parent != folder]
    if not files:
        raise click.ClickException(f"{folder} needs one subfolder of images for each class")
    labels = [path.relative_to(folder).parts[0] for path in files]
    splits = sorted({name for name in labels if _SPLIT.fullmatch(name)}, key=lambda name: "train" not in name.lower())
    # One such name may be a class, as "train" is beside "truck".
    if len(splits) > 1 or set(splits) == set(labels):
        raise click.ClickException(
            f"{folder} holds the splits {', '.join(splits)}, not classes; pass --data {folder / splits[0]}"
        )
    limits.check_values(f"the images in {folder}", len(files) * 3 * size**2, "lower --size, or give fewer")
    transform = v2.Compose([v2.Resize((size, size)), v2.PILToTensor()])
    return np.stack([images.read(path, transform).numpy() for path in files]), np.array(labels)


def _shape_of_x(path: Path) -> tuple[int, ...]:
    """From its header alone."""
    with zipfile.ZipFile(path) as archive, archive.open("x.npy") as file:
        np.lib.format.read_magic(file)
        return np.lib.format.read_array_header_1_0(file)[0]


def _from_arrays(path: Path) -> tuple[np.ndarray, np.ndarray]:
    reading = f"cannot read arrays x and y from {path}"
    with inputs.explained(reading):
        shape = _shape_of_x(path)
    limits.check_values(f"x in {path}", math.prod(shape), "give fewer or smaller images")
    with inputs.explained(reading), np.load(path) as arrays:
        x, y = arrays["x"].astype(np.float32), arrays["y"]
    x = x[:, None] if x.ndim == 3 else x
    x = np.moveaxis(x, 3, 1) if x.ndim == 4 and x.shape[3] <= 4 < x.shape[1] else x
    if x.ndim != 4 or y.shape not in ((len(x),), (len(x), 1)) or not np.isfinite(x).all():
        raise click.ClickException(
            f"{path} needs x, finite images (N, H, W) or (N, C, H, W), and y, N labels; got {x.shape} and {y.shape}"
        )
    if math.prod(x.shape[2:]) > limits.COMPARED_SIZE**2:
        raise click.ClickException(
            f"{path} holds images of {x.shape[2:]}; shrink them to {limits.COMPARED_SIZE} a side"
        )
    return x, y.ravel()


def load(source: Path | None, size: int) -> Data:
    from sklearn.datasets import load_digits
    from sklearn.model_selection import train_test_split

    if source is None:
        digits = load_digits()
        x, labels = digits.images[:, None], digits.target
    else:
        x, labels = _from_folder(source, size) if source.is_dir() else _from_arrays(source)
    names, y = np.unique(labels, return_inverse=True)
    if len(names) < 2 or len(x) < 20 or x.shape[2] * x.shape[3] < 2:
        raise click.ClickException(
            f"the data need 2 classes, 20 images and 2 pixels or more; got {len(names)} classes and shape {x.shape}"
        )
    with inputs.explained("cannot hold out some of every class"):
        held_out = min(len(x) // 5, _MOST_HELD_OUT)
        parts = train_test_split(np.ascontiguousarray(x, np.float32), y, test_size=held_out, random_state=0, stratify=y)
    return Data(parts[0], parts[2], parts[1], parts[3])
