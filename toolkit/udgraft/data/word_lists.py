"""Bilingual word lists: their files, and the translations and tags that they give each word."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

import regex
from pydantic import BaseModel

from udgraft.data.metalanguages import FUNCTION_WORDS
from udgraft.io.files import write_text
from udgraft.io.versioning import read_versioned_json
from udgraft.text.boundaries import has_sentence_terminator
from udgraft.treebank.labels import UPOS_TAGS
from udgraft.treebank.sentence import has_letters

LEXICON_DIRECTORY, LEXICON_SUFFIX = "lexicon", ".json"
FORMAT_VERSION = 1

MAX_HEADWORD_WORDS, MAX_HEADWORD_CHARACTERS, MAX_GLOSS_WORDS = 2, 40, 3
MAX_ABBREVIATION_LENGTH = 4  # A longer gloss in capitals is a word.
LISTED_LINK_COUNT = 10  # A listed word counts as this many aligned occurrences.
MAX_EXAMINED_ROWS = 5000

_UNSPACED_LETTER = regex.compile(r"[\p{Line_Break=Complex_Context}\p{Line_Break=ID}\p{Tibetan}]")
_NOTE = re.compile(r"\([^()]*\)|\[[^\[\]]*\]")
# A slash at the start of a word is a click letter.
_ALTERNATIVE_SEPARATOR = re.compile(r"[;,،、]|(?<=[^\s/;,])/|/(?=\s)")
_GLOSS_WORD = regex.compile(r"[\p{L}\p{M}\p{N}]+(?:['’][\p{L}\p{M}]+)?")
_ANY_FUNCTION_WORD = frozenset({"a", "s", *chain.from_iterable(FUNCTION_WORDS.values())})
_MINOR_WORDS = frozenset({"a", "an", "the", "to", "be"})

# English words for the Leipzig glosses that can stand for a whole word.
_WORD_BY_GRAMMATICAL_GLOSS = {
    "1SG": "I", "1S": "I", "2SG": "you", "2S": "you", "3SG": "he", "3S": "he", "1PL": "we",
    "1P": "we", "1DU": "we", "2PL": "you", "2P": "you", "2DU": "you", "3PL": "they", "3P": "they",
    "3DU": "they", "ABL": "from", "ALL": "to", "ART": "the", "BEN": "for", "COM": "with",
    "COMP": "that", "COND": "if", "CONJ": "and", "COP": "is", "DAT": "to", "DEF": "the",
    "DEM": "this", "DET": "the", "DIST": "that", "FUT": "will", "GEN": "of", "INDEF": "a",
    "INDF": "a", "INS": "with", "INST": "with", "LOC": "in", "NEG": "not", "PROX": "this",
    "REL": "which",
}  # fmt: skip
_GRAMMATICAL_GLOSS = re.compile(r"[1-4]?[A-Z][A-Z\d]+|[1-4](?:[A-Z]|sg|pl|du|s|p)?")

# The abbreviations of FLEx, MDF and printed dictionaries, with the UPOS tags that each allows.
_LABELS_BY_TAGS = {
    "ADJ": "a adj adjective",
    "ADP": "adp adposition post postp postposition prep preposition",
    "ADV": "adv adverb",
    "AUX": "aux auxiliary cop copula",
    "CCONJ": "coordconn coordinator",
    "CCONJ SCONJ": "cnj conj conjunction conn connective",
    "DET": "art article det determiner",
    "DET PRON": "dem demonstrative",
    "INTJ": "excl interj interjection intj",
    "NOUN": "n nf nm noun subst",
    "NUM": "cardnum num number numeral",
    "PART ADV": "part particle prt ptcl",
    "PRON": "pers prn pro pron pronoun",
    "PROPN": "name nprop proper",
    "SCONJ": "comp complementizer subordconn subordinator",
    "VERB": "v vb verb vi vintr vt vtr",
}
_TAGS_BY_LABEL = {tag.lower(): (tag,) for tag in UPOS_TAGS} | {
    label: tuple(tags.split())
    for tags, labels in _LABELS_BY_TAGS.items()
    for label in labels.split()
}


# {word: {translation word: weight}}
TranslationWeights = Mapping[str, Mapping[str, float]]


class WordEntry(NamedTuple):
    """A word with its gloss and part of speech, as the source spells them. Either may be empty."""

    form: str
    gloss: str
    part_of_speech: str = ""


class _WordListFile(BaseModel):
    format: int
    entries: list[WordEntry]


def read_word_list(path: Path) -> list[WordEntry]:
    return read_versioned_json(path, _WordListFile, "word list", FORMAT_VERSION).entries


def write_word_list(path: Path, entries: list[WordEntry]) -> None:
    contents = _WordListFile.model_construct(format=FORMAT_VERSION, entries=entries)
    with write_text(path) as file:
        file.write(contents.model_dump_json(indent=1) + "\n")


def is_headword(text: str, translation: str) -> bool:
    """Return whether `text`, with its `translation`, looks like an entry and not a sentence."""
    if len(text) > MAX_HEADWORD_CHARACTERS or text.count(" ") >= MAX_HEADWORD_WORDS:
        return False
    if _UNSPACED_LETTER.search(text) and (
        translation.count(" ") >= MAX_GLOSS_WORDS or has_sentence_terminator(translation)
    ):
        return False
    return not has_sentence_terminator(text)


def compute_headword_fraction(rows: Iterable[Sequence[str]]) -> float:
    """Return the fraction of headwords among the first `rows` of a text and its translations."""
    sample = islice((row for row in rows if row[0] and any(row[1:])), MAX_EXAMINED_ROWS)
    flags = [is_headword(row[0], max(row[1:], key=len)) for row in sample]
    return sum(flags) / max(len(flags), 1)


@cache
def get_allowed_tags(part_of_speech: str) -> tuple[str, ...]:
    """Return the UPOS tags for a label such as `n`, `v.tr.` or `Proper noun`; none if unknown."""
    tags = (_TAGS_BY_LABEL.get(word) for word in re.findall(r"[^\W\d_]+", part_of_speech.lower()))
    return next(filter(None, tags), ())


def compute_translation_weights(entries: Iterable[WordEntry]) -> TranslationWeights:
    """Return the words that translate each form in `entries`, with weights that sum to 1.

    The n-th translation of a form has 1/n of the first one's weight, which its words share.
    """
    translations: dict[str, dict[tuple[str, ...], None]] = defaultdict(dict)
    for entry in entries:
        glosses = [*filter(None, map(_select_gloss_words, _split_alternatives(entry.gloss)))]
        for form in _split_alternatives(entry.form) if glosses else ():
            translations[form] |= dict.fromkeys(glosses)
    weights: dict[str, dict[str, float]] = {}
    for form, ranked in translations.items():
        total = sum(1 / rank for rank in range(1, len(ranked) + 1))
        form_weights = weights[form] = defaultdict[str, float](float)
        for rank, words in enumerate(ranked, 1):
            for word in words:
                form_weights[word] += 1 / (rank * total * len(words))
    return weights


def add_listed_translations(
    glosses: TranslationWeights, weights: TranslationWeights
) -> TranslationWeights:
    """Return the alignment counts `glosses`, plus `LISTED_LINK_COUNT` times `weights`."""
    merged = dict(glosses)
    for form, form_weights in weights.items():
        merged[form] = counts = dict(glosses.get(form, {}))
        for word, weight in form_weights.items():
            counts[word] = counts.get(word, 0) + LISTED_LINK_COUNT * weight
    return merged


def list_tag_hints(entries: Iterable[WordEntry]) -> list[tuple[str, str]]:
    """Return each (form, UPOS tag) that the parts of speech in `entries` allow."""
    return [
        (form, tag)
        for entry in entries
        for tag in get_allowed_tags(entry.part_of_speech)
        for form in _split_alternatives(entry.form)
    ]


def _split_alternatives(text: str) -> list[str]:
    """Return the parts of `dog; hound (poetic)` that have letters or digits, without notes."""
    parts = map(str.strip, _ALTERNATIVE_SEPARATOR.split(_NOTE.sub("", text)))
    return [part for part in parts if any(map(str.isalnum, part))]


def _select_gloss_words(gloss: str) -> tuple[str, ...]:
    """Return the content words of `to eat` or `eat.IPFV`, or a word for a gloss such as `NEG`."""
    tokens = _GLOSS_WORD.findall(gloss)
    words = [token for token in tokens if not _GRAMMATICAL_GLOSS.fullmatch(token)]
    if not words:
        replacements = [_WORD_BY_GRAMMATICAL_GLOSS.get(token.upper()) for token in tokens]
        replacements += (x.lower() for x in tokens if len(x) > MAX_ABBREVIATION_LENGTH)
        return tuple(islice(filter(None, replacements), 1))
    words = [word for word in words if word.lower() not in _MINOR_WORDS] or words[-1:]
    words = [word for word in words if word.lower() not in _ANY_FUNCTION_WORD] or words
    return tuple(filter(has_letters, words))[:MAX_GLOSS_WORDS]
