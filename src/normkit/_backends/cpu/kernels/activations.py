"""Activations on vectors. Each lets NaN through. `leak` is the negative slope."""

import math
from typing import Any, NamedTuple

import numpy as np

from normkit._backends.cpu.compiler import by_variant, piece
from normkit._backends.cpu.kernels.call import Call
from normkit._backends.cpu.kernels.simd import (
    Flags,
    Vector,
    absolute,
    by_precision,
    fma,
    polynomial,
    power_of_two,
    where,
)
from normkit._core.activations import TANH_CUBIC, TANH_LINEAR

_LOG2_E = 1 / math.log(2)
_LN2_HIGH = 0.693145751953125  # few bits, so that whole multiples of it are exact
_LN2_LOW = 1.4286068203094173e-06
_rounder = by_precision(1.5 * 2**23, 1.5 * 2**52)
_underflow = by_precision(87.0, 708.0)
_exp_of_negative = polynomial(lambda double: [(-1) ** n / math.factorial(n) for n in range(14 if double else 7)])


@piece
def _decay(a: Vector) -> Vector:
    """exp(-a) for a >= 0."""
    halvings = fma(a, _LOG2_E, _rounder(a)) - _rounder(a)
    rest = fma(halvings, -_LN2_LOW, fma(halvings, -_LN2_HIGH, a))
    return where(a > _underflow(a), 0.0, _exp_of_negative(rest) * power_of_two(0.0 - halvings))


def _fit_normal_tail(double: bool) -> list[float]:
    """P(Z > a) * exp(a * a / 2), which is smooth in u = (4 - a) / (4 + a), fitted for a up to 12."""

    def scaled_tail(u: np.ndarray) -> list[float]:
        return [math.erfc(a / math.sqrt(2)) / 2 * math.exp(a * a / 2) for a in 4 * (1 - u) / (1 + u)]

    fit = np.polynomial.Chebyshev.interpolate(lambda u: np.array(scaled_tail(u)), 20 if double else 8, (-0.5, 1))
    return [float(value) for value in fit.convert(kind=np.polynomial.Polynomial).coef]


_scaled_tail = polynomial(_fit_normal_tail)
_NORMAL_PEAK = 1 / math.sqrt(2 * math.pi)


@piece
def _normal_distribution(z: Vector) -> tuple[Vector, Vector]:
    """P(Z < z) and the density at z."""
    bell = _decay(z * z * 0.5)
    tail = bell * _scaled_tail(8.0 / (absolute(z) + 4.0) - 1.0)
    return where(z < 0.0, tail, 1.0 - tail), bell * _NORMAL_PEAK


@piece
def _sigmoid(z: Vector) -> Vector:
    decay = _decay(absolute(z))
    return where(z < 0.0, decay, 1.0) / (decay + 1.0)


@piece
def _identity(call: Call, z: Vector, leak: Vector) -> Vector:
    return z


@piece
def _identity_gradient(call: Call, z: Vector, dy: Vector, leak: Vector) -> Vector:
    return dy


@piece
def _relu(call: Call, z: Vector, leak: Vector) -> Vector:
    return where(z < 0.0, 0.0, z)


@piece
def _relu6(call: Call, z: Vector, leak: Vector) -> Vector:
    return where(z < 0.0, 0.0, where(z > 6.0, 6.0, z))


@piece
def _leaky_relu(call: Call, z: Vector, leak: Vector) -> Vector:
    return where(z > 0.0, z, z * leak)


@piece
def _not_positive(call: Call, z: Vector) -> Flags:
    return z <= 0.0


@piece
def _outside_0_to_6(call: Call, z: Vector) -> Flags:
    return (z <= 0.0) | (z >= 6.0)


@piece
def _block(call: Call, closed: Flags, dy: Vector, leak: Vector) -> Vector:
    return where(closed, 0.0, dy)


@piece
def _leak(call: Call, closed: Flags, dy: Vector, leak: Vector) -> Vector:
    return where(closed, dy * leak, dy)


@piece
def _gated_gradient(call: Call, z: Vector, dy: Vector, leak: Vector) -> Vector:
    return through_gate(call, gate_closed(call, z), dy, leak)


@piece
def _silu(call: Call, z: Vector, leak: Vector) -> Vector:
    return z * _sigmoid(z)


@piece
def _silu_gradient(call: Call, z: Vector, dy: Vector, leak: Vector) -> Vector:
    sigmoid = _sigmoid(z)
    return dy * sigmoid * fma(z, 1.0 - sigmoid, 1.0)


@piece
def _gelu(call: Call, z: Vector, leak: Vector) -> Vector:
    return z * _normal_distribution(z)[0]


@piece
def _gelu_gradient(call: Call, z: Vector, dy: Vector, leak: Vector) -> Vector:
    below, density = _normal_distribution(z)
    return dy * fma(z, density, below)


@piece
def _hardswish(call: Call, z: Vector, leak: Vector) -> Vector:
    return z * where(z <= -3.0, 0.0, where(z >= 3.0, 1.0, fma(z, 1 / 6, 0.5)))


@piece
def _hardswish_gradient(call: Call, z: Vector, dy: Vector, leak: Vector) -> Vector:
    return where(z <= -3.0, 0.0, where(z >= 3.0, dy, dy * fma(z, 1 / 3, 0.5)))


@piece
def _gelu_tanh(call: Call, z: Vector, leak: Vector) -> Vector:
    return z * _sigmoid(z * fma(z * z, TANH_CUBIC, TANH_LINEAR))


@piece
def _gelu_tanh_gradient(call: Call, z: Vector, dy: Vector, leak: Vector) -> Vector:
    sigmoid = _sigmoid(z * fma(z * z, TANH_CUBIC, TANH_LINEAR))
    return dy * sigmoid * fma(z * (1.0 - sigmoid), fma(z * z, 3 * TANH_CUBIC, TANH_LINEAR), 1.0)


@piece
def _tanh_of_softplus(z: Vector) -> tuple[Vector, Vector]:
    """And its derivative. With e = exp(z), it is n / (n + 2) for n = e (e + 2); above 0, both are divided by e²."""
    decay = _decay(absolute(z))
    above = where(z < 0.0, decay * (decay + 2.0), fma(decay, 2.0, 1.0))
    inverse = 1.0 / (above + where(z < 0.0, 2.0, decay * decay * 2.0))
    return above * inverse, where(z < 0.0, decay, decay * decay) * (decay + 1.0) * 4.0 * inverse * inverse


@piece
def _mish(call: Call, z: Vector, leak: Vector) -> Vector:
    return z * _tanh_of_softplus(z)[0]


@piece
def _mish_gradient(call: Call, z: Vector, dy: Vector, leak: Vector) -> Vector:
    tanh, derivative = _tanh_of_softplus(z)
    return dy * fma(z, derivative, tanh)


_expm1_over_z = polynomial(lambda double: [1 / math.factorial(n + 1) for n in range(12 if double else 6)])


@piece
def _elu(call: Call, z: Vector, leak: Vector) -> Vector:
    # Near 0, exp(z) - 1 would cancel.
    return where(z > 0.0, z, where(z > -0.25, z * _expm1_over_z(z), _decay(absolute(z)) - 1.0))


@piece
def _elu_gradient(call: Call, z: Vector, dy: Vector, leak: Vector) -> Vector:
    return where(z > 0.0, dy, dy * _decay(absolute(z)))


class Activation(NamedTuple):
    value: Any
    gradient: Any = _gated_gradient
    closed: Any = _not_positive  # these two serve the gated activations only
    through_gate: Any = _block


_TABLE = {
    None: Activation(_identity, _identity_gradient),
    "relu": Activation(_relu),
    "relu6": Activation(_relu6, closed=_outside_0_to_6),
    "leaky_relu": Activation(_leaky_relu, through_gate=_leak),
    "silu": Activation(_silu, _silu_gradient),
    "gelu": Activation(_gelu, _gelu_gradient),
    "hardswish": Activation(_hardswish, _hardswish_gradient),
    "gelu_tanh": Activation(_gelu_tanh, _gelu_tanh_gradient),
    "mish": Activation(_mish, _mish_gradient),
    "elu": Activation(_elu, _elu_gradient),
    "prelu": Activation(_leaky_relu, through_gate=_leak),
}

activate = by_variant(lambda variant: _TABLE[variant.activation].value)
activation_gradient = by_variant(lambda variant: _TABLE[variant.activation].gradient)
gate_closed = by_variant(lambda variant: _TABLE[variant.activation].closed)
through_gate = by_variant(lambda variant: _TABLE[variant.activation].through_gate)
