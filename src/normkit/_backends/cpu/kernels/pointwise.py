"""A 1×1 convolution's matrix products, on blocks of rows that stay in cache.

x is rows by `inputs`, and y is rows by `outputs`. Every product reads x - pivot, so a large mean
cancels nothing. Matrices and scratch rows are padded with zeros to `narrow` or `wide` columns.

In channels first, the tensors are the record's `planes_of_...`. Each block is moved between those and a
worker's `STAGED` rows of x, out, residual, dy and dz.
"""

from typing import Any

from normkit._backends.cpu.compiler import by_variant, piece
from normkit._backends.cpu.kernels.call import Call, Record
from normkit._backends.cpu.kernels.elements import finish_output, gradient_of_z
from normkit._backends.cpu.kernels.memory import (
    BIT_SLACK,
    Pointer,
    filled,
    finish_streaming,
    load,
    prefetch,
    present,
    store,
    stream,
)
from normkit._backends.cpu.kernels.simd import Vector, first_lanes, fma, widen
from normkit._backends.cpu.kernels.transposing import to_planes, to_rows
from normkit._backends.cpu.machine import LANES

BLOCK = 128  # rows, over which sums stay in float32
CHAIN = 16  # of those, how many are added one after the other
HEIGHT = 4  # rows of a product that stay in registers
STAGED = BLOCK + LANES
TENSORS = ("x", "out", "residual", "dy", "dz")

RECORD = Record(
    {
        **dict.fromkeys((*TENSORS, *(f"planes_of_{name}" for name in TENSORS)), "dtype"),
        "bits": "bool",
        **dict.fromkeys(("pivot", "weights", "scale", "shift", "folded", "partial"), "real"),
        "scratch": "real",  # for each worker, a block of x - pivot and one of dz
        "doubles": "float64",  # the same
        "sums": "float64",  # for each worker, `narrow` rows of products and a row of plain sums
    },
    ("negative_slope",),
    ("rows", "span", "inputs", "outputs", "narrow", "wide", "workers", "streams", "streams_planes", "reduce_ahead"),
)


@piece
def _share(call: Call, worker: int) -> tuple[int, int]:
    blocks = (call.rows + BLOCK - 1) // BLOCK
    return blocks * worker // call.workers * BLOCK, min(blocks * (worker + 1) // call.workers * BLOCK, call.rows)


@piece
def _blocks(call: Call, scratch: Pointer, worker: int) -> tuple[Pointer, Pointer]:
    centred = scratch + worker * BLOCK * (call.narrow + call.wide)
    return centred, centred + BLOCK * call.narrow


@piece
def _moved(call: Call, block: int, worker: int) -> int:
    """What to add to the number of a row of this block, to find it in the arrays of rows."""
    return worker * STAGED - block if call.channels_first else 0


@piece
def _fetch_planes(call: Call, planes: Pointer, rows: Pointer, channels: int, block: int, worker: int) -> None:
    end = min(block + BLOCK, call.rows)
    to_rows(planes, rows + worker * STAGED * channels, block, end, channels, call.span)


@piece
def _deliver_planes(call: Call, planes: Pointer, rows: Pointer, channels: int, block: int, worker: int) -> None:
    end = min(block + BLOCK, call.rows)
    to_planes(rows + worker * STAGED * channels, planes, block, end, channels, call.span, call.streams_planes != 0)


@piece
def _in_place(call: Call, planes: Pointer, rows: Pointer, channels: int, block: int, worker: int) -> None:
    """In channels last, the rows are the tensor."""


_fetch = by_variant(lambda variant: _fetch_planes if variant.channels_first else _in_place)
_deliver = by_variant(lambda variant: _deliver_planes if variant.channels_first else _in_place)


@piece
def _centred(call: Call, row: int, column: int) -> Vector:
    index, count = row * call.inputs + column, min(call.inputs - column, LANES)
    prefetch(call.x, index + 4 * HEIGHT * call.inputs)
    return load(call.x, index, count) - load(call.pivot, column, count)


@piece
def _centre(call: Call, top: int, rows: int, centred: Pointer) -> None:
    for row in range(rows):
        for column in range(0, call.inputs, LANES):
            store(centred, row * call.narrow + column, LANES, _centred(call, top + row, column))


@piece
def _product(left: Pointer, down: int, along: int, right: Pointer, step: int, depth: int) -> Any:
    """`HEIGHT` rows of one vector: the sums over k of left[row * down + k * along] * right[k * step]."""
    first = second = third = fourth = filled(right, 0.0)
    for k in range(depth):
        vector, column = load(right, k * step, LANES), left + k * along
        first, second = fma(vector, column[0], first), fma(vector, column[down], second)
        third, fourth = fma(vector, column[2 * down], third), fma(vector, column[3 * down], fourth)
    return first, second, third, fourth


@piece
def _correlate(call: Call, centred: Pointer, right: Pointer, columns: int, step: int, rows: int, worker: int) -> None:
    """Adds centredᵀ right, and the sums of right's columns, to the worker's sums."""
    sums = call.sums + worker * (call.narrow + 1) * step
    for column in range(0, columns, LANES):
        plain = load(sums, call.narrow * step + column, LANES)
        for row in range(rows):
            plain += widen(load(right, row * step + column, LANES))
        store(sums, call.narrow * step + column, LANES, plain)
        for top in range(0, call.inputs, HEIGHT):
            first = second = third = fourth = filled(right, 0.0)
            for row in range(0, rows, CHAIN):
                left, own = centred + (row * call.narrow + top), right + (row * step + column)
                more = _product(left, 1, call.narrow, own, step, min(rows - row, CHAIN))
                first, second, third, fourth = first + more[0], second + more[1], third + more[2], fourth + more[3]
            index = top * step + column
            for vector in (first, second, third, fourth):
                store(sums, index, LANES, load(sums, index, LANES) + widen(vector))
                index += step


def find_moments(call: Call, steps: int, worker: int) -> None:
    """In float64, because the variance of W x loses twice the digits that W x itself does."""
    start, end = _share(call, worker)
    centred = _blocks(call, call.doubles, worker)[0]
    for top in range(start, end, BLOCK):
        rows, first = min(end - top, BLOCK), top + _moved(call, top, worker)
        _fetch(call, call.planes_of_x, call.x, call.inputs, top, worker)
        for row in range(rows):
            for column in range(0, call.inputs, LANES):
                store(centred, row * call.narrow + column, LANES, widen(_centred(call, first + row, column)))
        _correlate(call, centred, centred, call.inputs, call.narrow, rows, worker)


@piece
def _convolved(call: Call, centred: Pointer, column: int) -> Any:
    return _product(centred, call.narrow, 1, call.weights + column, call.wide, call.inputs)


@piece
def _not_needed(call: Call, centred: Pointer, column: int) -> Any:
    zeros = filled(centred, 0.0)
    return zeros, zeros, zeros, zeros


_recomputed = by_variant(lambda variant: _convolved if variant.activation and not variant.keeps_bits else _not_needed)


@piece
def _first_bit(call: Call, row: int, worker: int) -> int:
    """Gate bits lie in the order of writing, and each vector has `LANES` of them."""
    return row * call.wide + worker * BIT_SLACK


@piece
def _write_rows(call: Call, block: int, top: int, end: int, worker: int) -> None:
    centred, moved = _blocks(call, call.scratch, worker)[0], _moved(call, block, worker)
    _centre(call, top + moved, min(end - top, HEIGHT), centred)
    bit, leak = _first_bit(call, top, worker), filled(call.x, call.negative_slope)
    for column in range(0, call.outputs, LANES):
        count, row = min(call.outputs - column, LANES), top
        scale, shift = load(call.scale, column, count), load(call.shift, column, count)
        for z in _convolved(call, centred, column):
            if row < end:
                index = (row + moved) * call.outputs + column
                finish_output(call, index, count, first_lanes(count), bit, fma(z, scale, shift), leak)
            row, bit = row + 1, bit + LANES


def write_outputs(call: Call, steps: int, worker: int) -> None:
    start, end = _share(call, worker)
    for block in range(start, end, BLOCK):
        _fetch(call, call.planes_of_x, call.x, call.inputs, block, worker)
        if call.adds_residual:
            _fetch(call, call.planes_of_residual, call.residual, call.outputs, block, worker)
        for top in range(block, min(block + BLOCK, end), HEIGHT):
            _write_rows(call, block, top, end, worker)
        _deliver(call, call.planes_of_out, call.out, call.outputs, block, worker)
    finish_streaming()


@piece
def _find_dz(call: Call, block: int, top: int, end: int, centred: Pointer, dz: Pointer, worker: int) -> None:
    bit, moved = _first_bit(call, top, worker), _moved(call, block, worker)
    _centre(call, top + moved, min(end - top, HEIGHT), centred)
    for column in range(0, call.outputs, LANES):
        count, row = min(call.outputs - column, LANES), top
        scale, shift = load(call.scale, column, count), load(call.shift, column, count)
        for z in _recomputed(call, centred, column):
            if row < end:
                index = (row + moved) * call.outputs + column
                prefetch(call.dy, index + call.reduce_ahead)
                leak = filled(call.x, call.negative_slope)
                gradient = gradient_of_z(call, index, count, bit, fma(z, scale, shift), leak)[0]
                store(dz, (row - top) * call.wide + column, LANES, gradient)
                if call.writes_dresidual:
                    stream(call.dz, index, count, gradient, call.streams != 0)
            row, bit = row + 1, bit + LANES


@piece
def _correlate_dz(call: Call, rows: int, worker: int) -> None:
    centred, dz = _blocks(call, call.scratch, worker)
    _correlate(call, centred, dz, call.outputs, call.wide, rows, worker)


@piece
def _correlate_dz_in_float64(call: Call, rows: int, worker: int) -> None:
    given, (centred, dz) = _blocks(call, call.scratch, worker)[0], _blocks(call, call.doubles, worker)
    for index in range(0, BLOCK * (call.narrow + call.wide), LANES):
        store(centred, index, LANES, widen(load(given, index, LANES)))
    _correlate(call, centred, dz, call.outputs, call.wide, rows, worker)


_add_to_sums = by_variant(lambda variant: _correlate_dz_in_float64 if variant.sums_in_float64 else _correlate_dz)


def find_gradient_sums(call: Call, steps: int, worker: int) -> None:
    """Reads dy once. It leaves dz · folded, the part of dx that waits for no sum, in the rows of `partial`."""
    start, end = _share(call, worker)
    centred, dz = _blocks(call, call.scratch, worker)
    for block in range(start, end, BLOCK):
        rows = min(end - block, BLOCK)
        _fetch(call, call.planes_of_x, call.x, call.inputs, block, worker)
        _fetch(call, call.planes_of_dy, call.dy, call.outputs, block, worker)
        for top in range(0, rows, HEIGHT):
            own_centred, own_dz = centred + top * call.narrow, dz + top * call.wide
            _find_dz(call, block, block + top, end, own_centred, own_dz, worker)
            for column in range(0, call.inputs if present(call.partial) else 0, LANES):
                row = block + top
                for vector in _product(own_dz, call.wide, 1, call.folded + column, call.narrow, call.outputs):
                    if row < end:
                        store(call.partial, row * call.inputs + column, min(call.inputs - column, LANES), vector)
                    row += 1
        _add_to_sums(call, rows, worker)
        if call.writes_dresidual:
            _deliver(call, call.planes_of_dz, call.dz, call.outputs, block, worker)
    finish_streaming()


def write_input_gradient(call: Call, steps: int, worker: int) -> None:
    """dx = partial + (x - pivot) · folded + shift."""
    start, end = _share(call, worker)
    centred = _blocks(call, call.scratch, worker)[0]
    for block in range(start, end, BLOCK):
        moved = _moved(call, block, worker)
        _fetch(call, call.planes_of_x, call.x, call.inputs, block, worker)
        for top in range(block, min(block + BLOCK, end), HEIGHT):
            _centre(call, top + moved, min(end - top, HEIGHT), centred)
            for column in range(0, call.inputs, LANES):
                count, row = min(call.inputs - column, LANES), top
                shift = load(call.shift, column, count)
                for vector in _product(centred, call.narrow, 1, call.folded + column, call.narrow, call.inputs):
                    if row < end:
                        index = row * call.inputs + column
                        prefetch(call.partial, index + 4 * HEIGHT * call.inputs)
                        dx = load(call.partial, index, count) + (vector + shift)
                        store(call.out, index + moved * call.inputs, count, dx)
                    row += 1
        _deliver(call, call.planes_of_out, call.out, call.inputs, block, worker)
    finish_streaming()
