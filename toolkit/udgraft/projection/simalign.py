"""Word alignment from encoder embeddings, by SimAlign's methods (Jalili Sabet et al. 2020)."""

import random
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from heapq import nlargest
from itertools import accumulate, batched, chain

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.optimize import linear_sum_assignment
from scipy.special import softmax
from torch import Tensor
from torch.nn import functional

from udgraft.data.word_lists import TranslationWeights
from udgraft.parser.batching import (
    map_batches_in_parallel,
    prefetch_items,
    restore_order,
    split_into_batches,
    start_host_copy,
)
from udgraft.parser.collation import move_batch, pin_batch
from udgraft.parser.encoder import Encoder, LayerOutputCache
from udgraft.parser.tokenization import Subwords
from udgraft.projection.alignment import AlignmentMatrix, SentencePair
from udgraft.text.filtering import fold_spelling
from udgraft.text.tokenization import tokenize_line
from udgraft.treebank.sentence import has_letters

Indices = NDArray[np.int64]
# (pairs, target subwords, source subwords), from 0 to 1, or PADDING beyond a pair's subwords.
Similarities = NDArray[np.float32]
Links = NDArray[np.bool_]

LAYER = 8  # SimAlign's default, of twelve.
CHUNK_PAIRS = 512
BATCH_SUBWORDS = 4096  # of the longer side of each pair, with padding
PADDING = -1
ITERMAX_DISCOUNT = 0.9
# The softmax temperature is this times the pair's mean distance, which differs fourfold between
# encoders.
TEMPERATURE = 0.06
MIN_SCORE = 0.01
MIN_CONFIDENT_SCORE = 0.5
WORD_LIST_SAMPLE_SIZE, WORD_LIST_GROUP_SIZE = 400, 10


def select_argmax_links(similarities: Similarities) -> Links:
    """Return a mask of the subword pairs that are mutual nearest neighbours."""
    links = np.zeros(similarities.shape, bool)
    pairs, targets = np.arange(len(links))[:, None], np.arange(links.shape[1])
    nearest = similarities.argmax(axis=2)
    links[pairs, targets, nearest] = similarities.argmax(axis=1)[pairs, nearest] == targets
    return links


def select_itermax_links(similarities: Similarities) -> Links:
    """Return the argmax links, and a second pass's among the pairs with an unlinked subword."""
    links = select_argmax_links(similarities)
    is_target, is_source = similarities[:, :, :1] != PADDING, similarities[:, :1] != PADDING
    unlinked_targets = is_target & ~links.any(axis=2, keepdims=True)
    unlinked_sources = is_source & ~links.any(axis=1, keepdims=True)
    has_second_pass = np.minimum(is_target.sum((1, 2)), is_source.sum((1, 2))) > 2
    has_second_pass &= unlinked_targets.any((1, 2)) & unlinked_sources.any((1, 2))
    is_candidate = unlinked_targets | unlinked_sources
    weights = np.maximum(
        np.float32(ITERMAX_DISCOUNT) * is_candidate, unlinked_targets & unlinked_sources
    )
    is_candidate &= has_second_pass[:, None, None]
    return links | (select_argmax_links(similarities * weights) & is_candidate)


def select_matching_links(similarities: Similarities) -> Links:
    """Return a mask of the one-to-one matching with the maximum total similarity."""
    links = np.zeros(similarities.shape, bool)
    for matrix, pair_links in zip(similarities, links, strict=True):
        unpadded = matrix[matrix[:, 0] != PADDING][:, matrix[0] != PADDING]
        pair_links[linear_sum_assignment(unpadded, maximize=True)] = True
    return links


METHODS: dict[str, Callable[[Similarities], Links]] = {
    "argmax": select_argmax_links,
    "itermax": select_itermax_links,
    "match": select_matching_links,
}


def align_with_encoder(
    pairs: Sequence[SentencePair],
    encoder: Encoder,
    method: str,
    layer: int = LAYER,
    cache: LayerOutputCache | None = None,
    target_language: str | None = None,
) -> Iterator[AlignmentMatrix]:
    """Yield each pair's alignment. Two words are linked if `method` links any of their subwords."""
    encoder.eval()
    layer = min(layer, encoder.layer_count)
    # Cached vectors are in memory already, so chunks would only repeat their concatenation.
    for chunk in batched(pairs, max(CHUNK_PAIRS, len(pairs) if cache else 0), strict=False):
        languages = [target_language, ""] * len(chunk)
        sides = encoder.splitter.split_sentences([*chain(*chunk)], None, languages)
        yield from _align_chunk(sides, encoder, method, layer, cache or {})


@torch.inference_mode()
def _align_chunk(
    sides: list[Subwords], encoder: Encoder, method: str, layer: int, cache: LayerOutputCache
) -> list[AlignmentMatrix]:
    """Return the alignments for `sides`, which has each pair's target and then its source."""
    vectors, starts = _compute_unit_vectors([side.ids for side in sides], encoder, layer, cache)
    starts, lengths = starts.reshape(-1, 2), np.array([len(s.ids) for s in sides]).reshape(-1, 2)
    order = lengths.max(1).argsort(kind="stable")
    batches = split_into_batches(order, lengths.max(1), BATCH_SUBWORDS)
    pending = (_start_similarities(vectors, starts[batch], lengths[batch]) for batch in batches)
    alignments = []
    for batch, wait_for_similarities in zip(batches, prefetch_items(pending, 1), strict=True):
        similarities = wait_for_similarities()
        pair_ids, target_ids, source_ids = links = METHODS[method](similarities).nonzero()
        targets, sources = ([sides[2 * i + side] for i in batch.tolist()] for side in (0, 1))
        rows = _find_words(targets, pair_ids, target_ids)
        columns = _find_words(sources, pair_ids, source_ids)
        scores = np.zeros_like(similarities)
        np.maximum.at(scores, (pair_ids, rows, columns), _score_links(similarities, links))
        alignments += [
            matrix[: len(target.word_starts), : len(source.word_starts)].copy()
            for matrix, target, source in zip(scores, targets, sources, strict=True)
        ]
    return restore_order(alignments, order.tolist())


def _start_similarities(
    vectors: Tensor, starts: Indices, lengths: Indices
) -> Callable[[], Similarities]:
    """Queue the products of the (pairs, 2) spans of `vectors`, and return a function to wait."""
    sides, masks = [], []
    for side in (0, 1):
        positions = np.arange(lengths[:, side].max())
        masks.append(positions < lengths[:, side, None])
        indices = torch.from_numpy(starts[:, side, None] + positions * masks[-1])
        indices = move_batch(pin_batch(indices, vectors.device), vectors.device)
        sides.append(functional.embedding(indices, vectors))
    wait_for_array = start_host_copy((1 + sides[0] @ sides[1].mT) / 2)
    return lambda: np.where(masks[0][:, :, None] & masks[1][:, None], wait_for_array(), PADDING)


def _find_words(sentences: list[Subwords], sentence_ids: Indices, subword_ids: Indices) -> Indices:
    """Return the index of the word that has each of `subword_ids` in its one of `sentences`."""
    is_start = np.zeros((len(sentences), max(len(sentence.ids) for sentence in sentences)), bool)
    starts = [sentence.word_starts for sentence in sentences]
    is_start[np.repeat(np.arange(len(starts)), [*map(len, starts)]), np.concatenate(starts)] = True
    return is_start.cumsum(1)[sentence_ids, subword_ids] - 1


def _score_links(similarities: Similarities, links: tuple[Indices, ...]) -> NDArray[np.float32]:
    """Return the geometric mean of the row softmax and the column softmax at the `links`."""
    means = similarities.mean((1, 2), keepdims=True, where=similarities != PADDING)
    logits = similarities / (TEMPERATURE * np.maximum(1 - means, 1e-3))
    rows, columns = (softmax(logits, axis=axis)[links] for axis in (1, 2))
    return np.sqrt(rows * columns).clip(min=MIN_SCORE)


def _compute_unit_vectors(
    sentences: list[NDArray[np.int32]], encoder: Encoder, layer: int, cache: LayerOutputCache
) -> tuple[Tensor, Indices]:
    """Return `layer`'s normalized (subwords, hidden size) outputs, and each sentence's start."""
    keys = [ids.tobytes() for ids in sentences]
    uncached = [
        *{k: ids for k, ids in zip(keys, sentences, strict=True) if k not in cache}.values()
    ]
    outputs: LayerOutputCache = {}

    @torch.inference_mode()
    def encode_batch(indices: list[int]) -> None:
        batch = [uncached[index] for index in indices]
        # The encoder returns one vector for each word, so every subword is passed as a word.
        inputs = [Subwords(ids, np.arange(len(ids), dtype=np.int32)) for ids in batch]
        output = encoder.embed_words(inputs, only_layer=layer)[0]
        for ids, start in zip(batch, accumulate(map(len, batch), initial=0), strict=False):
            outputs[ids.tobytes()] = output, start

    device, batch_size = encoder.transformer.device, encoder.select_batch_size()
    map_batches_in_parallel(encode_batch, [*map(len, uncached)], device, batch_size)
    entries = [cache.get(key) or outputs[key] for key in keys]
    tensors = {id(tensor): tensor for tensor, _ in entries}
    offsets = dict(zip(tensors, accumulate(map(len, tensors.values()), initial=0), strict=False))
    vectors = torch.cat([*tensors.values()]).float()
    starts = np.array([offsets[id(tensor)] + start for tensor, start in entries])
    return functional.normalize(vectors, out=vectors), starts


def measure_agreement(
    pairs: Sequence[SentencePair], alignments: Sequence[AlignmentMatrix], encoder: Encoder
) -> float:
    """Return the fraction of the confident links in `alignments` that `encoder` finds too.

    It is high for a language that `encoder` was pretrained on. Links between equal spellings and
    between punctuation marks are not counted, since any encoder finds them.
    """
    encoder_alignments = align_with_encoder(pairs, encoder, "argmax", target_language="")
    matches = [
        encoder_alignment[row, column] > 0
        for (target, source), alignment, encoder_alignment in zip(
            pairs, alignments, encoder_alignments, strict=True
        )
        for row, column in np.argwhere(alignment > MIN_CONFIDENT_SCORE)
        if has_letters(target[row]) and fold_spelling(target[row]) != fold_spelling(source[column])
    ]
    return float(np.mean(matches)) if matches else 1.0


def measure_word_list_agreement(
    weights: TranslationWeights, text: Iterable[str], encoder: Encoder
) -> float:
    """Return `measure_agreement` for the listed words that are most frequent in the lines `text`.

    Each random group of words is one sentence pair, whose translations are shuffled. A dictionary's
    rare words would lower the result for a language that `encoder` knows.
    """
    counts = Counter(form.casefold() for line in text for form in tokenize_line(line).forms)
    generator = random.Random(0)
    entries = [(w, max(x, key=x.__getitem__)) for w, x in weights.items() if x and " " not in w]
    generator.shuffle(entries)
    sample = nlargest(WORD_LIST_SAMPLE_SIZE, entries, key=lambda entry: counts[entry[0].casefold()])
    generator.shuffle(sample)
    pairs, alignments = [], []
    for group in batched(sample, WORD_LIST_GROUP_SIZE, strict=False):
        order = generator.sample(range(len(group)), len(group))
        pairs.append(SentencePair([word for word, _ in group], [group[i][1] for i in order]))
        alignments.append(np.eye(len(group), dtype=np.float32)[:, order])
    return measure_agreement(pairs, alignments, encoder)
