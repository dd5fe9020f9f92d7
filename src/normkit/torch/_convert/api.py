"""`convert` and `revert`."""

import warnings
from collections import defaultdict
from typing import Any

from torch import nn

from normkit._core import settings
from normkit.torch._compat import private
from normkit.torch._convert import explain, freezing, install, layers
from normkit.torch._convert.conversion import LOW_MEMORY, restore_forward
from normkit.torch._convert.survey import Survey
from normkit.torch._layers import Layer
from normkit.torch._modules.calls import BATCH_OPTIONS, RECOMPUTED
from normkit.torch._run.checks import check_module


def _check_options(model: nn.Module, sync: bool, options: dict[str, Any]) -> None:
    for name, value in options.items():
        if name not in BATCH_OPTIONS:
            raise TypeError(
                f"convert got the unknown option {name!r}; it takes sync, fuse, low_memory, {', '.join(BATCH_OPTIONS)}"
            )
        if name in settings.ATTRIBUTE_CHECKS:
            settings.ATTRIBUTE_CHECKS[name](value)
    for name, module in model.named_modules():
        if isinstance(module, private.BatchNormBase) and (sync or options):
            settings.check_renorm_has_running(options.get("renorm"), module.track_running_stats)
            if not isinstance(module, Layer) and (reason := explain.why_not_taken(module)):
                raise ValueError(
                    f"layer {name!r} cannot take these options, because {reason}. "
                    "Convert the model without them, then the submodules that need them"
                )


def _warn_of_what_is_left(model: nn.Module) -> None:
    norms = {name: module for name, module in model.named_modules() if explain.looks_like_a_norm(module)}
    if any(explain.is_taken(module) or install.conversion_of(module) for module in norms.values()):
        for name, module in norms.items():
            if layers.is_norm(module) and not explain.is_taken(module) and (reason := layers.bad_setting(module)):
                warnings.warn(f"normkit: convert left {name!r}: {reason}", stacklevel=3)
        return
    by_reason = defaultdict(list)
    for name, module in norms.items():
        by_reason[explain.why_not_taken(module)].append(f"{name or 'the model'!r} ({type(module).__name__})")
    reasons = [
        f"{names[0]}{f' and {len(names) - 1} more' if names[1:] else ''}: {why}" for why, names in by_reason.items()
    ]
    why = ". ".join(reasons) or "The model has no normalization layers"
    warnings.warn(f"normkit: convert found nothing to take. {why}", stacklevel=3)


def _mark_for_low_memory(module: nn.Module, wanted: bool) -> None:
    """Every block around a norm is marked, as a program may call any of them.

    One that is converted only for this fuses nothing, so that the option changes no bit.
    """
    module.__dict__.pop(LOW_MEMORY, None)
    module.__dict__.pop(RECOMPUTED, None)
    if wanted and explain.is_known_norm(module):
        module.__dict__[RECOMPUTED] = True
    elif wanted and install.obstacle(module) is None:
        if install.conversion_of(module) is None and type(module).forward is not nn.Module.forward:
            install.install(module, fuses=False)
        if install.conversion_of(module) is not None:
            module.__dict__[LOW_MEMORY] = True


def _watch_for_casts(module: nn.Module) -> None:
    """Under autocast a linear layer saves a copy of a norm's output, which only a scope can make recomputable."""
    has_linear = any(type(child) is nn.Linear for child in module.children())
    is_users = not str(type(module).forward.__module__).startswith("torch.") and install.conversion_of(module) is None
    if has_linear and is_users and not (install.obstacle(module) or install.why_not_rewritten(type(module))):
        install.install(module, fuses=False)


def convert[Model: nn.Module](
    model: Model, *, sync: bool = False, fuse: bool = True, low_memory: bool = False, **batchnorm_options: Any
) -> Model:
    """Run the model's norms on normkit, fused with the steps around them. In place.

    `sync=True` shares BatchNorm's statistics between the ranks of `torch.distributed`. With `low_memory=True`, the
    backward pass recomputes a norm's output from its input. The other options are those of `BatchNorm1d`.
    """
    check_module(model)
    _check_options(model, sync, batchnorm_options)
    taken = set()
    for module in model.modules():
        restore_forward(module)
        is_layer = (layers.is_norm(module) and not isinstance(module, Layer)) or explain.is_foreign(module)
        if is_layer and explain.why_not_taken(module) is None:
            install.install(module, fuses=fuse, is_layer=True)
            taken.add(module)
        layers.set_options(module, sync, batchnorm_options)
    # Hooks come and go, and every call checks for them.
    survey = Survey(model, installed_only=False, ignores_hooks=True)
    needed = survey.needed
    for module in model.modules():
        if module in needed and (fuse or explain.is_known_norm(module)):
            install.install(module, install.method_names(type(module), needed[module]), fuse, module in taken)
        elif module not in taken:
            install.uninstall(module)
        _mark_for_low_memory(module, low_memory and survey.contains_norm(module))
        if low_memory and survey.contains_norm(model):
            _watch_for_casts(module)
    _warn_of_what_is_left(model)
    return model


def revert[Model: nn.Module](model: Model) -> Model:
    """Back to plain PyTorch, in place. Frozen layers are trainable again, and in eval mode until the next `train()`."""
    check_module(model)
    for module in model.modules():
        freezing.forget(module)
        layers.release(module)
        install.uninstall(module)
    return model
