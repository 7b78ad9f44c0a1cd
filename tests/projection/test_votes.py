from itertools import product

import networkx as nx
import numpy as np
import pytest
from sklearn.ensemble import RandomForestClassifier

from support import make_sentence
from udgraft.data.directory import SAMPLE_DATA
from udgraft.projection.alignment import format_alignment, parse_alignment
from udgraft.projection.copying import copy_tree, match_words
from udgraft.projection.votes import (
    DelexicalizedLabeller,
    Translation,
    VotingProjector,
    compute_arc_votes,
)
from udgraft.treebank.conllu import read_conllu
from udgraft.treebank.labels import TAG_ORDER
from udgraft.treebank.sentence import strip_subtype
from udgraft.treebank.structure import validate_tree

TREES = [s for path in sorted(SAMPLE_DATA.glob("ud/*/*train.conllu")) for s in read_conllu(path)]


def project_by_voting(sentence, translations):
    projector = VotingProjector([(sentence, translations)], DelexicalizedLabeller(TREES))
    return projector.project_tree(sentence, translations)


def project_by_copying(sentence, translations):
    return copy_tree(sentence, translations[0], ["_"] * len(sentence.words))


def make_random_translation(seed):
    random = np.random.default_rng(seed)
    source = TREES[seed]
    shape = (random.integers(1, 12), len(source.words))
    alignment = (random.random(shape) < random.random() / 2) * random.random(shape, np.float32)
    return make_sentence("w " * shape[0]), Translation.from_tree(source, alignment)


@pytest.mark.parametrize("method", [project_by_copying, project_by_voting])
def test_permuted_alignment_recovers_the_source_tree(method):
    random = np.random.default_rng(0)
    for source in TREES[::5]:
        order = random.permutation(len(source.words))
        alignment = np.eye(len(order), dtype=np.float32)[order]
        tree = method(make_sentence("w " * len(order)), [Translation.from_tree(source, alignment)])
        for word, source_index in zip(tree.words, order, strict=True):
            assert (order[word.head - 1] + 1 if word.head else 0) == source.words[source_index].head
            assert word.upos == source.words[source_index].upos
            assert method is project_by_voting or word.deprel == source.words[source_index].deprel


@pytest.mark.parametrize("method", [project_by_copying, project_by_voting])
def test_random_alignments_produce_valid_trees(method):
    for seed in range(150):
        sentence, translation = make_random_translation(seed)
        tree = method(sentence, [translation])
        validate_tree(tree)
        assert all((word.head == 0) == (word.deprel == "root") for word in tree.words)
        assert all(0 <= float(word.get_misc("Confidence")) <= 1 for word in tree.words)


def test_arc_votes_equal_a_sum_over_source_arcs():
    for seed in range(30):
        _, translation = make_random_translation(seed)
        alignment = translation.alignment / 4  # Low enough that no word's votes are rescaled.
        expected = np.zeros((len(alignment), 1 + len(alignment)))
        for source, word in enumerate(translation.sentence.words):
            for dependent, head in product(range(len(alignment)), range(1 + len(alignment))):
                head_score = (
                    alignment[head - 1, word.head - 1] if head and word.head else head == word.head
                )
                expected[dependent, head] += (
                    alignment[dependent, source] * head_score * (head != dependent + 1)
                )
        votes = compute_arc_votes([Translation.from_tree(translation.sentence, alignment)])
        np.testing.assert_allclose(votes, expected, atol=1e-6)


def test_matching_size_equals_networkx_maximum():
    for seed in range(50):
        is_linked = make_random_translation(seed)[1].alignment > 0
        word_count, source_count = is_linked.shape
        matches = match_words(is_linked, ["_"] * word_count, ["X"] * source_count, 0)
        root = matches.tolist().index(0)
        graph = nx.Graph((("t", t), ("s", s)) for t, s in np.argwhere(is_linked) if t != root and s)
        assert (matches >= 0).sum() == 1 + len(nx.max_weight_matching(graph))


@pytest.mark.parametrize(
    ("linked_indices", "tags", "root"),
    [
        ([0, 3], "NOUN NOUN NOUN NOUN", 3),
        ([], "ADJ ADJ VERB NOUN", 1),
        ([], "VERB VERB NOUN X", 1),
        ([], "X NOUN NOUN X", 2),
        ([], "X X X X", 0),
    ],
)
def test_root_selection_follows_the_published_rules(linked_indices, tags, root):
    is_linked = np.zeros((4, 3), bool)
    is_linked[linked_indices, 2] = True
    assert match_words(is_linked, tags.split(), ["DET", "NOUN", "ADJ"], 2)[root] == 2


def test_tag_filter_keeps_at_least_one_link():
    is_linked = parse_alignment("0-0 1-1 1-2 2-3", (4, 3)) > 0
    matches = match_words(is_linked, ["VERB", "ADJ", "NOUN", "X"], ["VERB", "NOUN", "ADV"], 0)
    assert matches.tolist() == [0, -1, 1, 2]


def test_votes_are_weighted_by_alignment_score():
    def make_translation(tag, heads, score):
        source = make_sentence("a b", heads)
        source.words[0].upos = tag
        return Translation.from_tree(source, score * np.eye(2, dtype=np.float32))

    weak_source = make_translation("ADJ", [2, 0], 0.4)
    for score, tag, head in ((1.0, "VERB", 0), (0.4, "ADJ", 2)):
        tree = project_by_voting(
            make_sentence("x y"),
            [weak_source, make_translation("VERB", [0, 1], score), weak_source],
        )
        assert (tree.words[0].upos, tree.words[0].head) == (tag, head)


def test_labeller_matches_a_random_forest():
    arcs = [(w, t.words[w.head - 1]) for t in TREES for w in t.words if w.head]
    features = [[TAG_ORDER.index(word.upos) for word in arc] for arc in arcs]
    forest = RandomForestClassifier(random_state=0, bootstrap=False)
    forest.fit(features, [strip_subtype(word.deprel) for word, _ in arcs])
    labeller = DelexicalizedLabeller(TREES)
    for (word, head), probabilities in zip(arcs, forest.predict_proba(features), strict=True):
        relation, probability = labeller.predict_relation(word.upos, head.upos)
        assert (
            probabilities[[*forest.classes_].index(relation)]
            == probabilities.max()
            == pytest.approx(probability)
        )


def test_pharaoh_format_puts_the_source_index_first():
    alignment = parse_alignment("2-0 0?1 1-1:0.25", (2, 3))
    assert alignment.tolist() == [[0, 0, 1], [0.5, 0.25, 0]]
    assert format_alignment(alignment, scores=True) == "0-1:0.50 1-1:0.25 2-0:1.00"
