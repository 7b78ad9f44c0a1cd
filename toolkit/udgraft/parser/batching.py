"""Splitting sentences into batches of bounded size, and running inference batches in parallel."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import chain
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from udgraft.kernels import compile_kernel
from udgraft.treebank.sentence import Sentence

# Arc scores take quadratic memory, and projective decoding takes cubic time.
MAX_SENTENCE_WORDS = 3000
CPU_BATCH_SUBWORDS = 1024
CPU_BATCH_BYTES = 2**25  # A model so small that this holds more subwords gets larger batches.
MAX_GPU_BATCH_SUBWORDS = 32_768  # Larger batches are no faster, and have more padding.
GPU_MEMORY_FRACTION = 0.4  # of the free memory, for the activations of one batch
# More threads would contend for the GIL, so further cores are used within a batch.
MAX_THREADS = 8
_TOP_BLOCK_SIZE = 32


def check_sentence_length(sentence: Sentence) -> None:
    rows = sentence.rows
    if 0 < len(rows) <= MAX_SENTENCE_WORDS and rows[-1].is_word:
        return
    word_count = len(sentence.words)
    if not 0 < word_count <= MAX_SENTENCE_WORDS:
        message = f"{word_count:,} words, but a sentence must have 1 to {MAX_SENTENCE_WORDS:,}"
        raise sentence.create_error(f"{message}; split it")


def iterate_chunks(sentences: Iterable[Sentence], word_count: int) -> Iterator[list[Sentence]]:
    """Yield consecutive lists of `sentences` with about `word_count` words each."""
    chunk: list[Sentence] = []
    row_count = 0
    for sentence in sentences:
        check_sentence_length(sentence)
        chunk.append(sentence)
        row_count += len(sentence.rows)
        if row_count >= word_count:
            yield chunk
            chunk, row_count = [], 0
    if chunk:
        yield chunk


def split_into_batches(
    indices: NDArray[np.intp], lengths: NDArray[np.integer], max_subwords: int
) -> list[NDArray[np.intp]]:
    """Split `indices` in order into batches of at most `max_subwords` padded, or one sentence."""
    boundaries = []
    start = max_length = 0
    for position, length in enumerate(lengths[indices].tolist()):
        max_length = max(max_length, length)
        if position > start and max_length * (position + 1 - start) > max_subwords:
            boundaries.append(position)
            start, max_length = position, length
    return np.split(indices, boundaries) if len(indices) else []


def select_batch_size(device: torch.device, bytes_per_subword: int) -> int:
    """Return the number of padded subwords in an inference batch on `device`.

    On a GPU it is a power of two, so that it does not vary with small changes of the free memory.
    """
    if device.type == "cpu":
        return max(CPU_BATCH_SUBWORDS, CPU_BATCH_BYTES // bytes_per_subword)
    free_bytes = torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)
    free_bytes -= torch.cuda.memory_allocated(device)
    subword_count = max(int(GPU_MEMORY_FRACTION * free_bytes / bytes_per_subword), 1)
    return min(1 << (subword_count.bit_length() - 1), MAX_GPU_BATCH_SUBWORDS)


def map_batches_in_parallel[R](
    function: Callable[[list[int]], R],
    subword_counts: Sequence[int],
    device: torch.device,
    max_subwords: int,
) -> tuple[list[int], list[R]]:
    """Apply `function` to batches of the indices of sentences of similar length.

    Return the concatenated batches, and the result for each batch. On a CPU each batch gets its
    own thread, which avoids a barrier after every matrix product. `function` must disable
    gradients itself, because the gradient mode is thread-local.
    """
    lengths = np.array(subword_counts)
    order = lengths.argsort(kind="stable")
    # The longest batches go first, which balances the threads.
    batches = [batch.tolist() for batch in split_into_batches(order, lengths, max_subwords)[::-1]]
    # Memory is quadratic in sentence length, so very long sentences run serially.
    is_parallel = device.type == "cpu" and lengths.max(initial=0) <= max_subwords
    with _create_parallel_map(len(batches) if is_parallel else 1) as parallel_map:
        return [*chain(*batches)], [*parallel_map(function, batches)]


def select_top_indices(scores: Tensor, count: int) -> Tensor:
    """Return the indices of the `count` highest `scores` in each row, best first, as floats."""
    if scores.is_cpu:  # torch's own sorts each row partially, which is ten times as slow.
        return torch.from_numpy(_select_top_indices(scores.contiguous().numpy(), count))
    return scores.topk(count).indices.float()


@compile_kernel()
def _select_top_indices(scores: NDArray[np.float32], count: int) -> NDArray[np.float32]:
    indices, best = np.zeros((len(scores), count), np.float32), np.empty(count, np.float32)
    for row in range(len(scores)):
        threshold = np.float32(-np.inf)
        best[:] = threshold
        for start in range(0, scores.shape[1], _TOP_BLOCK_SIZE):
            block = scores[row, start : start + _TOP_BLOCK_SIZE]
            if not _has_higher_score(block, threshold):
                continue
            for column in range(len(block)):
                score = block[column]
                if score > threshold:
                    rank = count - 1
                    while rank and score > best[rank - 1]:
                        best[rank], indices[row, rank] = best[rank - 1], indices[row, rank - 1]
                        rank -= 1
                    best[rank], indices[row, rank] = score, start + column
                    threshold = best[count - 1]
    return indices


@compile_kernel()
def _has_higher_score(scores: NDArray[np.float32], threshold: np.float32) -> bool:
    has_higher = False
    for index in range(len(scores)):  # Without an early exit, this loop is vectorized.
        has_higher |= scores[index] > threshold
    return has_higher


def restore_order[T](items: Sequence[T], indices: Sequence[int]) -> list[T]:
    """Return `items` sorted by their `indices`."""
    return [items[position] for position in np.argsort(indices).tolist()]


def prefetch_items[T](items: Iterable[T], count: int) -> Iterator[T]:
    """Yield `items`, each only after the next `count` have been computed."""
    queue: deque[T] = deque()
    for item in items:
        queue.append(item)
        if len(queue) > count:
            yield queue.popleft()
    yield from queue


def start_host_copy(tensor: Tensor) -> Callable[[], NDArray[Any]]:
    """Queue a copy of `tensor` to the host, and return a function that waits for the array."""
    if tensor.is_cpu:
        return tensor.numpy
    pinned = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True)
    pinned.copy_(tensor, non_blocking=True)
    event = torch.cuda.current_stream(tensor.device).record_event()

    def wait_for_array() -> NDArray[Any]:
        event.synchronize()
        return pinned.numpy()

    return wait_for_array


@contextmanager
def _create_parallel_map(task_count: int) -> Iterator[Callable[..., Iterator[Any]]]:
    """Yield a `map` for `task_count` tasks, whose threads divide torch's cores evenly."""
    core_count = torch.get_num_threads()
    candidates = range(1, min(MAX_THREADS, task_count) + 1)
    thread_count = max((count for count in candidates if core_count % count == 0), default=1)
    if thread_count == 1:
        yield map
        return
    torch.set_num_threads(core_count // thread_count)  # Each new thread inherits this setting.
    pool = ThreadPoolExecutor(thread_count)
    try:
        yield pool.map
    finally:
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(core_count)
