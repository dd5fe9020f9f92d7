"""Moves a block of positions between a channels-first tensor and rows of channels that stay in cache.

Channels come in multiples of `GROUP`. The rows have room for `LANES` more than are moved. Loops fill whole rows
first, as rows a power of two apart share few sets of the cache.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from normkit._backends.cpu.compiler import piece
from normkit._backends.cpu.kernels.memory import LONG, STORED, Pointer, decode, encode, load, prefetch, stream
from normkit._backends.cpu.kernels.simd import Emitter, picked
from normkit._backends.cpu.machine import LANES

GROUP = 8
_ROUNDS = 3  # of interleaving, each of which turns an element's index by one bit


def _row_addresses(builder: Any, pointer: Any, base: Any, step: Any) -> list[Any]:
    kind = ir.VectorType(STORED[pointer.element], GROUP).as_pointer()
    return [builder.bitcast(builder.gep(base, [builder.mul(step, LONG(row))]), kind) for row in range(LANES)]


@intrinsic
def _store_columns(_: Any, pointer: Any, step: Any, columns: Any) -> Emitter:
    """`GROUP` vectors as the columns of `LANES` rows that lie `step` apart."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        vectors, half = [builder.extract_value(values[2], place) for place in range(GROUP)], LANES // 2
        woven = [[start + lane // 2 + lane % 2 * LANES for lane in range(LANES)] for start in (0, half)]
        for _ in range(_ROUNDS):
            pairs = zip(vectors[: GROUP // 2], vectors[GROUP // 2 :], strict=True)
            vectors = [picked(builder, a, b, lanes) for a, b in pairs for lanes in woven]
        raws = [encode(builder, pointer.element, vector) for vector in vectors]
        rows = [picked(builder, raw, raw, range(at, at + GROUP)) for raw in raws for at in range(0, LANES, GROUP)]
        for row, address in zip(rows, _row_addresses(builder, pointer, *values[:2]), strict=True):
            builder.store(row, address, align=1)

    return types.void(pointer, types.int64, columns), emit


@intrinsic
def _load_columns(_: Any, pointer: Any, step: Any) -> Emitter:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        parts = [builder.load(address, align=1) for address in _row_addresses(builder, pointer, *values)]
        while len(parts) > GROUP:
            pairs = zip(parts[::2], parts[1::2], strict=True)
            parts = [picked(builder, a, b, range(2 * a.type.count)) for a, b in pairs]
        vectors = [decode(builder, pointer.element, part) for part in parts]
        for _ in range(_ROUNDS):
            neighbours = list(zip(vectors[::2], vectors[1::2], strict=True))
            vectors = [picked(builder, a, b, range(odd, 2 * LANES, 2)) for odd in (0, 1) for a, b in neighbours]
        return context.make_tuple(builder, signature.return_type, vectors)

    return types.UniTuple(pointer.vector, GROUP)(pointer, types.int64), emit


@piece
def _run_from(position: int, end: int, channels: int, span: int) -> tuple[int, int]:
    """The index of a position's first channel, and how many positions follow in the same image."""
    place = position % span
    return (position - place) * channels + place, min(end - position, span - place)


@piece
def to_rows(planes: Pointer, rows: Pointer, first: int, end: int, channels: int, span: int) -> None:
    """Positions are counted through all images, each of which has `span`."""
    position = first
    while position < end:
        start, length = _run_from(position, end, channels, span)
        for offset in range(0, length, LANES):
            for channel in range(0, channels, GROUP):
                at, count = planes + (start + channel * span + offset), min(length - offset, LANES)
                for other in range(GROUP):
                    prefetch(at, other * span + LANES)
                columns = (
                    load(at, 0, count), load(at, span, count), load(at, 2 * span, count), load(at, 3 * span, count),
                    load(at, 4 * span, count), load(at, 5 * span, count), load(at, 6 * span, count),
                    load(at, 7 * span, count),
                )  # fmt: skip
                _store_columns(rows + ((position - first + offset) * channels + channel), channels, columns)
        position += length


@piece
def to_planes(rows: Pointer, planes: Pointer, first: int, end: int, channels: int, span: int, streams: bool) -> None:
    position = first
    while position < end:
        start, length = _run_from(position, end, channels, span)
        for offset in range(0, length, LANES):
            for channel in range(0, channels, GROUP):
                index, count = start + channel * span + offset, min(length - offset, LANES)
                for column in _load_columns(rows + ((position - first + offset) * channels + channel), channels):
                    stream(planes, index, count, column, streams)
                    index += span
        position += length
