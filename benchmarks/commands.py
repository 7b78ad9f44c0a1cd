"""Measure start-up time, and each command's time and memory on two inputs of sizes 1:10.

    python benchmarks/commands.py DATA MODEL [COMMAND...]

Inputs are distinct sentences, sampled from DATA's treebanks and its Yoruba text. Times are CPU
seconds, and include start-up. `benchmarks/em_scale.py` measures `udgraft em`.
"""

import csv
import os
import random
import shlex
import subprocess
import sys
import tempfile
from itertools import chain
from pathlib import Path

from openpyxl import Workbook
from openpyxl.cell.cell import ILLEGAL_CHARACTERS_RE

from udgraft.io.files import read_lines
from udgraft.treebank.conllu import format_sentence, read_conllu

UDGRAFT = Path(sys.executable).with_name("udgraft")
# The smaller input's sentence count, and a command to run in the directory from `write_inputs`.
COMMANDS = {
    "parse": (500, "parse model gold.conllu -o parsed.conllu"),
    "parse-text": (300, "parse model yo.txt -o parsed.conllu"),
    "train": (60, "train --recipe adapted --train gold.conllu --out run"),
    "augment": (100, "augment --langs yo --data . --teacher model --ranks 1 --out run"),
    "project": (60, "project trees yo.txt en.txt --model model -o projected.conllu"),
    "align": (2000, "project align en.txt yo.txt --aligner hmm -o links.txt"),
    "eval": (6000, "eval gold.conllu gold.conllu"),
    "compare": (6000, "compare gold.conllu gold.conllu other.conllu"),
    "errors": (6000, "errors gold.conllu other.conllu -o errors.html"),
    "agree": (6000, "treebank agree gold.conllu other.conllu"),
    "check": (6000, "treebank check gold.conllu"),
    "morph": (6000, "treebank morph gold.conllu --crop -o more.conllu"),
    "sample": (6000, "treebank sample gold.conllu -n 50 -o some.conllu"),
    "separate": (6000, "treebank separate gold.conllu -o trees.conllu"),
    "split": (6000, "treebank split gold.conllu --out parts"),
    "stats": (6000, "treebank stats gold.conllu"),
    "release": (3000, "treebank export gold.conllu --unmarked checked --lang yo -o release"),
    "import-tsv": (2000, "import pairs.tsv --lang yo --data imported"),
    "import-xlsx": (2000, "import pairs.xlsx --lang yo --data imported"),
    "refine": (20, "refine run gold.conllu --checked all"),
    "export": (2000, "export model --langs yo --raw yo.txt -o exported"),
    "distill": (100, "distill model --data . --lang yo --ranks 1 --out small"),
    "api": (500, "udgraft.write('out.conllu', parser.stream(udgraft.read('gold.conllu')))"),
    "api-text": (300, "parser.parse(open('yo.txt').read())"),
    "api-calls": (300, "[*map(parser.parse, open('yo.txt'))]"),
    "api-spacy": (300, "[*nlp.pipe(open('yo.txt'))]"),
}
# What must run before a command, and is not timed.
SETUP_COMMANDS = {COMMANDS["refine"][1]: COMMANDS["augment"][1]}
# By the name of the object that a Python expression of `COMMANDS` uses.
PYTHON_PREAMBLES = {
    "parser.": "import udgraft; parser = udgraft.load('model')",
    "nlp.": "import spacy; nlp = spacy.blank('xx'); "
    "nlp.add_pipe('udgraft', config={'model': 'model'})",
}
START_UP_COMMANDS = {"--help": "--help", "one sentence": "parse model yo.txt"}
METER_SCRIPT = Path(__file__).with_name("meter.py")


def load_sentence_pairs(data_directory):
    """Return shuffled pairs of a CoNLL-U sentence and a copy with one relation changed."""
    paths = sorted(
        [*data_directory.glob("ud/*/*-train.conllu"), *data_directory.glob("ud/*/*-dev.conllu")]
    )
    sentences = (s for s in chain.from_iterable(map(read_conllu, paths)) if not s.lacks_text)
    texts = []
    for sentence_id, sentence in enumerate(sentences):
        sentence.rows = [row for row in sentence.rows if "." not in row.id]
        text_comments = [line for line in sentence.comments if line.startswith("# text =")]
        sentence.comments = [f"# sent_id = {sentence_id}", *text_comments]
        for row in sentence.rows:  # A valid file has enhanced graphs throughout, or nowhere.
            row.deps = "_"
        text = format_sentence(sentence)
        texts.append((text, text.replace("\tnsubj\t", "\tobj\t", 1)))
    return random.Random(0).sample(texts, len(texts))


def write_inputs(directory, sentence_count, trees, pairs, model):
    (directory / "model").symlink_to(model.resolve())
    for names, rows in ((("gold.conllu", "other.conllu"), trees), (("en.txt", "yo.txt"), pairs)):
        for side, name in enumerate(names):
            (directory / name).write_text(
                "".join(row[side] for row in rows[:sentence_count]), "utf-8"
            )
    for name in ("raw/yo.txt", "parallel/menyo.yo.txt", "parallel/menyo.en.txt"):
        (directory / name).parent.mkdir(exist_ok=True)
        os.link(directory / name[-len("yo.txt") :], directory / name)


def write_tables(directory, pairs):
    rows, workbook = [("English", "Yoruba"), *(map(str.strip, pair) for pair in pairs)], Workbook()
    with (directory / "pairs.tsv").open("w", encoding="utf-8", newline="") as file:
        for row in map(list, rows):
            csv.writer(file, delimiter="\t").writerow(row)
            workbook.active.append([ILLEGAL_CHARACTERS_RE.sub("", cell) for cell in row])
    workbook.save(directory / "pairs.xlsx")


def run_command(command, directory):
    """Return the CPU seconds and the peak memory in MB of a command or a Python expression."""
    preambles = [code for name, code in PYTHON_PREAMBLES.items() if name in command]
    arguments = [UDGRAFT, *shlex.split(command)]
    if preambles:
        arguments = [sys.executable, "-c", f"{preambles[0]}; {command}"]
    start_seconds = sum(os.times()[2:4])
    result = subprocess.run(
        [sys.executable, "-S", METER_SCRIPT, *arguments],
        cwd=directory,
        capture_output=True,
        text=True,
    )
    if result.returncode:
        sys.exit(f"{command}: {result.stderr}")
    return sum(os.times()[2:4]) - start_seconds, float(result.stdout)


def measure_command(command, sentence_count, trees, pairs, model):
    with tempfile.TemporaryDirectory() as name:
        write_inputs(directory := Path(name), sentence_count, trees, pairs, model)
        if "pairs." in command:
            write_tables(directory, pairs[:sentence_count])
        if command in SETUP_COMMANDS:
            run_command(SETUP_COMMANDS[command], directory)
        return run_command(command, directory)


def main(data_directory, model, *names):
    sides = (
        read_lines(data_directory / f"parallel/menyo.{language}.txt") for language in ("en", "yo")
    )
    pairs = [*zip(*sides, strict=True)]
    inputs = load_sentence_pairs(data_directory), random.Random(0).sample(pairs, len(pairs)), model
    for name, command in () if names else START_UP_COMMANDS.items():
        seconds = sorted(measure_command(command, 1, *inputs)[0] for _ in range(5))
        print(f"{name}: {seconds[2]:.2f} s, the median of five", flush=True)
    for name in names or COMMANDS:
        sentence_count, command = COMMANDS[name]
        small, large = (
            measure_command(command, size, *inputs)
            for size in (sentence_count, 10 * sentence_count)
        )
        print(
            f"{name}, {sentence_count:,} and {10 * sentence_count:,} sentences: "
            f"{small[0]:.1f} and {large[0]:.1f} s, "
            f"{large[0] / small[0]:.1f}x; {small[1]:,.0f} and {large[1]:,.0f} MB",
            flush=True,
        )


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:3]), *sys.argv[3:])
