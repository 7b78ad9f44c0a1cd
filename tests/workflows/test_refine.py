import shutil

import pytest

from editors import save_with_inception
from support import assert_input_error, assert_valid_ud, load_weights, make_sentence, run_udgraft
from udgraft.data.directory import SAMPLE_DATA
from udgraft.io.files import read_json
from udgraft.parser.metadata import load_pipeline, read_model_metadata
from udgraft.training.fine_tuning import FineTuner
from udgraft.treebank.annotation import set_tree
from udgraft.treebank.conllu import read_conllu, write_conllu
from udgraft.treebank.review import is_checked, mark_checked

QUICK = ("--set=training.epochs=1", "--set=training.batch_subwords=2000")


@pytest.fixture(scope="module")
def augmented(tiny_recipe, tiny_model, tmp_path_factory):
    directory = tmp_path_factory.mktemp("refine") / "run"
    options = ["--recipe", tiny_recipe, "--teacher", tiny_model, "--data", SAMPLE_DATA]
    result = run_udgraft(
        "augment", "--langs=br,tl", "--method=self", "--student", "--ranks=1", *options,
        "--out", directory,
    )  # fmt: skip
    assert result.exit_code == 0, result.stderr
    return directory


@pytest.fixture
def run(augmented, tmp_path):
    return shutil.copytree(augmented, tmp_path / "moved run")


def run_refine(run, *arguments):
    result = run_udgraft("refine", run, *QUICK, *arguments)
    assert result.exit_code == 0, result.stderr
    return result


def correct_sentences(sentences, relation="parataxis"):
    """Give each of `sentences` a chain of arcs, and return them."""
    for sentence in sentences:
        word_count = len(sentence.words)
        set_tree(sentence, range(word_count), [relation] * word_count)
    return sentences


def correct_in_place(path, indices, relation="parataxis"):
    sentences = [*read_conllu(path)]
    corrected = correct_sentences(sentences[indices], relation)
    write_conllu(path, sentences)
    return [mark_checked(sentence) for sentence in corrected]


def read_checked(run, number, code="br"):
    return [*filter(is_checked, read_conllu(run / f"refine/{code}/round-{number}/{code}.conllu"))]


def read_rounds(run, code="br"):
    return read_json(run / f"refine/{code}/state.json")["rounds"]


def test_rounds_accumulate_corrections_and_overwrite_nothing(run):
    treebank, first_round = run / "br.conllu", run / "refine/br/round-1"
    expected = correct_in_place(treebank, slice(3))
    edited_bytes = treebank.read_bytes()
    result = run_refine(run, treebank, "--words=30")
    assert "3 of 20 sentences are checked" in result.stderr
    assert treebank.read_bytes() == edited_bytes
    assert read_checked(run, 1) == expected
    others = [*read_conllu(first_round / "br.conllu")][3:]
    assert [sentence.get_comment("synthetic") for sentence in others] == ["refine"] * 17
    batch = [*read_conllu(first_round / "to-correct.conllu")]
    assert all(sentence in others for sentence in batch)
    lengths = [len(sentence.words) for sentence in batch]
    assert sum(lengths) - max(lengths) < 30 <= sum(lengths)
    assert not read_rounds(run, "tl")
    model = run / "refine/br/model"
    assert load_pipeline(model).settings.segmenter == "trained"
    sources = {source.name: source.sentences for source in read_model_metadata(model).sources}
    assert (sources["br corrections"], sources["synthetic br.conllu"]) == (3, 20)
    assert "no new corrections" in run_refine(run, treebank).stderr

    # The run's file still has the first version of sentence 0, which must not return.
    expected[:1] = correct_in_place(first_round / "br.conllu", slice(1), "list")
    expected += correct_in_place(treebank, slice(3, 4))
    run_refine(run, treebank, first_round / "br.conllu")
    assert read_checked(run, 2) == expected
    assert read_checked(run, 1)[0] == expected[0]
    assert_valid_ud(run / "refine/br/round-2/br.conllu")
    assert "round-2/to-correct.conllu" in (run / "refine/report.html").read_text("utf-8")


def test_regenerated_trees_retain_the_users_tokens(tiny_recipe, tiny_model, tmp_path):
    run, raw = tmp_path / "run", tmp_path / "data/raw/br.txt"
    raw.parent.mkdir(parents=True)
    raw.write_text("".join(f"Ar c'hazh{'u' * n} a gousk du,gwenn{'u' * n} .\n" for n in range(8)))
    options = ["--recipe", tiny_recipe, "--teacher", tiny_model, "--data", tmp_path / "data"]
    options += ["--set=text.layout=tokens", "--out", run]
    result = run_udgraft("augment", "--langs=br", "--method=self", "--ranks=1", *options)
    assert result.exit_code == 0, result.stderr
    (sentence,) = correct_sentences([make_sentence("Mat")])
    sentence.words[0].upos = "ADJ"
    write_conllu(path := tmp_path / "new.conllu", [sentence])
    assert_input_error(run_udgraft("refine", run, path), "new.conllu, line 1", "--checked all")
    run_refine(run, path, "--checked=all")
    _, *regenerated = read_conllu(run / "refine/br/round-1/br.conllu")
    assert [s.forms for s in regenerated] == [s.forms for s in read_conllu(run / "br.conllu")]


def test_unchecked_trees_are_rejected_even_without_their_marks(run, tmp_path):
    batch, stripped = run / "refine/tl/round-0/to-correct.conllu", tmp_path / "export.conllu"
    assert str(batch) in run_refine(run).stdout
    write_conllu(stripped, map(save_with_inception, read_conllu(batch)))
    for path in (batch, stripped):
        assert_input_error(run_udgraft("refine", run, path), "no sentence is checked", "--checked")
    assert not read_rounds(run, "tl")
    run_refine(run, stripped, "--checked=2")
    assert [s.rows for s in read_checked(run, 1, "tl")] == [
        mark_checked(sentence).rows for sentence in [*read_conllu(batch)][:2]
    ]


def test_cross_validation_holds_out_sentences_and_resumes(run, tmp_path, monkeypatch):
    corrected = correct_in_place(run / "br.conllu", slice(8))
    uninterrupted = shutil.copytree(run, tmp_path / "uninterrupted")
    run_refine(uninterrupted, run / "br.conllu")
    train_model, trainings = FineTuner.train_model, []

    def train_or_fail(tuner, sentences, directory):
        trainings.append((tuner.restore_model(), [*sentences]))
        if len(trainings) == 3:
            raise OSError(28, "No space left on device")
        return train_model(tuner, sentences, directory)

    monkeypatch.setattr(FineTuner, "train_model", train_or_fail)
    assert_input_error(run_udgraft("refine", run, run / "br.conllu", *QUICK), "No space")
    (run / "br.conllu").unlink()
    assert "start from the teacher" in run_refine(run).stdout
    del trainings[2]
    *folds, (_, final_sentences) = trainings
    assert final_sentences == corrected
    assert [sum(s not in sentences for _, sentences in folds) for s in corrected] == [1] * 8
    assert read_rounds(run) == read_rounds(uninterrupted)
    assert read_rounds(run)[0]["score"]["word_count"] == sum(len(s.words) for s in corrected)
    weights, expected = (load_weights(path / "refine/br/model") for path in (run, uninterrupted))
    assert all(abs(weights[name] - expected[name]).max() < 1e-4 for name in expected)


def test_invalid_input_is_rejected_before_anything_is_stored(run, tiny_model, tmp_path):
    correct_in_place(run / "br.conllu", slice(2))
    correct_in_place(run / "tl.conllu", slice(1), "subject")
    result = run_udgraft("refine", run, run / "br.conllu", run / "tl.conllu")
    assert_input_error(result, "tl.conllu, line ", "DEPREL 'subject'")
    assert not read_rounds(run)
    (foreign := tmp_path / "gold.conllu").write_text("1\tSí\tsí\tINTJ\t_\t_\t0\troot\t_\t_\n\n")
    assert_input_error(run_udgraft("refine", run, foreign), "line 1", "--lang with one of br, tl")
    assert_input_error(run_udgraft("refine", run, "--lang=yo"), "--lang yo", "br, tl")
    assert_input_error(run_udgraft("refine", tiny_model.parent), "but of `udgraft train`")
