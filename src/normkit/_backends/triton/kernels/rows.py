"""The steps where gamma runs along the reduced axis. A tile is `V.positions` rows by `V.channels` columns.

Where `V.chunks` tiles side by side span their rows, each pass reads memory once. Longer rows have no chunks.
The statistics are three planes in the type of the arithmetic: the centre, the rest of the mean, and 1 / std.
"""

import triton
import triton.language as tl

from normkit._backends.triton.kernels.call import FINISH, HAS_BITS, has, index, multiple, only_if, real
from normkit._backends.triton.kernels.elements import (
    Place,
    before_activation,
    finish_output,
    read,
    read_gradient,
    with_affine,
    write_gradient,
    write_output,
)
from normkit._backends.triton.kernels.merging import sum_parameter_gradients
from normkit._backends.triton.kernels.statistics import gradient_line, parameters, store_parameter_gradients

ROW_PLANES = 3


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
    return Place(
        offsets, inside, inside, row * tl.cdiv(call.channels, 8) + byte, only_if(has(call, HAS_BITS), bytes_inside)
    )


@triton.jit
def _plane(call, plane, row):
    return call.statistics.to(call.partials.dtype) + call.blocks.to(tl.int64) * plane + row


@triton.jit
def _standardizer(call, row, V: tl.constexpr):
    scale = tl.load(_plane(call, 2, row), row < call.blocks, 0.0)
    centre, rest = tl.zeros_like(scale), tl.zeros_like(scale)
    if V.centred:
        centre = tl.load(_plane(call, 0, row), row < call.blocks, 0.0)
        rest = tl.load(_plane(call, 1, row), row < call.blocks, 0.0)
    return centre, rest, scale


@triton.jit
def _parameters(call, start, V: tl.constexpr):
    """Loaded for each row of the tile, or the compiler would pass them between threads through shared memory."""
    column, valid = _columns(call, start, V)
    return parameters(call, tl.broadcast_to(column, (V.positions, V.channels)), valid, V)


@triton.jit
def _affine(call, start, rest, scale, V: tl.constexpr):
    """Gamma, and z's coefficients in x - centre."""
    gamma, beta = _parameters(call, start, V)
    if V.centred:
        z_scale, z_shift = with_affine(scale, -rest * scale, gamma, beta)
    else:
        z_scale, z_shift = scale * gamma, beta
    return gamma, z_scale, z_shift


@triton.jit
def _moments_of_whole_rows(call, row, pivot, V: tl.constexpr):
    """The mean less the pivot, and the variance."""
    distances, offset = (), tl.zeros_like(pivot)
    total = real(tl.zeros((V.positions, V.channels), tl.int32), V)
    squares = total
    for chunk in tl.static_range(V.chunks):
        place = _place(call, row, chunk * V.channels, V)
        distances += (
            tl.where(place.inside, read(call.x, place, V) - pivot, 0) if V.centred else read(call.x, place, V),
        )
        total += distances[chunk]
    if V.centred:
        offset = tl.sum(total, 1, keep_dims=True) / real(call.channels, V)
    for chunk in tl.static_range(V.chunks):
        distance = distances[chunk]
        if V.centred:
            distance = tl.where(_columns(call, chunk * V.channels, V)[1], distance - offset, 0)
        squares += distance * distance
    return offset, tl.sum(squares, 1, keep_dims=True) / real(call.channels, V)


@triton.jit
def _moments_of_long_rows(call, row, pivot, V: tl.constexpr):
    """The same, by Welford's update in every lane."""
    counts = real(tl.full((1, V.channels), 0, tl.int32), V)
    means = counts + tl.zeros_like(pivot)
    squares = means
    for start in range(0, call.channels, V.channels):
        _column, keep = _columns(call, start, V)
        distance = tl.where(keep, read(call.x, _place(call, row, start, V), V) - pivot, means)
        counts += real(keep, V)
        step = distance - means
        if V.centred:
            means += step * (1 / tl.maximum(counts, 1))
        squares += step * (distance - means)
    offset = tl.sum(counts * means, 1, keep_dims=True) / real(call.channels, V)
    squares += counts * (means - offset) * (means - offset)
    return offset, tl.sum(squares, 1, keep_dims=True) / real(call.channels, V)


@triton.jit
def forward(call, V: tl.constexpr):
    row = (index(tl.program_id(0), V) * V.positions + tl.arange(0, V.positions))[:, None]
    pivot = real(tl.load(call.x + row * call.channels, (row < call.blocks) & V.centred, 0.0), V)
    if V.chunks > 0:
        offset, variance = _moments_of_whole_rows(call, row, pivot, V)
    else:
        offset, variance = _moments_of_long_rows(call, row, pivot, V)
    centre, scale = pivot + offset, 1 / tl.sqrt(variance + call.eps)
    rest = (pivot - centre) + offset
    if V.chunks > 0:
        # Before any store, so that the compiler keeps x in registers.
        values = ()
        for chunk in tl.static_range(V.chunks):
            values += (read(call.x, _place(call, row, chunk * V.channels, V), V),)
        for chunk in tl.static_range(V.chunks):
            _gamma, z_scale, z_shift = _affine(call, chunk * V.channels, rest, scale, V)
            place = _place(call, row, chunk * V.channels, V)
            finish_output(call, place, before_activation(call, place, values[chunk] - centre, z_scale, z_shift, V), V)
    else:
        for start in range(0, call.channels, V.channels):
            _gamma, z_scale, z_shift = _affine(call, start, rest, scale, V)
            write_output(call, _place(call, row, start, V), centre, z_scale, z_shift, V)
    tl.store(_plane(call, 2, row), scale, row < call.blocks)
    if V.centred:
        tl.store(_plane(call, 0, row), centre, row < call.blocks)
        tl.store(_plane(call, 1, row), rest, row < call.blocks)


@triton.jit
def sum_long_rows(call, V: tl.constexpr):
    """The two gradient sums of rows that no tiles span."""
    row = (index(tl.program_id(0), V) * V.positions + tl.arange(0, V.positions))[:, None]
    centre, rest, scale = _standardizer(call, row, V)
    plain = real(tl.full((V.positions, V.channels), 0, tl.int32), V)
    products = plain
    for start in range(0, call.channels, V.channels):
        gamma, z_scale, z_shift = _affine(call, start, rest, scale, V)
        dz, centred = read_gradient(call, _place(call, row, start, V), centre, z_scale, z_shift, V)
        plain += dz * gamma
        products += dz * gamma * centred
    tl.store(call.partials + 2 * row, tl.sum(plain, 1, keep_dims=True), row < call.blocks)
    tl.store(call.partials + 2 * row + 1, tl.sum(products, 1, keep_dims=True), row < call.blocks)


@triton.jit
def backward(call, V: tl.constexpr):
    """Each program takes a share of whole rows, or one strip of all long rows."""
    CHUNKS: tl.constexpr = max(V.chunks, 1)
    program = index(tl.program_id(0), V)
    split, first = program % call.splits, program // call.splits * V.channels
    zeros = real(tl.full((V.positions, V.channels), 0, tl.int32), V)
    gammas, betas, dbetas, dgammas = (), (), (), ()
    for chunk in tl.static_range(CHUNKS):
        gamma, beta = _parameters(call, first + chunk * V.channels, V)
        gammas, betas, dbetas, dgammas = gammas + (gamma,), betas + (beta,), dbetas + (zeros,), dgammas + (zeros,)
    end = tl.minimum((split + 1) * call.share, call.blocks)
    for top in tl.range(split * call.share, end, V.positions, num_stages=V.stages):
        row = (top + tl.arange(0, V.positions))[:, None]
        centre, rest, scale = _standardizer(call, row, V)
        shift, plain, products = -rest * scale, zeros, zeros
        dzs, centreds, new_dbetas, new_dgammas = (), (), (), ()
        for chunk in tl.static_range(CHUNKS):
            z_scale, z_shift = with_affine(scale, shift, gammas[chunk], betas[chunk])
            if not V.centred:
                z_shift = betas[chunk]
            dz, centred = read_gradient(
                call, _place(call, row, first + chunk * V.channels, V), centre, z_scale, z_shift, V
            )
            dzs, centreds = dzs + (dz,), centreds + (centred,)
            plain += dz * gammas[chunk]
            products += dz * gammas[chunk] * centred
            new_dbetas += (dbetas[chunk] + dz if V.centred else zeros,)
            new_dgammas += (dgammas[chunk] + dz * (centred * scale + shift if V.centred else centred * scale),)
        dbetas, dgammas = new_dbetas, new_dgammas
        if V.chunks > 0:
            row_plain, row_products = tl.sum(plain, 1, keep_dims=True), tl.sum(products, 1, keep_dims=True)
        else:
            row_plain = tl.load(call.partials + 2 * row, row < call.blocks, 0.0)
            row_products = tl.load(call.partials + 2 * row + 1, row < call.blocks, 0.0)
        weight = -scale * (1 / real(call.channels, V))
        slope, intercept = gradient_line(rest, weight, scale * scale, row_plain, row_products, V)
        for chunk in tl.static_range(CHUNKS):
            place = _place(call, row, first + chunk * V.channels, V)
            write_gradient(call, place, dzs[chunk], centreds[chunk], scale * gammas[chunk], slope, intercept, V)
    for chunk in tl.static_range(CHUNKS):
        column, valid = _columns(call, first + chunk * V.channels, V)
        dbeta, dgamma = tl.sum(dbetas[chunk], 0, keep_dims=True), tl.sum(dgammas[chunk], 0, keep_dims=True)
        if call.splits == 1:
            store_parameter_gradients(call, column, valid, dbeta, dgamma)
        elif has(call, FINISH):
            tl.store(call.partials + split * call.channels + column, dbeta, valid)
            tl.store(call.partials + (call.splits + split) * call.channels + column, dgamma, valid)


@triton.jit
def finish(call, V: tl.constexpr):
    sum_parameter_gradients(call, call.splits, 1, call.channels, call.splits * call.channels, V)
