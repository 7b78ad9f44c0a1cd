"""Each evidence term of `graft`, with constructed scores for the sentence `a b c`."""

from dataclasses import replace

import numpy as np
import pytest

from support import make_sentence
from udgraft.augment.methods import EmModels, decode_trees
from udgraft.distributed.process_group import SINGLE_PROCESS
from udgraft.em.fit import fit
from udgraft.em.word_order import WordOrderModel
from udgraft.projection.votes import Translation
from udgraft.runs.recipe import AugmentSettings, EmSettings
from udgraft.treebank.annotation import TEACHER_HEAD, TEACHER_UPOS
from udgraft.treebank.guidelines import GuidelineChecker
from udgraft.treebank.labels import TAG_ORDER, encode_one_hot
from udgraft.workflows.parse import load_predictor

TAGS = ["VERB", "ADJ", "NOUN"]
# The teacher attaches `b` to `a`, and every other evidence term attaches it to `c`.
TEACHER_HEADS, ALTERNATIVE_HEADS = [0, 1, 1], [0, 3, 1]


def make_arc_scores(margin):
    """Return log-scores in which `b` prefers `a` to `c` by `margin`, and the rest is fixed."""
    scores = np.full((3, 4), -50, np.float32)
    scores[range(3), TEACHER_HEADS] = 0
    scores[1, 3] = -margin
    return scores


def make_translation(score=1.0, tags=TAGS, relations=("root", "amod", "obj")):
    """Return a translation in reverse word order that supports `ALTERNATIVE_HEADS`."""
    source = make_sentence("z y x", [3, 1, 0])
    for word, tag, relation in zip(source.words[::-1], tags, relations, strict=True):
        word.upos, word.deprel = tag, relation
    return Translation.from_tree(source, score * np.eye(3, dtype=np.float32)[::-1])


def get_heads(tree):
    return [word.head for word in tree.words]


@pytest.fixture(scope="module")
def decode_tree(tiny_model):
    teacher = load_predictor(tiny_model, SINGLE_PROCESS, precision="fp32")
    (parsed,) = teacher.parse_with_scores([make_sentence("a b c")])

    def run_method(margin, models=None, translations=(), is_constrained=False, **settings):
        result = replace(
            parsed,
            sentence=parsed.sentence.copy(),
            arc_scores=make_arc_scores(margin),
            heads=np.array(TEACHER_HEADS),
            tag_probabilities=0.01 + 0.83 * encode_one_hot(TAGS, TAG_ORDER),
        )
        for word, tag in zip(result.sentence.words, TAGS, strict=True):
            word.upos, word.feats = tag, "Number=Sing"
        arguments = AugmentSettings(**settings), "mst", [translations], is_constrained
        return decode_trees([result], models, *arguments)[0]

    return run_method


@pytest.fixture(scope="module")
def bigram():
    sentences = [make_sentence("a b c", ALTERNATIVE_HEADS) for _ in range(50)]
    return fit(sentences, EmSettings(iterations=1, smoothing=0.1), seed=0)


def test_teacher_scores_determine_heads_and_confidence(decode_tree):
    assert get_heads(decode_tree(1)) == TEACHER_HEADS
    assert get_heads(decode_tree(-1)) == ALTERNATIVE_HEADS
    low, high = (float(decode_tree(margin).words[1].get_misc("Confidence")) for margin in (0.1, 9))
    assert low < 0.6 * high


def test_bigram_term_moves_only_a_low_margin_head(decode_tree, bigram):
    models = EmModels(bigram)
    tree = decode_tree(1, models)
    assert get_heads(tree) == ALTERNATIVE_HEADS
    assert [word.get_misc(TEACHER_HEAD) for word in tree.words] == [None, "1", None]
    assert get_heads(decode_tree(1, models, bigram_weight=0)) == TEACHER_HEADS
    assert get_heads(decode_tree(20, models)) == TEACHER_HEADS
    assert get_heads(decode_tree(20, models, method="unsup")) == ALTERNATIVE_HEADS


def test_word_order_term_moves_only_a_low_margin_head(decode_tree, bigram):
    models = EmModels(bigram, WordOrderModel.fit([TAGS] * 50, [make_arc_scores(-20)] * 50, 1))
    for margin, weight, expected in (
        (1, 1, ALTERNATIVE_HEADS),
        (1, 0, TEACHER_HEADS),
        (20, 1, TEACHER_HEADS),
    ):
        tree = decode_tree(margin, models, bigram_weight=0, order_weight=weight)
        assert get_heads(tree) == expected


@pytest.mark.parametrize(("score", "weight"), [(1.0, 7), (0.5, 7), (1.0, 2)])
def test_projected_arc_adds_weight_times_both_alignment_scores(decode_tree, score, weight):
    for difference, expected in ((-0.1, ALTERNATIVE_HEADS), (0.1, TEACHER_HEADS)):
        margin = weight * score**2 + difference
        tree = decode_tree(margin, None, [make_translation(score)], projection_weight=weight)
        assert get_heads(tree) == expected


def test_retagged_word_loses_its_features_and_is_marked(decode_tree):
    tree = decode_tree(1, None, [make_translation(tags=["VERB", "DET", "NOUN"])])
    assert [(word.upos, word.feats, word.get_misc(TEACHER_UPOS)) for word in tree.words] == [
        ("VERB", "Number=Sing", None),
        ("DET", "_", "ADJ"),
        ("NOUN", "Number=Sing", None),
    ]


@pytest.mark.parametrize(("method", "is_valid"), [("graft", True), ("self", False)])
def test_constraints_apply_only_to_graft(decode_tree, method, is_valid):
    translation = make_translation(relations=["root", "conj", "obj"])  # The conj has a right head.
    tree = decode_tree(1, None, [translation], True, method=method, projection_weight=20)
    assert is_valid == (not [*GuidelineChecker().find_problems(tree)])


@pytest.mark.parametrize("relations", [["root", "det", "nsubj"], ["root", "mod", "comp:obj"]])
def test_projected_relations_label_the_arcs(decode_tree, relations):
    tree = decode_tree(1, None, [make_translation(relations=relations)])
    assert [word.deprel for word in tree.words] == relations
