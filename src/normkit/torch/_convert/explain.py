"""`explain`."""

import re
from typing import NamedTuple

import torch
from torch import nn
from torch.nn.utils import parametrize

from normkit.torch._compat import private
from normkit.torch._convert import foreign, install, layers
from normkit.torch._convert.conversion import restore_forward
from normkit.torch._convert.frozen_classes import is_frozen_class
from normkit.torch._convert.survey import Survey
from normkit.torch._fusions import covariance, pooling
from normkit.torch._layers import Layer
from normkit.torch._modules import interception
from normkit.torch._modules.calls import family_of
from normkit.torch._run.checks import check_module

# As in LlamaRMSNorm, InPlaceABN, SyncBN2d and AdaIN, but not NormedLinear or Normalize.
_NAME_OF_A_NORM = re.compile(r"Norm(?!ed|al)|(?<![A-Z])A?[BGIL]N(?![A-Z][A-Z])")
_UNKNOWN = "its forward is not a layer, RMS or group norm of one input; if it is, tell normkit with register_norm"
_CHANNELS_LAST = (
    "This model's convolutions are channels first. Joint steps gain more in channels last, and on a GPU need it.\n"
    "Call model.to(memory_format=torch.channels_last), and give it inputs in that format."
)


class Row(NamedTuple):
    layer: str
    kind: str
    fused: str  # empty if nothing is
    note: str
    joint: str  # the steps with a neighbouring layer that large inputs take


class Explanation(list[Row]):
    """A row for each norm layer. Prints as a table, with any `advice` on the whole model under it."""

    advice = ""

    def __str__(self) -> str:
        from tabulate import tabulate

        rows = [(row.layer or "(model)", row.kind, row.fused or "-", row.joint, row.note) for row in self]
        table = tabulate(rows, headers=("layer", "type", "fused with", "joint steps", "note"), disable_numparse=True)
        return f"{table}\n\n{self.advice}".rstrip()

    __repr__ = __str__


def is_known_norm(module: nn.Module) -> bool:
    return layers.is_norm(module) or is_frozen_class(type(module)) or foreign.is_recognised(module)


def looks_like_a_norm(module: nn.Module) -> bool:
    """By its name too, unless it only holds norms, which have rows of their own."""
    if is_known_norm(module):
        return True
    named = _NAME_OF_A_NORM.search(getattr(module, "original_name", type(module).__name__)) is not None
    return named and not any(map(looks_like_a_norm, list(module.modules())[1:]))


def is_foreign(module: nn.Module) -> bool:
    """Whether it is known by what it computes, not as one of PyTorch's."""
    by_class = isinstance(module, Layer) or layers.family_for(type(module)) is not None
    return not by_class and not parametrize.is_parametrized(module) and foreign.is_recognised(module)


def why_not_taken(module: nn.Module) -> str | None:
    """Why `convert` leaves a module that looks like a norm."""
    if (reason := install.obstacle(module)) or is_foreign(module) or is_frozen_class(type(module)):
        return reason
    return layers.obstacle(module) if layers.is_norm(module) else _UNKNOWN


def is_taken(module: nn.Module) -> bool:
    """Whether normkit computes this module's norm."""
    if install.conversion_of(module) is None:
        return family_of(module) is not None
    return is_known_norm(module) and install.runs_conversion(module)


def _why_unseen(model: nn.Module, name: str, module: nn.Module) -> str:
    if not private.is_plain_call(module):
        return "it has hooks, which must see its own output"
    if install.conversion_of(module) is not None and not install.has_our_forward(module):
        return "its forward is wrapped, and the wrapper must see its own output"
    parent = model.get_submodule(name.rpartition(".")[0])
    if parent is module:
        return "nothing follows it"
    if "forward" in parent.__dict__ and not install.runs_conversion(parent):
        return f"{type(parent).__name__}: its forward was replaced on the instance"
    reason = install.obstacle(parent) or install.why_not_rewritten(type(parent))
    return f"{type(parent).__name__}: {reason or 'no call of it was found'}"


def _is_channels_first(model: nn.Module) -> bool:
    weights = [module.weight for module in model.modules() if type(module) is nn.Conv2d]
    return any(not weight.is_contiguous(memory_format=torch.channels_last) for weight in weights)


def explain(model: nn.Module) -> Explanation:
    """Each norm layer, and what is fused with it or why nothing is. Reads the code, and runs nothing.

    An addition is fused where its two sides turn out to have the same shape, type and strides.
    """
    check_module(model)
    for module in model.modules():
        restore_forward(module)
    now, possible = Survey(model, installed_only=True), Survey(model, installed_only=False)
    rows = Explanation()
    for name, module in model.named_modules():
        if not looks_like_a_norm(module):
            continue
        fused = sorted(outcome for outcome in now.outcomes[module] if outcome.fused)
        if not is_taken(module):
            replaced = install.conversion_of(module) is not None and "its forward was replaced on the instance"
            note = f"not converted: {replaced or why_not_taken(module) or 'call convert(model)'}"
        elif fused:
            note = next((outcome.reason for outcome in fused if outcome.reason), "")
        elif any(outcome.fused for outcome in possible.outcomes[module]):
            note = "fusion is off; convert(model) turns it on"
        else:
            note = min((outcome.reason for outcome in possible.outcomes[module]), default="")
            note = note or _why_unseen(model, name, module)
        joint = "; ".join(sorted(now.joints[module] - {""}))
        rows.append(Row(name, type(module).__name__, " or ".join(dict.fromkeys(o.fused for o in fused)), note, joint))
    if any(step.NAME in row.joint for row in rows for step in (covariance, pooling)) and _is_channels_first(model):
        rows.advice = _CHANNELS_LAST
    if patched := interception.OF_BLOCKS.patched():
        rows.advice = f"Nothing is fused while these are patched: {', '.join(patched)}"
    return rows
