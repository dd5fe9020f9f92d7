"""The moments of a layer's input, for the tools that pool them over many batches."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from normkit._core import formulas
from normkit._core.call import Call
from normkit._core.formulas import Moments
from normkit._core.settings import Norm
from normkit.torch._compat import private
from normkit.torch._run.dispatch import normalize
from normkit.torch._run.plain import with_channel_axis


def values_per_channel(x: Tensor, mask: Tensor | None) -> int:
    return x.numel() // max(x.shape[1], 1) if mask is None else int(mask.count_nonzero())


def on_batch_statistics(call: Call[Tensor]) -> Call[Tensor]:
    """Eval mode allows eps = 0, which batch statistics do not."""
    norm = call.norm._replace(from_running=False, eps=call.norm.eps or 1e-30)
    return call.replace(norm=norm, running_mean=None, running_var=None)


def channel_moments(x: Tensor, mask: Tensor | None) -> Moments:
    """In float64, on the CPU. A channel that is not finite counts as empty."""
    counted = with_channel_axis(mask, x)
    count = values_per_channel(x, mask)
    wide = torch.float32 if x.device.type == "mps" else torch.float64
    mean, variance = torch.full((2, x.shape[1]), torch.nan, dtype=wide, device=x.device).unbind()
    if count > 1:
        norm = Norm("batch", 1.0, unbiased=False)
        # With momentum 1 the update replaces these values, unless it is not finite.
        normalize(
            Call(
                norm,
                x,
                mask=mask,
                running_mean=mean.zero_(),
                running_var=variance.fill_(-1),
                updates=True,
                momentum=1.0,
            )
        )
    elif count == 1:
        mean = (x if counted is None else torch.where(counted, x, 0)).movedim(1, 0).flatten(1).sum(1)
        variance = torch.zeros_like(variance)
    mean, variance = mean.cpu().double(), variance.cpu().double()
    usable = mean.isfinite() & (variance >= 0)
    return Moments(usable.double() * count, torch.where(usable, mean, 0), torch.where(usable, variance, 0))


def _average(parts: Moments) -> Moments:
    """Axis 0 lists the sets. The variance between them does not count."""
    shares = parts.counts / parts.counts.sum(0).clamp(min=1)
    return Moments(parts.counts.sum(0), (shares * parts.mean).sum(0), (shares * parts.variance).sum(0))


def _instance_moments(x: Tensor, mask: Tensor | None) -> Moments:
    """The mean over samples of their means and unbiased variances, as PyTorch tracks them. It counts samples."""
    counted = with_channel_axis(mask, x)
    if counted is None:
        each = Moments(*(plane.view(x.shape[:2]) for plane in channel_moments(x.flatten(0, 1)[None], None)))
    else:
        samples = [channel_moments(sample[None], flags) for sample, flags in zip(x, counted, strict=True)]
        each = _stacked(samples)
    unbiased = each.variance * each.counts / (each.counts - 1).clamp(min=1)
    return _average(Moments((each.counts > 1).double(), each.mean, unbiased))


def _stacked(parts: Iterable[Moments]) -> Moments:
    return Moments(*(torch.stack(planes) for planes in zip(*parts, strict=True)))


def is_instance_norm(layer: nn.Module) -> bool:
    return isinstance(layer, private.InstanceNormBase)


def tracked_moments(layer: nn.Module, x: Tensor, mask: Tensor | None) -> Moments:
    """What the layer's running statistics estimate."""
    return _instance_moments(x, mask) if is_instance_norm(layer) and len(x) else channel_moments(x, mask)


def joined(layer: nn.Module, parts: Iterable[Moments]) -> Moments:
    return _average(_stacked(parts)) if is_instance_norm(layer) else formulas.pool(torch, _stacked(parts))


def differences(mean: Tensor, variance: Tensor, data: Moments, eps: float) -> tuple[Tensor, Tensor]:
    """Per channel: the shift to `data` in standard deviations, and the log of its standard deviation over this one."""
    eps = max(eps, 1e-12)
    return (data.mean - mean) / (variance + eps).sqrt(), ((data.variance + eps) / (variance + eps)).log() / 2
