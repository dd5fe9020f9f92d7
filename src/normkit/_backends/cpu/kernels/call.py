"""The record that carries a call's addresses and sizes into a kernel.

Python packs it into bytes, and a kernel reads it as `call.x`, `call.rows` and so on. The fields
of its `Variant` read the same way, but are constants of the compiled code.
"""

from collections.abc import Callable, Sequence
from struct import Struct
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core.typing.templates import AttributeTemplate
from numba.extending import infer_getattr, intrinsic, lower_getattr_generic, models, register_model

from normkit._backends.cpu.kernels.memory import PointerType
from normkit._backends.cpu.kernels.simd import Emitter

type Call = Any  # exists only inside compiled code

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
    learns_slope: bool = False
    set_a_row: bool = False
    adds_shortcut: bool = False  # backward: adds the sum's own gradient, where it has one
    copies_input: bool = False
    sums_in_float64: bool = False
    channels_first: bool = False  # of a joint step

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

    def packer(self, first: str | None = None, last: str | None = None) -> Callable[..., bytes]:
        """A function that packs the fields from `first` to `last`, given by keyword. Those left out are 0."""
        names = list(self.codes)[self.slots.get(first or "") : self.slots[last] + 1 if last else None]
        # Generated, as a named tuple's constructor is: going through a dict would take longer than a small kernel.
        return eval(f"lambda *, {'=0, '.join(names)}=0: pack({', '.join(names)})", {"pack": self.struct(names).pack})

    def struct(self, given: Sequence[str], last: str | None = None) -> Struct:
        """For values in the record's order. With `last`, it starts at the first field and ends there, 0 between."""
        names = list(self.codes)[: self.slots[last] + 1] if last else given
        assert list(given) == [name for name in names if name in given]
        return Struct("".join(self.codes[name] if name in given else "8x" for name in names))


NORM = Record(
    addresses={
        "work": "float64",
        "out": "dtype",  # y, or dx
        "dy": "dtype",  # may be dx
        "dz": "dtype",  # the residual's gradient, or else dx
        "dweight": "parameter_dtype",
        "dbias": "parameter_dtype",
        "dslope": "parameter_dtype",
        "dtotal": "dtype",
        "statistics": "float64",
        "bits": "bool",
        "x": "dtype",
        "weight": "parameter_dtype",
        "bias": "parameter_dtype",
        "slope": "parameter_dtype",
        "augend": "dtype",  # with the shortcut, what a kernel fills x from
        "shortcut": "dtype",
        "copy": "dtype",
        "residual": "dtype",  # may be y
        "mask": "bool",
        "running_mean": "running_dtype",
        "running_var": "running_dtype",
        "counter": "int64",
    },
    numbers=("updates", "momentum", "r_max", "d_max", "eps", "negative_slope"),
    integers=(
        *("blocks", "rows", "extra_rows", "groups", "members", "span", "channels"),
        *("from_running", "extended", "unbiased", "averaged", "renorm", "single_uses_running"),
        *("workers", "tile_groups", "strips", "pieces", "splits_span", "repeat", "fold", "period"),
        *("reduce_ahead", "write_ahead", "shares_partials", "reals_per_double"),
        *("plane", "totals_plane", "partial_plane", "worker_stride", "partials_start"),
        *("set_stride", "totals_stride", "streams"),
    ),
)
_ALIASES = {"real_work": ("work", "real")}

pack_bounds = NORM.packer(first="r_max", last="d_max")
# In parts, as Python passes more than 15 keywords through a dict.
pack_job = NORM.packer(first="eps", last="single_uses_running")
pack_tiling = NORM.packer(first="workers", last="write_ahead")
pack_work_area = NORM.packer(first="shares_partials", last="totals_stride")
pack_streams = NORM.packer(first="streams")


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


def narrowing(*kept: str) -> Any:
    """A kernel function that gives the call without its variant's other fields, which can then not be read.

    Pieces are compiled once for each type of call, so variants share those that are given this one.
    """

    @intrinsic
    def narrow(_: Any, call: CallType) -> Emitter:
        variant = Variant._make(value if name in kept else None for name, value in call.variant._asdict().items())
        return CallType(variant, call.record)(call), lambda context, builder, signature, values: values[0]

    return narrow


_TYPES = ("dtype", "parameter_dtype", "running_dtype", "centred")
bare, unfused = narrowing(*_TYPES), narrowing(*_TYPES, "order", "masked", "periodic", "learns_slope")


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
