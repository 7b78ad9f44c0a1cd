import shutil
from collections import Counter

from support import INPUTS, assert_input_error, assert_valid_ud, make_sentence, run_udgraft
from udgraft.treebank.conllu import parse_conllu, read_conllu
from udgraft.treebank.sampling import WordFilter, draw_sample

TREES = INPUTS / "multiword_tokens.conllu"


def run_sample(*arguments):
    return list(parse_conllu(run_udgraft("treebank", "sample", *arguments).stdout.splitlines(True)))


def test_samples_are_seeded_uniform_nested_and_in_order():
    sentences = [make_sentence(letter) for letter in "abcdefghij"]

    def draw_forms(size, seed):
        return [
            sentence.forms[0] for sentence in draw_sample(sentences, size, seed, WordFilter())[0]
        ]

    assert draw_forms(4, 1) == draw_forms(4, 1) == sorted(draw_forms(4, 1)) != draw_forms(4, 2)
    assert set(draw_forms(4, 1)) < set(draw_forms(6, 1))
    counts = Counter(letter for seed in range(1000) for letter in draw_forms(3, seed))
    assert all(250 < counts[letter] < 350 for letter in "abcdefghij")


def test_sample_of_directory_is_valid_and_records_origin(tmp_path):
    (directory := tmp_path / "treebank").mkdir()
    for name in ("train", "test"):
        shutil.copy(TREES, directory / f"{name}.conllu")
    output = tmp_path / "review.conllu"
    assert (
        "the sample has them all"
        in run_udgraft("treebank", "sample", directory, "-o", output).stderr
    )
    assert_valid_ud(output)
    sample = list(read_conllu(output))
    assert [sentence.rows for sentence in sample] == [
        sentence.rows for sentence in read_conllu(TREES)
    ] * 2
    assert sample[0].get_comment("sampled_from") == f"{directory / 'train.conllu'}, line 1"
    assert run_udgraft("treebank", "sample", directory, "-o", output).exit_code == 0
    assert_input_error(
        run_udgraft("treebank", "sample", directory, "-n", 1, "-o", output), "corrections"
    )
    run_udgraft("treebank", "sample", directory, "-n", 1, "-o", output, "--overwrite")
    assert len(list(read_conllu(output))) == 1


def test_exclude_option_omits_earlier_sample(tmp_path):
    first = tmp_path / "first.conllu"
    run_udgraft("treebank", "sample", TREES, "-n", 2, "--blank", "-o", first)
    blank = list(read_conllu(first))
    assert {(w.lemma, w.upos, w.head, w.deprel) for s in blank for w in s.words} == {
        ("_", "_", None, "_")
    }
    both = blank + run_sample(TREES, "--exclude", first)
    assert sorted(s.forms for s in both) == sorted(s.forms for s in read_conllu(TREES))


def test_filters_must_match_the_same_word():
    (sentence,) = run_sample(TREES, "--relation", "IOBJ", "--tag", "pron")
    assert "iobj" in [word.deprel for word in sentence.words]
    result = run_udgraft("treebank", "sample", TREES, "--relation", "iobj", "--tag", "VERB")
    assert_input_error(result, "no sentences to draw from")
