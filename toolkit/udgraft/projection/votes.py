"""Projection by weighted votes of parsed translations on arcs, tags and relations.

The votes follow Agić et al. (2016), and `VotingProjector` follows Aquino and de Leon.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Self

import numpy as np
from numpy.typing import NDArray

from udgraft.parser.predictor import ParseResult
from udgraft.projection.alignment import AlignmentMatrix
from udgraft.treebank.annotation import (
    UNKNOWN_TAG,
    UNSPECIFIED_RELATION,
    get_confidence,
    mark_synthetic,
    set_tree,
)
from udgraft.treebank.labels import TAG_ORDER, encode_one_hot, find_non_ud_relations, is_ud_relation
from udgraft.treebank.sentence import BLANK, Sentence, strip_subtype
from udgraft.trees.decode import decode

Weights = NDArray[np.float32]

PROXIMITY_WEIGHT = 1e-3  # Only breaks ties: a word with no votes attaches to an adjacent word.


@dataclass
class Translation:
    """A parsed translation of a target sentence, and its alignment to that sentence."""

    sentence: Sentence
    alignment: AlignmentMatrix
    arc_probabilities: Weights  # (source words, 1 + source words), with the root in column 0
    tag_probabilities: Weights  # (source words, TAG_ORDER)

    @classmethod
    def from_parse_result(cls, result: ParseResult, alignment: AlignmentMatrix) -> Self:
        return cls(result.sentence, alignment, np.exp(result.arc_scores), result.tag_probabilities)

    @classmethod
    def from_tree(cls, sentence: Sentence, alignment: AlignmentMatrix) -> Self:
        """Return a translation whose arc probabilities are the words' `Confidence`, or else 1."""
        words = sentence.words
        arcs = np.zeros((len(words), 1 + len(words)), np.float32)
        for row, word in zip(arcs, words, strict=True):
            row[word.head] = get_confidence(word)
        return cls(sentence, alignment, arcs, encode_one_hot([w.upos for w in words], TAG_ORDER))

    @cached_property
    def node_alignment(self) -> AlignmentMatrix:
        """The (1 + words, 1 + source words) alignment, with the two root nodes at index 0."""
        nodes = np.zeros((1 + len(self.alignment), 1 + self.alignment.shape[1]), np.float32)
        nodes[0, 0], nodes[1:, 1:] = 1, self.alignment
        return nodes


def compute_arc_votes(translations: Sequence[Translation]) -> Weights:
    """Return (words, 1 + words) votes: source arc probabilities times both ends' alignment."""
    votes = [t.alignment @ t.arc_probabilities @ t.node_alignment.T for t in translations]
    for matrix in votes:
        np.fill_diagonal(matrix[:, 1:], 0)
    return _average_votes(votes)


def compute_tag_votes(translations: Sequence[Translation]) -> Weights:
    """Return (words, TAG_ORDER) votes: source tag probabilities times the alignment."""
    return _average_votes([t.alignment @ t.tag_probabilities for t in translations])


def compute_relation_votes(
    translations: Sequence[Translation], heads: NDArray[np.integer], relations: Sequence[str]
) -> Weights:
    """Return (words, relations) votes from the source arcs that project onto the arcs to `heads`.

    A UD relation votes without its subtype, and any other relation votes as it is written.
    """
    votes = []
    for translation in translations:
        labels = [_get_voted_label(word.deprel) for word in translation.sentence.words]
        head_support = translation.node_alignment[heads] @ translation.arc_probabilities.T
        votes.append((translation.alignment * head_support) @ encode_one_hot(labels, relations))
    return _average_votes(votes)


@lru_cache(maxsize=1024)
def _get_voted_label(relation: str) -> str:
    return strip_subtype(relation) if is_ud_relation(relation) else relation


def _average_votes(votes: Sequence[Weights]) -> Weights:
    """Return the mean of `votes`, with each word's row scaled down to a sum of at most 1."""
    total = sum(votes[1:], start=votes[0]).astype(np.float32, copy=False)
    return np.divide(total, np.maximum(total.sum(axis=1, keepdims=True), len(votes)))


class DelexicalizedLabeller:
    """Predicts the most frequent relation for the tags of a word and its head.

    This equals the paper's random forest, which has only these two features. Subtypes are removed
    only if all relations are UD's: in SUD, `comp:aux` and `comp:obj` are different relations.
    """

    def __init__(self, trees: Iterable[Sentence]):
        arcs = [
            (word, words[word.head - 1])
            for words in (tree.words for tree in trees)
            for word in words
            if word.head and word.deprel != BLANK
        ]
        keeps_subtypes = bool(find_non_ud_relations(word.deprel for word, _ in arcs))
        self._counts: dict[tuple[str, ...], Counter[str]] = defaultdict(Counter)
        for word, head in arcs:
            relation = word.deprel if keeps_subtypes else strip_subtype(word.deprel)
            self._counts[word.upos, head.upos][relation] += 1
            self._counts[word.upos,][relation] += 1

    def predict_relation(self, tag: str, head_tag: str) -> tuple[str, float]:
        """Return a relation and its relative frequency. An unseen pair backs off to `tag`."""
        counts = self._counts.get((tag, head_tag)) or self._counts.get((tag,))
        if not counts:
            return UNSPECIFIED_RELATION, 0.0
        relation, count = counts.most_common(1)[0]
        return relation, count / counts.total()


class VotingProjector:
    """Projects trees without a teacher. An unaligned word gets its form's tag across `corpus`."""

    def __init__(
        self,
        corpus: Iterable[tuple[Sentence, Sequence[Translation]]],
        labeller: DelexicalizedLabeller,
    ):
        self._labeller = labeller
        self._lexicon: dict[str, Weights] = defaultdict(lambda: np.zeros(len(TAG_ORDER), "f"))
        for sentence, translations in corpus:
            for form, votes in zip(sentence.forms, compute_tag_votes(translations), strict=True):
                self._lexicon[form.casefold()] += votes

    def project_tree(self, sentence: Sentence, translations: Sequence[Translation]) -> Sentence:
        """Set the tags and the spanning tree with the most votes in `sentence`, and return it."""
        words = sentence.words
        for word, word_votes in zip(words, compute_tag_votes(translations), strict=True):
            votes = word_votes if word_votes.any() else self._lexicon[word.form.casefold()]
            word.upos = TAG_ORDER[votes.argmax()] if votes.any() else UNKNOWN_TAG

        arc_votes, nodes = compute_arc_votes(translations), np.arange(1 + len(words))
        proximity = PROXIMITY_WEIGHT / (1 + np.abs(nodes[1:, None] - nodes))
        heads = decode(arc_votes + proximity, "mst").tolist()
        predictions = [
            self._labeller.predict_relation(word.upos, words[head - 1].upos) if head else (BLANK, 1)
            for word, head in zip(words, heads, strict=True)
        ]
        relations, probabilities = zip(*predictions, strict=True)
        set_tree(sentence, heads, relations)
        # An arc's vote is the product of two strongly correlated scores, hence the square root.
        mark_synthetic(sentence, "vote", np.sqrt(arc_votes[nodes[:-1], heads]) * probabilities)
        return sentence
