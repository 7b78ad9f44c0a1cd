"""Time `udgraft em` on a corpus as large as the paper's largest, and on a tenth of it.

    python benchmarks/em_scale.py DATA
    python benchmarks/em_scale.py DATA --ranks --allreduce-ranks 2 4 8 16

The corpus combines the train and dev files with the raw and parallel text, deduplicated.
The text's heads are synthetic (each word depends on its predecessor), so that the default start is
timed; the likelihoods are meaningless. Memory is the sum of the ranks' peaks.
"""

import argparse
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from udgraft.distributed.launch import find_mpiexec
from udgraft.distributed.process_group import ProcessGroup, join_process_group
from udgraft.em.corpus import MAX_SENTENCE_LENGTH, read_corpus, read_file_shards
from udgraft.em.fit import EmShard
from udgraft.io.files import read_lines
from udgraft.runs.recipe import EmSettings
from udgraft.text.tokenization import tokenize_line
from udgraft.treebank.conllu import format_sentence, read_conllu
from udgraft.treebank.sentence import Sentence

SEED = 1
UDGRAFT = Path(sys.executable).with_name("udgraft")
METER = Path(__file__).with_name("meter.py")


def read_all_sentences(data: Path) -> Iterator[Sentence]:
    for split in ("train", "dev"):
        for path in sorted(data.glob(f"ud/*/*-{split}.conllu")):
            yield from (sentence for sentence in read_conllu(path) if not sentence.lacks_text)
    for path in sorted([*data.glob("raw/*.txt"), *data.glob("parallel/*.txt")]):
        for sentence in map(tokenize_line, filter(str.strip, read_lines(path))):
            for previous, word in enumerate(sentence.words):
                word.head = previous
            yield sentence


def write_corpora(data: Path, corpora: dict[int, Path]) -> None:
    distinct = {
        "\t".join(forms): format_sentence(sentence)
        for sentence in read_all_sentences(data)
        if 0 < len(forms := sentence.forms) <= MAX_SENTENCE_LENGTH
    }
    if len(distinct) < max(corpora):
        sys.exit(f"{data} has only {len(distinct):,} distinct sentences")
    sample = random.Random(SEED).sample(list(distinct.values()), max(corpora))
    for size, path in corpora.items():
        path.write_text("".join(sample[:size]), "utf-8")


def run_on_ranks(ranks: int, *command: object) -> str:
    launcher = [find_mpiexec(), "-n", ranks] if ranks > 1 else []
    words = [str(word) for word in (*launcher, sys.executable, *command)]
    result = subprocess.run(words, input="", capture_output=True, text=True, check=False)
    if result.returncode:
        sys.exit(result.stderr)
    return result.stdout


def measure_command(corpus: Path, ranks: int, model: Path) -> tuple[float, float]:
    """Return the wall-clock seconds and the peak memory in GB of `udgraft em` on `corpus`."""
    started = time.perf_counter()
    peaks = run_on_ranks(ranks, METER, UDGRAFT, "em", corpus, "-o", model).split()
    seconds = time.perf_counter() - started
    return seconds, sum(map(int, peaks)) / 1000


def time_command(corpora: dict[int, Path], world_sizes: list[int], runs: int) -> None:
    small, large = corpora
    model, seconds = corpora[small].with_name("model"), {}
    measure_command(corpora[small], 1, model)  # A first run may have to compile.
    for size, corpus in corpora.items():
        models = set()
        for ranks in world_sizes:
            seconds[size, ranks], memory = min(
                measure_command(corpus, ranks, model) for _ in range(runs)
            )
            models.add(hash(model.read_bytes()))
            speed_up = seconds[size, world_sizes[0]] / seconds[size, ranks]
            print(
                f"{size:,} sentences, {ranks} rank(s): {seconds[size, ranks]:.1f} s, "
                f"{memory:.2f} GB, {speed_up:.2f} times as fast as {world_sizes[0]}",
                flush=True,
            )
        if len(models) > 1:
            sys.exit("the model depends on the number of ranks")
    for ranks in world_sizes:
        growth = seconds[large, ranks] / seconds[small, ranks]
        print(f"Ten times the input, {ranks} rank(s): {growth:.1f} times the time", flush=True)


@dataclass(frozen=True)
class MeteredProcessGroup(ProcessGroup):
    sizes: list[int] = field(default_factory=list)

    def all_reduce(self, array: NDArray[Any]) -> None:
        self.sizes.append(array.nbytes)
        super().all_reduce(array)


def print_allreduces(corpus: Path) -> None:
    """Print the allreduce sizes of one iteration, which are constant. Runs on every rank."""
    settings = EmSettings()
    with join_process_group() as base_group:
        process_group = MeteredProcessGroup(**vars(base_group))
        shard = EmShard(
            read_corpus(read_file_shards([corpus], process_group), settings, SEED, process_group),
            process_group,
        )
        shard.initialize_from_heads()
        process_group.sizes.clear()
        shard.run_m_step(settings.smoothing)
        shard.compute_likelihood(shard.table.held_out_batches)
        shard.run_e_step()
        if process_group.is_rank_zero:
            sizes = " + ".join(f"{size:,}" for size in process_group.sizes)
            print(f"{process_group.size} ranks: allreduces of {sizes} bytes an iteration")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", type=Path, help="a data directory, with ud/, raw/ and parallel/")
    parser.add_argument("--sentences", type=int, default=250_000, help="default: %(default)s")
    parser.add_argument(
        "--ranks", type=int, nargs="*", default=[1, 2], help="to time; default: %(default)s"
    )
    parser.add_argument("--runs", type=int, default=3, help="the best counts; default: %(default)s")
    parser.add_argument(
        "--allreduce-ranks",
        type=int,
        nargs="*",
        default=[2, 4, 8, 16],
        help="to count bytes on, which is slow on fewer cores; default: %(default)s",
    )
    parser.add_argument(
        "--keep", type=Path, help="a directory that keeps the corpora between calls"
    )
    parser.add_argument("--as-rank", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.as_rank:
        print_allreduces(options.data)
        return
    with tempfile.TemporaryDirectory() as scratch:
        directory = options.keep or Path(scratch)
        directory.mkdir(parents=True, exist_ok=True)
        sizes = options.sentences // 10, options.sentences
        corpora = {size: directory / f"{size}.conllu" for size in sizes}
        if not all(path.exists() for path in corpora.values()):
            write_corpora(options.data, corpora)
        print("The heads of the raw and parallel text are synthetic.", flush=True)
        if options.ranks:
            time_command(corpora, options.ranks, options.runs)
        for ranks in options.allreduce_ranks:
            output = run_on_ranks(ranks, __file__, corpora[options.sentences], "--as-rank")
            print(f"{options.sentences:,} sentences, {output}", end="", flush=True)


if __name__ == "__main__":
    main()
