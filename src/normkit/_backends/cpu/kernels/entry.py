"""The two kernels. Each runs the requested steps on one worker's tiles.

Without REDUCE or WRITE, the steps cover all statistics at once and one worker runs them.
"""

from typing import Any

from normkit._backends.cpu.compiler import by_variant, piece
from normkit._backends.cpu.kernels import rows, tables
from normkit._backends.cpu.kernels.call import CORRECT, FINISH, MERGE, REDUCE, WRITE, Call, Variant, bare, unfused
from normkit._backends.cpu.kernels.memory import filled, finish_streaming, load, present, store
from normkit._backends.cpu.kernels.statistics import correct, merge_gradient_sums, merge_moments, update_running
from normkit._backends.cpu.kernels.tiles import (
    LEAK,
    Tile,
    gather,
    locate,
    share_of,
    table_of,
    totals_of,
    totals_of_block,
)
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
def _given(call: Call, tile: Tile) -> None:
    """The other variants are given x."""


_fill_input = by_variant(lambda variant: rows.add_shortcut if variant.adds_shortcut else _given)


@piece
def _tile_at(call: Call, writes: bool, worker: int, turn: int) -> Tile:
    """A pass that only reduces runs backwards, so the writing pass starts on data still in cache."""
    first, end = share_of(call, worker)
    number = first + turn if writes else end - 1 - turn
    strip = number // call.pieces
    return locate(call, strip // call.strips, strip % call.strips, number % call.pieces, worker)


def forward(call: Call, steps: int, worker: int) -> None:
    first, end = share_of(bare(call), worker)
    tiled = steps & (REDUCE | WRITE)
    if tiled:
        _prepare(unfused(call), worker)
    for turn in range(end - first if tiled else call.blocks):
        tile = _tile_at(bare(call), steps & WRITE != 0, worker, turn)
        statistic, statistics = (tile.statistic, tile.groups) if tiled else (turn * call.groups, call.groups)
        if steps & REDUCE:
            _fill_input(call, tile)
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
    for offset in range(0, (3 if present(call.dslope) else 2) * call.totals_plane, LANES):
        store(totals, offset, LANES, filled(totals, 0.0))
    for offset in range(0, 2 * call.plane, LANES):
        store(table, offset, LANES, filled(table, 0.0))
    for offset in range(0, call.plane if present(call.dslope) else 0, LANES):
        store(table, LEAK * call.plane + offset, LANES, filled(table, 0.0))


@piece
def _write_parameter_gradients(call: Call) -> None:
    sets, tiles = call.blocks if call.set_stride else 1, call.blocks * call.strips * call.pieces
    for number in range(sets):
        # The workers whose shares meet this set's tiles.
        first = ((tiles // sets * number + 1) * call.workers - 1) // tiles
        last = (tiles // sets * (number + 1) * call.workers - 1) // tiles
        start = totals_of_block(call, first, number)
        for plane, gradient in ((0, call.dbias), (1, call.dweight), (2, call.dslope)):
            for offset in range(0, call.channels if present(gradient) else 0, LANES):
                sums = load(start, plane * call.totals_plane + offset, LANES)
                for worker in range(first + 1, last + 1):
                    sums += load(totals_of(call, worker), plane * call.totals_plane + offset, LANES)
                store(gradient, number * call.set_stride + offset, min(call.channels - offset, LANES), sums)


def backward(call: Call, steps: int, worker: int) -> None:
    first, end = share_of(bare(call), worker)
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
