"""How a job is cut into tiles and shared among threads. All tuning constants are here."""

import math
from typing import NamedTuple

from normkit._cpu.machine import LANES, X86
from normkit._layout import Job, Layout

ITEM_SIZES = {"float64": 8, "float32": 4, "bfloat16": 2, "float16": 2}

THREADED_FROM = 1 << 15  # elements; below this, waking threads costs more than they save
STREAMED_FROM = 24 << 20  # bytes; such an output would not stay in cache anyway
SMALL_TILE = 16 << 10  # bytes; what to gather when one statistic is smaller
PIECE = 256 << 10  # bytes; the size to aim for when a statistic is cut
CONTIGUOUS = 4 << 10  # bytes; shorter stretches defeat the hardware prefetcher
TABLE_COLUMNS = 1024  # so that the coefficients stay in the first-level cache
SHORT_RUN = 2 * LANES
LONG_ROW = 1 << 15  # elements; longer rows are cut
ROW_PIECE = 2048


class Tiling(NamedTuple):
    order: str
    layout: Layout  # as the kernels see it
    workers: int
    tile_groups: int
    pieces: int = 1
    splits_span: bool = False
    repeat: int = 1
    fold: int = 1
    streams: bool = False

    @property
    def strips(self) -> int:
        return -(-self.layout.groups // self.tile_groups)

    @property
    def width(self) -> int:
        """Entries in one plane of a worker's table."""
        if self.order == "rows":
            return -(-self.layout.span // self.pieces) + LANES
        return self.tile_groups * self.layout.members * self.repeat * self.fold


def choose_tiling(job: Job, threads: int) -> Tiling:
    layout, item = job.layout, ITEM_SIZES[job.dtype]
    workers = threads if layout.size >= THREADED_FROM else 1
    one_row = layout.rows == layout.groups == layout.span == 1 and not layout.extra_rows
    if one_row and not (job.extended or job.fixed) and (layout.members > 1 or not job.centred):
        tiling = _tile_rows(layout, item, workers)
    elif layout.span == 1 or (not job.masked and layout.span * 8 <= min(layout.rows, 32) * SHORT_RUN // 4):
        tiling = _tile_columns(job, item, workers)
    else:
        tiling = _tile_runs(job, item, workers)
    return tiling._replace(streams=X86 and layout.size * item >= STREAMED_FROM)


def _even(groups: int, most: int, blocks: int, workers: int) -> int:
    """At most `most` groups a strip, in a number of strips that the workers can share evenly."""
    strips = -(-groups // max(most, 1))
    if blocks * strips < 8 * workers:
        multiple = workers // math.gcd(blocks, workers)
        strips = -(-strips // multiple) * multiple
    return -(-groups // strips)


def _pieces(job: Job, tiles: int, tile_bytes: int, most: int, workers: int) -> int:
    """Cutting a statistic costs a second pass from memory, unless it is fixed or outgrows the cache."""
    idle = -tiles % workers
    if not job.fixed and idle * 4 <= tiles and tile_bytes <= 32 * PIECE:
        return 1
    multiple = workers // math.gcd(tiles, workers)
    return max(1, min(-(-tile_bytes // PIECE), most) // multiple) * multiple


def _tile_rows(layout: Layout, item: int, workers: int) -> Tiling:
    rows, length = layout.blocks, layout.members
    view = Layout(blocks=1, rows=1, groups=rows, members=1, span=length)
    if length > LONG_ROW or (length >= 2 * ROW_PIECE and rows < 16 * workers):
        pieces = -(-length // (ROW_PIECE * workers)) * workers
        return Tiling("rows", view, workers, rows, pieces, splits_span=True)
    return Tiling("rows", view, workers, _even(rows, SMALL_TILE // (length * item), 1, workers))


def _tile_runs(job: Job, item: int, workers: int) -> Tiling:
    layout = job.layout
    run_bytes = layout.members * layout.span * item
    most = max(SMALL_TILE // (run_bytes * layout.rows), min(CONTIGUOUS // run_bytes, 2 * PIECE // (run_bytes * layout.rows)))
    tile_groups = _even(layout.groups, min(most, TABLE_COLUMNS // layout.members), layout.blocks, workers)
    tiles = layout.blocks * -(-layout.groups // tile_groups)
    splits_span = layout.rows < 8 * workers and layout.span > layout.rows
    extent = layout.span if splits_span else layout.rows
    limit = max(1, extent * item // CONTIGUOUS) if splits_span else extent
    pieces = min(_pieces(job, tiles, tile_groups * run_bytes * layout.rows, limit, workers), extent)
    return Tiling("runs", layout, workers, tile_groups, pieces, splits_span)


def _tile_columns(job: Job, item: int, workers: int) -> Tiling:
    layout = job.layout
    group_width = layout.members * layout.span
    width = layout.groups * group_width
    tile_groups, fold = layout.groups, 1
    if width > TABLE_COLUMNS or (layout.rows < 256 and width >= 8 * LANES and layout.blocks < workers):
        tile_groups = _even(layout.groups, TABLE_COLUMNS // group_width, layout.blocks, workers)
        aligned = LANES // math.gcd(group_width, LANES)
        if tile_groups * 2 >= aligned:
            tile_groups = min(-(-tile_groups // aligned) * aligned, layout.groups)
    elif not job.masked:
        whole_vectors = LANES // math.gcd(width, LANES)
        fold = max(1, min(whole_vectors, TABLE_COLUMNS // width, layout.rows // 16))
    tiles = layout.blocks * -(-layout.groups // tile_groups)
    tile_bytes = tile_groups * group_width * layout.rows * item
    pieces = min(_pieces(job, tiles, tile_bytes, layout.rows // (512 * fold), workers), layout.rows)
    return Tiling("columns", layout, workers, tile_groups, pieces, repeat=layout.span, fold=fold)
