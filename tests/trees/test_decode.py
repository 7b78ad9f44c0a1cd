import networkx as nx
import numpy as np
import pytest

from support import make_sentence
from trees.oracles import enumerate_trees, is_projective, score_trees
from udgraft.treebank.structure import validate_tree
from udgraft.trees.decode import decode

DECODERS = ["mst", "eisner"]


def assert_tree(heads, decoder):
    validate_tree(make_sentence("w " * len(heads), heads.tolist()))
    assert decoder == "mst" or is_projective(heads)


@pytest.mark.parametrize("decoder", DECODERS)
@pytest.mark.parametrize("length", range(1, 7))
@pytest.mark.parametrize("forbidden_fraction", [0, 0.6])
def test_decode_equals_enumeration(decoder, length, forbidden_fraction):
    generator = np.random.default_rng(length)
    trees = enumerate_trees(length, projective=decoder == "eisner")
    for _ in range(40):
        arcs = generator.normal(size=(length, length + 1))
        arcs[:, 0] += generator.choice([0, 5])  # Favors multiple roots.
        forbidden = generator.random(arcs.shape) < forbidden_fraction
        best = trees[score_trees(np.where(forbidden, -1000, arcs), trees).argmax()]
        heads = decode(np.where(forbidden, -np.inf, arcs), decoder)
        assert_tree(heads, decoder)
        actual, expected = score_trees(np.where(forbidden, -1000, arcs), np.stack([heads, best]))
        assert actual == pytest.approx(expected)


@pytest.mark.parametrize("length", [12, 25, 40])
def test_spanning_tree_equals_networkx(length):
    arcs = np.random.default_rng(length).normal(size=(length, length + 1))
    graph = nx.DiGraph()
    for (dependent, head), score in np.ndenumerate(arcs):
        if head != dependent + 1:
            graph.add_edge(head, dependent + 1, weight=score - 100 * (head == 0))
    tree = nx.maximum_spanning_arborescence(graph)
    expected = [next(tree.predecessors(word)) for word in range(1, length + 1)]
    assert decode(arcs, "mst").tolist() == expected


@pytest.mark.parametrize("decoder", DECODERS)
@pytest.mark.parametrize("value", [0, -np.inf, np.inf, np.nan, np.finfo(float).min])
def test_ties_and_non_finite_scores_yield_a_tree(decoder, value):
    assert_tree(decode(np.full((30, 31), value), decoder), decoder)


@pytest.mark.parametrize("decoder", DECODERS)
def test_decode_recovers_the_planted_tree_of_a_long_sentence(decoder):
    generator = np.random.default_rng(1)
    planted = decode(generator.normal(size=(300, 301)), "eisner")
    assert_tree(planted, "eisner")
    arcs = generator.random((300, 301), np.float32)
    arcs[np.arange(300), planted] += 1
    original_arcs = arcs.copy()
    assert np.array_equal(decode(arcs, decoder), planted)
    assert np.array_equal(arcs, original_arcs)


def test_decode_accepts_empty_input_and_rejects_invalid_shapes():
    assert decode(np.zeros((0, 1)), "mst").shape == (0,)
    with pytest.raises(ValueError, match="shape"):
        decode(np.zeros((3, 3)), "mst")
