"""`fold`."""

import copy
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from normkit._core.activations import DEFAULT_SLOPE
from normkit._core.settings import Norm
from normkit.torch._convert import frozen_classes, install, known
from normkit.torch._convert.api import convert
from normkit.torch._convert.explain import is_known_norm, is_taken
from normkit.torch._run import plain
from normkit.torch._run.checks import check_module
from normkit.torch._tools.batches import tensors_in
from normkit.torch._tools.pairs import PairFinder, close, merged_parameters

Model = TypeVar("Model", bound=nn.Module)


class Folded(nn.Module):
    """What is left of a layer that its model calls with an activation, a residual or a mask."""

    def forward(
        self,
        x: Tensor,
        *,
        activation: str | None = None,
        negative_slope: float = DEFAULT_SLOPE,
        residual: Tensor | None = None,
        mask: Tensor | None = None,
    ) -> Tensor:
        norm = Norm("batch", 0.0, activation, negative_slope)
        return plain.finish(norm, x, residual, plain.with_channel_axis(mask, x))


def _run(model: nn.Module, example: Any) -> list[Tensor]:
    example = copy.deepcopy(example) if all(t.is_leaf for t in tensors_in(example)) else example
    arguments, keywords = ((), example) if isinstance(example, Mapping) else (example, {})
    with torch.random.fork_rng(devices=[]):
        return list(tensors_in(model(*arguments if isinstance(arguments, tuple) else (arguments,), **keywords)))


def _remainder(norm: Any, takes_options: bool) -> nn.Module:
    kind = type(norm)
    if frozen_classes.has_activation(kind) if frozen_classes.is_frozen_class(kind) else known.applies_activation(kind):
        return nn.Sequential(OrderedDict(drop=norm.drop, act=norm.act))
    return Folded() if takes_options else nn.Identity()


def fold(model: Model, example_input: Any) -> Model:
    """A copy for inference, in which each BatchNorm is merged into the convolution or linear layer before it.

    `example_input` is a tensor, a tuple of arguments or a dict of keywords. It decides which pairs
    are safe to merge, so it should take the path through the model that real inputs take.
    """
    check_module(model)
    folded = copy.deepcopy(model).eval()
    # The search must see each module being called.
    blocks = [module for module in folded.modules() if not is_known_norm(module) and install.conversion_of(module)]
    for module in blocks:
        install.uninstall(module)
    with torch.no_grad():
        finder = PairFinder(folded)
        expected: list[Tensor] = []
        pairs = finder.pairs(lambda: expected.extend(_run(folded, example_input)))
        for producer, norm in pairs:
            for name, values in merged_parameters(producer, norm).items():
                setattr(producer, name, nn.Parameter(values, producer.weight.requires_grad))
        remainders = {norm: _remainder(norm, norm in finder.takes_options).eval() for _, norm in pairs}
        for name, module in list(folded.named_modules(remove_duplicate=False)):
            if module in remainders:
                parent, _, attribute = name.rpartition(".")
                setattr(folded.get_submodule(parent), attribute, remainders[module])
        if blocks and any(map(is_taken, folded.modules())):
            convert(folded)
        actual = _run(folded, example_input)
    if len(actual) != len(expected) or not all(map(close, actual, expected)):
        raise RuntimeError(
            "the folded model's output differs from the original's on example_input, so it was not returned. "
            "Fold its submodules one by one to find where, and check that eval mode gives repeatable results"
        )
    return folded
