"""The work done once per statistic or channel. `statistic` and `channel` are tensors of indices."""

import triton
import triton.language as tl

from normkit._backends.triton.kernels.call import (
    AVERAGED,
    COUNTS_BATCHES,
    RENORM,
    SINGLE_USES_RUNNING,
    UNBIASED,
    WANTS_DBETA,
    WANTS_DGAMMA,
    has,
    real,
)
from normkit._core import layout

MEAN, VARIANCE, COUNT, GAIN, OFFSET = (
    tl.constexpr(plane) for plane in (layout.MEAN, layout.VARIANCE, layout.COUNT, layout.GAIN, layout.OFFSET)
)
# The tile in which partial results are merged.
MERGE_ROWS, MERGE_COLUMNS = tl.constexpr(16), tl.constexpr(64)


@triton.jit
def plane_of(call, plane):
    return call.statistics + call.blocks.to(tl.int64) * call.groups * plane


@triton.jit
def count_of(call, statistic, valid, V: tl.constexpr):
    if V.extended:
        return tl.load(plane_of(call, COUNT) + statistic, valid, 0.0)
    else:
        rows = call.rows + tl.where(statistic >= (call.blocks - 1) * call.groups, call.extra_rows, 0)
        return tl.where(valid, (rows * call.members * call.span).to(tl.float64), 0)


@triton.jit
def parameters(call, channel, valid, V: tl.constexpr):
    beta = real(tl.zeros_like(channel), V)
    gamma = beta + 1
    if V.has_gamma:
        gamma = real(tl.load(call.gamma + channel, valid, 0.0), V)
    if V.has_beta:
        beta = real(tl.load(call.beta + channel, valid, 0.0), V)
    return gamma, beta


@triton.jit
def running_moments(call, group, valid):
    mean, variance = tl.load(call.running_mean + group, valid, 0.0), tl.load(call.running_var + group, valid, 1.0)
    return mean.to(tl.float64), variance.to(tl.float64)


@triton.jit
def store_moments(call, statistic, valid, mean, variance):
    tl.store(plane_of(call, MEAN) + statistic, mean, valid)
    tl.store(plane_of(call, VARIANCE) + statistic, variance, valid)


@triton.jit
def stored_moments(call, statistic, valid):
    mean = tl.load(plane_of(call, MEAN) + statistic, valid, 0.0)
    return mean, tl.load(plane_of(call, VARIANCE) + statistic, valid, 1.0)


@triton.jit
def correct(call, statistic, valid, count, mean, variance, V: tl.constexpr):
    """Renorm's r and d. Unclipped, they give the running statistics, which a single value uses."""
    gain, offset = tl.zeros_like(mean) + 1, tl.zeros_like(mean)
    if V.has_running:
        running_mean, running_var = running_moments(call, statistic % call.groups, valid)
        running_std = tl.sqrt(running_var + call.eps)
        r, d = tl.sqrt(variance + call.eps) / running_std, (mean - running_mean) / running_std
        if has(call, RENORM):
            gain = tl.where(r < 1 / call.r_max, 1 / call.r_max, tl.where(r > call.r_max, call.r_max, r))
            offset = tl.where(d < -call.d_max, -call.d_max, tl.where(d > call.d_max, call.d_max, d))
        single = has(call, SINGLE_USES_RUNNING) & (count == 1)
        gain, offset = tl.where(single, r, gain), tl.where(single, d, offset)
    tl.store(plane_of(call, GAIN) + statistic, gain, valid)
    tl.store(plane_of(call, OFFSET) + statistic, offset, valid)


@triton.jit
def standardizer(call, statistic, valid, mean, variance, V: tl.constexpr):
    """(centre, scale, shift) with x_hat = (x - centre) * scale + shift.

    The centre is the mean rounded to the type of the arithmetic. The shift restores the rest.
    """
    centre = real(mean, V)
    scale = 1 / tl.sqrt(real(variance, V) + real(call.eps, V))
    offset = tl.zeros_like(centre)
    if V.extended and not V.from_running:
        scale *= real(tl.load(plane_of(call, GAIN) + statistic, valid, 1.0), V)
        offset = real(tl.load(plane_of(call, OFFSET) + statistic, valid, 0.0), V)
    return centre, scale, tl.fma(real(centre.to(tl.float64) - mean, V), scale, offset)


@triton.jit
def gradient_line(call, count, mean, variance, scale, plain, products, V: tl.constexpr):
    """The slope and intercept of dx in x - centre, from sum(gamma dz) and sum(gamma dz (x - centre))."""
    rest = real(mean - real(mean, V).to(tl.float64), V)
    constant = (count == 0) | (has(call, SINGLE_USES_RUNNING) & (count == 1))
    weight = -scale / tl.maximum(real(count, V), 1)
    slope = weight * (products - rest * plain) / (real(variance, V) + real(call.eps, V))
    intercept = tl.zeros_like(slope)
    if V.centred:
        intercept = weight * plain - rest * slope
    return tl.where(constant, 0, slope), tl.where(constant, 0, intercept)


@triton.jit
def join(count, mean, m2, counts, means, m2s):
    """Add the sets listed on axis 0 to the one so far (Chan, Golub and LeVeque's update)."""
    total = count + tl.sum(counts, 0)
    # Around one of the means, so that equal means give exactly that mean.
    largest = tl.max(tl.where(counts > 0, means, -float("inf")), 0)
    pivot = tl.where(count > 0, mean, tl.where(total > 0, largest, 0))
    joined = pivot + tl.sum(tl.where(counts > 0, counts * (means - pivot[None, :]), 0), 0) / tl.maximum(total, 1)
    spread = tl.where(counts > 0, m2s + counts * (means - joined[None, :]) * (means - joined[None, :]), 0)
    return total, joined, m2 + count * (mean - joined) * (mean - joined) + tl.sum(spread, 0)


@triton.jit
def update_running(call, first, end, stride, counts_batch, V: tl.constexpr):
    """For the channels from `first` to `end`, in tiles `stride` apart."""
    weight = call.momentum
    if weight < 0:
        weight = 1 / (tl.load(call.counter).to(tl.float64) + 1)
    informative = first < 0
    for start in range(first, end, stride):
        group = start + tl.arange(0, MERGE_COLUMNS)
        valid = group < end
        count = tl.zeros((MERGE_COLUMNS,), tl.float64)
        mean, m2 = count, count
        for top in range(0, call.blocks, MERGE_ROWS):
            block = top + tl.arange(0, MERGE_ROWS)[:, None]
            statistic, present = block * call.groups + group[None, :], (block < call.blocks) & valid[None, :]
            counts = count_of(call, statistic, present, V)
            means, variances = stored_moments(call, statistic, present)
            if has(call, AVERAGED):
                count += tl.sum((counts > 1).to(tl.float64), 0)
                mean += tl.sum(tl.where(counts > 1, means, 0), 0)
                m2 += tl.sum(tl.where(counts > 1, variances * counts / tl.maximum(counts - 1, 1), 0), 0)
            else:
                count, mean, m2 = join(count, mean, m2, counts, means, variances * counts)
        usable = count > tl.where(has(call, AVERAGED), 0, 1)
        mean = tl.where(has(call, AVERAGED), mean / tl.maximum(count, 1), mean)
        variance = m2 / tl.maximum(count - tl.where(has(call, UNBIASED) & ~has(call, AVERAGED), 1, 0), 1)
        old_mean, old_variance = running_moments(call, group, valid)
        tl.debug_barrier()  # several threads hold each value, and all must read before one writes
        mean = _as_stored(call.running_mean, (1 - weight) * old_mean + weight * mean)
        variance = _as_stored(call.running_var, (1 - weight) * old_variance + weight * variance)
        finite = (tl.abs(mean.to(tl.float64)) < float("inf")) & (variance.to(tl.float64) < float("inf"))
        tl.store(call.running_mean + group, mean, valid & usable & finite)
        tl.store(call.running_var + group, variance, valid & usable & finite)
        informative = tl.max((valid & usable).to(tl.int32), 0) > 0
    if counts_batch & informative & has(call, COUNTS_BATCHES):
        tl.atomic_add(call.counter, 1)


@triton.jit
def _as_stored(pointer, values):
    if pointer.dtype.element_ty != tl.float64:
        values = values.to(tl.float32).to(pointer.dtype.element_ty)
    return values


@triton.jit
def store_parameter_gradients(call, channel, valid, dbeta, dgamma):
    if has(call, WANTS_DBETA):
        tl.store(call.dbeta + channel, _as_stored(call.dbeta, dbeta), valid)
    if has(call, WANTS_DGAMMA):
        tl.store(call.dgamma + channel, _as_stored(call.dgamma, dgamma), valid)


@triton.jit
def sum_parameter_gradients(call, lines, first, end, stride, V: tl.constexpr):
    """Add up the first two planes of the partials, each of `lines` lines of channels, in a fixed order."""
    plane = lines.to(tl.int64) * call.channels
    for start in range(first, end, stride):
        channel = start + tl.arange(0, MERGE_COLUMNS)
        dbeta = tl.zeros((MERGE_ROWS, MERGE_COLUMNS), tl.float64)
        dgamma = dbeta
        for top in range(0, lines, MERGE_ROWS):
            line = top + tl.arange(0, MERGE_ROWS)[:, None]
            addresses = call.partials + line.to(tl.int64) * call.channels + channel[None, :]
            present = (line < lines) & (channel < end)[None, :]
            dbeta += tl.load(addresses, present, 0.0).to(tl.float64)
            dgamma += tl.load(addresses + plane, present, 0.0).to(tl.float64)
        store_parameter_gradients(call, channel, channel < end, tl.sum(dbeta, 0), tl.sum(dgamma, 0))
