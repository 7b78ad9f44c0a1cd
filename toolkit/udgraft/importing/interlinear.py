"""Interlinear text as a tree of phrases, words and morphemes, whatever its file format."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

import regex

from udgraft.importing.contents import Contents, is_affix
from udgraft.treebank.sentence import has_letters

# At the start of a word, `!`, `/` and `#` are click letters.
_EDGE_PUNCTUATION = regex.compile(
    r"(?V1)^[\p{P}--['’!/#\-]]+|(?<![\p{P}--['’\-]])[\p{P}--['’\-]]+$"
)
_OPENING_PUNCTUATION = regex.compile(r"[\p{Ps}\p{Pi}¿¡]+")
_CLOSING_PUNCTUATION = regex.compile(r"(?V1)[\p{P}--\p{Pd}]+")
_PLACEHOLDER = regex.compile(r"[-=]?[*?_]+[-=]?")  # Toolbox and FLEx write *** for no analysis.


@dataclass
class Unit:
    """A phrase, word or morpheme. Only a phrase has `translations`, by translation key."""

    form: str = ""
    gloss: str = ""
    part_of_speech: str = ""
    translations: dict[str, str] = field(default_factory=dict)
    children: list[Unit] = field(default_factory=list)


def add_phrases(contents: Contents, phrases: Iterable[Unit]) -> None:
    """Add the text of `phrases`, and each distinct analysis of a word, most frequent first."""
    analyses: Counter[tuple[str, str, str]] = Counter()
    for phrase in phrases:
        contents.add_text(phrase.form or _join_words(phrase.children), phrase.translations)
        for word in phrase.children:
            form = _EDGE_PUNCTUATION.sub("", word.form.strip())
            gloss, part_of_speech = _get_analysis(word)
            if has_letters(form) and (gloss or part_of_speech):
                analyses[form, gloss, part_of_speech] += 1
    for analysis, _ in analyses.most_common():
        contents.add_entry(*analysis)


def _get_analysis(word: Unit) -> tuple[str, str]:
    """Return the gloss and part of speech of `word`, or else those of its stems."""

    def get_known(value: str) -> str:
        return "" if _PLACEHOLDER.fullmatch(value.strip()) else value.strip()

    stems = [m for m in word.children if not (is_affix(m.form) or is_affix(m.gloss))]
    stems = stems or word.children
    gloss = " ".join(filter(None, (get_known(stem.gloss) for stem in stems)))
    tags = {get_known(stem.part_of_speech) for stem in stems} - {""}
    tag = tags.pop() if len(tags) == 1 else ""
    return get_known(word.gloss) or gloss, get_known(word.part_of_speech) or tag


def _join_words(words: Iterable[Unit]) -> str:
    """Return the forms of `words` with spaces, except on the inner side of punctuation."""
    parts: list[str] = []
    is_after_opening, is_quoted = True, False
    for form in filter(None, (word.form.strip() for word in words)):
        is_opening = bool(_OPENING_PUNCTUATION.fullmatch(form)) or (form == '"' and not is_quoted)
        is_closing = not is_opening and _CLOSING_PUNCTUATION.fullmatch(form)
        parts.append(form if is_after_opening or is_closing else f" {form}")
        is_after_opening, is_quoted = is_opening, is_quoted ^ bool(form.count('"') % 2)
    return "".join(parts)
