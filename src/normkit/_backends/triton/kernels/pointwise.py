"""A 1×1 convolution and its BatchNorm in bfloat16, by the formulas in `torch/_fusions/covariance.py`.

x is rows by `V.inputs`, and y is rows by `V.outputs`. Products read x - pivot and the weights as they
are, so nothing is rounded that PyTorch would not round. The small algebra is in float64.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from normkit._backends.triton.kernels.call import index, number, only_if
from normkit._backends.triton.kernels.elements import Place, finish_output, gradient_of_z, read


class Variant(NamedTuple):
    inputs: int
    outputs: int
    narrow: int  # a tile's columns of x
    stages: int  # tiles in flight in a loop
    wide: bool  # 64-bit offsets
    interpreted: bool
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


# Planes of the float64 table, each with an entry for every output. The first two are the statistics.
MEAN, VARIANCE, SCALE, SHIFT, CENTRED_MEAN = (tl.constexpr(plane) for plane in range(5))
TABLE_PLANES = 5
TILE = tl.constexpr(128)  # rows, and outputs, of a product that is written
STEP = tl.constexpr(64)  # along the axis that a product sums over
FEW, SOME = tl.constexpr(16), tl.constexpr(32)  # the sides of a float64 tile
_FAR_MEAN = tl.constexpr(8)  # standard deviations

_kernel = triton.jit(do_not_specialize=["rows", "share", "eps", "slope"])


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
def _place(row, end, first, COLUMNS: tl.constexpr, V: tl.constexpr):
    """A tile of a tensor shaped like y."""
    column, byte = first + tl.arange(0, COLUMNS)[None, :], first // 8 + tl.arange(0, COLUMNS // 8)[None, :]
    inside, bytes_inside = (row < end) & (column < V.outputs), (row < end) & (byte < V.outputs // 8)
    return Place(row * V.outputs + column, inside, inside, row * (V.outputs // 8) + byte, bytes_inside)


@triton.jit
def _centred(x, pivot, row, end, column, V: tl.constexpr):
    inside = (row < end) & (column < V.inputs)
    values = tl.load(x + row * V.inputs + column, inside, 0.0).to(tl.float32)
    return tl.where(inside, values - tl.load(pivot + column, column < V.inputs, 0.0), 0).to(tl.bfloat16)


@triton.jit
def _normalized(x, pivot, weight, table, row, end, first, COLUMNS: tl.constexpr, V: tl.constexpr):
    """The norm's output, before the residual."""
    DEPTH: tl.constexpr = min(V.narrow, STEP)
    channel = first + tl.arange(0, COLUMNS)[None, :]
    z = tl.zeros((row.shape[0], COLUMNS), tl.float32)
    for start in tl.range(0, V.inputs, DEPTH, num_stages=V.stages):
        k = start + tl.arange(0, DEPTH)
        z = _dot(
            _centred(x, pivot, row, end, k[None, :], V), _part(weight, channel, k[:, None], V.outputs, V.inputs), z, V
        )
    return z * _entries(table, SCALE, channel, V).to(tl.float32) + _entries(table, SHIFT, channel, V).to(tl.float32)


@_kernel
def find_pivot(x, pivot, rows: tl.int64, V: tl.constexpr):
    """0, unless a channel lies so far from 0 that subtracting its mean in bfloat16 is exact."""
    column = tl.program_id(0) * FEW + tl.arange(0, FEW)
    row = tl.arange(0, STEP).to(tl.int64) * rows.to(tl.int64) // (STEP + 3)  # off the images' own period
    sample = tl.load(x + row[:, None] * V.inputs + column[None, :], column[None, :] < V.inputs, 0.0).to(tl.float32)
    mean = tl.sum(sample, 0) / STEP
    variance = tl.sum((sample - mean[None, :]) * (sample - mean[None, :]), 0) / STEP
    far = mean * mean > variance * _FAR_MEAN * _FAR_MEAN
    tl.store(pivot + column, tl.where(far, mean.to(tl.bfloat16).to(tl.float32), 0), column < V.inputs)


@triton.jit
def _store_sums(partials, split, channel, column, products, plain, CHANNELS: tl.constexpr, V: tl.constexpr):
    """A row for each channel: its products with every input, then its plain sum."""
    own = partials + split * CHANNELS * (V.inputs + 1) + channel[:, None] * (V.inputs + 1)
    tl.store(own + column, products.to(tl.float64), (channel[:, None] < CHANNELS) & (column < V.inputs))
    tl.store(
        own + V.inputs,
        tl.sum(plain, 0)[:, None].to(tl.float64),
        only_if(tl.min(column) == 0, channel[:, None] < CHANNELS),
    )


@triton.jit
def _tile_of_sums(rows, share, CHANNELS: tl.constexpr, HEIGHT: tl.constexpr, V: tl.constexpr):
    """The program's split, its range of rows, its first channel, and its columns of x."""
    program, across, down = tl.program_id(0), tl.cdiv(V.inputs, V.narrow), tl.cdiv(CHANNELS, HEIGHT)
    split = program // across // down
    start = index(split, V) * index(share, V)
    column = program % across * V.narrow + tl.arange(0, V.narrow)[None, :]
    return split, start, tl.minimum(start + index(share, V), index(rows, V)), program // across % down * HEIGHT, column


@_kernel
def find_moments(x, pivot, partials, rows: tl.int64, share: tl.int64, V: tl.constexpr):
    HEIGHT: tl.constexpr = min(V.narrow, STEP)
    split, start, end, first, column = _tile_of_sums(rows, share, V.inputs, HEIGHT, V)
    channel = first + tl.arange(0, HEIGHT)
    products, plain = tl.full((HEIGHT, V.narrow), 0, tl.float32), tl.zeros((STEP, HEIGHT), tl.float32)
    for top in tl.range(start, end, STEP, num_stages=V.stages):
        row = top + tl.arange(0, STEP)[:, None]
        left = _centred(x, pivot, row, end, channel[None, :], V)
        products = _dot(tl.trans(left), _centred(x, pivot, row, end, column, V), products, V)
        plain += left.to(tl.float32)
    _store_sums(partials, split, channel, column, products, plain, V.inputs, V)


@triton.jit
def _offset(moments, k, rows, V: tl.constexpr):
    """mean(x) - pivot."""
    return _part(moments, k, V.inputs, V.inputs, V.inputs + 1) / rows.to(tl.float64)


@_kernel
def fold(
    moments,
    pivot,
    weight,
    gamma,
    beta,
    table,
    weighted_covariance,
    folded,
    rows: tl.int64,
    eps: tl.int64,
    V: tl.constexpr,
):
    channel = tl.program_id(0) * FEW + tl.arange(0, FEW)[:, None]
    variance = tl.zeros((FEW, 1), tl.float64)
    centred_mean, of_pivot = variance, variance
    for start in range(0, V.inputs, STEP):
        k = start + tl.arange(0, STEP)[None, :]
        weighted = tl.zeros((FEW, STEP), tl.float64)
        for top in range(0, V.inputs, SOME):
            j = top + tl.arange(0, SOME)
            products = tl.where(k < V.inputs, _part(moments, j[:, None], k, V.inputs, V.inputs + 1), 0)
            covariance = products / rows.to(tl.float64) - _offset(moments, j[:, None], rows, V) * _offset(
                moments, k, rows, V
            )
            weighted += _small_dot(_part(weight, channel, j[None, :], V.outputs, V.inputs), covariance)
        _store_part(weighted_covariance, channel, k, weighted, V.outputs, V.inputs)
        weights = _double(_part(weight, channel, k, V.outputs, V.inputs))
        variance += tl.sum(weighted * weights, 1, keep_dims=True)
        centred_mean += tl.sum(weights * _offset(moments, k, rows, V), 1, keep_dims=True)
        of_pivot += tl.sum(weights * _double(_part(pivot, 0, k, 1, V.inputs)), 1, keep_dims=True)
    variance = tl.where(variance < 0, 0, variance)
    scale = _entries(gamma, 0, channel, V) / tl.sqrt(variance + number(eps))
    valid = channel < V.outputs
    tl.store(table + MEAN * V.outputs + channel, centred_mean + of_pivot, valid)
    tl.store(table + VARIANCE * V.outputs + channel, variance, valid)
    tl.store(table + SCALE * V.outputs + channel, scale, valid)
    tl.store(table + SHIFT * V.outputs + channel, _entries(beta, 0, channel, V) - scale * centred_mean, valid)
    tl.store(table + CENTRED_MEAN * V.outputs + channel, centred_mean, valid)
    for start in range(0, V.inputs, STEP):
        k = start + tl.arange(0, STEP)[None, :]
        scaled = _double(_part(weight, channel, k, V.outputs, V.inputs)) * scale
        _store_part(folded, channel, k, scaled, V.outputs, V.inputs)


@_kernel
def write_outputs(x, pivot, weight, table, out, residual, bits, rows: tl.int64, slope: tl.int64, V: tl.constexpr):
    program, across = index(tl.program_id(0), V), tl.cdiv(V.outputs, TILE)
    row, first = program // across * TILE + tl.arange(0, TILE)[:, None], program % across * TILE
    z, place = (
        _normalized(x, pivot, weight, table, row, index(rows, V), first, TILE, V),
        _place(row, index(rows, V), first, TILE, V),
    )
    if V.adds_residual:
        z += read(residual, place, V)
    finish_output(Output(out, bits), place, z, number(slope).to(tl.float32), V)


@_kernel
def find_gradient_sums(
    x, pivot, weight, table, dy, bits, dz, partials, rows: tl.int64, share: tl.int64, slope: tl.int64, V: tl.constexpr
):
    split, start, end, first, column = _tile_of_sums(rows, share, V.outputs, STEP, V)
    products, plain = tl.full((STEP, V.narrow), 0, tl.float32), tl.zeros((STEP, STEP), tl.float32)
    for top in tl.range(start, end, STEP, num_stages=V.stages):
        row = top + tl.arange(0, STEP)[:, None]
        place, z = _place(row, end, first, STEP, V), tl.zeros((STEP, STEP), tl.float32)
        if V.activation != "" and not V.uses_bits:
            z = _normalized(x, pivot, weight, table, row, end, first, STEP, V)
        leak = number(slope).to(tl.float32)
        gradient = gradient_of_z(Output(dz, bits), place, z, read(dy, place, V), leak, V).to(tl.bfloat16)
        if V.writes_dz:
            tl.store(dz + place.offsets, gradient, only_if(tl.min(column) == 0, place.inside))
        products = _dot(tl.trans(gradient), _centred(x, pivot, row, end, column, V), products, V)
        plain += gradient.to(tl.float32)
    _store_sums(partials, split, first + tl.arange(0, STEP), column, products, plain, V.outputs, V)


@triton.jit
def _centred_products(sums, moments, channel, k, dbeta, rows, V: tl.constexpr):
    return _part(sums, channel, k, V.outputs, V.inputs + 1) - dbeta * _offset(moments, k, rows, V)


@_kernel
def write_parameter_gradients(
    sums, moments, weight, table, weighted_covariance, dweight, dgamma, dbeta, factors,
    rows: tl.int64, eps: tl.int64, V: tl.constexpr,
):  # fmt: skip
    """Also leaves two planes of `factors`: dx has (dz + (x - pivot) Wᵀ first + second) · folded."""
    channel = tl.program_id(0) * FEW + tl.arange(0, FEW)[:, None]
    plain, weighted = _part(sums, channel, V.inputs, V.outputs, V.inputs + 1), tl.zeros((FEW, 1), tl.float64)
    for start in range(0, V.inputs, STEP):
        k = start + tl.arange(0, STEP)[None, :]
        weights = _double(_part(weight, channel, k, V.outputs, V.inputs))
        weighted += tl.sum(_centred_products(sums, moments, channel, k, plain, rows, V) * weights, 1, keep_dims=True)
    spread, valid = _entries(table, VARIANCE, channel, V) + number(eps), channel < V.outputs
    through_variance = weighted / spread
    tl.store(dbeta + channel, plain.to(tl.float32), valid)
    tl.store(dgamma + channel, (weighted / tl.sqrt(spread)).to(tl.float32), valid)
    constant = through_variance * _entries(table, CENTRED_MEAN, channel, V) - plain
    tl.store(factors + channel, -through_variance / rows.to(tl.float64), valid)
    tl.store(factors + V.outputs + channel, constant / rows.to(tl.float64), valid)
    for start in range(0, V.inputs, STEP):
        k = start + tl.arange(0, STEP)[None, :]
        gradient = _centred_products(sums, moments, channel, k, plain, rows, V)
        gradient -= through_variance * _part(weighted_covariance, channel, k, V.outputs, V.inputs)
        _store_part(dweight, channel, k, gradient * _entries(table, SCALE, channel, V), V.outputs, V.inputs)


@triton.jit
def find_mixing(weight, folded, factors, mixing, constant, V: tl.constexpr):
    """dx = dz · folded + (x - pivot) · mixing + constant. Mixing is a sum of two matrices, for 16 bits of it."""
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
    _store_part(mixing, j, k, high, V.inputs, V.inputs)
    _store_part(mixing + V.inputs * V.inputs, j, k, total - high, V.inputs, V.inputs)
    tl.store(constant + k, plain.to(tl.float32), only_if(program < across, k < V.inputs))


@_kernel
def write_input_gradient(
    x, pivot, dy, bits, folded, mixing, constant, dx, rows: tl.int64, slope: tl.int64, V: tl.constexpr
):
    """Where dz was written, it comes as dy, and the variant has no activation."""
    DEPTH: tl.constexpr = min(V.narrow, STEP)
    program, across, end = index(tl.program_id(0), V), tl.cdiv(V.inputs, V.narrow), index(rows, V)
    row = program // across * TILE + tl.arange(0, TILE)[:, None]
    column = program % across * V.narrow + tl.arange(0, V.narrow)[None, :]
    total = tl.full((TILE, V.narrow), 0, tl.float32)
    for first in tl.range(0, V.outputs, STEP, num_stages=V.stages):
        place = _place(row, end, first, STEP, V)
        gradient = tl.load(dy + place.offsets, place.inside, 0.0)
        if V.uses_bits:
            gradient = gradient.to(tl.float32)
            leak = number(slope).to(tl.float32)
            gradient = gradient_of_z(Output(dx, bits), place, gradient, gradient, leak, V).to(tl.bfloat16)
        total = _dot(
            gradient, _part(folded, first + tl.arange(0, STEP)[:, None], column, V.outputs, V.inputs), total, V
        )
    for start in tl.range(0, V.inputs, DEPTH, num_stages=V.stages):
        j = start + tl.arange(0, DEPTH)
        centred = _centred(x, pivot, row, end, j[None, :], V)
        for half in tl.static_range(2):
            matrix = mixing + half * V.inputs * V.inputs
            total = _dot(centred, _part(matrix, j[:, None], column, V.inputs, V.inputs), total, V)
    total += _part(constant, 0, column, 1, V.inputs)
    tl.store(dx + row * V.inputs + column, total, (row < end) & (column < V.inputs))
