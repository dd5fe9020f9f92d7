"""What kernels are given. All take the same arguments, and pass them on as one `Call`."""

from typing import Any, NamedTuple

import triton
import triton.language as tl


class Variant(NamedTuple):
    """What a kernel is compiled for. A step that does not read a field leaves it at its default."""

    double: bool  # float64 arithmetic, not float32
    wide: bool  # 64-bit offsets
    backward: bool
    extended: bool
    has_running: bool
    activation: str = ""
    adds_residual: bool = False
    uses_bits: bool = False
    writes_dresidual: bool = False
    masked: bool = False
    centred: bool = True
    from_running: bool = False
    has_gamma: bool = False
    has_beta: bool = False
    sums_beta: bool = False
    has_sets: bool = False
    set_a_row: bool = False
    adds_shortcut: bool = False
    has_total: bool = False  # forward: it is written. Backward: it may have a gradient
    # The fields of `tiling.Tile`.
    positions: int = 1
    channels: int = 1
    vector: int = 1
    stages: int = 1
    channels_last: bool = False
    packs_channels: bool = False
    folded: bool = False
    grouped: bool = False
    one_pass: bool = False
    fan: int = 1
    chunks: int = 0


class Call(NamedTuple):
    """Arrays that a call lacks are null, and never touched."""

    x: Any
    out: Any  # y, or dx
    residual: Any
    mask: Any
    bits: Any
    gamma: Any
    beta: Any
    slope: Any
    shortcut: Any
    total: Any  # or its gradient
    statistics: Any
    running_mean: Any
    running_var: Any
    counter: Any
    dy: Any
    dresidual: Any
    dgamma: Any
    dbeta: Any  # or in the forward pass, a copy of beta
    dslope: Any
    partials: Any
    tickets: Any
    steps: Any
    momentum: Any  # negative for the plain average
    r_max: Any
    d_max: Any
    eps: Any
    negative_slope: Any
    blocks: Any
    rows: Any  # of `fold` rows each
    extra_rows: Any
    groups: Any
    members: Any
    span: Any
    fold: Any  # rows that lie side by side, so that they fill whole tiles
    unit: Any  # columns that are finished together: whole groups
    splits: Any  # programs that share a strip of columns
    share: Any  # positions for each of them
    stretch: Any  # positions for each program that only writes, or columns for each that shares a long row
    set_blocks: Any  # that share a set of parameters
    channels: Any  # columns: `fold` times the channels


ARRAYS, INTEGERS = Call._fields[: Call._fields.index("steps")], Call._fields[Call._fields.index("steps") : -1]
WRITTEN_STATE = ("running_mean", "running_var", "counter")  # for which no aligned copy could stand in

# Bits of `steps`.
WRITE = tl.constexpr(1)  # a launch of one pass goes on to write
FINISH = tl.constexpr(2)  # update the running statistics, or write the parameters' gradients
HAS_BITS = tl.constexpr(4)
COUNTS_BATCHES = tl.constexpr(8)
WANTS_DGAMMA = tl.constexpr(16)
WANTS_DBETA = tl.constexpr(32)
UNBIASED = tl.constexpr(64)
AVERAGED = tl.constexpr(128)
RENORM = tl.constexpr(256)
SINGLE_USES_RUNNING = tl.constexpr(512)
WANTS_DSLOPE = tl.constexpr(1024)
HAS_DTOTAL = tl.constexpr(2048)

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
def real_number(bits, V: tl.constexpr):
    """One that travels in the type of the arithmetic."""
    if V.double:
        return number(bits)
    else:
        return bits.to(tl.int32).to(tl.float32, bitcast=True)


@triton.jit
def multiple(value, V: tl.constexpr):
    """Shows the compiler that a value is a multiple of the vector, so that it emits wide loads."""
    return value // V.vector * V.vector
