"""A training step on French-Sequoia, against the bare encoder's, on a CPU.

    python benchmarks/training.py DATA

The bare encoder is the transformers library's, with fused AdamW, no heads and no clipping. It has
the same dropout, frozen weights and autocast precision (fp32 where udgraft uses int16), and
the same number of subwords with no padding. Their steps are interleaved.
"""

import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModel

from udgraft.data.sources import select_file_sources
from udgraft.distributed.process_group import SINGLE_PROCESS
from udgraft.parser.device import choose_device, move_to_device
from udgraft.parser.encoder import Encoder
from udgraft.parser.model import ParserModel
from udgraft.parser.precision import create_autocast_context
from udgraft.runs.loader import load_recipe
from udgraft.training.dataset import EpochSampler, TrainingDataset, encode_dataset
from udgraft.training.parser_task import ParserTask
from udgraft.training.trainer import Trainer

LEARNING_RATES = (1e-3, 3e-5)
WARMUP_STEPS = 3
# A recipe, its overrides, and the number of timed steps. The last has one GPU's shard of a batch.
CASES = [
    ("adapted", [], 30),
    ("adapted", ["machine.precision=fp32"], 10),
    ("udify-v2.13", ["training.batch_subwords=1100"], 10),
]


def create_baseline_step(recipe, precision, device):
    encoder = AutoModel.from_pretrained(
        recipe.model.encoder,
        add_pooling_layer=False,
        hidden_dropout_prob=recipe.dropout.encoder,
        attention_probs_dropout_prob=recipe.dropout.encoder,
    )
    encoder.to(device).train()
    encoder.get_input_embeddings().requires_grad_(not recipe.training.freeze_embeddings)
    for parameter in encoder.parameters():  # Memory-mapped weights may be unaligned.
        parameter.data = parameter.data.clone()
    optimizer = torch.optim.AdamW(encoder.parameters(), LEARNING_RATES[1], fused=True)

    def run_baseline_step(sentence_count, length):
        optimizer.zero_grad()
        with create_autocast_context(precision, encoder.device):
            output = encoder(torch.randint(1000, 100_000, (sentence_count, length), device=device))
        output.last_hidden_state[..., 0].mean().backward()
        optimizer.step()

    return run_baseline_step


def create_dataset(treebanks, splitter, recipe, directory):
    if not directory.exists():
        sources = select_file_sources(treebanks, [])
        encode_dataset(
            directory, sources, lambda forms, _: splitter.split_words(forms), None, recipe
        )
    return TrainingDataset(directory)


def compare_throughput(treebank, recipe, step_count, directory):
    encoder = Encoder.load(recipe.model.encoder)
    splitter = encoder.splitter
    dataset = create_dataset([treebank], splitter, recipe, directory / "dataset")
    model = ParserModel(encoder, recipe.model, dataset.labels)
    move_to_device(model, choose_device(SINGLE_PROCESS), recipe.machine.precision)
    task = ParserTask(model, EpochSampler(dataset, recipe, len(dataset.lengths)), SINGLE_PROCESS)
    trainer = Trainer(task, recipe, directory, SINGLE_PROCESS, None)
    run_baseline_step = create_baseline_step(recipe, encoder.precision, model.device)
    special_count = len(splitter.prefix_token_ids + splitter.suffix_token_ids)
    batches, rows = task.plan_epoch(0)[: WARMUP_STEPS + step_count], []
    with trainer.prefetch_batches(batches) as step_batches:
        for step, indices in enumerate(batches):
            lengths, start_time = dataset.lengths[indices] + special_count, time.perf_counter()
            trainer.run_step(next(step_batches), step, LEARNING_RATES)
            split_time = time.perf_counter()
            run_baseline_step(len(indices), round(lengths.mean()))
            rows.append((lengths.sum(), split_time - start_time, time.perf_counter() - split_time))
    subword_count, seconds, baseline_seconds = np.sum(rows[WARMUP_STEPS:], axis=0)
    print(
        f"{recipe.name}, {encoder.precision}, {torch.get_num_threads()} cores: "
        f"{subword_count / seconds:,.0f} subwords/s, bare {subword_count / baseline_seconds:,.0f}; "
        f"{baseline_seconds / seconds:.0%}",
        flush=True,
    )


def main(data_directory):
    treebank = data_directory / "ud/UD_French-Sequoia/fr_sequoia-ud-train.conllu"
    for name, overrides, step_count in CASES:
        with tempfile.TemporaryDirectory() as directory:
            compare_throughput(treebank, load_recipe(name, overrides), step_count, Path(directory))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
