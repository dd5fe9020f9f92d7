"""A scope that also defers convolutions and activations, for the joint steps of `_fusions`."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeGuard

from torch import Tensor, nn

from normkit.torch._compat import private
from normkit.torch._convert.conversion import Value
from normkit.torch._convert.deferring import Deferred, Run
from normkit.torch._convert.scope import Scope
from normkit.torch._fusions import branch_sum, covariance, pooling, scaled_weights
from normkit.torch._fusions.site import Fusion, Site, may_join
from normkit.torch._modules import stock
from normkit.torch._modules.calls import family_of
from normkit.torch._modules.stock import Activation, Following
from normkit.torch._run.checks import as_number


def _is_deferred_convolution(x: Value) -> TypeGuard[Deferred]:
    return type(x) is Deferred and x.result is None and type(x.owner) is nn.Conv2d


class _Branch(NamedTuple):
    """The latest input of a branch sum."""

    x: Tensor
    version: object
    alias: Tensor  # stands for x, once


class JoiningScope(Scope):
    branch: _Branch | None = None
    branch_summed = False  # since the latest sum with an activation

    may_join = staticmethod(may_join)

    def takes(self, step: Fusion, site: Site, x: Tensor) -> bool:
        return step.matches(site) and step.pays(site, x)

    def note(self, step: Fusion, site: Site, deferred: Deferred) -> None:
        """The step is taken. `survey` listens."""

    def read(self, module: nn.Module, x: Value) -> Value:
        if type(x) is Deferred:
            if type(module) is nn.MaxPool2d and x.activation.name and x.result is None:
                site = Site(x.owner, x.owner.training, activation=x.activation, pool=module)
                if self._join(pooling, site, x, pooling.run):
                    return self.release(x)
            x = self.value(x)
        if self.deferred:
            self.make_way(module, x)
        if type(module) is nn.Conv2d and self.may_join(x, module):
            return self.defer(module, self._convolve, x)
        return self.opaque(self.forward_of(module), x)

    def _join(
        self, step: Fusion, site: Site, deferred: Deferred, run: Callable[..., Tensor | None], *more: Any
    ) -> bool:
        if self.takes(step, site, deferred.x):
            deferred.result = self.opaque(run, site, deferred.x, *more)
            self.note(step, site, deferred)
        return deferred.result is not None

    def _shortcut(self, x: Tensor) -> Tensor:
        if self.branch is None or self.branch.x is not x or self.branch.version != private.version(x):
            return x
        alias, self.branch, self.branch_summed = self.branch.alias, None, True
        return alias

    def _convolve(self, convolution: nn.Conv2d, x: Tensor, following: Following) -> Tensor:
        x, site = self._shortcut(x), Site(convolution=convolution)
        if not self.takes(branch_sum, site, x):
            return self.opaque(self.forward_of(convolution), x)
        branched = self.opaque(branch_sum.run, site, x)
        self.branch = _Branch(x, private.version(x), branched.shortcut)
        return branched.z

    def like(self, x: Value) -> Value:
        return x.x if _is_deferred_convolution(x) else super().like(x)

    def route_for(self, module: nn.Module, x: Value) -> Any:
        return super().route_for(module, self.value(x) if _is_deferred_convolution(x) else x)

    def defer_norm(self, owner: Any, run: Run, x: Value, takes_sums: bool = False) -> Deferred:
        if not (_is_deferred_convolution(x) and run in (stock.run_layer, stock.run_own_layer)):
            return super().defer_norm(owner, run, x, takes_sums)
        convolution, source = x.owner, x.x
        if not self.takes(covariance, Site(owner, owner.training, convolution), source):
            return self.defer_scaled(owner, as_number(owner.eps), x) or super().defer_norm(owner, run, x)
        self.release(x)
        deferred = super().defer_norm(owner, run, self._shortcut(source))
        deferred.convolution, deferred.like = convolution, self.opaque(covariance.output_of, convolution, source)
        return deferred

    def defer_scaled(self, layer: nn.Module, eps: Any, x: Value) -> Deferred | None:
        if not _is_deferred_convolution(x):
            return None
        training, gamma = family_of(layer) is not None and layer.training, private.stored_weight(layer)
        site, source = Site(layer, training, x.owner, gamma_trains=gamma is not None and gamma.requires_grad), x.x
        if not self.takes(scaled_weights, site, source):
            return None
        self.note(scaled_weights, site, x)
        self.release(x)
        self.make_way(layer, source)
        scaled = self.opaque(scaled_weights.run, site, source, eps)
        return self.defer(layer, functools.partial(scaled_weights.finish, scaled.shift), scaled.z, is_open=True)

    def activate(self, deferred: Deferred, activation: Activation) -> Value:
        deferred.activation, layer, residual = activation, deferred.owner, deferred.residual
        if deferred.modulation is not None:
            return self.compute(deferred)
        if residual is None:
            alone = deferred.convolution is None and self.may_join(deferred.x)
            if alone and self.takes(pooling, Site(layer, layer.training, activation=activation), deferred.x):
                deferred.is_open = False
                return deferred
        elif self.branch is not None or self.branch_summed:
            site = Site(layer, layer.training, activation=activation, added=True)
            if self.takes(branch_sum, site, residual):
                deferred.residual = self._shortcut(residual)
            if self.branch_summed and branch_sum.matches(site):
                self.note(branch_sum, site, deferred)
            self.branch_summed = False
        return self.compute(deferred)

    def compute(self, deferred: Deferred) -> Value:
        layer, convolution, residual = deferred.owner, deferred.convolution, deferred.residual
        if convolution is not None and deferred.x is not None:
            site = Site(layer, layer.training, convolution, deferred.activation, added=residual is not None)
            if self._join(covariance, site, deferred, covariance.run, residual):
                return self.release(deferred)
            deferred.x = self.opaque(convolution.forward, deferred.x)
        return Scope.compute(self, deferred)
