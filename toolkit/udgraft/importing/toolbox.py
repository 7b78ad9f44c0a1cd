"""Toolbox's standard format, read by NLTK: interlinear texts, and dictionaries in MDF."""

import re
import unicodedata
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, groupby
from pathlib import Path

from udgraft.importing import fields
from udgraft.importing.contents import UNKNOWN_LANGUAGE, Contents, ImportOptions
from udgraft.importing.fields import GLOSS, MORPHEME, PART_OF_SPEECH, TEXT, TRANSLATION, WORD, Field
from udgraft.importing.interlinear import Unit, add_phrases
from udgraft.importing.sources import translate_parse_errors
from udgraft.io.formats import TOOLBOX

MarkedValue = tuple[str, str]  # a marker without its backslash, and the value

_RECORD_MARKER = re.compile(r"(.*_)?(ref|id)|rf")
_MDF_GLOSS_MARKERS = ("ge", "gn", "de", "dn")  # in order of preference
_MDF_EXAMPLE_KEYS = {"xe": "en", "xn": f"{UNKNOWN_LANGUAGE}\\xn"}
_MDF_FONT_CODE = re.compile(r"\bf[a-z]:|\|f?[a-z]\{|\}")

# Toolbox aligns columns by bytes or by characters, depending on its version and settings.
_WIDTH_FUNCTIONS: tuple[Callable[[str], int], ...] = (
    len,
    lambda text: len(text.encode()),
    lambda text: sum(not unicodedata.combining(character) for character in text),
)


def read_toolbox(text: str, path: Path, options: ImportOptions) -> Contents:
    with translate_parse_errors(path, TOOLBOX):
        from nltk.toolbox import StandardFormat  # type: ignore[import-untyped]

        database = StandardFormat()
        database.open_string(text)
        # ELAN's export can append a speaker to each marker, as in `\tx@Ana`.
        values = [(m.partition("@")[0], value.rstrip()) for m, value in database.raw_fields() if m]
    markers = [*dict.fromkeys(marker for marker, _ in values)]
    fields.check_requested_fields(markers, options, path)
    if "lx" in markers and not options.roles:
        return _read_dictionary(values, path)
    selected: dict[str, Field] = {}
    for marker in markers:
        field = fields.interpret_field(marker, options, f"\\{marker}")
        is_new = field.role == TRANSLATION or all(field.role != x.role for x in selected.values())
        if field.role == TEXT and not is_new:  # The second line of text is the segmented one.
            field, is_new = field._replace(role=WORD), WORD not in options.roles.values()
            is_new &= all(other.role != WORD for other in selected.values())
        if field.role not in (None, fields.IGNORED) and is_new:
            selected[marker] = field
    if {TEXT, WORD}.isdisjoint(field.role for field in selected.values()):
        raise fields.make_field_error("cannot tell which marker has the text", markers, path)
    contents = Contents(path, f"{TOOLBOX}, interlinear")
    add_phrases(contents, map(_build_phrase, _split_records(values, selected)))
    contents.notes.append(", ".join(f"{field.name} is {field.role}" for field in selected.values()))
    return contents


def _split_records(
    values: Sequence[MarkedValue], selected: dict[str, Field]
) -> Iterator[list[tuple[Field, str]]]:
    """Yield the selected fields of each phrase.

    A phrase ends at a record marker, or where text follows the translation of other text.
    """
    has_boundaries = any(field.role == TRANSLATION for field in selected.values())
    has_boundaries |= any(_RECORD_MARKER.fullmatch(m) and m != "id" for m, _ in values)
    text_role = TEXT if any(field.role == TEXT for field in selected.values()) else WORD
    record: list[tuple[Field, str]] = []
    has_text = is_complete = False
    for marker, value in values:
        field = selected.get(marker)
        role = field.role if field else None
        if (role == text_role and is_complete) or (not field and _RECORD_MARKER.fullmatch(marker)):
            yield record
            record, has_text, is_complete = [], False, False
        if field:
            record.append((field, value))
            has_text |= role == text_role
            is_complete |= has_text and (role == TRANSLATION or not has_boundaries)
    yield record


def _build_phrase(record: list[tuple[Field, str]]) -> Unit:
    """Return the phrase of `record`, in which a long sentence repeats its interlinear lines."""
    phrase, texts, translations = Unit(), [], defaultdict(list)
    bundles: list[dict[str | None, str]] = [{}]
    for field, value in record:
        if field.role == TRANSLATION:
            translations[field.translation_key].append(value)
            continue
        if field.role in bundles[-1]:
            bundles.append({})
        bundles[-1][field.role] = value
        texts += [value] * (field.role == TEXT)
    phrase.form = " ".join(texts).strip()
    phrase.translations = {key: " ".join(lines) for key, lines in translations.items()}
    phrase.children = [word for bundle in bundles for word in _build_words(bundle)]
    return phrase


def _build_words(lines: dict[str | None, str]) -> list[Unit]:
    """Return the words of one bundle of `lines`, with the analyses that can be aligned to them."""
    word_line, morpheme_line = lines.get(WORD) or lines.get(TEXT, ""), lines.get(MORPHEME, "")
    words = [Unit(form) for form in word_line.split()]
    glossed_line, glossed = word_line, words
    if morpheme_line:
        glossed_line, glossed = morpheme_line, [Unit(form) for form in morpheme_line.split()]
        morphemes = iter(glossed)
        for word, group in zip(words, _align_line(word_line, morpheme_line), strict=False):
            word.children = [next(morphemes) for _ in group]
    for unit, group in zip(glossed, _align_line(glossed_line, lines.get(GLOSS, "")), strict=False):
        unit.gloss = " ".join(group)
    tag_line = lines.get(PART_OF_SPEECH, "")
    if len(tag_line.split()) == len(words):
        glossed_line, glossed = word_line, words
    for unit, group in zip(glossed, _align_line(glossed_line, tag_line), strict=False):
        unit.part_of_speech = " ".join(group)
    return words


def _align_line(parent_line: str, line: str) -> list[list[str]]:
    """Return the tokens of `line` under each token of `parent_line`, or nothing if it is unclear.

    Tokens are matched one to one, or else by their columns, or else by the hyphens of affixes.
    """
    parent_count, tokens = len(parent_line.split()), line.split()
    if not (parent_count and tokens):
        return []
    if len(tokens) == parent_count:
        return [[token] for token in tokens]
    for get_width in _WIDTH_FUNCTIONS if "  " in parent_line + line else ():
        parent_starts, starts = (_find_columns(text, get_width) for text in (parent_line, line))
        if {*parent_starts} <= {*starts} and starts[0] == parent_starts[0]:
            indices = iter([bisect_right(parent_starts, start) for start in starts])
            return [[*group] for _, group in groupby(tokens, key=lambda _: next(indices))]
    groups = [tokens[:1]]
    for token in tokens[1:]:
        if token[0] not in "-=" and groups[-1][-1][-1] not in "-=":
            groups.append([])
        groups[-1].append(token)
    return groups if len(groups) == parent_count else []


def _find_columns(line: str, get_width: Callable[[str], int]) -> list[int]:
    """Return the column at which each token of `line` starts."""
    return [0, *accumulate(map(get_width, re.findall(r"\S+\s*", line)))][:-1]


def _read_dictionary(values: Sequence[MarkedValue], path: Path) -> Contents:
    """Return the entries and example sentences of a Multi-Dictionary Formatter database."""
    contents = Contents(path, f"{TOOLBOX}, dictionary")
    examples: list[tuple[str, dict[str, str]]] = []
    form = tag = ""
    sense: dict[str, list[str]] = defaultdict(list)
    for marker, value in [*values, ("lx", "")]:
        value = _MDF_FONT_CODE.sub("", value)
        if marker in ("lx", "se", "sn") or (marker == "ps" and tag):
            if sense or marker in ("lx", "se"):
                glosses = next((sense[key] for key in _MDF_GLOSS_MARKERS if key in sense), [])
                contents.add_entry(form, "; ".join(glosses).replace("_", " "), tag)
            sense.clear()
        if marker in ("lx", "se"):
            form, tag = value, ""
        elif marker == "lc" and value:  # The citation form of a bound root
            form = value
        elif marker == "ps":
            tag = value
        elif marker in _MDF_GLOSS_MARKERS and value:
            sense[marker].append(value)
        elif marker == "xv":
            examples.append((value, {}))
        elif marker in _MDF_EXAMPLE_KEYS and examples:
            examples[-1][1].setdefault(_MDF_EXAMPLE_KEYS[marker], value)
    for example in examples:
        contents.add_text(*example)
    return contents
