"""Fusing versions that are written by hand, for forwards whose meaning is known."""

import functools
from typing import Any

from torch import nn

from normkit.torch._convert import foreign, frozen_classes, known
from normkit.torch._convert.conversion import Value, Version
from normkit.torch._convert.scope import Scope, run_in_turn
from normkit.torch._modules import stock
from normkit.torch._modules.calls import RECOMPUTED
from normkit.torch._run import compiled
from normkit.torch._run.checks import as_number


def norm_then_activation(self: Any, scope: Scope, x: Value) -> Value:
    deferred = scope.defer_layer(self, functools.partial(stock.forward, self), x)
    return scope.call(scope.attribute(self, "act"), scope.call(scope.attribute(self, "drop"), deferred))


@functools.cache
def _frozen_version(fixed_eps: float | None, activates: bool) -> Version:
    def version(self: Any, scope: Scope, *arguments: Value, **keywords: Value) -> Value:
        (x,), eps = (*arguments, *keywords.values()), as_number(self.eps) if fixed_eps is None else fixed_eps
        deferred = scope.defer_scaled(self, eps, x)
        if deferred is None:
            x = scope.value(x)
            promoted = scope.opaque(frozen_classes.promoted, self, x)
            if promoted is None:
                return scope.opaque(type(self).forward, self, scope.settle(x))
            deferred = scope.defer_norm(self, functools.partial(frozen_classes.normalize, eps), promoted)
        y = scope.if_deferring(deferred)
        return scope.call(self.act, scope.call(self.drop, y)) if activates else y

    return version


def _recomputed(norm: nn.Module, x: Value, following: stock.Following) -> Value:
    return compiled.recomputed(type(norm).forward, norm, x)


def foreign_version(self: Any, scope: Scope, *arguments: Value, **keywords: Value) -> Value:
    """Further arguments, such as a gate, count as absent where that is what None means."""
    x, *others = arguments or (None,)
    like = scope.like(x)
    if scope.is_tensor(like) and ((not others and not keywords) or foreign.are_defaults(self, others, keywords)):
        if type(self) in foreign.REGISTERED:
            return scope.if_deferring(scope.defer_norm(self, foreign.run_registered, x))
        route = scope.route_for(self, x)
        if route is not None:
            deferred = scope.defer_norm(self, route.run, x, takes_sums=route.takes_sums)
            deferred.like, deferred.is_open, deferred.takes_more = route.output, route.is_open, route.is_direct
            return scope.if_deferring(deferred)
    if not (scope.eager or others or keywords) and RECOMPUTED in self.__dict__:
        return scope.settle(scope.defer(self, _recomputed, scope.settle(x)))
    return scope.opaque(type(self).forward, self, *map(scope.settle, arguments), **keywords)


def handwritten_version(kind: Any) -> Version | None:
    if kind.forward is known.SEQUENTIAL_FORWARD:
        return run_in_turn
    if known.applies_activation(kind):
        return norm_then_activation
    if frozen_classes.is_frozen_class(kind):
        return _frozen_version(frozen_classes.fixed_eps(kind), frozen_classes.has_activation(kind))
    return None
