"""From evidence to findings. The thresholds are here."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from normkit._core.formulas import Moments
from normkit.torch._convert.freezing import is_frozen
from normkit.torch._tools.diagnose.observe import Evidence, Run, has_usable_statistics

# A gap is the root mean square, over channels, of the shift in standard deviations and the log of their ratio.
NOTABLE_GAP = 0.35  # beyond sampling noise; statistics that merely trail the weights stay below it
SERIOUS_GAP = 0.6
DROPOUT_VARIANCE_RATIO = 1.2
FEWEST_VALUES = 8
DEAD_SHARE = 0.1  # well-trained networks have a few
KERAS_MOMENTUM = 0.5

RECALIBRATE = "Run nk.recalibrate(model, batches)"
# Worst first.
KINDS = (
    *("non-finite", "untrained", "shifted-input", "stale-statistics"),
    *("dropout-shift", "few-values", "momentum", "dead-channels", "useless-bias"),
)


class Finding(NamedTuple):
    layer: str
    kind: str
    message: str  # the evidence, then the fix
    serious: bool = False
    size: float = 0.0  # orders findings of one kind


def _plain(values: Tensor | None, default: float, like: Tensor) -> Tensor:
    return torch.full(like.shape, default, dtype=torch.float64) if values is None else values.detach().cpu().double()


class LayerState:
    """A copy of one layer's state, with what it was fed."""

    def __init__(self, name: str, layer: Any, evidence: Evidence | None) -> None:
        self.name, self.evidence, self.eps = name, evidence or Evidence(), float(layer.eps)
        like = layer.running_mean
        self.mean, self.variance = _plain(like, 0, like).clone(), _plain(layer.running_var, 1, like).clone()
        self.gamma, self.beta = _plain(layer.weight, 1, like).clone(), _plain(layer.bias, 0, like).clone()
        self.momentum, self.frozen = layer.momentum, is_frozen(layer)
        self.ghost_size = getattr(layer, "ghost_size", None)
        self.shared = isinstance(layer, torch.nn.SyncBatchNorm) or getattr(layer, "_synchronized", False)
        self.sound = has_usable_statistics(layer) and bool((self.gamma + self.beta).isfinite().all())
        self.untrained = bool((self.mean == 0).all() and (self.variance == 1).all())

    @property
    def fed(self) -> Moments | None:
        """The input's moments with every earlier layer correcting itself."""
        return self.evidence.moments.get(Run.BATCH_STATISTICS)

    def differences(self, data: Moments) -> tuple[Tensor, Tensor]:
        """Per channel: the shift in running standard deviations, and the log of data's over running."""
        spread = self.variance + max(self.eps, 1e-12)
        return (data.mean - self.mean) / spread.sqrt(), ((data.variance + max(self.eps, 1e-12)) / spread).log() / 2

    def typical(self, squares: Tensor, data: Moments) -> float:
        """The root of their mean. A channel counts by its part in the output, and not at all if it is constant."""
        weights = (self.gamma.square() if self.gamma.any() else 1) * ((data.counts > 1) & ~self.constant(data))
        return math.sqrt((weights * squares).sum() / weights.sum()) if weights.any() else 0.0

    def constant(self, data: Moments | None) -> Tensor:
        variance = self.variance if data is None else torch.where(data.counts > 1, data.variance, math.inf)
        return variance <= 1e-8

    def gap(self) -> float:
        """The smallest over the runs: a layer is at fault only if none of them explains its statistics."""
        runs = [data for data in self.evidence.moments.values() if data.counts.any()]
        if not (runs and self.sound):
            return 0.0
        gaps = [self.typical(sum(part.square() for part in self.differences(data)), data) for data in runs]  # type: ignore[arg-type]
        # Positions within a sample move together, so noise goes by samples: ours, and those in the moving average.
        momentum = min(self.momentum or 0.1, 0.1)
        noise = 1 / max(self.evidence.samples, 1) + momentum / (2 - momentum) / max(self.evidence.largest_batch, 1)
        noise *= (1 if self.evidence.spatial else 2) * (1 + 6 / math.sqrt(len(self.mean)))
        return math.sqrt(max(min(gaps) ** 2 - noise, 0))

    def describe_gap(self) -> str:
        assert self.fed is not None
        shift, log_ratio = (self.typical(part.square(), self.fed) for part in self.differences(self.fed))
        return (
            f"over {self.evidence.samples} samples the input's means lie {shift:.2f} standard deviations from the "
            f"running ones, and its standard deviations differ by a factor of {math.exp(log_ratio):.2f}"
        )


def _non_finite(layer: LayerState) -> Iterator[Finding]:
    bad = ~(layer.mean + layer.variance).isfinite() | (layer.variance < 0)
    if bad.any():
        message = f"{int(bad.sum())} of {len(bad)} channels have NaN, infinite or negative running statistics. "
        yield Finding(layer.name, "non-finite", f"{message}{RECALIBRATE}; nk.convert prevents it.", True)
    bad = ~(layer.gamma + layer.beta).isfinite()
    if bad.any():
        message = f"{int(bad.sum())} of {len(bad)} channels have a NaN or infinite gamma or beta. "
        yield Finding(layer.name, "non-finite", f"{message}Training diverged: go back to an earlier checkpoint.", True)


def _untrained(layer: LayerState) -> Iterator[Finding]:
    if layer.untrained:
        gap = layer.gap()
        message = "Every running mean is still 0 and every variance 1, so they were never updated"
        message += f"; {layer.describe_gap()}" if gap > NOTABLE_GAP else ""
        fix = f"Load the checkpoint's buffers, or train in train() mode. Or: {RECALIBRATE.lower()}."
        yield Finding(layer.name, "untrained", f"{message}. {fix}", layer.fed is None or gap > NOTABLE_GAP, gap)


def _dropout_shift(layer: LayerState) -> Iterator[Finding]:
    without, noisy = layer.fed, layer.evidence.moments.get(Run.DROPOUT)
    if without is None or noisy is None or not layer.evidence.follows_dropout or not layer.sound or layer.untrained:
        return
    caused, kept = (
        float(((v + layer.eps) / (without.variance + layer.eps)).median()) for v in (noisy.variance, layer.variance)
    )
    if min(caused, kept) > DROPOUT_VARIANCE_RATIO:
        message = (
            f"Dropout before this layer multiplies its input's variance by {caused:.2f} in training, and the running "
            f"variance is {kept:.2f} times what eval mode feeds it. Move the dropout after the last BatchNorm. "
            f"Or: {RECALIBRATE.lower()}."
        )
        size = math.log(min(caused, kept)) / 2
        yield Finding(layer.name, "dropout-shift", message, size > SERIOUS_GAP, size)


def _few_values(layer: LayerState) -> Iterator[Finding]:
    evidence = layer.evidence
    batch = max(evidence.largest_batch, 1)
    values = evidence.most_values * min(layer.ghost_size or batch, batch) // batch
    if 0 < values < FEWEST_VALUES and not (layer.frozen or layer.shared):
        message = (
            f"Batches like these give each channel {values} values, so in training its mean is off by about "
            f"{values**-0.5:.2f} standard deviations. Use larger batches, nk.convert(model, sync=True), "
            "renorm=(3, 5), nk.freeze, or GroupNorm."
        )
        yield Finding(layer.name, "few-values", message, size=1 / values)


def _momentum(layer: LayerState) -> Iterator[Finding]:
    if (layer.momentum or 0) > KERAS_MOMENTUM and not layer.frozen:
        message = (
            f"momentum={layer.momentum:g} gives the latest batch {layer.momentum:.0%} of the running statistics. "
            f"Keras and ONNX put momentum on the old value; the same setting here is {1 - layer.momentum:.3g}."
        )
        yield Finding(layer.name, "momentum", message)


def _dead_channels(layer: LayerState) -> Iterator[Finding]:
    causes = {"have a constant input": layer.constant(layer.fed)}
    if not layer.untrained:  # gamma often starts at 0 by design
        causes["have a gamma near 0"] = layer.gamma.abs() < 1e-6
        causes["have a beta so low that no ReLU would pass them"] = layer.beta < -6 * layer.gamma.abs() - 1e-6
    dead = torch.stack(list(causes.values())).any(0)
    if layer.sound and dead.double().mean() >= DEAD_SHARE:
        detail = ", ".join(f"{int(flags.sum())} {cause}" for cause, flags in causes.items() if flags.any())
        message = (
            f"{int(dead.sum())} of {len(dead)} channels carry nothing: {detail}. "
            "Lower the learning rate or the weight decay, or prune them."
        )
        yield Finding(layer.name, "dead-channels", message, size=float(dead.double().mean()))


def _useless_bias(layer: LayerState) -> Iterator[Finding]:
    producer = layer.evidence.producer
    if producer is not None and producer.bias is not None and not layer.frozen:
        message = (
            f"The {type(producer).__name__} before it has a bias of {producer.bias.numel()} values, which subtracting "
            "the mean cancels. It does no harm; use bias=False in new models."
        )
        yield Finding(layer.name, "useless-bias", message)


def _mismatches(called: list[LayerState]) -> Iterator[Finding]:
    gaps = {layer: gap for layer in called if not layer.untrained and (gap := layer.gap()) > NOTABLE_GAP}
    if not gaps:
        return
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
        message, kind = f"The statistics do not match the data: {layer.describe_gap()}. ", "stale-statistics"
        if layer is first and followers:
            gap = max(gap, *(gaps[other] for other in followers))
            message += f"{len(followers)} later layers are off too. "
        if layer is called[0]:
            kind = "shifted-input"
            message += "No BatchNorm comes before it, so first compare the preprocessing with training's. "
        fix = f"{RECALIBRATE} on data like what the model will meet."
        yield Finding(layer.name, kind, message + fix, gap > SERIOUS_GAP, gap)


def findings_for(layers: list[LayerState]) -> list[Finding]:
    """`layers` lists those that ran first, in the order of their calls."""
    checks = (_non_finite, _untrained, _dropout_shift, _few_values, _momentum, _dead_channels, _useless_bias)
    findings = [finding for layer in layers for check in checks for finding in check(layer)]
    findings += _mismatches([layer for layer in layers if layer.fed is not None])
    for layer in layers:
        if layer.evidence.saw_non_finite:
            message = "Its input holds NaN or infinity. Check the data, and the weights before this layer."
            findings.append(Finding(layer.name, "non-finite", message, True))
        if layer.evidence.saw_non_finite or not layer.sound:
            break
    return sorted(findings, key=lambda finding: (not finding.serious, KINDS.index(finding.kind), -finding.size))
