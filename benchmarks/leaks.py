"""Plant test sentences in real text, and count those that pass the leak filter.

    python benchmarks/leaks.py DATA [--lines 2500000]

A planted sentence passes if a line that contains a letter of it is not marked. A test-only word
occurs in the planted sentences and not in the raw text; it passes if it is in the word counts of
an analyser trained on the planted text. A trained segmenter and Punkt read the same lines.
"""

import argparse
import re
import tempfile
import textwrap
import time
import unicodedata
from itertools import batched, cycle, islice
from pathlib import Path

from udgraft.runs.recipe import PipelineSettings
from udgraft.text.filtering import LeakFilter, fold_spelling
from udgraft.text.pipeline import Pipeline
from udgraft.text.tokenization import normalize_line
from udgraft.treebank.conllu import read_conllu

LANGUAGE_BY_TREEBANK = {"Tagalog-TRG": "tl", "Thai-PUD": "th", "Maltese-MUDT": "mt"}
BACKGROUND_LINES = 3_000
RESPELLING = str.maketrans("ħĦłŁ'0123456789", "hHlL’๐๑๒๓๔๕๖๗๘๙")


def respell_text(text):
    """Return `text` in upper case, with other letters, apostrophes and digits, and no accents."""
    decomposed = unicodedata.normalize("NFD", text.translate(RESPELLING).upper())
    return re.sub("[\u0300-\u036f\u0e48-\u0e4b]", "", decomposed)


def plant_sentences(sentences, background):
    """Return, for each planting method, a group of lines for each planted item."""
    pairs = [*zip(sentences, cycle(background))]
    return {
        "numbered": [[f"{number}\t{text}"] for number, text in enumerate(sentences, 1)],
        "inside a line": [[f"{clean} {text} {clean}"] for text, clean in pairs],
        "three on a line": [[" ".join(group)] for group in batched(sentences, 3, strict=False)],
        "wrapped": [textwrap.wrap(text, max(10, len(text) // 3)) for text in sentences],
        "respelled": [[respell_text(text)] for text in sentences],
    }


def train_word_counts(lines, directory, remove_leaks=iter):
    (directory / "raw.txt").write_text("\n".join(lines), "utf-8")
    (directory / "empty.rules").write_text("word x")
    settings = PipelineSettings(analyser=str(directory / "empty.rules"))
    pipeline = Pipeline.train(settings, raw=[directory / "raw.txt"], remove_leaks=remove_leaks)
    return pipeline.word_counts.keys()


def measure_treebank(data_directory, name, directory, timed_line_count):
    paths = sorted((data_directory / "ud" / f"UD_{name}").glob("*-ud-test.conllu"))
    sentences = [sentence.get_comment("text") for path in paths for sentence in read_conllu(path)]
    leak_filter = LeakFilter.from_files(paths)
    raw_text = (data_directory / "raw" / f"{LANGUAGE_BY_TREEBANK[name]}.txt").read_text("utf-8")
    raw_lines = [*map(normalize_line, raw_text.split("\n")[:-1])]
    clean_lines = [line for line, is_leak in leak_filter.mark_leaks(raw_lines) if not is_leak]
    background = [line for line in clean_lines if line.endswith(".") or name == "Thai-PUD"]
    background = background[:: max(1, len(background) // BACKGROUND_LINES)]
    background_words = train_word_counts(background, directory)
    print(f"\n{name}: {len(sentences):,} test sentences")
    print(
        f"Unplanted text: {len(raw_lines) - len(clean_lines)} of {len(raw_lines):,} lines dropped"
    )
    print("| Planting | Items | Pass | Test-only words | Pass | Clean lines | Lost |")
    for method, groups in plant_sentences(sentences, background).items():
        items = []  # Each line with the index of its planted group, or None if it is clean.
        for index, line in enumerate(background):
            items.append((line, None))
            for group_index in range(index, len(groups), len(background)):
                items += [(planted, group_index) for planted in groups[group_index]]
        marked = [*leak_filter.mark_leaks(items, key=lambda item: normalize_line(item[0]))]
        passed = {
            index
            for (line, index), is_leak in marked
            if index is not None and not is_leak and fold_spelling(line)
        }
        lost_count = sum(is_leak for (_, index), is_leak in marked if index is None)
        lines = [line for line, _ in items]
        test_words = train_word_counts(lines, directory) - background_words
        leaked_words = test_words & train_word_counts(lines, directory, leak_filter.remove_leaks)
        counts = len(groups), len(passed), len(test_words), len(leaked_words), len(background)
        print(f"| {method} | {' | '.join(f'{count:,}' for count in counts)} | {lost_count} |")
    start_wall, start_cpu = time.perf_counter(), time.process_time()
    marked_lines = leak_filter.mark_leaks(islice(cycle(raw_lines), timed_line_count))
    character_count = sum(len(line) for line, _ in marked_lines)
    cpu_seconds, wall_seconds = time.process_time() - start_cpu, time.perf_counter() - start_wall
    print(f"{timed_line_count:,} lines, {character_count:,} characters: ", end="")
    print(f"{cpu_seconds:.1f} s CPU, {wall_seconds:.1f} s wall")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--lines", type=int, default=2_500_000, help="The number of timed lines.")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        for name in LANGUAGE_BY_TREEBANK:
            measure_treebank(arguments.data, name, Path(directory), arguments.lines)


if __name__ == "__main__":
    main()
