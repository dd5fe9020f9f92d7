"""The four steps where gamma runs along the reduced axis: each group is one contiguous row.

Rows too long for a worker to keep gamma's gradient whole are cut into pieces. A tile then holds
one piece of every row, and writes that part of the parameter gradients itself.

Where runs of rows have parameters of their own, each run is a block.

Group norm on small maps runs here too. Its rows take turns through `call.period` parts of gamma,
which each worker first writes out, `call.repeat` times a channel.
"""

from normkit._backends.cpu.compiler import piece
from normkit._backends.cpu.kernels.call import Call, bare
from normkit._backends.cpu.kernels.elements import (
    Affine,
    add_moments,
    parameters,
    read_gradient,
    write_gradient,
    write_output,
)
from normkit._backends.cpu.kernels.memory import Pointer, filled, load, present, store, stream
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
    LEAK,
    OWN_SCALE,
    OWN_SHIFT,
    SLOPE,
    Tile,
    partials_of,
    spread,
    sums_of,
    table_of,
    totals_of_block,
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
def _start(call: Call, tile: Tile, row: int) -> int:
    return (tile.statistic + row) * call.span + tile.start


@piece
def _first_column(call: Call, tile: Tile, row: int) -> int:
    return (tile.group + row) % call.period * call.span if call.periodic else 0


@piece
def _first_parameter(call: Call, tile: Tile, row: int) -> int:
    if call.periodic:
        return _first_column(call, tile, row)
    return _start(call, tile, row) if call.set_a_row else tile.block * call.set_stride + tile.start


@piece
def _standardizer(call: Call, tile: Tile, row: int) -> tuple[Vector, Vector, Vector]:
    centre = _entry(call, tile, CENTRE, row) if call.centred else filled(call.x, 0.0)
    return centre, _entry(call, tile, OWN_SCALE, row), _entry(call, tile, OWN_SHIFT, row)


@piece
def _affine(call: Call, tile: Tile, own: tuple[Vector, ...], parameter: int, count: int) -> tuple[Vector, Affine]:
    """Gamma, and z's coefficients, from those of x_hat."""
    centre, scale, shift = own
    if call.periodic:
        table = table_of(call, tile.worker) + parameter
        gamma, beta = load(table, GAMMA * call.plane, count), load(table, BETA * call.plane, count)
    else:
        gamma, beta = parameters(call, parameter, count)
    leak = load(call.slope, parameter, count) if call.learns_slope else filled(call.x, call.negative_slope)
    return gamma, Affine(centre, gamma * scale, fma(gamma, shift, beta) if call.centred else beta, leak)


@piece
def add_shortcut(call: Call, tile: Tile) -> None:
    """Fills the tile of x, which the other steps then find in cache."""
    for row in range(tile.groups):
        start = _start(call, tile, row)
        for index in range(start, start + tile.length, LANES):
            count = min(start + tile.length - index, LANES)
            store(call.x, index, count, load(call.augend, index, count) + load(call.shortcut, index, count))


@piece
def find_moments(call: Call, tile: Tile) -> None:
    sums = sums_of(call, tile.worker)
    choose_pivots(call, tile, _start(call, tile, 0), call.span, True)
    for _ in range(ATTEMPTS):
        for row in range(tile.groups):
            start = _start(call, tile, row)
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
        start, bit = _start(call, tile, row), tile.bit + row * tile.length
        own, parameter = _standardizer(call, tile, row), _first_parameter(call, tile, row)
        for offset in range(0, tile.length, LANES):
            count = min(tile.length - offset, LANES)
            affine = _affine(call, tile, own, parameter + offset, count)[1]
            write_output(call, start + offset, count, first_lanes(count), bit + offset, affine)


@piece
def _move_to_totals(call: Call, tile: Tile, recent: Pointer, finished: bool) -> None:
    gathered, first = totals_of_block(call, tile.worker, tile.block), tile.block * call.set_stride + tile.start
    for plane, source, gradient in ((0, 0, call.dbias), (1, 1, call.dweight), (2, LEAK, call.dslope)):
        for offset in range(0, tile.length * call.period if present(gradient) else 0, LANES):
            at = plane * call.totals_plane + offset
            sums = load(gathered, at, LANES) + widen(load(recent, source * call.plane + offset, LANES))
            store(recent, source * call.plane + offset, LANES, filled(recent, 0.0))
            store(gathered, at, LANES, filled(gathered, 0.0) if finished else sums)
            if finished:
                store(gradient, first + offset, min(tile.length - offset, LANES), sums)


@piece
def _add_to(sums: Pointer, at: int, terms: Vector) -> None:
    store(sums, at, LANES, load(sums, at, LANES) + terms)


@piece
def _write_if_wanted(call: Call, gradient: Pointer, index: int, count: int, terms: Vector) -> None:
    if present(gradient):
        stream(gradient, index, count, terms, call.streams != 0)


@piece
def find_gradient_sums(call: Call, tile: Tile, last: bool) -> None:
    """`last` says that the worker has no further tile. Planes of the table hold the recent rows' sums."""
    partials, recent = partials_of(call, tile.statistic, tile.piece, tile.worker), table_of(call, tile.worker)
    for row in range(tile.groups):
        start, bit, column = _start(call, tile, row), tile.bit + row * tile.length, _first_column(call, tile, row)
        own, parameter = _standardizer(call, tile, row), _first_parameter(call, tile, row)
        row_plain = row_products = 0.0
        for stretch in range(0, tile.length, STRETCH):
            plain = products = filled(recent, 0.0)
            for offset in range(stretch, min(stretch + STRETCH, tile.length), LANES):
                count = min(tile.length - offset, LANES)
                gamma, affine = _affine(call, tile, own, parameter + offset, count)
                dz, centred, leaked = read_gradient(
                    call, start + offset, count, first_lanes(count), bit + offset, affine
                )
                plain, products = fma(dz, gamma, plain), fma(dz * gamma, centred, products)
                x_hat, at = fma(centred, own[1], own[2]), call.plane + column + offset
                if call.set_a_row:
                    _write_if_wanted(call, call.dbias, start + offset, count, dz)
                    _write_if_wanted(call, call.dweight, start + offset, count, dz * x_hat)
                    continue
                store(recent, at, LANES, fma(dz, x_hat, load(recent, at, LANES)))
                if call.centred or present(call.dbias):
                    _add_to(recent, column + offset, dz)
                if call.learns_slope:
                    _add_to(recent, LEAK * call.plane + offset, leaked)
            more_plain, more_products = totals(plain, products)
            row_plain, row_products = row_plain + more_plain, row_products + more_products
        partials[row], partials[call.partial_plane + row] = row_plain, row_products
        final = tile.group + row + 1 == call.groups or (last and row == tile.groups - 1)
        band = ROW_BAND * call.period if call.periodic else ROW_BAND
        if not call.set_a_row and (final or (tile.group + row + 1) % band == 0):
            _move_to_totals(bare(call), tile, recent, final and call.pieces > 1)


@piece
def find_input_gradient(call: Call, tile: Tile) -> None:
    find_gradient_line(bare(call), tile)
    for row in range(tile.groups):
        start, own, parameter = (
            _start(call, tile, row),
            _standardizer(call, tile, row),
            _first_parameter(call, tile, row),
        )
        slope, intercept = _entry(call, tile, SLOPE, row), _entry(call, tile, INTERCEPT, row)
        for offset in range(0, tile.length, LANES):
            count = min(tile.length - offset, LANES)
            affine = _affine(call, tile, own, parameter + offset, count)[1]
            write_gradient(call, start + offset, count, first_lanes(count), affine, slope, intercept)
