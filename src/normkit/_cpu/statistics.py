"""The work done once per statistic: merging, correcting, and updating the running values."""

import math

from normkit._cpu.call import Call
from normkit._cpu.compiler import piece
from normkit._cpu.memory import Pointer, present, rounded
from normkit._cpu.tiles import PARTIAL_SIZE, partials_of
from normkit._layout import COUNT, GAIN, MEAN, OFFSET, VARIANCE

# A pivot this many variances from the mean costs digits, so the sums are taken again around the mean.
FAR = 64.0
# Where squares overflow float32, the sums are taken again in this unit.
SMALL_UNIT = 2.0**-70
ATTEMPTS = 3


@piece
def plane_of(call: Call, plane: int) -> Pointer:
    return call.statistics + plane * call.blocks * call.groups


@piece
def count_of(call: Call, statistic: int) -> float:
    if call.extended:
        return plane_of(call, COUNT)[statistic]
    extra = call.extra_rows if statistic >= (call.blocks - 1) * call.groups else 0
    return float((call.rows + extra) * call.members * call.span)


@piece
def record_moments(
    call: Call, partial: Pointer, count: float, unit: float, offset: float, total: float, squares: float
) -> tuple[bool, float, float]:
    """Turn sums of x * unit + offset into count, mean and M2.

    Returns whether they are accurate, and the unit and offset for another attempt.
    """
    distance = total * (1 / max(count, 1.0)) if call.centred else 0.0
    m2 = squares - total * distance if call.centred else squares
    size = 1.0 if unit == 1 else 1 / SMALL_UNIT
    partial[0] = count
    partial[1] = (distance - offset) * size
    partial[2] = 0.0 if m2 < 0 else m2 * size * size
    if squares == math.inf and unit == 1:
        return False, SMALL_UNIT, offset * SMALL_UNIT
    return not squares > FAR * m2, unit, rounded(call.real_work, offset - distance)


@piece
def merged(count: float, mean: float, m2: float, more: float, more_mean: float, more_m2: float) -> tuple[float, ...]:
    """The moments of two sets joined (Chan, Golub and LeVeque's update)."""
    if count == 0 or more == 0:
        return (more, more_mean, more_m2) if count == 0 else (count, mean, m2)
    share, step = more / (count + more), more_mean - mean
    return count + more, mean + step * share, m2 + more_m2 + step * step * count * share


@piece
def merge_moments(call: Call, first: int, statistics: int, worker: int) -> None:
    partials = partials_of(call, first, 0, worker)
    for offset in range(statistics):
        partial = partials + offset * PARTIAL_SIZE
        count, mean, m2 = partial[0], partial[1], partial[2]
        for _ in range(1, call.pieces):
            partial = partial + call.blocks * call.groups * PARTIAL_SIZE
            count, mean, m2 = merged(count, mean, m2, partial[0], partial[1], partial[2])
        plane_of(call, MEAN)[first + offset] = mean
        plane_of(call, VARIANCE)[first + offset] = m2 / max(count, 1.0)
        if call.extended:
            plane_of(call, COUNT)[first + offset] = count


@piece
def correct(call: Call, first: int, statistics: int) -> None:
    """Bring in the running statistics: in place of the batch's, or as renorm's r and d."""
    if not (call.fixed or call.extended):
        return
    means, variances = plane_of(call, MEAN), plane_of(call, VARIANCE)
    for statistic in range(first, first + statistics):
        gain, offset = 1.0, 0.0
        if call.fixed:
            means[statistic], variances[statistic] = call.running_mean[statistic], call.running_var[statistic]
        else:
            single = call.single_uses_running != 0 and count_of(call, statistic) == 1
            if single or call.renorm:
                group = statistic % call.groups
                running_std = math.sqrt(call.running_var[group] + call.eps)
                gain = math.sqrt(variances[statistic] + call.eps) / running_std
                offset = (means[statistic] - call.running_mean[group]) / running_std
                if not single:
                    gain = min(max(gain, 1 / call.r_max), call.r_max)
                    offset = min(max(offset, -call.d_max), call.d_max)
        if call.extended:
            plane_of(call, GAIN)[statistic] = gain
            plane_of(call, OFFSET)[statistic] = offset


@piece
def standardizer(call: Call, statistic: int) -> tuple[float, float, float]:
    """(centre, scale, shift) with x_hat = (x - centre) * scale + shift.

    The centre is the mean rounded to the type of the arithmetic. The shift restores the rest.
    """
    mean = plane_of(call, MEAN)[statistic]
    centre = rounded(call.real_work, mean)
    scale, shift = 1 / math.sqrt(plane_of(call, VARIANCE)[statistic] + call.eps), 0.0
    if call.extended:
        scale *= plane_of(call, GAIN)[statistic]
        shift = plane_of(call, OFFSET)[statistic]
    return centre, scale, shift + (centre - mean) * scale


@piece
def gradient_line(call: Call, statistic: int, scale: float, sums: Pointer) -> tuple[float, float]:
    """The slope and intercept of dx in x - centre, from sum(gamma dz) and sum(gamma dz (x - centre))."""
    if call.fixed:
        return 0.0, 0.0
    count = count_of(call, statistic)
    if count == 0 or (count == 1 and call.single_uses_running):
        return 0.0, 0.0
    mean = plane_of(call, MEAN)[statistic]
    rest = mean - rounded(call.real_work, mean)
    spread = plane_of(call, VARIANCE)[statistic] + call.eps
    per_variance = -scale / (count * spread)
    slope, weight = per_variance * (sums[1] - rest * sums[0]), per_variance * spread
    return slope, weight * sums[0] - rest * slope if call.centred else 0.0


@piece
def merge_gradient_sums(call: Call) -> None:
    """Add every piece's sums to the first's."""
    size = call.blocks * call.groups * PARTIAL_SIZE
    first = partials_of(call, 0, 0, 0)
    for part in range(1, call.pieces):
        for index in range(0, size, PARTIAL_SIZE):
            first[index] += first[part * size + index]
            first[index + 1] += first[part * size + index + 1]


@piece
def _batch_moments(call: Call, group: int) -> tuple[bool, float, float]:
    """Whether the batch says anything about a channel, and its mean and variance over all blocks."""
    count = mean = m2 = 0.0
    for block in range(call.blocks):
        statistic = block * call.groups + group
        more, variance = count_of(call, statistic), plane_of(call, VARIANCE)[statistic]
        if not call.averaged:
            count, mean, m2 = merged(count, mean, m2, more, plane_of(call, MEAN)[statistic], variance * more)
        elif more > 1:
            count += 1
            mean += plane_of(call, MEAN)[statistic]
            m2 += variance * more / (more - 1)
    if call.averaged:
        return count > 0, mean / count, m2 / count
    return count > 1, mean, m2 / (count - call.unbiased)


@piece
def update_running(call: Call) -> None:
    """A negative momentum asks for the plain average of all batches so far."""
    weight = call.momentum if call.momentum >= 0 else 1 / (call.counter[0] + 1)
    for group in range(call.groups):
        informative, mean, variance = _batch_moments(call, group)
        if not informative:
            return
        mean = (1 - weight) * call.running_mean[group] + weight * mean
        variance = (1 - weight) * call.running_var[group] + weight * variance
        if math.isfinite(rounded(call.running_mean, mean) + rounded(call.running_var, variance)):
            call.running_mean[group], call.running_var[group] = mean, variance
    if present(call.counter):
        call.counter[0] += 1
