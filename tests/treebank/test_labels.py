import pytest

from support import INPUTS, make_sentence
from udgraft.errors import InputError
from udgraft.treebank.annotation import set_tree
from udgraft.treebank.conllu import read_conllu, write_conllu
from udgraft.treebank.labels import find_non_ud_relations, validate_labels
from udgraft.treebank.validation import find_problems


def read_validated(name, custom_columns=()):
    return list(validate_labels(read_conllu(INPUTS / "safety" / name), custom_columns))


@pytest.mark.parametrize(
    ("name", "phrases"),
    [
        ("typo.conllu", ["line 3", "UPOS 'VREB' (line 4)", "'Pron'", "DEPREL 'nsubj '"]),
        ("bad_labels.conllu", ["line 5", "FEATS 'Case= Nom' (line 5)"]),
        ("x.conllx", ["line 1", "UPOS 'PRP' (line 1)", 'custom_labels=["deprel","feats","upos"]']),
    ],
)
def test_invalid_labels_are_named_with_file_and_line(name, phrases):
    with pytest.raises(InputError) as raised:
        read_validated(name)
    assert [phrase for phrase in [name, *phrases] if phrase not in str(raised.value)] == []


def test_custom_labels_allow_another_tagset_but_not_whitespace():
    assert len(read_validated("x.conllx", ["upos", "feats", "deprel"])) == 1
    with pytest.raises(InputError, match="Case= Nom"):
        read_validated("bad_labels.conllu", ["feats"])


def test_sud_is_valid_unless_mixed_with_ud():
    (sentence,) = read_validated("sud_relations.conllu")
    relations = [word.deprel for word in sentence.words]
    assert find_non_ud_relations([*relations, "_"]) == ["comp:aux", "comp:obj", "subj"]
    mixed = make_sentence("a b c d")
    set_tree(mixed, [0, 1, 1, 1], ["root", "nsubj", "obj", "subj"])
    with pytest.raises(InputError, match="labels: DEPREL 'subj'"):
        list(validate_labels([mixed]))


def test_real_treebanks_have_valid_labels(real_data):
    for path in real_data.glob("ud*/*/[bty]*-ud-test.conllu"):
        assert list(validate_labels(read_conllu(path)))


def test_new_tree_replaces_the_enhanced_graph(tmp_path):
    sentences = list(read_conllu(INPUTS / "empty_nodes.conllu"))
    for sentence in sentences:
        word_count = len(sentence.words)
        set_tree(sentence, range(word_count), ["nmod"] * word_count)
    assert [word.deps for word in sentences[1].words] == ["0:root", "1:nmod", "2:nmod"]
    assert {row.deps for row in sentences[0].rows if "." in row.id} == {"1:dep"}
    write_conllu(tmp_path / "parsed.conllu", sentences)
    assert not list(find_problems(tmp_path / "parsed.conllu"))
