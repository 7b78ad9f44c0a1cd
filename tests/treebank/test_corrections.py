import re
from pathlib import Path

import pytest

from editors import EDITORS, reread_sentences, save_with_inception
from support import make_sentence
from udgraft.errors import InputError
from udgraft.treebank.annotation import set_tree
from udgraft.treebank.conllu import parse_conllu
from udgraft.treebank.corrections import SentenceIndex, extract_corrections, merge_corrections
from udgraft.treebank.review import (
    add_checksum,
    compute_checksums,
    is_checked,
    mark_checked,
    remove_review_marks,
)

SYNTHETIC = """\
# sent_id = es-1
# text = Ana, dámelo.
# text_en = Ana, give it to me.
# synthetic = graft
1	Ana	Ana	PROPN	_	Gender=Fem|Number=Sing	3	nsubj	_	SpaceAfter=No|Confidence=0.100
2	,	,	PUNCT	_	_	1	punct	_	Confidence=0.900
3-5	dámelo	_	_	_	_	_	_	_	SpaceAfter=No
3	da	dar	VERB	_	_	0	root	_	Gloss=give|Confidence=0.900
4	me	yo	PRON	_	_	3	iobj	_	Confidence=0.200|Doubtful=Yes|TeacherHead=5
5	lo	él	PRON	_	_	3	obj	_	Confidence=0.900
6	.	.	PUNCT	_	_	3	punct	_	Confidence=0.900

"""


@pytest.fixture
def original():
    return add_checksum(next(parse_conllu(SYNTHETIC.splitlines())))


def extract_from(original, *sentences, **options):
    sentences = reread_sentences(sentences, Path("fixed.conllu"))
    known = {"es-1": original}
    return extract_corrections(sentences, known, compute_checksums(original), **options)


def edit_word(sentence, index, **values):
    sentence = sentence.copy()
    for column, value in values.items():
        setattr(sentence.words[index], column, value)
    return sentence


def make_checked(sentence_id, text, relation="dep"):
    sentence = make_sentence(text)
    set_tree(sentence, range(len(sentence.words)), [relation] * len(sentence.words))
    sentence.comments = [f"# sent_id = {sentence_id}"]
    return mark_checked(sentence)


@pytest.mark.parametrize("save", EDITORS)
def test_an_editor_neither_checks_a_tree_nor_loses_its_fields(original, save):
    assert extract_from(original, save(original)) == []
    corrected = edit_word(original, 0, deprel="vocative")
    (result,), expected = extract_from(original, save(corrected)), mark_checked(corrected)
    assert is_checked(result)
    assert {*result.comments} >= {*expected.comments}
    for row in result.rows + expected.rows:
        row.misc = "|".join(sorted(row.misc.split("|")))
    assert result.rows == expected.rows


@pytest.mark.parametrize("save", EDITORS)
def test_a_replaced_lemma_is_kept_but_not_gold(original, save):
    (result,) = extract_from(original, save(edit_word(original, 3, lemma="me")))
    assert (result.words[3].lemma, is_checked(result)) == ("me", False)
    assert is_checked(edit_word(result, 0, deprel="vocative"))


def test_checked_lines_declare_unchanged_trees_as_checked(original):
    (result,) = extract_from(original, save_with_inception(original), checked_lines={1})
    assert result.rows == mark_checked(original).rows


def test_a_run_without_checksums_is_compared_with_its_own_trees(original):
    del original.comments[-1]
    assert extract_from(original, original) == []
    assert is_checked(*extract_from(original, edit_word(original, 0, deprel="vocative")))


def test_a_corrected_form_is_written_into_the_text(original):
    (result,) = extract_from(original, edit_word(original, 0, form="Anna"))
    assert result.get_comment("text") == "Anna, dámelo."


@pytest.mark.parametrize(
    ("values", "phrase"),
    [
        ({"head": 9}, "HEAD is 9, but there are 6 words"),
        ({"head": None}, "HEAD is missing"),
        ({"head": 2}, "cycle"),
        ({"deprel": "root"}, "`root` goes with HEAD 0"),
        ({"deprel": "subject"}, "DEPREL 'subject'"),
        ({"deprel": "obl", "upos": "_"}, "UPOS is missing"),
    ],
)
def test_errors_name_the_line_of_the_submitted_file(original, values, phrase):
    with pytest.raises(InputError, match=phrase) as error:
        extract_from(original, save_with_inception(edit_word(original, 0, **values)))
    assert (error.value.path, error.value.line) == (Path("fixed.conllu"), 3)


def test_a_guideline_violation_is_a_warning(original, caplog):
    assert extract_from(original, edit_word(original, 4, deprel="nsubj"))
    assert re.search(r"fixed\.conllu, line 11: .*level 3", caplog.text)


def test_a_new_version_replaces_the_stored_one_by_id_or_by_text():
    stored = [make_checked(1, "one small cat"), make_checked(2, "two big dogs")]
    submitted = [
        make_checked(1, "one smal cat", "obj"),
        make_checked("other", "two bigdogs", "obj"),
        make_checked(2, "an unrelated sentence"),
    ]
    merged = merge_corrections(stored, submitted)
    assert [sentence.rows for sentence in merged] == [sentence.rows for sentence in submitted]
    assert [sentence.get_comment("sent_id") for sentence in merged] == ["1", "2", "2~2"]
    assert merge_corrections(merged, submitted) == merged
    assert merge_corrections(stored, submitted[:2], repeated={0, 1}) == stored


def test_conflicting_versions_in_one_submission_are_rejected():
    versions = [make_checked(1, "a b", relation) for relation in ("obj", "obj", "obl")]
    assert len(merge_corrections([], versions[:2])) == 1
    with pytest.raises(InputError, match=r"corrected differently in a\.conllu, line 1"):
        merge_corrections([], reread_sentences(versions, Path("a.conllu")))


def test_only_an_explicit_comment_revokes_a_checked_tree(original):
    stored = extract_from(original, edit_word(original, 0, deprel="vocative"))
    stale = extract_from(original, edit_word(original, 3, lemma="me"))
    assert merge_corrections(stored, stale) == stored
    revoked = stored[0].copy()
    revoked.comments[-1] = "# checked = no"
    assert not is_checked(*merge_corrections(stored, extract_from(original, revoked)))


def test_a_joined_sentence_matches_each_of_its_parts():
    texts = ["a b", "c d", "e", "f g", "b"]
    index = SentenceIndex(make_checked(number, text) for number, text in enumerate(texts))
    assert index.find_parts(make_checked(1, "e c d f g")) == [1, 2, 3]
    assert index.find_parts(make_checked(0, "a b")) == [0]
    assert index.find_parts(make_checked(9, "a b c d")) == []


def test_a_respelled_tree_without_marks_is_not_checked(original):
    (result,) = extract_from(original, save_with_inception(edit_word(original, 0, form="Anna")))
    assert not is_checked(result)


def test_an_unmarked_tree_does_not_replace_a_correction(original):
    stored = mark_checked(edit_word(original, 0, deprel="vocative"))
    reparsed = remove_review_marks(edit_word(original, 0, deprel="obl"))
    with pytest.raises(InputError, match="nothing shows whether"):
        extract_from(stored, reparsed)


def test_checked_option_does_not_override_a_comment(original):
    original.comments.append("# checked = no")
    assert extract_from(original, original, checked_lines={1}) == []
