from random import Random

import numpy as np
import pytest

from udgraft.training.recombination import TreeRecombiner, compute_subtree_spans

LABELS = {"upos": ["NOUN", "VERB", "DET"], "deprel": ["root", "obj", "nmod:poss", "det", "conj"]}
SENTENCE_COUNT = 200


def get_ancestors(parents, word):
    """Return `word` and its ancestors. A cycle raises `RecursionError`."""
    return [] if word < 0 else [word, *get_ancestors(parents, parents[word])]


def generate_heads(generator):
    """Return a random tree, which may be non-projective."""
    order = generator.permutation(generator.integers(1, 10))
    heads = np.zeros_like(order)
    for index, word in enumerate(order[1:], 1):
        heads[word] = 1 + generator.choice(order[:index])
    return heads


@pytest.fixture(scope="module")
def corpus():
    """Return targets, word bounds, and candidates: the head, the head again, and the root."""
    generator = np.random.default_rng(0)
    trees = [generate_heads(generator) for _ in range(SENTENCE_COUNT)]
    heads = np.concatenate(trees)
    tags, feats = generator.integers(3, size=(2, len(heads)))
    relations = np.where(heads, generator.integers(1, 5, size=len(heads)), 0)
    targets = np.column_stack([tags, feats, tags, relations, heads])
    return targets, np.cumsum([0, *map(len, trees)]), np.column_stack([heads, heads, 0 * heads])


def test_span_is_the_set_of_descendants_if_that_is_contiguous():
    generator = np.random.default_rng(1)
    for _ in range(SENTENCE_COUNT):
        parents = generate_heads(generator) - 1
        for word, span in enumerate(compute_subtree_spans(parents)):
            subtree = [w for w in range(len(parents)) if word in get_ancestors(parents, w)]
            assert [*span] == (subtree if subtree[-1] - subtree[0] < len(subtree) else [])


def test_new_sentence_is_a_tree_whose_arcs_have_the_context_of_their_sources(corpus):
    targets, bounds, candidates = corpus
    recombiner, generator = TreeRecombiner(targets, LABELS, bounds, candidates), Random(0)
    starts, changed_count = np.repeat(bounds[:-1], np.diff(bounds)), 0
    for index in [*range(SENTENCE_COUNT)] * 3:
        forms, arcs, heads = recombiner.generate_sentence(index, generator)
        changed_count += forms.tolist() != [*range(*bounds[index : index + 2])]
        parents, old_heads = heads[:, 0] - 1, targets[arcs, 4]
        assert len({get_ancestors(parents, word)[-1] for word in range(len(forms))}) == 1
        assert (heads[:, 1] == heads[:, 0]).all()
        assert ((heads[:, 2] == 0) | (heads[:, 2] == heads[:, 0])).all()
        assert (targets[forms, 3] == targets[arcs, 3]).all()
        assert ((parents < 0) == (old_heads == 0)).all()
        words = np.flatnonzero(old_heads)
        old_parents = (starts[arcs] + old_heads - 1)[words]
        assert ((parents[words] > words) == (old_parents > arcs[words])).all()
        assert (targets[forms[parents[words]], 3] == targets[old_parents, 3]).all()
    assert 0.2 < changed_count / (3 * SENTENCE_COUNT) < 0.8
