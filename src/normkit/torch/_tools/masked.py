"""`masked`."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator

from torch import Tensor, nn

from normkit.torch._compat import private
from normkit.torch._modules.calls import NormLayer, kind_of
from normkit.torch._run.checks import check_module


def _no_mask(x: Tensor) -> None:
    """Stays on a layer after the block, as a checkpoint may yet repeat a masked call."""


@contextlib.contextmanager
def masked(model: nn.Module, mask_for: Callable[[str, Tensor], Tensor | None]) -> Iterator[None]:
    """Give masks to the Batch, Instance and Group norms of a converted model whose code passes none.

    `mask_for(layer_name, x)` returns the mask for that layer's input, or None.
    """
    check_module(model)
    if not callable(mask_for):
        raise TypeError(f"mask_for must be a function (layer_name, x) -> mask, got {type(mask_for).__name__}")
    layers: dict[str, NormLayer] = {}
    for name, module in model.named_modules():
        if kind_of(module) in ("batch", "instance", "group"):
            layers[name] = module
        elif isinstance(module, private.BatchNormBase | private.InstanceNormBase) or type(module) is nn.GroupNorm:
            raise ValueError(f"layer {name!r} cannot take a mask; call convert(model) first, and see explain(model)")
    if not layers:
        warnings.warn("normkit: masked found no Batch, Instance or Group norm, so no mask is applied", stacklevel=3)
    before = {name: layer._mask_for or _no_mask for name, layer in layers.items()}
    try:
        for name, layer in layers.items():
            layer._mask_for = functools.partial(mask_for, name)
        yield
    finally:
        for name, layer in layers.items():
            layer._mask_for = before[name]
