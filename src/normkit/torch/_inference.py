"""Eval-mode BatchNorm of a converted model on small CPU tensors, without gradients.

There the Python around a kernel costs more than fusing saves, and PyTorch's operator is quicker.
"""

from typing import Any

import torch
from torch import Tensor

from normkit import _private, _settings
from normkit.torch._portable import ACTIVATIONS

# Elements. Fusing pays once a second pass would miss the cache.
_KERNELS_FROM = 1 << 22
_FUSED_FROM = 1 << 18  # of a block's input, which is often narrower than its norms
# The operator computes x * a + b, which loses a digit for each factor of 10 between mean and deviation.
_FARTHEST_MEAN = 16


def too_small_to_fuse(x: Any) -> bool:
    if torch.is_grad_enabled() or torch.compiler.is_compiling():
        return False
    return type(x) is Tensor and x.is_cpu and x.numel() < _FUSED_FROM


def _means_are_near_zero(layer: Any, mean: Tensor, variance: Tensor, versions: Any) -> bool:
    """The answer stays on the layer until its statistics change."""
    checked, near = layer._near_zero
    if versions != checked:
        if _private.operations_are_watched():
            return False
        near = bool((mean.square() <= _FARTHEST_MEAN**2 * (variance + layer.eps)).all())
        layer.__dict__["_near_zero"] = versions, near
    return bool(near)


def infer_small(layer: Any, x: Any, activation: Any, slope: float, residual: Any) -> Tensor | None:
    """None where the usual path must run."""
    if type(x) is not Tensor or not (x.is_cpu and 0 < x.numel() < _KERNELS_FROM) or x.is_nested:
        return None
    weight, bias, mean, variance, versions = _private.batch_norm_state(layer)
    if mean is None or x.dtype is not mean.dtype or "_compute" in layer.__dict__ or _settings.BACKEND != "auto":
        return None
    if layer._mask_for is not None or (activation is not None and activation not in _settings.ACTIVATIONS):
        return None
    if residual is not None and (
        type(residual) is not Tensor or (residual.shape, residual.dtype) != (x.shape, x.dtype)
    ):
        return None
    layer._check_input_dim(x)
    if not _means_are_near_zero(layer, mean, variance, versions):
        return None
    z = torch.batch_norm(x, weight, bias, mean, variance, False, 0.0, layer.eps, False)
    return ACTIVATIONS[activation](z if residual is None else z.add_(residual), slope, True)
