"""Separation of annotated paragraphs into valid trees and rejected segments (Sriwirote et al.)."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from udgraft.io.files import strip_compression_suffix
from udgraft.io.logging import log_warning
from udgraft.treebank.conllu import format_sentence, parse_sentence
from udgraft.treebank.files import SentenceIdAllocator, format_origin, get_comment_key
from udgraft.treebank.labels import find_value_problems
from udgraft.treebank.sentence import (
    BLANK,
    ROOT_RELATION,
    Row,
    Sentence,
    assign_ids,
    get_surface_tokens,
    has_no_space_after,
    reconstruct_text,
    strip_subtype,
)
from udgraft.treebank.structure import find_cycle
from udgraft.treebank.validation import CommentChecker, GraphChecker, find_line_problems

_SPACES = re.compile(r"\s*")
_BOUNDARY_KEYS = ("newdoc", "newpar")
_REGENERATED_KEYS = ("sent_id", "text", "set_aside", "set_aside_from")
_PARAGRAPH_LEVEL_KEY = re.compile(r"text_.*|translit|parallel_id")
_MAX_LISTED_WORDS = 10


class Separator:
    """Splits paragraphs into segments, and classifies each as a valid tree or as rejected."""

    def __init__(self, *, implied_roots: bool = False, keep_single_words: bool = False):
        self._implied_roots, self._keep_single_words = implied_roots, keep_single_words
        self._id_allocator = SentenceIdAllocator()
        self._parallel_ids: set[str] = set()
        self._is_enhanced: bool | None = None  # A valid file has DEPS in all sentences or none.
        self.paragraph_count = 0
        self.rejected: list[Sentence] = []
        self.reason_counts: Counter[str] = Counter()

    def extract_trees(self, paragraphs: Iterable[Sentence]) -> Iterator[Sentence]:
        """Yield the valid trees, and append the other segments to `rejected` with a reason."""
        previous = None
        pending: dict[str, str] = {}  # Boundary comments of rejected segments, for the next tree.
        for segment in (s for paragraph in paragraphs for s in self._split_paragraph(paragraph)):
            boundaries = {
                key: c for c in segment.comments if (key := get_comment_key(c)) in _BOUNDARY_KEYS
            }
            if rejection := self._find_rejection_reason(segment):
                self._reject_segment(segment, *rejection)
                pending |= boundaries
                continue
            missing_keys = pending.keys() - boundaries
            segment.comments[:0] = [pending[key] for key in _BOUNDARY_KEYS if key in missing_keys]
            self._is_enhanced = _has_enhanced_graph(segment)
            if previous:
                if pending or boundaries:
                    get_surface_tokens(previous)[-1].set_misc("SpaceAfter", None)
                yield previous
            previous, pending = segment, {}
        if previous:
            yield previous

    def _split_paragraph(self, paragraph: Sentence) -> Iterator[Sentence]:
        self.paragraph_count += 1
        paragraph = normalize_sentence(paragraph)
        stem = Path(strip_compression_suffix(paragraph.path or Path())).stem.strip("-")
        default_id = f"{stem or 'paragraph'}-{self.paragraph_count}"
        paragraph_id = paragraph.get_comment("sent_id") or default_id
        text = paragraph.get_comment("text")
        comments = [c for c in paragraph.comments if get_comment_key(c) not in _REGENERATED_KEYS]
        if text and not copy_spacing_from_text(text, paragraph):
            message = "'# text' differs from the tokens, and is rebuilt from them"
            log_warning(message, paragraph.path, paragraph.line)
            comments.append(f"# paragraph_text = {text}")
            text = None
        # A suffixed or repeated parallel_id depends on adjacent segments, which may be rejected.
        if parallel_id := paragraph.get_comment("parallel_id"):
            if parallel_id in self._parallel_ids or parallel_id.count("/") > 1:
                comments = [
                    _add_paragraph_prefix(c) if get_comment_key(c) == "parallel_id" else c
                    for c in comments
                ]
            self._parallel_ids.add(parallel_id)
        segments = list(split_at_uncrossed_boundaries(paragraph))
        if is_split := len(segments) > 1:
            comments, text = list(map(_add_paragraph_prefix, comments)), None
        for index, segment in enumerate(segments):
            requested_id = f"{paragraph_id}-{index + 1}" if is_split else paragraph_id
            segment.comments = [
                *(c for c in comments if index == 0 or get_comment_key(c) not in _BOUNDARY_KEYS),
                f"# sent_id = {self._id_allocator.allocate_valid_id(requested_id)}",
                f"# text = {text or reconstruct_text(segment).strip()}",
            ]
            if self._implied_roots:
                _infer_root(segment.words)
            yield segment

    def _find_rejection_reason(self, segment: Sentence) -> tuple[str, str] | None:
        """Return the first applicable reason and its details, or None for a valid tree."""
        words = segment.words
        if len(words) == 1 and not self._keep_single_words:
            return "single word", ""
        heads = [word.head if (word.head or 0) <= len(words) else None for word in words]
        if cycle := find_cycle(heads):
            return "cycle", _format_word_ids([words[word_id - 1] for word_id in cycle])
        roots = [w for w in words if w.head == 0 or strip_subtype(w.deprel) == ROOT_RELATION]
        if len(roots) > 1:
            return "several roots", _format_word_ids(roots)
        missing_values = [
            f"no {column.upper()} for {_format_word_ids(incomplete)}"
            for column in ("head", "deprel", "upos")
            if (incomplete := [word for word in words if getattr(word, column) in (BLANK, None)])
        ]
        if missing_values:
            return "incomplete", "; ".join(missing_values)
        return next((("invalid", problem) for problem in self._find_problems(segment)), None)

    def _find_problems(self, segment: Sentence) -> Iterator[str]:
        for row in segment.rows:
            yield from (f"word {row.id}: {problem}" for problem in find_value_problems(row))
            if row.head == 0 and row.deprel != ROOT_RELATION:
                yield f"word {row.id} has HEAD 0, but DEPREL {row.deprel!r}"
        for line in filter(None, format_sentence(segment).split("\n")):
            yield from find_line_problems(line)
        for checker in (GraphChecker(), CommentChecker()):
            yield from (problem.cause for problem in checker.find_problems(segment))
        if self._is_enhanced not in (None, _has_enhanced_graph(segment)):
            yield f"it {'lacks' if self._is_enhanced else 'has'} DEPS, unlike the preceding trees"

    def _reject_segment(self, segment: Sentence, reason: str, details: str) -> None:
        self.reason_counts[reason] += 1
        segment.comments.append(f"# set_aside = {reason}{': ' if details else ''}{details}")
        segment.comments.append(f"# set_aside_from = {format_origin(segment)}")
        self.rejected.append(segment)


def split_at_uncrossed_boundaries(paragraph: Sentence) -> Iterator[Sentence]:
    """Yield the minimal spans of rows that no HEAD, DEPS or multiword token crosses.

    Each is renumbered from 1 and has no comments. Interleaved trees remain in one span.
    """
    rows = paragraph.rows
    index_by_id = {row.id: index for index, row in enumerate(rows)}
    last_linked = list(range(len(rows)))  # The index of the last row linked with each row.
    for index, row in enumerate(rows):
        linked_ids = [
            str(row.span[-1] if row.span else row.head),
            *(a[0] for a in _parse_deps(row)),
        ]
        for other in (index_by_id[row_id] for row_id in linked_ids if row_id in index_by_id):
            first = min(index, other)
            last_linked[first] = max(last_linked[first], index, other)
    last_word_index = max(index for index, row in enumerate(rows) if row.is_word)
    start = end = 0
    has_word = False  # An unlinked empty node is not a segment by itself.
    for index, row in enumerate(rows):
        end = max(end, last_linked[index], len(rows) - 1 if index == last_word_index else 0)
        has_word |= row.is_word
        if index == end and has_word:
            line_number = paragraph.line and paragraph.line + len(paragraph.comments) + start
            yield Sentence(_renumber_rows(rows[start : end + 1]), [], paragraph.path, line_number)
            start, has_word = end + 1, False


def copy_spacing_from_text(text: str, paragraph: Sentence) -> bool:
    """Set `SpaceAfter` from `text` and return True, or return False if the tokens differ."""
    tokens, no_space_flags, offset = get_surface_tokens(paragraph), [], 0
    for token in tokens:
        if not text.startswith(token.form, offset):
            return False
        end = offset + len(token.form)
        offset = spaces.end() if (spaces := _SPACES.match(text, end)) else end
        no_space_flags.append(offset == end)
    if offset < len(text):
        return False
    for token, has_no_space in zip(tokens[:-1], no_space_flags, strict=False):
        if has_no_space != has_no_space_after(token):
            token.set_misc("SpaceAfter", "No" if has_no_space else None)
    return True


def _parse_deps(row: Row) -> list[tuple[str, str, str]]:
    """Return the head, colon and relation of each arc in DEPS."""
    return [] if row.deps == BLANK else [arc.partition(":") for arc in row.deps.split("|")]


def _renumber_rows(rows: list[Row]) -> list[Row]:
    """Return copies of `rows` with consecutive IDs. A head outside `rows` is unchanged."""
    new_ids = assign_ids(rows)
    renumbered = []
    for row in rows:
        head = row.head and int(new_ids.get(str(row.head), row.head))
        arcs = [new_ids.get(node, node) + colon + label for node, colon, label in _parse_deps(row)]
        renumbered.append(replace(row, id=new_ids[row.id], head=head, deps="|".join(arcs) or BLANK))
    return renumbered


def normalize_sentence(sentence: Sentence) -> Sentence:
    """Return a copy in NFC and without `SpaceAfter=Yes`, as the UD validator requires."""
    lines = unicodedata.normalize("NFC", format_sentence(sentence)).split("\n")[:-2]
    normalized = parse_sentence(lines, sentence.path, sentence.line or 1)
    for row in normalized.rows:
        if row.get_misc("SpaceAfter") == "Yes":
            row.set_misc("SpaceAfter", None)
    return normalized


def _add_paragraph_prefix(comment: str) -> str:
    """Prefix the key with `paragraph_` if `comment` describes the full text, as `text_en` does."""
    is_paragraph_level = _PARAGRAPH_LEVEL_KEY.fullmatch(get_comment_key(comment))
    return f"# paragraph_{comment[1:].lstrip()}" if is_paragraph_level else comment


def _infer_root(words: list[Row]) -> None:
    headless = [word for word in words if not word.head]
    if len(headless) == 1 and headless[0].deprel in (BLANK, ROOT_RELATION):
        headless[0].head, headless[0].deprel = 0, ROOT_RELATION


def _has_enhanced_graph(sentence: Sentence) -> bool:
    return any(row.deps != BLANK for row in sentence.rows)


def _format_word_ids(words: list[Row]) -> str:
    word_ids = ", ".join(word.id for word in words[:_MAX_LISTED_WORDS])
    suffix = " and more" if len(words) > _MAX_LISTED_WORDS else ""
    return f"word{'s' if len(words) > 1 else ''} {word_ids}{suffix}"
