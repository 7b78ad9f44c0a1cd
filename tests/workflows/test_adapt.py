import os
import shutil
import signal
import subprocess

import pytest
import torch

from support import (
    assert_input_error,
    build_set_options,
    build_udgraft_command,
    compute_max_weight_difference,
    run_udgraft,
)
from udgraft.data.directory import SAMPLE_DATA
from udgraft.io.files import read_json
from udgraft.parser.encoder import Encoder
from udgraft.parser.serialization import load_model
from udgraft.runs.loader import load_recipe
from udgraft.runs.recipe import AdaptSettings
from udgraft.training.masked_lm_task import MAX_TEXT_REPETITIONS, sample_sentences
from udgraft.training.metrics import read_metrics
from udgraft.training.trainer import Trainer
from udgraft.training.vocabulary_extension import initialize_embeddings, select_new_words
from udgraft.workflows.augment import get_default_run_directory

ENCODER = "adapted/encoder"
FAST_SETTINGS = {
    "adapt__subwords": 12_000,
    "adapt__embedding_rate": 1e-2,
    "adapt__encoder_rate": 1e-3,
    "training__epochs": 1,
    "data__words_per_treebank": 100,
    "augment__method": "self",
    "projection__encoder_aligner": "none",  # Forces statistical alignment of so few pairs.
}


def build_arguments(recipe, out, **overrides):
    options = ["--recipe", recipe, "--data", SAMPLE_DATA, "--out", out, "--ranks=1"]
    return [
        "augment",
        "--langs",
        "br,tl",
        *options,
        *build_set_options(**FAST_SETTINGS | overrides),
    ]


@pytest.fixture(scope="module")
def reference_run(tiny_recipe, tmp_path_factory):
    out = tmp_path_factory.mktemp("adapt")
    result = run_udgraft(*build_arguments(tiny_recipe, out), "--student")
    assert result.exit_code == 0, result.stderr
    return out


@pytest.fixture
def encoder(tiny_recipe):
    return Encoder.load(tiny_recipe.with_name("encoder"))


def test_new_words_are_frequent_and_oversegmented_or_unknown(encoder):
    sentences = [["ha", "a", "12", "ж", "c’hoant"]] * 2 + [["c'hoant", "ж", "ж", "rare"]]
    assert select_new_words(encoder, sentences, AdaptSettings(least_count=2)) == [
        "ж",
        "c'hoant",
        "ha",
    ]
    assert select_new_words(encoder, sentences, AdaptSettings(new_words=1)) == ["ж"]


def test_word_of_long_subwords_is_not_added(encoder):
    encoder.tokenizer.add_tokens(["house", "boat"])
    assert select_new_words(encoder, [["houseboat", "hut"]] * 3, AdaptSettings()) == ["hut"]


def test_new_embedding_interpolates_subwords_and_translations(encoder):
    subword_mean, gloss = initialize_embeddings(encoder, ["ha", "et"], {})
    (interpolated,) = initialize_embeddings(encoder, ["ha"], {"ha": {"et": 3}})
    torch.testing.assert_close(interpolated, (subword_mean + 3 * gloss) / 4)


def test_new_word_does_not_match_inside_another_word(encoder):
    longer = encoder.splitter.split_words(["hag"]).ids.tolist()
    encoder.add_words(["ha"], torch.ones(1, encoder.hidden_size))
    (token_id,) = encoder.splitter.split_words(["ha"]).ids
    assert encoder.transformer.get_input_embeddings().weight[token_id].eq(1).all()
    assert encoder.splitter.split_words(["hag"]).ids.tolist() == longer


def test_languages_contribute_equal_subword_counts():
    sample = sample_sentences([[[1] * 5] * 3, [[2] * 10] * 100], subword_count=50, seed=1)
    assert [ids[0] for ids in sample] == [1] * 10 + [2] * 5


def test_short_text_repetitions_are_limited():
    assert (
        len(sample_sentences([[[1] * 5] * 3], subword_count=10**6, seed=1))
        == 3 * MAX_TEXT_REPETITIONS
    )


def test_default_directory_names_languages_if_the_teacher_depends_on_them():
    standard = load_recipe("standard")
    assert get_default_run_directory(standard, ["yo", "br"]).as_posix() == "out/standard-br-yo"
    assert (
        get_default_run_directory(load_recipe("laptop-mbert"), ["yo", "br"]).as_posix()
        == "out/laptop-mbert"
    )


def test_loss_decreases_and_the_student_inherits_new_words(reference_run, encoder):
    results = read_json(reference_run / "adapted/run.json")["stages"]["encoder"]["results"]
    assert results["last_loss"] < results["first_loss"]
    adapted = Encoder.load(reference_run / ENCODER)
    assert len(adapted.splitter.whole_words) == results["new_words"] > 0
    token_id = encoder.splitter.split_words(["a"]).ids[0]
    old, new = (model.transformer.get_input_embeddings().weight for model in (encoder, adapted))
    assert not torch.equal(old[token_id], new[token_id])
    assert len(load_model(reference_run / "student/model").tokenize_words(["ang"]).ids) == 1
    assert read_json(reference_run / "work/tl/to-adapt.json")["glosses"]


def test_encoder_is_reused_for_other_trees_and_rejects_other_settings(reference_run, tiny_recipe):
    result = run_udgraft(*build_arguments(tiny_recipe, reference_run, augment__sentences=5))
    assert "Already done: encoder" in result.stderr
    assert_input_error(
        run_udgraft(*build_arguments(tiny_recipe, reference_run, adapt__subwords=9)),
        "adapt.subwords",
    )


def test_known_language_is_skipped_and_its_text_may_change(tiny_recipe, tmp_path):
    data, out = shutil.copytree(SAMPLE_DATA, tmp_path / "data"), tmp_path / "out"
    command = [*build_arguments(tiny_recipe, out, adapt__least_unknown=0.99), "--data", data]
    assert run_udgraft(*command).stderr.count("so it is left out") == 2
    assert not load_model(out / "teacher/model").encoder.splitter.whole_words
    shutil.rmtree(data / "parallel")
    result = run_udgraft(*command)
    assert result.exit_code == 0, result.stderr
    assert "Already done: model" in result.stderr


def test_explicit_teacher_is_not_adapted(tiny_recipe, tiny_model, tmp_path):
    result = run_udgraft(*build_arguments(tiny_recipe, tmp_path), "--teacher", tiny_model)
    assert "nothing is adapted" in result.stderr
    assert not (tmp_path / "adapted").exists()


def test_resumed_run_equals_uninterrupted_run(reference_run, tiny_recipe, tmp_path, monkeypatch):
    run_step = Trainer.run_step

    def run_step_and_signal(self, batch, step, rates):
        if step == 25:
            os.kill(os.getpid(), signal.SIGUSR1)
        return run_step(self, batch, step, rates)

    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "run_step", run_step_and_signal)
        assert "Stopped after step" in run_udgraft(*build_arguments(tiny_recipe, tmp_path)).stderr
    assert "Resuming at step" in run_udgraft(*build_arguments(tiny_recipe, tmp_path)).stderr
    assert compute_max_weight_difference(tmp_path / ENCODER, reference_run / ENCODER) == 0
    assert read_metrics(tmp_path / "adapted") == read_metrics(reference_run / "adapted") != []


def test_two_ranks_give_the_same_weights_as_one(reference_run, tiny_recipe, tmp_path):
    command = build_udgraft_command(*build_arguments(tiny_recipe, tmp_path), ranks=2)
    subprocess.run(command, check=True, capture_output=True)
    assert compute_max_weight_difference(tmp_path / ENCODER, reference_run / ENCODER) < 1e-4


def test_experiment_teacher_starts_from_the_adapted_encoder(tiny_recipe, tmp_path):
    design = "{languages=['br'], arms=['baseline'], curve_points=0}"
    options = build_set_options(**FAST_SETTINGS | {"adapt__subwords": 500}, experiment=design)
    result = run_udgraft(
        "experiment", tiny_recipe, "--data", SAMPLE_DATA, *options, "--out", tmp_path
    )
    assert result.exit_code == 0, result.stderr
    (teacher,) = tmp_path.rglob("teacher-*/model")
    assert load_model(teacher).encoder.splitter.whole_words
