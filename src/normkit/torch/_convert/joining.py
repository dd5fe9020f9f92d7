"""A scope that also holds convolutions and activations back, for the joint steps of `_joint`."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from normkit import _private
from normkit._settings import Norm
from normkit.torch._convert.known import Activation
from normkit.torch._convert.scope import Held, Scope
from normkit.torch._joint import frozen, rules
from normkit.torch._joint.branch import Branch
from normkit.torch._joint.covariance import Covariance
from normkit.torch._joint.pooling import Pooling
from normkit.torch._joint.shared import image_like
from normkit.torch._layers import Layer
from normkit.torch._operands import Running, real_dtype


def is_waiting_convolution(x: Any) -> bool:
    return type(x) is Held and x.result is None and type(x.owner) is nn.Conv2d


def _training_call(layer: Any, x: Tensor, activation: str | None, slope: float) -> tuple[Tensor, Tensor, Norm, Running]:
    norm, running = layer._settings_of_call(activation, slope)
    gamma, beta = (parameter.to(real_dtype(x.dtype)) for parameter in (layer.weight, layer.bias))
    return gamma, beta, norm, running._replace(updates=_private.backward_pass_id() < 0)


def _by_covariance(
    weight: Tensor, layer: Any, x: Tensor, residual: Any, activation: str | None = None, negative_slope: float = 0.01
) -> Tensor:
    if not rules.covariance_takes(activation, residual is not None):
        z = nn.functional.conv2d(x, weight)
        return Layer.forward(layer, z, activation=activation, negative_slope=negative_slope, residual=residual)
    gamma, beta, *settings = _training_call(layer, x, activation, negative_slope)
    residual = None if residual is None else residual.resolve_neg()
    return Covariance.apply(x, weight, gamma, beta, residual, settings)


class JoiningScope(Scope):
    # The latest input of a `Branch`, its version then, and the alias that stands for it.
    branch: tuple[Tensor, int, Tensor] | None = None

    def read(self, module: Any, x: Any) -> Any:
        if type(x) is Held:
            if x.activation is not None and x.result is None and type(module) is nn.MaxPool2d and self._pool(module, x):
                return self.release(x)
            x = self.value(x)
        if type(module) is nn.Conv2d and rules.may_join(x, module) and torch.is_grad_enabled():
            return self.wait(module, functools.partial(self._convolve, module), x, is_open=False)
        return module.forward(x)

    def _pool(self, pool: nn.MaxPool2d, held: Any) -> bool:
        window = rules.pooling_window(pool, held.owner, held.x)
        if window is not None:
            gamma, beta, *settings = _training_call(held.owner, held.x, *held.activation)
            held.result = Pooling.apply(held.x, gamma, beta, (*settings, window))
        return window is not None

    def _shortcut(self, x: Tensor) -> Tensor:
        if self.branch is None or self.branch[0] is not x or self.branch[1] != _private.version(x):
            return x
        alias, self.branch = self.branch[2], None
        return alias

    def _convolve(self, convolution: nn.Conv2d, x: Tensor, residual: None) -> Tensor:
        x = self._shortcut(x)
        if not rules.branch_runs(convolution, x):
            return convolution.forward(x)
        z, alias = Branch.apply(x, convolution.weight.to(x.dtype))
        self.branch = x, _private.version(x), alias
        return z

    def hold(self, owner: Any, run: Callable[..., Tensor], x: Any) -> Any:
        if not is_waiting_convolution(x):
            return super().hold(owner, run, x)
        convolution, source = x.owner, x.x
        if rules.covariance_runs(convolution, owner, source):
            self.release(x)
            dtype = rules.convolution_dtype(convolution, source)
            run = functools.partial(_by_covariance, convolution.weight.to(dtype), owner)
            held = super().hold(owner, run, self._shortcut(source).to(dtype))
            held.like = image_like(held.x, channels=convolution.out_channels)
            return held
        fixed = rules.is_plain_layer(owner) and not owner.training
        return (fixed and self.hold_scaled(owner, owner.eps, x, promotes=False)) or super().hold(owner, run, x)

    def hold_scaled(self, layer: Any, eps: float, x: Any, promotes: bool) -> Held | None:
        if not is_waiting_convolution(x):
            return None
        convolution, source = x.owner, x.x
        if not rules.scaling_runs(convolution, layer, source):
            return None
        self.release(x)
        z, shift = frozen.convolve(convolution, layer, eps, source)
        z = z.to(torch.promote_types(z.dtype, layer.weight.dtype)) if promotes else z
        return self.wait(layer, functools.partial(frozen.finish, shift), z)

    def activate(self, held: Held, activation: Activation) -> Any:
        x, residual = held.x, held.residual
        if residual is not None:
            if self.branch is not None and rules.gives_own_gradient(held.owner, residual):
                held.residual = self._shortcut(residual)
        elif held.like is None and rules.may_join(x) and rules.pooling_may_follow(held.owner, *activation, x):
            held.activation, held.is_open = activation, False
            return held
        return self.compute(held, activation)
