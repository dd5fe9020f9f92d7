"""Twins that are written by hand, for forwards whose meaning is known."""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from normkit.torch._convert import frozen, known
from normkit.torch._convert.scope import Scope, run_in_turn
from normkit.torch._layers import Layer, with_stock_strides


def _norm_then_activation(self: Any, scope: Scope, x: Any) -> Any:
    held = scope.hold(self, functools.partial(Layer.forward, self), x)
    return scope.call(self.act, scope.call(self.drop, held))


@functools.cache
def _frozen_twin(fixed_eps: float | None, activates: bool) -> Any:
    def twin(self: Any, scope: Scope, x: Any) -> Any:
        eps = self.eps if fixed_eps is None else fixed_eps
        held = scope.hold_scaled(self, eps, x, promotes=True)
        if held is None:
            x = scope.value(x)
            if isinstance(x, Tensor):
                if not frozen.fits(self, x):
                    return scope.opaque(type(self).forward, self, scope.settle(x))
                x = with_stock_strides(x.to(torch.promote_types(x.dtype, self.weight.dtype)))
            held = scope.hold(self, functools.partial(frozen.normalize, self, eps), x)
        return scope.call(self.act, scope.call(self.drop, held)) if activates else held

    return twin


def handwritten_twin(module: nn.Module) -> Any:
    if type(module).forward is nn.Sequential.forward:
        return run_in_turn
    if isinstance(module, Layer) and known.applies_activation(type(module)):
        return _norm_then_activation
    if frozen.is_frozen_class(module):
        return _frozen_twin(frozen.fixed_eps(module), frozen.has_activation(module))
    return None
