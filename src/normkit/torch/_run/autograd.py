"""Kernels as autograd functions. Derivatives beyond the first come from the formulas."""

import _thread
import copy
import functools
import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from normkit._core import formulas, layout
from normkit._core.backend import Backend, Unavailable
from normkit._core.call import Call, Gradients, Saved, present, saved_by
from normkit._core.layout import GAIN, OFFSET
from normkit.torch._compat import private
from normkit.torch._run import plain, recomputation
from normkit.torch._run.plan import Plan

type Tensors = Sequence[Tensor | None]

_in_dynamo, _grad_enabled = torch.compiler.is_dynamo_compiling, torch.is_grad_enabled
_other_threads, _active = _thread._count, recomputation.active
_BIAS = Saved._fields.index("bias")
_READ_AGAIN = ("weight", "bias", "slope", "running_mean", "running_var")
_steps: "weakref.WeakValueDictionary[int, Step]" = weakref.WeakValueDictionary()


class Step:
    """The backward pass of a `KernelFunction`."""

    def __init__(self) -> None:
        self.handle = id(self)  # how compiled autograd's graph names this step
        _steps[self.handle] = self

    def gradients(self, dy: Tensor, saved: Tensors, needed: Sequence[bool]) -> Tensors:
        """One for each input of the function but its last, which is not a tensor."""
        raise NotImplementedError

    def shaped_like(self, dy: Tensor, saved: Tensors) -> Tensors:
        """Tensors with the shapes and types of those gradients."""
        raise NotImplementedError


@torch.library.custom_op("normkit::step_gradients", mutates_args=())
def _step_gradients(
    handle: int, dy: Tensor, saved: list[Tensor | None], needed: list[bool], like: list[Tensor]
) -> list[Tensor]:
    with torch.no_grad():
        gradients = _steps[handle].gradients(dy, saved, needed)
    wanted = [gradient for gradient, need in zip(gradients, needed, strict=False) if need and gradient is not None]
    return [torch.empty_like(tensor).copy_(gradient) for tensor, gradient in zip(like, wanted, strict=True)]


_step_gradients.register_fake(lambda handle, dy, saved, needed, like: list(map(torch.empty_like, like)))


class KernelFunction(torch.autograd.Function):
    """Its forward pass leaves a `Step` in `ctx.step`."""

    @staticmethod
    def backward(ctx: Any, dy: Tensor, *others: Tensor | None) -> tuple[Tensor | None, ...]:
        """The gradients of further outputs follow the saved tensors."""
        step, needed = ctx.step, ctx.needs_input_grad
        if dy is None:
            return step.without_first_output(*others) if others else (None,) * len(needed)
        saved = ctx.saved_tensors + others
        if _grad_enabled() and (bias := getattr(ctx, "bias", None)) is not None and saved[_BIAS] is not None:
            saved = (*saved[:_BIAS], saved[_BIAS] + (bias - bias.detach()), *saved[_BIAS + 1 :])
        if not _in_dynamo():
            return *step.gradients(dy, saved, needed), None
        like = [tensor for tensor, need in zip(step.shaped_like(dy, saved), needed, strict=False) if need]
        gradients = iter(_step_gradients(step.handle, dy, list(saved), list(needed), like))
        return tuple([next(gradients) if need else None for need in needed])


def pin(*inputs: Tensor | None) -> list[Tensor]:
    """To hold while a Python autograd function is applied beside other threads.

    `apply` takes a leaf's mutex while it holds the GIL, and another thread that makes the leaf's gradient
    accumulator takes the two in the opposite order. A view makes the accumulator safely, and keeps it alive.
    """
    return [
        tensor.view_as(tensor) for tensor in inputs if tensor is not None and tensor.requires_grad and tensor.is_leaf
    ]


def differentiate(function: Callable[..., Tensor], inputs: Tensors, needed: Sequence[bool], dy: Tensor) -> Tensors:
    """A backward pass by autograd, which can itself be differentiated."""
    with torch.enable_grad():
        # Aliases, so that one tensor given twice still gets two separate gradients.
        inputs = [None if tensor is None else tensor.view_as(tensor) for tensor in inputs]
        y = function(*inputs)
    wanted = [tensor for tensor, need in zip(inputs, needed, strict=False) if need and tensor is not None]
    gradients = iter(torch.autograd.grad(y, wanted, dy, create_graph=_grad_enabled()))
    return [next(gradients) if need else None for need in needed[: len(inputs)]]


class DifferentiablePlan(Plan, Step):
    differentiable = True
    group: ProcessGroup | None = None
    _without_total: Plan | None = None

    def __init__(self, call: Call[Tensor], backend: Backend[Tensor], threads: int, learns: bool) -> None:
        Plan.__init__(self, call, backend, threads, learns)
        Step.__init__(self)
        self.backend = backend

    def apply(self, call: Call[Tensor]) -> Tensor:
        step = self
        if call.group is not None:  # which the cache must not keep alive
            step = copy.copy(self)
            step.group = call.group
            Step.__init__(step)
        inputs = call.x, call.weight, call.bias, call.residual, call.slope, call.shortcut
        _pinned = _other_threads() and pin(*inputs)
        outputs = _normalize(*inputs, (step, call))
        if call.total is None:
            return outputs
        y, call.total = outputs
        return y

    def offer(self, saver: recomputation.Saver, call: Call[Tensor], y: Tensor, statistics: Tensor) -> None:
        """Of an output that follows from what is saved anyway."""
        job, x = self.job, call.x if call.total is None else call.total
        if not job.keeps_input or job.has_residual or job.set_a_row or job.masked or job.renorm:
            return
        if job.single_uses_running and not job.sync:
            return
        # Copies, as the program may overwrite these, and sharding may free them before the consumer's backward pass.
        state = {name: getattr(call, name).clone() for name in present(call, _READ_AGAIN)}
        again = call.replace(x=x, shortcut=None, total=None, updates=False, group=None, **state)
        plan: Plan = self
        if job.writes_total:
            again.norm = again.norm._replace(copies_input=False)
            if self._without_total is None:
                try:
                    self._without_total = Plan(again, self.backend, self.threads)
                except Unavailable:
                    return
            plan = self._without_total
        saver.offer(y, x, functools.partial(plan.repeat, again.replace(x=None), statistics))

    def without_first_output(self, dtotal: Tensor | None) -> Tensors:
        return dtotal, None, None, None, None, dtotal if self.job.has_shortcut else None, None

    def shaped_like(self, dy: Tensor, saved: Tensors) -> Tensors:
        parameter = dy.new_empty(self.parameter.shape, dtype=self.parameter.dtype)
        return dy, parameter, parameter, dy, parameter, dy

    def gradients(self, dy: Tensor, saved: Tensors, needed: Sequence[bool]) -> Tensors:
        job, (_, wants_weight, wants_bias, _, wants_slope, _, _) = self.job, needed
        saved, dtotal = (saved[:-1], saved[-1]) if job.writes_total else (saved, None)
        named: Saved[Tensor] = tuple.__new__(Saved, saved)
        found: Any = not _grad_enabled() and self.backward(
            dy, named, wants_weight, wants_bias, self.group, wants_slope, dtotal
        )
        if not found:
            dx, *others = self._by_formulas(dy, self.restored(named), (needed[0] or needed[5], *needed[1:]))
            found = dx if dtotal is None or dx is None else dx + dtotal, *others
        return *found, found[0] if job.has_shortcut else None

    def _by_formulas(self, dy: Tensor, saved: Saved[Tensor], needed: Sequence[bool]) -> Tensors:
        job, norm = self.job, self.norm

        def given(tensor: Tensor | None, present: bool, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor | None:
            """What was not saved affects no gradient."""
            if tensor is not None or not present:
                return tensor
            return torch.zeros(shape, dtype=dtype, device=self.x.device, requires_grad=True)

        x = given(saved.x, True, self.x.shape, self.x.dtype)
        bias = given(saved.bias, job.has_bias, self.parameter.shape, self.parameter.dtype)
        if needed[2] and bias is not None and not bias.requires_grad:
            bias = bias.detach().requires_grad_()
        residual = given(saved.residual, job.has_residual, self.x.shape, self.x.dtype)
        if job.keeps_bits:
            # Only the kernels know where each bit lies. For dy = 1 they give the activation's slope.
            with torch.no_grad():
                ones: Gradients[Any] = Gradients._make(
                    self.backward(
                        torch.ones(self.x.shape, dtype=self.x.dtype, device=self.x.device), saved, False, False, None
                    )
                )
            if not (job.keeps_input or norm.shifts_only):
                return dy * ones.x, None, None, None if ones.residual is None else dy * ones.residual, None
            dy, norm = dy * (ones.x if ones.residual is None else ones.residual), norm._replace(activation=None)
        # The running statistics have moved on. These give the same result as the forward pass's did.
        moments = formulas.moments_in(torch, job, saved.statistics)
        mean, variance = moments.mean, moments.variance
        if job.renorm or job.single_uses_running:
            planes = formulas.planes_in(torch, job, saved.statistics)
            std = (variance + job.eps).sqrt() / planes[GAIN]
            mean, variance = mean - planes[OFFSET] * std, std * std - job.eps
        mask = None if saved.mask is None else saved.mask.permute(layout.inverse(self.order))
        renorm = (math.inf, math.inf) if job.renorm else None

        def formula(
            x: Tensor, weight: Tensor | None, bias: Tensor | None, residual: Tensor | None, slope: Any
        ) -> Tensor:
            call = Call(norm, x, weight, bias, residual, mask, mean, variance, renorm=renorm, group=self.group)
            z, _ = plain.affine(job, self.order, call, known=moments)
            if slope is not None:
                slope = slope.permute(layout.inverse(self.parameter_order))
                slope = slope if norm.trailing else slope.reshape(norm.sets, -1, *[1] * (x.dim() - 2))
            return plain.finish(norm, z, residual, mask, slope).to(x.dtype)

        return differentiate(formula, (x, saved.weight, bias, residual, saved.slope), needed, dy)


class Normalize(KernelFunction):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Any, bias: Any, residual: Any, slope: Any, shortcut: Any,
        rest: tuple[DifferentiablePlan, Call[Tensor]],
    ) -> Tensor | tuple[Tensor, Tensor]:  # fmt: skip
        """The tensors are the call's own, given again for autograd to see."""
        plan, call = rest
        ctx.step = plan
        # No gradient is not a zero one, to an optimizer. But other ranks wait for this one's sums.
        ctx.set_materialize_grads(call.group is not None)
        # Only a CPU gains from writing what it has just read.
        in_place = call.norm.shifts_only and x.is_cpu
        if call.copies_bias and plan.kernels.copies_bias and plan.job.recomputes_activation:
            call.bias_copy = plan.empty(*plan.parameter[:3])
        y, statistics, bits = plan.forward(call, True, in_place)
        if in_place:
            ctx.mark_dirty(x)
        if call.copies_bias:
            # In here a copy costs no node in the graph.
            ctx.bias, call.bias = bias, bias.clone() if call.bias_copy is None else call.bias_copy
        ctx.save_for_backward(*saved_by(plan.job, call, statistics, bits))
        call.bias, call.bias_copy = bias, None
        if _active.saver is not None and (saver := recomputation.saver_in_charge()) is not None:
            plan.offer(saver, call, y, statistics)
        if call.total is None:
            return y
        if not (ctx.needs_input_grad[0] or ctx.needs_input_grad[5]):
            ctx.mark_non_differentiable(call.total)
        return y, call.total


_normalize = private.without_wrappers(Normalize)
