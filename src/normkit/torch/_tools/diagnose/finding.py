"""What a diagnosis is made of."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from torch import Tensor

# Worst first.
KINDS = (
    *("non-finite", "overflow", "untrained", "shifted-input", "channel-order", "stale-statistics", "large-eps"),
    *("narrow-sample", "dropout-shift", "few-values", "momentum", "dead-channels", "outlier-channels", "useless-bias"),
)


@dataclass(frozen=True)
class Correction:
    """A function of the model's input: `x * scale + offset`, after reversing the channels if `flip`.

    `scale` and `offset` have one value, or one for each channel on axis 1.
    """

    scale: tuple[float, ...] = (1.0,)
    offset: tuple[float, ...] = (0.0,)
    flip: bool = False

    def __call__(self, x: Tensor) -> Tensor:
        scale, offset = (x.new_tensor(values).view(-1, *[1] * (x.dim() - 2)) for values in (self.scale, self.offset))
        return (x.flip(1) if self.flip else x) * scale + offset

    def then(self, other: "Correction") -> "Correction":
        scale, offset = (np.array(values[:: -1 if other.flip else 1]) for values in (self.scale, self.offset))
        return Correction(
            scale=tuple((scale * other.scale).tolist()),
            offset=tuple((offset * other.scale + other.offset).tolist()),
            flip=self.flip != other.flip,
        )


class Finding(NamedTuple):
    layer: str
    kind: str
    message: str  # the evidence, then the fix
    serious: bool = False
    size: float = 0.0  # orders findings of one kind
    recalibrate: bool = False  # whether that is advised
    correction: Correction | None = None
