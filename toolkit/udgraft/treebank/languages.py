"""Resolution of any spelling of a language or a treebank to one language identity."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import regex
from iso639 import Lang, is_language

from udgraft.errors import InputError
from udgraft.io.files import strip_compression_suffix

UD_FILE_NAME = re.compile(
    r"(?P<code>[^_]+?)(_.*)?-ud-(?P<split>train|dev|test)(-.+)?\.conllup?", re.IGNORECASE
)

# Each UD code, with the codes that corpora use for the same written standard: a macrolanguage and
# its dominant member (as in CLDR and NLLB), a near-identical language, or a retired code.
_EQUIVALENT_CODES = {
    "ar": ("arb",), "ay": ("ayr",), "az": ("azj",), "bxr": ("bua",), "et": ("ekk",),
    "fa": ("pes",), "gn": ("gug",), "he": ("iw",), "id": ("in",), "kmr": ("ku",),
    "kpv": ("kv",), "kr": ("knc",), "lv": ("lvs",), "mg": ("plt",), "mhr": ("chm",),
    "mn": ("khk",), "ms": ("zsm",), "ne": ("npi",), "no": ("nb",), "om": ("gaz",),
    "or": ("ory",), "ps": ("pbt", "pbu"), "sme": ("se",), "sq": ("als",), "sw": ("swh",),
    "tl": ("fil",), "uz": ("uzn",), "yi": ("ydd", "ji"), "zh": ("cmn",),
}  # fmt: skip
_CANONICAL_CODES = {other: code for code, others in _EQUIVALENT_CODES.items() for other in others}
# Distinct written standards whose treebanks UD files under another language's code.
_TREEBANK_CODES = {"nn": "no"}
_CODES_BY_NON_ISO_NAME = {
    "bokmaal": "nb", "bokmal": "nb", "bokmål": "nb", "cantonese": "yue", "farsi": "fa",
    "greek": "el", "kiche": "quc", "kurmanji": "kmr", "mandarin": "zh", "naija": "pcm",
    "north sami": "se", "nynorsk": "nn", "sorani": "ckb",
}  # fmt: skip

_VALID_LABEL = re.compile(r"\w[\w -]*")
_PRIVATE_USE_CODE = re.compile(r"q[a-t][a-z]")
_BCP_47_SUBTAGS = re.compile(r"(?P<script>[a-z]{4})?( ?([a-z]{2}|[0-9]{3}))?( ?[0-9]\w{3}| ?x .+)?")
_COMPOSITE_SCRIPTS = ("hans", "hant", "jpan", "kore")


@dataclass(frozen=True)
class Language:
    """A language, identified by `code`: UD's code, or the user's label if ISO 639 has none.

    `label` is the spelling that was resolved, which decides between files of equivalent codes.
    """

    code: str
    name: str = field(compare=False)
    aliases: frozenset[str] = field(compare=False)
    label: str = field(default="", compare=False)

    @property
    def treebank_code(self) -> str:
        """The code in the file names of this language's UD treebanks."""
        return _TREEBANK_CODES.get(self.code, self.code)

    @property
    def equivalent_codes(self) -> tuple[str, ...]:
        """The codes under which corpora file this language, starting with `code`."""
        return self.code, *_EQUIVALENT_CODES.get(self.code, ())

    def has_alias(self, label: str) -> bool:
        """Return whether `label` is any spelling of this language."""
        try:
            return _normalize_label(label) in self.aliases or resolve_language(label) == self
        except InputError:
            return False

    def select_best_matches(self, label_by_path: Mapping[Path, str]) -> list[Path]:
        """Return the paths whose labels name this language and are closest to `self.label`.

        The order of preference is: the requested tag itself (`zh-Hant`), a code or name of the
        requested ISO 639 entry, an equivalent code or name, and any other tag.
        """
        requested_code = _find_code_in_label(self.label)

        def rank_label(label: str) -> int:
            normalized = _normalize_label(label)
            if normalized not in self.aliases:
                return 0 if normalized == _normalize_label(self.label) else 3
            return 1 if _find_code_in_label(label) == requested_code else 2

        ranks = {
            p: rank_label(label) for p, label in label_by_path.items() if self.has_alias(label)
        }
        best_rank = min(ranks.values(), default=0)
        return [path for path, rank in ranks.items() if rank == best_rank]


def resolve_language(label: str) -> Language:
    """Return the language that `label` names, in any letter case.

    `label` is an ISO 639 code or English name, a BCP 47 or NLLB tag, or a UD treebank's name,
    directory name or file name. Any other label that is valid as a file name is its own language.
    """
    label = label.strip()
    if match := UD_FILE_NAME.fullmatch(strip_compression_suffix(Path(label))):
        label = match["code"]
    normalized = _normalize_label(label)
    if not (iso_code := _find_code_in_label(label)):
        if not _VALID_LABEL.fullmatch(normalized):
            raise InputError(f"{label!r} is not a language code or name")
        return Language(label.lower().replace(" ", "_"), label, frozenset({normalized}), label)
    code = _CANONICAL_CODES.get(iso_code, iso_code)
    codes = [code, *_EQUIVALENT_CODES.get(code, ())]
    entries = [Lang(each) for each in codes if is_language(each)]
    aliases = {
        *codes,
        *(alias for iso in entries for alias in (iso.pt1, iso.pt2b, iso.pt3, iso.name) if alias),
        *([label] if _find_iso_code(normalized) else []),
    }
    return Language(code, entries[0].name, frozenset(map(_normalize_label, aliases)), label)


def is_iso_code(code: str) -> bool:
    """Return whether ISO 639 assigns `code` or reserves it for private use, as in UD's `qtd`."""
    return is_language(code) or bool(_PRIVATE_USE_CODE.fullmatch(code))


def _find_code_in_label(label: str) -> str | None:
    """Return the ISO 639 code of a whole label, or of the language part of a tag or treebank."""
    label = label.lower().removeprefix("ud_")
    if code := _find_iso_code(_normalize_label(label)):
        return code
    if not _VALID_LABEL.fullmatch(label):
        return None
    name = _normalize_label(label.partition("-")[0])
    if len(name) > 3 and (code := _find_iso_code(name)):  # `North_Sami-Giella`
        return code
    prefix, _, subtags = _normalize_label(label).partition(" ")
    # `my_corpus` starts with the English word, and not with the code of Burmese.
    is_treebank_prefix = label.startswith(f"{prefix}_") and prefix != "my"
    return _find_iso_code(prefix) if is_treebank_prefix or _is_bcp_47_suffix(subtags) else None


def _find_iso_code(code_or_name: str) -> str | None:
    """Return the shortest ISO 639 code for a lower-case code or name, or None."""
    if code_or_name in _CODES_BY_NON_ISO_NAME:
        return _CODES_BY_NON_ISO_NAME[code_or_name]
    for spelling in (code_or_name, code_or_name.title()):
        if is_language(spelling):
            entry = Lang(spelling)
            return entry.pt1 or entry.pt3 or entry.pt5 or entry.pt2b
    return code_or_name if code_or_name in _CANONICAL_CODES else None


def _is_bcp_47_suffix(subtags: str) -> bool:
    """Return whether space-separated `subtags` are a script, a region and a variant, or some."""
    if not (subtags and (match := _BCP_47_SUBTAGS.fullmatch(subtags))):
        return False
    if (script := match["script"]) and script not in _COMPOSITE_SCRIPTS:
        try:
            regex.compile(rf"\p{{Script={script}}}")
        except regex.error:
            return False
    return True


def _normalize_label(label: str) -> str:
    return re.sub("[_-]", " ", label.strip().lower())
