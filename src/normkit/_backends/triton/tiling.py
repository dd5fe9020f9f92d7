"""How a job is cut into tiles, and shared among programs.

A tile is compiled in. It depends on the channel count and on a few classes of size, never on the size itself.
"""

import math
from typing import NamedTuple

from normkit._backends.triton.tuning import PRODUCTS, Tuning
from normkit._core.call import Job
from normkit._core.layout import ITEM_SIZES, Layout

_WARP = 32


def ceil(a: int, b: int) -> int:
    return -(-a // b)


def power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length()


def depth_of(inputs: int) -> int:
    """Of the covariance step's products."""
    return max(power_of_two(inputs), min(PRODUCTS))


class Tile(NamedTuple):
    positions: int  # or rows
    channels: int  # or columns of a row
    vector: int  # the contiguous axis is a multiple of this
    warps: int
    stages: int
    channels_last: bool = False
    packs_channels: bool = False  # a byte of gate bits holds eight channels, not eight positions
    folded: bool = False  # rows lie side by side, so that 24, 96 or 144 channels waste no lanes
    grouped: bool = False  # a statistic has several channels
    one_pass: bool = False  # a program reduces all positions of its channels, and writes them too
    fan: int = 1
    chunks: int = 0  # tiles side by side that span a row; 0 for longer rows


def _widest_vector(job: Job) -> int:
    return max(16 // ITEM_SIZES[job.dtype], 4)


def _positions(view: Layout) -> int:
    return (view.rows + view.extra_rows) * view.span


def fold_of(view: Layout, tile: Tile) -> int:
    return tile.channels // math.gcd(view.channels, tile.channels) if tile.folded else 1


def unit_of(view: Layout, tile: Tile) -> int:
    """The columns that are finished together: whole groups."""
    if tile.folded:
        return view.channels * fold_of(view, tile)
    if not tile.one_pass:
        return min(math.lcm(view.members, tile.channels), view.channels)
    # It starts on a vector, and on a byte of gate bits.
    grain = math.lcm(view.members, 8 if tile.packs_channels else tile.vector if tile.channels_last else 1)
    return min(max(tile.channels // grain, 1) * grain, view.channels)


def _units(view: Layout, tile: Tile) -> int:
    return view.blocks * ceil(view.channels, unit_of(view, tile))


def _for_short_units(view: Layout, tile: Tile, tuning: Tuning) -> Tile:
    """Their work is mostly sums across threads. So a program gets fewer threads, and a channel fewer of those."""
    warps = tuning.short_unit_warps
    size = tile.positions * tile.channels * warps // tile.warps
    columns = tile.channels if tile.channels_last else min(tuning.short_unit_columns, power_of_two(view.channels))
    return tile._replace(positions=max(size // columns, 8), channels=columns, warps=warps)


def channel_tile(job: Job, tuning: Tuning, programs: int) -> Tile:
    view, widest, size = job.layout, _widest_vector(job), tuning.tile_bytes // ITEM_SIZES[job.dtype]
    channels, last, most = view.channels, view.span == 1, tuning.most_columns
    if last:
        vector, columns = math.gcd(channels, widest), min(most, power_of_two(channels))
    else:
        vector = next(length for length in (widest, 4, 1) if view.span % length == 0)
        size = size if vector == widest else min(size, 2048)  # each lane then needs offsets of its own
        columns = min(tuning.short_unit_columns if _positions(view) <= 128 else 8, power_of_two(channels))
        if view.members > 1 and _positions(view) >= size:
            columns = math.gcd(view.members, columns)  # so that a group is whole strips
    tile = Tile(
        positions=size // columns,
        channels=columns,
        vector=vector,
        warps=tuning.warps,
        stages=tuning.stages,
        channels_last=last,
        packs_channels=last and channels % 8 == 0,
        grouped=view.members > 1,
        one_pass=True,
    )
    splits = min(programs // _units(view, tile), _positions(view) // (tile.positions * tuning.tiles_a_reducer))
    if splits <= 1 and not job.sync:
        short = _for_short_units(view, tile, tuning)
        are_short = _positions(view) * short.channels <= tuning.short_unit_elements
        return short if are_short and _units(view, short) > programs else tile
    tile = tile._replace(one_pass=False, fan=tuning.fan)
    folded = tile._replace(positions=size // most, channels=most, vector=widest, packs_channels=True, folded=True)
    wasteful = vector < widest or columns < most or 10 * (-channels % columns) > channels
    fold = fold_of(view, folded)
    fits = view.rows % fold == view.extra_rows % fold == 0 and channels * fold <= 32 * most
    return folded if last and wasteful and fits and not job.masked else tile


def pieces_of_row(view: Layout, tile: Tile, programs: int, tiles_a_reducer: int) -> int:
    """The programs that share a long row."""
    return max(1, min(programs // view.blocks, view.members // (tile.channels * tiles_a_reducer), tile.fan))


def _long_row_tile(view: Layout, vector: int, tuning: Tuning, programs: int, backward: bool) -> Tile:
    if backward:
        # As wide as leaves strips enough, since such rows may be too few to fill a tall tile.
        size = tuning.long_row_gradients
        columns = min(max(power_of_two(view.members // (4 * programs) + 1), tuning.most_columns), size)
        return Tile(positions=size // columns, channels=columns, vector=vector, warps=8, stages=tuning.stages)
    columns = min(tuning.long_row_strip, tuning.longest_whole_row)
    shared = Tile(positions=1, channels=columns, vector=vector, warps=8, stages=1, fan=tuning.most_pieces)
    is_shared = pieces_of_row(view, shared, programs, tuning.tiles_a_reducer) >= tuning.fewest_pieces
    return shared if is_shared else shared._replace(one_pass=True, fan=1)


def row_tile(job: Job, tuning: Tuning, programs: int, backward: bool) -> Tile:
    length, widest = job.layout.members, _widest_vector(job)
    vector = math.gcd(length, widest)
    if length > tuning.longest_whole_row:
        return _long_row_tile(job.layout, vector, tuning, programs, backward)
    # The fewest lanes wasted, then the most of a row for each thread: what a row costs, its threads pay each.
    elements = tuning.backward_row_elements if backward else tuning.forward_row_elements
    choices = [(chunks, max(power_of_two(ceil(length, chunks)), 8)) for chunks in range(1, tuning.most_chunks + 1)]
    chunks, columns = min(
        (choice for choice in choices if choice[0] == 1 or choice[1] >= _WARP),
        key=lambda choice: (choice[0] * choice[1], choice[0] * widest > elements, -choice[0]),
    )
    each = widest if chunks * widest <= elements else widest // 2
    warps = min(max(columns // (each * _WARP), 8 if backward else 4), 16)
    rows = max(warps * _WARP * each // columns, 1)
    streams = 2 + job.keeps_residual + job.writes_total + 2 * job.set_a_row
    tile_bytes = rows * columns * chunks * ITEM_SIZES[job.dtype] * streams
    stages = min(tuning.stages, max(1, (47 << 10) // tile_bytes + 1))  # more would overflow shared memory
    return Tile(
        positions=rows, channels=columns, vector=vector, warps=warps, stages=stages if backward else 1,
        one_pass=True, chunks=chunks,
    )  # fmt: skip
