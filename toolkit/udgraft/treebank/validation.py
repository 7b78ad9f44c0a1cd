"""CoNLL-U validation, equivalent to levels 1 to 3 of the official UD validator."""

import re
import unicodedata
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

import regex

from udgraft.errors import InputError
from udgraft.io.files import read_lines
from udgraft.treebank.conllu import COLUMNS, MAX_SENTENCE_LINES, Dialect, parse_row, parse_sentence
from udgraft.treebank.guidelines import GuidelineChecker
from udgraft.treebank.labels import RELATIONS, find_value_problems
from udgraft.treebank.sentence import BLANK, Row, Sentence, get_surface_tokens, strip_subtype
from udgraft.treebank.structure import find_reachable_nodes, validate_tree

_KEYED_COMMENT = re.compile(r"#\s*(sent_id|parallel_id|text)\s*=\s*(.*)")
_BOUNDARY_COMMENT = re.compile(r"#\s*(newdoc|newpar)(?:\s+\S+)?")
_SENT_ID = re.compile(r"[^\s/]*/?[^\s/]*")
_PARALLEL_ID = re.compile(
    r"(?P<sentence>[a-z]+/[-0-9a-z]+)"
    r"(/(?=.)(alt(?P<alt>[1-9][0-9]{0,8}))?(part(?P<part>[1-9][0-9]{0,8}))?)?"
)
_MAX_QUOTED_CHARACTERS = 20
_ROOT_ID = "0"
_LOWER_CASE_WORD = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
# A relation, then any of: a subtype, an adposition in the language's own script, a case.
_ENHANCED_RELATION = regex.compile(
    rf"[a-z]+(:[a-z]+)?(:{_LOWER_CASE_WORD}(_{_LOWER_CASE_WORD})*)?(:[a-z]+)?"
)
_ENHANCED_RELATIONS = RELATIONS | {"ref"}
_COLUMNS_WITH_SPACES = ("FORM", "LEMMA", "MISC")
_WHITESPACE = re.compile(r"[^\S\t]")
_EXCESS_WHITESPACE = re.compile(r"^\s|\s\s|\s$")


class CommentChecker:
    """Checks the comments of one file's sentences in order, including uniqueness of IDs."""

    def __init__(self) -> None:
        self._line_by_id: dict[tuple[str, str], int | None] = {}
        self._last_suffix_numbers: dict[tuple[str, str], int | None] = {}
        self._previous_ends_without_space = False

    def find_problems(self, sentence: Sentence) -> Iterator[InputError]:
        values: dict[str, str] = {}
        for line, comment in enumerate(sentence.comments, sentence.line or 1):
            for message in self._find_comment_problems(comment, line, values):
                yield InputError(sentence.create_error(message).cause, sentence.path, line)
        for key in ("sent_id", "text"):
            if not values.get(key):
                yield sentence.create_error(f"no '# {key} = ...' comment with a value")
        tokens = get_surface_tokens(sentence)
        yield from _find_misplaced_space_after(sentence, tokens)
        if text := values.get("text"):
            yield from _find_text_problems(sentence, tokens, text)
        self._previous_ends_without_space = _has_no_space_after(tokens[-1])

    def _find_comment_problems(
        self, comment: str, line: int, values: dict[str, str]
    ) -> Iterator[str]:
        """Yield the problems of `comment`, and add its key and value to `values`."""
        if match := _KEYED_COMMENT.fullmatch(comment):
            key, value = match.groups()
        elif match := _BOUNDARY_COMMENT.fullmatch(comment):
            key, value = match[1], ""
            if self._previous_ends_without_space:
                yield f"{key} follows a sentence that ends with SpaceAfter=No"
        else:
            if match := re.match("# ?(sent_id|parallel_id)", comment):
                yield f"the comment should read '# {match[1]} = ...'"
            return
        if key in values:
            yield f"a second {key} comment"
            return
        values[key] = value
        if key == "text" and value != value.rstrip():
            yield "the text ends with whitespace"
        elif key.endswith("_id"):
            first_line = self._line_by_id.setdefault((key, value), line)
            if first_line != line:
                yield f"the {key} is already used at line {first_line}"
            elif key == "parallel_id":
                yield from self._find_parallel_id_problems(value)
            elif not _SENT_ID.fullmatch(value):
                yield f"the sent_id {value!r} has whitespace or several slashes"

    def _find_parallel_id_problems(self, value: str) -> Iterator[str]:
        match = _PARALLEL_ID.fullmatch(value)
        if not match:
            yield f"the parallel_id {value!r} is not of the form corpus/sentence[/alt1part1]"
            return
        for suffix in ("alt", "part"):
            key = match["sentence"], suffix
            suffix_number = int(match[suffix]) if match[suffix] else None
            if key not in self._last_suffix_numbers:
                is_consecutive = suffix_number in (None, 1)
            else:
                last = self._last_suffix_numbers[key]
                is_consecutive = suffix_number == (last and last + 1)
            if not is_consecutive:
                yield f"the {suffix} numbers of {match['sentence']} must run 1, 2, ... or be absent"
            self._last_suffix_numbers[key] = suffix_number


def _has_no_space_after(row: Row) -> bool:
    return "SpaceAfter=No" in row.misc.split("|")


def _find_misplaced_space_after(sentence: Sentence, tokens: list[Row]) -> Iterator[InputError]:
    token_ids = {token.id for token in tokens}
    for row in sentence.rows:
        if row.id not in token_ids and _has_no_space_after(row):
            message = "SpaceAfter=No is invalid on an empty node or a word of a multiword token"
            yield sentence.create_error(message, row)


def _find_text_problems(sentence: Sentence, tokens: list[Row], text: str) -> Iterator[InputError]:
    for token in tokens:
        if not text.startswith(token.form):
            actual = text[:_MAX_QUOTED_CHARACTERS]
            yield sentence.create_error(
                f"FORM is {token.form!r} where the text has {actual!r}", token
            )
            return
        text = text[len(token.form) :]
        if not _has_no_space_after(token):
            if text and not text[0].isspace():
                yield sentence.create_error(
                    "no space follows in the text; add SpaceAfter=No", token
                )
            text = text.lstrip()
    if text.strip():
        message = f"the text continues with {text[:_MAX_QUOTED_CHARACTERS]!r} after the last token"
        yield sentence.create_error(message, tokens[-1])


class GraphChecker:
    """Checks basic trees and enhanced graphs. All sentences of a file have DEPS, or none."""

    def __init__(self) -> None:
        self._first_lines: dict[bool, int | None] = {}  # By whether the sentence is enhanced.

    def find_problems(self, sentence: Sentence) -> Iterator[InputError]:
        try:
            validate_tree(sentence)
        except InputError as error:
            yield error
        nodes = [row for row in sentence.rows if not row.span]
        is_enhanced = any(node.deps != BLANK or not node.is_word for node in nodes)
        if is_enhanced not in self._first_lines:
            for line in self._first_lines.values():
                verb = "has" if is_enhanced else "lacks"
                yield sentence.create_error(
                    f"the sentence {verb} an enhanced graph, unlike that at line {line}"
                )
            self._first_lines[is_enhanced] = sentence.line
        if is_enhanced:
            yield from _find_misplaced_empty_nodes(sentence)
            yield from _find_enhanced_graph_problems(sentence, nodes)


def _find_misplaced_empty_nodes(sentence: Sentence) -> Iterator[InputError]:
    for previous, row in pairwise([Row(_ROOT_ID, BLANK), *sentence.rows]):
        if "." not in row.id:
            continue
        word, _, index = previous.id.partition(".")
        if previous.span:
            yield sentence.create_error(
                f"the empty node {row.id} must come before {previous.id}", row
            )
        elif row.id != (expected := f"{word}.{int(index or 0) + 1}"):
            yield sentence.create_error(f"the empty node {row.id} should be {expected}", row)


def _find_enhanced_graph_problems(sentence: Sentence, nodes: list[Row]) -> Iterator[InputError]:
    index_by_id = {_ROOT_ID: 0} | {node.id: index for index, node in enumerate(nodes, 1)}
    edges = []
    for node in nodes:
        arcs = []
        for arc in [] if node.deps == BLANK else node.deps.split("|"):
            head, _, relation = arc.partition(":")
            if head not in index_by_id or head == node.id:
                yield sentence.create_error(
                    f"the head in DEPS {arc!r} is not 0 or another node", node
                )
                continue
            if not _is_enhanced_relation(relation):
                yield sentence.create_error(f"the relation in DEPS {arc!r} is not valid", node)
            arcs.append((index_by_id[head], relation))
            edges.append((head, node.id))
        if arcs != sorted(set(arcs)):
            yield sentence.create_error(
                "DEPS must be sorted by head and relation, without duplicates", node
            )
    reachable = find_reachable_nodes(_ROOT_ID, edges)
    if unreachable := [node for node in nodes if node.id not in reachable]:
        message = f"DEPS has no path from the root to {', '.join(node.id for node in unreachable)}"
        yield sentence.create_error(message, unreachable[0])


def _is_enhanced_relation(relation: str) -> bool:
    return strip_subtype(relation) in _ENHANCED_RELATIONS and bool(
        _ENHANCED_RELATION.fullmatch(relation)
    )


def find_problems(path: Path, guidelines: GuidelineChecker | None = None) -> Iterator[InputError]:
    """Yield an error for each problem of levels 1 and 2 in `path`, in sentence order.

    With `guidelines`, also yield a `GuidelineViolation` for each problem of level 3.
    """
    comment_checker, graph_checker = CommentChecker(), GraphChecker()
    for block in _read_blocks(path):
        if isinstance(block, InputError):
            yield block
            continue
        first_line, lines = block
        problems = [
            InputError(message, path, line_number)
            for line_number, line in enumerate(lines, first_line)
            for message in find_line_problems(line)
        ]
        try:
            sentence = parse_sentence(lines, path, first_line)
        except InputError as error:
            # The remaining checks require valid columns and IDs.
            if all(problem.args != error.args for problem in problems):
                problems.append(error)
        else:
            problems += graph_checker.find_problems(sentence)
            problems += comment_checker.find_problems(sentence)
            problems += [
                sentence.create_error(message, row)
                for row in sentence.rows
                for message in find_value_problems(row)
            ]
            problems += guidelines.find_problems(sentence) if guidelines else ()
        yield from sorted(problems, key=lambda problem: problem.line or 0)


def _read_blocks(path: Path) -> Iterator[tuple[int, list[str]] | InputError]:
    """Yield each sentence's first line number and lines, and the errors that the reader repairs."""
    block: list[str] = []
    dialect_errors: list[InputError] = []
    dialect = Dialect(path, lambda text, line: dialect_errors.append(InputError(text, path, line)))

    def finish_block(
        terminator: str, end_line: int
    ) -> Iterator[tuple[int, list[str]] | InputError]:
        first_line = end_line - len(block)
        lines = dialect.convert_block(block.copy(), terminator, first_line)
        yield from dialect_errors
        yield first_line, lines
        dialect_errors.clear()
        block.clear()

    has_carriage_returns = False
    line_number = 0
    try:
        for line_number, raw_line in enumerate(read_lines(path), 1):
            line = raw_line.rstrip("\r\n")
            if line.startswith("\ufeff"):
                line = line[1:]
                yield InputError("a byte-order mark; save the file without one", path, line_number)
            if not has_carriage_returns and "\r" in raw_line:
                has_carriage_returns = True
                yield InputError("CRLF line endings; use LF", path, line_number)
            if dialect.read_header(line, line_number):
                message = "a column header, which plain CoNLL-U does not allow; using its columns"
                yield InputError(message, path, line_number)
            elif line.strip():
                block.append(line)
                if len(block) > MAX_SENTENCE_LINES:
                    raise InputError(
                        f"no blank line in {MAX_SENTENCE_LINES:,} lines", path, line_number
                    )
            else:
                if block:
                    yield from finish_block(line, line_number)
                else:
                    yield InputError("an extra blank line", path, line_number)
                if line:
                    yield InputError("the separator line contains whitespace", path, line_number)
        if block:
            yield from finish_block("", line_number + 1)
            yield InputError("no blank line ends the last sentence", path, line_number)
    except InputError as read_error:
        yield read_error


def find_line_problems(line: str) -> Iterator[str]:
    """Yield a message for each encoding, column or whitespace error in `line`."""
    if "\ufffd" in line:
        yield "the line contains U+FFFD, the replacement character for a decoding error"
    if not unicodedata.is_normalized("NFC", line):
        yield "the text is not in Unicode normal form C (NFC)"
    if line.startswith("#"):
        return
    try:
        row = parse_row(line)
    except ValueError as error:
        yield str(error)
        return
    if not _WHITESPACE.search(line):
        return
    for column, cell in zip(COLUMNS, line.split("\t"), strict=True):
        in_multiword_form = column == "FORM" and "-" in row.id
        if in_multiword_form or column not in _COLUMNS_WITH_SPACES:
            if _WHITESPACE.search(cell):
                yield f"{column} {cell!r} may not contain whitespace on this line"
        elif _EXCESS_WHITESPACE.search(cell):
            yield f"{column} {cell!r} has leading, trailing or doubled whitespace"
