"""The kernels as registered operators, which `torch.compile` can place in its graphs.

They change nothing in place: the forward operator returns the new running statistics.
"""

from typing import Any

import torch
from torch import Tensor

from normkit import _layout, _private, _settings
from normkit._settings import Norm
from normkit.torch import _portable
from normkit.torch._operands import DTYPE_NAMES, NO_RUNNING, Operands, Running, check_mask_values, real_dtype
from normkit.torch._passes import kernels_exist
from normkit.torch._plans import passes_for

# Below this many elements, the compiler's own code costs less than a call into Python.
_WORTH_A_CALL = 1 << 17
_THREAD_PADDING = 4096
_NORM = "str kind, float eps, str? activation, float negative_slope, int[] integers"
_library = torch.library.Library("normkit", "DEF")
_tags = (torch.Tag.needs_exact_strides, torch.Tag.pt2_compliant_tag)
_library.define(
    "forward(Tensor x, Tensor? weight, Tensor? bias, Tensor? residual, Tensor? mask, Tensor? mean, Tensor? variance, "
    f"Tensor? counter, Tensor? renorm, bool updates, float? momentum, {_NORM}) -> Tensor[]",
    tags=_tags,
)
_library.define(
    "backward(Tensor dy, Tensor x, Tensor? weight, Tensor? bias, Tensor? residual, Tensor? mask, Tensor statistics, "
    f"Tensor bits, bool added, bool tracked, {_NORM}) -> Tensor[]",
    tags=_tags,
)


@_private.constant_when_compiled
def _threads() -> int:
    return torch.get_num_threads()


@_private.constant_when_compiled
def _kernels_exist(device: torch.device, dtype: torch.dtype) -> bool:
    return kernels_exist(device, DTYPE_NAMES[dtype])


def _flatten(norm: Norm) -> tuple[Any, ...]:
    flags = [1 if flag else 0 for flag in (norm.unbiased, norm.renorm, norm.allow_single)]
    # The backward pass must cut the work as the forward pass did, whatever the thread count is by then.
    integers = [_threads(), norm.groups, norm.ghost_size or 0, *flags, *norm.shape]
    return norm.kind, float(norm.eps), norm.activation, float(norm.negative_slope), integers


def _unflatten(kind: Any, eps: float, activation: str | None, slope: float, integers: list[int]) -> tuple[Norm, int]:
    threads, groups, ghost_size, unbiased, renorm, allow_single, *shape = integers
    options = (bool(unbiased), ghost_size or None, bool(renorm), bool(allow_single))
    return Norm(kind, eps, activation, slope, False, groups, tuple(shape), *options), threads


def _forward(x: Tensor, weight: Any, bias: Any, residual: Any, mask: Any, *rest: Any) -> list[Tensor]:
    *state, renorm, updates, momentum = rest[:6]
    norm, threads = _unflatten(*rest[6:])
    new = [None if tensor is None else tensor.clone() for tensor in state]
    updates = updates and _private.backward_pass_id() < 0
    running = Running(new[0], new[1], new[2], updates, momentum, None if renorm is None else renorm.tolist())
    operands = Operands(x, weight, bias, residual, mask)
    passes: Any = passes_for(norm, operands, running, threads)
    if mask is not None:
        check_mask_values(mask)
    y, statistics, bits = passes.forward(*passes.arrange(operands), running, _bit_bytes(norm, x, residual))
    return [
        y,
        statistics,
        x.new_empty(0, dtype=torch.uint8) if bits is None else bits,
        *(t for t in new if t is not None),
    ]


def _bit_bytes(norm: Norm, x: Tensor, residual: Tensor | None) -> int:
    keeps_bits = residual is not None and norm.activation in _settings.GATED_ACTIVATIONS
    layout = _layout.layout_of(norm, x.shape, range(x.dim()))
    # A back end may round each row or channel of a block up to a byte, and pad each thread's share.
    return (
        x.numel() // 8 + layout.blocks * (1 if norm.trailing else layout.channels) + _THREAD_PADDING
        if keeps_bits
        else 0
    )


def _forward_shapes(x: Tensor, weight: Any, bias: Any, residual: Any, mask: Any, *rest: Any) -> list[Tensor]:
    norm, _ = _unflatten(*rest[6:])
    layout = _layout.layout_of(norm, x.shape, range(x.dim()))
    job = _layout.make_job(
        norm, layout, ("", "", ""), residual=False, masked=mask is not None, running=rest[0] is not None
    )
    statistics = x.new_empty(job.statistics_shape, dtype=torch.float64)
    bits = x.new_empty(_bit_bytes(norm, x, residual), dtype=torch.uint8)
    return [torch.empty_like(x), statistics, bits, *(torch.empty_like(t) for t in rest[:3] if t is not None)]


def _backward(dy: Tensor, x: Tensor, weight: Any, bias: Any, residual: Any, mask: Any, *rest: Any) -> list[Tensor]:
    statistics, bits, added, tracked = rest[:4]
    norm, threads = _unflatten(*rest[4:])
    stand_in = x.new_empty(x.shape[1], dtype=real_dtype(x.dtype)) if tracked else None
    operands = Operands(x, weight, bias, x if added else None, mask)
    passes: Any = passes_for(norm, operands, Running(stand_in, stand_in) if tracked else NO_RUNNING, threads)
    x, weight, bias, _, mask = passes.arrange(operands)
    saved = (x, weight, bias, residual, mask, statistics, bits if passes.job.keeps_bits else None)
    *gradients, dresidual = passes.backward(dy, saved, weight is not None, bias is not None, None)
    return [tensor for tensor in (*gradients, dresidual if passes.job.writes_dresidual else None) if tensor is not None]


def _backward_shapes(
    dy: Tensor, x: Tensor, weight: Any, bias: Any, residual: Any, mask: Any, *rest: Any
) -> list[Tensor]:
    writes_dresidual = rest[2] and (rest[6] is not None or mask is not None)
    return [torch.empty_like(t) for t in (x, weight, bias, x if writes_dresidual else None) if t is not None]


def _save(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    x, weight, bias, residual, mask, mean = inputs[:6]
    ctx.settings = (residual is not None, mean is not None, *inputs[11:])
    recomputed = inputs[13] is not None and inputs[13] not in _settings.GATED_ACTIVATIONS
    ctx.save_for_backward(x, weight, bias, residual if recomputed else None, mask, output[1], output[2])
    ctx.mark_non_differentiable(*output[1:])


def _differentiate(ctx: Any, gradients: list[Tensor]) -> tuple[Tensor | None, ...]:
    saved, dy = ctx.saved_tensors, gradients[0]
    results = iter([*torch.ops.normkit.backward(dy, *saved, *ctx.settings), dy])
    present = (True, saved[1] is not None, saved[2] is not None, ctx.settings[0])
    return *(next(results) if given else None for given in present), *[None] * 12


_library.impl("forward", _forward, "CompositeExplicitAutograd")
_library.impl("backward", _backward, "CompositeExplicitAutograd")
torch.library.register_fake("normkit::forward", _forward_shapes, lib=_library)
torch.library.register_fake("normkit::backward", _backward_shapes, lib=_library)
torch.library.register_autograd("normkit::forward", _differentiate, setup_context=_save, lib=_library)


def _operators_serve(norm: Norm, operands: Operands, running: Running) -> bool:
    x = operands.x
    if _private.exporting() or _private.transforms_active() or running.group is not None or norm.fixed:
        return False
    if type(x) not in (Tensor, torch.nn.Parameter) or not _kernels_exist(x.device, x.dtype):
        return False
    if running.mean is not None and running.mean.dtype != real_dtype(x.dtype):
        return False
    if x.numel() == 0:
        return False
    # Only the operator can tell, at run time, that a checkpoint is repeating a batch.
    return running.updates or not (norm.trailing or _private.surely(x.numel() < _WORTH_A_CALL))


def normalize(norm: Norm, operands: Operands, running: Running) -> Tensor:
    if not _operators_serve(norm, operands, running):
        return _portable.normalize(norm, operands, running)
    x, weight, bias, residual, mask = operands
    x = x.contiguous(memory_format=_portable.memory_format(x))
    weight, bias = [None if t is None else t.to(real_dtype(x.dtype)).contiguous() for t in (weight, bias)]
    state = running[:3]
    # As a tensor, a schedule for the bounds does not compile again at every step.
    unit = torch.ones((), dtype=torch.float64, device="cpu")
    renorm = None if running.renorm is None else torch.stack([unit * bound for bound in running.renorm])
    y, _, _, *new = torch.ops.normkit.forward(
        x, weight, bias, residual, mask, *state, renorm, running.updates, running.momentum, *_flatten(norm)
    )
    if running.updates:
        for tensor, value in zip([t for t in state if t is not None], new, strict=True):
            tensor.copy_(value)
    return y
