"""An experiment's `plan.json`, and the records of its finished stages."""

from pathlib import Path

from pydantic import BaseModel

from udgraft.experiment.design import Design
from udgraft.experiment.results import Group, System
from udgraft.io.files import path_exists, read_json
from udgraft.runs.records import Json
from udgraft.treebank.catalogue import ResourceLevel
from udgraft.treebank.languages import Language
from udgraft.workflows.graph import PlannedStage, StagePlan, read_stage_plan

STAGES_DIRECTORY, REPORT_DIRECTORY = "stages", "report"
DONE_FILE, COUNTS_FILE = "done.json", "counts.npz"


class PlannedRun(BaseModel, frozen=True):
    """The names of the stages that hold one system's results for one seed."""

    system: System
    seed: int
    model: str | None  # of the first fold; None for a given teacher
    scores: list[str]  # in the order of the folds
    language_models: dict[str, str] = {}  # by code, for each language that has its own teacher


class PlannedTreebank(BaseModel, frozen=True):
    language: str
    arm: str
    stage: str


class Plan(StagePlan, frozen=True):
    design: Design
    trials: list[PlannedRun]
    grown: list[PlannedTreebank]
    tests: str
    coverage: str
    languages: list[tuple[Language, ResourceLevel]]
    source_languages: list[Language]
    test_sets: dict[str, tuple[Language, Group]]
    checksums: dict[str, str]
    is_on_sample: bool


def get_treebank_path(
    directory: Path, name: str, fold: int | None = None, split: str = "test"
) -> Path:
    """Return the path of a test set or of its parse. `fold` counts from 1; None is the whole."""
    return directory / (f"fold-{fold}" if fold else "") / f"{name}-ud-{split}.conllu"


def read_plan(run_directory: Path) -> Plan:
    return read_stage_plan(run_directory, Plan)


def read_stage_record(run_directory: Path, name: str) -> Json:
    """Return a finished stage's results, with its `seconds`, `ranks` and `versions`."""
    return read_json(run_directory / STAGES_DIRECTORY / name / DONE_FILE)


def list_unfinished_stages(run_directory: Path, plan: Plan) -> list[PlannedStage]:
    stages = run_directory / STAGES_DIRECTORY
    return [stage for stage in plan.stages if not path_exists(stages / stage.name / DONE_FILE)]
