"""The four steps where gamma runs along the reduced axis: each group is one contiguous row.

Rows too long for a worker to keep gamma's gradient whole are cut into pieces. A tile then holds
one piece of every row, and writes that part of the parameter gradients itself.

Group norm on small maps runs here too. Its rows take turns through `call.period` parts of gamma,
which each worker first writes out, `call.repeat` times a channel.
"""

from normkit._backends.cpu.compiler import piece
from normkit._backends.cpu.kernels.call import Call, bare
from normkit._backends.cpu.kernels.elements import add_moments, parameters, read_gradient, write_gradient, write_output
from normkit._backends.cpu.kernels.memory import Pointer, filled, load, present, store
from normkit._backends.cpu.kernels.simd import Vector, first_lanes, fma, totals, widen
from normkit._backends.cpu.kernels.statistics import (
    ATTEMPTS,
    choose_pivots,
    find_gradient_line,
    record_moments,
    standardize,
)
from normkit._backends.cpu.kernels.tiles import (
    BETA,
    CENTRE,
    GAMMA,
    INTERCEPT,
    OWN_SCALE,
    OWN_SHIFT,
    SLOPE,
    Tile,
    partials_of,
    spread,
    sums_of,
    table_of,
    totals_of,
)
from normkit._backends.cpu.machine import LANES
from normkit._backends.cpu.tuning import ROW_BAND, STRETCH

fill_table = standardize


@piece
def _entry(call: Call, tile: Tile, plane: int, row: int) -> Vector:
    return filled(call.x, table_of(call, tile.worker)[plane * call.plane + row])


@piece
def write_out_parameters(call: Call, worker: int) -> None:
    gamma, beta = table_of(call, worker) + GAMMA * call.plane, table_of(call, worker) + BETA * call.plane
    for channel in range(0, call.channels, LANES):
        gammas, betas = parameters(call, channel, min(call.channels - channel, LANES))
        store(gamma, channel, LANES, gammas)
        store(beta, channel, LANES, betas)
    spread(gamma, call.channels, call.repeat)
    spread(beta, call.channels, call.repeat)


@piece
def _first_column(call: Call, tile: Tile, row: int) -> int:
    return (tile.group + row) % call.period * call.span if call.periodic else 0


@piece
def _parameters(call: Call, tile: Tile, column: int, count: int) -> tuple[Vector, Vector]:
    if call.periodic:
        table = table_of(call, tile.worker)
        return load(table, GAMMA * call.plane + column, count), load(table, BETA * call.plane + column, count)
    return parameters(call, tile.start + column, count)


@piece
def _standardizer(call: Call, tile: Tile, row: int) -> tuple[Vector, Vector, Vector]:
    centre = _entry(call, tile, CENTRE, row) if call.centred else filled(call.x, 0.0)
    return centre, _entry(call, tile, OWN_SCALE, row), _entry(call, tile, OWN_SHIFT, row)


@piece
def find_moments(call: Call, tile: Tile) -> None:
    sums = sums_of(call, tile.worker)
    choose_pivots(call, tile, tile.group * call.span + tile.start, call.span, True)
    for _ in range(ATTEMPTS):
        for row in range(tile.groups):
            start = (tile.group + row) * call.span + tile.start
            _, unit, shift = _standardizer(call, tile, row)
            row_plain = row_squares = 0.0
            for stretch in range(0, tile.length, STRETCH):
                plain = squares = filled(call.x, 0.0)
                for offset in range(stretch, min(stretch + STRETCH, tile.length), LANES):
                    count = min(tile.length - offset, LANES)
                    keep = first_lanes(count)
                    plain, squares = add_moments(call, start + offset, count, keep, unit, shift, plain, squares)
                more_plain, more_squares = totals(plain, squares)
                row_plain, row_squares = row_plain + more_plain, row_squares + more_squares
            sums[row], sums[call.plane + row] = row_plain, row_squares
        if record_moments(call, tile, float(tile.length)):
            break


@piece
def normalize(call: Call, tile: Tile) -> None:
    for row in range(tile.groups):
        start, bit = (tile.group + row) * call.span + tile.start, tile.bit + row * tile.length
        (centre, scale, shift), column = _standardizer(call, tile, row), _first_column(call, tile, row)
        for offset in range(0, tile.length, LANES):
            count = min(tile.length - offset, LANES)
            gamma, beta = _parameters(call, tile, column + offset, count)
            shifts = fma(gamma, shift, beta) if call.centred else beta
            write_output(call, start + offset, count, first_lanes(count), bit + offset, centre, gamma * scale, shifts)


@piece
def _move_to_totals(call: Call, tile: Tile, recent: Pointer, finished: bool) -> None:
    gathered = totals_of(call, tile.worker)
    for plane, gradient in ((0, call.dbias), (1, call.dweight)):
        for offset in range(0, tile.length * call.period, LANES):
            at = plane * call.totals_plane + offset
            sums = load(gathered, at, LANES) + widen(load(recent, plane * call.plane + offset, LANES))
            store(recent, plane * call.plane + offset, LANES, filled(recent, 0.0))
            store(gathered, at, LANES, filled(gathered, 0.0) if finished else sums)
            if finished and present(gradient):
                store(gradient, tile.start + offset, min(tile.length - offset, LANES), sums)


@piece
def find_gradient_sums(call: Call, tile: Tile, last: bool) -> None:
    """`last` says that the worker has no further tile. The table's first two planes hold the recent rows' sums."""
    partials, recent = partials_of(call, tile.statistic, tile.piece, tile.worker), table_of(call, tile.worker)
    for row in range(tile.groups):
        start, bit = (tile.group + row) * call.span + tile.start, tile.bit + row * tile.length
        (centre, scale, shift), column = _standardizer(call, tile, row), _first_column(call, tile, row)
        row_plain = row_products = 0.0
        for stretch in range(0, tile.length, STRETCH):
            plain = products = filled(recent, 0.0)
            for offset in range(stretch, min(stretch + STRETCH, tile.length), LANES):
                count = min(tile.length - offset, LANES)
                gamma, beta = _parameters(call, tile, column + offset, count)
                shifts = fma(gamma, shift, beta) if call.centred else beta
                dz, centred = read_gradient(
                    call, start + offset, count, first_lanes(count), bit + offset, centre, gamma * scale, shifts
                )
                plain, products = fma(dz, gamma, plain), fma(dz * gamma, centred, products)
                if call.centred:
                    store(recent, column + offset, LANES, load(recent, column + offset, LANES) + dz)
                at = call.plane + column + offset
                store(recent, at, LANES, fma(dz, fma(centred, scale, shift), load(recent, at, LANES)))
            more_plain, more_products = totals(plain, products)
            row_plain, row_products = row_plain + more_plain, row_products + more_products
        partials[row], partials[call.partial_plane + row] = row_plain, row_products
        final = row == tile.groups - 1 and (last or call.pieces > 1)
        if final or (tile.group + row + 1) % (ROW_BAND * call.period if call.periodic else ROW_BAND) == 0:
            _move_to_totals(bare(call), tile, recent, final and call.pieces > 1)


@piece
def find_input_gradient(call: Call, tile: Tile) -> None:
    find_gradient_line(bare(call), tile)
    for row in range(tile.groups):
        start = (tile.group + row) * call.span + tile.start
        (centre, scale, shift), column = _standardizer(call, tile, row), _first_column(call, tile, row)
        slope, intercept = _entry(call, tile, SLOPE, row), _entry(call, tile, INTERCEPT, row)
        for offset in range(0, tile.length, LANES):
            count = min(tile.length - offset, LANES)
            gamma, beta = _parameters(call, tile, column + offset, count)
            shifts = fma(gamma, shift, beta) if call.centred else beta
            keep = first_lanes(count)
            write_gradient(call, start + offset, count, keep, centre, gamma * scale, shifts, slope, intercept)
