import pytest
from hypothesis import given
from hypothesis import strategies as st

from support import make_sentence
from udgraft.io.files import compute_fingerprint
from udgraft.treebank.annotation import get_confidence, mark_synthetic, set_tree
from udgraft.treebank.review import (
    ReviewStatus,
    add_checksum,
    compute_checksums,
    get_review_status,
    is_checked,
    mark_checked,
    remove_comments,
    remove_review_marks,
    reset_review_status,
)
from udgraft.treebank.sentence import Row, Sentence


@pytest.fixture
def generated():
    sentence = make_sentence("Ar c'hazh a gousk")
    set_tree(sentence, [2, 4, 4, 0], ["det", "nsubj", "aux", "root"])
    sentence.words[1].feats = "Gender=Masc|Number=Sing"
    mark_synthetic(sentence, "graft", [0.9, 0.2, 0.4, 0.8])
    return add_checksum(sentence)


@pytest.mark.parametrize(
    ("column", "value", "comment", "expected"),
    [
        ("feats", "Number=Sing|Gender=Masc", "# timestamp = 1", "UNCHECKED"),
        ("misc", "SpaceAfter=No", "# tags = TODO", "UNCHECKED"),
        ("xpos", "_", "# checked = no", "UNCHECKED"),
        ("xpos", "_", "#Checked=Yes", "CHECKED"),
        ("xpos", "_", "# tags = IN PROGRESS, DONE", "CHECKED"),
        ("head", 3, "# note", "CHECKED"),
        ("deprel", "obj", "# note", "CHECKED"),
        ("form", "kazh", "# note", "EDITED"),
        ("lemma", "kazh", "# note", "EDITED"),
        ("misc", "Gloss=cat", "# note", "EDITED"),
        ("head", 3, "# checked = no", "EDITED"),
        ("head", 3, "# tags = IN PROGRESS", "EDITED"),
    ],
)
def test_status_follows_edits_and_comments(generated, column, value, comment, expected):
    setattr(generated.words[1], column, value)
    generated.comments.append(comment)
    assert get_review_status(generated) is ReviewStatus[expected]


def test_deleting_the_synthetic_comment_marks_a_tree_as_checked(generated):
    remove_comments(generated, ["synthetic"])
    assert is_checked(generated)


def test_marks_without_a_checksum_are_never_gold(generated):
    generated.words[1].head = 3
    remove_comments(generated, ["udgraft_checksum"])
    assert not is_checked(generated)
    generated.comments.clear()  # As in the output of `parse --confidence`.
    assert not is_checked(generated)


def test_a_tree_without_marks_is_ambiguous_unless_it_was_generated(generated):
    stripped = remove_review_marks(generated)
    assert stripped.comments == []
    assert get_review_status(stripped) is ReviewStatus.UNMARKED
    assert get_review_status(stripped, compute_checksums(generated)) is ReviewStatus.UNCHECKED


@pytest.mark.parametrize("prepare", [lambda sentence: sentence, mark_checked])
def test_a_reparsed_tree_is_unchecked(generated, prepare):
    sentence = prepare(generated)
    sentence.words[1].head = 3
    reset_review_status(sentence)
    assert get_review_status(sentence) is ReviewStatus.UNCHECKED


@given(st.lists(st.floats(0, 1), min_size=1, max_size=40))
def test_only_the_least_confident_words_are_doubtful(probabilities):
    sentence = make_sentence("a " * len(probabilities))
    mark_synthetic(sentence, "self", probabilities)
    marked = [get_confidence(word) for word in sentence.words if word.get_misc("Doubtful")]
    lowest = sorted(map(get_confidence, sentence.words))[: len(probabilities) // 5]
    assert sorted(marked) == [confidence for confidence in lowest if confidence < 0.5]


def test_checksums_are_fingerprints_of_the_normalized_columns():
    misc = "SpaceAfter=No|Gloss=x|Confidence=0.500"
    sentence = Sentence([Row("1", 'e\u0301"', "é\\", "X", "y", "A=b", 0, "root:z", misc=misc)])
    tree, tags = [['é"', 0, "root"]], [["é\\", "X", "y", "root:z", ["A=b", "Gloss=x"]]]
    expected = [compute_fingerprint(each)[:10] for each in (tree, [tree, tags], [[0, "root"]])]
    assert [*compute_checksums(sentence)] == expected
