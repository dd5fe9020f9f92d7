"""The one table of layer cases."""

import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F


class Case(NamedTuple):
    norm: str
    shape: tuple[int, ...]
    dtype: str = "float32"
    channels_last: bool = False
    activation: str | None = None
    residual: bool = False

    @property
    def name(self) -> str:
        layout = "" if self.norm in ("layer", "rms") else " last" if self.channels_last else " first"
        fused = "+add" * self.residual + (f"+{self.activation}" if self.activation else "")
        return f"{self.norm}{fused} {'×'.join(map(str, self.shape))} {self.dtype}{layout}"

    def tensor(self, device: str) -> Tensor:
        values = torch.randn(self.shape, dtype=getattr(torch, self.dtype), device=device)
        return values.contiguous(memory_format=torch.channels_last) if self.channels_last else values

    def layer(self, library: Any, device: str) -> nn.Module:
        """BatchNorm keeps float32 parameters, as under autocast. The others take the input's type."""
        channels, options = self.shape[1], {"device": device, "dtype": getattr(torch, self.dtype)}
        dimensions = f"{max(len(self.shape) - 2, 1)}d"
        if self.norm == "batch":
            return getattr(library, "BatchNorm" + dimensions)(channels, device=device)
        if self.norm == "instance":
            return getattr(library, "InstanceNorm" + dimensions)(channels, affine=True, **options)
        if self.norm == "group":
            return library.GroupNorm(math.gcd(32, channels), channels, **options)
        return (library.LayerNorm if self.norm == "layer" else library.RMSNorm)(self.shape[-1], **options)

    def in_pytorch(self, layer: nn.Module) -> Callable[[Tensor, Tensor | None], Tensor]:
        """As models write it: in place where autograd allows."""

        def run(x: Tensor, residual: Tensor | None) -> Tensor:
            y = layer(x)
            if residual is not None:
                y = y + residual if self.norm in ("instance", "rms") else y.add_(residual)
            if self.activation == "relu" and (self.norm not in ("instance", "rms") or self.residual):
                return y.relu_()
            return getattr(F, self.activation)(y) if self.activation else y

        return run


def _grid(maps: list[tuple[int, ...]], rows: list[tuple[int, ...]]) -> list[Case]:
    fusions = {
        "batch": [(None, False), ("relu", False), ("relu", True)],
        "instance": [(None, False), ("relu", False)],
        "group": [(None, False), ("silu", False)],
        "layer": [(None, False), ("gelu", False)],
        "rms": [(None, False), (None, True)],
    }
    cases = []
    for norm, variants in fusions.items():
        trailing = norm in ("layer", "rms")
        shapes, layouts = (rows, [False]) if trailing else (maps, [False, True])
        for shape, dtype, last, fused in itertools.product(shapes, ("float32", "bfloat16"), layouts, variants):
            cases.append(Case(norm, shape, dtype, last, *fused))
    return cases


SUITES = {
    "cpu": _grid(
        maps=[(32, 2048, 7, 7), (32, 192, 28, 28), (24, 256, 56, 56)],
        rows=[(32, 197, 512), (8, 1024, 768), (4, 1536, 4096)],
    ),
    "gpu": _grid(maps=[(256, 2048, 7, 7), (256, 256, 56, 56)], rows=[(256, 197, 768), (16, 2048, 4096)]),
    "tiny": _grid(maps=[(8, 16, 8, 8)], rows=[(8, 16, 64)]),
    "odd": [
        Case("batch", (1_000_000, 2)),
        Case("batch", (256, 10_000)),
        Case("batch", (8192, 512)),
        Case("batch", (16, 3, 224, 224)),
        Case("batch", (16, 3, 224, 224), channels_last=True),
        Case("batch", (64, 24, 56, 56), "bfloat16", True, "relu6"),
        Case("batch", (64, 1000, 14, 14), "float16", False, "hardswish"),
        Case("batch", (16, 4097, 5, 5), channels_last=True),
        Case("batch", (2, 512, 40, 40)),
        Case("batch", (4, 1024, 19, 19), channels_last=True),
        Case("batch", (512, 512, 3, 3)),
        Case("batch", (32, 80, 1000)),
        Case("batch", (2, 32, 32, 48, 48)),
        Case("instance", (1, 3, 1024, 1024)),
        Case("instance", (1, 64, 256, 256), channels_last=True),
        Case("group", (1, 320, 96, 96)),
        Case("group", (2, 320, 64, 64), channels_last=True),
        Case("group", (256, 512, 4, 4)),
        Case("layer", (200_000, 17)),
        Case("layer", (100_000, 96)),
        Case("layer", (32, 100_000)),
        Case("layer", (256, 16_384)),
        Case("rms", (100_000, 128), "bfloat16"),
    ],
}
