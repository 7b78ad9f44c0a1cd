"""Reading of sentences to parse, from CoNLL-U or from raw text."""

import re
from collections.abc import Iterator
from itertools import chain, pairwise
from pathlib import Path
from typing import Literal

from udgraft.io.files import normalize_lines, read_lines
from udgraft.io.logging import log_warning, logger
from udgraft.text.layout import LAYOUT_DESCRIPTIONS, Layout, assign_line_layouts, reject_table
from udgraft.text.offsets import BLANK_LINES_BEFORE_KEY
from udgraft.text.parallel import (
    VERSE_RANGE_MARKER,
    blank_range_marker,
    parse_parallel_filename,
    validate_line_endings,
)
from udgraft.text.pipeline import Pipeline
from udgraft.text.tokenization import (
    build_sentence,
    find_whitespace_token_spans,
    has_clitic_rules,
    normalize_line,
)
from udgraft.treebank.conllu import has_conllu_suffix, is_conllu_line, parse_conllu
from udgraft.treebank.sentence import Sentence

InputFormat = Layout | Literal["conllu"]

# A word line of CoNLL-U, or of a variant with other columns or with spaces instead of tabs. The
# CoNLL-U reader diagnoses the variants.
_WORD_LINE = re.compile(r"\d+([-.]\d+)?((\t[^\t]*){5}|( +\S+){5} +(\d+|_)( +\S+){0,2} +_( +\S+)?$)")


def read_sentences(
    path: Path, input_format: InputFormat, pipeline: Pipeline, language: str | None = None
) -> Iterator[Sentence]:
    """Stream the sentences of a CoNLL-U file, or of raw text segmented by `pipeline`.

    `language` is the code of the text's language. It overrides one in the name of `path`.
    """
    requested, lines = _detect_format(path, input_format)
    if requested == "conllu":
        return parse_conllu(lines, path)
    lines = normalize_lines(map(blank_range_marker, lines), path)
    layout, layout_lines = assign_line_layouts(lines, requested, path)
    if requested == "auto" and layout != "text" and (translation := _find_translation(path)):
        message = f"--format {layout} breaks the line alignment with {translation.name}"
        log_warning(f"{message}; use --format text to preserve it", path)
    pipeline = _configure_pipeline(pipeline, path, layout, language)
    pipeline, layout_lines = pipeline.adapt_to_lines(layout_lines, path)
    return pipeline.segment_lines(layout_lines, layout, path)


def read_parallel_side(
    path: Path, input_format: InputFormat, pipeline: Pipeline | None = None
) -> list[Sentence | None]:
    """Return a sentence for each line of one side of a parallel text, or None for a blank line."""
    layout, stream = _detect_format(path, input_format)
    if layout == "auto":
        stream = reject_table(stream, path, "--format ")
    lines = [*validate_line_endings(stream, path)]
    sentences: list[Sentence | None] = []
    if layout == "conllu":
        for sentence in parse_conllu(lines, path):
            count = sentence.get_comment(BLANK_LINES_BEFORE_KEY) or ""
            sentences += [None] * int(count if count.isdecimal() and len(count) < 6 else 0)
            sentences.append(sentence)
        return sentences
    layout = "tokens" if layout == "tokens" else "text"
    pipeline = _configure_pipeline(pipeline or Pipeline(), path, layout)
    texts = [*map(normalize_line, normalize_lines(lines, path)), ""]
    for line_number, (text, following) in enumerate(pairwise(texts), 1):
        text = "" if VERSE_RANGE_MARKER in (text, following) else text  # It spans several lines.
        if layout == "tokens":
            sentence = build_sentence(text, find_whitespace_token_spans(text))
        else:
            sentence = pipeline.tokenize_line(text)
        sentence.comments.insert(0, f"# sent_id = {line_number}")
        sentence.path, sentence.line = path, line_number
        sentences.append(sentence if text else None)
    return sentences


def detect_conllu(lines: Iterator[str]) -> tuple[bool, Iterator[str]]:
    """Return whether `lines` start like CoNLL-U, and an iterator over all of them."""
    head = []
    is_conllu = False
    for line in lines:
        head.append(line)
        content = line.removeprefix("\ufeff").strip()
        is_conllu = is_conllu_line(line) or bool(_WORD_LINE.match(content))
        if is_conllu or (content and not content.startswith("#")):
            break
    return is_conllu, chain(head, lines)


def _detect_format(path: Path, input_format: InputFormat) -> tuple[InputFormat, Iterator[str]]:
    lines = read_lines(path)
    if has_conllu_suffix(path):
        return "conllu", lines
    if input_format != "auto":
        return input_format, lines
    is_conllu, lines = detect_conllu(lines)
    return "conllu" if is_conllu else "auto", lines


def _find_translation(path: Path) -> Path | None:
    """Return a sibling of `path` that is another side of the same parallel corpus, if any."""
    if side := parse_parallel_filename(path):
        for sibling in sorted(path.parent.glob("*.*.*")):
            if (
                (other := parse_parallel_filename(sibling))
                and other[0] == side[0]
                and other != side
            ):
                return sibling
    return None


def _configure_pipeline(
    pipeline: Pipeline, path: Path, layout: Layout, language: str | None = None
) -> Pipeline:
    """Return `pipeline` for `language`, or for the one in the name of `path`, and log its rules."""
    side = parse_parallel_filename(path)
    hint = side[1].code if side else ""
    if not language and (has_clitic_rules(hint) or hint in pipeline.orthographies):
        language = hint
    pipeline = pipeline.with_language(language) if language else pipeline
    code = pipeline.segmenter.language
    if pipeline.settings.segmenter == "trained":
        summary = "Tokens and words are split by the model's trained segmenter"
    else:
        contractions = "split by the analyser" if pipeline.analyser else "not split"
        clitics = "split only as an orthography profile says"
        clitics = f"split by the rules for {code}" if has_clitic_rules(code) else clitics
        summary = f"Contractions are {contractions}; other clitics are {clitics}"
    if layout != "tokens":
        logger.info("%s: %s (--format %s). %s.", path, LAYOUT_DESCRIPTIONS[layout], layout, summary)
    return pipeline
