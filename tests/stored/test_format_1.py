"""Files stored by release 0.1.0 must load with the same meaning. Never regenerate `format-1`.

It contains part of the bundled sample, a run of `AUGMENT` on it with a two-layer encoder, a
pipeline trained on its French treebank, that model's parse of `story.txt`, and a run of `TRAIN`
that was stopped in its second epoch. All annotations are model-labelled.
"""

import numpy as np
import pytest

from stored.fixtures import AUGMENT, FORMAT_1, MODEL, stored  # noqa: F401
from support import assert_input_error, build_set_options, load_weights, run_udgraft
from udgraft.em.model import BigramModel
from udgraft.io.files import compute_checksum, read_json
from udgraft.treebank.annotation import get_confidence, remove_synthetic_marks
from udgraft.treebank.conllu import read_conllu
from udgraft.treebank.review import CHECKSUM_COMMENT, remove_comments

pytestmark = pytest.mark.usefixtures("stored")

TRAIN = ["train", "--recipe=stored.toml", "--init", MODEL, "--train=story.conllu"]
TRAIN += ["--dev=story.conllu", *build_set_options(training__epochs=3, training__batch_subwords=64)]
TRAIN += build_set_options(training__frozen_layers=1)


def assert_same_trees(path, expected_path):
    actual, expected = ([*read_conllu(file)] for file in (path, expected_path))
    for sentence in actual:
        remove_comments(sentence, [CHECKSUM_COMMENT])
    assert [*map(remove_synthetic_marks, actual)] == [*map(remove_synthetic_marks, expected)]
    actual_confidences, expected_confidences = (
        [get_confidence(w) for s in sentences for w in s.words] for sentences in (actual, expected)
    )
    assert actual_confidences == pytest.approx(expected_confidences, abs=0.002)


def test_model_and_pipeline_reproduce_stored_parse(tmp_path):
    (tmp_path / "pipeline").rename(tmp_path / MODEL / "pipeline")
    options = ["--format=prose", "--confidence", "--precision=fp32"]
    result = run_udgraft("parse", MODEL, "story.txt", *options, "-o", "new.conllu")
    assert result.exit_code == 0, result.stderr
    assert_same_trees(tmp_path / "new.conllu", FORMAT_1 / "story.conllu")


def test_bigram_model_reproduces_stored_scores():
    model = BigramModel.load(FORMAT_1 / "run/work/br/bigram.safetensors")
    expected = [
        [-3.0180, -3.5015, -3.2443, -3.1746],
        [-4.9324, -4.1835, -3.9374, -3.8677],
        [-6.7242, -5.9753, -5.6595, -5.6595],
    ]
    np.testing.assert_allclose(model.arc_scores(["ar", "d'ar", "zzz"]), expected, atol=1e-4)
    assert model.history[-1].training == pytest.approx(-2.9619, abs=1e-4)


def test_run_resumes_without_repeating_stages(tmp_path):
    result = run_udgraft(*AUGMENT)
    assert result.exit_code == 0, result.stderr
    assert result.stderr.count("Already done") == 6
    for name in ("run/br.conllu", "run/work", MODEL):
        assert compute_checksum(tmp_path / name) == compute_checksum(FORMAT_1 / name)
    assert "Breton" in (tmp_path / "run/report.html").read_text("utf-8")


def test_last_stage_regenerates_identical_trees(tmp_path):
    (tmp_path / "run/br.conllu").unlink()
    result = run_udgraft(*AUGMENT)
    assert result.exit_code == 0, result.stderr
    assert_same_trees(tmp_path / "run/br.conllu", FORMAT_1 / "run/br.conllu")


def test_resumed_checkpoint_matches_uninterrupted_run(tmp_path):
    assert "Resuming at step 5" in run_udgraft(*TRAIN, "--out=training").stderr
    assert run_udgraft(*TRAIN, "--out=uninterrupted").exit_code == 0
    assert read_json(tmp_path / "training/run.json")["stages"]["model"]["results"]["epoch"] > 1
    resumed, uninterrupted = (
        load_weights(tmp_path / run / "model") for run in ("training", "uninterrupted")
    )
    # The last column adds the same to every head's score. Its gradient is only rounding error,
    # which differs between processors and which Adam amplifies.
    for weights in (resumed, uninterrupted):
        weights["heads.safetensors/arcs.weight"][:, -1] = 0
    assert max(abs(resumed[name] - uninterrupted[name]).max() for name in uninterrupted) < 1e-3


def test_inaccessible_checkpoint_is_not_treated_as_missing(tmp_path):
    latest = next(tmp_path.glob("training/**/latest.safetensors"))
    latest.unlink()
    latest.symlink_to(latest.name)  # A symlink loop makes `stat` fail, even for root.
    assert_input_error(run_udgraft(*TRAIN, "--out=training"), latest.name, "symbolic links")
