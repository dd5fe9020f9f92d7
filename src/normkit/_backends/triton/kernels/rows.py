"""The steps where gamma runs along the reduced axis. A tile is `V.positions` rows by `V.channels` columns.

Where `V.chunks` tiles side by side span their rows, each pass reads memory once. Longer rows have no chunks,
and where they are too few to fill the card, each is shared by up to `V.fan` programs.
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
from normkit._backends.triton.kernels.merging import arrives_last, load_from_others, sum_parameter_gradients
from normkit._backends.triton.kernels.statistics import (
    gradient_line,
    parameters,
    store_parameter_gradients,
    store_slope_gradient,
)

ROW_PLANES = 3
STRETCH_PLANES = 3  # of partial results, at most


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
def _stretch(call, V: tl.constexpr):
    """A program's rows, and where its columns start and end."""
    program, start, end = index(tl.program_id(0), V), 0, call.channels
    if not V.one_pass:
        pieces = tl.cdiv(call.channels, call.stretch)
        program, start = program // pieces, program % pieces * call.stretch
        end = tl.minimum(start + call.stretch, call.channels)
    return (program * V.positions + tl.arange(0, V.positions))[:, None], start, end


@triton.jit
def _pivot(call, row, V: tl.constexpr):
    exists = (row < call.blocks) & V.centred
    return read_input(call, Place(row * call.channels, exists, exists, row, exists), V)


@triton.jit
def _pooled(counts, means, squares):
    """The count, mean and sum of squared distances of the parts on axis 1 together."""
    count = tl.sum(counts, 1, keep_dims=True)
    mean = tl.sum(counts * means, 1, keep_dims=True) / count
    return count, mean, tl.sum(squares + counts * (means - mean) * (means - mean), 1, keep_dims=True)


@triton.jit
def _moments_of_stretch(call, row, first, end, pivot, V: tl.constexpr):
    """As `_pooled` gives them, about the pivot, by Welford's update in every lane."""
    counts = real(tl.full((1, V.channels), 0, tl.int32), V)
    means = counts + tl.zeros_like(pivot)
    squares = means
    for start in range(first, end, V.channels):
        _column, keep = _columns(call, start, V)
        distance = tl.where(keep, read_input(call, _place(call, row, start, V), V) - pivot, means)
        counts += real(keep, V)
        step = distance - means
        if V.centred:
            means += step * (1 / tl.maximum(counts, 1))
        squares += step * (distance - means)
    return _pooled(counts, means, squares)


@triton.jit
def _sums_of_stretch(call, row, first, end, V: tl.constexpr):
    centre, rest, scale = _standardizer(call, row, V)
    plain = real(tl.full((V.positions, V.channels), 0, tl.int32), V)
    products = plain
    for start in range(first, end, V.channels):
        gamma, beta, leak = _parameters(call, row, start, V)
        z_scale, z_shift = _coefficients(rest, scale, gamma, beta, V)
        dz, centred, _leaked = read_gradient(call, _place(call, row, start, V), centre, z_scale, z_shift, leak, V)
        plain += dz * gamma
        products += dz * gamma * centred
    return tl.sum(plain, 1, keep_dims=True), tl.sum(products, 1, keep_dims=True)


@triton.jit
def _standardizer_from(call, pivot, offset, variance):
    centre = pivot + offset
    return centre, (pivot - centre) + offset, 1 / tl.sqrt(variance + call.eps)


@triton.jit
def _store_standardizer(call, row, centre, rest, scale, V: tl.constexpr):
    tl.store(_plane(call, 2, row), scale, row < call.blocks)
    if V.centred:
        tl.store(_plane(call, 0, row), centre, row < call.blocks)
        tl.store(_plane(call, 1, row), rest, row < call.blocks)


@triton.jit
def forward(call, V: tl.constexpr):
    row, first, end = _stretch(call, V)
    if V.one_pass:
        pivot = _pivot(call, row, V)
        if V.chunks > 0:
            offset, variance = _moments_of_whole_rows(call, row, pivot, V)
        else:
            count, offset, squares = _moments_of_stretch(call, row, first, end, pivot, V)
            variance = squares / count
        centre, rest, scale = _standardizer_from(call, pivot, offset, variance)
    else:
        centre, rest, scale = _standardizer(call, row, V)
    if V.chunks > 0:
        # Before any store, so that the compiler keeps x in registers.
        values = ()
        for chunk in tl.static_range(tl.constexpr(V.chunks)):
            values += (read_input(call, _place(call, row, chunk * V.channels, V), V),)
        for chunk in tl.static_range(tl.constexpr(V.chunks)):
            _write_output(call, row, chunk * V.channels, values[chunk], centre, rest, scale, V)
    else:
        for start in range(first, end, V.channels):
            _write_output(call, row, start, read_input(call, _place(call, row, start, V), V), centre, rest, scale, V)
    if V.one_pass:
        _store_standardizer(call, row, centre, rest, scale, V)


@triton.jit
def _gathered(call, results, V: tl.constexpr):
    """Whether this program is its row's last, and if so the `results` of them all, side by side.

    They lie after the rows' gradient sums, a plane for each.
    """
    program, pieces = index(tl.program_id(0), V), tl.cdiv(call.channels, call.stretch)
    planes, piece = call.partials + 2 * call.blocks, tl.arange(0, V.fan)[None, :]
    for plane in tl.static_range(len(results)):
        tl.store(planes + plane * call.blocks * pieces + program, tl.sum(results[plane]))
    last, gathered = arrives_last(call.tickets + program // pieces, pieces), ()
    for plane in tl.static_range(len(results)):
        line = planes + (plane * call.blocks + program // pieces) * pieces
        gathered += (load_from_others(line + piece, only_if(last, piece < pieces)),)
    return last, gathered


@triton.jit
def reduce_long_rows(call, V: tl.constexpr):
    """The statistics, or the two gradient sums, of rows that no tiles span."""
    row, first, end = _stretch(call, V)
    if V.backward:
        plain, products = _sums_of_stretch(call, row, first, end, V)
        finished = row < call.blocks
        if not V.one_pass:
            last, sums = _gathered(call, (plain, products), V)
            plain, products = tl.sum(sums[0], 1, keep_dims=True), tl.sum(sums[1], 1, keep_dims=True)
            finished = only_if(last, finished)
        tl.store(call.partials + 2 * row, plain, finished)
        tl.store(call.partials + 2 * row + 1, products, finished)
    else:
        pivot = _pivot(call, row, V)
        last, moments = _gathered(call, _moments_of_stretch(call, row, first, end, pivot, V), V)
        if last:
            count, offset, squares = _pooled(moments[0], moments[1], moments[2])
            centre, rest, scale = _standardizer_from(call, pivot, offset, squares / count)
            _store_standardizer(call, row, centre, rest, scale, V)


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
