"""The four steps for norms whose gamma is per channel, around the loops of `runs` or `columns`.

Those loops read coefficients from a table and add to planes of sums. Each channel of a tile has
`call.repeat` consecutive entries, and the whole set recurs `call.fold` times.
"""

from normkit._cpu import columns, runs
from normkit._cpu.call import Call
from normkit._cpu.compiler import by_variant, piece
from normkit._cpu.elements import parameters
from normkit._cpu.machine import LANES
from normkit._cpu.memory import Pointer, filled, load, store
from normkit._cpu.simd import absolute, count_true, fma, totals, where, widen
from normkit._cpu.statistics import ATTEMPTS, gradient_line, record_moments, standardizer
from normkit._cpu.tiles import (
    CENTRE,
    INTERCEPT,
    PARTIAL_SIZE,
    SCALE,
    SHIFT,
    SLOPE,
    Tile,
    partials_of,
    sums_of,
    table_of,
    totals_of,
)

_ORDERS = {"runs": runs, "columns": columns}
_sum_moments = by_variant(lambda variant: _ORDERS[variant.order].sum_moments)
_write_outputs = by_variant(lambda variant: _ORDERS[variant.order].write_outputs)
_sum_gradients = by_variant(lambda variant: _ORDERS[variant.order].sum_gradients)
_write_gradients = by_variant(lambda variant: _ORDERS[variant.order].write_gradients)


@piece
def _fill(entries: Pointer, first: int, size: int, value: float) -> None:
    if size == 1:
        entries[first] = value
    else:
        for offset in range(0, size, LANES):
            store(entries, first + offset, min(size - offset, LANES), filled(entries, value))


@piece
def _add_up(call: Call, sums: Pointer, first: int, size: int) -> tuple[float, float]:
    """Of both planes."""
    if size == 1:
        return sums[first], sums[call.plane + first]
    one = other = filled(sums, 0.0)
    for offset in range(0, size, LANES):
        count = min(size - offset, LANES)
        one, other = (one + load(sums, first + offset, count), other + load(sums, call.plane + first + offset, count))
    return totals(one, other)


@piece
def _unfold(call: Call, entries: Pointer, width: int) -> None:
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
    table, sums = table_of(call, tile.worker), sums_of(call, tile.worker)
    units, offsets = table + SCALE * call.plane, table + SHIFT * call.plane
    partials = partials_of(call, tile.statistic, tile.piece, tile.worker)
    size = call.members * call.repeat
    positions, row, place = _positions(call, tile)
    # The first pivot is the first counted element.
    sample = call.x + ((row * call.groups + tile.group) * call.members * call.span + place)
    _fill(units, 0, tile.groups * size, 1.0)
    for group in range(tile.groups):
        _fill(offsets, group * size, size, -sample[group * call.members * call.span] if positions else 0.0)
    for _ in range(ATTEMPTS):
        _unfold(call, units, tile.groups * size)
        _unfold(call, offsets, tile.groups * size)
        _clear_sums(call, sums, tile.groups * size)
        _sum_moments(call, tile)
        _fold_sums(call, sums, tile.groups * size)
        all_accurate = True
        for group in range(tile.groups):
            first, partial = group * size, partials + group * PARTIAL_SIZE
            plain, squares = _add_up(call, sums, first, size)
            accurate, unit, offset = record_moments(
                call, partial, positions * call.members, units[first], offsets[first], plain, squares
            )
            if not accurate:
                all_accurate = False
                _fill(units, first, size, unit)
                _fill(offsets, first, size, offset)
        if all_accurate:
            break


@piece
def _spread(call: Call, entries: Pointer, channels: int) -> None:
    """From one entry a channel to `call.repeat` of them, and those `call.fold` times."""
    for channel in range(channels - 1 if call.repeat > 1 else -1, -1, -1):
        _fill(entries, channel * call.repeat, call.repeat, entries[channel])
    _unfold(call, entries, channels * call.repeat)


@piece
def _fill_affine(call: Call, tile: Tile) -> None:
    """Leaves x_hat's own scale and shift in the planes of SLOPE and INTERCEPT, one entry a channel."""
    table, channels = table_of(call, tile.worker), tile.groups * call.members
    for group in range(tile.groups):
        centre, scale, shift = standardizer(call, tile.statistic + group)
        _fill(table, CENTRE * call.plane + group * call.members, call.members, centre)
        _fill(table, SLOPE * call.plane + group * call.members, call.members, scale)
        _fill(table, INTERCEPT * call.plane + group * call.members, call.members, shift)
    for offset in range(0, channels, LANES):
        count = min(channels - offset, LANES)
        gamma, beta = parameters(call, tile.group * call.members + offset, count)
        store(table, SCALE * call.plane + offset, LANES, load(table, SLOPE * call.plane + offset, count) * gamma)
        store(
            table,
            SHIFT * call.plane + offset,
            LANES,
            fma(load(table, INTERCEPT * call.plane + offset, count), gamma, beta),
        )
    for plane in range(SHIFT + 1):
        _spread(call, table + plane * call.plane, channels)


@piece
def normalize(call: Call, tile: Tile) -> None:
    _fill_affine(call, tile)
    _write_outputs(call, tile)


prepare_gradient = _fill_affine


@piece
def find_gradient_sums(call: Call, tile: Tile, last: bool) -> None:
    table, sums = table_of(call, tile.worker), sums_of(call, tile.worker)
    channels, first = tile.groups * call.members, tile.group * call.members
    _clear_sums(call, sums, channels * call.repeat)
    _sum_gradients(call, tile)
    _fold_sums(call, sums, channels * call.repeat)
    for channel in range(channels if call.repeat > 1 else 0):
        sums[channel], sums[call.plane + channel] = _add_up(call, sums, channel * call.repeat, call.repeat)
    dbeta = totals_of(call, tile.worker) + first
    dgamma = dbeta + call.totals_plane
    for offset in range(0, channels, LANES):
        count = min(channels - offset, LANES)
        plain, products = load(sums, offset, count), load(sums, call.plane + offset, count)
        scale = widen(load(table, SLOPE * call.plane + offset, count))
        shift = widen(load(table, INTERCEPT * call.plane + offset, count))
        # An empty statistic with eps = 0 has an infinite scale.
        share = where(absolute(plain) + absolute(products) <= 0.0, 0.0, fma(products, scale, plain * shift))
        store(dbeta, offset, count, load(dbeta, offset, count) + plain)
        store(dgamma, offset, count, load(dgamma, offset, count) + share)
        gamma = widen(parameters(call, first + offset, count)[0])
        store(sums, offset, LANES, plain * gamma)
        store(sums, call.plane + offset, LANES, products * gamma)
    partials = partials_of(call, tile.statistic, tile.piece, tile.worker)
    for group in range(tile.groups):
        partial = partials + group * PARTIAL_SIZE
        partial[0], partial[1] = _add_up(call, sums, group * call.members, call.members)


@piece
def find_input_gradient(call: Call, tile: Tile) -> None:
    table, partials = table_of(call, tile.worker), partials_of(call, tile.statistic, 0, tile.worker)
    for group in range(tile.groups):
        first = group * call.members
        scale = table[SLOPE * call.plane + first]
        slope, intercept = gradient_line(call, tile.statistic + group, scale, partials + group * PARTIAL_SIZE)
        _fill(table, SLOPE * call.plane + first, call.members, slope)
        _fill(table, INTERCEPT * call.plane + first, call.members, intercept)
    for plane in range(SLOPE, INTERCEPT + 1):
        _spread(call, table + plane * call.plane, tile.groups * call.members)
    _write_gradients(call, tile)
