"""Checks of the numbers in and around a norm of any class: not finite, too large for 16 bits, too small for eps."""

import itertools
import math
import numbers
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from normkit.torch._compat import private
from normkit.torch._convert.explain import is_known_norm
from normkit.torch._convert.freezing import has_statistics, is_of_frozen_class
from normkit.torch._run.plain import with_channel_axis
from normkit.torch._tools import merging
from normkit.torch._tools.batches import tensors_in
from normkit.torch._tools.diagnose.finding import Finding

HALF_MAX = torch.finfo(torch.float16).max
HEADROOM = 4  # the least that a float16 input should have
SERIOUS_EPS_RATIO = 10
OUTLIER_RATIO = 50  # a channel's root mean square over the median channel's
_ROWS = 1024  # of a batch, for the median variance


def first_tensor(value: Any) -> Tensor | None:
    return next((x for x in tensors_in(value) if x.is_floating_point() and not x.is_nested and x.numel()), None)


def eps_of(layer: Any) -> float | None:
    if is_of_frozen_class(layer):
        return merging.eps_of(layer)
    given = (getattr(layer, name, None) for name in ("eps", "variance_epsilon", "epsilon"))
    return next((float(eps) for eps in given if isinstance(eps, numbers.Real)), None)


def _channel_axis(layer: Any, x: Tensor) -> int:
    """By the size of its weight. LayerNorm subclasses for images normalize axis 1."""
    if isinstance(layer, nn.GroupNorm | private.BatchNormBase) or has_statistics(layer):
        return min(1, x.dim() - 1)
    if isinstance(layer, private.InstanceNormBase):
        return int(not private.is_one_sample(layer, x))
    weight = next(layer.parameters(), None)
    on_axis_1 = weight is not None and x.dim() > 2 and x.shape[1] == weight.numel() != x.shape[-1]
    return 1 if on_axis_1 else x.dim() - 1


def _variances(layer: Any, x: Tensor, axis: int) -> Tensor:
    """Of the sets of values that share statistics."""
    if isinstance(layer, nn.GroupNorm) and x.dim() > 1 and not x.shape[1] % layer.num_groups:
        rows = x.reshape(len(x) * layer.num_groups, -1)
    elif isinstance(layer, private.InstanceNormBase):
        rows = x.reshape(math.prod(x.shape[: axis + 1]), -1)
    elif isinstance(layer, private.BatchNormBase):
        rows = x.movedim(axis, 0).reshape(x.shape[axis], -1)
    elif isinstance(layer, nn.LayerNorm | nn.RMSNorm) and len(layer.normalized_shape) > 1:
        rows = x.reshape(-1, math.prod(layer.normalized_shape))
    else:
        rows = x.movedim(axis, -1).reshape(-1, x.shape[axis])
    rows = rows[:: -(-len(rows) // _ROWS)].float()
    centres = not (isinstance(layer, nn.RMSNorm) or "rms" in type(layer).__name__.lower())
    return rows.var(1, correction=0) if centres else rows.square().mean(1)


def _in_float32(value: Any) -> Any:
    return value.float() if isinstance(value, Tensor) and value.is_floating_point() else value


@dataclass
class Values:
    peak: float = 0.0  # the input's largest finite magnitude
    half: bool = False  # whether the input is float16
    nan_input: bool = False
    infinite_input: bool = False
    non_finite_output: bool = False
    overflows_inside: bool = False
    variance: float | None = None  # the largest of the batches' medians
    squares: Tensor | None = None  # summed per channel, where channels share statistics

    @property
    def non_finite_input(self) -> bool:
        return self.nan_input or self.infinite_input


class ValueWatcher:
    def __init__(self) -> None:
        self.seen: dict[Any, Values] = {}  # in the order of first calls
        self._repeating = False

    def record_input(self, layer: Any, x: Tensor, mask: Tensor | None) -> None:
        if self._repeating or not x.numel():
            return
        values, counted, x = self.seen.setdefault(layer, Values()), with_channel_axis(mask, x), torch.atleast_1d(x)
        x = x if counted is None else x.where(counted, 0)
        peak = float(torch.maximum(x.amax(), -x.amin()))
        values.half |= x.dtype == torch.float16
        if not math.isfinite(peak):
            values.nan_input |= math.isnan(peak)
            values.infinite_input |= math.isinf(peak)
            return
        values.peak = max(values.peak, peak)
        if has_statistics(layer):
            return
        axis = _channel_axis(layer, x)
        variances = _variances(layer, x, axis)
        if variances.any():  # padding is constant
            values.variance = max(values.variance or 0, float(variances[variances > 0].median()))
        if not isinstance(layer, private.BatchNormBase | private.InstanceNormBase):
            squares = x.movedim(axis, -1).reshape(-1, x.shape[axis]).float().square().sum(0).cpu().double()
            same = values.squares is not None and values.squares.shape == squares.shape
            values.squares = values.squares + squares if same and values.squares is not None else squares

    def record_output(self, layer: Any, arguments: tuple[Any, ...], keywords: dict[str, Any], output: Any) -> None:
        values, y = self.seen.get(layer), first_tensor(output)
        if values is None or y is None or self._repeating:
            return
        values.non_finite_output |= not y.isfinite().all()
        # A hand-written norm that squares in float16 gives zeros, which look like any other number.
        if values.half and values.peak**2 > HALF_MAX and not (is_known_norm(layer) or values.overflows_inside):
            state = itertools.chain(layer.named_parameters(), layer.named_buffers())
            self._repeating = True
            try:
                with torch.autocast(y.device.type, enabled=False):
                    wide = torch.func.functional_call(
                        layer,
                        {name: _in_float32(tensor) for name, tensor in state},
                        tuple(map(_in_float32, arguments)),
                        {name: _in_float32(value) for name, value in keywords.items()},
                    )
            finally:
                self._repeating = False
            expected = first_tensor(wide)
            values.overflows_inside = expected is not None and not merging.close(y, expected)


def _non_finite_weights(model: nn.Module) -> dict[str, str]:
    """Each module with such weights of its own, and what they are."""
    found: dict[str, str] = {}
    for path, parameter in model.named_parameters():
        if parameter.is_meta or not parameter.is_floating_point() or parameter.layout is not torch.strided:
            continue
        values = parameter.detach() if parameter.dtype.itemsize > 1 else parameter.detach().float()
        if count := values.numel() - int(values.isfinite().count_nonzero()):
            found.setdefault(path.rpartition(".")[0], f"{path} has {count} NaN or infinite values of {values.numel()}")
    return found


def _non_finite(model: nn.Module, names: Mapping[Any, str], seen: dict[Any, Values]) -> Iterator[Finding]:
    """Such values spread, so only the first norm that meets them is named."""
    weights, diverged = _non_finite_weights(model), "Training diverged: go back to an earlier checkpoint."
    for layer, values in seen.items():
        name, overflow = names[layer], values.half and values.infinite_input and not weights
        if overflow:
            message = f"Its float16 input has passed {HALF_MAX:.0f}. Run the layers before it in bfloat16 or float32."
            yield Finding(name, "overflow", message, serious=True)
        elif values.non_finite_input:
            cause = next((owner for owner in weights if owner not in names.values()), None)
            fix = "Check the data." if cause is None else f"{weights.pop(cause)}. {diverged}"
            yield Finding(name, "non-finite", f"Its input holds NaN or infinity. {fix}", serious=True)
        elif values.non_finite_output and name not in weights and not values.overflows_inside:
            message = "Its input is finite, and its output is not. Check its eps, and the width of its type."
            yield Finding(name, "non-finite", message, serious=True)
        if values.non_finite_input or values.non_finite_output or name in weights:
            break
    for name, evidence in weights.items():
        yield Finding(name, "non-finite", f"{evidence}. {diverged}", serious=True)


def _overflow(name: str, layer: Any, values: Values) -> Iterator[Finding]:
    reach = f"Its input reaches {values.peak:.3g}"
    if values.overflows_inside:
        message = (
            f"{reach}, and its float16 arithmetic differs from float32's. Compute it in float32, as nn.RMSNorm does."
        )
        yield Finding(name, "overflow", message, serious=True, size=values.peak)
    elif values.peak > HALF_MAX / (HEADROOM if values.half else 1):
        message = f"{reach}, and float16 ends at {HALF_MAX:.0f}. For 16 bits, use bfloat16."
        yield Finding(name, "overflow", message, size=values.peak)


def _large_eps(name: str, layer: Any, values: Values) -> Iterator[Finding]:
    eps, variance = eps_of(layer), values.variance
    if has_statistics(layer):
        live = layer.running_var[layer.running_var > 1e-8]  # the others are dead channels
        variance = float(live.median()) if 2 * live.numel() > layer.running_var.numel() else None
    if eps is not None and variance is not None and eps > variance:
        message = (
            f"eps={eps:g} is {eps / variance:.3g} times the typical variance of its input, so the output has "
            f"{math.sqrt(variance / (variance + eps)):.0%} of its usual size. Use training's eps, or in a new model "
            "lower it or scale the input up."
        )
        yield Finding(name, "large-eps", message, serious=eps > SERIOUS_EPS_RATIO * variance, size=eps / variance)


def _outlier_channels(name: str, layer: Any, values: Values) -> Iterator[Finding]:
    if values.squares is None or not values.squares.median() > 0:
        return
    ratios = (values.squares / values.squares.median()).sqrt()
    if ratios.max() > OUTLIER_RATIO:
        channels = [
            channel for channel in ratios.argsort(descending=True)[:5].tolist() if ratios[channel] > OUTLIER_RATIO
        ]
        message = (
            f"Input channels {channels} are up to {ratios.max():.0f} times as large as the median one, and set the "
            "scale for the others. Trained transformers often have such channels; quantize them apart from the rest."
        )
        yield Finding(name, "outlier-channels", message, size=float(ratios.max()))


def value_findings(model: nn.Module, names: Mapping[Any, str], seen: dict[Any, Values]) -> Iterator[Finding]:
    """`names` has every norm. A residual stream carries one cause to many, so each kind is one finding."""
    yield from _non_finite(model, names, seen)
    for check in (_overflow, _large_eps, _outlier_channels):
        layers = dict.fromkeys([*seen, *names])
        found = [finding for layer in layers for finding in check(names[layer], layer, seen.get(layer, Values()))]
        if found:
            first = max(found, key=lambda finding: finding.serious)
            others = f" So it is in {len(found) - 1} more layers." if found[1:] else ""
            yield first._replace(message=first.message + others)
