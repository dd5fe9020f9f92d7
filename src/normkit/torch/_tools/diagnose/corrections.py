"""Looks for a change of the input's scale, offset or channel order under which the statistics fit."""

import math
import statistics
from typing import Any, NamedTuple

import torch
from torch import Tensor

from normkit._core.formulas import Moments
from normkit.torch._tools.diagnose.finding import Correction
from normkit.torch._tools.diagnose.observe import Observer
from normkit.torch._tools.diagnose.state import SERIOUS_GAP, LayerState

IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
GROSS_GAP = 2  # from here, even a fit to a narrow sample is nearer the truth than no correction
# A gain is the mean over layers of the log of the gap's fall. On a narrow sample it is only a few percent.
SLIGHT_GAIN = 0.03
CLEAR_GAIN = 0.3
# The first norm follows the sample's own tint, and the late ones its subjects. These tell of colour.
COLOUR_LAYERS = 6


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


PLAIN = Convention("in 0..1", (0.0,), (1.0,))
IMAGENET = Convention("standardized with ImageNet's mean and std", IMAGENET_MEAN, IMAGENET_STD)
USUAL = (
    PLAIN,
    Convention("in 0..255", (0.0,), (1 / 255,)),
    Convention("in -1..1", (0.5,), (0.5,)),
    IMAGENET,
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
    free: bool = False  # fitted to the sample, and no known mistake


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

    def _seems_standardized(self, correction: Correction) -> bool:
        """Whether corrected inputs pass -1..1, and are pixels in 0..1 with ImageNet's standardization undone."""
        if not self.coloured or all(correction(x).abs().max() < 1.05 for x in self.inputs):
            return False
        return all((correction.then(IMAGENET.to(PLAIN))(x.float()) - 0.5).abs().max() < 0.52 for x in self.inputs)

    def _fitted(self, around: Convention) -> Fit:
        """The first norm's mean is linear in the offset, and its spread in the scale.

        `around` is a convention to undo first and redo after, so that grey pixels stay grey.
        """
        undo, redo = around.to(PLAIN), PLAIN.to(around)
        layer, values = self.states[self.first], undo(self.inputs[0].float())
        centre, spread = float(values.mean()), float(values.std()) or 1
        # Start from an input of mean 0 and variance 1.
        scale, level = 1 / (spread * redo.scale[0]), -redo.offset[0] / redo.scale[0]

        def inner(level: float) -> Correction:
            return Correction((scale,), (level - centre * scale,))

        def correction(level: float) -> Correction:
            return undo.then(inner(level)).then(redo)

        for _ in range(2):
            fed = self._fed(correction(level))
            weights = layer.weights(fed) / layer.weights(fed).sum()
            scale *= float((-(weights * layer.differences(fed)[1]).sum()).exp().nan_to_num(1, 1))
            step = scale * spread
            here, there = (layer.differences(self._fed(correction(at)))[0] for at in (level, level + step))
            slope = there - here
            level -= step * float(((weights * slope * here).sum() / (weights * slope**2).sum()).nan_to_num(0, 0, 0))
        (offset,) = inner(level).offset
        formula = f"x * {scale:.4g} {'-' if offset < 0 else '+'} {abs(offset):.4g}"
        what = "the input x" if around is PLAIN else "each pixel x in 0..1, before it is standardized,"
        return Fit(
            correction(level),
            self._gap(correction(level)),
            f"The statistics fit if {what} becomes {formula}.",
            free=True,
        )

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

    def _stretched(self, around: Convention) -> list[Fit]:
        """Haze and bad exposure narrow the range of pixels, all of which a batch of ordinary images uses."""
        pixels = [around.to(PLAIN)(x.float()) for x in self.inputs]
        low, high = min(float(x.min()) for x in pixels), max(float(x.max()) for x in pixels)
        if self.inputs[0].dim() < 4 or not 0 < high - low < 0.9:
            return []
        stretch = Correction((1 / (high - low),), (-low / (high - low),))
        correction = around.to(PLAIN).then(stretch).then(PLAIN.to(around))
        advice = f"The pixels span only {low:.2f} to {high:.2f}. The statistics fit if that is stretched to 0..1."
        return [Fit(correction, self._gap(correction), advice)]

    def scale_and_offset(self, tolerated: float, narrow: bool) -> Fit | None:
        """A usual convention is preferred, as a free fit also follows what is peculiar to the sample.

        `tolerated` is the gap that right preprocessing might leave on this sample.
        """
        if not self.inputs or self.first is None or not all(x.isfinite().all() for x in self.inputs):
            return None
        before = self.states[self.first].gap_to(self.observer.probed[self.first])
        around = IMAGENET if self._seems_standardized(Correction()) else PLAIN
        fitted = self._fitted(around)
        usual = sorted(self._conventional(), key=lambda fit: fit.gap)[:1] + self._stretched(around)
        # The right convention leaves what is peculiar to a narrow sample, which the free fit hides.
        limit = max(tolerated, min(before / 3, SERIOUS_GAP)) if narrow else min(tolerated, fitted.gap + tolerated / 2)
        fits = sorted((fit for fit in usual if fit.gap < limit), key=lambda fit: fit.gap)
        fits += [fitted] if fitted.gap < tolerated and (before > GROSS_GAP or not narrow) else []
        return next((fit for fit in fits if fit.gap < 0.75 * before), None)

    def flipped(self, correction: Correction | None) -> tuple[Correction, float] | None:
        """`correction` with the colours reversed, and its gain. None unless the statistics favour that."""
        trained = [m for m in self.observer.probed if self.states[m].sound and not self.states[m].untrained]
        deep = len(trained) > COLOUR_LAYERS
        judges = trained[1 : 1 + COLOUR_LAYERS] if deep else trained
        if not (self.coloured and judges):
            return None
        given = self.observer.probed if correction is None else self.observer.trial(correction, judges[-1])
        correction, flip = correction or Correction(), Correction(flip=True)
        if self._seems_standardized(correction):  # images are read, in either order, before they are standardized
            flip = IMAGENET.to(PLAIN).then(flip).then(PLAIN.to(IMAGENET))
        flipped = self.observer.trial(correction.then(flip), judges[-1])
        gains, closer = [], []
        for layer in (layer for layer in judges if layer in given and layer in flipped):
            state = self.states[layer]
            if (live := state.weights(given[layer]) > 0).any():
                before, after = (torch.stack(state.differences(fed[layer]))[:, live] for fed in (given, flipped))
                # The floor keeps layers that fit either way from deciding.
                gaps = [math.hypot(0.02, each.norm(dim=0).mean()) for each in (before, after)]
                gains.append(math.log(gaps[0] / gaps[1]))
                closer.append(float((before[0].abs() - after[0].abs()).sign().mean()))
        gain = statistics.fmean(gains or [0])
        return (
            (correction.then(flip), gain) if gain > (SLIGHT_GAIN if deep and sum(closer) > 0 else CLEAR_GAIN) else None
        )
