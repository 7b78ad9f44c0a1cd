"""Compare a distilled model with its large model, and with UDPipe 1 and spaCy on the same trees.

    python benchmarks/peers/distilled.py MODEL --data DIR --langs fo,mt,wo --scratch DIR

Accuracy is on the even-numbered test sentences, with gold words. Speed is CoNLL-U file to file, in
CPU seconds on one thread. Finished steps are skipped, so the same command resumes.
"""

import argparse
import subprocess
import sys
import venv
from itertools import cycle, islice
from pathlib import Path

from systems import ALLOCATOR_ENVIRONMENT, ENVIRONMENT, SCRIPT_DIRECTORY, time_command

import udgraft
from udgraft.io.files import read_json, write_json
from udgraft.report.tables import print_table
from udgraft.treebank.annotation import keep_columns
from udgraft.workflows.distill import DEV_FILE
from udgraft.workflows.evaluate import find_test_sets

PEER_REQUIREMENTS = ("spacy==3.8.21", "ufal.udpipe==1.4.0.1")
DEFAULT_EPOCHS = {"udpipe": 10, "spacy": 30}
METRICS = ("UPOS", "UFeats", "Lemmas", "UAS", "LAS")
ONE_THREAD = ENVIRONMENT | {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}
UDGRAFT = [sys.executable, "-m", "udgraft"]


def run_once(command, record, environment=ONE_THREAD):
    """Return the CPU seconds of `command`, which runs only if the JSON file `record` is missing."""
    if not record.exists():
        write_json(record, time_command(command, record.with_suffix(".log"), environment))
    return read_json(record)["cpu"]


def prepare_python(directory):
    """Create the peers' virtual environment if it is missing, and return its interpreter."""
    python, installed = directory / "bin/python", directory / "installed"
    if not installed.exists():
        venv.create(directory, with_pip=True, symlinks=True)
        subprocess.run([python, "-m", "pip", "install", "--quiet", *PEER_REQUIREMENTS], check=True)
        installed.touch()
    return python


def write_input(path, sentences):
    """Write `sentences` without annotations, and return their word count."""
    udgraft.write(path, (keep_columns((), sentence) for sentence in sentences))
    return sum(len(sentence.words) for sentence in sentences)


def measure_language(code, arguments):
    """Yield a table row for each system."""
    directory = arguments.scratch / code
    run, test_input, speed_input = (directory / n for n in ("run", "test.conllu", "speed.conllu"))
    options = ["--data", arguments.data, "--lang", code, "--precision", arguments.precision]
    distill = [*UDGRAFT, "distill", arguments.model, *options, "--ranks", 1, "--out", run]
    training_seconds = {"distilled": run_once(distill, directory / "distilled-train.json")}
    trees, dev = (run / "work" / code / name for name in (f"{code}.conllu", DEV_FILE))
    gold = [*udgraft.read(find_test_sets(arguments.data, [code])[0].test[0])][1::2]
    test_words = write_input(test_input, gold)
    timed_sentences = islice(cycle(udgraft.read(trees)), arguments.sentences)
    speed_words = write_input(speed_input, [*timed_sentences])

    for system in ("large", "distilled", *arguments.peers):
        model = {"large": arguments.model, "distilled": run / "model"}.get(
            system, directory / system
        )
        parse, output_options, environment = [*UDGRAFT, "parse"], ["--lang", code, "-o"], ONE_THREAD
        size_directory = model / "model-best" if system == "spacy" else model
        if system in arguments.peers:
            driver = [
                prepare_python(arguments.scratch / "venv"),
                SCRIPT_DIRECTORY / f"run_{system}.py",
            ]
            model.mkdir(exist_ok=True)
            train = [*driver, "train", trees, dev, model, getattr(arguments, f"{system}_epochs")]
            training_seconds[system] = run_once(train, directory / f"{system}-train.json")
            parse, output_options = [*driver, "parse"], []
            environment = ONE_THREAD | ALLOCATOR_ENVIRONMENT
        seconds = {}
        for source in [test_input] if system == "large" else [test_input, speed_input]:
            output = directory / f"{system}-{source.name}"
            command = [*parse, model, source, *output_options, output]
            seconds[source] = run_once(command, output.with_suffix(".json"), environment)
        scores = udgraft.score(gold, directory / f"{system}-{test_input.name}")
        rates = [round(test_words / seconds[test_input]), None]
        if speed_input in seconds:
            marginal_rate = (speed_words - test_words) / (
                seconds[speed_input] - seconds[test_input]
            )
            rates = [round(speed_words / seconds[speed_input]), round(marginal_rate)]
        size = sum(path.stat().st_size for path in size_directory.rglob("*") if path.is_file())
        accuracies = (scores[metric].f1 for metric in METRICS)
        yield [code, system, *accuracies, *rates, size / 1e6, training_seconds.get(system)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--langs", required=True)
    parser.add_argument("--scratch", type=Path, required=True)
    parser.add_argument("--precision", default="auto", help="of the large model in `distill`")
    parser.add_argument("--peers", nargs="*", choices=DEFAULT_EPOCHS, default=[*DEFAULT_EPOCHS])
    parser.add_argument("--sentences", type=int, default=20_000, help="in the timed file")
    for name, epochs in DEFAULT_EPOCHS.items():
        parser.add_argument(f"--{name}-epochs", type=int, default=epochs)
    arguments = parser.parse_args()
    rows = [row for code in arguments.langs.split(",") for row in measure_language(code, arguments)]
    rates = ("Words/s", "Without start-up")
    print_table(["Language", "System", *METRICS, *rates, "MB", "Training CPU s"], rows)


if __name__ == "__main__":
    main()
