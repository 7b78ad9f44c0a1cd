"""TMX translation memories, FLEx interlinear texts and LIFT dictionaries.

expat, the parser behind ElementTree, loads no external entity and limits entity expansion.
"""

import io
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path
from xml.etree.ElementTree import Element, iterparse

from udgraft.data.word_lists import compute_headword_fraction
from udgraft.errors import InputError
from udgraft.importing.contents import Contents, ImportOptions, TranslatedText
from udgraft.importing.fields import get_language_key
from udgraft.importing.interlinear import Unit, add_phrases
from udgraft.importing.sources import translate_parse_errors
from udgraft.importing.tables import MIN_HEADWORD_FRACTION
from udgraft.io.formats import FLEX, LIFT, TMX

_XML_LANG = "{http://www.w3.org/XML/1998/namespace}lang"
_TMX_NATIVE_CODE_TAGS = ("bpt", "ept", "it", "ph", "ut")
_AFFIX_TYPES = ("prefix", "suffix", "infix", "circumfix", "simulfix", "suprafix")

_get_language_key = cache(get_language_key)


def read_tmx(data: bytes, path: Path, options: ImportOptions) -> Contents:
    contents, code = Contents(path, TMX), options.language.code
    rows: list[TranslatedText] = []
    tags: dict[str, None] = {}
    is_target = cache(options.language.has_alias)
    with translate_parse_errors(path, TMX):
        for unit in _iterate_elements(data, "tu"):
            segments: dict[str, str] = {}
            for variant in unit.iterfind("{*}tuv"):
                tags[tag := variant.get(_XML_LANG) or variant.get("lang", "")] = None
                text = "".join(map(_extract_segment_text, variant.iterfind("{*}seg")))
                segments.setdefault(code if is_target(tag) else _get_language_key(tag), text)
            rows.append((segments.pop(code, ""), segments))
    if tags and not any(map(is_target, tags)):
        raise InputError(f"has no {options.language.name}; pass --lang {' or '.join(tags)}", path)
    fraction = compute_headword_fraction([text, *row.values()] for text, row in rows)
    add_row = contents.add_word_list_row if fraction >= MIN_HEADWORD_FRACTION else contents.add_text
    for text, translations in rows:
        add_row(text, translations)
    return contents


def read_flextext(data: bytes, path: Path, options: ImportOptions) -> Contents:
    def build_unit(element: Element, children: Iterable[Unit] = ()) -> Unit:
        items: dict[str, list[Element]] = {}
        for item in element.iterfind("item"):
            items.setdefault(item.get("type", ""), []).append(item)
        glosses = items.get("gls", [])
        form = _select_form(items.get("txt") or items.get("punct", []), options)
        if element.get("type", "").endswith(_AFFIX_TYPES):
            form += "-"
        tag = _select_gloss(items.get("pos") or items.get("msa", []), options)
        return Unit(form, _select_gloss(glosses, options), tag, _index_texts(glosses), [*children])

    def build_word(word: Element) -> Unit:
        return build_unit(word, map(build_unit, word.iterfind("morphemes/morph")))

    contents = Contents(path, FLEX)
    with translate_parse_errors(path, FLEX):
        phrases = [
            build_unit(phrase, map(build_word, phrase.iterfind("words/word")))
            for paragraph in _iterate_elements(data, "paragraph")
            for phrase in paragraph.iterfind("phrases/*")  # FLEx 9 names a phrase `word` too.
        ]
    add_phrases(contents, phrases)
    return contents


def read_lift(data: bytes, path: Path, options: ImportOptions) -> Contents:
    contents = Contents(path, LIFT)
    with translate_parse_errors(path, LIFT):
        for entry in _iterate_elements(data, "entry"):
            if entry.get("dateDeleted"):
                continue
            forms = entry.findall("citation/form") or entry.findall("lexical-unit/form")
            form = _select_form(forms, options)
            types = (x.get("value", "") for x in entry.iterfind("trait[@name='morph-type']"))
            form += "-" * any(name.endswith(_AFFIX_TYPES) for name in types)
            for sense in [*entry.iter("sense"), *entry.iter("subsense")]:
                glosses = sense.findall("gloss") or sense.findall("definition/form")
                tags = (x.get("value", "") for x in sense.iterfind("grammatical-info"))
                contents.add_entry(form, _select_gloss(glosses, options), next(tags, ""))
            for example in entry.iter("example"):
                text = _select_form(example.findall("form"), options)
                contents.add_text(text, _index_texts(example.findall("translation/form")))
    return contents


def _iterate_elements(data: bytes, name: str) -> Iterator[Element]:
    """Yield each element `name` of the XML document `data`, and then free its subtree."""
    for _, element in iterparse(io.BytesIO(data)):
        if element.tag.rpartition("}")[2] == name:
            yield element
            element.clear()


def _extract_segment_text(element: Element) -> str:
    """Return the text of a TMX segment without the formatting codes of its source document."""
    if element.tag.rpartition("}")[2] in _TMX_NATIVE_CODE_TAGS:
        return ""
    parts = (_extract_segment_text(child) + (child.tail or "") for child in element)
    return (element.text or "") + "".join(parts)


def _get_text(element: Element) -> str:
    """Return the text of a FLEx `item`, or of the `text` child of a LIFT form."""
    text = element.find("text")
    return "".join((element if text is None else text).itertext()).strip()


def _index_texts(elements: Iterable[Element]) -> dict[str, str]:
    """Return the first non-empty text in each language of `elements`, by translation key."""
    texts: dict[str, str] = {}
    for element in filter(_get_text, elements):
        texts.setdefault(_get_language_key(element.get("lang", "")), _get_text(element))
    return texts


def _select_form(elements: Iterable[Element], options: ImportOptions) -> str:
    """Return the text in the writing system that `--lang` names, or else in the first practical."""

    def rank_element(element: Element) -> tuple[bool, bool]:
        tag = element.get("lang", "").casefold()
        return tag != options.language.label.casefold(), "fonipa" in tag or "audio" in tag

    return next(filter(None, map(_get_text, sorted(elements, key=rank_element))), "")


def _select_gloss(elements: Iterable[Element], options: ImportOptions) -> str:
    """Return the text in `--translation-lang`, or else in English, or else the first."""
    texts = _index_texts(elements)
    texts.pop(options.language.code, None)
    code = options.translation_language.code if options.translation_language else "en"
    return texts.get(code) or next(iter(texts.values()), "")
