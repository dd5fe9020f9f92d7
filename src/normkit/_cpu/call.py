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
    parameter_dtype: str
    running_dtype: str
    activation: str | None
    adds_residual: bool
    keeps_bits: bool
    parks_gradient: bool  # the sums' pass stores the activation's gradient in `dz` for the next pass
    writes_dresidual: bool
    masked: bool
    centred: bool

    @property
    def real(self) -> str:
        return "float64" if self.dtype == "float64" else "float32"


# Element types: a name, or the field of `Variant` that holds one.
ADDRESSES = {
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
}
ALIASES = {"real_work": ("work", "real")}
STEP_NUMBERS = ("updates", "momentum", "r_max", "d_max")
PLAN_NUMBERS = ("eps", "negative_slope")
PLAN_INTEGERS = (
    *("blocks", "rows", "extra_rows", "groups", "members", "span", "channels"),
    *("fixed", "extended", "unbiased", "averaged", "renorm", "single_uses_running"),
    *(
        "workers",
        "tile_groups",
        "strips",
        "pieces",
        "splits_span",
        "repeat",
        "fold",
        "streams",
        "reduce_ahead",
        "write_ahead",
    ),
    *("shares_partials", "reals_per_double", "plane", "totals_plane", "worker_stride", "partials_start"),
)
_SLOTS = {name: slot for slot, name in enumerate((*ADDRESSES, *STEP_NUMBERS, *PLAN_NUMBERS, *PLAN_INTEGERS))}


def _packer(*given: str) -> Callable[..., bytes]:
    """Packs the named fields, in the record's order, and zeros for the rest."""
    codes = dict.fromkeys(ADDRESSES, "Q") | dict.fromkeys(STEP_NUMBERS, "d")
    assert list(given) == [name for name in codes if name in given]
    return struct.Struct("".join(code if name in given else "8x" for name, code in codes.items())).pack


_SHARED = ("work", "x", "out", "residual", "mask", "bits", "gamma", "beta", "statistics")
pack_forward = _packer(*_SHARED, "running_mean", "running_var", "counter", *STEP_NUMBERS)
pack_backward = _packer(*_SHARED, "dy", "dz", "dgamma", "dbeta")


def pack_plan(**fields: float) -> bytes:
    layout = f"{len(PLAN_NUMBERS)}d{len(PLAN_INTEGERS)}q"
    return struct.pack(layout, *(fields[name] for name in (*PLAN_NUMBERS, *PLAN_INTEGERS)))


class CallType(types.Type):
    def __init__(self, variant: Variant) -> None:
        self.variant = variant
        super().__init__(f"Call({'_'.join(map(str, variant))})")

    def field(self, name: str) -> Any:
        if name in ADDRESSES or name in ALIASES:
            element = ADDRESSES.get(name) or ALIASES[name][1]
            return PointerType(getattr(self.variant, element, element))
        if name in _SLOTS:
            return types.int64 if name in PLAN_INTEGERS else types.float64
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
    slot = builder.gep(record, [ir.IntType(64)(_SLOTS[ALIASES[name][0] if name in ALIASES else name])])
    value = builder.load(builder.bitcast(slot, context.get_value_type(call.field(name)).as_pointer()))
    # The record never changes, so LLVM may keep its fields in registers across stores.
    value.set_metadata("invariant.load", builder.module.add_metadata([]))
    return value
