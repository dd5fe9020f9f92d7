"""The work done once per statistic, a vector of them at a time, in float64.

Each function covers `size` statistics of one block, from `first` on.
"""

import math

from normkit._backends.cpu.compiler import piece
from normkit._backends.cpu.kernels.call import Call
from normkit._backends.cpu.kernels.memory import Pointer, filled, load, present, rounded, store
from normkit._backends.cpu.kernels.simd import (
    Flags,
    Vector,
    absolute,
    count_true,
    first_lanes,
    square_root,
    where,
    widen,
)
from normkit._backends.cpu.kernels.tiles import (
    CENTRE,
    INTERCEPT,
    OWN_SCALE,
    OWN_SHIFT,
    PARTIAL_PLANES,
    SLOPE,
    Tile,
    partials_of,
    sums_of,
    table_of,
)
from normkit._backends.cpu.machine import LANES
from normkit._core.layout import COUNT, GAIN, MEAN, OFFSET, VARIANCE

# A pivot this many variances from the mean costs digits, so the sums are taken again around the mean.
FAR = 64.0
# Where squares overflow float32, the sums are taken again in this unit.
SMALL_UNIT = 2.0**-70
ATTEMPTS = 3


@piece
def _plane(call: Call, plane: int) -> Pointer:
    return call.statistics + plane * call.blocks * call.groups


@piece
def _counts(call: Call, first: int, lanes: int) -> Vector:
    if call.extended:
        return load(_plane(call, COUNT), first, lanes)
    extra = call.extra_rows if first >= (call.blocks - 1) * call.groups else 0
    return filled(call.work, (call.rows + extra) * call.members * call.span)


@piece
def _at_least_one(counts: Vector) -> Vector:
    return where(counts < 1.0, 1.0, counts)


@piece
def choose_pivots(call: Call, tile: Tile, sample: int, step: int, exists: bool) -> None:
    """For the first attempt at the sums: each statistic's first counted element, at `sample` and every `step` on."""
    table = table_of(call, tile.worker)
    offsets, wanted = table + OWN_SHIFT * call.plane, exists and call.centred
    for group in range(0, tile.groups, LANES):
        store(table, OWN_SCALE * call.plane + group, LANES, filled(table, 1.0))
        lanes = min(tile.groups - group, LANES) if wanted and step == 1 else 0
        store(offsets, group, LANES, 0.0 - load(call.x, sample + group, lanes))
    for group in range(tile.groups if wanted and step > 1 else 0):
        offsets[group] = -call.x[sample + group * step]


@piece
def record_moments(call: Call, tile: Tile, count: float) -> bool:
    """Turn sums of x * unit + offset into count, mean and M2. Returns whether all are accurate.

    Units and offsets are in the planes of OWN_SCALE and OWN_SHIFT, and get new values for another attempt.
    """
    table, sums = table_of(call, tile.worker), sums_of(call, tile.worker)
    partials, inaccurate = partials_of(call, tile.statistic, tile.piece, tile.worker), 0
    for group in range(0, tile.groups, LANES):
        lanes = min(tile.groups - group, LANES)
        total, squares = load(sums, group, lanes), load(sums, call.plane + group, lanes)
        unit = widen(load(table, OWN_SCALE * call.plane + group, lanes))
        offset = widen(load(table, OWN_SHIFT * call.plane + group, lanes))
        distance = total * (1 / max(count, 1.0)) if call.centred else filled(sums, 0.0)
        m2 = squares - total * distance if call.centred else squares
        size = where(unit == 1.0, filled(sums, 1.0), 1 / SMALL_UNIT)
        store(partials, group, lanes, filled(sums, count))
        store(partials, call.partial_plane + group, lanes, (distance - offset) * size)
        store(partials, 2 * call.partial_plane + group, lanes, where(m2 < 0.0, 0.0, m2 * size * size))
        overflowed, far = (squares == math.inf) & (unit == 1.0), squares > m2 * FAR
        if count_true(overflowed | far):
            inaccurate += 1
            offset = where(overflowed, offset * SMALL_UNIT, where(far, offset - distance, offset))
            store(table, OWN_SCALE * call.plane + group, LANES, where(overflowed, SMALL_UNIT, unit))
            store(table, OWN_SHIFT * call.plane + group, LANES, offset)
    return inaccurate == 0


@piece
def _merged(
    count: Vector, mean: Vector, m2: Vector, more: Vector, more_mean: Vector, more_m2: Vector
) -> tuple[Vector, ...]:
    """The moments of two sets joined (Chan, Golub and LeVeque's update)."""
    share, step = more / (count + more), more_mean - mean
    mean = where(count == 0.0, more_mean, where(more == 0.0, mean, mean + step * share))
    m2 = where(count == 0.0, more_m2, where(more == 0.0, m2, m2 + more_m2 + step * step * count * share))
    return count + more, mean, m2


@piece
def _partial_moments(call: Call, partials: Pointer, lanes: int) -> tuple[Vector, ...]:
    return (
        load(partials, 0, lanes),
        load(partials, call.partial_plane, lanes),
        load(partials, 2 * call.partial_plane, lanes),
    )


@piece
def merge_moments(call: Call, first: int, size: int, worker: int) -> None:
    for offset in range(0, size, LANES):
        lanes = min(size - offset, LANES)
        count, mean, m2 = _partial_moments(call, partials_of(call, first, 0, worker) + offset, lanes)
        for part in range(1, call.pieces):
            more, more_mean, more_m2 = _partial_moments(call, partials_of(call, first, part, worker) + offset, lanes)
            count, mean, m2 = _merged(count, mean, m2, more, more_mean, more_m2)
        store(_plane(call, MEAN), first + offset, lanes, mean)
        store(_plane(call, VARIANCE), first + offset, lanes, m2 / _at_least_one(count))
        if call.extended:
            store(_plane(call, COUNT), first + offset, lanes, count)


@piece
def _moments(call: Call, first: int, lanes: int) -> tuple[Vector, Vector]:
    return load(_plane(call, MEAN), first, lanes), load(_plane(call, VARIANCE), first, lanes)


@piece
def _running(call: Call, group: int, lanes: int) -> tuple[Vector, Vector]:
    return widen(load(call.running_mean, group, lanes)), widen(load(call.running_var, group, lanes))


@piece
def _clipped(values: Vector, low: float, high: float) -> Vector:
    return where(values < low, low, where(values > high, high, values))


@piece
def _is_single(call: Call, counts: Vector) -> Flags:
    """Statistics of one value, for which the running ones serve."""
    return (counts == 1.0) & (call.single_uses_running != 0)


@piece
def correct(call: Call, first: int, size: int) -> None:
    """Bring in the running statistics: in place of the batch's, or as renorm's r and d."""
    for statistic in range(first, first + size if call.from_running or call.extended else first, LANES):
        lanes = min(first + size - statistic, LANES)
        gain, offset = filled(call.work, 1.0), filled(call.work, 0.0)
        if call.from_running or call.single_uses_running or call.renorm:
            running_mean, running_var = _running(call, statistic % call.groups, lanes)
            if call.from_running:
                store(_plane(call, MEAN), statistic, lanes, running_mean)
                store(_plane(call, VARIANCE), statistic, lanes, running_var)
            else:
                (mean, variance), running_std = _moments(call, statistic, lanes), square_root(running_var + call.eps)
                r, d = square_root(variance + call.eps) / running_std, (mean - running_mean) / running_std
                if call.renorm:
                    gain, offset = _clipped(r, 1 / call.r_max, call.r_max), _clipped(d, -call.d_max, call.d_max)
                single = _is_single(call, _counts(call, statistic, lanes))
                gain, offset = where(single, r, gain), where(single, d, offset)
        if call.extended:
            store(_plane(call, GAIN), statistic, lanes, gain)
            store(_plane(call, OFFSET), statistic, lanes, offset)


@piece
def _scale(call: Call, first: int, lanes: int, variance: Vector) -> Vector:
    gain = load(_plane(call, GAIN), first, lanes) if call.extended else filled(call.work, 1.0)
    return gain / square_root(variance + call.eps)


@piece
def standardize(call: Call, tile: Tile) -> None:
    """Fills the planes for x_hat = (x - CENTRE) * OWN_SCALE + OWN_SHIFT, an entry a statistic.

    The centre is the mean rounded to the type of the arithmetic. The shift restores the rest.
    """
    table = table_of(call, tile.worker)
    for group in range(0, tile.groups, LANES):
        first, lanes = tile.statistic + group, min(tile.groups - group, LANES)
        mean, variance = _moments(call, first, lanes)
        scale = _scale(call, first, lanes, variance)
        shift = (rounded(table, mean) - mean) * scale
        if call.extended:
            shift += load(_plane(call, OFFSET), first, lanes)
        store(table, CENTRE * call.plane + group, LANES, mean)
        store(table, OWN_SCALE * call.plane + group, LANES, scale)
        store(table, OWN_SHIFT * call.plane + group, LANES, shift)


@piece
def find_gradient_line(call: Call, tile: Tile) -> None:
    """Fills SLOPE and INTERCEPT of dx in x - centre, from sum(gamma dz) and sum(gamma dz (x - centre))."""
    table, partials = table_of(call, tile.worker), partials_of(call, tile.statistic, 0, tile.worker)
    for group in range(0, tile.groups, LANES):
        first, lanes = tile.statistic + group, min(tile.groups - group, LANES)
        plain, products = load(partials, group, lanes), load(partials, call.partial_plane + group, lanes)
        (mean, variance), counts = _moments(call, first, lanes), _counts(call, first, lanes)
        rest, spread = mean - rounded(table, mean), variance + call.eps
        per_variance = rounded(table, _scale(call, first, lanes, variance)) / (counts * spread) * -1.0
        slope = per_variance * (products - rest * plain)
        intercept = per_variance * spread * plain - rest * slope if call.centred else filled(call.work, 0.0)
        constant = (counts == 0.0) | _is_single(call, counts)
        store(table, SLOPE * call.plane + group, LANES, where(constant, 0.0, slope))
        store(table, INTERCEPT * call.plane + group, LANES, where(constant, 0.0, intercept))


@piece
def merge_gradient_sums(call: Call) -> None:
    """Add every piece's sums to the first's."""
    first = partials_of(call, 0, 0, 0)
    for part in range(1, call.pieces):
        for index in range(0, 2 * call.partial_plane, LANES):
            more = load(first, part * PARTIAL_PLANES * call.partial_plane + index, LANES)
            store(first, index, LANES, load(first, index, LANES) + more)


@piece
def _batch_moments(call: Call, group: int, lanes: int) -> tuple[Flags, Vector, Vector]:
    """Whether the batch says anything about some channels, and their mean and variance over all blocks."""
    count = mean = m2 = filled(call.work, 0.0)
    for block in range(call.blocks):
        more = _counts(call, block * call.groups + group, lanes)
        more_mean, variance = _moments(call, block * call.groups + group, lanes)
        if call.averaged:
            count += where(more > 1.0, filled(call.work, 1.0), 0.0)
            mean += where(more > 1.0, more_mean, 0.0)
            m2 += where(more > 1.0, variance * more / (more - 1.0), 0.0)
        else:
            count, mean, m2 = _merged(count, mean, m2, more, more_mean, variance * more)
    if call.averaged:
        return count > 0.0, mean / count, m2 / count
    return count > 1.0, mean, m2 / (count - call.unbiased)


@piece
def update_running(call: Call) -> None:
    """A negative momentum asks for the plain average of all batches so far."""
    weight = call.momentum if call.momentum >= 0 else 1 / (call.counter[0] + 1)
    for group in range(0, call.groups, LANES):
        lanes = min(call.groups - group, LANES)
        informative, mean, variance = _batch_moments(call, group, lanes)
        if not count_true(informative & first_lanes(lanes)):
            return
        old_mean, old_variance = _running(call, group, lanes)
        mean = rounded(call.running_mean, old_mean * (1 - weight) + mean * weight)
        variance = rounded(call.running_var, old_variance * (1 - weight) + variance * weight)
        finite = (absolute(mean) < math.inf) & (absolute(variance) < math.inf)
        store(call.running_mean, group, lanes, where(finite, mean, old_mean))
        store(call.running_var, group, lanes, where(finite, variance, old_variance))
    if present(call.counter):
        call.counter[0] += 1
