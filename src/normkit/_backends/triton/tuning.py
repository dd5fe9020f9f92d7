"""Every constant that was chosen for speed. `cards.json` has what `make gpu` measured, by architecture."""

import functools
import json
from pathlib import Path
from typing import Any, NamedTuple

import torch

from normkit._core.backend import Limit


class Tuning(NamedTuple):
    """The defaults are estimates."""

    programs_a_multiprocessor: int = 2  # of 8 warps, in a launch that reduces
    most_registers: int = 128
    tile_bytes: int = 8192
    most_columns: int = 64  # of a tile, in channels last
    tiles_a_reducer: int = 4  # at least, before a strip is split among programs
    tiles_a_writer: int = 8  # enough to repay the loading of coefficients
    warps: int = 8
    short_unit_elements: int = 1 << 14  # in a strip at most, as in Group and Instance norm on small maps
    short_unit_warps: int = 2
    short_unit_columns: int = 32  # in channels first
    stages: int = 3  # tiles in flight in a loop
    fan: int = 32  # partial results that one program merges
    longest_whole_row: int = 8192
    forward_row_elements: int = 32  # the most that a thread holds
    backward_row_elements: int = 20
    most_chunks: int = 5  # tiles side by side in a whole row
    long_row_strip: int = 4096
    long_row_gradients: int = 2048  # in a tile
    fewest_pieces: int = 3  # of a shared row; two would not repay a second launch, which finds less of it in cache
    most_pieces: int = 256
    wide_from: int = 1 << 30  # elements; leaves room for the lanes past the end of a tile


class Product(NamedTuple):
    """The tile of a matrix product in the covariance step. It spans all of the convolution's inputs."""

    rows: int
    columns: int
    warps: int
    stages: int
    programs: int  # that a multiprocessor runs at once

    @property
    def registers(self) -> int:
        return min(2048 // (self.warps * self.programs) // 8 * 8, 255)


class Products(NamedTuple):
    """By kernel."""

    find_moments: Product
    write_outputs: Product
    find_gradient_sums: Product
    write_input_gradient: Product


# By depth. They are estimates, and fit the 99 KB of shared memory on smaller cards.
PRODUCTS = {
    16: Products(
        find_moments=Product(rows=256, columns=16, warps=4, stages=3, programs=4),
        write_outputs=Product(rows=128, columns=32, warps=4, stages=3, programs=4),
        find_gradient_sums=Product(rows=128, columns=32, warps=4, stages=3, programs=4),
        write_input_gradient=Product(rows=128, columns=32, warps=4, stages=3, programs=4),
    ),
    32: Products(
        find_moments=Product(rows=128, columns=32, warps=4, stages=3, programs=4),
        write_outputs=Product(rows=64, columns=64, warps=4, stages=3, programs=4),
        find_gradient_sums=Product(rows=64, columns=64, warps=4, stages=3, programs=4),
        write_input_gradient=Product(rows=128, columns=64, warps=4, stages=3, programs=3),
    ),
    64: Products(
        find_moments=Product(rows=64, columns=64, warps=4, stages=3, programs=4),
        write_outputs=Product(rows=64, columns=64, warps=4, stages=3, programs=4),
        find_gradient_sums=Product(rows=64, columns=64, warps=4, stages=3, programs=2),
        write_input_gradient=Product(rows=128, columns=64, warps=8, stages=3, programs=2),
    ),
    128: Products(
        find_moments=Product(rows=64, columns=64, warps=4, stages=3, programs=2),
        write_outputs=Product(rows=64, columns=128, warps=8, stages=2, programs=2),
        find_gradient_sums=Product(rows=64, columns=64, warps=4, stages=3, programs=2),
        write_input_gradient=Product(rows=128, columns=64, warps=8, stages=3, programs=2),
    ),
    256: Products(
        find_moments=Product(rows=32, columns=64, warps=4, stages=3, programs=2),
        write_outputs=Product(rows=32, columns=64, warps=4, stages=3, programs=2),
        find_gradient_sums=Product(rows=32, columns=64, warps=4, stages=3, programs=2),
        write_input_gradient=Product(rows=64, columns=32, warps=8, stages=3, programs=1),
    ),
}
CARDS: dict[str, dict[str, Any]] = json.loads(Path(__file__).with_name("cards.json").read_text("utf-8"))
DEFAULTS = Tuning()

JOINT_TILE = 2048  # elements, in pooling and in adding partial sums
FEWEST_JOINED = 1 << 24  # elements; no joint step runs below this, which spares small calls the other tests
# Where no card has shown that a step pays, it runs only if it saves memory, on tensors that hide its host time.
JOINT_LIMITS: dict[str, dict[str, Limit]] = {
    "covariance": {"bfloat16": Limit(128 << 20, most_inputs=256)},
    "pooling": dict.fromkeys(("bfloat16", "float16"), Limit(128 << 20)),
    "scaled weights": {},
    "branch sum": {},
}


@functools.cache
def architecture(device: torch.device) -> str:
    return "sm_{}{}".format(*torch.cuda.get_device_capability(device)) if device.type == "cuda" else "interpreter"


def tuning_for(device: torch.device) -> Tuning:
    return DEFAULTS._replace(**CARDS.get(architecture(device), {}).get("tuning", {}))


def products_for(depth: int, device: torch.device) -> Products:
    measured = CARDS.get(architecture(device), {}).get("products", {}).get(str(depth), {})
    return PRODUCTS[depth]._replace(**{kernel: Product(*tile) for kernel, tile in measured.items()})


def joint_limits(step: str, device: torch.device) -> dict[str, Limit]:
    measured = CARDS.get(architecture(device), {}).get("joint", {}).get(step)
    return JOINT_LIMITS[step] if measured is None else {dtype: Limit(*limit) for dtype, limit in measured.items()}
