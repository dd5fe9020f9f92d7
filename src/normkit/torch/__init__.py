"""Drop-in normalization layers for PyTorch, and tools for whole models."""

try:
    import torch  # noqa: F401
except ModuleNotFoundError as error:
    error.add_note("normkit.torch needs PyTorch; in normkit's folder, run: pip install '.[torch]'")
    raise

from normkit.torch import functional
from normkit.torch._convert.api import convert, revert
from normkit.torch._convert.explain import explain
from normkit.torch._convert.foreign import register_norm
from normkit.torch._convert.freezing import freeze, unfreeze
from normkit.torch._layers import (
    BatchNorm1d,
    BatchNorm2d,
    BatchNorm3d,
    GroupNorm,
    InstanceNorm1d,
    InstanceNorm2d,
    InstanceNorm3d,
    LayerNorm,
    RMSNorm,
    SyncBatchNorm,
)
from normkit.torch._tools.diagnose.api import diagnose
from normkit.torch._tools.fold import fold
from normkit.torch._tools.masked import masked
from normkit.torch._tools.recalibrate.api import recalibrate

__all__ = [
    "BatchNorm1d",
    "BatchNorm2d",
    "BatchNorm3d",
    "GroupNorm",
    "InstanceNorm1d",
    "InstanceNorm2d",
    "InstanceNorm3d",
    "LayerNorm",
    "RMSNorm",
    "SyncBatchNorm",
    "convert",
    "diagnose",
    "explain",
    "fold",
    "freeze",
    "functional",
    "masked",
    "recalibrate",
    "register_norm",
    "revert",
    "unfreeze",
]
