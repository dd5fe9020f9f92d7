"""The four steps for norms whose gamma is per channel, around the loops of `runs` or `columns`.

Those loops read coefficients from a table and add to planes of sums. Each channel of a tile has
`call.repeat` consecutive entries, and the whole set recurs `call.fold` times.
"""

from normkit._backends.cpu.compiler import by_variant, piece
from normkit._backends.cpu.kernels import columns, runs
from normkit._backends.cpu.kernels.call import Call, bare
from normkit._backends.cpu.kernels.elements import parameters
from normkit._backends.cpu.kernels.memory import Pointer, filled, load, store
from normkit._backends.cpu.kernels.simd import absolute, count_true, fma, where, widen
from normkit._backends.cpu.kernels.statistics import (
    ATTEMPTS,
    choose_pivots,
    find_gradient_line,
    record_moments,
    standardize,
)
from normkit._backends.cpu.kernels.tiles import (
    CENTRE,
    INTERCEPT,
    LEAK,
    OWN_SCALE,
    OWN_SHIFT,
    SCALE,
    SHIFT,
    SLOPE,
    Tile,
    gather,
    partials_of,
    spread,
    sums_of,
    table_of,
    totals_of_block,
)
from normkit._backends.cpu.machine import LANES

_ORDERS = {"runs": runs, "columns": columns}
_sum_moments = by_variant(lambda variant: _ORDERS[variant.order].sum_moments)
_write_outputs = by_variant(lambda variant: _ORDERS[variant.order].write_outputs)
_sum_gradients = by_variant(lambda variant: _ORDERS[variant.order].sum_gradients)
_write_gradients = by_variant(lambda variant: _ORDERS[variant.order].write_gradients)


@piece
def _lay_out(call: Call, entries: Pointer, items: int, members: int) -> None:
    """From one entry an item to what the loops read: `call.repeat` for each member, `call.fold` times over."""
    spread(entries, items, members * call.repeat)
    width = items * members * call.repeat
    for copy in range(1, call.fold):
        for offset in range(0, width, LANES):
            count = min(width - offset, LANES)
            store(entries, copy * width + offset, count, load(entries, offset, count))


@piece
def _fold_sums(call: Call, sums: Pointer, width: int) -> None:
    for copy in range(1, call.fold):
        for offset in range(width):
            sums[offset] += sums[copy * width + offset]
            sums[call.plane + offset] += sums[call.plane + copy * width + offset]


@piece
def _clear_sums(call: Call, sums: Pointer, width: int) -> None:
    for offset in range(0, width * call.fold, LANES):
        store(sums, offset, LANES, filled(sums, 0.0))
        store(sums, call.plane + offset, LANES, filled(sums, 0.0))


@piece
def _all_positions(call: Call, tile: Tile) -> tuple[float, int, int]:
    return float(tile.rows * tile.length), tile.row, tile.start


@piece
def _counted_positions(call: Call, tile: Tile) -> tuple[float, int, int]:
    """How many of the tile's positions count, and the row and place in the span of the first."""
    whole = tile.length == call.span
    size = tile.rows * tile.length if whole else tile.length
    counted, first = 0, -1
    for row in range(tile.row, tile.row + (1 if whole else tile.rows)):
        start = row * call.span + tile.start
        for offset in range(0, size, LANES):
            counted += count_true(load(call.mask, start + offset, min(size - offset, LANES)))
        offset = 0
        while first < 0 and offset < size:
            first = start + offset if call.mask[start + offset] else -1
            offset += 1
    return float(counted), first // call.span, first % call.span


_positions = by_variant(lambda variant: _counted_positions if variant.masked else _all_positions)


@piece
def find_moments(call: Call, tile: Tile) -> None:
    table, sums, size = table_of(call, tile.worker), sums_of(call, tile.worker), call.members * call.repeat
    positions, row, place = _positions(call, tile)
    sample = (row * call.groups + tile.group) * call.members * call.span + place
    choose_pivots(bare(call), tile, sample, call.members * call.span, positions > 0)
    for _ in range(ATTEMPTS):
        for plane in range(2):
            own, entries = table + (OWN_SCALE + plane) * call.plane, table + (SCALE + plane) * call.plane
            for offset in range(0, tile.groups, LANES):
                store(entries, offset, LANES, load(own, offset, LANES))
            _lay_out(call, entries, tile.groups, call.members)
        _clear_sums(call, sums, tile.groups * size)
        _sum_moments(call, tile)
        _fold_sums(call, sums, tile.groups * size)
        gather(sums, call.plane, tile.groups, size)
        if record_moments(bare(call), tile, positions * call.members):
            break


@piece
def _lay_out_slopes(call: Call, tile: Tile, first: int) -> None:
    entries, channels = table_of(call, tile.worker) + LEAK * call.plane, tile.groups * call.members
    for offset in range(0, channels, LANES):
        store(entries, offset, LANES, load(call.slope, first + offset, min(channels - offset, LANES)))
    _lay_out(call, entries, channels, 1)


@piece
def _record_slope_sums(call: Call, tile: Tile, first: int) -> None:
    sums, channels = sums_of(call, tile.worker) + 2 * call.plane, tile.groups * call.members
    dslope = totals_of_block(call, tile.worker, tile.block) + (2 * call.totals_plane + first)
    _fold_sums(call, sums, channels * call.repeat)
    gather(sums, call.plane, channels, call.repeat)
    for offset in range(0, channels, LANES):
        count = min(channels - offset, LANES)
        store(dslope, offset, count, load(dslope, offset, count) + load(sums, offset, count))


@piece
def _no_slopes(call: Call, tile: Tile, first: int) -> None:
    """The slope is one number."""


_fill_slopes = by_variant(lambda variant: _lay_out_slopes if variant.learns_slope else _no_slopes)
_record_slopes = by_variant(lambda variant: _record_slope_sums if variant.learns_slope else _no_slopes)


@piece
def fill_table(call: Call, tile: Tile) -> None:
    """OWN_SCALE and OWN_SHIFT are left with one entry a channel."""
    table, channels = table_of(call, tile.worker), tile.groups * call.members
    first = tile.block * call.set_stride + tile.group * call.members
    standardize(bare(call), tile)
    _fill_slopes(call, tile, first)
    for plane in (CENTRE, OWN_SCALE, OWN_SHIFT):
        spread(table + plane * call.plane, tile.groups, call.members)
    for offset in range(0, channels, LANES):
        gamma, beta = parameters(call, first + offset, min(channels - offset, LANES))
        scale, shift = (
            load(table, OWN_SCALE * call.plane + offset, LANES),
            load(table, OWN_SHIFT * call.plane + offset, LANES),
        )
        store(table, SCALE * call.plane + offset, LANES, scale * gamma)
        store(table, SHIFT * call.plane + offset, LANES, fma(shift, gamma, beta))
    for plane in range(SCALE, CENTRE + 1):
        _lay_out(call, table + plane * call.plane, channels, 1)


@piece
def normalize(call: Call, tile: Tile) -> None:
    _write_outputs(call, tile)


@piece
def find_gradient_sums(call: Call, tile: Tile, last: bool) -> None:
    for plane in range(0, 4 if call.learns_slope else 2, 2):
        sums = sums_of(bare(call), tile.worker) + plane * call.plane
        _clear_sums(bare(call), sums, tile.groups * call.members * call.repeat)
    _sum_gradients(call, tile)
    _record_slopes(call, tile, tile.group * call.members)
    _record_gradient_sums(bare(call), tile)


@piece
def _record_gradient_sums(call: Call, tile: Tile) -> None:
    table, sums = table_of(call, tile.worker), sums_of(call, tile.worker)
    channels, first = tile.groups * call.members, tile.group * call.members
    _fold_sums(call, sums, channels * call.repeat)
    gather(sums, call.plane, channels, call.repeat)
    dbeta = totals_of_block(call, tile.worker, tile.block) + first
    dgamma = dbeta + call.totals_plane
    for offset in range(0, channels, LANES):
        count = min(channels - offset, LANES)
        plain, products = load(sums, offset, count), load(sums, call.plane + offset, count)
        scale = widen(load(table, OWN_SCALE * call.plane + offset, count))
        shift = widen(load(table, OWN_SHIFT * call.plane + offset, count))
        # An empty statistic with eps = 0 has an infinite scale.
        share = where(absolute(plain) + absolute(products) <= 0.0, 0.0, fma(products, scale, plain * shift))
        store(dbeta, offset, count, load(dbeta, offset, count) + plain)
        store(dgamma, offset, count, load(dgamma, offset, count) + share)
        gamma = widen(parameters(call, tile.block * call.set_stride + first + offset, count)[0])
        store(sums, offset, LANES, plain * gamma)
        store(sums, call.plane + offset, LANES, products * gamma)
    gather(sums, call.plane, tile.groups, call.members)
    partials = partials_of(call, tile.statistic, tile.piece, tile.worker)
    for offset in range(0, tile.groups, LANES):
        count = min(tile.groups - offset, LANES)
        store(partials, offset, count, load(sums, offset, LANES))
        store(partials, call.partial_plane + offset, count, load(sums, call.plane + offset, LANES))


@piece
def find_input_gradient(call: Call, tile: Tile) -> None:
    table = table_of(bare(call), tile.worker)
    find_gradient_line(bare(call), tile)
    for plane in range(SLOPE, INTERCEPT + 1):
        _lay_out(bare(call), table + plane * call.plane, tile.groups, call.members)
    _write_gradients(call, tile)
