"""Segmenters that need no treebank: rules, a Thai dictionary, and Punkt."""

import copy
import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Self

import regex
from pydantic import BaseModel

from udgraft.errors import InputError
from udgraft.io.files import read_json, write_json
from udgraft.io.logging import log_warning
from udgraft.text.analyser import Analyser
from udgraft.text.boundaries import BoundaryDetector, find_boundary_candidates
from udgraft.text.orthography import Orthography
from udgraft.text.tokenization import Span, Tokenizer, find_token_spans

PUNKT_FILE = "punkt.json"
MAX_PUNKT_TRAINING_CHARACTERS = 5_000_000
# Thai has no sentence terminator. A space ends a sentence that has at least this many tokens.
MIN_THAI_SENTENCE_TOKENS = 5

_TSHEG = "\u0f0b"
_THAI = re.compile("[\u0e01-\u0e3a\u0e40-\u0e5b]")  # `re` scans a range faster than `regex`.
_THAI_RUN = regex.compile(r"((?:[\p{Thai}&&\p{L}][\p{M}\p{Cf}]*)+)", regex.V1)
_UNSPACED_RUN = regex.compile(r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Lao}\p{Khmer}\p{Myanmar}]{12}")
# Conjunctions, prepositions and auxiliaries. A space next to one is not a sentence boundary.
_THAI_CONNECTIVES = frozenset(
    "และ หรือ แต่ ซึ่ง ที่ โดย เพื่อ เพราะ เช่น ได้แก่ คือ ว่า ของ กับ จึง ก็ จะ ได้ เป็น ให้ รวมทั้ง ๆ ฯ".split()  # noqa: SIM905
)


@dataclass
class Segmenter:
    """Splits normalized text (NFC, single spaces) into tokens, sentences and words by rules."""

    language: str = ""
    orthography: Orthography = field(default_factory=Orthography, repr=False)

    def with_orthography(self, orthography: Orthography, language: str) -> Self:
        """Return a copy that applies `orthography`, and the clitic rules of `language`."""
        segmenter = copy.copy(self)
        for name in ("_tokenizer", "_detector"):
            vars(segmenter).pop(name, None)
        segmenter.orthography, segmenter.language = orthography, language
        return segmenter

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        return Tokenizer(self.orthography, self.language)

    @cached_property
    def _detector(self) -> BoundaryDetector:
        return BoundaryDetector(self.orthography)

    def find_tokens(self, text: str) -> list[Span]:
        """Return the token spans in order. They cover every non-space character of `text`."""
        return self._tokenizer.find_tokens(text)

    def find_sentence_starts(self, text: str, tokens: Sequence[Span]) -> list[int]:
        """Return the indices of the `tokens` that start a sentence, excluding 0."""
        return self._detector.find_sentence_starts(text, tokens)

    def split_multiword_tokens(
        self, forms: Sequence[str], analyser: Analyser | None = None
    ) -> list[Sequence[str]]:
        """Return the syntactic words of each of `forms`. Without `analyser`, none is split."""
        return [analyser.split(form) if analyser else [form] for form in forms]

    def save_parameters(self, directory: Path) -> None:
        """Write the trained parameters, if the segmenter has any, to `directory`."""


class ThaiSegmenter(Segmenter):
    """Applies the rules, and splits runs of Thai letters with pythainlp's newmm tokenizer."""

    def find_tokens(self, text: str) -> list[Span]:
        forms: list[str] = []
        for start, end in super().find_tokens(text):
            for index, run in enumerate(_THAI_RUN.split(text[start:end])):
                forms += _load_thai_tokenizer()(run) if index % 2 else [run] * bool(run)
        return find_token_spans(forms, text)

    def find_sentence_starts(self, text: str, tokens: Sequence[Span]) -> list[int]:
        rule_starts = {*super().find_sentence_starts(text, tokens)}
        starts = [0]
        for index in range(1, len(tokens)):
            (previous_start, previous_end), (start, end) = tokens[index - 1], tokens[index]
            previous_form = text[previous_start:previous_end]
            follows_abbreviation = previous_form == "." and _THAI.match(
                text[previous_start - 1 : previous_start]
            )
            if (index in rule_starts and not follows_abbreviation) or (
                text[previous_end] == " "
                and index - starts[-1] >= MIN_THAI_SENTENCE_TOKENS
                and _THAI_RUN.match(text, previous_start)
                and _THAI_RUN.match(text, start)
                and _THAI_CONNECTIVES.isdisjoint([previous_form, text[start:end]])
            ):
                starts.append(index)
        return starts[1:]


@dataclass
class AutoSegmenter(ThaiSegmenter):
    """Acts as `ThaiSegmenter` on text with Thai letters, and applies only the rules otherwise."""

    _logged_warnings: set[str] = field(default_factory=set)

    def find_tokens(self, text: str) -> list[Span]:
        if not text.isascii() and _UNSPACED_RUN.search(text):
            self._log_warning_once(
                "pipeline.segmenter=auto cannot tokenize a script without spaces; train a segmenter"
            )
        if _TSHEG in text:
            self._log_warning_once(
                "Tibetan script is split into syllables, not words; train a segmenter"
            )
        return self._select_class(text).find_tokens(self, text)

    def find_sentence_starts(self, text: str, tokens: Sequence[Span]) -> list[int]:
        return self._select_class(text).find_sentence_starts(self, text, tokens)

    def _select_class(self, text: str) -> type[Segmenter]:
        if thai_letter_count := len(_THAI.findall(text)):
            # A missing library is an error only if most of the text is Thai.
            if thai_letter_count > len(text) / 2 or find_spec("pythainlp"):
                return ThaiSegmenter
            self._log_warning_once("Thai text is not tokenized: pip install pythainlp")
        return Segmenter

    def _log_warning_once(self, message: str) -> None:
        if message not in self._logged_warnings:
            self._logged_warnings.add(message)
            log_warning(message)


class _PunktParameters(BaseModel):
    abbreviations: list[str]
    collocations: list[tuple[str, str]]
    starters: list[str]
    cases: dict[str, int]  # Punkt's orthographic context flags, by word.


class PunktSegmenter(Segmenter):
    """Applies the rules, but classifies full stops with Punkt (Kiss and Strunk 2006)."""

    def __init__(self, language: str, parameters: _PunktParameters):
        super().__init__(language)
        self._parameters = parameters
        nltk_parameters = _import_punkt().PunktParameters()
        nltk_parameters.abbrev_types = {*parameters.abbreviations}
        nltk_parameters.collocations = {*parameters.collocations}
        nltk_parameters.sent_starters = {*parameters.starters}
        nltk_parameters.ortho_context.update(parameters.cases)
        self._punkt = _import_punkt().PunktSentenceTokenizer(nltk_parameters)

    @classmethod
    def from_lines(cls, language: str, lines: Iterable[str]) -> Self:
        """Return a segmenter trained on the first `MAX_PUNKT_TRAINING_CHARACTERS` of `lines`."""
        trainer, sample, character_count = _import_punkt().PunktTrainer(), [], 0
        for line in lines:
            sample.append(line)
            if (character_count := character_count + len(line)) > MAX_PUNKT_TRAINING_CHARACTERS:
                break
        text = "\n".join(sample)
        trainer.train(text)
        trained = trainer.get_params()
        # In verb-final languages Punkt classifies short verbs as abbreviations. They end lines.
        counts = Counter(text.lower().split())
        final_counts = Counter(line.rpartition(" ")[2].lower() for line in sample)
        parameters = _PunktParameters(
            abbreviations=sorted(
                w for w in trained.abbrev_types if 2 * final_counts[f"{w}."] <= counts[f"{w}."]
            ),
            collocations=sorted(trained.collocations),
            starters=sorted(trained.sent_starters),
            cases={word: flags for word, flags in sorted(trained.ortho_context.items()) if flags},
        )
        return cls(language, parameters)

    @classmethod
    def from_directory(cls, language: str, directory: Path) -> Self:
        return cls(language, _PunktParameters.model_validate(read_json(directory / PUNKT_FILE)))

    def save_parameters(self, directory: Path) -> None:
        write_json(directory / PUNKT_FILE, self._parameters.model_dump())

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        changes = {
            "abbreviations": tuple(self._parameters.abbreviations),
            "attaches_full_stop": True,
            "sentence_starters": (),
        }
        return Tokenizer(self.orthography.model_copy(update=changes), self.language)

    def find_sentence_starts(self, text: str, tokens: Sequence[Span]) -> list[int]:
        punkt_offsets = {start for start, _ in self._punkt.span_tokenize(text)}
        rule_starts = {*super().find_sentence_starts(text, tokens)}
        return [
            candidate.next_index
            for candidate in find_boundary_candidates(text, tokens, self.orthography.terminators)
            if (
                tokens[candidate.next_index][0] in punkt_offsets
                if candidate.punctuation.endswith(".")
                and candidate.has_space
                and not candidate.closing_punctuation
                else candidate.next_index in rule_starts
            )
        ]


def import_optional_library(module: str, package: str, segmenter: str) -> Any:
    """Return `module`, or raise `InputError` naming the `package` that `segmenter` requires."""
    try:
        return import_module(module)
    except ImportError as error:
        message = f"pipeline.segmenter={segmenter} requires {package}: pip install {package}"
        raise InputError(message) from error


def _import_punkt() -> Any:
    return import_optional_library("nltk.tokenize.punkt", "nltk", "punkt")


@cache
def _load_thai_tokenizer() -> Callable[[str], list[str]]:
    # The dictionary is package data. By default pythainlp creates a directory under $HOME.
    if "PYTHAINLP_READ_MODE" not in os.environ:
        os.environ.setdefault("PYTHAINLP_READ_ONLY", "1")
    newmm = import_optional_library("pythainlp.tokenize.newmm", "pythainlp", "thai")
    return lambda run: newmm.segment(run, safe_mode=True)
