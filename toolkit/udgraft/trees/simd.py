"""Numba intrinsics: two semirings that share one chart algorithm, and memory prefetching.

A table's array type determines the value that `load_cell` and `store_cell` access:

- float32 or float64 (rows, columns, LANES): a SIMD vector with one sentence per lane. Unlike a
  loop over lanes, a vector stays in a register during a reduction.
- float64 (rows, columns): a scalar in log space, which is slow but cannot underflow.

Both support `+`, `*` and `/`. Numba's cache is not invalidated when this file changes, so after
editing it, delete the `__pycache__` directories of `trees` and `em`.
"""

import math
import operator
from typing import Any

from llvmlite import ir  # type: ignore[import-untyped]
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

LANES = 16


class _ValueType(types.Type):
    def __init__(self, name: str, llvm_type: Any):
        super().__init__(name)
        self.llvm_type = llvm_type


@register_model(_ValueType)
class _ValueModel(models.PrimitiveModel):
    def __init__(self, manager: Any, value_type: _ValueType):
        super().__init__(manager, value_type, value_type.llvm_type)


_FLOAT32_VECTOR = _ValueType("Float32Vector", ir.VectorType(ir.FloatType(), LANES))
_FLOAT64_VECTOR = _ValueType("Float64Vector", ir.VectorType(ir.DoubleType(), LANES))
_LOG_SCALAR = _ValueType("LogScalar", ir.DoubleType())
_VALUE_TYPES = {
    types.float32[:, :, ::1]: _FLOAT32_VECTOR,
    types.float64[:, :, ::1]: _FLOAT64_VECTOR,
    types.float64[:, ::1]: _LOG_SCALAR,
}

# Numba supplies an intrinsic's first argument, so mypy must not check calls against its signature.
_define_intrinsic: Any = intrinsic


def _get_cell_pointer(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    """Return an LLVM pointer to the cell that `arguments` (table, row, column, ...) identify."""
    table = context.make_array(signature.args[0])(context, builder, arguments[0])
    row, column = (
        context.cast(builder, arguments[i], signature.args[i], types.intp) for i in (1, 2)
    )
    column_count = builder.extract_value(table.shape, 1)
    base = builder.bitcast(table.data, _VALUE_TYPES[signature.args[0]].llvm_type.as_pointer())
    return builder.gep(base, [builder.add(builder.mul(row, column_count), column)], inbounds=True)


@_define_intrinsic
def load_cell(_: Any, table: Any, row: Any, column: Any) -> Any:
    """Return `table[row, column]` as a semiring value, without bounds checks."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(_get_cell_pointer(context, builder, signature, arguments), align=4)

    return _VALUE_TYPES[table](table, row, column), generate_code


@_define_intrinsic
def store_cell(_: Any, table: Any, row: Any, column: Any, value: Any) -> Any:
    """Store the semiring `value` in `table[row, column]`, without bounds checks."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointer = _get_cell_pointer(context, builder, signature, arguments)
        builder.store(arguments[3], pointer, align=4)
        return context.get_dummy_value()

    return types.none(table, row, column, _VALUE_TYPES[table]), generate_code


@_define_intrinsic
def make_constant(_: Any, table: Any, value: Any) -> Any:
    """Return the float `value` as the semiring type that `table` holds."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        if signature.return_type == _LOG_SCALAR:
            emit_log = context.get_function(math.log, types.float64(types.float64))
            return emit_log(builder, arguments[1:])
        vector = signature.return_type.llvm_type(None)
        scalar = context.cast(builder, arguments[1], types.float64, table.dtype)
        for lane in range(LANES):
            vector = builder.insert_element(vector, scalar, cgutils.int32_t(lane))
        return vector

    return _VALUE_TYPES[table](table, types.float64), generate_code


@_define_intrinsic
def prevent_unrolling(_: Any) -> Any:
    """Emit empty inline assembly, which stops LLVM from unrolling the enclosing short loop."""

    def generate_code(context: Any, builder: Any, *__: Any) -> Any:
        builder.asm(ir.FunctionType(ir.VoidType(), []), "", "", [], side_effect=True)
        return context.get_dummy_value()

    return types.none(), generate_code


@_define_intrinsic
def prefetch_row(_: Any, table: Any, row: Any) -> Any:
    """Prefetch the start of `table[row]` into all CPU cache levels, for reading."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        array = context.make_array(table)(context, builder, arguments[0])
        indices = [context.cast(builder, arguments[1], row, types.intp)]
        indices += [cgutils.intp_t(0)] * (table.ndim - 1)
        pointer = cgutils.get_item_pointer(context, builder, table, array, indices)
        # The constants select a read, maximum locality and the data cache.
        operands = [builder.bitcast(pointer, cgutils.voidptr_t), *map(cgutils.int32_t, (0, 3, 1))]
        function_type = ir.FunctionType(ir.VoidType(), [operand.type for operand in operands])
        function = cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0")
        builder.call(function, operands)
        return context.get_dummy_value()

    return types.none(table, row), generate_code


def _add_in_log_space(a: float, b: float) -> float:
    larger, smaller = (a, b) if a > b else (b, a)
    # If both are -inf, the difference is NaN, the comparison is false, and the result is -inf.
    return larger + math.log1p(math.exp(smaller - larger)) if larger - smaller < 37 else larger


def _register_operators(operators: list[Any], value_type: _ValueType, generate_code: Any) -> None:
    for function in operators:
        type_callable(function)(lambda _: lambda a, b: value_type if a == b == value_type else None)
        lower_builtin(function, value_type, value_type)(generate_code)


def _make_instruction_generator(name: str) -> Any:
    # "contract" allows fused multiply-add, so a tiny product is not rounded before the sum.
    return lambda _, builder, __, operands: getattr(builder, name)(*operands, flags=["contract"])


def _generate_max(_: Any, builder: Any, __: Any, operands: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", *operands), *operands)


def _generate_log_space_sum(context: Any, builder: Any, _: Any, operands: Any) -> Any:
    signature = types.float64(types.float64, types.float64)
    return context.compile_internal(builder, _add_in_log_space, signature, operands)


for _vector in (_FLOAT32_VECTOR, _FLOAT64_VECTOR):
    _register_operators([operator.add, operator.iadd], _vector, _make_instruction_generator("fadd"))
    _register_operators([operator.mul], _vector, _make_instruction_generator("fmul"))
    _register_operators([operator.truediv], _vector, _make_instruction_generator("fdiv"))
    _register_operators([max], _vector, _generate_max)
_register_operators([operator.add, operator.iadd], _LOG_SCALAR, _generate_log_space_sum)
_register_operators([operator.mul], _LOG_SCALAR, _make_instruction_generator("fadd"))
_register_operators([operator.truediv], _LOG_SCALAR, _make_instruction_generator("fsub"))
