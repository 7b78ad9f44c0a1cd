"""Arc marginals and partition functions over all single-root projective trees.

Arcs are indexed [dependent, head], with the root in column 0; self-loops are ignored. The chart is
Eisner's, which Mao et al. (2025, appendix A) describe as complete links and complete sequences:

    incomplete[head, dependent]   an arc and the words between its ends
    complete[head, end]           a head and its descendants on one side, up to `end`
    inner[i, j], i < j            the words between the ends of an arc in either direction

LANES sentences are processed at once, in probability space. A tree has one arc per word, so scaling
all arcs of a word changes no marginal, and keeps nearly all charts in range. To detect the rest,
`floor` is added to each weight and sum. Mass that would have underflowed then stays in the total,
but on trees that lack arcs, so a result is accurate if each word's marginals sum to 1. The floor
also avoids subnormal numbers, which are slow on many CPUs. Inaccurate sentences are recomputed in
float64, and then in log space.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from udgraft.kernels import compile_kernel
from udgraft.trees.simd import LANES, load_cell, make_constant, prevent_unrolling, store_cell

_TABLE_COUNT = 4
_INCOMPLETE, _COMPLETE, _INNER, _OUTSIDE_COMPLETE = range(_TABLE_COUNT)
_BLOCK_SIZE = 4  # Span ends are processed in blocks, so that chart rows stay in the CPU cache.
_FLOAT32_FLOOR, _FLOAT64_FLOOR = 1e-36, 1e-300
_MAX_RESCALE_ATTEMPTS = 8
# Given the other words' heads, a word has about 2.5 n / (n + 12) projective heads to choose from.
_VALID_HEADS_FACTOR, _VALID_HEADS_OFFSET = 2.5, 12
_TOLERANCE = 1e-5  # For the root mean square deviation of the words' marginal sums from 1.


def compute_arc_marginals(
    weights: NDArray[np.float32], lengths: NDArray[np.int64]
) -> tuple[NDArray[np.float32], NDArray[np.float64]]:
    """Return marginals, with the shape of `weights`, and log-partitions (groups, LANES).

    `weights` (groups, n, n + 1, LANES) are probabilities, not logarithms, and `lengths`
    (groups, LANES) range from 0 to n. Padding and self-loops are overwritten and get marginal 0.
    A sentence with no possible tree has log-partition -inf and all marginals 0.
    """
    group_count, max_length = weights.shape[:2]
    expected_shapes = (group_count, max_length, max_length + 1, LANES), (group_count, LANES)
    if (shapes := (weights.shape, lengths.shape)) != expected_shapes:
        raise ValueError(f"weights and lengths have shapes {shapes}, not {expected_shapes}")
    marginals, log_partitions, is_accurate = compute_scaled_marginals(weights, lengths)
    if (retry := ~is_accurate.all(axis=1)).any():
        float64_results = compute_scaled_marginals(
            weights[retry].astype(np.float64), lengths[retry]
        )
        marginals[retry], log_partitions[retry], is_accurate[retry] = float64_results
    for group, lane in zip(*np.nonzero(~is_accurate), strict=True):
        length = lengths[group, lane]
        sentence = group, slice(length), slice(length + 1), lane
        with np.errstate(divide="ignore"):
            scores = np.log(weights[sentence], dtype=np.float64, order="C")
        marginals[sentence], log_partitions[group, lane] = _compute_log_space_marginals(scores)
    return marginals, log_partitions


def _compute_log_space_marginals(scores: NDArray[np.float64]) -> tuple[NDArray[np.float64], float]:
    length = len(scores)
    chart, total = np.empty((_TABLE_COUNT, length, length)), np.empty((1, 1))
    scores, arc_outside = np.ascontiguousarray(scores), np.full(scores.shape, -np.inf)
    _run_inside_pass(scores, chart, 0.0, total)
    if total.item() > -np.inf:
        _run_outside_pass(scores, chart, 0.0, total, arc_outside)
    return np.exp(scores + arc_outside), total.item()


@compile_kernel(error_model="numpy")
def compute_scaled_marginals(
    weights: NDArray[Any], lengths: NDArray[np.int64]
) -> tuple[NDArray[Any], NDArray[np.float64], NDArray[np.bool_]]:
    """Return the results of `compute_arc_marginals` in the dtype of `weights`, with no fallback.

    The third result is a mask (groups, LANES) of the sentences whose results are accurate.
    """
    length, dtype = weights.shape[1], weights.dtype
    floor = _FLOAT32_FLOOR if weights.itemsize == 4 else _FLOAT64_FLOOR
    marginals = allocate_aligned_array(weights.shape, dtype)
    log_partitions, is_accurate = np.empty(lengths.shape), np.empty(lengths.shape, np.bool_)
    arcs = allocate_aligned_array((length, length + 1, LANES), dtype)
    # An odd row width keeps the cells of a column from mapping to the same cache sets.
    chart = allocate_aligned_array((_TABLE_COUNT, length, length | 1, LANES), dtype)
    scales = allocate_aligned_array((length, 1, LANES), dtype)
    corrections = allocate_aligned_array((length, 1, LANES), dtype)
    total = allocate_aligned_array((1, 1, LANES), dtype)
    squared_error = allocate_aligned_array((1, 1, LANES), dtype)
    for group in range(len(weights)):
        _fill_padding(weights[group], lengths[group], 1.0)
        corrections.fill(1)
        for _ in range(_MAX_RESCALE_ATTEMPTS):
            _scale_weights(weights[group], corrections, floor, scales, arcs)
            _run_inside_pass(arcs, chart, floor, total)
            if not _update_corrections(corrections, total[0, 0], lengths[group], floor):
                break
        _run_outside_pass(arcs, chart, floor, total, marginals[group])
        _convert_to_marginals(marginals[group], weights[group], scales, squared_error)
        _fill_padding(marginals[group], lengths[group], 0.0)
        for lane in range(LANES):
            log_partitions[group, lane] = _unscale_log_total(total[0, 0, lane], scales[:, 0, lane])
            is_accurate[group, lane] = squared_error[0, 0, lane] < length * _TOLERANCE**2
    return marginals, log_partitions, is_accurate


@compile_kernel()
def _run_inside_pass(
    arcs: NDArray[Any], chart: NDArray[Any], floor: float, total: NDArray[Any]
) -> None:
    """Fill `chart` from the weights `arcs` (n, n + 1), and `total` (1, 1) with the partition."""
    incomplete, complete, inner = chart[_INCOMPLETE], chart[_COMPLETE], chart[_INNER]
    length, epsilon = len(arcs), make_constant(arcs, floor)
    for word in range(length):
        store_cell(complete, word, word, make_constant(arcs, 1.0))
    for block in range(1, length, _BLOCK_SIZE):
        stop = min(block + _BLOCK_SIZE, length)
        for i in range(stop - 2, -1, -1):
            for j in range(max(block, i + 1), stop):
                inner_sum = epsilon + load_cell(complete, j, i + 1)
                rightward = leftward = epsilon
                for k in range(i + 1, j):
                    prevent_unrolling()
                    inner_sum += load_cell(complete, i, k) * load_cell(complete, j, k + 1)
                    rightward += load_cell(incomplete, i, k) * load_cell(complete, k, j)
                    leftward += load_cell(incomplete, j, k) * load_cell(complete, k, i)
                store_cell(inner, i, j, inner_sum)
                store_cell(incomplete, i, j, epsilon + inner_sum * load_cell(arcs, j, i + 1))
                store_cell(incomplete, j, i, epsilon + inner_sum * load_cell(arcs, i, j + 1))
                store_cell(complete, i, j, rightward + load_cell(incomplete, i, j))
                store_cell(complete, j, i, leftward + load_cell(incomplete, j, i))
    partition = epsilon
    for root in range(length):
        left_weight = load_cell(arcs, root, 0) * load_cell(complete, root, 0)
        partition += left_weight * load_cell(complete, root, length - 1)
    store_cell(total, 0, 0, partition)


@compile_kernel()
def _run_outside_pass(
    arcs: NDArray[Any],
    chart: NDArray[Any],
    floor: float,
    total: NDArray[Any],
    arc_outside: NDArray[Any],
) -> None:
    """Fill `arc_outside` (n, n + 1) with each arc's marginal divided by its weight.

    `chart` and `total` come from the inside pass. All outside weights are divided by `total`.
    """
    incomplete, complete, outside = chart[_INCOMPLETE], chart[_COMPLETE], chart[_OUTSIDE_COMPLETE]
    inner = outside_inner = chart[_INNER]  # Each inside cell is read once and then overwritten.
    length, epsilon, partition = len(arcs), make_constant(arcs, floor), load_cell(total, 0, 0)
    last = length - 1
    for root in range(length):
        left_weight = load_cell(complete, root, 0) / partition
        store_cell(arc_outside, root, 0, left_weight * load_cell(complete, root, last))
    for block in range(last, 0, -_BLOCK_SIZE):
        for i in range(block):
            for j in range(block, max(block - _BLOCK_SIZE, i), -1):
                right_span = left_span = right_arc = left_arc = epsilon
                if j == last:
                    right_span += load_cell(arcs, i, 0) * (load_cell(complete, i, 0) / partition)
                if i == 0:
                    left_span += load_cell(arcs, j, 0) * (load_cell(complete, j, last) / partition)
                for k in range(i):
                    prevent_unrolling()
                    right_span += load_cell(outside, k, j) * load_cell(incomplete, k, i)
                    left_span += load_cell(outside_inner, k, j) * load_cell(complete, k, i - 1)
                    left_arc += load_cell(outside, j, k) * load_cell(complete, i, k)
                for k in range(j + 1, length):
                    prevent_unrolling()
                    left_span += load_cell(outside, k, i) * load_cell(incomplete, k, j)
                    right_span += load_cell(outside_inner, i, k) * load_cell(complete, k, j + 1)
                    right_arc += load_cell(outside, i, k) * load_cell(complete, j, k)
                store_cell(outside, i, j, right_span)
                store_cell(outside, j, i, left_span)
                right_arc += right_span
                left_arc += left_span
                store_cell(arc_outside, j, i + 1, right_arc * load_cell(inner, i, j))
                store_cell(arc_outside, i, j + 1, left_arc * load_cell(inner, i, j))
                inner_sum = epsilon + right_arc * load_cell(arcs, j, i + 1)
                store_cell(outside_inner, i, j, inner_sum + left_arc * load_cell(arcs, i, j + 1))


@compile_kernel()
def allocate_aligned_array(shape: tuple[int, ...], dtype: Any) -> NDArray[Any]:
    """Return an uninitialized array whose SIMD vectors are aligned to cache lines."""
    size = 1
    for extent in shape:
        size *= extent
    buffer = np.empty(size + LANES, dtype)
    offset = -np.int64(buffer.ctypes.data) // buffer.itemsize % LANES
    return buffer[offset : offset + size].reshape(shape)


@compile_kernel()
def _fill_padding(arcs: NDArray[Any], lengths: NDArray[np.int64], value: float) -> None:
    """Zero the arcs of each padding position, except for an arc of `value` from its predecessor."""
    for lane in range(LANES):
        for position in range(lengths[lane], len(arcs)):
            for other in range(len(arcs)):
                arcs[position, other, lane] = arcs[other, position + 1, lane] = 0
        for position in range(lengths[lane], len(arcs)):
            arcs[position, position, lane] = value


@compile_kernel()
def _scale_weights(
    weights: NDArray[Any],
    corrections: NDArray[Any],
    floor: float,
    scales: NDArray[Any],
    arcs: NDArray[Any],
) -> None:
    """Fill `arcs` with `weights` times per-word `scales` that bring the partition close to 1."""
    epsilon = make_constant(arcs, floor)
    valid_fraction = make_constant(arcs, _VALID_HEADS_FACTOR / (len(arcs) + _VALID_HEADS_OFFSET))
    for word in range(len(arcs)):
        store_cell(weights, word, word + 1, make_constant(arcs, 0.0))
        row_max = row_sum = epsilon
        for head in range(len(arcs) + 1):
            row_max = max(row_max, load_cell(weights, word, head))
            row_sum += load_cell(weights, word, head)
        correction = load_cell(corrections, word, 0)
        scale = correction / (row_max + row_sum * valid_fraction)
        store_cell(scales, word, 0, scale)
        for head in range(len(arcs) + 1):
            weight = load_cell(weights, word, head)
            store_cell(arcs, word, head, epsilon * correction + weight * scale)


@compile_kernel(error_model="numpy")
def _update_corrections(
    corrections: NDArray[Any], totals: NDArray[Any], lengths: NDArray[np.int64], floor: float
) -> bool:
    """Rescale `corrections` where `totals` is out of range, and return whether any lane was.

    Padding is not rescaled, since that would bring the total in range while the words underflow.
    """
    has_changed, min_total = False, math.sqrt(floor)  # Leaves range for the total's factors.
    for lane in range(LANES):
        if not min_total < totals[lane] < 1 / min_total:
            total = totals[lane] if totals[lane] < 1 / floor else 1 / floor  # NaN means overflow.
            factor_per_word = total ** (1 / lengths[lane])
            for word in range(lengths[lane]):
                corrections[word, 0, lane] /= factor_per_word
            has_changed = True
    return has_changed


@compile_kernel()
def _convert_to_marginals(
    arc_outside: NDArray[Any], weights: NDArray[Any], scales: NDArray[Any], error: NDArray[Any]
) -> None:
    """Convert `arc_outside` to marginals in place; store the row sums' squared error in `error`."""
    zero = squared_error = make_constant(arc_outside, 0.0)
    for word in range(len(arc_outside)):
        store_cell(arc_outside, word, word + 1, zero)
        scale, deviation = load_cell(scales, word, 0), make_constant(arc_outside, -1.0)
        for head in range(len(arc_outside) + 1):
            marginal = load_cell(arc_outside, word, head) * (load_cell(weights, word, head) * scale)
            store_cell(arc_outside, word, head, marginal)
            deviation += marginal
        squared_error += deviation * deviation
    store_cell(error, 0, 0, squared_error)


@compile_kernel(error_model="numpy")
def _unscale_log_total(total: float, scales: NDArray[Any]) -> float:
    """Return the logarithm of `total` divided by the product of `scales`, with few `log` calls."""
    logarithm, product = math.log(np.float64(total)), 1.0
    for scale in scales:
        product *= scale
        if not 1e-100 < product < 1e100:
            logarithm, product = logarithm - math.log(product), 1.0
    return logarithm - math.log(product)
