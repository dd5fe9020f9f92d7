"""A call as a layer or function describes it, and the job that a back end makes of it."""

import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from normkit._core.activations import ACTIVATIONS
from normkit._core.layout import Layout
from normkit._core.settings import Norm


class Modulation[Array](NamedTuple):
    """Either may be None. Both broadcast against x."""

    factor: Array | None  # 1 + scale
    shift: Array | None


@dataclass
class Call[Array]:
    """activation((norm(x + shortcut) * weight + bias) * factor + shift + residual), where `mask` is True."""

    norm: Norm
    x: Array
    weight: Array | None = None
    bias: Array | None = None
    residual: Array | None = None
    mask: Array | None = None
    running_mean: Array | None = None
    running_var: Array | None = None
    counter: Array | None = None
    slope: Array | None = None  # PReLU's. A back end is given it in gamma's shape
    shortcut: Array | None = None
    total: Array | None = None  # where a back end writes x + shortcut, or x's copy. The plan sets it
    modulation: Modulation[Array] | None = None  # which no back end sees: it goes into sets of gamma and beta
    # What may change from step to step without a new plan.
    updates: bool = False  # the running statistics and the counter
    momentum: float | None = 0.0  # None: the plain average of all batches, which needs the counter
    renorm: tuple[float, float] | None = None  # r_max and d_max
    copies_bias: bool = False  # for the backward pass, as the caller may overwrite it
    bias_copy: Array | None = None  # where a back end that `copies_bias` writes it
    group: Any = None  # of `torch.distributed`: the ranks that share the batch, or with ghost batches the update
    recomputes: bool = False  # asks the compiler not to save the output
    plan: Any = None  # that ran it
    is_direct: bool = False  # the plan took the caller's own tensors, and gave the result

    def replace(self, **changes: Any) -> "Call[Array]":
        # By name, as the compiler of PyTorch 2.11 cannot read `vars(self)`.
        return Call(**{name: getattr(self, name) for name in _FIELDS} | changes)

    def absent(self) -> tuple[bool, ...]:
        """For a plan's key."""
        return (
            self.weight is None, self.bias is None, self.residual is None, self.mask is None, self.running_mean is None,
            self.running_var is None, self.counter is None, self.renorm is None, self.group is None,
            self.shortcut is None,
        )  # fmt: skip


_FIELDS = tuple(Call.__dataclass_fields__)
ARRAYS = ("x", "weight", "bias", "residual", "mask", "running_mean", "running_var", "counter", "slope", "shortcut")


class Job(NamedTuple):
    """All that a back end needs to plan a call. Types are names, such as "bfloat16"."""

    layout: Layout
    eps: float
    negative_slope: float
    sets: int  # of gamma, beta and the slope, each for as many consecutive blocks
    dtype: str
    parameter_dtype: str
    running_dtype: str
    activation: str | None
    centred: bool
    from_running: bool
    has_weight: bool
    has_bias: bool
    has_slope: bool  # as a parameter
    has_sets: bool
    set_a_row: bool  # each row has its own parameters, so their gradients need no sums
    has_shortcut: bool
    writes_total: bool  # which is saved in x's place. Only by rows
    has_residual: bool
    has_running: bool
    has_counter: bool
    masked: bool
    unbiased: bool
    averaged: bool  # running statistics take the average over blocks, not their pooled moments
    renorm: bool
    single_uses_running: bool
    sync: bool
    extended: bool  # the statistics have all five planes
    # What the backward pass is given, and what it writes.
    keeps_input: bool
    keeps_bits: bool  # the activation's gate, which spares saving the residual or x
    recomputes_activation: bool
    writes_dresidual: bool  # otherwise the residual's gradient is dy itself, or dx

    @property
    def by_rows(self) -> bool:
        """Whether each statistic is one contiguous row, along which gamma runs."""
        layout = self.layout
        one_row = layout.rows == layout.groups == layout.span == 1 and not layout.extra_rows
        return one_row and not (self.extended or self.from_running) and (layout.members > 1 or not self.centred)

    @property
    def unsized(self) -> "Job":
        """Without the layout and the numbers, which compiled code takes as arguments."""
        return tuple.__new__(Job, (None, 0.0, 0.0, 0, *self[4:]))

    @property
    def keeps_residual(self) -> bool:
        return self.has_residual and self.recomputes_activation

    @property
    def statistics_bytes(self) -> int:
        return (5 if self.extended else 2) * self.layout.statistics * 8


def job_for[Array](
    call: Call[Array], layout: Layout, *, dtype: str = "", parameter_dtype: str = "", running_dtype: str = "",
    learns: bool = True,
) -> Job:  # fmt: skip
    """The formulas need no types. Unless the call `learns`, gamma and beta get no gradients."""
    norm, added, masked = call.norm, call.residual is not None, call.mask is not None
    activation = None if norm.activation is None else ACTIVATIONS[norm.activation]
    learned = call.slope is not None
    tracks, renorm = call.running_mean is not None, call.renorm is not None
    sync = call.group is not None and not norm.ghost_size
    may_be_single = masked or sync or layout.rows * layout.span == 1
    single_uses_running = norm.kind == "batch" and tracks and not norm.from_running and may_be_single
    gated = activation is not None and activation.gated
    keeps_input = not norm.shifts_only and (learns or not norm.from_running or not (gated or activation is None))
    keeps_bits = gated and (added or not keeps_input)
    return Job(
        layout=layout,
        dtype=dtype,
        parameter_dtype=parameter_dtype,
        running_dtype=running_dtype,
        eps=float(norm.eps),
        activation=norm.activation,
        negative_slope=float(norm.negative_slope) if activation is not None and activation.has_slope else 0.0,
        centred=norm.centred and norm.kind != "rms",
        from_running=norm.from_running,
        has_weight=call.weight is not None,
        has_bias=call.bias is not None,
        sets=norm.sets,
        has_slope=learned,
        has_sets=norm.sets > 1,
        set_a_row=norm.sets > 1
        and norm.sets * layout.members == layout.size
        and not (masked or norm.from_running or learned),
        has_shortcut=call.shortcut is not None,
        writes_total=call.shortcut is not None or norm.copies_input,
        has_residual=added,
        has_running=tracks,
        has_counter=call.counter is not None,
        masked=masked,
        unbiased=norm.unbiased,
        averaged=norm.kind == "instance",
        renorm=renorm,
        single_uses_running=single_uses_running,
        sync=sync,
        extended=masked or sync or renorm or single_uses_running,
        keeps_input=keeps_input,
        keeps_bits=keeps_bits,
        recomputes_activation=activation is not None and not keeps_bits,
        writes_dresidual=added and (activation is not None or masked) and not norm.shifts_only,
    )


class Saved[Array](NamedTuple):
    """What a forward pass leaves for its backward pass."""

    x: Array | None
    weight: Array | None
    bias: Array | None
    slope: Array | None
    residual: Array | None
    mask: Array | None
    statistics: Array  # float64 planes as bytes, which hooks that compress saved tensors leave whole
    bits: Array | None  # in an order that only the kernels that wrote them know


def saved_by[Array](job: Job, call: Call[Array], statistics: Array, bits: Array | None) -> tuple[Array | None, ...]:
    """The fields of `Saved`."""
    bias, residual = (call.bias, call.residual) if job.recomputes_activation else (None, None)
    x = call.total if job.writes_total else call.x if job.keeps_input else None
    return x, call.weight, bias, call.slope, residual, call.mask, statistics, bits


@functools.cache
def getter(*names: str) -> Callable[[object], tuple[Any, ...]]:
    """Gives these fields of a record. On small inputs, a loop over them in Python costs more than the kernel."""
    return operator.attrgetter(*names) if len(names) > 1 else lambda record: (getattr(record, names[0]),)


def present(record: object, names: Sequence[str]) -> tuple[str, ...]:
    return tuple(itertools.compress(names, map(operator.is_not, getter(*names)(record), itertools.repeat(None))))


class Gradients[Array](NamedTuple):
    x: Array  # also the shortcut's
    weight: Array | None
    bias: Array | None
    residual: Array | None
    slope: Array | None = None
