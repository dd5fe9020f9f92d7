"""Modulation and PReLU's slope, as parameters for the kernels or in plain operations. See `_core/modulation.py`."""

import torch
from torch import Tensor

from normkit._core import modulation
from normkit._core.activations import DEFAULT_SLOPE
from normkit._core.call import Call, Modulation
from normkit._core.settings import check_activation
from normkit.torch._compat import private
from normkit.torch._run import plain
from normkit.torch._run.checks import check_companion, check_residual, check_state, real_dtype

_NONE: Modulation[Tensor] = Modulation(None, None)


def take(call: Call[Tensor], scale: Tensor | None, shift: Tensor | None) -> None:
    """Gives a call these arguments of a layer or function, and moves a learned slope out of its settings."""
    if call.norm.activation == "prelu" and isinstance(call.norm.negative_slope, Tensor):
        call.slope, call.norm = call.norm.negative_slope, call.norm._replace(negative_slope=DEFAULT_SLOPE)
    if scale is not None:
        check_companion("scale", scale, call.x)
        # In 16 bits, 1 + scale would lose the scale's digits. Widening one of x's size would cost more than the norm.
        scale = (scale if scale.numel() == call.x.numel() else scale.to(real_dtype(call.x.dtype))) + 1
    if scale is not None or shift is not None:
        call.modulation = Modulation(scale, shift)


def check(call: Call[Tensor]) -> None:
    """All that could fail after the norm has changed its state."""
    x, (factor, shift) = call.x, call.modulation or _NONE
    for name, tensor in (("scale", factor), ("shift", shift), ("negative_slope", call.slope)):
        if tensor is not None:
            check_companion(name, tensor, x)
    check_activation(call.norm.activation, call.norm.negative_slope, has_slope=call.slope is not None)
    if call.modulation is not None:
        modulation.check_modulation(x.shape, scale=factor, shift=shift)
    if call.slope is not None:
        modulation.check_slope(x.shape, call.slope.shape)
    if call.residual is not None:
        check_residual(x, call.residual)


def in_parameters(call: Call[Tensor]) -> Call[Tensor] | None:
    """The same call, with sets of parameters in place of its modulation. None if kernels cannot run it at once."""
    if call.modulation is None and call.slope is None:
        return call
    norm, x, (factor, shift) = call.norm, call.x, call.modulation or _NONE
    slope = None if call.slope is None else modulation.along_channels(call.slope, x.dim())
    given = [tensor for tensor in (factor, shift, slope) if tensor is not None]
    check_state(norm, x, {"weight": call.weight, "bias": call.bias})
    sets = modulation.sets_for(norm, x.shape, [tensor.shape for tensor in given], slope is not None)
    if sets is None or not private.have_storage(x, *given):
        return None
    gamma, beta = call.weight, call.bias
    if call.modulation is not None:
        if not norm.trailing:
            gamma, beta = [None if t is None else modulation.along_channels(t, x.dim()) for t in (gamma, beta)]
        if factor is not None and (gamma is not None or beta is not None) and factor.numel() < x.numel():
            factor = factor.to(real_dtype(x.dtype))
        gamma, beta = modulation.modulated(gamma, beta, Modulation(factor, shift))
    elif slope is not None and not norm.trailing:
        return call.replace(slope=_stored(slope, sets, x))
    gamma, beta, slope = [None if t is None else _stored(t, sets, x) for t in (gamma, beta, slope)]
    # Sets follow the order of the axes.
    x = x.contiguous() if norm.trailing and sets.number > 1 else x
    return call.replace(
        norm=norm._replace(sets=sets.number), x=x, weight=gamma, bias=beta, slope=slope, modulation=None
    )


def _stored(values: Tensor, sets: modulation.Sets, x: Tensor) -> Tensor:
    if values.dtype is not x.dtype:
        values = values.to(real_dtype(x.dtype))
    if values.numel() != torch.Size(sets.stored).numel():
        values = values.expand(sets.spread)
    return values.reshape(sets.stored)


def scaling(z: Tensor, activation: str | None, negative_slope: float) -> Call[Tensor]:
    """A call that leaves z as it is, but for what is added to the call: a norm's last steps on their own."""
    mean = z.new_zeros(z.shape[1], dtype=real_dtype(z.dtype))
    return Call(modulation.scaling(activation, negative_slope), z, running_mean=mean, running_var=mean + 1)


def after_norm(call: Call[Tensor], z: Tensor) -> Call[Tensor]:
    rest = scaling(z, call.norm.activation, call.norm.negative_slope)
    return rest.replace(residual=call.residual, mask=call.mask, modulation=call.modulation, slope=call.slope)


def in_plain_operations(call: Call[Tensor], z: Tensor) -> Tensor:
    """All that follows the norm, whose output is z."""
    (factor, shift), mask = call.modulation or _NONE, plain.with_channel_axis(call.mask, z)
    dtype = z.dtype if call.residual is None else torch.promote_types(z.dtype, call.residual.dtype)
    z = z.to(real_dtype(z.dtype))
    z = z if factor is None else z * factor
    slope = None if call.slope is None else modulation.along_channels(call.slope, z.dim())
    return plain.finish(call.norm, z if shift is None else z + shift, call.residual, mask, slope).to(dtype)
