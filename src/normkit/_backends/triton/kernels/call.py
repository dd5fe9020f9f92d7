"""What kernels are given. All take the same arguments, and pass them on as one `Call`."""

from typing import Any, NamedTuple

import triton
import triton.language as tl


class Variant(NamedTuple):
    """What a kernel is compiled for."""

    backward: bool
    double: bool  # float64 arithmetic, not float32
    wide: bool  # 64-bit offsets
    activation: str
    adds_residual: bool
    uses_bits: bool
    writes_dresidual: bool
    masked: bool
    centred: bool
    from_running: bool
    extended: bool
    has_gamma: bool
    has_beta: bool
    has_running: bool
    # The tile.
    channels_last: bool
    packs_channels: bool  # a byte of gate bits holds eight channels, not eight positions
    whole_rows: bool
    vector: int  # the contiguous axis is a multiple of this
    positions: int
    channels: int
    stages: int  # tiles in flight in a loop


class Call(NamedTuple):
    """Arrays that a call lacks are given as `x`, and never touched."""

    x: Any
    out: Any  # y, or dx
    residual: Any
    mask: Any
    bits: Any
    gamma: Any
    beta: Any
    statistics: Any
    running_mean: Any
    running_var: Any
    counter: Any
    dy: Any
    dresidual: Any
    dgamma: Any
    dbeta: Any
    partials: Any
    tickets: Any
    steps: Any
    momentum: Any  # negative for the plain average
    r_max: Any
    d_max: Any
    eps: Any
    negative_slope: Any
    blocks: Any
    rows: Any
    extra_rows: Any
    groups: Any
    members: Any
    span: Any
    channels: Any
    unit: Any  # channels that one program reduces: whole groups
    splits: Any  # programs that share those channels' positions
    share: Any  # positions for each of them
    finishers: Any  # programs of the second launch that only finish


_FIRST_INTEGER = Call._fields.index("steps")
ARRAYS = Call._fields[:_FIRST_INTEGER]
INTEGERS = [name for name in Call._fields[_FIRST_INTEGER:] if name != "channels"]

# Bits of `steps`.
WRITE = tl.constexpr(1)  # the first launch goes on to write
FINISH = tl.constexpr(2)  # update the running statistics, or write the parameters' gradients
CORRECT = tl.constexpr(4)
COUNTS_BATCHES = tl.constexpr(8)
WANTS_DGAMMA = tl.constexpr(16)
WANTS_DBETA = tl.constexpr(32)
UNBIASED = tl.constexpr(64)
AVERAGED = tl.constexpr(128)
RENORM = tl.constexpr(256)
SINGLE_USES_RUNNING = tl.constexpr(512)

PARTIAL_PLANES = 4


@triton.jit
def has(call, flag: tl.constexpr):
    return (call.steps & flag) != 0


@triton.jit
def only_if(condition, mask):
    """`mask & condition` for a scalar condition, which the interpreter of Triton 3.9 would turn into integers."""
    return tl.where(condition, mask, False)


@triton.jit
def real(value, V: tl.constexpr):
    """In the type of the arithmetic."""
    if V.double:
        return value.to(tl.float64)
    else:
        return value.to(tl.float32)


@triton.jit
def index(value, V: tl.constexpr):
    if V.wide:
        return value.to(tl.int64)
    else:
        return value.to(tl.int32)


@triton.jit
def number(bits):
    """Numbers travel as their bits, because Triton would round a float argument to float32."""
    return bits.to(tl.int64).to(tl.float64, bitcast=True)


@triton.jit
def multiple(value, V: tl.constexpr):
    """Shows the compiler that a value is a multiple of the vector, so that it emits wide loads."""
    return value // V.vector * V.vector
