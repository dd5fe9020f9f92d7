"""Why running statistics differ from the data: the input, the layer, or only the sample."""

import math
from collections.abc import Iterator

from normkit.torch._tools.diagnose.corrections import CLEAR_GAIN, Corrector
from normkit.torch._tools.diagnose.finding import Finding
from normkit.torch._tools.diagnose.sample import Sample
from normkit.torch._tools.diagnose.state import NOTABLE_GAP, SERIOUS_GAP, LayerState

STANDS_OUT = 3  # times the background, for a gap that a narrow sample does not explain
UNUSUAL = 1.5  # a later layer's deviation, or its inverse, that no choice of samples explains


def _causes(called: list[LayerState], gaps: dict[LayerState, float]) -> Iterator[Finding]:
    # Other data, or other weights throughout, disturb many layers. That is one fault, named where it enters.
    first, widespread = next(iter(gaps)), len(gaps) >= max(3, len(called) / 3)
    at_input = first is called[0]
    followers = [
        layer for layer in gaps if layer is not first and (widespread or (at_input and gaps[layer] < gaps[first] / 2))
    ]
    worst = max(gaps, key=gaps.__getitem__)
    if worst in followers and gaps[worst] > 4 * sorted(gaps.values())[-2]:
        followers.remove(worst)
    for layer, gap in gaps.items():
        if layer in followers:
            continue
        message = f"The statistics do not match the data: {layer.describe_gap()}."
        if layer is first and followers:
            gap = max(gap, *(gaps[other] for other in followers))
            message += f" {len(followers)} later layers are off too."
        kind = "shifted-input" if layer is called[0] else "stale-statistics"
        by_design = layer.frozen and layer is not called[0]
        if by_design:
            message += " That is no fault if the model was trained with this layer frozen."
        yield Finding(layer.name, kind, message, gap > SERIOUS_GAP and not by_design, gap, recalibrate=not by_design)


def mismatch_findings(called: list[LayerState], sample: Sample, corrector: Corrector) -> list[Finding]:
    """`called` is in the order of the layers' first calls."""
    notable = {layer: gap for layer in called if not layer.untrained and (gap := layer.gap()) > NOTABLE_GAP}
    tolerated = STANDS_OUT * sample.background if sample.flaw else 0.0

    def stands_out(layer: LayerState) -> bool:
        unusual = layer is called[0] or not sample.flaw or not 1 / UNUSUAL < layer.deviation() < UNUSUAL
        return unusual and layer.raw_gap() > tolerated and not sample.usual

    gaps = {layer: gap for layer, gap in notable.items() if stands_out(layer)}
    findings = list(_causes(called, gaps)) if gaps else []
    if notable and not gaps:
        message = (
            f"{len(notable)} layers differ from the data, but no more than the sample explains. {sample.flaw} "
            "Keep the statistics, and diagnose again on more varied data."
        )
        findings.append(Finding(next(iter(notable)).name, "narrow-sample", message))
    shifted = bool(findings) and findings[0].kind == "shifted-input"
    # On batch statistics the input's scale does not reach later layers, so gaps there have another cause.
    deeper = shifted and not sample.flaw and any(gaps.get(layer, 0) > gaps[called[0]] / 2 for layer in called[1:])
    fit = corrector.scale_and_offset(max(tolerated, NOTABLE_GAP), bool(sample.flaw)) if shifted and not deeper else None
    correction = None if fit is None else fit.correction
    if (flip := corrector.flipped(correction)) is not None:
        correction, gain = flip
        message = (
            f"With the input's channels reversed, the early layers' gaps are {1 - math.exp(-gain):.0%} smaller. It "
            "may be BGR, as from OpenCV, where training's was RGB, or the reverse. "
            "Reverse them as the image is read, and compare scores."
        )
        findings.append(
            Finding(called[0].name, "channel-order", message, gain > CLEAR_GAIN, gain, correction=correction)
        )
    if shifted:
        advice = "No norm with running statistics comes before it, so first compare the preprocessing with training's."
        findings[0] = findings[0]._replace(
            message=f"{findings[0].message} {advice if fit is None else fit.advice}",
            correction=correction,
            recalibrate=fit is None or (fit.free and not sample.flaw),
        )
    return findings
