"""The public function."""

from collections.abc import Iterable
from typing import Any

from torch import nn

from normkit.torch._convert.freezing import has_statistics, is_any_norm
from normkit.torch._run.checks import check_module
from normkit.torch._tools.batches import Forward, check_batches, check_initialized, feed, unwrapped
from normkit.torch._tools.diagnose.checks import layer_findings
from normkit.torch._tools.diagnose.corrections import Corrector
from normkit.torch._tools.diagnose.finding import KINDS, Finding
from normkit.torch._tools.diagnose.mismatch import mismatch_findings
from normkit.torch._tools.diagnose.observe import Observer
from normkit.torch._tools.diagnose.report import Report
from normkit.torch._tools.diagnose.sample import Sample, judge
from normkit.torch._tools.diagnose.state import LayerState
from normkit.torch._tools.diagnose.values import value_findings


def _with_advice(finding: Finding, layer: LayerState, sample: Sample) -> Finding:
    """For a finding that new statistics would cure."""
    advised = layer.recalibratable and not sample.flaw
    if advised:
        start = "Run" if finding.correction is None else "If the input is as it should be, run"
        advice = (
            f"{start} nk.recalibrate(model, batches) on varied data like what the model will meet; score= checks it."
        )
    elif layer.recalibratable:
        advice = "New statistics from this sample would do harm: restore the old ones, or diagnose on more varied data."
    else:
        advice = "Its statistics are frozen, or its class's own: restore them from a checkpoint."
    return finding._replace(message=f"{finding.message} {advice}", recalibrate=advised)


def _why_unchecked(layer: nn.Module, observer: Observer, has_data: bool) -> str | None:
    if has_data and layer not in observer.values.seen:
        return "no batch was seen to reach it"
    if has_data and has_statistics(layer) and layer not in observer.evidence:
        return "its channels are not on axis 1"
    return "its weights are on the meta device" if any(p.is_meta for p in layer.parameters()) else None


def diagnose(
    model: nn.Module, batches: Iterable[Any] | None, *, forward: Forward | None = None, progress: bool | None = None
) -> Report:
    """Find the norm layers, or the inputs, that make a model evaluate worse than it trains. Changes nothing.

    Give batches of the size that training uses. With None, only the model's own state is checked.
    `forward` and `progress` are as for `recalibrate`.
    """
    from tqdm.auto import tqdm

    check_module(model)
    check_batches(batches)
    check_initialized(model)
    names = {layer: name for name, layer in model.named_modules() if is_any_norm(layer)}
    observer = Observer(unwrapped(model), list(names))
    if batches is not None:
        with tqdm(batches, "diagnose", leave=False, disable=None if progress is None else not progress) as shown:
            observer.observe(shown, forward or feed)
    tracking = dict.fromkeys([*observer.evidence, *filter(has_statistics, names)])
    states = {layer: LayerState(names[layer], layer, observer.evidence.get(layer)) for layer in tracking}
    called = [state for state in states.values() if state.fed is not None]
    sample = judge(called, observer.outputs)

    findings = [finding for state in states.values() for finding in layer_findings(state)]
    findings += mismatch_findings(called, sample, Corrector(observer, states))
    findings += value_findings(model, names, observer.values.seen)
    if any(finding.kind == "shifted-input" and finding.serious for finding in findings):
        findings = [f for f in findings if f.serious or f.kind not in ("overflow", "outlier-channels")]  # its effects
    by_name = {state.name: state for state in states.values()}
    findings = [_with_advice(f, by_name[f.layer], sample) if f.recalibrate else f for f in findings]
    findings.sort(key=lambda finding: (not finding.serious, KINDS.index(finding.kind), -finding.size))
    unchecked = {name: _why_unchecked(layer, observer, batches is not None) for layer, name in names.items()}
    return Report(
        findings,
        layers=list(states.values()),
        norms=len(names),
        fed=len(observer.values.seen),
        unchecked={name: why for name, why in unchecked.items() if why},
        sample=None if batches is None else sample,
    )
