"""What a converted module carries."""

import dataclasses
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn

from normkit._backends.cpu import tuning
from normkit.torch._compat import private
from normkit.torch._convert.editions import Edition
from normkit.torch._modules.calls import CONVERSION, Family

LOW_MEMORY = "_normkit_low_memory"  # marks a block in which the outputs of norms are recomputed
REPLAYS = "_normkit_replays"  # of a block that fuses
NOT_REPLAYED = object()
_grad_enabled = torch.is_grad_enabled
_in_dynamo = torch.compiler.is_dynamo_compiling  # enough for a plain tensor: the exporter brings a subclass
type Value = Any  # whatever the model's own code passes around, or a `Deferred`
# The fusing version of a method: (self, scope, first argument, ...) -> result.
type Version = Callable[..., Value]


@dataclasses.dataclass
class Conversion:
    """How a converted module runs. Modules of one class share it."""

    original: Any  # the class's forward
    forward: FunctionType  # the instance's
    version: Version | None  # of the class's forward; None where that is PyTorch's own norm
    methods: dict[object, Version]  # the versions of other methods, by the original function
    fuses: bool
    is_layer: bool  # normkit computes this module's norm
    family: Family | None  # of a layer that is one of PyTorch's
    inherits: bool  # a layer's own forward calls PyTorch's
    optional_as: str | None  # a key of `tuning.INFERENCE_FROM`, where the class's forward computes the same
    editions: list[Edition]  # of the functions that the versions were made from

    def stands_for(self, forward: Any) -> bool:
        """A class can be patched later, and so can its functions."""
        if forward is not self.original:
            return False
        for edition in self.editions:  # noqa: SIM110
            if not edition.is_current():
                return False
        return True

    def is_spared(self, module: nn.Module, x: object) -> bool:
        """Whether the class's own forward runs, as inference this small would lose more in Python than it gains."""
        if self.optional_as is None or module.training or type(x) is not Tensor or _grad_enabled():
            return False
        if not x.is_cpu or _in_dynamo() or private.tracing_state():
            return False
        # A block of images has little but replays in it.
        return x.numel() < tuning.INFERENCE_FROM[self.optional_as] and (self.is_layer or x.dim() < 4)

    def __deepcopy__(self, memo: object) -> "Conversion":
        return self


def installed(module: nn.Module, if_current: bool = True) -> Conversion | None:
    """The module's conversion, if its forward is that of the conversion and nothing else."""
    state = module.__dict__
    if CONVERSION not in state or "forward" not in state:
        return None
    conversion, forward = state[CONVERSION], state["forward"]
    if type(forward) is not MethodType or forward.__func__ is not conversion.forward or forward.__self__ is not module:
        return None
    return conversion if not if_current or conversion.stands_for(type(module).forward) else None


def restore_forward(module: nn.Module) -> bool:
    """Libraries that swap in kernels, as transformers does, delete a norm's forward where they have none."""
    state = module.__dict__
    is_gone = CONVERSION in state and "forward" not in state and not torch.compiler.is_compiling()
    if is_gone:
        state["forward"] = MethodType(state[CONVERSION].forward, module)
    return is_gone
