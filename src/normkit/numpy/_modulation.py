"""Modulation and PReLU around a plan, with their gradients. Arrays have the input's rank, with channels on axis 1."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from normkit._core import modulation
from normkit._core.activations import ACTIVATIONS, Values
from normkit._core.call import Call, Gradients, Modulation
from normkit._core.formulas import only_counted
from normkit._core.settings import Norm
from normkit.numpy._plan import plan_for


class AllGradients(NamedTuple):
    """Each of the last three still has to be summed over the axes that its array was broadcast along."""

    of_call: Gradients[np.ndarray]
    scale: np.ndarray | None = None
    shift: np.ndarray | None = None
    slope: np.ndarray | None = None


Backward = Callable[[np.ndarray, np.ndarray | None], AllGradients]  # (dy, dtotal)


def summed_to(shape: tuple[int, ...], values: np.ndarray) -> np.ndarray:
    """For a shape of the same rank."""
    return values.sum(tuple(axis for axis, size in enumerate(shape) if size == 1), keepdims=True)


def run(call: Call[np.ndarray]) -> tuple[np.ndarray, Backward]:
    """It uses up the call, but for its `total`."""
    if call.modulation is None and call.slope is None:
        plan = plan_for(call)
        y, saved = plan.forward(call)
        return y, lambda dy, dtotal: AllGradients(plan.backward(saved, dy, dtotal))
    shapes = [array.shape for array in (*(call.modulation or ()), call.slope) if array is not None]
    sets = modulation.sets_for(call.norm, call.x.shape, shapes, call.slope is not None)
    if sets is not None:
        return _in_parameters(call, sets)
    scaling = modulation.scaling(call.norm.activation, call.norm.negative_slope)
    sets = None if call.norm.trailing else modulation.sets_for(scaling, call.x.shape, shapes, call.slope is not None)
    return _step_by_step(call) if sets is None else _in_two_kernels(call, scaling, sets)


def _in_two_kernels(call: Call[np.ndarray], scaling: Norm, sets: modulation.Sets) -> tuple[np.ndarray, Backward]:
    """For a batch's statistics, which span the sets."""
    z, through_norm = run(
        call.replace(norm=call.norm._replace(activation=None), residual=None, modulation=None, slope=None)
    )
    mean = np.zeros(z.shape[1])
    rest = call.replace(norm=scaling, x=z, weight=None, bias=None, running_mean=mean, running_var=mean + 1)
    y, through_rest = _in_parameters(rest.replace(counter=None, updates=False, renorm=None), sets)

    def backward(dy: np.ndarray, dtotal: np.ndarray | None) -> AllGradients:
        later = through_rest(dy, None)
        found = through_norm(later.of_call.x, None).of_call
        return later._replace(of_call=found._replace(residual=later.of_call.residual))

    return y, backward


def _in_parameters(call: Call[np.ndarray], sets: modulation.Sets) -> tuple[np.ndarray, Backward]:
    norm, (factor, shift), weight, bias = call.norm, call.modulation or (None, None), call.weight, call.bias
    each = (*[1] * (call.x.ndim - len(norm.shape)), *norm.shape) if norm.trailing else (1, *sets.spread[1:])
    gamma = np.ones(each) if weight is None else weight.reshape(each).copy()
    beta = None if bias is None else bias.reshape(each).copy()
    call.weight, call.bias, call.slope = (
        None if array is None else np.broadcast_to(array, sets.spread).reshape(sets.stored)
        for array in (*modulation.modulated(gamma, beta, Modulation(factor, shift)), call.slope)
    )
    call.norm, call.modulation = norm._replace(sets=sets.number), None
    call.x = np.ascontiguousarray(call.x) if norm.trailing and sets.number > 1 else call.x
    plan = plan_for(call)
    y, saved = plan.forward(call)

    def spread(stored: np.ndarray | None) -> Values:
        return None if stored is None else stored.reshape(sets.spread)

    def backward(dy: np.ndarray, dtotal: np.ndarray | None) -> AllGradients:
        found = plan.backward(saved, dy, dtotal)
        dgamma, dbeta, dslope = map(spread, (found.weight, found.bias, found.slope))
        dweight, dbias = (
            None if own is None or total is None else _unmodulated(total, factor, each).reshape(own.shape)
            for own, total in ((weight, dgamma), (bias, dbeta))
        )
        dscale = None if factor is None else dgamma * gamma + (0 if beta is None else dbeta * beta)
        return AllGradients(
            found._replace(weight=dweight, bias=dbias), dscale, None if shift is None else dbeta, dslope
        )

    return y, backward


def _unmodulated(gradient: np.ndarray, factor: np.ndarray | None, shape: tuple[int, ...]) -> np.ndarray:
    return summed_to(shape, gradient if factor is None else gradient * factor).astype(gradient.dtype)


def _step_by_step(call: Call[np.ndarray]) -> tuple[np.ndarray, Backward]:
    (factor, shift), norm, residual, mask = call.modulation or (None, None), call.norm, call.residual, call.mask
    slope, dtype = norm.negative_slope if call.slope is None else call.slope.copy(), call.x.dtype
    call.norm, call.residual, call.modulation, call.slope = norm._replace(activation=None), None, None, None
    normalized, through_norm = run(call)
    normalized = normalized.astype(np.promote_types(dtype, np.float32))
    z = normalized * (1 if factor is None else factor) + (0 if shift is None else shift)
    z = only_counted(np, z if residual is None else z + residual, mask)
    y, derivative = (z, 1) if norm.activation is None else ACTIVATIONS[norm.activation].formula(np, z, slope)

    def backward(dy: np.ndarray, dtotal: np.ndarray | None) -> AllGradients:
        dy = only_counted(np, dy, mask)
        dz = dy * derivative
        found = through_norm(dz if factor is None else dz * factor, dtotal).of_call
        return AllGradients(
            found._replace(residual=None if residual is None else dz.astype(dtype)),
            scale=None if factor is None else dz * normalized,
            shift=None if shift is None else dz,
            slope=np.where(z > 0, 0, dy * z) if isinstance(slope, np.ndarray) else None,
        )

    return y.astype(dtype), backward
