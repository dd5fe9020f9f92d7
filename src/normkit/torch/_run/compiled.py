"""Plans as registered operators, which `torch.compile` can place in its graphs.

They change nothing in place: the forward operator returns the new running statistics.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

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
_library.define(
    "track(Tensor x, Tensor? statistics, Tensor? running_mean, Tensor? running_var, Tensor? counter, *, "
    f"float? momentum, {_SETTINGS}) -> Tensor[]",
    tags=_tags,
)
_library.define(
    f"repeat(Tensor x, Tensor? weight, Tensor? bias, Tensor statistics, *, {_SETTINGS}) -> Tensor", tags=_tags
)


@private.constant_when_compiled
def kernel_threads(device: torch.device) -> int:
    return 0 if backend_for(device) is None else torch.get_num_threads()


def _norm(*, threads: int, shape: Sequence[int], **fields: Any) -> Norm:
    return Norm(shape=tuple(shape), **fields)


def job_of(call: Call[Tensor]) -> Job:
    """What depends on it here does not depend on the order of axes."""
    view = layout.layout_of(call.norm, call.x.shape, range(call.x.dim()))
    return job_for(call, view, dtype=DTYPE_NAMES[call.x.dtype])


def _prepared(call: Call[Tensor], threads: int) -> Plan:
    plan = prepare(call, threads, insists=True)
    assert plan is not None, "`_operators_serve` admits only calls that have a plan"
    return plan


def _state_of(call: Call[Tensor]) -> list[Tensor]:
    return [t for t in (call.running_mean, call.running_var, call.counter) if t is not None]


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
    return [y, statistics, bits, *_state_of(call)]


def _forward_shapes(*tensors: Any, **settings: Any) -> list[Tensor]:
    call = _forward_call(*tensors, **settings)
    job, backend = job_of(call), sizer(call.x.device)
    sizes = (backend.statistics_bytes(job), backend.bit_bytes(job, settings["threads"]) if job.keeps_bits else 0)
    state = map(torch.empty_like, _state_of(call))
    return [torch.empty_like(call.x), *(call.x.new_empty(size, dtype=torch.uint8) for size in sizes), *state]


def _tracking_call(x: Tensor, *state: Tensor | None, momentum: float | None, **settings: Any) -> Call[Tensor]:
    mean, variance, counter = [None if t is None else t.clone() for t in state]
    call = Call(_norm(**settings), x, running_mean=mean, running_var=variance, counter=counter)
    call.updates, call.momentum = mean is not None, momentum
    return call


def _track(x: Tensor, statistics: Tensor | None, *state: Tensor | None, **settings: Any) -> list[Tensor]:
    """x's statistics unless they are given, and the new state."""
    call = _tracking_call(x, *state, **settings)
    plan = _prepared(call, settings["threads"])
    found = plan.track(call, None if statistics is None else statistics[: plan.job.statistics_bytes])
    return [found] * (statistics is None) + _state_of(call)


def _track_shapes(x: Tensor, statistics: Tensor | None, *state: Tensor | None, **settings: Any) -> list[Tensor]:
    call = _tracking_call(x, *state, **settings)
    found = x.new_empty(sizer(x.device).statistics_bytes(job_of(call)), dtype=torch.uint8)
    return [found] * (statistics is None) + _state_of(call)


def _repeat(x: Tensor, weight: Tensor | None, bias: Tensor | None, statistics: Tensor, **settings: Any) -> Tensor:
    plan = _prepared(call := Call(_norm(**settings), x, weight, bias), settings["threads"])
    return plan.repeat(call, plan.saved_spec("statistics").restored(statistics), call.x)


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
    like = (call.x, call.weight, call.bias, call.x if job_of(call).writes_dresidual else None)
    return [torch.empty_like(tensor) for tensor in like if tensor is not None]


def _keep(ctx: Any, call: Call[Tensor], statistics: Tensor, bits: Tensor, threads: int) -> None:
    ctx.job, ctx.settings = job_of(call), call.norm._asdict() | {"threads": threads}
    ctx.save_for_backward(*saved_by(ctx.job, call, statistics, bits))


def _save(ctx: Any, inputs: tuple[Any, ...], keyword_only_inputs: dict[str, Any], output: list[Tensor]) -> None:
    _, statistics, bits, *_ = output
    _keep(ctx, _forward_call(*inputs, **keyword_only_inputs), statistics, bits, keyword_only_inputs["threads"])
    ctx.mark_non_differentiable(*output[1:])


def _save_repeat(ctx: Any, inputs: tuple[Any, ...], keyword_only_inputs: dict[str, Any], output: Tensor) -> None:
    call, statistics = Call(_norm(**keyword_only_inputs), *inputs[:3]), inputs[3]
    _keep(ctx, call, statistics, statistics[:0], keyword_only_inputs["threads"])


def _differentiate(ctx: Any, gradients: list[Tensor] | Tensor) -> tuple[Tensor | None, ...]:
    job, dy = ctx.job, gradients if isinstance(gradients, Tensor) else gradients[0]
    traits = {name: getattr(job, name) for name in ("has_bias", "has_residual", "has_running", "renorm")}
    results = iter([*torch.ops.normkit.backward(dy, *ctx.saved_tensors, **traits, **ctx.settings), dy])
    present = (True, job.has_weight, job.has_bias, job.has_residual)
    return tuple(next(results) if given else None for given in present + (False,) * (len(ctx.needs_input_grad) - 4))


for _name, _run, _shapes in (
    ("forward", _forward, _forward_shapes),
    ("backward", _backward, _backward_shapes),
    ("track", _track, _track_shapes),
    ("repeat", _repeat, lambda x, *others, **settings: torch.empty_like(x)),
):
    _library.impl(_name, _run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"normkit::{_name}", _shapes, lib=_library)
torch.library.register_autograd("normkit::forward", _differentiate, setup_context=_save, lib=_library)
torch.library.register_autograd("normkit::repeat", _differentiate, setup_context=_save_repeat, lib=_library)


def is_worth_a_call(x: Tensor) -> bool:
    return private.usual_size(x.numel()) >= _WORTH_A_CALL


def _operators_serve(call: Call[Tensor]) -> bool:
    norm, x, counter = call.norm, call.x, call.counter
    if private.exporting() or private.transforms_active() or call.group is not None or norm.from_running:
        return False
    if type(x) not in (Tensor, torch.nn.Parameter) or not kernel_threads(x.device) or x.numel() == 0:
        return False
    if any(t is not None and t.dtype != real_dtype(x.dtype) for t in (call.running_mean, call.running_var)):
        return False
    if counter is not None and (counter.dtype != torch.int64 or counter.numel() != 1 or counter.device != x.device):
        return False
    # Only the operator can tell, at run time, that a checkpoint is repeating a batch.
    return call.updates or (not norm.trailing and is_worth_a_call(x))


def _settings_of(call: Call[Tensor]) -> dict[str, Any]:
    norm = call.norm
    numbers = {"eps": float(norm.eps), "negative_slope": float(norm.negative_slope)}
    return {"threads": kernel_threads(call.x.device), **norm._asdict(), **numbers}


def _store(call: Call[Tensor], new: Sequence[Tensor]) -> None:
    for tensor, value in zip(_state_of(call), new, strict=True):
        tensor.copy_(value)


def _tracked(call: Call[Tensor], statistics: Tensor | None, *state: Tensor | None) -> list[Tensor]:
    settings = {**_settings_of(call), "activation": None}
    return torch.ops.normkit.track(call.x.detach(), statistics, *state, momentum=call.momentum, **settings)


def track(call: Call[Tensor], statistics: Tensor) -> None:
    """The running update, apart from all that a checkpoint may repeat: that would save the old state."""
    if call.updates:
        _store(call, _tracked(call, statistics, call.running_mean, call.running_var, call.counter))


def recomputed(function: Callable[..., Any], *arguments: object) -> Any:
    """The compiler saves nothing that a checkpoint has made, so not its output either."""
    if not torch.is_grad_enabled() or private.exporting() or private.transforms_active():
        return function(*arguments)
    return checkpoint(function, *arguments, use_reentrant=False, preserve_rng_state=False)


def normalize(call: Call[Tensor]) -> Tensor:
    # The output must follow from x, its statistics and the parameters alone, as running statistics move on.
    reads_state = call.renorm is not None or call.norm.allow_single or call.mask is not None
    recomputes = call.recomputes and call.residual is None and not reads_state and torch.is_grad_enabled()
    if not _operators_serve(call):
        is_pure = recomputes and not call.updates and call.group is None
        return recomputed(lambda: plain.normalize(call)) if is_pure else plain.normalize(call)
    call.x = call.x.contiguous(memory_format=plain.memory_format(call.x))
    x, settings = call.x, _settings_of(call)
    weight, bias = [None if t is None else t.to(real_dtype(x.dtype)).contiguous() for t in (call.weight, call.bias)]
    if recomputes and x.numel() > x.shape[0] * x.shape[1]:  # or statistics may be rows, which take a single pass
        (statistics,) = _tracked(call, None, None, None, None)
        track(call, statistics)
        return recomputed(lambda: torch.ops.normkit.repeat(x, weight, bias, statistics, **settings))
    # As a tensor, a schedule for the bounds does not compile again at every step.
    unit = torch.ones((), dtype=torch.float64, device="cpu")
    renorm = None if call.renorm is None else torch.stack([unit * bound for bound in call.renorm])
    state = (call.running_mean, call.running_var, call.counter) if reads_state else (None, None, None)
    updates = call.updates and reads_state
    y, statistics, _, *new = torch.ops.normkit.forward(
        x, weight, bias, call.residual, call.mask, *state, renorm,
        updates=updates, momentum=call.momentum if updates else 0.0, **settings,
    )  # fmt: skip
    if updates:
        _store(call, new)
    else:
        track(call, statistics)
    return y
