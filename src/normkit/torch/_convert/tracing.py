"""The scope that `torch.compile` traces in training.

On a CPU the compiler runs convolutions in channels last whatever it is given, and would transpose every tensor to
and from our operators. So a channels-first model stays in channels last from a convolution or a norm on, for as long
as only known steps see its tensors.
"""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from normkit._core.layout import dense_strides
from normkit.torch._compat import private
from normkit.torch._convert import known
from normkit.torch._convert.compiling import CompiledScope
from normkit.torch._convert.conversion import Value
from normkit.torch._convert.deferring import Deferred
from normkit.torch._convert.joining import JoiningScope
from normkit.torch._convert.rewrite import RELU
from normkit.torch._fusions import depthwise
from normkit.torch._fusions.site import is_channels_first
from normkit.torch._modules.calls import RECOMPUTED, kind_of
from normkit.torch._modules.stock import Activation
from normkit.torch._run import compiled


class Transposed:
    """In channels last, where the model's own code would have channels first."""

    def __init__(self, inner: Value) -> None:
        self.inner = inner
        self.shown: Tensor | None = None  # from when other code has seen it, and may have changed it


def _hidden(x: Tensor) -> Transposed:
    return Transposed(x.contiguous(memory_format=torch.channels_last))


def _is_hidden(value: Value) -> bool:
    return type(value) is Transposed and value.shown is None


def _is_elementwise(activation: Activation | None) -> bool:
    return activation is not None and activation.slope is None


def _keeps_layout(module: Any) -> bool:
    if type(module) is nn.Conv2d:
        return module.weight.stride() == dense_strides(module.weight.shape, range(4))
    return type(module) is nn.AvgPool2d or (type(module) is nn.MaxPool2d and not module.return_indices)


def _can_hide(x: Value) -> bool:
    return (
        type(x) is Tensor
        and x.dim() == 4
        and x.is_cpu
        and is_channels_first(x)
        and compiled.kernel_threads(x.device) > 0
    )


class TracedScope(CompiledScope, JoiningScope):
    def __init__(self, owner: nn.Module, defers: bool) -> None:
        super().__init__(owner, defers)
        self.recomputed: list[Value] = []  # of which a transposed copy would be saved

    def compute(self, deferred: Deferred) -> Value:
        result = super().compute(deferred)
        if deferred.owner is not None and RECOMPUTED in deferred.owner.__dict__:
            self.recomputed.append(result)
        return result

    def forward_of(self, reader: nn.Module) -> Value:
        return functools.partial(depthwise.forward, reader) if type(reader) is nn.Conv2d else reader.forward

    def after(self, x: Transposed, result: Value) -> Transposed:
        """A step in place keeps its aliases."""
        is_same = result is x.inner or (type(x.inner) is Deferred and result is x.inner.result)
        return x if is_same else Transposed(result)

    def real(self, value: Value) -> Value:
        return value.shown if type(value) is Transposed and value.shown is not None else value

    # What other code is given

    def value(self, value: Value) -> Value:
        if type(value) is not Transposed:
            return super().value(value)
        if value.shown is None:
            value.shown = super().value(value.inner).clone(memory_format=torch.contiguous_format)
        return value.shown

    def settle(self, value: Value) -> Value:
        return self.value(super().settle(value))

    def shared(self, value: Value) -> Value:
        if not _is_hidden(value):
            return super().shared(self.real(value))
        value.inner = super().value(value.inner)
        return value

    def attribute(self, owner: Value, name: str) -> Value:
        return super().attribute(self.value(owner) if isinstance(owner, Transposed) else owner, name)

    # Steps that give channels first for channels first

    def read(self, module: nn.Module, x: Value) -> Value:
        if _is_hidden(x) and _keeps_layout(module):
            return Transposed(super().read(module, x.inner))
        if type(module) is nn.Conv2d or type(x) is Transposed:
            x = self.value(x)
        is_recomputed = any([x is y for y in self.recomputed])  # noqa: C419
        if type(module) is nn.Conv2d and _keeps_layout(module) and _can_hide(x) and not is_recomputed:
            return Transposed(super().read(module, _hidden(x).inner))
        return super().read(module, x)

    def defer_layer(self, layer: nn.Module, forward: Value, x: Value) -> Value:
        if kind_of(layer) in ("batch", "group") and not isinstance(layer, nn.BatchNorm1d | nn.BatchNorm3d):
            x, children = self.real(x), getattr(self.owner, private.CHILDREN, {})  # `children()` would hash them
            if _can_hide(x) and any([type(child) is nn.Conv2d for child in children.values()]):  # noqa: C419
                x = _hidden(x)
            if _is_hidden(x):
                return Transposed(super().defer_layer(layer, forward, x.inner))
        return super().defer_layer(layer, forward, self.value(x) if type(x) is Transposed else x)

    def defer_scaled(self, layer: nn.Module, eps: Any, x: Value) -> Deferred | None:
        return None if type(x) is Transposed else super().defer_scaled(layer, eps, x)

    def call_module(self, module: nn.Module, x: Value) -> Value:
        if _is_hidden(x) and _is_elementwise(known.module_activation(module)):
            return self.after(x, super().call_module(module, x.inner))
        return super().call_module(module, x)

    def call_function(
        self, function: Value, x: Value, arguments: tuple[Value, ...], keywords: dict[str, Value]
    ) -> Value:
        if _is_hidden(x) and _is_elementwise(known.function_activation(function, arguments, keywords)):
            return self.after(x, super().call_function(function, x.inner, arguments, keywords))
        return super().call_function(function, x, arguments, keywords)

    def method(self, x: Value, name: str) -> Value:
        return (
            self.after(x, super().method(x.inner, name)) if _is_hidden(x) and name in RELU else super().method(x, name)
        )

    def add(self, left: Value, right: Value, in_place: bool) -> Value:
        left, right = self.real(left), self.real(right)
        if _is_hidden(left) and _can_hide(right):
            right = _hidden(right)
        elif _is_hidden(right) and _can_hide(left) and not in_place:
            left = _hidden(left)
        if not (_is_hidden(left) and _is_hidden(right)):
            return super().add(*[self.value(v) if type(v) is Transposed else v for v in (left, right)], in_place)  # type: ignore[call-arg]
        return self.after(left, super().add(left.inner, right.inner, in_place))
