"""The UPOS tags, features and relations of UD version 2, and checks of label values."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING

from udgraft.errors import InputError
from udgraft.treebank.sentence import BLANK, Row, Sentence, strip_subtype

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

UPOS_TAGS = frozenset({
    "ADJ", "ADP", "ADV", "AUX", "CCONJ", "DET", "INTJ", "NOUN", "NUM", "PART", "PRON", "PROPN",
    "PUNCT", "SCONJ", "SYM", "VERB", "X",
})  # fmt: skip
FUNCTION_RELATIONS = frozenset({"aux", "case", "cc", "clf", "cop", "det", "mark"})
RELATIONS = FUNCTION_RELATIONS | {
    "acl", "advcl", "advmod", "amod", "appos", "ccomp", "compound", "conj", "csubj", "dep",
    "discourse", "dislocated", "expl", "fixed", "flat", "goeswith", "iobj", "list", "nmod",
    "nsubj", "nummod", "obj", "obl", "orphan", "parataxis", "punct", "reparandum", "root",
    "vocative", "xcomp",
}  # fmt: skip
TAG_ORDER = tuple(sorted(UPOS_TAGS))
RELATION_ORDER = tuple(sorted(RELATIONS))

# Surface-syntactic UD replaces the UD relations of arguments, modifiers and function words.
_SUD_RELATIONS = {"comp", "mod", "subj", "udep", "unk", "repair"} | RELATIONS - {
    "acl", "advcl", "advmod", "amod", "aux", "case", "ccomp", "cop", "csubj", "iobj", "mark",
    "nmod", "nsubj", "obj", "obl", "xcomp",
}  # fmt: skip
_MAX_LISTED_LABELS = 12
_RELATION = re.compile(r"[a-z]+(:[a-z]+)?")
_FEATURE_VALUE = "[A-Z0-9][A-Za-z0-9]*"
_FEATURE = re.compile(rf"[A-Z][A-Za-z0-9]*(\[[a-z0-9]+\])?={_FEATURE_VALUE}(,{_FEATURE_VALUE})*")
_BLANK_IN_MULTIWORD_TOKENS = ("lemma", "upos", "xpos", "feats", "head", "deprel", "deps")
_BLANK_IN_EMPTY_NODES = ("head", "deprel")
_UNIQUE_MISC_KEYS = ("Gloss", "LDeriv", "LId", "LTranslit", "Lang", "Ref", "SpaceAfter", "Translit")


def is_ud_relation(relation: str) -> bool:
    """Return whether `relation` is `_` or a UD relation, with or without a subtype."""
    return relation == BLANK or strip_subtype(relation) in RELATIONS


def find_non_ud_relations(relations: Iterable[str]) -> list[str]:
    """Return the distinct `relations` that are not UD's, such as SUD's `comp:obj`, sorted."""
    return sorted(relation for relation in set(relations) if not is_ud_relation(relation))


def encode_one_hot(labels: Sequence[str], order: Sequence[str]) -> NDArray[np.float32]:
    """Return a (labels, order) indicator matrix. A label that is not in `order` gives zeros."""
    indices, rows = _create_one_hot_table(tuple(order))
    return rows.take([indices.get(label, -1) for label in labels], axis=0) if labels else rows[:0]


@lru_cache(maxsize=16)
def _create_one_hot_table(order: tuple[str, ...]) -> tuple[dict[str, int], NDArray[np.float32]]:
    """Return each label's index, and the indicator rows, the last of which is zero."""
    import numpy as np  # Commands that only read CoNLL-U start faster without it.

    indices = {label: index for index, label in enumerate(order)}
    return indices, np.eye(1 + len(order), len(order), dtype=np.float32)


def parse_upos(text: str) -> str:
    """Return `text` in upper case, or raise `ValueError` if it is not a UPOS tag."""
    if text.upper() not in UPOS_TAGS:
        raise ValueError(f"{text!r} is not a universal tag: {', '.join(TAG_ORDER)}")
    return text.upper()


def parse_features(items: Iterable[str]) -> str:
    """Return sorted FEATS from `items` like `Voice=Act|Mood=Ind`, or raise `ValueError`."""
    unique_features = {feature for item in items for feature in item.split("|")} - {"", BLANK}
    features = sorted(unique_features, key=str.lower)
    for problem in _find_feature_problems(features):
        raise ValueError(problem)
    return "|".join(features) or BLANK


def validate_labels(
    sentences: Iterable[Sentence], custom_columns: Collection[str] = ()
) -> Iterator[Sentence]:
    """Yield one file's `sentences`, then raise `InputError` if any label was invalid.

    UPOS and FEATS must be UD's, and the relations all UD's or all SUD's. In `custom_columns`,
    any label without whitespace is valid. Each distinct label is checked once.
    """
    seen: set[tuple[str, str, str]] = set()
    first_lines: dict[tuple[str, str], int | None] = {}  # By column and label.
    path = None
    for sentence in sentences:
        path = sentence.path
        for row in sentence.rows:
            if (labels := (row.upos, row.feats, row.deprel)) not in seen and row.is_word:
                seen.add(labels)
                features = [("feats", feature) for feature in row.feats.split("|")]
                for key in [("upos", row.upos), *features, ("deprel", row.deprel)]:
                    if key not in first_lines:
                        first_lines[key] = sentence.get_line_number(row)
        yield sentence

    types = {re.split("[:@]", deprel)[0] for _, _, deprel in seen}
    is_sud = len(types & _SUD_RELATIONS) > len(types & RELATIONS)
    invalid = [
        (column, label, line_number)
        for (column, label), line_number in first_lines.items()
        if label.split() != [label]
        or not (column in custom_columns or _is_standard_label(column, label, is_sud))
    ]
    if invalid:
        listed = [f"{c.upper()} {label!r} (line {n})" for c, label, n in invalid]
        if len(listed) > _MAX_LISTED_LABELS:
            listed[_MAX_LISTED_LABELS:] = [f"and {len(listed) - _MAX_LISTED_LABELS} more"]
        columns = ",".join(sorted({f'"{column}"' for column, _, _ in invalid}))
        hint = f"correct them, or for a deliberate tagset set data.custom_labels=[{columns}]"
        raise InputError(f"invalid labels: {', '.join(listed)}; {hint}", path, invalid[0][2])


def _is_standard_label(column: str, label: str, is_sud: bool) -> bool:
    if label == BLANK:
        return True
    if column == "upos":
        return label in UPOS_TAGS
    if column == "feats":
        return bool(_FEATURE.fullmatch(label))
    return re.split("[:@]", label)[0] in _SUD_RELATIONS if is_sud else is_ud_relation(label)


def find_value_problems(row: Row) -> Iterator[str]:
    """Yield a message for each value in `row` that level 2 of the UD validator rejects."""
    yield from _find_misc_problems(row.misc)
    if row.span:
        for column in _list_filled_columns(row, _BLANK_IN_MULTIWORD_TOKENS):
            if (column, row.feats) != ("FEATS", "Typo=Yes"):
                yield f"{column} must be _ in a multiword token"
        return
    if row.upos not in UPOS_TAGS and (row.is_word or row.upos != BLANK):
        yield f"UPOS {row.upos!r} is not a universal tag"
    if row.feats != BLANK:
        yield from _find_feature_problems(row.feats.split("|"))
    if not row.is_word:
        for column in _list_filled_columns(row, _BLANK_IN_EMPTY_NODES):
            yield f"{column} must be _ in an empty node"
    elif strip_subtype(row.deprel) not in RELATIONS:
        yield f"DEPREL {row.deprel!r} is not a universal relation"
    elif not _RELATION.fullmatch(row.deprel):
        yield f"DEPREL {row.deprel!r} may have only one subtype, in the letters a to z"


def _list_filled_columns(row: Row, columns: Iterable[str]) -> list[str]:
    return [column.upper() for column in columns if getattr(row, column) not in (BLANK, None)]


def _find_feature_problems(features: list[str]) -> Iterator[str]:
    if not _is_alphabetical(features):
        yield f"FEATS {'|'.join(features)!r} is not in alphabetical order"
    for name in _find_duplicates([feature.partition("=")[0] for feature in features]):
        yield f"FEATS has {name!r} more than once"
    for feature in features:
        values = feature.partition("=")[2].split(",")
        if not _FEATURE.fullmatch(feature):
            yield f"the feature {feature!r} is not of the form Name=Value"
        elif len(values) > 1 and (_find_duplicates(values) or not _is_alphabetical(values)):
            yield f"the values in {feature!r} must be distinct and in alphabetical order"


def _find_misc_problems(misc: str) -> Iterator[str]:
    entries = misc.split("|")
    for key in _find_duplicates([entry.partition("=")[0] for entry in entries]):
        if key in _UNIQUE_MISC_KEYS:
            yield f"MISC has {key} more than once"
    for entry in entries:
        if entry.startswith(("SpaceAfter=", "NoSpaceAfter=Yes")) and entry != "SpaceAfter=No":
            yield f"MISC has {entry!r}; write SpaceAfter=No or omit the entry"


def _is_alphabetical(items: Sequence[str]) -> bool:
    return list(items) == sorted(items, key=str.lower)


def _find_duplicates(items: Sequence[str]) -> list[str]:
    if len(set(items)) == len(items):
        return []
    return [item for item, count in Counter(items).items() if count > 1]
