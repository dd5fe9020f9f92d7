"""Frozen BatchNorm classes, which are plain modules with four buffers and a formula."""

import dis
import functools
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from normkit.torch import functional

_STATE = ("weight", "bias", "running_mean", "running_var")
_VOCABULARY = {*_STATE, "eps", "reshape", "view", "rsqrt", "sqrt", "torch", "act", "drop"}
_FIXED_EPS = 1e-5  # DETR's, written into its forward


@functools.cache
def _is_the_formula(forward: Any) -> bool:
    """Straight-line arithmetic that equals the formula at random points is the formula."""
    code = getattr(forward, "__code__", None)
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


def is_frozen_class(module: nn.Module) -> bool:
    return _is_the_formula(type(module).forward)


def has_activation(module: nn.Module) -> bool:
    return "act" in type(module).forward.__code__.co_names


def fixed_eps(module: nn.Module) -> float | None:
    """None where it is the attribute `eps`."""
    return None if "eps" in type(module).forward.__code__.co_names else _FIXED_EPS


def fits(module: Any, x: Any) -> bool:
    """Whether the formula's broadcasting and type promotion come to a plain BatchNorm."""
    state = [getattr(module, name) for name in _STATE]
    if not (isinstance(x, Tensor) and x.dim() == 4 and x.is_floating_point()):
        return False
    alike = all(values.shape == x.shape[1:2] and values.dtype == state[0].dtype for values in state)
    return alike and not (state[2].requires_grad or state[3].requires_grad)


def normalize(module: Any, eps: float, x: Tensor, **fused: Any) -> Tensor:
    weight, bias = module.weight, module.bias
    if weight.dtype != x.dtype:
        dtype = torch.promote_types(x.dtype, weight.dtype)
        weight, bias = weight.to(dtype), bias.to(dtype)
    return functional.batch_norm(x, module.running_mean, module.running_var, weight, bias, eps=eps, **fused)
