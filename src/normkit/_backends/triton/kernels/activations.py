"""Activations. Each lets NaN through."""

import triton
import triton.language as tl

from normkit._core.activations import TANH_CUBIC, TANH_LINEAR

_LINEAR, _CUBIC = tl.constexpr(TANH_LINEAR), tl.constexpr(TANH_CUBIC)


@triton.jit
def _sigmoid(z):
    return 1 / (1 + tl.exp(-z))


@triton.jit
def _normal_below(z):
    return 0.5 + 0.5 * tl.erf(z * 0.7071067811865476)


@triton.jit
def _tanh_of_softplus(z):
    """And its derivative. With e = exp(z), it is n / (n + 2) for n = e (e + 2); above 0, both are divided by e²."""
    decay = tl.exp(-tl.abs(z))
    above = tl.where(z < 0, decay * (decay + 2), decay * 2 + 1)
    inverse = 1 / (above + tl.where(z < 0, 2, decay * decay * 2))
    return above * inverse, tl.where(z < 0, decay, decay * decay) * (decay + 1) * 4 * inverse * inverse


@triton.jit
def _expm1(z, V: tl.constexpr):
    """For z <= 0. Near 0, exp(z) - 1 would cancel."""
    series = z * 0 + 1
    for term in tl.static_range(12 if V.double else 6, 1, -1):
        series = 1 + series * (z * (1 / term))
    return tl.where(z > -0.25, z * series, tl.exp(-tl.abs(z)) - 1)


@triton.jit
def activate(z, negative_slope, V: tl.constexpr):
    if V.activation == "relu":
        z = tl.where(z < 0, 0, z)
    elif V.activation == "relu6":
        z = tl.where(z < 0, 0, tl.where(z > 6, 6, z))
    elif V.activation == "leaky_relu" or V.activation == "prelu":
        z = tl.where(z > 0, z, z * negative_slope)
    elif V.activation == "silu":
        z = z * _sigmoid(z)
    elif V.activation == "gelu":
        z = z * _normal_below(z)
    elif V.activation == "hardswish":
        z = z * tl.where(z <= -3, 0, tl.where(z >= 3, 1, z * (1 / 6) + 0.5))
    elif V.activation == "gelu_tanh":
        z = z * _sigmoid(z * (_LINEAR + _CUBIC * z * z))
    elif V.activation == "mish":
        z = z * _tanh_of_softplus(z)[0]
    elif V.activation == "elu":
        z = tl.where(z > 0, z, _expm1(z, V))
    return z


@triton.jit
def gate_closed(z, V: tl.constexpr):
    closed = z <= 0
    if V.activation == "relu6":
        closed = closed | (z >= 6)
    return closed


@triton.jit
def through_gate(closed, dy, negative_slope, V: tl.constexpr):
    if V.activation == "leaky_relu" or V.activation == "prelu":
        return tl.where(closed, dy * negative_slope, dy)
    else:
        return tl.where(closed, 0, dy)


@triton.jit
def activation_gradient(z, dy, negative_slope, V: tl.constexpr):
    if V.activation == "silu":
        sigmoid = _sigmoid(z)
        dy = dy * sigmoid * (1 + z * (1 - sigmoid))
    elif V.activation == "gelu":
        dy = dy * (_normal_below(z) + z * tl.exp(-0.5 * z * z) * 0.3989422804014327)
    elif V.activation == "hardswish":
        dy = tl.where(z <= -3, 0, tl.where(z >= 3, dy, dy * (z * (1 / 3) + 0.5)))
    elif V.activation == "gelu_tanh":
        sigmoid = _sigmoid(z * (_LINEAR + _CUBIC * z * z))
        dy = dy * sigmoid * (1 + z * (1 - sigmoid) * (_LINEAR + z * z * 3 * _CUBIC))
    elif V.activation == "mish":
        tanh, derivative = _tanh_of_softplus(z)
        dy = dy * (tanh + z * derivative)
    elif V.activation == "elu":
        dy = tl.where(z > 0, dy, dy * tl.exp(-tl.abs(z)))
    elif V.activation != "":
        dy = through_gate(gate_closed(z, V), dy, negative_slope, V)
    return dy
