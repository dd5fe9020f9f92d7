"""How a job is cut into tiles and shared among threads."""

import math
from typing import NamedTuple

from normkit._backends.cpu import tuning
from normkit._backends.cpu.machine import AVX, CACHE_LINE, LANES
from normkit._core.call import Job
from normkit._core.layout import ITEM_SIZES, Layout


class Tiling(NamedTuple):
    order: str
    layout: Layout  # as the kernels see it
    workers: int
    tile_groups: int
    pieces: int = 1
    splits_span: bool = False
    repeat: int = 1
    fold: int = 1
    period: int = 1

    @property
    def strips(self) -> int:
        return -(-self.layout.groups // self.tile_groups)

    @property
    def width(self) -> int:
        """Entries in one plane of a worker's table."""
        if self.order == "rows":
            return max(-(-self.layout.span // self.pieces) * self.period + LANES, self.tile_groups)
        return self.tile_groups * self.layout.members * self.repeat * self.fold


def choose_tiling(job: Job, threads: int) -> Tiling:
    layout, item = job.layout, ITEM_SIZES[job.dtype]
    workers = threads if layout.size >= tuning.THREADED_FROM else 1
    if job.by_rows:
        return _tile_rows(layout, item, workers, sets=1 if job.set_a_row else job.sets)
    if _groups_make_rows(job, workers):
        rows = Layout(blocks=layout.statistics, rows=1, groups=1, members=layout.members * layout.span, span=1)
        return _tile_rows(rows, item, workers)._replace(repeat=layout.span, period=layout.groups)
    return (_tile_columns if layout.span == 1 or _runs_make_columns(job, item) else _tile_runs)(job, item, workers)


def streams(job: Job, tiling: Tiling, *, backward: bool) -> bool:
    """Whether the output bypasses the caches."""
    view, item = tiling.layout, ITEM_SIZES[job.dtype]
    whole_lines = LANES * item >= CACHE_LINE
    if tiling.order == "columns" and backward and job.from_running and not whole_lines:
        return False  # this pass goes down the columns, and would leave each cache line half written
    stretch = view.span * (view.channels * tiling.fold if tiling.order == "columns" else 1)
    # A run's ragged ends can get cache lines of their own.
    long_run = tiling.order == "runs" and stretch * item >= tuning.LONG_RUN and whole_lines
    # Inference keeps little alive, so more of its outputs are still in cache for the next layer.
    least = tuning.STREAMED_FROM * (4 if job.from_running and not backward else 1)
    return AVX and view.size * item >= least and (long_run or can_stream(stretch, item))


def can_stream(stretch: int, item: int) -> bool:
    """For loops over `stretch` elements. Streamed stores among ordinary ones are several times slower than either."""
    return stretch % LANES == 0 or stretch * item % CACHE_LINE == 0


def _runs_make_columns(job: Job, item: int) -> bool:
    """Columns pay for a table entry each, which enough rows win back where runs are short."""
    rows, span = job.layout.rows, job.layout.span
    if span % LANES == 0:
        longest = tuning.WHOLE_RUN_AS_COLUMNS
    else:
        longest = tuning.APPLIED_RUN_AS_COLUMNS if job.from_running and item > 2 else tuning.RUN_AS_COLUMNS
    return rows > 1 and span <= min(longest, rows * tuning.COLUMNS_FOR_A_ROW) and not job.masked


def _groups_make_rows(job: Job, workers: int) -> bool:
    """Whether it pays to write gamma out for every element of a sample, to spare a sum for every short run."""
    layout, length = job.layout, job.layout.members * job.layout.span
    suits = layout.rows == 1 and min(layout.groups, layout.members, layout.span) > 1 and not job.extended
    suits = suits and not (job.has_sets or job.has_slope)
    fits = layout.span < tuning.SHORT_RUN <= length and layout.channels * layout.span <= tuning.LONG_ROW
    return suits and fits and layout.blocks >= 8 * workers


def prefetch_distances(job: Job, tiling: Tiling) -> tuple[int, int]:
    """In elements, for the reducing and the writing pass. Where the tile is in cache, the latter fetches the next."""
    view, item = tiling.layout, ITEM_SIZES[job.dtype]
    width, row = tiling.tile_groups * view.members * view.span, view.channels * view.span
    tile_bytes, next_tile = width * view.rows * item, width if width < row else view.rows * row
    lines = -(-tuning.AHEAD // (width * tiling.fold * item))
    along, band = tuning.AHEAD // item, max(tuning.BAND, lines) * row * tiling.fold
    if tiling.order == "columns" and width >= along:
        # The next band of such lines would push this one out of the cache.
        reducing, writing = 2 * LANES, band if width < row else along
    elif tiling.order == "columns":
        reducing = writing = band
    elif tiling.order == "rows" and tiling.pieces > 1:
        reducing = writing = view.span
    elif view.rows > 1 and width < row and width <= 16 * along:
        reducing = writing = lines * row
    else:
        reducing = writing = along
    cached = tiling.pieces == 1 and tile_bytes <= tuning.CACHED_TILE and not job.from_running
    return reducing, next_tile if cached else writing


def _even(groups: int, most: int, blocks: int, workers: int) -> int:
    """At most `most` groups a strip, in a number of strips that the workers can share evenly."""
    strips = -(-groups // max(most, 1))
    if blocks * strips < 8 * workers:
        multiple = workers // math.gcd(blocks, workers)
        strips = -(-strips // multiple) * multiple
    return -(-groups // strips)


def _pieces(job: Job, tiles: int, tile_bytes: int, most: int, workers: int) -> int:
    """Cutting a statistic costs a second pass from memory, unless it is given or outgrows the cache."""
    idle = -tiles % workers
    if idle * 4 <= tiles and tile_bytes <= (tuning.CACHED_TILE if job.from_running else tuning.LARGEST_TILE):
        return 1
    multiple = workers // math.gcd(tiles, workers)
    wanted = -(-tile_bytes // (tuning.CACHED_TILE // 2 if job.from_running else tuning.PIECE))
    return max(1, min(wanted, most) // multiple) * multiple


def _tile_rows(layout: Layout, item: int, workers: int, sets: int = 1) -> Tiling:
    rows, length = layout.blocks // sets, layout.members
    view = Layout(blocks=sets, rows=1, groups=rows, members=1, span=length)
    if length > tuning.LONG_ROW or (length >= 2 * tuning.ROW_PIECE and layout.blocks < 16 * workers):
        pieces = -(-length // (tuning.ROW_PIECE * workers)) * workers
        return Tiling("rows", view, workers, rows, pieces, splits_span=True)
    return Tiling("rows", view, workers, _even(rows, tuning.SMALL_TILE // (length * item), sets, workers))


def _tile_runs(job: Job, item: int, workers: int) -> Tiling:
    layout = job.layout
    run_bytes = layout.members * layout.span * item
    group_bytes = run_bytes * layout.rows
    # With running statistics a tile is read once, so its size need not spare the cache.
    stretch = tuning.CACHED_TILE if job.from_running else tuning.CONTIGUOUS
    most = max(tuning.SMALL_TILE // group_bytes, min(stretch // run_bytes, tuning.CACHED_TILE // group_bytes))
    if job.from_running and layout.rows >= 8 * workers:
        # Nothing is reduced first, so the tiles can follow the order of memory.
        tile_groups = _even(layout.groups, 2 * tuning.STRIP_COLUMNS, 1, 1)
        pieces = -(-tile_groups * group_bytes // (tuning.PIECE * workers)) * workers
        return Tiling("runs", layout, workers, tile_groups, min(pieces, layout.rows))
    tile_groups = _even(layout.groups, min(most, tuning.STRIP_COLUMNS // layout.members), layout.blocks, workers)
    tiles = layout.blocks * -(-layout.groups // tile_groups)
    splits_span = layout.rows < 8 * workers and layout.span > layout.rows
    extent = layout.span if splits_span else layout.rows
    limit = extent * item // tuning.CONTIGUOUS if splits_span else extent
    pieces = min(_pieces(job, tiles, tile_groups * group_bytes, limit, workers), extent)
    return Tiling("runs", layout, workers, tile_groups, pieces, splits_span)


def _tile_columns(job: Job, item: int, workers: int) -> Tiling:
    layout = job.layout
    group_width = layout.members * layout.span
    width = layout.groups * group_width
    tile_groups, fold = layout.groups, 1
    # Whole rows follow the order of memory, but each worker that shares them needs every column's coefficients.
    if layout.rows >= (tuning.ROWS_TO_APPLY if job.from_running else tuning.ROWS_TO_REDUCE) * workers:
        in_strips = width > tuning.WIDEST_ROW
    else:
        shared = layout.rows < 256 and width >= 8 * LANES and layout.blocks < workers
        in_strips = shared or width > (tuning.WIDEST_SAMPLE_ROW if layout.blocks > 1 else 2 * tuning.STRIP_COLUMNS)
    if in_strips:
        most = tuning.STRIP_COLUMNS if layout.rows > 64 else 2 * tuning.STRIP_COLUMNS
        tile_groups = _even(layout.groups, most // group_width, layout.blocks, workers)
        aligned = LANES // math.gcd(group_width, LANES)
        if tile_groups * 2 >= aligned:
            tile_groups = min(-(-tile_groups // aligned) * aligned, layout.groups)
    elif not job.masked:
        # Whole vectors, and enough of them to be worth a turn of the outer loop.
        fold = LANES // math.gcd(width, LANES)
        fold *= -(-4 * LANES // (width * fold))
        small_table = fold <= 2 or width * fold <= 4 * tuning.STRIP_COLUMNS
        fold = fold if small_table and fold * 16 <= layout.rows else max(1, LANES // width)
    tiles = layout.blocks * -(-layout.groups // tile_groups)
    tile_bytes = tile_groups * group_width * layout.rows * item
    pieces = min(_pieces(job, tiles, tile_bytes, layout.rows // (256 * fold), workers), layout.rows)
    return Tiling("columns", layout, workers, tile_groups, pieces, repeat=layout.span, fold=fold)
