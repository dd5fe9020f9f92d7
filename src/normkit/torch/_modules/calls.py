"""A layer's attributes as a call. Each call is described anew, and nothing of it is kept."""

import operator
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from normkit._core import settings
from normkit._core.call import Call
from normkit._core.settings import Kind, Norm
from normkit.torch import functional
from normkit.torch._compat import language, private
from normkit.torch._modules import decisions, half
from normkit.torch._run import checkpointing, modulation
from normkit.torch._run.checks import as_number
from normkit.torch._run.dispatch import normalize

# A module with the attributes of PyTorch's layer, and with those of its `Family`. No one class has them all.
type NormLayer = Any

BATCH_OPTIONS = {"unbiased_running_var": True, "ghost_size": None, "renorm": None, "allow_single": False}
NORM_SETTINGS = ("training", "eps", "momentum", "track_running_stats", "num_groups", "normalized_shape")
CONVERSION = "_normkit"  # the attribute that marks a converted module
RECOMPUTED = "_normkit_recomputed"  # and a norm under `low_memory`, for the compiler
_is_compiling = torch.compiler.is_compiling


def _state(layer: NormLayer, x: Tensor) -> private.State:
    state = weight, bias, mean, variance, counter = private.state_for(layer, x)
    if mean is None or variance is None or mean.dtype.itemsize >= 4:
        return state
    if CONVERSION in layer.__dict__:
        return weight, bias, *half.for_call(layer, mean, variance), counter
    # A checkpoint loaded with assign=True, or FSDP, can narrow them without `_apply`.
    if layer.training and not _is_compiling():
        half.widen(layer, mean, variance)
    return private.state_for(layer, x)


def sync_group(layer: NormLayer) -> ProcessGroup | None:
    """The process group whose ranks form one batch, or None."""
    distributed = torch.distributed
    if not (layer._synchronized and layer.training and distributed.is_available() and distributed.is_initialized()):
        return None
    group = getattr(layer, "process_group", None) or distributed.group.WORLD
    return group if distributed.get_world_size(group) > 1 else None


def _batch(layer: NormLayer, x: Tensor, activation: str | None, slope: float) -> Call[Tensor]:
    weight, bias, mean, variance, counter = _state(layer, x)
    if not layer.training and mean is not None:
        norm = Norm("batch", as_number(layer.eps), activation, slope, from_running=True)
        return Call(norm, x, weight, bias, running_mean=mean, running_var=variance)
    norm = Norm("batch", as_number(layer.eps), activation, slope)
    if layer.ghost_size is not None or layer.allow_single or not layer.unbiased_running_var:
        norm = norm._replace(
            unbiased=layer.unbiased_running_var, ghost_size=layer.ghost_size, allow_single=layer.allow_single
        )
    call = Call(norm, x, weight, bias)
    if mean is not None and layer.track_running_stats:
        call.running_mean, call.running_var, call.counter, call.updates = mean, variance, counter, True
        call.momentum = as_number(layer.momentum if counter is not None else layer.momentum or 0.0)
    elif layer.training and layer.track_running_stats:
        call.counter = counter  # PyTorch counts on where a program has taken the statistics away
    if (bounds := layer.renorm) is not None:
        if not _is_compiling():
            settings.check_renorm(bounds)
        call.renorm = bounds[0], bounds[1]
    if layer._synchronized and (call.updates or not norm.ghost_size):
        call.group = sync_group(layer)
    return call


def _instance(layer: NormLayer, x: Tensor, activation: str | None, slope: float) -> Call[Tensor]:
    weight, bias, mean, variance, counter = _state(layer, x)
    axis = int(not private.is_one_sample(layer, x))
    if x.shape[axis] != layer.num_features:
        if layer.affine:
            raise ValueError(
                f"expected input's size at dim={axis} to match num_features ({layer.num_features}), "
                f"but got: {x.shape[axis]}."
            )
        warnings.warn(f"input's size at dim={axis} does not match num_features", stacklevel=2)
    from_running = layer.track_running_stats and not layer.training
    norm = Norm("instance", as_number(layer.eps), activation, slope, from_running=from_running)
    call = Call(norm, x, weight, bias, running_mean=mean, running_var=variance)
    call.updates, call.momentum = mean is not None and not norm.from_running, as_number(layer.momentum or 0.0)
    # In PyTorch, and so in a converted layer, no batches are counted and momentum=None means no update.
    if call.updates and layer.momentum is None and CONVERSION not in layer.__dict__:
        call.counter, call.momentum = counter, None
    return call


def _group(layer: NormLayer, x: Tensor, activation: str | None, slope: float) -> Call[Tensor]:
    norm = Norm("group", as_number(layer.eps), activation, slope, groups=operator.index(layer.num_groups))
    return Call(norm, x, *private.weight_and_bias(layer))


def _layer(layer: NormLayer, x: Tensor, activation: str | None, slope: float) -> Call[Tensor]:
    norm = Norm("layer", as_number(layer.eps), activation, slope, shape=tuple(layer.normalized_shape))
    return Call(norm, x, *private.weight_and_bias(layer))


def _rms(layer: NormLayer, x: Tensor, activation: str | None, slope: float) -> Call[Tensor]:
    eps = functional.default_rms_eps(x) if layer.eps is None else as_number(layer.eps)
    norm = Norm("rms", eps, activation, slope, shape=tuple(layer.normalized_shape))
    return Call(norm, x, private.weight_and_bias(layer, has_bias=False)[0])


class Family(NamedTuple):
    kind: Kind
    stock: type[nn.Module]  # PyTorch's class, whose forward this stands for
    describe: Callable[[NormLayer, Tensor, str | None, float], Call[Tensor]]  # (layer, x, activation, slope)
    attributes: dict[str, object]  # that a layer has beyond PyTorch's, with their defaults


# `masked` sets the first. The tools that watch a layer set the second, a function of the call.
_TOOLS: dict[str, object] = {"_mask_for": None, "_stand_in": None}
_TRACKING = _TOOLS | {half.PRECISE: None}
BATCH = Family("batch", private.BatchNormBase, _batch, _TRACKING | BATCH_OPTIONS | {"_synchronized": False})
SYNCHRONIZED = Family("batch", nn.SyncBatchNorm, _batch, BATCH.attributes | {"_synchronized": True})
INSTANCE = Family("instance", private.InstanceNormBase, _instance, _TRACKING)
GROUP = Family("group", nn.GroupNorm, _group, _TOOLS)
LAYER = Family("layer", nn.LayerNorm, _layer, {})
RMS = Family("rms", nn.RMSNorm, _rms, {})
FAMILIES = (SYNCHRONIZED, BATCH, INSTANCE, GROUP, LAYER, RMS)


def family_of(module: nn.Module) -> Family | None:
    """None unless normkit runs this layer."""
    conversion = module.__dict__.get(CONVERSION)
    family = None if conversion is None else conversion.family
    return family or getattr(type(module), "_normkit_family", None)


@private.constant_when_compiled
def has_own_forward(kind: Any) -> bool:
    return not language.home_of(kind.forward).startswith(("torch.nn.", "normkit.torch."))


def kind_of(module: nn.Module) -> Kind | None:
    family = family_of(module)
    return None if family is None else family.kind


def run(layer: NormLayer, call: Call[Tensor]) -> Tensor:
    kind, call.recomputes = call.norm.kind, RECOMPUTED in layer.__dict__
    if kind == "layer" or kind == "rms":
        return normalize(call)
    if call.counter is not None and call.running_mean is None:
        y = run(layer, call.replace(counter=None))
        call.counter.add_(int(_is_compiling() or private.backward_pass_id() < 0))
        return y
    if not _is_compiling() and checkpointing.may_be_repeated():
        return _run_repeatably(layer, call)
    if layer._mask_for is None and layer._stand_in is None and kind != "instance":
        return normalize(call)
    return _run_masked(layer, call, _supplied_mask(layer, call))


def add_norm(layer: NormLayer, x: Tensor, shortcut: Tensor, **fused: Any) -> tuple[Tensor, Tensor]:
    """Hooks, and a subclass's own forward, must see the sum."""
    family = family_of(layer)
    assert family is not None
    if has_own_forward(type(layer)) or not (isinstance(x, Tensor) and private.is_plain_call(layer)):
        return layer(total := x + shortcut, **fused), total
    call = family.describe(layer, x, None, 0.0)
    if not fused and isinstance(shortcut, Tensor):
        call.shortcut = shortcut
        return decisions.run(layer, call, run), call.total  # type: ignore[return-value]
    if family is RMS:
        return functional.add_rms_norm(x, shortcut, call.norm.shape, call.weight, call.norm.eps, **fused)
    return functional.add_layer_norm(x, shortcut, call.norm.shape, call.weight, call.bias, call.norm.eps, **fused)


def _supplied_mask(layer: NormLayer, call: Call[Tensor]) -> Tensor | None:
    return layer._mask_for(call.x) if call.mask is None and layer._mask_for is not None else None


def _normalize(layer: NormLayer, call: Call[Tensor]) -> Tensor:
    if layer._stand_in is not None:
        return layer._stand_in(call)
    if call.norm.kind != "instance" or not private.is_one_sample(layer, call.x):
        return normalize(call)
    if call.slope is not None and call.slope.numel() > 1:
        raise ValueError("PReLU's channels are on axis 1, so a slope for each needs an input with a batch axis")
    residual, mask = [t.unsqueeze(0) if isinstance(t, Tensor) else t for t in (call.residual, call.mask)]
    return normalize(call.replace(x=call.x.unsqueeze(0), residual=residual, mask=mask)).squeeze(0)


def _run_masked(layer: NormLayer, call: Call[Tensor], supplied: Tensor | None) -> Tensor:
    if supplied is None:
        return _normalize(layer, call)
    if (call.residual is None and call.modulation is None) or CONVERSION not in layer.__dict__:
        return _normalize(layer, call.replace(mask=supplied))
    # The model's own arithmetic knows of no mask, and fusing it must not change its result.
    alone = call.replace(norm=call.norm._replace(activation=None), residual=None, modulation=None, slope=None)
    return modulation.in_plain_operations(call, _normalize(layer, alone.replace(mask=supplied)))


def _run_repeatably(layer: NormLayer, call: Call[Tensor]) -> Tensor:
    """A checkpoint's repeat sees the supplied mask of its first run, and the running statistics that it read."""

    def first_run() -> tuple[Tensor | None, dict[str, object]]:
        supplied = _supplied_mask(layer, call)
        options = (call.renorm, call.group, call.mask, supplied)
        reads = call.norm.allow_single or any(option is not None for option in options)
        if not (reads and call.updates and call.running_mean is not None and call.running_var is not None):
            return supplied, {}
        mean, variance = call.running_mean.detach().clone(), call.running_var.detach().clone()
        return supplied, {"running_mean": mean, "running_var": variance, "renorm": call.renorm}

    supplied, before = checkpointing.remembered(layer, first_run)
    return _run_masked(layer, call.replace(**before) if private.backward_pass_id() >= 0 else call, supplied)
