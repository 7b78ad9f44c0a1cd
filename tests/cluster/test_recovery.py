"""After any failure, the same command resumes and produces the model of an uninterrupted run."""

import multiprocessing
import os
import random
import resource
import signal
import subprocess
import time

import pytest

from cluster.helpers import FP32_OPTIONS, get_output, require_condition
from support import (
    assert_input_error,
    build_set_options,
    build_udgraft_command,
    compute_max_weight_difference,
    run_udgraft,
)
from udgraft.data.directory import SAMPLE_DATA
from udgraft.parser.serialization import load_model, save_model

KILL_COUNT = 20


@pytest.fixture(scope="module")
def arguments(tiny_recipe):
    options = build_set_options(machine__checkpoint_minutes=0, training__epochs=3)
    return ["train", "--recipe", tiny_recipe, "--data", SAMPLE_DATA, *options, *FP32_OPTIONS]


@pytest.fixture(scope="module")
def uninterrupted(arguments, tmp_path_factory):
    run = tmp_path_factory.mktemp("uninterrupted")
    assert run_udgraft(*arguments, "--out", run).exit_code == 0
    return run


def assert_resumes(arguments, run, uninterrupted):
    result = run_udgraft(*arguments, "--out", run)
    assert result.exit_code == 0, result.stderr
    assert compute_max_weight_difference(run / "model", uninterrupted / "model") == 0
    assert (run / "metrics.jsonl").read_text() == (uninterrupted / "metrics.jsonl").read_text()
    assert not [*run.rglob(".draft-*"), *run.rglob(".tmp*")]


def test_training_resumes_after_sigkill_at_random_times(arguments, uninterrupted, tmp_path):
    # Forked children have torch loaded already, so each kill occurs during training.
    fork, generator = multiprocessing.get_context("fork"), random.Random(0)
    started = time.monotonic()
    run_udgraft(*arguments, "--out", tmp_path / "timed")
    seconds = time.monotonic() - started
    kill_count = run_count = 0
    while kill_count < KILL_COUNT:
        run = tmp_path / str(run_count := run_count + 1)
        for _ in range(5):
            child = fork.Process(target=run_udgraft, args=(*arguments, "--out", run))
            child.start()
            child.join(generator.uniform(0, seconds / 2))
            child.kill()
            child.join()
            assert child.exitcode in (0, -signal.SIGKILL)
            kill_count += child.exitcode != 0
        assert_resumes(arguments, run, uninterrupted)


def test_training_resumes_after_exceeding_the_file_size_limit(arguments, uninterrupted, tmp_path):
    """The limit is exceeded by the first checkpoint after the encoder is unfrozen."""

    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (500_000, 500_000))

    command = build_udgraft_command(*arguments, "--out", tmp_path)
    result = subprocess.run(command, capture_output=True, text=True, preexec_fn=limit_file_size)
    assert result.returncode == 1
    assert result.stderr.splitlines()[-1].endswith("latest.safetensors: File too large")
    assert "Traceback" not in result.stderr
    assert_resumes(arguments, tmp_path, uninterrupted)


@pytest.fixture
def disk(tmp_path):
    """Yield a 4 KiB tmpfs, mounted in the private cluster's mount namespace."""
    require_condition("UDGRAFT_TEST_SLURM" in os.environ, "needs root: `make test-cluster`")
    get_output("mount", "--types=tmpfs", "--options=size=4k", "tmpfs", tmp_path)
    yield tmp_path
    get_output("umount", "--lazy", tmp_path)  # The corpus may still be mapped.


def test_training_resumes_after_a_full_disk_at_every_stage(arguments, uninterrupted, disk):
    """The disk is enlarged by 50% after each failure, until the run succeeds."""
    kilobytes, error_messages = 4, ""
    while (result := run_udgraft(*arguments, "--out", disk)).exit_code:
        assert_input_error(result, "No space left on device")
        error_messages += result.stderr
        kilobytes += kilobytes // 2
        get_output("mount", f"--options=remount,size={kilobytes}k", disk)
    for name in ("run.json", "corpus", "latest.safetensors"):
        assert f"/{name}: " in error_messages
    assert_resumes(arguments, disk, uninterrupted)


def test_failed_model_save_leaves_no_files(uninterrupted, disk):
    with pytest.raises(OSError, match="No space left on device"):
        save_model(disk / "model", load_model(uninterrupted / "model"), [])
    assert not [*disk.iterdir()]


@pytest.mark.usefixtures("short_lease")
def test_killed_experiment_repeats_no_finished_stage(tiny_recipe, tmp_path):
    options = build_set_options(experiment__arms="['graft']", experiment__updates=20)
    arguments = ["experiment", tiny_recipe, "--data", SAMPLE_DATA, "--langs", "br", *options]
    arguments += ["--set=machine.checkpoint_minutes=0", "--out"]
    assert run_udgraft(*arguments, tmp_path / "uninterrupted").exit_code == 0

    def get_completion_times():
        return {path: path.stat().st_mtime_ns for path in run.glob("stages/*/done.json")}

    run, generator, previous_records = tmp_path / "killed", random.Random(0), {}
    stage_count = len([*tmp_path.glob("uninterrupted/stages/*")])
    for started_count in range(1, stage_count + 1):
        child = multiprocessing.get_context("fork").Process(
            target=run_udgraft, args=(*arguments, run)
        )
        child.start()
        while child.is_alive() and len([*run.glob("stages/*")]) < started_count:
            time.sleep(0.005)
        child.join(generator.uniform(0, 0.2))
        child.kill()
        child.join()
        assert child.exitcode in (-signal.SIGKILL, 0)  # The last stages may finish first.
        assert get_completion_times().items() >= previous_records.items()
        previous_records = get_completion_times()
    assert run_udgraft(*arguments, run).exit_code == 0
    assert get_completion_times().items() >= previous_records.items()
    assert not [*run.rglob(".draft-*")]
    for name in (
        "stages/student-*/metrics.jsonl",
        "stages/trees-*/br.conllu",
        "stages/scores-*/*.conllu",
    ):
        for path in run.glob(name):
            assert (
                path.read_text() == (tmp_path / "uninterrupted" / path.relative_to(run)).read_text()
            )
    (student,) = run.glob("stages/student-*/model")
    assert (
        compute_max_weight_difference(
            student, tmp_path / "uninterrupted" / student.relative_to(run)
        )
        == 0
    )
