"""Lets a tool stand in for the arithmetic of Batch and Instance norms, plain or converted, and change no state."""

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator
from typing import Any

from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from normkit._core.call import Call
from normkit._core.settings import Norm
from normkit.torch._compat import private
from normkit.torch._modules.calls import family_of

# (layer, its call in eval mode) -> output
StandIn = Callable[[Any, Call[Tensor]], Tensor]


def _batch_norm_arguments(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Call[Tensor]:
    norm = Norm("batch", eps, from_running=True)
    return Call(norm, input, weight, bias, running_mean=running_mean, running_var=running_var)


def _instance_norm_arguments(
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Call[Tensor]:
    norm = Norm("instance", eps, from_running=True)
    return Call(norm, input, weight, bias, running_mean=running_mean, running_var=running_var)


_DESCRIBE: dict[object, Callable[..., Call[Tensor]]] = {
    F.batch_norm: _batch_norm_arguments,
    F.instance_norm: _instance_norm_arguments,
}


def _with_batch_axis(stand_in: StandIn, layer: Any, call: Call[Tensor]) -> Tensor:
    if call.norm.kind != "instance" or not private.is_one_sample(layer, call.x):
        return stand_in(layer, call)
    residual, mask = (None if tensor is None else tensor[None] for tensor in (call.residual, call.mask))
    return stand_in(layer, call.replace(x=call.x[None], residual=residual, mask=mask))[0]


class _PlainLayers(TorchFunctionMode):
    """Catches the function, not the module, so a subclass's own steps before and after it still run."""

    def __init__(self, layers: list[Any], stand_in: StandIn) -> None:
        self.layers = {id(layer.running_mean): layer for layer in layers}
        self.stand_in = stand_in

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        if function in _DESCRIBE:
            call = _DESCRIBE[function](*arguments, **keywords or {})
            if id(call.running_mean) in self.layers:
                return self.stand_in(self.layers[id(call.running_mean)], call)
        return function(*arguments, **keywords or {})


@contextlib.contextmanager
def intercepted(layers: Collection[Any], stand_in: StandIn) -> Iterator[None]:
    """For layers in eval mode."""
    ours = [layer for layer in layers if family_of(layer)]
    plain = [layer for layer in layers if not family_of(layer)]
    try:
        for layer in ours:
            layer._stand_in = functools.partial(_with_batch_axis, stand_in, layer)
        with _PlainLayers(plain, stand_in) if plain else contextlib.nullcontext():
            yield
    finally:
        for layer in ours:
            layer._stand_in = None


@contextlib.contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Eval mode, then each module's own mode again. Overrides of `train` are not run."""
    modes = {module: module.training for module in model.modules()}
    try:
        for module in modes:
            module.training = False
        yield
    finally:
        for module, mode in modes.items():
            module.training = mode
