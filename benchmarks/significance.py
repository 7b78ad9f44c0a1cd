"""Benchmark the bootstrap: intervals and time against udapi, false positives, and a full release.

python benchmarks/significance.py DATA
"""

import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from udgraft.evaluation.counts import sentence_counts
from udgraft.evaluation.scores import METRICS
from udgraft.evaluation.significance import DEFAULT_SAMPLE_COUNT, SIGNIFICANCE_LEVEL, bootstrap
from udgraft.treebank.conllu import read_conllu

BIN_DIRECTORY = Path(sys.executable).parent
NULL_TRIALS = 4000
RELEASE_TREEBANKS, RELEASE_SENTENCES = 250, 260_000


def list_thai_files(data):
    """Return the gold file and four system files, without the arc-eager one's invalid trees."""
    predictions = sorted((data / "thai" / "predictions").glob("tud-*.conllu"))
    systems = [path for path in predictions if "eager" not in path.name]
    return data / "thai" / "tud-gold-test.conllu", systems


def run_command(*command):
    return subprocess.run(
        list(map(str, command)), capture_output=True, text=True, check=True
    ).stdout


def compute_udapi_intervals(gold, systems, sample_count, directory):
    """Return udapi's LAS interval for each of `systems`. It has no paired intervals."""
    for index, system in enumerate(systems):
        (directory / str(index)).mkdir()
        counts = run_command(
            BIN_DIRECTORY / "udapy",
            *("read.Conllu", "zone=gold", f"files={gold}"),
            *("read.Conllu", "zone=pred", f"files={system}", "ignore_sent_id=1"),
            *("eval.Conll18", "print_results=0", "print_raw=LAS"),
        )
        (directory / str(index) / "test").write_text(counts)
    script = (sys.executable, "-m", "udapi.block.eval.conll18")
    ranking = run_command(*script, "-d", directory, "-r", sample_count, "--randseed", 1)
    rows = re.findall(r"\. +(\d+) .*\( *([\d.]+) \.\. +([\d.]+)\)", ranking)
    return np.array(sorted(rows), float)[:, 1:]


def compute_udgraft_intervals(gold, systems, sample_count):
    options = ("--metric", "LAS", "--json", "--samples", sample_count)
    output = run_command(BIN_DIRECTORY / "udgraft", "compare", gold, *systems, *options)
    results = json.loads(output)["results"]
    return np.array([results[0]["a_interval"], *(result["b_interval"] for result in results)])


def time_call(function, *arguments):
    """Return the result of `function`, and its CPU seconds including child processes."""
    start = sum(os.times()[:4])
    return function(*arguments), sum(os.times()[:4]) - start


def compare_with_udapi(gold, systems):
    with tempfile.TemporaryDirectory() as directory:
        udapi_intervals, udapi_seconds = time_call(
            compute_udapi_intervals, gold, systems, DEFAULT_SAMPLE_COUNT, Path(directory)
        )
    intervals, seconds = time_call(compute_udgraft_intervals, gold, systems, DEFAULT_SAMPLE_COUNT)
    for system, interval, udapi_interval in zip(systems, intervals, udapi_intervals, strict=True):
        print(f"{system.name}: LAS interval {interval.round(2)}, udapi's {udapi_interval}")
    print(f"The endpoints differ by at most {np.abs(intervals - udapi_intervals).max():.2f}")
    print(
        f"From the files, {DEFAULT_SAMPLE_COUNT:,} samples: {seconds:.1f} s, "
        f"udapi {udapi_seconds:.1f} s"
    )


def measure_false_positive_rate(pair, sentence_count, rng):
    """Return the rejection rate on samples of `pair` whose two systems are swapped at random."""
    rejection_count = 0
    for seed in range(NULL_TRIALS):
        counts = rng.choice(pair, sentence_count)
        swapped = rng.random(sentence_count) < 0.5
        counts[swapped] = counts[swapped, ::-1]
        rejection_count += (
            bootstrap([counts], 2000, seed).compare(0, 1).p_value < SIGNIFICANCE_LEVEL
        )
    return rejection_count / NULL_TRIALS


def main(data):
    gold, systems = list_thai_files(data)
    rng = np.random.default_rng(0)
    metrics = [METRICS.index("LAS"), METRICS.index("UAS")]
    counts = [sentence_counts(read_conllu(gold), read_conllu(path))[:, metrics] for path in systems]
    bootstrap(counts, 1)  # Compile the kernel before timing.
    compare_with_udapi(gold, systems)
    for sentence_count in (20, 55, 363, 1000):
        rate = measure_false_positive_rate(
            np.stack([array[:, 0] for array in counts[:2]], axis=1), sentence_count, rng
        )
        print(
            f"True null, {sentence_count} sentences: {rate:.1%} of {NULL_TRIALS:,} have "
            f"p < {SIGNIFICANCE_LEVEL}"
        )

    sizes = rng.multinomial(RELEASE_SENTENCES, rng.dirichlet([1] * RELEASE_TREEBANKS))
    release = [rng.choice(np.hstack(counts), size) for size in sizes]
    _, seconds = time_call(lambda: bootstrap(release).compare(0, 2))
    print(
        f"{RELEASE_SENTENCES:,} sentences in {RELEASE_TREEBANKS} treebanks, from counts of "
        f"{len(systems)} systems and 2 metrics, {DEFAULT_SAMPLE_COUNT:,} samples: {seconds:.1f} s"
    )


if __name__ == "__main__":
    main(Path(sys.argv[1]))
