"""The stage graph of `augment` and `train`: fixed output paths, with records in `run.json`."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any

from udgraft.errors import InputError
from udgraft.io.files import (
    compute_checksum,
    path_exists,
    remove_path,
    remove_temporary_files,
    write_atomically,
)
from udgraft.io.logging import logger
from udgraft.parser.metadata import PIPELINE_DIRECTORY, link_model_files
from udgraft.runs.records import (
    CHECKPOINT_DIRECTORY,
    RECORD_FILE,
    STAGE_LOCK_PREFIX,
    Json,
    RunDirectory,
)
from udgraft.training.metrics import METRICS_FILE
from udgraft.workflows.graph import PlannedStage, Stage, StageGraph
from udgraft.workflows.migration import get_format_1_inputs, has_leaked_outputs

MAX_LISTED_CHANGES = 5


class FixedPathGraph(StageGraph):
    """A stage's key has the checksums of its inputs, so it reruns only if their contents change.

    A training stage has a run directory and a `run.json` of its own, below `models_directory`.
    """

    models_directory: Path | None = None  # Default: `run_directory`.

    def identify_path(self, path: Path) -> str | None:
        is_pending = self.get_producer(path) and not path_exists(path)
        return None if is_pending else self.compute_file_checksum(path)

    def get_results(self, planned: PlannedStage) -> Json | None:
        record = self._get_run(planned).read_record().stages.get(planned.record_name)
        if not record or not all(path_exists(planned.directory / name) for name in record.outputs):
            return None
        return None if record.results is None or self._list_changes(planned) else record.results

    def list_unfinished_stages(self) -> list[PlannedStage]:
        """Return the unfinished stages and all that depend on them, whose inputs may change."""
        unfinished: dict[str, PlannedStage] = {}
        for planned in self.get_ordered_stages():
            if unfinished.keys() & planned.needs or not self.is_done(planned):
                unfinished[planned.name] = planned
        return [*unfinished.values()]

    def was_started(self, planned: PlannedStage) -> bool:
        record = self._get_run(planned).read_record().stages.get(planned.record_name)
        return record is not None and record.results is None

    def get_lock_path(self, planned: PlannedStage) -> Path:
        if planned.size == "train":
            return self._get_run(planned).lock_path
        return self.run_directory / f"{STAGE_LOCK_PREFIX}{planned.record_name}"

    def prepare_run(self) -> None:
        """Raise `InputError` for an edited output, and migrate the records of a format-1 run."""
        for planned in self.stages.values():
            run, stage = self._get_run(planned), planned.load_stage()
            if planned.size != "train":
                outputs = stage.get_outputs(planned.directory)
                run.check_outputs_unmodified(planned.record_name, outputs)
            elif not planned.needs:
                self._check_resumable(planned)
                self._reuse_teacher(planned)
            record = run.read_record().stages.get(planned.record_name)
            if record and "version" not in record.inputs and not self._list_changes(planned):
                record.inputs = stage.get_key(self.identify_path)
                run.record_stage(planned.record_name, record)

    @contextmanager
    def open_stage(self, planned: PlannedStage) -> Iterator[Json]:
        run, stage, name = self._get_run(planned), planned.load_stage(), planned.record_name
        key, outputs = stage.get_key(self.identify_path), stage.get_outputs(planned.directory)
        if planned.size == "train":
            run.register_owner(stage.kind, stage.recipe)
            if changes := self._check_resumable(planned):
                _archive_model(outputs[0], changes[0])
                remove_path(planned.directory / CHECKPOINT_DIRECTORY)
            run.record_recipe(stage.recipe, {})
        run.start_stage(name, key, outputs)
        for path in outputs:  # An old output must not be mistaken for a new one after a crash.
            remove_path(path)
            remove_temporary_files(path.parent, path.name)
        results: Json = {}
        yield results
        run.finish_stage(name, key, outputs, results)

    def _reuse_teacher(self, planned: PlannedStage) -> None:
        """Finish a new teacher stage by linking the same teacher from a sibling run, if any."""
        directory = planned.directory
        if directory == self.run_directory or path_exists(directory):
            return
        key = planned.load_stage().get_key(self.identify_path)
        candidates = sorted(directory.resolve().parents[1].glob("*/teacher*/"))
        if source := next((path for path in candidates if _has_trained_model(path, key)), None):
            with write_atomically(directory) as temporary_path:
                link_model_files(source / "model", temporary_path / "model")
                if path_exists(pipeline := source / "model" / PIPELINE_DIRECTORY):
                    shutil.copytree(pipeline, temporary_path / "model" / PIPELINE_DIRECTORY)
                for path in filter(path_exists, (source / RECORD_FILE, source / METRICS_FILE)):
                    shutil.copy(path, temporary_path)
            logger.info("Reusing the teacher %s.", source / "model")

    def _locate_stage(
        self, stage: Stage, label: str, key_hash: str, directory: Path
    ) -> tuple[str, Path]:
        parent = self.models_directory if stage.resource_class == "train" else None
        return f"{label}-{key_hash}", (parent or self.run_directory) / directory

    def _get_owned_paths(self, planned: PlannedStage) -> list[Path]:
        return planned.load_stage().get_outputs(planned.directory)

    def _get_run(self, planned: PlannedStage) -> RunDirectory:
        return RunDirectory(planned.directory if planned.size == "train" else self.run_directory)

    def _list_changes(self, planned: PlannedStage) -> list[str]:
        """Return the names of the key's entries that differ from when the stage last started."""
        record = self._get_run(planned).read_record().stages.get(planned.record_name)
        if record is None:
            return []
        stage = planned.load_stage()
        if "version" not in record.inputs:
            if has_leaked_outputs(stage, planned.directory):
                return ["leak filter"]
            return _list_differences(record.inputs, get_format_1_inputs(stage, self.identify_path))
        key = stage.get_key(self.identify_path)
        if not (key.get("encoder") and record.inputs.get("encoder")):  # Its files were unavailable.
            key["encoder"] = record.inputs.get("encoder")
        return _list_differences(record.inputs, key)

    def _check_resumable(self, planned: PlannedStage) -> list[str]:
        """Return the changed key entries; raise `InputError` if they would cost trained weights."""
        stage, checkpoints = planned.load_stage(), planned.directory / CHECKPOINT_DIRECTORY
        side_outputs = [checkpoints, planned.directory / METRICS_FILE]
        self._get_run(planned).check_outputs_unmodified(planned.record_name, side_outputs)
        changes = self._list_changes(planned)
        weights = [*stage.get_outputs(planned.directory), *checkpoints.glob("*.safetensors")]
        if changes and not stage.is_replaceable and any(map(path_exists, weights)):
            names = ", ".join(changes[:MAX_LISTED_CHANGES])
            message = f"was started with other data or settings ({names})"
            raise InputError(f"{message}; restore them, or choose another --out", planned.directory)
        return changes


def _has_trained_model(directory: Path, key: Json) -> bool:
    """Return whether this user's training run in `directory` has an unmodified model for `key`."""
    with suppress(InputError, OSError):  # Another run may be unreadable or corrupt.
        is_owned = directory.stat().st_uid == os.getuid()
        record = RunDirectory(directory).read_record().stages.get("model") if is_owned else None
        if record and record.inputs == key:
            return compute_checksum(directory / "model") == record.outputs.get("model")
    return False


def _archive_model(model_directory: Path, change: str) -> None:
    """Move a model to `previous-model`, or to `previous-model-<n>` if that name is in use."""
    if path_exists(model_directory):
        names = (f"previous-model-{n}" if n > 1 else "previous-model" for n in count(1))
        target = next(
            path for path in map(model_directory.with_name, names) if not path_exists(path)
        )
        logger.info("The input `%s` changed. The old model moves to %s.", change, target)
        model_directory.rename(target)


def _list_differences(old: Any, new: Any, name: str = "") -> list[str]:
    """Return the dotted names of the values that differ between two nested dicts."""
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return [] if old == new else [name]
    return [
        difference
        for key in sorted(old.keys() | new.keys())
        for difference in _list_differences(old.get(key), new.get(key), f"{name}.{key}".lstrip("."))
    ]
