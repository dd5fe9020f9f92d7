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

from collections.abc import Iterator
from types import ModuleType
from typing import NamedTuple

from normkit._core.activations import Values
from normkit._core.call import Job
from normkit._core.layout import COUNT, MEAN, VARIANCE, Layout

REDUCED_AXES = (4, 1, 3)


class Moments(NamedTuple):
    counts: Values
    mean: Values
    variance: Values


class Running(NamedTuple):
    mean: Values
    variance: Values
    renorm: tuple[float, float] | None = None


class Centred(NamedTuple):
    values: Values  # x - mean, and 0 at uncounted positions
    batch: Moments
    lost: Values  # the true mean less `batch.mean`


def total(values: Values) -> Values:
    """Over each statistic. One axis at a time: over several strided axes at once, PyTorch keeps one long sum."""
    for axis in REDUCED_AXES:
        values = values.sum(axis, keepdims=True)
    return values


def only_counted(xp: ModuleType, values: Values, counted: Values | None) -> Values:
    return values if counted is None else xp.where(counted, values, 0)


def centre(xp: ModuleType, job: Job, x: Values, counted: Values | None) -> Centred:
    if counted is None:
        count = xp.ones_like(total(x[:, :0])) * (x.shape[1] * x.shape[3] * x.shape[4])
    else:
        count = total(xp.where(counted, xp.ones_like(x), 0))
    divisor, centred = xp.clip(count, 1, None), only_counted(xp, x, counted)
    rough = rest = xp.zeros_like(count)
    if job.centred:
        rough = total(centred) / divisor
        centred = only_counted(xp, centred - rough, counted)
        rest = total(centred) / divisor
        centred = only_counted(xp, centred - rest, counted)
    mean = rough + rest
    return Centred(centred, Moments(count, mean, total(centred * centred) / divisor), lost=rough - mean + rest)


def spread(xp: ModuleType, job: Job, batch: Moments) -> Values:
    """variance + eps. An empty statistic gets 1, as eps may be 0."""
    return xp.where(batch.counts > 0, batch.variance + job.eps, 1)


def corrections(xp: ModuleType, job: Job, batch: Moments, lost: Values, running: Running) -> tuple[Values, Values]:
    """Batch Renormalization's r and d, by which x_hat becomes x_hat * r + d. No gradient flows through them.

    Unclipped, they give the running statistics, which serve a statistic of one value.
    """
    gain, offset = xp.ones_like(batch.mean), xp.zeros_like(batch.mean)
    if job.renorm or job.single_uses_running:
        running_std = xp.sqrt(running.variance + job.eps)
        r, d = xp.sqrt(batch.variance + job.eps) / running_std, (batch.mean - running.mean + lost) / running_std
        if running.renorm is not None:
            r_max, d_max = running.renorm
            gain, offset = xp.clip(r, 1 / r_max, r_max), xp.clip(d, -d_max, d_max)
        if job.single_uses_running:
            gain, offset = xp.where(batch.counts == 1, r, gain), xp.where(batch.counts == 1, d, offset)
    return gain, offset


def input_gradient(
    xp: ModuleType, job: Job, centred: Values, batch: Moments, dx_hat: Values, plain: Values, products: Values
) -> Values:
    """dx over the scale of x_hat, given the totals of dx_hat (`plain`) and of dx_hat * centred (`products`)."""
    through_statistics = centred * products / spread(xp, job, batch) + (plain if job.centred else 0)
    if job.single_uses_running:
        through_statistics = xp.where(batch.counts == 1, 0, through_statistics)
    return dx_hat - through_statistics / xp.clip(batch.counts, 1, None)


def planes_in(xp: ModuleType, job: Job, statistics: Values) -> Values:
    """A view of shape (planes, blocks, groups), of the bytes that a forward pass fills."""
    return statistics[: job.statistics_bytes].view(xp.float64).reshape(-1, job.layout.blocks, job.layout.groups)


def moments_in(xp: ModuleType, job: Job, statistics: Values) -> Moments:
    layout, planes = job.layout, planes_in(xp, job, statistics)
    if job.extended:
        return Moments(planes[COUNT], planes[MEAN], planes[VARIANCE])
    counts = xp.full_like(planes[MEAN], layout.rows * layout.members * layout.span)
    counts[-1] += layout.extra_rows * layout.members * layout.span
    return Moments(counts, planes[MEAN], planes[VARIANCE])


def pool(xp: ModuleType, parts: Moments) -> Moments:
    """The moments of several sets joined. Axis 0 lists the sets."""
    count = parts.counts.sum(0)
    shares = parts.counts / xp.clip(count, 1, None)
    mean = (shares * parts.mean).sum(0)
    return Moments(count, mean, (shares * (parts.variance + (parts.mean - mean) ** 2)).sum(0))


class Estimate(NamedTuple):
    """What a batch offers the running statistics."""

    usable: Values
    mean: Values
    variance: Values


def estimate(xp: ModuleType, blocks: Moments, *, unbiased: bool, averaged: bool) -> Estimate:
    if averaged:
        counts, usable = blocks.counts, blocks.counts > 1
        samples = xp.clip(usable.sum(0), 1, None)
        variances = blocks.variance * counts / xp.clip(counts - 1, 1, None)
        mean, variance = (xp.where(usable, values, 0).sum(0) / samples for values in (blocks.mean, variances))
        return Estimate(usable.any(0), mean, variance)
    count, mean, variance = pool(xp, blocks)
    return Estimate(count > 1, mean, variance * count / xp.clip(count - 1, 1, None) if unbiased else variance)


def blend(xp: ModuleType, old: Running, batch: Estimate, momentum: float | None, counter: Values | None) -> Running:
    """The new running statistics."""
    weight = 1 / (xp.ones_like(batch.mean) + counter) if momentum is None else momentum
    mean = (1 - weight) * old.mean + weight * batch.mean
    variance = (1 - weight) * old.variance + weight * batch.variance
    largest = xp.finfo(old.variance.dtype).max
    usable = batch.usable & (xp.abs(mean) <= largest) & (variance <= largest)
    return Running(xp.where(usable, mean, old.mean), xp.where(usable, variance, old.variance))


class Part(NamedTuple):
    """Blocks of equal length."""

    blocks: slice
    rows: slice
    shape: tuple[int, int]  # that the rows split into


def even_parts(layout: Layout) -> Iterator[Part]:
    """A longer last block stands alone."""
    if layout.extra_rows == 0:
        yield Part(slice(None), slice(None), (layout.blocks, layout.rows))
        return
    cut = (layout.blocks - 1) * layout.rows
    if layout.blocks > 1:
        yield Part(slice(-1), slice(cut), (layout.blocks - 1, layout.rows))
    yield Part(slice(-1, None), slice(cut, None), (1, layout.rows + layout.extra_rows))
