"""What each of the four steps does to one tile.

A `Place` says where the tile lies. Before the activation, z = (x - centre) * scale + shift + residual.
Products that decide a gate use `tl.fma`, so that both passes round alike.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from normkit._backends.triton.kernels.activations import activate, activation_gradient, gate_closed, through_gate
from normkit._backends.triton.kernels.call import HAS_DTOTAL, has, only_if, real


class Place(NamedTuple):
    offsets: Any
    inside: Any
    counted: Any  # inside, and not masked out
    byte_offsets: Any  # of the gate bits: the tile's shape, with an eighth along the packed axis
    bytes_inside: Any


@triton.jit
def read(pointer, place, V: tl.constexpr):
    """0 wherever the position does not count."""
    values = real(tl.load(pointer + place.offsets, place.inside, 0.0), V)
    if V.masked:
        values = tl.where(place.counted, values, 0)
    return values


@triton.jit
def _write(pointer, place, values, V: tl.constexpr):
    if V.masked:
        values = tl.where(place.counted, values, 0)
    tl.store(pointer + place.offsets, values, place.inside)


@triton.jit
def _pack(flags, V: tl.constexpr):
    if V.channels_last and not V.packs_channels:
        eights = tl.reshape(flags.to(tl.int32), (flags.shape[0] // 8, 8, flags.shape[1]))
        return tl.sum(eights << tl.arange(0, 8)[None, :, None], 1).to(tl.uint8)
    else:
        eights = tl.reshape(flags.to(tl.int32), (flags.shape[0], flags.shape[1] // 8, 8))
        return tl.sum(eights << tl.arange(0, 8)[None, None, :], 2).to(tl.uint8)


@triton.jit
def _unpack(packed, V: tl.constexpr):
    if V.channels_last and not V.packs_channels:
        eights = packed.to(tl.int32)[:, None, :] >> tl.arange(0, 8)[None, :, None]
        return tl.reshape(eights & 1, (packed.shape[0] * 8, packed.shape[1])) != 0
    else:
        eights = packed.to(tl.int32)[:, :, None] >> tl.arange(0, 8)[None, None, :]
        return tl.reshape(eights & 1, (packed.shape[0], packed.shape[1] * 8)) != 0


@triton.jit
def with_affine(scale, shift, gamma, beta):
    """From x_hat's coefficients to z's."""
    scale, gamma = tl.broadcast(scale, gamma)
    shift, beta = tl.broadcast(shift, beta)
    return scale * gamma, tl.fma(shift, gamma, beta)


@triton.jit
def before_activation(call, place, centred, scale, shift, V: tl.constexpr):
    z = tl.fma(centred, tl.broadcast_to(scale, centred.shape), tl.broadcast_to(shift, centred.shape))
    if V.adds_residual:
        z += read(call.residual, place, V)
    return z


@triton.jit
def read_input(call, place, V: tl.constexpr):
    """With a shortcut, the sum as it is stored."""
    x = read(call.x, place, V)
    if V.adds_shortcut:
        x = real((x + read(call.shortcut, place, V)).to(call.x.dtype.element_ty), V)
    return x


@triton.jit
def write_output(call, place, x, centre, scale, shift, leak, V: tl.constexpr):
    """`leak` is the negative slope."""
    if V.has_total:
        tl.store(call.total + place.offsets, x, place.inside)
    finish_output(call, place, before_activation(call, place, x - centre, scale, shift, V), leak, V)


@triton.jit
def finish_output(call, place, z, leak, V: tl.constexpr):
    if V.uses_bits:
        tl.store(call.bits + place.byte_offsets, _pack(gate_closed(z, V), V), place.bytes_inside)
    _write(call.out, place, activate(z, leak, V), V)


@triton.jit
def gradient_of_z(call, place, z, dy, leak, V: tl.constexpr):
    """With gate bits, z is not looked at."""
    if V.uses_bits:
        closed = _unpack(tl.load(call.bits + place.byte_offsets, place.bytes_inside, 0), V)
        return through_gate(closed, dy, leak, V)
    else:
        return activation_gradient(z, dy, leak, V)


@triton.jit
def read_gradient(call, place, centre, scale, shift, leak, V: tl.constexpr):
    """dz, x - centre and the term of a learned slope's gradient, all 0 wherever the position does not count."""
    centred = tl.where(place.counted, read(call.x, place, V) - centre, 0)
    z, dy = before_activation(call, place, centred, scale, shift, V), read(call.dy, place, V)
    dz = tl.where(place.counted, gradient_of_z(call, place, z, dy, leak, V), 0)
    return dz, centred, tl.where(place.counted & ~(z > 0), dy * z, 0)


@triton.jit
def write_gradient(call, place, dz, centred, scale, slope, intercept, V: tl.constexpr):
    if V.writes_dresidual:
        _write(call.dresidual, place, dz, V)
    dx = dz * scale
    if not V.from_running:
        dx += centred * slope + intercept
    if V.has_total:
        dx += real(tl.load(call.total + place.offsets, only_if(has(call, HAS_DTOTAL), place.inside), 0.0), V)
    _write(call.out, place, dx, V)
