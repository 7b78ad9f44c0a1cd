"""Measure the F1 and speed of each segmenter on test sets joined into one paragraph.

    python benchmarks/segmenting.py DATA [--sentences 85] [French-Sequoia ...]

A segmenter is trained on the treebank's training file, or on its first `--sentences`. Its raw
text is that of the whole training file.
"""

import argparse
import tempfile
import time
from itertools import chain, islice
from pathlib import Path

from udgraft.evaluation.scores import score
from udgraft.runs.recipe import PipelineSettings
from udgraft.text.pipeline import Pipeline
from udgraft.treebank.annotation import set_tree
from udgraft.treebank.catalogue import Catalogue, Treebank
from udgraft.treebank.conllu import read_conllu, write_conllu

TREEBANKS = ["French-Sequoia", "English-LinES", "Indonesian-CSUI", "Turkish-IMST", "Thai-TUD"]
METRICS = ["Tokens", "Words", "Sentences"]


def evaluate_segmenters(treebank: Treebank, sentence_count: int | None, directory: Path) -> None:
    train, gold = ([*chain(*map(read_conllu, files))] for files in (treebank.train, treebank.test))
    raw, sample = directory / "raw.txt", directory / "train.conllu"
    raw.write_text("".join(f"{sentence.get_comment('text')}\n" for sentence in train), "utf-8")
    write_conllu(sample, islice(train, sentence_count))
    text = " ".join(sentence.get_comment("text") for sentence in gold)
    code = treebank.language.code
    for name in ["thai" if code == "th" else "rules", "punkt", "trained"]:
        start = time.process_time()
        settings = PipelineSettings(segmenter=name)
        pipeline = Pipeline.train(settings, treebanks=[sample], raw=[raw], language=code)
        pipeline.tokenize_line(text[:100])  # Libraries load on first use.
        training_end = time.process_time()
        predicted = [*pipeline.segment_text([text], "paragraphs")]
        speed = sum(len(sentence.words) for sentence in predicted) / (
            time.process_time() - training_end
        )
        for sentence in predicted:  # The scorer requires trees.
            set_tree(sentence, range(size := len(sentence.words)), ["dep"] * size)
        scores = score(gold, predicted)
        values = " | ".join(f"{scores[metric].f1:.1f}" for metric in METRICS)
        print(
            f"| {treebank.name} | {name} | {values} | {training_end - start:.1f} | {speed:,.0f} |"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("treebanks", nargs="*", default=TREEBANKS)
    parser.add_argument("--sentences", type=int)
    arguments = parser.parse_intermixed_args()
    by_name = {treebank.name: treebank for treebank in Catalogue(arguments.data / "ud").treebanks}
    print(f"| Test set | Segmenter | {' | '.join(METRICS)} | Training seconds | Words a second |")
    print("|---|---|---:|---:|---:|---:|---:|")
    with tempfile.TemporaryDirectory() as directory:
        for name in arguments.treebanks:
            evaluate_segmenters(by_name[name], arguments.sentences, Path(directory))


if __name__ == "__main__":
    main()
