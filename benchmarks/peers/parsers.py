"""udgraft beside Stanza, hopsparser and SuPar: training to the same LAS, and parsing a large file.

    taskset -c 0,1 python benchmarks/peers/parsers.py DATA SCRATCH

All fine-tune 12-layer mBERT on French-Sequoia, and are given only the gold words. The peers train
for a fixed number of epochs, and udgraft for 1, 2, 3... until it has the best peer's dev LAS.
Environments, models and results stay in SCRATCH, and the tables show all that is there. A peer that
is already trained is not trained again; delete its SCRATCH/PEER/epochs-N for that.
"""

import argparse
import json
import shutil
from itertools import chain, zip_longest
from pathlib import Path

from command import ENCODER
from huggingface_hub import hf_hub_download
from systems import Peer, Udgraft
from tables import print_parsing, print_training

from udgraft.evaluation.scores import score
from udgraft.treebank.conllu import read_conllu, write_conllu
from udgraft.treebank.sentence import Row, Sentence

PEER_EPOCHS = {"supar": 2, "supar+bf16": 2, "stanza": 2, "hopsparser": 1}
MAX_EPOCHS = 6
SEQUOIA = "ud/UD_French-Sequoia/fr_sequoia-ud-{}.conllu"
POOLED_TREEBANKS = (
    "English-EWT", "French-Sequoia", "German-GSD", "Greek-GDT", "Indonesian-GSD", "Irish-IDT",
    "Polish-LFG", "Spanish-GSD", "Turkish-IMST", "Vietnamese-VTB",
)  # fmt: skip
ENCODER_FILES = (
    "config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json", "vocab.txt",
)  # fmt: skip


def iterate_dev_sentences(data, word_count):
    """Yield dev sentences round-robin from the treebanks, until `word_count` words are reached."""
    files = [path for name in POOLED_TREEBANKS for path in data.glob(f"ud/UD_{name}/*-dev.conllu")]
    for sentence in filter(None, chain(*zip_longest(*map(read_conllu, files)))):
        if word_count <= 0:
            return
        word_count -= len(sentence.words)
        yield sentence


def parse_and_score(system, run_directory, gold, name, precision):
    """Parse the unannotated words of `gold`, and return the timings and the scores."""
    source = run_directory / f"{name}.words.conllu"
    output = run_directory / f"{name}.{precision}.conllu"
    gold = [Sentence(sentence.words) for sentence in gold]
    write_conllu(source, (Sentence([Row(row.id, row.form) for row in s.rows]) for s in gold))
    timings = system.parse_file(run_directory, source, output, precision)
    scores = score(gold, read_conllu(output), lenient=True)
    return timings, {metric: scores[metric].f1 for metric in ("UPOS", "UFeats", "Lemmas", "LAS")}


def train_model(system, data, epochs):
    run_directory = system.directory / f"epochs-{epochs}"
    if (run_directory / "training.json").exists():
        return json.loads((run_directory / "training.json").read_text())
    shutil.rmtree(run_directory, ignore_errors=True)  # Resuming would shorten the measured time.
    timings = system.train_model(data / SEQUOIA.format("train"), run_directory, epochs)
    dev = read_conllu(data / SEQUOIA.format("dev"))
    _, scores = parse_and_score(system, run_directory, dev, "dev", "fp32")
    result = {"system": system.name, "epochs": epochs, **timings, **scores}
    (run_directory / "training.json").write_text(json.dumps(result))
    return result


def train_to_peer_score(udgraft, data, scratch, epochs):
    """Retrain with one more epoch each time, until udgraft's dev LAS matches the best peer's."""
    shutil.rmtree(udgraft.directory, ignore_errors=True)
    target = max(
        (result["LAS"] for result in read_results(scratch, "*/*/training.json")), default=0
    )
    for epoch_count in [epochs] if epochs else range(1, MAX_EPOCHS + 1):
        if train_model(udgraft, data, epoch_count)["LAS"] >= target:
            return


def parse_file(system, gold):
    trained = sorted(system.directory.glob("*/training.json"))
    if not trained:
        raise SystemExit(f"Train {system.name} first, with --half training")
    for precision in system.precisions:
        timings, scores = parse_and_score(system, trained[-1].parent, gold, "large", precision)
        word_count = sum(len(sentence.words) for sentence in gold)
        result = {"system": system.name, "precision": precision, "words": word_count}
        path = system.directory / f"parsing-{precision}.json"
        path.write_text(json.dumps(result | timings | scores))


def read_results(scratch, pattern):
    return [json.loads(path.read_text()) for path in sorted(scratch.glob(pattern))]


def parse_arguments():
    names = [*PEER_EPOCHS, "udgraft"]
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("data", type=Path)
    add("scratch", type=Path)
    add("--half", choices=["training", "parsing"], help="by default both")
    add("--systems", nargs="*", choices=names, default=names, help="none only prints the tables")
    add("--words", type=int, default=50_000, help="the large file's size (default %(default)s)")
    add("--epochs", type=int, help="train each system for this many epochs instead")
    add("--set", action="append", default=[], metavar="KEY=VALUE", help="for `udgraft train`")
    return parser.parse_args()


def main(options):
    data, scratch = options.data.resolve(), options.scratch.resolve()
    for name in ENCODER_FILES:
        hf_hub_download(ENCODER, name)
    peers = [Peer(name, scratch) for name in PEER_EPOCHS if name in options.systems]
    udgraft_systems = [Udgraft(scratch, options.set)] if "udgraft" in options.systems else []
    if options.half != "parsing":
        for peer in peers:
            train_model(peer, data, options.epochs or PEER_EPOCHS[peer.name])
        for udgraft in udgraft_systems:
            train_to_peer_score(udgraft, data, scratch, options.epochs)
        print_training(read_results(scratch, "*/*/training.json"))
    if options.half != "training":
        gold = list(iterate_dev_sentences(data, options.words))
        for system in peers + udgraft_systems:
            parse_file(system, gold)
        print_parsing(read_results(scratch, "*/parsing-*.json"))


if __name__ == "__main__":
    main(parse_arguments())
