"""A run directory's `run.json`: its recipe, package versions, and a record of each stage."""

import platform
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from udgraft.errors import InputError
from udgraft.io.files import compute_checksum, path_exists, remove_temporary_files, write_json
from udgraft.io.locking import hold_lease, is_lease_active
from udgraft.io.versioning import read_versioned_json
from udgraft.runs.recipe import Recipe

FORMAT_VERSION = 2
RECORD_FILE = "run.json"
CHECKPOINT_DIRECTORY = "checkpoints"
STAGE_LOCK_PREFIX = ".claim-"
RECORDED_PACKAGES = ("udgraft", "torch", "transformers", "tokenizers", "numpy", "numba")

Json = dict[str, Any]


class StageRecord(BaseModel):
    inputs: Json  # the stage key
    outputs: dict[str, str] = {}  # checksums, by file name
    results: Json | None = None  # None until the stage is finished


class RunRecord(BaseModel, extra="allow"):
    format: int = FORMAT_VERSION
    command: str = ""
    name: str = ""  # of the recipe
    stages: dict[str, StageRecord]
    encoders: dict[str, str] = {}  # the last known checksum of each encoder, by name


class RunDirectory:
    def __init__(self, path: Path):
        self.path, self.lock_path = path, path / ".lock"

    def read_record(self) -> RunRecord:
        """Return the contents of `run.json`, or an empty record if the file does not exist."""
        if not path_exists(self.path / RECORD_FILE):
            return RunRecord(stages={})
        record = read_versioned_json(self.path / RECORD_FILE, RunRecord, "run", FORMAT_VERSION)
        if (record.format, record.command) == (1, "augment"):  # It wrote an unrecorded report.
            record.stages["report"] = StageRecord(inputs={})
        return record

    @contextmanager
    def acquire_lock(self, command: str, recipe: Recipe) -> Iterator[None]:
        """Hold the run lock, as the run's owner."""
        self.path.mkdir(parents=True, exist_ok=True)
        with hold_lease(self.lock_path, InputError("another job is writing this run", self.path)):
            self.register_owner(command, recipe)
            yield

    def register_owner(self, command: str, recipe: Recipe) -> None:
        """Raise `InputError` if the run belongs to another command or recipe; else record these."""
        record = self.read_record()
        if record.stages and (record.command, record.name) != (command, recipe.name):
            owner = f"`udgraft {record.command}` with the recipe {record.name}"
            raise InputError(f"holds a run of {owner}; choose another --out", self.path)
        # A job array element writes here under its stage's lock, without the run lock.
        if not any(map(is_lease_active, self.path.glob(f"{STAGE_LOCK_PREFIX}*"))):
            remove_temporary_files(self.path)
        self._update_record(lambda record: {"command": command, "name": recipe.name})

    def record_recipe(self, recipe: Recipe, encoders: dict[str, str]) -> None:
        """Store the resolved `recipe`, the package versions and the checksums of `encoders`."""
        fields = {"recipe": recipe.model_dump(), "versions": get_package_versions()}
        self._update_record(lambda record: fields | {"encoders": record.encoders | encoders})

    def record_stage(self, name: str, stage: StageRecord) -> None:
        self._update_record(lambda record: {"stages": record.stages | {name: stage}})

    def check_outputs_unmodified(self, name: str, outputs: Sequence[Path]) -> None:
        """Raise `InputError` if one of `outputs` exists and is not what the stage `name` wrote."""
        stage = self.read_record().stages.get(name)
        for path in filter(path_exists, outputs):
            if stage is None:
                message = f"exists, but is not recorded as an output in {self.path / RECORD_FILE}"
                raise InputError(f"{message}; move it, or choose another --out", path)
            expected = stage.outputs.get(path.name)
            if expected and expected != compute_checksum(path):
                message = "has been edited or corrupted: its checksum differs from the recorded one"
                raise InputError(f"{message}; move it, or choose another --out", path)

    def start_stage(self, name: str, key: Json, outputs: Sequence[Path]) -> None:
        """Record the stage `name` as unfinished, once its `outputs` are safe to replace."""
        self.check_outputs_unmodified(name, outputs)
        self.record_stage(name, StageRecord(inputs=key))

    def finish_stage(self, name: str, key: Json, outputs: Sequence[Path], results: Json) -> None:
        checksums = {path.name: compute_checksum(path) for path in outputs}
        self.record_stage(name, StageRecord(inputs=key, outputs=checksums, results=results))

    @contextmanager
    def replace_outputs(self, name: str, outputs: Sequence[Path]) -> Iterator[None]:
        """Let the block rewrite `outputs` unless a user changed them, and record the result."""
        self.start_stage(name, {}, outputs)
        yield
        self.finish_stage(name, {}, outputs, {})

    def _update_record(self, get_changes: Callable[[RunRecord], Json]) -> None:
        """Rewrite `run.json` under a short lock, since job array elements finish concurrently."""
        conflict = InputError(f"another job is writing {RECORD_FILE}", self.path)
        with hold_lease(self.path / ".record-lock", conflict):
            record = self.read_record()
            updated = record.model_copy(update=get_changes(record) | {"format": FORMAT_VERSION})
            write_json(self.path / RECORD_FILE, updated.model_dump())


def get_package_versions() -> dict[str, str]:
    versions = {name: version(name) for name in RECORDED_PACKAGES}
    return versions | {"python": platform.python_version()}
