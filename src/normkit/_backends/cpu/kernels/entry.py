"""The two kernels. Each runs the requested steps on one worker's tiles.

Without REDUCE or WRITE, the steps cover all statistics at once and one worker runs them.
"""

from typing import Any

from normkit._backends.cpu.compiler import by_variant, piece
from normkit._backends.cpu.kernels import rows, tables
from normkit._backends.cpu.kernels.call import CORRECT, FINISH, MERGE, REDUCE, WRITE, Call, Variant, bare, unfused
from normkit._backends.cpu.kernels.memory import filled, finish_streaming, load, present, store
from normkit._backends.cpu.kernels.statistics import correct, merge_gradient_sums, merge_moments, update_running
from normkit._backends.cpu.kernels.tiles import Tile, gather, locate, table_of, totals_of
from normkit._backends.cpu.machine import LANES


def _steps_of(variant: Variant) -> Any:
    return rows if variant.order == "rows" else tables


_find_moments = by_variant(lambda variant: _steps_of(variant).find_moments)
_normalize = by_variant(lambda variant: _steps_of(variant).normalize)
_fill_table = by_variant(lambda variant: _steps_of(variant).fill_table)
_find_gradient_sums = by_variant(lambda variant: _steps_of(variant).find_gradient_sums)
_find_input_gradient = by_variant(lambda variant: _steps_of(variant).find_input_gradient)


@piece
def _nothing(call: Call, worker: int) -> None:
    """The other variants read gamma where it is."""


_prepare = by_variant(lambda variant: rows.write_out_parameters if variant.periodic else _nothing)


@piece
def _share(call: Call, worker: int) -> tuple[int, int]:
    tiles = call.blocks * call.strips * call.pieces
    return tiles * worker // call.workers, tiles * (worker + 1) // call.workers


@piece
def _tile_at(call: Call, writes: bool, worker: int, turn: int) -> Tile:
    """A pass that only reduces runs backwards, so the writing pass starts on data still in cache."""
    first, end = _share(call, worker)
    number = first + turn if writes else end - 1 - turn
    strip = number // call.pieces
    return locate(call, strip // call.strips, strip % call.strips, number % call.pieces, worker)


def forward(call: Call, steps: int, worker: int) -> None:
    first, end = _share(bare(call), worker)
    tiled = steps & (REDUCE | WRITE)
    if tiled:
        _prepare(unfused(call), worker)
    for turn in range(end - first if tiled else call.blocks):
        tile = _tile_at(bare(call), steps & WRITE != 0, worker, turn)
        statistic, statistics = (tile.statistic, tile.groups) if tiled else (turn * call.groups, call.groups)
        if steps & REDUCE:
            _find_moments(unfused(call), tile)
        if steps & MERGE:
            merge_moments(bare(call), statistic, statistics, worker)
        if steps & CORRECT:
            correct(bare(call), statistic, statistics)
        if steps & WRITE:
            _fill_table(unfused(call), tile)
            _normalize(call, tile)
    if call.streams:
        finish_streaming()
    if steps & FINISH and call.updates:
        update_running(bare(call))


@piece
def _clear_totals(call: Call, worker: int) -> None:
    totals, table = totals_of(call, worker), table_of(call, worker)
    for offset in range(0, 2 * call.totals_plane, LANES):
        store(totals, offset, LANES, filled(totals, 0.0))
    for offset in range(0, 2 * call.plane, LANES):
        store(table, offset, LANES, filled(table, 0.0))


@piece
def _write_parameter_gradients(call: Call) -> None:
    for plane, gradient in ((0, call.dbias), (1, call.dweight)):
        for offset in range(0, call.channels if present(gradient) else 0, LANES):
            sums = filled(call.work, 0.0)
            for worker in range(call.workers):
                sums += load(totals_of(call, worker), plane * call.totals_plane + offset, LANES)
            store(gradient, offset, min(call.channels - offset, LANES), sums)


def backward(call: Call, steps: int, worker: int) -> None:
    first, end = _share(bare(call), worker)
    if steps & REDUCE:
        _clear_totals(bare(call), worker)
        _prepare(unfused(call), worker)
    for turn in range(end - first if steps & (REDUCE | WRITE) else 0):
        tile = _tile_at(bare(call), steps & WRITE != 0 or call.one_pass, worker, turn)
        _fill_table(unfused(call), tile)
        if steps & REDUCE:
            _find_gradient_sums(call, tile, turn == end - first - 1)
        if steps & WRITE and not call.one_pass:
            _find_input_gradient(call, tile)
    if call.periodic and steps & REDUCE:
        gather(totals_of(bare(call), worker), call.totals_plane, call.channels, call.repeat)
    if call.streams:
        finish_streaming()
    if steps & MERGE:
        merge_gradient_sums(bare(call))
    if steps & FINISH:
        _write_parameter_gradients(bare(call))
