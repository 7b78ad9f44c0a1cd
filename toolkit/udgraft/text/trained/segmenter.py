"""The trained segmenter, which selects corrected rules or UDPipe by held-out F1."""

import os
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from itertools import pairwise
from pathlib import Path
from typing import Any, Self

import regex
from pydantic import BaseModel

from udgraft.errors import InputError
from udgraft.io.files import read_json, write_json
from udgraft.io.logging import format_count, logger
from udgraft.text.analyser import Analyser
from udgraft.text.orthography import Orthography
from udgraft.text.segmenters import Segmenter, import_optional_library
from udgraft.text.tokenization import Span, Tokenizer
from udgraft.text.trained.corrections import (
    GoldSegmentation,
    Weights,
    build_passages,
    fit_sentence_boundaries,
    fit_token_boundaries,
    predict_sentence_starts,
    predict_tokens,
    read_gold_segmentations,
)
from udgraft.text.trained.multiword import MultiwordSplitter, SplitterParameters

PARAMETERS_FILE = "trained.json"
UDPIPE_FILE = "tokenizer.udpipe"

HELD_OUT_INTERVAL = 10
# On a smaller treebank, UDPipe is trained only if the corrected rules score below this token F1.
MIN_UDPIPE_SENTENCES = 500
MIN_RULE_TOKEN_F1 = 97
# A UDPipe epoch has a fixed size, independent of the treebank.
EPOCHS = 8
EXTENDED_EPOCHS = 24
UDPIPE_OPTIONS = "batch_size=50;learning_rate=0.01;learning_rate_final=0.001;dropout=0.1"

_COMBINING_CHARACTER = regex.compile(r"[\p{M}\u200c\u200d]")
# The token pattern whose decisions the weights of a format-1 pipeline correct.
_FORMAT_1_TOKEN = regex.compile(
    r"""
      (?:https?://|www\.) \S* [\w/]
    | \w[\w.+-]{0,63} @ \w[\w-]* (?:\.\w[\w-]*)+
    | (?:\p{Lu}\p{M}*\.){2,20} (?!\w)
    | [\p{L}\p{N}\p{M}][\p{L}\p{N}\p{M}\p{Cf}]*
      (?: (?: ['’\-‐‑·_] | (?<=\d)[.,:/](?=\d) ) [\p{L}\p{N}\p{M}][\p{L}\p{N}\p{M}\p{Cf}]* )*
    | \.{2,} | -{2,} | [!?]+ | \p{Regional_Indicator}{2} \p{M}* | \X
    """,
    regex.VERBOSE,
)


class _TrainedParameters(BaseModel):
    cuts: Weights | None  # Token boundary weights, or None if UDPipe finds the tokens.
    ends: Weights | None  # Sentence boundary weights, or None if UDPipe finds the sentences.
    splits: SplitterParameters
    orthography: Orthography | None = None  # That of the corrected rules, or None in format 1.


class _Format1Rules(Segmenter):
    @cached_property
    def _tokenizer(self) -> Tokenizer:
        return Tokenizer(self.orthography, self.language, _FORMAT_1_TOKEN)


class UdpipeTokenizer:
    """UDPipe's character-level GRU tokenizer (Straka and Straková 2017)."""

    def __init__(self, model_bytes: bytes, path: Path | None = None):
        self.model_bytes, self._path = model_bytes, path

    @classmethod
    def from_sentences(cls, sentences: Sequence[GoldSegmentation], epoch_count: int) -> Self:
        """Return a tokenizer trained on `sentences` for `epoch_count` epochs."""
        udpipe = _import_udpipe()
        training_set = udpipe.Sentences()
        for gold in sentences:
            sentence = udpipe.Sentence()
            for start, end in gold.tokens:
                word = sentence.addWord(gold.text[start:end])
                word.setSpaceAfter(gold.text[end : end + 1] in ("", " "))
            training_set.append(sentence)
        has_spaces = any(" " in form for gold in sentences for form in gold.forms)
        options = f"{UDPIPE_OPTIONS};epochs={epoch_count};allow_spaces={has_spaces:d}"
        error = udpipe.ProcessingError()
        with _suppress_native_stderr():
            model_bytes = udpipe.Trainer.train(
                "morphodita_parsito",
                training_set,
                udpipe.Sentences(),
                options,
                "none",
                "none",
                error,
            )
        if error.occurred():
            message = f"pipeline.segmenter=trained: UDPipe training failed: {error.message}"
            raise InputError(message)
        return cls(model_bytes)

    def find_tokens(self, text: str) -> list[Span]:
        sentences = self._find_token_offsets(text, is_one_sentence=True)
        starts = [
            start
            for start in sorted({0, *(offset for offsets in sentences for offset in offsets)})
            if not start or text[start - 1] == " " or not _COMBINING_CHARACTER.match(text, start)
        ]
        spans = pairwise([*starts, len(text)]) if text else []
        return [(start, end - (text[end - 1] == " ")) for start, end in spans]

    def find_sentence_starts(self, text: str, tokens: Sequence[Span]) -> list[int]:
        starts = {offsets[0] for offsets in self._find_token_offsets(text, is_one_sentence=False)}
        return [index for index, (start, _) in enumerate(tokens) if index and start in starts]

    def _find_token_offsets(self, text: str, is_one_sentence: bool) -> Iterator[list[int]]:
        """Yield the start offsets of the tokens of each sentence in `text`."""
        udpipe = _import_udpipe()
        tokenizer = self._model.newTokenizer("ranges;presegmented" if is_one_sentence else "ranges")
        tokenizer.setText(text)
        while tokenizer.nextSentence(sentence := udpipe.Sentence()):
            yield [word.getTokenRangeStart() for word in [*sentence.words][1:]]

    @cached_property
    def _model(self) -> Any:
        with tempfile.NamedTemporaryFile() as file:  # UDPipe loads only from a file.
            file.write(self.model_bytes)
            file.flush()
            model = _import_udpipe().Model.load(file.name)
        if not model:
            raise InputError("corrupt UDPipe tokenizer model", self._path)
        return model


class TrainedSegmenter(Segmenter):
    def __init__(
        self,
        language: str,
        parameters: _TrainedParameters,
        udpipe: UdpipeTokenizer | None,
        word_counts: Mapping[str, int],
    ):
        super().__init__(language)
        self._parameters, self._udpipe = parameters, udpipe
        orthography = parameters.orthography
        self._rules = Segmenter(language, orthography) if orthography else _Format1Rules(language)
        self._splitter = MultiwordSplitter(parameters.splits, word_counts)

    @classmethod
    def from_treebanks(
        cls,
        rules: Segmenter,
        treebanks: Sequence[Path],
        word_counts: Mapping[str, int],
        seed: int,
        analyser: Analyser | None = None,
    ) -> Self:
        """Return `rules`, corrected by `treebanks` and by lower-case `word_counts` of raw text."""
        sentences = read_gold_segmentations(treebanks, seed)
        logger.info("Training a segmenter on %s.", format_count(len(sentences), "sentence"))
        udpipe, for_tokens, for_sentences = _evaluate_udpipe(sentences, rules)
        parameters = _TrainedParameters(
            cuts=None if for_tokens else fit_token_boundaries(sentences, rules),
            ends=None if for_sentences else fit_sentence_boundaries(sentences, rules),
            splits=MultiwordSplitter.from_sentences(sentences, word_counts, analyser).parameters,
            orthography=rules.orthography,
        )
        return cls(rules.language, parameters, udpipe, word_counts)

    @classmethod
    def from_directory(cls, language: str, directory: Path, word_counts: Mapping[str, int]) -> Self:
        parameters = _TrainedParameters.model_validate(read_json(directory / PARAMETERS_FILE))
        udpipe, udpipe_path = None, directory / UDPIPE_FILE
        if parameters.cuts is None or parameters.ends is None:
            if not udpipe_path.is_file():
                raise InputError(f"corrupt pipeline: {UDPIPE_FILE} is missing", directory)
            udpipe = UdpipeTokenizer(udpipe_path.read_bytes(), udpipe_path)
        return cls(language, parameters, udpipe, word_counts)

    def save_parameters(self, directory: Path) -> None:
        write_json(directory / PARAMETERS_FILE, self._parameters.model_dump())
        if self._udpipe:
            (directory / UDPIPE_FILE).write_bytes(self._udpipe.model_bytes)

    def find_tokens(self, text: str) -> list[Span]:
        if self._udpipe and self._parameters.cuts is None:
            return self._udpipe.find_tokens(text)
        return predict_tokens(text, self._rules, self._parameters.cuts or {})

    def find_sentence_starts(self, text: str, tokens: Sequence[Span]) -> list[int]:
        if self._udpipe and self._parameters.ends is None:
            return self._udpipe.find_sentence_starts(text, tokens)
        return predict_sentence_starts(text, tokens, self._rules, self._parameters.ends or {})

    def split_multiword_tokens(
        self, forms: Sequence[str], analyser: Analyser | None = None
    ) -> list[Sequence[str]]:
        return [self._splitter.split_token(forms, index, analyser) for index in range(len(forms))]


def _evaluate_udpipe(
    sentences: list[GoldSegmentation], rules: Segmenter
) -> tuple[UdpipeTokenizer | None, bool, bool]:
    """Return UDPipe, or None if unused, and whether it beats the rules on tokens and sentences."""
    held_out = sentences[::HELD_OUT_INTERVAL]
    train = [gold for index, gold in enumerate(sentences) if index % HELD_OUT_INTERVAL] or sentences
    rule_tokens = partial(predict_tokens, rules=rules, weights=fit_token_boundaries(train, rules))
    # Measured on all sentences, because a small held-out set has high variance.
    rules_fail = _compute_token_f1(rule_tokens, sentences) < MIN_RULE_TOKEN_F1
    is_large = len(sentences) >= MIN_UDPIPE_SENTENCES
    if not (is_large or rules_fail):
        return None, False, False
    epoch_count = EXTENDED_EPOCHS if is_large and rules_fail else EPOCHS
    logger.info("Training a UDPipe tokenizer for %d epochs.", epoch_count)
    udpipe = UdpipeTokenizer.from_sentences(train, epoch_count)
    token_f1 = [_compute_token_f1(find, held_out) for find in (udpipe.find_tokens, rule_tokens)]
    rule_starts = partial(
        predict_sentence_starts, rules=rules, weights=fit_sentence_boundaries(train, rules)
    )
    sentence_f1 = [
        _compute_f1(
            (starts, find(text, tokens)) for text, tokens, starts in build_passages(held_out)
        )
        for find in (udpipe.find_sentence_starts, rule_starts)
    ]
    message = "Held-out F1 of UDPipe and corrected rules: tokens %.1f, %.1f; sentences %.1f, %.1f."
    logger.info(message, *token_f1, *sentence_f1)
    for_tokens, for_sentences = token_f1[0] > token_f1[1], sentence_f1[0] > sentence_f1[1]
    return udpipe if for_tokens or for_sentences else None, for_tokens, for_sentences


def _compute_token_f1(
    find_tokens: Callable[[str], list[Span]], sentences: Sequence[GoldSegmentation]
) -> float:
    return _compute_f1((gold.tokens, find_tokens(gold.text)) for gold in sentences)


def _compute_f1(pairs: Iterable[tuple[Iterable[object], Iterable[object]]]) -> float:
    """Return the micro-averaged F1, in percent, over `pairs` of gold and predicted items."""
    correct_count = total_count = 0
    for gold, predicted in (map(set, pair) for pair in pairs):
        correct_count += len(gold & predicted)
        total_count += len(gold) + len(predicted)
    return 200 * correct_count / total_count if total_count else 100


def _import_udpipe() -> Any:
    return import_optional_library("ufal.udpipe", "ufal.udpipe", "trained")


@contextmanager
def _suppress_native_stderr() -> Iterator[None]:
    """Discard writes to file descriptor 2, where UDPipe's C++ code logs."""
    sys.stderr.flush()
    saved_descriptor = os.dup(2)
    try:
        with tempfile.TemporaryFile() as sink:
            os.dup2(sink.fileno(), 2)
            yield
    finally:
        os.dup2(saved_descriptor, 2)
        os.close(saved_descriptor)
