"""The layers that users build: PyTorch's classes, with normkit's forward."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar, NoReturn, Self, Unpack

import torch
from torch import Tensor, nn
from torch.fx import Proxy
from torch.fx.proxy import TraceError

from normkit import _moved
from normkit._core import settings
from normkit._core.activations import DEFAULT_SLOPE
from normkit.torch import functional
from normkit.torch._compat import patches
from normkit.torch._modules import calls, decisions, half
from normkit.torch._modules.calls import BATCH_OPTIONS
from normkit.torch._run import modulation
from normkit.torch._run.checks import NOT_QUANTIZABLE, refuse_to_script

if TYPE_CHECKING:
    from torch.nn import Module as _AnyModule

    from normkit.torch._compat.private import BatchNormBase as _AnyNormBase
else:
    _AnyModule = _AnyNormBase = object


class Layer(_AnyModule):
    """What all layers share. It stands before PyTorch's class among the bases."""

    _normkit_family: ClassVar[calls.Family]
    _mask_for = _stand_in = None
    __prepare_scriptable__ = staticmethod(refuse_to_script)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in settings.ATTRIBUTE_CHECKS and not (value is None and isinstance(self, nn.RMSNorm)):
            settings.ATTRIBUTE_CHECKS[name](value)
        super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in super().__getstate__().items() if name != "_mask_for"}

    def __setstate__(self, state: dict[str, object]) -> None:
        super().__setstate__(state)
        _moved.migrate_layer(self)

    def forward(
        self,
        input: Tensor,
        *,
        activation: str | None = None,
        negative_slope: Any = DEFAULT_SLOPE,
        scale: Tensor | None = None,
        shift: Tensor | None = None,
        residual: Tensor | None = None,
        mask: Tensor | None = None,
    ) -> Tensor:
        """activation(norm(input) * (1 + scale) + shift + residual). Positions where `mask` is False are left out."""
        if not isinstance(input, Tensor):
            given = {"activation": activation, "scale": scale, "shift": shift, "residual": residual, "mask": mask}
            return self._traced(input, negative_slope=negative_slope, **given)
        call = self._normkit_family.describe(self, input, activation, negative_slope)
        call.residual, call.mask = residual, mask
        if scale is not None or shift is not None or activation == "prelu":
            modulation.take(call, scale, shift)
        return decisions.run(self, call, calls.run)

    def _traced(self, x: object, *, negative_slope: float, **given: object) -> Any:
        """Under `torch.fx` the layer is one node, as PyTorch's layers are."""
        if not isinstance(x, Proxy):
            raise TypeError(f"input must be a tensor, got {type(x).__name__}")
        options = {name: value for name, value in given.items() if value is not None}
        tracer: Any = x.tracer
        if tracer.root is self or type(self).forward.__module__ != __name__:
            # The tracer is already inside this module, and a node for it would run it twice.
            if any(not isinstance(value, Proxy) or tracer.root is not self for value in options.values()):
                raise TraceError("torch.fx cannot trace a subclass that passes activation, residual or mask")
            return super().forward(x)
        options |= {} if negative_slope is DEFAULT_SLOPE else {"negative_slope": negative_slope}
        return tracer.create_proxy("call_module", tracer.path_of_module(self), (x,), options)


class Tracking(Layer, _AnyNormBase):
    """Running statistics stay at least float32: in 16 bits they overflow, and small updates vanish."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        if self.running_mean is not None and self.running_var is not None and self.running_mean.dtype.itemsize < 4:
            half.widen(self, self.running_mean, self.running_var)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        kept = (self.running_mean, self.running_var)

        def convert(tensor: Tensor) -> Tensor:
            converted = fn(tensor)
            if converted.dtype.itemsize < 4 <= tensor.dtype.itemsize and any(tensor is values for values in kept):
                return tensor.to(converted.device, torch.float32)
            return converted

        return super()._apply(convert, recurse)


class BatchNorm(Tracking):
    _normkit_family = calls.BATCH
    unbiased_running_var = True
    ghost_size: int | None = None
    _renorm: list[float] | None = None
    allow_single = False
    _synchronized = False

    def __init__(
        self,
        *arguments: Any,
        unbiased_running_var: bool = True,
        ghost_size: int | None = None,
        renorm: tuple[float, float] | None = None,
        allow_single: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(*arguments, **options)
        self.unbiased_running_var, self.allow_single = unbiased_running_var, allow_single
        self.ghost_size, self.renorm = ghost_size, renorm
        settings.check_renorm_has_running(renorm, self.track_running_stats)

    @property
    def renorm(self) -> tuple[float, float] | None:
        return None if self._renorm is None else (self._renorm[0], self._renorm[1])

    @renorm.setter
    def renorm(self, bounds: tuple[float, float] | None) -> None:
        # The compiler takes a tuple for a constant, and would compile every step of a schedule.
        self._renorm = None if bounds is None else [float(bound) for bound in bounds]

    def extra_repr(self) -> str:
        changed = [
            f", {name}={getattr(self, name)}" for name, usual in BATCH_OPTIONS.items() if getattr(self, name) != usual
        ]
        return super().extra_repr() + "".join(changed)


class BatchNorm1d(BatchNorm, nn.BatchNorm1d):
    """`torch.nn.BatchNorm1d`, also taking `unbiased_running_var`, `ghost_size`, `renorm` and `allow_single`."""


class BatchNorm2d(BatchNorm, nn.BatchNorm2d):
    """`torch.nn.BatchNorm2d`, with the options of `BatchNorm1d`."""


class BatchNorm3d(BatchNorm, nn.BatchNorm3d):
    """`torch.nn.BatchNorm3d`, with the options of `BatchNorm1d`."""


class SyncBatchNorm(BatchNorm, nn.SyncBatchNorm):
    """BatchNorm over the batches of all ranks, on any back end of `torch.distributed`."""

    _synchronized = True

    def __setstate__(self, state: dict[str, object]) -> None:
        patches.let_cpu_data_parallel_accept_ours()
        super().__setstate__(state)

    def __init__(self, *arguments: Any, **options: Any) -> None:
        patches.let_cpu_data_parallel_accept_ours()
        super().__init__(*arguments, **options)


class InstanceNorm(Tracking):
    _normkit_family = calls.INSTANCE


class InstanceNorm1d(InstanceNorm, nn.InstanceNorm1d):
    """`torch.nn.InstanceNorm1d`."""


class InstanceNorm2d(InstanceNorm, nn.InstanceNorm2d):
    """`torch.nn.InstanceNorm2d`. Channels-last input gives channels-last output."""


class InstanceNorm3d(InstanceNorm, nn.InstanceNorm3d):
    """`torch.nn.InstanceNorm3d`. Channels-last input gives channels-last output."""


class GroupNorm(Layer, nn.GroupNorm):
    """`torch.nn.GroupNorm`."""

    _normkit_family = calls.GROUP

    def __init__(self, num_groups: int, num_channels: int, *arguments: Any, **options: Any) -> None:
        settings.check_groups(num_groups, num_channels)
        super().__init__(num_groups, num_channels, *arguments, **options)


class Trailing(Layer):
    def add_norm(self, x: Tensor, shortcut: Tensor, **fused: Unpack[functional.Fused]) -> tuple[Tensor, Tensor]:
        """The norm of x + shortcut, and that sum."""
        return calls.add_norm(self, x, shortcut, **fused)


class LayerNorm(Trailing, nn.LayerNorm):
    """`torch.nn.LayerNorm`."""

    _normkit_family = calls.LAYER


class RMSNorm(Trailing, nn.RMSNorm):
    """`torch.nn.RMSNorm`."""

    _normkit_family = calls.RMS

    def forward(self, x: Tensor, **options: Any) -> Tensor:  # type: ignore[override]
        return Layer.forward(self, x, **options)


# Each with PyTorch's class of its name.
STOCK_CLASSES: dict[type, type] = {
    kind: getattr(nn, kind.__name__)
    for kind in (*BatchNorm.__subclasses__(), *InstanceNorm.__subclasses__(), GroupNorm, LayerNorm, RMSNorm)
}


def _refuse_to_quantize(*arguments: object) -> NoReturn:
    raise RuntimeError(NOT_QUANTIZABLE)


patches.refuse_quantization_fusers(
    {nn.BatchNorm1d: BatchNorm1d, nn.BatchNorm2d: BatchNorm2d, nn.BatchNorm3d: BatchNorm3d}, _refuse_to_quantize
)
