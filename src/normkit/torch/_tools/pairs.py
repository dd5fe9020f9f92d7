"""Finds a BatchNorm and a convolution or linear layer of which only the second sees the output of the first."""

import gc
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from normkit.torch._compat import private
from normkit.torch._convert.freezing import has_statistics
from normkit.torch._tools import merging
from normkit.torch._tools.batches import tensors_in

_METADATA = {"shape", "ndim", "dtype", "device", "size", "dim", "numel", "stride", "is_contiguous", "is_nested"}
_DROPOUTS = (F.dropout, F.dropout1d, F.dropout2d, F.dropout3d)
_SEEN = "other code sees the tensor between the two"
_READ = "other code reads or shares the weights or statistics"
_SHARED = "one of the two is also called without the other"


class Pair(NamedTuple):
    linear: Any  # or a convolution
    norm: Any


class _Output(NamedTuple):
    tensor: weakref.ref[Tensor]
    module: Any
    inputs: merging.Inputs | None = None  # of a subclass, whose merged copy must be tried


class PairFinder(TorchFunctionMode):
    """Runs the model once, and finds the pairs in which nothing else sees the first one's output, or any weights."""

    def __init__(self, model: nn.Module, norm_first: bool = False) -> None:
        self.norm_first = norm_first
        linears = [module for module in model.modules() if isinstance(module, merging.LINEAR)]
        self.norms = [m for m in model.modules() if has_statistics(m) and merging.why_not_foldable(m) is None]
        self.firsts: set[Any] = set(self.norms if norm_first else linears)
        self.seconds: set[Any] = set(linears if norm_first else self.norms)
        self.inside: list[nn.Module] = []
        self.owners = {id(t): m for m in linears + self.norms for t in (*m.parameters(False), *m.buffers(False))}
        self.outputs: dict[int, _Output] = {}
        self.every_output: list[_Output] = []
        self.calls: Counter[nn.Module] = Counter()
        self.sources: dict[Any, list[nn.Module | None]] = defaultdict(list)
        self.takes_options: set[nn.Module] = set()
        self.obstacles: dict[Any, str] = {m: why for m in linears if (why := merging.why_not_writable(m))}
        self.left: dict[nn.Module, str] = {}  # why each norm is in no pair
        # A tensor that two modules hold is shared, whether or not this run uses both.
        holders = Counter(id(t) for module in model.modules() for t in module.parameters(False))
        self.obstacles |= {m: _READ for m in linears if any(holders[id(t)] > 1 for t in m.parameters(False))}

    def origin(self, tensor: object) -> _Output | None:
        output = self.outputs.get(id(tensor))
        return output if output is not None and output.tensor() is tensor else None

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        keywords = keywords or {}
        if function in _DROPOUTS and keywords.get("training") is False and self.origin(arguments[0]):
            return arguments[0]
        name = getattr(getattr(function, "__self__", None), "__name__", None) or getattr(function, "__name__", "")
        current = self.inside[-1] if self.inside else None
        for tensor in tensors_in((arguments, keywords)) if name not in _METADATA else ():
            if self.owners.get(id(tensor), current) is not current:
                self.obstacles.setdefault(self.owners[id(tensor)], _READ)
            output = self.origin(tensor)
            if output is not None and not (current in self.seconds and self.sources[current][-1:] == [output.module]):
                self.obstacles.setdefault(output.module, _SEEN)
        return function(*arguments, **keywords)

    def before(self, module: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        self.inside.append(module)
        self.calls[module] += 1
        if keywords and not isinstance(module, merging.LINEAR):
            self.takes_options.add(module)
            self.obstacles |= {output.module: _SEEN for output in map(self.origin, tensors_in(keywords)) if output}
            if self.norm_first:
                self.obstacles[module] = "it is called with an activation, a residual or a mask"
        if module not in self.seconds:
            return
        output = self.origin(arguments[0]) if arguments else None
        self.sources[module].append(None if output is None else output.module)
        if output is None or module in self.obstacles or output.module in self.obstacles:
            return
        with private.outside_function_modes():
            if self.norm_first:
                why = merging.why_not_into_next(output.module, module, arguments[0])
            else:
                why = merging.why_not_into_previous(output.module, module, arguments[0], output.inputs)
        if why:
            self.obstacles[output.module] = why

    def after(self, module: Any, arguments: tuple[Any, ...], keywords: dict[str, Any], result: Any) -> None:
        self.inside.pop()
        if module in self.firsts and isinstance(result, Tensor):
            is_subclass = not self.norm_first and type(module) not in merging.LINEAR
            output = _Output(weakref.ref(result), module, (arguments, keywords) if is_subclass else None)
            self.outputs[id(result)] = output
            self.every_output.append(output._replace(inputs=None))

    def _watch(self, run: Callable[[], Any]) -> None:
        modules = self.firsts | self.seconds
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
        if any(output.tensor() is not None for output in self.every_output):
            gc.collect(1)
        self.obstacles |= {output.module: _SEEN for output in self.every_output if output.tensor() is not None}
        del returned

    def pairs(self, run: Callable[[], Any]) -> list[Pair]:
        """The pairs in the forward pass that `run` makes."""
        self._watch(run)
        readers = defaultdict(list)
        for second, sources in self.sources.items():
            for first in set(sources) - {None}:
                readers[first].append(second)
        pairs = []
        for norm in self.norms:
            linear = next(
                filter(lambda m: m is not None, readers[norm] if self.norm_first else self.sources[norm]), None
            )
            if linear is None:
                self.left[norm] = "there is no convolution or linear layer"
                continue
            first, second = (norm, linear) if self.norm_first else (linear, norm)
            alone = readers[first] == [second] and self.sources[second] == [first] * self.calls[first]
            if why := self.obstacles.get(linear) or self.obstacles.get(norm) or (None if alone else _SHARED):
                self.left[norm] = why
            else:
                pairs.append(Pair(linear, norm))
        return pairs
