"""Defers a norm, and collects what is fused with it: the sum before it; its modulation, addition and activation."""

import functools
import operator
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn

from normkit._core.call import Call
from normkit._core.settings import Kind
from normkit.torch._compat import private
from normkit.torch._convert import fitting, foreign, inert, known
from normkit.torch._convert.conversion import (
    LOW_MEMORY,
    NOT_REPLAYED,
    REPLAYS,
    Value,
    Version,
    installed,
    restore_forward,
)
from normkit.torch._convert.deferring import Deferred, Deferring, Run, is_deferred_sum, run_sum
from normkit.torch._convert.rewrite import RELU
from normkit.torch._convert.source import version_of_function
from normkit.torch._layers import STOCK_CLASSES, Layer, RMSNorm
from normkit.torch._modules import stock, strides
from normkit.torch._modules.calls import CONVERSION, RECOMPUTED
from normkit.torch._modules.stock import Activation, Following
from normkit.torch._run import recomputation

_Module, _ITERATE, _READERS = nn.Module, nn.Sequential.__iter__, known.READERS
_PLAIN_LAYERS = frozenset((*STOCK_CLASSES, *STOCK_CLASSES.values()))
_active = recomputation.active


def _any_autocast() -> bool:
    return torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda")


def is_open(value: Value) -> bool:
    return type(value) is Deferred and value.is_open


class Scope(Deferring):
    # Norms

    def defer_layer(self, layer: nn.Module, forward: Value, x: Value) -> Value:
        """One of PyTorch's that is converted, or one of normkit's classes."""
        kind, like = type(layer), x if type(x) is Tensor else self.like(x)
        stores_its_state = kind in _PLAIN_LAYERS or inert.stores_its_state(kind)
        has_ordinary_weight = type(private.stored_weight(layer)) in stock.ORDINARY_WEIGHTS
        if not (self.defers and stores_its_state and has_ordinary_weight and self.is_tensor(like)):
            return self.opaque(forward, self.settle(x))
        is_own = issubclass(kind, Layer)
        norm = (kind._normkit_family if is_own else layer.__dict__[CONVERSION].family).kind  # type: ignore[attr-defined]
        run = stock.run_own_layer if is_own else stock.run_layer
        if type(x) is Tensor and not self.deferred:
            deferred = self.defer(layer, run, x, True)
        else:
            deferred = self.defer_norm(layer, run, x, takes_sums=norm in ("layer", "rms"))
        if deferred.like is None and deferred.run is run:
            deferred.takes_more = self.eager
            if not is_own:
                self.expect_strides(deferred, norm)
        return deferred

    def like(self, x: Value) -> Value:
        """A tensor of x's type and number of axes, without computing what a norm could take as it is."""
        return x.x if is_deferred_sum(x) and x.norm is None else self.value(x)

    def defer_norm(self, owner: nn.Module, run: Run, x: Value, takes_sums: bool = False) -> Deferred:
        # Nothing else may see the sum, as its gradient would lack the part that comes through the norm.
        if takes_sums and is_deferred_sum(x) and x.norm is None and x.readers == 1:
            total, x, shortcut = x, x.x, x.shortcut
            self.release(total)
            total.forget()
        else:
            total, x, shortcut = None, self.value(x), None
        if self.deferred:
            self.make_way(owner, x, shortcut)
        deferred = self.defer(owner, run, x, is_open=True)
        if total is not None:
            deferred.sum, deferred.shortcut, total.norm = total, shortcut, deferred
        return deferred

    def expect_strides(self, deferred: Deferred, stock_kind: Kind) -> None:
        x = deferred.x
        wanted = strides.of_output(stock_kind, x, not self.eager)
        is_given = wanted.strides == x.stride()
        if not is_given:
            deferred.like = x.shape, wanted.strides, x.dtype, x.device
        # On a GPU, BatchNorm's depend on whether cuDNN would run.
        deferred.is_open = wanted.stable and (is_given or x.is_cpu or stock_kind != "batch")

    def route_for(self, module: nn.Module, x: Value) -> foreign.Route | None:
        like = self.like(x)
        if is_deferred_sum(x) and x.shortcut.requires_grad:
            like = x.shortcut  # the sum needs a gradient if either term does
        return foreign.route_for(module, like)

    def defer_scaled(self, layer: nn.Module, eps: float, x: Value) -> Deferred | None:
        """Defers a frozen norm whose scale can go into the convolution before it. Only `JoiningScope` can."""
        return None

    def call_norm_function(
        self, function: Value, x: Value, arguments: tuple[Value, ...], keywords: dict[str, Value]
    ) -> Value:
        x, (ours, kind) = self.settle(x), known.NORM_FUNCTIONS[function]
        tensors = [value for value in (*arguments, *keywords.values()) if isinstance(value, Tensor)]
        if not self.is_tensor(x) or any([type(t) not in (Tensor, nn.Parameter) for t in tensors]):  # noqa: C419
            return self.opaque(function, x, *arguments, **keywords)
        deferred = self.defer_norm(self.owner, functools.partial(_run_function, ours, arguments, keywords), x)
        self.expect_strides(deferred, kind)
        return self.if_deferring(deferred)

    def if_deferring(self, deferred: Deferred) -> Value:
        return deferred if self.defers else self.settle(deferred)

    # What follows a norm

    fits = fitting

    def activate(self, deferred: Deferred, activation: Activation) -> Value:
        deferred.activation = activation
        return self.compute(deferred)

    def arithmetic(self, function: Value, left: Value, right: Value) -> Value:
        left, right = self.value(left), self.value(right)
        if self.deferred and not (self.can_read(left) and self.can_read(right)):
            self.flush()
        return self.opaque(function, left, right)

    def multiply(self, left: Value, right: Value) -> Value:
        deferred, other = (left, right) if is_open(left) else (right, left)
        if is_open(deferred) and deferred.takes_more and deferred.residual is deferred.modulation is None:
            other = self.value(other)
            if deferred.is_open and self.can_read(other) and self.fits.factor(deferred, other, deferred is left):
                deferred.modulate(factor=other)
                return deferred
        return self.arithmetic(operator.mul, left, right)

    def add(self, left: Value, right: Value, in_place: bool) -> Value:
        # `left += right` must reach the aliases of a real left, but a deferred one has none.
        on_left = is_open(left) and left.residual is None
        if on_left or (is_open(right) and right.residual is None and not in_place):
            deferred, other = (left, self.value(right)) if on_left else (right, self.value(left))
            if deferred.is_open and self.can_read(other):
                if self.fits.residual(deferred, other):
                    deferred.residual = other
                    return deferred
                if deferred.takes_more and self.fits.shift(deferred, other, on_left):
                    deferred.modulate(shift=other)
                    return deferred
        if in_place:
            return self.opaque(operator.iadd, self.settle(left), self.value(right))
        left, right = self.value(left), self.value(right)
        if self.eager and self.defers and self.fits.terms(left, right) and self.can_read(left) and self.can_read(right):
            deferred = self.defer(None, run_sum, left)
            deferred.shortcut = right
            return deferred
        return self.arithmetic(operator.add, left, right)

    def method(self, x: Value, name: str) -> Value:
        if is_open(x) and name in RELU:
            return self.activate(x, Activation("relu"))
        return self.opaque(call_method, self.settle(x), name)

    # Calls

    def call(self, function: Value, x: Value, /, *arguments: Value, **keywords: Value) -> Value:
        kind, alone = type(function), len(arguments) + len(keywords) == 0  # PyTorch 2.11 cannot trace `not`
        if issubclass(kind, _Module):
            if self.defers and self.is_plain_call(function):
                if alone and "forward" not in function.__dict__:
                    if _READERS.get(kind) is kind.forward:
                        return self.read(function, x)
                    return self.call_module(function, x)
                conversion = self.conversion_of(function)
                if conversion is not None and conversion.version is not None:
                    is_spared = not (conversion.is_layer or self.deferred) and conversion.is_spared(function, x)
                    # A Sequential is entered even if it is not converted.
                    is_apart = is_spared or not (conversion.fuses or conversion.version is run_in_turn)
                    if is_apart or (LOW_MEMORY in function.__dict__ and self.starts_recomputing()):
                        return self.opaque(function, self.settle(x), *arguments, **keywords)
                    if alone and self.replays and not conversion.is_layer:
                        return self.replay_or_enter(function, conversion.version, x)
                    return self.enter(function, conversion.version, x, arguments, keywords)
                if conversion is not None and alone:
                    return self.defer_layer(function, function.forward, x)
            elif self.eager and _active.saver is not None and alone and self.is_plain_reader(function):
                return self.opaque(self.forward_of(function), self.settle(x))
        elif kind is MethodType:
            owner = function.__self__
            if alone and self.is_inherited_forward(function):
                return self.defer_layer(owner, function, x)
            version = self.method_version(owner, function.__func__) if self.defers else None
            if version is not None:
                return self.enter(owner, version, x, arguments, keywords)
        elif kind is FunctionType or kind is BuiltinFunctionType:
            return self.call_function(function, x, arguments, keywords)
        return self.opaque(function, self.settle(x), *arguments, **keywords)

    def replay_or_enter(self, block: nn.Module, version: Version, x: Value) -> Value:
        if not self.deferred:
            x = self.value(x) if type(x) is Deferred else x
            may_replay = type(x) is Tensor
        else:
            may_replay = len(self.deferred) == 1 and self.deferred[0] is x and x.is_open and x.convolution is None
        y = block.__dict__[REPLAYS].run(block, version, x, self) if may_replay else NOT_REPLAYED
        return self.enter(block, version, x, (), {}) if y is NOT_REPLAYED else y

    def call_function(
        self, function: Value, x: Value, arguments: tuple[Value, ...], keywords: dict[str, Value]
    ) -> Value:
        if is_open(x):
            activation = known.function_activation(function, arguments, keywords)
            if activation is not None and (activation.slope is None or self.fits.slope(x, activation.slope)):
                return self.activate(x, activation)
            version = self.function_version(function) if self.eager else None
            if version is not None:
                return self.enter(self.owner, version, x, arguments, keywords)
        if function in known.NORM_FUNCTIONS and isinstance(self.owner, nn.LayerNorm | nn.GroupNorm | nn.RMSNorm):
            return self.call_norm_function(function, x, arguments, keywords)
        x = self.value(x)
        if self.deferred and not inert.only_looks(function, x, arguments, keywords):
            self.flush()
        return self.opaque(function, x, *arguments, **keywords)

    def is_plain_reader(self, module: nn.Module) -> bool:
        kind = type(module)
        return _READERS.get(kind) is kind.forward and "forward" not in module.__dict__ and self.is_plain_call(module)

    def forward_of(self, reader: nn.Module) -> Value:
        """One of `known.READERS`."""
        if _active.saver is not None and type(reader) in known.PRODUCTS and _any_autocast():
            return functools.partial(recomputation.with_cast, reader.forward)
        return reader.forward

    def read(self, module: nn.Module, x: Value) -> Value:
        """Runs one of `known.READERS`."""
        if type(x) is Deferred:
            x = self.value(x)
        if self.deferred:
            self.make_way(module, x)
        return self.opaque(module.forward, x)

    def call_module(self, module: nn.Module, x: Value) -> Value:
        """One with its class's own forward."""
        if type(x) is Deferred and x.is_open:
            activation = known.module_activation(module)
            if activation is not None and (activation.slope is None or self.fits.slope(x, activation.slope)):
                return self.activate(x, activation)
        kind = type(module)
        if CONVERSION in module.__dict__ and restore_forward(module):
            return self.call(module, x)
        if kind.forward is Layer.forward or kind.forward is RMSNorm.forward:
            return self.defer_layer(module, module.forward, x)
        if kind.forward is known.SEQUENTIAL_FORWARD:
            return self.enter(module, run_in_turn, x, (), {})
        return x if self.passes_through(module) else self.opaque(module, self.settle(x))

    def starts_recomputing(self) -> bool:
        """Only a block's own forward does, where no block around it has."""
        return self.eager and recomputation.would_gain()

    def passes_through(self, module: nn.Module) -> bool:
        return known.is_identity(module)

    def is_inherited_forward(self, method: MethodType) -> bool:
        return method.__func__ is Layer.forward or method.__func__ is stock.forward

    conversion_of = staticmethod(installed)

    def method_version(self, owner: Value, function: object) -> Version | None:
        conversion = self.conversion_of(owner) if isinstance(owner, nn.Module) else None
        if conversion is None:
            return None
        return conversion.version if function is conversion.forward else conversion.methods.get(function)

    def function_version(self, function: Value) -> Version | None:
        return version_of_function(function)

    def enter(
        self, module: Value, version: Version, x: Value, arguments: tuple[Value, ...], keywords: dict[str, Value]
    ) -> Value:
        outer, self.owner = self.owner, module
        result = version(module, self, x, *arguments, **keywords)
        self.owner, self.defers = outer, True
        return result


def call_method(owner: Value, name: str) -> Value:
    return getattr(owner, name)()


def _run_as_stock(owner: nn.Module, call: Call[Tensor]) -> Tensor:
    call.recomputes = RECOMPUTED in owner.__dict__
    return stock.run(None, call)


def _run_function(
    function: Any,
    arguments: tuple[Value, ...],
    keywords: dict[str, Value],
    owner: nn.Module,
    x: Tensor,
    fused: Following,
) -> Tensor:
    options = {"activation": fused.activation.name, "negative_slope": fused.activation.negative_slope}
    run = functools.partial(_run_as_stock, owner)
    return function(x, *arguments, **keywords, **options, residual=fused.residual, _run=run)


def run_in_turn(self: nn.Sequential, scope: Scope, input: Value) -> Value:
    """The fusing version of `nn.Sequential.forward`."""
    plain, call = type(self).__iter__ is _ITERATE, scope.call
    for module in self if plain else scope.each(scope.start_loop(), scope.iterated(self)):
        input = call(module, input)
    return input
