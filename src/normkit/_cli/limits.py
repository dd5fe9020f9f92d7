"""The largest inputs that the commands take. Past them they refuse, before they allocate anything."""

import click

SIZE = 8192  # an image's height and width
BATCH = 65536
VALUES = 2**29  # in one batch, or in all the data of `compare`: 2 GiB of float32
STEPS = 10_000
SEEDS = 100
COMPARED_SIZE = 256


def check_values(what: str, count: int, fix: str) -> None:
    if count > VALUES:
        raise click.ClickException(f"{what} would be {count:,} values, and the limit is {VALUES:,}; {fix}")


def check_images(batch: int, size: int) -> None:
    check_values(f"{batch} images of {size}×{size}", batch * 3 * size**2, "lower --batch or --size")
