"""What a converted module carries."""

import dataclasses
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any, TypeAlias

import torch
from torch import nn

from normkit.torch._modules.calls import CONVERSION, Family

LOW_MEMORY = "_normkit_low_memory"  # marks a block in which the outputs of norms are recomputed
Value: TypeAlias = Any  # whatever the model's own code passes around, or a `Deferred`
# The fusing version of a method: (self, scope, first argument, ...) -> result.
Version: TypeAlias = Callable[..., Value]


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

    def __post_init__(self) -> None:
        self.code = getattr(self.original, "__code__", None)

    def stands_for(self, forward: Any) -> bool:
        """A class can be patched later, and a notebook's reloading swaps a function's code."""
        return forward is self.original and getattr(forward, "__code__", None) is self.code

    def __deepcopy__(self, memo: object) -> "Conversion":
        return self


def installed(module: nn.Module) -> Conversion | None:
    """The module's conversion, if its forward is that of the conversion and nothing else."""
    state = module.__dict__
    if CONVERSION not in state or "forward" not in state:
        return None
    conversion, forward = state[CONVERSION], state["forward"]
    ours = isinstance(forward, MethodType) and forward.__func__ is conversion.forward and forward.__self__ is module
    return conversion if ours else None


def restore_forward(module: nn.Module) -> bool:
    """Libraries that swap in kernels, as transformers does, delete a norm's forward where they have none."""
    state = module.__dict__
    is_gone = CONVERSION in state and "forward" not in state and not torch.compiler.is_compiling()
    if is_gone:
        state["forward"] = MethodType(state[CONVERSION].forward, module)
    return is_gone
