"""The role and language that the name of a column, Toolbox marker or ELAN tier suggests."""

import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from udgraft.errors import InputError
from udgraft.importing.contents import UNKNOWN_LANGUAGE, ImportOptions
from udgraft.treebank.languages import Language, is_iso_code, resolve_language

TEXT, TRANSLATION, WORD, MORPHEME = "text", "translation", "word", "morpheme"
GLOSS, PART_OF_SPEECH, IGNORED = "gloss", "pos", "ignore"
MAX_LISTED_FIELDS = 12

# A name with several of these words takes the first role: `word gloss` is a gloss.
_NAMES_BY_ROLE = {
    IGNORED: "id ref segnum num number note notes nt comment comments title cf hn lit literal "
    "phonetic ipa lemma speaker date example",
    PART_OF_SPEECH: "pos upos ps p msa mc rx cat category class speech",
    TRANSLATION: "ft fte ftn fe fn fg f tf tfe tfn free translation translations",
    GLOSS: "ge gl g gn gls mg gloss glosses meaning definition",
    MORPHEME: "mb m mr morph morphs morpheme morphemes",
    WORD: "wd word words headword lexeme form",
    TEXT: "tx t ts txt text orth orthography transcription transcript sentence utterance "
    "vernacular",
}
_ENGLISH_MARKERS = ("fe", "fte", "tfe")
_NAME_WORD = re.compile(r"[^\W_]+")


class Field(NamedTuple):
    name: str
    role: str | None
    language: Language | None

    @property
    def translation_key(self) -> str:
        """The key of this field's values among the translations of a text."""
        return self.language.code if self.language else f"{UNKNOWN_LANGUAGE}{self.name}"


def interpret_field(name: str, options: ImportOptions, display_name: str = "") -> Field:
    """Return the role and language in `name`, such as `ft-eng@Ana` or `English translation`.

    A role in `options` takes precedence, and displaces other fields from it.
    """
    base_name = name.partition("@")[0].strip().casefold()
    words = _NAME_WORD.findall(base_name)
    if len(words) > 1:  # A single letter in a longer name is a speaker's code.
        words = [word for word in words if len(word) > 1]
    roles = [role for role, names in _NAMES_BY_ROLE.items() if {*words} & {*names.split()}]
    if words[-1:] == ["id"] and {TRANSLATION, GLOSS} & {*roles}:  # Indonesian
        roles.remove(IGNORED)
    role = next(iter(roles), None)
    if role == GLOSS and "phrase" in words:  # FLEx's name for a free translation
        role = TRANSLATION
    if role in options.roles.values():
        role = IGNORED
    role = options.roles.get(name.strip().casefold()) or options.roles.get(base_name) or role
    # Many role names are ISO 639 codes too.
    labels = [word for word in words if not any(word in x.split() for x in _NAMES_BY_ROLE.values())]
    labels += ["en"] * (base_name in _ENGLISH_MARKERS)
    whole = [base_name] if labels == words else []
    languages = (find_language(label, options) for label in [*whole, *labels[::-1]])
    return Field(display_name or name, role, next(filter(None, languages), None))


def find_language(label: str, options: ImportOptions) -> Language | None:
    """Return the language that `label` names, if an option names it or it has a two-letter code.

    The other codes and names of ISO 639 include many English words.
    """
    for language in filter(None, (options.language, options.translation_language)):
        if language.has_alias(label):
            return language
    with suppress(InputError):
        language = resolve_language(label)
        if len(language.code) == 2 and is_iso_code(language.code):
            return language
    return None


def get_language_key(tag: str) -> str:
    """Return the translation key for the language `tag` of an XML attribute, such as `en-GB`."""
    with suppress(InputError):
        if is_iso_code(code := resolve_language(tag).code) and code != "und":
            return code
    return f"{UNKNOWN_LANGUAGE}the language {tag!r}"


def check_requested_fields(names: Iterable[str], options: ImportOptions, path: Path) -> None:
    """Raise `InputError` if `--field` names none of the field `names` of `path`."""
    names = [*names]
    known = {part.strip().casefold() for name in names for part in (name, name.partition("@")[0])}
    if missing := options.roles.keys() - known:
        raise make_field_error(f"has no field {min(missing)!r}", names, path)


def make_field_error(cause: str, names: Iterable[str], path: Path) -> InputError:
    listed = ", ".join(map(repr, [*dict.fromkeys(names)][:MAX_LISTED_FIELDS]))
    hint = f"pass --field {TEXT}=NAME --field {TRANSLATION}=NAME, with names among {listed}"
    return InputError(f"{cause}; {hint}", path)
