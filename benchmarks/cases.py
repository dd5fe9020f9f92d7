"""The one table of layer cases."""

import itertools
import math
import random
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import normkit.numpy


class Case(NamedTuple):
    norm: str
    shape: tuple[int, ...]
    dtype: str = "float32"
    channels_last: bool = False
    activation: str | None = None
    residual: bool = False
    mode: str = "train"  # or "eval", with a backward pass too; or "infer", without gradients
    interface: str = "layer"  # or "function", or "numpy"
    sliced: bool = False  # the input is half the channels of another tensor

    @property
    def name(self) -> str:
        layout = "" if self.norm in ("layer", "rms") else " last" if self.channels_last else " first"
        fused = "+add" * self.residual + (f"+{self.activation}" if self.activation else "")
        unusual = [word for word in (self.mode, self.interface) if word not in ("train", "layer")]
        return " ".join(
            [
                f"{self.norm}{fused} {'×'.join(map(str, self.shape))} {self.dtype}{layout}",
                *unusual,
                *["sliced"] * self.sliced,
            ]
        )

    def tensor(self, device: str, sliced: bool = False) -> Tensor:
        shape = (self.shape[0], self.shape[1] * (1 + sliced), *self.shape[2:])
        values = torch.randn(shape, dtype=getattr(torch, self.dtype), device=device)
        layout = torch.channels_last if len(shape) == 4 else torch.channels_last_3d
        return (values.contiguous(memory_format=layout) if self.channels_last else values)[:, : self.shape[1]]

    def function(self, functional: Any, layer: Any) -> Callable[..., Tensor]:
        """The layer's call, made through a functional interface."""
        arguments = {
            "batch": lambda: (layer.running_mean, layer.running_var, layer.weight, layer.bias, layer.training),
            "instance": lambda: (None, None, layer.weight, layer.bias),
            "group": lambda: (layer.num_groups, layer.weight, layer.bias),
            "layer": lambda: (layer.normalized_shape, layer.weight, layer.bias),
            "rms": lambda: (layer.normalized_shape, layer.weight),
        }[self.norm]()
        function = getattr(functional, f"{self.norm}_norm")
        return lambda x, **fused: function(x, *arguments, **fused)

    def numpy_layer(self) -> Any:
        library, channels = normkit.numpy, self.shape[1]
        if self.norm in ("batch", "instance"):
            kind = getattr(library, f"{self.norm.title()}Norm{max(len(self.shape) - 2, 1)}D")
            return kind(channels, affine=True)
        if self.norm == "group":
            return library.GroupNorm(math.gcd(32, channels), channels)
        return (library.LayerNorm if self.norm == "layer" else library.RMSNorm)(self.shape[-1])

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

    def in_pytorch(self, layer: Callable[[Tensor], Tensor]) -> Callable[[Tensor, Tensor | None], Tensor]:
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


def _modes(case: Case) -> tuple[str, ...]:
    return ("train", "eval", "infer") if case.norm == "batch" else ("train", "infer")


def _random_case(seed: int) -> Case:
    """Of 4 to 40 MB, in sizes that nobody chose: kernels are easily fast on round ones alone."""
    rng = random.Random(seed)
    norm = rng.choice(["batch", "batch", "batch", "group", "instance", "layer", "rms"])
    dtype = rng.choice(["float32", "float32", "bfloat16"])
    elements = 10 ** rng.uniform(6.6, 7.6) / getattr(torch, dtype).itemsize
    while True:
        width, side = 8 * round(2 ** rng.uniform(1, 8.5)), round(2 ** rng.uniform(2, 7))
        sample = (width,) if norm in ("layer", "rms") else (width, side, side)
        if 1 <= (samples := int(elements / math.prod(sample))) <= (1024 if len(sample) > 1 else math.inf):
            case = Case(norm, (samples, *sample), dtype, len(sample) > 1 and rng.random() < 0.5)
            return case._replace(mode=rng.choice(_modes(case)))


_ODD = [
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
    Case("batch", (64, 1024, 1, 1)),
    Case("batch", (1, 256, 14, 14)),
    Case("batch", (2, 32, 32, 48, 48), channels_last=True),
    Case("batch", (32, 128, 28, 28), sliced=True),
    Case("batch", (32, 128, 28, 28), channels_last=True, sliced=True),
    Case("instance", (32, 512, 7, 7)),
    Case("instance", (8, 32, 16, 32, 32), "float16"),
    Case("instance", (1, 3, 1024, 1024)),
    Case("instance", (1, 64, 256, 256), channels_last=True),
    Case("group", (1, 320, 96, 96)),
    Case("group", (2, 320, 64, 64), channels_last=True),
    Case("group", (256, 512, 4, 4)),
    Case("group", (32, 2048, 7, 7)),
    Case("group", (32, 512, 7, 7)),
    Case("group", (32, 512, 7, 7), channels_last=True),
    Case("group", (1024, 256, 1, 1)),
    Case("group", (8, 256, 32, 32), "float16", sliced=True),
    Case("layer", (1, 197, 768)),
    Case("layer", (16, 197, 768), "float16"),
    Case("layer", (16, 197, 768), sliced=True),
    Case("layer", (200_000, 17)),
    Case("layer", (100_000, 96)),
    Case("layer", (32, 100_000)),
    Case("layer", (256, 16_384)),
    Case("rms", (200_000, 17)),
    Case("rms", (1, 1, 4096)),
    Case("rms", (100_000, 128), "bfloat16"),
]
_USUAL = [
    *(Case(norm, (batch, 64, 28, 28)) for norm in ("batch", "instance", "group") for batch in (1, 64)),
    *(Case(norm, (batch, 64, 768)) for norm in ("layer", "rms") for batch in (1, 64)),
    Case("batch", (32, 100)),
    Case("batch", (4096, 512)),
]
_GROWING = [
    Case("batch", (12, 64, 56, 56), channels_last=True, activation="relu"),
    Case("batch", (12, 64, 56, 56)),
    Case("group", (12, 64, 56, 56)),
    Case("layer", (3200, 768)),
]

SUITES = {
    "cpu": _grid(
        maps=[(32, 2048, 7, 7), (32, 192, 28, 28), (24, 256, 56, 56)],
        rows=[(32, 197, 512), (8, 1024, 768), (4, 1536, 4096)],
    ),
    "gpu": _grid(maps=[(256, 2048, 7, 7), (256, 256, 56, 56)], rows=[(256, 197, 768), (16, 2048, 4096)]),
    "tiny": _grid(maps=[(8, 16, 8, 8)], rows=[(8, 16, 64)]),
    "odd": [case._replace(mode=mode) for case in _ODD for mode in _modes(case)],
    "random": [_random_case(seed) for seed in range(200)],
    "interfaces": [
        case._replace(mode=mode, interface=interface)
        for interface in ("layer", "function", "numpy")
        for case in _USUAL
        for mode in _modes(case)
    ],
    # The same layers at 10 MB, 100 MB and 1 GB.
    "growth": [
        case._replace(shape=(case.shape[0] * times, *case.shape[1:])) for case in _GROWING for times in (1, 10, 100)
    ],
}
