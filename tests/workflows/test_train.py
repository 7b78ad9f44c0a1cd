import json
import math
import os
import re
import shutil
import signal

import pytest

from support import (
    INPUTS,
    NO_DROPOUT,
    assert_input_error,
    build_set_options,
    compute_max_weight_difference,
    load_weights,
    run_udgraft,
)
from udgraft.data.directory import SAMPLE_DATA
from udgraft.distributed.signals import STOPPED_EXIT_CODE
from udgraft.parser.metadata import hash_sentence, read_model_metadata, read_sentence_hashes
from udgraft.runs.loader import load_recipe
from udgraft.runs.records import RunDirectory
from udgraft.training.parser_task import ParserTask
from udgraft.training.trainer import Trainer
from udgraft.treebank.conllu import read_conllu

FRENCH = SAMPLE_DATA / "ud" / "UD_French-Sample" / "fr_sample-ud-train.conllu"


@pytest.fixture
def run_train(tiny_recipe, tmp_path):
    def run_command(*arguments, out="run", **values):
        options = ["--recipe", tiny_recipe, "--out", tmp_path / out, *build_set_options(**values)]
        return run_udgraft("train", *arguments, *options)

    return run_command


def test_model_fits_every_column_of_its_training_data(run_train, tmp_path):
    source = INPUTS / "multiword_tokens.conllu"
    run_train("--train", source, training__epochs=120, training__encoder_rate=3e-3, **NO_DROPOUT)
    run_udgraft("parse", tmp_path / "run/model", source, "-o", tmp_path / "out.conllu")
    assert (tmp_path / "out.conllu").read_bytes() == source.read_bytes()


@pytest.mark.parametrize(
    ("name", "phrases"),
    [
        ("unannotated.conllu", ["line 3", "no heads"]),
        ("several_roots.conllu", ["sentence bad", "lines 10, 11"]),
        ("cycle_no_root.conllu", ["sentence bad", "no root", "words 2 and 3 (lines 10, 11)"]),
        ("empty.txt", ["no sentences"]),
    ],
)
def test_invalid_data_is_rejected_and_the_corrected_run_succeeds(run_train, name, phrases):
    assert_input_error(run_train("--train", INPUTS / name), name, *phrases)
    assert run_train("--train", INPUTS / "empty_nodes.conllu").exit_code == 0


def test_missing_annotation_is_masked_and_counted(run_train, tmp_path):
    result = run_train("--train", INPUTS / "partial_annotation.conllu")
    assert "of 14 words: UPOS 3, FEATS 14, LEMMA 3, DEPREL 6, HEAD 3" in result.stderr
    labels = read_model_metadata(tmp_path / "run/model").labels
    assert labels["feats"] == []
    assert "_" not in labels["deprel"] + labels["upos"]


def test_low_confidence_synthetic_arcs_are_treated_as_missing(run_train, tmp_path):
    def write_treebank(directory, arc):
        path = tmp_path / directory / "br.conllu"
        path.parent.mkdir()
        path.write_text(
            f"1\tAr\t_\tDET\t_\t_\t{arc}\t_\tConfidence=0.249\n"
            "2\tmor\t_\tNOUN\t_\t_\t0\troot\t_\tConfidence=0.250\n\n"
        )
        return path

    uncertain, blank = write_treebank("uncertain", "2\tdet"), write_treebank("blank", "_\t_")
    # A corrected file retains its old Confidence values, so --train files ignore them.
    options = ("--train", uncertain, "--synthetic")
    result = run_train(*options, uncertain.parent, out="masked", data__least_confidence=0.25)
    assert "DEPREL 1, HEAD 1" in result.stderr
    run_train(*options, blank.parent, out="blanked")
    assert compute_max_weight_difference(tmp_path / "masked/model", tmp_path / "blanked/model") == 0
    assert_input_error(run_train(*options, uncertain.parent, out="masked"), "least_confidence")


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_resumed_run_equals_uninterrupted_run(run_train, tmp_path, monkeypatch, precision):
    arguments, options = ("--data", SAMPLE_DATA), {"machine__precision": precision}
    assert run_train(*arguments, out="uninterrupted", **options).exit_code == 0
    run_step = Trainer.run_step

    def run_step_and_signal(self, batch, step, rates):
        if step in (3, 15):  # One while the encoder is frozen, and one after.
            os.kill(os.getpid(), signal.SIGUSR1)
        return run_step(self, batch, step, rates)

    monkeypatch.setattr(Trainer, "run_step", run_step_and_signal)
    codes = [run_train(*arguments, **options).exit_code for _ in range(3)]
    assert codes == [STOPPED_EXIT_CODE, STOPPED_EXIT_CODE, 0]
    assert (
        compute_max_weight_difference(tmp_path / "run/model", tmp_path / "uninterrupted/model") == 0
    )
    logs = [(tmp_path / run / "metrics.jsonl").read_text() for run in ("run", "uninterrupted")]
    assert logs[0] == logs[1]


def test_gradient_accumulation_gives_the_same_weights(run_train, tmp_path):
    run_train("--train", FRENCH, **NO_DROPOUT)
    run_train("--train", FRENCH, out="accumulated", machine__pass_subwords=100, **NO_DROPOUT)
    assert (
        compute_max_weight_difference(tmp_path / "run/model", tmp_path / "accumulated/model") < 1e-3
    )


def test_finished_run_is_skipped_and_rejects_changed_inputs(run_train, tmp_path):
    source = shutil.copyfile(FRENCH, tmp_path / "custom.conllu")
    run_train("--train", source)
    assert "Already done" in run_train("--train", source).stderr
    assert_input_error(run_train("--train", source, training__epochs=3), "training.epochs")
    assert_input_error(run_train("--train", source, name="other"), "holds a run")
    shutil.copyfile(INPUTS / "empty_nodes.conllu", source)
    assert_input_error(run_train("--train", source), "other data", "custom.conllu")


def test_locked_run_directory_is_rejected(run_train, tiny_recipe, tmp_path, short_lease):
    with RunDirectory(tmp_path / "run").acquire_lock("train", load_recipe(str(tiny_recipe))):
        assert_input_error(run_train("--train", FRENCH), "another job")


def test_persistent_fp16_overflow_stops_training(run_train, monkeypatch):
    compute_loss = ParserTask.compute_loss
    monkeypatch.setattr(ParserTask, "compute_loss", lambda *args: compute_loss(*args) * math.inf)
    result = run_train("--train", FRENCH, machine__precision="fp16", training__epochs=40)
    assert_input_error(result, "at step 17", "machine.precision=fp32")


def test_layers_are_truncated_and_frozen(run_train, tiny_recipe, tmp_path):
    run_train("--train", FRENCH, model__layers=2, training__frozen_layers=1)
    before, after = (
        load_weights(tiny_recipe.parent / "encoder"),
        load_weights(tmp_path / "run/model"),
    )
    shared_keys = before.keys() & after.keys()
    changed = {name for name in shared_keys if (before[name] != after[name]).any()}
    assert changed == {name for name in shared_keys if ".layer.1." in name} != set()
    assert not any(".layer.2." in name for name in shared_keys)


def test_encoder_is_frozen_in_the_first_epoch(run_train, tiny_recipe, tmp_path):
    run_train("--train", FRENCH, training__epochs=1)
    before, after = (
        load_weights(tiny_recipe.parent / "encoder"),
        load_weights(tmp_path / "run/model"),
    )
    assert all((before[name] == after[name]).all() for name in before if "pooler" not in name)


def test_init_preserves_labels_and_sources_and_appends_new_labels(run_train, tiny_model, tmp_path):
    run_train("--train", INPUTS / "empty_nodes.conllu", "--init", tiny_model)
    old, new = read_model_metadata(tiny_model), read_model_metadata(tmp_path / "run/model")
    assert new.labels["deprel"] == [*old.labels["deprel"], "orphan"]
    assert "| Irish-Sample | CC0 1.0 |" in (tmp_path / "run/model/README.md").read_text()


def test_epoch_with_the_best_dev_score_is_selected(run_train, tmp_path):
    dev = FRENCH.with_name("fr_sample-ud-dev.conllu")
    run_train("--train", FRENCH, "--dev", dev, training__epochs=8, training__head_rate=0.3)
    names = ("UPOS", "UFeats", "Lemmas", "UAS", "LAS")
    records = map(json.loads, (tmp_path / "run/metrics.jsonl").read_text().splitlines())
    totals = [sum(record[name] for name in names) for record in records if "LAS" in record]
    run_udgraft("parse", tmp_path / "run/model", dev, "-o", tmp_path / "out.conllu")
    scores = json.loads(run_udgraft("eval", dev, tmp_path / "out.conllu", "--json").stdout)
    assert sum(scores[name]["f1"] for name in names) == pytest.approx(max(totals))


def test_test_option_reports_the_same_scores_as_eval(run_train, tmp_path):
    result = run_train("--data", SAMPLE_DATA, "--test")
    table = json.loads((tmp_path / "run/scores.json").read_text())
    gold = FRENCH.with_name("fr_sample-ud-test.conllu")
    run_udgraft("parse", tmp_path / "run/model", gold, "-o", tmp_path / "out.conllu")
    scores = json.loads(run_udgraft("eval", gold, tmp_path / "out.conllu", "--json").stdout)
    assert table["French-Sample"].items() < scores.items()
    assert len(table) == 1 + len([*SAMPLE_DATA.glob("ud/*/*-test.conllu")])
    assert f"{table['Pooled']['LAS']['f1']:.2f}" in result.stdout
    single_result = run_udgraft(
        "test", tmp_path / "run/model", "--data", SAMPLE_DATA, "--langs=French"
    )
    assert single_result.stdout.splitlines()[-1].endswith(f"{scores['LAS']['f1']:.2f}")


def test_test_set_without_text_is_skipped(tiny_model, tmp_path):
    data = shutil.copytree(SAMPLE_DATA, tmp_path / "data")
    path = data / "ud/UD_French-Sample/fr_sample-ud-test.conllu"
    path.write_text(re.sub(r"(?m)^([\d-]+)\t[^\t]+", r"\1\t_", path.read_text()))
    result = run_udgraft("test", tiny_model, "--data", data)
    assert "French-Sample is not scored" in result.stderr
    assert "French" not in result.stdout
    assert "Pooled" in result.stdout


def test_tensorboard_events_match_the_metrics_file(run_train, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    run_train("--data", SAMPLE_DATA, machine__tensorboard="true")
    records = map(json.loads, (tmp_path / "run/metrics.jsonl").read_text().splitlines())
    expected = {record["step"]: record["LAS"] for record in records if "LAS" in record}
    events = EventAccumulator(str(tmp_path / "run/tensorboard")).Reload().Scalars("LAS")
    assert {event.step: event.value for event in events} == pytest.approx(expected)
    assert len(expected) == 2


def test_initial_share_interpolates_with_the_initial_weights(run_train, tiny_model, tmp_path):
    data = ["--train", FRENCH, "--dev", FRENCH, "--init", tiny_model]
    run_train(*data, out="fine_tuned")
    result = run_train(*data, out="interpolated", training__initial_share=0.25)
    assert "After interpolation with the initial weights, on the dev sets" in result.stderr
    initial = load_weights(tiny_model)
    fine_tuned, interpolated = (
        load_weights(tmp_path / name / "model") for name in ("fine_tuned", "interpolated")
    )
    assert (
        compute_max_weight_difference(
            tmp_path / "fine_tuned/model", tmp_path / "interpolated/model"
        )
        > 1e-4
    )
    for name, weights in interpolated.items():
        assert weights == pytest.approx(0.25 * initial[name] + 0.75 * fine_tuned[name], abs=1e-6)


def test_feats_of_a_retagged_word_are_missing_and_synthetic_input_is_recorded(run_train, tmp_path):
    path = tmp_path / "mixed.conllu"
    path.write_text(
        "# synthetic = graft\n"
        "1\tAr\tan\tDET\t_\t_\t2\tdet\t_\tTeacherUpos=PRON\n"
        "2\tmor\tmor\tNOUN\t_\tNumber=Sing\t0\troot\t_\t_\n\n"
        "1\tYa\tya\tINTJ\t_\t_\t0\troot\t_\t_\n\n"
    )
    assert "of 3 words: FEATS 1." in run_train("--train", path).stderr
    model = tmp_path / "run/model"
    (source,) = read_model_metadata(model).sources
    assert (source.sentences, source.synthetic_sentences) == (2, 1)
    assert "model-labelled" in (model / "README.md").read_text()
    assert read_sentence_hashes(model).tolist() == sorted(map(hash_sentence, read_conllu(path)))


@pytest.mark.parametrize("option", ["--train", "--dev"])
def test_invalid_label_is_rejected_before_training_unless_declared(run_train, tmp_path, option):
    path, valid_path = tmp_path / "typo.conllu", INPUTS / "empty_nodes.conllu"
    path.write_text("1\tKousk\tkousket\tVREB\t_\t_\t0\troot\t_\t_\n\n")
    result = run_train("--train", valid_path, option, path)
    assert_input_error(result, "typo.conllu", "line 1", "VREB")
    assert "Starting at step" not in result.stderr
    assert (
        run_train("--train", valid_path, option, path, data__custom_labels='["upos"]').exit_code
        == 0
    )
