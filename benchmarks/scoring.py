"""Benchmark `udgraft eval` against the official scorer, including process start-up.

python benchmarks/scoring.py DATA
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

BIN_DIRECTORY = Path(sys.executable).parent
RUN_COUNT = 3


def measure_command(*command):
    """Return the minimum CPU seconds of `command` over `RUN_COUNT` runs, and its peak MB."""
    results = []
    for _ in range(RUN_COUNT):
        process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            sys.exit(f"{command[0]} failed with wait status {status}")
        results.append((usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024))
    return min(results)


def main(data):
    gold, system = sorted((data / "format-cases" / "eval").glob("*.conllu"))
    for copy_count in (1, 54):  # 54 copies have a million words.
        with tempfile.TemporaryDirectory() as directory:
            pair = [Path(directory, path.name) for path in (gold, system)]
            for copy, original in zip(pair, (gold, system), strict=True):
                with copy.open("wb") as file:
                    file.writelines([original.read_bytes()] * copy_count)
            seconds, megabytes = measure_command(BIN_DIRECTORY / "udgraft", "eval", *pair)
            udeval_seconds, udeval_megabytes = measure_command(
                BIN_DIRECTORY / "udeval", "-v", *pair
            )
        print(
            f"{gold.name} x {copy_count}: udgraft {seconds:.2f} s, {megabytes:.0f} MB; udeval "
            f"{udeval_seconds:.2f} s, {udeval_megabytes:.0f} MB; {udeval_seconds / seconds:.1f}x"
        )


if __name__ == "__main__":
    main(Path(sys.argv[1]))
