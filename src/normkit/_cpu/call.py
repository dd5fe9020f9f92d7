"""The record that carries a call's addresses and sizes into a kernel.

Python packs it into bytes, and a kernel reads it as `call.x`, `call.rows` and so on. The fields
of its `Variant` read the same way, but are constants of the compiled code.
"""

import struct
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

from llvmlite import ir
from numba import types
from numba.core.typing.templates import AttributeTemplate
from numba.extending import infer_getattr, lower_getattr_generic, models, register_model

from normkit._cpu.memory import PointerType

Call: TypeAlias = Any

# The steps that one entry into a kernel can run, in this order.
REDUCE, MERGE, CORRECT, WRITE, FINISH = 1, 2, 4, 8, 16


class Variant(NamedTuple):
    """What a kernel is compiled for."""

    order: str
    dtype: str
    parameter_dtype: str = "float32"
    running_dtype: str = "float32"
    activation: str | None = None
    adds_residual: bool = False
    keeps_bits: bool = False
    parks_gradient: bool = False  # the sums' pass stores the activation's gradient in `dz` for the next pass
    writes_dresidual: bool = False
    masked: bool = False
    centred: bool = True
    one_pass: bool = False  # dx waits for no sum, so the sums' pass writes it
    periodic: bool = False  # rows are groups of short runs: see `rows.py`
    sums_in_float64: bool = False

    @property
    def real(self) -> str:
        return "float64" if self.dtype == "float64" else "float32"


class Record:
    """The fields that a family of kernels reads, eight bytes each.

    An address has its element type: a name, or the property of `Variant` that holds one.
    """

    def __init__(self, addresses: dict[str, str], numbers: tuple[str, ...], integers: tuple[str, ...]) -> None:
        self.addresses = addresses
        self.codes = dict.fromkeys(addresses, "Q") | dict.fromkeys(numbers, "d") | dict.fromkeys(integers, "q")
        self.slots = {name: slot for slot, name in enumerate(self.codes)}

    def pack(self, **fields: float) -> bytes:
        """Fields left out are 0."""
        return struct.pack("".join(self.codes.values()), *[fields.get(name, 0) for name in self.codes])

    def packer(self, given: tuple[str, ...], last: str) -> Callable[..., bytes]:
        """Quickly packs the record up to `last`, from values in the record's order."""
        names = list(self.codes)[: self.slots[last] + 1]
        assert list(given) == [name for name in names if name in given]
        return struct.Struct("".join(self.codes[name] if name in given else "8x" for name in names)).pack


_STEP_NUMBERS = ("updates", "momentum", "r_max", "d_max")
NORM = Record(
    {
        "work": "float64",
        "x": "dtype",
        "out": "dtype",  # y, or dx
        "residual": "dtype",  # may be y
        "mask": "bool",
        "bits": "bool",
        "gamma": "parameter_dtype",
        "beta": "parameter_dtype",
        "statistics": "float64",
        "running_mean": "running_dtype",
        "running_var": "running_dtype",
        "counter": "int64",
        "dy": "dtype",  # may be dx
        "dz": "dtype",  # the residual's gradient, or else dx
        "dgamma": "parameter_dtype",
        "dbeta": "parameter_dtype",
    },
    (*_STEP_NUMBERS, "eps", "negative_slope"),
    (
        *("blocks", "rows", "extra_rows", "groups", "members", "span", "channels"),
        *("fixed", "extended", "unbiased", "averaged", "renorm", "single_uses_running"),
        *("workers", "tile_groups", "strips", "pieces", "splits_span", "repeat", "fold", "period"),
        *("streams", "reduce_ahead", "write_ahead"),
        *(
            "shares_partials",
            "reals_per_double",
            "plane",
            "totals_plane",
            "partial_plane",
            "worker_stride",
            "partials_start",
        ),
    ),
)
_ALIASES = {"real_work": ("work", "real")}

_SHARED = ("work", "x", "out", "residual", "mask", "bits", "gamma", "beta", "statistics")
pack_forward = NORM.packer((*_SHARED, "running_mean", "running_var", "counter", *_STEP_NUMBERS), "d_max")
pack_backward = NORM.packer((*_SHARED, "dy", "dz", "dgamma", "dbeta"), "d_max")


def pack_plan(**fields: float) -> bytes:
    """The rest of the record, which stays the same from call to call."""
    return NORM.pack(**fields)[8 * NORM.slots["eps"] :]


class CallType(types.Type):
    def __init__(self, variant: Variant, record: Record) -> None:
        """`variant.order` decides the record, so the name need not mention it."""
        self.variant, self.record = variant, record
        super().__init__(f"Call({'_'.join(map(str, variant))})")

    def field(self, name: str) -> Any:
        if name in self.record.addresses or name in _ALIASES:
            element = self.record.addresses.get(name) or _ALIASES[name][1]
            return PointerType(getattr(self.variant, element, element))
        if name in self.record.codes:
            return types.int64 if self.record.codes[name] == "q" else types.float64
        return types.boolean if isinstance(getattr(self.variant, name, None), bool) else None


@register_model(CallType)
class CallModel(models.PrimitiveModel):
    def __init__(self, manager: Any, call: CallType) -> None:
        super().__init__(manager, call, ir.IntType(64).as_pointer())


@infer_getattr
class CallAttributes(AttributeTemplate):
    key = CallType

    def generic_resolve(self, call: CallType, name: str) -> Any:
        return call.field(name)


@lower_getattr_generic(CallType)
def _read_field(context: Any, builder: Any, call: CallType, record: Any, name: str) -> Any:
    if name in Variant._fields:
        return context.get_constant(types.boolean, getattr(call.variant, name))
    slot = builder.gep(record, [ir.IntType(64)(call.record.slots[_ALIASES[name][0] if name in _ALIASES else name])])
    value = builder.load(builder.bitcast(slot, context.get_value_type(call.field(name)).as_pointer()))
    # The record never changes, so LLVM may keep its fields in registers across stores.
    value.set_metadata("invariant.load", builder.module.add_metadata([]))
    return value
