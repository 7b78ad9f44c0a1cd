"""Training and parsing on one GPU, beside the bare encoder and SuPar.

    python benchmarks/gpu.py TREEBANK... [--supar PYTHON]

The encoder has mBERT's shape and tokenizer, and random weights. The bare encoder is the
transformers library's, with no heads and no padding. Parsing is from file to file, without the
time to load the model. Without a GPU it runs on the CPU, slowly.
"""

import json
import os
import subprocess
import tempfile
import time
from functools import partial
from itertools import cycle, islice
from pathlib import Path

os.environ["TORCH_DISABLE_NATIVE_JIT"] = "1"  # Like the command, use no Triton kernel.

import click
import numpy as np
import torch
from transformers import AutoTokenizer, BertConfig, BertModel

from training import create_baseline_step, create_dataset
from udgraft.distributed.process_group import SINGLE_PROCESS
from udgraft.parser.device import choose_device, move_to_device
from udgraft.parser.encoder import Encoder
from udgraft.parser.model import ParserModel
from udgraft.parser.precision import select_precision
from udgraft.parser.serialization import save_model
from udgraft.runs.loader import load_recipe
from udgraft.training.dataset import EpochSampler
from udgraft.training.parser_task import ParserTask
from udgraft.training.trainer import Trainer
from udgraft.treebank.conllu import read_conllu, write_conllu
from udgraft.workflows.parse import parse_file

# A recipe, and the number of GPUs that share its batch. The last case's model is used to parse.
CASES = [("udify-v2.13", 16), ("v2.13", 16), ("v2.13", 1)]
WARMUP_STEPS, SPECIAL_TOKEN_COUNT = 5, 2
# SuPar's rate does not depend on the input's size, so it gets a part of the steps and the words.
SUPAR_FRACTION = 0.1


def measure_seconds(function, *arguments):
    synchronize = torch.cuda.synchronize if torch.cuda.is_available() else lambda: None
    synchronize()
    start_time = time.perf_counter()
    function(*arguments)
    synchronize()
    return time.perf_counter() - start_time


def measure_training(model, dataset, recipe, step_count, directory):
    """Return the words in a step, and the words/s of udgraft and of the bare encoder."""
    for count in (WARMUP_STEPS, step_count):
        task = ParserTask(model, EpochSampler(dataset, recipe, 0, count), SINGLE_PROCESS)
        trainer = Trainer(task, recipe, Path(tempfile.mkdtemp(dir=directory)), SINGLE_PROCESS, None)
        seconds = measure_seconds(trainer.train_model)
    batches = task.plan_epoch(0)
    shapes = [(len(b), round(dataset.lengths[b].mean()) + SPECIAL_TOKEN_COUNT) for b in batches]
    run_bare_step = create_baseline_step(recipe, model.encoder.precision, model.device)
    for count in (WARMUP_STEPS, step_count):
        bare_seconds = measure_seconds(lambda s: [run_bare_step(*x) for x in s], shapes[:count])
    word_count = len(dataset.get_targets(np.concatenate(batches)))
    return round(word_count / step_count), word_count / seconds, word_count / bare_seconds


@torch.inference_mode()
def measure_bare_parsing(encoder_directory, device, length):
    """Return the bare encoder's sentences/s at its best batch size, for sentences of `length`."""
    encoder = BertModel.from_pretrained(encoder_directory, add_pooling_layer=False)
    encoder.to(device, select_precision(device, "auto"))
    rates = []
    for size in (256, 1024, 4096) if device.type == "cuda" else (16,):
        token_ids = torch.randint(1000, encoder.config.vocab_size, (size, length), device=device)
        rates.append(size / min(measure_seconds(encoder, token_ids) for _ in range(5)))
    return max(rates)


def write_repeated_sentences(path, sentences, word_count):
    """Write `sentences` cyclically up to about `word_count` words, and return the exact count."""
    mean_length = np.mean([len(sentence.words) for sentence in sentences])
    selected = [*islice(cycle(sentences), max(round(word_count / mean_length), 1))]
    write_conllu(path, selected)
    return sum(len(sentence.words) for sentence in selected)


def measure_parsing(directory, sentences, word_count):
    """Return the words/s of `directory/model`. A run on one sentence gives the loading time."""
    parse = partial(parse_file, directory / "model", overwrite=True)
    source, measurements = directory / "source.conllu", []
    for count in (word_count // 100, 1, word_count):
        count = write_repeated_sentences(source, sentences, count)
        measurements.append((count, measure_seconds(parse, source, directory / "parsed.conllu")))
    count, seconds = np.subtract(measurements[2], measurements[1])
    return count / seconds


def print_rates(name, rate, other_name, other_rate):
    comparison = f"{other_name} {other_rate:,.0f}; ratio {rate / other_rate:.2f}"
    print(f"{name}: {rate:,.0f} words/s; {comparison}", flush=True)


@click.command(help=__doc__)
@click.argument("treebanks", nargs=-1, required=True, type=click.Path(path_type=Path))
@click.option("--tokenizer", default="google-bert/bert-base-multilingual-cased")
@click.option("--supar", help="A Python with peers/requirements-supar.txt installed.")
@click.option("--steps", default=300, show_default=True)
@click.option("--words", default=1_000_000, show_default=True)
@click.option("--layers", default=12, show_default=True)
@click.option("--set", "overrides", multiple=True, help="For example machine.precision=fp16.")
def main(treebanks, tokenizer, supar, steps, words, layers, overrides):
    device = choose_device(SINGLE_PROCESS)
    print(torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU", torch.__version__)
    sentences = [sentence for path in treebanks for sentence in read_conllu(path)]
    tokenizer = AutoTokenizer.from_pretrained(tokenizer)
    with tempfile.TemporaryDirectory() as name:
        directory, encoder_directory, results = Path(name), Path(name, "encoder"), []
        torch.manual_seed(0)
        config = BertConfig(vocab_size=len(tokenizer), num_hidden_layers=layers)
        BertModel(config).save_pretrained(encoder_directory)
        tokenizer.save_pretrained(encoder_directory)
        for recipe_name, gpu_count in CASES:
            batch_size = load_recipe(recipe_name).training.batch_subwords // gpu_count
            settings = [
                f"training.batch_subwords={batch_size}",
                f"model.encoder={encoder_directory}",
            ]
            settings += [
                "training.epochs=1",
                "training.frozen_epochs=0",
                "training.schedule=linear",
            ]
            recipe = load_recipe(recipe_name, [*settings, "training.warmup_epochs=0.1", *overrides])
            encoder = Encoder.load(encoder_directory)
            dataset = create_dataset(treebanks, encoder.splitter, recipe, directory / "dataset")
            model = ParserModel(encoder, recipe.model, dataset.labels)
            move_to_device(model, device, recipe.machine.precision)
            step_words, rate, bare_rate = measure_training(model, dataset, recipe, steps, directory)
            label = (
                f"Training, {recipe_name}, {batch_size} subwords, {1e3 * step_words / rate:.0f} ms"
            )
            results.append((label, rate, str(step_words)))
            print_rates(label, rate, "bare encoder", bare_rate)

        save_model(directory / "model", model, dataset.sources)
        length = round(dataset.lengths.mean()) + SPECIAL_TOKEN_COUNT
        bare_rate = measure_bare_parsing(encoder_directory, device, length)
        bare_rate *= np.mean([len(sentence.words) for sentence in sentences])
        results.append(("Parsing", rate := measure_parsing(directory, sentences, words), "parse"))
        print_rates("Parsing", rate, "bare encoder", bare_rate)
        if supar:
            source = directory / "source.conllu"
            write_repeated_sentences(source, sentences, SUPAR_FRACTION * words)
            command = [supar, Path(__file__).parent / "peers/time_supar.py", encoder_directory]
            command += [source, str(max(round(SUPAR_FRACTION * steps), 1))]
            output = subprocess.check_output([*command, *(key for *_, key in results[:-1])])
            supar_rates = json.loads(output.splitlines()[-1])
            for label, rate, key in results:
                print_rates(label, rate, "SuPar", supar_rates[key])


if __name__ == "__main__":
    main()
