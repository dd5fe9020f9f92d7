"""Runs a converted layer so that its caller sees what PyTorch's layer would give, and may do all that it allows."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeGuard

import torch
from torch import Tensor, nn

from normkit._core.activations import DEFAULT_SLOPE, is_gated
from normkit._core.call import Call, Modulation
from normkit.torch._compat import private, sizes
from normkit.torch._modules import calls, decisions, half, interception, strides
from normkit.torch._modules.calls import BATCH_OPTIONS, CONVERSION, NormLayer
from normkit.torch._run import modulation, plain
from normkit.torch._run.checks import check_call
from normkit.torch._run.dispatch import normalize
from normkit.torch._run.views import as_no_view

ORDINARY_WEIGHTS = (nn.Parameter, Tensor, type(None), nn.UninitializedParameter)
_is_compiling, _grad_enabled, _STRIDED = torch.compiler.is_compiling, torch.is_grad_enabled, torch.strided
_in_dynamo = torch.compiler.is_dynamo_compiling


class Activation(NamedTuple):
    name: str | None = None
    negative_slope: float = DEFAULT_SLOPE
    slope: Tensor | None = None  # PReLU's


class Following:
    """The steps of a model's own code that are fused with a norm."""

    activation = Activation()
    residual: Tensor | None = None
    modulation: Modulation[Tensor] | None = None
    shortcut: Tensor | None = None  # added before the norm
    call: Call[Tensor] | None = None  # which has all these, and leaves that sum

    def modulate(self, factor: Tensor | None = None, shift: Tensor | None = None) -> None:
        self.modulation = Modulation(factor if self.modulation is None else self.modulation.factor, shift)

    def tensors(self) -> tuple[Tensor | None, ...]:
        return self.residual, self.shortcut, *(self.modulation or ())

    def attach(self, call: Call[Tensor]) -> None:
        """To a call that has the activation already."""
        call.residual, call.modulation, call.slope = self.residual, self.modulation, self.activation.slope
        call.shortcut, self.call = self.shortcut, call

    def total(self) -> Any:
        return self.call and self.call.total

    def forget(self) -> None:
        """A variable may hold this long after it has run."""
        self.residual = self.modulation = self.shortcut = self.call = None

    def viewed(self, view: Callable[[Tensor], Tensor]) -> "Following":
        """The activation, and the residual as a view of the input sees it."""
        other = Following()
        other.activation, other.residual = self.activation, None if self.residual is None else view(self.residual)
        return other


def is_ordinary(x: object) -> TypeGuard[Tensor]:
    """Anything else runs code of its own, has no strides, or is for PyTorch alone."""
    if type(x) is not Tensor or x.layout is not _STRIDED or x.is_nested or x.is_quantized or x.is_complex():
        return False
    return not (_in_dynamo() and sizes.has_unknown_size(x))


def _any_gradient(*tensors: object) -> bool:
    return any([isinstance(tensor, Tensor) and tensor.requires_grad for tensor in tensors])  # noqa: C419


def unshare(call: Call[Tensor], saves_x: bool, saves_weight: bool, saves_bias: bool) -> None:
    """The program may overwrite whatever PyTorch's operators do not save, so the backward pass gets copies of that.

    The arguments say what they save where the norm's own output needs a gradient.
    """
    norm, x, weight, bias, residual = call.norm, call.x, call.weight, call.bias, call.residual
    if not (x.requires_grad or _any_gradient(weight, bias, call.shortcut)):
        if not _any_gradient(residual, call.slope, *(call.modulation or ())):
            return
        saves_x = saves_weight = saves_bias = False
        if call.modulation is not None:
            call.modulation = Modulation(*[None if t is None else t.clone() for t in call.modulation])
    if not saves_x and call.shortcut is None:
        if norm.trailing and x.shape[-1] > 1:
            call.norm = norm._replace(copies_input=True)
        else:
            call.x = x.clone()
    if not saves_weight and weight is not None:
        call.weight = weight.clone()
    recomputes = norm.activation is not None and (residual is None or not is_gated(norm.activation))
    if recomputes and isinstance(residual, Tensor):
        call.residual = residual.clone()
    if call.modulation is not None and recomputes and call.modulation.shift is not None:
        call.modulation = call.modulation._replace(shift=call.modulation.shift.clone())
    if bias is not None and not saves_bias:
        if call.modulation is not None:
            call.bias = bias.clone()
        else:
            call.copies_bias = recomputes


def run(layer: NormLayer | None, call: Call[Tensor]) -> Tensor:
    """For an ordinary x."""
    x, kind, compiling = call.x, call.norm.kind, _is_compiling()
    wanted, given = strides.of_output(kind, x, compiling), x.stride()
    if not wanted.known and call.modulation is None and call.slope is None and call.shortcut is None:
        check_call(call)
        return plain.with_operator(call)
    if wanted.strides != given:
        if kind == "batch" and not (x.is_cpu or compiling or private.takes_cudnn(call)):
            wanted = strides.preserved(x)
        call.x = strides.arranged(x, wanted)
    if _grad_enabled() and not compiling:
        # RMSNorm is a chain of operators, which may save x widened or normalized. InstanceNorm saves gamma repeated.
        chain = kind == "rms" and not private.fuses_rms_norm(x, call.weight)
        saves_x = not chain or (x.requires_grad and x.itemsize > 2) or not x.permute(wanted.order).is_contiguous()
        unshare(
            call,
            saves_x,
            saves_weight=kind != "instance" and (not chain or x.requires_grad),
            saves_bias=kind == "layer",
        )
    y = normalize(call) if layer is None else _run_layer(layer, call)
    return y if y.stride() == wanted.strides else as_no_view(strides.arranged(y, wanted))


def _run_ordinary(layer: NormLayer, call: Call[Tensor]) -> Tensor:
    # `run` would make this copy too, but then the call could not go straight to its plan.
    if call.norm.kind == "layer" and not call.x.is_contiguous():
        call.x = call.x.contiguous()
    return decisions.run(layer, call, run)


def _needs_normkit(layer: NormLayer) -> bool:
    """Whether PyTorch's own forward would compute something else, or nothing."""
    state = layer.__dict__
    if state.get("_mask_for") is not None or state.get("_stand_in") is not None or state.get("_synchronized"):
        return True
    mean, weight = getattr(layer, "running_mean", None), private.stored_weight(layer)
    widened = mean is not None and weight is not None and mean.dtype != weight.dtype
    return widened or any([state.get(name, usual) != usual for name, usual in BATCH_OPTIONS.items()])  # noqa: C419


@private.only_inlined(callees_too=True)
def forward(
    layer: NormLayer,
    input: Tensor,
    *,
    activation: str | None = None,
    negative_slope: Any = DEFAULT_SLOPE,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    residual: Tensor | None = None,
    mask: Tensor | None = None,
) -> Tensor:
    family = layer.__dict__[CONVERSION].family
    ordinary = is_ordinary(input) or type(input) is nn.Parameter
    ordinary = ordinary and type(private.stored_weight(layer)) in ORDINARY_WEIGHTS
    if not ordinary or private.recording() or interception.OF_NORMS.are_intercepted():
        # Tracers, quantizers and tensor subclasses know PyTorch's functions by name.
        alone = activation is None and residual is None and mask is None and scale is None and shift is None
        if not isinstance(input, Tensor) or (alone and not _needs_normkit(layer)):
            return family.stock.forward(layer, input)
        ordinary = ordinary and not private.recording()
    call = family.describe(layer, input, activation, negative_slope)
    call.residual, call.mask = residual, mask
    if scale is not None or shift is not None or activation == "prelu":
        modulation.take(call, scale, shift)
    return _run_ordinary(layer, call) if ordinary else _run_layer(layer, call)


def run_layer(layer: NormLayer, x: Tensor, following: Following) -> Tensor:
    """A converted layer, for an ordinary x."""
    name, negative_slope, _ = following.activation
    call = layer.__dict__[CONVERSION].family.describe(layer, x, name, negative_slope)
    following.attach(call)
    return _run_ordinary(layer, call)


def run_own_layer(layer: NormLayer, x: Tensor, following: Following) -> Tensor:
    """One of normkit's classes, which keeps its own strides."""
    name, negative_slope, _ = following.activation
    call = layer._normkit_family.describe(layer, x, name, negative_slope)
    following.attach(call)
    return decisions.run(layer, call, calls.run)


def _run_layer(layer: NormLayer, call: Call[Tensor]) -> Tensor:
    y = calls.run(layer, call)
    if call.updates:
        half.publish(layer, call)
    return y
