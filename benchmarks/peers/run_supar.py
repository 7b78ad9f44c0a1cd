"""SuPar's biaffine parser, in its transformer configuration. It predicts only trees."""

import os

import torch
from command import ENCODER, run_driver
from supar import BiaffineDependencyParser
from supar.utils import Dataset
from transformers import get_linear_schedule_with_warmup

# Its documented 5e-5 and 5,000 words a batch would leave ten small updates an epoch.
ENCODER_LEARNING_RATE, HEAD_LEARNING_RATE, TRAINING_BATCH_WORDS = 1e-4, 2e-3, 300
PARSING_BATCH_WORDS, BUCKET_COUNT = 250, 32


def train_model(treebank, model, epochs):
    """Train as `Parser.train` does, with a fused optimiser, and without dev sets or checkpoints."""
    torch.manual_seed(1)
    path = str(model / "parser.pt")
    parser = BiaffineDependencyParser.build(
        path, build=True, train=str(treebank), encoder="bert", bert=ENCODER, encoder_dropout=0.1
    )
    parser.args.update({"update_steps": 1, "clip": 5.0, "partial": False, "punct": True})
    batches = (
        Dataset(parser.transform, str(treebank))
        .build(TRAINING_BATCH_WORDS, BUCKET_COUNT, True)
        .loader
    )
    groups = [
        {
            "params": weight,
            "lr": ENCODER_LEARNING_RATE if name.startswith("encoder") else HEAD_LEARNING_RATE,
        }
        for name, weight in parser.model.named_parameters()
    ]
    step_count = epochs * len(batches)
    parser.optimizer = torch.optim.AdamW(groups, eps=1e-6, weight_decay=0, fused=True)
    parser.scheduler = get_linear_schedule_with_warmup(
        parser.optimizer, step_count // 10, step_count
    )
    for _ in range(epochs):
        parser._train(batches)
    parser.save(path)


def parse_file(model, source, output):
    os.environ["TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD"] = "1"  # Its models are pickles.
    parser = BiaffineDependencyParser.load(str(model / "parser.pt"))
    parser.predict(
        str(source), str(output), buckets=BUCKET_COUNT, batch_size=PARSING_BATCH_WORDS, tree=True
    )


if __name__ == "__main__":
    run_driver(train_model, parse_file)
