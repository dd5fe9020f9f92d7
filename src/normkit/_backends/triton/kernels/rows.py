"""The steps where gamma runs along the reduced axis. A tile is `V.positions` rows by `V.channels` columns.

With `V.whole_rows` a tile spans its rows, and each pass reads memory once.
"""

import triton
import triton.language as tl

from normkit._backends.triton.kernels.call import FINISH, has, index, multiple, real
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
    MERGE_COLUMNS,
    count_of,
    gradient_line,
    parameters,
    standardizer,
    store_moments,
    store_parameter_gradients,
    stored_moments,
    sum_parameter_gradients,
)


@triton.jit
def _columns(call, start, V: tl.constexpr):
    column = (start // V.channels * V.channels + tl.arange(0, V.channels))[None, :]
    return column, column < multiple(call.channels, V)


@triton.jit
def _place(call, row, start, V: tl.constexpr):
    column, valid = _columns(call, start, V)
    byte = (start // 8 + tl.arange(0, V.channels // 8))[None, :]
    inside, bytes_inside = (row < call.blocks) & valid, (row < call.blocks) & (byte * 8 < call.channels)
    offsets = row * multiple(call.channels, V) + column
    return Place(offsets, inside, inside, row * tl.cdiv(call.channels, 8) + byte, bytes_inside)


@triton.jit
def _find_moments(call, row, V: tl.constexpr):
    zero = index(tl.zeros((), tl.int32), V)
    pivot = real(tl.load(call.x + row * call.channels, (row < call.blocks) & V.centred, 0.0), V)
    if V.whole_rows:
        place = _place(call, row, zero, V)
        distance = tl.where(place.inside, read(call.x, place, V) - pivot, 0)
        mean = tl.zeros_like(pivot)
        if V.centred:
            mean = tl.sum(distance, 1, keep_dims=True) / real(call.channels, V)
            distance = tl.where(place.inside, distance - mean, 0)
        m2 = tl.sum(distance * distance, 1, keep_dims=True)
    else:
        counts = real(tl.full((1, V.channels), 0, tl.int32), V)
        means = counts + tl.zeros_like(pivot)
        squares = means
        for start in range(zero, call.channels, V.channels):
            _column, keep = _columns(call, start, V)
            counts, means, squares = add_moments(
                call, _place(call, row, start, V), pivot, keep, counts, means, squares, V
            )
        count, mean, m2 = merge_lanes(counts, means, squares, 1)
        if not V.centred:
            mean, m2 = tl.zeros_like(mean), m2 + count * mean * mean
    return pivot.to(tl.float64) + mean.to(tl.float64), (m2 / real(call.channels, V)).to(tl.float64)


@triton.jit
def forward(call, V: tl.constexpr):
    row = (index(tl.program_id(0), V) * V.positions + tl.arange(0, V.positions))[:, None]
    mean, variance = _find_moments(call, row, V)
    store_moments(call, row, row < call.blocks, mean, variance)
    centre, scale, shift = standardizer(call, row, row < call.blocks, mean, variance, V)
    for start in range(0, call.channels, V.channels):
        column, valid = _columns(call, start, V)
        gamma, beta = parameters(call, column, valid, V)
        z_scale, z_shift = with_affine(scale, shift, gamma, beta)
        write_output(call, _place(call, row, start, V), centre, z_scale, z_shift, V)


@triton.jit
def sum_long_rows(call, V: tl.constexpr):
    """The two gradient sums of rows that no tile spans."""
    row = (index(tl.program_id(0), V) * V.positions + tl.arange(0, V.positions))[:, None]
    mean, variance = stored_moments(call, row, row < call.blocks)
    centre, scale, shift = standardizer(call, row, row < call.blocks, mean, variance, V)
    plain = real(tl.full((V.positions, V.channels), 0, tl.int32), V)
    products = plain
    for start in range(0, call.channels, V.channels):
        column, valid = _columns(call, start, V)
        gamma, beta = parameters(call, column, valid, V)
        z_scale, z_shift = with_affine(scale, shift, gamma, beta)
        dz, centred = read_gradient(call, _place(call, row, start, V), centre, z_scale, z_shift, V)
        plain += dz * gamma
        products += dz * gamma * centred
    tl.store(call.partials + 2 * row, tl.sum(plain, 1, keep_dims=True), row < call.blocks)
    tl.store(call.partials + 2 * row + 1, tl.sum(products, 1, keep_dims=True), row < call.blocks)


@triton.jit
def backward(call, V: tl.constexpr):
    """Each program takes a share of whole rows, or one strip of all long rows."""
    program = index(tl.program_id(0), V)
    split, start = program % call.splits, program // call.splits * V.channels
    column, valid = _columns(call, start, V)
    gamma, beta = parameters(call, column, valid, V)
    dbeta = real(tl.full((V.positions, V.channels), 0, tl.int32), V)
    dgamma = dbeta
    end = tl.minimum((split + 1) * call.share, call.blocks)
    for top in tl.range(split * call.share, end, V.positions, num_stages=V.stages):
        row = (top + tl.arange(0, V.positions))[:, None]
        present, place = row < call.blocks, _place(call, row, start, V)
        mean, variance = stored_moments(call, row, present)
        centre, scale, shift = standardizer(call, row, present, mean, variance, V)
        z_scale, z_shift = with_affine(scale, shift, gamma, beta)
        dz, centred = read_gradient(call, place, centre, z_scale, z_shift, V)
        if V.whole_rows:
            plain, products = (tl.sum(dz * gamma, 1, keep_dims=True), tl.sum(dz * gamma * centred, 1, keep_dims=True))
        else:
            plain = tl.load(call.partials + 2 * row, present, 0.0)
            products = tl.load(call.partials + 2 * row + 1, present, 0.0)
        count = count_of(call, row, present, V)
        slope, intercept = gradient_line(call, count, mean, variance, scale, plain, products, V)
        write_gradient(call, place, dz, centred, z_scale, slope, intercept, V)
        if V.centred:
            dbeta += dz
        if V.has_gamma:
            dgamma += dz * (centred * scale + shift)
    dbetas, dgammas = tl.sum(dbeta, 0, keep_dims=True), tl.sum(dgamma, 0, keep_dims=True)
    if call.splits == 1:
        store_parameter_gradients(call, column, valid, dbetas, dgammas)
    elif has(call, FINISH):
        tl.store(call.partials + split * call.channels + column, dbetas, valid)
        tl.store(call.partials + (call.splits + split) * call.channels + column, dgammas, valid)


@triton.jit
def finish(call, V: tl.constexpr):
    first = index(tl.program_id(0), V) * MERGE_COLUMNS
    sum_parameter_gradients(call, call.splits, first, call.channels, call.finishers * MERGE_COLUMNS, V)
