"""`freeze` and `unfreeze`."""

import warnings
from typing import Any

from torch import Tensor, nn
from torch.jit import ScriptModule

from normkit.torch._compat import patches, private
from normkit.torch._convert.explain import looks_like_a_norm
from normkit.torch._convert.frozen_classes import is_frozen_class
from normkit.torch._run.checks import check_module


class Frozen:
    """Stands in for one layer's `train` method, and remembers what to restore. Pickled models name it."""

    def __init__(self, layer: nn.Module) -> None:
        self.layer = layer
        self.mode = layer.training  # the one last asked for
        self.trainable: list[str] = []

    def __call__(self, mode: bool = True) -> nn.Module:
        type(self.layer).train(self.layer, mode)
        self.layer.training, self.mode = False, mode
        return self.layer


patches.allow_in_weights_only_files(Frozen)


def is_frozen(module: nn.Module) -> bool:
    return isinstance(module.__dict__.get("train"), Frozen)


def is_any_norm(module: nn.Module) -> bool:
    """A scripted module's class has no forward to read."""
    return "Norm" in module.original_name if isinstance(module, ScriptModule) else looks_like_a_norm(module)


def is_of_frozen_class(module: nn.Module) -> bool:
    return not isinstance(module, ScriptModule) and is_frozen_class(type(module))


def has_statistics(module: nn.Module) -> bool:
    """Whether it is a norm of any class with a running mean and variance."""
    held = all(isinstance(getattr(module, name, None), Tensor) for name in ("running_mean", "running_var"))
    return held and is_any_norm(module)


def tracks_statistics(module: nn.Module) -> bool:
    """Whether it is a BatchNorm or InstanceNorm with running statistics."""
    return isinstance(module, private.BatchNormBase | private.InstanceNormBase) and module.running_mean is not None


def forget(module: nn.Module) -> None:
    """What was trainable is again. The mode stays."""
    if is_frozen(module):
        _restore_parameters(module)
        del module.__dict__["train"]


def _restore_parameters(layer: Any) -> None:
    for name in layer.train.trainable:
        layer.get_parameter(name).requires_grad_(True)
    layer.train.trainable = []


def freeze[Model: nn.Module](module: Model, affine: bool = True) -> Model:
    """Fix the statistics of every BatchNorm and InstanceNorm in `module`, also after `train()`.

    Gamma and beta are fixed too, unless `affine=False`.
    """
    check_module(module)
    layers: dict[str, Any] = {
        name: layer
        for name, layer in module.named_modules()
        if isinstance(layer, private.BatchNormBase) or tracks_statistics(layer)
    }
    for name, layer in layers.items():
        if layer.running_mean is None or nn.parameter.is_lazy(layer.running_mean):
            cause = "keeps no running statistics" if layer.running_mean is None else "has not seen a batch yet"
            raise ValueError(f"cannot freeze layer {name!r}, which {cause}; freeze the other submodules one by one")
    others = {name: layer for name, layer in module.named_modules() if name not in layers and has_statistics(layer)}
    if foreign := [name for name, layer in others.items() if not is_of_frozen_class(layer)]:
        message = f"freeze left {foreign}, which are not PyTorch's norms; call eval() on them after each train()"
        warnings.warn(f"normkit: {message}", stacklevel=2)
    elif not (layers or others):
        warnings.warn("normkit: freeze found no layer with running statistics, and changed nothing", stacklevel=2)
    for layer in layers.values():
        if not is_frozen(layer):
            layer.__dict__["train"] = Frozen(layer)
        layer.training = False
        _restore_parameters(layer)
        for name, parameter in layer.named_parameters() if affine else ():
            # An activation inside the layer may have parameters of its own.
            if parameter.requires_grad and (name in ("weight", "bias") or name.startswith("parametrizations.")):
                layer.train.trainable.append(name)
                parameter.requires_grad_(False)
                parameter.grad = None  # or an optimizer would go on applying it
    return module


def unfreeze[Model: nn.Module](module: Model) -> Model:
    """Undo `freeze`. What was trainable is again, and each layer takes the mode last asked of it."""
    check_module(module)
    layer: Any
    for layer in module.modules():
        if is_frozen(layer):
            layer.training = layer.train.mode
            forget(layer)
    return module
