from itertools import islice

import numpy as np
import pytest

from trees.oracles import enumerate_trees
from udgraft.treebank.conllu import read_conllu
from udgraft.treebank.structure import has_crossing_arcs
from udgraft.trees.transitions import Oracle, projectivize_tree, run_transition_system

pytestmark = pytest.mark.parametrize("system", ["arc-standard", "arc-eager"])


def reconstruct_trees(system, trees):
    oracle = Oracle(system, [*map(np.array, trees)])
    predicted_trees = run_transition_system(system, [*map(len, trees)], oracle)
    for decisions, transitions in zip(oracle.decisions, oracle.transitions, strict=True):
        assert decisions.is_legal[np.arange(len(transitions)), transitions].all()
    return [tuple(heads.tolist()) for heads in predicted_trees]


def test_oracle_reconstructs_all_short_projective_trees(system):
    trees = [tree for length in range(1, 7) for tree in list_projective_trees(length)]
    assert reconstruct_trees(system, trees) == trees


def test_legal_transitions_generate_exactly_the_projective_trees(system):
    generator = np.random.default_rng(0)

    def choose_randomly(decisions):
        return (generator.random(decisions.is_legal.shape) + decisions.is_legal).argmax(axis=1)

    predicted_trees = run_transition_system(system, [1, 2, 3, 4, 5] * 8000, choose_randomly)
    assert {tuple(heads.tolist()) for heads in predicted_trees} == {
        tree for length in range(1, 6) for tree in list_projective_trees(length)
    }


def test_projectivization_lifts_only_non_projective_trees_to_ancestors(system):
    projective_trees = {*list_projective_trees(5)}
    trees = [*map(tuple, enumerate_trees(5, projective=False).tolist())]
    lifted_trees = [tuple(projectivize_tree(np.array(tree)).tolist()) for tree in trees]
    assert reconstruct_trees(system, lifted_trees) == lifted_trees
    for tree, lifted_tree in zip(trees, lifted_trees, strict=True):
        assert lifted_tree in projective_trees
        assert (lifted_tree == tree) == (tree in projective_trees)
        for head, new_head in zip(tree, lifted_tree, strict=True):
            while head != new_head:
                assert head
                head = tree[head - 1]


def list_projective_trees(length):
    return [*map(tuple, enumerate_trees(length, projective=True).tolist())]


@pytest.fixture(scope="module")
def real_trees(real_data):
    sentences = (s for path in sorted(real_data.glob("ud*/*/*.conllu")) for s in read_conllu(path))
    trees = (tuple(word.head for word in sentence.words) for sentence in sentences)
    return sorted((tree for tree in trees if not has_crossing_arcs(tree)), key=len)


def test_oracle_reconstructs_projective_trees_of_real_treebanks(system, real_trees):
    remaining = iter(real_trees)
    while batch := [*islice(remaining, 5000)]:
        assert reconstruct_trees(system, batch) == batch
    print(f"{len(real_trees):,} trees")
    assert real_trees
