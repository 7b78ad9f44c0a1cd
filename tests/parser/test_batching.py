import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import chain

import numpy as np
import pytest
import torch

from udgraft.parser.batching import (
    CPU_BATCH_SUBWORDS,
    map_batches_in_parallel,
    restore_order,
    select_top_indices,
)

CPU, MAX_SUBWORDS = torch.device("cpu"), CPU_BATCH_SUBWORDS


@pytest.fixture
def four_cores():
    previous_count = torch.get_num_threads()
    torch.set_num_threads(4)
    yield
    torch.set_num_threads(previous_count)


@pytest.mark.parametrize("item_count", [0, 1, 7, 500])
def test_results_preserve_item_order(four_cores, item_count):
    lengths = np.random.default_rng(item_count).integers(1, MAX_SUBWORDS // 2, item_count).tolist()
    indices, batches = map_batches_in_parallel(
        lambda batch: [-n for n in batch], lengths, CPU, MAX_SUBWORDS
    )
    negated = restore_order([*chain(*batches)], indices)
    assert negated == [-n for n in range(item_count)]


@pytest.mark.parametrize(("batch_count", "cores_per_batch"), [(1, 4), (2, 2), (4, 1)])
def test_parallel_batches_divide_the_cores(four_cores, batch_count, cores_per_batch):
    barrier = threading.Barrier(batch_count, timeout=20)

    def get_thread_count(_):
        barrier.wait()
        return torch.get_num_threads()

    lengths = [MAX_SUBWORDS] * batch_count
    _, thread_counts = map_batches_in_parallel(get_thread_count, lengths, CPU, MAX_SUBWORDS)
    assert thread_counts == [cores_per_batch] * batch_count


def test_exception_propagates_and_thread_count_is_restored(four_cores):
    with pytest.raises(ZeroDivisionError):
        map_batches_in_parallel(lambda batch: 1 / batch[0], [MAX_SUBWORDS] * 9, CPU, MAX_SUBWORDS)
    with ThreadPoolExecutor(1) as executor:
        assert torch.get_num_threads() == executor.submit(torch.get_num_threads).result() == 4


@pytest.mark.parametrize(("label_count", "count"), [(4, 4), (33, 1), (500, 4)])
def test_top_indices_equal_those_of_torch(label_count, count):
    scores = torch.randn(50, label_count, generator=torch.Generator().manual_seed(0))
    assert select_top_indices(scores, count).tolist() == scores.topk(count).indices.tolist()
