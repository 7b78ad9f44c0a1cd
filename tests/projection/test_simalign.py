from itertools import permutations

import numpy as np
import pytest
from simalign import SentenceAligner

from udgraft.data.directory import SAMPLE_DATA
from udgraft.parser.encoder import Encoder
from udgraft.projection import simalign
from udgraft.projection.alignment import SentencePair
from udgraft.runs.loader import load_recipe
from udgraft.text.tokenization import tokenize_line


@pytest.fixture(scope="module")
def encoder_directory(tiny_recipe):
    return load_recipe(str(tiny_recipe)).model.encoder


@pytest.mark.parametrize("seed", range(5))
def test_matching_maximizes_total_similarity(seed):
    similarities = np.random.default_rng(seed).random((4, 5), np.float32)
    best = max(similarities[range(4), columns].sum() for columns in permutations(range(5), 4))
    assert similarities[
        simalign.select_matching_links(similarities[None])[0]
    ].sum() == pytest.approx(best)


@pytest.mark.parametrize(
    ("method", "oracle_method"), [("argmax", "inter"), ("itermax", "itermax"), ("match", "mwmf")]
)
def test_alignments_equal_the_simalign_package(encoder_directory, method, oracle_method):
    oracle = SentenceAligner(encoder_directory, matching_methods="mai", layer=2)
    files = (SAMPLE_DATA / f"parallel/sample-tl-en.{code}.txt" for code in ("tl", "en"))
    sides = (
        [tokenize_line(line).forms for line in f.read_text("utf-8").splitlines()] for f in files
    )
    pairs = [SentencePair(target[:5], source[:5]) for target, source in zip(*sides, strict=True)]
    actual = simalign.align_with_encoder(pairs, Encoder.load(encoder_directory), method, layer=2)
    for pair, alignment in zip(pairs, actual, strict=True):
        expected = oracle.get_word_aligns(pair.source, pair.target)[oracle_method]
        assert [*map(tuple, np.argwhere(alignment.T))] == expected


def test_sentence_longer_than_the_encoder_window_is_fully_aligned(encoder_directory):
    words = [f"{index:03}" for index in range(150)]
    (alignment,) = simalign.align_with_encoder(
        [SentencePair(words, words)], Encoder.load(encoder_directory), "argmax"
    )
    assert alignment.argmax(axis=1).tolist() == [*range(150)]


def test_cached_vectors_give_equal_alignments_without_reencoding(encoder_directory):
    encoder, batch_sizes = Encoder.load(encoder_directory).eval(), []
    short_pair = SentencePair(["ang", "bahay", "."], ["the", "big", "house", "."])
    long_pair = SentencePair(["ha"] * 600, ["et", "puis"])
    expected = [*simalign.align_with_encoder([short_pair, long_pair], encoder, "itermax", layer=1)]
    with encoder.cache_layer_output(1) as vectors:
        encoder.embed_words([*map(encoder.splitter.split_words, [*long_pair, *short_pair])])
    encoder.register_forward_pre_hook(
        lambda _, inputs: batch_sizes.append(len(inputs[0].output_indices))
    )
    alignment = simalign.align_with_encoder(
        [short_pair, long_pair], encoder, "itermax", layer=1, cache=vectors
    )
    for actual, uncached in zip(alignment, expected, strict=True):
        np.testing.assert_allclose(actual, uncached, atol=1e-3)
    # Only the sentence that is longer than a window is encoded again.
    assert batch_sizes == [len(encoder.splitter.split_words(long_pair.target).ids)]
