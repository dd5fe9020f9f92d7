"""The tensors that joint steps hand to their kernels. Whatever a step has not made passes through a `Spec`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from normkit._backends import triton
from normkit._backends.cpu import joint as cpu_joint
from normkit._core.backend import JointBackend, Unavailable
from normkit._core.call import Call
from normkit._core.layout import dense_strides
from normkit.torch._compat import private
from normkit.torch._modules import half
from normkit.torch._run.autograd import Step, Tensors, pin
from normkit.torch._run.backends import CPU, allocator, backend_for, on_triton
from normkit.torch._run.cache import prepare
from normkit.torch._run.checks import real_dtype
from normkit.torch._run.spec import Spec, contiguous, spec_of


def joint_backend(device: torch.device, threads: int) -> JointBackend[Tensor]:
    """For a device whose limits admit a step, which one without kernels does not."""
    backend = triton.backend(device) if on_triton(device) else cpu_joint.CpuJointBackend(CPU.team, threads)
    assert backend is not None
    return backend


def image_like(
    x: Tensor, channels: int = 0, size: tuple[int, ...] = (), dtype: torch.dtype | None = None, is_first: bool = False
) -> Spec:
    """A tensor that differs from x as given, in channels last unless it `is_first`."""
    shape = (x.shape[0], channels or x.shape[1], *(size or x.shape[2:]))
    return Spec(shape, dense_strides(shape, range(4) if is_first else (0, 2, 3, 1)), dtype or x.dtype, x.device)


def placeholder(spec: Spec) -> Tensor:
    """For the compiler, whose sizes may be symbolic."""
    return torch.empty_strided(spec.shape, spec.strides, dtype=spec.dtype, device=spec.device)


def empty(spec: Spec) -> Tensor:
    nbytes = torch.Size(spec.shape).numel() * spec.dtype.itemsize
    return allocator(backend_for(spec.device), spec.device, nbytes)(spec.shape, spec.strides, spec.dtype)


def parameters_of(call: Call[Tensor]) -> tuple[Tensor, Tensor]:
    """Gamma and beta in the type of the arithmetic. PyTorch does not save beta, so the program may overwrite it."""
    assert call.weight is not None and call.bias is not None
    real = real_dtype(call.x.dtype)
    return call.weight.to(real), call.bias.to(real, copy=True)


def dense(tensor: Tensor) -> Tensor:
    spec = spec_of(tensor) if tensor.is_contiguous() else contiguous(tuple(tensor.shape), tensor.dtype, tensor.device)
    return spec.restored(tensor)


def rows_of(x: Tensor) -> Tensor:
    """Of a channels-last tensor."""
    return x.permute(0, 2, 3, 1).view(-1, x.shape[1])


def kernels_can_read(dy: Tensor) -> bool:
    """False where the backward pass is itself differentiated, batched or compiled."""
    return not (torch.compiler.is_compiling() or torch.is_grad_enabled()) and private.have_storage(dy)


def operator(name: str, arguments: str) -> Callable[[Callable[..., list[Tensor]]], Any]:
    """Registers a part of a step, for the compiler."""
    return torch.library.custom_op(f"normkit::{name}", mutates_args=(), schema=f"({arguments}) -> Tensor[]")


def has_kernels(step: Any) -> bool:
    try:
        return step.kernels is not None
    except Unavailable:
        return False


class JointStep(Step):
    def save(self, ctx: Any, tensors: Tensors, exact: Sequence[Tensor] = ()) -> None:
        """The `exact` ones go as bytes, which hooks that compress saved tensors leave whole."""
        ctx.set_materialize_grads(False)
        saved = [*tensors, *(tensor.reshape(-1).view(torch.uint8) for tensor in exact)]
        self.specs, self.exact = [None if t is None else spec_of(t) for t in saved], list(map(spec_of, exact))
        ctx.step = self
        ctx.save_for_backward(*saved)

    def restore(self, saved: Tensors) -> tuple[list[Any], list[Tensor]]:
        """Both lists, as they were saved."""
        tensors: list[Any] = [spec and spec.restored(tensor) for spec, tensor in zip(self.specs, saved, strict=True)]  # type: ignore[arg-type]
        count = len(tensors) - len(self.exact)
        exact = zip(tensors[count:], self.exact, strict=True)
        return tensors[:count], [tensor.view(spec.dtype).view(spec.shape) for tensor, spec in exact]


def apply_step(
    function: Any, step: JointStep, inputs: Tensors, layer: torch.nn.Module, call: Call[Tensor], threads: int
) -> Tensor | None:
    """In eager mode. `call.x` stands for the tensor whose statistics are tracked. None if there are no kernels."""
    tracked = call.replace(norm=call.norm._replace(activation=None), weight=None, bias=None, residual=None)
    tracker = prepare(tracked, threads)
    if tracker is None or not has_kernels(step):
        return None
    _pinned = pin(*inputs)
    y = function.apply(*inputs, (step, tracker, tracked))
    half.publish(layer, call)
    return y
