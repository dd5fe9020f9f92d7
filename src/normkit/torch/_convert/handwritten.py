"""Fusing versions that are written by hand, for forwards whose meaning is known."""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from normkit.torch._convert import frozen_classes, known
from normkit.torch._convert.scope import Scope, Value, Version, run_in_turn
from normkit.torch._layers import Layer, with_stock_strides


def _norm_then_activation(self: Any, scope: Scope, x: Value) -> Value:
    deferred = scope.defer_norm(self, functools.partial(Layer.forward, self), x)
    return scope.call(self.act, scope.call(self.drop, deferred))


@functools.cache
def _frozen_version(fixed_eps: float | None, activates: bool) -> Version:
    def version(self: Any, scope: Scope, x: Value) -> Value:
        eps = self.eps if fixed_eps is None else fixed_eps
        deferred = scope.defer_scaled(self, eps, x)
        if deferred is None:
            x = scope.value(x)
            if isinstance(x, Tensor):
                if not frozen_classes.fits(self, x):
                    return scope.opaque(type(self).forward, self, scope.settle(x))
                x = with_stock_strides(x.to(torch.promote_types(x.dtype, self.weight.dtype)))
            deferred = scope.defer_norm(self, functools.partial(frozen_classes.normalize, self, eps), x)
        return scope.call(self.act, scope.call(self.drop, deferred)) if activates else deferred

    return version


def handwritten_version(module: nn.Module) -> Version | None:
    if type(module).forward is nn.Sequential.forward:
        return run_in_turn
    if isinstance(module, Layer) and known.applies_activation(type(module)):
        return _norm_then_activation
    if frozen_classes.is_frozen_class(module):
        return _frozen_version(frozen_classes.fixed_eps(module), frozen_classes.has_activation(module))
    return None
