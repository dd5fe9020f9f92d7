"""Defers a norm until it is known what follows it.

That only changes when the norm runs. So while one is deferred, only code that can neither change its
input nor see its state may run. Everything else first runs all deferred norms, in their order.
"""

import dataclasses
import functools
import operator
from collections.abc import Callable, Iterable, Iterator
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from normkit._core.settings import Kind
from normkit.torch._compat import private
from normkit.torch._convert import inert, known
from normkit.torch._fusions.site import Activation
from normkit.torch._layers import STOCK_CLASSES, Layer, RMSNorm
from normkit.torch._modules import stock, strides
from normkit.torch._modules.calls import CONVERSION, Family, family_of, kind_of
from normkit.torch._run.checkpointing import as_in_first_run
from normkit.torch._run.checks import check_call
from normkit.torch._run.spec import Spec

Value: TypeAlias = Any  # whatever the model's own code passes around, or a `Deferred`
# The fusing version of a method: (self, scope, first argument, ...) -> result.
Version: TypeAlias = Callable[..., Value]

_is_compiling = torch.compiler.is_compiling
_PLAIN_LAYERS = frozenset((*STOCK_CLASSES, *STOCK_CLASSES.values()))
_LAYER_FORWARDS = (Layer.forward, RMSNorm.forward)


@dataclasses.dataclass
class Conversion:
    """How a converted module runs. Modules of one class share it."""

    original: Any  # the class's forward
    forward: FunctionType  # the instance's
    version: Version | None  # of the class's forward; None where that is PyTorch's own norm
    methods: dict[object, Version]  # the versions of other methods, by the original function
    fuses: bool
    family: Family | None  # where normkit computes this module's norm
    inherits: bool  # a layer's own forward calls PyTorch's
    only_fuses: bool  # the version stands in for no arithmetic of the module's own

    def __post_init__(self) -> None:
        self.code = getattr(self.original, "__code__", None)

    def stands_for(self, forward: Any) -> bool:
        """A class can be patched later, and a notebook's reloading swaps a function's code."""
        return forward is self.original and getattr(forward, "__code__", None) is self.code

    def __deepcopy__(self, memo: object) -> "Conversion":
        return self


def installed(module: nn.Module) -> Conversion | None:
    """The module's conversion, if its forward is that of the conversion and nothing else."""
    state = module.__dict__
    if CONVERSION not in state or "forward" not in state:
        return None
    conversion, forward = state[CONVERSION], state["forward"]
    ours = isinstance(forward, MethodType) and forward.__func__ is conversion.forward and forward.__self__ is module
    return conversion if ours else None


class Deferred:
    """`activation(norm(x) + residual)`, not computed yet. `run(x, **fused)` computes it."""

    residual: Value = None
    activation = Activation()
    result: Value = None
    # Where the norm's output has PyTorch's strides, which need not be x's.
    stock_kind: Kind | None = None
    # For a norm whose convolution has not run either: x is its input, and `like` describes its output.
    convolution: nn.Conv2d | None = None
    like: Spec | None = None

    def __init__(self, owner: Any, run: Callable[..., Tensor], x: Value, is_open: bool) -> None:
        self.owner, self.run, self.x = owner, run, x
        self.is_open = is_open  # whether what follows may still be fused


def _updated_by(module: Any) -> list[Tensor]:
    if not (module.training and isinstance(module, private.TrackingBase)):
        return []
    return [t for t in (module.running_mean, module.running_var, module.num_batches_tracked) if t is not None]


def _read_by(module: Any, *inputs: Value) -> list[Tensor]:
    return [t for t in (*inputs, *private.own_tensors(module)) if t is not None]


def _overlap(written: list[Tensor], read: list[Tensor]) -> bool:
    if _is_compiling():
        return any([a is b for a in written for b in read])  # noqa: C419
    if not written:
        return False
    storages = map(Tensor.untyped_storage, written), map(Tensor.untyped_storage, read)
    return not private.have_storage(*written, *read) or not set(storages[0]).isdisjoint(storages[1])


class Scope:
    def __init__(self, owner: nn.Module, defers: bool = True) -> None:
        self.owner = owner  # the module whose code is running
        self.defers = defers
        self.deferred: list[Deferred] = []
        self.unknown_iterables = 0
        may_repeat = not _is_compiling() and private.saved_tensor_hooks(False) is not None
        self.is_plain_call = _was_plain_call if may_repeat else private.is_plain_call

    # Deferring

    def make_way(self, module: nn.Module, x: Value) -> None:
        """Runs the deferred steps, unless the module can be run on x before them with no effect on either."""
        updated = _updated_by(module)
        for earlier in self.deferred:
            owner = earlier.owner
            if (
                not self.is_tensor(x)
                or owner is module
                or _overlap(updated, _read_by(owner, earlier.x, earlier.residual))
                or _overlap(_updated_by(owner), _read_by(module, x))
                or (updated and not self.will_run(earlier))
            ):
                return self.flush()

    def will_run(self, deferred: Deferred) -> bool:
        """An error must come before a later norm has changed its state. May raise that error."""
        family = family_of(deferred.owner)
        if family is not None and deferred.convolution is None and not _is_compiling():
            check_call(family.describe(deferred.owner, deferred.x, None, 0.0))
        return family is not None

    def defer_layer(self, layer: nn.Module, run: Callable[..., Tensor], x: Value) -> Value:
        """A layer that normkit computes, converted or of its own classes."""
        return self.defer_norm(layer, run, x, None if isinstance(layer, Layer) else kind_of(layer))

    def defer_norm(self, owner: nn.Module, run: Callable[..., Tensor], x: Value, stock_kind: Kind | None) -> Value:
        x = self.value(x)
        if not (self.defers and self.is_tensor(x) and self.stores_its_state(owner)):
            self.flush()
            return self.opaque(run, x)
        if self.deferred:
            self.make_way(owner, x)
        deferred = self.defer(owner, run, x, is_open=self.keeps_strides(stock_kind, x))
        deferred.stock_kind = stock_kind
        return deferred

    def stores_its_state(self, layer: nn.Module) -> bool:
        kind = type(layer)
        return (kind in _PLAIN_LAYERS or inert.stores_its_state(kind)) and stock.has_ordinary_weight(layer)

    def keeps_strides(self, stock_kind: Kind | None, x: Tensor) -> bool:
        """Whether what follows the norm would."""
        return stock_kind is None or strides.of_output(stock_kind, x).stable

    def defer_scaled(self, layer: nn.Module, eps: float, x: Value) -> Deferred | None:
        """Defers a frozen norm whose scale can go into the convolution before it. Only `JoiningScope` can."""
        return None

    def defer(self, owner: nn.Module, run: Callable[..., Tensor], x: Value, is_open: bool = True) -> Deferred:
        deferred = Deferred(owner, run, x, is_open)
        self.deferred.append(deferred)
        return deferred

    def release(self, deferred: Deferred) -> Value:
        self.deferred = [] if len(self.deferred) == 1 else [other for other in self.deferred if other is not deferred]
        deferred.x, deferred.residual, deferred.is_open = None, None, False
        return deferred.result

    def read(self, module: nn.Module, x: Value) -> Value:
        """Runs one of `known.READERS`."""
        x = self.value(x)
        if self.deferred:
            self.make_way(module, x)
        return self.opaque(module.forward, x)

    def activate(self, deferred: Deferred, activation: Activation) -> Value:
        deferred.activation = activation
        return self.compute(deferred)

    def compute(self, deferred: Deferred) -> Value:
        x, residual, (name, slope) = deferred.x, deferred.residual, deferred.activation
        self.release(deferred)
        if name is None:
            deferred.result = deferred.run(x, residual=residual)
        else:
            deferred.result = deferred.run(x, residual=residual, activation=name, negative_slope=slope)
        return deferred.result

    def is_tensor(self, value: Value) -> bool:
        return stock.is_ordinary(value)

    def can_add(self, deferred: Deferred, other: Value) -> bool:
        """Whether the sum would have the norm's own shape, type and strides."""
        x, like = deferred.x, deferred.like
        if not self.is_tensor(other):
            return False
        if like is None:
            kind = deferred.stock_kind
            given = x.stride() if kind is None else strides.of_output(kind, x).strides
            if kind == "batch" and given != x.stride() and not x.is_cpu:
                return False  # it depends on whether cuDNN would run
            like = x.shape, given, x.dtype, x.device  # type: ignore[assignment]
        return (other.shape, other.stride(), other.dtype, other.device) == like

    # What rewritten code calls

    def flush(self) -> None:
        for deferred in self.deferred:
            self.compute(deferred)

    def value(self, value: Value) -> Value:
        if type(value) is not Deferred:
            return value
        return self.compute(value) if value.result is None else value.result

    def settle(self, value: Value) -> Value:
        self.flush()
        return self.value(value)

    def attribute(self, owner: Value, name: str) -> Value:
        if self.deferred and not inert.is_stored(owner, name):
            self.flush()
        return getattr(owner, name)

    def scalar(self, value: Value) -> Value:
        if self.deferred and not inert.is_scalar(value):
            self.flush()
        return value

    def container(self, value: Value) -> Value:
        if self.deferred and not inert.is_container(value):
            self.flush()
        return value

    def start_loop(self) -> int:
        self.flush()
        return self.unknown_iterables

    def iterated(self, part: Value) -> Value:
        self.unknown_iterables += not inert.iterates_plainly(part)
        return part

    def each(self, start: int, items: Iterable[Value]) -> Iterable[Value]:
        return items if start == self.unknown_iterables else self._flushing(items)

    def _flushing(self, items: Iterable[Value]) -> Iterator[Value]:
        for item in items:
            yield item
            self.flush()

    def start_block(self) -> bool:
        self.flush()
        return self.defers

    def context(self, make: Value) -> Value:
        """Where an error can be swallowed, each step runs at its own place, so that it fails there."""
        self.defers = self.defers and inert.is_plain_context(make)
        return make

    def end_block(self, deferred_before: bool) -> None:
        self.defers = deferred_before

    def add(self, left: Value, right: Value, in_place: bool) -> Value:
        left_open = type(left) is Deferred and left.is_open and left.residual is None
        right_open = type(right) is Deferred and right.is_open and right.residual is None
        # `left += right` must reach the aliases of a real left, but a deferred one has none.
        if left_open or (right_open and not in_place):
            deferred, other = (left, self.value(right)) if left_open else (right, self.value(left))
            if self.can_add(deferred, other) and not self.updated_while_deferred(other):
                deferred.residual = other
                return deferred
        return self.opaque(operator.iadd if in_place else operator.add, self.settle(left), self.value(right))

    def updated_while_deferred(self, tensor: Tensor) -> bool:
        """A buffer is no result of other operators, so it requires no gradient."""
        if tensor.requires_grad:
            return False
        return any([_overlap(_updated_by(deferred.owner), [tensor]) for deferred in self.deferred])  # noqa: C419

    def method(self, x: Value, name: str) -> Value:
        if type(x) is Deferred and x.is_open:
            return self.activate(x, Activation("relu"))
        return self.opaque(_call_method, self.settle(x), name)

    def call(self, function: Value, x: Value, /, *arguments: Value, **keywords: Value) -> Value:
        kind, alone = type(function), not (arguments or keywords)
        if issubclass(kind, nn.Module):
            if self.defers and self.is_plain_call(function):
                if alone and "forward" not in function.__dict__:
                    if known.READERS.get(kind) is kind.forward:
                        return self.read(function, x)
                    return self.call_module(function, x)
                conversion = self.conversion_of(function)
                if conversion is not None and conversion.version is not None:
                    return self.enter(function, conversion.version, x, arguments, keywords)
                if conversion is not None and alone:
                    return self.defer_layer(function, functools.partial(stock.forward, function), x)
        elif kind is MethodType:
            owner = function.__self__
            if alone and self.is_inherited_forward(function):
                return self.defer_layer(owner, function, x)
            version = self.method_version(owner, function.__func__) if self.defers else None
            if version is not None:
                return self.enter(owner, version, x, arguments, keywords)
        elif kind is FunctionType or kind is BuiltinFunctionType:
            if type(x) is Deferred and x.is_open:
                activation = known.function_activation(function, arguments, keywords)
                if activation is not None:
                    return self.activate(x, activation)
            if function in known.NORM_FUNCTIONS and isinstance(self.owner, nn.LayerNorm | nn.GroupNorm | nn.RMSNorm):
                return self.call_norm_function(function, x, arguments, keywords)
            if (function is getattr or function is hasattr) and arguments and inert.is_stored(x, arguments[0]):
                return self.opaque(function, self.value(x), *arguments, **keywords)
        return self.opaque(function, self.settle(x), *arguments, **keywords)

    def call_norm_function(
        self, function: Value, x: Value, arguments: tuple[Value, ...], keywords: dict[str, Value]
    ) -> Value:
        x, (ours, kind) = self.settle(x), known.NORM_FUNCTIONS[function]
        tensors = [value for value in (*arguments, *keywords.values()) if isinstance(value, Tensor)]
        if not self.is_tensor(x) or any([type(t) not in (Tensor, nn.Parameter) for t in tensors]):  # noqa: C419
            return self.opaque(function, x, *arguments, **keywords)
        return self.defer_norm(
            self.owner, lambda x, **fused: ours(x, *arguments, **keywords, **fused, _run=stock.run), x, kind
        )

    def call_module(self, module: nn.Module, x: Value) -> Value:
        """One with its class's own forward."""
        kind = type(module)
        if kind.forward in _LAYER_FORWARDS:
            return self.defer_layer(module, module.forward, x)
        if kind.forward is nn.Sequential.forward:
            return self.enter(module, run_in_turn, x, (), {})
        activation = known.module_activation(module) if type(x) is Deferred and x.is_open else None
        if activation is not None:
            return self.activate(x, activation)
        return x if self.passes_through(module) else self.opaque(module, self.settle(x))

    def passes_through(self, module: nn.Module) -> bool:
        return known.is_identity(module)

    def is_inherited_forward(self, method: MethodType) -> bool:
        return method.__func__ is Layer.forward or method.__func__ is stock.forward

    def conversion_of(self, module: nn.Module) -> Conversion | None:
        conversion = installed(module)
        return conversion if conversion is not None and conversion.stands_for(type(module).forward) else None

    def method_version(self, owner: Value, function: object) -> Version | None:
        conversion = self.conversion_of(owner) if isinstance(owner, nn.Module) else None
        if conversion is None:
            return None
        return conversion.version if function is conversion.forward else conversion.methods.get(function)

    def enter(
        self, module: Value, version: Version, x: Value, arguments: tuple[Value, ...], keywords: dict[str, Value]
    ) -> Value:
        outer, self.owner = self.owner, module
        result = version(module, self, x, *arguments, **keywords)
        self.owner, self.defers = outer, True
        return result

    def opaque(self, function: Value, /, *arguments: Value, **keywords: Value) -> Value:
        return function(*arguments, **keywords)


def _was_plain_call(module: nn.Module) -> bool:
    """Hooks may come or go before a checkpoint's repeat, as a FLOP counter's do."""
    return as_in_first_run(private.is_plain_call(module))


def _call_method(owner: Value, name: str) -> Value:
    return getattr(owner, name)()


def run_in_turn(self: nn.Sequential, scope: Scope, input: Value) -> Value:
    """The fusing version of `nn.Sequential.forward`."""
    plain = type(self).__iter__ is nn.Sequential.__iter__
    for module in self if plain else scope.each(scope.start_loop(), scope.iterated(self)):
        input = scope.call(module, input)
    return input
