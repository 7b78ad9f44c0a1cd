"""The components around the parser: a segmenter, an analyser, and the source of each column."""

import copy
import shutil
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, islice, pairwise, tee
from pathlib import Path

from pydantic import BaseModel, TypeAdapter, ValidationError

from udgraft.errors import InputError
from udgraft.io.files import (
    normalize_lines,
    path_exists,
    read_json,
    read_lines,
    write_atomically,
    write_json,
)
from udgraft.io.logging import log_warning, logger
from udgraft.io.outputs import guard_output
from udgraft.io.versioning import read_versioned_json
from udgraft.runs.recipe import PipelineSettings
from udgraft.text.analyser import Analyser, find_rule_file
from udgraft.text.layout import Layout, LayoutLine, assign_line_layouts
from udgraft.text.offsets import segment_with_offsets
from udgraft.text.orthography import Orthography, describe_orthography
from udgraft.text.orthography_training import train_orthography
from udgraft.text.pretokenized import read_raw_lines, read_tokenized_sentences
from udgraft.text.segmenters import AutoSegmenter, PunktSegmenter, Segmenter, ThaiSegmenter
from udgraft.text.tokenization import (
    ZERO_WIDTH_SPACE,
    Span,
    build_sentence,
    find_whitespace_token_spans,
    normalize_line,
    tokenize_with_rules,
)
from udgraft.text.trained.segmenter import TrainedSegmenter
from udgraft.treebank.annotation import clear_synthetic_marks, clear_xpos, remove_synthetic_marks
from udgraft.treebank.languages import resolve_language
from udgraft.treebank.review import reset_review_status
from udgraft.treebank.sentence import BLANK, Row, Sentence
from udgraft.treebank.structure import validate_tree

FORMAT_VERSION = 2
METADATA_FILE = "pipeline.json"
WORD_COUNTS_FILE = "words.json"
RULES_DIRECTORY = "rules"

MAX_COUNTED_LINES = 500_000
MAX_VOCABULARY_SIZE = 200_000
# Running text without punctuation is split at this length, well below the parser's limit.
MAX_SENTENCE_TOKENS = 500
# Input in a language without a stored profile gets one from its start, if it is long enough.
INPUT_SAMPLE_CHARACTERS = 100_000
MIN_INPUT_SAMPLE_WORDS = 500

ParseFunction = Callable[[Iterable[Sentence]], Iterator[Sentence]]

_LETTER_KEYS = ("letters", "non_letters")
_UNTRAINED_SEGMENTERS = {"auto": AutoSegmenter, "rules": Segmenter, "thai": ThaiSegmenter}


class _PipelineMetadata(BaseModel):
    format: int = FORMAT_VERSION
    language: str
    settings: PipelineSettings
    orthographies: dict[str, Orthography] = {}
    target_languages: list[str] = []


@dataclass
class Pipeline:
    """A segmenter and an optional analyser. The default instance needs no training.

    `orthographies` has the profiles by language code; that of "" serves any other language. If the
    segmenter has no language, text that `identify_language` assigns to one of `target_languages`
    gets that language's profile.
    """

    settings: PipelineSettings = field(default_factory=PipelineSettings)
    segmenter: Segmenter = field(default_factory=AutoSegmenter)
    word_counts: Mapping[str, int] = field(default_factory=dict, repr=False)
    orthographies: Mapping[str, Orthography] = field(default_factory=dict, repr=False)
    target_languages: Sequence[str] = ()
    identify_language: Callable[[Sequence[str]], str] | None = None

    def __post_init__(self) -> None:
        self._configure_segmenters(self.segmenter.language)
        rules = self.settings.analyser
        self.analyser = Analyser.load(rules, self.word_counts) if rules else None

    @classmethod
    def train(
        cls,
        settings: PipelineSettings,
        *,
        treebanks: Sequence[Path] = (),
        raw: Sequence[Path] = (),
        remove_leaks: Callable[[Iterable[str]], Iterator[str]] = iter,
        language: str = "",
        seed: int = 1,
        layout: Layout = "auto",
    ) -> Pipeline:
        """Return a pipeline trained on `treebanks` and on `remove_leaks` of the lines of `raw`.

        `layout` is that of `raw`.
        """
        name = settings.segmenter
        if name == "trained" and not treebanks:
            raise InputError("pipeline.segmenter=trained requires a training treebank")

        def read_training_lines() -> Iterator[str]:
            return remove_leaks(read_raw_lines(raw, layout))

        if name == "punkt" and not any(read_training_lines()):
            message = "pipeline.segmenter=punkt requires raw text that is not held out"
            raise InputError(message, raw[0] if raw else None)
        needs_counts = settings.analyser or name == "trained"
        counts = _count_words(read_training_lines()) if needs_counts else {}
        gold = read_tokenized_sentences(raw, remove_leaks)
        orthography = train_orthography(read_training_lines(), gold)
        orthography = _apply_letter_settings(orthography, settings, language)
        segmenter: Segmenter
        if name == "trained":
            rules = Segmenter(language, orthography)
            analyser = Analyser.load(settings.analyser, counts) if settings.analyser else None
            segmenter = TrainedSegmenter.from_treebanks(rules, treebanks, counts, seed, analyser)
        elif name == "punkt":
            segmenter = PunktSegmenter.from_lines(language, read_training_lines())
        else:
            segmenter = _UNTRAINED_SEGMENTERS[name](language)
        return cls(settings, segmenter, counts, {language: orthography} if raw else {})

    @classmethod
    def load(cls, directory: Path) -> Pipeline:
        """Return the pipeline stored in `directory`, or the default one if it does not exist."""
        if not path_exists(directory):
            return cls()
        metadata = read_versioned_json(
            directory / METADATA_FILE, _PipelineMetadata, "pipeline", FORMAT_VERSION
        )
        settings, language = metadata.settings, metadata.language
        segmenter: Segmenter
        try:
            stored_counts = read_json(directory / WORD_COUNTS_FILE)
            counts = TypeAdapter(dict[str, int]).validate_python(stored_counts)
            if settings.segmenter == "trained":
                segmenter = TrainedSegmenter.from_directory(language, directory, counts)
            elif settings.segmenter == "punkt":
                segmenter = PunktSegmenter.from_directory(language, directory)
            else:
                segmenter = _UNTRAINED_SEGMENTERS[settings.segmenter](language)
        except (ValidationError, KeyError, TypeError) as error:
            message = f"corrupt pipeline: invalid {WORD_COUNTS_FILE} or segmenter parameters"
            raise InputError(message, directory) from error
        if settings.analyser:
            rule_file = directory / RULES_DIRECTORY / Path(settings.analyser).name
            settings = settings.model_copy(update={"analyser": str(rule_file)})
        return cls(settings, segmenter, counts, metadata.orthographies, metadata.target_languages)

    def save(self, directory: Path) -> None:
        """Write the pipeline, with a copy of its rule file, to `directory` atomically."""
        # The guard records checksums, by which `udgraft pipeline` detects an edited rule file.
        with guard_output(directory, overwrite=True), write_atomically(directory) as temporary:
            settings = self.settings
            for rule_file in get_pipeline_input_files(settings):
                (temporary / RULES_DIRECTORY).mkdir(parents=True)
                shutil.copyfile(rule_file, temporary / RULES_DIRECTORY / rule_file.name)
                settings = settings.model_copy(update={"analyser": rule_file.name})
            metadata = _PipelineMetadata(
                language=self.segmenter.language,
                settings=settings,
                orthographies=dict(self.orthographies),
                target_languages=[*self.target_languages],
            )
            write_json(temporary / METADATA_FILE, metadata.model_dump())
            write_json(temporary / WORD_COUNTS_FILE, self.word_counts)
            self.segmenter.save_parameters(temporary)

    def override_settings(self, overrides: Mapping[str, str], raw: Sequence[Path] = ()) -> Pipeline:
        """Return the pipeline with `overrides` applied. A new Punkt segmenter trains on `raw`."""
        values = self.settings.model_dump()
        if overrides.get("analyser") == "":  # The analyser's columns revert to the model.
            values |= dict.fromkeys(self.settings.get_columns_from("analyser"), "model")
        try:
            settings = PipelineSettings.model_validate(values | dict(overrides))
        except ValidationError as error:
            details = error.errors()[0]
            message = details["msg"].removeprefix("Value error, ")
            raise InputError(": ".join([*map(str, details["loc"]), message])) from error
        if settings == self.settings:
            return self
        if settings.segmenter == "trained" and not overrides.keys().isdisjoint(_LETTER_KEYS):
            raise InputError("the letters of a trained segmenter are fixed; set segmenter to auto")
        segmenter = self.segmenter
        if (name := settings.segmenter) != self.settings.segmenter:
            if name == "trained" or (name == "punkt" and not raw):
                raise InputError(
                    f"the model has no {name} segmenter; train one with udgraft pipeline"
                )
            if name == "punkt":
                lines = (normalize_line(line) for path in raw for line in read_lines(path))
                segmenter = PunktSegmenter.from_lines(segmenter.language, filter(None, lines))
            else:
                segmenter = _UNTRAINED_SEGMENTERS[name](segmenter.language)
        return replace(self, settings=settings, segmenter=segmenter)

    def is_trained_for(self, code: str) -> bool:
        """Return whether the segmenter is trained, or there is an analyser, for language `code`."""
        return self.segmenter.language == code and uses_raw_text(self.settings)

    def with_language(self, code: str) -> Pipeline:
        """Return a copy that segments all text with the profile and the clitic rules of `code`."""
        pipeline = copy.copy(self)
        pipeline._configure_segmenters(code)
        return pipeline

    def with_orthography(self, code: str, orthography: Orthography) -> Pipeline:
        """Return a copy that has `orthography` as the profile of the language `code`."""
        pipeline = copy.copy(self)
        pipeline.orthographies = {**self.orthographies, code: orthography}
        return pipeline.with_language(self._language)

    def adapt_to_lines(
        self, lines: Iterator[LayoutLine], path: Path | None
    ) -> tuple[Pipeline, Iterator[LayoutLine]]:
        """Return a pipeline for `lines`, and an iterator over all of them.

        If no stored profile is for their language, the pipeline has one trained on their start.
        """
        code, head, character_count = self._language, [], 0
        if (code and code in self.orthographies) or self.settings.segmenter == "trained":
            return self, lines
        for line in lines:
            head.append(line)
            if (character_count := character_count + len(line[0])) > INPUT_SAMPLE_CHARACTERS:
                break
        text = "".join(line for line, layout in head if layout != "tokens")
        text, lines = text[:INPUT_SAMPLE_CHARACTERS], chain(head, lines)
        is_short = len(text.split()) < MIN_INPUT_SAMPLE_WORDS
        if is_short or self._select_segmenter(text) is not self.segmenter:
            return self, lines
        orthography = train_orthography(text.split("\n"))
        description = " ".join(describe_orthography(orthography))
        logger.info("Orthography from the start of %s: %s", path or "the text", description)
        merged = orthography.merge(self.orthographies.get("", Orthography()))
        return self.with_orthography(code, merged), lines

    def tokenize_line(self, line: str) -> Sentence:
        """Return `line` as one sentence, with `# text` and `SpaceAfter` but no offsets."""
        segmenter = self._select_segmenter(text := normalize_line(line))
        return self._build_sentence(segmenter, text, segmenter.find_tokens(text))

    def segment_text(
        self, lines: Iterable[str], layout: Layout = "auto", path: Path | None = None
    ) -> Iterator[Sentence]:
        """Validate `lines` of raw text and stream their sentences. `path` appears in messages."""
        layout, layout_lines = assign_line_layouts(normalize_lines(lines, path), layout, path)
        pipeline, layout_lines = self.adapt_to_lines(layout_lines, path)
        return pipeline.segment_lines(layout_lines, layout, path)

    def segment_lines(
        self, lines: Iterable[LayoutLine], layout: Layout, path: Path | None
    ) -> Iterator[Sentence]:
        """Stream the sentences of `lines`, which are in NFC and end in LF, without validation."""

        def split_text(raw: str, line_layout: Layout) -> list[tuple[Sentence, Sequence[Span]]]:
            text = raw.replace(ZERO_WIDTH_SPACE, " ")
            if line_layout == "tokens":
                return [(build_sentence(text, tokens := find_whitespace_token_spans(text)), tokens)]
            segmenter = self._select_segmenter(text)
            groups: Iterable[list[Span]] = [tokens := segmenter.find_tokens(text)]
            if line_layout != "text":
                groups = _group_tokens(
                    raw, tokens, segmenter.find_sentence_starts(raw, tokens), path
                )
            return [(self._build_sentence(segmenter, text, group), group) for group in groups]

        return segment_with_offsets(lines, layout, split_text, path)

    def annotate_sentences(
        self, sentences: Iterable[Sentence], parse_sentences: ParseFunction, in_place: bool = False
    ) -> Iterator[Sentence]:
        """Yield annotated copies of `sentences`, with each column from its configured source.

        The prediction of `parse_sentences`, which may modify its input, is used wherever the
        analyser or the input has no value. `in_place` permits changing `sentences` instead.
        """
        analyser_columns = self.settings.get_columns_from("analyser")
        reads_input = self.settings.tree == "input" or self.settings.get_columns_from("input")
        originals, inputs = tee(sentences)
        prepare = clear_synthetic_marks if in_place and not reads_input else remove_synthetic_marks
        for parsed, original in zip(parse_sentences(map(prepare, inputs)), originals, strict=True):
            clear_xpos(parsed)  # The model predicts no XPOS, so the input's would be scored.
            keeps_tree = reads_input and self._copy_input_columns(original, parsed)
            if self.analyser and analyser_columns:  # Runs last, because it reads PROPN tags.
                readings = self.analyser.analyse_sentence(parsed)
                for word, reading in zip(parsed.words, readings, strict=True):
                    for column in analyser_columns if reading else ():
                        setattr(word, column, getattr(reading, column) or getattr(word, column))
            if not keeps_tree:
                reset_review_status(parsed)
            yield parsed

    def _copy_input_columns(self, original: Sentence, parsed: Sentence) -> bool:
        """Copy the columns whose source is "input", and return whether they include the tree."""
        input_columns = self.settings.get_columns_from("input")
        has_tree = any(word.head is not None for word in original.words)
        if keeps_tree := self.settings.tree == "input" and has_tree:
            validate_tree(original)
            for row, source in zip(parsed.rows, original.rows, strict=True):
                row.deps = source.deps
        for word, source in zip(parsed.words, original.words, strict=True):
            for column in input_columns:
                if _is_annotated(source, column):
                    setattr(word, column, getattr(source, column))
            if keeps_tree:  # The confidence attributes in MISC describe the input tree.
                word.head, word.deprel, word.misc = source.head, source.deprel, source.misc
        return keeps_tree

    def _configure_segmenters(self, code: str) -> None:
        """Create the segmenter for the language `code`, and one for each language to identify."""

        def create_segmenter(code: str) -> Segmenter:
            stored = self.orthographies.get(code) or self.orthographies.get("") or Orthography()
            orthography = _apply_letter_settings(stored, self.settings, code)
            is_untrained = self.settings.segmenter in _UNTRAINED_SEGMENTERS
            language = code if is_untrained else self.segmenter.language
            return self.segmenter.with_orthography(orthography, language)

        self._language, self.segmenter = code, create_segmenter(code)
        targets = () if code else self.target_languages
        self._target_segmenters = {target: create_segmenter(target) for target in targets}

    def _select_segmenter(self, text: str) -> Segmenter:
        if not (self._target_segmenters and self.identify_language and text):
            return self.segmenter
        words = [chunk.strip('.,;"()') for chunk in text.split()]
        return self._target_segmenters.get(self.identify_language(words), self.segmenter)

    def _build_sentence(self, segmenter: Segmenter, text: str, tokens: Sequence[Span]) -> Sentence:
        forms = [text[start:end] for start, end in tokens]
        return build_sentence(text, tokens, segmenter.split_multiword_tokens(forms, self.analyser))


def _apply_letter_settings(
    orthography: Orthography, settings: PipelineSettings, code: str
) -> Orthography:
    letters, non_letters = (
        signs
        if isinstance(signs, str)
        else "".join(signs[label] for label in signs if resolve_language(label).code == code)
        for signs in (settings.letters, settings.non_letters)
    )
    return orthography.override_letters(letters, non_letters)


def _group_tokens(
    text: str, tokens: list[Span], starts: Sequence[int], path: Path | None
) -> Iterator[list[Span]]:
    """Yield the `tokens` of each sentence, at most `MAX_SENTENCE_TOKENS` at a time."""
    for start, end in pairwise([0, *starts, len(tokens)]):
        if end - start > MAX_SENTENCE_TOKENS:
            prefix = text[tokens[start][0] :][:30]
            message = f"{prefix!r}... has no sentence boundary in {MAX_SENTENCE_TOKENS} tokens"
            log_warning(f"{message} and is split at that length", path)
        for first in range(start, end, MAX_SENTENCE_TOKENS):
            yield tokens[first : min(end, first + MAX_SENTENCE_TOKENS)]


def get_pipeline_input_files(settings: PipelineSettings) -> list[Path]:
    """Return the files that `settings` refer to: the analyser's rule file, if there is one."""
    return [find_rule_file(settings.analyser)] if settings.analyser else []


def uses_raw_text(settings: PipelineSettings) -> bool:
    """Return whether a pipeline with `settings` needs raw text for more than its profile."""
    return bool(settings.analyser) or settings.segmenter not in _UNTRAINED_SEGMENTERS


def _count_words(lines: Iterable[str]) -> dict[str, int]:
    counts: Counter[str] = Counter()
    for text in islice(lines, MAX_COUNTED_LINES):
        spans = tokenize_with_rules(text)
        counts.update(text[start:end].lower() for start, end in spans if text[start].isalpha())
    return dict(counts.most_common(MAX_VOCABULARY_SIZE))


def _is_annotated(word: Row, column: str) -> bool:
    """Return whether `column` has a value. Blank FEATS is a value if the word has a UPOS."""
    return getattr(word, column) != BLANK or (column == "feats" and word.upos != BLANK)
