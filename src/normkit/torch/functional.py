"""`torch.nn.functional`'s norms, with the same signatures.

Each also takes `activation`, `negative_slope`, `scale`, `shift`, `residual` and `mask`, and computes
activation(norm(input) * (1 + scale) + shift + residual) with the positions where `mask` is False left out.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypedDict, Unpack

import torch
from torch import Tensor
from torch.fx import Proxy

from normkit import _moved
from normkit._core.activations import DEFAULT_SLOPE
from normkit._core.call import Call
from normkit._core.settings import Kind, Norm
from normkit.torch._run import modulation
from normkit.torch._run.checks import as_number
from normkit.torch._run.dispatch import add_normalize, normalize

__all__ = ["add_layer_norm", "add_rms_norm", "batch_norm", "group_norm", "instance_norm", "layer_norm", "rms_norm"]
__getattr__ = _moved.finder(__name__)


class Fused(TypedDict, total=False):
    activation: str | None
    negative_slope: float | Tensor
    scale: Tensor | None
    shift: Tensor | None
    residual: Tensor | None
    mask: Tensor | None


def _normalize(
    kind: Kind,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    groups: int = 1,
    shape: int | Sequence[int] = (),
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    from_batch: bool = True,
    momentum: float = 0.0,
    *,
    activation: str | None = None,
    negative_slope: Any = DEFAULT_SLOPE,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    residual: Tensor | None = None,
    mask: Tensor | None = None,
    _run: Callable[[Call[Tensor]], Tensor] = normalize,
) -> Tensor:
    axes = (shape,) if isinstance(shape, int) else tuple(shape)
    norm = Norm(
        kind, as_number(eps), activation, negative_slope, from_running=not from_batch, groups=groups, shape=axes
    )
    call = Call(norm, x, weight, bias, residual, mask, running_mean, running_var)
    call.updates, call.momentum = bool(from_batch) and running_mean is not None, as_number(momentum)
    if scale is not None or shift is not None or activation == "prelu":
        modulation.take(call, scale, shift)
    return _run(call)


def _node(function: Callable[..., Tensor], x: Proxy, *arguments: object, **fused: object) -> Tensor:
    """Under `torch.fx` a function is one node, as PyTorch's are."""
    return x.tracer.create_proxy("call_function", function, (x, *arguments), fused)  # type: ignore[return-value]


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
    if isinstance(input, Proxy):
        return _node(batch_norm, input, running_mean, running_var, weight, bias, training, momentum, eps, **fused)
    return _normalize(
        "batch", input, weight, bias, eps,
        running_mean=running_mean, running_var=running_var, from_batch=training, momentum=momentum, **fused,
    )  # fmt: skip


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
    if isinstance(input, Proxy):
        arguments = (running_mean, running_var, weight, bias, use_input_stats, momentum, eps)
        return _node(instance_norm, input, *arguments, **fused)
    return _normalize(
        "instance", input, weight, bias, eps,
        running_mean=running_mean, running_var=running_var, from_batch=use_input_stats, momentum=momentum, **fused,
    )  # fmt: skip


def group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    **fused: Unpack[Fused],
) -> Tensor:
    """Statistics per sample and group of channels."""
    if isinstance(input, Proxy):
        return _node(group_norm, input, num_groups, weight, bias, eps, **fused)
    return _normalize("group", input, weight, bias, eps, groups=num_groups, **fused)


def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    **fused: Unpack[Fused],
) -> Tensor:
    """Statistics over the trailing axes."""
    if isinstance(input, Proxy):
        return _node(layer_norm, input, normalized_shape, weight, bias, eps, **fused)
    return _normalize("layer", input, weight, bias, eps, shape=normalized_shape, **fused)


def rms_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
    **fused: Unpack[Fused],
) -> Tensor:
    """Divides by the root mean square over the trailing axes."""
    if isinstance(input, Proxy):
        return _node(rms_norm, input, normalized_shape, weight, eps, **fused)
    eps = default_rms_eps(input) if eps is None else eps
    return _normalize("rms", input, weight, None, eps, shape=normalized_shape, **fused)


def _added(norm: Callable[..., Any], x: Tensor, shortcut: Tensor, *arguments: object, **fused: object) -> Any:
    if isinstance(x, Proxy):
        return norm(total := x + shortcut, *arguments, **fused), total
    return norm(x, *arguments, **fused, _run=lambda call: add_normalize(call, shortcut))


def add_layer_norm(
    input: Tensor,
    shortcut: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    **fused: Unpack[Fused],
) -> tuple[Tensor, Tensor]:
    """`layer_norm` of input + shortcut, and that sum."""
    return _added(layer_norm, input, shortcut, normalized_shape, weight, bias, eps, **fused)


def add_rms_norm(
    input: Tensor,
    shortcut: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
    **fused: Unpack[Fused],
) -> tuple[Tensor, Tensor]:
    """`rms_norm` of input + shortcut, and that sum."""
    return _added(rms_norm, input, shortcut, normalized_shape, weight, eps, **fused)
