"""Mixed-precision training with int16 matrix products, for CPUs that have AVX2 but no AVX-512.

AVX2 multiplies twice as many int16 values per instruction as fp32 values, but torch has no int16
product. Each vector of an operand is scaled to the Euclidean norm `QUANTIZED_NORM` and rounded, so
by the Cauchy-Schwarz inequality no int32 sum overflows. The rounding error is smaller than bf16's.
Weights, gradients and activations stay in fp32.
"""

from typing import Any

import numba
import numpy as np
import torch
from llvmlite import ir  # type: ignore[import-untyped]
from numba import prange, types
from numba.core import cgutils
from numba.extending import intrinsic
from numpy.typing import NDArray
from torch import Tensor, nn

from udgraft.kernels import compile_kernel

QUANTIZED_NORM = 32767.0
MIN_FEATURE_COUNT = 256  # In a smaller layer, quantization costs more than it saves.
# A tile of the product occupies 12 of the 16 vector registers.
TILE_ROWS, TILE_COLUMNS, _LANES = 6, 16, 8
_BLOCK_BYTES = 2**18  # The part of the right operand that stays in the L2 cache.
_CHUNK_ROWS = 32
_MIN_SQUARED_NORM = 1e-30  # Exceeds any sum of squares that underflow.

FloatArray = NDArray[np.float32]
# (panels, ceil(vector length / 2), vectors per panel). Each element holds two int16 values.
Panels = NDArray[np.int32]


def convert_linears_to_int16(model: nn.Module) -> None:
    """Make the large linear layers of `model` train in int16. Their parameters are unchanged."""
    for module in model.modules():
        if type(module) is nn.Linear and min(module.weight.shape) >= MIN_FEATURE_COUNT:
            module.__class__ = Int16Linear


class Int16Linear(nn.Linear):
    """Uses int16 only while gradients are enabled, so that evaluation agrees with parsing."""

    def forward(self, input: Tensor) -> Tensor:
        if not torch.is_grad_enabled():
            return super().forward(input)
        outputs = _Int16Product.apply(input.flatten(0, -2), self.weight, self.bias)
        return outputs.unflatten(0, input.shape[:-1])


class _Int16Product(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.save_for_backward(inputs, weight)
        outputs = multiply_matrices(inputs, weight.T)
        return outputs if bias is None else outputs.add_(bias)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (inputs, weight), (gradient,) = context.saved_tensors, gradients
        needs_inputs, needs_weight, needs_bias = context.needs_input_grad
        return (
            multiply_matrices(gradient, weight) if needs_inputs else None,
            multiply_matrices(gradient.T, inputs) if needs_weight else None,
            gradient.sum(0) if needs_bias else None,
        )


def multiply_matrices(left: Tensor, right: Tensor) -> Tensor:
    """Return `left @ right` for fp32 matrices. The result does not depend on the thread count."""
    thread_count = torch.get_num_threads()
    max_thread_count = numba.config.NUMBA_NUM_THREADS  # type: ignore[attr-defined]
    numba.set_num_threads(min(thread_count, max_thread_count))
    if torch.get_num_threads() != thread_count:  # Numba's first call resets the OpenMP setting.
        torch.set_num_threads(thread_count)
    left_panels, row_scales = _quantize_vectors(left, TILE_ROWS)
    right_panels, column_scales = _quantize_vectors(right.T, TILE_COLUMNS)
    product = torch.empty(len(row_scales), len(column_scales))
    _multiply_panels(
        left_panels, row_scales, right_panels, column_scales, product.numpy(), thread_count
    )
    # Autograd would reject in-place operations on a view.
    return product[: len(left), : right.shape[1]].contiguous().detach()


def _quantize_vectors(vectors: Tensor, panel_size: int) -> tuple[Panels, FloatArray]:
    """Return the rows of `vectors` as zero-padded panels, and the scale that restores each row."""
    panel_count, pair_count = -(-len(vectors) // panel_size), -(-vectors.shape[1] // 2)
    # Unlike numpy, torch aligns memory to cache lines.
    panels = torch.empty(panel_count, pair_count, panel_size, dtype=torch.int32).numpy()
    panels[-1:], scales = 0, np.zeros(panel_count * panel_size, np.float32)
    if vectors.T.is_contiguous():
        _quantize_columns(vectors.detach().T.numpy(), panels, scales)
    else:
        _quantize_rows(vectors.detach().contiguous().numpy(), panels, scales)
    return panels, scales


# These flags let reductions vectorize, and still propagate NaN.
_compile_parallel = compile_kernel(
    parallel=True, fastmath={"reassoc", "contract"}, error_model="numpy"
)


@compile_kernel(error_model="numpy")
def _compute_scale(squared_norm: float | np.float32) -> np.float32:
    return np.float32(np.sqrt(squared_norm + _MIN_SQUARED_NORM) / QUANTIZED_NORM)


@_compile_parallel
def _quantize_rows(matrix: FloatArray, panels: Panels, scales: FloatArray) -> None:
    (count, length), (panel_count, pair_count, panel_size) = matrix.shape, panels.shape
    for panel_index in prange(panel_count):
        panel, start = panels[panel_index], np.intp(panel_index) * panel_size
        values = np.zeros(2 * pair_count, np.int16)
        pairs = values.view(np.int32)
        for lane in range(min(panel_size, count - start)):
            row, squared_norm = matrix[start + lane], np.float32(0)
            for index in range(length):
                squared_norm += row[index] * row[index]
            scales[start + lane] = scale = _compute_scale(squared_norm)
            gain = np.float32(1) / scale
            for index in range(length):
                values[index] = np.int32(np.rint(row[index] * gain))
            for index in range(pair_count):
                panel[index, lane] = pairs[index]


@_compile_parallel
def _quantize_columns(matrix: FloatArray, panels: Panels, scales: FloatArray) -> None:
    (length, count), (panel_count, _, panel_size) = matrix.shape, panels.shape
    chunk_count = -(-length // _CHUNK_ROWS)
    sums = np.empty((chunk_count, count), np.float32)
    for chunk in prange(chunk_count):
        chunk_sums, start = sums[chunk], np.intp(chunk) * _CHUNK_ROWS
        chunk_sums.fill(0)
        for row_index in range(start, min(start + _CHUNK_ROWS, length)):
            row = matrix[row_index]  # Iterating over `matrix` would prevent vectorization.
            for index in range(count):
                chunk_sums[index] += row[index] * row[index]
    gains = np.empty(count, np.float32)
    for index in range(count):
        squared_norm = 0.0
        for chunk in range(chunk_count):
            squared_norm += sums[chunk, index]
        scales[index] = _compute_scale(squared_norm)
        gains[index] = 1 / scales[index]
    for chunk in prange(chunk_count):
        start = np.intp(chunk) * _CHUNK_ROWS
        pair_count = (min(_CHUNK_ROWS, length - start) + 1) // 2
        pairs = np.empty((pair_count, panel_count * panel_size), np.int32)
        for pair_index in range(pair_count):
            row_index, row_pairs = int(start) + 2 * pair_index, pairs[pair_index]
            first, second = matrix[row_index], matrix[min(row_index + 1, length - 1)]
            second_factor = np.int32(2**16 if row_index + 1 < length else 0)
            for index in range(count):
                low = np.int32(np.rint(first[index] * gains[index]))
                high = np.int32(np.rint(second[index] * gains[index]))
                row_pairs[index] = (low & 0xFFFF) | (high * second_factor)
        for panel_index in range(panel_count):
            for pair_index in range(pair_count):
                source = pairs[pair_index, panel_index * panel_size :]
                target = panels[panel_index, start // 2 + pair_index]
                if panel_size == TILE_COLUMNS:  # With a constant bound, each loop is unrolled.
                    for lane in range(TILE_COLUMNS):
                        target[lane] = source[lane]
                else:
                    for lane in range(TILE_ROWS):
                        target[lane] = source[lane]


@_compile_parallel
def _multiply_panels(
    left: Panels,
    row_scales: FloatArray,
    right: Panels,
    column_scales: FloatArray,
    product: FloatArray,
    thread_count: int,
) -> None:
    block_size = max(_BLOCK_BYTES // max(4 * TILE_COLUMNS * right.shape[1], 1), 1)
    for thread in prange(thread_count):
        first = np.intp(thread) * len(right) // thread_count
        end = (np.intp(thread) + 1) * len(right) // thread_count
        for block_start in range(first, end, block_size):
            for left_index in range(len(left)):
                for right_index in range(block_start, min(block_start + block_size, int(end))):
                    row, column = left_index * TILE_ROWS, right_index * TILE_COLUMNS
                    _multiply_tile(
                        left[left_index],
                        right[right_index],
                        row_scales[row:],
                        column_scales[column:],
                        product[row:, column:],
                    )


def _generate_tile_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
    """Emit the product of a left and a right panel, scaled, and stored at the start of `tile`."""
    left, right, row_scales, column_scales, tile = (
        context.make_array(array_type)(context, builder, value)
        for array_type, value in zip(signature.args, arguments, strict=True)
    )
    sums, floats = (ir.VectorType(scalar, _LANES) for scalar in (ir.IntType(32), ir.FloatType()))
    values, zeros = ir.VectorType(ir.IntType(16), 2 * _LANES), sums([0] * _LANES)
    multiply_pairs = cgutils.get_or_insert_function(
        builder.module, ir.FunctionType(sums, [values, values]), "llvm.x86.avx2.pmadd.wd"
    )
    cells = [(row, column) for row in range(TILE_ROWS) for column in range(0, TILE_COLUMNS, _LANES)]
    totals = {cell: cgutils.alloca_once_value(builder, zeros) for cell in cells}

    def get_pointer(array: Any, row: Any, column: int, value_type: Any) -> Any:
        offset = builder.mul(row, builder.extract_value(array.strides, 0))
        offset = builder.add(offset, cgutils.intp_t(4 * column))
        pointer = builder.gep(builder.bitcast(array.data, cgutils.voidptr_t), [offset])
        return builder.bitcast(pointer, value_type.as_pointer())

    def load_vector(array: Any, row: Any, column: int, vector_type: Any) -> Any:
        return builder.load(get_pointer(array, row, column, vector_type), align=4)

    def load_broadcast(array: Any, row: Any, column: int, vector_type: Any) -> Any:
        scalar = builder.load(get_pointer(array, row, column, vector_type.element))
        vector = builder.insert_element(vector_type(ir.Undefined), scalar, cgutils.intp_t(0))
        return builder.shuffle_vector(vector, vector, zeros)

    with cgutils.for_range(builder, builder.extract_value(left.shape, 0)) as loop:
        for (row, column), total in totals.items():
            pairs = builder.bitcast(load_broadcast(left, loop.index, row, sums), values)
            operands = [pairs, load_vector(right, loop.index, column, values)]
            products = builder.call(multiply_pairs, operands)
            builder.store(builder.add(builder.load(total), products), total)
    origin = cgutils.intp_t(0)
    for (row, column), total in totals.items():
        result = builder.sitofp(builder.load(total), floats)
        result = builder.fmul(result, load_broadcast(row_scales, origin, row, floats))
        result = builder.fmul(result, load_vector(column_scales, origin, column, floats))
        builder.store(result, get_pointer(tile, cgutils.intp_t(row), column, floats), align=4)


def _type_tile_product(
    _context: Any, left: Any, right: Any, row_scales: Any, column_scales: Any, tile: Any
) -> Any:
    return types.void(left, right, row_scales, column_scales, tile), _generate_tile_code


_multiply_tile: Any = intrinsic(_type_tile_product)
