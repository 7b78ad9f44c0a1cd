"""Labelling the arcs of many trees at once, optionally under UD's constraints."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from udgraft.kernels import compile_kernel
from udgraft.parser.batching import select_batch_size, start_host_copy
from udgraft.parser.collation import move_batch, pin_batch
from udgraft.parser.model import ParserModel
from udgraft.runs.defaults import Decoder
from udgraft.treebank import guidelines
from udgraft.treebank.annotation import UNSPECIFIED_RELATION
from udgraft.treebank.labels import RELATION_ORDER, RELATIONS, TAG_ORDER, UPOS_TAGS
from udgraft.treebank.sentence import BLANK, ROOT_RELATION, Row, has_no_space_after, strip_subtype
from udgraft.trees.constraints import decode_constrained
from udgraft.trees.decode import ArcScores

Indices = NDArray[np.integer]

# On a CPU, the scorer's intermediate values for a block of arcs should stay in the cache.
CPU_BLOCK_BYTES, MIN_BLOCK_SIZE = 2**23, 128


class RelationFeatures(NamedTuple):
    """The relation scorer's input for a chunk of sentences, on the model's device."""

    dependents: Tensor  # (words, features)
    heads: Tensor  # (nodes, features): for each sentence the root, the words, and any padding


class RelationScores(NamedTuple):
    """(words, relations) arrays over `RELATION_ORDER`, followed by any non-UD relations."""

    probabilities: NDArray[np.float32]  # summed over subtypes, on which treebanks disagree
    label_ids: NDArray[np.int32]  # the most probable subtype, or -1 if the model has none

    def add_biases(self, biases: NDArray[np.float32]) -> RelationScores:
        """Return the scores with (words, RELATION_ORDER) log-scores `biases` added."""
        padding = (0, 0), (0, self.probabilities.shape[1] - len(RELATION_ORDER))
        logits = compute_logarithms(self.probabilities) + np.pad(biases, padding)
        weights = np.exp(logits - logits.max(1, keepdims=True))
        weights /= weights.sum(1, keepdims=True)
        return self._replace(probabilities=weights)


class RelationPredictions(NamedTuple):
    labels: list[str]
    probabilities: NDArray[np.float32]  # (words,) P(relation | head)


class RelationLabeller:
    """Selects a DEPREL for each arc from the logits of `model`'s relation scorer."""

    def __init__(self, model: ParserModel):
        self._model, labels = model, model.labels["deprel"]
        relations = [*map(strip_subtype, labels)]
        order = [*RELATION_ORDER, *sorted({*relations} - RELATIONS)]
        self.has_ud_labels = {*relations} <= RELATIONS and {*model.labels["upos"]} <= UPOS_TAGS
        self._relation_count = len(order)
        self._relation_ids = np.array([*map(order.index, relations)], np.int32)
        self._labels = np.array([*labels, UNSPECIFIED_RELATION], object)
        self._flags = np.array([guidelines.OUTER_SUBJECT_FLAGS.get(x, 0) for x in self._labels])
        is_root = [relation == ROOT_RELATION for relation in relations]
        self._is_root = torch.tensor(is_root, dtype=torch.bool, device=model.device)
        # The scorer allocates (arcs, labels, features), so the number of arcs in a call is bounded.
        arc_bytes = 8 * (1 + len(labels)) * (1 + model.settings.relation_size)
        self._block_size = select_batch_size(model.device, arc_bytes)
        if model.device.type == "cpu":
            self._block_size = min(
                self._block_size, max(CPU_BLOCK_BYTES // arc_bytes, MIN_BLOCK_SIZE)
            )

    @torch.inference_mode()
    def start_scoring(
        self, features: RelationFeatures, dependent_indices: Indices, head_indices: Indices
    ) -> Callable[[], RelationScores]:
        """Queue the scoring of arcs between rows of `features`, and return a function to wait."""
        model, indices = self._model, torch.from_numpy(np.stack([dependent_indices, head_indices]))
        indices = move_batch(pin_batch(indices, model.device), model.device)
        logits = [
            model.heads.relations(
                features.dependents.index_select(0, dependents),
                features.heads.index_select(0, heads),
                model.encoder.precision,
            )
            for dependents, heads in indices.split(self._block_size, dim=1)
        ]
        probabilities = torch.cat(logits).masked_fill_(self._is_root, -torch.inf).softmax(1)
        wait_for_array = start_host_copy(probabilities)
        return lambda: RelationScores(
            *_sum_subtypes(wait_for_array(), self._relation_ids, self._relation_count)
        )

    def select_labels(
        self, scores: RelationScores, heads: Indices, relation_ids: Indices | None = None
    ) -> RelationPredictions:
        """Return the best subtype of each of `relation_ids`, by default of the best relation."""
        relation_ids = scores.probabilities.argmax(1) if relation_ids is None else relation_ids
        cells = np.arange(len(heads)), relation_ids
        labels = self._labels[scores.label_ids[cells]].tolist()
        return RelationPredictions(labels, np.where(heads == 0, 1, scores.probabilities[cells]))

    def apply_constraints(
        self,
        words: Sequence[Row],
        arcs: ArcScores,
        heads: Indices,
        scores: RelationScores,
        tag_scores: NDArray[np.float32],
        decoder: Decoder,
    ) -> tuple[Indices, RelationPredictions]:
        """Return heads and relations that obey UD's guidelines, and retag `words` to match them.

        This requires `has_ud_labels`. `heads` (words,) are the best under `arcs`, and `tag_scores`
        (words, TAG_ORDER) are log-scores. A retagged word loses its features.
        """
        trees = np.asarray(guidelines.encode_words(words))
        trees[:, guidelines.HEAD] = heads - 1
        flags = trees[:, guidelines.FLAGS]
        for label in guidelines.OUTER_SUBJECT_FLAGS:
            flags |= self._flags[scores.label_ids[:, RELATION_ORDER.index(strip_subtype(label))]]
        if (flags & guidelines.TYPO).any():  # Otherwise no word can head a goeswith.
            flags |= guidelines.NO_SPACE_AFTER * np.array([*map(has_no_space_after, words)])
        relation_scores = compute_logarithms(scores.probabilities)
        result = decode_constrained(trees, arcs, relation_scores, tag_scores, decoder)
        tag_ids, relation_ids = result[:, guidelines.TAG], result[:, guidelines.RELATION]
        for index in np.flatnonzero(tag_ids != trees[:, guidelines.TAG]).tolist():
            words[index].upos, words[index].feats = TAG_ORDER[tag_ids[index]], BLANK
        for index in np.flatnonzero(relation_ids == guidelines.GOESWITH).tolist():
            words[index].lemma = words[index].feats = BLANK
        heads = result[:, guidelines.HEAD] + 1
        return heads, self.select_labels(scores, heads, relation_ids)


def compute_logarithms(probabilities: NDArray[np.float32]) -> NDArray[np.float32]:
    """Return the logarithms of `probabilities`, with no warning for a zero."""
    with np.errstate(divide="ignore"):
        return np.log(probabilities)


@compile_kernel()
def _sum_subtypes(
    probabilities: NDArray[np.float32], relation_ids: NDArray[np.int32], relation_count: int
) -> tuple[NDArray[np.float32], NDArray[np.int32]]:
    """Return the fields of `RelationScores` for (words, labels) `probabilities`."""
    totals = np.zeros((len(probabilities), relation_count), np.float32)
    label_ids = np.full(totals.shape, -1, np.int32)
    for word in range(len(probabilities)):
        for label in range(len(relation_ids)):
            relation, probability = relation_ids[label], probabilities[word, label]
            totals[word, relation] += probability
            best_label = label_ids[word, relation]
            if best_label < 0 or probability > probabilities[word, best_label]:
                label_ids[word, relation] = label
    return totals, label_ids
