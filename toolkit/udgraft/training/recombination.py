"""New training sentences from parsed ones, by substituting and deleting subtrees and words.

A substitute has the same relation and a similar context as the original, so the new sentence can
reuse the annotations of its parts. A word index refers to the
concatenated source sentences, and a head is a position in its sentence, with 0 for the root.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from random import Random
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from udgraft.parser.metadata import Labels
from udgraft.training.dataset import TARGET_COLUMNS
from udgraft.treebank.sentence import strip_subtype

Indices = NDArray[np.int64]

SUBTREE_PROBABILITY, DELETION_PROBABILITY, WORD_PROBABILITY = 0.08, 0.05, 0.1
MAX_SIZE_CLASS = 4  # Subtrees are grouped by the bit length of their size, up to this value.
OPTIONAL_RELATIONS = frozenset({
    "acl", "advcl", "advmod", "amod", "appos", "conj", "nmod", "nummod", "obl", "parataxis",
})  # fmt: skip
SUBSTITUTED_RELATIONS = OPTIONAL_RELATIONS | {"ccomp", "csubj", "iobj", "nsubj", "obj", "xcomp"}
SUBSTITUTED_TAGS = frozenset({"ADJ", "NOUN", "NUM", "PROPN", "VERB"})


class RecombinedSentence(NamedTuple):
    form_sources: Indices  # (words,) the source word that gives each word its form and tags
    arc_sources: Indices  # (words,) the source word that gives it its relation and heads
    heads: Indices  # (words, candidates)


class TreeRecombiner:
    def __init__(self, targets: Indices, labels: Labels, word_bounds: Indices, heads: Indices):
        """`targets` is (words, TARGET_COLUMNS), and `word_bounds` is (sentences + 1,).

        `heads` (words, candidates) has each word's head in its tree, followed by any alternatives.
        """
        self._word_bounds, self._heads = word_bounds, heads
        lengths = np.diff(word_bounds)
        self._max_length = lengths.max()
        self._positions = np.arange(len(heads)) + 1 - np.repeat(word_bounds[:-1], lengths)
        parents = np.where(heads[:, 0], np.arange(len(heads)) - self._positions + heads[:, 0], -1)
        self._spans = compute_subtree_spans(parents)

        columns = dict(zip(TARGET_COLUMNS, targets.T.tolist(), strict=True))
        tags = [labels["upos"][label] if label >= 0 else None for label in columns["upos"]]
        relations = [strip_subtype(labels["deprel"][label]) for label in columns["deprel"]]
        self._is_optional = [relation in OPTIONAL_RELATIONS for relation in relations]
        self._subtree_groups = _group_indices(
            (relation, word < parent, tags[parent], min(len(span).bit_length(), MAX_SIZE_CLASS))
            if span and relation in SUBSTITUTED_RELATIONS
            else None
            for word, (relation, parent, span) in enumerate(
                zip(relations, parents.tolist(), self._spans, strict=True)
            )
        )
        is_first = (self._positions == 1).tolist()  # A first word is usually capitalized.
        self._word_groups = _group_indices(
            key if key[0] in SUBSTITUTED_TAGS else None
            for key in zip(tags, columns["feats"], relations, is_first, strict=True)
        )

    def generate_sentence(self, index: int, generator: Random) -> RecombinedSentence:
        """Return a random variant of the source sentence at `index`."""
        start, end = self._word_bounds[index : index + 2].tolist()
        edits = self._sample_edits(range(start, end), generator)
        # Each new word's form source, arc source and part. Part 0 is the original sentence.
        words: list[tuple[int, int, int]] = []
        for part, (original, substitute) in enumerate(edits, 1):
            words += [(word, word, 0) for word in range(start, self._spans[original].start)]
            for word in () if substitute is None else self._spans[substitute]:
                words.append((word, original, 0) if word == substitute else (word, word, part))
            start = self._spans[original].stop
        words += [(word, word, 0) for word in range(start, end)]
        form_sources, arc_sources, parts = np.array(words).T

        new_positions = np.full((1 + len(edits), 1 + self._max_length), -1)
        new_positions[0, 0] = 0
        new_positions[parts, self._positions[arc_sources]] = np.arange(1, len(words) + 1)
        for part, (original, substitute) in enumerate(edits, 1):
            if substitute is not None:
                position = new_positions[0, self._positions[original]]
                new_positions[part, self._positions[substitute]] = position
        heads = new_positions[parts[:, None], self._heads[arc_sources]]
        heads = np.where(heads < 0, heads[:, :1], heads)  # The candidate is not in the sentence.

        for position, word in enumerate(form_sources.tolist()):
            if self._word_groups[word] and generator.random() < WORD_PROBABILITY:
                form_sources[position] = generator.choice(self._word_groups[word])
        return RecombinedSentence(form_sources, arc_sources, heads)

    def _sample_edits(self, words: range, generator: Random) -> list[tuple[int, int | None]]:
        """Return the roots of disjoint subtrees in order, each with its substitute or None."""
        edits: list[tuple[int, int | None]] = []
        free_start = words.start
        for word in words:
            if not (group := self._subtree_groups[word]) or self._spans[word].start < free_start:
                continue
            value = generator.random()
            if value < SUBTREE_PROBABILITY + DELETION_PROBABILITY * self._is_optional[word]:
                edits.append(
                    (word, generator.choice(group) if value < SUBTREE_PROBABILITY else None)
                )
                free_start = self._spans[word].stop
        return edits


def compute_subtree_spans(parents: Indices) -> list[range]:
    """Return each subtree's words, or an empty range if it has a gap. A root's parent is -1."""
    words = ancestors = np.arange(len(parents))
    starts, ends, sizes = words.copy(), words + 1, np.zeros_like(words)
    while len(words):
        np.minimum.at(starts, ancestors, words)
        np.maximum.at(ends, ancestors, words + 1)
        np.add.at(sizes, ancestors, 1)
        has_parent = parents[ancestors] >= 0
        words, ancestors = words[has_parent], parents[ancestors[has_parent]]
    ends = np.where(ends - starts == sizes, ends, starts)
    return [*map(range, starts.tolist(), ends.tolist(), strict=True)]


def _group_indices(keys: Iterable[Hashable]) -> list[Sequence[int]]:
    """Return, for each of the `keys`, the indices of all equal keys. A None key gets none."""
    groups: defaultdict[Hashable, list[int]] = defaultdict(list)
    members: list[Sequence[int]] = []
    for index, key in enumerate(keys):
        members.append(groups[key])
        if key is not None:
            groups[key].append(index)
    return members
