"""Eval-mode BatchNorm of a converted model on small CPU tensors, without gradients.

There the Python around a kernel costs more than fusing saves, and PyTorch's operator is quicker.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from normkit import _private, _settings

# Elements. Fusing pays once a second pass would miss the cache.
_KERNELS_FROM = 1 << 22
_FUSED_FROM = 1 << 18  # of a block's input, which is often narrower than its norms
# The operator computes x * a + b, which loses a digit for each factor of 10 between mean and deviation.
_FARTHEST_MEAN = 16
_IN_PLACE = {
    "relu": lambda z, slope: z.relu_(),
    "relu6": lambda z, slope: z.clamp_(0, 6),
    "leaky_relu": F.leaky_relu_,
    "silu": lambda z, slope: F.silu(z, True),
    "gelu": lambda z, slope: F.gelu(z),
    "hardswish": lambda z, slope: F.hardswish(z, True),
}


def too_small_to_fuse(x: Any) -> bool:
    if torch.is_grad_enabled() or torch.compiler.is_compiling():
        return False
    return type(x) is Tensor and x.is_cpu and x.numel() < _FUSED_FROM


class SmallInference:
    """Left on a layer by an eval-mode call that passed every check, to serve later calls of the same rank."""

    def __init__(self, rank: int) -> None:
        self.rank = rank
        self.checked: Any = None
        self.suitable = False

    def run(self, layer: Any, x: Tensor, activation: Any, slope: float, residual: Any) -> Tensor | None:
        """None where the usual path must run."""
        if layer.training or type(x) is not Tensor or x.dim() != self.rank or not 0 < x.numel() < _KERNELS_FROM:
            return None
        weight, bias, mean, variance, versions = _private.batch_norm_state(layer)
        if mean is None or x.dtype is not mean.dtype or not x.is_cpu:
            return None
        if versions != self.checked:
            if _private.operations_are_watched():
                return None
            self.suitable = bool((mean.square() <= _FARTHEST_MEAN**2 * (variance + layer.eps)).all())
            self.checked = versions
        if not self.suitable or (activation is not None and activation not in _settings.ACTIVATIONS):
            return None
        if residual is None:
            z = torch.batch_norm(x, weight, bias, mean, variance, False, 0.0, layer.eps, False)
        elif type(residual) is Tensor and residual.shape == x.shape and residual.dtype is x.dtype:
            z = torch.batch_norm(x, weight, bias, mean, variance, False, 0.0, layer.eps, False).add_(residual)
        else:
            return None
        return z if activation is None else _IN_PLACE[activation](z, slope)
