"""Conversion of words to the encoder's subword IDs and to rows of static word vectors."""

import unicodedata
from array import array
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, partial
from itertools import accumulate, islice
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import regex
from anyascii import anyascii
from numpy.typing import NDArray
from safetensors import SafetensorError
from safetensors.numpy import load_file, save_file
from tokenizers.models import Unigram

from udgraft.errors import InputError
from udgraft.io.files import read_lines
from udgraft.parser.language_identification import LanguageIdentifier
from udgraft.text.filtering import fold_spelling
from udgraft.text.orthography import fold_apostrophes
from udgraft.treebank.sentence import has_letters

# Only a word's first subword is used, so truncating a huge token preserves its context.
MAX_SUBWORDS_PER_WORD = 64
MAX_TRANSLITERATED_CHARACTERS = 100  # WordPiece maps any longer word to the unknown token.
MAX_VECTOR_DIMENSIONS = 4096

# mBERT's vocabulary lacks these characters, and would map each to the unknown token.
_ASCII_PUNCTUATION = str.maketrans(
    {"…": "..."}
    | dict.fromkeys("‘’‚‛`´", "'")
    | dict.fromkeys("“”„‟", '"')
    | dict.fromkeys("‐‑‒–—―", "-")
)
_UNSPACED_SCRIPT_PATTERN = regex.compile(
    r"[\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Han}\p{Hiragana}\p{Katakana}ー]+"
)
_NO_VECTOR_ROWS = np.empty(0, np.int32)


class Subwords(NamedTuple):
    """A tokenized sentence, without special tokens."""

    ids: NDArray[np.int32]  # (subwords,)
    word_starts: NDArray[np.int32]  # (words,) indices into `ids`
    vector_rows: NDArray[np.int32] = _NO_VECTOR_ROWS  # (words,) rows of any static vectors


def normalize_form(form: str) -> str:
    """Return `form` in NFC, with typographic punctuation replaced by ASCII."""
    return unicodedata.normalize("NFC", form).translate(_ASCII_PUNCTUATION)


def get_lexicon_keys(form: str) -> tuple[str, str]:
    """Return two keys for `form`: without case or apostrophe variants, and without diacritics."""
    return fold_apostrophes(normalize_form(form).lower()), " " + fold_spelling(form)


class SubwordSplitter:
    """A cached word tokenizer.

    `whole_words` maps normalized forms to single token IDs. `lexicons` has another such mapping
    for each language code, by `get_lexicon_keys`, which applies only to that language's sentences.
    With `transliterate`, all apostrophes are one letter, and unknown letters are spelled in ASCII.
    """

    def __init__(
        self,
        tokenizer: Any,
        whole_words: Mapping[str, int],
        lexicons: Mapping[str, Mapping[str, int]] = {},
        transliterate: bool = False,
    ):
        self.whole_words, self.lexicons, self._transliterate = whole_words, lexicons, transliterate
        self._whole_words = {self._normalize_form(form): i for form, i in whole_words.items()}
        self.language_identifier: LanguageIdentifier | None = None
        self._backend = tokenizer.backend_tokenizer
        self._backend.no_padding()
        self._backend.no_truncation()
        self._backend.encode_special_tokens = True  # "[SEP]" in the input is ordinary text.
        self._is_sentencepiece = isinstance(self._backend.model, Unigram)
        self._unknown_id = tokenizer.unk_token_id or 0
        self._cached_encoders: dict[str | None, Callable[[str], bytes]] = {}

        probe = self._backend.encode("a")
        is_special = probe.special_tokens_mask
        self.prefix_token_ids: list[int] = probe.ids[: is_special.index(0)]
        self.suffix_token_ids: list[int] = probe.ids[len(probe.ids) - is_special[::-1].index(0) :]

    def resolve_language(self, forms: Sequence[str], language: str | None) -> str | None:
        """Return `language`, or for None the identified language of the sentence `forms`."""
        if language is None and self.language_identifier:
            return self.language_identifier.identify_language([*map(normalize_form, forms)])
        return language

    def split_words(
        self, forms: Sequence[str], vectors: WordVectors | None = None, language: str | None = None
    ) -> Subwords:
        """Tokenize a sentence in `language`: a code, "" for no lexicon, or None to identify it."""
        return self.split_sentences([forms], vectors, [language])[0]

    def split_sentences(
        self,
        sentences: Sequence[Sequence[str]],
        vectors: WordVectors | None,
        languages: Sequence[str | None],
    ) -> list[Subwords]:
        """Return `split_words` for the forms of each of the `sentences`."""
        id_bytes, byte_starts, spans = bytearray(), array("i"), []
        for forms, language in zip(sentences, languages, strict=True):
            language = self.resolve_language(forms, language) if self.lexicons else None
            language = language if language in self.lexicons else None
            if language not in self._cached_encoders:
                self._cached_encoders[language] = lru_cache(maxsize=2**17)(
                    partial(self._encode_word_as_bytes, language)
                )
            words = [*map(self._cached_encoders[language], forms)]
            first_id, first_word = len(id_bytes) // 4, len(byte_starts)
            id_bytes += b"".join(words)
            byte_starts.fromlist([*accumulate(map(len, words), initial=0)][:-1])
            spans.append((slice(first_id, len(id_bytes) // 4), slice(first_word, len(byte_starts))))
        ids, starts = np.frombuffer(id_bytes, np.int32), np.frombuffer(byte_starts, np.int32) // 4
        return [
            Subwords(
                ids[id_span],
                starts[word_span],
                vectors.get_row_indices(forms) if vectors else _NO_VECTOR_ROWS,
            )
            for forms, (id_span, word_span) in zip(sentences, spans, strict=True)
        ]

    def _encode_word_as_bytes(self, language: str | None, form: str) -> bytes:
        return array("i", self._encode_word(form, language)).tobytes()

    def _encode_word(self, form: str, language: str | None = None) -> list[int]:
        for key in get_lexicon_keys(form) if language and has_letters(form) else ():
            if token_id := self.lexicons[str(language)].get(key):
                return [token_id]
        if (form := self._normalize_form(form)) in self._whole_words:
            return [self._whole_words[form]]
        token_ids = self._encode_text(form)
        if self._transliterate and self._unknown_id in token_ids and has_letters(form):
            token_ids = self._encode_transliterated(form[:MAX_TRANSLITERATED_CHARACTERS])
        return token_ids[:MAX_SUBWORDS_PER_WORD] or [self._unknown_id]

    def _normalize_form(self, form: str) -> str:
        return normalize_form(fold_apostrophes(form) if self._transliterate else form)

    def _encode_transliterated(self, form: str) -> list[int]:
        """Return the IDs of `form` with its unknown characters, or else all of them, in ASCII."""
        characters = (
            anyascii(character)
            if self._unknown_id in self._encode_text(f"a{character}")
            else character
            for character in form
        )
        for text in ("".join(characters), anyascii(form)):
            token_ids = self._encode_text(normalize_form(text)[:MAX_TRANSLITERATED_CHARACTERS])
            if self._unknown_id not in token_ids:
                break
        return [token_id for token_id in token_ids if token_id != self._unknown_id]

    def _encode_text(self, form: str) -> list[int]:
        if self._is_sentencepiece and _UNSPACED_SCRIPT_PATTERN.fullmatch(form):
            # With a prefix space, 40% of Thai words would have a bare "▁" as their first subword.
            normalizer = self._backend.normalizer
            form = normalizer.normalize_str(form) if normalizer else form
            return [token.id for token in self._backend.model.tokenize(form)]
        return self._backend.encode(form, add_special_tokens=False).ids


class WordVectors:
    """Static word vectors. `table` is (1 + words, dimensions); row 0 is zero, for unknown words."""

    def __init__(self, words: Sequence[str], table: NDArray[np.float16]):
        self.words, self.table = words, table
        # Vector files are sorted by frequency, so the first occurrence of a word takes precedence.
        rows = [*enumerate(words, 1)][::-1]
        self._rows = {word.lower(): row for row, word in rows} | {word: row for row, word in rows}

    def get_row_indices(self, forms: Sequence[str]) -> NDArray[np.int32]:
        """Return the row of each of the `forms`, falling back to a case-insensitive match."""
        normalized = (unicodedata.normalize("NFC", form) for form in forms)
        rows = (self._rows.get(form) or self._rows.get(form.lower(), 0) for form in normalized)
        return np.fromiter(rows, np.int32, len(forms))

    def has_same_table(self, other: WordVectors | None) -> bool:
        return other is not None and np.array_equal(self.table, other.table)

    @classmethod
    def read_fasttext(cls, path: Path, max_word_count: int | None) -> Self:
        """Read the first `max_word_count` vectors of a `.vec` file, scaled to unit variance."""
        words: list[str] = []
        vectors: list[NDArray[np.float32]] = []
        lines = enumerate((line.strip(" \r\n") for line in read_lines(path)), 1)
        entries = ((line_number, line.split(" ")) for line_number, line in lines if line)
        line_number, header = next(entries, (1, []))
        header = [field.removeprefix("\ufeff") for field in header]
        if len(header) != 2 or not all(field.isdecimal() and len(field) < 20 for field in header):
            message = (
                "the first line must give the numbers of words and dimensions, as in `2000 300`"
            )
            raise InputError(message, path, line_number)
        word_count, dimensions = map(int, header)
        if not (word_count and 0 < dimensions <= MAX_VECTOR_DIMENSIONS):
            message = f"the header declares {word_count:,} words of {dimensions:,} dimensions; "
            message += f"expected at least 1 word, of 1 to {MAX_VECTOR_DIMENSIONS:,} dimensions"
            raise InputError(message, path, line_number)
        for line_number, (word, *values) in islice(entries, max_word_count):
            try:
                vector = np.array(values, np.float32)
            except ValueError:
                vector = np.empty(0, np.float32)
            if len(vector) != dimensions or not np.isfinite(vector).all():
                raise InputError(f"expected a word and {dimensions} numbers", path, line_number)
            words.append(unicodedata.normalize("NFC", word))
            vectors.append(vector)
        if len(words) < min(word_count, max_word_count or word_count):
            message = f"truncated: the file ends after {len(words):,} of its {word_count:,} words"
            raise InputError(message, path)
        table = np.stack([np.zeros(dimensions, np.float32), *vectors])
        table /= table[1:].std(dtype=np.float64) or 1
        return cls(words, table.astype(np.float16))

    def save(self, path: Path) -> None:
        words = np.frombuffer("\n".join(self.words).encode(), np.uint8)
        save_file({"words": words, "table": self.table}, path)

    @classmethod
    def load(cls, path: Path) -> Self:
        try:
            tensors = load_file(path)
            return cls(tensors["words"].tobytes().decode().split("\n"), tensors["table"])
        except (SafetensorError, KeyError, UnicodeDecodeError) as error:
            raise InputError(f"corrupt word vector file: {error}", path) from error
