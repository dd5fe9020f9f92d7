"""Frozen BatchNorm classes, which are plain modules with four buffers and a formula."""

import dis
import functools
from types import CodeType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from normkit._core.activations import is_gated
from normkit._core.call import Call
from normkit._core.settings import Norm
from normkit.torch._modules import stock, strides
from normkit.torch._modules.calls import RECOMPUTED
from normkit.torch._run import dispatch
from normkit.torch._run.backends import backend_for
from normkit.torch._run.checkpointing import kernel_threads

_STATE = ("weight", "bias", "running_mean", "running_var")
_VOCABULARY = {*_STATE, "eps", "reshape", "view", "rsqrt", "sqrt", "torch", "act", "drop"}
_FIXED_EPS = 1e-5  # DETR's, written into its forward


@functools.cache
def _is_the_formula(forward: Any, code: CodeType | None) -> bool:
    """Straight-line arithmetic that equals the formula at random points is the formula."""
    if (
        code is None
        or code.co_argcount != 2
        or code.co_freevars
        or not set(_STATE) <= set(code.co_names) <= _VOCABULARY
    ):
        return False
    for step in dis.get_instructions(code):
        if step.opcode in dis.hasjrel or step.opname in ("COMPARE_OP", "STORE_ATTR", "STORE_SUBSCR"):
            return False
    generator = torch.Generator().manual_seed(0)
    values = torch.rand(44, 5, generator=generator, dtype=torch.float64, device="cpu") + 0.1
    state, x = dict(zip(_STATE, values[:4], strict=True)), values[4:].reshape(2, 5, 5, 4)
    eps = 0.125 if "eps" in code.co_names else _FIXED_EPS
    expected = nn.functional.batch_norm(x, values[2], values[3], values[0], values[1], eps=eps)
    expected = expected.sin().cos() if "act" in code.co_names else expected
    before = values.clone()
    try:
        with torch.autocast("cpu", enabled=False):
            result = forward(SimpleNamespace(**state, eps=eps, drop=torch.sin, act=torch.cos), x)
    except Exception:
        return False
    same_shape = isinstance(result, Tensor) and result.shape == x.shape
    return same_shape and torch.allclose(result, expected, rtol=1e-12, atol=1e-12) and torch.equal(values, before)


def is_frozen_class(kind: Any) -> bool:
    if issubclass(kind, torch.jit.ScriptModule):
        return False
    return _is_the_formula(kind.forward, getattr(kind.forward, "__code__", None))


def has_activation(kind: Any) -> bool:
    return "act" in kind.forward.__code__.co_names


def fixed_eps(kind: Any) -> float | None:
    """None where it is the attribute `eps`."""
    return None if "eps" in kind.forward.__code__.co_names else _FIXED_EPS


def promoted(module: Any, x: object) -> Tensor | None:
    """x in the formula's type. None unless its broadcasting and strides come to those of a BatchNorm."""
    if not (stock.is_ordinary(x) and x.dim() == 4 and x.is_floating_point()):
        return None
    state = [getattr(module, name) for name in _STATE]
    if any([values.shape != x.shape[1:2] or values.dtype != state[0].dtype for values in state]):  # noqa: C419
        return None
    wanted = strides.of_output("batch", x, torch.compiler.is_compiling())
    if state[2].requires_grad or state[3].requires_grad or wanted.strides != x.stride() or not wanted.stable:
        return None
    # PyTorch's operator would save x, which the formula does not.
    if not torch.compiler.is_compiling() and not (kernel_threads() and backend_for(x.device)):
        return None
    return x.to(torch.promote_types(x.dtype, state[0].dtype))


def normalize(eps: float, module: Any, x: Tensor, following: stock.Following) -> Tensor:
    weight, bias, residual = module.weight.to(x.dtype), module.bias.to(x.dtype), following.residual
    activation, negative_slope, _ = following.activation
    if torch.is_grad_enabled() and not torch.compiler.is_compiling():
        # The program may overwrite what the formula does not save, which is all but x for gamma's gradient.
        weight, smooth = weight.clone(), activation is not None and not is_gated(activation)
        if smooth or weight.requires_grad or bias.requires_grad:
            x, bias = x if weight.requires_grad else x.clone(), bias.clone()
        residual = residual.clone() if smooth and residual is not None else residual
    norm = Norm("batch", eps, activation, negative_slope, from_running=True)
    call = Call(norm, x, weight, bias, residual, running_mean=module.running_mean, running_var=module.running_var)
    call.recomputes = RECOMPUTED in module.__dict__
    return dispatch.normalize(call)
