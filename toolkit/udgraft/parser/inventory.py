"""A language's label inventory: the labels that a parser may give its words."""

import re
import tomllib
from collections import defaultdict
from collections.abc import Iterable, Mapping
from itertools import chain
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from udgraft.errors import InputError
from udgraft.io.files import read_text, write_json
from udgraft.io.versioning import read_versioned_json
from udgraft.parser.lemmas import apply_edit_script, compute_edit_script
from udgraft.parser.metadata import INVENTORIES_FILE, read_model_metadata
from udgraft.parser.tokenization import get_lexicon_keys
from udgraft.treebank.labels import RELATIONS, parse_features, parse_upos
from udgraft.treebank.sentence import BLANK, Sentence, strip_subtype

FORMAT_VERSION = 1
ANY_TAG = "*"

_IDENTITY_SCRIPT = compute_edit_script("a", "a")
_EXAMPLES = {"features": '["Number=Sing,Plur", "Tense"]', "subtypes": '["nmod:poss"]'}

ListsByKey = dict[str, list[str]]


class LabelInventory(BaseModel, frozen=True, extra="forbid"):
    """None allows every label of a type. Each word is in the spelling of `get_word_key`."""

    features: ListsByKey | None = None  # `Name=Value` or `Name`, by UPOS or `ANY_TAG`
    subtypes: list[str] | None = None  # as in `nmod:poss`
    lemma_scripts: list[str] | None = None  # the edit scripts that may apply to any word
    # The replacements that any other script may make, by the old affix in lower case.
    suffix_rules: ListsByKey = {}
    prefix_rules: ListsByKey = {}
    fixed_tags: ListsByKey = {}  # by word: its only possible tags
    tag_hints: ListsByKey = {}  # by word: the tags that a word list gives it


class _InventoryFile(BaseModel):
    format: int
    languages: dict[str, LabelInventory]


def load_inventories(path: Path) -> dict[str, LabelInventory]:
    """Return the inventories that `save_inventories` wrote, by language code."""
    return read_versioned_json(path, _InventoryFile, "label inventory", FORMAT_VERSION).languages


def load_model_inventories(model_directory: Path) -> dict[str, LabelInventory]:
    has_file = INVENTORIES_FILE in read_model_metadata(model_directory).checksums
    return load_inventories(model_directory / INVENTORIES_FILE) if has_file else {}


def save_inventories(path: Path, inventories: Mapping[str, LabelInventory]) -> None:
    write_json(path, _InventoryFile(format=FORMAT_VERSION, languages={**inventories}).model_dump())


def get_word_key(form: str) -> str:
    return get_lexicon_keys(form)[0]


def lowercase_lemma(form: str) -> str:
    """Return `form` in NFC and lower case, by the edit script that changes nothing else."""
    return apply_edit_script(_IDENTITY_SCRIPT, form) or form


def split_features(feats: str) -> list[str]:
    """Return one `Name=Value` for each value in `feats`, such as `Case=Acc,Dat|Number=Sing`."""
    pairs = (feature.partition("=") for feature in feats.split("|") if feature != BLANK)
    return [f"{name}={value}" for name, _, values in pairs for value in values.split(",")]


def group_values(
    pairs: Iterable[tuple[str, str]], initial: Mapping[str, list[str]] = {}
) -> ListsByKey:
    """Return `initial` with the (key, value) `pairs` added, all sorted and without duplicates."""
    groups = defaultdict(set, {key: {*values} for key, values in initial.items()})
    for key, value in pairs:
        groups[key].add(value)
    return {key: sorted(groups[key]) for key in sorted(groups)}


def extend_inventory(inventory: LabelInventory, gold: Iterable[Sentence]) -> LabelInventory:
    """Return `inventory` with the features, subtypes and lemma rules of `gold` added.

    A word with fixed tags also gets the tags that it has in `gold`.
    """
    words = [word for sentence in gold for word in sentence.words]
    tags = ((get_word_key(word.form), word.upos) for word in words if word.upos != BLANK)
    fixed_tags = (pair for pair in tags if pair[0] in inventory.fixed_tags)
    changes: dict[str, Any] = {"fixed_tags": group_values(fixed_tags, inventory.fixed_tags)}
    if inventory.features is not None:
        features = ((word.upos, each) for word in words for each in split_features(word.feats))
        changes["features"] = group_values(features, inventory.features)
    if inventory.subtypes is not None:
        subtypes = {word.deprel for word in words if ":" in word.deprel}
        changes["subtypes"] = sorted(subtypes.union(inventory.subtypes))
    if inventory.lemma_scripts is not None:
        scripts = {compute_edit_script(w.form, w.lemma) for w in words if w.lemma != BLANK}
        changes["lemma_scripts"] = sorted(scripts.union(inventory.lemma_scripts))
    return inventory.model_copy(update=changes)


def add_tag_hints(inventory: LabelInventory, entries: Iterable[tuple[str, str]]) -> LabelInventory:
    """Return `inventory` with the (form, UPOS) `entries` as soft evidence for the tagger."""
    pairs = ((get_word_key(form), tag) for form, tag in entries)
    return inventory.model_copy(update={"tag_hints": group_values(pairs, inventory.tag_hints)})


def apply_label_file(inventory: LabelInventory, path: Path) -> LabelInventory:
    """Return `inventory` with its lists replaced by those in the user's TOML file `path`."""
    text = read_text(path)
    try:
        document = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        message = f"not valid TOML: {error}; put each item in straight double quotes"
        raise InputError(message, path) from error

    def create_error(message: str, pattern: str) -> InputError:
        lines = enumerate(text.split("\n"), 1)
        matches = (n for n, line in lines if re.search(pattern, line.partition("#")[0]))
        return InputError(message, path, next(matches, None))

    def parse_list(key: str, items: Any, example: str) -> list[str]:
        pattern = rf"(?<!\w){re.escape(key)}\W*="
        if not (isinstance(items, list) and all(isinstance(item, str) for item in items)):
            raise create_error(f"{key} must be a list, as in {key} = {example}", pattern)
        parsed = []
        for item in items:
            try:
                parsed += _parse_item(key, item.strip())
            except ValueError as error:
                pattern = f"[\"']{re.escape(item)}[\"']" if key in _EXAMPLES else pattern
                raise create_error(str(error), pattern) from error
        return sorted({*parsed})

    tags = document.pop("tags", {})
    if not isinstance(tags, dict):
        raise create_error('tags must be a line [tags], then lines like PRON = ["mi"]', "tags")
    if misplaced := sorted((document.keys() - _EXAMPLES) | (tags.keys() & _EXAMPLES)):
        message = "expected features and subtypes first, and then [tags] and a list for each UPOS"
        raise create_error(f"{misplaced[0]} is invalid here: {message}", re.escape(misplaced[0]))
    changes: dict[str, Any] = {k: parse_list(k, v, _EXAMPLES[k]) for k, v in document.items()}
    if "features" in changes:
        changes["features"] = {ANY_TAG: changes["features"]}
    pairs = ([(word, k.upper()) for word in parse_list(k, v, '["mi"]')] for k, v in tags.items())
    changes["fixed_tags"] = inventory.fixed_tags | group_values(chain.from_iterable(pairs))
    return inventory.model_copy(update=changes)


def _parse_item(key: str, item: str) -> list[str]:
    """Return the inventory's entries for an `item` of the list `key`, or raise `ValueError`."""
    if key == "features":
        features = split_features("".join(item.split())) if "=" in item else [item]
        try:
            for feature in features:
                parse_features([feature if "=" in feature else f"{feature}=Yes"])
        except ValueError:
            raise ValueError(f"{item!r} is not a feature like Tense or Number=Sing,Plur") from None
        return features
    if key == "subtypes":
        if not (re.fullmatch("[a-z]+:[a-z]+", item) and strip_subtype(item) in RELATIONS):
            raise ValueError(f"{item!r} is not a UD relation with a subtype, like nmod:poss")
        return [item]
    parse_upos(key)
    if "," in item.strip(","):
        raise ValueError(f"{item!r} has a comma; put each word in its own quotes")
    return [get_word_key(item)]
