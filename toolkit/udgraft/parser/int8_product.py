"""A product of 8-bit matrices for CPUs that have AVX2 but no AVX-512.

Multiplications limit AVX2, and oneDNN spends half of them on widening 16-bit sums to 32 bits. This
kernel widens only after eight products. `compute_weight_scales` ensures that no sum overflows.
"""

from typing import Any

import numba
import numpy as np
import torch
from llvmlite import ir  # type: ignore[import-untyped]
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from numpy.typing import NDArray
from torch import Tensor

from udgraft.kernels import compile_kernel

FloatArray = NDArray[np.float32]

# A tile of weights has this many outputs and this many inputs, and occupies eight registers.
TILE_SIZE = 16
_BLOCK_ROWS = 64
# 255 * 128 fits in an int16, and rounding adds at most 4 to the sum of eight weights.
_MAX_WEIGHT_SUM = 124


def has_avx2_only() -> bool:
    """Return whether this CPU's widest vector instructions are AVX2, and numba may use them."""
    features = numba.core.registry.cpu_target.target_context.codegen().magic_tuple()[2]
    return torch.backends.cpu.get_cpu_capability() == "AVX2" and "+avx2" in features


def compute_weight_scales(weight: Tensor) -> Tensor:
    """Return the least safe quantization step (outputs,) for each row of `weight`."""
    # A 16-bit lane sums one of the two pairs in each of a tile's four runs of four inputs.
    groups = weight.unflatten(1, (-1, 4, 2, 2))
    sums = (groups.abs().sum((2, 4)) + groups.sum((2, 4)).abs()) / 2  # Of the weights of one sign.
    return sums.amax((1, 2)).clamp(min=1e-12) / _MAX_WEIGHT_SUM


def pack_weights(quantized: Tensor) -> NDArray[np.int8]:
    """Return the int8 (outputs, inputs) matrix as (output tiles, runs of four inputs, 16, 4)."""
    tiles = quantized.reshape(-1, TILE_SIZE, quantized.shape[1] // 4, 4)
    return tiles.transpose(1, 2).contiguous().numpy()


@compile_kernel()
def multiply_quantized(
    rows: NDArray[np.uint8], weights: NDArray[np.int8], weight_scales: FloatArray
) -> FloatArray:
    """Return the (rows, outputs) product with the `pack_weights` matrix, scaled for each output."""
    outputs = np.empty((len(rows), len(weight_scales)), np.float32)
    halves, tile_count = rows.view(np.uint64), rows.shape[1] // TILE_SIZE
    block = np.empty((tile_count, _BLOCK_ROWS, 2), np.uint64)
    for first_row in range(0, len(rows), _BLOCK_ROWS):
        row_count = min(_BLOCK_ROWS, len(rows) - first_row)
        for row in range(row_count):
            for tile in range(tile_count):
                block[tile, row, 0] = halves[first_row + row, 2 * tile]
                block[tile, row, 1] = halves[first_row + row, 2 * tile + 1]
        for panel in range(len(weights)):
            first = TILE_SIZE * panel
            tile_outputs = outputs[first_row : first_row + row_count, first:]
            _multiply_panel(block, weights[panel], weight_scales[first:], tile_outputs)  # type: ignore[call-arg]
    return outputs


@intrinsic
def _multiply_panel(_typing_context: Any, block: Any, panel: Any, scales: Any, outputs: Any) -> Any:
    """Set 16 columns of `outputs` to the scaled product of `block` and a `panel` of tiles."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        int8s, int16s, int32s = (ir.VectorType(ir.IntType(b), 256 // b) for b in (8, 16, 32))
        floats = ir.VectorType(ir.FloatType(), 8)
        rows, tiles, factors, results = (
            context.make_array(array_type)(context, builder, array)
            for array_type, array in zip(signature.args, arguments, strict=True)
        )
        tile_count, row_count = (builder.extract_value(x.shape, 0) for x in (rows, results))
        sums = cgutils.alloca_once(builder, int32s, 2 * _BLOCK_ROWS)
        with cgutils.for_range(builder, builder.add(row_count, row_count)) as vector:
            builder.store(int32s(None), builder.gep(sums, [vector.index]))

        def get_address(data: Any, element_type: Any, index: Any, stride: int, offset: int) -> Any:
            index = builder.add(builder.mul(index, index.type(stride)), index.type(offset))
            return builder.gep(builder.bitcast(data, element_type.as_pointer()), [index])

        def multiply_pairs(name: str, result_type: Any, left: Any, right: Any) -> Any:
            function_type = ir.FunctionType(result_type, [left.type, right.type])
            function = cgutils.get_or_insert_function(builder.module, function_type, name)
            return builder.call(function, [left, right])

        with cgutils.for_range(builder, tile_count) as tile:
            addresses = (get_address(tiles.data, int8s, tile.index, 8, i) for i in range(8))
            weights = [builder.load(address, align=1) for address in addresses]
            tile_data = get_address(rows.data, int32s.element, tile.index, 4 * _BLOCK_ROWS, 0)
            with cgutils.for_range(builder, row_count) as row:
                totals = [int16s(None), int16s(None)]
                for run in range(4):
                    value = builder.load(get_address(tile_data, int32s.element, row.index, 4, run))
                    vector = builder.insert_element(int32s(None), value, value.type(0))
                    vector = builder.bitcast(
                        builder.shuffle_vector(vector, vector, int32s(None)), int8s
                    )
                    for half in range(2):
                        operands = vector, weights[2 * run + half]
                        products = multiply_pairs("llvm.x86.avx2.pmadd.ub.sw", int16s, *operands)
                        totals[half] = builder.add(totals[half], products)
                for half, total in enumerate(totals):
                    wide = multiply_pairs("llvm.x86.avx2.pmadd.wd", int32s, total, int16s([1] * 16))
                    address = get_address(sums, int32s, row.index, 2, half)
                    builder.store(builder.add(builder.load(address), wide), address)
        with cgutils.for_range(builder, row_count) as row:
            row_offset = builder.mul(row.index, builder.extract_value(results.strides, 0))
            row_data, zero = (
                get_address(results.data, int8s.element, row_offset, 1, 0),
                row.index.type(0),
            )
            for half in range(2):
                total = builder.load(get_address(sums, int32s, row.index, 2, half))
                factor = builder.load(get_address(factors.data, floats, zero, 0, half), align=4)
                product = builder.fmul(builder.sitofp(total, floats), factor)
                builder.store(product, get_address(row_data, floats, zero, 0, half), align=4)
        return context.get_dummy_value()

    return types.void(block, panel, scales, outputs), generate_code
