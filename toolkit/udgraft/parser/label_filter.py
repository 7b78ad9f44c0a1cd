"""Restriction of predicted labels to a language's inventory, cached by word type."""

from collections.abc import Sequence
from functools import cache, lru_cache
from unicodedata import normalize

import numpy as np
from numpy.typing import NDArray

from udgraft.parser.inventory import (
    ANY_TAG,
    LabelInventory,
    get_word_key,
    lowercase_lemma,
    split_features,
)
from udgraft.parser.lemmas import apply_edit_script
from udgraft.treebank.guidelines import OUTER_SUBJECT_FLAGS
from udgraft.treebank.labels import TAG_ORDER
from udgraft.treebank.sentence import BLANK, Row, strip_subtype

# The factor by which a word list raises the odds of the tags that it gives a word.
HINT_WEIGHT = 20.0
# Added to a listed tag's probability, which is 0 if the model never saw that tag.
MIN_TAG_PROBABILITY = 1e-6
CACHE_SIZE = 2**17


class LabelFilter:
    def __init__(self, inventory: LabelInventory):
        self._inventory = inventory
        self._scripts = {*(inventory.lemma_scripts or ())}
        self._filter_features_cached = cache(self._filter_features)
        self._filter_relation_cached = cache(self._filter_relation)
        self._select_lemma_cached = lru_cache(CACHE_SIZE)(self._select_lemma)
        self._get_weight_row_cached = lru_cache(CACHE_SIZE)(self._get_weight_row)
        # Row 0 is for the words that no list has.
        weights = [np.ones(len(TAG_ORDER))]
        self._rows_by_word: dict[str, int] = {}
        for tags_by_word, other_weight in (
            (inventory.tag_hints, 1 / HINT_WEIGHT),
            (inventory.fixed_tags, 0),
        ):
            for word, tags in tags_by_word.items():
                self._rows_by_word[word] = len(weights)
                weights.append(np.array([tag in tags or other_weight for tag in TAG_ORDER], float))
        self._tag_weights = np.array(weights, np.float32)  # (rows, TAG_ORDER)

    def retag_words(
        self, words: Sequence[Row], probabilities: NDArray[np.float32]
    ) -> NDArray[np.float32]:
        """Apply the fixed tags and hints to `words`, and to their (words, TAG_ORDER) scores.

        Return the new probabilities. A retagged word loses its features.
        """
        if not self._rows_by_word:
            return probabilities
        rows = np.array([self._get_weight_row_cached(word.form) for word in words])
        weighted = (probabilities + MIN_TAG_PROBABILITY) * self._tag_weights[rows]
        tag_ids = weighted.argmax(1)
        for index in np.flatnonzero(rows).tolist():
            if (word := words[index]).upos != (tag := TAG_ORDER[tag_ids[index]]):
                word.upos, word.feats = tag, BLANK
        return np.where(rows[:, None], weighted / weighted.sum(1, keepdims=True), probabilities)

    def restrict_words(self, words: Sequence[Row], scripts: NDArray[np.object_]) -> None:
        """Remove unsupported features, and select lemmas by (words, candidates) edit `scripts`."""
        for word in words if self._inventory.features is not None else ():
            word.feats = self._filter_features_cached(word.upos, word.feats)
        if self._inventory.lemma_scripts is not None and scripts.size:
            for word, candidates in zip(words, scripts.tolist(), strict=True):
                word.lemma = self._select_lemma_cached(word.form, word.upos == "PROPN", *candidates)

    def restrict_relations(self, relations: list[str]) -> list[str]:
        return [*map(self._filter_relation_cached, relations)]

    def _get_weight_row(self, form: str) -> int:
        return self._rows_by_word.get(get_word_key(form), 0)

    def _filter_features(self, tag: str, feats: str) -> str:
        by_tag = self._inventory.features or {}
        allowed = {*by_tag.get(tag, ()), *by_tag.get(ANY_TAG, ())}
        features = [
            feature
            for feature in feats.split("|")
            if feature.partition("=")[0] in allowed or allowed.issuperset(split_features(feature))
        ]
        return "|".join(features) or BLANK

    def _filter_relation(self, relation: str) -> str:
        subtypes = self._inventory.subtypes
        is_allowed = subtypes is None or relation in subtypes or relation in OUTER_SUBJECT_FLAGS
        return relation if is_allowed else strip_subtype(relation)

    def _select_lemma(self, form: str, is_name: bool, *scripts: str) -> str:
        """Return a supported lemma, or else `form`, in lower case unless `is_name`."""
        lowercase = lowercase_lemma(form)
        form = normalize("NFC", form) if is_name else lowercase  # Both have the same length.
        for script in scripts:
            if not (lemma := apply_edit_script(script, form)):
                continue
            if script in self._scripts:
                return lemma
            if (lemma := lowercase_lemma(lemma)) == lowercase:
                break
            end = _count_shared_prefix(lowercase, lemma)
            if end > 1 and lemma[end:] in self._inventory.suffix_rules.get(lowercase[end:], ()):
                return normalize("NFC", form[:end] + lemma[end:])
            start = -_count_shared_prefix(lowercase[::-1], lemma[::-1])
            if start < -1 and lemma[:start] in self._inventory.prefix_rules.get(
                lowercase[:start], ()
            ):
                return normalize("NFC", lemma[:start] + form[start:])
        return form


def group_word_indices(
    filters: Sequence[LabelFilter | None], word_counts: NDArray[np.integer]
) -> dict[LabelFilter, NDArray[np.intp]]:
    """Return the indices of each filter's words, given each sentence's filter and word count."""
    return {
        label_filter: np.flatnonzero(np.repeat([f is label_filter for f in filters], word_counts))
        for label_filter in filter(None, {*filters})
    }


def _count_shared_prefix(first: str, second: str) -> int:
    differences = (i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))
