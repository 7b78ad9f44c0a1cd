"""Compare udgraft's SimAlign with the simalign package, on the same encoder, pairs and cores.

python benchmarks/alignment.py DATA
"""

import sys
import time
from itertools import islice
from pathlib import Path

import numpy as np
from simalign import SentenceAligner

from udgraft.projection.alignment import SentencePair
from udgraft.runs.recipe import ModelSettings
from udgraft.text.tokenization import tokenize_line
from udgraft.workflows.project import Aligner

CORPORA = {"tatoeba-br-fr": ("br", "fr", 400), "ntrex": ("tl", "en", 200)}
# simalign's letter for each method, and its name in the results.
METHODS = {"argmax": ("a", "inter"), "itermax": ("i", "itermax"), "match": ("m", "mwmf")}


def read_pairs(data_directory, corpus):
    *codes, pair_count = CORPORA[corpus]
    files = [
        (data_directory / f"parallel/{corpus}.{code}.txt").read_text("utf-8") for code in codes
    ]
    # udgraft maps typographic punctuation to ASCII, so only such lines are the same input to both.
    lines = zip(*(text.splitlines() for text in files), strict=True)
    ascii_pairs = (pair for pair in lines if not set("".join(pair)) & set("‘’‚`´“”„‐‑–—…"))
    return [
        SentencePair(*(tokenize_line(line).forms for line in pair))
        for pair in islice(ascii_pairs, pair_count)
    ]


def time_aligner(align, pairs):
    """Return the set of (pair, source, target) links, and pairs per CPU second after a warm-up."""
    align(pairs[:8])
    start_time = time.process_time()
    alignments = align(pairs)
    speed = len(pairs) / (time.process_time() - start_time)
    return {(index, *link) for index, links in enumerate(alignments) for link in links}, speed


def create_reference_aligner(method):
    letter, name = METHODS[method]
    aligner = SentenceAligner(ModelSettings().encoder, matching_methods=letter)
    return lambda pairs: [aligner.get_word_aligns(p.source, p.target)[name] for p in pairs]


def create_udgraft_aligner(method, precision):
    aligner = Aligner([method], precision=precision)
    return lambda pairs: [np.argwhere(links.T).tolist() for links in aligner.align_pairs(pairs)]


def main(data_directory):
    for corpus in CORPORA:
        pairs = read_pairs(data_directory, corpus)
        for method in METHODS:
            expected, baseline = time_aligner(create_reference_aligner(method), pairs)
            print(f"{corpus}, {len(pairs)} pairs, {method}: simalign {baseline:.1f}/s", end="")
            for precision in ("fp32", "auto"):
                actual, speed = time_aligner(create_udgraft_aligner(method, precision), pairs)
                f1 = 200 * len(actual & expected) / (len(actual) + len(expected))
                print(f"; {precision} {speed:.1f}/s, {speed / baseline:.1f}x, F1 {f1:.2f}", end="")
            print(flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
