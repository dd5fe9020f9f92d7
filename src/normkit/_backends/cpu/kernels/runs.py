"""Loops for channels first: each contiguous run shares one statistic and one gamma."""

from normkit._backends.cpu.compiler import piece
from normkit._backends.cpu.kernels.call import Call
from normkit._backends.cpu.kernels.elements import Affine, add_moments, read_gradient, write_gradient, write_output
from normkit._backends.cpu.kernels.memory import Pointer, filled, load
from normkit._backends.cpu.kernels.simd import Flags, Vector, first_lanes, fma, totals
from normkit._backends.cpu.kernels.tiles import CENTRE, INTERCEPT, LEAK, SCALE, SHIFT, SLOPE, Tile, sums_of, table_of
from normkit._backends.cpu.machine import LANES
from normkit._backends.cpu.tuning import STRETCH


@piece
def _run_start(call: Call, tile: Tile, row: int, channel: int) -> int:
    return ((row * call.groups + tile.group) * call.members + channel) * call.span + tile.start


@piece
def _lead(call: Call, start: int) -> int:
    """Where to begin, relative to a run that is written, so that its whole vectors are aligned for streaming."""
    return -(start % LANES) if call.streams else 0


@piece
def _vector(tile: Tile, place: int) -> tuple[int, int]:
    """The offset and size of the run's part of the vector at `place`."""
    offset = max(place, 0)
    return offset, min(place + LANES, tile.length) - offset


@piece
def _counted(call: Call, tile: Tile, row: int, offset: int, count: int) -> Flags:
    return load(call.mask, row * call.span + tile.start + offset, count) if call.masked else first_lanes(count)


@piece
def _affine(call: Call, table: Pointer, channel: int) -> Affine:
    return Affine(
        filled(table, table[CENTRE * call.plane + channel]),
        filled(table, table[SCALE * call.plane + channel]),
        filled(table, table[SHIFT * call.plane + channel]),
        filled(table, table[LEAK * call.plane + channel] if call.learns_slope else call.negative_slope),
    )


@piece
def _add_to_sums(call: Call, sums: Pointer, channel: int, first: Vector, second: Vector) -> None:
    first_total, second_total = totals(first, second)
    sums[channel] += first_total
    sums[call.plane + channel] += second_total


@piece
def sum_moments(call: Call, tile: Tile) -> None:
    table, sums = table_of(call, tile.worker), sums_of(call, tile.worker)
    # Gamma plays no part here, so a group's runs that follow each other in memory count as one.
    joined = 1 if call.masked or tile.length < call.span else call.members
    length = tile.length * joined
    for row in range(tile.row, tile.row + tile.rows):
        for run in range(tile.groups * call.members // joined):
            start = _run_start(call, tile, row, run * joined)
            _, unit, shift, _ = _affine(call, table, run * joined)
            for stretch in range(0, length, STRETCH):
                plain = squares = filled(table, 0.0)
                for offset in range(stretch, min(stretch + STRETCH, length), LANES):
                    count = min(length - offset, LANES)
                    keep = _counted(call, tile, row, offset, count)
                    plain, squares = add_moments(call, start + offset, count, keep, unit, shift, plain, squares)
                _add_to_sums(call, sums, run * joined, plain, squares)


@piece
def write_outputs(call: Call, tile: Tile) -> None:
    table, bit = table_of(call, tile.worker), tile.bit
    for row in range(tile.row, tile.row + tile.rows):
        for channel in range(tile.groups * call.members):
            start = _run_start(call, tile, row, channel)
            affine = _affine(call, table, channel)
            for place in range(_lead(call, start), tile.length, LANES):
                offset, count = _vector(tile, place)
                keep = _counted(call, tile, row, offset, count)
                write_output(call, start + offset, count, keep, bit + offset, affine)
            bit += tile.length


@piece
def sum_gradients(call: Call, tile: Tile) -> None:
    table, sums, bit = table_of(call, tile.worker), sums_of(call, tile.worker), tile.bit
    for row in range(tile.row, tile.row + tile.rows):
        for channel in range(tile.groups * call.members):
            start = _run_start(call, tile, row, channel)
            affine = _affine(call, table, channel)
            for stretch in range(_lead(call, start) if call.one_pass else 0, tile.length, STRETCH):
                plain = products = leaks = filled(table, 0.0)
                for place in range(stretch, min(stretch + STRETCH, tile.length), LANES):
                    offset, count = _vector(tile, place)
                    keep = _counted(call, tile, row, offset, count)
                    dz, centred, leaked = read_gradient(call, start + offset, count, keep, bit + offset, affine)
                    plain, products, leaks = plain + dz, fma(dz, centred, products), leaks + leaked
                _add_to_sums(call, sums, channel, plain, products)
                if call.learns_slope:
                    _add_to_sums(call, sums + 2 * call.plane, channel, leaks, leaks)
            bit += tile.length


@piece
def write_gradients(call: Call, tile: Tile) -> None:
    table = table_of(call, tile.worker)
    for row in range(tile.row, tile.row + tile.rows):
        for channel in range(tile.groups * call.members):
            start = _run_start(call, tile, row, channel)
            affine = _affine(call, table, channel)
            slope = filled(table, table[SLOPE * call.plane + channel])
            intercept = filled(table, table[INTERCEPT * call.plane + channel])
            for place in range(_lead(call, start), tile.length, LANES):
                offset, count = _vector(tile, place)
                keep = _counted(call, tile, row, offset, count)
                write_gradient(call, start + offset, count, keep, affine, slope, intercept)
