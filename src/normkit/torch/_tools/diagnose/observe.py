"""Runs each batch in up to three ways, and pools what every norm with running statistics is fed in each.

- As in eval mode. A layer with wrong statistics spoils the input of all layers after it.
- On batch statistics. Each layer then corrects itself, so only the one at fault disagrees with its input.
- The same with dropout on, as in training, if the model has any.
"""

import contextlib
import enum
import inspect
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from normkit._core.call import Call
from normkit._core.formulas import Moments
from normkit.torch._compat import private
from normkit.torch._convert import known
from normkit.torch._convert.freezing import has_statistics, tracks_statistics
from normkit.torch._modules.calls import kind_of
from normkit.torch._run.checks import check_call
from normkit.torch._run.dispatch import normalize
from normkit.torch._run.plain import with_channel_axis
from normkit.torch._tools.batches import Forward, device_of, tensors_in
from normkit.torch._tools.diagnose.values import ValueWatcher, eps_of, first_tensor
from normkit.torch._tools.intercept import evaluating, intercepted
from normkit.torch._tools.moments import (
    is_instance_norm,
    joined,
    on_batch_statistics,
    tracked_moments,
    values_per_channel,
)
from normkit.torch._tools.pairs import PairFinder

PROBE_SAMPLES = 64  # kept, to try corrections of the input on
_SPREAD_CHANNELS = 256
_DROPOUTS = {function: inspect.signature(function) for function in (F.dropout, F.dropout1d, F.dropout2d, F.dropout3d)}


class Run(enum.Enum):
    BATCH_STATISTICS = enum.auto()
    EVAL = enum.auto()
    DROPOUT = enum.auto()


class Spread:
    """The covariance between samples of their channel means, for evenly spaced channels."""

    def __init__(self, channels: int) -> None:
        self.channels = slice(0, channels, -(-channels // _SPREAD_CHANNELS))
        self.count = 0
        self.sums = self.products = torch.zeros((), dtype=torch.float64)

    def add(self, x: Tensor, mask: Tensor | None) -> None:
        x, counted = x[:, self.channels, ..., None], with_channel_axis(mask, x)
        x = x if counted is None else x.where(counted[..., None], torch.nan)
        average = torch.mean if counted is None else torch.nanmean
        wide = torch.promote_types(x.dtype, torch.float32)
        means = average(x, tuple(range(2, x.dim())), dtype=wide).cpu().double()
        means = means[means.isfinite().all(1)]
        self.count += len(means)
        self.sums, self.products = self.sums + means.sum(0), self.products + means.T @ means

    def covariance(self) -> Tensor:
        mean = self.sums / max(self.count, 1)
        return self.products / max(self.count, 1) - mean * mean[:, None]


@dataclass
class Evidence:
    moments: dict[Run, Moments] = field(default_factory=dict)
    samples: int = 0
    largest_batch: int = 0
    most_values: int = 0  # per channel, in one batch
    spatial: bool = False
    follows_dropout: bool = False
    spread: Spread | None = None
    producer: Any = None  # the layer before it, if nothing else sees that one's output


def has_usable_statistics(layer: Any) -> bool:
    return bool(layer.running_mean.isfinite().all() and (layer.running_var.isfinite() & (layer.running_var >= 0)).all())


def _mask_of(layer: Any, x: Tensor, keywords: dict[str, Any]) -> Tensor | None:
    if kind_of(layer) not in ("batch", "instance", "group"):
        return None
    mask = keywords.get("mask")
    return layer._mask_for(x) if mask is None and layer._mask_for is not None else mask


class Probe(NamedTuple):
    """A call of the model, whose first floating tensor is taken for its input."""

    arguments: tuple[Any, ...]
    keywords: dict[str, Any]

    @property
    def x(self) -> Tensor | None:
        given = (*self.arguments, *self.keywords.values())
        return next((x for x in given if isinstance(x, Tensor) and x.is_floating_point() and x.dim() > 1), None)

    def run(self, model: nn.Module, change: Callable[[Tensor], Tensor]) -> None:
        def prepared(value: Any) -> Any:
            return change(_fresh(value)) if value is self.x else _fresh(value)

        model(*map(prepared, self.arguments), **{name: prepared(value) for name, value in self.keywords.items()})


class _Reached(BaseException):
    """Ends a forward pass early, past the model's own handlers."""


class Observer(TorchFunctionMode):
    def __init__(self, model: nn.Module, norms: list[Any]) -> None:
        self.model, self.norms = model, norms
        self.usable = {layer: has_usable_statistics(layer) for layer in norms if has_statistics(layer)}
        self.path_droppers = [module for module in model.modules() if known.rate_of(module)]
        self.evidence: dict[Any, Evidence] = {}  # in the order of first calls
        self.values = ValueWatcher()
        self.probes: list[Probe] = []
        self.probed: dict[Any, Moments] = {}  # what the probes feed each layer
        self.outputs: int | None = None  # the size of the model's output along axis 1
        self.run = Run.EVAL
        self.dropped = False  # since the latest BatchNorm
        self.last: nn.Module | None = None  # the layer at which a trial ends

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        if function in _DROPOUTS:
            given = _DROPOUTS[function].bind(*arguments, **keywords or {}).arguments
            self.dropped |= given.get("p", 0.5) > 0
            return function(**given | {"training": True} if self.run is Run.DROPOUT else given)
        return function(*arguments, **keywords or {})

    def _record(self, layer: Any, x: Tensor, mask: Tensor | None) -> Moments | None:
        """The batch's moments, if the layer is to run on them."""
        evidence, batch = self.evidence.setdefault(layer, Evidence()), tracked_moments(layer, x, mask)
        earlier, values = evidence.moments.get(self.run), values_per_channel(x, mask)
        evidence.moments[self.run] = batch if earlier is None else joined(layer, (earlier, batch))
        if layer is self.last:
            raise _Reached
        if self.run is Run.BATCH_STATISTICS:
            evidence.samples += len(x)
            evidence.largest_batch = max(evidence.largest_batch, len(x))
            evidence.most_values = max(evidence.most_values, values)
            evidence.spatial |= values > len(x)
            evidence.follows_dropout |= self.dropped
            evidence.spread = evidence.spread or Spread(x.shape[1])
            evidence.spread.add(x, mask)
        self.dropped = False
        enough = values > (len(x) if is_instance_norm(layer) else 1)
        return batch if enough and (self.run is not Run.EVAL or not self.usable[layer]) else None

    def _stand_in(self, layer: Any, call: Call[Tensor]) -> Tensor:
        check_call(call)
        if self.run is Run.EVAL:
            with private.outside_function_modes():
                self.values.record_input(layer, call.x, call.mask)
        return normalize(call if self._record(layer, call.x, call.mask) is None else on_batch_statistics(call))

    def _before(self, layer: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> tuple[Any, Any] | None:
        """A class with arithmetic of its own is put on batch statistics by moving its input onto its running ones."""
        x = first_tensor((arguments, keywords))
        if x is None:
            return None
        with private.outside_function_modes():
            if self.run is Run.EVAL:
                self.values.record_input(layer, x, _mask_of(layer, x, keywords))
            if layer not in self.usable or x.shape[1:2] != (layer.running_mean.numel(),):
                return None
            batch = self._record(layer, x, None)
            if batch is None or not self.usable[layer] or not (arguments and arguments[0] is x):
                return None
            mean, variance, eps = layer.running_mean, layer.running_var, eps_of(layer) or 1e-12
            mean, variance = (values.flatten().cpu().double() for values in (mean, variance))
            scale = ((variance + eps) / (batch.variance + eps)).sqrt()
            scale, shift = (v.view(-1, *[1] * (x.dim() - 2)).to(x) for v in (scale, mean - batch.mean * scale))
            return (x * scale + shift, *arguments[1:]), keywords

    def _after(self, layer: Any, arguments: tuple[Any, ...], keywords: dict[str, Any], output: Any) -> None:
        if self.run is Run.EVAL and self.usable.get(layer, True):
            with private.outside_function_modes():
                self.values.record_output(layer, arguments, keywords, output)

    @contextlib.contextmanager
    def attached(self) -> Iterator[None]:
        device, tracking = device_of(self.model), list(filter(tracks_statistics, self.norms))
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.no_grad())
            stack.enter_context(torch.random.fork_rng([device] if device.type == "cuda" else []))
            stack.enter_context(evaluating(self.model))
            stack.enter_context(intercepted(tracking, self._stand_in))
            for layer in self.norms:
                if not (tracks_statistics(layer) or isinstance(layer, torch.jit.ScriptModule)):
                    stack.enter_context(layer.register_forward_pre_hook(self._before, with_kwargs=True))
                    stack.enter_context(layer.register_forward_hook(self._after, with_kwargs=True))
            yield

    @contextlib.contextmanager
    def running(self, run: Run) -> Iterator[None]:
        self.run, self.dropped = run, False
        for module in self.path_droppers:
            module.training = run is Run.DROPOUT
        with self:
            yield

    @property
    def has_dropout(self) -> bool:
        return any(evidence.follows_dropout for evidence in self.evidence.values()) or any(
            not isinstance(module, known.DROPOUTS) for module in self.path_droppers
        )

    def _keep_probe(self, model: nn.Module, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        probe = Probe(_fresh(arguments), _fresh(keywords))
        if probe.x is not None and probe.x.numel():
            self.probes.append(probe)

    def _note_outputs(self, model: nn.Module, arguments: tuple[Any, ...], output: Any) -> None:
        self.outputs = next((y.shape[1] for y in tensors_in(output) if y.is_floating_point() and y.dim() > 1), None)

    def _on_batch_statistics(self, run: Callable[[], Any]) -> None:
        probing = sum(len(probe.x) for probe in self.probes if probe.x is not None) < PROBE_SAMPLES
        with contextlib.ExitStack() as stack:
            if probing and not isinstance(self.model, torch.jit.ScriptModule):
                stack.enter_context(
                    self.model.register_forward_pre_hook(self._keep_probe, prepend=True, with_kwargs=True)
                )
                stack.enter_context(self.model.register_forward_hook(self._note_outputs))
            with self.running(Run.BATCH_STATISTICS):
                run()
        if probing:
            self.probed = self._fed()

    def _fed(self) -> dict[Any, Moments]:
        found = {layer: evidence.moments.get(Run.BATCH_STATISTICS) for layer, evidence in self.evidence.items()}
        return {layer: moments for layer, moments in found.items() if moments is not None}

    def observe(self, batches: Iterable[Any], forward: Forward) -> None:
        finder, pairs = PairFinder(self.model), None
        with self.attached():
            for batch in batches:

                def run(batch: Any = batch) -> Any:
                    return forward(self.model, _fresh(batch))

                if self.usable:
                    self._on_batch_statistics(run)
                with self.running(Run.EVAL):
                    if pairs is None and finder.norms:
                        pairs = finder.pairs(run)
                    else:
                        run()
                pairs = pairs or []
                if self.usable and self.has_dropout:
                    with self.running(Run.DROPOUT):
                        run()
        if pairs is None:
            raise ValueError("batches is empty; pass at least one batch, or None to check the model's state alone")
        for linear, layer in pairs:
            if layer in self.evidence:
                self.evidence[layer].producer = linear

    def trial(self, change: Callable[[Tensor], Tensor], last: nn.Module | None = None) -> dict[Any, Moments]:
        """What the probes feed each layer up to `last`, on batch statistics, with their input changed."""
        trial = Observer(self.model, self.norms)
        trial.last = last
        with trial.attached(), trial.running(Run.BATCH_STATISTICS):
            for probe in self.probes:
                with contextlib.suppress(_Reached):
                    probe.run(self.model, change)
        return trial._fed()


def _fresh(batch: Any) -> Any:
    """A model may change its input in place, and each batch is run more than once."""
    if isinstance(batch, Tensor):
        return batch.clone()
    if type(batch) in (list, tuple):
        return type(batch)(map(_fresh, batch))
    return {name: _fresh(value) for name, value in batch.items()} if type(batch) is dict else batch
