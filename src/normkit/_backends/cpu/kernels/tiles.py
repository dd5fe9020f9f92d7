"""A tile: the part of the array that one worker reduces, then writes while it is still in cache.

It holds a strip of one block's groups, whole or as one of several pieces. `tiling.py` chooses the
sizes, and `plan.py` lays out the work area.
"""

from typing import NamedTuple

from normkit._backends.cpu.compiler import piece
from normkit._backends.cpu.kernels.call import Call
from normkit._backends.cpu.kernels.memory import BIT_SLACK, Pointer, filled, load, store
from normkit._backends.cpu.kernels.simd import totals
from normkit._backends.cpu.machine import LANES

# Planes of a worker's table, in the type of the arithmetic.
# z = (x - CENTRE) * SCALE + SHIFT, and x_hat the same with OWN_SCALE and OWN_SHIFT.
SCALE, SHIFT, CENTRE, SLOPE, INTERCEPT, OWN_SCALE, OWN_SHIFT, GAMMA, BETA, LEAK = range(10)
TABLE_PLANES = 10
SUM_PLANES = 4  # two pairs, the second for a learned slope
TOTAL_PLANES = 3  # the gradients of beta, gamma and a learned slope
PARTIAL_PLANES = 3  # count, mean and M2; or two gradient sums


class Tile(NamedTuple):
    block: int
    statistic: int  # the first one
    group: int
    groups: int
    row: int
    rows: int
    start: int  # along the span
    length: int
    piece: int
    bit: int
    worker: int


@piece
def rows_in_block(call: Call, block: int) -> int:
    return call.rows + (call.extra_rows if block == call.blocks - 1 else 0)


@piece
def locate(call: Call, block: int, strip: int, part: int, worker: int) -> Tile:
    group = strip * call.tile_groups
    groups = min(call.tile_groups, call.groups - group)
    all_rows = rows_in_block(call, block)
    row, rows, start, length = 0, all_rows, 0, call.span
    if call.pieces > 1:
        # Cuts fall on multiples of a vector, which keeps the pieces aligned.
        extent = call.span if call.splits_span else all_rows
        grain = LANES if extent >= LANES * call.pieces else 1
        low = extent * part // call.pieces // grain * grain
        high = extent if part == call.pieces - 1 else extent * (part + 1) // call.pieces // grain * grain
        if call.splits_span:
            start, length = low, high - low
        else:
            row, rows = low, high - low
    # Gate bits lie in the order of writing, so that no two workers share a byte.
    earlier_strips = (block * call.rows * call.groups + group * all_rows) * call.span
    earlier_pieces = groups * (row * call.span + start * all_rows)
    bit = (earlier_strips + earlier_pieces) * call.members + worker * BIT_SLACK
    statistic = block * call.groups + group
    return Tile(block, statistic, group, groups, block * call.rows + row, rows, start, length, part, bit, worker)


@piece
def table_of(call: Call, worker: int) -> Pointer:
    """`TABLE_PLANES` planes of coefficients."""
    return call.real_work + worker * call.worker_stride * call.reals_per_double


@piece
def sums_of(call: Call, worker: int) -> Pointer:
    """`SUM_PLANES` planes of float64 sums."""
    return call.work + (worker * call.worker_stride + TABLE_PLANES * call.plane)


@piece
def totals_of(call: Call, worker: int) -> Pointer:
    """The worker's share of the parameters' gradients: `TOTAL_PLANES` planes."""
    return sums_of(call, worker) + SUM_PLANES * call.plane


@piece
def share_of(call: Call, worker: int) -> tuple[int, int]:
    """Its first tile, and the next worker's."""
    tiles = call.blocks * call.strips * call.pieces
    return tiles * worker // call.workers, tiles * (worker + 1) // call.workers


@piece
def totals_of_block(call: Call, worker: int, block: int) -> Pointer:
    """Where each block has parameters of its own, a worker has room for the blocks of its share."""
    if call.totals_stride == 0:
        return totals_of(call, worker)
    first = share_of(call, worker)[0] // (call.strips * call.pieces)
    return totals_of(call, worker) + (block - first) * call.totals_stride


@piece
def partials_of(call: Call, statistic: int, part: int, worker: int) -> Pointer:
    """Where one piece's results go, for the statistics of a tile from its first on: `PARTIAL_PLANES` planes."""
    if call.shares_partials:
        return call.work + (call.partials_start + part * PARTIAL_PLANES * call.partial_plane + statistic)
    return totals_of(call, worker) + TOTAL_PLANES * call.totals_plane


@piece
def spread(entries: Pointer, items: int, size: int) -> None:
    """From one entry an item to `size` of them."""
    for item in range(items - 1 if size > 1 else -1, -1, -1):
        value = filled(entries, entries[item])
        for offset in range(0, size, LANES):
            store(entries, item * size + offset, min(size - offset, LANES), value)


@piece
def gather(sums: Pointer, plane: int, items: int, size: int) -> None:
    """From `size` entries an item to their total, in two planes."""
    for item in range(items if size > 1 else 0):
        one = other = filled(sums, 0.0)
        for offset in range(item * size, (item + 1) * size, LANES):
            count = min((item + 1) * size - offset, LANES)
            one, other = one + load(sums, offset, count), other + load(sums, plane + offset, count)
        sums[item], sums[plane + item] = totals(one, other)
