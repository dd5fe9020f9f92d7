"""Whether a program intercepts the PyTorch functions that a converted module would skip: by a patch, or by a mode.

Profilers, quantizers and attribution tools do. Such a module then runs its own code.
"""

import functools
import operator
from collections.abc import Callable, Iterable
from types import FunctionType
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from normkit._core.activations import ACTIVATIONS
from normkit.torch._compat import language, private
from normkit.torch._run.checkpointing import as_in_first_run

_in_dynamo = torch.compiler.is_dynamo_compiling


def _if_pytorchs(owner: object, name: str) -> object:
    """A patch may be older than this import."""
    function = getattr(owner, name)
    is_python = type(function) is FunctionType
    home = language.home_of(function) if is_python else type(function).__module__
    is_pytorchs = home.partition(".")[0] == ("torch" if is_python else "builtins")
    return function if is_pytorchs and getattr(function, "__name__", None) == name else None


def _reader(owner: object, names: Iterable[str]) -> Callable[[], object]:
    if isinstance(owner, type):
        return functools.partial(operator.attrgetter(*names), owner)
    return functools.partial(operator.itemgetter(*names), vars(owner))  # in half the time


class Functions:
    def __init__(self, names: Iterable[str], methods: Iterable[str] = ()) -> None:
        self.tables: list[tuple[Any, dict[str, object]]] = []
        for owner, wanted in ((F, names), (torch, names), (Tensor, methods)):
            if table := {name: _if_pytorchs(owner, name) for name in wanted if hasattr(owner, name)}:
                self.tables.append((owner, table))
        self.tests = [(_reader(owner, table), (*table.values(),)) for owner, table in self.tables]

    def patched(self) -> list[str]:
        return [
            f"{owner.__name__}.{name}"
            for owner, table in self.tables
            for name, function in table.items()
            if getattr(owner, name) is not function
        ]

    @private.only_inlined(callees_too=True)
    def are_intercepted(self) -> bool:
        if _in_dynamo():
            return private.under_function_mode() or len(self.patched()) > 0
        answer = private.under_function_mode()
        for read, functions in self.tests:
            if read() != functions:
                answer = True
        return as_in_first_run(answer)


_NORMS = ["batch_norm", "instance_norm", "group_norm", "layer_norm", "rms_norm", "rsqrt"]
_ACTIVATIONS = ["hardtanh", *(activation.function for activation in ACTIVATIONS.values())]  # the first is ReLU6's
_ACTIVATIONS += [f"{name}_" for name in _ACTIVATIONS]
# These are skipped, or else trusted not to keep their outputs.
_LAYERS = ["conv1d", "conv2d", "conv3d", "linear", "max_pool2d", "dropout", "dropout1d", "dropout2d", "dropout3d"]

OF_NORMS = Functions(_NORMS)
OF_BLOCKS = Functions([*_NORMS, *_ACTIVATIONS, *_LAYERS], methods=[*_ACTIVATIONS, "__add__", "__iadd__", "__mul__"])
