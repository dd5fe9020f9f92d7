"""The one function that is launched. `STEP` picks what it runs."""

import triton
import triton.language as tl

from normkit._backends.triton.kernels import channels, merging
from normkit._backends.triton.kernels import rows as by_rows
from normkit._backends.triton.kernels.call import INTEGERS, WRITTEN_STATE, Call, index, number, real_number


def _name_in_profiles(specialization) -> str:
    step, backward = specialization.constants["STEP"], specialization.constants["V"].backward
    return f"normkit_{step}_backward" if backward and "backward" not in step else f"normkit_{step}"


@triton.jit(
    do_not_specialize=list(INTEGERS), do_not_specialize_on_alignment=list(WRITTEN_STATE), repr=_name_in_profiles
)
def normkit_kernel(
    x, out, residual, mask, bits, gamma, beta, slope, shortcut, total, statistics, running_mean, running_var, counter,
    dy, dresidual, dgamma, dbeta, dslope, partials, tickets,
    steps: tl.int64, momentum: tl.int64, r_max: tl.int64, d_max: tl.int64, eps: tl.int64, negative_slope: tl.int64,
    blocks: tl.int64, rows: tl.int64, extra_rows: tl.int64, groups: tl.int64, members: tl.int64, span: tl.int64,
    fold: tl.int64, unit: tl.int64, splits: tl.int64, share: tl.int64, stretch: tl.int64, set_blocks: tl.int64,
    STEP: tl.constexpr, V: tl.constexpr,
):  # fmt: skip
    call = Call(
        x, out, residual, mask, bits, gamma, beta, slope, shortcut, total, statistics, running_mean, running_var,
        counter, dy, dresidual, dgamma, dbeta, dslope, partials, tickets,
        steps.to(tl.int32), number(momentum), number(r_max), number(d_max),
        real_number(eps, V), real_number(negative_slope, V),
        index(blocks, V), index(rows, V), index(extra_rows, V), index(groups, V), index(members, V), index(span, V),
        index(fold, V), index(unit, V), index(splits, V), index(share, V), index(stretch, V),
        index(set_blocks, V), index(groups, V) * index(members, V) * index(fold, V),
    )  # fmt: skip
    if STEP == "reduce":
        channels.reduce(call, V)
    elif STEP == "write":
        channels.write(call, V)
    elif STEP == "publish":
        merging.publish_shared(call, V)
    elif STEP == "finish":
        merging.finish(call, V)
    elif STEP == "rows_forward":
        by_rows.forward(call, V)
    elif STEP == "reduce_long_rows":
        by_rows.reduce_long_rows(call, V)
    elif STEP == "rows_backward":
        by_rows.backward(call, V)
    else:
        by_rows.finish(call, V)
