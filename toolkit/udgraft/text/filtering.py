"""Filters for training text: held-out leaks, corrupt characters, length and duplicates."""

import hashlib
import string
import unicodedata
from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import accumulate, batched, chain, groupby
from pathlib import Path

import regex
from ahocorasick_rs import AhoCorasick, Implementation
from anyascii import anyascii

from udgraft.runs.recipe import TextSettings
from udgraft.text.pipeline import Pipeline
from udgraft.treebank.conllu import read_conllu
from udgraft.treebank.sentence import Sentence, get_surface_tokens

# Drop reasons. They are stored in run records and complete the phrase "N sentences ...".
LEAK = "overlap a dev or test sentence"
CORRUPT = "contain corrupt characters"
DUPLICATE = "repeat an earlier one"
TOO_SHORT = "are too short"
TOO_LONG = "are too long"

NGRAM_WORDS = 8
# A held-out sentence below either minimum is common phrasing. It matches only a complete sentence.
MIN_SUBSTRING_WORDS = 3
MIN_SUBSTRING_CHARACTERS = 12

# The automaton indexes only a prefix of each pattern, which bounds its size.
_PREFIX_CHARACTERS = 20
_BATCH_LINES = 512
_CONTEXT_LINES = 2 * NGRAM_WORDS
_BOUNDARY = "\n"

_WORD = regex.compile(r"[\p{L}\p{N}\p{M}]+")
_WORD_JOINER = regex.compile(r"['’ʼ\-‐‑\p{Cf}]")
_FORMAT_CHARACTER = regex.compile(r"\p{Cf}")
_BOUNDARY_CHARACTER = regex.compile(r'[\p{Sentence_Terminal}།:;|\t\n"«»“”„]')
_UNSPACED_SCRIPT_GAP = regex.compile(r"(?<=\p{Line_Break=Complex_Context}) ")
_SPACE_AFTER_TERMINATOR = regex.compile(r"(?<=[\p{Sentence_Terminal}…།]\p{P}{0,3}) |(?<=[。！？])")
# Consonants and vowels of abugidas, without viramas, nuktas, nasalization and tone marks.
_ABUGIDA_LETTER = regex.compile(
    r"(?V1)[[\p{L}--\p{Lm}--\p{InSC=Other}]\p{InSC=Vowel_Dependent}"
    r"\p{InSC=Consonant_Medial}\p{InSC=Consonant_Subjoined}\p{InSC=Consonant_Final}]"
)
_LETTER_OR_DIGIT = regex.compile(r"(?V1)[\p{L}\p{N}--\p{Lm}]")


class _FoldingTable(dict[int, str]):
    """A lazy `str.translate` table that removes spelling variation, spaces and punctuation.

    Sentence punctuation maps to `_BOUNDARY`.
    """

    def __missing__(self, code_point: int) -> str:
        characters = unicodedata.normalize("NFKD", chr(code_point))
        self[code_point] = "".join(map(_fold_character, characters))
        return self[code_point]


def _fold_character(character: str) -> str:
    """Return an abugida letter unchanged, and another letter or digit as lower-case ASCII."""
    if _BOUNDARY_CHARACTER.match(character):
        return _BOUNDARY
    if _ABUGIDA_LETTER.match(character):
        return character
    name = unicodedata.name(character.lower()[0], "")
    if not _LETTER_OR_DIGIT.match(character) or "GLOTTAL" in name or "SALTILLO" in name:
        return ""
    with suppress(KeyError):  # Strokes, hooks and descenders have no decomposition.
        character = unicodedata.lookup(name.partition(" WITH ")[0])
    transliteration = anyascii(character)
    return "".join(filter(str.isalnum, transliteration)).lower() if transliteration else character


_FOLDING_TABLE = _FoldingTable()


def fold_spelling(text: str) -> str:
    """Return the letters and digits of `text`, independent of case, diacritics and spacing."""
    return text.translate(_FOLDING_TABLE).replace(_BOUNDARY, "")


class LeakFilter:
    """Detects held-out sentences in text, in time linear in the length of the text."""

    def __init__(self, held_out: Iterable[Sentence]):
        self._patterns: set[str] = set()
        self._short_sentences: set[str] = set()
        for sentence in held_out:
            self._index_sentence(sentence)
        self._short_sentences.discard("")
        self._short_prefixes = {p for text in self._short_sentences for p in accumulate(text)}
        self._lengths_by_prefix: dict[str, set[int]] = defaultdict(set)
        for pattern in self._patterns:
            self._lengths_by_prefix[pattern[:_PREFIX_CHARACTERS]].add(len(pattern))
        self._automaton = AhoCorasick(
            self._lengths_by_prefix, implementation=Implementation.ContiguousNFA
        )

    @classmethod
    def from_files(cls, paths: Iterable[Path]) -> LeakFilter:
        """Return a filter for the sentences of the CoNLL-U files in `paths`."""
        return cls(chain.from_iterable(map(read_conllu, paths)))

    def is_leak(self, text: str) -> bool:
        """Return whether `text` contains a held-out sentence, or a word 8-gram of one."""
        return bool(self._find_leak_indices([text]))

    def mark_leaks[T](
        self, items: Iterable[T], key: Callable[[T], str] = str
    ) -> Iterator[tuple[T, bool]]:
        """Yield each item with whether its text, `key(item)`, overlaps a held-out sentence.

        A match may span consecutive items, in which case all of them are marked.
        """
        pending: list[T] = []
        leak_indices: set[int] = set()
        for batch in batched(items, _BATCH_LINES, strict=False):
            pending += batch
            leak_indices |= self._find_leak_indices([*map(key, pending)])
            final_count = max(0, len(pending) - _CONTEXT_LINES)
            yield from ((pending[index], index in leak_indices) for index in range(final_count))
            pending = pending[final_count:]
            leak_indices = {index - final_count for index in leak_indices if index >= final_count}
        yield from ((item, index in leak_indices) for index, item in enumerate(pending))

    def remove_leaks(self, lines: Iterable[str]) -> Iterator[str]:
        """Yield `lines` without the sentences that overlap held-out ones, omitting empty lines."""
        sentences = (
            (line_index, line, sentence)
            for line_index, line in enumerate(lines)
            for sentence in _SPACE_AFTER_TERMINATOR.split(line)
        )
        marked = self.mark_leaks(sentences, key=lambda item: item[2])
        for (_, line), group in groupby(marked, key=lambda pair: pair[0][:2]):
            parts = [(sentence, is_leak) for (_, _, sentence), is_leak in group]
            if not any(is_leak for _, is_leak in parts):
                yield line
            elif remainder := " ".join(part for part, is_leak in parts if not is_leak).strip():
                yield remainder

    def _index_sentence(self, sentence: Sentence) -> None:
        """Add the patterns of `sentence`, from its text, its surface tokens and its words."""
        tokens = [token.form for token in get_surface_tokens(sentence)]
        is_short = sum(bool(fold_spelling(token)) for token in tokens) < MIN_SUBSTRING_WORDS
        for text in {sentence.get_comment("text") or "", *map(" ".join, (tokens, sentence.forms))}:
            raw_words = _WORD.findall(_FORMAT_CHARACTER.sub("", text.replace("ʼ", " ")))
            words = [*filter(None, map(fold_spelling, raw_words))]
            folded = fold_spelling(text)
            if is_short or len(folded) < MIN_SUBSTRING_CHARACTERS:
                self._short_sentences.add(folded)
            else:
                self._patterns.add(folded)
            for start in range(len(words) - NGRAM_WORDS + 1):
                ngram = "".join(words[start : start + NGRAM_WORDS])
                if len(ngram) >= MIN_SUBSTRING_CHARACTERS:
                    self._patterns.add(ngram)

    def _find_leak_indices(self, texts: Sequence[str]) -> set[int]:
        """Return the indices of the `texts` that overlap a match in their concatenation."""
        if not (self._patterns or self._short_sentences):
            return set()
        delimited = [
            (text if text.isascii() else _UNSPACED_SCRIPT_GAP.sub(_BOUNDARY, text)).translate(
                _FOLDING_TABLE
            )
            for text in texts
        ]
        folded = [text.replace(_BOUNDARY, "") for text in delimited]
        indices = {
            index
            for index, text in enumerate(folded)
            if not self._short_sentences.isdisjoint((text, text.strip(string.digits)))
        }
        ends = [*accumulate(map(len, folded))]
        spans = chain(self._find_substrings("".join(folded)), self._find_segments(delimited))
        for start, end in spans:
            overlapping = range(bisect_right(ends, start), bisect_left(ends, end) + 1)
            indices.update(index for index in overlapping if folded[index])
        return indices

    def _find_substrings(self, folded: str) -> Iterator[tuple[int, int]]:
        """Yield the span of each occurrence of a pattern in `folded`."""
        for _, start, end in self._automaton.find_matches_as_indexes(folded, overlapping=True):
            for length in self._lengths_by_prefix[folded[start:end]]:
                if (match := folded[start : start + length]) in self._patterns:
                    yield start, start + len(match)

    def _find_segments(self, delimited: Sequence[str]) -> Iterator[tuple[int, int]]:
        """Yield the spans of short held-out sentences that start and end at boundaries.

        A match may span boundaries, such as line breaks, and ignores a leading line number.
        """
        end = 0
        prefixes: list[str] = []
        for segment in filter(None, _BOUNDARY.join(delimited).split(_BOUNDARY)):
            end += len(segment)
            candidates = [segment, segment.lstrip(string.digits)]
            candidates += [prefix + segment for prefix in prefixes]
            prefixes = [*self._short_prefixes.intersection(candidates)]
            for match in self._short_sentences.intersection(prefixes):
                if len(match) > 1 and not match.isdigit():  # Not an initial or an item number.
                    yield end - len(match), end


class SentenceFilter:
    """Selects usable raw and parallel sentences, and counts the others by drop reason."""

    def __init__(
        self, settings: TextSettings, leak_filter: LeakFilter, seed: int, pipeline: Pipeline
    ):
        self.settings, self.leak_filter, self.pipeline = settings, leak_filter, pipeline
        self.drop_counts: Counter[str] = Counter()
        self._seed = seed
        self._accepted_hashes: set[bytes] = set()

    @property
    def sentence_count(self) -> int:
        return len(self._accepted_hashes) + self.drop_counts.total()

    def filter_sentence(self, text: str, is_leak: bool | None = None) -> bytes | None:
        """Return the seeded sampling hash of `text`, or None if the sentence is dropped.

        `is_leak` is the result of `LeakFilter.mark_leaks`. If it is None, `text` is checked alone.
        """
        key = normalize_for_deduplication(text)
        sampling_hash = hashlib.blake2b(f"{self._seed} {key}".encode(), digest_size=12).digest()
        if self.leak_filter.is_leak(text) if is_leak is None else is_leak:
            self.record_drop(LEAK)
        elif has_corrupt_characters(text):
            self.record_drop(CORRUPT)
        elif not key or (word_count := self._count_words(text)) < self.settings.min_words:
            self.record_drop(TOO_SHORT)
        elif word_count > self.settings.max_words:
            self.record_drop(TOO_LONG)
        elif sampling_hash in self._accepted_hashes:
            self.record_drop(DUPLICATE)
        else:
            self._accepted_hashes.add(sampling_hash)
            return sampling_hash
        return None

    def record_drop(self, reason: str) -> None:
        self.drop_counts[reason] += 1

    def _count_words(self, text: str) -> int:
        return len(self.pipeline.tokenize_line(text).words)


def normalize_for_deduplication(text: str) -> str:
    """Return `text` without case, spacing and punctuation. Diacritics are retained."""
    folded = unicodedata.normalize("NFKC", unicodedata.normalize("NFKC", text).casefold())
    folded = folded.replace("i\u0307", "i").replace("ı", "i")  # Turkic I has two lower cases.
    return "".join(_WORD.findall(_WORD_JOINER.sub("", folded)))


def has_corrupt_characters(text: str) -> bool:
    return "\ufffd" in text or "\0" in text
