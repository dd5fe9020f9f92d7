"""Vectors of `LANES` numbers as Numba values, with the usual operators. Scalars broadcast.

Explicit vectors fix the order of every sum, so no kernel needs fast-math, and make the tail of a
row one more operation.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from normkit._backends.cpu.machine import LANES

# In kernel annotations: values that exist only inside compiled code.
type Vector = Any
type Flags = Any

type Emitter = tuple[Any, Callable[..., Any]]


class VectorType(types.Type):
    def __init__(self, scalar: Any) -> None:
        self.scalar = scalar
        super().__init__(f"Vector({scalar})")


FLAGS, SINGLES, DOUBLES = VectorType(types.boolean), VectorType(types.float32), VectorType(types.float64)
_SCALARS = {types.boolean: ir.IntType(1), types.float32: ir.FloatType(), types.float64: ir.DoubleType()}


def lanes_of(element: Any) -> Any:
    return ir.VectorType(element, LANES)


@register_model(VectorType)
class VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: VectorType) -> None:
        super().__init__(manager, vector, lanes_of(_SCALARS[vector.scalar]))


def constant(element: Any, value: float) -> Any:
    return ir.Constant(lanes_of(element), [value] * LANES)


def broadcast(builder: Any, scalar: Any) -> Any:
    empty = ir.Constant(lanes_of(scalar.type), ir.Undefined)
    first = builder.insert_element(empty, scalar, ir.IntType(32)(0))
    return builder.shuffle_vector(first, empty, constant(ir.IntType(32), 0))


def picked(builder: Any, a: Any, b: Any, lanes: Sequence[int]) -> Any:
    """A vector of these lanes, which count through `a` and then `b`."""
    return builder.shuffle_vector(a, b, ir.Constant(ir.VectorType(ir.IntType(32), len(lanes)), list(lanes)))


def call_llvm(builder: Any, name: str, result: Any, arguments: list[Any], **options: Any) -> Any:
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments, **options)


def suffix(vector: Any) -> str:
    """How LLVM's intrinsics name a vector type."""
    return f"v{LANES}{vector.element.intrinsic_name}"


def _common(kinds: tuple[Any, ...]) -> VectorType | None:
    vectors = {kind for kind in kinds if isinstance(kind, VectorType)}
    return vectors.pop() if len(vectors) == 1 else None


def _vectors(context: Any, builder: Any, kinds: tuple[Any, ...], values: Any) -> list[Any]:
    common: Any = _common(kinds)
    return [
        value if kind == common else broadcast(builder, context.cast(builder, value, kind, common.scalar))
        for kind, value in zip(kinds, values, strict=True)
    ]


def _define_operator(function: Any, emit: Callable[..., Any], result: VectorType | None = None) -> None:
    @type_callable(function)
    def infer(context: Any) -> Any:
        return lambda a, b: _common((a, b)) and (result or _common((a, b)))

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return emit(builder, *_vectors(context, builder, signature.args, values))

    for scalar in (types.Number, types.Boolean):
        lower_builtin(function, VectorType, scalar)(lower)
        lower_builtin(function, scalar, VectorType)(lower)
    lower_builtin(function, VectorType, VectorType)(lower)


for _function in (operator.add, operator.iadd):
    _define_operator(_function, ir.IRBuilder.fadd)
_define_operator(operator.sub, ir.IRBuilder.fsub)
_define_operator(operator.mul, ir.IRBuilder.fmul)
_define_operator(operator.truediv, ir.IRBuilder.fdiv)
_define_operator(operator.and_, ir.IRBuilder.and_)
_define_operator(operator.or_, ir.IRBuilder.or_)
_COMPARISONS = {operator.lt: "<", operator.le: "<=", operator.gt: ">", operator.ge: ">=", operator.eq: "=="}
for _function, _symbol in _COMPARISONS.items():
    _define_operator(_function, lambda builder, a, b, symbol=_symbol: builder.fcmp_ordered(symbol, a, b), FLAGS)


@intrinsic
def fma(_: Any, a: Any, b: Any, c: Any) -> Emitter:
    """a * b + c, in one instruction where the processor has it."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        values = _vectors(context, builder, signature.args, values)
        return call_llvm(builder, f"llvm.fmuladd.{suffix(values[0].type)}", values[0].type, values)

    result: Any = _common((a, b, c))
    return result(a, b, c), emit


@intrinsic
def where(_: Any, flags: Any, a: Any, b: Any) -> Emitter:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.select(values[0], *_vectors(context, builder, signature.args[1:], values[1:]))

    result: Any = _common((a, b))
    return result(flags, a, b), emit


def _llvm_function(name: str) -> Any:
    @intrinsic
    def function(_: Any, vector: Any) -> Emitter:
        def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            return call_llvm(builder, f"llvm.{name}.{suffix(values[0].type)}", values[0].type, list(values))

        return vector(vector), emit

    return function


absolute, square_root = _llvm_function("fabs"), _llvm_function("sqrt")


def emit_first_lanes(builder: Any, count: Any) -> Any:
    word = ir.IntType(64)
    bits = builder.sub(builder.shl(word(1), count), word(1))
    return builder.bitcast(builder.trunc(bits, ir.IntType(LANES)), lanes_of(ir.IntType(1)))


@intrinsic
def first_lanes(_: Any, count: Any) -> Emitter:
    """True in the first `count` lanes, for 0 <= count <= LANES."""
    return FLAGS(types.int64), lambda context, builder, signature, values: emit_first_lanes(builder, *values)


@intrinsic
def count_true(_: Any, flags: Any) -> Emitter:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.zext(builder.ctpop(builder.bitcast(values[0], ir.IntType(LANES))), ir.IntType(64))

    return types.int64(flags), emit


@intrinsic
def widen(_: Any, vector: Any) -> Emitter:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.fpext(values[0], lanes_of(ir.DoubleType()))

    return DOUBLES(vector), emit


@intrinsic
def totals(_: Any, first: Any, second: Any) -> Emitter:
    """The sums of two vectors' lanes, added pairwise, as float64. Together they need fewer steps."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        def halved(value: Any) -> Any:
            size = value.type.count
            return builder.fadd(*(picked(builder, value, value, range(i, i + size // 2)) for i in (0, size // 2)))

        a, b = map(halved, values)
        size = LANES // 2
        evens = [lane + side for lane in range(0, size, 2) for side in (0, size)]
        both = builder.fadd(picked(builder, a, b, evens), picked(builder, a, b, [lane + 1 for lane in evens]))
        while both.type.count > 2:
            both = halved(both)
        both = builder.fpext(both, ir.VectorType(ir.DoubleType(), 2))
        sums = [builder.extract_element(both, ir.IntType(32)(lane)) for lane in range(2)]
        return context.make_tuple(builder, signature.return_type, sums)

    return types.UniTuple(types.float64, 2)(first, second), emit


@intrinsic
def power_of_two(_: Any, vector: Any) -> Emitter:
    """2 ** vector, for whole numbers within the type's normal exponents."""
    bits, mantissa, bias = (32, 23, 127) if vector == SINGLES else (64, 52, 1023)

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        # Adding 2 ** mantissa leaves the integer in the low bits, and is defined for NaN too.
        moved = builder.fadd(values[0], constant(values[0].type.element, float(2**mantissa + bias)))
        word = ir.IntType(bits)
        exponent = builder.shl(builder.bitcast(moved, lanes_of(word)), constant(word, mantissa))
        return builder.bitcast(exponent, values[0].type)

    return vector(vector), emit


def by_precision(single: float, double: float) -> Any:
    """A kernel function that gives one of two constants, by the type of a vector."""

    @intrinsic
    def choose(_: Any, vector: Any) -> Emitter:
        value = single if vector == SINGLES else double
        return types.float64(vector), lambda *_: ir.DoubleType()(value)

    return choose


def polynomial(coefficients: Callable[[bool], list[float]]) -> Any:
    """A kernel function for a polynomial. `coefficients(double)` lists them, lowest power first."""

    @intrinsic
    def evaluate(_: Any, vector: Any) -> Emitter:
        def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            kind = values[0].type
            *terms, result = (constant(kind.element, value) for value in coefficients(vector == DOUBLES))
            for term in reversed(terms):
                result = call_llvm(builder, f"llvm.fmuladd.{suffix(kind)}", kind, [result, values[0], term])
            return result

        return vector(vector), emit

    return evaluate
