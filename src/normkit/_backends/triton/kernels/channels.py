"""The steps for norms whose gamma is per channel, in either layout.

A tile is positions by channels, with the contiguous axis last. A position counts through a block's
rows and span. The first launch reduces: the last program to finish a unit of groups merges that
unit's partial results, in a fixed order. The second launch writes.
"""

import triton
import triton.language as tl

from normkit._backends.triton.kernels.call import CORRECT, FINISH, WRITE, has, index, multiple, only_if, real
from normkit._backends.triton.kernels.elements import (
    Place,
    add_moments,
    merge_lanes,
    read,
    read_gradient,
    with_affine,
    write_gradient,
    write_output,
)
from normkit._backends.triton.kernels.statistics import (
    COUNT,
    MERGE_COLUMNS,
    MERGE_ROWS,
    correct,
    count_of,
    gradient_line,
    join,
    parameters,
    plane_of,
    running_moments,
    standardizer,
    store_moments,
    stored_moments,
    sum_parameter_gradients,
    update_running,
)

TILES_A_WRITER = tl.constexpr(8)  # enough to repay the loading of coefficients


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
        VECTOR: tl.constexpr = V.vector
        offsets = tl.max_contiguous(tl.multiple_of(offsets, VECTOR), VECTOR)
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
    return Place(offsets, inside, keep & valid, byte_offsets, bytes_inside), keep


@triton.jit
def _partials(call, plane, block, split, channel):
    line = (call.blocks.to(tl.int64) * plane + block) * call.splits + split
    return call.partials + line * call.channels + channel


@triton.jit
def _statistic_sums(call, statistic):
    """Each statistic's two gradient sums lie after the partials' four planes."""
    return _partials(call, 4, 0, 0, 0) + 2 * statistic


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
    counts = _along_positions(real(tl.full((V.positions,), 0, tl.int32), V), V)
    means = counts + tl.zeros_like(pivot)
    squares = means
    for position in tl.range(start, end, V.positions, num_stages=V.stages):
        place, keep = _place(call, block, position, end, first_channel, end_channel, V)
        counts, means, squares = add_moments(call, place, pivot, keep, counts, means, squares, V)
    count, mean, m2 = merge_lanes(counts, means, squares, AXIS)
    tl.store(_partials(call, 0, block, split, channel), count + tl.zeros_like(mean), valid)
    tl.store(_partials(call, 1, block, split, channel), pivot, valid)
    tl.store(_partials(call, 2, block, split, channel), mean, valid)
    tl.store(_partials(call, 3, block, split, channel), m2, valid)


@triton.jit
def _coefficients(call, block, channel, valid, V: tl.constexpr):
    statistic = block * call.groups + channel // call.members
    if V.from_running and not V.backward:
        mean, variance = running_moments(call, statistic, valid)
    else:
        mean, variance = stored_moments(call, statistic, valid)
    centre, scale, shift = standardizer(call, statistic, valid, mean, variance, V)
    return statistic, mean, variance, centre, scale, shift


@triton.jit
def _find_gradient_sums(call, block, split, start, end, first_channel, end_channel, V: tl.constexpr):
    AXIS: tl.constexpr = 0 if V.channels_last else 1
    channel, valid = _channel_tile(first_channel, end_channel, V)
    _statistic, _mean, _variance, centre, scale, shift = _coefficients(call, block, channel, valid, V)
    gamma, beta = parameters(call, channel, valid, V)
    z_scale, z_shift = with_affine(scale, shift, gamma, beta)
    plain = _along_positions(real(tl.full((V.positions,), 0, tl.int32), V), V) + tl.zeros_like(centre)
    products = plain
    for position in tl.range(start, end, V.positions, num_stages=V.stages):
        place, _keep = _place(call, block, position, end, first_channel, end_channel, V)
        dz, centred = read_gradient(call, place, centre, z_scale, z_shift, V)
        plain += dz
        products += dz * centred
    dbeta, weighted = tl.sum(plain, AXIS, keep_dims=True), tl.sum(products, AXIS, keep_dims=True)
    # An empty statistic with eps = 0 has an infinite scale.
    dgamma = tl.where((dbeta == 0) & (weighted == 0), 0, weighted * scale + dbeta * shift)
    tl.store(_partials(call, 0, block, split, channel), dbeta, valid)
    tl.store(_partials(call, 1, block, split, channel), dgamma, valid)
    tl.store(_partials(call, 2, block, split, channel), gamma * dbeta, valid)
    tl.store(_partials(call, 3, block, split, channel), gamma * weighted, valid)


@triton.jit
def _gathered(call, plane, block, group, valid, top):
    """One plane's partial results for some groups, from all their splits and members."""
    part = top + tl.arange(0, MERGE_ROWS)[:, None]
    addresses = _partials(call, plane, block, part // call.members, group[None, :] * call.members + part % call.members)
    present = (part < call.splits * call.members) & valid[None, :]
    # Other programs wrote these, so the first-level cache may be stale.
    return tl.load(addresses, present, 0.0, cache_modifier=".cg").to(tl.float64)


@triton.jit
def _merge(call, block, first_group, end_group, V: tl.constexpr):
    for start in range(first_group, end_group, MERGE_COLUMNS):
        group = start + tl.arange(0, MERGE_COLUMNS)
        valid, statistic = group < end_group, block * call.groups + group
        if V.backward:
            plain = tl.zeros((MERGE_ROWS, MERGE_COLUMNS), tl.float64)
            products = plain
            for top in range(0, call.splits * call.members, MERGE_ROWS):
                plain += _gathered(call, 2, block, group, valid, top)
                products += _gathered(call, 3, block, group, valid, top)
            tl.store(_statistic_sums(call, statistic), real(tl.sum(plain, 0), V), valid)
            tl.store(_statistic_sums(call, statistic) + 1, real(tl.sum(products, 0), V), valid)
        else:
            # Each lane sums around the first mean it meets. Lanes are joined once, after the loop.
            counts = tl.zeros((MERGE_ROWS, MERGE_COLUMNS), tl.float64)
            pivots, sums, squares = counts, counts, counts
            for top in range(0, call.splits * call.members, MERGE_ROWS):
                more = _gathered(call, 0, block, group, valid, top)
                means = _gathered(call, 1, block, group, valid, top) + _gathered(call, 2, block, group, valid, top)
                pivots = tl.where(counts == 0, means, pivots)
                distance = tl.where(more > 0, means - pivots, 0)
                counts += more
                sums += more * distance
                squares += _gathered(call, 3, block, group, valid, top) + more * distance * distance
            steps, zero = sums / tl.maximum(counts, 1), tl.zeros((MERGE_COLUMNS,), tl.float64)
            count, mean, m2 = join(zero, zero, zero, counts, pivots + steps, squares - sums * steps)
            variance = m2 / tl.maximum(count, 1)
            store_moments(call, statistic, valid, mean, variance)
            if V.extended:
                tl.store(plane_of(call, COUNT) + statistic, count, valid)
                if has(call, CORRECT):
                    correct(call, statistic, valid, count, mean, variance, V)


@triton.jit
def _write(call, block, start, end, first_channel, end_channel, V: tl.constexpr):
    channel, valid = _channel_tile(first_channel, end_channel, V)
    statistic, mean, variance, centre, scale, shift = _coefficients(call, block, channel, valid, V)
    gamma, beta = parameters(call, channel, valid, V)
    z_scale, z_shift = with_affine(scale, shift, gamma, beta)
    slope, intercept = scale, scale
    if V.backward and not V.from_running:
        plain = tl.load(_statistic_sums(call, statistic), valid, 0.0)
        products = tl.load(_statistic_sums(call, statistic) + 1, valid, 0.0)
        count = count_of(call, statistic, valid, V)
        slope, intercept = gradient_line(call, count, mean, variance, scale, plain, products, V)
    for position in tl.range(start, end, V.positions, num_stages=V.stages):
        place, _keep = _place(call, block, position, end, first_channel, end_channel, V)
        if V.backward:
            dz, centred = read_gradient(call, place, centre, z_scale, z_shift, V)
            write_gradient(call, place, dz, centred, z_scale, slope, intercept, V)
        else:
            write_output(call, place, centre, z_scale, z_shift, V)


@triton.jit
def _finish(call, first, end, stride, V: tl.constexpr):
    if V.backward:
        sum_parameter_gradients(call, call.blocks * call.splits, first, end, stride, V)
    elif V.from_running:
        # The backward pass must see these values, whatever becomes of the running statistics.
        for start in range(first, end, stride):
            group = start + tl.arange(0, MERGE_COLUMNS)
            mean, variance = running_moments(call, group, group < end)
            store_moments(call, group, group < end, mean, variance)
    elif V.has_running:
        update_running(call, first, end, stride, first == 0, V)


@triton.jit
def reduce(call, V: tl.constexpr):
    program, units = index(tl.program_id(0), V), tl.cdiv(call.channels, call.unit)
    unit, split, block = program % units, program // units % call.splits, program // units // call.splits
    first_channel = unit * call.unit
    end_channel = tl.minimum(first_channel + call.unit, call.channels)
    start = split * call.share
    end = tl.minimum(start + call.share, _positions_in(call, block))
    for channel in range(first_channel, end_channel, V.channels):
        if V.backward:
            _find_gradient_sums(call, block, split, start, end, channel, end_channel, V)
        else:
            _find_moments(call, block, split, start, end, channel, end_channel, V)
    tl.debug_barrier()
    last = call.splits == 1
    if call.splits > 1:
        ticket = call.tickets + block * units + unit
        last = tl.atomic_add(ticket, 1) == call.splits - 1
        if last:
            tl.store(ticket, 0)
    if last:
        _merge(call, block, first_channel // call.members, end_channel // call.members, V)
    if has(call, WRITE):
        tl.debug_barrier()
        for channel in range(first_channel, end_channel, V.channels):
            _write(call, block, start, end, channel, end_channel, V)
        if has(call, FINISH):
            _finish(call, first_channel, end_channel, MERGE_COLUMNS, V)


@triton.jit
def write(call, V: tl.constexpr):
    program = index(tl.program_id(0), V)
    if program < call.finishers:
        _finish(call, program * MERGE_COLUMNS, call.channels, call.finishers * MERGE_COLUMNS, V)
    else:
        # Backwards: what the first launch read last is still in the second-level cache.
        program = index(tl.num_programs(0), V) - 1 - program
        stretch: tl.constexpr = V.positions * TILES_A_WRITER
        tiles, stretches = (tl.cdiv(call.channels, V.channels), tl.cdiv(_positions_in(call, call.blocks - 1), stretch))
        block, start = program // tiles // stretches, program // tiles % stretches * stretch
        end = tl.minimum(start + stretch, _positions_in(call, block))
        _write(call, block, start, end, program % tiles * V.channels, call.channels, V)


@triton.jit
def correct_shared(call, V: tl.constexpr):
    """`correct`, once the ranks have exchanged their moments."""
    statistic = index(tl.program_id(0), V) * MERGE_COLUMNS + tl.arange(0, MERGE_COLUMNS)
    valid = statistic < call.groups
    mean, variance = stored_moments(call, statistic, valid)
    correct(call, statistic, valid, count_of(call, statistic, valid, V), mean, variance, V)
