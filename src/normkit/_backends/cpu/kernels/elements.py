"""What each of the four steps does to one vector. The loop orders only decide which comes next.

A vector is `count` elements from `index` on. `keep` marks its counted lanes, and `bit` is its
place among the gate bits. Before the activation, z = (x - centre) * scale + shift + residual.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from normkit._backends.cpu.compiler import by_variant, piece
from normkit._backends.cpu.kernels.activations import activate, activation_gradient, gate_closed, through_gate
from normkit._backends.cpu.kernels.call import Call
from normkit._backends.cpu.kernels.memory import append_bits, filled, load, prefetch, present, read_bits, store, stream
from normkit._backends.cpu.kernels.simd import Flags, Vector, fma, where
from normkit._backends.cpu.machine import AVX512, LANES


class Affine(NamedTuple):
    centre: Vector
    scale: Vector
    shift: Vector
    leak: Vector  # the negative slope


def _step(function: Callable[..., Any]) -> Any:
    """A piece that is inlined twice, so that a whole vector pays nothing for the masks of a last, partial one."""
    inlined = piece(function)

    def step(call: Call, index: int, count: int, *others: Any) -> Any:
        if count == LANES:
            return inlined(call, index, LANES, *others)
        return inlined(call, index, count, *others)

    return inlined if AVX512 else piece(step)  # there, masks cost next to nothing


@piece
def parameters(call: Call, channel: int, count: int) -> tuple[Vector, Vector]:
    gamma = load(call.weight, channel, count) if present(call.weight) else filled(call.weight, 1.0)
    beta = load(call.bias, channel, count) if present(call.bias) else filled(call.bias, 0.0)
    return gamma, beta


@_step
def add_moments(
    call: Call, index: int, count: int, keep: Flags, unit: Vector, offset: Vector, sums: Vector, squares: Vector
) -> tuple[Vector, Vector]:
    """Sums of x * unit + offset: the distance from a pivot near the mean, so a large mean cancels nothing."""
    prefetch(call.x, index + call.reduce_ahead)
    distance = fma(load(call.x, index, count), unit, offset)
    if call.masked or count < LANES:
        distance = where(keep, distance, 0.0)
    return sums + distance, fma(distance, distance, squares)


@_step
def write_output(call: Call, index: int, count: int, keep: Flags, bit: int, affine: Affine) -> None:
    prefetch(call.x, index + call.write_ahead)
    if call.adds_shortcut:
        prefetch(call.augend, index + call.write_ahead)
        prefetch(call.shortcut, index + call.write_ahead)
    x = load(call.x, index, count)
    if call.copies_input:
        stream(call.copy, index, count, x, call.streams != 0)
    finish_output(call, index, count, keep, bit, fma(x - affine.centre, affine.scale, affine.shift), affine.leak)


@piece
def finish_output(call: Call, index: int, count: int, keep: Flags, bit: int, z: Vector, leak: Vector) -> None:
    if call.adds_residual:
        prefetch(call.residual, index + call.reduce_ahead)
        z += load(call.residual, index, count)
    if call.keeps_bits and present(call.bits):
        append_bits(call.bits, bit, gate_closed(call, z))
    y = activate(call, z, leak)
    stream(call.out, index, count, where(keep, y, 0.0) if call.masked else y, call.streams != 0)


@piece
def _gradient_from_bits(call: Call, index: int, count: int, bit: int, z: Vector, leak: Vector) -> tuple[Vector, Vector]:
    return through_gate(call, read_bits(call.bits, bit), load(call.dy, index, count), leak), z


@piece
def _gradient_from_input(
    call: Call, index: int, count: int, bit: int, z: Vector, leak: Vector
) -> tuple[Vector, Vector]:
    if call.adds_residual:
        z += load(call.residual, index, count)
    dy = load(call.dy, index, count)
    return activation_gradient(call, z, dy, leak), where(z > 0.0, 0.0, dy * z)


# And, without gate bits, the term of a learned slope's gradient.
gradient_of_z = by_variant(lambda variant: _gradient_from_bits if variant.keeps_bits else _gradient_from_input)


@_step
def read_gradient(call: Call, index: int, count: int, keep: Flags, bit: int, affine: Affine) -> tuple[Vector, ...]:
    """dz, x - centre and the slope's term, for the gradient sums."""
    prefetch(call.x, index + call.reduce_ahead)
    prefetch(call.dy, index + call.reduce_ahead)
    centred, scale = load(call.x, index, count) - affine.centre, affine.scale
    dz, leaked = gradient_of_z(call, index, count, bit, fma(centred, scale, affine.shift), affine.leak)
    if call.masked:
        dz, centred, leaked = where(keep, dz, 0.0), where(keep, centred, 0.0), where(keep, leaked, 0.0)
    if call.parks_gradient:
        prefetch(call.dz, index + call.reduce_ahead)
        store(call.dz, index, count, dz)
    if call.one_pass:
        if call.writes_dresidual:
            stream(call.dz, index, count, dz, call.streams != 0)
        stream(call.out, index, count, where(keep, dz * scale, 0.0) if call.masked else dz * scale, call.streams != 0)
    return dz, centred, leaked


@_step
def write_gradient(
    call: Call, index: int, count: int, keep: Flags, affine: Affine, slope: Vector, intercept: Vector
) -> None:
    """dx = dz * scale + (x - centre) * slope + intercept."""
    prefetch(call.x, index + call.write_ahead)
    if not (call.parks_gradient and call.shares_partials):
        prefetch(call.dy, index + call.write_ahead)
    centred = load(call.x, index, count) - affine.centre
    if call.parks_gradient:
        prefetch(call.dz, index + call.reduce_ahead)
        dz = load(call.dz, index, count)
    else:
        dz = gradient_of_z(call, index, count, 0, fma(centred, affine.scale, affine.shift), affine.leak)[0]
    dx = fma(dz, affine.scale, fma(centred, slope, intercept))
    if call.adds_shortcut and present(call.dtotal):
        prefetch(call.dtotal, index + call.write_ahead)
        dx += load(call.dtotal, index, count)
    # Where dz was parked in dx, the lines are in cache already.
    bypass = call.streams != 0 and not (call.parks_gradient and not call.writes_dresidual)
    stream(call.out, index, count, where(keep, dx, 0.0) if call.masked else dx, bypass)
