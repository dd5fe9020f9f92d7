"""PyTorch's normalization layers, on normkit's kernels."""

import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Tensor, nn
from torch.fx import Proxy
from torch.fx.proxy import TraceError

from normkit import _private, _settings
from normkit._settings import Norm
from normkit.torch import _replay, functional
from normkit.torch._dispatch import normalize
from normkit.torch._inference import infer_small
from normkit.torch._operands import NO_RUNNING, NOT_QUANTIZABLE, Operands, Running
from normkit.torch._portable import finish, memory_format
from normkit.torch._repeat import Repeat

BATCH_OPTIONS = {"unbiased_running_var": True, "ghost_size": None, "renorm": None, "allow_single": False}
DERIVED = ("_near_zero", "_repeat")  # from the other attributes, the mode among them
_is_compiling, _is_grad_enabled = torch.compiler.is_compiling, torch.is_grad_enabled

if TYPE_CHECKING:
    from torch.nn import Module as _AnyModule

    from normkit._private import BatchNormBase as _AnyNormBase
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
    # Kept by `infer_small`, for BatchNorm alone.
    _near_zero: tuple[Any, bool] | None = None
    _repeat: Repeat | None = None
    # Set by `masked`.
    _mask_for: Callable[[Tensor], Tensor | None] | None = None

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _settings.ATTRIBUTE_CHECKS and not (value is None and isinstance(self, nn.RMSNorm)):
            _settings.ATTRIBUTE_CHECKS[name](value)
        self._drop_derived()
        super().__setattr__(name, value)

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        self._drop_derived()
        super().register_buffer(name, tensor, persistent)

    def _drop_derived(self) -> None:
        for derived in DERIVED:
            self.__dict__.pop(derived, None)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name not in ("_mask_for", *DERIVED)}

    def forward(
        self,
        input: Tensor,
        *,
        activation: str | None = None,
        negative_slope: float = 0.01,
        residual: Tensor | None = None,
        mask: Tensor | None = None,
    ) -> Tensor:
        """activation(norm(input) + residual). Positions where `mask` is False are left out."""
        if mask is None and not _is_compiling():
            y = None
            if not (self.training or _is_grad_enabled()) and self._stock_strides and self._near_zero:
                y = infer_small(self, input, activation, negative_slope, residual)
            if y is None and self._repeat is not None:
                y = self._repeat.run(self, input, activation, negative_slope, residual)
            if y is not None:
                return y
        if not isinstance(input, Tensor):
            return self._traced(input, activation, negative_slope, residual, mask)
        if self._stock_strides:
            input = with_stock_strides(input, not isinstance(self, nn.LayerNorm))
        return self._normalize(input, activation, negative_slope, residual, mask)

    def _normalize(self, x: Tensor, activation: str | None, slope: float, residual: Any, mask: Any) -> Tensor:
        raise NotImplementedError

    def _traced(self, x: Any, activation: str | None, slope: float, residual: Any, mask: Any) -> Any:
        """Under `torch.fx` the layer is one node, as PyTorch's layers are."""
        if not isinstance(x, Proxy):
            raise TypeError(f"input must be a tensor, got {type(x).__name__}")
        given = {"activation": activation, "residual": residual, "mask": mask}
        options = {name: value for name, value in given.items() if value is not None}
        tracer: Any = x.tracer
        if tracer.root is self or type(self).forward.__module__ != __name__:
            # The tracer is already inside this module, and a node for it would run it twice.
            if any(not isinstance(value, Proxy) or tracer.root is not self for value in options.values()):
                raise TraceError("torch.fx cannot trace a subclass that passes activation, residual or mask")
            return super().forward(x)
        options |= {"negative_slope": slope} if activation == "leaky_relu" else {}
        return tracer.create_proxy("call_module", tracer.path_of_module(self), (x,), options)

    def _affine(self) -> tuple[Any, Any]:
        parameters = _private.parameters(self)
        if "weight" in parameters and "bias" in parameters:
            return parameters["weight"], parameters["bias"]
        return self.weight, getattr(self, "bias", None)

    def _run(self, norm: Norm, x: Tensor, residual: Any, mask: Any, running: Running) -> Tensor:
        """For the norms that take a mask or keep statistics."""
        supplied = None
        if not _is_compiling() and _private.checkpoint_possible():
            supplied, before = _replay.remembered(self, lambda: self._first_run(norm, x, mask, running))
            running = before if before is not None and _private.backward_pass_id() >= 0 else running
        elif mask is None and self._mask_for is not None:
            supplied = self._mask_for(x)
        weight, bias = self._affine()
        if supplied is None or residual is None or not self._stock_strides:
            return self._compute(
                norm, Operands(x, weight, bias, residual, mask if supplied is None else supplied), running
            )
        # The model's own addition knows of no mask, and fusing it must not change its result.
        z = self._compute(norm._replace(activation=None), Operands(x, weight, bias, None, supplied), running)
        return finish(norm, z, residual, None)

    def _first_run(self, norm: Norm, x: Tensor, mask: Any, running: Running) -> tuple[Tensor | None, Running | None]:
        """What a checkpoint's repeat must see again: the supplied mask, and running statistics that are read."""
        supplied = self._mask_for(x) if mask is None and self._mask_for is not None else None
        reads = norm.renorm or norm.allow_single or norm.sync or mask is not None or supplied is not None
        if not (reads and running.updates and running.mean is not None and running.variance is not None):
            return supplied, None
        return supplied, running._replace(mean=running.mean.clone(), variance=running.variance.clone())

    def _compute(self, norm: Norm, operands: Operands, running: Running) -> Tensor:
        return normalize(norm, operands, running, self)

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

    def _statistics(self) -> tuple[Any, Any, Any]:
        buffers = _private.buffers(self)
        if "running_mean" in buffers and "running_var" in buffers and "num_batches_tracked" in buffers:
            mean = buffers["running_mean"]
            # A checkpoint loaded with assign=True, or FSDP, can narrow them without `_apply`.
            if mean is None or mean.dtype.itemsize >= 4 or not self.training or _is_compiling():
                return mean, buffers["running_var"], buffers["num_batches_tracked"]
            self.widen_statistics()
        return self.running_mean, self.running_var, self.num_batches_tracked


class BatchNorm(Tracking):
    unbiased_running_var = True
    ghost_size: int | None = None
    _renorm: list[float] | None = None
    allow_single = False
    _synchronized = False
    _near_zero = (None, False)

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
        _settings.check_renorm_has_running(renorm, self.track_running_stats)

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

    def _group(self) -> Any:
        """The process group whose ranks form one batch, or None."""
        distributed = torch.distributed
        if not (self._synchronized and self.training and distributed.is_available() and distributed.is_initialized()):
            return None
        group = getattr(self, "process_group", None) or distributed.group.WORLD
        return group if distributed.get_world_size(group) > 1 else None

    def _normalize(self, x: Tensor, activation: str | None, slope: float, residual: Any, mask: Any) -> Tensor:
        self._check_input_dim(x)
        norm, running = self._settings_of_call(activation, slope)
        return self._run(norm, x, residual, mask, running)

    def _settings_of_call(self, activation: str | None, slope: float) -> tuple[Norm, Running]:
        mean, variance, counter = self._statistics()
        if not self.training and mean is not None:
            return Norm("batch", self.eps, activation, slope, True), Running(mean, variance)
        group, renorm, ghost_size = self._group(), self.renorm, self.ghost_size
        options = (self.unbiased_running_var, ghost_size, renorm is not None, self.allow_single)
        norm = Norm("batch", self.eps, activation, slope, False, 1, (), *options, group is not None and not ghost_size)
        if mean is None or not self.track_running_stats:
            return norm, Running(group=group if norm.sync else None)
        momentum = 0.0 if counter is None and self.momentum is None else self.momentum
        return norm, Running(mean, variance, counter, True, momentum, renorm, group)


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
        _private.let_cpu_data_parallel_accept(SyncBatchNorm)
        super().__setstate__(state)

    def __init__(self, *arguments: Any, **options: Any) -> None:
        _private.let_cpu_data_parallel_accept(SyncBatchNorm)
        super().__init__(*arguments, **options)


class InstanceNorm(Tracking):
    def _normalize(self, x: Tensor, activation: str | None, slope: float, residual: Any, mask: Any) -> Tensor:
        self._check_input_dim(x)
        axis = x.dim() - _private.unbatched_rank(self)
        if x.shape[axis] != self.num_features:
            if self.affine:
                raise ValueError(
                    f"expected input's size at dim={axis} to match num_features ({self.num_features}), "
                    f"but got: {x.shape[axis]}."
                )
            warnings.warn(f"input's size at dim={axis} does not match num_features", stacklevel=2)
        mean, variance, _ = self._statistics()
        fixed = self.track_running_stats and not self.training
        # As in PyTorch, no batches are counted, and momentum=None means no update.
        running = Running(mean, variance, None, not fixed and mean is not None, self.momentum or 0.0)
        return self._run(Norm("instance", self.eps, activation, slope, fixed), x, residual, mask, running)

    def _compute(self, norm: Norm, operands: Operands, running: Running) -> Tensor:
        x, weight, bias, residual, mask = operands
        if x.dim() > _private.unbatched_rank(self):
            return normalize(norm, operands, running, self)
        residual, mask = [tensor.unsqueeze(0) if isinstance(tensor, Tensor) else tensor for tensor in (residual, mask)]
        return normalize(norm, Operands(x.unsqueeze(0), weight, bias, residual, mask), running).squeeze(0)


class InstanceNorm1d(InstanceNorm, nn.InstanceNorm1d):
    """`torch.nn.InstanceNorm1d`."""


class InstanceNorm2d(InstanceNorm, nn.InstanceNorm2d):
    """`torch.nn.InstanceNorm2d`. Channels-last input gives channels-last output."""


class InstanceNorm3d(InstanceNorm, nn.InstanceNorm3d):
    """`torch.nn.InstanceNorm3d`. Channels-last input gives channels-last output."""


class GroupNorm(Layer, nn.GroupNorm):
    """`torch.nn.GroupNorm`."""

    def __init__(self, num_groups: int, num_channels: int, *arguments: Any, **options: Any) -> None:
        _settings.check_groups(num_groups, num_channels)
        super().__init__(num_groups, num_channels, *arguments, **options)

    def _normalize(self, x: Tensor, activation: str | None, slope: float, residual: Any, mask: Any) -> Tensor:
        norm = Norm("group", self.eps, activation, slope, False, self.num_groups)
        return self._run(norm, x, residual, mask, NO_RUNNING)


class LayerNorm(Layer, nn.LayerNorm):
    """`torch.nn.LayerNorm`."""

    def _normalize(self, x: Tensor, activation: str | None, slope: float, residual: Any, mask: Any) -> Tensor:
        norm = Norm("layer", self.eps, activation, slope, False, 1, tuple(self.normalized_shape))
        return normalize(norm, Operands(x, *self._affine(), residual, mask), NO_RUNNING, self)


class RMSNorm(Layer, nn.RMSNorm):
    """`torch.nn.RMSNorm`."""

    def forward(self, x: Tensor, **options: Any) -> Tensor:  # type: ignore[override]
        return Layer.forward(self, x, **options)

    def _affine(self) -> tuple[Any, Any]:
        parameters = _private.parameters(self)
        weight = parameters.get("weight")
        return self.weight if weight is None else weight, None

    def _normalize(self, x: Tensor, activation: str | None, slope: float, residual: Any, mask: Any) -> Tensor:
        eps = functional.default_rms_eps(x) if self.eps is None else self.eps
        norm = Norm("rms", eps, activation, slope, False, 1, tuple(self.normalized_shape))
        return normalize(norm, Operands(x, *self._affine(), residual, mask), NO_RUNNING, self)


def _refuse_to_quantize(*arguments: Any) -> None:
    raise RuntimeError(NOT_QUANTIZABLE)


_private.refuse_quantization_fusers(
    {nn.BatchNorm1d: BatchNorm1d, nn.BatchNorm2d: BatchNorm2d, nn.BatchNorm3d: BatchNorm3d}, _refuse_to_quantize
)
