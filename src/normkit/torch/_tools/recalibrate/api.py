"""The public function, and its report."""

import difflib
import itertools
import math
import numbers
import statistics
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, distributed, nn

from normkit._core.formulas import Moments
from normkit.torch._convert.freezing import has_statistics, is_frozen, is_of_frozen_class, tracks_statistics
from normkit.torch._modules import half
from normkit.torch._run.checks import check_module
from normkit.torch._tools import remarks
from normkit.torch._tools.batches import Forward, check_batches, check_initialized, device_of, feed, unwrapped
from normkit.torch._tools.intercept import evaluating, intercepted
from normkit.torch._tools.moments import differences
from normkit.torch._tools.recalibrate.passes import Measured, Passes, from_all_ranks, stored

Layers = str | nn.Module | Iterable[str | nn.Module]
_FROZEN = "it is frozen"
_NOT_REACHED = "no batch reached it, or its class computes the norm itself"


class RecalibrationReport(NamedTuple):
    changed: dict[str, float]  # each layer's name, with how far its statistics moved, in standard deviations
    left: dict[str, str]  # each layer that stayed as it was in whole or part, with the reason
    score_before: float | None = None
    score_after: float | None = None

    @property
    def rejected(self) -> bool:
        """Whether the old statistics were put back."""
        if self.score_before is None or self.score_after is None:
            return False
        mended = math.isnan(self.score_before) and not math.isnan(self.score_after)
        return not (mended or self.score_after > self.score_before)

    def __str__(self) -> str:
        if not (self.changed or self.left or self.rejected):
            return "recalibrate found no layer with running statistics, and changed nothing."
        parts = [f"recalibrate changed {len(self.changed)} layers."]
        if self.changed:
            most = max(self.changed, key=self.changed.__getitem__)
            parts.append(f"{most!r} moved most, by {self.changed[most]:.2f} standard deviations.")
        if self.score_before is not None:
            parts.append(f"The old statistics score {self.score_before:.4g}, and the new {self.score_after:.4g}.")
        return " ".join([*parts, f"Left: {remarks.by_reason(self.left)}"] if self.left else parts)


def _why_skipped(layer: nn.Module) -> str | None:
    if is_frozen(layer) or is_of_frozen_class(layer):
        return _FROZEN
    return None if tracks_statistics(layer) else "it is not PyTorch's BatchNorm or InstanceNorm"


def _chosen(model: nn.Module, layers: Layers | None) -> dict[Any, str]:
    """The layers with statistics in or under `layers`, with their names."""
    names = {layer: name for name, layer in model.named_modules() if has_statistics(layer)}
    if layers is None:
        return names
    modules, wanted = dict(model.named_modules(remove_duplicate=False)), set()
    for given in [layers] if isinstance(layers, str | nn.Module) else layers:
        module = modules.get(given) if isinstance(given, str) else given
        label = repr(given) if isinstance(given, str) else f"a {type(given).__name__}"
        if not any(module is other for other in modules.values()):
            close = difflib.get_close_matches(str(given), names.values(), 1)
            hint = f"did you mean {close[0]!r}?" if close else "give its modules, or their names in named_modules()"
            raise ValueError(f"layers holds {label}, which is not in the model; {hint}")
        assert module is not None
        inside = [layer for layer in module.modules() if layer in names]
        if all(map(_why_skipped, inside)):
            why = _why_skipped(inside[0]) if inside else "it has no running statistics"
            raise ValueError(f"layers holds {label}, which cannot be recalibrated, because {why}")
        wanted.update(inside)
    if not wanted:
        raise ValueError("layers is empty; pass None to recalibrate every layer")
    return {layer: name for layer, name in names.items() if layer in wanted}


def _distance(layer: Any, new: Measured) -> float:
    """The root mean square over channels of the shift and of the log of the ratio of standard deviations."""
    old = stored(layer)
    mean, variance = new.running.mean.cpu().double(), new.running.variance.cpu().double()
    data = Moments(torch.ones_like(mean), mean, variance)
    parts = differences(old.mean.cpu().double(), old.variance.cpu().double(), data, layer.eps)
    return float(torch.hypot(*parts).square().mean().sqrt().nan_to_num(math.inf, math.inf))


class _Snapshot:
    """A layer's statistics, down to which tensors hold them."""

    def __init__(self, layer: Any) -> None:
        self.layer, self.precise = layer, {name: value for name, value in vars(layer).items() if name == half.PRECISE}
        self.buffers = {name: (buffer, buffer.clone()) for name, buffer in layer.named_buffers(recurse=False)}

    def restore(self) -> None:
        for name, (buffer, values) in self.buffers.items():
            setattr(self.layer, name, buffer.copy_(values))
        vars(self.layer).update(self.precise)


def _write(layer: Any, new: Measured) -> None:
    layer.running_mean.copy_(new.running.mean)
    layer.running_var.copy_(new.running.variance)
    if layer.num_batches_tracked is not None:
        layer.num_batches_tracked.fill_(new.calls)
    half.remember(layer, new.running.mean, new.running.variance)


def _score_of(model: nn.Module, score: Callable[[Any], float | Tensor], all_ranks: bool) -> float:
    """Both scores meet the same random numbers. Ranks take their mean, so that all decide alike."""
    device = device_of(model)
    with torch.random.fork_rng([device] if device.type == "cuda" else []), evaluating(model):
        value = score(model)
    if not (isinstance(value, numbers.Real) or (isinstance(value, Tensor) and value.numel() == 1)):
        raise TypeError(f"score must return one number, higher for better; got {type(value).__name__}")
    return statistics.fmean(from_all_ranks(float(value))) if all_ranks else float(value)


def _outcome(names: dict[Any, str], finished: dict[Any, Measured]) -> RecalibrationReport:
    changed, left = {}, {}
    for layer, name in names.items():
        new = finished.get(layer)
        if new is None or not new.calls:
            left[name] = _why_skipped(layer) or _NOT_REACHED
            continue
        if new.kept_channels < len(new.running.mean):
            changed[name] = _distance(layer, new)
        if new.kept_channels:
            left[name] = (
                f"{new.kept_channels} of {len(new.running.mean)} channels had under two finite values, "
                "or statistics that the buffers' type cannot hold"
            )
    return RecalibrationReport(changed, left)


def recalibrate[Model: nn.Module](
    model: Model,
    batches: Iterable[Any],
    *,
    layers: Layers | None = None,
    prior: float = 0,
    score: Callable[[Model], float | Tensor] | None = None,
    report: Callable[[RecalibrationReport], object] | None = None,
    layerwise: bool = False,
    forward: Forward | None = None,
    all_ranks: bool = True,
    progress: bool | None = None,
) -> Model:
    """Set the running statistics of each Batch and Instance norm that is not frozen to its input's over `batches`.

    `layers` limits it to these modules or names. The old statistics count as `prior` samples. With `score(model)`,
    the new statistics stay only if it rises. `report`, such as `print`, is told what changed and what did not;
    without it, anything left undone is a warning.

    One pass does it, with earlier layers on batch statistics. `layerwise=True` makes a pass per layer,
    so that each sees what eval mode will feed it. `forward(model, batch)` runs batches of any other form.
    In a process group every rank must call this, and their data are pooled, unless `all_ranks=False`.
    The progress bar and a summary show on a terminal, unless `progress` says otherwise.
    """
    from tqdm.auto import tqdm

    check_module(model)
    check_batches(batches)
    if layerwise and isinstance(batches, Iterator):
        raise TypeError("layerwise=True reads the batches once per layer; pass a list or a DataLoader, not an iterator")
    if isinstance(prior, bool) or not (isinstance(prior, numbers.Real) and 0 <= prior < math.inf):
        raise ValueError(f"prior is the weight of the old statistics in samples, a finite number from 0; got {prior!r}")
    remarks.check_callable("score", score, "lambda model: accuracy(model)")
    remarks.check_callable("report", report, "print")
    check_initialized(model)
    chosen = _chosen(model, layers)
    names = {layer: name for layer, name in chosen.items() if not _why_skipped(layer)}
    together = all_ranks and distributed.is_available() and distributed.is_initialized()
    passes = Passes(names, layerwise=layerwise, prior=prior, all_ranks=together)
    hidden = None if progress is None else not progress
    with torch.no_grad():
        before = None if score is None else _score_of(model, score, together)
        with evaluating(model), intercepted(names, passes.stand_in):
            for turn in itertools.count(1):
                title = f"recalibrate, layer {turn} of {len(names)}" if layerwise else "recalibrate"
                with tqdm(batches, title, leave=False, disable=hidden) as shown:
                    on_screen = not shown.disable
                    if not passes.run_pass(unwrapped(model), shown, forward or feed):
                        break
            outcome = _outcome(chosen, passes.finished)
        snapshots, kept = [_Snapshot(layer) for layer in passes.finished], False
        try:
            for layer, new in passes.finished.items():
                if new.calls:
                    _write(layer, new)
            if score is not None:
                outcome = outcome._replace(score_before=before, score_after=_score_of(model, score, together))
            kept = not outcome.rejected
        finally:
            for snapshot in () if kept else snapshots:
                snapshot.restore()
    outcome = outcome if kept else outcome._replace(changed={})
    if report is not None:
        report(outcome)
    elif not outcome.changed or set(outcome.left.values()) - {_FROZEN}:
        remarks.warn(str(outcome))
    elif on_screen:
        tqdm.write(str(outcome), sys.stderr)
    return model
