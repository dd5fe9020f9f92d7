"""`fold`."""

import copy
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from normkit._core.activations import DEFAULT_SLOPE
from normkit._core.settings import Norm
from normkit.torch._compat import private
from normkit.torch._convert import install
from normkit.torch._convert.api import convert
from normkit.torch._convert.explain import is_known_norm, is_taken
from normkit.torch._convert.freezing import has_statistics
from normkit.torch._run import plain
from normkit.torch._run.checks import check_module
from normkit.torch._tools import merging, remarks
from normkit.torch._tools.batches import tensors_in
from normkit.torch._tools.pairs import PairFinder


@torch.fx.wrap
def _of_rank(x: Tensor, rank: int) -> Tensor:
    if x.dim() != rank:
        raise ValueError(
            f"this layer was folded for inputs with {rank} axes, and got {x.dim()}, where the merged weights would "
            "be wrong; call fold with an example of this shape"
        )
    return x


class RankCheck(nn.Module):
    """What is left of a norm that takes several ranks, of which the merged weights suit one. Pickles name it."""

    def __init__(self, rank: int) -> None:
        super().__init__()
        self.rank = rank

    def forward(self, x: Tensor) -> Tensor:
        return _of_rank(x, self.rank)


class Folded(nn.Module):
    """What is left of a layer that its model calls with an activation, a residual or a mask."""

    rank: int | None = None

    def forward(
        self,
        x: Tensor,
        *,
        activation: str | None = None,
        negative_slope: float = DEFAULT_SLOPE,
        residual: Tensor | None = None,
        mask: Tensor | None = None,
    ) -> Tensor:
        x = x if self.rank is None else _of_rank(x, self.rank)
        norm = Norm("batch", 0.0, activation, negative_slope)
        return plain.finish(norm, x, residual, plain.with_channel_axis(mask, x))


class FoldReport(NamedTuple):
    merged: dict[str, str]  # each norm's name, with that of the layer that took it
    left: dict[str, str]  # each norm's name, with the reason

    def __str__(self) -> str:
        if not (self.merged or self.left):
            return "fold found no BatchNorm, and merged nothing."
        left = f" Left: {remarks.by_reason(self.left)}" if self.left else ""
        return f"fold merged {len(self.merged)} of {len(self.merged) + len(self.left)} layers.{left}"


def _run(model: nn.Module, example: Any) -> list[Tensor]:
    example = copy.deepcopy(example) if all(t.is_leaf for t in tensors_in(example)) else example
    arguments, keywords = ((), example) if isinstance(example, Mapping) else (example, {})
    with torch.random.fork_rng(devices=[]):
        return list(tensors_in(model(*arguments if isinstance(arguments, tuple) else (arguments,), **keywords)))


def _remainder(norm: Any, linear: Any, takes_options: bool) -> nn.Module:
    one_rank = not isinstance(norm, private.BatchNormBase) or isinstance(norm, nn.BatchNorm2d | nn.BatchNorm3d)
    remainder: Any
    if merging.applies_activation(norm):
        remainder = nn.Sequential(OrderedDict(drop=norm.drop, act=norm.act))
    elif takes_options:
        remainder = Folded()
        remainder.rank = None if one_rank else linear.weight.dim()
    else:
        remainder = nn.Identity() if one_rank else RankCheck(linear.weight.dim())
    # A library's own fusing, such as ultralytics', reads these from whatever stands in the norm's place.
    remainder.eps = 0.0
    for name, value in {"weight": 1, "bias": 0, "running_mean": 0, "running_var": 1}.items():
        remainder.register_buffer(name, linear.weight.new_full(norm.running_mean.shape, value), persistent=False)
    return remainder.eval()


def _merge_pairs(model: nn.Module, finder: PairFinder, run: Callable[[], Any]) -> dict[nn.Module, nn.Module]:
    """In place. Each norm that was merged, with the layer that took it."""
    pairs, remainders = finder.pairs(run), {}
    for linear, norm in pairs:
        merged = merging.into_next(norm, linear) if finder.norm_first else merging.into_previous(linear, norm)
        for name, values in merged.items():
            setattr(linear, name, nn.Parameter(values, linear.weight.requires_grad))
        remainders[norm] = _remainder(norm, linear, norm in finder.takes_options)
    for name, module in list(model.named_modules(remove_duplicate=False)):
        if module in remainders:
            parent, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(parent), attribute, remainders[module])
    return {pair.norm: pair.linear for pair in pairs}


def _why_left(norm: nn.Module, previous: PairFinder, following: PairFinder) -> str:
    if why := merging.why_not_foldable(norm):
        return why
    if not previous.calls[norm]:
        return "the example never calls it"
    return f"before it, {previous.left[norm]}; after it, {following.left[norm]}"


def fold[Model: nn.Module](
    model: Model, example_input: Any, *, report: Callable[[FoldReport], object] | None = None
) -> Model:
    """A copy for inference, with each BatchNorm merged into the convolution or linear layer before it, or after it.

    `example_input` is a tensor, a tuple of arguments or a dict of keywords. It decides which pairs
    are safe to merge, so it should take the path through the model that real inputs take.
    `report`, such as `print`, is told what was merged, and why the rest was not. Without it, that rest is a warning.
    """
    check_module(model)
    remarks.check_callable("report", report, "print")
    if any(parameter.is_meta for parameter in model.parameters()):
        raise ValueError("fold needs the weights, and some are on the meta device; fold before offloading the model")
    folded = copy.deepcopy(model).eval()
    names = {module: name for name, module in folded.named_modules()}
    norms = [module for module in names if isinstance(module, private.BatchNormBase) or has_statistics(module)]
    # The search must see each module being called.
    blocks = [module for module in names if install.conversion_of(module) and not is_known_norm(module)]
    for module in blocks:
        install.uninstall(module)
    with torch.no_grad():
        expected: list[Tensor] = []
        previous = PairFinder(folded)
        merged = _merge_pairs(folded, previous, lambda: expected.extend(_run(folded, example_input)))
        following = PairFinder(folded, norm_first=True)
        if following.norms:
            merged |= _merge_pairs(folded, following, lambda: _run(folded, example_input))
        left = {names[norm]: _why_left(norm, previous, following) for norm in norms if norm not in merged}
        if blocks and any(map(is_taken, folded.modules())):
            convert(folded)
        actual = _run(folded, example_input)
    if len(actual) != len(expected) or not all(map(merging.close, actual, expected)):
        raise RuntimeError(
            "the folded model's output differs from the original's on example_input, so it was not returned. "
            "Fold its submodules one by one to find where, and check that eval mode gives repeatable results"
        )
    outcome = FoldReport(merged={names[norm]: names[linear] for norm, linear in merged.items()}, left=left)
    if report is not None:
        report(outcome)
    elif left or not merged:
        remarks.warn(str(outcome))
    return folded
