"""The job scripts, unedited, with real ranks on the private SLURM cluster."""

import json
import os
import re
import shutil
import sys
import tomllib
from pathlib import Path

import pytest

from cluster.helpers import (
    FP32_OPTIONS,
    TWO_RANKS,
    Job,
    get_output,
    require_horovod,
    run_command,
    submit_job,
    write_script,
)
from support import (
    assert_valid_ud,
    build_udgraft_command,
    compute_max_weight_difference,
    run_udgraft,
)
from udgraft.data.directory import SAMPLE_DATA

ONE_RANK = ("--nodes=1", "--ntasks-per-node=1", "--cpus-per-task=1", "--mem=4G")
ADAPTATION_OPTIONS = ["--set=adapt.subwords=1500"]
STUB_PLAN = "train||teacher-0\nnode|0|trees-0\ntrain|1|student-0"


def submit_training(checkout, recipe, *options):
    script = "slurm/train_v213.sh"
    return submit_job(*TWO_RANKS, script, "--recipe", recipe, *options, directory=checkout)


def test_training_job_writes_a_model_and_its_scores(
    runs_directory, checkout, tiny_recipe, tmp_path, monkeypatch
):
    require_horovod()
    monkeypatch.delenv("UDGRAFT_DOCTOR")
    # The recipe names its encoder as on the Hub, and the job finds the fetched directory.
    encoder = tomllib.loads(tiny_recipe.read_text())["model"]["encoder"]
    shutil.copytree(encoder, Path(os.environ["UDGRAFT_DATA"], "encoders/someone--tiny-bert"))
    recipe = tmp_path / "my recipe.toml"
    recipe.write_text(tiny_recipe.read_text().replace(encoder, "someone/tiny-bert"))

    job = submit_training(checkout, recipe)
    assert job.wait_for_exit() == "COMPLETED", job.log
    assert re.search(r"ok +allreduce", job.log)
    assert "Horovod over 2 ranks" in job.log
    parsed = run_udgraft(
        "parse", runs_directory / "my recipe/teacher/model", SAMPLE_DATA / "raw/br.txt"
    )
    (tmp_path / "parsed.conllu").write_text(parsed.stdout)
    assert_valid_ud(tmp_path / "parsed.conllu")
    scores = json.loads((runs_directory / "my recipe/teacher/scores.json").read_text())
    assert len(scores) == 1 + len([*SAMPLE_DATA.glob("ud/*/*-test.conllu")])
    assert scores["Pooled"]["UAS"]["f1"] > 15

    arguments = [
        "--model",
        runs_directory / "my recipe/teacher/model",
        "--out",
        tmp_path / "scores.json",
    ]
    job = submit_job("--ntasks-per-node=2", "slurm/evaluate.sh", *arguments, directory=checkout)
    assert job.wait_for_exit() == "COMPLETED", job.log
    assert json.loads((tmp_path / "scores.json").read_text()) == scores


def test_requeued_job_equals_an_uninterrupted_one(runs_directory, checkout, tiny_recipe):
    options = ["--set=training.epochs=12", *FP32_OPTIONS]
    uninterrupted = submit_training(
        checkout, tiny_recipe, *options, "--out", runs_directory / "uninterrupted"
    )
    assert uninterrupted.wait_for_exit() == "COMPLETED", uninterrupted.log

    job = submit_training(checkout, tiny_recipe, *options, "--out", runs_directory / "stopped")
    metrics = runs_directory / "stopped/metrics.jsonl"

    def get_metrics_size():
        return metrics.stat().st_size if metrics.exists() else 0

    # The time limit signals the batch shell. Pre-emption with a grace time signals only the ranks.
    for restarts, signal in enumerate([("--batch", "--signal=USR1"), ("--signal=TERM",)], 1):
        previous_size = get_metrics_size()
        job.wait_until(lambda previous_size=previous_size: get_metrics_size() > previous_size)
        get_output("scancel", *signal, job.id)
        job.wait_for_requeue(restarts)
        job.release_hold()
    assert job.wait_for_exit() == "COMPLETED", job.log
    assert job.log.count("Stopped after step") == job.log.count("Resuming at step") == 2
    assert (
        compute_max_weight_difference(
            runs_directory / "stopped/model", runs_directory / "uninterrupted/model"
        )
        == 0
    )
    assert metrics.read_text() == (runs_directory / "uninterrupted/metrics.jsonl").read_text()


@pytest.mark.parametrize("plugin", ["pmi2", "none"])
def test_mismatched_mpi_plugin_aborts_before_any_output(
    runs_directory, checkout, tiny_recipe, monkeypatch, plugin
):
    monkeypatch.setenv("UDGRAFT_MPI", plugin)
    job = submit_training(checkout, tiny_recipe)
    assert job.wait_for_exit() == "FAILED"
    assert "set UDGRAFT_MPI" in job.log
    assert job["Restarts"] == "0"
    assert not runs_directory.exists()


def test_em_on_four_nodes_equals_one_rank(slurm, tmp_path):
    parsed = sorted(SAMPLE_DATA.glob("ud/*/*-train.conllu"))
    single_rank = run_udgraft("em", *parsed, "-o", tmp_path / "1/em.safetensors")
    command = build_udgraft_command("em", *parsed, "-o", tmp_path / "4/em.safetensors")
    multi_rank = get_output("srun", "--mpi=pmix", "--nodes=4", "--ntasks-per-node=1", *command)
    assert multi_rank == single_rank.stdout.strip()
    difference = compute_max_weight_difference(tmp_path / "1", tmp_path / "4")
    print(f"EM on 4 nodes differs from 1 rank by {difference:.1e}")
    assert difference < 1e-9


def run_submission_script(checkout, script, *options, sbatch_options=ONE_RANK):
    """Return each submitted job, with the names of the stages that it runs."""
    output = get_output(f"slurm/{script}", *options, "--", *sbatch_options, cwd=checkout)
    lines = map(str.split, output.splitlines())
    return [(Job(job_id, checkout), stages) for job_id, *stages in lines]


def submit_augmentation(checkout, *options):
    submitted = run_submission_script(checkout, "submit.sh", *options, sbatch_options=TWO_RANKS)
    return [job for job, _ in submitted]


def test_submit_runs_the_stage_graph_of_augment(runs_directory, checkout, tiny_recipe, tmp_path):
    options = ["--langs=br,yo", "--recipe", tiny_recipe, *ADAPTATION_OPTIONS]
    submitted = run_submission_script(checkout, "submit.sh", *options)
    for job, _ in submitted:
        assert job.wait_for_exit() == "COMPLETED", job.log
    run = runs_directory / "tiny"
    assert_valid_ud(run / "synthetic/br.conllu", run / "synthetic/yo.conllu")
    assert (run / "synthetic/report.html").exists()
    assert (run / "synthetic/refine/br/round-0/to-correct.conllu").exists()
    assert (run / "adapted/encoder").is_dir()
    inputs = json.loads((run / "student/run.json").read_text())["stages"]["model"]["inputs"]
    assert sum("synthetic" in name for name in inputs["train"]) == 2
    # The recipe initializes the student from the teacher, and trains it for one epoch.
    assert inputs["initial_model"]
    assert inputs["training"]["epochs"] == 1
    assert (run / "teacher/scores.json").exists()
    assert (run / "student/scores.json").exists()

    local_options = ["--data", os.environ["UDGRAFT_DATA"], "--ranks=1", "--out", tmp_path / "local"]
    assert run_udgraft("augment", *options, *local_options, "--student").exit_code == 0
    for name in ("teacher/model", "student/model"):
        assert compute_max_weight_difference(run / name, tmp_path / "local" / name) == 0
    resubmitted = run_submission_script(checkout, "submit.sh", *options)
    assert [stages for _, stages in resubmitted] == [["report"]]


@pytest.fixture
def install_stub(runs_directory, tmp_path, monkeypatch):
    """Return a function that replaces udgraft by a shell program, to test only the scripts."""

    def install_program(program, plan=STUB_PLAN):
        write_script(tmp_path / "venv/bin/python", f'exec "{sys.executable}" "$@"')
        print_plan = f'[[ $* != *--job-arrays ]] || exec echo "{plan}"'
        write_script(tmp_path / "venv/bin/udgraft", f"{print_plan}\n{program}")
        monkeypatch.setenv("UDGRAFT_VENV", str(tmp_path / "venv"))

    return install_program


def start_job(checkout):
    job = submit_training(checkout, "sample")
    job.wait_until(lambda: job.log.count("working") == 2)
    return job


IGNORE_STOP_FILE = "echo working; while :; do sleep 0.1; done"
EXIT_ON_STOP_FILE = "echo working; until [[ -e $UDGRAFT_STOP_FILE ]]; do sleep 0.1; done; exit 75"


@pytest.mark.parametrize(
    ("program", "signal"),
    [
        (EXIT_ON_STOP_FILE, "--batch --signal=TERM"),
        (IGNORE_STOP_FILE, "--batch --signal=USR1"),
        (IGNORE_STOP_FILE, "--signal=TERM"),
    ],
    ids=["ranks that save", "ranks that keep running", "ranks that die of SIGTERM"],
)
def test_signalled_job_requeues(install_stub, checkout, monkeypatch, program, signal):
    monkeypatch.setenv("UDGRAFT_STOP_SECONDS", "3")
    install_stub(program)
    job = start_job(checkout)
    get_output("scancel", *signal.split(), job.id)
    job.wait_for_requeue(1)


def test_cancelled_job_is_not_requeued(install_stub, checkout):
    install_stub(EXIT_ON_STOP_FILE)
    job = start_job(checkout)
    get_output("scancel", job.id)
    assert job.wait_for_exit() == "CANCELLED"
    assert job["Restarts"] == "0"
    assert "SLURM is cancelling or requeueing" in job.log


def test_restart_count_is_limited(install_stub, checkout, monkeypatch):
    monkeypatch.setenv("UDGRAFT_MAX_RESTARTS", "1")
    install_stub("exit 75")
    job = submit_training(checkout, "sample")
    job.wait_for_requeue(1)
    job.release_hold()
    assert job.wait_for_exit() == "FAILED"
    assert "reaching UDGRAFT_MAX_RESTARTS=1" in job.log


def test_failed_stage_cancels_its_dependents(install_stub, checkout):
    install_stub("exit 1")
    teacher, *dependents = submit_augmentation(checkout, "--langs=br")
    assert teacher.wait_for_exit() == "FAILED"
    assert [job.wait_for_exit() for job in dependents] == 5 * ["CANCELLED"]
    assert teacher["Restarts"] == "0"


def test_dependents_wait_for_a_requeued_stage(install_stub, checkout):
    install_stub("exit 75")
    teacher, *dependents = submit_augmentation(checkout, "--langs=br")
    teacher.wait_for_requeue(1)
    assert {job["JobState"] for job in dependents} == {"PENDING"}


def test_last_array_element_starts_while_others_run(install_stub, checkout, tmp_path, monkeypatch):
    monkeypatch.setenv("SQUEUE_PARTITION", "other")  # Would hide the job from squeue.
    barrier = f'touch "{tmp_path}/$3"; until [[ -e "{tmp_path}/c" ]]; do sleep 0.1; done'
    install_stub(barrier, plan="single||a b c")
    (array, _), (report, _) = run_submission_script(checkout, "experiment.sh")
    assert report.wait_for_exit(60) == "COMPLETED", array.log


def test_arrays_are_split_throttled_and_sent_to_the_cpu_partition(
    install_stub, checkout, monkeypatch
):
    monkeypatch.setenv("UDGRAFT_CPU_PARTITION", "other")
    monkeypatch.setenv("UDGRAFT_ARRAY_THROTTLE", "2")
    names = [f"trees-{index}" for index in range(10)]  # The test cluster's MaxArraySize is 8.
    install_stub("", plan=f"node||{' '.join(names)}\nsingle|0|text-0")
    submitted = run_submission_script(checkout, "experiment.sh", sbatch_options=["--hold"])
    (first, second, text, report), stages = zip(*submitted, strict=True)
    assert stages == (names[:8], names[8:], ["text-0"], ["report"])
    assert first["ArrayTaskThrottle"] == "2"
    assert re.findall(r"afterok:(\d+)", second["Dependency"]) == [first.id]
    assert re.findall(r"afterok:(\d+)", text["Dependency"]) == [first.id, second.id]
    assert [job["Partition"] for job in (first, text, report)] == ["gpu", "other", "other"]


def test_a_run_with_queued_jobs_is_not_submitted_again(install_stub, checkout):
    install_stub("", plan="node||a b")
    (array, _), (report, _) = run_submission_script(
        checkout, "experiment.sh", "sample", sbatch_options=["--hold"]
    )
    result = run_command(["slurm/experiment.sh", "--recipe=sample"], cwd=checkout)
    assert f"`scancel {array.id} {report.id}`" in result.stderr
    assert not result.stdout
    assert run_submission_script(checkout, "experiment.sh", sbatch_options=["--hold"])


def test_submission_stops_at_the_queued_job_limit(install_stub, checkout, monkeypatch):
    monkeypatch.setenv("UDGRAFT_MAX_QUEUED_JOBS", "3")
    install_stub("", plan="node||a b\nnode|0|c d")
    result = run_command(["slurm/experiment.sh", "--", "--hold"], cwd=checkout)
    assert [line.split()[1:] for line in result.stdout.splitlines()] == [["a", "b"], ["c"]]
    assert "run the same command to submit the remaining stages" in result.stderr


def test_sixteen_ranks_get_separate_caches_and_the_requested_release(
    install_stub, checkout, tmp_path, monkeypatch
):
    monkeypatch.delenv("UDGRAFT_GPU")
    monkeypatch.delenv("UDGRAFT_DOCTOR")
    (tmp_path / "the data-2.3/ud").mkdir(parents=True)
    install_stub(
        'echo "$SLURMD_NODENAME $NUMBA_CACHE_DIR $SLURM_CPUS_PER_TASK $HF_HUB_OFFLINE'
        ' $UDGRAFT_STALL_SECONDS $*"'
    )
    # Submitted from elsewhere, the job still finds its checkout.
    job = submit_job(checkout / "slurm/train_v23.sh", directory=tmp_path)
    assert job.wait_for_exit() == "COMPLETED", job.log
    checks, training = (
        {line for line in job.log.splitlines() if f" 4 1 900 {command} " in line}
        for command in ("doctor", "train")
    )
    assert len(checks) == len(training) == 16
    assert checks.pop().endswith(" --gpu")
    line = training.pop()
    assert os.environ["UDGRAFT_SCRATCH"] in line
    assert "--recipe=udify-v2.3 " in line
    assert "the data-2.3 --test" in line


def test_environment_overrides_site_settings_for_sbatch(install_stub, checkout, monkeypatch):
    install_stub("exit 75")
    settings = checkout / "slurm/site.sh"
    text = settings.read_text().replace('PARTITION ""', "PARTITION other")
    settings.write_text(text.replace('ACCOUNT ""', "ACCOUNT ours"))
    monkeypatch.setenv("SBATCH_ACCOUNT", "mine")
    teacher, *_ = submit_augmentation(checkout, "--langs=br")
    assert (teacher["Partition"], teacher["Account"]) == ("other", "mine")


def test_unconfigured_job_reports_what_is_missing(slurm, checkout):
    def get_failure_log():
        job = submit_job("slurm/train_v213.sh", directory=checkout)
        assert job.wait_for_exit() == "FAILED"
        return job.log

    assert "Run `make images FLAVOURS=gpu` or `make setup`" in get_failure_log()
    write_script(checkout / ".venv/bin/udgraft", "")
    (checkout / ".venv/.installed").touch()
    assert "`bin/udgraft fetch --only ud --only encoder --ud 2.13 --data data`" in get_failure_log()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ([], "--langs is required"),
        (["--langs"], "--langs requires a value"),
        (["--lang=br"], "unknown option --lang=br"),
        (["--langs=br", "--ud=2.4"], "--ud must be 2.13 or 2.3"),
        (["--langs=br", "--set", "training.epoch=3"], "training.epoch: no such setting"),
        (["--langs=br", "--teacher=nowhere"], "directory nowhere does not exist"),
        (["--langs=br", "--recipe=sample", "--", "--partition=none"], "sbatch rejected the"),
    ],
)
def test_invalid_options_are_rejected_before_submission(runs_directory, checkout, options, message):
    result = run_command(["slurm/submit.sh", *options], cwd=checkout)
    assert result.returncode == 1
    assert message in result.stderr.splitlines()[-1]
    assert not result.stdout


def test_experiment_arrays_produce_the_tables_of_a_local_run(
    runs_directory, checkout, tiny_recipe, tmp_path
):
    options = [
        "--langs=br",
        "--set=experiment.updates=12",
        "--set=experiment.arms=['baseline', 'graft']",
    ]
    data = ["--data", os.environ["UDGRAFT_DATA"]]
    local = run_udgraft("experiment", tiny_recipe, *options, *data, "--out", tmp_path / "local")
    assert local.exit_code == 0, local.stderr

    arrays = run_submission_script(checkout, "experiment.sh", "--recipe", tiny_recipe, *options)
    report, _ = arrays[-1]
    assert report.wait_for_exit() == "COMPLETED", [job.log for job, _ in arrays]

    def read_tables(run):
        paths = (run / "report/tables").glob("*.csv")
        return {p.name: p.read_text() for p in paths if not p.name.startswith("provenance")}

    assert read_tables(runs_directory / "tiny-experiment") == read_tables(tmp_path / "local") != {}
    resubmitted = run_submission_script(
        checkout, "experiment.sh", "--recipe", tiny_recipe, *options
    )
    assert [stages for _, stages in resubmitted] == [["report"]]


def test_array_element_is_requeued_individually(runs_directory, checkout, tiny_recipe):
    """The last element's job ID is the array's, which SLURM also interprets as all elements."""
    overrides = ["experiment.arms=['teacher']", "experiment.seeds=[1, 2]", "training.epochs=500"]
    arrays = run_submission_script(
        checkout,
        "experiment.sh",
        "--recipe",
        tiny_recipe,
        "--langs=br",
        *(f"--set={s}" for s in overrides),
    )
    (array,) = (job for job, stages in arrays if stages[0].startswith("teacher"))
    first, last = (Job(f"{array.id}_{index}", checkout) for index in range(2))
    for job in (first, last):
        job.wait_until(lambda job=job: "Starting at step" in job.log)
    assert run_udgraft("status", runs_directory / "tiny-experiment").stdout.count(" running") >= 3
    get_output("scancel", "--batch", "--signal=USR1", last.id)
    last.wait_for_requeue(1)
    assert "Stopped after step" in last.log
    assert (first["JobState"], first["Restarts"]) == ("RUNNING", "0")
