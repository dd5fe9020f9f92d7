"""A 1×1 convolution and its BatchNorm in bfloat16, by the formulas in `torch/_fusions/covariance/step.py`.

x is rows by `V.inputs`, and y is rows by `V.outputs`. Products read the weights as they are, and x or, in the
forward pass, x - pivot. So nothing is rounded that PyTorch would not round. The small algebra is in float64.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from normkit._backends.triton.kernels.call import index, number, only_if
from normkit._backends.triton.kernels.elements import Place, finish_output, gradient_of_z, read


class Variant(NamedTuple):
    inputs: int
    outputs: int
    wide: bool  # 64-bit offsets
    interpreted: bool
    # Of the tiles of a product.
    depth: int = 0  # the inputs, rounded up to a power of two
    rows: int = 0
    columns: int = 0
    stages: int = 0
    activation: str = ""
    adds_residual: bool = False
    uses_bits: bool = False
    writes_dz: bool = False
    # What `elements` also asks for.
    double: bool = False
    masked: bool = False
    channels_last: bool = True
    packs_channels: bool = True


class Output(NamedTuple):
    out: Any
    bits: Any


class Kept(NamedTuple):
    """What `fold` and the kernels before it leave for the others, in one array."""

    moments: Any  # float64: a row of `_store_sums` for each input
    table: Any  # float64: planes with an entry for each output
    weighted_covariance: Any  # float64, shaped like the weights
    pivot: Any  # float32
    line: Any  # float32: the norm's scales, then its shifts
    folded: Any  # bfloat16: the weights, scaled


class Mixing(NamedTuple):
    """dx = dz · folded + x · matrices + constant, in one array."""

    factors: Any  # float64: dx has (dz + x Wᵀ first + second) · folded
    constant: Any  # float32
    matrices: Any  # bfloat16: two, whose sum has 16 bits


# Planes of the table. The first two are the statistics.
MEAN, VARIANCE, SCALE = (tl.constexpr(plane) for plane in range(3))
STEP = tl.constexpr(64)  # along the axis that the small algebra sums over
FEW, SOME = tl.constexpr(16), tl.constexpr(32)  # the sides of a float64 tile
_FAR_MEAN = tl.constexpr(8)  # standard deviations

_kernel = triton.jit(do_not_specialize=["rows", "share", "splits", "eps", "slope"])


def kept_size(inputs: int, outputs: int) -> int:
    """In float64 entries. Channels come in eights."""
    return inputs * (inputs + 1) + 4 * outputs + inputs // 2 + outputs * inputs * 5 // 4


def mixing_size(inputs: int, outputs: int) -> int:
    return 2 * outputs + inputs // 2 + inputs * inputs // 2


@triton.jit
def _kept(array, V: tl.constexpr):
    table = array + V.inputs * (V.inputs + 1)
    weighted_covariance = table + 3 * V.outputs
    pivot = (weighted_covariance + V.outputs * V.inputs).to(tl.pointer_type(tl.float32))
    folded = (pivot + (V.inputs + 2 * V.outputs)).to(tl.pointer_type(tl.bfloat16))
    return Kept(array, table, weighted_covariance, pivot, pivot + V.inputs, folded)


@triton.jit
def _mixing(array, V: tl.constexpr):
    constant = (array + 2 * V.outputs).to(tl.pointer_type(tl.float32))
    return Mixing(array, constant, (constant + V.inputs).to(tl.pointer_type(tl.bfloat16)))


@triton.jit
def _dot(a, b, total, V: tl.constexpr):
    if V.interpreted:  # where bfloat16 has no arithmetic
        a, b = a.to(tl.float32), b.to(tl.float32)
    return tl.dot(a, b, total)


@triton.jit
def _small_dot(a, b):
    """Triton cannot compile a float64 product of values that were loaded in 16 bits."""
    return tl.dot(a.to(tl.float32), b.to(tl.float32), input_precision="ieee").to(tl.float64)


@triton.jit
def _part(matrix, row, column, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """Of a small dense matrix, with zeros beyond its edges. `row` and `column` broadcast."""
    return tl.load(matrix + row * COLUMNS + column, (row < ROWS) & (column < COLUMNS), 0.0)


@triton.jit
def _store_part(matrix, row, column, values, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    if matrix.dtype.element_ty != tl.float64:
        values = values.to(tl.float32)
    tl.store(matrix + row * COLUMNS + column, values, (row < ROWS) & (column < COLUMNS))


@triton.jit
def _double(values):
    return values.to(tl.float32).to(tl.float64)


@triton.jit
def _entries(table, plane, channel, V: tl.constexpr):
    return tl.load(table + channel + plane * V.outputs, channel < V.outputs, 0.0)


@triton.jit
def _place(row, end, first, V: tl.constexpr):
    """A tile of a tensor shaped like y."""
    column, byte = first + tl.arange(0, V.columns)[None, :], first // 8 + tl.arange(0, V.columns // 8)[None, :]
    inside, bytes_inside = (row < end) & (column < V.outputs), (row < end) & (byte < V.outputs // 8)
    return Place(row * V.outputs + column, inside, inside, row * (V.outputs // 8) + byte, bytes_inside)


@triton.jit
def _inputs(x, row, end, column, V: tl.constexpr):
    return tl.load(x + row * V.inputs + column, (row < end) & (column < V.inputs), 0.0)


@triton.jit
def _centred(inputs, pivots, V: tl.constexpr):
    if V.interpreted:
        return (inputs.to(tl.float32) - pivots).to(tl.bfloat16)
    else:
        return inputs - pivots.to(tl.bfloat16)


@triton.jit
def _convolution(kept, weight, first, V: tl.constexpr):
    """For a tile's outputs: the pivots, the weights, and the norm's scale and shift."""
    channel, column = first + tl.arange(0, V.columns)[None, :], tl.arange(0, V.depth)
    pivots, weights = (
        _part(kept.pivot, 0, column[None, :], 1, V.inputs),
        _part(weight, channel, column[:, None], V.outputs, V.inputs),
    )
    return pivots, weights, _entries(kept.line, 0, channel, V), _entries(kept.line, 1, channel, V)


@triton.jit
def _normalized(inputs, convolution, V: tl.constexpr):
    """The norm's output, before the residual."""
    pivots, weights, scale, shift = convolution
    return _dot(_centred(inputs, pivots, V), weights, tl.full((V.rows, V.columns), 0, tl.float32), V) * scale + shift


@triton.jit
def _distances(x, pivot, row, end, column, V: tl.constexpr):
    distances = _centred(_inputs(x, row, end, column, V), _part(pivot, 0, column, 1, V.inputs), V)
    return tl.where(row < end, distances, tl.zeros_like(distances))


@_kernel
def find_pivot(x, kept, rows: tl.int64, V: tl.constexpr):
    """0, unless a channel lies so far from 0 that subtracting its mean in bfloat16 is exact."""
    column = tl.program_id(0) * FEW + tl.arange(0, FEW)
    row = tl.arange(0, STEP).to(tl.int64) * rows.to(tl.int64) // (STEP + 3)  # off the images' own period
    sample = tl.load(x + row[:, None] * V.inputs + column[None, :], column[None, :] < V.inputs, 0.0).to(tl.float32)
    mean = tl.sum(sample, 0) / STEP
    variance = tl.sum((sample - mean[None, :]) * (sample - mean[None, :]), 0) / STEP
    far = mean * mean > variance * _FAR_MEAN * _FAR_MEAN
    tl.store(_kept(kept, V).pivot + column, tl.where(far, mean.to(tl.bfloat16).to(tl.float32), 0), column < V.inputs)


@triton.jit
def _store_sums(partials, split, first, products, plain, CHANNELS: tl.constexpr, V: tl.constexpr):
    """A row for each channel: its products with every input, then its plain sum."""
    channel, column = first + tl.arange(0, V.columns)[:, None], tl.arange(0, V.depth)[None, :]
    own = partials + split * CHANNELS * (V.inputs + 1) + channel * (V.inputs + 1)
    tl.store(own + column, products, (channel < CHANNELS) & (column < V.inputs))
    tl.store(own + V.inputs, tl.sum(plain, 0)[:, None], channel < CHANNELS)


@triton.jit
def _share_of(rows, share, CHANNELS: tl.constexpr, V: tl.constexpr):
    """The program's split, its range of rows, and its first channel."""
    ACROSS: tl.constexpr = (CHANNELS + V.columns - 1) // V.columns
    split = tl.program_id(0) // ACROSS
    start, first = index(split, V) * index(share, V), tl.program_id(0) % ACROSS * V.columns if ACROSS > 1 else 0
    return split, start, tl.minimum(start + index(share, V), index(rows, V)), first


@_kernel
def find_moments(x, kept, partials, rows: tl.int64, share: tl.int64, V: tl.constexpr):
    split, start, end, first = _share_of(rows, share, V.inputs, V)
    pivot = _kept(kept, V).pivot
    products, plain = tl.full((V.columns, V.depth), 0, tl.float32), tl.full((V.rows, V.columns), 0, tl.float32)
    for top in tl.range(start, end, V.rows, num_stages=V.stages):
        row = top + tl.arange(0, V.rows)[:, None]
        right = _distances(x, pivot, row, end, tl.arange(0, V.depth)[None, :], V)
        if V.columns == V.depth:
            left = right
        else:
            left = _distances(x, pivot, row, end, first + tl.arange(0, V.columns)[None, :], V)
        products = _dot(tl.trans(left), right, products, V)
        plain += left.to(tl.float32)
    _store_sums(partials, split, first, products, plain, V.inputs, V)


@_kernel
def add_partials(partials, sums, splits: tl.int64, V: tl.constexpr):
    """In float64, and in a fixed order. Each split has a row for each of `V.outputs` channels."""
    SIZE: tl.constexpr = V.outputs * (V.inputs + 1)
    entry = tl.program_id(0) * V.columns + tl.arange(0, V.columns)
    total = tl.full((V.rows, V.columns), 0, tl.float64)
    for top in tl.range(0, splits.to(tl.int32), V.rows, num_stages=V.stages):
        split = top + tl.arange(0, V.rows)[:, None]
        present = (split < splits.to(tl.int32)) & (entry < SIZE)[None, :]
        total += tl.load(partials + split * SIZE + entry[None, :], present, 0.0).to(tl.float64)
    tl.store(sums + entry, tl.sum(total, 0), entry < SIZE)


@triton.jit
def _offset(moments, k, rows, V: tl.constexpr):
    """mean(x) - pivot."""
    return _part(moments, k, V.inputs, V.inputs, V.inputs + 1) * (1 / rows.to(tl.float64))


@triton.jit
def _mean(moments, pivot, k, rows, V: tl.constexpr):
    return _offset(moments, k, rows, V) + _double(_part(pivot, 0, k, 1, V.inputs))


@_kernel
def fold(kept, weight, gamma, beta, rows: tl.int64, eps: tl.int64, V: tl.constexpr):
    moments, table, weighted_covariance, pivot, line, folded = _kept(kept, V)
    channel = tl.program_id(0) * FEW + tl.arange(0, FEW)[:, None]
    variance = tl.zeros((FEW, 1), tl.float64)
    mean, centred_mean = variance, variance
    for start in range(0, V.inputs, STEP):
        k = start + tl.arange(0, STEP)[None, :]
        weighted, offsets = tl.zeros((FEW, STEP), tl.float64), _offset(moments, k, rows, V)
        for top in range(0, V.inputs, SOME):
            j = top + tl.arange(0, SOME)
            products = tl.where(k < V.inputs, _part(moments, j[:, None], k, V.inputs, V.inputs + 1), 0)
            covariance = products * (1 / rows.to(tl.float64)) - _offset(moments, j[:, None], rows, V) * offsets
            weighted += _small_dot(_part(weight, channel, j[None, :], V.outputs, V.inputs), covariance)
        _store_part(weighted_covariance, channel, k, weighted, V.outputs, V.inputs)
        weights = _double(_part(weight, channel, k, V.outputs, V.inputs))
        variance += tl.sum(weighted * weights, 1, keep_dims=True)
        centred_mean += tl.sum(weights * offsets, 1, keep_dims=True)
        mean += tl.sum(weights * _mean(moments, pivot, k, rows, V), 1, keep_dims=True)
    variance = tl.where(variance < 0, 0, variance)
    scale = _entries(gamma, 0, channel, V) / tl.sqrt(variance + number(eps))
    valid = channel < V.outputs
    tl.store(table + MEAN * V.outputs + channel, mean, valid)
    tl.store(table + VARIANCE * V.outputs + channel, variance, valid)
    tl.store(table + SCALE * V.outputs + channel, scale, valid)
    tl.store(line + channel, scale.to(tl.float32), valid)
    tl.store(line + V.outputs + channel, (_entries(beta, 0, channel, V) - scale * centred_mean).to(tl.float32), valid)
    for start in range(0, V.inputs, STEP):
        k = start + tl.arange(0, STEP)[None, :]
        scaled = _double(_part(weight, channel, k, V.outputs, V.inputs)) * scale
        _store_part(folded, channel, k, scaled, V.outputs, V.inputs)


@_kernel
def write_outputs(
    x, kept, weight, out, residual, bits, rows: tl.int64, share: tl.int64, slope: tl.int64, V: tl.constexpr
):
    _split, start, end, first = _share_of(rows, share, V.outputs, V)
    convolution = _convolution(_kept(kept, V), weight, first, V)
    for top in tl.range(start, end, V.rows, num_stages=V.stages):
        row = top + tl.arange(0, V.rows)[:, None]
        z = _normalized(_inputs(x, row, end, tl.arange(0, V.depth)[None, :], V), convolution, V)
        place = _place(row, end, first, V)
        if V.adds_residual:
            z += read(residual, place, V)
        finish_output(Output(out, bits), place, z, number(slope).to(tl.float32), V)


@_kernel
def find_gradient_sums(
    x, kept, weight, dy, bits, dz, partials, rows: tl.int64, share: tl.int64, slope: tl.int64, V: tl.constexpr
):
    split, start, end, first = _share_of(rows, share, V.outputs, V)
    products, plain = tl.full((V.columns, V.depth), 0, tl.float32), tl.full((V.rows, V.columns), 0, tl.float32)
    convolution = _convolution(_kept(kept, V), weight, first, V)
    for top in tl.range(start, end, V.rows, num_stages=V.stages):
        row = top + tl.arange(0, V.rows)[:, None]
        place, inputs = _place(row, end, first, V), _inputs(x, row, end, tl.arange(0, V.depth)[None, :], V)
        z = _normalized(inputs, convolution, V) if V.activation != "" and not V.uses_bits else plain
        leak = number(slope).to(tl.float32)
        gradient = gradient_of_z(Output(dz, bits), place, z, read(dy, place, V), leak, V).to(tl.bfloat16)
        if V.writes_dz:
            tl.store(dz + place.offsets, gradient, place.inside)
        products = _dot(tl.trans(gradient), inputs, products, V)
        plain += gradient.to(tl.float32)
    _store_sums(partials, split, first, products, plain, V.outputs, V)


@triton.jit
def _centred_products(sums, mean, channel, k, dbeta, V: tl.constexpr):
    return tl.where(k < V.inputs, _part(sums, channel, k, V.outputs, V.inputs + 1), 0) - dbeta * mean


@_kernel
def write_parameter_gradients(
    sums, kept, weight, dweight, dgamma, dbeta, mixing, rows: tl.int64, eps: tl.int64, V: tl.constexpr
):
    moments, table, weighted_covariance, pivot, _line, _folded = _kept(kept, V)
    factors = _mixing(mixing, V).factors
    channel = tl.program_id(0) * FEW + tl.arange(0, FEW)[:, None]
    plain, weighted = _part(sums, channel, V.inputs, V.outputs, V.inputs + 1), tl.zeros((FEW, 1), tl.float64)
    for start in range(0, V.inputs, STEP):
        k = start + tl.arange(0, STEP)[None, :]
        weights = _double(_part(weight, channel, k, V.outputs, V.inputs))
        products = _centred_products(sums, _mean(moments, pivot, k, rows, V), channel, k, plain, V)
        weighted += tl.sum(products * weights, 1, keep_dims=True)
    spread, valid = _entries(table, VARIANCE, channel, V) + number(eps), channel < V.outputs
    through_variance = weighted / spread
    tl.store(dbeta + channel, plain.to(tl.float32), valid)
    tl.store(dgamma + channel, (weighted / tl.sqrt(spread)).to(tl.float32), valid)
    constant = through_variance * _entries(table, MEAN, channel, V) - plain
    tl.store(factors + channel, -through_variance / rows.to(tl.float64), valid)
    tl.store(factors + V.outputs + channel, constant / rows.to(tl.float64), valid)
    for start in range(0, V.inputs, STEP):
        k = start + tl.arange(0, STEP)[None, :]
        gradient = _centred_products(sums, _mean(moments, pivot, k, rows, V), channel, k, plain, V)
        gradient -= through_variance * _part(weighted_covariance, channel, k, V.outputs, V.inputs)
        _store_part(dweight, channel, k, gradient * _entries(table, SCALE, channel, V), V.outputs, V.inputs)


@triton.jit
def find_mixing(weight, kept, mixing, V: tl.constexpr):
    factors, constant, matrices = _mixing(mixing, V)
    folded = _kept(kept, V).folded
    program, across = tl.program_id(0), tl.cdiv(V.inputs, SOME)
    j, k = program // across * SOME + tl.arange(0, SOME)[:, None], program % across * SOME + tl.arange(0, SOME)[None, :]
    total, plain = tl.zeros((SOME, SOME), tl.float64), tl.zeros((1, SOME), tl.float64)
    for start in range(0, V.outputs, STEP):
        channel = start + tl.arange(0, STEP)
        left = _double(_part(weight, channel[None, :], j, V.outputs, V.inputs)) * _entries(
            factors, 0, channel[None, :], V
        )
        right = _double(_part(folded, channel[:, None], k, V.outputs, V.inputs))
        total += _small_dot(left, right)
        plain += tl.sum(right * _entries(factors, 1, channel[:, None], V), 0, keep_dims=True)
    high = _double(total.to(tl.float32).to(tl.bfloat16))
    _store_part(matrices, j, k, high, V.inputs, V.inputs)
    _store_part(matrices + V.inputs * V.inputs, j, k, total - high, V.inputs, V.inputs)
    tl.store(constant + k, plain.to(tl.float32), only_if(program < across, k < V.inputs))


@_kernel
def write_input_gradient(x, dy, bits, kept, mixing, dx, rows: tl.int64, slope: tl.int64, V: tl.constexpr):
    """Where dz was written, it comes as dy, and the variant has no activation."""
    PIECE: tl.constexpr = min(V.depth, V.columns)
    _factors, constant, matrices = _mixing(mixing, V)
    folded = _kept(kept, V).folded
    row, end = index(tl.program_id(0), V) * V.rows + tl.arange(0, V.rows)[:, None], index(rows, V)
    column, total = tl.arange(0, V.depth)[None, :], tl.full((V.rows, V.depth), 0, tl.float32)
    for first in tl.range(0, V.outputs, V.columns, num_stages=V.stages):
        place = _place(row, end, first, V)
        gradient = tl.load(dy + place.offsets, place.inside, 0.0)
        if V.uses_bits:
            gradient = gradient.to(tl.float32)
            leak = number(slope).to(tl.float32)
            gradient = gradient_of_z(Output(dx, bits), place, gradient, gradient, leak, V).to(tl.bfloat16)
        weights = _part(folded, first + tl.arange(0, V.columns)[:, None], column, V.outputs, V.inputs)
        total = _dot(gradient, weights, total, V)
    PIECES: tl.constexpr = (V.inputs + PIECE - 1) // PIECE
    for piece in tl.range(0, 2 * PIECES, num_stages=V.stages):
        j, matrix = piece % PIECES * PIECE + tl.arange(0, PIECE), matrices + piece // PIECES * V.inputs * V.inputs
        weights = _part(matrix, j[:, None], column, V.inputs, V.inputs)
        total = _dot(_inputs(x, row, end, j[None, :], V), weights, total, V)
    total += _part(constant, 0, column, 1, V.inputs)
    tl.store(dx + row * V.inputs + column, total, (row < end) & (column < V.inputs))
