"""The four steps where gamma runs along the reduced axis: each group is one contiguous row.

Rows too long for a worker to keep gamma's gradient whole are cut into pieces. A tile then holds
one piece of every row, and writes that part of the parameter gradients itself.
"""

from normkit._cpu.call import Call
from normkit._cpu.compiler import piece
from normkit._cpu.elements import add_moments, parameters, read_gradient, write_gradient, write_output
from normkit._cpu.machine import LANES
from normkit._cpu.memory import Pointer, filled, load, present, store
from normkit._cpu.runs import STRETCH
from normkit._cpu.simd import first_lanes, fma, totals, widen
from normkit._cpu.statistics import ATTEMPTS, gradient_line, record_moments, standardizer
from normkit._cpu.tiles import PARTIAL_SIZE, Tile, partials_of, table_of, totals_of

# The gradients of gamma and beta move from float32 to float64 after this many rows.
BAND = 64


@piece
def find_moments(call: Call, tile: Tile) -> None:
    partials = partials_of(call, tile.statistic, tile.piece, tile.worker)
    for row in range(tile.groups):
        start, partial = (tile.group + row) * call.span + tile.start, partials + row * PARTIAL_SIZE
        unit, shift = 1.0, -call.x[start] if call.centred else 0.0
        for _ in range(ATTEMPTS):
            units, shifts = filled(call.x, unit), filled(call.x, shift)
            row_plain = row_squares = 0.0
            for stretch in range(0, tile.length, STRETCH):
                plain = squares = filled(call.x, 0.0)
                for offset in range(stretch, min(stretch + STRETCH, tile.length), LANES):
                    count = min(tile.length - offset, LANES)
                    keep = first_lanes(count)
                    plain, squares = add_moments(call, start + offset, count, keep, units, shifts, plain, squares)
                more_plain, more_squares = totals(plain, squares)
                row_plain, row_squares = row_plain + more_plain, row_squares + more_squares
            accurate, unit, shift = record_moments(
                call, partial, float(tile.length), unit, shift, row_plain, row_squares
            )
            if accurate:
                break


@piece
def normalize(call: Call, tile: Tile) -> None:
    for row in range(tile.groups):
        start, bit = (tile.group + row) * call.span + tile.start, tile.bit + row * tile.length
        centre, scale, shift = standardizer(call, tile.statistic + row)
        centres = filled(call.x, centre if call.centred else 0.0)
        for offset in range(0, tile.length, LANES):
            count = min(tile.length - offset, LANES)
            gamma, beta = parameters(call, tile.start + offset, count)
            shifts = fma(gamma, shift, beta) if call.centred else beta
            write_output(call, start + offset, count, first_lanes(count), bit + offset, centres, gamma * scale, shifts)


@piece
def prepare_gradient(call: Call, tile: Tile) -> None:
    """Rows need no table of coefficients."""


@piece
def _move_to_totals(call: Call, tile: Tile, recent: Pointer, finished: bool) -> None:
    gathered = totals_of(call, tile.worker)
    for plane, gradient in ((0, call.dbeta), (1, call.dgamma)):
        for offset in range(0, tile.length, LANES):
            at = plane * call.totals_plane + offset
            sums = load(gathered, at, LANES) + widen(load(recent, plane * call.plane + offset, LANES))
            store(recent, plane * call.plane + offset, LANES, filled(recent, 0.0))
            store(gathered, at, LANES, filled(gathered, 0.0) if finished else sums)
            if finished and present(gradient):
                store(gradient, tile.start + offset, min(tile.length - offset, LANES), sums)


@piece
def find_gradient_sums(call: Call, tile: Tile, last: bool) -> None:
    """`last` says that the worker has no further tile."""
    partials, recent = partials_of(call, tile.statistic, tile.piece, tile.worker), table_of(call, tile.worker)
    for row in range(tile.groups):
        start, bit = (tile.group + row) * call.span + tile.start, tile.bit + row * tile.length
        centre, scale, shift = standardizer(call, tile.statistic + row)
        centres = filled(call.x, centre if call.centred else 0.0)
        row_plain = row_products = 0.0
        for stretch in range(0, tile.length, STRETCH):
            plain = products = filled(recent, 0.0)
            for offset in range(stretch, min(stretch + STRETCH, tile.length), LANES):
                count = min(tile.length - offset, LANES)
                gamma, beta = parameters(call, tile.start + offset, count)
                shifts = fma(gamma, shift, beta) if call.centred else beta
                dz, centred = read_gradient(
                    call, start + offset, count, first_lanes(count), bit + offset, centres, gamma * scale, shifts
                )
                plain, products = fma(dz, gamma, plain), fma(dz * gamma, centred, products)
                if call.centred:
                    store(recent, offset, LANES, load(recent, offset, LANES) + dz)
                at = call.plane + offset
                store(recent, at, LANES, fma(dz, fma(centred, scale, shift), load(recent, at, LANES)))
            more_plain, more_products = totals(plain, products)
            row_plain, row_products = row_plain + more_plain, row_products + more_products
        partials[row * PARTIAL_SIZE], partials[row * PARTIAL_SIZE + 1] = row_plain, row_products
        final = row == tile.groups - 1 and (last or call.pieces > 1)
        if final or (tile.group + row) % BAND == BAND - 1:
            _move_to_totals(call, tile, recent, final and call.pieces > 1)


@piece
def find_input_gradient(call: Call, tile: Tile) -> None:
    partials = partials_of(call, tile.statistic, 0, tile.worker)
    for row in range(tile.groups):
        start = (tile.group + row) * call.span + tile.start
        centre, scale, shift = standardizer(call, tile.statistic + row)
        slope, intercept = gradient_line(call, tile.statistic + row, scale, partials + row * PARTIAL_SIZE)
        centres = filled(call.x, centre if call.centred else 0.0)
        slopes, intercepts = filled(call.x, slope), filled(call.x, intercept)
        for offset in range(0, tile.length, LANES):
            count = min(tile.length - offset, LANES)
            gamma, beta = parameters(call, tile.start + offset, count)
            shifts = fma(gamma, shift, beta) if call.centred else beta
            keep = first_lanes(count)
            write_gradient(call, start + offset, count, keep, centres, gamma * scale, shifts, slopes, intercepts)
