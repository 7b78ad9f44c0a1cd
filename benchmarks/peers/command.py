"""The command line that the drivers share. Each driver runs in a separate virtual environment."""

import sys
import tempfile
from pathlib import Path

import torch

ENCODER = "google-bert/bert-base-multilingual-cased"


def run_driver(train, parse):
    """Run `PRECISION train TREEBANK MODEL EPOCHS`, or `PRECISION parse MODEL SOURCE OUTPUT`."""
    precision, action, first, second, third = sys.argv[1:]
    # In training, autocast's cache would hold stale 16-bit copies of the weights.
    with torch.autocast("cpu", enabled=precision == "bf16", cache_enabled=action == "parse"):
        if action == "train":
            Path(second).mkdir(parents=True, exist_ok=True)
            train(Path(first), Path(second), int(third))
        else:
            parse_by_length(parse, Path(first), Path(second), Path(third))


def parse_by_length(parse, model, source, output):
    """Parse in length order to reduce padding, since hopsparser and Stanza batch in file order."""
    sentences = read_sentences(source)
    order = sorted(range(len(sentences)), key=lambda index: len(sentences[index]))
    with tempfile.TemporaryDirectory() as directory:
        ordered, parsed = Path(directory, "ordered.conllu"), Path(directory, "parsed.conllu")
        write_sentences(ordered, (sentences[index] for index in order))
        parse(model, ordered, parsed)
        restored = sorted(zip(order, read_sentences(parsed), strict=True))
    write_sentences(output, (sentence for _, sentence in restored))


def read_sentences(path):
    return path.read_text(encoding="utf-8").strip("\n").split("\n\n")


def write_sentences(path, sentences):
    path.write_text("".join(f"{sentence}\n\n" for sentence in sentences), encoding="utf-8")
