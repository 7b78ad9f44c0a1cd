"""A naive Bayes classifier over character n-grams, which selects a sentence's lexicon."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Self
from zlib import crc32

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError
from safetensors.numpy import load_file, save_file

from udgraft.errors import InputError
from udgraft.text.orthography import fold_apostrophes
from udgraft.treebank.sentence import has_letters

BUCKET_COUNT = 2**15
NGRAM_LENGTHS = (2, 3, 4)
MAX_WORD_CHARACTERS = 40
# The weight of the uniform distribution, with which each language's is interpolated.
SMOOTHING = 0.05


class LanguageIdentifier:
    """`log_probabilities` maps each language code to (BUCKET_COUNT,) values for hashed n-grams."""

    def __init__(self, log_probabilities: Mapping[str, NDArray[np.float16]]):
        self.log_probabilities = dict(log_probabilities)
        self._codes = sorted(log_probabilities)
        self._table = np.stack([log_probabilities[code] for code in self._codes], 1, dtype="f")
        self._score_cached = lru_cache(maxsize=2**16)(self._score_word)

    @classmethod
    def train(
        cls, words_by_language: Mapping[str, Iterable[str]], base: Self | None = None
    ) -> Self:
        """Return an identifier for these languages and for those of `base`, which are unchanged."""
        log_probabilities = {}
        for code, words in words_by_language.items():
            counts = np.zeros(BUCKET_COUNT)
            for word, count in Counter(words).items():
                np.add.at(counts, _hash_ngrams(word), count)
            probabilities = (1 - SMOOTHING) * counts / max(
                counts.sum(), 1
            ) + SMOOTHING / BUCKET_COUNT
            log_probabilities[code] = np.log(probabilities).astype(np.float16)
        return cls(log_probabilities | (base.log_probabilities if base else {}))

    def identify_language(self, forms: Sequence[str]) -> str:
        """Return the code of the most probable language of the sentence `forms`."""
        if len(self._codes) == 1:
            return self._codes[0]
        return self._codes[np.argmax(sum(map(self._score_cached, forms)))]

    def save(self, path: Path) -> None:
        save_file(self.log_probabilities, path)

    @classmethod
    def load(cls, path: Path) -> Self:
        try:
            return cls(load_file(path))
        except SafetensorError as error:
            raise InputError(f"corrupt language identifier: {error}", path) from error

    def _score_word(self, word: str) -> NDArray[np.floating]:
        """Return (languages,) log-likelihoods. A long word, such as a name, is down-weighted."""
        buckets = _hash_ngrams(word)
        return self._table[buckets].sum(0) / np.float32(max(len(buckets), 1) ** 0.5)


def _hash_ngrams(word: str) -> NDArray[np.intp]:
    text = f" {fold_apostrophes(word[:MAX_WORD_CHARACTERS]).lower()} " if has_letters(word) else ""
    ngrams = (text[i : i + n] for n in NGRAM_LENGTHS for i in range(len(text) - n + 1))
    hashes = (crc32(ngram.encode(errors="replace")) % BUCKET_COUNT for ngram in ngrams)
    return np.fromiter(hashes, np.intp)
