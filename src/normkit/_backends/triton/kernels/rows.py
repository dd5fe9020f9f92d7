"""The steps where gamma runs along the reduced axis. A tile is `V.positions` rows by `V.channels` columns.

Where `V.chunks` tiles side by side span their rows, each pass reads memory once. Longer rows have no chunks.
The statistics are three planes in the type of the arithmetic: the centre, the rest of the mean, and 1 / std.
"""

import triton
import triton.language as tl

from normkit._backends.triton.kernels.call import FINISH, HAS_BITS, has, index, multiple, only_if, real
from normkit._backends.triton.kernels.elements import (
    Place,
    read_gradient,
    read_input,
    with_affine,
    write_gradient,
    write_output,
)
from normkit._backends.triton.kernels.merging import sum_parameter_gradients
from normkit._backends.triton.kernels.statistics import (
    gradient_line,
    parameters,
    store_parameter_gradients,
    store_slope_gradient,
)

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
def _parameters(call, row, start, V: tl.constexpr):
    """Loaded for each row of the tile, or the compiler would pass them between threads through shared memory."""
    column, valid = _columns(call, start, V)
    if V.has_sets:
        column, valid = row // call.set_blocks * multiple(call.channels, V) + column, only_if(row < call.blocks, valid)
    return parameters(call, tl.broadcast_to(column, (V.positions, V.channels)), valid, V)


@triton.jit
def _coefficients(rest, scale, gamma, beta, V: tl.constexpr):
    """z's, in x - centre."""
    if V.centred:
        return with_affine(scale, -rest * scale, gamma, beta)
    else:
        return scale * gamma, beta


@triton.jit
def _write_output(call, row, start, x, centre, rest, scale, V: tl.constexpr):
    gamma, beta, leak = _parameters(call, row, start, V)
    z_scale, z_shift = _coefficients(rest, scale, gamma, beta, V)
    write_output(call, _place(call, row, start, V), x, centre, z_scale, z_shift, leak, V)


@triton.jit
def _moments_of_whole_rows(call, row, pivot, V: tl.constexpr):
    """The mean less the pivot, and the variance."""
    distances, offset = (), tl.zeros_like(pivot)
    total = real(tl.full((V.positions, V.channels), 0, tl.int32), V)
    squares = total
    for chunk in tl.static_range(tl.constexpr(V.chunks)):
        place = _place(call, row, chunk * V.channels, V)
        x = read_input(call, place, V)
        distances += (tl.where(place.inside, x - pivot, 0) if V.centred else x,)
        total += distances[chunk]
    if V.centred:
        offset = tl.sum(total, 1, keep_dims=True) / real(call.channels, V)
    for chunk in tl.static_range(tl.constexpr(V.chunks)):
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
        distance = tl.where(keep, read_input(call, _place(call, row, start, V), V) - pivot, means)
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
    exists = (row < call.blocks) & V.centred
    pivot = read_input(call, Place(row * call.channels, exists, exists, row, exists), V)
    if V.chunks > 0:
        offset, variance = _moments_of_whole_rows(call, row, pivot, V)
    else:
        offset, variance = _moments_of_long_rows(call, row, pivot, V)
    centre, scale = pivot + offset, 1 / tl.sqrt(variance + call.eps)
    rest = (pivot - centre) + offset
    if V.chunks > 0:
        # Before any store, so that the compiler keeps x in registers.
        values = ()
        for chunk in tl.static_range(tl.constexpr(V.chunks)):
            values += (read_input(call, _place(call, row, chunk * V.channels, V), V),)
        for chunk in tl.static_range(tl.constexpr(V.chunks)):
            _write_output(call, row, chunk * V.channels, values[chunk], centre, rest, scale, V)
    else:
        for start in range(0, call.channels, V.channels):
            _write_output(call, row, start, read_input(call, _place(call, row, start, V), V), centre, rest, scale, V)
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
        gamma, beta, leak = _parameters(call, row, start, V)
        z_scale, z_shift = _coefficients(rest, scale, gamma, beta, V)
        dz, centred, _leaked = read_gradient(call, _place(call, row, start, V), centre, z_scale, z_shift, leak, V)
        plain += dz * gamma
        products += dz * gamma * centred
    tl.store(call.partials + 2 * row, tl.sum(plain, 1, keep_dims=True), row < call.blocks)
    tl.store(call.partials + 2 * row + 1, tl.sum(products, 1, keep_dims=True), row < call.blocks)


@triton.jit
def backward(call, V: tl.constexpr):
    """Each program takes a share of one set's rows: whole, or one strip of them where they are long."""
    CHUNKS: tl.constexpr = max(V.chunks, 1)
    LEARNED: tl.constexpr = V.activation == "prelu"
    program, strips = index(tl.program_id(0), V), 1 if V.chunks > 0 else tl.cdiv(call.channels, V.channels)
    line, first = program // strips, program % strips * V.channels
    # Rows with parameters of their own need no sums, so they are shared out as one set.
    number, rows = line // call.splits, call.blocks if V.set_a_row else call.set_blocks
    start = number * rows + line % call.splits * call.share
    end = tl.minimum(start + call.share, (number + 1) * rows)
    zeros = real(tl.full((V.positions, V.channels), 0, tl.int32), V)
    shared, dbetas, dgammas, dslopes = (), (), (), ()
    for chunk in tl.static_range(CHUNKS):
        shared += (_parameters(call, number * rows, first + chunk * V.channels, V),)
        dbetas, dgammas, dslopes = dbetas + (zeros,), dgammas + (zeros,), dslopes + (zeros,)
    for top in tl.range(start, end, V.positions, num_stages=V.stages):
        row = (top + tl.arange(0, V.positions))[:, None]
        if V.has_sets:
            row = tl.where(row < end, row, call.blocks)
        centre, rest, scale = _standardizer(call, row, V)
        plain, products = zeros, zeros
        gammas, dzs, centreds, new_dbetas, new_dgammas, new_dslopes = (), (), (), (), (), ()
        for chunk in tl.static_range(CHUNKS):
            place = _place(call, row, first + chunk * V.channels, V)
            gamma, beta, leak = _parameters(call, row, first + chunk * V.channels, V) if V.set_a_row else shared[chunk]
            z_scale, z_shift = _coefficients(rest, scale, gamma, beta, V)
            dz, centred, leaked = read_gradient(call, place, centre, z_scale, z_shift, leak, V)
            gammas, dzs, centreds = gammas + (gamma,), dzs + (dz,), centreds + (centred,)
            plain += dz * gamma
            products += dz * gamma * centred
            x_hat = centred * scale - rest * scale if V.centred else centred * scale
            if V.set_a_row:
                store_parameter_gradients(call, place.offsets, place.inside, dz, dz * x_hat)
            new_dbetas += (dbetas[chunk] + dz if V.sums_beta and not V.set_a_row else zeros,)
            new_dgammas += (zeros if V.set_a_row else dgammas[chunk] + dz * x_hat,)
            new_dslopes += (dslopes[chunk] + leaked if LEARNED else zeros,)
        dbetas, dgammas, dslopes = new_dbetas, new_dgammas, new_dslopes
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
    for chunk in tl.static_range(0 if V.set_a_row else CHUNKS):
        column, valid = _columns(call, first + chunk * V.channels, V)
        at = line * call.channels + column
        dbeta, dgamma = tl.sum(dbetas[chunk], 0, keep_dims=True), tl.sum(dgammas[chunk], 0, keep_dims=True)
        if call.splits == 1:
            store_parameter_gradients(call, at, valid, dbeta, dgamma)
            if LEARNED:
                store_slope_gradient(call, at, valid, tl.sum(dslopes[chunk], 0, keep_dims=True))
        elif has(call, FINISH):
            tl.store(call.partials + at, dbeta, valid)
            tl.store(call.partials + _partial_plane(call) + at, dgamma, valid)
            if LEARNED:
                tl.store(
                    call.partials + 2 * _partial_plane(call) + at, tl.sum(dslopes[chunk], 0, keep_dims=True), valid
                )


@triton.jit
def _partial_plane(call):
    return call.blocks // call.set_blocks * call.splits * call.channels


@triton.jit
def finish(call, V: tl.constexpr):
    plane = _partial_plane(call)
    sum_parameter_gradients(call, call.splits, 1, call.channels, plane, call.partials + 2 * plane, call.splits, V)
