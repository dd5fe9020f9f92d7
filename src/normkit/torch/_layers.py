"""PyTorch's normalization layers. Each describes its call anew every time, and keeps nothing of it."""

import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar, NoReturn, Self

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.fx import Proxy
from torch.fx.proxy import TraceError

from normkit._core import settings
from normkit._core.activations import DEFAULT_SLOPE
from normkit._core.call import Call
from normkit._core.settings import Norm
from normkit.torch import functional
from normkit.torch._compat import patches, private
from normkit.torch._run import checkpointing
from normkit.torch._run.checks import NOT_QUANTIZABLE
from normkit.torch._run.dispatch import normalize
from normkit.torch._run.plain import finish, memory_format

BATCH_OPTIONS = {"unbiased_running_var": True, "ghost_size": None, "renorm": None, "allow_single": False}
_is_compiling = torch.compiler.is_compiling

if TYPE_CHECKING:
    from torch.nn import Module as _AnyModule

    from normkit.torch._compat.private import BatchNormBase as _AnyNormBase
else:
    _AnyModule = _AnyNormBase = object


def with_stock_strides(x: Tensor, keeps_channels_last: bool = True) -> Tensor:
    """PyTorch's layers make every order but channels last contiguous. Its LayerNorm makes no exception."""
    if x.is_nested or x.is_contiguous() or (keeps_channels_last and memory_format(x) != torch.contiguous_format):
        return x
    return x.contiguous()


class Layer(_AnyModule):
    """What all layers share. It stands before PyTorch's class among the bases."""

    # Set by `convert`: the model's code may rely on the strides that PyTorch's layer gives.
    _stock_strides = False
    # Set by `masked`.
    _mask_for: Callable[[Tensor], Tensor | None] | None = None
    _takes_mask: ClassVar[bool] = True
    # The tools that watch a layer replace it on the instance.
    _normalize: Callable[[Call[Tensor]], Tensor] = staticmethod(normalize)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in settings.ATTRIBUTE_CHECKS and not (value is None and isinstance(self, nn.RMSNorm)):
            settings.ATTRIBUTE_CHECKS[name](value)
        super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in super().__getstate__().items() if name != "_mask_for"}

    def forward(
        self,
        input: Tensor,
        *,
        activation: str | None = None,
        negative_slope: float = DEFAULT_SLOPE,
        residual: Tensor | None = None,
        mask: Tensor | None = None,
    ) -> Tensor:
        """activation(norm(input) + residual). Positions where `mask` is False are left out."""
        if not isinstance(input, Tensor):
            return self._traced(
                input, activation=activation, negative_slope=negative_slope, residual=residual, mask=mask
            )
        if self._stock_strides and not input.is_contiguous():
            input = with_stock_strides(input, not isinstance(self, nn.LayerNorm))
        call = self._describe(input, activation, negative_slope, residual, mask)
        if self._takes_mask:
            if not _is_compiling() and private.checkpoint_possible():
                return self._run_repeatably(call)
            if self._mask_for is not None and mask is None:
                return self._run_masked(call, self._mask_for(input))
        return self._normalize(call)

    def _describe(
        self, x: Tensor, activation: str | None, slope: float, residual: Tensor | None, mask: Tensor | None
    ) -> Call[Tensor]:
        raise NotImplementedError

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

    def _run_masked(self, call: Call[Tensor], supplied: Tensor | None) -> Tensor:
        if supplied is None:
            return self._normalize(call)
        if call.residual is None or not self._stock_strides:
            return self._normalize(call.replace(mask=supplied))
        # The model's own addition knows of no mask, and fusing it must not change its result.
        z = self._normalize(call.replace(norm=call.norm._replace(activation=None), residual=None, mask=supplied))
        return finish(call.norm, z, call.residual, None)

    def _run_repeatably(self, call: Call[Tensor]) -> Tensor:
        """A checkpoint's repeat sees the supplied mask of its first run, and the running statistics that it read."""

        def first_run() -> tuple[Tensor | None, dict[str, Any]]:
            supplied = self._mask_for(call.x) if call.mask is None and self._mask_for is not None else None
            options = (call.renorm, call.group, call.mask, supplied)
            reads = call.norm.allow_single or any(option is not None for option in options)
            if not (reads and call.updates and call.running_mean is not None and call.running_var is not None):
                return supplied, {}
            mean, variance = call.running_mean.detach().clone(), call.running_var.detach().clone()
            return supplied, {"running_mean": mean, "running_var": variance, "renorm": call.renorm}

        supplied, before = checkpointing.remembered(self, first_run)
        return self._run_masked(call.replace(**before) if private.backward_pass_id() >= 0 else call, supplied)

    def __prepare_scriptable__(self) -> Self:
        raise RuntimeError("TorchScript cannot compile normkit's layers; call normkit.torch.revert(model) first")


class Tracking(Layer, _AnyNormBase):
    """Running statistics stay at least float32: in 16 bits they overflow, and small updates vanish."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.widen_statistics()

    def widen_statistics(self) -> None:
        for name in ("running_mean", "running_var"):
            values = getattr(self, name)
            if values is not None and values.dtype.itemsize < 4:
                with torch.inference_mode(False):
                    setattr(self, name, values.float())

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        kept = (self.running_mean, self.running_var)

        def convert(tensor: Tensor) -> Tensor:
            converted = fn(tensor)
            if converted.dtype.itemsize < 4 <= tensor.dtype.itemsize and any(tensor is values for values in kept):
                return tensor.to(converted.device, torch.float32)
            return converted

        return super()._apply(convert, recurse)

    def _state(self, x: Tensor) -> private.State:
        state = _, _, mean, _, _ = private.state_for(self, x)
        # A checkpoint loaded with assign=True, or FSDP, can narrow them without `_apply`.
        if self.training and mean is not None and mean.dtype.itemsize < 4 and not _is_compiling():
            self.widen_statistics()
            return private.state_for(self, x)
        return state


class BatchNorm(Tracking):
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

    def _group(self) -> ProcessGroup | None:
        """The process group whose ranks form one batch, or None."""
        distributed = torch.distributed
        if not (self._synchronized and self.training and distributed.is_available() and distributed.is_initialized()):
            return None
        group = getattr(self, "process_group", None) or distributed.group.WORLD
        return group if distributed.get_world_size(group) > 1 else None

    def _describe(
        self, x: Tensor, activation: str | None, slope: float, residual: Tensor | None, mask: Tensor | None
    ) -> Call[Tensor]:
        weight, bias, mean, variance, counter = self._state(x)
        if not self.training and mean is not None:
            norm = Norm("batch", self.eps, activation, slope, from_running=True)
            return Call(norm, x, weight, bias, residual, mask, mean, variance)
        norm = Norm("batch", self.eps, activation, slope)
        if self.ghost_size is not None or self.allow_single or not self.unbiased_running_var:
            norm = norm._replace(
                unbiased=self.unbiased_running_var, ghost_size=self.ghost_size, allow_single=self.allow_single
            )
        call = Call(norm, x, weight, bias, residual, mask)
        if mean is not None and self.track_running_stats:
            call.running_mean, call.running_var, call.counter, call.updates = mean, variance, counter, True
            call.momentum = self.momentum if counter is not None else self.momentum or 0.0
        if self._renorm is not None:
            call.renorm = self.renorm
        if self._synchronized and (call.updates or not norm.ghost_size):
            call.group = self._group()
        return call


class BatchNorm1d(BatchNorm, nn.BatchNorm1d):
    """`torch.nn.BatchNorm1d`, also taking `unbiased_running_var`, `ghost_size`, `renorm` and `allow_single`."""


class BatchNorm2d(BatchNorm, nn.BatchNorm2d):
    """`torch.nn.BatchNorm2d`, with the options of `BatchNorm1d`."""


class BatchNorm3d(BatchNorm, nn.BatchNorm3d):
    """`torch.nn.BatchNorm3d`, with the options of `BatchNorm1d`."""


class SyncBatchNorm(BatchNorm, nn.SyncBatchNorm):
    """BatchNorm over the batches of all ranks, on any back end of `torch.distributed`."""

    _synchronized = True

    def __setstate__(self, state: dict[str, Any]) -> None:
        patches.let_cpu_data_parallel_accept(SyncBatchNorm)
        super().__setstate__(state)

    def __init__(self, *arguments: Any, **options: Any) -> None:
        patches.let_cpu_data_parallel_accept(SyncBatchNorm)
        super().__init__(*arguments, **options)


class InstanceNorm(Tracking):
    _batched_rank: ClassVar[int]

    def _describe(
        self, x: Tensor, activation: str | None, slope: float, residual: Tensor | None, mask: Tensor | None
    ) -> Call[Tensor]:
        weight, bias, mean, variance, _ = self._state(x)
        axis = int(x.dim() == self._batched_rank)
        if x.shape[axis] != self.num_features:
            if self.affine:
                raise ValueError(
                    f"expected input's size at dim={axis} to match num_features ({self.num_features}), "
                    f"but got: {x.shape[axis]}."
                )
            warnings.warn(f"input's size at dim={axis} does not match num_features", stacklevel=2)
        norm = Norm(
            "instance", self.eps, activation, slope, from_running=self.track_running_stats and not self.training
        )
        call = Call(norm, x, weight, bias, residual, mask, mean, variance)
        # As in PyTorch, no batches are counted, and momentum=None means no update.
        call.updates, call.momentum = mean is not None and not norm.from_running, self.momentum or 0.0
        return call

    def _normalize(self, call: Call[Tensor]) -> Tensor:
        if call.x.dim() == self._batched_rank:
            return normalize(call)
        residual, mask = [t.unsqueeze(0) if isinstance(t, Tensor) else t for t in (call.residual, call.mask)]
        return normalize(call.replace(x=call.x.unsqueeze(0), residual=residual, mask=mask)).squeeze(0)


class InstanceNorm1d(InstanceNorm, nn.InstanceNorm1d):
    """`torch.nn.InstanceNorm1d`."""

    _batched_rank = 3


class InstanceNorm2d(InstanceNorm, nn.InstanceNorm2d):
    """`torch.nn.InstanceNorm2d`. Channels-last input gives channels-last output."""

    _batched_rank = 4


class InstanceNorm3d(InstanceNorm, nn.InstanceNorm3d):
    """`torch.nn.InstanceNorm3d`. Channels-last input gives channels-last output."""

    _batched_rank = 5


class GroupNorm(Layer, nn.GroupNorm):
    """`torch.nn.GroupNorm`."""

    def __init__(self, num_groups: int, num_channels: int, *arguments: Any, **options: Any) -> None:
        settings.check_groups(num_groups, num_channels)
        super().__init__(num_groups, num_channels, *arguments, **options)

    def _describe(
        self, x: Tensor, activation: str | None, slope: float, residual: Tensor | None, mask: Tensor | None
    ) -> Call[Tensor]:
        weight, bias = private.weight_and_bias(self)
        return Call(Norm("group", self.eps, activation, slope, groups=self.num_groups), x, weight, bias, residual, mask)


class LayerNorm(Layer, nn.LayerNorm):
    """`torch.nn.LayerNorm`."""

    _takes_mask = False

    def _describe(
        self, x: Tensor, activation: str | None, slope: float, residual: Tensor | None, mask: Tensor | None
    ) -> Call[Tensor]:
        norm = Norm("layer", self.eps, activation, slope, shape=tuple(self.normalized_shape))
        weight, bias = private.weight_and_bias(self)
        return Call(norm, x, weight, bias, residual, mask)


class RMSNorm(Layer, nn.RMSNorm):
    """`torch.nn.RMSNorm`."""

    _takes_mask = False

    def forward(self, x: Tensor, **options: Any) -> Tensor:  # type: ignore[override]
        return Layer.forward(self, x, **options)

    def _describe(
        self, x: Tensor, activation: str | None, slope: float, residual: Tensor | None, mask: Tensor | None
    ) -> Call[Tensor]:
        eps = functional.default_rms_eps(x) if self.eps is None else self.eps
        norm = Norm("rms", eps, activation, slope, shape=tuple(self.normalized_shape))
        return Call(norm, x, private.weight_and_bias(self, has_bias=False)[0], residual=residual, mask=mask)


def _refuse_to_quantize(*arguments: object) -> NoReturn:
    raise RuntimeError(NOT_QUANTIZABLE)


patches.refuse_quantization_fusers(
    {nn.BatchNorm1d: BatchNorm1d, nn.BatchNorm2d: BatchNorm2d, nn.BatchNorm3d: BatchNorm3d}, _refuse_to_quantize
)
