"""Looks for a change of the input's scale, offset or channel order under which the statistics fit."""

import dataclasses
import math
import statistics
from typing import Any, NamedTuple

import torch
from torch import Tensor

from normkit._core.formulas import Moments
from normkit.torch._tools.diagnose.finding import Correction
from normkit.torch._tools.diagnose.observe import Observer
from normkit.torch._tools.diagnose.state import NOTABLE_GAP, LayerState

IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
# A gain is the mean over layers of the log of the gap's fall. Reversing colours barely moves any one layer.
SLIGHT_GAIN = 0.02
CLEAR_GAIN = 0.3
AGREEING_SHARE = 0.6  # of the layers, for a slight gain
FEWEST_LAYERS = 8  # for a slight gain


class Convention(NamedTuple):
    """A way to store pixels, as `(pixels - mean) / std` for pixels in 0..1."""

    name: str
    mean: tuple[float, ...]
    std: tuple[float, ...]

    def may_hold(self, low: float, high: float) -> bool:
        """Whether values lie within its range, and use a fair part of it."""
        least, most = -max(self.mean) / min(self.std), (1 - min(self.mean)) / min(self.std)
        slack = (most - least) / 20
        return least - slack <= low and high <= most + slack and high - low > 4 * slack

    def to(self, other: "Convention") -> Correction:
        mean, std, other_mean, other_std = (torch.tensor(v) for v in (self.mean, self.std, other.mean, other.std))
        return Correction(tuple((std / other_std).tolist()), tuple(((mean - other_mean) / other_std).tolist()))


USUAL = (
    Convention("in 0..1", (0.0,), (1.0,)),
    Convention("in 0..255", (0.0,), (1 / 255,)),
    Convention("in -1..1", (0.5,), (0.5,)),
    Convention("standardized with ImageNet's mean and std", IMAGENET_MEAN, IMAGENET_STD),
)
MISTAKEN = (
    Convention(
        "standardized without first being divided by 255",
        tuple(mean / 255 for mean in IMAGENET_MEAN),
        tuple(std / 255 for std in IMAGENET_STD),
    ),
    Convention(
        "standardized twice",
        tuple(mean * (1 + std) for mean, std in zip(IMAGENET_MEAN, IMAGENET_STD, strict=True)),
        tuple(std * std for std in IMAGENET_STD),
    ),
)


class Fit(NamedTuple):
    correction: Correction
    gap: float
    advice: str


class Corrector:
    """Tries corrections on the probes that the observer kept."""

    def __init__(self, observer: Observer, states: dict[Any, LayerState]) -> None:
        self.observer, self.states = observer, states
        self.inputs: list[Tensor] = [probe.x for probe in observer.probes if probe.x is not None]
        self.coloured = bool(self.inputs) and all(x.dim() >= 4 and x.shape[1] == 3 for x in self.inputs)
        self.first = next(iter(observer.probed), None)

    def _fed(self, correction: Correction) -> Moments:
        nothing = Moments(*torch.zeros(3, len(self.states[self.first].mean), dtype=torch.float64))
        return self.observer.trial(correction, self.first).get(self.first, nothing)

    def _gap(self, correction: Correction) -> float:
        fed = self._fed(correction)
        return self.states[self.first].gap_to(fed) if self.states[self.first].weights(fed).any() else math.inf

    def _fitted(self) -> Fit:
        """The first norm's mean is linear in the offset, and its spread in the scale."""
        layer, values = self.states[self.first], self.inputs[0].float()
        centre, scale, level = float(values.mean()), 1 / (float(values.std()) or 1), 0.0

        def correction(level: float) -> Correction:
            return Correction((scale,), (level - centre * scale,))

        for _ in range(2):
            fed = self._fed(correction(level))
            weights = layer.weights(fed) / layer.weights(fed).sum()
            scale *= float((-(weights * layer.differences(fed)[1]).sum()).exp().nan_to_num(1, 1))
            step = scale * float(values.std())
            here, there = (layer.differences(self._fed(correction(at)))[0] for at in (level, level + step))
            slope = there - here
            level -= step * float(((weights * slope * here).sum() / (weights * slope**2).sum()).nan_to_num(0, 0, 0))
        best = correction(level)
        advice = f"Feed it x * {scale:.4g} {'-' if best.offset[0] < 0 else '+'} {abs(best.offset[0]):.4g}, which fits."
        return Fit(best, self._gap(best), advice)

    def _conventional(self) -> list[Fit]:
        if self.inputs[0].dim() < 4:
            return []
        low, high = min(float(x.min()) for x in self.inputs), max(float(x.max()) for x in self.inputs)
        sources = [c for c in USUAL + MISTAKEN if c.may_hold(low, high) and (self.coloured or len(c.mean) == 1)]
        # Of those that could hold the values, the one with the least room to spare.
        source = max(sources, key=lambda convention: min(convention.std), default=None)
        fits = []
        for target in USUAL if source is not None else ():
            if source is not None and target is not source and (self.coloured or len(target.mean) == 1):
                advice = f"The input seems to be {source.name}. The statistics fit pixels {target.name}: feed it those."
                fits.append(Fit(source.to(target), self._gap(source.to(target)), advice))
        return fits

    def scale_and_offset(self, tolerated: float) -> Fit | None:
        """A usual convention is preferred, as a free fit also follows what is peculiar to the sample.

        `tolerated` is the gap that right preprocessing might leave on this sample.
        """
        if not self.inputs or self.first is None or not all(x.isfinite().all() for x in self.inputs):
            return None
        before = self.states[self.first].gap_to(self.observer.probed[self.first])
        usual = min(self._conventional(), key=lambda fit: fit.gap, default=None)
        fitted = self._fitted()
        fits = [usual, fitted] if usual is not None and usual.gap <= fitted.gap + tolerated / 3 else [fitted]
        return next((fit for fit in fits if fit.gap < min(max(tolerated, NOTABLE_GAP), 0.75 * before)), None)

    def gain_from_flipping(self, correction: Correction | None) -> float | None:
        """None unless the statistics favour the reverse order of colours, after `correction`."""
        judges = [
            layer for layer in self.observer.probed if self.states[layer].sound and not self.states[layer].untrained
        ]
        if not (self.coloured and judges):
            return None
        given = self.observer.probed if correction is None else self.observer.trial(correction)
        flipped = self.observer.trial(dataclasses.replace(correction or Correction(), flip=True))
        # The floor keeps layers that fit either way from deciding.
        gains = [
            math.log(math.hypot(0.05, self.states[layer].gap_to(given[layer])))
            - math.log(math.hypot(0.05, self.states[layer].gap_to(flipped[layer])))
            for layer in judges
            if layer in given and layer in flipped
        ]
        gain = statistics.fmean(gains or [0])
        agreed = len(gains) >= FEWEST_LAYERS and sum(each > 0 for each in gains) >= AGREEING_SHARE * len(gains)
        return gain if gain > (SLIGHT_GAIN if agreed else CLEAR_GAIN) else None
