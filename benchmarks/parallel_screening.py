"""Measure how parallel-text screening finds inserted shifts, and what it drops from clean text.

python benchmarks/parallel_screening.py DATA
"""

import random
import sys
import time
from collections import Counter
from pathlib import Path

from udgraft.projection.corpora import find_parallel_corpora, read_reference, read_rows
from udgraft.projection.screening import Defect, find_defects, find_runs
from udgraft.treebank.languages import resolve_language

SHIFTED_CORPORA = (("tatoeba-br-fr", "br", "fr"), ("ntrex", "th", "en"), ("bible-nt", "tl", "en"))
POSITION_COUNT, MAX_ERROR_LINES = 20, 30
DEFECTS = [*Defect][Defect.IDENTICAL :]


def measure_shifts(data_directory, name, *codes):
    """Print the results for shifts to the end of the file, and return whether all were found."""
    rows = [*read_rows([data_directory / f"parallel/{name}.{code}.txt" for code in codes])]
    errors, surviving_counts = [], []
    starts = random.Random(name).sample(range(len(rows) - MAX_ERROR_LINES), POSITION_COUNT)
    for trial, start in enumerate(starts):
        # One line moves to the end of the file: alternately a target line and a source line.
        sides = [[*side] for side in zip(*rows, strict=True)]
        sides[trial % 2].append(sides[trial % 2].pop(start))
        (defects,) = find_defects(zip(*sides, strict=True), len(rows))
        run_starts = [run.start for run in find_runs(defects, Defect.SHIFTED)]
        errors.append(min((abs(index - start) for index in run_starts), default=len(rows)))
        surviving_counts.append((defects[start:] == Defect.NONE).sum())
    found_count = sum(error <= MAX_ERROR_LINES for error in errors)
    print(
        f"{name} {'-'.join(codes)}, {len(rows):,} pairs: {found_count}/{POSITION_COUNT} found, "
        f"maximum error {max(errors)} lines, at most {max(surviving_counts)} shifted pairs kept"
    )
    return found_count == POSITION_COUNT


def measure_false_drops(data_directory):
    """Print the drops for each target with raw text, and return the highest shifted fraction."""
    totals, max_fraction, start_time = Counter(), 0, time.process_time()
    for raw_path in sorted(data_directory.glob("raw/*.txt")):
        language = resolve_language(raw_path.stem)
        for corpus in find_parallel_corpora(data_directory, language, {"en", "fr", "tr"}):
            rows = [*read_rows([corpus.target, *corpus.sources.values()])]
            defects = find_defects(rows, len(rows), read_reference(corpus.reference))
            for code, row in zip(corpus.sources, defects, strict=True):
                counts = Counter(pairs=len(row), **{d.name: int((row == d).sum()) for d in DEFECTS})
                print(f"{corpus.name} {language.code}-{code}: {dict(+counts)}")
                totals += counts
                max_fraction = max(max_fraction, counts["SHIFTED"] / len(row))
    print(f"Total: {dict(totals)} in {time.process_time() - start_time:.0f} s of CPU time")
    print(f"Highest fraction dropped for a shift: {max_fraction:.2%}")
    return max_fraction


if __name__ == "__main__":
    directory = Path(sys.argv[1])
    results = [measure_shifts(directory, *corpus) for corpus in SHIFTED_CORPORA]
    sys.exit(measure_false_drops(directory) >= 0.01 or not all(results))
