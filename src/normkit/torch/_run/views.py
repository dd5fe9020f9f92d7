"""Keeps an output from being a view.

A view that is edited in place loses its hooks, and one made under `no_grad` refuses an edit that needs a gradient.
"""

from typing import Any

import torch
from torch import Tensor

from normkit.torch._compat import private


class _Alias(torch.autograd.Function):
    """`detach` shares the memory and the count of edits, yet autograd takes its result for no view."""

    @staticmethod
    def forward(ctx: Any, y: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        return y.detach()

    @staticmethod
    def backward(ctx: Any, dy: Tensor | None) -> Tensor | None:
        return dy


def as_no_view(y: Tensor) -> Tensor:
    """For a y whose base nothing else holds. Tracers and transforms get it as it is."""
    if torch.compiler.is_compiling() or type(y) is not Tensor or not private.is_view(y):
        return y
    if private.recording() or private.differentiating_forward():
        return y
    return _Alias.apply(y) if y.requires_grad else y.detach()
