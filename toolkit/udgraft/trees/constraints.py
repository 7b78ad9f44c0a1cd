"""Constrained decoding: a local search for the best tree that obeys UD's guidelines.

It starts from the best tree, in which each word has the compatible relation and tag of the highest
joint probability. Each violation is removed by the change of one relation or one head that loses
the least score. A replaced value is never selected again, so the search terminates. A reattached
word keeps the relation scores of its previous arc.
"""

import numpy as np
from numba.extending import register_jitable
from numpy.typing import NDArray

from udgraft.kernels import compile_kernel
from udgraft.runs.defaults import Decoder
from udgraft.treebank.annotation import UNSPECIFIED_RELATION
from udgraft.treebank.guidelines import (
    ALLOWED_TAG_SETS,
    EXTERNAL_TAG,
    FLAGS,
    HEAD,
    NEGATIVE,
    OTHER_TAG,
    POSSESSIVE,
    RELATION,
    ROOT,
    RULE_FUNCTIONS,
    TAG,
    TYPO,
    UNIQUENESS_RULE,
    find_violations,
    get_argument_type,
    is_ancestor,
)
from udgraft.treebank.labels import RELATION_ORDER
from udgraft.trees.decode import ArcScores

for rule_function in RULE_FUNCTIONS:
    register_jitable(rule_function)

Tree = NDArray[np.int64]
Scores = NDArray[np.float32]

# The cost, in nats, of each violation that a change leaves or creates.
VIOLATION_COST = 3.0

_UNSPECIFIED = RELATION_ORDER.index(UNSPECIFIED_RELATION)
_MIN_UNSPECIFIED_SCORE = -30.0  # `dep` satisfies most rules, so even a model without it may use it.
_FEATURE_FLAGS = NEGATIVE | POSSESSIVE | TYPO


def decode_constrained(
    trees: Tree, arcs: ArcScores, relation_scores: Scores, tag_scores: Scores, decoder: Decoder
) -> Tree:
    """Return a copy of `trees` with the relations selected, and with no avoidable violation.

    `trees` (words, FIELD_COUNT) has the best heads of the sentences of `arcs`, and each word's
    tag and features, which it loses if it is retagged. `relation_scores` (words, RELATION_ORDER)
    and `tag_scores` (words, TAG_ORDER) are log-scores. A value that scores -inf is not selected.
    With the `decoder` "eisner", a projective tree stays projective.
    """
    result, joint_scores = trees.copy(), np.array(relation_scores, np.float32, order="C")
    joint_scores[:, _UNSPECIFIED] = np.fmax(joint_scores[:, _UNSPECIFIED], _MIN_UNSPECIFIED_SCORE)
    tag_ids = _select_labels(result, trees, joint_scores, np.ascontiguousarray(tag_scores, "f"))
    is_projective = decoder == "eisner"
    values = arcs.values.astype(np.float32)
    _repair_trees(result, trees, values, arcs.word_offsets, joint_scores, tag_ids, is_projective)
    return result


@compile_kernel()
def _select_labels(trees: Tree, inputs: Tree, scores: Scores, tag_scores: Scores) -> Tree:
    """Add the score of each relation's best tag to `scores`, and label `trees` with the best pair.

    Return the (words, relations) IDs of those tags.
    """
    tag_ids = np.empty(scores.shape, np.int64)
    for word in range(len(trees)):
        own_tag, best_relation = inputs[word, TAG], _UNSPECIFIED
        own_score = 0.0 if own_tag == OTHER_TAG else tag_scores[word, own_tag]
        top_score = -np.inf
        for tag in range(OTHER_TAG if own_tag != OTHER_TAG else 0):
            top_score = max(top_score, tag_scores[word, tag])
        for relation in range(scores.shape[1]):
            allowed, best_tag, best_score = ALLOWED_TAG_SETS[relation], own_tag, -np.inf
            if allowed >> inputs[word, EXTERNAL_TAG] & 1:
                best_score = own_score
            for tag in range(OTHER_TAG if best_score < top_score else 0):
                if tag_scores[word, tag] > best_score and tag != own_tag and allowed >> tag & 1:
                    best_tag, best_score = tag, tag_scores[word, tag]
            tag_ids[word, relation] = best_tag
            scores[word, relation] += best_score
        scores[word, ROOT] = -np.inf
        for relation in range(scores.shape[1]):
            if scores[word, relation] > scores[word, best_relation]:
                best_relation = relation
        _set_relation(
            trees, inputs, tag_ids, word, ROOT if trees[word, HEAD] < 0 else best_relation
        )
    return tag_ids


@compile_kernel()
def _set_relation(tree: Tree, inputs: Tree, tag_ids: Tree, word: int, relation: int) -> None:
    tag = tag_ids[word, relation]
    keeps_features = tag == inputs[word, TAG]
    tree[word, RELATION], tree[word, TAG] = relation, tag
    tree[word, EXTERNAL_TAG] = inputs[word, EXTERNAL_TAG] if keeps_features else tag
    tree[word, FLAGS] = inputs[word, FLAGS] & (-1 if keeps_features else ~_FEATURE_FLAGS)


@compile_kernel()
def _repair_trees(
    trees: Tree,
    inputs: Tree,
    arc_scores: Scores,
    word_offsets: NDArray[np.int64],
    scores: Scores,
    tag_ids: Tree,
    is_projective: bool,
) -> None:
    """Remove the violations in `trees`. `arc_scores` and `scores` are overwritten."""
    cell = 0
    for index in range(len(word_offsets) - 1):
        start, end = word_offsets[index], word_offsets[index + 1]
        tree, length = trees[start:end], end - start
        arcs = arc_scores[cell : cell + length * (length + 1)].reshape(length, length + 1)
        cell += arcs.size
        is_changed = True
        while is_changed:
            is_changed = False
            for word in range(length):
                rules = find_violations(tree, word)
                if rules:
                    is_changed |= _repair_arc(
                        tree, inputs[start:end], arcs, scores[start:end], tag_ids[start:end],
                        word, rules & -rules, is_projective,
                    )  # fmt: skip


@compile_kernel()
def _repair_arc(
    tree: Tree,
    inputs: Tree,
    arcs: Scores,
    scores: Scores,
    tag_ids: Tree,
    violator: int,
    rule: int,
    is_projective: bool,
) -> bool:
    """Apply the cheapest change after which `violator` obeys `rule`. Return False if none does."""
    best_cost, best_word, best_relation, best_head = np.inf, -1, 0, 0
    relation_count = scores.shape[1]
    for word in range(len(tree)):
        head, relation = tree[word, HEAD], tree[word, RELATION]
        is_rival = rule == UNIQUENESS_RULE and head == tree[violator, HEAD]
        is_rival = is_rival and get_argument_type(tree, word) > 0
        if head < 0 or not (word in (violator, tree[violator, HEAD]) or is_rival):
            continue
        count = _count_violations(tree, word, head, head)
        # The candidates are all relations for this head, then all heads for this relation.
        for candidate in range(relation_count + len(tree)):
            if candidate < relation_count:
                new_relation, new_head = candidate, head
                loss = scores[word, relation] - scores[word, new_relation]
            else:
                new_relation, new_head = relation, candidate - relation_count
                loss = arcs[word, 1 + head] - arcs[word, 1 + new_head]
            if not loss - VIOLATION_COST * count < best_cost:
                continue
            previous_count = count
            if new_head != head:
                if is_projective and _crosses_arc(tree, word, new_head):
                    continue
                if is_ancestor(tree, word, new_head):
                    continue
                previous_count = _count_violations(tree, word, head, new_head)
            tree[word, HEAD] = new_head
            _set_relation(tree, inputs, tag_ids, word, new_relation)
            if not find_violations(tree, violator) & rule:
                new_count = _count_violations(tree, word, head, new_head)
                cost = loss + VIOLATION_COST * (new_count - previous_count)
                if cost < best_cost:
                    best_cost, best_word = cost, word
                    best_relation, best_head = new_relation, new_head
            tree[word, HEAD] = head
            _set_relation(tree, inputs, tag_ids, word, relation)
    if best_word < 0:
        return False
    if best_head != tree[best_word, HEAD]:
        arcs[best_word, 1 + tree[best_word, HEAD]] = -np.inf
    elif tree[best_word, RELATION] != _UNSPECIFIED:
        scores[best_word, tree[best_word, RELATION]] = -np.inf
    tree[best_word, HEAD] = best_head
    _set_relation(tree, inputs, tag_ids, best_word, best_relation)
    return True


@compile_kernel()
def _count_violations(tree: Tree, first: int, second: int, third: int) -> int:
    """Return the number of invalid arcs from the three heads, which need not be distinct."""
    count = 0
    for word in range(len(tree)):
        if tree[word, HEAD] in (first, second, third):
            count += find_violations(tree, word) != 0
    return count


@compile_kernel()
def _crosses_arc(tree: Tree, word: int, head: int) -> bool:
    """Return whether an arc from `head` to `word` would cross another word's arc."""
    start, end = min(word, head), max(word, head)
    for other in range(len(tree)):
        low, high = min(other, tree[other, HEAD]), max(other, tree[other, HEAD])
        if other != word and (low < start < high < end or start < low < end < high):
            return True
    return False
