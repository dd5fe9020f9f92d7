"""The work done once per statistic or channel. `statistic` and `channel` are tensors of indices.

float64 is used here alone, as many cards run it 64 times slower. After the float64 planes lies a table in the
type of the arithmetic, and that is all that the programs which stream data read.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from normkit._backends.triton.kernels.call import (
    COUNTS_BATCHES,
    RENORM,
    SINGLE_USES_RUNNING,
    WANTS_DBETA,
    WANTS_DGAMMA,
    WANTS_DSLOPE,
    has,
    real,
)
from normkit._core import layout

MEAN, VARIANCE, COUNT, GAIN, OFFSET = (
    tl.constexpr(plane) for plane in (layout.MEAN, layout.VARIANCE, layout.COUNT, layout.GAIN, layout.OFFSET)
)
# Planes of the table. x_hat = (x - CENTRE) * SCALE + SHIFT, where CENTRE + REST is the mean.
# WEIGHT is -SCALE / count, or 0 where no gradient flows through the statistics.
CENTRE, SCALE, SHIFT, REST, WEIGHT, INVERSE_SPREAD = (tl.constexpr(plane) for plane in range(6))
TABLE_PLANES = 6


class Moments(NamedTuple):
    """The mean is pivot + offset, which keeps its digits in float32."""

    count: Any
    pivot: Any
    offset: Any
    variance: Any


@triton.jit
def plane_of(call, plane):
    return call.statistics.to(tl.pointer_type(tl.float64)) + call.blocks.to(tl.int64) * call.groups * plane


@triton.jit
def table_of(call, plane, V: tl.constexpr):
    start = plane_of(call, 5 if V.extended else 2).to(call.partials.dtype)
    return start + call.blocks.to(tl.int64) * call.groups * plane


@triton.jit
def count_of(call, statistic, valid, V: tl.constexpr):
    if V.extended:
        return tl.load(plane_of(call, COUNT) + statistic, valid, 0.0)
    else:
        rows = call.rows + tl.where(statistic >= (call.blocks - 1) * call.groups, call.extra_rows, 0)
        return tl.where(valid, (rows.to(tl.int64) * call.fold * call.members * call.span).to(tl.float64), 0)


@triton.jit
def parameters(call, channel, valid, V: tl.constexpr):
    """Gamma, beta and the negative slope. Where there are sets, `channel` counts through them all."""
    beta = real(tl.zeros_like(channel), V)
    gamma = beta + 1
    if V.has_gamma:
        gamma = real(tl.load(call.gamma + channel, valid, 0.0), V)
    if V.has_beta:
        beta = real(tl.load(call.beta + channel, valid, 0.0), V)
    leak = call.negative_slope
    if V.activation == "prelu":
        leak = real(tl.load(call.slope + channel, valid, 0.0), V)
    return gamma, beta, leak


@triton.jit
def running_moments(call, group, valid):
    """In the type that they are stored in."""
    return tl.load(call.running_mean + group, valid, 0.0), tl.load(call.running_var + group, valid, 1.0)


@triton.jit
def store_moments(call, statistic, valid, mean, variance):
    tl.store(plane_of(call, MEAN) + statistic, mean, valid)
    tl.store(plane_of(call, VARIANCE) + statistic, variance, valid)


@triton.jit
def stored_moments(call, statistic, valid):
    mean = tl.load(plane_of(call, MEAN) + statistic, valid, 0.0)
    return mean, tl.load(plane_of(call, VARIANCE) + statistic, valid, 1.0)


@triton.jit
def standardizer(call, mean, variance, V: tl.constexpr):
    """The centre, the rest of the mean, and 1 / std."""
    centre = real(mean, V)
    rest = tl.zeros_like(centre)
    if mean.dtype == tl.float64:
        rest = real(mean - centre.to(tl.float64), V)
    return centre, rest, 1 / tl.sqrt(real(variance, V) + call.eps)


@triton.jit
def store_standardizer(call, statistic, valid, centre, scale, shift, V: tl.constexpr):
    tl.store(table_of(call, CENTRE, V) + statistic, centre, valid)
    tl.store(table_of(call, SCALE, V) + statistic, scale, valid)
    tl.store(table_of(call, SHIFT, V) + statistic, shift, valid)


@triton.jit
def stored_standardizer(call, statistic, valid, V: tl.constexpr):
    centre = tl.load(table_of(call, CENTRE, V) + statistic, valid, 0.0)
    scale = tl.load(table_of(call, SCALE, V) + statistic, valid, 0.0)
    return centre, scale, tl.load(table_of(call, SHIFT, V) + statistic, valid, 0.0)


@triton.jit
def _correct(call, statistic, valid, single, mean, variance, V: tl.constexpr):
    """Renorm's r and d. Unclipped, they give the running statistics, which a single value uses."""
    gain, offset = tl.zeros_like(mean) + 1, tl.zeros_like(mean)
    if V.has_running:
        running_mean, running_var = running_moments(call, statistic % call.groups, valid)
        running_std = tl.sqrt(_double(running_var) + call.eps)
        r, d = tl.sqrt(variance + call.eps) / running_std, (mean - _double(running_mean)) / running_std
        if has(call, RENORM):
            gain = tl.where(r < 1 / call.r_max, 1 / call.r_max, tl.where(r > call.r_max, call.r_max, r))
            offset = tl.where(d < -call.d_max, -call.d_max, tl.where(d > call.d_max, call.d_max, d))
        gain, offset = tl.where(single, r, gain), tl.where(single, d, offset)
    tl.store(plane_of(call, GAIN) + statistic, gain, valid)
    tl.store(plane_of(call, OFFSET) + statistic, offset, valid)
    return real(gain, V), real(offset, V)


@triton.jit
def publish(call, statistic, valid, count, mean, variance, V: tl.constexpr):
    """Fills the table from the batch's moments, which are in float64."""
    centre, rest, inverse_std = standardizer(call, mean, variance, V)
    scale, offset, single = inverse_std, tl.zeros_like(centre), has(call, SINGLE_USES_RUNNING) & (count == 1)
    if V.extended:
        gain, offset = _correct(call, statistic, valid, single, mean, variance, V)
        scale *= gain
    store_standardizer(call, statistic, valid, centre, scale, offset - rest * scale, V)
    constant = (count == 0) | single
    tl.store(table_of(call, REST, V) + statistic, rest, valid)
    tl.store(
        table_of(call, WEIGHT, V) + statistic, tl.where(constant, 0, -scale / tl.maximum(real(count, V), 1)), valid
    )
    tl.store(table_of(call, INVERSE_SPREAD, V) + statistic, tl.where(constant, 0, inverse_std * inverse_std), valid)


@triton.jit
def gradient_line(rest, weight, inverse_spread, plain, products, V: tl.constexpr):
    """The slope and intercept of dx in x - centre, from sum(gamma dz) and sum(gamma dz (x - centre))."""
    if V.centred:
        slope = weight * (products - rest * plain) * inverse_spread
        return slope, weight * plain - rest * slope
    else:
        return weight * products * inverse_spread, tl.zeros_like(products)


@triton.jit
def join(joined, sets):
    """Adds the sets listed on axis 0 to the one so far (Chan, Golub and LeVeque's update)."""
    count, present = joined.count + tl.sum(sets.count, 0), sets.count > 0
    # Around one of the pivots, so that equal means give exactly that mean.
    largest = tl.max(tl.where(present, sets.pivot, -float("inf")), 0)
    pivot = tl.where(joined.count > 0, joined.pivot, tl.where(count > 0, largest, 0))
    share, shares = joined.count / tl.maximum(count, 1), sets.count * (1 / tl.maximum(count, 1))[None, :]
    offsets = tl.where(present, (sets.pivot - pivot[None, :]) + sets.offset, 0)
    offset = share * joined.offset + tl.sum(shares * offsets, 0)
    steps, step = offsets - offset[None, :], joined.offset - offset
    variance = tl.sum(tl.where(present, shares * (sets.variance + steps * steps), 0), 0)
    return Moments(count, pivot, offset, variance + tl.where(share > 0, share * (joined.variance + step * step), 0))


@triton.jit
def blend(call, group, usable, mean, variance, weight):
    """Updates the running statistics of the `usable` channels."""
    old_mean, old_variance = running_moments(call, group, usable)
    tl.debug_barrier()  # several threads hold each value, and all must read before one writes
    mean = _as_stored(call.running_mean, (1 - weight) * _double(old_mean) + weight * mean)
    variance = _as_stored(call.running_var, (1 - weight) * _double(old_variance) + weight * variance)
    finite = (tl.abs(_double(mean)) < float("inf")) & (_double(variance) < float("inf"))
    tl.store(call.running_mean + group, mean, usable & finite)
    tl.store(call.running_var + group, variance, usable & finite)


@triton.jit
def count_batch(call, usable):
    if has(call, COUNTS_BATCHES) & (tl.max(usable.to(tl.int32), 0) > 0):
        tl.atomic_add(call.counter, 1)


@triton.jit
def _double(values):
    if values.dtype != tl.float64:
        values = values.to(tl.float32).to(tl.float64)
    return values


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
def store_slope_gradient(call, channel, valid, dslope):
    if has(call, WANTS_DSLOPE):
        tl.store(call.dslope + channel, _as_stored(call.dslope, dslope), valid)
