"""The three public functions."""

from typing import Any, NamedTuple, TypeVar

from torch import nn

from normkit._core import settings
from normkit.torch._compat import private
from normkit.torch._convert import freezing, install, swap
from normkit.torch._convert.frozen_classes import is_frozen_class
from normkit.torch._convert.survey import Survey
from normkit.torch._layers import BATCH_OPTIONS, Layer
from normkit.torch._run.checks import check_module

Model = TypeVar("Model", bound=nn.Module)


def _check_options(model: nn.Module, sync: bool, options: dict[str, Any]) -> None:
    for name, value in options.items():
        if name not in BATCH_OPTIONS:
            raise TypeError(f"convert got the unknown option {name!r}; it takes sync, fuse, {', '.join(BATCH_OPTIONS)}")
        if name in settings.ATTRIBUTE_CHECKS:
            settings.ATTRIBUTE_CHECKS[name](value)
    for name, module in model.named_modules():
        if isinstance(module, private.BatchNormBase) and (sync or options):
            settings.check_renorm_has_running(options.get("renorm"), module.track_running_stats)
            if reason := swap.obstacle(module):
                raise ValueError(
                    f"layer {name!r} cannot take these options, because {reason}. "
                    "Convert the model without them, then the submodules that need them"
                )


def convert(model: Model, *, sync: bool = False, fuse: bool = True, **batchnorm_options: Any) -> Model:
    """Run the model's norms on normkit, fused with the addition and activation after them. In place.

    `sync=True` shares BatchNorm's statistics between the ranks of `torch.distributed`. The other
    options are those of `BatchNorm1d`.
    """
    check_module(model)
    _check_options(model, sync, batchnorm_options)
    for module in model.modules():
        install.uninstall(module)
        if swap.is_norm(module) and swap.obstacle(module) is None:
            swap.swap(module, sync, batchnorm_options)
    # Hooks come and go, and every call checks for them.
    for module, functions in Survey(model, installed_only=False, ignores_hooks=True).needed.items():
        is_layer = swap.is_norm(module) or is_frozen_class(module)
        if (fuse or is_layer) and install.obstacle(module) is None:
            install.install(module, functions, fuse)
    return model


def revert(model: Model) -> Model:
    """Back to plain PyTorch, in place. Frozen layers stay in eval mode until the next `train()`."""
    check_module(model)
    for module in model.modules():
        install.uninstall(module)
        freezing.forget(module)
        swap.unswap(module)
    return model


class Row(NamedTuple):
    layer: str
    kind: str
    fused: str  # empty if nothing is
    note: str
    joint: str  # the steps with a neighbouring layer that large inputs take


class Explanation(list[Row]):
    """A row for each norm layer. Prints as a table."""

    def __str__(self) -> str:
        from tabulate import tabulate

        rows = [(row.layer or "(model)", row.kind, row.fused or "-", row.joint, row.note) for row in self]
        return tabulate(rows, headers=("layer", "type", "fused with", "joint steps", "note"), disable_numparse=True)

    __repr__ = __str__


def _why_unseen(model: nn.Module, name: str, module: nn.Module) -> str:
    if not private.is_plain_call(module):
        return "it has hooks, which must see its own output"
    parent = model.get_submodule(name.rpartition(".")[0])
    if parent is module:
        return "nothing follows it"
    return f"{type(parent).__name__}: {install.obstacle(parent) or 'no call of it was found'}"


def explain(model: nn.Module) -> Explanation:
    """Each norm layer, and what is fused with it or why nothing is. Reads the code, and runs nothing.

    An addition is fused where its two sides turn out to have the same shape, type and strides.
    """
    check_module(model)
    now, possible = Survey(model, installed_only=True), Survey(model, installed_only=False)
    rows = Explanation()
    for name, module in model.named_modules():
        if not (swap.is_norm(module) or is_frozen_class(module)):
            continue
        fused = sorted(outcome for outcome in now.outcomes[module] if outcome.fused)
        if not (isinstance(module, Layer) or install.is_installed(module)):
            reason = swap.obstacle(module) if swap.is_norm(module) else None
            note = f"not converted: {reason or 'call convert(model)'}"
        elif fused:
            note = next((outcome.reason for outcome in fused if outcome.reason), "")
        elif any(outcome.fused for outcome in possible.outcomes[module]):
            note = "fusion is off; convert(model) turns it on"
        else:
            note = min((outcome.reason for outcome in possible.outcomes[module]), default="")
            note = note or _why_unseen(model, name, module)
        joint = "; ".join(sorted(now.joints[module] - {""}))
        rows.append(Row(name, type(module).__name__, " or ".join(dict.fromkeys(o.fused for o in fused)), note, joint))
    return rows
