"""Opens converted models that were pickled in format 1, where `convert` gave layers normkit's classes."""

from collections.abc import Callable, Iterable
from typing import Any

from torch import nn

from normkit.torch._convert import install
from normkit.torch._layers import STOCK_CLASSES


def restore(
    make: Callable[..., nn.Module], arguments: tuple[Any, ...], methods: Iterable[tuple[type, str]], fuses: bool
) -> nn.Module:
    module = make(*arguments)
    install.install(module, [(kind.__qualname__, name) for kind, name in methods], fuses, is_layer=make is blank)
    return module


def blank(kind: Any) -> nn.Module:
    """A converted layer of a user's class."""
    layer: nn.Module = object.__new__(kind)

    def set_state(state: dict[str, object]) -> None:
        del layer.__dict__["__setstate__"]
        kind.__setstate__(layer, state)
        migrate_layer(layer)

    layer.__dict__["__setstate__"] = set_state
    return layer


def migrate_layer(layer: Any) -> None:
    state = layer.__dict__
    del state["_stock_strides"]
    layer.__class__ = STOCK_CLASSES.get(type(layer), type(layer))
    if "_stock_class" in state:
        layer.__class__ = state.pop("_stock_class")
        if state["process_group"] is None:
            del state["process_group"]
    if (bounds := state.pop("_renorm", None)) is not None:
        state["renorm"] = tuple(bounds)
    if install.conversion_of(layer) is None:
        install.install(layer, is_layer=True)
