"""Finds a convolution or linear layer whose output only a BatchNorm sees, and merges the two."""

import copy
import gc
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from normkit.torch._compat import private
from normkit.torch._convert import frozen_classes, install, known, layers
from normkit.torch._tools.batches import tensors_in

_TRANSPOSED = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_PRODUCERS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.Linear, *_TRANSPOSED)
_METADATA = {"shape", "ndim", "dtype", "device", "size", "dim", "numel", "stride", "is_contiguous", "is_nested"}
_TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-3}


def _is_foldable(module: Any) -> bool:
    if not private.is_plain_call(module) or ("forward" in module.__dict__ and not install.has_our_forward(module)):
        return False
    if not isinstance(module, private.BatchNormBase):
        return frozen_classes.is_frozen_class(type(module))
    return module.running_mean is not None and (
        not layers.has_own_forward(type(module)) or known.applies_activation(type(module))
    )


def _is_producer(module: nn.Module) -> bool:
    if not (isinstance(module, _PRODUCERS) and private.is_plain_call(module)):
        return False
    stored = dict(module.named_parameters(recurse=False, remove_duplicate=False))
    return "weight" in stored and ("bias" in stored or module.bias is None)


def _scale_and_shift(norm: Any) -> tuple[Tensor, Tensor]:
    eps = frozen_classes.fixed_eps(type(norm)) if frozen_classes.is_frozen_class(type(norm)) else None
    mean, variance = norm.running_mean.cpu().double(), norm.running_var.cpu().double()
    scale = (variance + (norm.eps if eps is None else eps)).rsqrt()
    scale = scale if norm.weight is None else scale * norm.weight.cpu().double()
    return scale, (0 if norm.bias is None else norm.bias.cpu().double()) - mean * scale


def merged_parameters(producer: Any, norm: Any) -> dict[str, Tensor]:
    scale, shift = _scale_and_shift(norm)
    weight = producer.weight.cpu().double()
    if isinstance(producer, _TRANSPOSED):  # (in, out / groups, ...)
        factors = scale.view(producer.groups, -1).repeat_interleave(len(weight) // producer.groups, 0)
    else:
        factors = scale[:, None]
    weight = weight * factors.view(*factors.shape, *[1] * (weight.dim() - 2))
    bias = shift if producer.bias is None else shift + producer.bias.cpu().double() * scale
    return {"weight": torch.empty_like(producer.weight).copy_(weight), "bias": bias.to(producer.weight)}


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


class PairFinder(TorchFunctionMode):
    """Runs the model once, and finds the pairs in which nothing else sees the producer's output or weights."""

    def __init__(self, model: nn.Module) -> None:
        self.producers = [module for module in model.modules() if _is_producer(module)]
        self.norms = [module for module in model.modules() if _is_foldable(module)]
        self.inside: list[nn.Module] = []
        self.owners = {id(t): m for m in self.producers + self.norms for t in (*m.parameters(False), *m.buffers(False))}
        self.outputs: dict[int, tuple[weakref.ref[Tensor], nn.Module, Any]] = {}
        self.every_output: list[tuple[weakref.ref[Tensor], nn.Module]] = []
        self.calls: Counter[nn.Module] = Counter()
        self.sources: dict[nn.Module, list[nn.Module | None]] = defaultdict(list)
        self.takes_options: set[nn.Module] = set()
        # A tensor that two modules hold is shared, whether or not this run uses both.
        holders = Counter(id(t) for module in model.modules() for t in module.parameters(False))
        self.spoiled = {m for m in self.producers if any(holders[id(t)] > 1 for t in m.parameters(False))}

    def origin(self, tensor: Tensor) -> tuple[Any, Any]:
        reference, producer, inputs = self.outputs.get(id(tensor), (None, None, None))
        return (producer, inputs) if reference is not None and reference() is tensor else (None, None)

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        name = getattr(getattr(function, "__self__", None), "__name__", None) or getattr(function, "__name__", "")
        current = self.inside[-1] if self.inside else None
        for tensor in tensors_in((arguments, keywords)) if name not in _METADATA else ():
            if self.owners.get(id(tensor), current) is not current:
                self.spoiled.add(self.owners[id(tensor)])
            producer = self.origin(tensor)[0]
            if producer is not None and not (current is not None and self.sources[current][-1:] == [producer]):
                self.spoiled.add(producer)
        return function(*arguments, **keywords or {})

    def before(self, module: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        self.inside.append(module)
        self.calls[module] += 1
        if isinstance(module, _PRODUCERS):
            return
        x = arguments[0] if arguments else None
        producer, inputs = (None, None) if x is None else self.origin(x)
        self.sources[module].append(producer)
        if keywords:
            self.takes_options.add(module)
            self.spoiled.update(self.origin(tensor)[0] for tensor in tensors_in(keywords))
        if producer is not None and x is not None and not self.merges(producer, module, inputs, x):
            self.spoiled.add(producer)

    def merges(self, producer: Any, norm: Any, inputs: Any, x: Tensor) -> bool:
        """Whether the channel axes agree, and a subclass, which may standardize its weight, is still linear in it."""
        if x.dim() != producer.weight.dim() or x.shape[1] != len(norm.running_mean):
            return False
        with private.outside_function_modes():
            merged = merged_parameters(producer, norm)
            if not all(values.isfinite().all() for values in merged.values()):
                return False
            if inputs is None:
                return True
            trial = copy.copy(producer)
            vars(trial).update(merged)  # in front of the parameters, which it shares with the original
            scale, shift = (values.view(-1, *[1] * (x.dim() - 2)) for values in _scale_and_shift(norm))
            return close(trial.forward(*inputs[0], **inputs[1]), x.cpu().double() * scale + shift)

    def after(self, module: Any, arguments: tuple[Any, ...], keywords: dict[str, Any], output: Any) -> None:
        self.inside.pop()
        if isinstance(module, _PRODUCERS) and isinstance(output, Tensor):
            inputs = None if type(module) in _PRODUCERS else (arguments, keywords)
            self.outputs[id(output)] = weakref.ref(output), module, inputs
            self.every_output.append((weakref.ref(output), module))

    def pairs(self, run: Callable[[], Any]) -> list[tuple[Any, Any]]:
        """The (producer, norm) pairs in the forward pass that `run` makes."""
        modules = self.producers + self.norms
        handles = [module.register_forward_pre_hook(self.before, with_kwargs=True) for module in modules]
        handles += [module.register_forward_hook(self.after, with_kwargs=True) for module in modules]
        try:
            with self:
                returned = run()
        finally:
            for handle in handles:
                handle.remove()
        # An output that is still alive was returned or stored.
        self.outputs.clear()
        if any(reference() is not None for reference, _ in self.every_output):
            gc.collect(1)
        self.spoiled.update(module for reference, module in self.every_output if reference() is not None)
        del returned
        readers = Counter(source for sources in self.sources.values() for source in set(sources))
        pairs = []
        for norm in self.norms:
            sources = self.sources[norm]
            producer = sources[0] if len(set(sources)) == 1 else None
            alone = producer is not None and readers[producer] == 1 and self.calls[producer] == len(sources)
            if alone and not {producer, norm} & self.spoiled:
                pairs.append((producer, norm))
        return pairs
