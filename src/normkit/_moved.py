"""Where the names in stored models are today. `tests/test_stored.py` opens files of every format."""

import importlib
import sys
from collections.abc import Callable
from types import ModuleType

_FORMAT_1 = "normkit.torch._convert.format1"
_STILL_THERE = {"normkit.torch.functional", "normkit.torch._convert.install"}
# Format 1. (module, name): (module, name)
MOVED = {
    ("normkit.torch._freeze", "Frozen"): ("normkit.torch._convert.freezing", "Frozen"),
    ("normkit.torch._fold", "Folded"): ("normkit.torch._tools.fold", "Folded"),
    ("normkit.torch._convert.install", "restore"): (_FORMAT_1, "restore"),
    ("normkit.torch._convert.swap", "blank"): (_FORMAT_1, "blank"),
    # In the code of a module that `torch.fx` traced, which is traced again as it loads.
    ("normkit._settings", "Norm"): (__name__, "fields"),
    ("normkit.torch._operands", "Running"): (__name__, "fields"),
    ("normkit.torch.functional", "_call"): (__name__, "call_function"),
}


def finder(module: str) -> Callable[[str], object]:
    """A `__getattr__` for a module that names have left."""

    def find(name: str) -> object:
        if (module, name) not in MOVED:
            raise AttributeError(f"module {module!r} has no attribute {name!r}")
        home, new_name = MOVED[module, name]
        return getattr(importlib.import_module(home), new_name)

    return find


def register_modules() -> None:
    for module in {module for module, _ in MOVED} - _STILL_THERE:
        vars(sys.modules.setdefault(module, ModuleType(module)))["__getattr__"] = finder(module)


def migrate_layer(layer: object) -> None:
    if "_stock_strides" in vars(layer):
        importlib.import_module(_FORMAT_1).migrate_layer(layer)


def fields(*values: object) -> tuple[object, ...]:
    return values


def call_function(norm: tuple, x: object, weight: object, bias: object, running: tuple, **fused: object) -> object:
    (kind, eps, _, _, from_running, groups, shape, *_), (mean, variance, _, _, momentum, *_) = norm, running
    tracking = (mean, variance, weight, bias, not from_running, momentum, eps)
    arguments = {"group": (groups, weight, bias, eps), "layer": (shape, weight, bias, eps), "rms": (shape, weight, eps)}
    function = getattr(importlib.import_module("normkit.torch.functional"), f"{kind}_norm")
    return function(x, *arguments.get(kind, tracking), **fused)
