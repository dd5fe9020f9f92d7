"""`recalibrate`."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed, nn

from normkit._core import formulas
from normkit._core.call import Call
from normkit._core.formulas import Moments, Running
from normkit.torch._compat import private
from normkit.torch._convert.freezing import is_frozen
from normkit.torch._run.checks import check_call, check_module
from normkit.torch._run.dispatch import normalize
from normkit.torch._tools.batches import Forward, check_batches, check_initialized, feed, unwrapped
from normkit.torch._tools.intercept import evaluating, intercepted
from normkit.torch._tools.moments import channel_moments, joined, on_batch_statistics, values_per_channel

Model = TypeVar("Model", bound=nn.Module)
_EXHAUSTED = object()


def _running_from(layer: Any, moments: Moments) -> Running:
    """A channel with fewer than two values keeps what it has."""
    blocks = Moments(*(plane[None] for plane in moments))
    unbiased = getattr(layer, "unbiased_running_var", True)
    usable, *new = formulas.estimate(torch, blocks, unbiased=unbiased, averaged=False)
    old = (layer.running_mean, layer.running_var)
    cast = [values.to(like.dtype).to(like.device) for values, like in zip(new, old, strict=True)]
    usable = usable.to(old[0].device) & cast[0].isfinite() & cast[1].isfinite()
    mean, variance = (torch.where(usable, values, like) for values, like in zip(cast, old, strict=True))
    return Running(mean, variance)


def _with(call: Call[Tensor], running: Running) -> Tensor:
    return normalize(call.replace(running_mean=running.mean, running_var=running.variance))


def _sync_group(layer: Any) -> Any:
    if not (isinstance(layer, nn.SyncBatchNorm) or getattr(layer, "_synchronized", False)):
        return None
    return getattr(layer, "process_group", None) or distributed.group.WORLD


def _from_all_ranks(value: Any) -> list[Any]:
    values: list[Any] = [None] * distributed.get_world_size()
    distributed.all_gather_object(values, value)
    return values


class _Recalibration:
    """Nothing is written to the model until `commit`."""

    def __init__(self, names: dict[Any, str], layerwise: bool, all_ranks: bool) -> None:
        self.names, self.layerwise, self.all_ranks = names, layerwise, all_ranks
        self.finished: dict[Any, tuple[Running, int]] = {}
        self.moments: dict[Any, tuple[Moments, int]] = {}  # of this pass, with the number of calls
        self.in_step = False  # whether all ranks run each batch together
        self.filling_in = False  # whether this rank is only keeping the others company
        self.later_layers = False

    def stand_in(self, layer: Any, call: Call[Tensor]) -> Tensor:
        if layer in self.finished:
            return _with(call, self.finished[layer][0])
        check_call(call)
        x, mask = call.x, call.mask
        if self.layerwise and self.moments and layer not in self.moments:
            self.later_layers = True
        elif not self.filling_in:
            earlier, calls = self.moments.get(layer, (None, 0))
            batch = channel_moments(x, mask)
            self.moments[layer] = batch if earlier is None else joined((earlier, batch)), calls + 1
        from_batch = on_batch_statistics(call)
        if self.in_step and (group := _sync_group(layer)) is not None:
            mask = x.new_zeros((len(x), *x.shape[2:]), dtype=torch.bool) if self.filling_in else mask
            return normalize(call.replace(norm=from_batch.norm, mask=mask, group=group))
        if values_per_channel(x, mask) > 1:
            return normalize(from_batch)
        return _with(call, _running_from(layer, self.moments[layer][0])) if layer in self.moments else normalize(call)

    def in_lockstep(self, batches: Iterable[Any]) -> Iterator[Any]:
        """Synchronized layers need every rank at every batch, so a rank that runs out repeats its last, uncounted."""
        latest = _EXHAUSTED
        for turn, batch in enumerate(itertools.chain(batches, itertools.repeat(_EXHAUSTED))):
            if turn == 0 or self.in_step:
                active = _from_all_ranks(batch is not _EXHAUSTED)
                self.in_step = any(active) if turn else all(active)
            self.filling_in = batch is _EXHAUSTED
            if self.filling_in and not self.in_step:
                return
            latest = latest if self.filling_in else batch
            yield latest

    def run_pass(self, model: nn.Module, batches: Iterable[Any], forward: Forward) -> bool:
        """Whether another pass is needed."""
        self.moments, self.later_layers, seen = {}, False, 0
        if self.all_ranks and any(_sync_group(layer) is not None for layer in self.names):
            batches = self.in_lockstep(batches)
        for batch in batches:
            forward(model, batch)
            seen += 1
        ours = (seen, self.later_layers, {self.names[layer]: found for layer, found in self.moments.items()})
        counts, later_layers, by_rank = zip(*(_from_all_ranks(ours) if self.all_ranks else [ours]), strict=True)
        if not any(counts):
            raise ValueError("batches is empty; recalibrate needs at least one batch")
        chosen = list(dict.fromkeys(name for found in by_rank for name in found))
        for layer, name in self.names.items():
            group = _sync_group(layer) if self.all_ranks else None
            ranks = range(len(by_rank)) if group is None else distributed.get_process_group_ranks(group)
            parts = [by_rank[rank][name] for rank in ranks if name in by_rank[rank]]
            if name in (chosen[:1] if self.layerwise else chosen):
                stored = Running(layer.running_mean, layer.running_var)
                running = _running_from(layer, joined(part[0] for part in parts)) if parts else stored
                self.finished[layer] = running, max((part[1] for part in parts), default=0)
        return self.layerwise and (any(later_layers) or len(chosen) > 1)

    def commit(self) -> None:
        writes = [
            (buffer, value, buffer.clone())
            for layer, (running, calls) in self.finished.items()
            for buffer, value in zip(
                (layer.running_mean, layer.running_var, layer.num_batches_tracked),
                (running.mean, running.variance, torch.tensor(calls)),
                strict=True,
            )
            if buffer is not None and calls
        ]
        try:
            for buffer, value, _ in writes:
                buffer.copy_(value)
        except BaseException:
            for buffer, _, old in writes:
                buffer.copy_(old)
            raise


def recalibrate(
    model: Model,
    batches: Iterable[Any],
    *,
    layerwise: bool = False,
    forward: Forward | None = None,
    all_ranks: bool = True,
    progress: bool | None = None,
) -> Model:
    """Set the running statistics of each BatchNorm that is not frozen to its input's moments over `batches`.

    One pass does it, with earlier layers on batch statistics. `layerwise=True` makes a pass per layer,
    so that each sees what eval mode will feed it. `forward(model, batch)` runs batches of any other form.
    In a process group every rank must call this, and their data are pooled, unless `all_ranks=False`.
    The progress bar shows on a terminal, unless `progress` says otherwise.
    """
    from tqdm.auto import tqdm

    check_module(model)
    check_batches(batches)
    if layerwise and isinstance(batches, Iterator):
        raise TypeError("layerwise=True reads the batches once per layer; pass a list or a DataLoader, not an iterator")
    names: dict[Any, str] = {
        layer: name
        for name, layer in model.named_modules()
        if isinstance(layer, private.BatchNormBase) and layer.running_mean is not None and not is_frozen(layer)
    }
    check_initialized(model)
    together = all_ranks and distributed.is_available() and distributed.is_initialized()
    work = _Recalibration(names, layerwise, together)
    with torch.no_grad():
        with evaluating(model), intercepted(names, work.stand_in):
            for turn in itertools.count(1):
                title = f"recalibrate, layer {turn} of {len(names)}" if layerwise else "recalibrate"
                with tqdm(batches, title, leave=False, disable=None if progress is None else not progress) as shown:
                    if not work.run_pass(unwrapped(model), shown, forward or feed):
                        break
        work.commit()
    return model
