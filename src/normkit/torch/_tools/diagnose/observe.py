"""Runs each batch in up to three ways, and pools what every BatchNorm is fed in each.

- As in eval mode. A layer with wrong statistics spoils the input of all layers after it.
- On batch statistics. Each layer then corrects itself, so only the one at fault disagrees with its input.
- The same with dropout on, as in training, if the model has any.
"""

import contextlib
import enum
import inspect
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from normkit._core.call import Call
from normkit._core.formulas import Moments
from normkit.torch._convert import known
from normkit.torch._run.checks import check_call
from normkit.torch._run.dispatch import normalize
from normkit.torch._tools.batches import Forward, device_of
from normkit.torch._tools.intercept import evaluating, intercepted
from normkit.torch._tools.moments import channel_moments, joined, on_batch_statistics, values_per_channel
from normkit.torch._tools.pairs import PairFinder

_DROPOUTS = {function: inspect.signature(function) for function in (F.dropout, F.dropout1d, F.dropout2d, F.dropout3d)}


class Run(enum.Enum):
    BATCH_STATISTICS = enum.auto()
    EVAL = enum.auto()
    DROPOUT = enum.auto()


@dataclass
class Evidence:
    moments: dict[Run, Moments] = field(default_factory=dict)
    samples: int = 0
    largest_batch: int = 0
    most_values: int = 0  # per channel, in one batch
    spatial: bool = False
    follows_dropout: bool = False
    saw_non_finite: bool = False
    producer: Any = None  # the layer before it, if nothing else sees that one's output


def has_usable_statistics(layer: Any) -> bool:
    return bool(layer.running_mean.isfinite().all() and (layer.running_var.isfinite() & (layer.running_var >= 0)).all())


class _Observer(TorchFunctionMode):
    def __init__(self, model: nn.Module, layers: list[Any]) -> None:
        self.usable = {layer: has_usable_statistics(layer) for layer in layers}
        self.path_droppers = [module for module in model.modules() if known.rate_of(module)]
        self.evidence: dict[Any, Evidence] = {}  # in the order of first calls
        self.run = Run.EVAL
        self.dropped = False  # since the latest BatchNorm

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        if function in _DROPOUTS:
            given = _DROPOUTS[function].bind(*arguments, **keywords or {}).arguments
            self.dropped |= given.get("p", 0.5) > 0
            return function(**given | {"training": True} if self.run is Run.DROPOUT else given)
        return function(*arguments, **keywords or {})

    def stand_in(self, layer: Any, call: Call[Tensor]) -> Tensor:
        check_call(call)
        x, mask = call.x, call.mask
        evidence, batch = self.evidence.setdefault(layer, Evidence()), channel_moments(x, mask)
        earlier, values = evidence.moments.get(self.run), values_per_channel(x, mask)
        evidence.moments[self.run] = batch if earlier is None else joined((earlier, batch))
        if self.run is Run.BATCH_STATISTICS:
            evidence.samples += len(x)
            evidence.largest_batch = max(evidence.largest_batch, len(x))
            evidence.most_values = max(evidence.most_values, values)
            evidence.spatial |= values > len(x)
            evidence.follows_dropout |= self.dropped
            evidence.saw_non_finite |= bool((batch.counts < values).any())
        self.dropped = False
        if values > 1 and (self.run is not Run.EVAL or not self.usable[layer]):
            return normalize(on_batch_statistics(call))
        return normalize(call)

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


def _fresh(batch: Any) -> Any:
    """A model may change its input in place, and each batch is run more than once."""
    if isinstance(batch, Tensor):
        return batch.clone()
    if type(batch) in (list, tuple):
        return type(batch)(map(_fresh, batch))
    return {name: _fresh(value) for name, value in batch.items()} if type(batch) is dict else batch


def observe(model: nn.Module, layers: list[Any], batches: Iterable[Any], forward: Forward) -> dict[Any, Evidence]:
    observer, device, pairs = _Observer(model, layers), device_of(model), None
    finder = PairFinder(model)
    random_state = torch.random.fork_rng([device] if device.type == "cuda" else [])
    with torch.no_grad(), random_state, evaluating(model), intercepted(layers, observer.stand_in):
        for batch in batches:
            with observer.running(Run.BATCH_STATISTICS):
                forward(model, _fresh(batch))
            with observer.running(Run.EVAL):
                if pairs is None:
                    pairs = finder.pairs(lambda batch=batch: forward(model, _fresh(batch)))  # type: ignore[misc]
                else:
                    forward(model, _fresh(batch))
            if observer.has_dropout:
                with observer.running(Run.DROPOUT):
                    forward(model, _fresh(batch))
    if pairs is None:
        raise ValueError("batches is empty; pass at least one batch, or None to check the model's state alone")
    for producer, layer in pairs:
        if layer in observer.evidence:
            observer.evidence[layer].producer = producer
    return observer.evidence
