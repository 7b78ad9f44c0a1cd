"""Sentences and rows that preserve all CoNLL-U content, and their surface tokens."""

import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from types import MappingProxyType
from typing import ClassVar

from udgraft.errors import InputError

BLANK = "_"
ROOT_RELATION = "root"


@dataclass(slots=True)
class Row:
    """One line of ten columns: a word, a multiword token (`3-4`) or an empty node (`3.1`)."""

    id: str
    form: str
    lemma: str = BLANK
    upos: str = BLANK
    xpos: str = BLANK
    feats: str = BLANK
    head: int | None = None
    deprel: str = BLANK
    deps: str = BLANK
    misc: str = BLANK

    @property
    def is_word(self) -> bool:
        return self.id.isdigit()

    @property
    def span(self) -> range | None:
        """The word IDs of a multiword token, or None for other rows."""
        first, dash, last = self.id.partition("-")
        return range(int(first), int(last) + 1) if dash else None

    @property
    def features(self) -> Mapping[str, str]:
        """FEATS as a read-only mapping, such as `{"Number": "Sing"}`."""
        entries = [] if self.feats == BLANK else self.feats.split("|")
        return MappingProxyType(dict(entry.partition("=")[::2] for entry in entries))

    def get_misc(self, key: str) -> str | None:
        if key not in self.misc:
            return None
        entries = (entry.partition("=") for entry in self.misc.split("|"))
        return next((value for name, _, value in entries if name == key), None)

    def set_misc(self, key: str, value: str | None) -> None:
        """Set the MISC entry `key` to `value`, or remove it if `value` is None."""
        misc = self.misc
        if key in misc:
            others = [entry for entry in misc.split("|") if not entry.startswith(f"{key}=")]
            misc = "|".join(others) or BLANK
        if value is not None:
            misc = f"{key}={value}" if misc == BLANK else f"{misc}|{key}={value}"
        self.misc = misc


@dataclass(slots=True)
class Sentence:
    """Rows, raw comment lines (with `#`), and the source file and first line if known."""

    rows: list[Row]
    comments: list[str] = field(default_factory=list)
    path: Path | None = field(default=None, compare=False)
    line: int | None = field(default=None, compare=False)

    # `udgraft.api` sets this, because the drawing code is in a higher import layer.
    html_renderer: ClassVar[Callable[[Sentence], str | None] | None] = None

    def __iter__(self) -> Iterator[Row]:
        return iter(self.words)

    def __len__(self) -> int:
        return len(self.words)

    def __bool__(self) -> bool:
        """Always true, so that `if sentence` tests for None and does not count the words."""
        return True

    def __str__(self) -> str:
        """Return CoNLL-U without the final blank line, which `print` adds."""
        from udgraft.treebank.conllu import format_sentence

        return format_sentence(self).removesuffix("\n")

    def _repr_html_(self) -> str | None:
        """Return the drawing that a notebook displays."""
        return Sentence.html_renderer(self) if Sentence.html_renderer else None

    @property
    def words(self) -> list[Row]:
        """The syntactic words, which are the nodes of the tree. Each access builds a new list."""
        return [row for row in self.rows if row.id.isdigit()]

    @property
    def forms(self) -> list[str]:
        return [row.form for row in self.rows if row.id.isdigit()]

    @property
    def lacks_text(self) -> bool:
        """Whether most of several words have the FORM `_`, as in a copyright-masked treebank."""
        forms = self.forms
        return len(forms) > 1 and 2 * forms.count(BLANK) > len(forms)

    @property
    def is_synthetic(self) -> bool:
        return "synthetic" in [
            comment[1:].partition("=")[0].strip()
            for comment in self.comments
            if "synthetic" in comment
        ]

    def copy(self) -> Sentence:
        rows = [  # This is three times as fast as unpacking the columns.
            Row(r.id, r.form, r.lemma, r.upos, r.xpos, r.feats, r.head, r.deprel, r.deps, r.misc)
            for r in self.rows
        ]
        return Sentence(rows, self.comments.copy(), self.path, self.line)

    def get_comment(self, key: str) -> str | None:
        """Return the value of the first `# key = value` comment, or None."""
        for comment in self.comments:
            if key in comment:
                name, equals, value = comment[1:].partition("=")
                if equals and name.strip() == key:
                    return value.strip()
        return None

    def get_line_number(self, row: Row) -> int | None:
        """Return the line number of `row` in the source file, or None if it is unknown."""
        if self.line is None:
            return None
        # Word n is near row n. Searching from row 0 for every word would take quadratic time.
        start = min(int(row.id), len(self.rows)) - 1 if row.id.isdecimal() else 0
        indices = chain(range(start, len(self.rows)), range(start))
        return self.line + len(self.comments) + next(i for i in indices if self.rows[i] is row)

    def create_error(self, message: str, row: Row | None = None) -> InputError:
        """Return an error with the `sent_id`, located at `row` or at the sentence's first line."""
        if sentence_id := self.get_comment("sent_id"):
            message = f"sentence {sentence_id}: {message}"
        return InputError(message, self.path, self.get_line_number(row) if row else self.line)


def has_letters(form: str) -> bool:
    return any(map(str.isalpha, form))


def strip_subtype(relation: str) -> str:
    """Return `relation` without its subtype: `nmod` for `nmod:poss`."""
    return relation.partition(":")[0]


def normalize_form(form: str) -> str:
    """Return `form` for matching: in NFC and lower case, with ASCII apostrophes."""
    return unicodedata.normalize("NFC", form).lower().replace("’", "'")


def get_surface_tokens(sentence: Sentence) -> list[Row]:
    """Return the multiword tokens, and the words that are not part of one."""
    tokens = []
    words_to_skip = 0
    for row in sentence.rows:
        if not row.id.isdigit():
            if span := row.span:
                tokens.append(row)
                words_to_skip = len(span)
        elif words_to_skip:
            words_to_skip -= 1
        else:
            tokens.append(row)
    return tokens


def reconstruct_text(sentence: Sentence) -> str:
    """Return the text of the surface tokens, including any space after the last."""
    tokens = get_surface_tokens(sentence)
    return "".join(token.form + ("" if has_no_space_after(token) else " ") for token in tokens)


def has_no_space_after(token: Row) -> bool:
    return token.get_misc("SpaceAfter") == "No"


def assign_ids(rows: Iterable[Row]) -> dict[str, str]:
    """Return a mapping from each row's ID to its ID in a sentence that consists of `rows`."""
    new_ids = {}
    word_count = empty_node_count = 0
    for row in rows:
        if span := row.span:
            new_ids[row.id] = f"{word_count + 1}-{word_count + len(span)}"
        elif "." in row.id:
            empty_node_count += 1
            new_ids[row.id] = f"{word_count}.{empty_node_count}"
        else:
            word_count, empty_node_count = word_count + 1, 0
            new_ids[row.id] = str(word_count)
    return new_ids
