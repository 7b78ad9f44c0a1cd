"""The options of an import, and the text, translations and word list that a reader extracts."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from udgraft.data.metalanguages import identify_metalanguage
from udgraft.data.word_lists import WordEntry, is_headword
from udgraft.errors import InputError
from udgraft.io.files import MAX_COMBINING_MARKS, MAX_LINE_CHARACTERS, check_combining_marks
from udgraft.io.logging import format_count
from udgraft.text.boundaries import has_sentence_terminator
from udgraft.text.tokenization import normalize_line
from udgraft.treebank.languages import Language, resolve_language
from udgraft.treebank.sentence import has_letters

# A text, and its translations by language code.
TranslatedText = tuple[str, dict[str, str]]
# Prefixed to the name of a field, it is the key of translations whose language is not yet known.
UNKNOWN_LANGUAGE = "?"
MAX_PHRASE_WORDS = 4

# Terminal colour codes, control characters other than whitespace, soft hyphens and BOMs.
_INVISIBLE = re.compile("\x1b\\[[0-9;]*m|[\x00-\x08\x0e-\x1b\x7f-\x84\x86-\x9f\xad\ufeff]")


@dataclass(frozen=True)
class ImportOptions:
    language: Language
    translation_language: Language | None = None
    roles: Mapping[str, str] = field(default_factory=dict)  # by case-folded field name
    encoding: str = "utf-8"


@dataclass
class Contents:
    """What the file `path` contains in the imported language. All text is normalized."""

    path: Path
    description: str
    texts: list[TranslatedText] = field(default_factory=list)
    entries: list[WordEntry] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # on how the file was interpreted
    name: str = ""  # of the output files. Default: that of `path`.
    skipped_items: list[str] = field(default_factory=list)

    def clean_text(self, text: str) -> str:
        """Return `text` on one line, in NFC and without invisible characters."""
        if len(text) > MAX_COMBINING_MARKS:
            if len(text) >= MAX_LINE_CHARACTERS:
                message = f"a paragraph or value has over {MAX_LINE_CHARACTERS:,} characters"
                raise InputError(message, self.path)
            check_combining_marks(text, self.path, 0)
        return normalize_line(_INVISIBLE.sub("", text))

    def add_text(self, text: str, translations: Mapping[str, str] = {}) -> None:
        if has_letters(text := self.clean_text(text)):
            cleaned = ((key, self.clean_text(line)) for key, line in translations.items())
            self.texts.append((text, {key: line for key, line in cleaned if has_letters(line)}))
        elif text or any(translations.values()):
            self.skipped_items.append(text or max(translations.values(), key=len))

    def add_entry(self, form: str, gloss: str, part_of_speech: str = "") -> None:
        """Add a word that has a gloss or a part of speech. An affix is not a word."""
        entry = WordEntry(*map(self.clean_text, (form, gloss, part_of_speech)))
        if has_letters(entry.form) and any(entry[1:]) and not is_affix(entry.form):
            self.entries.append(entry)
        elif any(entry):
            self.skipped_items.append(next(filter(None, entry)))

    def add_word_list_row(
        self, text: str, translations: Mapping[str, str], part_of_speech: str = ""
    ) -> None:
        """Add a row of a word list: as entries, or as a text if it is an example sentence."""
        text = self.clean_text(text)
        is_phrase = text.count(" ") < MAX_PHRASE_WORDS and not has_sentence_terminator(text)
        if is_phrase or is_headword(text.rstrip(".?!"), "") or part_of_speech:
            for gloss in [*filter(None, translations.values())] or [""]:
                self.add_entry(text, gloss, part_of_speech)
        else:
            self.add_text(text, translations)

    def resolve_languages(self, options: ImportOptions) -> None:
        """Replace each `UNKNOWN_LANGUAGE` key by `--translation-lang` or an identified language."""
        keys = dict.fromkeys(key for _, translations in self.texts for key in translations)
        codes: dict[str, str | None] = {key: key for key in keys if key[0] != UNKNOWN_LANGUAGE}
        requested = options.translation_language
        for key in [key for key in keys if key not in codes]:
            name = key.removeprefix(UNKNOWN_LANGUAGE)
            if requested and requested.code not in codes.values():
                code: str | None = requested.code
            elif code := identify_metalanguage(row.get(key, "") for _, row in self.texts):
                self.notes.append(f"{name} looks like {resolve_language(code).name}")
            elif not codes:
                message = f"the language of the translations in {name} is unknown"
                raise InputError(f"{message}; pass --translation-lang CODE", self.path)
            if not code or code in codes.values():
                self.notes.append(f"{name} is not used")
            codes[key] = None if code in codes.values() else code
        if options.language.code in codes.values():
            message = f"its translations are in {options.language.name}"
            raise InputError(f"{message}; --lang must name the translated language", self.path)
        if any(key != code for key, code in codes.items()):
            self.texts = [
                (text, {code: line for key, line in row.items() if (code := codes[key])})
                for text, row in self.texts
            ]
        if self.skipped_items:
            count = format_count(len(self.skipped_items), "item")
            causes = "a blank cell, an affix, or a word without a gloss"
            self.notes.append(f"skipped {count} such as {self.skipped_items[0][:40]!r}: {causes}")


def is_affix(form: str) -> bool:
    """Return whether `form` is marked as bound, as in `-ed`, `un-` or `=que`."""
    return form.startswith(("-", "=")) or form.endswith(("-", "="))
