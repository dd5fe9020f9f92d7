"""Typed addresses for kernels. 16-bit floats are converted in registers, to and from float32.

`pointer[i]` reads or writes one element as a float64, and `pointer + i` moves by elements.
"""

import operator
from typing import Any

from llvmlite import binding, ir
from numba import types
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from normkit._backends.cpu.kernels.simd import (
    DOUBLES,
    FLAGS,
    SINGLES,
    Emitter,
    broadcast,
    call_llvm,
    constant,
    emit_first_lanes,
    lanes_of,
    picked,
    suffix,
)
from normkit._backends.cpu.machine import AVX, AVX512, CACHE_LINE, CONVERTS_BFLOAT16, LANES

type Pointer = Any

binding.initialize_native_asmparser()  # for the one instruction in `_emit_stream`

BYTE, SHORT, INT, LONG = (ir.IntType(bits) for bits in (8, 16, 32, 64))
SINGLE, DOUBLE = ir.FloatType(), ir.DoubleType()
STORED = {"float64": DOUBLE, "float32": SINGLE, "bfloat16": SHORT, "float16": SHORT, "bool": BYTE, "int64": LONG}
_BITS = {"double": 64, "float": 32, "i16": 16}
_LOADED = {"float64": DOUBLES, "bool": FLAGS}
_SCALARS = {"bool": types.boolean, "int64": types.int64}


class PointerType(types.Type):
    def __init__(self, element: str) -> None:
        self.element = element
        self.vector = _LOADED.get(element, SINGLES)
        self.scalar = _SCALARS.get(element, types.float64)
        super().__init__(f"Pointer({element})")


@register_model(PointerType)
class PointerModel(models.PrimitiveModel):
    def __init__(self, manager: Any, pointer: PointerType) -> None:
        super().__init__(manager, pointer, STORED[pointer.element].as_pointer())


class _BFloat16(ir.Type):
    def _to_string(self) -> str:
        return "bfloat"


def _like(value: Any, element: Any) -> Any:
    return lanes_of(element) if isinstance(value.type, ir.VectorType) else element


def decode(builder: Any, element: str, raw: Any) -> Any:
    if element == "bool":
        return builder.icmp_unsigned("!=", raw, raw.type(None))
    if element == "float16":
        return builder.fpext(builder.bitcast(raw, _like(raw, ir.HalfType())), _like(raw, SINGLE))
    if element == "bfloat16":
        word = _like(raw, INT)
        bits = builder.shl(builder.zext(raw, word), word(16))
        return builder.bitcast(bits, _like(raw, SINGLE))
    return raw


def encode(builder: Any, element: str, value: Any) -> Any:
    if element in ("float64", "int64"):
        return value
    value = builder.fptrunc(value, _like(value, SINGLE))
    if element == "float32":
        return value
    if element == "float16" or (CONVERTS_BFLOAT16 and isinstance(value.type, ir.VectorType)):
        narrow = ir.HalfType() if element == "float16" else _BFloat16()
        return builder.bitcast(builder.fptrunc(value, _like(value, narrow)), _like(value, SHORT))
    if isinstance(value.type, ir.VectorType):
        return _round_to_bfloat16(builder, value)
    return builder.extract_element(_round_to_bfloat16(builder, broadcast(builder, value)), INT(0))


def _round_to_bfloat16(builder: Any, vector: Any) -> Any:
    """To the nearest even, in 16-bit lanes to save instructions. A NaN must be quiet, as arithmetic makes it."""

    def apply(name: str, a: Any, b: Any) -> Any:
        return call_llvm(builder, f"llvm.{name}.{suffix(a.type)}", a.type, [a, b])

    # AVX2 packs within each half of a register. Working in that order, which is its own inverse, saves a shuffle.
    order = [*range(4), *range(8, 12), *range(4, 8), *range(12, 16)] if AVX and not AVX512 else range(LANES)
    halves = builder.bitcast(vector, ir.VectorType(SHORT, 2 * LANES))
    low, high = (picked(builder, halves, halves, [2 * lane + half for lane in order]) for half in (0, 1))
    even = builder.and_(builder.not_(high), constant(SHORT, 1))
    carry = builder.lshr(apply("usub.sat", low, even), constant(SHORT, 15))
    # A carry must not turn a NaN into a zero: the minimum guards positive ones, and saturation negative ones.
    nearest = apply("uadd.sat", apply("smin", high, constant(SHORT, 0x7FC0)), carry)
    return picked(builder, nearest, nearest, order)


@type_callable(operator.add)
def _type_offset(context: Any) -> Any:
    return lambda pointer, index: pointer if isinstance(pointer, PointerType) else None


@type_callable(operator.getitem)
def _type_get(context: Any) -> Any:
    return lambda pointer, index: pointer.scalar if isinstance(pointer, PointerType) else None


@type_callable(operator.setitem)
def _type_set(context: Any) -> Any:
    return lambda pointer, index, value: types.none if isinstance(pointer, PointerType) else None


@lower_builtin(operator.add, PointerType, types.Integer)
def _offset(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    return builder.gep(values[0], [values[1]])


@lower_builtin(operator.getitem, PointerType, types.Integer)
def _get(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    pointer = signature.args[0]
    value = decode(builder, pointer.element, builder.load(builder.gep(values[0], [values[1]])))
    return builder.fpext(value, DOUBLE) if pointer.scalar == types.float64 else value


@lower_builtin(operator.setitem, PointerType, types.Integer, types.Number)
def _set(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    pointer = signature.args[0]
    value = context.cast(builder, values[2], signature.args[2], pointer.scalar)
    builder.store(encode(builder, pointer.element, value), builder.gep(values[0], [values[1]]))
    return context.get_dummy_value()


@intrinsic
def present(_: Any, pointer: Any) -> Emitter:
    """False for a null address, which stands for an array that was left out."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.icmp_unsigned("!=", values[0], values[0].type(None))

    return types.boolean(pointer), emit


@intrinsic
def rounded(_: Any, pointer: Any, vector: Any) -> Emitter:
    """A float64 vector as it would read back after being stored through `pointer`."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        stored = encode(builder, pointer.element, values[1])
        return builder.fpext(decode(builder, pointer.element, stored), lanes_of(DOUBLE))

    return DOUBLES(pointer, vector), emit


@intrinsic
def filled(_: Any, pointer: Any, value: Any) -> Emitter:
    """`value` in every lane of a vector of the type that `pointer` loads."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return broadcast(builder, values[1])

    return pointer.vector(pointer, pointer.vector.scalar), emit


def _whole_or_partial(builder: Any, count: Any, whole: Any, partial: Any) -> None:
    """Even with AVX-512, masked access is slower than plain access, so it is kept for the tail."""
    if isinstance(count, ir.Constant) and count.constant == LANES:
        whole()
    else:
        with builder.if_else(builder.icmp_signed("==", count, LONG(LANES)), likely=True) as (full, tail):
            with full:
                whole()
            with tail:
                partial()


def _vector_address(builder: Any, pointer: PointerType, base: Any, index: Any) -> Any:
    return builder.bitcast(builder.gep(base, [index]), lanes_of(STORED[pointer.element]).as_pointer())


def _part(builder: Any, address: Any, count: Any, size: int) -> tuple[Any, Any]:
    """With `count` elements cut into falling powers of two: whether a part has `size`, and its address.

    Tails move in such parts without AVX-512, where masked access is slow, or goes one lane at a time.
    """
    element = address.type.pointee.element
    start = builder.gep(builder.bitcast(address, element.as_pointer()), [builder.and_(count, LONG(-2 * size))])
    exists = builder.icmp_unsigned("!=", builder.and_(count, LONG(size)), LONG(0))
    return exists, builder.bitcast(start, ir.VectorType(element, size).as_pointer())


def _opaque(builder: Any, count: Any) -> Any:
    """Or else LLVM would work out the tails' addresses in every turn of a loop, as several tails share them."""
    return builder.asm(ir.FunctionType(LONG, [LONG]), "", "=r,0", [count], True)


def _load_tail(builder: Any, address: Any, count: Any) -> Any:
    kind = address.type.pointee
    if AVX512:
        arguments = [address, INT(1), emit_first_lanes(builder, count), kind(None)]
        return call_llvm(builder, f"llvm.masked.load.{suffix(kind)}.p0", kind, arguments)
    rest, count = ir.VectorType(kind.element, 1)(None), _opaque(builder, count)
    while (size := rest.type.count) < LANES:
        exists, start = _part(builder, address, count, size)
        padded, before = picked(builder, rest, rest.type(None), range(2 * size)), builder.block
        with builder.if_then(exists):
            joined, inside = picked(builder, builder.load(start, align=1), rest, range(2 * size)), builder.block
        rest = builder.phi(joined.type)
        rest.add_incoming(padded, before)
        rest.add_incoming(joined, inside)
    return rest


def _store_tail(builder: Any, address: Any, raw: Any, count: Any) -> None:
    if AVX512:
        arguments = [raw, address, INT(1), emit_first_lanes(builder, count)]
        call_llvm(builder, f"llvm.masked.store.{suffix(raw.type)}.p0", ir.VoidType(), arguments)
        return
    count = _opaque(builder, count)
    while size := raw.type.count // 2:
        exists, start = _part(builder, address, count, size)
        low, high = (picked(builder, raw, raw, range(first, first + size)) for first in (0, size))
        with builder.if_then(exists):
            builder.store(low, start, align=1)
        raw = builder.select(exists, high, low)


@intrinsic
def load(_: Any, pointer: Any, index: Any, count: Any) -> Emitter:
    """`count` elements from `index` on, and zeros after them. Nothing beyond them is read."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        address = _vector_address(builder, pointer, *values[:2])
        with builder.goto_entry_block():
            raw = builder.alloca(address.type.pointee)
        _whole_or_partial(
            builder,
            values[2],
            whole=lambda: builder.store(builder.load(address, align=1), raw),
            partial=lambda: builder.store(_load_tail(builder, address, values[2]), raw),
        )
        return decode(builder, pointer.element, builder.load(raw))

    return pointer.vector(pointer, types.int64, types.int64), emit


def _emit_store(builder: Any, address: Any, raw: Any, count: Any) -> None:
    _whole_or_partial(
        builder,
        count,
        whole=lambda: builder.store(raw, address, align=1),
        partial=lambda: _store_tail(builder, address, raw, count),
    )


@intrinsic
def store(_: Any, pointer: Any, index: Any, count: Any, vector: Any) -> Emitter:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        address = _vector_address(builder, pointer, *values[:2])
        _emit_store(builder, address, encode(builder, pointer.element, values[3]), values[2])

    return types.void(pointer, types.int64, types.int64, vector), emit


def _emit_stream(builder: Any, address: Any, raw: Any) -> None:
    """As assembly, because LLVM drops the non-temporal hint when it merges this store with its neighbour."""
    if not AVX:
        builder.store(raw, address, align=1)
        return
    register = ir.VectorType(LONG, 8 if AVX512 else 4)
    words = ir.VectorType(LONG, LANES * _BITS[str(raw.type.element)] // 64)
    raw, address = builder.bitcast(raw, words), builder.bitcast(address, register.as_pointer())
    kind = ir.FunctionType(ir.VoidType(), [address.type, register])
    for part in range(words.count // register.count):
        lanes = range(part * register.count, (part + 1) * register.count)
        value = picked(builder, raw, raw, lanes)
        builder.asm(
            kind, "vmovntdq $1, ($0)", "r,v" if AVX512 else "r,x", [builder.gep(address, [LONG(part)]), value], True
        )


@intrinsic
def stream(_: Any, pointer: Any, index: Any, count: Any, vector: Any, bypass: Any) -> Emitter:
    """`store`; with `bypass`, whole cache lines go straight to memory without being read first."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        address = _vector_address(builder, pointer, *values[:2])
        raw = encode(builder, pointer.element, values[3])
        misfit = builder.or_(
            builder.and_(builder.ptrtoint(address, LONG), LONG(63 if AVX512 else 31)),
            builder.xor(values[2], LONG(LANES)),
        )
        direct = builder.and_(values[4], builder.icmp_unsigned("==", misfit, LONG(0)))
        with builder.if_else(direct) as (past_cache, through_cache):
            with past_cache:
                _emit_stream(builder, address, raw)
            with through_cache:
                _emit_store(builder, address, raw, values[2])

    return types.void(pointer, types.int64, types.int64, vector, types.boolean), emit


@intrinsic
def finish_streaming(_: Any) -> Emitter:
    """Make streamed stores visible to other threads."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        if AVX:
            call_llvm(builder, "llvm.x86.sse.sfence", ir.VoidType(), [])

    return types.void(), emit


@intrinsic
def prefetch(_: Any, pointer: Any, index: Any) -> Emitter:
    """Ask for a vector's cache lines. A hint: it reads nothing and cannot fault."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        start = builder.bitcast(builder.gep(values[0], [values[1]]), BYTE.as_pointer())
        for line in range(0, LANES * context.get_abi_sizeof(STORED[pointer.element]), CACHE_LINE):
            arguments = [builder.gep(start, [LONG(line)]), INT(0), INT(2), INT(1)]
            call_llvm(builder, "llvm.prefetch.p0", ir.VoidType(), arguments)

    return types.void(pointer, types.int64), emit


# Both bit functions touch eight bytes, so each writer's stretch of bits ends with this much room.
BIT_SLACK = 72


def _bit_address(builder: Any, base: Any, position: Any) -> tuple[Any, Any]:
    return builder.gep(base, [builder.lshr(position, LONG(3))]), builder.and_(position, LONG(7))


@intrinsic
def append_bits(_: Any, pointer: Any, position: Any, flags: Any) -> Emitter:
    """Write flags from bit `position` on. Earlier bits are kept and later ones are lost."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        address, shift = _bit_address(builder, *values[:2])
        earlier = builder.sub(builder.shl(LONG(1), shift), LONG(1))
        kept = builder.and_(builder.zext(builder.load(address), LONG), earlier)
        added = builder.shl(builder.zext(builder.bitcast(values[2], ir.IntType(LANES)), LONG), shift)
        builder.store(builder.or_(kept, added), builder.bitcast(address, LONG.as_pointer()), align=1)

    return types.void(pointer, types.int64, flags), emit


@intrinsic
def read_bits(_: Any, pointer: Any, position: Any) -> Emitter:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        address, shift = _bit_address(builder, *values)
        word = builder.lshr(builder.load(builder.bitcast(address, LONG.as_pointer()), align=1), shift)
        return builder.bitcast(builder.trunc(word, ir.IntType(LANES)), lanes_of(ir.IntType(1)))

    return FLAGS(pointer, types.int64), emit
