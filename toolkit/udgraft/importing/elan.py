"""ELAN annotation documents, read by pympi."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from graphlib import TopologicalSorter
from pathlib import Path
from typing import Any

from udgraft.importing import fields
from udgraft.importing.contents import UNKNOWN_LANGUAGE, Contents, ImportOptions
from udgraft.importing.fields import GLOSS, MORPHEME, PART_OF_SPEECH, TEXT, TRANSLATION, WORD
from udgraft.importing.interlinear import Unit, add_phrases
from udgraft.importing.sources import translate_parse_errors
from udgraft.io.formats import ELAN


@dataclass
class _Tier:
    name: str
    role: str | None
    translation_key: str
    parent: str | None
    speaker: str
    is_association: bool  # whether it annotates its parent's units, instead of dividing them
    values: dict[str, str]  # by annotation ID, in order
    parent_ids: dict[str, str]
    spans: dict[str, tuple[int | None, int | None]]  # in milliseconds


def read_elan(path: Path, options: ImportOptions) -> Contents:
    """Return the phrases of all speakers, in order of time."""
    with translate_parse_errors(path, ELAN):
        from pympi import Eaf

        document = Eaf(str(path), suppress_version_warning=True)
        tiers = {name: _read_tier(document, name, options) for name in document.tiers}
        fields.check_requested_fields(tiers, options, path)
        _infer_roles(tiers)
        used = [tier for tier in tiers.values() if any(tier.values.values())]
        if used and {TEXT, WORD}.isdisjoint(tier.role for tier in used):
            names = (tier.name for tier in used)
            raise fields.make_field_error("cannot tell which tier has the text", names, path)
        phrases = [*_build_phrases(tiers)]
    contents = Contents(path, ELAN)
    add_phrases(contents, phrases)
    roles = {None: "not used", fields.IGNORED: "not used"}
    contents.notes.append(", ".join(f"{x.name!r} is {roles.get(x.role, x.role)}" for x in used))
    return contents


def _read_tier(document: Any, name: str, options: ImportOptions) -> _Tier:
    aligned, referring, attributes, _ = document.tiers[name]
    type_name = attributes.get("LINGUISTIC_TYPE_REF", "")
    field = fields.interpret_field(name, options, f"tier {name.partition('@')[0]!r}")
    if field.role is None:  # A tier can be named after its speaker, and its type after its role.
        field = field._replace(role=fields.interpret_field(type_name, options).role)
    key = fields.get_language_key(attributes.get("LANG_REF", ""))
    constraint = document.linguistic_types.get(type_name, {}).get("CONSTRAINTS")
    if field.role is None and field.language and constraint == "Symbolic_Association":
        field = field._replace(role=TEXT if field.language == options.language else TRANSLATION)
    return _Tier(
        name,
        field.role,
        field.translation_key if key.startswith(UNKNOWN_LANGUAGE) else key,
        attributes.get("PARENT_REF"),
        attributes.get("PARTICIPANT") or name.partition("@")[2],
        constraint == "Symbolic_Association",
        {key: value[2] for key, value in aligned.items()}
        | {key: value[1] for key, value in referring.items()},
        {key: value[0] for key, value in referring.items()},
        {key: (document.timeslots[x[0]], document.timeslots[x[1]]) for key, x in aligned.items()},
    )


def _infer_roles(tiers: dict[str, _Tier]) -> None:
    """Complete the roles that the names of `tiers` leave open, from their structure."""
    filled = [tier for tier in tiers.values() if any(tier.values.values())]
    for tier in filled:
        # Toolbox's `tx` line becomes a tier of words.
        is_divided = tier.parent and not tier.is_association
        if tier.role == TEXT and is_divided and not any(" " in x for x in tier.values.values()):
            tier.role = WORD
    if all(tier.role != TEXT for tier in filled):
        parents = {tier.parent for tier in filled if tier.role in (TRANSLATION, WORD)}
        for tier in filled:
            if tier.role is None and (tier.name in parents or len(filled) == 1):
                tier.role = TEXT
    for tier in filled:
        # An independent tier of translations has the time spans of its speaker's text.
        texts = [other for other in filled if other.role == TEXT and other.spans]
        texts = [other for other in texts if other.speaker == tier.speaker] or texts
        if tier.role == TRANSLATION and not tier.parent and len(texts) == 1:
            tier.parent = texts[0].name
        if tier.spans and tier.parent in tiers:
            tier.parent_ids = _find_parents_by_time(tier, tiers[tier.parent])


def _find_parents_by_time(tier: _Tier, parent: _Tier) -> dict[str, str]:
    """Return the ID of the `parent` annotation that contains the middle of each of `tier`."""
    spans = sorted((*span, key) for key, span in parent.spans.items() if None not in span)
    starts = [span[0] or 0 for span in spans]
    parent_ids, parent_id = {}, None
    for key, (start, end) in tier.spans.items():
        if start is not None:  # An unaligned subdivision follows its sibling.
            time = start if end is None else (start + end) / 2
            index = bisect_right(starts, time) - 1
            parent_id = spans[index][2] if index >= 0 and time <= (spans[index][1] or 0) else None
        if parent_id:
            parent_ids[key] = parent_id
    return parent_ids


def _build_phrases(tiers: dict[str, _Tier]) -> Iterator[Unit]:
    """Yield each unit that has text, or else that has words."""
    units: dict[str, Unit] = {}
    start_times: dict[str, int] = defaultdict(int)
    phrases: dict[int, tuple[int, Unit]] = {}
    graph = {name: [tier.parent] * (tier.parent in tiers) for name, tier in tiers.items()}
    for tier in (tiers[str(name)] for name in TopologicalSorter(graph).static_order()):
        for key, value in tier.values.items():
            parent_id = tier.parent_ids.get(key, "")
            parent = units.get(parent_id)
            is_shared = tier.is_association or tier.role in (TRANSLATION, GLOSS, PART_OF_SPEECH)
            unit = units[key] = parent if parent and is_shared else Unit()
            start_times[key] = tier.spans.get(key, (0, 0))[0] or start_times[parent_id]
            if tier.role == TRANSLATION:
                previous = unit.translations.get(tier.translation_key, "")
                unit.translations[tier.translation_key] = f"{previous} {value}"
            elif tier.role == GLOSS:
                unit.gloss = unit.gloss or value
            elif tier.role == PART_OF_SPEECH:
                unit.part_of_speech = unit.part_of_speech or value
            elif tier.role in (TEXT, WORD, MORPHEME):
                unit.form = unit.form or value
                if parent and parent is not unit and tier.role != TEXT:
                    parent.children.append(unit)
                if tier.role == TEXT or (parent and parent is not unit and tier.role == WORD):
                    phrase = unit if tier.role == TEXT or not parent else parent
                    phrases.setdefault(id(phrase), (start_times[key], phrase))
    return (phrase for _, phrase in sorted(phrases.values(), key=lambda item: item[0]))
