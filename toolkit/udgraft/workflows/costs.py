"""Rough cost estimates for `--dry-run`. Times assume an encoder with mBERT's hidden size."""

import time
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from udgraft.distributed.process_group import SINGLE_PROCESS
from udgraft.io.files import read_lines
from udgraft.runs.recipe import Limit, Recipe, resolve_limit

HIDDEN_SIZE, DEFAULT_LAYER_COUNT = 768, 12
WEIGHTS_PER_LAYER = 12 * HIDDEN_SIZE**2
SUBWORDS_PER_WORD, WORDS_PER_SENTENCE = 1.8, 18
# The fraction of the matrix multiplication rate that remains after heads, padding and optimizer.
EFFICIENCY = 0.4
V100_FLOP_RATE = 125e12 / 8  # An eighth of its fp16 peak, as in benchmarks/gpu.py.
ALIGNED_PAIRS_PER_SECOND = 2000


class Cost(NamedTuple):
    encoder_flops: float = 0
    other_seconds: float = 3
    disk_bytes: float = 0


def count_words(paths: Iterable[Path], max_count: int | None = None) -> int:
    word_count = sum(line[:1].isdigit() for path in paths for line in read_lines(path))
    return min(word_count, max_count or word_count)


def count_lines(paths: Iterable[Path], limit: Limit) -> int:
    line_count = sum(1 for path in paths for _ in read_lines(path))
    return min(line_count, resolve_limit(limit) or line_count)


def estimate_parsing_cost(recipe: Recipe, word_count: float) -> Cost:
    return Cost(2 * WEIGHTS_PER_LAYER * _get_layer_count(recipe) * SUBWORDS_PER_WORD * word_count)


def estimate_training_cost(
    recipe: Recipe, subword_count: float, frozen_layer_count: int = 0, scored_word_count: float = 0
) -> Cost:
    layer_count = _get_layer_count(recipe)
    # The backward pass through a layer costs twice as much as the forward pass.
    pass_count = layer_count + 2 * max(layer_count - frozen_layer_count, 0)
    flops = 2 * WEIGHTS_PER_LAYER * pass_count * subword_count
    flops += estimate_parsing_cost(recipe, scored_word_count).encoder_flops
    return Cost(flops, 10)


def estimate_encoder_bytes(source: str | Path, layer_count: int | None) -> list[float]:
    """Return the stored size of the embeddings of the encoder `source`, and then of each layer."""
    from udgraft.parser.encoder import MAX_FP32_EMBEDDING_VALUES
    from udgraft.parser.encoder_loading import load_config, translate_load_errors

    with translate_load_errors("the encoder", source):
        config = load_config(source, layer_count)
    value_count = config.vocab_size * config.hidden_size
    embedding_bytes = value_count * (2 if value_count > MAX_FP32_EMBEDDING_VALUES else 4)
    return [embedding_bytes, *[4 * 12 * config.hidden_size**2] * config.num_hidden_layers]


def measure_flop_rate(recipe: Recipe) -> float:
    """Return the floating-point operations per second that a stage can expect on this machine."""
    import torch

    from udgraft.parser.device import choose_device
    from udgraft.parser.precision import select_precision

    device = choose_device(SINGLE_PROCESS)
    row_count = 16384 if device.type == "cuda" else 1024
    dtype = select_precision(device, recipe.machine.precision)
    inputs = torch.ones(row_count, HIDDEN_SIZE, dtype=dtype, device=device)
    weights = inputs.new_ones(HIDDEN_SIZE, 4 * HIDDEN_SIZE)
    timings = []
    for _ in range(8):
        start_time = time.perf_counter()
        (inputs @ weights)[0, 0].item()
        timings.append(time.perf_counter() - start_time)
    return EFFICIENCY * 2 * row_count * weights.numel() / min(timings)


def _get_layer_count(recipe: Recipe) -> int:
    return resolve_limit(recipe.model.layers) or DEFAULT_LAYER_COUNT
