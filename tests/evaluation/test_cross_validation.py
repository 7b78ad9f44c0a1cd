import pytest
from hypothesis import given
from hypothesis import strategies as st

from support import make_sentence
from udgraft.evaluation.cross_validation import MIN_SENTENCE_COUNT, estimate_metrics, plan_folds
from udgraft.treebank.annotation import set_tree


@given(st.lists(st.integers(0, 30), max_size=60), st.integers(0, 9))
def test_folds_partition_the_texts(numbers, seed):
    folds = plan_folds([make_sentence(f"text {number}") for number in numbers], seed)
    expected = range(len(numbers)) if len({*numbers}) >= MIN_SENTENCE_COUNT else []
    assert sorted(index for fold in folds for index in fold) == [*expected]
    for fold in folds:
        others = {number for index, number in enumerate(numbers) if index not in fold}
        assert others
        assert others.isdisjoint(numbers[index] for index in fold)


def test_estimates_are_the_percentages_of_correct_words():
    def make_trees(heads, relation):
        sentences = [make_sentence("a b c d") for _ in range(3)]
        for sentence in sentences:
            set_tree(sentence, heads, ["root", "obj", "obj", relation])
        return sentences

    gold = make_trees([0, 1, 1, 1], "obj")
    before, after = make_trees([0, 1, 2, 3], "obj"), make_trees([0, 1, 1, 1], "obl")
    metrics = estimate_metrics(gold, before, after)
    assert (metrics["UAS"].before, metrics["UAS"].after) == pytest.approx((50, 100))
    assert (metrics["LAS"].after, *metrics["LAS"].interval) == pytest.approx((75, 75, 75))
