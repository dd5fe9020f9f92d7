"""From the partial results of many programs to the statistics, in a fixed order and with no launch of its own.

Partials are four planes of (blocks, splits, columns): the fields of `Moments`; or the sums of dz and of
dz * x_hat, then of gamma dz and of gamma dz (x - centre). They are merged as a tree, each node by the last of
its `V.fan` programs to arrive. The last to arrive in a unit then joins the columns of each statistic.
"""

import triton
import triton.language as tl

from normkit._backends.triton.kernels.call import AVERAGED, FINISH, UNBIASED, has, index, real
from normkit._backends.triton.kernels.statistics import (
    COUNT,
    Moments,
    blend,
    count_batch,
    count_of,
    join,
    plane_of,
    publish,
    store_moments,
    store_parameter_gradients,
    store_slope_gradient,
    stored_moments,
)

# The tile in which a statistic's columns are joined, and the one in which many lines are summed.
MERGE_ROWS, MERGE_COLUMNS = tl.constexpr(8), tl.constexpr(64)
SUM_ROWS, SUM_COLUMNS = tl.constexpr(128), tl.constexpr(16)


@triton.jit
def _partials(call, plane, block, split, column):
    line = (call.blocks.to(tl.int64) * plane + block) * call.splits + split
    return call.partials + line * call.channels + column


@triton.jit
def statistic_sums(call, statistic):
    """Each statistic's two gradient sums lie after the four planes."""
    return _partials(call, 4, 0, 0, 0) + 2 * statistic


@triton.jit
def slope_sums(call, block, split, column):
    """A learned slope's partial sums come last, and only the launch that finishes adds them up."""
    return _partials(call, 4, block, split, column) + 2 * call.blocks.to(tl.int64) * call.groups


@triton.jit
def store_partials(call, block, split, column, valid, planes):
    for plane in tl.static_range(4):
        tl.store(_partials(call, plane, block, split, column), planes[plane], valid)


@triton.jit
def load_from_others(pointer, present):
    """What other programs wrote, for which the first-level cache may be stale."""
    return tl.load(pointer, present, 0.0, cache_modifier=".cg")


@triton.jit
def _load(call, plane, block, split, column, present):
    return load_from_others(_partials(call, plane, block, split, column), present)


@triton.jit
def _add(call, total, block, split, column, present, V: tl.constexpr):
    """Adds the partial results listed on axis 0 to the four planes of `total`."""
    first, second = _load(call, 0, block, split, column, present), _load(call, 1, block, split, column, present)
    third, fourth = _load(call, 2, block, split, column, present), _load(call, 3, block, split, column, present)
    if V.backward:
        return (
            total[0] + tl.sum(first, 0), total[1] + tl.sum(second, 0),
            total[2] + tl.sum(third, 0), total[3] + tl.sum(fourth, 0),
        )  # fmt: skip
    else:
        joined = join(Moments(total[0], total[1], total[2], total[3]), Moments(first, second, third, fourth))
        return joined.count, joined.pivot, joined.offset, joined.variance


@triton.jit
def _nothing(like, V: tl.constexpr):
    zero = real(tl.zeros_like(like), V)
    return zero, zero, zero, zero


@triton.jit
def arrives_last(ticket, expected):
    """Whether all the others have stored their results. It leaves the ticket at 0."""
    tl.debug_barrier()
    last = expected == 1
    if expected > 1:
        last = tl.atomic_add(ticket, 1) == expected - 1
        if last:
            tl.store(ticket, 0)
    return last


@triton.jit
def merge_splits(call, block, split, first_column, tickets, V: tl.constexpr):
    """Leaves a strip's results in its first split. True in the one program that completes this."""
    column = first_column + tl.arange(0, V.channels)
    stride, last = index(tl.full((), 1, tl.int32), V), split >= 0
    while last & (stride < call.splits):
        first = split // (stride * V.fan) * (stride * V.fan)
        children = tl.minimum(tl.cdiv(call.splits - first, stride), V.fan)
        # A node's ticket is that of its second child, which no other node has.
        last = arrives_last(tickets + first + stride, children)
        if last:
            child = tl.arange(0, V.fan)[:, None]
            present = (child < children) & (column < call.channels)[None, :]
            total = _add(call, _nothing(column, V), block, first + child * stride, column[None, :], present, V)
            tl.debug_barrier()
            store_partials(call, block, first, column, column < call.channels, total)
        stride *= V.fan
    return last


@triton.jit
def _update_from(call, group, valid, count, mean, variance):
    """For a batch that is one block."""
    usable = valid & (count > 1)
    correction = tl.where(has(call, UNBIASED) | has(call, AVERAGED), count / tl.maximum(count - 1, 1), 1)
    blend(call, group, usable, mean, variance * correction, call.momentum)
    if tl.min(group, 0) == 0:
        count_batch(call, usable)


@triton.jit
def finish_unit(call, block, first_column, end_column, V: tl.constexpr):
    """With FINISH there is one block, so the running statistics or the parameters' gradients can follow at once."""
    # A unit has a few groups of many columns, or many channels of a few.
    PARTS: tl.constexpr = MERGE_COLUMNS if V.grouped else MERGE_ROWS if V.folded else 1
    GROUPS: tl.constexpr = MERGE_ROWS if V.grouped else MERGE_COLUMNS
    channels = call.groups * call.members
    end_channel = tl.minimum(end_column, channels)
    for start in range(first_column // call.members, end_channel // call.members, GROUPS):
        group = start + tl.arange(0, GROUPS)
        valid, statistic, total = group < end_channel // call.members, block * call.groups + group, _nothing(group, V)
        for top in range(0, call.members * call.fold, PARTS):
            part = top + tl.arange(0, PARTS)[:, None]
            column = part // call.members * channels + group[None, :] * call.members + part % call.members
            total = _add(call, total, block, 0, column, (part < call.members * call.fold) & valid[None, :], V)
        if V.backward:
            tl.store(statistic_sums(call, statistic), total[2], valid)
            tl.store(statistic_sums(call, statistic) + 1, total[3], valid)
            if not V.grouped:
                if has(call, FINISH):
                    store_parameter_gradients(call, group, valid, total[0], total[1])
        else:
            mean, variance = total[1].to(tl.float64) + total[2].to(tl.float64), total[3].to(tl.float64)
            if not V.centred:
                mean, variance = mean * 0, variance + mean * mean
            store_moments(call, statistic, valid, mean, variance)
            if V.extended:
                count = total[0].to(tl.float64)
                tl.store(plane_of(call, COUNT) + statistic, count, valid)
            else:
                count = count_of(call, statistic, valid, V)
            publish(call, statistic, valid, count, mean, variance, V)
            if V.has_running:
                if has(call, FINISH):
                    _update_from(call, group, valid, count, mean, variance)


@triton.jit
def publish_shared(call, V: tl.constexpr):
    """Fills the table again, once the ranks have exchanged their moments."""
    group = index(tl.program_id(0), V) * MERGE_COLUMNS + tl.arange(0, MERGE_COLUMNS)
    valid = group < call.groups
    count = count_of(call, group, valid, V)
    mean, variance = stored_moments(call, group, valid)
    publish(call, group, valid, count, mean, variance, V)
    if V.has_running:
        if has(call, FINISH):
            _update_from(call, group, valid, count, mean, variance)


@triton.jit
def _update_from_blocks(call, V: tl.constexpr):
    weight, first = call.momentum, index(tl.program_id(0), V) * MERGE_COLUMNS
    if weight < 0:
        weight = 1 / (tl.load(call.counter).to(tl.float64) + 1)
    for start in range(first, call.groups, index(tl.num_programs(0), V) * MERGE_COLUMNS):
        group, zero = start + tl.arange(0, MERGE_COLUMNS), tl.zeros((MERGE_COLUMNS,), tl.float64)
        valid, count, pivot, offset, variance = group < call.groups, zero, zero, zero, zero
        for top in range(0, call.blocks, MERGE_ROWS):
            block = top + tl.arange(0, MERGE_ROWS)[:, None]
            statistic, present = block * call.groups + group[None, :], (block < call.blocks) & valid[None, :]
            counts = count_of(call, statistic, present, V)
            means, variances = stored_moments(call, statistic, present)
            if has(call, AVERAGED):
                count += tl.sum((counts > 1).to(tl.float64), 0)
                offset += tl.sum(tl.where(counts > 1, means, 0), 0)
                variance += tl.sum(tl.where(counts > 1, variances * counts / tl.maximum(counts - 1, 1), 0), 0)
            else:
                joined = join(Moments(count, pivot, offset, variance), Moments(counts, means, counts * 0, variances))
                count, pivot, offset, variance = joined.count, joined.pivot, joined.offset, joined.variance
        usable = valid & (count > tl.where(has(call, AVERAGED), 0, 1))
        unbiased = tl.where(has(call, UNBIASED), count / tl.maximum(count - 1, 1), 1)
        mean = tl.where(has(call, AVERAGED), offset / tl.maximum(count, 1), pivot + offset)
        variance *= tl.where(has(call, AVERAGED), 1 / tl.maximum(count, 1), unbiased)
        blend(call, group, usable, mean, variance, weight)
        if start == 0:
            count_batch(call, usable)


@triton.jit
def _sum_lines(call, start, number, lines, copies, line_stride, channel, V: tl.constexpr):
    """Adds up the `lines` of set `number`, each of which holds `copies` of the channels."""
    channels = call.groups * call.members
    total = real(tl.zeros((SUM_ROWS, SUM_COLUMNS), tl.int32), V)
    for top in range(0, lines * copies, SUM_ROWS):
        part = top + tl.arange(0, SUM_ROWS)[:, None]
        line = (number * lines + part // copies).to(tl.int64)
        present = (part < lines * copies) & (channel < channels)[None, :]
        total += tl.load(start + line * line_stride + part % copies * channels + channel[None, :], present, 0.0)
    return tl.sum(total, 0)


@triton.jit
def sum_parameter_gradients(call, lines, copies, line_stride, plane, slopes, slope_lines, V: tl.constexpr):
    """Beta's and gamma's from the first two planes of the partials, and a learned slope's from `slopes`."""
    program, channels = index(tl.program_id(0), V), call.groups * call.members
    number = program // tl.cdiv(channels, SUM_COLUMNS)
    channel = program % tl.cdiv(channels, SUM_COLUMNS) * SUM_COLUMNS + tl.arange(0, SUM_COLUMNS)
    dbeta = _sum_lines(call, call.partials, number, lines, copies, line_stride, channel, V)
    dgamma = _sum_lines(call, call.partials + plane, number, lines, copies, line_stride, channel, V)
    store_parameter_gradients(call, number * channels + channel, channel < channels, dbeta, dgamma)
    if V.activation == "prelu":
        dslope = _sum_lines(call, slopes, number, slope_lines, copies, call.channels, channel, V)
        store_slope_gradient(call, number * channels + channel, channel < channels, dslope)


@triton.jit
def finish(call, V: tl.constexpr):
    """The running statistics, or the parameters' gradients, where they need more than one unit's results."""
    if V.backward:
        lines, stride, slopes = call.set_blocks, call.splits.to(tl.int64) * call.channels, slope_sums(call, 0, 0, 0)
        sum_parameter_gradients(call, lines, call.fold, stride, stride * call.blocks, slopes, lines * call.splits, V)
    else:
        _update_from_blocks(call, V)
