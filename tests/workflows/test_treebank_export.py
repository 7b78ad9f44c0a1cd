import re
import subprocess
from itertools import batched

import pytest

from support import BIN_DIRECTORY, assert_input_error, make_sentence, run_udgraft
from udgraft.treebank.annotation import mark_synthetic
from udgraft.treebank.catalogue import Catalogue, read_licence
from udgraft.treebank.conllu import read_conllu, write_conllu
from udgraft.treebank.review import add_checksum

TEST_FILE, TRAIN_FILE = "mt_field-ud-test.conllu", "mt_field-ud-train.conllu"


def make_tree(index, *comments, is_synthetic=False, text=None):
    text = text or f"kelb{index} jara{index} qattus{index} kbir{index}"
    sentence = make_sentence(text, [2, 0, 2, 3])
    labels = [("NOUN", "nsubj"), ("VERB", "root"), ("NOUN", "obj"), ("ADJ", "amod")]
    for word, (tag, relation) in zip(sentence.words, labels, strict=True):
        word.upos, word.deprel = tag, relation
    sentence.comments = [f"# sent_id = mt-{index}", f"# text = {text}", *comments]
    if is_synthetic:
        mark_synthetic(sentence, "graft", [0.2, 0.9, 0.9, 0.9])
        add_checksum(sentence)
    return sentence


@pytest.fixture
def output(tmp_path):
    return tmp_path / "UD_Maltese-Field"


@pytest.fixture
def export(tmp_path, output):
    def run_export(*options, **sentences_by_name):
        paths = [tmp_path / f"{name}.conllu" for name in sentences_by_name]
        for path, sentences in zip(paths, sentences_by_name.values(), strict=True):
            write_conllu(path, sentences)
        return run_udgraft(
            "treebank", "export", "--unmarked=checked", *options, *paths, "-o", output
        )

    return run_export


def read_texts(directory):
    return {
        path.stem.rpartition("-")[2]: [s.get_comment("text") for s in read_conllu(path)]
        for path in directory.glob("*.conllu")
    }


def test_export_passes_official_validator_without_marks_or_paths(export, output):
    synthetic = [make_tree(index, is_synthetic=True) for index in range(6)]
    corrected = make_tree(0, "# sampled_from = out/mt.conllu, line 3", is_synthetic=True)
    corrected.words[3].head, corrected.words[3].feats = 1, "Number=Sing|Gender=Masc"
    respelled = make_tree(1, "# checked = yes", is_synthetic=True)
    respelled.words[0].form = "ke\u0301lb"
    copied = make_tree(2, "# newdoc id = /home/ann/my texts/story.txt", "# phonemes = /ab/ /cd/")
    same_id = make_tree(2, "# source = C:\\Users\\ann\\notes.xlsx", text="a b c d")
    without_comments, two_subjects = make_tree(7), make_tree(8)
    without_comments.comments, two_subjects.words[2].deprel = [], "nsubj"
    gold = [corrected, respelled, copied, same_id, without_comments, two_subjects]

    result = export("--include-unchecked", gold=gold, mt=synthetic)

    paths = [output / TRAIN_FILE, output / TEST_FILE]
    command = [BIN_DIRECTORY / "udvalidate", "--lang", "ud", "--level", "3", *paths]
    validation = subprocess.run(command, capture_output=True, text=True)
    assert validation.returncode == 0, validation.stderr
    assert {path.name for path in output.iterdir()} == {
        "README.md", "LICENSE.txt", TRAIN_FILE, TEST_FILE,
    }  # fmt: skip
    train, test = ([*read_conllu(path)] for path in paths)
    assert [s.get_comment("sent_id") for s in train] == ["mt-3", "mt-4", "mt-5"]
    assert all(sentence.is_synthetic for sentence in train)
    assert len(test) == 5
    assert test[0].words[3].head == 1
    assert not re.search("Confidence|Doubtful|udgraft|ann|out/", paths[0].read_text())
    text = paths[1].read_text()
    assert not re.search("Confidence|Doubtful|udgraft|synthetic|ann|out/", text)
    assert "# newdoc id = story.txt" in text
    assert "/ab/ /cd/" in text
    assert re.search(r"gold.conllu, line \d+: omitted sentence mt-8", result.stderr)
    assert "Relations: automatic with corrections" in (output / "README.md").read_text()


def test_export_omits_unchecked_trees_and_rejects_input_without_checked_ones(export, output):
    synthetic = [make_tree(index, is_synthetic=True) for index in range(3)]
    assert_input_error(export(mt=synthetic), "none of the 3 sentences is checked")
    assert not output.exists()

    synthetic[1].comments.append("# checked = yes")
    assert export(mt=synthetic).exit_code == 0
    assert read_texts(output) == {"test": [synthetic[1].get_comment("text")]}
    (treebank,) = Catalogue(output.parent).treebanks
    assert treebank.language.code == "mt"


def test_export_requires_the_status_of_unmarked_trees_outside_a_release(export, output, tmp_path):
    export(gold=[make_tree(0)])
    write_conllu(parsed := tmp_path / TEST_FILE, [make_tree(1)])
    command = ["treebank", "export", "-o", second := tmp_path / "second", output]
    assert_input_error(run_udgraft(*command, parsed), f"{parsed}, line 1", "--unmarked")
    assert_input_error(run_udgraft(*command, parsed, "--unmarked=unchecked"), "none of the 2")
    run_udgraft(*command)
    assert read_texts(second) == read_texts(output)


def test_export_splits_by_size_and_keeps_splits_disjoint_and_stable(
    export, output, tmp_path, monkeypatch
):
    monkeypatch.setattr("udgraft.workflows.treebank_export.MIN_TEST_WORDS", 40)
    gold = [make_tree(index, *["# newdoc"] * (index % 2 == 0)) for index in range(50)]
    repeats = [make_tree(100 + i, text=s.get_comment("text").upper()) for i, s in enumerate(gold)]
    repeats[::5] = [make_tree(200 + i, "# newdoc", text=f"a{i} b c d") for i in range(10)]
    export(gold=gold + repeats)

    splits = read_texts(output)
    folded = {split: {text.lower() for text in texts} for split, texts in splits.items()}
    assert 10 <= len(splits["test"]) < 15
    assert len(splits["dev"]) >= 9
    assert len(splits["train"]) > 40
    assert not folded["train"] & (folded["dev"] | folded["test"])
    for first, second in batched((s.get_comment("text") for s in gold), 2, strict=True):
        assert (first in splits["test"]) == (second in splits["test"])  # One document.

    previous = output.rename(tmp_path / "previous")
    export(previous, new=[make_tree(index) for index in range(300, 340)])
    assert all({*splits[split]} <= {*texts} for split, texts in read_texts(output).items())


def test_export_uses_last_correction_and_keeps_user_documents(export, output):
    first, second = make_tree(0), make_tree(0)
    second.words[3].head = 1
    export("--include-unchecked", first=[first], mt=[make_tree(1, is_synthetic=True)])
    readme = output / "README.md"
    readme.write_text(readme.read_text().replace("TODO: state", "Stories from Gozo. State"))

    assert_input_error(export(first=[first], second=[second]), TRAIN_FILE, "--overwrite")
    result = export("--overwrite", "--licence", "CC BY-SA 4.0", first=[first], second=[second])

    assert "second.conllu has another tree" in result.stderr
    assert not (output / TRAIN_FILE).exists()
    assert [s.words[3].head for s in read_conllu(output / TEST_FILE)] == [1]
    assert read_licence(output / TEST_FILE) == "CC BY-SA 4.0"
    for expected in ("Stories from Gozo", "Relations: manual native", "Lemmas: not available"):
        assert expected in readme.read_text()
    assert "CC BY-SA 4.0" in (output / "LICENSE.txt").read_text()


def test_export_reports_invalid_checked_sentence_and_unknown_language(export, output, tmp_path):
    invalid = make_tree(1, "# checked = yes")
    invalid.words[1].upos = "VRB"
    assert_input_error(export(gold=[make_tree(0), invalid]), "gold.conllu, line 12", "VRB")
    assert_input_error(export("--name", "my-own", gold=[make_tree(0)]), "--name")
    result = run_udgraft("treebank", "export", tmp_path / "gold.conllu", "-o", tmp_path / "out")
    assert_input_error(result, "--lang")
    assert not output.exists()
