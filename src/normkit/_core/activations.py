"""One record for each activation: its formula and its traits. Each maps 0 to 0, and lets NaN through."""

import math
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

type Values = Any  # an array of `xp`, which is `numpy` or `torch`; the two share no type
# (xp, z, negative_slope) -> the value, and the derivative
type Formula = Callable[[ModuleType, Values, Values], tuple[Values, Values]]


# (1 + tanh(u)) / 2 is sigmoid(2 u). These are the coefficients of 2 u in GELU's approximation.
TANH_LINEAR = 2 * math.sqrt(2 / math.pi)
TANH_CUBIC = 0.044715 * TANH_LINEAR


class Activation(NamedTuple):
    name: str
    module: str  # its class in `torch.nn`
    formula: Formula
    gated: bool = False  # the derivative is 1 or the negative slope, so backward needs one bit an element
    has_slope: bool = False  # the others have a negative slope of 0
    costly: bool = False  # the derivative is worth storing between two passes
    learned: bool = False  # the negative slope is a parameter, with a value for each channel
    approximate: str = "none"  # of PyTorch's GELU

    @property
    def function(self) -> str:
        """Its name in `torch.nn.functional`."""
        return self.name.removesuffix(f"_{self.approximate}")


def _relu(xp: ModuleType, z: Values, slope: float) -> tuple[Values, Values]:
    return xp.clip(z, 0, None), xp.where(z <= 0, 0, xp.ones_like(z))


def _relu6(xp: ModuleType, z: Values, slope: float) -> tuple[Values, Values]:
    return xp.clip(z, 0, 6), xp.where((z <= 0) | (z >= 6), 0, xp.ones_like(z))


def _leaky_relu(xp: ModuleType, z: Values, slope: Values) -> tuple[Values, Values]:
    derivative = xp.where(z <= 0, slope, xp.ones_like(z))
    return z * derivative, derivative


def _sigmoid(xp: ModuleType, z: Values) -> Values:
    return xp.exp(-xp.logaddexp(xp.zeros_like(z), -z))


def _silu(xp: ModuleType, z: Values, slope: float) -> tuple[Values, Values]:
    sigmoid = _sigmoid(xp, z)
    return z * sigmoid, sigmoid * (1 + z * (1 - sigmoid))


def _gelu(xp: ModuleType, z: Values, slope: float) -> tuple[Values, Values]:
    erfc = getattr(xp, "erfc", None) or xp.vectorize(math.erfc, otypes=[float])
    below = erfc(-z / math.sqrt(2)) / 2
    return z * below, below + z * xp.exp(-z * z / 2) / math.sqrt(2 * math.pi)


def _gelu_tanh(xp: ModuleType, z: Values, slope: float) -> tuple[Values, Values]:
    sigmoid = _sigmoid(xp, z * (TANH_LINEAR + TANH_CUBIC * z * z))
    return z * sigmoid, sigmoid * (1 + z * (1 - sigmoid) * (TANH_LINEAR + 3 * TANH_CUBIC * z * z))


def _mish(xp: ModuleType, z: Values, slope: float) -> tuple[Values, Values]:
    tanh = xp.tanh(xp.logaddexp(xp.zeros_like(z), z))
    return z * tanh, tanh + z * _sigmoid(xp, z) * (1 - tanh * tanh)


def _elu(xp: ModuleType, z: Values, slope: float) -> tuple[Values, Values]:
    negative = xp.clip(z, None, 0)
    return xp.where(z > 0, z, xp.expm1(negative)), xp.exp(negative)


def _hardswish(xp: ModuleType, z: Values, slope: float) -> tuple[Values, Values]:
    return z * xp.clip(z / 6 + 0.5, 0, 1), xp.where(z <= -3, 0, xp.where(z >= 3, 1, z / 3 + 0.5))


ACTIVATIONS = {
    activation.name: activation
    for activation in (
        Activation("relu", "ReLU", _relu, gated=True),
        Activation("relu6", "ReLU6", _relu6, gated=True),
        Activation("leaky_relu", "LeakyReLU", _leaky_relu, gated=True, has_slope=True),
        Activation("silu", "SiLU", _silu, costly=True),
        Activation("gelu", "GELU", _gelu, costly=True),
        Activation("hardswish", "Hardswish", _hardswish),
        Activation("gelu_tanh", "GELU", _gelu_tanh, costly=True, approximate="tanh"),
        Activation("mish", "Mish", _mish, costly=True),
        Activation("elu", "ELU", _elu, costly=True),
        Activation("prelu", "PReLU", _leaky_relu, learned=True),
    )
}
DEFAULT_SLOPE = 0.01


def is_gated(name: str | None) -> bool:
    return name is not None and ACTIVATIONS[name].gated
