import json
import math
import threading
from collections import Counter
from datetime import timedelta

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from support import INPUTS, assert_input_error, compute_max_weight_difference, run_udgraft
from udgraft.distributed.process_group import SINGLE_PROCESS
from udgraft.io.files import write_json
from udgraft.runs.loader import load_recipe
from udgraft.runs.recipe import TrainingSettings
from udgraft.training.backends import get_collective_timeout
from udgraft.training.dataset import sample_sentence_indices
from udgraft.training.masked_lm_task import MaskedLmTask, adapt_encoder
from udgraft.training.parser_task import ParserTask
from udgraft.training.trainer import Trainer, compute_rate_factors


def test_epoch_at_temperature_one_is_a_permutation():
    indices = sample_sentence_indices([900, 0, 100], 1000, 1, np.random.default_rng(0))
    assert sorted(indices) == list(range(1000))


def test_higher_temperature_oversamples_small_treebanks_uniformly():
    counts = Counter(sample_sentence_indices([900, 100], 1000, 2, np.random.default_rng(0)))
    assert sum(counts[index] for index in range(900, 1000)) == 250
    assert {counts[index] for index in range(900, 1000)} == {2, 3}


@pytest.mark.parametrize(
    ("step", "expected_rates"),
    [(100, (1e-3, 0)), (51_390, (2.9e-5, 1.16e-6)), (8 * 21_695, (1.3e-5, 5.1e-7))],
)
def test_udify_schedule_reproduces_the_published_learning_rates(step, expected_rates):
    settings = TrainingSettings(schedule="udify", warmup_epochs=29_695 / 21_695)
    head_factor, encoder_factor = compute_rate_factors(settings, step / 21_695, 21_695)
    rates = head_factor * settings.head_rate, encoder_factor * settings.encoder_rate
    assert rates == pytest.approx(expected_rates, rel=0.02)


@pytest.mark.parametrize("stall_seconds", [0, 900, 7200])
def test_collective_timeout_exceeds_the_stall_timeout(monkeypatch, stall_seconds):
    monkeypatch.setenv("UDGRAFT_STALL_SECONDS", str(stall_seconds))
    assert get_collective_timeout() > timedelta(seconds=stall_seconds)


def test_non_finite_loss_is_reported_before_any_checkpoint(tiny_recipe, tmp_path, monkeypatch):
    compute_loss = ParserTask.compute_loss
    monkeypatch.setattr(ParserTask, "compute_loss", lambda *args: compute_loss(*args) * math.nan)
    options = ["--recipe", tiny_recipe, "--set=machine.checkpoint_minutes=0", "--out", tmp_path]
    result = run_udgraft("train", "--train", INPUTS / "empty_nodes.conllu", *options)
    assert_input_error(result, "non-finite loss (nan) at step 1", "head_rate=0.01")
    assert not [*tmp_path.rglob("*.safetensors")]


@pytest.fixture
def run_adaptation(tiny_recipe, tmp_path):
    overrides = ["adapt.subwords=100", "adapt.batch_subwords=20", "machine.checkpoint_minutes=0"]
    recipe, text_path = load_recipe(str(tiny_recipe), overrides), tmp_path / "text.json"
    write_json(text_path, {"sentences": [["Ar", "mor", "a", "zo", "glas"]] * 20, "glosses": {}})
    source = recipe.model.encoder
    return lambda name: adapt_encoder(recipe, source, [text_path], tmp_path / name, SINGLE_PROCESS)


def test_collation_runs_in_the_prefetch_thread_and_its_errors_propagate(
    run_adaptation, monkeypatch
):
    def raise_thread_name(*_arguments):
        raise RuntimeError(threading.current_thread().name)

    monkeypatch.setattr(MaskedLmTask, "collate_micro_batches", raise_thread_name)
    with pytest.raises(RuntimeError, match="prefetch"):
        run_adaptation("run")
    assert not [thread for thread in threading.enumerate() if "prefetch" in thread.name]


def test_adaptation_resumes_from_a_checkpoint_with_losses_only(
    run_adaptation, tmp_path, monkeypatch
):
    expected, run_step = run_adaptation("uninterrupted"), Trainer.run_step

    def run_step_or_exit(self, batch, step, rates):
        if step == 3:
            raise SystemExit
        return run_step(self, batch, step, rates)

    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "run_step", run_step_or_exit)
        with pytest.raises(SystemExit):
            run_adaptation("run")
    path = tmp_path / "run/checkpoints/latest.safetensors"
    with safe_open(path, "pt") as file:
        losses = json.loads(file.metadata()["state"])["losses"]
    assert len(losses) == 3
    state = json.dumps({"format": 1, "losses": losses, "scaler": {}})
    save_file(
        {key: value.clone() for key, value in load_file(path).items()}, path, {"state": state}
    )

    assert run_adaptation("run") == expected
    encoders = [tmp_path / name / "encoder" for name in ("run", "uninterrupted")]
    assert compute_max_weight_difference(*encoders) == 0
