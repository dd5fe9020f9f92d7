"""A forward pass and its backward pass, on dense arrays whose axes are already in memory order."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from normkit import _formulas as formulas
from normkit._cpu.plan import Plan
from normkit._cpu.threads import numba_threads
from normkit._cpu.tiling import THREADED_FROM
from normkit._layout import Job
from normkit.numpy._memory import addresses_of, empty_like


class Inputs(NamedTuple):
    x: np.ndarray
    gamma: np.ndarray | None
    beta: np.ndarray | None
    residual: np.ndarray | None
    mask: np.ndarray | None


class Running(NamedTuple):
    mean: np.ndarray | None = None
    variance: np.ndarray | None = None
    counter: np.ndarray | None = None
    updates: bool = False
    momentum: float | None = 0.0
    renorm: tuple[float, float] | None = None


class Gradients(NamedTuple):
    x: np.ndarray
    gamma: np.ndarray | None
    beta: np.ndarray | None
    residual: np.ndarray | None


Backward = Callable[[np.ndarray], Gradients]

_plan = functools.lru_cache(maxsize=1024)(Plan)


def _dense(array: np.ndarray, spare: np.ndarray) -> np.ndarray:
    """`array` itself if the kernels can read it, else a copy in `spare`, which they then overwrite."""
    if array.flags.c_contiguous and array.dtype == spare.dtype:
        return array
    spare[...] = array
    return spare


def with_kernels(job: Job, inputs: Inputs, running: Running) -> tuple[np.ndarray, Backward]:
    plan = _plan(job, numba_threads() if job.layout.size >= THREADED_FROM else 1)
    x, gamma, beta, residual, mask = inputs
    y, statistics = empty_like(x), np.empty(job.statistics_shape)
    bits = np.empty(plan.bit_bytes, np.uint8) if job.keeps_bits else None
    if residual is not None:
        residual = np.array(residual, x.dtype, order="C") if job.keeps_residual else _dense(residual, y)
    arrays = (x, y, residual, mask, bits, gamma, beta, statistics, *running[:3])
    plan.forward(addresses_of(arrays), *running[3:])
    residual = residual if job.keeps_residual else None

    def backward(dy: np.ndarray) -> Gradients:
        dx, dresidual = empty_like(x), empty_like(x) if job.residual else None
        dgamma, dbeta = (None if values is None else np.empty_like(values) for values in (gamma, beta))
        if dresidual is not None and not job.writes_dresidual:
            dresidual[...] = dy
        dz = dresidual if job.writes_dresidual else dx
        arrays = (x, dx, residual, mask, bits, gamma, beta, statistics, _dense(dy, dx), dz, dgamma, dbeta)
        plan.backward(addresses_of(arrays))
        return Gradients(dx, dgamma, dbeta, dresidual)

    return y, backward


def _activation(name: str | None, z: np.ndarray, negative_slope: float) -> tuple[np.ndarray, Any]:
    """The activation and its derivative."""
    match name:
        case "relu":
            return np.maximum(z, 0), ~(z <= 0)
        case "relu6":
            return np.clip(z, 0, 6), ~((z <= 0) | (z >= 6))
        case "leaky_relu":
            slope = np.where(z <= 0, negative_slope, 1)
            return z * slope, slope
        case "silu":
            sigmoid = np.exp(-np.logaddexp(0, -z))
            return z * sigmoid, sigmoid * (1 + z * (1 - sigmoid))
        case "gelu":
            below = np.vectorize(math.erfc, otypes=[float])(-z / math.sqrt(2)) / 2
            return z * below, below + z * np.exp(-z * z / 2) / math.sqrt(2 * math.pi)
        case "hardswish":
            return z * np.clip(z / 6 + 0.5, 0, 1), np.where(z <= -3, 0, np.where(z >= 3, 1, z / 3 + 0.5))
    return z, 1


@np.errstate(all="ignore")
def with_formulas(job: Job, inputs: Inputs, running: Running) -> tuple[np.ndarray, Backward]:
    """The same in plain float64 array operations."""
    layout, shape, dtype = job.layout, inputs.x.shape, inputs.x.dtype
    row = (layout.groups, layout.members, layout.span)

    def viewed(array: Any, *sizes: int) -> Any:
        return None if array is None else array.reshape(sizes).astype(np.float64)

    x, residual = (viewed(array, -1, *row) for array in (inputs.x, inputs.residual))
    gamma, beta = (viewed(array, *row[:2], 1) for array in (inputs.gamma, inputs.beta))
    mean, variance = (viewed(array, layout.groups, 1, 1) for array in running[:2])
    counted = np.ones((len(x), 1, 1, 1), bool) if inputs.mask is None else inputs.mask.reshape(len(x), 1, 1, -1)
    parts = [
        formulas.standardize(
            np,
            job,
            x[rows].reshape(*split, *row),
            counted[rows].reshape(*split, 1, 1, -1),
            mean,
            variance,
            running.renorm,
        )
        for rows, split in formulas.even_parts(layout)
    ]
    x_hat = np.concatenate([part.x_hat.reshape(-1, *row) for part in parts])
    z = x_hat * (1 if gamma is None else gamma) + (0 if beta is None else beta)
    y, slope = _activation(job.activation, z if residual is None else z + residual, job.negative_slope)
    if running.updates:
        planes = zip(*(part.batch for part in parts if part.batch), strict=True)
        _update(job, formulas.Moments(*(np.concatenate(plane).reshape(-1, layout.groups) for plane in planes)), running)

    @np.errstate(all="ignore")
    def backward(dy: np.ndarray) -> Gradients:
        dz = np.where(counted, viewed(dy, -1, *row) * slope, 0)
        dx_hat = dz if gamma is None else dz * gamma
        dx = np.concatenate(
            [
                formulas.input_gradient(np, job, part, dx_hat[rows].reshape(*split, *row)).reshape(-1, *row)
                for part, (rows, split) in zip(parts, formulas.even_parts(layout), strict=True)
            ]
        )
        dgamma, dbeta = (
            None if like is None else terms.sum((0, 3)).reshape(like.shape).astype(like.dtype)
            for terms, like in ((dz * x_hat, inputs.gamma), (dz, inputs.beta))
        )
        dresidual = dz.reshape(shape).astype(dtype) if job.residual else None
        return Gradients(np.where(counted, dx, 0).reshape(shape).astype(dtype), dgamma, dbeta, dresidual)

    return np.where(counted, y, 0).reshape(shape).astype(dtype), backward


def _update(job: Job, blocks: formulas.Moments, running: Any) -> None:
    offer = formulas.estimate(np, blocks, unbiased=job.unbiased, averaged=job.averaged)
    weight = 1 / (running.counter + 1) if running.momentum is None else running.momentum
    running.mean[...], running.variance[...] = formulas.blend(np, running[:2], offer, weight)
    if running.counter is not None:
        running.counter[...] += offer[0].any()


def on_empty(inputs: Inputs) -> tuple[np.ndarray, Backward]:
    def zeros(array: np.ndarray | None) -> Any:
        return None if array is None else np.zeros_like(array)

    return zeros(inputs.x), lambda dy: Gradients(*map(zeros, inputs[:4]))
