"""A format-1 experiment resumes. `format-1/experiment` has its records, without its models."""

import shutil
from pathlib import Path

import pytest

from stored.fixtures import stored  # noqa: F401
from support import assert_input_error, run_udgraft
from udgraft.data.directory import SAMPLE_DATA
from udgraft.experiment.design import load_design
from udgraft.experiment.graph import HashedPathGraph
from udgraft.experiment.planner import plan_experiment
from udgraft.runs.recipe import Recipe
from udgraft.workflows.migration import read_format_1_defaults

EXPERIMENT = ["experiment", "experiment.toml", "--data=data", "--out=experiment"]


@pytest.fixture(autouse=True)
def experiment_data(stored):  # noqa: F811
    shutil.copy("story.conllu", "data/ud/UD_French-Sample/fr_sample-ud-test.conllu")


def list_stages_to_run(*options):
    lines = run_udgraft(*EXPERIMENT, *options, "--job-arrays").stdout.splitlines()
    return {name.partition("-")[0] for line in lines for name in line.split("|")[2].split()}


def test_status_and_report_read_the_format_1_plan():
    assert "15 stages: 15 done" in run_udgraft("status", "experiment").stdout
    assert run_udgraft("report", "experiment").exit_code == 0
    assert_input_error(
        run_udgraft("stage", "experiment", "tests-9f3927731e"), "submit the run again"
    )


def test_no_stage_is_repeated_and_directories_keep_their_names():
    names = {*Path("experiment/stages").iterdir()}
    for _ in range(2):
        assert "15 of 15 stages are done already" in run_udgraft(*EXPERIMENT).stderr
    assert {*Path("experiment/stages").iterdir()} == names


def test_a_changed_setting_reruns_only_dependent_stages():
    expected = {"em", "trees", "student", "scores", "coverage"}
    assert list_stages_to_run("--set=em.iterations=2") == expected
    assert not list_stages_to_run()


def test_a_migrated_stage_is_invalidated_by_changed_encoder_files():
    assert not list_stages_to_run()
    with Path("run/teacher/model/encoder/config.json").open("a") as config:
        config.write("\n")
    assert list_stages_to_run() >= {"adapt", "teacher", "student"}


def test_every_hashed_setting_has_a_format_1_value():
    settings = Recipe().model_dump()
    for table, defaults in read_format_1_defaults().items():
        assert table == "seed" or defaults.keys() == settings[table].keys()


def test_adaptation_to_languages_in_unsorted_order_is_not_repeated():
    names = {"adapt-seed1-5ede55c7b6", "teacher-seed1-80a3e2e380"}  # as format 1 named them
    for name in names:
        Path("unsorted/stages", name).mkdir(parents=True)
    overrides = ["adapt.subwords=500", 'experiment.languages=["yo","br"]']
    graph = HashedPathGraph(Path("unsorted"), offline=True)
    # The released sample had no treebank of a target language.
    targets = shutil.ignore_patterns("UD_Breton-*", "UD_Tagalog-*", "UD_Yoruba-*")
    data = Path(shutil.copytree(SAMPLE_DATA, "sample", ignore=targets))
    plan_experiment(graph, load_design("sample", overrides, data, None))
    assert names <= graph.stages.keys()
