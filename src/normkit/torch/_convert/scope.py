"""Holds a norm back until it is known what follows it.

Holding only changes when the norm runs. So while one is held, only code that can neither change its
input nor see its state may run. Everything else first runs all held norms, in their order.
"""

import operator
from collections.abc import Callable
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any

from torch import Tensor, nn

from normkit import _private
from normkit.torch import functional
from normkit.torch._convert import known
from normkit.torch._convert.known import Activation
from normkit.torch._layers import Layer, RMSNorm, with_stock_strides

# On a module with an installed forward: its methods' twins, by the original function.
TWINS = "normkit_twins"


class Held:
    """`norm(x) + residual`, not computed yet. `run(x, **fused)` computes it."""

    residual: Any = None
    result: Any = None
    # For the joint steps.
    activation: Activation | None = None
    like: Any = None  # the result's shape, strides and type, where they are not x's

    def __init__(self, owner: nn.Module, run: Callable[..., Tensor], x: Any, is_open: bool) -> None:
        self.owner, self.run, self.x = owner, run, x
        self.is_open = is_open  # whether what follows may still be fused


class Scope:
    ignores_hooks = False

    def __init__(self, owner: nn.Module, fuses: bool = True) -> None:
        self.owner = owner  # the module whose code is running
        self.fuses = fuses
        self.held: list[Held] = []

    def hold(self, owner: nn.Module, run: Callable[..., Tensor], x: Any) -> Any:
        x = self.value(x)
        for earlier in self.held:
            if earlier.owner is owner:
                self.flush()
                break
        if not (self.fuses and self.is_tensor(x)):
            self.flush()
            return self.opaque(run, x)
        return self.wait(owner, run, x)

    def hold_scaled(self, layer: Any, eps: float, x: Any, promotes: bool) -> Held | None:
        """Holds a frozen norm whose scale can go into the convolution before it. Only `JoiningScope` can."""
        return None

    def wait(self, owner: nn.Module, run: Callable[..., Tensor], x: Any, is_open: bool = True) -> Held:
        held = Held(owner, run, x, is_open)
        self.held.append(held)
        return held

    def release(self, held: Held) -> Any:
        self.held = [] if len(self.held) == 1 else [other for other in self.held if other is not held]
        held.x, held.residual, held.is_open = None, None, False
        return held.result

    def read(self, module: Any, x: Any) -> Any:
        """Runs one of `known.READERS`."""
        return module.forward(x if type(x) is not Held else self.value(x))

    def activate(self, held: Held, activation: Activation) -> Any:
        return self.compute(held, activation)

    def compute(self, held: Held, activation: Activation | None = None) -> Any:
        x, residual, activation = held.x, held.residual, activation or held.activation
        self.release(held)
        if activation is None:
            held.result = held.run(x, residual=residual)
        else:
            held.result = held.run(x, residual=residual, activation=activation[0], negative_slope=activation[1])
        return held.result

    def flush(self) -> None:
        for held in self.held:
            self.compute(held)

    def value(self, value: Any) -> Any:
        if type(value) is not Held:
            return value
        return self.compute(value) if value.result is None else value.result

    def settle(self, value: Any) -> Any:
        self.flush()
        return self.value(value)

    def is_tensor(self, value: Any) -> bool:
        return isinstance(value, Tensor) and not value.is_nested

    def can_add(self, held: Held, other: Any) -> bool:
        """Whether the sum would have the norm's own shape, type and strides."""
        x = held.x
        if type(other) is not Tensor or type(x) is not Tensor or other.is_nested or other.is_sparse:
            return False
        like = held.like or (x.shape, x.stride(), x.dtype)
        return (other.shape, other.stride(), other.dtype) == like and other.device == x.device

    def add(self, left: Any, right: Any, in_place: bool) -> Any:
        left_open = type(left) is Held and left.is_open and left.residual is None
        right_open = type(right) is Held and right.is_open and right.residual is None
        # `left += right` must reach the aliases of a real left, but a held one has none.
        if left_open or (right_open and not in_place):
            held, other = (left, self.value(right)) if left_open else (right, self.value(left))
            if self.can_add(held, other):
                held.residual = other
                return held
        return self.opaque(operator.iadd if in_place else operator.add, self.settle(left), self.value(right))

    def method(self, x: Any, name: str) -> Any:
        if type(x) is Held and x.is_open:
            return self.activate(x, Activation("relu"))
        return self.opaque(_call_method, self.settle(x), name)

    def call(self, function: Any, x: Any, /, *arguments: Any, **keywords: Any) -> Any:
        is_open = type(x) is Held and x.is_open
        if isinstance(function, nn.Module):
            if _private.has_stock_call(function) if self.ignores_hooks else _private.is_plain_call(function):
                if type(function) in known.READERS and not (arguments or keywords or "forward" in function.__dict__):
                    return self.read(function, x)
                twins = self.twins_of(function)
                if twins is not None:
                    return self.enter(function, twins[type(function).forward], x, arguments, keywords)
                if not (arguments or keywords or "forward" in function.__dict__):
                    return self.call_module(function, x, is_open)
        elif isinstance(function, MethodType):
            owner = function.__self__
            if function.__func__ is Layer.forward and isinstance(owner, nn.Module) and not (arguments or keywords):
                return self.hold(owner, function, x)
            twin = self.method_twin(owner, function.__func__)
            if twin is not None:
                return self.enter(owner, twin, x, arguments, keywords)
        elif isinstance(function, FunctionType | BuiltinFunctionType):
            activation = known.function_activation(function, arguments, keywords) if is_open else None
            if activation is not None:
                return self.activate(x, activation)
            if function in known.NORM_FUNCTIONS and isinstance(self.owner, nn.LayerNorm | nn.GroupNorm | nn.RMSNorm):
                return self.hold(self.owner, _bound(known.NORM_FUNCTIONS[function], arguments, keywords), x)
        return self.opaque(function, self.settle(x), *arguments, **keywords)

    def call_module(self, module: nn.Module, x: Any, is_open: bool) -> Any:
        kind = type(module)
        if kind.forward in _LAYER_FORWARDS:
            return self.hold(module, module.forward, x)
        if kind.forward is nn.Sequential.forward:
            return self.enter(module, run_in_turn, x, (), {})
        activation = known.module_activation(module) if is_open else None
        if activation is not None:
            return self.activate(x, activation)
        return x if self.passes_through(module) else self.opaque(module, self.settle(x))

    def passes_through(self, module: nn.Module) -> bool:
        return known.is_identity(module)

    def twins_of(self, module: Any) -> dict[Any, Any] | None:
        if "forward" not in module.__dict__:
            return None
        twins = getattr(module.forward, TWINS, None)
        return (
            twins if twins is not None and module.forward.__self__ is module and type(module).forward in twins else None
        )

    def method_twin(self, owner: Any, function: Any) -> Any:
        twins = self.twins_of(owner) if isinstance(owner, nn.Module) else None
        return None if twins is None else twins.get(function)

    def enter(self, module: Any, twin: Any, x: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        outer, self.owner = self.owner, module
        result = twin(module, self, x, *arguments, **keywords)
        self.owner = outer
        return result

    def opaque(self, function: Any, /, *arguments: Any, **keywords: Any) -> Any:
        return function(*arguments, **keywords)


_LAYER_FORWARDS = (Layer.forward, RMSNorm.forward)


def _call_method(owner: Any, name: str) -> Any:
    return getattr(owner, name)()


def _bound(
    function: Callable[..., Tensor], arguments: tuple[Any, ...], keywords: dict[str, Any]
) -> Callable[..., Tensor]:
    return lambda x, **fused: function(
        with_stock_strides(x, function is not functional.layer_norm), *arguments, **keywords, **fused
    )


def run_in_turn(self: nn.Sequential, scope: Scope, input: Any) -> Any:
    """The twin of `nn.Sequential.forward`."""
    for module in self:
        input = scope.call(module, input)
    return input
