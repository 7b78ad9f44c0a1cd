"""The orthography profile of a language: the signs that are letters, clitics and abbreviations."""

from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel

from udgraft.io.files import write_json
from udgraft.io.versioning import read_versioned_json

FORMAT_VERSION = 1
ORTHOGRAPHY_FILE = "orthography.json"
MAX_DESCRIBED_ITEMS = 12

# A profile spells every apostrophe as the first one. The second group are letters in Unicode.
APOSTROPHE_SIGNS, APOSTROPHE_LETTERS = "'’‘`´", "ʼʻʽʹꞌꞋ"
APOSTROPHES = APOSTROPHE_SIGNS + APOSTROPHE_LETTERS
HYPHENS = "-‐‑"

Position = Literal["initial", "medial", "final"]
POSITIONS: tuple[Position, ...] = ("initial", "medial", "final")

_APOSTROPHE_TABLE = str.maketrans(dict.fromkeys(APOSTROPHES, "'"))


def fold_apostrophes(text: str) -> str:
    """Return `text` with every apostrophe variant replaced by U+0027."""
    return text if text.isascii() else text.translate(_APOSTROPHE_TABLE)


def fold_word(form: str) -> str:
    """Return `form` as a profile stores it: in lower case, with ASCII apostrophes."""
    return fold_apostrophes(form).replace("İ", "i").lower()


class Orthography(BaseModel, frozen=True):
    """How a language's spelling departs from the default rules. Words are in `fold_word` form."""

    format: int = FORMAT_VERSION
    # The signs that are letters, by their position in a word.
    initial: str = ""
    medial: str = ""
    final: str = ""
    non_letters: str = ""  # The signs that are never part of a word.
    words: tuple[str, ...] = ()  # Words that start or end in an apostrophe, most frequent first.
    proclitics: tuple[str, ...] = ()  # Each ends in an apostrophe or a hyphen.
    enclitics: tuple[str, ...] = ()  # Each starts with an apostrophe.
    abbreviations: tuple[str, ...] = ()  # Without the full stop.
    prefix_abbreviations: tuple[str, ...] = ()  # Those that do not end sentences, such as titles.
    # Whether an abbreviation's token includes its full stop. Treebanks differ in this, and raw
    # text cannot show it.
    attaches_full_stop: bool = False
    has_ordinals: bool = False  # Whether a number and a full stop form an ordinal.
    terminators: str = ""  # Signs that end a sentence, in addition to those in Unicode.
    sentence_starters: tuple[str, ...] = ()  # Frequent words that indicate a sentence start.
    word_count: int = 0  # The size of the raw text.
    gold_sentence_count: int = 0

    def override_letters(self, letters: str, non_letters: str) -> Self:
        """Return a copy in which `letters` are letters in any position, and `non_letters` none."""
        added, removed = ({*fold_apostrophes(signs)} - {" "} for signs in (letters, non_letters))
        added = {sign for sign in added if not sign.isalnum()}
        if not (added or removed):
            return self
        changes: dict[str, object] = {
            position: "".join(sorted(({*getattr(self, position)} | added) - removed))
            for position in POSITIONS
        }
        changes["non_letters"] = "".join(sorted(({*self.non_letters} - added) | removed))
        # A sign that is declared either way no longer marks a clitic boundary.
        for name, signs in (
            ("words", removed),
            ("proclitics", added | removed),
            ("enclitics", added | removed),
        ):
            changes[name] = tuple(word for word in getattr(self, name) if signs.isdisjoint(word))
        changes["terminators"] = "".join(sorted({*self.terminators} - added))
        return self.model_copy(update=changes)

    def merge(self, other: Orthography) -> Self:
        """Return a profile that has the letters and words of both."""
        changes: dict[str, object] = {}
        for name, value in self:
            other_value = getattr(other, name)
            if isinstance(value, str):
                changes[name] = "".join(sorted({*value, *other_value}))
            elif isinstance(value, tuple):
                changes[name] = (*dict.fromkeys(value + other_value),)
            else:
                changes[name] = max(value, other_value)
        return self.model_copy(update=changes)


def save_orthography(path: Path, orthography: Orthography) -> None:
    write_json(path, orthography.model_dump())


def load_orthography(path: Path) -> Orthography:
    return read_versioned_json(path, Orthography, "orthography profile", FORMAT_VERSION)


def describe_orthography(orthography: Orthography) -> list[str]:
    """Return one plain-text sentence for each departure from the default rules."""

    def format_items(items: tuple[str, ...] | str, suffix: str = "") -> str:
        text = " ".join(item + suffix for item in items[:MAX_DESCRIBED_ITEMS])
        hidden_count = len(items) - MAX_DESCRIBED_ITEMS
        return f"{text} and {hidden_count:,} more" if hidden_count > 0 else text

    lines = []
    for sign in sorted({*orthography.initial, *orthography.medial, *orthography.final}):
        positions = ", ".join(name for name in POSITIONS if sign in getattr(orthography, name))
        name = "The apostrophe" if sign == "'" else f"The sign {sign}"
        lines.append(f"{name} is a letter ({positions}).")
    for title, items, suffix in (
        ("Signs that are never letters", orthography.non_letters, ""),
        ("Words that keep an apostrophe", orthography.words, ""),
        ("Clitics that are split off", orthography.proclitics + orthography.enclitics, ""),
        ("Abbreviations", orthography.abbreviations, "."),
        ("Signs that also end a sentence", orthography.terminators, ""),
    ):
        if items:
            lines.append(f"{title}: {format_items(items, suffix)}")
    if orthography.has_ordinals:
        lines.append(
            "A number with a full stop is an ordinal, unless a typical first word follows."
        )
    return lines or ["The default rules apply unchanged."]
