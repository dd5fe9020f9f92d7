"""The findings on one layer with running statistics."""

import math
from collections.abc import Iterator

import torch

from normkit.torch._tools.diagnose.finding import Finding
from normkit.torch._tools.diagnose.observe import Run
from normkit.torch._tools.diagnose.state import NOTABLE_GAP, SERIOUS_GAP, LayerState

DROPOUT_VARIANCE_RATIO = 1.2
FEWEST_VALUES = 8
DEAD_SHARE = 0.1  # well-trained networks have a few
KERAS_MOMENTUM = 0.5


def _non_finite(layer: LayerState) -> Iterator[Finding]:
    bad = ~(layer.mean + layer.variance).isfinite() | (layer.variance < 0)
    if bad.any():
        message = (
            f"{int(bad.sum())} of {len(bad)} channels have NaN, infinite or negative running statistics. "
            "nk.convert prevents that in training."
        )
        yield Finding(layer.name, "non-finite", message, serious=True, recalibrate=True)


def _untrained(layer: LayerState) -> Iterator[Finding]:
    if layer.untrained:
        gap = layer.gap()
        message = "Every running mean is still 0 and every variance 1, so they were never updated"
        message += f"; {layer.describe_gap()}" if gap > NOTABLE_GAP else ""
        message += ". Load the checkpoint's buffers, or train in train() mode."
        serious = layer.fed is None or gap > NOTABLE_GAP
        yield Finding(layer.name, "untrained", message, serious, gap, recalibrate=True)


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
            f"variance is {kept:.2f} times what eval mode feeds it. Move the dropout after the last BatchNorm."
        )
        size = math.log(min(caused, kept)) / 2
        yield Finding(layer.name, "dropout-shift", message, size > SERIOUS_GAP, size, recalibrate=True)


def _few_values(layer: LayerState) -> Iterator[Finding]:
    evidence = layer.evidence
    batch = max(evidence.largest_batch, 1)
    values = evidence.most_values * min(layer.ghost_size or batch, batch) // batch
    if 0 < values < FEWEST_VALUES and layer.recalibratable and not (layer.shared or layer.per_instance):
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
    if layer.momentum is None and layer.per_instance and layer.untrained and not layer.frozen:
        message = "With momentum=None, PyTorch's InstanceNorm never updates its running statistics. Give it a number."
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


def layer_findings(layer: LayerState) -> list[Finding]:
    checks = (_non_finite, _untrained, _dropout_shift, _few_values, _momentum, _dead_channels, _useless_bias)
    return [finding for check in checks for finding in check(layer)]
