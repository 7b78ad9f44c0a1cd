"""Commands give the same results under mpiexec as in a single process."""

import os
import signal
import subprocess
import sys
import time

import pytest

from cluster.helpers import DETERMINISTIC_OPTIONS, ROUNDING_TOLERANCE, require_horovod, run_command
from support import (
    INPUTS,
    build_set_options,
    build_udgraft_command,
    compute_max_weight_difference,
    run_udgraft,
)
from udgraft.data.directory import SAMPLE_DATA
from udgraft.distributed.launch import find_mpiexec
from udgraft.treebank.conllu import read_conllu


def read_trees(path):
    return [[(w.form, w.head, w.deprel) for w in sentence.words] for sentence in read_conllu(path)]


@pytest.mark.parametrize("name", ["raw_whitespace.txt", "raw_multiword.txt"])
def test_parse_preserves_order_when_a_shard_is_empty(tiny_model, name):
    arguments = ["parse", tiny_model, INPUTS / name, "--precision=fp32"]
    result = run_command(build_udgraft_command(*arguments, ranks=2))
    assert result.returncode == 0, result.stderr
    assert result.stdout == run_udgraft(*arguments).stdout


def test_augment_on_local_ranks_equals_one_rank(tiny_recipe, tiny_model, tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith("OMPI_")]:
        monkeypatch.delenv(name)
    # Open MPI reads this allocation as a single slot.
    allocation = {"JOBID": 1, "NODELIST": "n1", "TASKS_PER_NODE": 1, "CPUS_PER_TASK": 3}
    for name, value in allocation.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    for ranks in (1, 3):
        options = ["--recipe", tiny_recipe, "--teacher", tiny_model, "--data", SAMPLE_DATA]
        options += ["--ranks", ranks, "--out", tmp_path / str(ranks)]
        assert run_udgraft("augment", "--langs=yo", *options).exit_code == 0
    assert read_trees(tmp_path / "3/yo.conllu") == read_trees(tmp_path / "1/yo.conllu")


@pytest.fixture(scope="module")
def training_arguments(tiny_recipe):
    """Return arguments for a run whose encoder is frozen only in the first epoch."""
    options = build_set_options(
        training__epochs=3, training__frozen_epochs=1, training__keep="last"
    )
    options += DETERMINISTIC_OPTIONS
    return ["train", "--recipe", tiny_recipe, "--data", SAMPLE_DATA, *options]


@pytest.fixture(scope="module")
def single_rank_model(training_arguments, tmp_path_factory):
    directory = tmp_path_factory.mktemp("single_rank")
    assert run_udgraft(*training_arguments, "--out", directory).exit_code == 0
    return directory / "model"


@pytest.mark.parametrize(("backend", "name"), [("torch", "gloo"), ("horovod", "Horovod")])
def test_training_on_two_ranks_equals_one_rank(
    training_arguments, single_rank_model, tmp_path, backend, name
):
    if backend == "horovod":
        require_horovod()
    options = [*build_set_options(machine__backend=backend), "--out", tmp_path]
    result = run_command(build_udgraft_command(*training_arguments, *options, ranks=2))
    assert result.returncode == 0, result.stderr
    assert name in result.stderr
    difference = compute_max_weight_difference(single_rank_model, tmp_path / "model")
    print(f"2 ranks on {backend} differ from 1 by {difference:.1e}")
    assert difference < ROUNDING_TOLERANCE


def test_training_resumes_on_a_different_rank_count(
    training_arguments, single_rank_model, tmp_path
):
    arguments = [*training_arguments, "--out", tmp_path]
    command = build_udgraft_command(*arguments, *build_set_options(machine__checkpoint_minutes=0))
    with subprocess.Popen(command) as first:
        while first.poll() is None and not (tmp_path / "checkpoints/latest.safetensors").exists():
            time.sleep(0.01)
        first.send_signal(signal.SIGUSR1)
    assert first.returncode == 75
    result = run_command(build_udgraft_command(*arguments, ranks=3))
    assert result.returncode == 0, result.stderr
    assert "Resuming at step" in result.stderr
    difference = compute_max_weight_difference(single_rank_model, tmp_path / "model")
    print(f"1 rank and then 3 differ from 1 by {difference:.1e}")
    assert difference < ROUNDING_TOLERANCE


def test_input_error_is_reported_once(tiny_model):
    result = run_command(
        build_udgraft_command("parse", tiny_model, INPUTS / "not_utf8.conllu", ranks=2)
    )
    assert result.returncode != 0
    assert result.stderr.count("line 8") == 1
    assert "Traceback" not in result.stderr


def test_exception_on_one_rank_ends_all_ranks():
    program = (
        "from udgraft.distributed.process_group import join_process_group\n"
        "with join_process_group() as group:\n"
        "    group.all_gather(1 / (group.rank - 1))"
    )
    result = run_command([find_mpiexec(), "-n", "2", sys.executable, "-c", program])
    assert result.returncode != 0
    assert "Error on rank 1" in result.stderr
    assert "ZeroDivisionError" in result.stderr


def test_stalled_rank_ends_the_job():
    program = (
        "import time\n"
        "from udgraft.distributed.signals import exit_on_stall\n"
        "from udgraft.distributed.process_group import join_process_group\n"
        "with join_process_group() as group, exit_on_stall():\n"
        "    time.sleep(1000 * group.rank)\n"
        "    group.all_gather(0)"
    )
    environment = os.environ | {"UDGRAFT_STALL_SECONDS": "1"}
    result = run_command(
        [find_mpiexec(), "-n", "2", sys.executable, "-c", program], env=environment
    )
    assert result.returncode != 0
    assert "Timeout (0:00:01)" in result.stderr


def test_mismatched_launcher_is_rejected(tiny_recipe, tmp_path):
    arguments = ["train", "--recipe", tiny_recipe, "--data", SAMPLE_DATA, "--out", tmp_path / "run"]
    result = run_command(
        build_udgraft_command(*arguments), env=os.environ | {"SLURM_STEP_NUM_TASKS": "16"}
    )
    assert "16 ranks were started, but MPI's world size is 1" in result.stderr
    assert not (tmp_path / "run").exists()
