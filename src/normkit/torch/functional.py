"""`torch.nn.functional`'s norms, with the same signatures.

Each also takes `activation`, `negative_slope`, `residual` and `mask`, and computes
activation(norm(input) + residual) with the positions where `mask` is False left out.
"""

from collections.abc import Sequence
from typing import TypedDict, Unpack

import torch
from torch import Tensor

from normkit._settings import Kind, Norm, check_momentum
from normkit.torch._dispatch import normalize
from normkit.torch._operands import NO_RUNNING, Operands, Running

__all__ = ["batch_norm", "group_norm", "instance_norm", "layer_norm", "rms_norm"]


class Fused(TypedDict, total=False):
    activation: str | None
    negative_slope: float
    residual: Tensor | None
    mask: Tensor | None


def _call(
    norm: Norm,
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running: Running,
    *,
    activation: str | None = None,
    negative_slope: float = 0.01,
    residual: Tensor | None = None,
    mask: Tensor | None = None,
) -> Tensor:
    if isinstance(input, torch.fx.Proxy):
        fused = {"activation": activation, "negative_slope": negative_slope, "residual": residual, "mask": mask}
        return input.tracer.create_proxy("call_function", _call, (norm, input, weight, bias, running), fused)
    if activation is not None:
        norm = Norm(norm.kind, norm.eps, activation, negative_slope, *norm[4:])
    return normalize(norm, Operands(input, weight, bias, residual, mask), running)


def _running(mean: Tensor | None, variance: Tensor | None, from_batch: bool, momentum: float) -> Running:
    updates = bool(from_batch) and mean is not None
    if updates and momentum is None:
        raise TypeError("momentum must be a number here; only the layers count batches for momentum=None")
    check_momentum(momentum)
    return Running(mean, variance, None, updates, momentum)


def _trailing(kind: Kind, eps: float, shape: int | Sequence[int]) -> Norm:
    return Norm(kind, eps, None, 0.01, False, 1, (shape,) if isinstance(shape, int) else tuple(shape))


def default_rms_eps(input: Tensor) -> float:
    """The machine epsilon of the arithmetic, as in PyTorch."""
    return 2.0**-52 if getattr(input, "dtype", None) == torch.float64 else 2.0**-23


def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    **fused: Unpack[Fused],
) -> Tensor:
    """Statistics per channel, over the batch and all positions."""
    running = _running(running_mean, running_var, training, momentum)
    return _call(Norm("batch", eps, None, 0.01, not training), input, weight, bias, running, **fused)


def instance_norm(
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
    **fused: Unpack[Fused],
) -> Tensor:
    """Statistics per sample and channel."""
    running = _running(running_mean, running_var, use_input_stats, momentum)
    return _call(Norm("instance", eps, None, 0.01, not use_input_stats), input, weight, bias, running, **fused)


def group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    **fused: Unpack[Fused],
) -> Tensor:
    """Statistics per sample and group of channels."""
    return _call(Norm("group", eps, None, 0.01, False, num_groups), input, weight, bias, NO_RUNNING, **fused)


def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    **fused: Unpack[Fused],
) -> Tensor:
    """Statistics over the trailing axes."""
    return _call(_trailing("layer", eps, normalized_shape), input, weight, bias, NO_RUNNING, **fused)


def rms_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
    **fused: Unpack[Fused],
) -> Tensor:
    """Divides by the root mean square over the trailing axes."""
    norm = _trailing("rms", default_rms_eps(input) if eps is None else eps, normalized_shape)
    return _call(norm, input, weight, None, NO_RUNNING, **fused)
