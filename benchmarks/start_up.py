"""Start-up time and memory per rank of the recipe udify-v2.13, on a corpus the size of UD 2.13.

    python benchmarks/start_up.py DATA SCRATCH --words 100000,31000000 --ranks 1,2,4

DATA's training sets are repeated up to each size, and encoded once under SCRATCH. Then `udgraft
train` is start_time on each index of ranks, measured as its first step begins, and killed. Private
memory at a small size is that of the model and the libraries. Linux only.
"""

import os
import re
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from functools import cache
from itertools import count
from pathlib import Path

import click

from udgraft.distributed.launch import find_mpiexec
from udgraft.io.files import read_lines

DIRECTORY_TYPE = click.Path(file_okay=False, path_type=Path)
WORD_LINE_PATTERN = re.compile(r"\d+\t(?!_\t)")
TRAINING_SECONDS = 5


@click.command(help=__doc__)
@click.argument("data", type=DIRECTORY_TYPE)
@click.argument("scratch", type=DIRECTORY_TYPE)
@click.option("--words", default="100000,31000000")
@click.option("--ranks", default="1,2,4")
def main(data, scratch, words, ranks):
    for size in map(int, words.split(",")):
        directory = scratch / str(size)
        if not directory.exists():
            repeat_treebanks(data / "ud", directory / "ud", size)
        command = [sys.executable, "-m", "udgraft", "train", "--recipe=udify-v2.13"]
        command += ["--data", directory, "--out", directory / "run"]
        with start_training(command) as (seconds, _):
            stored = sum(path.stat().st_size for path in directory.rglob("*.npy")) / 2**20
            print(f"\n{size:,} words in {stored:.0f} MB of arrays; first start {seconds:.0f} s")
        print("ranks  start (s)  CPU a rank (s)  private a rank (MB)  corpus, all ranks (MB)")
        for rank_count in ranks.split(","):
            with start_training([find_mpiexec(), "-n", rank_count, *command]) as (
                seconds,
                processes,
            ):
                cpu = max(map(read_cpu_seconds, processes))
                private = max(read_memory_megabytes(process, "Anonymous") for process in processes)
                time.sleep(TRAINING_SECONDS)
                shared = sum(
                    read_memory_megabytes(process, "Pss", r"/corpus/\w+\.npy")
                    for process in processes
                )
            row = f"{rank_count:>5}{seconds:11.1f}{cpu:16.1f}{private:21.0f}{shared:24.0f}"
            print(row, flush=True)


def repeat_treebanks(source, target, word_count):
    paths = [path for path in sorted(source.glob("*/*-ud-train.conllu")) if count_words(path)]
    if not paths:
        sys.exit(f"{source} has no training set")
    for index in count():
        path = paths[index % len(paths)]
        link = target / f"{path.parent.name}{index}" / path.name
        link.parent.mkdir(parents=True)
        link.symlink_to(path.resolve())
        if (word_count := word_count - count_words(path)) <= 0:
            break


@cache
def count_words(path):
    return sum(bool(WORD_LINE_PATTERN.match(line)) for line in read_lines(path))


@contextmanager
def start_training(command):
    """Yield the seconds until `command`'s first step, and its process IDs; then kill those."""
    start_time, line = time.monotonic(), ""
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as job:
        for line in job.stderr:
            if line.startswith(("Starting at", "Resuming at")):
                break
        else:
            sys.exit(f"training did not start: {line}")
        processes = list_process_tree(job.pid)
        try:
            yield time.monotonic() - start_time, processes
        finally:
            for process in reversed(processes):
                with suppress(ProcessLookupError):
                    os.kill(process, signal.SIGKILL)
            job.stderr.read()  # EOF means that all ranks have exited and released the lock.


def list_process_tree(process):
    children = Path(f"/proc/{process}/task/{process}/children").read_text().split()
    return [process, *(member for child in children for member in list_process_tree(int(child)))]


def read_cpu_seconds(process):
    user, system = Path(f"/proc/{process}/stat").read_text().rpartition(")")[2].split()[11:13]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


def read_memory_megabytes(process, field, file=""):
    """Return `field` of smaps in MB, summed over the mappings whose path ends in `file`."""
    regions = Path(f"/proc/{process}/smaps").read_text()
    sizes = re.findall(rf"{file}\nSize:(?:.*\n)*?{field}: +(\d+)", regions)
    return sum(map(int, sizes)) / 1024


if __name__ == "__main__":
    main()
