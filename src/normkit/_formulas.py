"""The formulas that every kernel implements, for NumPy arrays and PyTorch tensors alike.

    x_hat = (x - mean) / sqrt(variance + eps)         the variance is the biased one
    y = activation(gamma * x_hat + beta + residual)
    running = (1 - momentum) * running + momentum * batch

`xp` is `numpy` or `torch`. Arrays have the five axes of `Layout`, and statistics have the shape
(blocks, 1, groups, 1, 1). Numerical decisions:

- The mean is taken twice. The second time it recovers what rounding lost, so the result does not
  depend on how far the data lie from 0.
- Uncounted positions are replaced, not multiplied by 0, because they may hold NaN.
- A channel whose new running statistics would not be finite keeps the old ones.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeAlias

from normkit._layout import Job, Layout

Array: TypeAlias = Any
REDUCED_AXES = (4, 1, 3)


class Moments(NamedTuple):
    counts: Array
    mean: Array
    variance: Array


def local_sum(values: Array) -> Array:
    """One axis at a time: over several strided axes at once, PyTorch keeps one long running sum."""
    for axis in REDUCED_AXES:
        values = values.sum(axis, keepdims=True)
    return values


def centre(
    xp: Any, job: Job, x: Array, counted: Array, total: Callable[[Array], Array]
) -> tuple[Array, Moments, Array]:
    """x - mean, the moments, and what rounding the mean lost. `total` sums over one statistic."""

    def only_counted(values: Array) -> Array:
        return values if counted is None else xp.where(counted, values, 0)

    if counted is None and not job.sync:
        count = xp.ones_like(local_sum(x[:, :0])) * (x.shape[1] * x.shape[3] * x.shape[4])
    else:
        count = total(only_counted(xp.ones_like(x)))
    divisor, centred = xp.clip(count, 1, None), x
    rough = rest = xp.zeros_like(count)
    if job.centred:
        rough = total(x) / divisor
        centred = only_counted(x - rough)
        rest = total(centred) / divisor
        centred = only_counted(centred - rest)
    mean = rough + rest
    return centred, Moments(count, mean, total(centred * centred) / divisor), rough - mean + rest


class Standardized(NamedTuple):
    x_hat: Array
    centred: Array
    scale: Array  # x_hat = centred * scale + a constant
    batch: Moments | None  # None where the running statistics served
    single: Array = None  # statistics of one value, for which the running ones served


def standardize(
    xp: Any,
    job: Job,
    x: Array,
    counted: Array,
    running_mean: Array,
    running_var: Array,
    renorm: Any,
    total: Callable[[Array], Array] = local_sum,
    constant: Callable[[Array], Array] = lambda values: values,
) -> Standardized:
    """x_hat. `constant` stops the gradient."""
    if counted is not None:
        x = xp.where(counted, x, 0)
    if job.fixed:
        scale = 1 / xp.sqrt(running_var + job.eps)
        return Standardized((x - running_mean) * scale, x - running_mean, scale, None)
    centred, batch, lost = centre(xp, job, x, counted, total)
    scale, shift, single = 1 / xp.sqrt(xp.where(batch.counts > 0, batch.variance + job.eps, 1)), 0, None
    if job.renorm:
        # Batch Renormalization: x_hat becomes x_hat * r + d, with no gradient through r or d.
        r_max, d_max = renorm
        running_std = xp.sqrt(running_var + job.eps)
        r = xp.clip(xp.sqrt(batch.variance + job.eps) / running_std, 1 / r_max, r_max)
        d = xp.clip((batch.mean - running_mean + lost) / running_std, -d_max, d_max)
        scale, shift = scale * constant(r), constant(d)
    if job.single_uses_running:
        single = batch.counts == 1
        centred, shift = xp.where(single, x - running_mean, centred), xp.where(single, 0, scale * 0 + shift)
        scale = xp.where(single, 1 / xp.sqrt(running_var + job.eps), scale)
    return Standardized(centred * scale + shift, centred, scale, batch, single)


def input_gradient(xp: Any, job: Job, forward: Standardized, dx_hat: Array) -> Array:
    """dx, from the gradient of x_hat, which is 0 at uncounted positions."""
    if forward.batch is None:
        return dx_hat * forward.scale
    count = xp.clip(forward.batch.counts, 1, None)
    through_mean = local_sum(dx_hat) / count if job.centred else 0
    spread = xp.where(forward.batch.counts > 0, forward.batch.variance + job.eps, 1)
    through_variance = forward.centred * local_sum(dx_hat * forward.centred) / count / spread
    through_statistics = through_mean + through_variance
    if forward.single is not None:
        through_statistics = xp.where(forward.single, 0, through_statistics)
    return (dx_hat - through_statistics) * forward.scale


def pool(xp: Any, parts: Moments) -> Moments:
    """The moments of several sets joined. Axis 0 lists the sets."""
    count = parts.counts.sum(0)
    shares = parts.counts / xp.clip(count, 1, None)
    mean = (shares * parts.mean).sum(0)
    return Moments(count, mean, (shares * (parts.variance + (parts.mean - mean) ** 2)).sum(0))


def estimate(xp: Any, blocks: Moments, *, unbiased: bool, averaged: bool) -> tuple[Array, Array, Array]:
    """What a batch offers the running statistics: whether it counts at all, a mean and a variance."""
    if averaged:
        counts, usable = blocks.counts, blocks.counts > 1
        samples = xp.clip(usable.sum(0), 1, None)
        variances = blocks.variance * counts / xp.clip(counts - 1, 1, None)
        mean, variance = (xp.where(usable, values, 0).sum(0) / samples for values in (blocks.mean, variances))
        return usable.any(0), mean, variance
    count, mean, variance = pool(xp, blocks)
    return count > 1, mean, variance * count / xp.clip(count - 1, 1, None) if unbiased else variance


def blend(
    xp: Any, running: tuple[Array, Array], offer: tuple[Array, Array, Array], weight: Array
) -> tuple[Array, Array]:
    """The new running mean and variance."""
    usable, *batch = offer
    mean, variance = [(1 - weight) * old + weight * new for old, new in zip(running, batch, strict=True)]
    largest = xp.finfo(running[1].dtype).max
    usable = usable & (xp.abs(mean) <= largest) & (variance <= largest)
    return xp.where(usable, mean, running[0]), xp.where(usable, variance, running[1])


def even_parts(layout: Layout) -> Iterator[tuple[slice, tuple[int, int]]]:
    """Ranges of rows, each with the (blocks, rows) it splits into: a longer last block stands alone."""
    if layout.extra_rows == 0:
        yield slice(None), (layout.blocks, layout.rows)
        return
    cut = (layout.blocks - 1) * layout.rows
    if layout.blocks > 1:
        yield slice(cut), (layout.blocks - 1, layout.rows)
    yield slice(cut, None), (1, layout.rows + layout.extra_rows)
