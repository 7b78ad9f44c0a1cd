"""`udgraft parse`, from file to file and start-up included, against the bare encoder.

    python benchmarks/parsing.py MODEL GOLD.conllu...

The bare encoder is the transformers library's, in fp32. It only encodes, in batches that need no
padding, and is timed on a sample of them.
"""

import subprocess
import sys
import tempfile
import time
from itertools import chain, groupby, islice
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModel

from udgraft.distributed.process_group import SINGLE_PROCESS
from udgraft.evaluation.scores import score
from udgraft.parser import optimization
from udgraft.parser.batching import CPU_BATCH_SUBWORDS
from udgraft.parser.device import choose_device
from udgraft.parser.serialization import load_model
from udgraft.treebank.conllu import read_conllu, write_conllu

PRECISIONS = ("fp32", "auto", "int8")
TIMED_BATCH_COUNT = 25


@torch.inference_mode()
def time_bare_encoder(model, sentences, use_onednn):
    choose_device(SINGLE_PROCESS)  # The same threads and allocator.
    splitter = load_model(model).encoder.splitter
    bare = AutoModel.from_pretrained(model / "encoder", add_pooling_layer=False)
    for parameter in bare.parameters():  # Memory-mapped weights may be unaligned.
        parameter.data = parameter.data.clone()
    if use_onednn:
        optimization.convert_linears_to_fp32(bare)
    sequences = (
        [*splitter.prefix_token_ids, *splitter.split_words(s.forms).ids, *splitter.suffix_token_ids]
        for s in sentences
    )
    batches = []
    for length, group in groupby(sorted(sequences, key=len), len):
        rows = torch.from_numpy(np.array([*group])[:, :512]).long()
        batches += rows.split(max(CPU_BATCH_SUBWORDS // length, 1))
    # Batches of a rare length are small, which would slow the bare encoder.
    full_batches = [batch for batch in batches if batch.numel() > CPU_BATCH_SUBWORDS / 2]
    timed_batches = full_batches[:: max(len(full_batches) // TIMED_BATCH_COUNT, 1)]
    bare(timed_batches[0])
    start_time = time.perf_counter()
    for batch in timed_batches:
        bare(batch)
    timed_fraction = sum(map(torch.numel, timed_batches)) / sum(map(torch.numel, batches))
    return (time.perf_counter() - start_time) / timed_fraction


def time_parse_command(model, source, output, precision):
    command = [sys.executable, "-m", "udgraft", "parse", model, source, "-o", output]
    start_time = time.perf_counter()
    subprocess.run([*command, "--precision", precision], check=True, capture_output=True)
    return time.perf_counter() - start_time


def main(model, *paths):
    test_sets = {path.stem: [*read_conllu(path)] for path in paths}
    gold = [*chain(*test_sets.values())]
    word_count = sum(len(sentence.words) for sentence in gold)
    baseline_seconds = time_bare_encoder(model, gold, False)
    print(f"{word_count:,} words, {torch.get_num_threads()} cores")
    print(f"bare: {word_count / baseline_seconds:,.0f} words/s")
    onednn_seconds = time_bare_encoder(model, gold, True)
    print(f"bare, with udgraft's oneDNN layers: {word_count / onednn_seconds:,.0f}")
    with tempfile.TemporaryDirectory() as directory:
        source = Path(directory, "gold.conllu")
        write_conllu(source, gold)
        for precision in PRECISIONS:
            output = Path(directory, f"{precision}.conllu")
            seconds = time_parse_command(model, source, output, precision)
            las, agreement = (
                score(read_conllu(reference), read_conllu(output))["LAS"].f1
                for reference in (source, Path(directory, "fp32.conllu"))
            )
            print(
                f"{precision}: {word_count / seconds:,.0f} words/s, "
                f"{baseline_seconds / seconds:.2f}x bare; "
                f"LAS {las:.2f}, and {agreement:.1f} against fp32"
            )
            parsed = read_conllu(output)
            for name, test_set in test_sets.items():
                print(
                    f"  {name}: {score(test_set, islice(parsed, len(test_set)))['LAS'].f1:.2f}",
                    flush=True,
                )


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
