import json
import random
from collections import Counter

import pytest
from sklearn.metrics import cohen_kappa_score

from support import INPUTS, assert_input_error, make_sentence, run_udgraft
from udgraft.evaluation.agreement import compute_cohens_kappa
from udgraft.treebank.conllu import read_conllu, write_conllu

TREES = INPUTS / "multiword_tokens.conllu"


def run_agree_json(directory, annotators, *options):
    files = [directory / f"{index}.conllu" for index in range(len(annotators))]
    for file, sentences in zip(files, annotators, strict=True):
        write_conllu(file, sentences)
    return json.loads(run_udgraft("treebank", "agree", "--json", *files, *options).stdout)


@pytest.mark.parametrize("seed", range(5))
def test_measures_match_scikit_learn_on_annotated_words(tmp_path, seed):
    rng = random.Random(seed)
    annotators = [[make_sentence("a b c d") for _ in range(30)] for _ in range(2)]
    words = [[word for sentence in side for word in sentence.words] for side in annotators]
    for word in words[0] + words[1]:
        word.upos = rng.choices(["NOUN", "VERB", "X", "_"], [9, 3, 1, 1])[0]
        word.deprel = rng.choice(["obj", "nmod", "nmod:poss", "_"])
        word.head = rng.choice([None, 0, 1, 2])
    (report,) = run_agree_json(tmp_path, annotators)
    for column in ("upos", "deprel"):
        pairs = [(getattr(a, column), getattr(b, column)) for a, b in zip(*words, strict=True)]
        pairs = [pair for pair in pairs if "_" not in pair]
        assert report[column.upper()] == pytest.approx(
            {
                "words": len(pairs),
                "percent": 100 * sum(a == b for a, b in pairs) / len(pairs),
                "kappa": cohen_kappa_score(*zip(*pairs, strict=True)),
            }
        )
    heads = [a.head == b.head for a, b in zip(*words, strict=True) if None not in (a.head, b.head)]
    assert report["UAS"]["percent"] == pytest.approx(100 * sum(heads) / len(heads))
    (swapped,) = run_agree_json(tmp_path, annotators[::-1])
    assert all(swapped[name] == report[name] for name in ("UPOS", "DEPREL", "UAS", "LAS"))
    (without_subtypes,) = run_agree_json(tmp_path, annotators, "--ignore-subtypes")
    assert without_subtypes["DEPREL"]["percent"] > report["DEPREL"]["percent"]


def test_kappa_is_none_for_at_most_one_label():
    assert compute_cohens_kappa(Counter()) is compute_cohens_kappa(Counter({("X", "X"): 5})) is None


def test_agreement_aligns_different_tokenizations(tmp_path):
    first, second = make_sentence("ab c d", [2, 0, 2]), make_sentence("a b c d", [3, 3, 0, 1])
    (report,) = run_agree_json(tmp_path, [[first], [second]])
    assert report["Words"]["percent"] == pytest.approx(100 * 4 / 7)
    assert (report["UAS"]["words"], report["UAS"]["percent"]) == (2, 50)


def test_by_id_compares_only_shared_sentences(tmp_path):
    trees = list(read_conllu(TREES))
    report = run_agree_json(tmp_path, [trees, trees[:0:-1], trees[:1]], "--by-id")
    assert [pair["LAS"]["percent"] for pair in report] == [100, 100]
    assert sum(pair["LAS"]["words"] for pair in report) == 18
    files = sorted(tmp_path.iterdir())
    table = run_udgraft("treebank", "agree", *files[:2], "--by-id").stdout
    assert ["100.00", "1.000"] in [line.split()[2:] for line in table.splitlines()]
    assert_input_error(run_udgraft("treebank", "agree", *files[:2]), "the text differs")
    assert_input_error(
        run_udgraft("treebank", "agree", *files[1:], "--by-id"), "no sentence in common"
    )
    write_conllu(files[2], trees * 2)
    assert_input_error(
        run_udgraft("treebank", "agree", *files, "--by-id"), "already used at line 1"
    )
    assert run_udgraft("treebank", "agree", TREES, TREES).exit_code == 2
