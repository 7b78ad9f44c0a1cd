"""The CPU image, deployed and run on 16 ranks. `make test-images` builds it and runs these."""

import json
import os
import shutil
import tempfile
import tomllib
from pathlib import Path

import pytest

from cluster.helpers import (
    DETERMINISTIC_OPTIONS,
    ROUNDING_TOLERANCE,
    TWO_RANKS,
    get_output,
    require_condition,
    submit_job,
)
from support import assert_valid_ud, compute_max_weight_difference, run_udgraft
from udgraft.data.directory import SAMPLE_DATA


@pytest.fixture
def tmp_path(slurm):
    """Return a directory outside /tmp and HOME, which the image mounts only on request."""
    return Path(tempfile.mkdtemp(dir=os.environ["UDGRAFT_TEST_SLURM"]))


@pytest.fixture
def image(runs_directory, tmp_path, monkeypatch):
    require_condition("UDGRAFT_TEST_IMAGE" in os.environ, "needs an image: `make test-images`")
    monkeypatch.delenv("UDGRAFT_VENV")
    monkeypatch.setenv("APPTAINER_USERNS", "1")  # As for users; root would get kernel mounts.
    return os.environ["UDGRAFT_TEST_IMAGE"]


def test_deployed_image_ignores_the_host_python_path(image, checkout, tiny_model, tmp_path):
    get_output(checkout / "bin/deploy-image", tmp_path / "the apps", "install", image)
    model = shutil.copytree(tiny_model, tmp_path / "a model")
    command = [tmp_path / "the apps/current/bin/udgraft", "parse", model, "-"]
    (checkout / "numpy.py").write_text("raise SystemExit('imported from the host')")
    environment = os.environ | {"PYTHONPATH": str(checkout)}
    assert "\troot\t" in get_output(*command, input="It parses.", env=environment, cwd=checkout)


def test_srun_starts_the_image_through_the_wrapper(image, checkout, tmp_path, monkeypatch):
    monkeypatch.setenv("UDGRAFT_IMAGE", image)
    parsed = sorted(tmp_path.glob("the data/ud/*/*-train.conllu"))
    command = ["srun", "--mpi=pmix", *TWO_RANKS, checkout / "bin/udgraft", "em", *parsed]
    multi_rank = get_output(*command, "-o", tmp_path / "2.safetensors", cwd=checkout)
    assert multi_rank == run_udgraft("em", *parsed, "-o", tmp_path / "1.safetensors").stdout.strip()


def test_sixteen_ranks_train_and_requeue(
    image, runs_directory, checkout, tiny_recipe, tmp_path, monkeypatch
):
    monkeypatch.setenv("UDGRAFT_IMAGE", image)
    monkeypatch.delenv("UDGRAFT_DOCTOR")
    encoder = Path(tomllib.loads(tiny_recipe.read_text())["model"]["encoder"])
    shutil.copytree(encoder, Path(os.environ["UDGRAFT_DATA"], "encoders/someone--encoder"))
    options = [
        "--recipe",
        tiny_recipe,
        "--set=model.encoder=someone/encoder",
        *DETERMINISTIC_OPTIONS,
    ]

    job = submit_job("slurm/train_v213.sh", *options, directory=checkout)
    job.wait_until(lambda: "Starting at step" in job.log, 1800)
    get_output("scancel", "--batch", "--signal=USR1", job.id)
    job.wait_for_requeue(1)
    job.release_hold()
    assert job.wait_for_exit(1800) == "COMPLETED", job.log
    print(job.log)
    assert "Horovod over 16 ranks" in job.log
    assert "Resuming at step" in job.log
    assert "[n1, n2, n3, n4]" in job.log

    run = runs_directory / "tiny/teacher"
    assert json.loads((run / "scores.json").read_text())["Pooled"]["UAS"]["f1"] > 15
    parse = [checkout / "bin/udgraft", "parse", run / "model", tmp_path / "the data/raw/br.txt"]
    get_output(*parse, "-o", tmp_path / "parsed.conllu", cwd=checkout)
    assert_valid_ud(tmp_path / "parsed.conllu")

    single_rank = ["--recipe", tiny_recipe, "--data", SAMPLE_DATA, *DETERMINISTIC_OPTIONS]
    assert (
        run_udgraft("train", *single_rank, "--out", runs_directory / "single_rank").exit_code == 0
    )
    difference = compute_max_weight_difference(run / "model", runs_directory / "single_rank/model")
    print(f"16 ranks in the image differ from 1 outside it by {difference:.1e}")
    assert difference < ROUNDING_TOLERANCE
