"""What each of the four steps does to one vector. The loop orders only decide which comes next.

A vector is `count` elements from `index` on. `keep` marks its counted lanes, and `bit` is its
place among the gate bits. Before the activation, z = (x - centre) * scale + shift + residual.
"""

from normkit._backends.cpu.compiler import by_variant, piece
from normkit._backends.cpu.kernels.activations import activate, activation_gradient, gate_closed, through_gate
from normkit._backends.cpu.kernels.call import Call
from normkit._backends.cpu.kernels.memory import append_bits, filled, load, prefetch, present, read_bits, store, stream
from normkit._backends.cpu.kernels.simd import Flags, Vector, fma, where


@piece
def parameters(call: Call, channel: int, count: int) -> tuple[Vector, Vector]:
    gamma = load(call.weight, channel, count) if present(call.weight) else filled(call.weight, 1.0)
    beta = load(call.bias, channel, count) if present(call.bias) else filled(call.bias, 0.0)
    return gamma, beta


@piece
def add_moments(
    call: Call, index: int, count: int, keep: Flags, unit: Vector, offset: Vector, sums: Vector, squares: Vector
) -> tuple[Vector, Vector]:
    """Sums of x * unit + offset: the distance from a pivot near the mean, so a large mean cancels nothing."""
    prefetch(call.x, index + call.reduce_ahead)
    distance = where(keep, fma(load(call.x, index, count), unit, offset), 0.0)
    return sums + distance, fma(distance, distance, squares)


@piece
def write_output(
    call: Call, index: int, count: int, keep: Flags, bit: int, centre: Vector, scale: Vector, shift: Vector
) -> None:
    prefetch(call.x, index + call.write_ahead)
    finish_output(call, index, count, keep, bit, fma(load(call.x, index, count) - centre, scale, shift))


@piece
def finish_output(call: Call, index: int, count: int, keep: Flags, bit: int, z: Vector) -> None:
    if call.adds_residual:
        prefetch(call.residual, index + call.reduce_ahead)
        z += load(call.residual, index, count)
    if call.keeps_bits and present(call.bits):
        append_bits(call.bits, bit, gate_closed(call, z))
    y = activate(call, z)
    stream(call.out, index, count, where(keep, y, 0.0) if call.masked else y, call.streams != 0)


@piece
def _gradient_from_bits(call: Call, index: int, count: int, bit: int, z: Vector) -> Vector:
    return through_gate(call, read_bits(call.bits, bit), load(call.dy, index, count))


@piece
def _gradient_from_input(call: Call, index: int, count: int, bit: int, z: Vector) -> Vector:
    if call.adds_residual:
        z += load(call.residual, index, count)
    return activation_gradient(call, z, load(call.dy, index, count))


gradient_of_z = by_variant(lambda variant: _gradient_from_bits if variant.keeps_bits else _gradient_from_input)


@piece
def read_gradient(
    call: Call, index: int, count: int, keep: Flags, bit: int, centre: Vector, scale: Vector, shift: Vector
) -> tuple[Vector, Vector]:
    """dz and x - centre, for the gradient sums."""
    prefetch(call.x, index + call.reduce_ahead)
    prefetch(call.dy, index + call.reduce_ahead)
    centred = load(call.x, index, count) - centre
    dz = gradient_of_z(call, index, count, bit, fma(centred, scale, shift))
    if call.masked:
        dz, centred = where(keep, dz, 0.0), where(keep, centred, 0.0)
    if call.parks_gradient:
        prefetch(call.dz, index + call.reduce_ahead)
        store(call.dz, index, count, dz)
    if call.one_pass:
        if call.writes_dresidual:
            stream(call.dz, index, count, dz, call.streams != 0)
        stream(call.out, index, count, where(keep, dz * scale, 0.0) if call.masked else dz * scale, call.streams != 0)
    return dz, centred


@piece
def write_gradient(
    call: Call,
    index: int,
    count: int,
    keep: Flags,
    centre: Vector,
    scale: Vector,
    shift: Vector,
    slope: Vector,
    intercept: Vector,
) -> None:
    """dx = dz * scale + (x - centre) * slope + intercept."""
    prefetch(call.x, index + call.write_ahead)
    if not (call.parks_gradient and call.shares_partials):
        prefetch(call.dy, index + call.write_ahead)
    centred = load(call.x, index, count) - centre
    if call.parks_gradient:
        prefetch(call.dz, index + call.reduce_ahead)
        dz = load(call.dz, index, count)
    else:
        dz = gradient_of_z(call, index, count, 0, fma(centred, scale, shift))
    dx = fma(dz, scale, fma(centred, slope, intercept))
    # Where dz was parked in dx, the lines are in cache already.
    bypass = call.streams != 0 and not (call.parks_gradient and not call.writes_dresidual)
    stream(call.out, index, count, where(keep, dx, 0.0) if call.masked else dx, bypass)
