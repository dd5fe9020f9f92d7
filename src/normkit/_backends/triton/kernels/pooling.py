"""Max pooling of a norm's input, channels last. A choice is the winner's place in its window."""

from typing import NamedTuple

import triton
import triton.language as tl

from normkit._backends.triton.kernels.call import index, real


class Variant(NamedTuple):
    channels: int
    size: int
    stride: int
    padding: int
    tile_positions: int
    tile_channels: int
    double: bool
    wide: bool  # 64-bit offsets


_kernel = triton.jit(do_not_specialize=["images", "height", "width", "pooled_height", "pooled_width"])


@triton.jit
def _tile(images, height, width, V: tl.constexpr):
    """The image, row, column, channel and offset of each element of the program's tile, and which exist."""
    program, across = index(tl.program_id(0), V), tl.cdiv(V.channels, V.tile_channels)
    position = program // across * V.tile_positions + tl.arange(0, V.tile_positions)[:, None]
    channel = program % across * V.tile_channels + tl.arange(0, V.tile_channels)[None, :]
    image, row, column = position // width // height, position // width % height, position % width
    return image, row, column, channel, position * V.channels + channel, (image < images) & (channel < V.channels)


@triton.jit
def _entries(table, plane, channel, V: tl.constexpr):
    return tl.load(table + plane * V.channels + channel, channel < V.channels, 0.0)


@_kernel
def choose(
    x, signs, pooled, choices,
    images: tl.int64, height: tl.int64, width: tl.int64, pooled_height: tl.int64, pooled_width: tl.int64,
    V: tl.constexpr,
):  # fmt: skip
    """The element of each window that the norm will make largest; the first of equals."""
    image, down, across, channel, own, inside = _tile(images, index(pooled_height, V), index(pooled_width, V), V)
    sign = _entries(signs, 0, channel, V)
    winner, choice = real(tl.zeros_like(own), V), tl.full(own.shape, -1, tl.int32)
    for place in tl.static_range(V.size * V.size):
        row, column = down * V.stride - V.padding + place // V.size, across * V.stride - V.padding + place % V.size
        present = inside & ((row >= 0) & (row < index(height, V)) & (column >= 0) & (column < index(width, V)))
        offsets = ((image * index(height, V) + row) * index(width, V) + column) * V.channels + channel
        value = real(tl.load(x + offsets, present, 0.0), V)
        wins = present & ((value * sign > winner * sign) | (choice < 0))
        winner, choice = tl.where(wins, value, winner), tl.where(wins, place, choice)
    tl.store(pooled + own, winner, inside)
    tl.store(choices + own, choice.to(tl.int8), inside)


@_kernel
def spread(
    x, line, dpooled, choices, dx,
    images: tl.int64, height: tl.int64, width: tl.int64, pooled_height: tl.int64, pooled_width: tl.int64,
    V: tl.constexpr,
):  # fmt: skip
    """dx = the gradients of the windows that an element won + (x - centre) * slope + intercept."""
    REACH: tl.constexpr = (V.size + V.stride - 1) // V.stride
    image, row, column, channel, own, inside = _tile(images, index(height, V), index(width, V), V)
    centred = real(tl.load(x + own, inside, 0.0), V) - _entries(line, 0, channel, V)
    total = centred * _entries(line, 1, channel, V) + _entries(line, 2, channel, V)
    for window in tl.static_range(REACH * REACH):
        down, across = (
            (row + V.padding) // V.stride - window // REACH,
            (column + V.padding) // V.stride - window % REACH,
        )
        within_row, within_column = row + V.padding - down * V.stride, column + V.padding - across * V.stride
        exists = (down >= 0) & (down < index(pooled_height, V)) & (across >= 0) & (across < index(pooled_width, V))
        present = inside & (exists & (within_row < V.size) & (within_column < V.size))
        offsets = ((image * index(pooled_height, V) + down) * index(pooled_width, V) + across) * V.channels + channel
        won = tl.load(choices + offsets, present, -1) == within_row * V.size + within_column
        total += tl.where(won, real(tl.load(dpooled + offsets, present, 0.0), V), 0)
    tl.store(dx + own, total, inside)
