"""Folders of images."""

from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path

import click
from PIL import Image, ImageOps
from torch import Tensor

from normkit._cli.inputs import explained


def _walk(folder: Path, above: frozenset[Path]) -> Iterator[Path]:
    """Follows links, except back up. Hidden files, such as the ._ companions that macOS writes, are not images."""
    above |= {folder.resolve()}
    for path in folder.iterdir():
        if path.name.startswith("."):
            continue
        if not path.is_dir():
            yield path
        elif path.resolve() not in above:
            yield from _walk(path, above)


def files_in(folder: Path) -> list[Path]:
    suffixes = {
        suffix
        for suffix, kind in Image.registered_extensions().items()
        if kind in Image.OPEN and Image.MIME.get(kind, "").startswith("image/")
    }
    with explained(f"cannot list {folder}"):
        paths = sorted(_walk(folder, frozenset()))
    files = [path for path in paths if path.suffix.lower() in suffixes]
    others = Counter(path.suffix.lower() or "no suffix" for path in paths if path.suffix.lower() not in suffixes)
    skipped = ", ".join(f"{suffix} ({count})" for suffix, count in others.most_common(5))
    if not files:
        raise click.ClickException(f"{folder} holds no images that Pillow reads{f', only {skipped}' * bool(others)}")
    if others:
        click.echo(f"Images: {len(files)} found. Files of other types are left out: {skipped}.", err=True)
    return files


def read(path: Path, transform: Callable[[Image.Image], Tensor]) -> Tensor:
    """Upright, as 8-bit RGB."""
    with explained(f"cannot read the image {path}"), Image.open(path) as opened:
        image = ImageOps.exif_transpose(opened)
        # Pillow's own conversion clips at 255.
        if image.mode.startswith("I;16"):
            image = image.convert("I").point(lambda value: value / 257 + 0.5)
        elif image.mode in ("I", "F"):
            raise ValueError("its pixels have no fixed range; save it as an 8-bit or 16-bit PNG")
        return transform(image.convert("RGB"))
