"""Defers a norm until it is known what follows it.

That only changes when the norm runs. So while one is deferred, only code that can neither change its
input nor see its state may run. Everything else first runs all deferred norms, in their order.
"""

import operator
from collections.abc import Callable
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from normkit.torch import functional
from normkit.torch._compat import private
from normkit.torch._convert import known
from normkit.torch._fusions.site import Activation
from normkit.torch._layers import Layer, RMSNorm, with_stock_strides
from normkit.torch._run.checkpointing import as_in_first_run
from normkit.torch._run.spec import Spec

Value: TypeAlias = Any  # whatever the model's own code passes around, or a `Deferred`
# The fusing version of a method: (self, scope, first argument, ...) -> result.
Version: TypeAlias = Callable[..., Value]
# On an installed forward: the fusing versions of its module's methods, by the original function.
FUSING_VERSIONS = "normkit_fusing_versions"


class Deferred:
    """`activation(norm(x) + residual)`, not computed yet. `run(x, **fused)` computes it."""

    residual: Value = None
    activation = Activation()
    result: Value = None
    # For a norm whose convolution has not run either: x is its input, and `like` describes its output.
    convolution: nn.Conv2d | None = None
    like: Spec | None = None

    def __init__(self, owner: Any, run: Callable[..., Tensor], x: Value, is_open: bool) -> None:
        self.owner, self.run, self.x = owner, run, x
        self.is_open = is_open  # whether what follows may still be fused


class Scope:
    def __init__(self, owner: nn.Module, fuses: bool = True) -> None:
        self.owner = owner  # the module whose code is running
        self.fuses = fuses
        self.deferred: list[Deferred] = []
        may_repeat = not torch.compiler.is_compiling() and private.saved_tensor_hooks(False) is not None
        self.is_plain_call = _was_plain_call if may_repeat else private.is_plain_call

    def defer_norm(self, owner: nn.Module, run: Callable[..., Tensor], x: Value) -> Value:
        x = self.value(x)
        for earlier in self.deferred:
            if earlier.owner is owner:
                self.flush()
                break
        if not (self.fuses and self.is_tensor(x)):
            self.flush()
            return self.opaque(run, x)
        return self.defer(owner, run, x)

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
        return self.opaque(module.forward, self.value(x))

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

    def is_tensor(self, value: Value) -> bool:
        return isinstance(value, Tensor) and not value.is_nested

    def can_add(self, deferred: Deferred, other: Value) -> bool:
        """Whether the sum would have the norm's own shape, type and strides."""
        x = deferred.x
        if type(other) is not Tensor or type(x) is not Tensor or other.is_nested or other.is_sparse:
            return False
        like = deferred.like or (x.shape, x.stride(), x.dtype, x.device)
        return (other.shape, other.stride(), other.dtype, other.device) == like

    def add(self, left: Value, right: Value, in_place: bool) -> Value:
        left_open = type(left) is Deferred and left.is_open and left.residual is None
        right_open = type(right) is Deferred and right.is_open and right.residual is None
        # `left += right` must reach the aliases of a real left, but a deferred one has none.
        if left_open or (right_open and not in_place):
            deferred, other = (left, self.value(right)) if left_open else (right, self.value(left))
            if self.can_add(deferred, other):
                deferred.residual = other
                return deferred
        return self.opaque(operator.iadd if in_place else operator.add, self.settle(left), self.value(right))

    def method(self, x: Value, name: str) -> Value:
        if type(x) is Deferred and x.is_open:
            return self.activate(x, Activation("relu"))
        return self.opaque(_call_method, self.settle(x), name)

    def call(self, function: Value, x: Value, /, *arguments: Value, **keywords: Value) -> Value:
        is_open = type(x) is Deferred and x.is_open
        if isinstance(function, nn.Module):
            if self.is_plain_call(function):
                if type(function) in known.READERS and not (arguments or keywords or "forward" in function.__dict__):
                    return self.read(function, x)
                versions = self.versions_of(function)
                if versions is not None:
                    return self.enter(function, versions[type(function).forward], x, arguments, keywords)
                if not (arguments or keywords or "forward" in function.__dict__):
                    return self.call_module(function, x, is_open)
        elif isinstance(function, MethodType):
            owner = function.__self__
            if function.__func__ is Layer.forward and isinstance(owner, nn.Module) and not (arguments or keywords):
                return self.defer_norm(owner, function, x)
            version = self.method_version(owner, function.__func__)
            if version is not None:
                return self.enter(owner, version, x, arguments, keywords)
        elif isinstance(function, FunctionType | BuiltinFunctionType):
            activation = known.function_activation(function, arguments, keywords) if is_open else None
            if activation is not None:
                return self.activate(x, activation)
            if function in known.NORM_FUNCTIONS and isinstance(self.owner, nn.LayerNorm | nn.GroupNorm | nn.RMSNorm):
                return self.defer_norm(self.owner, _bound(known.NORM_FUNCTIONS[function], arguments, keywords), x)
        return self.opaque(function, self.settle(x), *arguments, **keywords)

    def call_module(self, module: nn.Module, x: Value, is_open: bool) -> Value:
        kind = type(module)
        if kind.forward in _LAYER_FORWARDS:
            return self.defer_norm(module, module.forward, x)
        if kind.forward is nn.Sequential.forward:
            return self.enter(module, run_in_turn, x, (), {})
        activation = known.module_activation(module) if is_open else None
        if activation is not None:
            return self.activate(x, activation)
        return x if self.passes_through(module) else self.opaque(module, self.settle(x))

    def passes_through(self, module: nn.Module) -> bool:
        return known.is_identity(module)

    def versions_of(self, module: Value) -> dict[object, Version] | None:
        if "forward" not in module.__dict__:
            return None
        versions = getattr(module.forward, FUSING_VERSIONS, None)
        return (
            versions
            if versions is not None and module.forward.__self__ is module and type(module).forward in versions
            else None
        )

    def method_version(self, owner: Value, function: object) -> Version | None:
        versions = self.versions_of(owner) if isinstance(owner, nn.Module) else None
        return None if versions is None else versions.get(function)

    def enter(
        self, module: Value, version: Version, x: Value, arguments: tuple[Value, ...], keywords: dict[str, Value]
    ) -> Value:
        outer, self.owner = self.owner, module
        result = version(module, self, x, *arguments, **keywords)
        self.owner = outer
        return result

    def opaque(self, function: Value, /, *arguments: Value, **keywords: Value) -> Value:
        return function(*arguments, **keywords)


_LAYER_FORWARDS = (Layer.forward, RMSNorm.forward)


def _was_plain_call(module: nn.Module) -> bool:
    """Hooks may come or go before a checkpoint's repeat, as a FLOP counter's do."""
    return as_in_first_run(private.is_plain_call(module))


def _call_method(owner: Value, name: str) -> Value:
    return getattr(owner, name)()


def _bound(
    function: Callable[..., Tensor], arguments: tuple[Value, ...], keywords: dict[str, Value]
) -> Callable[..., Tensor]:
    return lambda x, **fused: function(
        with_stock_strides(x, function is not functional.layer_norm), *arguments, **keywords, **fused
    )


def run_in_turn(self: nn.Sequential, scope: Scope, input: Value) -> Value:
    """The fusing version of `nn.Sequential.forward`."""
    for module in self:
        input = scope.call(module, input)
    return input
