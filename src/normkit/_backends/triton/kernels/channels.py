"""The steps for norms whose gamma is per channel, in either layout.

A tile is positions by columns, with the contiguous axis last. A position counts through a block's rows and
span. A column is a channel, or with folded rows one of its copies. The first launch reduces, and the second writes.
"""

import triton
import triton.language as tl

from normkit._backends.triton.kernels.call import HAS_BITS, WANTS_DBETA, WRITE, has, index, multiple, only_if, real
from normkit._backends.triton.kernels.elements import (
    Place,
    read,
    read_gradient,
    with_affine,
    write_gradient,
    write_output,
)
from normkit._backends.triton.kernels.merging import (
    arrives_last,
    finish_unit,
    merge_splits,
    slope_sums,
    statistic_sums,
    store_partials,
)
from normkit._backends.triton.kernels.statistics import (
    INVERSE_SPREAD,
    REST,
    WEIGHT,
    gradient_line,
    parameters,
    running_moments,
    standardizer,
    store_moments,
    store_standardizer,
    stored_standardizer,
    table_of,
)

# A pivot this many variances from the mean costs digits, so the sums are taken again around the mean.
_FAR = tl.constexpr(64)


@triton.jit
def _along_positions(values, V: tl.constexpr):
    if V.channels_last:
        return values[:, None]
    else:
        return values[None, :]


@triton.jit
def _along_channels(values, V: tl.constexpr):
    if V.channels_last:
        return values[None, :]
    else:
        return values[:, None]


@triton.jit
def _positions_in(call, block):
    return (call.rows + tl.where(block == call.blocks - 1, call.extra_rows, 0)) * call.span


@triton.jit
def _offset_of_block(call, block, V: tl.constexpr):
    return block * call.rows * multiple(call.channels * call.span, V)


@triton.jit
def _offset_of(call, position, V: tl.constexpr):
    """Of a position's first channel, within its block."""
    if V.channels_last:
        return position * multiple(call.channels, V)
    else:
        return position // call.span * call.channels * call.span + position % call.span


@triton.jit
def _channel_tile(start, end, V: tl.constexpr):
    if V.channels_last:
        start, end = multiple(start, V), multiple(end, V)
    channel = _along_channels(start + tl.arange(0, V.channels), V)
    return channel, channel < end


@triton.jit
def _place(call, block, start, end, first_channel, end_channel, V: tl.constexpr):
    """The tile from position `start` and `first_channel`, and which of its positions count."""
    channel, valid = _channel_tile(first_channel, end_channel, V)
    position = start // V.positions * V.positions + tl.arange(0, V.positions)
    if V.channels_last:
        offsets = (_offset_of(call, position, V) + _offset_of_block(call, block, V))[:, None] + channel
        keep = position < end
    else:
        # The hint must sit on an operation of this function: inlining drops it from a call.
        offsets = _offset_of(call, position, V) + _offset_of_block(call, block, V)
        # With no run at all, Triton 3.6 lays a warp across the channels. A run that is not aligned makes no vector.
        VECTOR: tl.constexpr = V.vector
        RUN: tl.constexpr = max(V.vector, 2)
        offsets = tl.max_contiguous(tl.multiple_of(offsets, VECTOR), RUN)
        offsets = offsets[None, :] + channel * multiple(call.span, V)
        keep = position < multiple(end, V)
    inside = _along_positions(keep, V) & valid
    if V.masked:
        keep = tl.load(call.mask + block * call.rows * call.span + position, keep, 0) != 0
    keep = _along_positions(keep, V)

    if V.packs_channels:
        byte = first_channel // 8 + tl.arange(0, V.channels // 8)[None, :]
        byte_offsets = (block * call.rows + position[:, None]) * (call.channels // 8) + byte
        bytes_inside = (position < end)[:, None] & (byte * 8 < end_channel)
    else:
        byte = _along_positions(start // 8 + tl.arange(0, V.positions // 8), V)
        byte_offsets = block * call.channels * tl.cdiv(call.rows * call.span, 8)
        if V.channels_last:
            byte_offsets += byte * call.channels + channel
        else:
            byte_offsets += channel * tl.cdiv(_positions_in(call, block), 8) + byte
        bytes_inside = (byte * 8 < end) & valid
    return Place(offsets, inside, keep & valid, byte_offsets, only_if(has(call, HAS_BITS), bytes_inside)), keep


@triton.jit
def _first_counted(call, block, start, end, V: tl.constexpr):
    """`end` if there is none."""
    found = start
    if V.masked:
        found = end
        while (start < end) & (found == end):
            position = start + tl.arange(0, V.positions)
            counted = tl.load(call.mask + block * call.rows * call.span + position, position < end, 0) != 0
            found = tl.min(tl.where(counted, position, end), 0)
            start += V.positions
    return found


@triton.jit
def _find_moments(call, block, split, start, end, first_channel, end_channel, V: tl.constexpr):
    AXIS: tl.constexpr = 0 if V.channels_last else 1
    channel, valid = _channel_tile(first_channel, end_channel, V)
    sample = _first_counted(call, block, start, end, V)
    pivot_offsets = _offset_of(call, sample, V) + _offset_of_block(call, block, V) + channel * call.span
    pivot = real(tl.load(call.x + pivot_offsets, only_if(sample < end, valid), 0.0), V)
    # One value may be an outlier, so move to the mean of its tile.
    nearby, present = _place(call, block, sample, end, first_channel, end_channel, V)
    distances = tl.where(nearby.counted, read(call.x, nearby, V) - pivot, 0)
    pivot += tl.sum(distances, AXIS, keep_dims=True) / tl.maximum(tl.sum(real(present, V)), 1)
    count, offset, variance = real(tl.maximum(end - start, 0), V), tl.zeros_like(pivot), tl.zeros_like(pivot)
    attempts = 2
    while attempts > 0:
        pivot += offset
        counts = _along_positions(real(tl.full((V.positions,), 0, tl.int32), V), V)
        sums = counts + tl.zeros_like(pivot)
        squares = sums
        for position in tl.range(start, end, V.positions, num_stages=V.stages):
            place, keep = _place(call, block, position, end, first_channel, end_channel, V)
            distance = tl.where(keep, read(call.x, place, V) - pivot, 0)
            sums += distance
            squares += distance * distance
            if V.masked:
                counts += real(keep, V)
        if V.masked:
            count = tl.sum(counts)
        offset = tl.sum(sums, AXIS, keep_dims=True) / tl.maximum(count, 1)
        mean_square = tl.sum(squares, AXIS, keep_dims=True) / tl.maximum(count, 1)
        variance = mean_square - offset * offset
        attempts = tl.where(tl.max((mean_square > variance * _FAR).to(tl.int32)) > 0, attempts - 1, 0)
    planes = (count + tl.zeros_like(pivot), pivot, offset, tl.where(variance < 0, 0, variance))
    store_partials(call, block, split, channel, valid, planes)


@triton.jit
def _channel_and_statistic(call, block, column, V: tl.constexpr):
    channel = column % (call.groups * call.members) if V.folded else column
    return channel, block * call.groups + (channel // call.members if V.grouped else channel)


@triton.jit
def _parameter_of(call, block, channel, V: tl.constexpr):
    return block * call.groups * call.members + channel if V.has_sets else channel


@triton.jit
def _find_gradient_sums(call, block, split, start, end, first_channel, end_channel, V: tl.constexpr):
    AXIS: tl.constexpr = 0 if V.channels_last else 1
    column, valid = _channel_tile(first_channel, end_channel, V)
    channel, statistic = _channel_and_statistic(call, block, column, V)
    centre, scale, shift = stored_standardizer(call, statistic, valid, V)
    gamma, beta, leak = parameters(call, _parameter_of(call, block, channel, V), valid, V)
    z_scale, z_shift = with_affine(scale, shift, gamma, beta)
    plain = _along_positions(real(tl.full((V.positions,), 0, tl.int32), V), V) + tl.zeros_like(centre)
    products, leaks = plain, plain
    for position in tl.range(start, end, V.positions, num_stages=V.stages):
        place, _keep = _place(call, block, position, end, first_channel, end_channel, V)
        dz, centred, leaked = read_gradient(call, place, centre, z_scale, z_shift, leak, V)
        plain += dz
        products += dz * centred
        if V.activation == "prelu":
            leaks += leaked
    if V.activation == "prelu":
        tl.store(slope_sums(call, block, split, column), tl.sum(leaks, AXIS, keep_dims=True), valid)
    dbeta, weighted = tl.sum(plain, AXIS, keep_dims=True), tl.sum(products, AXIS, keep_dims=True)
    # An empty statistic with eps = 0 has an infinite scale.
    dgamma = tl.where((dbeta == 0) & (weighted == 0), 0, weighted * scale + dbeta * shift)
    store_partials(call, block, split, column, valid, (dbeta, dgamma, gamma * dbeta, gamma * weighted))


@triton.jit
def _write(call, block, start, end, first_channel, end_channel, V: tl.constexpr):
    column, valid = _channel_tile(first_channel, end_channel, V)
    channel, statistic = _channel_and_statistic(call, block, column, V)
    if V.from_running and not V.backward:
        mean, variance = running_moments(call, statistic - block * call.groups, valid)
        centre, rest, scale = standardizer(call, mean, variance, V)
        shift = -rest * scale if mean.dtype == tl.float64 else rest
        if start == 0:
            # The backward pass must see these values, whatever becomes of the running statistics.
            own = valid & (column == channel)
            store_standardizer(call, statistic, own, centre, scale, shift, V)
            if mean.dtype != tl.float64:
                store_moments(call, statistic, own, mean.to(tl.float32), variance.to(tl.float32))
            else:
                store_moments(call, statistic, own, mean, variance)
    else:
        centre, scale, shift = stored_standardizer(call, statistic, valid, V)
    gamma, beta, leak = parameters(call, _parameter_of(call, block, channel, V), valid, V)
    z_scale, z_shift = with_affine(scale, shift, gamma, beta)
    if V.has_beta and V.activation != "" and not (V.backward or V.uses_bits):
        if has(call, WANTS_DBETA) & (start == 0):
            tl.store(call.dbeta + _parameter_of(call, block, channel, V), beta, valid)
    slope, intercept = scale, scale
    if V.backward and not V.from_running:
        slope, intercept = gradient_line(
            tl.load(table_of(call, REST, V) + statistic, valid, 0.0),
            tl.load(table_of(call, WEIGHT, V) + statistic, valid, 0.0),
            tl.load(table_of(call, INVERSE_SPREAD, V) + statistic, valid, 0.0),
            tl.load(statistic_sums(call, statistic), valid, 0.0),
            tl.load(statistic_sums(call, statistic) + 1, valid, 0.0),
            V,
        )
    for position in tl.range(start, end, V.positions, num_stages=V.stages):
        place, _keep = _place(call, block, position, end, first_channel, end_channel, V)
        if V.backward:
            dz, centred, _leaked = read_gradient(call, place, centre, z_scale, z_shift, leak, V)
            write_gradient(call, place, dz, centred, z_scale, slope, intercept, V)
        else:
            write_output(call, place, read(call.x, place, V), centre, z_scale, z_shift, leak, V)


@triton.jit
def _reduce_strip(call, block, split, start, end, first_channel, end_channel, V: tl.constexpr):
    if V.backward:
        _find_gradient_sums(call, block, split, start, end, first_channel, end_channel, V)
    else:
        _find_moments(call, block, split, start, end, first_channel, end_channel, V)


@triton.jit
def _reduce_and_write_unit(call, V: tl.constexpr):
    """One program has all positions of a unit, and writes it while it is in cache."""
    program, units = index(tl.program_id(0), V), tl.cdiv(call.channels, call.unit)
    block, first, start = program // units, program % units * call.unit, program * 0
    end_channel, end = tl.minimum(first + call.unit, call.channels), _positions_in(call, block)
    for channel in range(first, end_channel, V.channels):
        _reduce_strip(call, block, 0, start, end, channel, end_channel, V)
    tl.debug_barrier()
    finish_unit(call, block, first, end_channel, V)
    if has(call, WRITE):
        tl.debug_barrier()
        for channel in range(first, end_channel, V.channels):
            _write(call, block, start, end, channel, end_channel, V)


@triton.jit
def _reduce_share(call, V: tl.constexpr):
    """Each program has a share of one strip's positions."""
    program, strips = index(tl.program_id(0), V), tl.cdiv(call.channels, V.channels)
    strip, split, block = program % strips, program // strips % call.splits, program // strips // call.splits
    start, column = split * call.share, strip * V.channels
    end = tl.minimum(start + call.share, _positions_in(call, block))
    _reduce_strip(call, block, split, start, end, column, call.channels, V)
    tickets = call.tickets + block * strips * call.splits
    if merge_splits(call, block, split, column, tickets + strip * call.splits, V):
        first = column // call.unit * call.unit
        end_column = tl.minimum(first + call.unit, call.channels)
        # No node has the ticket of a strip's first split.
        if arrives_last(tickets + first // V.channels * call.splits, tl.cdiv(end_column - first, V.channels)):
            finish_unit(call, block, first, end_column, V)


@triton.jit
def reduce(call, V: tl.constexpr):
    if V.one_pass:
        _reduce_and_write_unit(call, V)
    else:
        _reduce_share(call, V)


@triton.jit
def write(call, V: tl.constexpr):
    # Backwards: what the first launch read last is still in the second-level cache.
    program = index(tl.num_programs(0), V) - 1 - index(tl.program_id(0), V)
    strips, stretches = tl.cdiv(call.channels, V.channels), tl.cdiv(_positions_in(call, call.blocks - 1), call.stretch)
    block, start = program // strips // stretches, program // strips % stretches * call.stretch
    end = tl.minimum(start + call.stretch, _positions_in(call, block))
    _write(call, block, start, end, program % strips * V.channels, call.channels, V)
