"""Loops for channels last and for short runs: each lane is a column with coefficients of its own.

A line is `call.fold` rows, so that few channels still fill a vector. The last may be short.
"""

from normkit._backends.cpu.compiler import piece
from normkit._backends.cpu.kernels.call import Call
from normkit._backends.cpu.kernels.elements import Affine, add_moments, read_gradient, write_gradient, write_output
from normkit._backends.cpu.kernels.memory import Pointer, filled, load, store
from normkit._backends.cpu.kernels.simd import Flags, Vector, first_lanes, fma, widen
from normkit._backends.cpu.kernels.tiles import CENTRE, INTERCEPT, LEAK, SCALE, SHIFT, SLOPE, Tile, sums_of, table_of
from normkit._backends.cpu.machine import LANES
from normkit._backends.cpu.tuning import BAND


@piece
def _geometry(call: Call, tile: Tile) -> tuple[int, int, int, int, int]:
    """The first index, the step between lines, their width, their number, and the last one's width."""
    row_size = call.channels * call.span
    width = tile.groups * call.members * call.span
    lines = (tile.rows + call.fold - 1) // call.fold
    first = tile.row * row_size + tile.group * call.members * call.span
    return (first, row_size * call.fold, width * call.fold, lines, (tile.rows - (lines - 1) * call.fold) * width)


@piece
def _band(top: int, lines: int, width: int, last_width: int) -> tuple[int, int]:
    """Where the band from line `top` ends, and its width. A short last line is a band of its own."""
    whole_lines = lines - (last_width < width)
    return (min(top + BAND, whole_lines), width) if top < whole_lines else (lines, last_width)


@piece
def _counted(call: Call, tile: Tile, line: int, count: int) -> Flags:
    return first_lanes(0 if call.masked and not call.mask[tile.row + line] else count)


@piece
def _affine(call: Call, table: Pointer, column: int) -> Affine:
    return Affine(
        load(table, CENTRE * call.plane + column, LANES),
        load(table, SCALE * call.plane + column, LANES),
        load(table, SHIFT * call.plane + column, LANES),
        load(table, LEAK * call.plane + column, LANES) if call.learns_slope else filled(table, call.negative_slope),
    )


@piece
def _add_to_sums(call: Call, sums: Pointer, column: int, first: Vector, second: Vector) -> None:
    store(sums, column, LANES, load(sums, column, LANES) + widen(first))
    store(sums, call.plane + column, LANES, load(sums, call.plane + column, LANES) + widen(second))


@piece
def sum_moments(call: Call, tile: Tile) -> None:
    table, sums = table_of(call, tile.worker), sums_of(call, tile.worker)
    first, step, width, lines, last_width = _geometry(call, tile)
    top = 0
    while top < lines:
        bottom, size = _band(top, lines, width, last_width)
        for column in range(0, size, LANES):
            count = min(size - column, LANES)
            _, unit, shift, _ = _affine(call, table, column)
            plain = squares = filled(table, 0.0)
            for line in range(top, bottom):
                index, keep = first + line * step + column, _counted(call, tile, line, count)
                plain, squares = add_moments(call, index, count, keep, unit, shift, plain, squares)
            _add_to_sums(call, sums, column, plain, squares)
        top = bottom


@piece
def write_outputs(call: Call, tile: Tile) -> None:
    table = table_of(call, tile.worker)
    first, step, width, lines, last_width = _geometry(call, tile)
    for line in range(lines):
        size = width if line < lines - 1 else last_width
        for column in range(0, size, LANES):
            count = min(size - column, LANES)
            index, keep = first + line * step + column, _counted(call, tile, line, count)
            affine = _affine(call, table, column)
            write_output(call, index, count, keep, tile.bit + line * width + column, affine)


@piece
def sum_gradients(call: Call, tile: Tile) -> None:
    table, sums = table_of(call, tile.worker), sums_of(call, tile.worker)
    first, step, width, lines, last_width = _geometry(call, tile)
    top = 0
    while top < lines:
        bottom, size = _band(top, lines, width, last_width)
        for column in range(0, size, LANES):
            count = min(size - column, LANES)
            affine = _affine(call, table, column)
            plain = products = leaks = filled(table, 0.0)
            for line in range(top, bottom):
                index, keep = first + line * step + column, _counted(call, tile, line, count)
                bit = tile.bit + line * width + column
                dz, centred, leaked = read_gradient(call, index, count, keep, bit, affine)
                plain, products, leaks = plain + dz, fma(dz, centred, products), leaks + leaked
            _add_to_sums(call, sums, column, plain, products)
            if call.learns_slope:
                _add_to_sums(call, sums + 2 * call.plane, column, leaks, leaks)
        top = bottom


@piece
def write_gradients(call: Call, tile: Tile) -> None:
    table = table_of(call, tile.worker)
    first, step, width, lines, last_width = _geometry(call, tile)
    for line in range(lines):
        size = width if line < lines - 1 else last_width
        for column in range(0, size, LANES):
            count = min(size - column, LANES)
            index, keep = first + line * step + column, _counted(call, tile, line, count)
            affine = _affine(call, table, column)
            slope = load(table, SLOPE * call.plane + column, LANES)
            intercept = load(table, INTERCEPT * call.plane + column, LANES)
            write_gradient(call, index, count, keep, affine, slope, intercept)
