"""Measures new running statistics over batches and ranks. Nothing here writes to the model."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, distributed, nn

from normkit._core import formulas
from normkit._core.call import Call
from normkit._core.formulas import Moments, Running
from normkit.torch._modules import half
from normkit.torch._run.checks import check_call
from normkit.torch._run.dispatch import normalize
from normkit.torch._tools.batches import Forward
from normkit.torch._tools.moments import (
    is_instance_norm,
    joined,
    on_batch_statistics,
    tracked_moments,
    values_per_channel,
)

_EXHAUSTED = object()


class Seen(NamedTuple):
    """What a layer was fed."""

    moments: Moments
    calls: int
    samples: int


class Measured(NamedTuple):
    running: Running
    calls: int
    samples: int
    kept_channels: int  # that had no usable values


def stored(layer: Any) -> Running:
    """In float32 for a converted 16-bit layer, which can widen its buffers."""
    mean, variance = layer.running_mean, layer.running_var
    if half.PRECISE in layer.__dict__ and mean.dtype.itemsize < 4:
        mean, variance = (values.float() for values in half.for_call(layer, mean, variance))
    return Running(mean, variance)


def _measured(layer: Any, seen: Seen, prior: float) -> Measured:
    """A channel with fewer than two values keeps what it has."""
    old, moments = stored(layer), seen.moments
    usable = moments.counts > (0 if is_instance_norm(layer) else 1)
    if getattr(layer, "unbiased_running_var", True) and not is_instance_norm(layer):
        estimate = formulas.estimate(torch, Moments(*(plane[None] for plane in moments)), unbiased=True, averaged=False)
        moments = moments._replace(variance=estimate.variance)
    if prior:
        mean, variance = old.mean.cpu().double(), old.variance.cpu().double()
        sound = (mean + variance).isfinite() & (variance >= 0)
        counts = moments.counts * sound * (prior / max(seen.samples, 1))
        moments = joined(layer, (moments, Moments(counts, mean.where(sound, 0), variance.where(sound, 0))))
    mean, variance = (values.to(old.mean.dtype).to(old.mean.device) for values in (moments.mean, moments.variance))
    usable = usable.to(mean.device) & mean.isfinite() & variance.isfinite()
    running = Running(mean.where(usable, old.mean), variance.where(usable, old.variance))
    return Measured(running, seen.calls, seen.samples, kept_channels=int((~usable).sum()))


def _with(call: Call[Tensor], running: Running) -> Tensor:
    return normalize(call.replace(running_mean=running.mean, running_var=running.variance))


def _sync_group(layer: Any) -> Any:
    if not (isinstance(layer, nn.SyncBatchNorm) or getattr(layer, "_synchronized", False)):
        return None
    return getattr(layer, "process_group", None) or distributed.group.WORLD


def from_all_ranks(value: Any) -> list[Any]:
    values: list[Any] = [None] * distributed.get_world_size()
    distributed.all_gather_object(values, value)
    return values


class Passes:
    """The result is `finished`."""

    def __init__(self, names: dict[Any, str], *, layerwise: bool, prior: float, all_ranks: bool) -> None:
        self.names, self.layerwise, self.prior, self.all_ranks = names, layerwise, prior, all_ranks
        self.finished: dict[Any, Measured] = {}
        self.seen: dict[Any, Seen] = {}  # in this pass
        self.called: set[Any] = set()  # by this batch
        self.in_step = False  # whether all ranks run each batch together
        self.filling_in = False  # whether this rank is only keeping the others company
        self.later_layers = False

    def _record(self, layer: Any, x: Tensor, mask: Tensor | None) -> None:
        moments, samples = tracked_moments(layer, x, mask), 0 if layer in self.called else len(x)
        self.called.add(layer)
        if (earlier := self.seen.get(layer)) is None:
            self.seen[layer] = Seen(moments, calls=1, samples=samples)
        else:
            self.seen[layer] = Seen(
                joined(layer, (earlier.moments, moments)), earlier.calls + 1, earlier.samples + samples
            )

    def _with_estimate(self, layer: Any, call: Call[Tensor]) -> Tensor:
        if layer not in self.seen:
            return normalize(call)
        return _with(call, _measured(layer, self.seen[layer], self.prior).running)

    def stand_in(self, layer: Any, call: Call[Tensor]) -> Tensor:
        if layer in self.finished:
            return _with(call, self.finished[layer].running)
        check_call(call)
        x, mask = call.x, call.mask
        if self.layerwise and self.seen and layer not in self.seen:
            self.later_layers = True
        elif not self.filling_in:
            self._record(layer, x, mask)
        if self.prior:  # batch statistics would feed later layers what the blend never will
            return self._with_estimate(layer, call)
        from_batch = on_batch_statistics(call)
        if self.in_step and (group := _sync_group(layer)) is not None:
            mask = x.new_zeros((len(x), *x.shape[2:]), dtype=torch.bool) if self.filling_in else mask
            return normalize(call.replace(norm=from_batch.norm, mask=mask, group=group))
        if values_per_channel(x, mask) > (len(x) if is_instance_norm(layer) else 1):
            return normalize(from_batch)
        return self._with_estimate(layer, call)

    def in_lockstep(self, batches: Iterable[Any]) -> Iterator[Any]:
        """Synchronized layers need every rank at every batch, so a rank that runs out repeats its last, uncounted."""
        latest = _EXHAUSTED
        for turn, batch in enumerate(itertools.chain(batches, itertools.repeat(_EXHAUSTED))):
            if turn == 0 or self.in_step:
                active = from_all_ranks(batch is not _EXHAUSTED)
                self.in_step = any(active) if turn else all(active)
            self.filling_in = batch is _EXHAUSTED
            if self.filling_in and not self.in_step:
                return
            latest = latest if self.filling_in else batch
            yield latest

    def run_pass(self, model: nn.Module, batches: Iterable[Any], forward: Forward) -> bool:
        """Whether another pass is needed."""
        self.seen, self.later_layers, count = {}, False, 0
        if self.all_ranks and any(_sync_group(layer) is not None for layer in self.names):
            batches = self.in_lockstep(batches)
        for batch in batches:
            self.called.clear()
            forward(model, batch)
            count += 1
        ours = (count, self.later_layers, {self.names[layer]: found for layer, found in self.seen.items()})
        counts, later_layers, by_rank = zip(*(from_all_ranks(ours) if self.all_ranks else [ours]), strict=True)
        if not any(counts):
            raise ValueError("batches is empty; recalibrate needs at least one batch")
        chosen = list(dict.fromkeys(name for found in by_rank for name in found))
        for layer, name in self.names.items():
            group = _sync_group(layer) if self.all_ranks else None
            ranks = range(len(by_rank)) if group is None else distributed.get_process_group_ranks(group)
            parts = [by_rank[rank][name] for rank in ranks if name in by_rank[rank]]
            if name in (chosen[:1] if self.layerwise else chosen):
                self.finished[layer] = self._pooled(layer, parts)
        return self.layerwise and (any(later_layers) or len(chosen) > 1)

    def _pooled(self, layer: Any, parts: list[Seen]) -> Measured:
        if not parts:
            return Measured(stored(layer), calls=0, samples=0, kept_channels=0)
        moments = joined(layer, (part.moments for part in parts))
        seen = Seen(moments, calls=max(part.calls for part in parts), samples=sum(part.samples for part in parts))
        return _measured(layer, seen, self.prior)
