"""Plans as registered operators, which `torch.compile` can place in its graphs.

They change nothing in place: the forward operator returns the new running statistics.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from normkit._core import layout
from normkit._core.call import Call, Gradients, Job, Saved, job_for, saved_by
from normkit._core.settings import Norm
from normkit.torch._compat import private
from normkit.torch._run import plain
from normkit.torch._run.backends import backend_for, sizer
from normkit.torch._run.cache import prepare
from normkit.torch._run.checks import DTYPE_NAMES, real_dtype
from normkit.torch._run.plan import Plan

# Below this many elements, the compiler's own code costs less than a call into Python.
_WORTH_A_CALL = 1 << 17
# The fields of `Norm`. The backward pass must cut the work as the forward pass did, so it gets the same threads.
_SETTINGS = (
    "int threads, str kind, float eps, str? activation, float negative_slope, bool from_running, int groups, "
    "int[] shape, bool unbiased, int? ghost_size, bool allow_single, bool shifts_only, bool centred, "
    "int sets, bool copies_input"
)
_library = torch.library.Library("normkit", "FRAGMENT")
_tags = (torch.Tag.needs_exact_strides, torch.Tag.pt2_compliant_tag)
_library.define(
    "forward(Tensor x, Tensor? weight, Tensor? bias, Tensor? residual, Tensor? mask, Tensor? running_mean, "
    "Tensor? running_var, Tensor? counter, Tensor? renorm, *, bool updates, float? momentum, "
    f"{_SETTINGS}) -> Tensor[]",
    tags=_tags,
)
_library.define(
    "backward(Tensor dy, Tensor x, Tensor? weight, Tensor? bias, Tensor? slope, Tensor? residual, Tensor? mask, "
    "Tensor statistics, "
    f"Tensor bits, *, bool has_bias, bool has_residual, bool has_running, bool renorm, {_SETTINGS}) -> Tensor[]",
    tags=_tags,
)


@private.constant_when_compiled
def _kernel_threads(device: torch.device) -> int:
    return 0 if backend_for(device) is None else torch.get_num_threads()


def _norm(*, threads: int, shape: Sequence[int], **fields: Any) -> Norm:
    return Norm(shape=tuple(shape), **fields)


def _job(call: Call[Tensor]) -> Job:
    """What depends on it here does not depend on the order of axes."""
    view = layout.layout_of(call.norm, call.x.shape, range(call.x.dim()))
    return job_for(call, view, dtype=DTYPE_NAMES[call.x.dtype])


def _prepared(call: Call[Tensor], threads: int) -> Plan:
    plan = prepare(call, threads, insists=True)
    assert plan is not None, "`_operators_serve` admits only calls that have a plan"
    return plan


def _forward_call(*tensors: Any, updates: bool, momentum: float | None, **settings: Any) -> Call[Tensor]:
    *arrays, renorm = tensors
    call = Call(_norm(**settings), *arrays)
    # Only their presence matters, until `_forward` reads the bounds.
    call.updates, call.momentum, call.renorm = updates, momentum, None if renorm is None else (1, 0)
    return call


def _forward(*tensors: Any, **settings: Any) -> list[Tensor]:
    call, bounds = _forward_call(*tensors, **settings), tensors[-1]
    mean, variance, counter = (
        None if t is None else t.clone() for t in (call.running_mean, call.running_var, call.counter)
    )
    renorm = None if bounds is None else tuple(bounds.tolist())
    call = call.replace(running_mean=mean, running_var=variance, counter=counter, renorm=renorm)
    y, statistics, bits = _prepared(call, settings["threads"]).forward(call)
    bits = y.new_empty(0, dtype=torch.uint8) if bits is None else bits
    return [y, statistics, bits, *(t for t in (mean, variance, counter) if t is not None)]


def _forward_shapes(*tensors: Any, **settings: Any) -> list[Tensor]:
    call = _forward_call(*tensors, **settings)
    job, backend = _job(call), sizer(call.x.device)
    sizes = (backend.statistics_bytes(job), backend.bit_bytes(job, settings["threads"]) if job.keeps_bits else 0)
    state = [torch.empty_like(t) for t in (call.running_mean, call.running_var, call.counter) if t is not None]
    return [torch.empty_like(call.x), *(call.x.new_empty(size, dtype=torch.uint8) for size in sizes), *state]


def _backward_call(
    saved: Saved[Tensor], *, has_bias: bool, has_residual: bool, has_running: bool, renorm: bool, **settings: Any
) -> Call[Tensor]:
    """A call with the plan of the forward pass. Stand-ins serve for what was not saved."""
    norm, x = _norm(**settings), saved.x
    assert x is not None

    def stand_in() -> Tensor:
        return x.new_empty(norm.shape or x.shape[1], dtype=real_dtype(x.dtype))

    return Call(
        norm=norm,
        x=x,
        weight=saved.weight,
        bias=stand_in() if has_bias and saved.bias is None else saved.bias,
        residual=x if has_residual else None,
        mask=saved.mask,
        running_mean=stand_in() if has_running else None,
        running_var=stand_in() if has_running else None,
        renorm=(1, 0) if renorm else None,
    )


def _backward(dy: Tensor, *tensors: Any, **settings: Any) -> list[Tensor]:
    saved: Saved[Tensor] = Saved(*tensors)
    call = _backward_call(saved, **settings)
    plan = _prepared(call, settings["threads"])
    job = plan.job
    call.residual = saved.residual
    saved = Saved._make(saved_by(job, call, saved.statistics, saved.bits if job.keeps_bits else None))
    gradients: Gradients[Tensor] = Gradients._make(plan.backward(dy, saved, job.has_weight, job.has_bias, None))
    return [
        t for t in gradients._replace(residual=gradients.residual if job.writes_dresidual else None) if t is not None
    ]


def _backward_shapes(dy: Tensor, *tensors: Any, **settings: Any) -> list[Tensor]:
    call = _backward_call(Saved(*tensors), **settings)
    like = (call.x, call.weight, call.bias, call.x if _job(call).writes_dresidual else None)
    return [torch.empty_like(tensor) for tensor in like if tensor is not None]


def _save(ctx: Any, inputs: tuple[Any, ...], keyword_only_inputs: dict[str, Any], output: list[Tensor]) -> None:
    _, statistics, bits, *_ = output
    call = _forward_call(*inputs, **keyword_only_inputs)
    ctx.job, ctx.settings = _job(call), call.norm._asdict() | {"threads": keyword_only_inputs["threads"]}
    ctx.save_for_backward(*saved_by(ctx.job, call, statistics, bits))
    ctx.mark_non_differentiable(*output[1:])


def _differentiate(ctx: Any, gradients: list[Tensor]) -> tuple[Tensor | None, ...]:
    job, dy = ctx.job, gradients[0]
    traits = {name: getattr(job, name) for name in ("has_bias", "has_residual", "has_running", "renorm")}
    results = iter([*torch.ops.normkit.backward(dy, *ctx.saved_tensors, **traits, **ctx.settings), dy])
    present = (True, job.has_weight, job.has_bias, job.has_residual)
    return tuple(next(results) if given else None for given in present + (False,) * (len(ctx.needs_input_grad) - 4))


_library.impl("forward", _forward, "CompositeExplicitAutograd")
_library.impl("backward", _backward, "CompositeExplicitAutograd")
torch.library.register_fake("normkit::forward", _forward_shapes, lib=_library)
torch.library.register_fake("normkit::backward", _backward_shapes, lib=_library)
torch.library.register_autograd("normkit::forward", _differentiate, setup_context=_save, lib=_library)


def _operators_serve(call: Call[Tensor]) -> bool:
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    norm, x, counter = call.norm, call.x, call.counter
    if private.exporting() or private.transforms_active() or call.group is not None or norm.from_running:
        return False
    if type(x) not in (Tensor, torch.nn.Parameter) or not _kernel_threads(x.device) or x.numel() == 0:
        return False
    if any(t is not None and t.dtype != real_dtype(x.dtype) for t in (call.running_mean, call.running_var)):
        return False
    if counter is not None and (counter.dtype != torch.int64 or counter.numel() != 1 or counter.device != x.device):
        return False
    # Only the operator can tell, at run time, that a checkpoint is repeating a batch.
    return call.updates or not (norm.trailing or statically_known_true(x.numel() < _WORTH_A_CALL))


def normalize(call: Call[Tensor]) -> Tensor:
    if not _operators_serve(call):
        return plain.normalize(call)
    x = call.x.contiguous(memory_format=plain.memory_format(call.x))
    weight, bias = [None if t is None else t.to(real_dtype(x.dtype)).contiguous() for t in (call.weight, call.bias)]
    state = (call.running_mean, call.running_var, call.counter)
    # As a tensor, a schedule for the bounds does not compile again at every step.
    unit = torch.ones((), dtype=torch.float64, device="cpu")
    renorm = None if call.renorm is None else torch.stack([unit * bound for bound in call.renorm])
    norm = call.norm._replace(eps=float(call.norm.eps), negative_slope=float(call.norm.negative_slope))
    y, _, _, *new = torch.ops.normkit.forward(
        *(x, weight, bias, call.residual, call.mask, *state, renorm),
        updates=call.updates,
        momentum=call.momentum,
        threads=_kernel_threads(x.device),
        **norm._asdict(),
    )
    if call.updates:
        for tensor, value in zip([t for t in state if t is not None], new, strict=True):
            tensor.copy_(value)
    return y
