"""Print SuPar's training and parsing rates in words/s, as JSON, for `benchmarks/gpu.py`.

    python time_supar.py ENCODER TREEBANK STEPS BATCH_WORDS...

Each rate is the better of SuPar's own fp32 with TF32 products, and SuPar inside bf16 autocast.
"""

import json
import sys
import tempfile
import time
from itertools import cycle, islice
from pathlib import Path

import torch
from supar import BiaffineDependencyParser
from supar.utils import Dataset

BUCKET_COUNT, WARMUP_STEPS, PARSING_BATCH_WORDS = 32, 3, (5000, 20_000)
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def measure_seconds(function, *arguments, **options):
    seconds = []
    for uses_bf16 in (False, True)[: 1 + (DEVICE == "cuda")]:
        # In training, autocast's cache would hold stale 16-bit copies of the weights.
        with torch.autocast(DEVICE, torch.bfloat16, uses_bf16, cache_enabled=bool(options)):
            start_time = time.perf_counter()
            function(*arguments, **options)
            getattr(torch, DEVICE).synchronize()
        seconds.append(time.perf_counter() - start_time)
    return min(seconds)


def main(encoder, treebank, step_count, *batch_sizes):
    torch.set_float32_matmul_precision("high")
    directory = tempfile.TemporaryDirectory()
    path, output = Path(directory.name, "parser.pt"), Path(directory.name, "output.conllu")
    options = {"encoder": "bert", "bert": encoder, "encoder_dropout": 0.1, "device": DEVICE}
    parser = BiaffineDependencyParser.build(str(path), build=True, train=treebank, **options)
    parser.args.update({"update_steps": 1, "clip": 5.0, "partial": False, "punct": True})
    parser.model.encoder.bert.get_input_embeddings().requires_grad_(False)
    parser.optimizer = torch.optim.AdamW(parser.model.parameters(), 1e-4, fused=True)
    parser.scheduler = torch.optim.lr_scheduler.ConstantLR(parser.optimizer, 1.0)
    rates = {}
    for batch_size in batch_sizes:
        loader = (
            Dataset(parser.transform, treebank).build(int(batch_size), BUCKET_COUNT, True).loader
        )
        batches = [*islice(cycle(loader), int(step_count))]  # Collation is not timed.
        measure_seconds(parser._train, batches[:WARMUP_STEPS])
        word_count = sum(len(sentence.words) for batch in batches for sentence in batch.sentences)
        rates[batch_size] = word_count / measure_seconds(parser._train, batches)
    seconds = min(
        measure_seconds(
            parser.predict, treebank, str(output), buckets=BUCKET_COUNT, batch_size=size, tree=True
        )
        for size in PARSING_BATCH_WORDS
    )
    with output.open(encoding="utf-8") as lines:
        rates["parse"] = sum(line.split("\t")[0].isdigit() for line in lines) / seconds
    print(json.dumps(rates))


if __name__ == "__main__":
    main(*sys.argv[1:])
