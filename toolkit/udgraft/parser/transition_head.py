"""The head of a transition-based parser: it scores transitions and decodes greedily."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from udgraft.parser.collation import move_batch
from udgraft.parser.heads import SentenceDropout
from udgraft.trees.transitions import (
    LEFT,
    RIGHT,
    TRANSITIONS,
    DecisionBatch,
    IntegerArray,
    Oracle,
    TransitionSystem,
    projectivize_tree,
    run_transition_system,
)

# The features of a configuration's three words are summed. Those of the two words that an arc
# would join are also multiplied, as in a biaffine scorer, which models agreement between them.
_ADDITIVE_SLOTS, _MULTIPLICATIVE_SLOTS = 3, 2
_SLOT_COUNT = _ADDITIVE_SLOTS + _MULTIPLICATIVE_SLOTS


class OracleBatch(NamedTuple):
    """The configurations on the oracle's path through a batch, and the gold transition in each."""

    # (configurations, 1 + slots + transitions): sentence index, word indices and legality flags
    configurations: Tensor
    transitions: Tensor  # (configurations,)


class TransitionScorer(nn.Module):
    def __init__(self, system: TransitionSystem, input_size: int, hidden_size: int):
        super().__init__()
        self.system: TransitionSystem = system
        self.projection = nn.Linear(input_size, _SLOT_COUNT * hidden_size)
        self.dropout = SentenceDropout(0.0)
        self.output = nn.Linear(2 * hidden_size, len(TRANSITIONS))

    def forward(self, nodes: Tensor) -> Tensor:
        """Project (sentences, 1 + words, input size) to (sentences, 1 + words, slots, size)."""
        return self.dropout(self.projection(nodes)).unflatten(2, (_SLOT_COUNT, -1))

    def collate_oracle(self, trees: Sequence[IntegerArray]) -> OracleBatch | None:
        """Run the oracle on the `trees` that have no negative head. Return None if all have one."""
        complete_indices = np.flatnonzero([(heads >= 0).all() for heads in trees])
        if not len(complete_indices):
            return None
        projective_trees = [projectivize_tree(trees[i]) for i in complete_indices.tolist()]
        oracle = Oracle(self.system, projective_trees)
        run_transition_system(self.system, [*map(len, projective_trees)], oracle)
        tree_indices, *fields = map(np.concatenate, zip(*oracle.decisions, strict=True))
        configurations = _encode_decisions(DecisionBatch(complete_indices[tree_indices], *fields))
        return OracleBatch(configurations, torch.from_numpy(np.concatenate(oracle.transitions)))

    def compute_loss(self, features: Tensor, oracle: OracleBatch | None) -> Tensor:
        """Return the negative log-likelihood, summed over the transitions in `oracle`."""
        if oracle is None:
            return features.new_zeros(())
        scores = self._score_transitions(features, oracle.configurations)
        return functional.nll_loss(scores, oracle.transitions, reduction="sum")

    def score_decoded_arcs(self, features: Tensor, lengths: list[int]) -> Tensor:
        """Decode greedily, and return (words, 1 + max words) arc log-scores.

        An arc of a decoded tree has the score of its transition, and every other arc has -inf.
        """
        head_scores = np.zeros(features.shape[:2], np.float32)

        def select_transitions(decisions: DecisionBatch) -> IntegerArray:
            configurations = move_batch(_encode_decisions(decisions), features.device)
            scores = self._score_transitions(features, configurations).cpu().numpy()
            best = np.where(decisions.is_legal, np.nan_to_num(scores), -np.inf).argmax(axis=1)
            for slot, transition in enumerate((LEFT, RIGHT)):
                rows = best == transition
                dependents = decisions.sentence_indices[rows], decisions.word_indices[rows, slot]
                head_scores[dependents] = np.nan_to_num(scores[rows, transition])
            return best

        heads = np.concatenate(run_transition_system(self.system, lengths, select_transitions))
        is_word = np.arange(max(lengths)) < np.array(lengths)[:, None]
        arc_scores = np.full((len(heads), features.shape[1]), -np.inf, np.float32)
        arc_scores[np.arange(len(heads)), heads] = head_scores[:, 1:][is_word]
        return move_batch(torch.from_numpy(arc_scores), features.device)

    def _score_transitions(self, features: Tensor, configurations: Tensor) -> Tensor:
        """Return (configurations, transitions) log-probabilities."""
        sentences, words, is_legal = configurations.tensor_split([1, 1 + _SLOT_COUNT], dim=1)
        slots = torch.arange(_SLOT_COUNT, device=features.device)
        summands, factors = features[sentences, words, slots].split(_ADDITIVE_SLOTS, dim=1)
        left, right = functional.elu(factors).unbind(1)
        scores = self.output(torch.cat([functional.elu(summands.sum(1)), left * right], dim=1))
        return scores.masked_fill(is_legal == 0, -torch.inf).log_softmax(1)


def _encode_decisions(decisions: DecisionBatch) -> Tensor:
    """Return `decisions` as one tensor, in the layout of `OracleBatch.configurations`."""
    sentences, words, is_legal = decisions
    columns = [sentences, words, words[:, :_MULTIPLICATIVE_SLOTS], is_legal]
    return torch.from_numpy(np.column_stack(columns))
