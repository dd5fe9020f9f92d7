"""A 1×1 convolution's matrix products, on blocks of rows that stay in cache.

x is rows by `inputs`, and y is rows by `outputs`. Every product reads x - pivot, so a large mean
cancels nothing. Matrices and scratch rows are padded with zeros to `narrow` or `wide` columns.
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
from normkit._backends.cpu.machine import LANES

BLOCK = 128  # rows, over which sums stay in float32
CHAIN = 16  # of those, how many are added one after the other
HEIGHT = 4  # rows of a product that stay in registers

RECORD = Record(
    {
        **dict.fromkeys(("x", "out", "residual", "dy", "dz"), "dtype"),
        "bits": "bool",
        **dict.fromkeys(("pivot", "weights", "scale", "shift", "folded", "partial"), "real"),
        "scratch": "real",  # for each worker, a block of x - pivot and one of dz
        "doubles": "float64",  # the same
        "sums": "float64",  # for each worker, `narrow` rows of products and a row of plain sums
    },
    ("negative_slope",),
    ("rows", "inputs", "outputs", "narrow", "wide", "workers", "streams", "reduce_ahead"),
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
        rows = min(end - top, BLOCK)
        for row in range(rows):
            for column in range(0, call.inputs, LANES):
                store(centred, row * call.narrow + column, LANES, widen(_centred(call, top + row, column)))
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


def write_outputs(call: Call, steps: int, worker: int) -> None:
    start, end = _share(call, worker)
    centred = _blocks(call, call.scratch, worker)[0]
    for top in range(start, end, HEIGHT):
        _centre(call, top, min(end - top, HEIGHT), centred)
        bit = _first_bit(call, top, worker)
        for column in range(0, call.outputs, LANES):
            count, row = min(call.outputs - column, LANES), top
            scale, shift = load(call.scale, column, count), load(call.shift, column, count)
            for z in _convolved(call, centred, column):
                if row < end:
                    index = row * call.outputs + column
                    finish_output(
                        call,
                        index,
                        count,
                        first_lanes(count),
                        bit,
                        fma(z, scale, shift),
                        filled(call.x, call.negative_slope),
                    )
                row, bit = row + 1, bit + LANES
    finish_streaming()


@piece
def _find_dz(call: Call, top: int, end: int, centred: Pointer, dz: Pointer, worker: int) -> None:
    bit = _first_bit(call, top, worker)
    for column in range(0, call.outputs, LANES):
        count, row = min(call.outputs - column, LANES), top
        scale, shift = load(call.scale, column, count), load(call.shift, column, count)
        for z in _recomputed(call, centred, column):
            if row < end:
                index = row * call.outputs + column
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
    """Reads dy once. It also leaves dz · folded, the part of dx that waits for no sum, in `partial`."""
    start, end = _share(call, worker)
    centred, dz = _blocks(call, call.scratch, worker)
    for block in range(start, end, BLOCK):
        rows = min(end - block, BLOCK)
        for top in range(0, rows, HEIGHT):
            own_centred, own_dz = centred + top * call.narrow, dz + top * call.wide
            _centre(call, block + top, min(rows - top, HEIGHT), own_centred)
            _find_dz(call, block + top, end, own_centred, own_dz, worker)
            for column in range(0, call.inputs if present(call.partial) else 0, LANES):
                row = block + top
                for vector in _product(own_dz, call.wide, 1, call.folded + column, call.narrow, call.outputs):
                    if row < end:
                        store(call.partial, row * call.inputs + column, min(call.inputs - column, LANES), vector)
                    row += 1
        _add_to_sums(call, rows, worker)
    finish_streaming()


def write_input_gradient(call: Call, steps: int, worker: int) -> None:
    """dx = partial + (x - pivot) · folded + shift."""
    start, end = _share(call, worker)
    centred = _blocks(call, call.scratch, worker)[0]
    for top in range(start, end, HEIGHT):
        _centre(call, top, min(end - top, HEIGHT), centred)
        for column in range(0, call.inputs, LANES):
            count, row = min(call.inputs - column, LANES), top
            shift = load(call.shift, column, count)
            for vector in _product(centred, call.narrow, 1, call.folded + column, call.narrow, call.inputs):
                if row < end:
                    index = row * call.inputs + column
                    prefetch(call.partial, index + 4 * HEIGHT * call.inputs)
                    store(call.out, index, count, load(call.partial, index, count) + (vector + shift))
                row += 1
