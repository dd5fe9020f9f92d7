"""Whether the data could supply new statistics. From a narrow sample they would subtract the signal itself."""

import statistics
from typing import NamedTuple

from normkit.torch._tools.diagnose.state import NOTABLE_GAP, LayerState

FEWEST_SAMPLES = 32
FEWEST_LAYERS = 3  # to tell what disturbs them all from what disturbs one
WIDE_RANK = 24  # 500 crops of five photographs reach half of it
USUAL_DEVIATION = 1.3
FAMILIAR_GAP = 0.1  # data that fit the later layers this well are as varied as training's


class Sample(NamedTuple):
    flaw: str = ""  # a sentence; empty if the sample will do
    background: float = 0.0  # the median gap of the layers after the first, which a narrow sample raises everywhere
    usual: bool = False  # whether the statistics suit each input, so that the sample explains every gap


def _is_a_part(called: list[LayerState]) -> bool:
    """A part of the training data has other means, and less variance by just as much. A fault has no such balance."""
    if len(called) < FEWEST_LAYERS or any(layer.untrained or not layer.sound for layer in called):
        return False
    usual = all(1 / USUAL_DEVIATION < layer.deviation() < USUAL_DEVIATION for layer in called)
    return usual and any(layer.gap() > NOTABLE_GAP for layer in called[1:])


def judge(called: list[LayerState], outputs: int | None) -> Sample:
    """`outputs` is the model's number of classes or features."""
    if not called:
        return Sample()
    samples = max(layer.evidence.samples for layer in called)
    trained = [layer.raw_gap() for layer in called[1:] if layer.sound and not layer.untrained]
    background = statistics.median_low(trained) if len(trained) >= FEWEST_LAYERS - 1 else 0.0
    if samples < FEWEST_SAMPLES:
        return Sample(f"The sample is too small: {samples} inputs, of {FEWEST_SAMPLES} or more.", background)
    if _is_a_part(called):
        flaw = (
            "The sample is too narrow: each input is usual for the model, but they are much alike, as of few classes."
        )
        return Sample(flaw, background, usual=True)
    # Even all of its training data move a classifier's last layers in fewer directions than it has classes.
    needed = min(WIDE_RANK, max(len(layer.mean) for layer in called) / 4, (outputs or 2 * WIDE_RANK) / 2)
    rank = max(layer.effective_rank() for layer in called)
    if rank < needed and len(called) >= FEWEST_LAYERS and (background > FAMILIAR_GAP or not background):
        flaw = (
            f"The sample is too narrow for this model: its {samples} inputs differ in about {rank:.0f} directions, "
            f"of {needed:.0f} or more."
        )
        return Sample(flaw, background)
    return Sample(background=background)
