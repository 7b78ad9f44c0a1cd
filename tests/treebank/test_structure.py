from itertools import product

import networkx as nx
import pytest

from support import make_sentence
from udgraft.errors import InputError
from udgraft.treebank.structure import has_crossing_arcs, validate_tree


def is_accepted(heads, partial=False):
    try:
        validate_tree(make_sentence("w " * len(heads), heads), partial=partial)
    except InputError:
        return False
    return True


def build_graph(heads):
    return nx.DiGraph([(head, word) for word, head in enumerate(heads, 1)])


def enumerate_trees(length):
    for heads in product(range(length + 1), repeat=length):
        if heads.count(0) == 1 and nx.is_arborescence(build_graph(heads)):
            yield heads


@pytest.mark.parametrize("length", [1, 2, 3, 4])
def test_exactly_the_single_rooted_trees_are_accepted(length):
    candidates = product([None, *range(length + 2)], repeat=length)
    assert set(filter(is_accepted, candidates)) == set(enumerate_trees(length))


def test_partial_heads_are_accepted_if_some_tree_completes_them():
    completable = {
        tuple(head if keep else None for head, keep in zip(tree, mask, strict=True))
        for tree in enumerate_trees(4)
        for mask in product([True, False], repeat=4)
    }
    candidates = product([None, *range(6)], repeat=4)
    assert {heads for heads in candidates if is_accepted(heads, partial=True)} == completable


@pytest.mark.parametrize(
    ("heads", "message"),
    [
        ([0, None], "HEAD is missing"),
        ([0, 3], "HEAD is 3, but there are 2 words"),
        ([0, 0], "several roots: words 1 and 2 have HEAD 0"),
        ([0, 2], "word 2 is its own head"),
        ([3, 4, 2, 3], "no root, and words 2 and 3 and 4 head each other in a cycle"),
    ],
)
def test_error_names_the_invalid_words(heads, message):
    with pytest.raises(InputError, match=f"^{message}$"):
        validate_tree(make_sentence("w " * len(heads), heads))


def test_a_very_deep_tree_is_accepted():
    assert is_accepted([*range(2, 5001), 0])


def test_arcs_cross_exactly_when_a_subtree_has_a_gap():
    for heads in enumerate_trees(5):
        subtrees = [nx.descendants(build_graph(heads), word) | {word} for word in range(1, 6)]
        has_gap = any(max(words) - min(words) >= len(words) for words in subtrees)
        assert has_crossing_arcs(heads) == has_gap, heads
