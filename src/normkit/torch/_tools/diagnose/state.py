"""One layer's running statistics, and how far they are from what it was fed."""

import math
from typing import Any

import torch
from torch import Tensor

from normkit._core.formulas import Moments
from normkit.torch._convert.freezing import is_frozen, is_of_frozen_class, tracks_statistics
from normkit.torch._tools.diagnose.observe import Evidence, Run, has_usable_statistics
from normkit.torch._tools.diagnose.values import eps_of
from normkit.torch._tools.moments import differences, is_instance_norm

# A gap is the root mean square, over channels, of the shift in standard deviations and the log of their ratio.
NOTABLE_GAP = 0.35  # beyond sampling noise; statistics that merely trail the weights stay below it
SERIOUS_GAP = 0.6


def _plain(values: object, default: float, like: Tensor) -> Tensor:
    if not isinstance(values, Tensor) or values.is_meta or values.numel() != like.numel():
        return torch.full((like.numel(),), default, dtype=torch.float64)
    return values.detach().cpu().double().flatten().clone()


class LayerState:
    """A copy of one layer's state, with what it was fed."""

    def __init__(self, name: str, layer: Any, evidence: Evidence | None) -> None:
        self.name, self.evidence, self.eps = name, evidence or Evidence(), eps_of(layer) or 0.0
        like = layer.running_mean
        self.mean, self.variance = _plain(like, 0, like), _plain(layer.running_var, 1, like)
        self.gamma = _plain(getattr(layer, "weight", None), 1, like)
        self.beta = _plain(getattr(layer, "bias", None), 0, like)
        self.frozen = is_frozen(layer) or is_of_frozen_class(layer)
        self.recalibratable = tracks_statistics(layer) and not self.frozen
        self.momentum = layer.momentum if tracks_statistics(layer) else 0.0
        self.per_instance = is_instance_norm(layer)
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
        return differences(self.mean, self.variance, data, self.eps)

    def weights(self, data: Moments) -> Tensor:
        """A channel counts by its part in the output, and not at all if it is constant."""
        return (self.gamma.square() if self.gamma.any() else 1) * ((data.counts > 1) & ~self.constant(data)).double()

    def typical(self, squares: Tensor, data: Moments) -> float:
        """The root of their weighted mean."""
        weights = self.weights(data)
        return math.sqrt((weights * squares).sum() / weights.sum()) if weights.any() else 0.0

    def constant(self, data: Moments | None) -> Tensor:
        variance = self.variance if data is None else torch.where(data.counts > 1, data.variance, math.inf)
        return variance <= 1e-8

    def gap_to(self, data: Moments) -> float:
        return self.typical(torch.hypot(*self.differences(data)).square(), data)

    def raw_gap(self) -> float:
        """The smallest over the runs: a layer is at fault only if none of them explains its statistics."""
        runs = [data for data in self.evidence.moments.values() if data.counts.any()]
        return min(map(self.gap_to, runs)) if runs and self.sound else 0.0

    def gap(self) -> float:
        """Less the sampling noise."""
        # Positions within a sample move together, so noise goes by samples: ours, and those in the moving average.
        momentum = min(self.momentum or 0.1, 0.1)
        noise = 1 / max(self.evidence.samples, 1) + momentum / (2 - momentum) / max(self.evidence.largest_batch, 1)
        noise *= (1 if self.evidence.spatial else 2) * (1 + 6 / math.sqrt(len(self.mean)))
        return math.sqrt(max(self.raw_gap() ** 2 - noise, 0))

    def deviation(self) -> float:
        """The root mean square of eval mode's normalized values. It is near 1 for any part of the training data."""
        data = self.evidence.moments.get(Run.EVAL)
        if data is None:
            return math.inf
        shift, log_ratio = self.differences(data)
        return self.typical(shift.square() + (2 * log_ratio).exp(), data)

    def effective_rank(self) -> float:
        """The number of directions in which the samples differ here: the participation ratio of their covariance."""
        if self.fed is None or not self.sound or self.evidence.spread is None:
            return 0.0
        scale = (self.weights(self.fed) / (self.fed.variance + 1e-12)).sqrt()[self.evidence.spread.channels]
        covariance = self.evidence.spread.covariance() * scale * scale[:, None]
        return float((covariance.trace().square() / covariance.square().sum()).nan_to_num(0))

    def describe_gap(self) -> str:
        assert self.fed is not None
        shift, log_ratio = (self.typical(part.square(), self.fed) for part in self.differences(self.fed))
        return (
            f"over {self.evidence.samples} samples the input's means lie {shift:.2f} standard deviations from the "
            f"running ones, and its standard deviations differ by a factor of {math.exp(log_ratio):.2f}"
        )
