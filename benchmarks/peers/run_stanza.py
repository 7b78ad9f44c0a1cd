"""Stanza's tagger, lemmatiser and graph-based parser, with no word vectors or character LM.

The parser reads no tags or lemmas, so the other two can be the cheapest that Stanza has: one epoch
over a frozen encoder, and a dictionary.
"""

import sys
import time

import stanza
import torch
from command import ENCODER, read_sentences, run_driver, write_sentences
from stanza.models import lemmatizer, parser, tagger
from stanza.models.common.utils import set_random_seed
from stanza.models.depparse.data import DataLoader
from stanza.models.depparse.trainer import GraphTrainer
from stanza.utils.conll import CoNLL
from transformers import get_linear_schedule_with_warmup

ENCODER_LEARNING_RATE, HEAD_LEARNING_RATE = 1e-4, 2e-3
TRAINING_BATCH_WORDS, TAGGER_BATCH_SIZE = 300, 16
PARSING_BATCH_WORDS = 1000
# Its three LSTM layers and dropout of 0.5 are meant for thousands of updates.
MODEL_OPTIONS = (
    f"--shorthand fr_sequoia --bert_model {ENCODER} --no_pretrain --no_char --word_emb_dim 0 "
    "--num_layers 1 --dropout 0.2 --word_dropout 0.05"
).split()


def train_model(treebank, model, epochs):
    start_time = time.perf_counter()
    train_parser(treebank, model / "depparse.pt", epochs)
    print(f"The parser alone took {time.perf_counter() - start_time:.0f} s", file=sys.stderr)

    sentences = read_sentences(treebank)
    dev = model / "dev.conllu"  # The tagger and lemmatiser require a dev file.
    write_sentences(dev, sentences[:1])
    files = ["--train_file", str(treebank), "--eval_file", str(dev), "--save_dir", str(model)]
    step_count = len(sentences) // TAGGER_BATCH_SIZE
    schedule = f"--batch_size {TAGGER_BATCH_SIZE} --max_steps {step_count}"
    schedule += f" --eval_interval {step_count}"
    tagger.main([*MODEL_OPTIONS, *files, *schedule.split(), "--save_name", "pos.pt"])
    lemmatizer.main([*files, "--shorthand", "fr_sequoia", "--dict_only", "--save_name", "lemma.pt"])
    (model / "resources.json").write_text("{}")


def train_parser(treebank, path, epochs):
    """Run Stanza's update step, with a fused optimiser and a schedule that needs no dev scores."""
    set_random_seed(1)
    settings = parser.parse_args([*MODEL_OPTIONS, "--tag_emb_dim", "0", "--bert_finetune"])
    batches = DataLoader(CoNLL.conll2doc(str(treebank)), TRAINING_BATCH_WORDS, settings, None)
    trainer = GraphTrainer(args=settings, vocab=batches.vocab, device="cpu")
    trainer.model.bert_model.embeddings.requires_grad_(False)  # As `--bert_finetune_layers 12`.
    groups = [
        {
            "params": weight,
            "lr": ENCODER_LEARNING_RATE if name.startswith("bert_model.") else HEAD_LEARNING_RATE,
        }
        for name, weight in trainer.model.named_parameters()
    ]
    optimiser = torch.optim.AdamW(groups, eps=1e-6, weight_decay=0, fused=True)
    trainer.optimizer = {"all": optimiser}
    step_count = epochs * len(batches)
    schedule = get_linear_schedule_with_warmup(optimiser, step_count // 10, step_count)
    for _ in range(epochs):
        batches.reshuffle()
        for batch in batches:
            print(f"loss {trainer.update(batch)[0]:.3f}", file=sys.stderr)
            schedule.step()
    trainer.save(str(path))


def parse_file(model, source, output):
    processors = ("pos", "lemma", "depparse")
    pipeline = stanza.Pipeline(
        "fr",
        dir=str(model),
        download_method=None,
        allow_unknown_language=True,
        processors=dict.fromkeys(("tokenize", *processors), "default"),
        tokenize_pretokenized=True,
        pos_batch_size=PARSING_BATCH_WORDS,
        pos_batch_maximum_tokens=PARSING_BATCH_WORDS,
        depparse_batch_size=PARSING_BATCH_WORDS,
        depparse_resolve_head_constraints=False,
        **{f"{name}_model_path": str(model / f"{name}.pt") for name in processors},
    )
    document = pipeline(CoNLL.conll2doc(str(source)), processors=list(processors))
    CoNLL.write_doc2conll(document, str(output))


if __name__ == "__main__":
    run_driver(train_model, parse_file)
