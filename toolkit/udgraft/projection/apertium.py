"""Lemmas, tags and features from a morphological analyser in Apertium's stream format."""

import re
import shutil
import subprocess
import unicodedata
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from udgraft.errors import InputError
from udgraft.io.files import read_text
from udgraft.treebank.annotation import UNKNOWN_TAG
from udgraft.treebank.sentence import BLANK, Row

# Apertium tags that are absent from these tables are ignored.
_PARTS_OF_SPEECH = {
    "ADJ": "adj",
    "ADP": "pr post",
    "ADV": "adv preadv postadv",
    "AUX": "vaux vbser vbhaver vbmod vbdo cop",
    "CCONJ": "cnjcoo",
    "DET": "det predet",
    "INTJ": "ij",
    "NOUN": "n abbr",
    "NUM": "num",
    "PART": "part vpart qst mod mod_ass mod_emo",
    "PRON": "prn rel",
    "PROPN": "np",
    "PUNCT": "sent cm punct lpar rpar lquot rquot quot apos guio lquest",
    "SCONJ": "cnjsub cnjadv",
    "SYM": "sym percent mon",
    "VERB": "v vblex vbloc",
}
_UPOS = {tag: upos for upos, tags in _PARTS_OF_SPEECH.items() for tag in tags.split()}

_FINITE = "VerbForm=Fin"
_FEATURES = {
    "sg": "Number=Sing", "du": "Number=Dual", "pl": "Number=Plur",
    "m": "Gender=Masc", "f": "Gender=Fem", "nt": "Gender=Neut", "ut": "Gender=Com",
    "p1": "Person=1", "p2": "Person=2", "p3": "Person=3", "impers": "Person=0",
    "nom": "Case=Nom", "acc": "Case=Acc", "gen": "Case=Gen", "dat": "Case=Dat", "loc": "Case=Loc",
    "abl": "Case=Abl", "ins": "Case=Ins", "voc": "Case=Voc", "erg": "Case=Erg", "abe": "Case=Abe",
    "def": "Definite=Def", "comp": "Degree=Cmp", "sup": "Degree=Sup", "neg": "Polarity=Neg",
    "dem": "PronType=Dem", "itg": "PronType=Int", "pers": "PronType=Prs", "rel": "PronType=Rel",
    "pos": "Poss=Yes", "ref": "Reflex=Yes", "ord": "NumType=Ord", "abbr": "Abbr=Yes",
    "pass": "Voice=Pass", "caus": "Voice=Cau", "coop": "Voice=Rcp",
    "pres": "Tense=Pres", "past": "Tense=Past", "fut": "Tense=Fut",
    "pri": f"Mood=Ind Tense=Pres {_FINITE}", "pii": f"Mood=Ind Tense=Imp {_FINITE}",
    "ifi": f"Mood=Ind Tense=Past {_FINITE}", "fti": f"Mood=Ind Tense=Fut {_FINITE}",
    "prs": f"Mood=Sub Tense=Pres {_FINITE}", "cni": f"Mood=Cnd {_FINITE}",
    "imp": f"Mood=Imp {_FINITE}", "opt": f"Mood=Opt {_FINITE}", "aor": f"Aspect=Hab {_FINITE}",
    "inf": "VerbForm=Inf", "pp": "Tense=Past VerbForm=Part", "pprs": "Tense=Pres VerbForm=Part",
    # Turkic analysers add an aspect to these, as in <gna_perf>.
    "ger": "VerbForm=Ger", "gpr": "VerbForm=Part", "gna": "VerbForm=Conv", "prc": "VerbForm=Inf",
} | {
    f"px{person}{tag}": f"Person[psor]={person} {number}"
    for person in "123"
    for tag, number in (("sg", "Number[psor]=Sing"), ("pl", "Number[psor]=Plur"), ("sp", ""))
}  # fmt: skip


def convert_tags(tags: Sequence[str]) -> tuple[str, str]:
    """Return UPOS and FEATS for a reading's `tags`, such as `n`, `pl`, `dat`."""
    pairs = (pair for tag in tags for pair in _FEATURES.get(tag.partition("_")[0], "").split())
    features = {pair.partition("=")[0]: pair for pair in pairs}
    feats = "|".join(features[name] for name in sorted(features, key=str.lower))
    return _UPOS.get(tags[0], UNKNOWN_TAG), feats or BLANK


PROGRAMS = {".bin": "lt-proc", ".hfst": "hfst-proc", ".hfstol": "hfst-proc"}

_RESERVED = re.compile(r"[\\\[\]{}^$/<>@*#+~|]")
# Escapes and [superblanks] are skipped, so that a ^ in them does not start a unit.
_UNIT = re.compile(r"\\.|\[(?:\\.|[^\\\[\]])*\]|\^((?:\\.|[^\\^$])*)\$", re.DOTALL)
_FIELD = re.compile(r"(?:\\.|[^\\/])+")
_READING = re.compile(r"((?:\\.|[^\\<])+)((?:<[^<>]+>)+)(?:#([^+<]*))?")


class Reading(NamedTuple):
    lemma: str
    upos: str
    feats: str


# For each form, its readings in the analyser's order.
Lexicon = dict[str, list[Reading]]


def load_lexicon(analyser: Path, forms: Iterable[str]) -> Lexicon:
    """Return the readings of `forms` from a compiled `analyser`, or from its saved output."""
    program = PROGRAMS.get(analyser.suffix.lower())
    stream = _run_analyser(program, analyser, forms) if program else read_text(analyser)
    if not (lexicon := parse_stream(stream)):
        raise InputError("--analyser gives no analysis such as ^cats/cat<n><pl>$", analyser)
    return lexicon


def parse_stream(stream: str) -> Lexicon:
    """Return the `^form/lemma<tag>/...$` units in `stream`, with a compound's first component."""
    lexicon: Lexicon = {}
    for unit in filter(None, _UNIT.findall(stream)):
        form, *fields = _FIELD.findall(unit) or [""]
        matches = filter(None, map(_READING.match, fields))
        readings = [
            Reading(
                _unescape_field(match[1] + (match[3] or "")),
                *convert_tags(match[2][1:-1].split("><")),
            )
            for match in matches
        ]
        if readings := [reading for reading in readings if reading.lemma]:
            lexicon.setdefault(_unescape_field(form), readings)
    return lexicon


def get_readings(form: str, lexicon: Lexicon) -> list[Reading]:
    form = unicodedata.normalize("NFC", form)
    return lexicon.get(form) or lexicon.get(form.lower(), [])


def apply_readings(words: Sequence[Row], lexicon: Lexicon) -> None:
    """Annotate each word in `lexicon` with its first reading of the same UPOS, or its first."""
    for word in words:
        if readings := get_readings(word.form, lexicon):
            same_tag = (reading for reading in readings if reading.upos == word.upos)
            word.lemma, word.upos, word.feats = next(same_tag, readings[0])


def _run_analyser(program: str, analyser: Path, forms: Iterable[str]) -> str:
    if not shutil.which(program):
        raise InputError(f"--analyser requires {program}, which is not on PATH", analyser)
    # The full stops prevent the analyser from joining two forms into a multiword expression.
    text = "".join(_RESERVED.sub(r"\\\g<0>", form) + "\n.\n" for form in sorted(set(forms)))
    result = subprocess.run(
        [program, "--dictionary-case", analyser.absolute()],
        input=unicodedata.normalize("NFC", text),
        capture_output=True,
        encoding="utf-8",
    )
    if result.returncode:
        raise InputError(f"{program} failed: {' '.join(result.stderr.split())[-200:]}", analyser)
    return result.stdout


def _unescape_field(escaped: str) -> str:
    return " ".join(unicodedata.normalize("NFC", re.sub(r"\\(.)", r"\1", escaped)).split())
