"""`udgraft train` keeps withheld languages and test sentences out of a model."""

import shutil

import pytest

from support import INPUTS, assert_input_error, build_set_options, run_udgraft
from udgraft.data.directory import SAMPLE_DATA
from udgraft.io.files import read_text
from udgraft.parser.metadata import get_trained_languages, read_model_metadata

IRISH_TRAIN, IRISH_TEST, FRENCH_TRAIN = (
    next(SAMPLE_DATA.glob(f"ud/*/{name}.conllu")) for name in ("ga*-train", "ga*-test", "fr*-train")
)


@pytest.fixture
def run_train(tiny_recipe, tmp_path):
    options = ["--recipe", tiny_recipe, "--set=training.epochs=1", "--out", tmp_path / "run"]
    return lambda *arguments: run_udgraft("train", *options, *arguments)


@pytest.mark.parametrize("label", ["Irish-Sample", "UD_Irish-Sample", "ga_sample"])
def test_any_spelling_of_a_treebank_withholds_its_language(run_train, tmp_path, label):
    assert run_train("--data", SAMPLE_DATA, f"--set=data.withhold=['{label}']").exit_code == 0
    languages = get_trained_languages(read_model_metadata(tmp_path / "run/model"))
    assert "fr" in languages
    assert "ga" not in languages


def test_an_unknown_label_is_rejected_and_an_absent_language_is_a_warning(run_train):
    assert_input_error(run_train("--data", SAMPLE_DATA, "--set=data.withhold=['Irsh']"), "Irsh")
    result = run_train("--data", SAMPLE_DATA, "--set=data.withhold=['gaa']")
    assert result.exit_code == 0
    assert result.stderr.count("which has no treebank") == 1


def test_a_withheld_file_or_initial_model_is_rejected(run_train, tiny_model):
    withhold = "--set=data.withhold=['ga']"
    assert_input_error(run_train("--train", IRISH_TRAIN, withhold), IRISH_TRAIN.name, "withhold")
    result = run_train("--train", FRENCH_TRAIN, "--init", tiny_model, withhold)
    assert_input_error(result, "gold trees of 'ga'")


def test_a_test_set_in_the_synthetic_directory_is_rejected(run_train, tmp_path):
    shutil.copy(IRISH_TEST, tmp_path)
    assert_input_error(run_train("--train", FRENCH_TRAIN, "--synthetic", tmp_path), IRISH_TEST.name)


def test_test_sentences_in_raw_text_do_not_reach_the_analyser(run_train, tmp_path):
    data = shutil.copytree(INPUTS / "safety/leak", tmp_path / "data")
    options = build_set_options(pipeline__analyser="tagalog")
    result = run_train("--train", FRENCH_TRAIN, "--raw", data / "raw/tl.txt", *options)
    assert result.exit_code == 0, result.stderr
    word_counts = read_text(tmp_path / "run/model/pipeline/words.json")
    assert "panahon" in word_counts
    assert "pusa" not in word_counts
