"""The weights of a convolution or linear layer with a BatchNorm merged into it, and when there are none."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from normkit.torch._compat import private
from normkit.torch._convert import frozen_classes, install, known
from normkit.torch._convert.freezing import is_of_frozen_class
from normkit.torch._modules.calls import has_own_forward

_TRANSPOSED = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
LINEAR = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.Linear, *_TRANSPOSED)
_TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-3}
_OTHER_AXIS = "the channel axes differ"
_NOT_FINITE = "the merged weights would not be finite"

Inputs = tuple[tuple[Any, ...], dict[str, Any]]


def _is_wrapped(module: nn.Module) -> bool:
    return not private.is_plain_call(module) or ("forward" in module.__dict__ and not install.has_our_forward(module))


def applies_activation(norm: nn.Module) -> bool:
    kind = type(norm)
    return (
        frozen_classes.has_activation(kind) if frozen_classes.is_frozen_class(kind) else known.applies_activation(kind)
    )


def why_not_foldable(norm: nn.Module) -> str | None:
    kind = type(norm)
    if _is_wrapped(norm):
        return "it has hooks, or a wrapper around its forward"
    if not isinstance(norm, private.BatchNormBase):
        return None if is_of_frozen_class(norm) else "it is not PyTorch's BatchNorm, or a frozen one"
    if norm.running_mean is None:
        return "it keeps no running statistics"
    if has_own_forward(kind) and not known.applies_activation(kind):
        return "its class has a forward of its own"
    return None


def why_not_writable(linear: nn.Module) -> str | None:
    if _is_wrapped(linear):
        return "the layer has hooks, or a wrapper around its forward"
    stored = dict(linear.named_parameters(recurse=False, remove_duplicate=False))
    if "weight" not in stored or ("bias" not in stored and linear.bias is not None):
        return "the layer's weight is parametrized"
    return None


def eps_of(norm: Any) -> float:
    fixed = frozen_classes.fixed_eps(type(norm)) if frozen_classes.is_frozen_class(type(norm)) else None
    return float(norm.eps if fixed is None else fixed)


def _scale_and_shift(norm: Any) -> tuple[Tensor, Tensor]:
    mean, variance = norm.running_mean.cpu().double(), norm.running_var.cpu().double()
    scale = (variance + eps_of(norm)).rsqrt()
    scale = scale if norm.weight is None else scale * norm.weight.cpu().double()
    return scale, (0 if norm.bias is None else norm.bias.cpu().double()) - mean * scale


def _per_leading_axis(values: Tensor, linear: Any) -> Tensor:
    """For weights of shape (a, channels / groups, ...), the value of the channel that each belongs to."""
    groups, weight = getattr(linear, "groups", 1), linear.weight
    values = values.view(groups, -1).repeat_interleave(len(weight) // groups, 0)
    return values.view(*values.shape, *[1] * (weight.dim() - 2))


def _as_stored(linear: Any, weight: Tensor, bias: Tensor) -> dict[str, Tensor]:
    return {"weight": torch.empty_like(linear.weight).copy_(weight), "bias": bias.to(linear.weight)}


def into_previous(linear: Any, norm: Any) -> dict[str, Tensor]:
    scale, shift = _scale_and_shift(norm)
    weight = linear.weight.cpu().double()
    transposed = isinstance(linear, _TRANSPOSED)
    factors = _per_leading_axis(scale, linear) if transposed else scale.view(-1, *[1] * (weight.dim() - 1))
    bias = shift if linear.bias is None else shift + linear.bias.cpu().double() * scale
    return _as_stored(linear, weight * factors, bias)


def into_next(norm: Any, linear: Any) -> dict[str, Tensor]:
    scale, shift = (_per_leading_axis(values, linear) for values in _scale_and_shift(norm))
    weight = linear.weight.cpu().double()
    bias = (weight * shift).flatten(1).sum(1)
    return _as_stored(linear, weight * scale, bias if linear.bias is None else bias + linear.bias.cpu().double())


def close(actual: Tensor, expected: Tensor) -> bool:
    if actual.shape != expected.shape:
        return False
    if not expected.is_floating_point():
        return True  # a label or an index can flip on rounding alone
    tolerance = _TOLERANCES.get(actual.dtype, 0.1)
    tolerance = max(tolerance, 1e-2) if actual.is_cuda and actual.dtype == torch.float32 else tolerance  # TF32
    actual, expected = actual.cpu().double(), expected.cpu().double()
    finite = expected.isfinite()
    return bool((actual[finite] - expected[finite]).norm() <= tolerance * expected[finite].norm())


def _share_channels(linear: Any, norm: Any, between: Tensor) -> bool:
    return bool(between.dim() == linear.weight.dim() and between.shape[1] == len(norm.running_mean))


def _are_finite(merged: dict[str, Tensor]) -> bool:
    return all(values.isfinite().all() for values in merged.values())


def why_not_into_previous(linear: Any, norm: Any, between: Tensor, inputs: Inputs | None) -> str | None:
    """A subclass may standardize its weight, so its merged copy is tried on its `inputs`."""
    if not _share_channels(linear, norm, between):
        return _OTHER_AXIS
    merged = into_previous(linear, norm)
    if not _are_finite(merged):
        return _NOT_FINITE
    if inputs is None:
        return None
    trial = copy.copy(linear)
    vars(trial).update(merged)  # in front of the parameters, which it shares with the original
    scale, shift = (values.view(-1, *[1] * (between.dim() - 2)) for values in _scale_and_shift(norm))
    same = close(trial.forward(*inputs[0], **inputs[1]), between.cpu().double() * scale + shift)
    return None if same else "the layer is not linear in its weight"


def why_not_into_next(norm: Any, linear: Any, between: Tensor) -> str | None:
    if applies_activation(norm):
        return "its own activation comes between"
    if type(linear) not in LINEAR or isinstance(linear, _TRANSPOSED):
        return "the layer is transposed or a subclass, and may pad its input"
    if not isinstance(linear, nn.Linear) and linear.padding_mode == "zeros":
        padding = [size - 1 for size in linear.kernel_size] if linear.padding == "same" else linear.padding
        if padding != "valid" and any(padding):
            return "the convolution pads with zeros"
    if not _share_channels(linear, norm, between):
        return _OTHER_AXIS
    # The layer would sum values that are not yet centred, and its bias would cancel their leading digits.
    offset = (norm.running_mean.double().abs() / (norm.running_var.double() + eps_of(norm)).sqrt()).max()
    if offset > max(8, 1e-5 / torch.finfo(linear.weight.dtype).eps):
        return "the means are so far from 0 that merging would lose precision"
    return None if _are_finite(into_next(norm, linear)) else _NOT_FINITE
