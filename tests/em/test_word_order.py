import numpy as np
import pytest

from udgraft.em import word_order
from udgraft.em.word_order import PRIOR_ARCS, PRIOR_PAIRS, WordOrderModel
from udgraft.trees.decode import decode

TAGS = ["VERB", "NOUN", "ADJ", "NOUN"]
HEADS = [0, 1, 2, 1]


def make_teacher_scores(heads, confidence):
    scores = np.zeros((len(heads), 1 + len(heads)))
    scores[np.arange(len(heads)), heads] = confidence
    return scores


def test_score_is_the_smoothed_arc_fraction_of_its_pair_type():
    tags = [["NOUN", "NOUN"]] * 10
    teacher_scores = [make_teacher_scores([0, 1], 50)] * 7 + [make_teacher_scores([2, 0], 50)] * 3
    probabilities = np.exp(WordOrderModel.fit(tags, teacher_scores, 0.4).score_arcs(tags[0]))
    assert probabilities[1, 1] == pytest.approx((7 + PRIOR_ARCS) / (10 + PRIOR_PAIRS))
    assert probabilities[0, 2] == pytest.approx((3 + PRIOR_ARCS) / (10 + PRIOR_PAIRS))
    assert probabilities[:, 0] == pytest.approx((10 + PRIOR_ARCS) / (20 + PRIOR_PAIRS))


def test_word_order_overrides_only_low_confidence_teacher_arcs():
    model = WordOrderModel.fit([TAGS] * 50, [make_teacher_scores(HEADS, 5)] * 50, 0.4)
    minority_heads = [0, 1, 4, 1]
    for confidence, expected in ((0.5, HEADS), (10, minority_heads)):
        scores = make_teacher_scores(minority_heads, confidence) + 0.4 * model.score_arcs(TAGS)
        assert decode(scores, "eisner").tolist() == expected


def test_iterations_reinforce_the_majority_word_order(monkeypatch):
    teacher_scores = [make_teacher_scores(HEADS, 5)] * 40 + [
        make_teacher_scores([0, 1, 4, 1], 0.2)
    ] * 10
    final_scores = WordOrderModel.fit([TAGS] * 50, teacher_scores, 0.4).score_arcs(TAGS)
    monkeypatch.setattr(word_order, "ITERATION_COUNT", 1)
    initial_scores = WordOrderModel.fit([TAGS] * 50, teacher_scores, 0.4).score_arcs(TAGS)
    assert final_scores[2, 2] > initial_scores[2, 2]
    assert final_scores[2, 4] < initial_scores[2, 4]


def test_unknown_tags_and_single_words_get_finite_scores():
    model = WordOrderModel.fit([["_"]], [make_teacher_scores([0], 1)], 0.4)
    assert np.isfinite(model.score_arcs(["noun", "_", "VERB"])).all()
