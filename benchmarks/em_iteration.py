"""Time a full EM iteration of udgraft against the marginals alone from SuPar and torch-struct.

    pip install --no-deps -r benchmarks/requirements.txt
    python benchmarks/em_iteration.py DATA

Each system gets one core and is timed in CPU seconds. Under `mpiexec -n N` each gets N cores and
the same split of the sentences, and is timed in wall-clock seconds.

The peers are favoured. Their log-scores are batched beforehand, by length; they skip the graph for
second derivatives that their own `marginals` would build; and their best batch size counts.
"""

import argparse
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from supar.structs import DependencyCRF
from torch import Tensor
from torch_struct import DepTree

from udgraft.distributed.process_group import ProcessGroup, join_process_group
from udgraft.em.corpus import read_corpus
from udgraft.em.fit import EmShard
from udgraft.io.files import read_lines
from udgraft.runs.recipe import EmSettings
from udgraft.text.tokenization import tokenize_line
from udgraft.trees.inside_outside import compute_arc_marginals

SETTINGS = EmSettings(start="random", held_out=0)
SEED = 1
TOLERANCE = 1e-3  # The peers' float32 logarithms are only this accurate on long sentences.
MAX_PADDING_RATIO = 1.1  # A peer's batch ends before it would pad a sentence to more than this.

Matrix = NDArray[np.float32]  # (n, n + 1), [dependent, head]
# From log-scores (sentences, n + 1, n + 1), [dependent, head], and lengths, to marginals.
Peer = Callable[[Tensor, Tensor], Tensor]


def compute_supar_marginals(scores: Tensor, lengths: Tensor) -> Tensor:
    log_partitions = DependencyCRF(scores, lengths).log_partition
    return torch.autograd.grad(log_partitions.sum(), scores)[0]


class _DepTree(DepTree):
    multiroot = False

    def _check_potentials(self, arcs: Tensor, lengths: Tensor) -> tuple[Tensor, int, int, Tensor]:
        # The original masks the padding one sentence at a time, which is slow and changes nothing.
        return self.semiring.convert(arcs), len(arcs), arcs.shape[1], lengths


def compute_torch_struct_marginals(scores: Tensor, lengths: Tensor) -> Tensor:
    by_head = scores[:, 1:, 1:].transpose(1, 2).clone()
    by_head.diagonal(dim1=1, dim2=2).copy_(scores[:, 1:, 0])  # Its root arcs lie on the diagonal.
    log_partitions, (arcs,) = _DepTree().logpartition(by_head, lengths)
    return torch.autograd.grad(log_partitions.sum(), arcs)[0][0].transpose(1, 2)


PEERS: dict[str, Peer] = {
    "SuPar": compute_supar_marginals,
    "torch-struct": compute_torch_struct_marginals,
}


def measure_seconds(function: Callable[[], object], process_group: ProcessGroup) -> float:
    clock = time.process_time if process_group.size == 1 else time.perf_counter
    process_group.all_gather(None)  # A barrier.
    started = clock()
    function()
    return max(process_group.all_gather(clock() - started))


def run_iteration(shard: EmShard) -> None:
    shard.run_m_step(SETTINGS.smoothing)
    shard.run_e_step()


def iterate_scores_and_marginals(shard: EmShard) -> Iterator[tuple[Matrix, Matrix]]:
    for batch in shard.table.training_batches:
        weights = shard.compute_arc_weights(batch)
        marginals, _ = compute_arc_marginals(weights.copy(), batch.lengths)
        for group, lane in zip(*np.nonzero(batch.lengths), strict=True):
            length = batch.lengths[group, lane]
            sentence = group, slice(length), slice(length + 1), lane
            is_arc = ~np.eye(length, length + 1, 1, dtype=bool)
            yield np.log(np.where(is_arc, weights[sentence], 1)), marginals[sentence]


def collate_batches(matrices: list[Matrix], arcs_per_batch: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield padded scores and lengths for `matrices`, which are sorted by decreasing length."""
    start = 0
    while start < len(matrices):
        max_length = len(matrices[start])
        candidates = matrices[start : start + max(1, arcs_per_batch // (max_length + 1) ** 2)]
        selected = [
            matrix for matrix in candidates if len(matrix) * MAX_PADDING_RATIO >= max_length
        ]
        scores = np.zeros((len(selected), max_length + 1, max_length + 1), np.float32)
        for padded, matrix in zip(scores, selected, strict=True):
            padded[1 : len(matrix) + 1, : len(matrix) + 1] = matrix
        yield torch.from_numpy(scores), torch.tensor([len(matrix) for matrix in selected])
        start += len(selected)


def time_peer(
    peer: Peer,
    sentences: list[tuple[Matrix, Matrix]],
    process_group: ProcessGroup,
    arcs_per_batch: int,
) -> tuple[float, float]:
    """Return the seconds that `peer` takes, and its maximum deviation from udgraft's marginals."""
    batches = list(collate_batches([scores for scores, _ in sentences], arcs_per_batch))
    results: list[Tensor] = []
    torch.set_flush_denormal(True)
    duration = measure_seconds(
        lambda: results.extend(peer(*batch) for batch in batches), process_group
    )
    torch.set_flush_denormal(False)
    peer_marginals = (matrix for result in results for matrix in result.numpy())
    differences = [
        np.abs(actual[1 : len(expected) + 1, : len(expected) + 1] - expected).max()
        for actual, (_, expected) in zip(peer_marginals, sentences, strict=True)
    ]
    return duration, float(np.max(process_group.all_gather(np.max(differences, initial=0))))


def compare_with_peers(
    text: Path, max_sentences: int | None, sizes: list[int], process_group: ProcessGroup
) -> Iterator[str]:
    lines = islice((line for line in read_lines(text) if line.strip()), max_sentences)
    corpus = read_corpus(map(tokenize_line, lines), SETTINGS, SEED)
    sentence_count = len(corpus.training_indices)
    yield (
        f"{text.name}: {sentence_count:,} sentences, {len(corpus.word_ids):,} words, "
        f"{process_group.size} core(s)"
    )

    shard = EmShard(corpus, process_group)
    shard.initialize_randomly(SEED)
    iterations = (
        measure_seconds(partial(run_iteration, shard), process_group)
        for _ in range(SETTINGS.iterations)
    )
    iteration_seconds = statistics.median(iterations)
    rate = sentence_count / iteration_seconds
    yield f"  {'udgraft, whole iteration':<38}{rate:>9,.0f} sentences/s"

    sentences = sorted(iterate_scores_and_marginals(shard), key=lambda matrices: -len(matrices[0]))
    min_duration = float("inf")
    for name, peer in PEERS.items():
        for size in sizes:
            duration, difference = time_peer(peer, sentences, process_group, size)
            min_duration = min(min_duration, duration)
            label = f"{name}, {size:,} arcs a batch"
            rate = sentence_count / duration
            yield f"  {label:<38}{rate:>9,.0f} sentences/s, differs by {difference:.0e}"
            if not difference < TOLERANCE:
                raise SystemExit(f"the marginals of {name} and udgraft disagree")
    yield f"  udgraft is {min_duration / iteration_seconds:.0f} times as fast as the faster peer"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", type=Path, help="a data directory, with raw/<lang>.txt")
    parser.add_argument("--langs", default="br,yo", help="default: %(default)s")
    parser.add_argument("--sentences", type=int, help="use only this many of each language")
    parser.add_argument(
        "--batch-arcs",
        type=int,
        nargs="+",
        default=[2**17, 2**18, 2**19],
        help="the peers' batch sizes to try; default: %(default)s",
    )
    options = parser.parse_args()
    torch.set_num_threads(1)
    with join_process_group() as process_group:
        for language in options.langs.split(","):
            text = options.data / "raw" / f"{language}.txt"
            for line in compare_with_peers(
                text, options.sentences, options.batch_arcs, process_group
            ):
                if process_group.is_rank_zero:
                    print(line, flush=True)


if __name__ == "__main__":
    main()
