"""Activations. Each lets NaN through."""

import triton
import triton.language as tl


@triton.jit
def _sigmoid(z):
    return 1 / (1 + tl.exp(-z))


@triton.jit
def _normal_below(z):
    return 0.5 + 0.5 * tl.erf(z * 0.7071067811865476)


@triton.jit
def activate(z, negative_slope, V: tl.constexpr):
    if V.activation == "relu":
        z = tl.where(z < 0, 0, z)
    elif V.activation == "relu6":
        z = tl.where(z < 0, 0, tl.where(z > 6, 6, z))
    elif V.activation == "leaky_relu":
        z = tl.where(z > 0, z, z * negative_slope)
    elif V.activation == "silu":
        z = z * _sigmoid(z)
    elif V.activation == "gelu":
        z = z * _normal_below(z)
    elif V.activation == "hardswish":
        z = z * tl.where(z <= -3, 0, tl.where(z >= 3, 1, z * (1 / 6) + 0.5))
    return z


@triton.jit
def gate_closed(z, V: tl.constexpr):
    closed = z <= 0
    if V.activation == "relu6":
        closed = closed | (z >= 6)
    return closed


@triton.jit
def through_gate(closed, dy, negative_slope, V: tl.constexpr):
    if V.activation == "leaky_relu":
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
    elif V.activation != "":
        dy = through_gate(gate_closed(z, V), dy, negative_slope, V)
    return dy
