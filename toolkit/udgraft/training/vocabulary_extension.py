"""New tokens for the frequent words that an encoder over-segments or maps to its unknown token."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import Tensor

from udgraft.parser.encoder import Encoder
from udgraft.parser.tokenization import normalize_form
from udgraft.runs.recipe import AdaptSettings
from udgraft.treebank.sentence import has_letters

# For each word, the expected number of alignments to each of its translations.
Glosses = Mapping[str, Mapping[str, float]]
# The weight of a word's own subwords, in units of alignments.
SUBWORD_WEIGHT = 1.0
# Subwords of this mean length are likely to be morphemes that the encoder was trained on.
MIN_CHARACTERS_PER_SUBWORD = 2


def compute_unknown_word_fraction(encoder: Encoder, sentences: Iterable[Sequence[str]]) -> float:
    """Return the fraction of the words in `sentences` that are over-segmented or unknown."""
    counts = _count_words(sentences)
    return sum(n for word, n in counts.items() if _is_unknown_word(encoder, word)) / counts.total()


def select_new_words(
    encoder: Encoder, sentences: Iterable[Sequence[str]], settings: AdaptSettings
) -> list[str]:
    """Return the words of one language's `sentences` that need a token, most frequent first."""
    counts = _count_words(sentences)
    candidates = (word for word, count in counts.most_common() if count >= settings.least_count)
    return [word for word in candidates if _is_unknown_word(encoder, word)][: settings.new_words]


@torch.no_grad()
def initialize_embeddings(encoder: Encoder, words: Sequence[str], glosses: Glosses) -> Tensor:
    """Return (words, size): a weighted mean of each word's subwords and those of its `glosses`."""
    table = encoder.transformer.get_input_embeddings().weight
    embeddings = table.new_zeros(len(words), table.shape[1])
    for embedding, word in zip(embeddings, words, strict=True):
        weighted_forms = [(word, SUBWORD_WEIGHT), *glosses.get(word, {}).items()]
        for form, weight in weighted_forms:
            token_ids = encoder.splitter.split_words([form]).ids.tolist()
            embedding.add_(table[token_ids].mean(0), alpha=weight)
        embedding.div_(sum(weight for _, weight in weighted_forms))
    return embeddings


def _count_words(sentences: Iterable[Sequence[str]]) -> Counter[str]:
    return Counter(normalize_form(form) for forms in sentences for form in forms)


def _is_unknown_word(encoder: Encoder, word: str) -> bool:
    token_ids = encoder.splitter.split_words([word]).ids
    subword_count = len(token_ids)
    is_oversegmented = subword_count > 1 and len(word) < MIN_CHARACTERS_PER_SUBWORD * subword_count
    has_unknown_token = encoder.tokenizer.unk_token_id in token_ids
    return has_letters(word) and (is_oversegmented or has_unknown_token)
